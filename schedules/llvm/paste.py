"""Mask paste: detections across threads. LLVM vectorises the loops over a row's bytes."""

from tvm_mrcnn.ops import masks as ops
from tvm_mrcnn.ops.kernel import Kernel
from tvm_mrcnn.schedules.lowering import Lowering


def build(op: ops.Paste) -> Kernel:
    low = Lowering(ops.paste(op))
    sch, stage = low.sch, low.sch.get_sblock
    detection, y, byte = sch.get_loops(stage("result"))
    sch.compute_at(stage("stretched"), detection)
    sch.compute_at(stage("ringed"), detection)
    sch.parallel(detection)
    for loop in (y, byte, sch.get_loops(stage("stretched"))[-1]):
        low.trim(loop)
    return Kernel(low.kernel(), "paste")
