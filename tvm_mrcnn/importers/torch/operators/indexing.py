"""Shapes, indices and new tensors."""

import functools
from typing import Any

import torch

from tvm_mrcnn.importers.torch.operators.registry import RULES, as_result, rank_of, require, rule
from tvm_mrcnn.importers.torch.writer import Writer, shape_of, type_of

_END = 2**63 - 1


def _reshape(w: Writer, x: Any, shape: Any) -> str:
    require(not isinstance(shape, torch.dtype), "another type")
    return w("Reshape", x, shape, allowzero=1)


def _sides(w: Writer, x: Any) -> list[Any]:
    return [side if isinstance(side, int) else w.side(x, axis) for axis, side in enumerate(shape_of(x))]


@rule("flatten")
def _flatten(w: Writer, x: Any, first: int, last: int) -> str:
    sides = _sides(w, x) or [1]
    first, end = first % len(sides), last % len(sides) + 1
    merged = functools.reduce(lambda a, b: w("Mul", a, b), sides[first:end])
    return _reshape(w, x, [*sides[:first], merged, *sides[end:]])


@rule("transpose swapaxes t")
def _transpose(w: Writer, x: Any, first: int = 0, second: int = -1) -> str:
    order = list(range(rank_of(x)))
    order[first], order[second] = order[second], order[first]
    return w("Transpose", x, perm=order)


@rule("squeeze")
def _squeeze(w: Writer, x: Any, axes: Any = None) -> str:
    sides = shape_of(x)
    axes = range(len(sides)) if axes is None else [axes] if isinstance(axes, int) else axes
    ones = [axis for axis in axes if isinstance(sides[axis], int) and sides[axis] == 1]
    return w("Squeeze", x, ones) if ones else w("Identity", x)


def _bounds(start: Any, end: Any) -> tuple[list[Any], list[Any]]:
    return [0 if start is None else start], [_END if end is None else end]


@rule("select_scatter")
def _select_scatter(w: Writer, x: Any, part: Any, axis: int, index: Any) -> str:
    require(isinstance(index, int), "an index that depends on a size")
    axis %= rank_of(x)
    return w("SliceScatter", x, w("Unsqueeze", part, [axis]), [index], [index + 1 or _END], axis=axis, step=1)


def _parts(w: Writer, x: Any, axis: int, lengths: Any = None) -> list[str]:
    count = len(w.current.meta["val"])
    if lengths is not None and not isinstance(lengths, list):
        rest = w("Sub", w.side(x, axis), w("Mul", lengths, count - 1))
        # The number of parts is that of the trace, so the last can be neither too long nor empty.
        least = w("Min", lengths, min(count - 1, 1))
        x = w("Require", x, w("Sub", lengths, rest), w("Sub", rest, least))
        lengths = [lengths] * (count - 1) + [rest]
    return w("Split", x, lengths, axis=axis, num_outputs=count, results=count)


@rule("nonzero_numpy")
def nonzero_each(w: Writer, x: Any) -> list[str]:
    found = w("NonZero", x)
    return [w("Gather", found, axis) for axis in range(rank_of(x))]


@rule("where")
def where(w: Writer, condition: Any, a: Any = None, b: Any = None) -> Any:
    if a is None:
        return nonzero_each(w, condition)
    return w("Where", condition, as_result(w, a), as_result(w, b))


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
        found = nonzero_each(w, index) if is_mask else [w.cast(index, "int64")]
        columns += found
        axes += range(position, position := position + len(found))
        rank = max(rank, 1 if is_mask else rank_of(index))
    return columns, axes, rank


def _stacked(w: Writer, columns: list[Any]) -> str:
    shape = w("Shape", functools.reduce(lambda a, b: w("Add", a, b), columns))
    return w("Concat", *(w("Unsqueeze", w("Expand", column, shape), [-1]) for column in columns), axis=-1)


def _index_orders(x: Any, axes: list[int], rank: int) -> tuple[list[int], list[int]]:
    """The order that puts the indexed axes first, and the one that then gives PyTorch's order of the result."""
    others = [axis for axis in range(rank_of(x)) if axis not in axes]
    before = axes[0] if axes[-1] - axes[0] == len(axes) - 1 else 0
    return axes + others, [*range(rank, rank + before), *range(rank), *range(rank + before, rank + len(others))]


@rule("index")
def _index(w: Writer, x: Any, indices: Any) -> str:
    columns, axes, rank = _indexed_axes(w, indices)
    if len(axes) == 1:
        return w("Gather", x, columns[0], axis=axes[0])
    first, back = _index_orders(x, axes, rank)
    return w("Transpose", w("GatherND", w("Transpose", x, perm=first), _stacked(w, columns)), perm=back)


