"""The compiler: schedule dispatch, the pass list and export."""

from tvm_mrcnn.compiler.build import compile_model

__all__ = ["compile_model"]
