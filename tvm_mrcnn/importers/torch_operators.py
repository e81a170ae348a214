"""ATen's operators, torchvision's and our own, as nodes of a Network.

A rule gets the writer and then every argument of the operator's schema, in order, with the defaults filled in.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from tvm_mrcnn.importers.torch_writer import Writer, shape_of, type_of
from tvm_mrcnn.ops.arguments import pair

_END = 2**63 - 1
_ON_SIZES: dict[Any, str] = {
    getattr(operator, op.lower()): op for op in ("Add", "Sub", "Mul", "Neg", "Mod", "FloorDiv")
}
_ON_SIZES |= {torch.sym_max: "Max", torch.sym_min: "Min"}
_RULES: dict[str, Callable[..., Any]] = {}


class _Unsupported(Exception):
    """The operator is known, but not with these arguments."""


def _operator_name(node: fx.Node) -> str:
    """Without the overload, and the same for the variant that works in place."""
    schema = getattr(node.target, "_schema", None)
    if schema is None:
        return getattr(node.target, "__name__", str(node.target))
    name = schema.name.removeprefix("aten::")
    return name if name.endswith("__") else name.removesuffix("_")


def supports(node: fx.Node) -> bool:
    return _operator_name(node) in _RULES


def _only_checks(node: fx.Node) -> bool:
    """Whether a node serves nothing but export's own assertions."""
    if isinstance(node.meta.get("val"), torch.Tensor | list | tuple) or node.op != "call_function":
        return False
    return all(map(_only_checks, node.users))


def write(w: Writer, node: fx.Node) -> tuple[str, str] | None:
    """Translate a node, or return what is not supported and where."""
    if node.op != "call_function" or not node.users or _only_checks(node):
        return None
    w.current = node
    try:
        w.bind(node, _translated(w, node))
    except _Unsupported as error:
        w.bind(node, "missing")
        return f"{str(node.target) if hasattr(node.target, '_schema') else _operator_name(node)}{error}", w.place()
    return None


def _translated(w: Writer, node: Any) -> Any:
    if node.target is operator.getitem:
        results = w.name(node.args[0])
        if results != "missing" and node.args[1] >= len(results):
            raise _Unsupported(f", of a further result of {node.args[0].target}")
        return results if results == "missing" else results[node.args[1]]
    if node.target in _ON_SIZES and type_of(node) == "int64":
        return w(_ON_SIZES[node.target], *node.args)
    if not supports(node) or not hasattr(node.target, "_schema"):
        raise _Unsupported
    rest = node.target._schema.arguments[len(node.args) :]
    return _RULES[_operator_name(node)](w, *node.args, *(node.kwargs.get(a.name, a.default_value) for a in rest))


