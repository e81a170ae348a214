"""Convolutions, norms, attention, pooling, resizing and reductions."""

import functools
from typing import Any

import torch
from torch import fx

from tvm_mrcnn.importers.torch.operators.elementwise import promoting
from tvm_mrcnn.importers.torch.operators.registry import RULES, as_result, rank_of, require, rule
from tvm_mrcnn.importers.torch.writer import Writer, shape_of
from tvm_mrcnn.ops.arguments import pair


@rule("conv2d")
def _conv(w: Writer, x: Any, weight: Any, bias: Any, stride: Any, padding: Any, dilation: Any, groups: int) -> str:
    frame: Any = (
        {"auto_pad": "SAME_UPPER"} if padding == "same" else {"pads": [*pair(0 if padding == "valid" else padding)] * 2}
    )
    return w("Conv", x, weight, bias, strides=pair(stride), dilations=pair(dilation), group=groups, **frame)


@rule("conv_transpose2d")
def _conv_transpose(w: Writer, x: Any, weight: Any, bias: Any, *settings: Any) -> str:
    stride, padding, extra, groups, dilation = settings
    geometry: Any = {"strides": pair(stride), "pads": pair(padding) * 2, "dilations": [*pair(dilation)]}
    return w("ConvTranspose", x, weight, bias, output_padding=pair(extra), group=groups, **geometry)


@rule("convolution")
def _convolution(w: Writer, x: Any, weight: Any, bias: Any, *settings: Any) -> str:
    stride, padding, dilation, transposed, extra, groups = settings
    require(rank_of(weight) == 4, "other than two dimensions")
    if transposed:
        return _conv_transpose(w, x, weight, bias, stride, padding, extra, groups, dilation)
    return _conv(w, x, weight, bias, stride, padding, dilation, groups)


@rule("linear")
def _linear(w: Writer, x: Any, weight: Any, bias: Any) -> str:
    result = w("MatMul", x, w("Transpose", weight))
    return result if bias is None else w("Add", result, bias)


@rule("addmm")
def _addmm(w: Writer, bias: Any, a: Any, b: Any, beta: float, alpha: float) -> str:
    return w("Gemm", a, b, bias, alpha=alpha, beta=beta)


def _batch_norm(w: Writer, x: Any, scale: Any, shift: Any, mean: Any, variance: Any, eps: float) -> str:
    ones, zeros = (w.constant(torch.full((int(shape_of(x)[1]),), value)) for value in (1.0, 0.0))
    return w("BatchNormalization", x, scale or ones, shift or zeros, mean, variance, epsilon=eps)


@rule("batch_norm")
def _any_batch_norm(w: Writer, *arguments: Any) -> str:
    require(not arguments[5], "the statistics of the batch")
    return _batch_norm(w, *arguments[:5], arguments[7])  # type: ignore[call-arg]


@rule("instance_norm")
def _instance_norm(w: Writer, x: Any, *arguments: Any) -> str:
    scale, shift, mean, variance, own_statistics, _, eps, _ = arguments
    if own_statistics:
        return w("GroupNorm", x, scale, shift, groups=int(shape_of(x)[1]), epsilon=eps)
    return _batch_norm(w, x, scale, shift, mean, variance, eps)


@rule("scaled_dot_product_attention")
def _attention(w: Writer, *arguments: Any) -> str:
    *inputs, dropout, causal, scale, grouped = arguments
    require(dropout == 0, "dropout")
    require(not isinstance(scale, fx.Node), "a scale that depends on a size")
    return w("ScaledDotProductAttention", *inputs, causal=bool(causal), scale=scale, grouped=bool(grouped))


def _pool_window(kernel: Any, stride: Any, padding: Any, ceil: bool) -> dict[str, Any]:
    require(all(isinstance(n, int) for n in (*kernel, *stride, *padding)), "a window that depends on a size")
    return {
        "kernel_shape": pair(kernel),
        "strides": pair(stride or kernel),
        "pads": pair(padding) * 2,
        "ceil_mode": ceil,
    }


@rule("max_pool2d")
def _max_pool(w: Writer, x: Any, kernel: Any, stride: Any, padding: Any, dilation: Any, ceil: bool) -> str:
    return w("MaxPool", x, dilations=pair(dilation), **_pool_window(kernel, stride, padding, ceil))


@rule("avg_pool2d")
def _average_pool(w: Writer, x: Any, kernel: Any, stride: Any, padding: Any, ceil: bool, *counting: Any) -> str:
    require(counting[1] is None, "divisor_override")
    return w("AveragePool", x, count_include_pad=counting[0], **_pool_window(kernel, stride, padding, ceil))


