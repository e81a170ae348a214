"""Attention: softmax(scale * queries . keys + terms) . values, within the windows of a map or over sequences.

Both back ends take the keys a block at a time, and keep a running maximum and sum for each query, so no whole matrix
of scores exists. This file says where each token lies and what is added to its scores.
"""

import enum
import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
from tvm import tirx

from tvm_mrcnn.ops.coding import narrowed, widened
from tvm_mrcnn.ops.compute import CHANNEL_MULTIPLE, Expr, ceil_div, f32, i64, round_up, size

ACROSS_REGIONS = -100.0  # added between the tokens that a shift brings together from opposite edges
LOWEST = float(np.finfo(np.float32).min)  # where a running maximum starts: minus infinity would give NaN


@dataclass(frozen=True)
class Attention:
    """With a `window`: called with one map and the table of its `terms`, if any; then images, H and W.

    The map's channels are (query, key or value; head; `stored_depth`), and the output's are (head, `stored_depth`).
    It counts as padded to whole windows, at the bottom and right, with tokens whose keys and values are zero.

    Without: called with queries, keys, values and the mask, if any; then the batch's length and the numbers of queries
    and keys. Those matrices and the output have a row for each (sequence, head, token).
    """

    heads: int
    depth: int  # of one head's queries and keys
    value_depth: int
    scale: float
    window: int = 0  # the side of a square
    shift: int = 0  # the padded map is rolled up and left by so much
    # offsets: a number for each head and offset between query and key. axes: the unscaled query times a vector for the
    # vertical offset, and one for the horizontal. mask: (sequence, head, query, key), whose first three may be 1 long.
    terms: Literal["none", "offsets", "axes", "mask", "causal"] = "none"
    dtype: str = "float32"  # of the inputs. Tables, masks and all arithmetic are float32
    output_dtype: str = "float32"

    @property
    def stored_depth(self) -> int:
        return round_up(self.depth, CHANNEL_MULTIPLE)

    @property
    def stored_value_depth(self) -> int:
        return round_up(self.value_depth, CHANNEL_MULTIPLE)

    @property
    def stored_outputs(self) -> int:
        return self.stored_value_depth * (self.heads if self.window else 1)

    @property
    def offsets(self) -> int:
        """How many there are between two tokens of a window, along one axis."""
        return 2 * self.window - 1

    @property
    def flops_per_row(self) -> int:
        """0 for sequences, whose length only a call knows."""
        return 2 * self.window**2 * self.heads * (self.depth + self.value_depth)

    @property
    def name(self) -> str:
        return f"attention{f'{self.window}x{self.window}' if self.window else ''}_{self.heads}_{self.depth}"


def offset_table(op: Attention, table: np.ndarray) -> np.ndarray:
    """From (vertical offset x horizontal offset, head) to (head, key, query). An offset is query minus key."""
    y, x = np.divmod(np.arange(op.window**2), op.window)
    index = (y - y[:, None] + op.window - 1) * op.offsets + x - x[:, None] + op.window - 1
    spare = -(op.window**2) % CHANNEL_MULTIPLE
    return np.ascontiguousarray(np.pad(table.T[:, index], ((0, 0), (0, 0), (0, spare))), np.float32)


def axis_table(op: Attention, vertical: np.ndarray, horizontal: np.ndarray) -> np.ndarray:
    """From two of (offset, depth). Kernels hold the scaled query, so the scale is taken out here."""
    return (np.stack([vertical, horizontal]) / op.scale).astype(np.float32)


class Part(enum.IntEnum):
    QUERY, KEY, VALUE = range(3)


class Group(NamedTuple):
    """Tokens that attend to each other: one head of a window, or of a sequence."""

    image: Expr
    down: Expr  # windows
    across: Expr
    head: Expr


