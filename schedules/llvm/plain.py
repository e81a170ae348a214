"""The schedule for computes that need no template of their own: each stage is one threaded, vectorised loop nest."""

from tvm import s_tir, tirx

from tvm_mrcnn.ops.compute import Compute
from tvm_mrcnn.schedules.lowering import Block, Loop, Lowering
from tvm_mrcnn.targets import Target

_LONGEST_UNROLLED = 9  # a last axis this short is a record's fields, chosen by selects that unrolling removes


def build(compute: Compute, target: Target) -> tirx.PrimFunc:
    low = Lowering(compute)
    for block in low.sch.get_child_blocks(low.sch.get_sblock("root")):
        _schedule(low.sch, block, target.lanes)
    return low.kernel()


def _schedule(sch: s_tir.Schedule, block: Block, lanes: int) -> None:
    loops = sch.get_loops(block)
    spatial = sum(axis.iter_type == tirx.IterVar.DataPar for axis in sch.get(block).iter_vars)
    outer, last = loops[0], loops[spatial - 1]
    if spatial > 1 and _in_whole_vectors(sch, last, lanes):
        sch.reorder(*loops[spatial:], last)
        sch.vectorize(sch.split(last, [None, lanes])[1])
    elif spatial > 1 and 0 < _constant_extent(sch, last) <= _LONGEST_UNROLLED:
        sch.reorder(*loops[spatial:], last)
        sch.unroll(last)
    if _constant_extent(sch, outer) != 1:
        sch.parallel(outer)
    if len(loops) > spatial:
        sch.decompose_reduction(block, loops[spatial])


def _constant_extent(sch: s_tir.Schedule, loop: Loop) -> int:
    extent = sch.get(loop).extent
    return extent.value if isinstance(extent, tirx.IntImm) else 0


def _in_whole_vectors(sch: s_tir.Schedule, loop: Loop, lanes: int) -> bool:
    extent = _constant_extent(sch, loop)
    return extent > 0 and extent % lanes == 0
