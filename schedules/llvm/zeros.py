"""Skipping zeros: a register tile sums only over the channels that are not zero in all of its rows.

The terms that are left keep their order, so the result is that of the whole sum, bit for bit. A word is the 32 bits
of a row that one step of the sum reads.
"""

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
_FULLEST = 7 / 8  # the share of the words beyond which a list is slower than the whole sum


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

    def skip_zeros(self, task: Loop, row: Loop, width: int, sums: Sequence[tuple[Expr, int]], first: Expr) -> None:
        """A `task` keeps a list for each of its `sums`, given as indices and their extents, and makes it when `first`.

        `row` is the loop over the tile's rows, and a word holds `width` channels.
        """
        slot, slots, rows, counter = i64(0), 1, int(self._low.sch.get(row).extent), self._low.sch.get(row).loop_var
        for index, extent in sums:
            slot, slots = slot * extent + index, slots * extent
        lists = tirx.decl_buffer((i64(slots), i64(self.depth + 2 * _WORDS)), "int32", "lists")
        steps = [slot, i64(self.depth + _WORDS)]  # a list's length is kept behind it

        outer, step, inner = (self._low.sch.get(loop).loop_var for loop in (self.outer, self._step, self._inner))
        word = inner if self._unroll > 1 else step

        def listed(whole: tirx.For) -> tirx.Stmt:
            tile = next(loop for loop in _all(whole, tirx.For) if loop.loop_var.same_as(counter))
            tile = _with(tile, {variable: i64(0) for variable in (outer, step) if not variable.same_as(word)})
            x = next(load for load in _all(tile, tvm.ir.TensorLoad) if load.source.name in _INPUTS)
            making = self._listing(x, word, counter, rows, width, lists, steps)
            each, position = tirx.Var("each", "int64"), tirx.Var("position", "int64")
            entry = tirx.BufferLoad(lists, [slot, self._pass * self._unroll + each])
            one = tirx.stmt_seq(tirx.Bind(position, i64(entry)), _renewed(_with(tile, {word: position})))
            several = tirx.For(each, i64(0), i64(self._unroll), tirx.ForKind.UNROLLED, one)
            before, during = ([make(self._low.buffers) for make in part] for part in (self._before, self._during))
            count = i64(tirx.BufferLoad(lists, steps))
            summing = tirx.For(self._pass, i64(0), count, tirx.ForKind.SERIAL, tirx.stmt_seq(*during, several))
            either = tirx.IfThenElse(count <= int(self.steps * _FULLEST), tirx.stmt_seq(*before, summing), whole)
            return tirx.stmt_seq(tirx.IfThenElse(tirx.convert(first), making, None), either)

        self._low.replace(self.outer, listed)
        self._low.prepend(task, lambda _: tirx.AllocBuffer(lists))
        link(_LIST_WORDS, self._low, task)

    def _listing(
        self, x: Expr, word: tirx.Var, row: tirx.Var, rows: int, width: int, lists: tirx.Buffer, steps: list[Expr]
    ) -> tirx.Stmt:
        """Fills a list, up to a whole step with a word that is zero: the depth is whole steps, so there is one."""
        state, vector, slot = tirx.decl_buffer((2,), "int32", "state", scope="local"), tirx.Var("at", "int64"), steps[0]
        count, zero = (tirx.BufferLoad(state, [index]) for index in range(2))
        *outer, channel = x.indices
        channel = channel.base if isinstance(channel, tirx.Ramp) else channel
        run = tirx.BufferLoad(x.source, [*outer, tirx.Ramp(channel, tirx.const(1, str(channel.ty)), _WORDS * width)])
        words, *others = (
            tirx.reinterpret(f"int32x{_WORDS}", _with(run, {word: vector * _WORDS, row: i64(r)})) for r in range(rows)
        )
        for other in others:
            words = words | other
        start = tirx.address_of(tirx.BufferLoad(lists, [slot, i64(0)]))
        arguments = (start, count, tirx.address_of(zero), (vector * _WORDS).astype("int32"), words)
        append = tirx.BufferStore(state, tirx.call_extern("int32", "list_words", *arguments), [0])
        return tirx.stmt_seq(
            on_stack(tirx.AllocBuffer(state)),
            *(tirx.BufferStore(state, tirx.const(0, "int32"), [index]) for index in range(2)),
            tirx.For(vector, i64(0), i64(self.depth // _WORDS), tirx.ForKind.SERIAL, append),
            *(tirx.BufferStore(lists, zero, [slot, i64(count) + extra]) for extra in range(self._unroll - 1)),
            tirx.BufferStore(lists, tirx.truncdiv(count + (self._unroll - 1), self._unroll), steps),
        )

    def stream(self, buffer: str, start: Sequence[Expr], count: int, turn: Expr, turns: Expr, usual: int) -> None:
        """Over a list, the end of each turn's share is left out."""
        super().stream(buffer, start, count, turn, turns, usual)
        lines, stride = self._pace(buffer, count, turns, usual)
        self._during.append(prefetching(self._low, buffer, start, lines, (turn * self.steps + self._pass) * stride))

    def tile(self, buffer: str, start: Sequence[Expr], rows: int, width: int, pitch: int) -> None:
        super().tile(buffer, start, rows, width, pitch)
        lines = ceil_div(width * self._low.itemsize(buffer), LINE_BYTES)
        self._before += [prefetching(self._low, buffer, start, lines, row * pitch) for row in range(rows)]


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
