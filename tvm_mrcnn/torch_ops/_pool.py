"""The operator `tvm_mrcnn::roi_pool`, which is RoIAlign or, given offsets, deformable pooling; and its gradients."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from tvm_mrcnn.errors import InputError
from tvm_mrcnn.ops.compute import CHANNEL_MULTIPLE, round_up
from tvm_mrcnn.ops.roi_pool import RoiPool
from tvm_mrcnn.ops.roi_pool_gradients import PoolMapGradient, PoolOffsetGradient
from tvm_mrcnn.torch_ops._devices import device
from tvm_mrcnn.torch_ops._kernels import kernel
from tvm_mrcnn.torch_ops._layout import as_maps, empty, empty_maps, from_rows, to_rows


class _Call:
    """The arguments of one call, as the kernels take them."""

    def __init__(self, input: Tensor, rois: Tensor, offset: Tensor | None, *settings: Any) -> None:
        size, scale, ratio, mode, aligned, gamma = settings
        self.device, self.sizes = device(input.device), (len(input), *input.shape[2:])
        _check(input, rois, offset, size)
        # Scaled here, and with the channels as stored, so that more layers share a kernel.
        channels, gamma = round_up(input.shape[1], CHANNEL_MULTIPLE), None if offset is None else gamma
        self.op = RoiPool(channels, tuple(size), (1.0,), max(ratio, 0), aligned, mode, gamma=gamma)
        self._boxes = [rois.to(torch.float32, copy=True)]
        self._boxes[0][:, 1:] *= scale
        if offset is not None:
            self._boxes.append(to_rows(offset.flatten(1)[..., None, None]))

    def bands(self) -> Iterator[tuple[slice, list[Tensor]]]:
        """Runs of RoIs, with their offsets, few enough that their bins are still in cache when they are transposed."""
        count = round_up(self.device.band_bytes // (4 * self.op.bins * self.op.channels) + 1, CHANNEL_MULTIPLE)
        for first in range(0, len(self._boxes[0]), count):
            band = slice(first, first + count)
            yield band, [boxes[band] for boxes in self._boxes]


def _check(input: Tensor, rois: Tensor, offset: Tensor | None, size: Sequence[int]) -> None:
    if any(other is not None and other.device != input.device for other in (rois, offset)):
        raise InputError(f"The RoIs and offsets must be on {input.device}, as the input is.")
    if offset is not None and offset.shape != (len(rois), 2, *size):
        raise InputError(f"The offsets must have the shape {(len(rois), 2, *size)}, not {tuple(offset.shape)}.")
    if 0 in input.shape[1:]:
        raise InputError(f"Cannot pool from an input of the shape {tuple(input.shape)}, which is empty.")
    index = rois[:, 0]
    if (wrong := ~((index >= 0) & (index < len(input)) & (index == index.trunc()))).any():
        row = int(wrong.nonzero()[0])
        raise InputError(f"RoI {row} has the batch index {index[row].item():g}, but the batch holds {len(input)} maps.")


@torch.library.custom_op("tvm_mrcnn::roi_pool", mutates_args=())
def roi_pool(
    input: Tensor,
    rois: Tensor,
    offset: Tensor | None,
    output_size: Sequence[int],
    spatial_scale: float,
    sampling_ratio: int,
    pool_mode: str,
    aligned: bool,
    gamma: float,
) -> Tensor:
    with device(input.device).launching():
        call = _Call(input, rois, offset, output_size, spatial_scale, sampling_ratio, pool_mode, aligned, gamma)
        output, x = _output(input, rois, offset, output_size), to_rows(input)
        for band, boxes in call.bands():
            rows = empty(x, len(boxes[0]) * call.op.bins, x.shape[1])
            kernel(call.op, call.device)(x, *boxes, *call.sizes, rows)
            output[band] = as_maps(rows, output[band].shape)
        return output


@torch.library.custom_op("tvm_mrcnn::roi_pool_backward", mutates_args=())
def _backward(
    gradient: Tensor,
    input: Tensor,
    rois: Tensor,
    offset: Tensor | None,
    output_size: Sequence[int],
    spatial_scale: float,
    sampling_ratio: int,
    pool_mode: str,
    aligned: bool,
    gamma: float,
    wanted: Sequence[bool],
) -> list[Tensor]:
    """Those that are `wanted` of the gradients of the input and the offsets."""
    with device(input.device).launching():
        call = _Call(input, rois, offset, output_size, spatial_scale, sampling_ratio, pool_mode, aligned, gamma)
        op, is_max = call.op, pool_mode == "max"
        x = [to_rows(input)] if is_max or wanted[1] else []
        of_map = empty(input, input[:, :1].numel() if wanted[0] else 0, op.channels).zero_()
        of_offsets = empty(input, len(rois), op.stored_offsets).zero_()
        for band, boxes in call.bands():
            rows = to_rows(gradient[band])
            if wanted[0]:
                kernel(PoolMapGradient(op), call.device)(rows, *x[:is_max], *boxes, *call.sizes, of_map)
            if wanted[1] and gamma:  # with gamma 0 the offsets have no effect, and their kernel nothing to compute
                kernel(PoolOffsetGradient(op), call.device)(rows, *x, *boxes, *call.sizes, of_offsets[band])
        results = [from_rows(of_map, input)] if wanted[0] else []
        if wanted[1] and offset is not None:
            values = of_offsets[:, : 2 * op.bins].reshape(offset.shape)
            results.append(empty_maps(offset, offset.shape).copy_(values))
        return results


@roi_pool.register_fake
def _output(input: Tensor, rois: Tensor, offset: Tensor | None, output_size: Sequence[int], *_: Any) -> Tensor:
    return input.new_empty((rois.shape[0], input.shape[1], *output_size))


@_backward.register_fake
def _gradients(gradient: Tensor, input: Tensor, rois: Tensor, offset: Tensor, *settings: Any) -> list[Tensor]:
    return [empty_maps(of, of.shape) for of, wanted in zip((input, offset), settings[-1], strict=True) if wanted]


def _save(ctx: Any, inputs: tuple, output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:3])
    ctx.settings = inputs[3:]


def _differentiate(ctx: Any, gradient: Tensor) -> tuple:
    wanted = [ctx.needs_input_grad[0], ctx.needs_input_grad[2]]
    found = iter(_backward(gradient, *ctx.saved_tensors, *ctx.settings, wanted) if any(wanted) else ())
    of_input, of_offset = (next(found) if is_wanted else None for is_wanted in wanted)
    return of_input, None, of_offset, *[None] * len(ctx.settings)


roi_pool.register_autograd(_differentiate, setup_context=_save)
