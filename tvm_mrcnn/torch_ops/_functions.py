"""mmcv's four functions. Where mmcv asserts, they raise AssertionError too."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tvm_mrcnn.errors import InputError
from tvm_mrcnn.ops import arguments
from tvm_mrcnn.ops.arguments import Pair
from tvm_mrcnn.torch_ops import _onnx
from tvm_mrcnn.torch_ops._conv import deform_conv
from tvm_mrcnn.torch_ops._pool import roi_pool

Rois = Tensor | Sequence[Tensor]


def roi_align(
    input: Tensor,
    rois: Rois,
    output_size: Pair,
    spatial_scale: float = 1.0,
    sampling_ratio: int = 0,
    pool_mode: str = "avg",
    aligned: bool = True,
) -> Tensor:
    """(R, C, *output_size) from maps (N, C, H, W).

    `rois` is (R, 5), each row (batch index, x1, y1, x2, y2), or a list with the (L, 4) boxes of each map.
    With `aligned`, a box from 0 to 1 covers exactly cell 0. torchvision's default is the opposite.
    """
    require(pool_mode in ("max", "avg"), f"pool_mode must be 'avg' or 'max', not {pool_mode!r}.")
    settings = list(arguments.output_size(output_size)), float(spatial_scale), int(sampling_ratio), pool_mode
    rois = roi_table(input, rois)
    if torch.onnx.is_in_onnx_export():
        return _onnx.roi_align(input, rois, *settings, bool(aligned))
    return roi_pool(input, rois, None, *settings, bool(aligned), 0.0)


def deform_roi_pool(
    input: Tensor,
    rois: Rois,
    offset: Tensor | None,
    output_size: Pair,
    spatial_scale: float = 1.0,
    sampling_ratio: int = 0,
    gamma: float = 0.1,
) -> Tensor:
    """Aligned, averaging RoIAlign whose bins move by `gamma * offset` times the RoI's size.

    `offset` is (R, 2, *output_size), with x in plane 0 and y in plane 1.
    """
    settings = list(arguments.output_size(output_size)), float(spatial_scale), int(sampling_ratio)
    rois = roi_table(input, rois)
    if torch.onnx.is_in_onnx_export():
        return _onnx.deform_roi_pool(input, rois, offset, *settings, float(gamma))
    return roi_pool(input, rois, offset, *settings, "avg", True, float(gamma))


def modulated_deform_conv2d(
    input: Tensor,
    offset: Tensor,
    mask: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Pair = 1,
    padding: Pair = 0,
    dilation: Pair = 1,
    groups: int = 1,
    deform_groups: int = 1,
) -> Tensor:
    """DCNv2. The channels of `offset` are ordered (deform group, kernel row, kernel column, dy then dx).

    Those of `mask` lack the last of these. The result has the type of `offset`, which is the one that autocast lowers.
    """
    _check_floating("offset", offset)
    settings = _conv_settings(input, weight, stride, padding, dilation, groups, deform_groups)
    if torch.onnx.is_in_onnx_export():
        return _onnx.deform_conv(input, offset, mask, weight, bias, settings, {})
    return deform_conv(input, offset, mask, weight, bias, *settings)


def deform_conv2d(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    stride: Pair = 1,
    padding: Pair = 0,
    dilation: Pair = 1,
    groups: int = 1,
    deform_groups: int = 1,
    bias: bool = False,
    im2col_step: int = 32,
) -> Tensor:
    """DCNv1: `modulated_deform_conv2d` without mask or bias. `im2col_step` only goes into ONNX files."""
    _check_floating("offset", offset)
    settings = _conv_settings(input, weight, stride, padding, dilation, groups, deform_groups)
    require(bias is False, "Only support bias is False.")
    if torch.onnx.is_in_onnx_export():
        return _onnx.deform_conv(input, offset, None, weight, None, settings, {"bias": 0, "im2col_step": im2col_step})
    return deform_conv(input, offset, None, weight, None, *settings)


def require(condition: bool, message: str) -> None:
    if not condition:
        raise AssertionError(message)


def roi_table(input: Tensor, rois: Rois) -> Tensor:
    """The RoIs as (R, 5)."""
    arguments.check_maps(input.shape)
    _check_floating("input", input)
    if isinstance(rois, Tensor):
        require(
            rois.dim() == 2 and (torch.jit.is_tracing() or rois.shape[1] == 5), "RoI must be (idx, x1, y1, x2, y2)!"
        )
        return rois
    require(all(boxes.dim() == 2 and boxes.shape[1] == 4 for boxes in rois), "Boxes must be (x1, y1, x2, y2)!")
    rows = [torch.nn.functional.pad(boxes.float(), (1, 0), value=image) for image, boxes in enumerate(rois)]
    return torch.cat(rows) if rows else input.new_zeros((0, 5))


def _conv_settings(
    input: Tensor, weight: Tensor, stride: Pair, padding: Pair, dilation: Pair, groups: int, deform_groups: int
) -> tuple:
    window = arguments.conv_window(input.shape, weight.shape, stride, padding, dilation)
    return list(window.stride), list(window.padding), list(window.dilation), int(groups), int(deform_groups)


def _check_floating(name: str, tensor: Tensor) -> None:
    """For the tensor whose type the result takes."""
    if not tensor.is_floating_point():
        raise InputError(f"The {name} must be of a floating-point type, not {tensor.dtype}.")
