"""RoIAlign, deformable RoI pooling and deformable convolution, as ONNX, mmcv and torchvision write them."""

import dataclasses
import functools
from typing import Any

import numpy as np
from tvm import te, tirx

from tvm_mrcnn.graph.builder import Tensor, tensor_type
from tvm_mrcnn.graph.layers import Map
from tvm_mrcnn.importers.lowering import elementwise, indexing, products
from tvm_mrcnn.importers.lowering.emitter import Emitter, Operand, in_matrix
from tvm_mrcnn.importers.lowering.registry import lowers
from tvm_mrcnn.importers.lowering.sizes import Unfit, product
from tvm_mrcnn.importers.lowering.values import CHANNELS_LAST, Value
from tvm_mrcnn.ops.arguments import pair
from tvm_mrcnn.ops.compute import Expr, Tiled, f32, placed
from tvm_mrcnn.ops.conv import Conv
from tvm_mrcnn.ops.deform_sampling import Deformation
from tvm_mrcnn.ops.packing import Packing, repacked
from tvm_mrcnn.ops.roi_pool import RoiPool, Samples


@lowers("RoiPool", mode=["avg", "max", "largest corner"])
def roi_pool(
    low: Emitter,
    x: Operand,
    rois: Operand,
    offsets: Operand | None = None,
    *,
    size: Any,
    scale: float,
    ratio: int,
    aligned: bool,
    mode: str = "avg",
    gamma: float = 0.0,
) -> Value:
    """`rois` has rows of (image, x1, y1, x2, y2)."""
    if min(size := pair(size)) < 1:
        raise Unfit(f"its output size {size} is not positive")
    source, count = low.map(low.value(x), low.graph.dtype), rois.shape[0]
    for side in (source.images, source.height, source.width):
        low.positive(side)
    table = elementwise.apply(low, f32, low.fit(low.value(rois), (count, 5), "list of RoIs"), dtype="float32")
    kind: Any = "avg" if mode == "avg" else "max"
    op = RoiPool(source.channels, size, (scale,), max(ratio, 0), bool(aligned), kind, dtype=low.graph.dtype)
    inputs, sides = [source.tensor, low.array(table)], [source.images, source.height, source.width]
    if offsets is not None:
        moves = indexing.flatten(low, low.fit(low.value(offsets), (count, 2, *size), "offset"))
        inputs.append(low.matrix(moves, (0, 1), "float32"))
        op = dataclasses.replace(op, gamma=gamma)
    if mode == "largest corner":
        tensor = low.graph.compute(_largest_corner, *inputs, *sides, op=op)
    else:
        result = tensor_type((product([count, op.bins]), op.stored_channels), op.dtype)
        tensor = low.graph.call(op, low.layer, inputs, sides, result)
    return in_matrix(tensor, (count, source.channels, *size))


def _largest_corner(x: te.Tensor, rois: te.Tensor, images: Expr, height: Expr, width: Expr, *, op: RoiPool) -> Tiled:
    """ONNX's maximum is over the weighted neighbours of every sample, not over the samples."""
    samples = Samples(op, rois, None, images, [(height, width)])

    def sample(at: tuple, i: Expr, j: Expr, c: Expr) -> Expr:
        corners = [samples.neighbour(at, i, j, tirx.const(corner, "int64")) for corner in range(4)]
        return functools.reduce(tirx.max, (f32(x[corner.row, c]) * corner.weight for corner in corners))

    pooled = samples.pooled(op.stored_channels, sample)

    def finish(r: Expr, y: Expr, x_: Expr, c: Expr) -> Expr:
        value = tirx.Select(pooled[r, y, x_, c] > tirx.min_value("float32"), pooled[r, y, x_, c], f32(0))
        return placed(value.astype(op.dtype), True, r * op.bins + y * op.size[1] + x_, c)

    return Tiled(te.compute(pooled.shape, finish, "result"), (rois.shape[0] * op.bins, op.stored_channels))


