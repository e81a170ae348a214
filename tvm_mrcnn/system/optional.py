"""Imports of the packages that only some features need, and that a device may lack."""

import importlib
from typing import Any

from tvm_mrcnn.errors import Error


def require(module: str, purpose: str) -> Any:
    """Import `module`, or say what to install. Its top-level name must be its name on PyPI."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = module.partition(".")[0]
        raise Error(f"{purpose} needs {package} ({error}). Install it with `pip install {package}`.") from None
