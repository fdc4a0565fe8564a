"""The backend of ``torch.compile``. Only torch imports it, through the wheel's entry point."""

from .backend import compile_graph

__all__ = ["compile_graph"]
