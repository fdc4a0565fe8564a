"""The modules that libraries import from the inside of ONNX Runtime."""
