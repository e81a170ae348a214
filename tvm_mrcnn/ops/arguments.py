"""mmcv's arguments, checked and turned into our descriptions of operators. Shapes are (N, C, H, W)."""

import numbers
from collections.abc import Sequence
from typing import Any

from tvm_mrcnn.errors import InputError
from tvm_mrcnn.ops.conv import Conv
from tvm_mrcnn.ops.deform_sampling import Deformation
from tvm_mrcnn.ops.window import Window

Pair = int | Sequence[int]
Shape = Sequence[Any]  # a side that is no Python int is symbolic, and is not checked


def pair(value: Any) -> tuple[int, int]:
    values = [value] if isinstance(value, numbers.Integral) else list(value)
    if len(values) not in (1, 2):
        raise InputError(f"Expected a number or a pair (height, width), not {value}.")
    return int(values[0]), int(values[-1])


def output_size(value: Pair) -> tuple[int, int]:
    if min(size := pair(value)) < 1:
        raise InputError(f"output_size must be positive, not {size}.")
    return size


def check_maps(shape: Shape) -> None:
    if len(shape) != 4:
        raise InputError(f"Expected 4D tensor as input, got {len(shape)}D tensor instead.")


def check_shape(name: str, shape: Shape | None, wanted: Shape) -> None:
    if shape is None:
        return
    known = [(a, b) for a, b in zip(shape, wanted, strict=False) if isinstance(a, int) and isinstance(b, int)]
    if len(shape) != len(wanted) or any(a != b for a, b in known):
        raise InputError(f"The {name} must have the shape {tuple(wanted)}, not {tuple(shape)}.")


def conv_window(input: Shape, weight: Shape, stride: Pair, padding: Pair, dilation: Pair) -> Window:
    check_maps(input)
    if len(weight) != 4:
        raise InputError(f"The weight must be (outputs, channels / groups, height, width), not {tuple(weight)}.")
    window = Window((weight[2], weight[3]), pair(stride), pair(padding), pair(dilation))
    if min(*window.stride, *window.dilation) < 1 or min(window.padding) < 0:
        raise InputError(f"Stride and dilation must be positive and padding must not be negative, unlike in {window}.")
    output = (input[0], weight[0], *window.output_size(input[2], input[3]))
    if any(isinstance(side, int) and side < 1 for side in output[2:]):
        raise InputError(f"convolution input is too small (output would be {'x'.join(map(str, output))})")
    return window


def deformable_conv(input: Any, offset: Any, mask: Any, weight: Any, bias: Any, *settings: Any) -> Conv:
    """From the shapes of the tensors, then stride, padding, dilation, groups and deform_groups."""
    stride, padding, dilation, groups, deform_groups = settings
    window, channels, outputs = conv_window(input, weight, stride, padding, dilation), input[1], weight[0]
    if 0 in (*input[1:], *weight):
        raise InputError(f"Cannot convolve an input of {tuple(input)} with a weight of {tuple(weight)}: one is empty.")
    if groups < 1 or outputs % groups or weight[1] * groups != channels:
        raise InputError(f"A weight of {tuple(weight)} does not fit {channels} input channels in {groups} groups.")
    if deform_groups < 1 or channels % deform_groups:
        raise InputError(f"{channels} input channels cannot be divided into {deform_groups} deform_groups.")
    samples, size = deform_groups * window.taps, window.output_size(input[2], input[3])
    check_shape("offset", offset, (input[0], 2 * samples, *size))
    check_shape("mask", mask, (input[0], samples, *size))
    check_shape("bias", bias, (outputs,))
    deformation = Deformation(deform_groups, "none" if mask is None else "factor")
    return Conv(channels, outputs, window, groups, deformation=deformation)
