"""Giving each operator its template and knobs: tuned ones where a log has them, and otherwise the defaults."""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from tvm import tirx

from tvm_mrcnn.compiler import logs
from tvm_mrcnn.compiler.knobs import Superseded, knobs_of, space_of
from tvm_mrcnn.ops.compute import Compute
from tvm_mrcnn.ops.kernel import Kernel
from tvm_mrcnn.schedules import backend_for
from tvm_mrcnn.targets import Target

_SIZE_REACH = 1.5  # a record serves outputs with up to so many times more or fewer rows than it was tuned for


class Dispatcher:
    """The `Kernels` that a graph is built with. Layers of one shape share a kernel."""

    def __init__(self, target: Target, precision: str = "fp32", records: Iterable[logs.Measurement] = ()) -> None:
        self.dtype = "float16" if precision == "fp16" else "float32"
        self._target, self._templates = target, backend_for(target)
        self._kernels: dict[tuple[Any, Any], Kernel] = {}
        self._winners: dict[str, list[logs.Measurement]] = defaultdict(list)
        for record in logs.winners(records):
            self._winners[logs.canonical(record.op)].append(record)
        self._tuned: set[Kernel] = set()
        self._misfits: dict[int, str] = {}

    @property
    def tuned_kernels(self) -> int:
        return len(self._tuned)

    @property
    def notices(self) -> list[str]:
        if not self._misfits:
            return []
        reasons = "; ".join(sorted(set(self._misfits.values()))[:3])
        return [f"Skipped tuning records that no longer fit their template: {len(self._misfits)} ({reasons})."]

    def kernel(self, op: Any, rows: int) -> Kernel:
        return self._tuned_kernel(op, rows) or self._built(op, self._templates.default_knobs(op, rows, self._target))

    def serves(self, kind: type) -> bool:
        return self._templates.serves(kind, self._target)

    def plain(self, compute: Compute) -> tirx.PrimFunc:
        return self._templates.build_plain(compute, self._target)

    def _built(self, op: Any, knobs: Any) -> Kernel:
        if (op, knobs) not in self._kernels:
            self._kernels[op, knobs] = self._templates.build(op, knobs, self._target)
        return self._kernels[op, knobs]

    def _tuned_kernel(self, op: Any, rows: int) -> Kernel | None:
        def distance(record: logs.Measurement) -> float:
            return abs(math.log(record.rows) - math.log(max(rows, 1)))

        for record in sorted(self._winners.get(logs.canonical(logs.encode_op(op)), ()), key=distance):
            default = self._templates.default_knobs(op, rows, self._target)
            if default is None or distance(record) > math.log(_SIZE_REACH):
                break
            try:
                beaten = self._templates.default_knobs(op, record.rows, self._target)
                kernel = self._built(op, knobs_of(record, beaten, space_of(op, beaten, self._target)))
            except Superseded:
                continue
            except ValueError as error:
                self._misfits[id(record)] = str(error)
            else:
                self._tuned.add(kernel)
                return kernel
        return None
