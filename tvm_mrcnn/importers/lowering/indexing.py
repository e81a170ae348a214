"""Operators that rearrange elements. All but those that search are formulas, and cost no kernel of their own."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from tvm import te, tirx

from tvm_mrcnn.importers.lowering import sizes
from tvm_mrcnn.importers.lowering.emitter import Emitter, Operand, Reader
from tvm_mrcnn.importers.lowering.registry import lowers
from tvm_mrcnn.importers.lowering.sizes import Shape, Size, Unfit, axes_in, is_fixed, product, simple, sizes_in
from tvm_mrcnn.importers.lowering.values import Index, Memory, Value, broadcast_index, from_array, replaced, view
from tvm_mrcnn.ops import searching
from tvm_mrcnn.ops.activations import let
from tvm_mrcnn.ops.compute import Expr, ceil_div, dtype_of, i64, pick

_ENDLESS = 2**31 - 1  # exporters write "to the end" as the largest int32 or int64


def broadcast_shape(low: Emitter, shapes: Sequence[Sequence[Size]]) -> Shape:
    result = []
    for sides in itertools.zip_longest(*map(reversed, shapes), fillvalue=1):
        common, *others = [side for side in sides if not is_fixed(side, 1)] or [1]
        for other in others:
            common = low.equal(common, other, "the shapes of its inputs do not broadcast")
        result.append(common)
    return tuple(reversed(result))


@lowers("Shape")
def shape_of(low: Emitter, x: Operand, *, start: int = 0, end: int | None = None) -> np.ndarray:
    return sizes.size_array(x.shape[start:end])


@lowers("Size")
def element_count(low: Emitter, x: Operand) -> np.ndarray:
    return sizes.size_array([product(x.shape)], ())


@lowers("Require")
def require(low: Emitter, x: Operand, *margins: Operand) -> Operand:
    """`x`, on the calls on which none of the sizes in `margins` is negative."""
    for margin in margins:
        low.equal(sizes.smaller(sizes_in(margin)[0], 0), 0, "it was traced for other sizes")
    return x


@lowers("ConstantOfShape")
def filled(low: Emitter, shape: Operand, *, value: np.ndarray | None = None) -> Value:
    return expand(low, np.zeros((), np.float32) if value is None else value.reshape(()), shape)


@lowers("Range")
def count_up(low: Emitter, start: Operand, limit: Operand, delta: Operand) -> Value:
    if any(isinstance(x, np.ndarray) and x.dtype.kind == "f" for x in (start, limit, delta)):
        raise Unfit("a range of fractions must have a fixed length")
    (first,), (end,), (step,) = map(sizes_in, (start, limit, delta))
    if not is_fixed(step) or step < 1:
        raise Unfit("its step must be fixed and positive")
    length = end if is_fixed(first, 0) and step == 1 else sizes.larger(simple(ceil_div(end - first, step)), 0)
    return Value((length,), "int64", lambda memory, index: i64(index[0]) * step + first)


@lowers("Expand")
def expand(low: Emitter, x: Operand, shape: Any) -> Value:
    source = low.value(x)
    result = broadcast_shape(low, [source.shape, sizes_in(shape)])
    return view(
        source, result, lambda i: broadcast_index(source, i), source.order if source.rank == len(result) else None
    )


@lowers("Tile")
def tile(low: Emitter, x: Operand, repeats: Any) -> Value:
    source, counts = low.value(x), sizes_in(repeats)
    shape = [simple(side * count) for side, count in zip(source.shape, counts, strict=True)]
    return view(source, shape, lambda index: [at % side for at, side in zip(index, source.shape, strict=True)])


@lowers("Transpose")
def transpose(low: Emitter, x: Operand, *, perm: Sequence[int] | None = None) -> Value:
    x = low.value(x)
    axes = axes_in(list(range(x.rank))[::-1] if perm is None else perm, x.rank)
    if sorted(axes) != list(range(x.rank)):
        raise Unfit(f"{axes} is no order of {x.rank} axes")
    order = x.order and tuple(axes.index(axis) for axis in x.order)
    moved = view(x, [x.shape[axis] for axis in axes], lambda i: [i[axes.index(a)] for a in range(len(axes))], order)
    # A product that waits is the same matrix under any order of the axes.
    return dataclasses.replace(moved, matrix=x.matrix, fusible=x.fusible if x.matrix else None)


@lowers("Reshape")
def reshape(low: Emitter, x: Operand, shape: Any, *, allowzero: int = 0) -> Value:
    source = low.value(x)
    wanted = [source.shape[a] if is_fixed(s, 0) and not allowzero else s for a, s in enumerate(sizes_in(shape))]
    for axis, side in enumerate(wanted):
        if is_fixed(side, -1):
            wanted[axis] = _quotient(source.shape, wanted[:axis] + wanted[axis + 1 :])
    low.equal(product(source.shape), product(wanted), "the new shape has another number of elements")
    if sizes.same_shape(source.shape, wanted):
        return source
    runs = _matching_runs(source.shape, wanted)

    def old_index(index: Index) -> Index:
        flat = [(sizes.ravel(index[new], wanted[new]), source.shape[old]) for old, new in runs]
        return [at for position, sides in flat for at in sizes.unravel(position, sides)]

    return view(source, wanted, old_index)


def _quotient(dividend: Sequence[Size], divisor: Sequence[Size]) -> Size:
    """Equal factors cancel first: they can be 0 on some call."""
    above, below = list(dividend), []
    for side in divisor:
        match = next((position for position, other in enumerate(above) if sizes.same(side, other)), None)
        below.append(side) if match is None else above.pop(match)
    return simple(product(above) // sizes.larger(product(below), 1))


def _matching_runs(old: Sequence[Size], new: Sequence[Size]) -> list[tuple[slice, slice]]:
    """Runs of old and new axes with equally many elements, so that an axis that stays needs no division."""
    runs, (a, b) = [], (0, 0)
    for end in range(1, len(old)):
        for new_end in range(b + 1, len(new)):
            if sizes.same(product(old[a:end]), product(new[b:new_end])):
                runs.append((slice(a, end), slice(b, new_end)))
                a, b = end, new_end
                break
    return [*runs, (slice(a, None), slice(b, None))]


@lowers("Flatten")
def flatten(low: Emitter, x: Operand, *, axis: int = 1) -> Value:
    return reshape(low, x, [product(x.shape[:axis]), product(x.shape[axis:])], allowzero=1)


@lowers("Unsqueeze")
def unsqueeze(low: Emitter, x: Operand, axes: Any) -> Value:
    source = low.value(x)
    rank = source.rank + len(sizes_in(axes))
    kept = [axis for axis in range(rank) if axis not in axes_in(axes, rank)]
    shape = [source.shape[kept.index(axis)] if axis in kept else 1 for axis in range(rank)]
    return view(source, shape, lambda index: [index[axis] for axis in kept])


@lowers("Squeeze")
def squeeze(low: Emitter, x: Operand, axes: Any = None) -> Value:
    source = low.value(x)
    gone = [a for a, s in enumerate(source.shape) if is_fixed(s, 1)] if axes is None else axes_in(axes, source.rank)
    for axis in gone:
        low.equal(source.shape[axis], 1, "it removes an axis whose length is not 1")
    kept = [axis for axis in range(source.rank) if axis not in gone]
    shape = [source.shape[axis] for axis in kept]
    return view(source, shape, lambda i: [i[kept.index(a)] if a in kept else i64(0) for a in range(source.rank)])


def _run(low: Emitter, side: Size, start: Size, end: Size, step: Size) -> tuple[Size, Size]:
    """The first index and the length of a slice."""
    if not is_fixed(step) or step == 0:
        raise Unfit("its step must be fixed, and not 0")
    if all(map(is_fixed, (side, start, end))):
        indices = sizes.slice_indices(side, start, end, step)
        return indices.start, len(indices)
    lowest, highest = (0, side) if step > 0 else (-1, simple(side - 1))

    def within(bound: Size) -> Size:
        if is_fixed(bound) and (abs(bound) >= _ENDLESS or (bound == 0 and step > 0)):
            return highest if bound > 0 else lowest
        backwards, forwards = sizes.larger(simple(bound + side), lowest), sizes.smaller(bound, highest)
        if is_fixed(bound):
            return backwards if bound < 0 else forwards
        negative = low.graph.sizes.estimate(bound) < 0
        low.graph.check_size(sizes.larger(bound, -1) if negative else sizes.smaller(bound, 0), -negative)
        return backwards if negative else forwards

    first, last = within(start), within(end)
    if step < 0 and not (is_fixed(start) and start >= -1):  # from before the axis, it takes the first element
        first = sizes.larger(first, sizes.smaller(highest, 0))
    length = simple(ceil_div(last - first if step > 0 else first - last, abs(step)))
    if is_fixed(start) and is_fixed(end) and end - start == step == 1 and end != 0:
        # One element, which must be known as such to broadcast.
        return first, low.equal(length, 1, "it takes an element beyond the end of an axis")
    return first, length if is_fixed(first, 0) and step > 0 else sizes.larger(length, 0)


def _section(x: Value, axis: int, first: Size, length: Size, step: int = 1) -> Value:
    def source(index: Index) -> Index:
        return index if is_fixed(first, 0) and step == 1 else replaced(index, axis, index[axis] * step + first)

    return view(x, replaced(x.shape, axis, length), source, x.order)


@lowers("Slice")
def slice_of(low: Emitter, x: Operand, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Value:
    result, starts = low.value(x), sizes_in(starts)
    axes = range(len(starts)) if axes is None else axes_in(axes, result.rank)
    steps = [1] * len(starts) if steps is None else sizes_in(steps)
    for axis, start, end, step in zip(axes, starts, sizes_in(ends), steps, strict=True):
        result = _section(result, axis, *_run(low, result.shape[axis], start, end, step), step)
    return result


@lowers("SliceScatter")
def slice_scatter(low: Emitter, x: Operand, part: Operand, start: Any, end: Any, *, axis: int, step: int) -> Value:
    """`x` with `part` in place of a slice."""
    whole = low.value(x)
    first, length = _run(low, whole.shape[axis], sizes_in(start)[0], sizes_in(end)[0], step)
    new = low.fit(low.value(part), replaced(whole.shape, axis, length), "new part")

    def at(memory: Memory, index: Index) -> Expr:
        offset = index[axis] - first
        inside = tirx.all(offset >= 0, offset < length * step, tirx.EQ(offset % step, i64(0)))
        return tirx.if_then_else(inside, new.at(memory, replaced(index, axis, offset // step)), whole.at(memory, index))

    return Value(whole.shape, whole.dtype, at, whole.order, 1 + whole.cost + new.cost)


@lowers("Split")
def split(low: Emitter, x: Operand, split: Any = None, *, axis: int = 0, num_outputs: int) -> list[Value]:
    source = low.stored(low.value(x))
    (axis,) = axes_in(axis, source.rank)
    if split is None:
        share = simple(ceil_div(source.shape[axis], num_outputs))
        split = [share] * (num_outputs - 1) + [sizes.larger(simple(source.shape[axis] - share * (num_outputs - 1)), 0)]
    lengths = sizes_in(split)
    low.equal(simple(sum(lengths)), source.shape[axis], "its parts do not add up to its input")
    return [_section(source, axis, simple(sum(lengths[:n])), length) for n, length in enumerate(lengths)]


@lowers("Concat")
def concat(low: Emitter, *operands: Operand, axis: int) -> Value:
    parts = [low.value(x) for x in operands]
    (axis,) = axes_in(axis, parts[0].rank)
    parts = [low.fit(x, replaced(parts[0].shape, axis, x.shape[axis]), "input") for x in parts]
    if len(parts) == 1:
        return parts[0]
    starts = [simple(start) for start in itertools.accumulate((x.shape[axis] for x in parts), initial=0)]

    def at(memory: Memory, index: Index) -> Expr:
        options = [x.at(memory, replaced(index, axis, index[axis] - starts[n])) for n, x in enumerate(parts)]
        chosen = options[-1]
        for n in reversed(range(len(parts) - 1)):
            chosen = tirx.if_then_else(index[axis] < starts[n + 1], options[n], chosen)
        return chosen

    order, cost = next((x.order for x in parts if x.order), None), sum(1 + x.cost for x in parts)
    return Value(replaced(parts[0].shape, axis, starts[-1]), parts[0].dtype, at, order, cost)


@lowers("Pad", mode=["constant", "edge", "reflect"])
def pad(low: Emitter, x: Operand, pads: Any, value: Any = None, axes: Any = None, *, mode: str = "constant") -> Value:
    source, amounts = low.value(x), sizes_in(pads)
    axes = range(source.rank) if axes is None else axes_in(axes, source.rank)
    pairs = zip(axes, amounts[: len(axes)], amounts[len(axes) :], strict=True)
    margins = {
        axis: (before, after) for axis, before, after in pairs if not (is_fixed(before, 0) and is_fixed(after, 0))
    }
    shape = tuple(simple(side + sum(margins.get(axis, ()))) for axis, side in enumerate(source.shape))
    filling = low.value(value if isinstance(value, Value | np.ndarray) else np.array(value or 0, source.dtype))

    def at(memory: Memory, index: Index) -> Expr:
        index, tests = list(index), []
        for axis, (before, _) in margins.items():
            moved, last = index[axis] - before, i64(source.shape[axis] - 1)
            tests += [moved >= 0, moved <= last]
            moved = last - tirx.abs(last - tirx.abs(moved)) if mode == "reflect" else moved
            index[axis] = moved if mode == "constant" else tirx.max(tirx.min(moved, last), 0)
        if mode != "constant":
            return source.at(memory, index)
        return tirx.if_then_else(
            tirx.all(*tests), source.at(memory, index), filling.at(memory, [i64(0)] * filling.rank)
        )

    return Value(shape, source.dtype, at, source.order, source.cost + 1) if margins else source


def _position(index: Expr, side: Size) -> Expr:
    """An index from the data: counted from the end if negative, and held within the axis."""
    if isinstance(index, tirx.IntImm):
        forwards = i64(index.value + side if index.value < 0 else index.value)
    else:
        forwards = let(i64(index), lambda at: tirx.Select(at < 0, at + side, at))
    return tirx.max(tirx.min(forwards, i64(side - 1)), 0)


def _check_indices(low: Emitter, indices: Operand, side: Size) -> None:
    if isinstance(indices, np.ndarray) and indices.dtype != object and indices.size:
        needed = int(max(indices.max() + 1, -indices.min()))
        low.equal(sizes.smaller(side, needed), needed, "an index lies beyond the end of its axis")
    else:  # there must be an element to hold the indices to
        wanted = sizes.smaller(product(indices.shape), 1)
        low.equal(sizes.smaller(side, wanted), wanted, "it indexes an empty axis")


@lowers("Gather")
def gather(low: Emitter, x: Operand, indices: Operand, *, axis: int = 0) -> Value:
    source, chosen = low.value(x), low.value(indices)
    (axis,) = axes_in(axis, source.rank)
    _check_indices(low, indices, source.shape[axis])

    def at(memory: Memory, index: Index) -> Expr:
        position = _position(chosen.at(memory, index[axis : axis + chosen.rank]), source.shape[axis])
        return source.at(memory, [*index[:axis], position, *index[axis + chosen.rank :]])

    shape = (*source.shape[:axis], *chosen.shape, *source.shape[axis + 1 :])
    cost = source.cost + chosen.cost + (bool(chosen.rank) or isinstance(indices, Value))
    return Value(shape, source.dtype, at, source.order if chosen.rank == 1 else None, cost)


@lowers("GatherElements")
def gather_elements(low: Emitter, x: Operand, indices: Operand, *, axis: int = 0) -> Value:
    source, chosen = low.value(x), low.value(indices)
    (axis,) = axes_in(axis, source.rank)
    _check_indices(low, indices, source.shape[axis])
    for other, (side, wanted) in enumerate(zip(source.shape, chosen.shape, strict=True)):
        if other != axis:
            low.equal(sizes.smaller(side, wanted), wanted, "its indices reach beyond its input")

    def at(memory: Memory, index: Index) -> Expr:
        return source.at(memory, replaced(index, axis, _position(chosen.at(memory, index), source.shape[axis])))

    return Value(chosen.shape, source.dtype, at, None, source.cost + chosen.cost + 1)


def _index_rows(low: Emitter, x: Value, indices: Operand) -> tuple[Value, int]:
    """Indices whose last axis runs over the first axes of `x`, and its length."""
    depth = indices.shape[-1]
    if not is_fixed(depth) or depth > x.rank:
        raise Unfit("the last axis of its indices must be fixed, and no longer than its input's rank")
    return low.stored(low.value(indices)), depth


@lowers("GatherND", batch_dims=[0])
def gather_nd(low: Emitter, x: Operand, indices: Operand, *, batch_dims: int = 0) -> Value:
    source = low.value(x)
    chosen, depth = _index_rows(low, source, indices)
    _check_indices(low, chosen, product(source.shape[:depth]))

    def at(memory: Memory, index: Index) -> Expr:
        row, rest = index[: chosen.rank - 1], index[chosen.rank - 1 :]
        found = [_position(chosen.at(memory, [*row, i64(axis)]), source.shape[axis]) for axis in range(depth)]
        return source.at(memory, [*found, *rest])

    return Value((*chosen.shape[:-1], *source.shape[depth:]), source.dtype, at, None, source.cost + 1)


@lowers("ScatterND", reduction=["none"])
def scatter_nd(low: Emitter, x: Operand, indices: Operand, updates: Operand, *, reduction: str = "none") -> Value:
    """Each element looks through all the indices, and takes the last update that names it."""
    source = low.value(x)
    chosen, depth = _index_rows(low, source, indices)
    rows, places = chosen.shape[:-1], source.shape[:depth]
    new = low.fit(low.value(updates), (*rows, *source.shape[depth:]), "updates")

    def make(read: Reader) -> te.Tensor:
        count = read.size(product(rows))
        row = te.reduce_axis((0, count + 1), "row")  # a maximum over nothing would leave its result unset
        named = [_position(read(chosen, [*sizes.unravel(row, rows), i64(a)]), places[a]) for a in range(depth)]
        target = tirx.if_then_else(row < count, read.size(sizes.ravel(named, places)), i64(-1))
        shape = (read.size(product(places)),)
        return te.compute(shape, lambda at: te.max(tirx.Select(target == at, i64(row), i64(-1)), row), "last")

    last = from_array(low.kernel("last_update", [chosen], make), (product(places),), "int64")

    def at(memory: Memory, index: Index) -> Expr:
        row = last.at(memory, [sizes.ravel(index[:depth], places)])
        update = new.at(memory, [*sizes.unravel(row, rows), *index[depth:]])
        return tirx.if_then_else(row >= 0, update, source.at(memory, index))

    return Value(source.shape, source.dtype, at, None, 2 + source.cost + new.cost)


@lowers("ScatterElements", reduction=["none"])
def scatter_elements(
    low: Emitter, x: Operand, indices: Operand, updates: Operand, *, axis: int = 0, reduction: str = "none"
) -> Value:
    """Each element looks through the indices along its own line."""
    source, chosen = low.value(x), low.value(indices)
    (axis,) = axes_in(axis, source.rank)
    new = low.fit(low.value(updates), chosen.shape, "updates")

    def make(read: Reader) -> te.Tensor:
        step = te.reduce_axis((0, read.size(chosen.shape[axis]) + 1), "step")

        def last_update(flat: Expr) -> Expr:
            index = sizes.unravel(flat, source.shape)
            own = replaced(index, axis, i64(step))
            exists = tirx.all(*(at < side for at, side in zip(own, chosen.shape, strict=True)))
            hit = tirx.Select(
                tirx.EQ(_position(read(chosen, own), source.shape[axis]), index[axis]), own[axis], i64(-1)
            )
            return te.max(read.size(tirx.if_then_else(exists, hit, i64(-1))), step)

        return te.compute((read.size(product(source.shape)),), last_update, "last")

    last = from_array(low.kernel("last_update", [chosen], make), (product(source.shape),), "int64")

    def at(memory: Memory, index: Index) -> Expr:
        step = last.at(memory, [sizes.ravel(index, source.shape)])
        return tirx.if_then_else(step >= 0, new.at(memory, replaced(index, axis, step)), source.at(memory, index))

    return Value(source.shape, source.dtype, at, None, 2 + source.cost + new.cost)


def is_set(x: Expr) -> Expr:
    return x if dtype_of(x) == "bool" else tirx.NE(x, tirx.const(0, dtype_of(x)))


@lowers("NonZero")
def nonzero(low: Emitter, x: Operand) -> Value:
    flat = reshape(low, x, [product(x.shape)], allowzero=1)
    mask = low.array(Value(flat.shape, "bool", lambda m, i: is_set(flat.at(m, i))))
    ends = low.graph.compute(searching.block_ends, mask)
    count = low.count(low.graph.compute(searching.set_count, ends), flat.shape[0])
    positions = from_array(low.graph.compute(searching.set_positions, mask, ends, count), (count,), "int64")
    shape = x.shape or (1,)
    return Value((len(shape), count), "int64", lambda m, i: pick(i[0], sizes.unravel(positions.at(m, i[1:]), shape)))


@lowers("CountSet")
def count_set(low: Emitter, mask: Operand) -> np.ndarray:
    """The sum of a mask as a size, in a vector of one."""
    if low.value(mask).dtype != "bool":
        raise Unfit("its result is a size that depends on the data")
    return sizes.size_array(nonzero(low, mask).shape[1:])
