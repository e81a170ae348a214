"""How operators run: a template per operator and back end, each with a dataclass of knobs."""

import contextlib
import importlib
from collections.abc import Iterator
from typing import cast

import tvm
from tvm import tirx

from tvm_mrcnn.schedules.backend import Backend, Templates
from tvm_mrcnn.targets import Target


def backend_for(target: Target) -> Templates:
    return Templates(cast(Backend, importlib.import_module(f"{__name__}.{target.tvm.kind.name}")))


def pass_context(target: Target) -> tvm.ir.transform.PassContext:
    """The options under which the templates' kernels are compiled."""
    # On a CPU these two take a third of the compile time, and LLVM does their work anyway.
    skipped = ["tirx.RemoveNoOp", "s_tir.HoistIfThenElse"] if target.device == "cpu" else []
    return tvm.ir.transform.PassContext(config=backend_for(target).backend.PASS_CONFIG, disabled_pass=skipped)


@contextlib.contextmanager
def lowering_for(target: Target) -> Iterator[str]:
    """The context in which we build, and the name of the TIR pipeline to build with.

    What is built for CUDA holds source: `compiler.export.write_library` gives it its machine code.
    """
    with target.tvm, pass_context(target), backend_for(target).backend.lowering() as pipeline:
        yield pipeline


def compile_kernel(func: tirx.PrimFunc, target: Target) -> tvm.runtime.Module:
    """One kernel by itself, as the function `main` of a module."""
    with lowering_for(target) as pipeline:
        return tirx.build(func.with_attr("global_symbol", "main"), target.tvm, pipeline)
