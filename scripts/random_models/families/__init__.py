"""Every module in this folder registers its families when it is imported."""

import importlib
import pkgutil

from ..family import FAMILIES

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")

__all__ = ["FAMILIES"]
