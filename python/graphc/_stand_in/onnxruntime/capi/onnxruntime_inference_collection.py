"""The module that defines ONNX Runtime's sessions."""

from graphc import InferenceSession, IOBinding, OrtValue
from graphc._members import Session

__all__ = ["IOBinding", "InferenceSession", "OrtValue", "Session"]
