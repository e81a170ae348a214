"""Giving each operator its template and knobs."""

from typing import Any

from tvm import tirx

from tvm_mrcnn.ops.compute import Compute
from tvm_mrcnn.ops.kernel import Kernel
from tvm_mrcnn.schedules import backend_for
from tvm_mrcnn.targets import Target


class Dispatcher:
    """The `Backend` that a graph is built with. Layers of one shape share a kernel."""

    def __init__(self, target: Target, precision: str = "fp32") -> None:
        self.dtype = "float16" if precision == "fp16" else "float32"
        self._target, self._templates = target, backend_for(target)
        self._kernels: dict[tuple[Any, Any], Kernel] = {}

    def kernel(self, op: Any, rows: int) -> Kernel:
        knobs = self._templates.default_knobs(op, rows, self._target)
        if (op, knobs) not in self._kernels:
            self._kernels[op, knobs] = self._templates.build(op, knobs, self._target)
        return self._kernels[op, knobs]

    def plain(self, compute: Compute) -> tirx.PrimFunc:
        return self._templates.build_plain(compute, self._target)