@rule("index_put")
def _index_put(w: Writer, x: Any, indices: Any, values: Any, accumulate: bool) -> str:
    require(not accumulate, "accumulate=True")
    if len(indices) == 1 and type_of(indices[0]) == "bool" and rank_of(values) == 0:
        spare = list(range(rank_of(indices[0]), rank_of(x)))
        return where(w, w("Unsqueeze", indices[0], spare) if spare else indices[0], values, x)
    columns, axes, rank = _indexed_axes(w, indices)
    (first, back), rows = _index_orders(x, axes, rank), _stacked(w, columns)
    moved = w("Transpose", x, perm=first)
    shape = w("Shape", w("Transpose", w("GatherND", moved, rows), perm=back))
    updates = w("Transpose", w("Expand", as_result(w, values), shape), perm=[back.index(a) for a in range(len(back))])
    return w("Transpose", w("ScatterND", moved, rows, updates), perm=[first.index(a) for a in range(len(first))])


@rule("arange")
def _arange(w: Writer, *arguments: Any) -> str:
    numbers = arguments[:-4]  # then come dtype, layout, device and pin_memory
    bounds = (0, numbers[0], 1) if len(numbers) == 1 else (*numbers, 1)[:3]
    kind = "float32" if "float32" in map(type_of, bounds) else "int64"
    return as_result(w, w("Range", *(w.cast(bound, kind) for bound in bounds)))


@rule("masked_select")
def _masked_select(w: Writer, x: Any, mask: Any) -> str:
    x, mask = (w("Reshape", w("Expand", a, w("Shape", b)), [-1]) for a, b in ((x, mask), (mask, x)))
    return w("Gather", x, w("Gather", w("NonZero", mask), 0))


def _full(w: Writer, shape: Any, value: Any) -> str:
    return w("Expand", as_result(w, value), shape)


def _expand(w: Writer, x: Any, shape: Any, *_: Any) -> str:
    return w("Expand", x, [1 if isinstance(side, int) and side == -1 else side for side in shape])


def _joined(w: Writer, parts: Any, axis: int) -> str:
    """PyTorch skips an empty vector whatever the others' rank."""
    kept = [x for x in parts if rank_of(x) == rank_of(w.current)]
    return w("Concat", *(as_result(w, x) for x in kept), axis=axis)


RULES |= {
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
    "repeat": lambda w, x, counts: w("Tile", _reshape(w, x, [1] * (len(counts) - rank_of(x)) + _sides(w, x)), counts),
    "slice": lambda w, x, axis, start, end, step: w("Slice", x, *_bounds(start, end), [axis], [step]),
    "slice_scatter": lambda w, x, part, axis, start, end, step: w(
        "SliceScatter", x, part, *_bounds(start, end), axis=axis % rank_of(x), step=step
    ),
    "flip": lambda w, x, axes: w("Slice", x, [-1] * len(axes), [-_END] * len(axes), axes, [-1] * len(axes)),
    "select": lambda w, x, axis, index: w("Gather", x, index, axis=axis),
    "index_select": lambda w, x, axis, index: w("Gather", x, w("Reshape", index, [-1]), axis=axis),
    "gather": lambda w, x, axis, index, *_: w("GatherElements", x, index, axis=axis),
    "chunk": lambda w, x, count, axis: _parts(w, x, axis, w("FloorDiv", w("Add", w.side(x, axis), count - 1), count)),
    "unbind": lambda w, x, axis: [w("Gather", x, n, axis=axis) for n in range(len(w.current.meta["val"]))],
    "stack": lambda w, parts, axis: w("Concat", *(w("Unsqueeze", as_result(w, x), [axis]) for x in parts), axis=axis),
    "masked_fill": lambda w, x, mask, value: where(w, mask, value, x),
    "nonzero": lambda w, x: w("Transpose", w("NonZero", x)),
    "copy": lambda w, x, source, *_: _full(w, w("Shape", x), source),
    "fill": lambda w, x, value: _full(w, w("Shape", x), value),
    "scalar_tensor": lambda w, value, *_: _full(w, [], value),
    "full": lambda w, shape, value, *_: _full(w, shape, value),
    "full_like": lambda w, x, value, *_: _full(w, w("Shape", x), value),
    "new_full": lambda w, x, shape, value, *_: _full(w, shape, value),
}
for _names, _value in (("zeros", 0), ("empty", 0), ("ones", 1)):
    RULES[_names] = lambda w, shape, *_, value=_value: _full(w, shape, value)
    RULES[f"new_{_names}"] = lambda w, x, shape, *_, value=_value: _full(w, shape, value)
    RULES[f"{_names}_like"] = lambda w, x, *_, value=_value: _full(w, w("Shape", x), value)