@lowers("RoiAlign", mode=["avg", "max"], coordinate_transformation_mode=["half_pixel", "output_half_pixel"])
def roi_align(
    low: Emitter,
    x: Operand,
    boxes: Operand,
    images: Operand,
    *,
    coordinate_transformation_mode: str = "half_pixel",
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Value:
    count = boxes.shape[0]
    column = elementwise.apply(low, f32, low.fit(low.value(images), (count,), "batch_indices"), dtype="float32")
    corners = low.fit(low.value(boxes), (count, 4), "list of boxes")
    return roi_pool(
        low,
        x,
        indexing.concat(low, indexing.unsqueeze(low, column, [1]), corners, axis=1),
        size=(output_height, output_width),
        scale=spatial_scale,
        ratio=sampling_ratio,
        aligned=coordinate_transformation_mode == "half_pixel",
        mode="avg" if mode == "avg" else "largest corner",
    )


@lowers("mmcv::MMCVRoiAlign", mode=["avg", "max"])
def mmcv_roi_align(
    low: Emitter,
    x: Operand,
    rois: Operand,
    *,
    output_height: int,
    output_width: int,
    spatial_scale: float = 1.0,
    sampling_ratio: int = 0,
    mode: str = "avg",
    aligned: int = 1,
) -> Value:
    size = (output_height, output_width)
    return roi_pool(
        low, x, rois, size=size, scale=spatial_scale, ratio=sampling_ratio, aligned=bool(aligned), mode=mode
    )


@lowers("mmcv::MMCVDeformRoIPool")
def mmcv_deform_roi_pool(
    low: Emitter,
    x: Operand,
    rois: Operand,
    offsets: Operand | None = None,
    *,
    pooled_height: int,
    pooled_width: int,
    spatial_scale: float = 1.0,
    sampling_ratio: float = 0,
    gamma: float = 0.1,
) -> Value:
    size, ratio = (pooled_height, pooled_width), int(sampling_ratio)
    return roi_pool(low, x, rois, offsets, size=size, scale=spatial_scale, ratio=ratio, aligned=True, gamma=gamma)


@lowers("DeformConv")
def deform_conv(
    low: Emitter,
    x: Operand,
    weight: Operand,
    offsets: Operand,
    bias: Operand | None = None,
    mask: Operand | None = None,
    *,
    group: int = 1,
    offset_group: int = 1,
    kernel_shape: Any = None,
    strides: Any = None,
    dilations: Any = None,
    pads: Any = None,
) -> Value:
    geometry = {"strides": strides, "dilations": dilations, "pads": pads, "auto_pad": "NOTSET"}
    x, window, shape = products.framed(low, x, weight.shape, group, **geometry)
    if offset_group < 1 or x.shape[1] % offset_group:
        raise Unfit(f"{x.shape[1]} channels cannot be divided into {offset_group} offset groups")
    (images, outputs, *sides), samples = shape, offset_group * window.taps
    learned = low.fit(low.value(offsets), (images, 2 * samples, *sides), "offset")
    if mask is not None:
        learned = indexing.concat(low, learned, low.fit(low.value(mask), (images, samples, *sides), "mask"), axis=1)
    deformation = Deformation(offset_group, "none" if mask is None else "factor")
    source, table = low.map(x), low.map(learned, "float32").tensor
    if isinstance(weight, np.ndarray) and not isinstance(bias, Value):
        weights = products.known(weight, "weight"), products.bias_for(bias, outputs)
        layer = products.Product(low.layer, source, *weights, window, (deformation, table))
        return layer.value(low, shape, CHANNELS_LAST)
    op = Conv(source.channels, outputs, window, group, deformation=deformation)
    result = in_matrix(_with_late_weight(low, op, source, table, low.value(weight)), shape)
    if bias is None:
        return result
    return elementwise.add(low, result, indexing.unsqueeze(low, low.fit(low.value(bias), (outputs,), "bias"), [1, 2]))


def _with_late_weight(low: Emitter, op: Conv, x: Map, offsets: Tensor, weight: Value) -> Tensor:
    """The weight is packed on each call."""
    if low.graph.dtype != "float32":
        raise Unfit("a weight that is not a constant needs the precision fp32")
    rows = product([x.images, *op.window.output_size(x.height, x.width)])
    packing = Packing(op, int(low.graph.kernel(op, rows).func.params[2].shape[-1]))
    packed = low.graph.compute(repacked, low.array(weight), op=packing)
    no_bias = low.graph.constant(low.unique(low.layer), np.zeros(op.stored_outputs, np.float32))
    inputs, result = [x.tensor, offsets, packed, no_bias], tensor_type((rows, op.stored_outputs))
    return low.graph.call(op, low.layer, inputs, (x.images, x.height, x.width), result)


@lowers("mmcv::MMCVModulatedDeformConv2d")
def mmcv_modulated_deform_conv(
    low: Emitter,
    x: Operand,
    offsets: Operand,
    mask: Operand | None,
    weight: Operand,
    bias: Operand | None = None,
    *,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    deform_groups: int = 1,
) -> Value:
    geometry = {"strides": pair(stride), "dilations": pair(dilation), "pads": pair(padding) * 2}
    return deform_conv(low, x, weight, offsets, bias, mask, group=groups, offset_group=deform_groups, **geometry)


@lowers("mmcv::MMCVDeformConv2d", bias=[0])
def mmcv_deform_conv(
    low: Emitter,
    x: Operand,
    offsets: Operand,
    weight: Operand,
    *,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    deform_groups: int = 1,
    bias: int = 0,
    im2col_step: int = 0,
) -> Value:
    geometry = {"stride": stride, "padding": padding, "dilation": dilation}
    return mmcv_modulated_deform_conv(
        low, x, offsets, None, weight, None, groups=groups, deform_groups=deform_groups, **geometry
    )
