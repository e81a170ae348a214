"""Skipping zeros: a register tile sums only over the channels that are not zero in all of its rows.

The terms that are left keep their order, so the result is that of the whole sum, bit for bit. A word is the 32 bits
of a row that one step of the sum reads.
"""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx

from tvm_mrcnn.ops.compute import Expr, ceil_div, i64
from tvm_mrcnn.ops.conv import Conv
from tvm_mrcnn.schedules.llvm.dot import link
from tvm_mrcnn.schedules.llvm.tiles import LINE_BYTES, SumLoop, prefetching
from tvm_mrcnn.schedules.lowering import Loop, Lowering, Statement, on_stack

_WORDS = 8  # that are tested at once
_INPUTS = ("x", "columns", "operands")  # what a sum may read its rows from
_SHORTEST = 32  # words of a sum that is worth a list
_SPARSEST = 2  # prefetching keeps up while one word in so many is listed
# The share of the words up to which a list is faster, but for its making. That costs about one whole sum.
_FULLEST = 0.9


def _order(mask: int) -> str:
    """The set bits' positions, then the others'."""
    return "".join(f"\\{bit:02x}" for bit in sorted(range(_WORDS), key=lambda bit: not mask >> bit & 1))


# Appends the positions of the words that are not zero to a list, and returns its new length. `zero` is left holding
# the position of a word that is zero, if there has been one.
_LIST_WORDS = f"""
    @word_orders = linkonce_odr hidden constant [2048 x i8] c"{"".join(map(_order, range(256)))}"
    define linkonce_odr i32 @list_words(ptr %list, i32 %count, ptr %zero, i32 %first, <8 x i32> %words) alwaysinline {{
      %flags = icmp ne <8 x i32> %words, zeroinitializer
      %bits = bitcast <8 x i1> %flags to i8
      %mask = zext i8 %bits to i32
      %entry = getelementptr [8 x i8], ptr @word_orders, i32 %mask
      %bytes = load <8 x i8>, ptr %entry, align 1
      %order = zext <8 x i8> %bytes to <8 x i32>
      %lane = insertelement <8 x i32> poison, i32 %first, i32 0
      %firsts = shufflevector <8 x i32> %lane, <8 x i32> poison, <8 x i32> zeroinitializer
      %positions = add <8 x i32> %order, %firsts
      %end = getelementptr i32, ptr %list, i32 %count
      store <8 x i32> %positions, ptr %end, align 4
      %last = extractelement <8 x i32> %positions, i32 7
      %full = icmp eq i32 %mask, 255
      %known = load i32, ptr %zero
      %unused = select i1 %full, i32 %known, i32 %last, !unpredictable !{{}}
      store i32 %unused, ptr %zero
      %found = call i32 @llvm.ctpop.i32(i32 %mask)
      %total = add i32 %count, %found
      ret i32 %total
    }}"""


def fits(op: Conv, words: int, rows: int, unroll: int) -> bool:
    """Whether a sum over so many words can have a list."""
    return op.groups == 1 and words >= _SHORTEST and words % _WORDS == 0 and rows > 1 and _WORDS % unroll == 0


