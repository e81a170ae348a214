"""How operators run: a template per operator and back end, each with a dataclass of knobs."""

import importlib
from types import ModuleType

import tvm
from tvm import tirx

from tvm_mrcnn.targets import Target


def backend_for(target: Target) -> ModuleType:
    """The package of templates for a target. Each has `default_knobs`, `build`, `build_plain` and `PASS_CONFIG`."""
    return importlib.import_module(f"{__name__}.{target.tvm.kind.name}")


def pass_context(target: Target) -> tvm.ir.transform.PassContext:
    """The options under which the templates' kernels are compiled."""
    # On a CPU these two take a third of the compile time, and LLVM does their work anyway.
    skipped = ["tirx.RemoveNoOp", "s_tir.HoistIfThenElse"] if target.device == "cpu" else []
    return tvm.ir.transform.PassContext(config=backend_for(target).PASS_CONFIG, disabled_pass=skipped)


def compile_kernel(func: tirx.PrimFunc, target: Target) -> tvm.runtime.Module:
    """One kernel by itself, as the function `main` of a module."""
    with target.tvm, pass_context(target):
        return tirx.build(func.with_attr("global_symbol", "main"), target.tvm)
