"""Depthwise convolution.

The loops, outermost first: line, tile of pixels, vector of channels, row of the window. A tile's sums stay in
registers, and each input under a row of the window is loaded once for all the taps that read it.
"""

import functools
from dataclasses import dataclass
from typing import Any

from tvm_mrcnn.ops import depthwise as ops
from tvm_mrcnn.ops.depthwise import Depthwise
from tvm_mrcnn.ops.kernel import Kernel
from tvm_mrcnn.schedules.lowering import Lowering
from tvm_mrcnn.targets import Target


@dataclass(frozen=True)
class DepthwiseKnobs:
    pixels: int  # of a tile

    @classmethod
    def default(cls, op: Depthwise, target: Target) -> "DepthwiseKnobs":
        """Up to 8 sums, which hide an FMA's latency, if the registers also hold their inputs and a weight."""
        return cls(next((pixels for pixels in (8, 6, 4) if pixels + op.reach(pixels) < target.registers), 4))


def candidates() -> dict[type, dict[str, list[Any]]]:
    return {DepthwiseKnobs: {"pixels": [2, 4, 6, 8, 10, 12]}}


def build(op: Depthwise, knobs: DepthwiseKnobs, target: Target) -> Kernel:
    low = Lowering(ops.depthwise(op, knobs.pixels))
    sch = low.sch
    strip, sums, result = map(sch.get_sblock, ("strip", "sums", "result"))
    line, _, pixel, channel = sch.get_loops(result)
    vector, lane = sch.split(channel, [None, target.lanes])
    sch.reorder(vector, pixel, lane)
    sch.vectorize(lane)

    sch.compute_at(sums, vector, preserve_unit_loops=True)
    *_, pixel, lane, ky, kx = sch.get_loops(sums)
    sch.reorder(ky, kx, pixel, lane)
    sch.compute_at(strip, ky, preserve_unit_loops=True)
    *_, step, strip_lane = sch.get_loops(strip)
    for block in (strip, sums):
        sch.set_scope(block, 0, "local")
    for loop in (kx, pixel, step):
        sch.unroll(loop)
    for loop in (lane, strip_lane):
        sch.vectorize(loop)
    sch.parallel(line)
    sch.decompose_reduction(sums, ky)
    flops = 2 * op.window.taps * op.stored_channels
    return Kernel(low.kernel(), ops.kernel_name(op), functools.partial(ops.pack, op), flops)
