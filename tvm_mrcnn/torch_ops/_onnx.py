"""The nodes that mmcv writes to ONNX, for both of PyTorch's exporters."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from tvm_mrcnn.ops.window import Window
from tvm_mrcnn.torch_ops import _conv, _pool

_HALF_PIXEL_OPSET = 16  # from which RoiAlign says how it aligns


def roi_align(
    input: Tensor, rois: Tensor, size: list[int], scale: float, ratio: int, mode: str, aligned: bool
) -> Tensor:
    """The standard node, as in mmcv. Unlike mmcv's graph, this one is valid and right in every opset."""
    if mode == "max":
        warnings.warn("ONNX's RoiAlign takes another maximum than pool_mode='max': its results differ.", stacklevel=1)
    attributes = {"output_height": size[0], "output_width": size[1], "sampling_ratio": max(ratio, 0)}
    named = {**attributes, "spatial_scale": scale, "mode": mode}
    boxes, images = rois[:, 1:].to(input.dtype), rois[:, 0].long()
    if _opset() >= _HALF_PIXEL_OPSET:
        named["coordinate_transformation_mode"] = "half_pixel" if aligned else "output_half_pixel"
    elif aligned:
        boxes = boxes - 0.5 / scale

    def run(input: Tensor, boxes: Tensor, images: Tensor) -> Tensor:
        table = torch.cat([images[:, None].to(boxes.dtype), boxes], dim=1)
        shifts = named.get("coordinate_transformation_mode") == "half_pixel"
        return _pool.roi_pool(input, table, None, size, scale, ratio, mode, shifts, 0.0)

    return _node("RoiAlign", [input, boxes, images], named, (rois.shape[0], input.shape[1], *size), run)


def deform_roi_pool(
    input: Tensor, rois: Tensor, offset: Tensor | None, size: list[int], scale: float, ratio: int, gamma: float
) -> Tensor:
    def run(input: Tensor, rois: Tensor, offset: Tensor | None = None) -> Tensor:
        return _pool.roi_pool(input, rois, offset, size, scale, ratio, "avg", True, gamma)

    floats = {"spatial_scale": scale, "sampling_ratio": float(ratio), "gamma": gamma}
    attributes = {"pooled_height": size[0], "pooled_width": size[1], **floats}
    shape = (rois.shape[0], input.shape[1], *size)
    return _node("mmcv::MMCVDeformRoIPool", [input, rois, offset], attributes, shape, run)


def deform_conv(
    input: Tensor,
    offset: Tensor,
    mask: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    settings: tuple,
    extra: Mapping[str, int],
) -> Tensor:
    def run(input: Tensor, offset: Tensor, *rest: Tensor) -> Tensor:
        return _conv.deform_conv(input, offset, *[None] * (mask is None), *rest, *[None] * (bias is None), *settings)

    attributes = dict(zip(("stride", "padding", "dilation", "groups", "deform_groups"), settings, strict=True))
    window = Window((weight.shape[2], weight.shape[3]), *settings[:3])
    shape = (input.shape[0], weight.shape[0], *window.output_size(*input.shape[2:]))
    name = "mmcv::MMCVDeformConv2d" if mask is None else "mmcv::MMCVModulatedDeformConv2d"
    return _node(name, [input, offset, mask, weight, bias], {**attributes, **extra}, shape, run)


def _opset() -> int:
    if not torch.jit.is_tracing():
        return _HALF_PIXEL_OPSET  # the exporter that is built on torch.export starts above it
    from torch.onnx._internal.torchscript_exporter._globals import GLOBALS  # tracing has no public way to ask

    return GLOBALS.export_onnx_opset_version


def _node(
    name: str, inputs: Sequence[Tensor | None], attributes: dict[str, Any], shape: tuple, run: Callable[..., Tensor]
) -> Tensor:
    """`run` computes the node from the inputs that are given; the tracing exporter needs its real result."""
    given = [tensor for tensor in inputs if tensor is not None]
    if not torch.jit.is_tracing():
        custom = "::" in name
        return torch.onnx.ops.symbolic(
            name if custom else f"::{name}",
            given,
            attributes,
            dtype=given[0].dtype,
            shape=shape,
            version=1 if custom else None,
        )
    kinds = {int: "i", list: "i", float: "f", str: "s"}
    typed = {f"{key}_{kinds[type(value)]}": value for key, value in attributes.items()}

    class Node(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, *tensors: Tensor) -> Tensor:
            return run(*tensors)

        @staticmethod
        def symbolic(graph: Any, *values: Any) -> Any:
            sizes = [side if isinstance(side, int) else None for side in shape]
            return graph.op(name, *values, **typed).setType(values[0].type().with_sizes(sizes))

    return Node.apply(*given)