class ListedSum(SumLoop):
    """After `skip_zeros`, a sum whose list is short enough runs over that instead."""

    def __init__(self, low: Lowering, loop: Loop, unroll: int) -> None:
        super().__init__(low, loop, unroll)
        self._pass = tirx.Var("listed", "int64")
        self._before: list[Statement] = []  # the prefetches of the sum over a list
        self._during: list[Statement] = []

    def skip_zeros(
        self, task: Loop, row: Loop, width: int, sums: Sequence[tuple[Expr, int]], panel: Expr, panels: int
    ) -> None:
        """A `task` keeps a list for each of its `sums`, given as indices and their extents, for all its `panels`.

        `row` is the loop over the tile's rows, and a word holds `width` channels.
        """
        low, allocations = self._low, list[tirx.Stmt]()
        outer, step, inner, counter = (low.sch.get(at).loop_var for at in (self.outer, self._step, self._inner, row))
        word = inner if self._unroll > 1 else step

        def listed(whole: tirx.For) -> tirx.Stmt:
            tile = next(loop for loop in _all(whole, tirx.For) if loop.loop_var.same_as(counter))
            tile = _with(tile, {variable: i64(0) for variable in (outer, step) if not variable.same_as(word)})
            words = _List(tile, word, width, self.depth, self._unroll, sums)
            allocations.extend(map(tirx.AllocBuffer, words.buffers))
            short = words.steps <= int(self.steps * (_FULLEST - 1 / max(panels, 2)))
            making = tirx.stmt_seq(words.listing(), tirx.IfThenElse(short, words.copying(), None))
            before, during = ([make(low.buffers) for make in part] for part in (self._before, self._during))
            summing = _loop(self._pass, words.steps, tirx.stmt_seq(*during, words.step(self._pass)))
            either = tirx.IfThenElse(short, tirx.stmt_seq(*before, summing), whole)
            return tirx.stmt_seq(tirx.IfThenElse(panel == 0, making, None), either)

        low.replace(self.outer, listed)
        low.prepend(task, lambda _: tirx.stmt_seq(*allocations))
        link(_LIST_WORDS, low, task)

    def stream(self, buffer: str, start: Sequence[Expr], count: int, turn: Expr, turns: Expr, usual: int) -> None:
        """Over a list it goes faster. A long one runs on into the next turn's share, which does no harm."""
        super().stream(buffer, start, count, turn, turns, usual)
        steps = ceil_div(self.steps, _SPARSEST)
        lines, stride = self._pace(buffer, count, steps, turns, usual)
        self._during.append(prefetching(self._low, buffer, start, lines, (turn * steps + self._pass) * stride))

    def tile(self, buffer: str, start: Sequence[Expr], rows: int, width: int, pitch: int) -> None:
        super().tile(buffer, start, rows, width, pitch)
        lines = ceil_div(width * self._low.itemsize(buffer), LINE_BYTES)
        self._before += [prefetching(self._low, buffer, start, lines, row * pitch) for row in range(rows)]


