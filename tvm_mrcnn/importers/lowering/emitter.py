"""Putting values into memory, through the graph's plain kernels."""

import collections
import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tvm_ffi
from tvm import te, tirx

from tvm_mrcnn.graph.builder import Tensor
from tvm_mrcnn.graph.layers import Layers, Map
from tvm_mrcnn.graph.precision import Storage
from tvm_mrcnn.importers.lowering import sizes
from tvm_mrcnn.importers.lowering.sizes import Shape, Size, Unfit, is_fixed, product, ravel, same, unravel
from tvm_mrcnn.importers.lowering.values import (
    CHANNELS_LAST,
    Index,
    LayerSource,
    Matrix,
    Order,
    Source,
    Value,
    from_array,
    from_matrix,
    stored_shape,
    stored_type,
)
from tvm_mrcnn.ops.activations import let
from tvm_mrcnn.ops.compute import CHANNEL_MULTIPLE, Expr, Tiled, as_type, f32, i64, pick, placed, round_up, size

Operand = Value | np.ndarray  # an array is a constant, or holds sizes


def _renamed(binding: tirx.Let) -> Expr:
    """A formula can use an operand or an index twice, and TVM wants each variable to be bound once."""
    return let(binding.value, lambda new: _with_variable(binding.body, binding.var, new))


def _with_variable(body: Expr, old: tirx.Var, new: Expr) -> Expr:
    return tvm_ffi.structural_map(body, (tirx.Var, lambda variable: new if variable.same_as(old) else variable))


class Reader:
    """Values and sizes, as the inside of one kernel sees them."""

    def __init__(self, tensors: dict[Source, te.Tensor], variables: dict[tirx.Var, tirx.Var]) -> None:
        self._tensors, self._variables = tensors, variables
        self._column: tuple[Expr, Expr] | None = None

    def __call__(self, x: Value, index: Index) -> Expr:
        return tvm_ffi.structural_map(self.size(x.at(self, index)), (tirx.Let, _renamed))

    def size(self, value: Size) -> Expr:
        if isinstance(value, int):
            return i64(value)
        return tvm_ffi.structural_map(value, (tirx.Var, lambda variable: self._variables.get(variable, variable)))

    def column(self, column: Expr, columns: int) -> Expr:
        """An index for a column that can lie in the padding. Padded sources are read there, in whole vectors."""
        if columns % CHANNEL_MULTIPLE == 0:
            return column
        self._column = tirx.min(i64(column), i64(columns - 1)), column
        return self._column[0]

    def load(self, source: Source, index: Index, padded: bool = False) -> Expr:
        if padded and self._column is not None and index[-1] is self._column[0]:
            index = [*index[:-1], self._column[1]]
        return self._tensors[source](*index)


class _Recorder:
    def __init__(self) -> None:
        self.sources: dict[Source, Tensor] = {}

    def load(self, source: Source, index: Index, padded: bool = False) -> Expr:
        self.sources[source] = source.tensor
        return tirx.Var("element", str(source.tensor.ty.dtype))


