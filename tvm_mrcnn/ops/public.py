"""The three operators for users' own graphs, on (N, C, H, W) tensors and with mmcv's arguments.

Each is right as it stands. Its stages also carry notes, from which `ScheduleOperators` replaces it by kernels.
"""

import json
from collections.abc import Sequence
from typing import Any, TypeAlias

from tvm import te, tirx

from tvm_mrcnn.errors import InputError
from tvm_mrcnn.ops import arguments, checks, layout
from tvm_mrcnn.ops.arguments import Pair
from tvm_mrcnn.ops.compute import Expr, f32
from tvm_mrcnn.ops.deform_sampling import Band, Taps, interpolated
from tvm_mrcnn.ops.roi_pool import RoiPool, Samples

ARGUMENT = "tvm_mrcnn.argument"  # on a stage that copies a tensor: the name of that argument
OPERATOR = "tvm_mrcnn.operator"  # on the last stage: the operator and its settings, in JSON

Rois: TypeAlias = te.Tensor | Sequence[te.Tensor]


def roi_align(
    input: te.Tensor,
    rois: Rois,
    output_size: Pair,
    spatial_scale: float = 1.0,
    sampling_ratio: int = 0,
    pool_mode: str = "avg",
    aligned: bool = True,
) -> te.Tensor:
    """(R, C, *output_size) from maps (N, C, H, W).

    `rois` is (R, 5), each row (batch index, x1, y1, x2, y2), or a list with the (L, 4) boxes of each map.
    With `aligned`, a box from 0 to 1 covers exactly cell 0. torchvision's default is the opposite.
    """
    if pool_mode not in ("avg", "max"):
        raise InputError(f"pool_mode must be 'avg' or 'max', not {pool_mode!r}.")
    return _pool(input, rois, None, output_size, spatial_scale, sampling_ratio, mode=pool_mode, aligned=bool(aligned))


def deform_roi_pool(
    input: te.Tensor,
    rois: Rois,
    offset: te.Tensor | None,
    output_size: Pair,
    spatial_scale: float = 1.0,
    sampling_ratio: int = 0,
    gamma: float = 0.1,
) -> te.Tensor:
    """Aligned, averaging RoIAlign whose bins move by `gamma * offset` times the RoI's size.

    `offset` is (R, 2, *output_size), with x in plane 0 and y in plane 1.
    """
    # A product with a gamma of 0 would fold away, and take the argument with it. The offset is then only checked.
    moved = {"gamma": float(gamma)} if offset is not None and gamma else {}
    return _pool(input, rois, offset, output_size, spatial_scale, sampling_ratio, **moved)


def modulated_deform_conv2d(
    input: te.Tensor,
    offset: te.Tensor,
    mask: te.Tensor | None,
    weight: te.Tensor,
    bias: te.Tensor | None = None,
    stride: Pair = 1,
    padding: Pair = 0,
    dilation: Pair = 1,
    groups: int = 1,
    deform_groups: int = 1,
) -> te.Tensor:
    """DCNv2, or DCNv1 if `mask` is None.

    The channels of `offset` are ordered (deform group, kernel row, kernel column, dy then dx). Those of `mask`, which
    multiplies the samples as it is, lack the last of these.
    """
    _channels(input)
    fixed = [*shape_of(weight), *(side for part in (offset, mask) if part is not None for side in shape_of(part)[1:2])]
    if not all(isinstance(side, int) for side in fixed):
        raise InputError("The weight's shape and the channels of the offset and the mask must be constant.")
    settings = [*map(arguments.pair, (stride, padding, dilation)), int(groups), int(deform_groups)]
    shapes = [None if tensor is None else shape_of(tensor) for tensor in (input, offset, mask, weight, bias)]
    op = arguments.deformable_conv(*shapes, *settings)
    assert op.deformation is not None
    deformation, (images, _, *extent) = op.deformation, input.shape
    height, width = op.window.output_size(*extent)

    x, weight = layout.to_rows(_argument("input", input)), _argument("weight", weight)
    parts = [
        checks.with_shape(name, _argument(name, part), (images, part.shape[1], height, width))
        for name, part in (("offset", offset), ("mask", mask))
        if part is not None
    ]
    taps = Taps(layout.to_rows(*parts), op.window, deformation, (extent[0], extent[1]))
    rows, weights = Band(taps, (height, width), 0, images * height * width).corners()
    c, ky, kx = map(te.reduce_axis, [(0, side) for side in weight.shape[1:]], ("c", "ky", "kx"))

    def multiply(n: Expr, o: Expr, y: Expr, x_: Expr) -> Expr:
        channel = o // (op.outputs // op.groups) * (op.channels // op.groups) + c
        tap = ((n * height + y) * width + x_, ky, kx, deformation.group_of(channel, op.channels))
        return te.sum(interpolated(x, rows, weights, tap, channel) * weight[o, c, ky, kx], axis=[c, ky, kx])

    product = te.compute((images, op.outputs, height, width), multiply, "product")
    shift = None if bias is None else _argument("bias", bias)
    return te.compute(
        product.shape,
        lambda n, o, y, x_: product[n, o, y, x_] + (f32(0) if shift is None else shift[o]),
        "deform_conv2d",
        attrs={OPERATOR: json.dumps({"conv": settings})},
    )


