"""The masks' last layer, their windows, and pasting them."""

from tvm.script import tirx as T

from tvm_mrcnn.ops import masks as ops
from tvm_mrcnn.ops.kernel import Kernel
from tvm_mrcnn.schedules.llvm import plain
from tvm_mrcnn.schedules.llvm.selection import assembled, emit, fragment
from tvm_mrcnn.schedules.lowering import Lowering
from tvm_mrcnn.targets import Target


def build(op: ops.Paste) -> Kernel:
    """Detections go across threads. LLVM vectorises the loops over a row's bytes."""
    low = Lowering(ops.paste(op))
    sch, stage = low.sch, low.sch.get_sblock
    detection, y, byte = sch.get_loops(stage("result"))
    sch.compute_at(stage("stretched"), detection)
    sch.compute_at(stage("ringed"), detection)
    sch.compute_at(stage("level"), detection)  # read from the input, it would keep LLVM from vectorising
    sch.parallel(detection)
    for loop in (y, byte, sch.get_loops(stage("stretched"))[-1]):
        low.trim(loop)
    return Kernel(low.kernel(), "paste")


def windows(op: ops.Windows) -> Kernel:
    layout = ops.Layout(op)
    offsets, total = layout.offsets, layout.total

    @fragment
    def func() -> None:
        total[0] = T.int64(0)
        for d in range(layout.count):
            emit(layout.store_window(d))
            offsets[d] = total[0]
            total[0] = total[0] + layout.byte_count(d)

    return assembled("windows", layout.parameters, func.body)


def predictor(op: ops.Predictor, target: Target) -> Kernel:
    return Kernel(plain.build(ops.probabilities(op), target), "probabilities")
