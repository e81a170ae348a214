"""Sums and maxima that every thread of a warp or a block gets. All of those threads must call these."""

import operator
from collections.abc import Callable

from tvm import tirx

from tvm_mrcnn.ops.compute import Expr, as_type, dtype_of
from tvm_mrcnn.schedules.code import WARP, Code

_DISTANCES = [1 << bit for bit in range(WARP.bit_length() - 1)]


def warp_reduce(
    code: Code, value: Expr, combine: Callable[[Expr, Expr], Expr] = operator.add, team: int = WARP
) -> Expr:
    """Over each `team` neighbouring threads."""
    for distance in _DISTANCES[: team.bit_length() - 1]:
        value = code.let("both", combine(value, _exchanged(code, value, distance)))
    return value


def block_max(code: Code, value: Expr, thread: Expr, threads: int) -> Expr:
    """Before this runs again, the block must pass a barrier."""
    maxima = _per_warp(code, warp_reduce(code, value, tirx.max), thread, threads)
    largest = code.variable("largest", maxima[0])
    with code.loop(threads // WARP, "warp", unroll=True) as warp:
        code.store(largest, 0, tirx.max(largest[0], maxima[warp]))
    return code.settled(largest)


def block_scan(code: Code, value: Expr, thread: Expr, threads: int) -> tuple[Expr, Expr]:
    """The sum of the earlier threads' values, and of all. It has a barrier."""
    zero, value = as_type(0, dtype_of(value)), code.let("term", value)
    before, total = code.variable("before", zero), code.variable("total", zero)
    for distance in _DISTANCES:
        other = _exchanged(code, value, distance)
        code.store(before, 0, before[0] + tirx.Select(thread & distance != 0, other, zero))
        value = code.let("both", value + other)
    sums = _per_warp(code, value, thread, threads)
    with code.loop(threads // WARP, "warp", unroll=True) as warp:
        code.store(before, 0, before[0] + tirx.Select(warp < thread // WARP, sums[warp], zero))
        code.store(total, 0, total[0] + sums[warp])
    return code.settled(before), code.settled(total)


def _exchanged(code: Code, value: Expr, distance: int) -> Expr:
    everyone = tirx.const(0xFFFFFFFF, "uint32")
    return code.let("other", tirx.call_extern(dtype_of(value), "__shfl_xor_sync", everyone, value, distance))


def _per_warp(code: Code, value: Expr, thread: Expr, threads: int) -> tirx.Buffer:
    values = code.array("per_warp", [threads // WARP], dtype_of(value), "shared")
    with code.when(thread % WARP == 0):
        code.store(values, thread // WARP, value)
    code.barrier()
    return values