class Emitter:
    def __init__(self, layers: Layers, variables: Sequence[tirx.Var], usual_must_fit: bool) -> None:
        """`usual_must_fit`: the sizes' usual values are ones that the graph really gets."""
        self.layers, self.graph = layers, layers.graph
        self.layer = ""  # the name of the node that is being lowered
        self._variables, self._usual_must_fit = list(variables), usual_must_fit
        self._matrices: dict[tuple[Value, Order, str], Tensor] = {}
        self._numbers, self._uses = itertools.count(), collections.Counter[str]()

    def unique(self, name: str) -> str:
        """The same at every precision, since calibration knows layers by these names."""
        self._uses[name] += 1
        return f"{name}#{self._uses[name]}"

    def source(self, call: Callable[[], Map]) -> Source:
        return LayerSource(call, lambda steps: self.layers.per_channel(self.unique("steps"), steps))

    def count(self, found: Tensor, most: Size) -> Size:
        """A size that the data decides."""
        usual = max(self.graph.sizes.estimate(most) // 2, 1)
        self._variables.append(self.graph.counted_size(f"count{next(self._numbers)}", found, usual, i64(most)))
        return self._variables[-1]

    def equal(self, first: Size, second: Size, what: str) -> Size:
        """The common value of two sizes. What cannot be proved now is checked on each call."""
        if same(first, second):
            return first
        usual = [self.graph.sizes.estimate(side) for side in (first, second)]
        if is_fixed(sizes.simple(first - second)) or (self._usual_must_fit and usual[0] != usual[1]):
            raise Unfit(f"{what} ({usual[0]} against {usual[1]})")
        self.graph.check_size(first, second)
        return second if is_fixed(second) else first

    def fit(self, x: Value, shape: Sequence[Size], name: str) -> Value:
        """`x`, which must have `shape`."""
        if x.rank != len(shape):
            raise Unfit(f"its {name} has {x.rank} dimensions, not {len(shape)}")
        for side, wanted in zip(x.shape, shape, strict=True):
            self.equal(side, wanted, f"its {name} has the wrong shape")
        return x if sizes.same_shape(x.shape, shape) else dataclasses.replace(x, shape=tuple(shape), fusible=None)

    def positive(self, side: Size) -> None:
        if is_fixed(side) and side < 1:
            raise Unfit("its input is smaller than its window")
        if not is_fixed(side):
            self.graph.check_size(sizes.smaller(side, 1), 1)

    def value(self, x: Operand) -> Value:
        if isinstance(x, Value):
            return x
        if x.dtype == object:
            return Value(x.shape, "int64", lambda _, index: pick(ravel(index, x.shape), [i64(s) for s in x.flat]))
        dtype = str(x.dtype)
        if x.size == 1:
            return Value(x.shape, dtype, lambda memory, index: tirx.const(x.item(), dtype))
        name = self.unique(f"{self.layer} constant")
        flat = np.pad(x.reshape(-1), (0, round_up(max(x.size, 1), CHANNEL_MULTIPLE) - x.size))
        source = Source(lambda: self.graph.constant(name, flat.astype(stored_type(dtype))))
        return Value(x.shape, dtype, lambda memory, i: memory.load(source, [ravel(i, x.shape)], True).astype(dtype))

    def kernel(self, name: str, values: Sequence[Value], make: Callable[[Reader], te.Tensor | Tiled]) -> Tensor:
        """Call the compute that `make` builds from `values`."""
        recorder = _Recorder()
        for x in values:
            x.at(recorder, [size("index") for _ in x.shape])
        count = len(recorder.sources)

        def function(*formals: Any) -> te.Tensor | Tiled:
            tensors = dict(zip(recorder.sources, formals[:count], strict=True))
            return make(Reader(tensors, dict(zip(self._variables, formals[count:], strict=True))))

        function.__name__ = name
        return self.graph.compute(function, *recorder.sources.values(), *self._variables)

    def array(self, x: Value) -> Tensor:
        """A new tensor with the elements of `x`, in their plain order."""
        shape = stored_shape(x.shape)

        def make(read: Reader) -> Tiled:
            sides = [side if is_fixed(side) else read.size(side) for side in shape]

            def element(line: Expr, column: Expr, _: Expr) -> Expr:
                index = [*unravel(line, sides[:-1]), column]
                return placed(as_type(read(x, index[: x.rank]), stored_type(x.dtype)), True, *index)

            # The last axis, of one element, keeps the schedule from vectorising reads that are scattered.
            lines = read.size(product(shape[:-1]))
            return Tiled(te.compute((lines, read.size(shape[-1]), 1), element, "elements"), sides)

        return self.kernel("elementwise", [x], make)

    def matrix(self, x: Value, order: Order, dtype: str | None = None) -> Tensor:
        """`x` as the kernels with templates read it."""
        dtype = dtype or self.graph.dtype
        if self.is_matrix(x, order) and x.matrix and x.matrix.padded and x.matrix.source.tensor.ty.dtype == dtype:
            return x.matrix.source.tensor
        if (x, order, dtype) not in self._matrices:
            self._matrices[x, order, dtype] = self.kernel("elementwise", [x], lambda r: _rows(r, x, order, dtype))
        return self._matrices[x, order, dtype]

    @staticmethod
    def is_matrix(x: Value, order: Order) -> bool:
        def moving(axes: Order) -> list[int]:
            return [axis for axis in axes[:-1] if not is_fixed(x.shape[axis], 1)] + [axes[-1]]

        return x.matrix is not None and x.order is not None and moving(x.order) == moving(order)

    def map(self, x: Value, dtype: str | None = None) -> Map:
        """From (N, C, H, W)."""
        images, channels, height, width = map_shape(x)
        if dtype is None:
            return self.rows(x, CHANNELS_LAST, channels, height, width, images)
        return Map(self.matrix(x, CHANNELS_LAST, dtype), channels, height, width, images, Storage(dtype))

    def rows(self, x: Value, order: Order, channels: int, height: Size, width: Size, images: Size) -> Map:
        """`x` as a layer reads it: straight from the layer that made it, in any number format, where that can be."""
        if x.matrix and isinstance(source := x.matrix.source, LayerSource) and self.is_matrix(x, order):
            return dataclasses.replace(source.map, channels=channels, height=height, width=width, images=images)
        return Map(self.matrix(x, order), channels, height, width, images, Storage(self.graph.dtype))

    def stored(self, x: Value) -> Value:
        """`x`, at no further cost to read."""
        if x.matrix is not None:
            x.matrix.source.tensor  # noqa: B018 (calls its kernel now)
            return dataclasses.replace(x, fusible=None) if x.fusible else x
        if x.cost == 0:
            return x
        if x.order is not None and x.dtype == "float32" and is_fixed(x.shape[x.order[-1]]):
            return in_matrix(self.matrix(x, x.order), x.shape, x.order)
        return from_array(self.array(x), x.shape, x.dtype)


def in_matrix(tensor: Tensor, shape: Shape, order: Order = CHANNELS_LAST) -> Value:
    return from_matrix(Matrix(Source(lambda: tensor)), shape, order)


def map_shape(x: Value) -> Shape:
    if x.rank != 4:
        raise Unfit(f"its input has {x.rank} dimensions, and only (N, C, H, W) is supported")
    return x.shape


def _rows(read: Reader, x: Value, order: Order, dtype: str) -> Tiled:
    *outer, columns = (x.shape[axis] for axis in order)
    if not is_fixed(columns):
        raise Unfit("its number of channels must be fixed, and here it can change from call to call")
    *outer, width = outer if len(outer) > 1 else [*outer, 1]
    stored = round_up(columns, CHANNEL_MULTIPLE)

    def element(line: Expr, step: Expr, column: Expr) -> Expr:
        position = [*[*unravel(line, outer), step][: len(order) - 1], read.column(column, columns)]
        value = f32(read(x, [position[order.index(axis)] for axis in range(x.rank)]))
        if stored > columns:
            value = tirx.Select(column < columns, value, f32(0))
        return placed(value.astype(dtype), True, line * read.size(width) + step, column)

    tiled = te.compute((read.size(product(outer)), read.size(width), stored), element, "elements")
    return Tiled(tiled, (read.size(product([*outer, width])), stored))