class _List:
    """The words of one sum that are not zero. `tile` is the loop over rows that adds the products of `word`."""

    def __init__(
        self, tile: tirx.For, word: tirx.Var, width: int, depth: int, unroll: int, sums: Sequence[tuple[Expr, int]]
    ) -> None:
        self._tile, self._word, self._width, self._depth, self._unroll = tile, word, width, depth, unroll
        self._x = next(load for load in _all(tile, tvm.ir.TensorLoad) if load.source.name in _INPUTS)
        self._rows, self._slot, slots = range(int(tile.extent)), i64(0), 1
        for index, extent in sums:
            self._slot, slots = self._slot * extent + index, slots * extent
        self._positions = tirx.decl_buffer((i64(slots), i64(depth + 2 * _WORDS)), "int32", "positions")
        # Their values, with the rows side by side. Read through the list, they would take a quarter longer.
        self._values = tirx.decl_buffer(
            (i64(slots), i64(depth), i64(tile.extent * width)), self._x.source.dtype, "kept"
        )
        self._length = [self._slot, i64(depth + _WORDS)]  # in steps, and kept behind the positions
        self.buffers, self.steps = (self._positions, self._values), i64(tirx.BufferLoad(self._positions, self._length))

    def listing(self) -> tirx.Stmt:
        """Fills the list, up to a whole step with a word that is zero: the depth is whole steps, so there is one."""
        state, vector = tirx.decl_buffer((2,), "int32", "state", scope="local"), tirx.Var("at", "int64")
        count, zero = (tirx.BufferLoad(state, [index]) for index in range(2))
        *outer, channel = self._x.indices
        first = channel.base if isinstance(channel, tirx.Ramp) else channel
        run = tirx.BufferLoad(self._x.source, [*outer, tirx.Ramp(first, i64(1).astype(first.ty), _WORDS * self._width)])
        runs = (_with(run, {self._word: vector * _WORDS, self._tile.loop_var: i64(row)}) for row in self._rows)
        words = functools.reduce(operator.or_, (tirx.reinterpret(f"int32x{_WORDS}", each) for each in runs))
        start = tirx.address_of(tirx.BufferLoad(self._positions, [self._slot, i64(0)]))
        arguments = (start, count, tirx.address_of(zero), (vector * _WORDS).astype("int32"), words)
        append = tirx.BufferStore(state, tirx.call_extern("int32", "list_words", *arguments), [0])
        return tirx.stmt_seq(
            on_stack(tirx.AllocBuffer(state)),
            *(tirx.BufferStore(state, tirx.const(0, "int32"), [index]) for index in range(2)),
            _loop(vector, self._depth // _WORDS, append),
            *(tirx.BufferStore(self._positions, zero, [self._slot, i64(count) + n]) for n in range(self._unroll - 1)),
            tirx.BufferStore(self._positions, tirx.truncdiv(count + (self._unroll - 1), self._unroll), self._length),
        )

    def copying(self) -> tirx.Stmt:
        entry = tirx.Var("entry", "int64")
        stores = [
            tirx.BufferStore(self._values, _with(self._x, {self._tile.loop_var: i64(row)}), self._place(entry, row))
            for row in self._rows
        ]
        return _loop(entry, self.steps * self._unroll, self._at(entry, tirx.stmt_seq(*stores)))

    def step(self, index: Expr) -> tirx.Stmt:
        """One unrolled step of the sum over the list."""
        each = tirx.Var("each", "int64")
        entry = index * self._unroll + each
        copy = tirx.BufferLoad(self._values, self._place(entry, self._tile.loop_var))
        tile = tvm_ffi.structural_map(
            self._tile, (tvm.ir.TensorLoad, lambda load: copy if load.source.same_as(self._x.source) else load)
        )
        return tirx.For(each, i64(0), i64(self._unroll), tirx.ForKind.UNROLLED, self._at(entry, _renewed(tile)))

    def _place(self, entry: Expr, row: Expr) -> list[Expr]:
        first = i64(row) * self._width
        return [self._slot, entry, tirx.Ramp(first, i64(1), self._width) if self._width > 1 else first]

    def _at(self, entry: Expr, statement: tirx.Stmt) -> tirx.Stmt:
        """A statement, for the word at an entry of the list."""
        position = tirx.Var("position", "int64")
        listed = i64(tirx.BufferLoad(self._positions, [self._slot, entry]))
        return tirx.stmt_seq(tirx.Bind(position, listed), _with(statement, {self._word: position}))


def _loop(variable: tirx.Var, extent: Expr, body: tirx.Stmt) -> tirx.For:
    return tirx.For(variable, i64(0), i64(extent), tirx.ForKind.SERIAL, body)


def _all(statement: tirx.Stmt, kind: type) -> list[Any]:
    found: list[Any] = []
    tvm_ffi.structural_walk(statement, (kind, found.append))
    return found


def _renewed(statement: tirx.Stmt) -> tirx.Stmt:
    """A copy whose loops have variables of their own."""

    def renewed(loop: tirx.For) -> tirx.For:
        variable = tirx.Var(loop.loop_var.name, loop.loop_var.ty)
        return tirx.For(variable, loop.min, loop.extent, loop.kind, _with(loop.body, {loop.loop_var: variable}))

    return tvm_ffi.structural_map(statement, (tirx.For, renewed))


def _with(node: Expr, values: dict[tirx.Var, Expr]) -> Expr:
    return tvm_ffi.structural_map(node, (tirx.Var, lambda v: values[v].astype(v.ty) if v in values else v))
