"""Importing each family of ops enters it in the table."""

from . import (  # noqa: F401
    attention,
    creation,
    elementwise,
    indexing,
    matrices,
    movement,
    normalization,
    reductions,
    windows,
)
from .table import TRANSLATIONS, Call

__all__ = ["TRANSLATIONS", "Call"]
