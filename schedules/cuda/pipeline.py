"""The float16 product from sm_80 on: several steps' operands are on their way while one step's are multiplied."""

from collections.abc import Callable
from dataclasses import dataclass

from tvm import tirx

from tvm_mrcnn.ops.compute import Expr
from tvm_mrcnn.schedules.code import Code, i32
from tvm_mrcnn.schedules.cuda import instructions as ptx
from tvm_mrcnn.schedules.cuda.products import SIDE, StripProduct, Tile

PIECE = 8  # float16 values in one copy, and in a row of one of `ldmatrix`'s matrices
# Starts the loads of a step into the stage at an offset. What it returns is called as late as possible, to end them.
Feed = Callable[[Expr, Expr], Callable[[], None] | None]


@dataclass(frozen=True)
class Swizzled:
    """A tile whose rows have their pieces in different orders, so that a column of 8 pieces covers all banks."""

    code: Code
    start: int
    width: int  # a power of 2

    def at(self, row: Expr, column: Expr, below: int = 0) -> Expr:
        """The place of `row + below`. The orders repeat every 8 rows, so that few places take a register."""
        pieces, row, column = self.width // PIECE, row + below % 8, i32(column)
        turned = column ^ (row >> max(8 // pieces, 1).bit_length() - 1 & min(pieces, 8) - 1) * PIECE
        return self.code.hoisted("place", row * self.width + turned) + (self.start + below // 8 * 8 * self.width)


class WarpProduct:
    """A warp's sums, `high` by `wide` matrices of 16 x 16, and `sets` of their operands."""

    def __init__(self, code: Code, high: int, wide: int, sets: int = 1) -> None:
        self._code, self._high, self._wide = code, high, wide
        self.left = code.array("a", [sets, high, PIECE], "float16")
        self.right = code.array("b", [sets, wide, PIECE], "float16")
        self._sums = code.array("sums", [high, 2 * wide, 4], "float32")
        with code.loop(high, unroll=True) as i, code.loop(2 * wide, "j", True) as j, code.loop(4, "e", True) as e:
            code.store(self._sums, [i, j, e], 0)

    def accumulate(self, operands: Expr = 0) -> None:
        code = self._code
        with code.loop(self._high, unroll=True) as i, code.loop(2 * self._wide, "j", unroll=True) as j:
            ptx.mma(code, self._sums[i, j, 0], self.left[operands, i, 0], self.right[operands, j // 2, j % 2 * 4])

    def pairs(self, i: Expr, lane: Expr, visit: Callable[[Expr, Expr, tirx.Buffer], None]) -> None:
        """Show `visit` a lane's sums in the 16 rows `i`: a row of those, a column, and the two sums from there on."""
        code = self._code
        with code.loop(2 * self._wide, "j", unroll=True) as j, code.loop(2, "lower", unroll=True) as lower:
            pair = code.array("pair", [2], "float32")
            for e in range(2):
                code.store(pair, e, self._sums[i, j, 2 * lower + e])
            visit(lower * 8 + (lane >> 2), j * 8 + (lane & 3) * 2, pair)


class PipelinedProduct(StripProduct):
    """Shared memory holds `stages` steps. Each of the `slices` takes its own part of every step's depth."""

    def __init__(self, code: Code, tile: Tile, thread: Expr, memory: tirx.Buffer) -> None:
        super().__init__(code, tile, thread, memory)
        self.memory = memory
        self.left, self.right = Swizzled(code, 0, tile.depth), Swizzled(code, tile.rows * tile.depth, tile.panel)
        self._warp = WarpProduct(code, self._high, self._wide, sets=2)

    @classmethod
    def threads(cls, tile: Tile) -> int:
        if tile.stages < 3:
            raise ValueError(f"the pipeline needs 3 stages or more, not {tile.stages}")
        if tile.depth % (2 * SIDE * tile.slices) or any(side & (side - 1) for side in (tile.depth, tile.panel)):
            raise ValueError(f"{tile} does not divide evenly")
        return super().threads(tile)

    @classmethod
    def operand_bytes(cls, tile: Tile) -> int:
        return 2 * tile.stages * (tile.rows + tile.panel) * tile.depth

    def multiply(self, steps: Expr, feed: Feed) -> None:
        """`feed` is also asked for a few steps past the end, whose stages may hold anything.

        A step has one barrier, before its last 16 terms. By then all warps have those in registers, so the stage is
        free, and the next step's first terms can be read under their product.
        """
        code, tile = self._code, self._tile
        size, turns = (tile.rows + tile.panel) * tile.depth, tile.depth // (SIDE * tile.slices)
        with code.loop(tile.stages - 1, "step") as step:
            if end := feed(step, step * size):
                end()
            ptx.commit(code)
        self._arrive(tile.stages - 2)
        now, free = code.variable("now", i32(0)), code.variable("spare", i32((tile.stages - 1) * size))
        self._read(0, now[0])
        with code.loop(steps, "step", unroll=False) as step:
            stage = code.let("stage", free[0])
            for turn in range(turns):
                if turn == turns - 1:
                    self._arrive(tile.stages - 2)
                    code.store(free, 0, now[0])
                    code.store(now, 0, tirx.Select(now[0] == (tile.stages - 1) * size, i32(0), now[0] + size))
                self._read((turn + 1) % turns, now[0])
                if turn == 0:
                    end = feed(step + (tile.stages - 1), stage)
                    ptx.commit(code)
                self._warp.accumulate(turn % 2)
            if end:
                end()
        self._arrive(0)

    def _arrive(self, pending: int) -> None:
        ptx.wait(self._code, pending)
        self._code.barrier()

    def _read(self, turn: int, stage: Expr) -> None:
        code, tile, warp = self._code, self._tile, self._warp
        row, column, first = self._member & 15, (self._member >> 4) * PIECE, self._slice * (tile.depth // tile.slices)
        for i in range(self._high):
            at = self.left.at(self._down * tile.part_rows + row, first + turn * SIDE + column, i * SIDE)
            ptx.load_matrices(code, warp.left[turn % 2, i, 0], self.memory[stage + at])
        for j in range(self._wide):
            at = self.right.at(first + row, self._across * tile.part_columns + j * SIDE + column, turn * SIDE)
            ptx.load_matrices(code, warp.right[turn % 2, j, 0], self.memory[stage + at], transposed=True)

    def _put_strip(self, i: Expr, start: Expr, pitch: int) -> None:
        def put(row: Expr, column: Expr, pair: tirx.Buffer) -> None:
            self._code.copy(self._strips, [start + row * pitch + column], pair, [0], 2)

        self._warp.pairs(i, self._member, put)
