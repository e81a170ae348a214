"""Depthwise convolution: a thread per output, with neighbouring threads on neighbouring channels."""

import functools

from tvm_mrcnn.ops import depthwise as ops
from tvm_mrcnn.ops.depthwise import Depthwise
from tvm_mrcnn.ops.kernel import Kernel
from tvm_mrcnn.schedules.cuda import plain
from tvm_mrcnn.targets import Target


def build(op: Depthwise, target: Target) -> Kernel:
    func = plain.build(ops.depthwise(op, pixels=1, staged=False), target)
    return Kernel(func, ops.kernel_name(op), functools.partial(ops.pack, op), 2 * op.window.taps * op.stored_channels)
