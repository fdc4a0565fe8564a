"""ONNX files that others have published or that converters make, and inputs for them."""

from .catalogue import FILES, File

__all__ = ["FILES", "File"]