def _adaptive_pool(kind: str, w: Writer, x: Any, size: Any) -> str:
    if list(size) == [1, 1]:
        return w(f"Global{kind}Pool", x)
    sides = shape_of(x)[2:]
    even = all(
        isinstance(old, int) and isinstance(new, int) and old % new == 0 for old, new in zip(sides, size, strict=True)
    )
    require(even, "an output size that is not 1 and does not divide a fixed input size")
    kernel = [old // new for old, new in zip(sides, size, strict=True)]
    return w(f"{kind}Pool", x, kernel_shape=kernel, strides=kernel)


def _resize(w: Writer, x: Any, size: Any, factors: Any, **settings: Any) -> str:
    if size is None:
        return w("Resize", x, None, w.constant(torch.tensor(factors)), axes=[2, 3], **settings)
    return w("Resize", x, None, None, size, axes=[2, 3], **settings)


def _nearest(placing: str, rounding: str, w: Writer, x: Any, size: Any, factors: Any, *_: Any) -> str:
    return _resize(w, x, size, factors, coordinate_transformation_mode=placing, nearest_mode=rounding)


@rule("upsample_bilinear2d")
def _bilinear(w: Writer, x: Any, size: Any, corners: bool, factors: Any, *_: Any) -> str:
    placing = "align_corners" if corners else "half_pixel"
    settings = {"coordinate_transformation_mode": placing, "copies_equal_sides": size is None}
    return _resize(w, x, size, factors, mode="linear", **settings)


@rule("pad")
def _pad(w: Writer, x: Any, amounts: Any, mode: str, value: Any) -> str:
    axes = [-1 - axis for axis in range(len(amounts) // 2)]
    filling, mode = as_result(w, value or 0), {"replicate": "edge"}.get(mode, mode)
    return w("Pad", x, [*amounts[::2], *amounts[1::2]], filling, axes, mode=mode)


def _reduce(op: str, w: Writer, x: Any, axes: Any = None, keep: bool = False, *_: Any) -> str:
    axes = axes if isinstance(axes, list | tuple) else [axes] if isinstance(axes, int) else None
    return w(op, as_result(w, x), axes, keepdims=int(bool(keep)))


def _any(w: Writer, x: Any, axes: Any = None, keep: bool = False, *, of: bool = True) -> str:
    """With `of=False`, whether all are set: whether none is not."""
    hits = w.cast(x, "bool") if of else w("Not", w.cast(x, "bool"))
    count = w("ReduceSum", w.cast(hits, "int64"), [axes] if isinstance(axes, int) else axes, keepdims=int(keep))
    return as_result(w, w("Greater" if of else "Equal", count, 0))


def _extreme(op: str, w: Writer, x: Any, other: Any = None, keep: bool = False) -> Any:
    if isinstance(other, fx.Node):
        return promoting(op, 2, w, x, other)
    return w(f"Reduce{op}", x, keepdims=0) if other is None else [w(f"Reduce{op}", x, [other], keepdims=int(keep))]


RULES |= {
    "_native_batch_norm_legit_no_training": lambda w, *given: [_batch_norm(w, *given[:5], given[6])],  # type: ignore[call-arg]
    "layer_norm": lambda w, x, shape, scale, shift, eps, *_: w(
        "LayerNormalization", x, scale, shift, axis=-len(shape), epsilon=eps
    ),
    "group_norm": lambda w, x, groups, scale, shift, eps, *_: w(
        "GroupNorm", x, scale, shift, groups=groups, epsilon=eps
    ),
    "adaptive_avg_pool2d": functools.partial(_adaptive_pool, "Average"),
    "adaptive_max_pool2d": lambda w, x, size: [_adaptive_pool("Max", w, x, size)],
    "upsample_nearest2d": functools.partial(_nearest, "asymmetric", "floor"),
    "_upsample_nearest_exact2d": functools.partial(_nearest, "half_pixel", "round_prefer_ceil"),
    "constant_pad_nd": lambda w, x, amounts, value: _pad(w, x, amounts, "constant", value),
    "softmax": lambda w, x, axis, *_: w("Softmax", x, axis=axis),
    **{name: functools.partial(_reduce, f"Reduce{name.title()}") for name in ("sum", "mean", "prod")},
    "any": _any,
    "all": functools.partial(_any, of=False),
    **{f"a{op.lower()}": functools.partial(_reduce, f"Reduce{op}") for op in ("Max", "Min")},
    **{op.lower(): functools.partial(_extreme, op) for op in ("Max", "Min")},
}

# As `run_decompositions` leaves them. Their further results serve training.
RULES |= {
    "_softmax": RULES["softmax"],
    "max_pool2d_with_indices": lambda *given: [RULES["max_pool2d"](*given)],
    "native_layer_norm": lambda *given: [RULES["layer_norm"](*given)],
    "native_group_norm": lambda w, x, scale, shift, *rest: [RULES["group_norm"](w, x, rest[3], scale, shift, rest[4])],
}
