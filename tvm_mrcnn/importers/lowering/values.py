"""Tensors that are formulas until a kernel needs them in memory.

Elementwise and indexing operators only compose formulas, so a run of them becomes one kernel, and a transposition
there and back becomes none.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from tvm_mrcnn.graph.builder import Tensor
from tvm_mrcnn.graph.layers import Map
from tvm_mrcnn.importers.lowering.sizes import Shape, is_fixed, ravel
from tvm_mrcnn.ops.coding import widened
from tvm_mrcnn.ops.compute import Expr, i64

Index = Sequence[Expr]
Order = tuple[int, ...]  # axes, slowest first. The last is a matrix's columns, and the others make its rows
CHANNELS_LAST = (0, 2, 3, 1)


class Source:
    """A tensor in memory. Its kernel is called on first use, so that until then later steps can be fused into it."""

    def __init__(self, make: Callable[[], Tensor]) -> None:
        self._make = make

    @functools.cached_property
    def tensor(self) -> Tensor:
        return self._make()

    def decoded(self, memory: "Memory", element: Expr, column: Expr) -> Expr:
        """A stored element of a matrix as float32."""
        return element.astype("float32")


class LayerSource(Source):
    """A layer's output, in whichever number format the precision has given it."""

    def __init__(self, call: Callable[[], Map], steps: Callable[[np.ndarray], Tensor]) -> None:
        super().__init__(lambda: self.map.tensor)
        self._call, self._steps = call, Source(lambda: steps(self.map.storage.unit(self.map.channels)))

    @functools.cached_property
    def map(self) -> Map:
        return self._call()

    def decoded(self, memory: "Memory", element: Expr, column: Expr) -> Expr:
        value = widened(element)
        return value if self.map.storage.steps is None else value * memory.load(self._steps, [column], True)


class Memory(Protocol):
    def load(self, source: Source, index: Index, padded: bool = False) -> Expr:
        """An element. `padded` says that the last axis is stored in whole vectors."""


@dataclass(frozen=True)
class Matrix:
    """A value lies in memory as `ops.compute` describes."""

    source: Source
    padded: bool = True


@dataclass(frozen=True, eq=False)
class Value:
    shape: Shape
    dtype: str
    at: Callable[[Memory, Index], Expr]
    order: Order | None = None  # of the matrices that it comes from, and so the one in which to store it
    cost: int = 0  # roughly the operations in `at`
    matrix: Matrix | None = None  # given if it is stored, in `order`
    fusible: Any = None  # what an operator that could absorb it, or be absorbed by it, needs to know

    @property
    def rank(self) -> int:
        return len(self.shape)


def from_matrix(matrix: Matrix, shape: Shape, order: Order, fusible: Any = None) -> Value:
    def at(memory: Memory, index: Index) -> Expr:
        row = ravel([index[axis] for axis in order[:-1]], [shape[axis] for axis in order[:-1]])
        column = index[order[-1]]
        return matrix.source.decoded(memory, memory.load(matrix.source, [row, column], matrix.padded), column)

    return Value(shape, "float32", at, order, 0, matrix, fusible)


def from_array(tensor: Tensor, shape: Shape, dtype: str) -> Value:
    """`tensor` has the `stored_shape` and the `stored_type`."""
    source = Source(lambda: tensor)
    return Value(shape, dtype, lambda memory, index: memory.load(source, index or [i64(0)]).astype(dtype))


def stored_shape(shape: Shape) -> Shape:
    return shape or (1,)


def stored_type(dtype: str) -> str:
    return "uint8" if dtype == "bool" else dtype


def view(x: Value, shape: Sequence[Any], source: Callable[[Index], Index], order: Order | None = None) -> Value:
    """The value whose element at an index is that of `x` at `source(index)`."""
    return Value(tuple(shape), x.dtype, lambda memory, index: x.at(memory, source(index)), order, x.cost)


def broadcast_index(x: Value, index: Index) -> Index:
    own = index[len(index) - x.rank :]
    return [i64(0) if is_fixed(side, 1) else at for side, at in zip(x.shape, own, strict=True)]


def replaced(items: Sequence[Any], axis: int, item: Any) -> tuple[Any, ...]:
    return (*items[:axis], item, *items[axis + 1 :])
