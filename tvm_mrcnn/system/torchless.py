"""Importing TVM without PyTorch."""

import importlib
import sys
from types import ModuleType


def import_without_torch(name: str) -> ModuleType:
    """TVM's packages import torch whenever they can, which costs seconds and hundreds of MB, and have no switch."""
    if "torch" in sys.modules or name in sys.modules:
        return importlib.import_module(name)
    sys.modules["torch"] = None  # type: ignore[assignment]
    try:
        return importlib.import_module(name)
    finally:
        del sys.modules["torch"]
