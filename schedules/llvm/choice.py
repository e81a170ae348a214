"""Which algorithm a convolution gets, and with which knobs, before any tuning."""

from tvm_mrcnn.ops import winograd
from tvm_mrcnn.ops.conv import Conv
from tvm_mrcnn.schedules.llvm.conv import DirectKnobs
from tvm_mrcnn.schedules.llvm.tiles import default_tile, largest_divisor
from tvm_mrcnn.schedules.llvm.winograd import WinogradKnobs
from tvm_mrcnn.targets import Target


def convolution_knobs(op: Conv, pixels: int, target: Target) -> DirectKnobs | WinogradKnobs:
    rows, vectors = default_tile(target, op.stored_outputs)
    if winograd.applies(op):
        small = op.channels * op.outputs <= 64 * 64
        return WinogradKnobs(4, rows, vectors, 3 if small else 16, not small)
    if op.groups > 1:
        return DirectKnobs(10, 1, 2, 0, 1)
    if op.window.taps * op.channels > 4608:
        return DirectKnobs(
            rows,
            vectors,
            32,
            largest_divisor(op.stored_channels, 256),
            largest_divisor(op.stored_outputs // (vectors * target.lanes), 4),
        )
    return DirectKnobs(rows, vectors, 8, 0, 1)
