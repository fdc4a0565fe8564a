//! ONNX to IR.