def _rule(names: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        _RULES.update(dict.fromkeys(names.split(), function))
        return function

    return register


def _require(condition: Any, otherwise: str) -> None:
    if not condition:
        raise _Unsupported(f" with {otherwise}")


def _rank(x: fx.Node) -> int:
    return len(shape_of(x))


def _result(w: Writer, x: Any) -> Any:
    """`x` in the type of the current node's result."""
    return w.cast(x, type_of(w.current))


# --- Element by element ---


def _promoting(op: str, count: int, w: Writer, *arguments: Any) -> str:
    return w(op, *(_result(w, x) for x in arguments[:count]))


def _comparing(op: str, w: Writer, a: Any, b: Any) -> str:
    kinds = ["bool", "uint8", "int32", "int64", "float32"]
    _require(type_of(a) in kinds and type_of(b) in kinds, "this type")
    common = max(type_of(a), type_of(b), key=kinds.index)
    return w(op, w.cast(a, common), w.cast(b, common))


for _names, _op in {
    **{name.lower(): name for name in ("Abs", "Neg", "Floor", "Ceil", "Exp", "Log", "Sqrt", "Erf", "Sin", "Cos")},
    **{name.lower(): name for name in ("Tanh", "Relu", "Sigmoid", "Silu", "HardSwish", "Reciprocal")},
    "logical_not": "Not",
    "alias clone contiguous detach lift_fresh_copy to _to_copy type_as": "Identity",
}.items():
    _rule(_names)(functools.partial(_promoting, _op, 1))
for _names, _op in {
    **{"mul": "Mul", "pow": "Pow", "maximum": "Max", "minimum": "Min", "floor_divide": "FloorDiv", "remainder": "Mod"},
    **{"logical_and": "And", "logical_or": "Or", "logical_xor": "Xor", "matmul mm bmm": "MatMul"},
}.items():
    _rule(_names)(functools.partial(_promoting, _op, 2))
for _names, _op in {"eq": "Equal", "lt": "Less", "le": "LessOrEqual", "gt": "Greater", "ge": "GreaterOrEqual"}.items():
    _rule(_names)(functools.partial(_comparing, _op))


def _on_masks(op: str, w: Writer, *operands: Any) -> str:
    _require(type_of(w.current) == "bool", "integers")
    return _promoting(op, 2, w, *operands)


for _names, _op in {"bitwise_not": "Not", "bitwise_and __and__": "And", "bitwise_or __or__": "Or"}.items():
    _rule(_names)(functools.partial(_on_masks, _op))


def _scaled(w: Writer, x: Any, factor: Any) -> Any:
    return _result(w, x) if factor == 1 else w("Mul", _result(w, x), _result(w, factor))


def _clip(w: Writer, x: Any, low: Any = None, high: Any = None) -> str:
    return w("Clip", *(_result(w, each) for each in (x, low, high)))


@_rule("div")
def _divide(w: Writer, a: Any, b: Any, rounding: str | None = None) -> str:
    _require(rounding != "trunc" or type_of(w.current) != "float32", "rounding_mode='trunc'")
    return _promoting("FloorDiv" if rounding == "floor" else "Div", 2, w, a, b)


@_rule("where")
def _where(w: Writer, condition: Any, a: Any = None, b: Any = None) -> Any:
    if a is None:
        return _nonzero_each(w, condition)
    return w("Where", condition, _result(w, a), _result(w, b))


@_rule("dropout feature_dropout alpha_dropout")
def _dropout(w: Writer, x: Any, share: float, training: bool) -> str:
    _require(not training or share == 0, "training=True")
    return w("Identity", x)


@_rule("softplus")
def _softplus(w: Writer, x: Any, beta: float, threshold: float) -> str:
    return _scaled(w, w("Softplus", _scaled(w, x, beta)), 1 / beta)


@_rule("elu")
def _elu(w: Writer, x: Any, alpha: float, scale: float, input_scale: float) -> str:
    _require(scale == input_scale == 1, "a scale")
    return w("Elu", x, alpha=float(alpha))


_RULES |= {
    "add": lambda w, a, b, alpha=1: w("Add", _result(w, a), _scaled(w, b, alpha)),
    "sub": lambda w, a, b, alpha=1: w("Sub", _result(w, a), _scaled(w, b, alpha)),
    "rsub": lambda w, a, b, alpha=1: w("Sub", _result(w, b), _scaled(w, a, alpha)),
    "rsqrt": lambda w, x: w("Reciprocal", w("Sqrt", _result(w, x))),
    "square": lambda w, x: w("Pow", x, 2),
    "ne": lambda w, a, b: w("Not", _comparing("Equal", w, a, b)),
    **dict.fromkeys(["clamp", "clip", "clamp_min", "hardtanh"], _clip),
    "clamp_max": lambda w, x, high: _clip(w, x, None, high),
    "relu6": lambda w, x: _clip(w, x, 0, 6),
    "hardsigmoid": lambda w, x: w("HardSigmoid", x, alpha=1 / 6),
    "gelu": lambda w, x, approximate: w("Gelu", x, approximate=approximate),
    "mish": lambda w, x: w("Mul", x, w("Tanh", w("Softplus", x))),
    "leaky_relu": lambda w, x, slope: w("LeakyRelu", x, alpha=float(slope)),
    "prelu": lambda w, x, slope: w("PRelu", x, w("Reshape", slope, [-1] + [1] * (_rank(x) - 2))),
    "masked_fill": lambda w, x, mask, value: _where(w, mask, value, x),
}

# --- Layers ---


@_rule("conv2d")
def _conv(w: Writer, x: Any, weight: Any, bias: Any, stride: Any, padding: Any, dilation: Any, groups: int) -> str:
    frame: Any = (
        {"auto_pad": "SAME_UPPER"} if padding == "same" else {"pads": [*pair(0 if padding == "valid" else padding)] * 2}
    )
    return w("Conv", x, weight, bias, strides=pair(stride), dilations=pair(dilation), group=groups, **frame)


@_rule("conv_transpose2d")
def _conv_transpose(w: Writer, x: Any, weight: Any, bias: Any, *settings: Any) -> str:
    stride, padding, extra, groups, dilation = settings
    geometry: Any = {"strides": pair(stride), "pads": pair(padding) * 2, "dilations": [*pair(dilation)]}
    return w("ConvTranspose", x, weight, bias, output_padding=pair(extra), group=groups, **geometry)


@_rule("linear")
def _linear(w: Writer, x: Any, weight: Any, bias: Any) -> str:
    result = w("MatMul", x, w("Transpose", weight))
    return result if bias is None else w("Add", result, bias)


def _batch_norm(w: Writer, x: Any, scale: Any, shift: Any, mean: Any, variance: Any, eps: float) -> str:
    ones, zeros = (w.constant(torch.full((int(shape_of(x)[1]),), value)) for value in (1.0, 0.0))
    return w("BatchNormalization", x, scale or ones, shift or zeros, mean, variance, epsilon=eps)


@_rule("batch_norm")
def _any_batch_norm(w: Writer, *arguments: Any) -> str:
    _require(not arguments[5], "the statistics of the batch")
    return _batch_norm(w, *arguments[:5], arguments[7])  # type: ignore[call-arg]


@_rule("instance_norm")
def _instance_norm(w: Writer, x: Any, *arguments: Any) -> str:
    scale, shift, mean, variance, own_statistics, _, eps, _ = arguments
    if own_statistics:
        return w("GroupNorm", x, scale, shift, groups=int(shape_of(x)[1]), epsilon=eps)
    return _batch_norm(w, x, scale, shift, mean, variance, eps)


def _pool_window(kernel: Any, stride: Any, padding: Any, ceil: bool) -> dict[str, Any]:
    _require(all(isinstance(n, int) for n in (*kernel, *stride, *padding)), "a window that depends on a size")
    return {
        "kernel_shape": pair(kernel),
        "strides": pair(stride or kernel),
        "pads": pair(padding) * 2,
        "ceil_mode": ceil,
    }


@_rule("max_pool2d")
def _max_pool(w: Writer, x: Any, kernel: Any, stride: Any, padding: Any, dilation: Any, ceil: bool) -> str:
    return w("MaxPool", x, dilations=pair(dilation), **_pool_window(kernel, stride, padding, ceil))


@_rule("avg_pool2d")
def _average_pool(w: Writer, x: Any, kernel: Any, stride: Any, padding: Any, ceil: bool, *counting: Any) -> str:
    _require(counting[1] is None, "divisor_override")
    return w("AveragePool", x, count_include_pad=counting[0], **_pool_window(kernel, stride, padding, ceil))


def _adaptive_pool(kind: str, w: Writer, x: Any, size: Any) -> str:
    if list(size) == [1, 1]:
        return w(f"Global{kind}Pool", x)
    sides = shape_of(x)[2:]
    even = all(
        isinstance(old, int) and isinstance(new, int) and old % new == 0 for old, new in zip(sides, size, strict=True)
    )
    _require(even, "an output size that is not 1 and does not divide a fixed input size")
    kernel = [old // new for old, new in zip(sides, size, strict=True)]
    return w(f"{kind}Pool", x, kernel_shape=kernel, strides=kernel)


def _resize(w: Writer, x: Any, size: Any, factors: Any, **settings: Any) -> str:
    if size is None:
        return w("Resize", x, None, w.constant(torch.tensor(factors)), axes=[2, 3], **settings)
    return w("Resize", x, None, None, size, axes=[2, 3], **settings)


def _nearest(rule: str, rounding: str, w: Writer, x: Any, size: Any, factors: Any, *_: Any) -> str:
    return _resize(w, x, size, factors, coordinate_transformation_mode=rule, nearest_mode=rounding)


@_rule("upsample_bilinear2d")
def _bilinear(w: Writer, x: Any, size: Any, corners: bool, factors: Any, *_: Any) -> str:
    rule = "align_corners" if corners else "half_pixel"
    return _resize(w, x, size, factors, mode="linear", coordinate_transformation_mode=rule)


@_rule("pad")
def _pad(w: Writer, x: Any, amounts: Any, mode: str, value: Any) -> str:
    axes = [-1 - axis for axis in range(len(amounts) // 2)]
    filling, mode = _result(w, value or 0), {"replicate": "edge"}.get(mode, mode)
    return w("Pad", x, [*amounts[::2], *amounts[1::2]], filling, axes, mode=mode)


def _reduce(op: str, w: Writer, x: Any, axes: Any = None, keep: bool = False, *_: Any) -> str:
    axes = axes if isinstance(axes, list | tuple) else [axes] if isinstance(axes, int) else None
    return w(op, _result(w, x), axes, keepdims=int(bool(keep)))


def _extreme(op: str, w: Writer, x: Any, other: Any = None, keep: bool = False) -> Any:
    if isinstance(other, fx.Node):
        return _promoting(op, 2, w, x, other)
    return w(f"Reduce{op}", x, keepdims=0) if other is None else [w(f"Reduce{op}", x, [other], keepdims=int(keep))]


_RULES |= {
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
    **{name: functools.partial(_reduce, f"Reduce{name.title()}") for name in ("sum", "mean")},
    **{f"a{op.lower()}": functools.partial(_reduce, f"Reduce{op}") for op in ("Max", "Min")},
    **{op.lower(): functools.partial(_extreme, op) for op in ("Max", "Min")},
}

# --- Shapes and indices ---


def _reshape(w: Writer, x: Any, shape: Any) -> str:
    _require(not isinstance(shape, torch.dtype), "another type")
    return w("Reshape", x, shape, allowzero=1)


def _sides(w: Writer, x: Any) -> list[Any]:
    return [side if isinstance(side, int) else w.side(x, axis) for axis, side in enumerate(shape_of(x))]


@_rule("flatten")
def _flatten(w: Writer, x: Any, first: int, last: int) -> str:
    sides = _sides(w, x) or [1]
    first, end = first % len(sides), last % len(sides) + 1
    merged = functools.reduce(lambda a, b: w("Mul", a, b), sides[first:end])
    return _reshape(w, x, [*sides[:first], merged, *sides[end:]])


@_rule("transpose swapaxes t")
def _transpose(w: Writer, x: Any, first: int = 0, second: int = -1) -> str:
    order = list(range(_rank(x)))
    order[first], order[second] = order[second], order[first]
    return w("Transpose", x, perm=order)


@_rule("squeeze")
def _squeeze(w: Writer, x: Any, axes: Any = None) -> str:
    sides = shape_of(x)
    axes = range(len(sides)) if axes is None else [axes] if isinstance(axes, int) else axes
    ones = [axis for axis in axes if isinstance(sides[axis], int) and sides[axis] == 1]
    return w("Squeeze", x, ones) if ones else w("Identity", x)


def _bounds(start: Any, end: Any) -> tuple[list[Any], list[Any]]:
    return [0 if start is None else start], [_END if end is None else end]


@_rule("select_scatter")
def _select_scatter(w: Writer, x: Any, part: Any, axis: int, index: Any) -> str:
    _require(isinstance(index, int), "an index that depends on a size")
    axis %= _rank(x)
    return w("SliceScatter", x, w("Unsqueeze", part, [axis]), [index], [index + 1 or _END], axis=axis, step=1)


def _parts(w: Writer, x: Any, axis: int, lengths: Any = None) -> list[str]:
    count = len(w.current.meta["val"])
    if lengths is not None and not isinstance(lengths, list):
        rest = w("Sub", w.side(x, axis), w("Mul", lengths, count - 1))
        lengths = [lengths] * (count - 1) + [rest]
    return w("Split", x, lengths, axis=axis, num_outputs=count, results=count)


@_rule("nonzero_numpy")
def _nonzero_each(w: Writer, x: Any) -> list[str]:
    found = w("NonZero", x)
    return [w("Gather", found, axis) for axis in range(_rank(x))]


def _indexed_axes(w: Writer, indices: Any) -> tuple[list[Any], list[int], int]:
    """A column of indices for each axis that tensors index, those axes, and the rank that the columns broadcast to."""
    columns: list[Any] = []
    axes: list[int] = []
    position = rank = 0
    for index in indices:
        if index is None:
            position += 1
            continue
        is_mask = type_of(index) == "bool"
        found = _nonzero_each(w, index) if is_mask else [w.cast(index, "int64")]
        columns += found
        axes += range(position, position := position + len(found))
        rank = max(rank, 1 if is_mask else _rank(index))
    return columns, axes, rank


def _stacked(w: Writer, columns: list[Any]) -> str:
    shape = w("Shape", functools.reduce(lambda a, b: w("Add", a, b), columns))
    return w("Concat", *(w("Unsqueeze", w("Expand", column, shape), [-1]) for column in columns), axis=-1)


def _index_orders(x: Any, axes: list[int], rank: int) -> tuple[list[int], list[int]]:
    """The order that puts the indexed axes first, and the one that then gives PyTorch's order of the result."""
    others = [axis for axis in range(_rank(x)) if axis not in axes]
    before = axes[0] if axes[-1] - axes[0] == len(axes) - 1 else 0
    return axes + others, [*range(rank, rank + before), *range(rank), *range(rank + before, rank + len(others))]


@_rule("index")
def _index(w: Writer, x: Any, indices: Any) -> str:
    columns, axes, rank = _indexed_axes(w, indices)
    if len(axes) == 1:
        return w("Gather", x, columns[0], axis=axes[0])
    first, back = _index_orders(x, axes, rank)
    return w("Transpose", w("GatherND", w("Transpose", x, perm=first), _stacked(w, columns)), perm=back)


@_rule("index_put")
def _index_put(w: Writer, x: Any, indices: Any, values: Any, accumulate: bool) -> str:
    _require(not accumulate, "accumulate=True")
    if len(indices) == 1 and type_of(indices[0]) == "bool" and _rank(values) == 0:
        spare = list(range(_rank(indices[0]), _rank(x)))
        return _where(w, w("Unsqueeze", indices[0], spare) if spare else indices[0], values, x)
    columns, axes, rank = _indexed_axes(w, indices)
    (first, back), rows = _index_orders(x, axes, rank), _stacked(w, columns)
    moved = w("Transpose", x, perm=first)
    shape = w("Shape", w("Transpose", w("GatherND", moved, rows), perm=back))
    updates = w("Transpose", w("Expand", _result(w, values), shape), perm=[back.index(a) for a in range(len(back))])
    return w("Transpose", w("ScatterND", moved, rows, updates), perm=[first.index(a) for a in range(len(first))])


@_rule("arange")
def _arange(w: Writer, *arguments: Any) -> str:
    numbers = arguments[:-4]  # then come dtype, layout, device and pin_memory
    bounds = (0, numbers[0], 1) if len(numbers) == 1 else (*numbers, 1)[:3]
    kind = "float32" if "float32" in map(type_of, bounds) else "int64"
    return _result(w, w("Range", *(w.cast(bound, kind) for bound in bounds)))


def _full(w: Writer, shape: Any, value: Any) -> str:
    return w("Expand", _result(w, value), shape)


def _expand(w: Writer, x: Any, shape: Any, *_: Any) -> str:
    return w("Expand", x, [1 if isinstance(side, int) and side == -1 else side for side in shape])


def _joined(w: Writer, parts: Any, axis: int) -> str:
    """PyTorch skips an empty vector whatever the others' rank."""
    kept = [x for x in parts if _rank(x) == _rank(w.current)]
    return w("Concat", *(_result(w, x) for x in kept), axis=axis)


_RULES |= {
    **dict.fromkeys(["view", "reshape", "_unsafe_view"], _reshape),
    **dict.fromkeys(["view_as", "reshape_as"], lambda w, x, other: _reshape(w, x, w("Shape", other))),
    **dict.fromkeys(["split", "split_with_sizes"], lambda w, x, lengths, axis: _parts(w, x, axis, lengths)),
    **dict.fromkeys(["cat", "concat"], _joined),
    "sym_size": lambda w, x, axis: w.side(x, axis),
    "sym_numel": lambda w, x: w("ReduceProd", w("Shape", x), keepdims=0),
    "permute": lambda w, x, order: w("Transpose", x, perm=order),
    "unsqueeze": lambda w, x, axis: w("Unsqueeze", x, [axis]),
    "expand": _expand,
    "expand_as": lambda w, x, other: w("Expand", x, w("Shape", other)),
    "repeat": lambda w, x, counts: w("Tile", _reshape(w, x, [1] * (len(counts) - _rank(x)) + _sides(w, x)), counts),
    "slice": lambda w, x, axis, start, end, step: w("Slice", x, *_bounds(start, end), [axis], [step]),
    "slice_scatter": lambda w, x, part, axis, start, end, step: w(
        "SliceScatter", x, part, *_bounds(start, end), axis=axis % _rank(x), step=step
    ),
    "flip": lambda w, x, axes: w("Slice", x, [-1] * len(axes), [-_END] * len(axes), axes, [-1] * len(axes)),
    "select": lambda w, x, axis, index: w("Gather", x, index, axis=axis),
    "index_select": lambda w, x, axis, index: w("Gather", x, index, axis=axis),
    "chunk": lambda w, x, count, axis: _parts(w, x, axis, w("FloorDiv", w("Add", w.side(x, axis), count - 1), count)),
    "unbind": lambda w, x, axis: [w("Gather", x, n, axis=axis) for n in range(len(w.current.meta["val"]))],
    "stack": lambda w, parts, axis: w("Concat", *(w("Unsqueeze", _result(w, x), [axis]) for x in parts), axis=axis),
    "nonzero": lambda w, x: w("Transpose", w("NonZero", x)),
    "copy": lambda w, x, source, *_: _full(w, w("Shape", x), source),
    "fill": lambda w, x, value: _full(w, w("Shape", x), value),
    "scalar_tensor": lambda w, value, *_: _full(w, [], value),
    "full": lambda w, shape, value, *_: _full(w, shape, value),
    "full_like": lambda w, x, value, *_: _full(w, w("Shape", x), value),
    "new_full": lambda w, x, shape, value, *_: _full(w, shape, value),
}
for _names, _value in (("zeros", 0), ("empty", 0), ("ones", 1)):
    _RULES[_names] = lambda w, shape, *_, value=_value: _full(w, shape, value)
    _RULES[f"new_{_names}"] = lambda w, x, shape, *_, value=_value: _full(w, shape, value)
    _RULES[f"{_names}_like"] = lambda w, x, *_, value=_value: _full(w, w("Shape", x), value)

# --- The three operators ---


@_rule("torchvision::roi_align")
def _roi_align(w: Writer, x: Any, rois: Any, scale: float, height: int, width: int, ratio: int, aligned: bool) -> str:
    return w("RoiPool", x, rois, size=(height, width), scale=scale, ratio=ratio, aligned=aligned)


@_rule("tvm_mrcnn::roi_pool")
def _roi_pool(w: Writer, x: Any, rois: Any, offsets: Any, *settings: Any) -> str:
    names = ("size", "scale", "ratio", "mode", "aligned", "gamma")
    return w("RoiPool", x, rois, offsets, **dict(zip(names, settings, strict=True)))


@_rule("torchvision::deform_conv2d")
def _deform_conv(w: Writer, x: Any, weight: Any, offsets: Any, mask: Any, bias: Any, *settings: Any) -> str:
    stride, padding, dilation, (groups, offset_groups, has_mask) = (
        *(settings[n : n + 2] for n in (0, 2, 4)),
        settings[6:],
    )
    mask = mask if has_mask else None
    return _own_deform_conv(w, x, offsets, mask, weight, bias, stride, padding, dilation, groups, offset_groups)


@_rule("tvm_mrcnn::deform_conv2d")
def _own_deform_conv(w: Writer, x: Any, offsets: Any, mask: Any, weight: Any, bias: Any, *settings: Any) -> str:
    names = ("stride", "padding", "dilation", "groups", "deform_groups")
    return w(
        "mmcv::MMCVModulatedDeformConv2d", x, offsets, mask, weight, bias, **dict(zip(names, settings, strict=True))
    )
