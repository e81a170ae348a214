"""The passes from the templates' kernels to CUDA source.

The kernels arrive with their loops, buffers and barriers final, so they need few of TVM's passes. They survive the
stock pipeline too, whose analysis of buffer regions takes seconds for each.
"""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

import tvm
from tvm import s_tir, tirx
from tvm.s_tir import pipeline

_PIPELINE, _SOURCE_ONLY = "tvm_mrcnn.cuda", "TVM_COMPILE_FORCE_FALLBACK"

# Unrolling, common subexpressions and register allocation are left to the CUDA compiler, which does them anyway.
PASS_CONFIG = {
    "tirx.disable_storage_rewrite": True,
    "tirx.disable_cse_tir": True,
    "tirx.UnrollLoop": {"explicit_unroll": False},
}


@contextlib.contextmanager
def lowering() -> Iterator[str]:
    """Yields the name of the pipeline. While this is open, a CUDA module keeps its source and is not compiled."""
    before = os.environ.get(_SOURCE_ONLY)
    os.environ[_SOURCE_ONLY] = "1"
    try:
        yield _PIPELINE
    finally:
        if before is None:
            os.environ.pop(_SOURCE_ONLY, None)
        else:
            os.environ[_SOURCE_ONLY] = before


def _passes() -> tuple[Any, ...]:
    passes = [
        tirx.transform.FlattenBuffer(),
        tirx.transform.StmtSimplify(),
        tirx.transform.VerifyMemory(),
        tirx.transform.AnnotateEntryFunc(),
        s_tir.transform.InferFragment(),
        tirx.transform.SplitHostDevice(),
        tirx.transform.MakePackedAPI(),
    ]
    return tvm.ir.transform.Sequential(passes), pipeline.finalize_host_passes, tirx.transform.LowerIntrin


tirx.register_tir_pipeline(_PIPELINE, _passes)