def pool_of(fields: dict[str, Any]) -> RoiPool:
    """From its fields as JSON holds them."""
    tuples: dict[str, Any] = {name: tuple(fields[name]) for name in ("size", "scales")}
    return RoiPool(**{**fields, **tuples})


def shape_of(tensor: Any) -> list[Expr]:
    """With constant sides as Python integers."""
    return [side.value if isinstance(side, tirx.IntImm) else side for side in tensor.shape]


def _pool(
    input: te.Tensor, rois: Rois, offset: te.Tensor | None, size: Pair, scale: float, ratio: int, **more: Any
) -> te.Tensor:
    fields = {"channels": _channels(input), "size": arguments.output_size(size), "scales": [float(scale)]}
    fields |= {"sampling_ratio": int(ratio), **more}
    op, (images, _, height, width) = pool_of(fields), input.shape
    table = checks.with_right_indices(_roi_table(rois), images)
    if offset is not None:
        arguments.check_shape("offset", shape_of(offset), (shape_of(table)[0], 2, *op.size))
        offset = checks.with_shape("offset", _argument("offset", offset), (table.shape[0], 2, *op.size))
        offset = None if op.gamma is None else layout.offset_rows(offset, size=op.size)
    x, samples = layout.to_rows(_argument("input", input)), Samples(op, table, offset, images, [(height, width)])

    def sample(at: tuple, i: Expr, j: Expr, c: Expr) -> Expr:
        """Without tables of neighbours, which only a schedule keeps small."""
        terms = [x[n.row, c] * n.weight for n in (samples.neighbour(at, i, j, corner) for corner in range(4))]
        return sum(terms[1:], terms[0])

    pooled = samples.pooled(op.channels, sample)
    return te.compute(
        (table.shape[0], op.channels, *op.size),
        lambda r, c, y, x_: pooled[r, y, x_, c] / (samples.per_bin(r) if op.mode == "avg" else 1.0),
        "roi_pool",
        attrs={OPERATOR: json.dumps({"pool": fields})},
    )


def _roi_table(rois: Rois) -> te.Tensor:
    if isinstance(rois, te.Tensor):
        arguments.check_shape("RoIs", shape_of(rois), ("R", 5))
        return _argument("rois", rois)
    if not len(rois):
        raise InputError("The list of boxes is empty. Give an (L, 4) tensor for each image; L may be 0.")
    for boxes in rois:
        arguments.check_shape("boxes of an image", shape_of(boxes), ("L", 4))
    return layout.roi_table(*(_argument(f"boxes{image}", boxes) for image, boxes in enumerate(rois)))


def _channels(input: te.Tensor) -> int:
    arguments.check_maps(input.shape)
    if not isinstance(channels := shape_of(input)[1], int):
        raise InputError(f"The input's number of channels must be constant, not {channels}.")
    return channels


def _argument(name: str, tensor: te.Tensor) -> te.Tensor:
    if str(tensor.dtype) != "float32":
        raise InputError(f"The {name} must be float32, not {tensor.dtype}.")
    return te.compute(tensor.shape, lambda *at: tensor[at], f"given_{name}", attrs={ARGUMENT: name})
