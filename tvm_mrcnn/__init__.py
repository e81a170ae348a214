"""Mask R-CNN, compiled ahead of time with Apache TVM."""

import importlib.util
from typing import TYPE_CHECKING, Any

from tvm_mrcnn.errors import Error, InputError

if TYPE_CHECKING:
    from tvm_mrcnn.compiler import compile_model
    from tvm_mrcnn.compiler.operator_pass import ScheduleOperators
    from tvm_mrcnn.runtime import Detections, Module

__version__ = "0.1.0"
__all__ = ["Detections", "Error", "InputError", "Module", "ScheduleOperators", "compile_model"]

# Imported on first use, so that running a model never pays for the compiler.
_HOMES = {
    "Detections": "runtime",
    "Module": "runtime",
    "ScheduleOperators": "compiler.operator_pass",
    "compile_model": "compiler",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if not importlib.util.find_spec(f"{__name__}.{_HOMES[name].partition('.')[0]}"):
        raise ImportError(f"This runtime-only installation has no {name}. Install the full tvm-mrcnn to compile.")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
