"""The operator `tvm_mrcnn::deform_conv2d`, which is DCNv2 or, without a mask, DCNv1; and its gradients."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tvm_mrcnn.errors import InputError
from tvm_mrcnn.ops.arguments import deformable_conv, pair
from tvm_mrcnn.ops.compute import CHANNEL_MULTIPLE, round_up
from tvm_mrcnn.ops.conv import Conv
from tvm_mrcnn.ops.conv_gradients import ColumnGradient, Columns, MapGradient, OffsetGradient, WeightGradient
from tvm_mrcnn.ops.packing import Packing
from tvm_mrcnn.ops.window import Window
from tvm_mrcnn.torch_ops._devices import Device, device
from tvm_mrcnn.torch_ops._kernels import kernel
from tvm_mrcnn.torch_ops._layout import as_maps, empty, empty_maps, from_rows, to_rows


def _described(tensors: Sequence[Tensor | None], *settings: Any) -> Conv:
    if len(places := {str(tensor.device) for tensor in tensors if tensor is not None}) > 1:
        raise InputError(f"A deformable convolution's tensors must be on one device, not on {sorted(places)}.")
    return deformable_conv(*(None if tensor is None else tuple(tensor.shape) for tensor in tensors), *settings)


def _repacked(packing: Packing, weight: Tensor, place: Device) -> Tensor:
    result = empty(weight, *(packing.plain_shape if packing.inverse else packing.packed_shape))
    kernel(packing, place)(weight.float(), result)
    return result


def _panel(op: object, position: int, place: Device) -> int:
    panel = kernel(op, place).last_sides[position]
    assert panel is not None
    return panel


@torch.library.custom_op("tvm_mrcnn::deform_conv2d", mutates_args=())
def deform_conv(
    input: Tensor,
    offset: Tensor,
    mask: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
    deform_groups: int,
) -> Tensor:
    place, settings = device(input.device), (stride, padding, dilation, groups, deform_groups)
    op = _described([input, offset, mask, weight, bias], *settings)
    output = _output(input, offset, mask, weight, bias, *settings)
    if not len(input):
        return output
    with place.launching():
        stored_bias = empty(input, op.stored_outputs).zero_()
        if bias is not None:
            stored_bias[: op.outputs] = bias
        packed = _repacked(Packing(op, _panel(op, 2, place)), weight, place)
        offsets = to_rows(offset) if mask is None else to_rows(offset, mask)
        rows = empty(input, len(offsets), op.stored_outputs)
        kernel(op, place)(to_rows(input), offsets, packed, stored_bias, len(input), *input.shape[2:], rows)
        return output.copy_(as_maps(rows, output.shape))


@torch.library.custom_op("tvm_mrcnn::deform_conv2d_backward", mutates_args=())
def _backward(
    gradient: Tensor,
    input: Tensor,
    offset: Tensor,
    mask: Tensor | None,
    weight: Tensor,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
    deform_groups: int,
    wanted: Sequence[bool],
) -> list[Tensor]:
    """Those that are `wanted` of the gradients of the input, the offsets, the mask and the weight."""
    place = device(input.device)
    op = _described([input, offset, mask, weight, None], stride, padding, dilation, groups, deform_groups)
    with place.launching():
        offsets = to_rows(offset) if mask is None else to_rows(offset, mask)
        bands = _Bands(op, place, to_rows(gradient), to_rows(input), offsets, (len(input), *input.shape[2:]))
        results = []
        if any(wanted[:3]):
            of_map, of_offsets = bands.sampling_gradients(weight, wanted[0], wanted[1] or wanted[2])
            sources = [(of_map, input, 0), (of_offsets, offset, 0), (of_offsets, mask, offset.shape[1])]
            for (rows, like, first), is_wanted in zip(sources, wanted, strict=False):
                if is_wanted and like is not None:
                    results.append(from_rows(rows, like, first))
        if wanted[3]:
            results.append(empty_maps(weight, weight.shape).copy_(bands.weight_gradient()))
        return results


class _Bands:
    """The backward pass, a band of output pixels at a time, so that only a band's columns exist."""

    def __init__(self, op: Conv, place: Device, gradient: Tensor, x: Tensor, offsets: Tensor, sizes: tuple) -> None:
        self._op, self._place, self._x, self._offsets, self._sizes = op, place, x, offsets, sizes
        width = op.window.taps * op.stored_channels
        length = round_up(place.band_bytes // (4 * width) + 1, CHANNEL_MULTIPLE)
        room, firsts = empty(x, min(length, len(gradient)), width), range(0, len(gradient), length)
        self._bands = [(first, gradient[first : first + length], room[: len(gradient) - first]) for first in firsts]

    def sampling_gradients(self, weight: Tensor, for_map: bool, for_offsets: bool) -> tuple[Tensor, Tensor]:
        op, place, x, offsets = self._op, self._place, self._x, self._offsets
        packed = _repacked(Packing(op, _panel(ColumnGradient(op), 1, place), transposed=True), weight, place)
        of_map, of_offsets = empty(x, len(x) * for_map, x.shape[1]).zero_(), torch.empty_like(offsets)
        for first, gradient, of_columns in self._bands:
            kernel(ColumnGradient(op), place)(gradient, packed, of_columns)
            if for_map:
                kernel(MapGradient(op), place)(of_columns, offsets, *self._sizes, first, of_map)
            if for_offsets:
                kernel(OffsetGradient(op), place)(of_columns, x, offsets, *self._sizes, first, of_offsets)
        return of_map, of_offsets

    def weight_gradient(self) -> Tensor:
        op, place = self._op, self._place
        unpacking = Packing(op, _panel(WeightGradient(op), -1, place), transposed=True, inverse=True)
        total = empty(self._x, *unpacking.packed_shape).zero_()
        for first, gradient, columns in self._bands:
            kernel(Columns(op), place)(self._x, self._offsets, *self._sizes, first, len(columns), columns)
            kernel(WeightGradient(op), place)(gradient, columns, total)
        return _repacked(unpacking, total, place)


@deform_conv.register_fake
def _output(input: Tensor, offset: Tensor, mask: Any, weight: Tensor, bias: Any, *settings: Any) -> Tensor:
    window = Window((weight.shape[2], weight.shape[3]), *map(pair, settings[:3]))
    return empty_maps(input, (input.shape[0], weight.shape[0], *window.output_size(*input.shape[2:])), offset.dtype)


@_backward.register_fake
def _gradients(gradient: Tensor, *arguments: Any) -> list[Tensor]:
    return [empty_maps(of, of.shape) for of, wanted in zip(arguments[:4], arguments[-1], strict=True) if wanted]


def _save(ctx: Any, inputs: tuple, output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:4])
    ctx.settings, ctx.bias_dtype = inputs[5:], None if inputs[4] is None else inputs[4].dtype


def _differentiate(ctx: Any, gradient: Tensor) -> tuple:
    wanted = list(ctx.needs_input_grad[:4])
    found = iter(_backward(gradient, *ctx.saved_tensors, *ctx.settings, wanted) if any(wanted) else ())
    of_bias = gradient.sum((0, 2, 3), dtype=ctx.bias_dtype) if ctx.needs_input_grad[4] else None
    return *(next(found) if is_wanted else None for is_wanted in wanted), of_bias, *[None] * len(ctx.settings)


deform_conv.register_autograd(_differentiate, setup_context=_save)
