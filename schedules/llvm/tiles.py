"""The register tile that every matrix product shares, and prefetching from inside it."""

from collections.abc import Callable, Mapping, Sequence

from tvm import s_tir, tirx

from tvm_mrcnn.ops.compute import CHANNEL_MULTIPLE, Expr, ceil_div, i64
from tvm_mrcnn.ops.conv import Conv
from tvm_mrcnn.schedules.lowering import Block, Loop, Lowering, Statement
from tvm_mrcnn.targets import Target

LINE_BYTES = 64
LINE = LINE_BYTES // 4  # float32 values in a cache line
# An index into a buffer, or a function that makes it from the kernel's buffers.
Start = Sequence[Expr] | Callable[[Mapping[str, tirx.Buffer]], Sequence[Expr]]


def default_tile(target: Target, outputs: int) -> tuple[int, int]:
    """Rows and vectors of the accumulator.

    Beside it the registers must hold one row of weights and a broadcast input: 6 x 4 of 32 registers, 6 x 2 of 16.
    A narrower layer gets more rows, to keep at least 8 independent sums, which hides the latency of an FMA.
    """
    widest = 4 if target.registers == 32 else 2
    vectors = next(count for count in range(widest, 0, -1) if outputs % (count * target.lanes) == 0)
    if target.machine == "aarch64":
        # NEON multiplies by a lane, so each row's inputs keep a register too: 5 x 4 takes 29, and 6 x 4 would spill.
        return {4: 5, 3: 6, 2: 8, 1: 10}[vectors], vectors
    return {4: 6, 3: 8, 2: 8 if widest == 4 else 6, 1: 10}[vectors], vectors


def check_tile(op: Conv, rows: int, vectors: int, target: Target) -> int:
    """The width of a panel."""
    if op.stored_outputs % (vectors * target.lanes):
        raise ValueError(f"{vectors} vectors do not divide {op.stored_outputs} outputs")
    if (rows + 1) * vectors > target.registers:
        raise ValueError(f"a tile of {rows} x {vectors} does not fit {target.registers} registers")
    return vectors * target.lanes


def largest_divisor(value: int, limit: int) -> int:
    return next(divisor for divisor in range(max(min(value, limit), 1), 0, -1) if value % divisor == 0)


def vectorize_rows(sch: s_tir.Schedule, block: Block, lanes: int, unrolled: int = 1) -> None:
    """Vectorise a stage's last loop, and unroll its vectors and the `unrolled` loops outside them."""
    *outer, last = sch.get_loops(block)
    vectors, inner = sch.split(last, [None, lanes])
    sch.vectorize(inner)
    for loop in [*outer[len(outer) - unrolled :], vectors]:
        sch.unroll(loop)


def round_rows(sch: s_tir.Schedule, at: Loop, order: Sequence[int], stretch: int) -> list[Loop]:
    """Schedule `rounding.rounded` inside `at`, with the axes of a row and the stretch nested in `order`.

    Returns their loops, less the last. The lengths along that one are found side by side, since one row's alone is a
    chain of dependent steps.
    """
    operands, length, squares = map(sch.get_sblock, ("operands", "length", "squares"))
    nests = []
    for stage in (operands, length):
        sch.compute_at(stage, at, preserve_unit_loops=True)
        loops = sch.get_loops(stage)[-len(order) :]
        if stage is operands:
            loops[-1], _, lanes = sch.split(loops[-1], [None, stretch // CHANNEL_MULTIPLE, CHANNEL_MULTIPLE])
            sch.vectorize(lanes)
        sch.reorder(*(loops[axis] for axis in order))
        nests.append(loops[order[-2]])
    shared = sch.merge(*reversed(nests))
    sch.compute_at(squares, shared)
    sch.set_scope(squares, 0, "local")
    *_, row, lane, vector = sch.get_loops(squares)
    sch.reorder(vector, row, lane)
    sch.vectorize(lane)
    sch.unroll(row)
    return sch.get_loops(length)[-len(order) : -1]


def start_squares(sch: s_tir.Schedule) -> None:
    """The last step of `round_rows`. No loop around it can be made parallel afterwards."""
    squares = sch.get_sblock("squares")
    sch.decompose_reduction(squares, sch.get_loops(squares)[-3])


def prefetch(low: Lowering, loop: Loop, buffer: str, start: Start, lines: int, skip: Expr = 0) -> None:
    """`prefetching`, on each pass of `loop`."""
    low.prepend(loop, prefetching(low, buffer, start, lines, skip))


def prefetching(low: Lowering, buffer: str, start: Start, lines: int, skip: Expr) -> Statement:
    """Brings `lines` cache lines into the second-level cache, from `skip` values past `start`.

    An address outside the buffer is harmless.
    """
    read, second_level, data = (tirx.const(flag, "int32") for flag in (0, 2, 1))

    itemsize = low.itemsize(buffer)

    def statement(buffers: Mapping[str, tirx.Buffer]) -> tirx.Stmt:
        index = start(buffers) if callable(start) else start
        first = tirx.address_of(tirx.BufferLoad(buffers[buffer], [i64(at) for at in index]))
        addresses = [
            tirx.handle_add_byte_offset(first, i64(skip) * itemsize + line * LINE_BYTES) for line in range(lines)
        ]
        calls = [tirx.call_llvm_intrin("void", "llvm.prefetch", at, read, second_level, data) for at in addresses]
        return tirx.stmt_seq(*map(tirx.Evaluate, calls))

    return statement


class SumLoop:
    """The loop of a register tile over its input channels, cut up so that prefetches can be spread through it.

    A core has few line buffers, so a burst of prefetches stalls it as the loads themselves would.
    """

    def __init__(self, low: Lowering, loop: Loop, unroll: int) -> None:
        self._low, self.depth = low, int(low.sch.get(loop).extent)
        self._unroll = unroll = largest_divisor(self.depth, unroll)
        self.steps = self.depth // unroll
        self._parts = largest_divisor(self.steps, min(8, self.steps // 2))
        self.outer, self._step, self._inner = low.sch.split(loop, [self._parts, None, unroll])
        low.sch.unroll(self._inner)

    def stream(self, buffer: str, start: Sequence[Expr], count: int, turn: Expr, turns: Expr, usual: int) -> None:
        """Prefetch `count` consecutive values over `turns` runs of this loop, of which this is number `turn`.

        `usual` is a count of turns that `turns` seldom falls below; with fewer, the end is left out.
        """
        lines, stride = self._pace(buffer, count, self.steps, turns, usual)
        step = self._low.index(self.outer) * (self.steps // self._parts) + self._low.index(self._step)
        prefetch(self._low, self._step, buffer, start, lines, (turn * self.steps + step) * stride)

    def _pace(self, buffer: str, count: int, steps: int, turns: Expr, usual: int) -> tuple[int, Expr]:
        """The lines that each step of a stream fetches, and the values by which it moves on."""
        line = LINE_BYTES // self._low.itemsize(buffer)
        lines = ceil_div(count, line * steps * max(usual, 1))
        return lines, tirx.min(tirx.truncdiv(i64(count // steps) + turns - 1, turns), lines * line)

    def tile(self, buffer: str, start: Sequence[Expr], rows: int, width: int, pitch: int) -> None:
        """Prefetch `rows` runs of `width` values, `pitch` apart, over one run of this loop."""
        share = ceil_div(rows, self._parts)
        for extra in range(share):
            row = tirx.min(self._low.index(self.outer) * share + extra, rows - 1)
            prefetch(
                self._low,
                self.outer,
                buffer,
                start,
                ceil_div(width * self._low.itemsize(buffer), LINE_BYTES),
                row * pitch,
            )