class Operands:
    """A kernel's parameters, and the places of tokens in them."""

    def __init__(self, op: Attention) -> None:
        self.op = op
        self._sizes = images, first, second = size("images"), size("first"), size("second")
        self.output = _buffer("output", [size("output_rows"), op.stored_outputs], op.output_dtype)
        self.queries: Expr = op.window**2 or first
        self.keys: Expr = op.window**2 or second
        if op.window:
            self._inputs = [_buffer("x", [size("rows"), 3 * op.stored_outputs], op.dtype)]
            self.groups = Group(images, ceil_div(first, op.window), ceil_div(second, op.window), op.heads)
        else:
            widths = {"queries": op.stored_depth, "keys": op.stored_depth, "values": op.stored_value_depth}
            self._inputs = [_buffer(name, [size(f"{name}_rows"), width], op.dtype) for name, width in widths.items()]
            self.groups = Group(images, 1, 1, op.heads)
        shape = {
            "offsets": [op.heads, op.window**2, round_up(op.window**2, CHANNEL_MULTIPLE)],
            "axes": [2, op.offsets, op.depth],
            "mask": [size(f"mask_{axis}") for axis in ("images", "heads", "queries", "keys")],
        }.get(op.terms)
        self._tables = [] if shape is None else [_buffer("table", shape, "float32")]

    @property
    def parameters(self) -> list[tirx.Var]:
        return [*self._inputs, *self._tables, *self._sizes, self.output]

    @property
    def table(self) -> tirx.Buffer:
        return self._tables[0]

    def row(self, group: Group, token: Expr, count: Expr) -> Expr:
        """The row of a token among `count` queries or keys, or -1 if it is padding or lies past them."""
        if not self.op.window:
            row = (i64(group.image) * self.op.heads + i64(group.head)) * count + i64(token)
            return tirx.Select(i64(token) < count, row, i64(-1))
        (_, height, width), (y, x) = self._sizes, (at for at, _ in self._source(group, token))
        exists = tirx.all(i64(token) < count, y < height, x < width)
        return tirx.Select(exists, (i64(group.image) * height + y) * width + x, i64(-1))

    def region(self, group: Group, token: Expr) -> Expr:
        """A number that differs between the tokens of a window that are `ACROSS_REGIONS`."""
        (_, from_top), (_, from_left) = self._source(group, token)
        return from_top.astype("int32") * 2 + from_left.astype("int32")

    def read(self, part: Part, group: Group, row: Expr, channel: Expr) -> Expr:
        return widened(self.stored(part, group, row, channel))

    def stored(self, part: Part, group: Group, row: Expr, channel: Expr) -> Expr:
        op, which = self.op, int(part)
        if not op.window:
            return self._inputs[which][row, i64(channel)]
        return self._inputs[0][row, (which * op.heads + i64(group.head)) * op.stored_depth + i64(channel)]

    def written(self, group: Group, row: Expr, channel: Expr, value: Expr) -> tirx.Stmt:
        first = i64(group.head) * self.op.stored_value_depth if self.op.window else 0
        return tirx.BufferStore(self.output, narrowed(value, self.op.output_dtype), [row, first + i64(channel)])

    def masking(self, group: Group, query: Expr, key: Expr) -> Expr:
        """The term "mask" or "causal". Tokens past the end read the last one's."""
        if self.op.terms == "causal":
            return tirx.Select(i64(key) > i64(query), f32(-math.inf), f32(0))
        index = zip((group.image, group.head, query, key), self.table.shape, strict=True)
        return tirx.BufferLoad(self.table, [tirx.min(i64(at), side - 1) for at, side in index])

    def _source(self, group: Group, token: Expr) -> list[tuple[Expr, Expr]]:
        """For each axis, a token's coordinate before the roll, and whether the roll took it around the edge."""
        side, found = self.op.window, []
        within = tirx.truncdiv(token, side), tirx.truncmod(token, side)
        for window, windows, at in zip(group[1:3], self.groups[1:3], within, strict=True):
            place = i64(window) * side + i64(at) + self.op.shift
            wraps = place >= windows * side
            found.append((tirx.Select(wraps, place - windows * side, place) if self.op.shift else place, wraps))
        return found


def _buffer(name: str, shape: list[Expr], dtype: str) -> tirx.Buffer:
    return tirx.decl_buffer([i64(side) for side in shape], dtype, name, layout=None)
