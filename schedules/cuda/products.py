"""How a block multiplies the tiles in its shared memory, and hands out the sums. These are always float32."""

from collections.abc import Callable
from dataclasses import dataclass

from tvm import tirx

from tvm_mrcnn.ops.compute import Expr, f32
from tvm_mrcnn.schedules.code import WARP, Code, item_bytes, vector_lanes
from tvm_mrcnn.schedules.cuda.stages import LANE

Finish = Callable[[Expr, Expr, Expr, int], None]  # gets a row, a first column, a vector of sums and its length
# The same in two parts: loads, before the sums are in their vector, and what it returns, which is called after.
Prepare = Callable[[Expr, Expr, Expr, int], Callable[[], None]]
SIDE = 16  # of a tensor core's matrices
_MOST_SUMS = 128  # per thread; more would spill


@dataclass(frozen=True)
class Tile:
    """`rows` by `depth` times `depth` by `panel`, both row by row."""

    rows: int
    panel: int
    depth: int
    # The part that is summed in one place: by a thread in float32, by a warp's tensor cores in float16.
    part_rows: int
    part_columns: int
    stages: int = 1  # the steps in shared memory. More than one: the product of pipeline.py
    slices: int = 1  # the warps that share a part there, each with some of the depth

    @property
    def parts(self) -> tuple[int, int]:
        return self.rows // self.part_rows, self.panel // self.part_columns

    def pitches(self, dtype: str) -> tuple[int, int]:
        """Of the left and the right operand. A spare vector puts neighbouring rows into different banks."""
        return self.depth + vector_lanes(dtype), self.panel + vector_lanes(dtype)


class _Product:
    dtype: str
    team: int  # the threads that share a part
    granules: tuple[int, int, int]  # of a part's rows and columns, and of the depth

    def __init__(self, code: Code, tile: Tile, thread: Expr) -> None:
        self._code, self._tile, self._thread = code, tile, thread
        self._left_pitch, self._right_pitch = tile.pitches(self.dtype)
        self._slice, self._down, self._across, self._member = code.split(thread, [None, *tile.parts, self.team])

    @classmethod
    def threads(cls, tile: Tile) -> int:
        """The size of the block. Raises ValueError if the tile cannot be cut up so."""
        pairs = [*zip((tile.part_rows, tile.part_columns, tile.depth), cls.granules, strict=True)]
        pairs += [(tile.rows, tile.part_rows), (tile.panel, tile.part_columns)]
        pairs += [(tile.part_columns, cls.granules[1] * tile.slices)]
        if any(whole < 1 or whole % part for whole, part in pairs):
            raise ValueError(f"{tile} does not divide evenly")
        if tile.part_rows * tile.part_columns > _MOST_SUMS * cls.team:
            raise ValueError(f"the sums of {tile} do not fit into registers")
        return tile.slices * tile.parts[0] * tile.parts[1] * cls.team

    @classmethod
    def operand_bytes(cls, tile: Tile) -> int:
        left, right = tile.pitches(cls.dtype)
        return (tile.rows * left + tile.depth * right) * item_bytes(cls.dtype)


class FmaProduct(_Product):
    """A thread's rows and its vectors of columns interleave with its neighbours', so no two read the same bank."""

    dtype, team, granules = "float32", 1, (1, 4, 4)

    def __init__(self, code: Code, tile: Tile, thread: Expr) -> None:
        super().__init__(code, tile, thread)
        self.left = code.array("left", [tile.rows * self._left_pitch], self.dtype, "shared")
        self.right = code.array("right", [tile.depth * self._right_pitch], self.dtype, "shared")
        self._sums = code.array("sums", [tile.part_rows, tile.part_columns], "float32")
        with code.loop(tile.part_rows, "i", unroll=True) as i, code.loop(tile.part_columns, "j", unroll=True) as j:
            code.store(self._sums, [i, j], 0)

    def accumulate(self) -> None:
        code, tile, sums = self._code, self._tile, self._sums
        a, b = code.array("a", [tile.part_rows, 4], "float32"), code.array("b", [tile.part_columns], "float32")
        with code.loop(tile.depth // 4, "quad", unroll=True) as quad:
            with code.loop(tile.part_rows, "i", unroll=True) as i:
                code.copy(a, [i, 0], self.left, [self._row(i) * self._left_pitch + quad * 4], 4)
            with code.loop(4, "k", unroll=True) as k:
                with code.loop(tile.part_columns // 4, "v", unroll=True) as v:
                    code.copy(b, [v * 4], self.right, [(quad * 4 + k) * self._right_pitch + self._column(v)], 4)
                with code.loop(tile.part_rows, "i", unroll=True) as i, code.loop(tile.part_columns, "j", True) as j:
                    code.store(sums, [i, j], sums[i, j] + a[i, k] * b[j])

    def finish(self, finish: Finish) -> None:
        code, tile = self._code, self._tile
        with code.loop(tile.part_rows, "i", unroll=True) as i, code.loop(tile.part_columns // 4, "v", True) as v:
            finish(self._row(i), self._column(v), self._sums[i, v * 4 + LANE], 4)

    def _row(self, i: Expr) -> Expr:
        return i * self._tile.parts[0] + self._down

    def _column(self, vector: Expr) -> Expr:
        return (vector * self._tile.parts[1] + self._across) * 4


class StripProduct(_Product):
    """A product on tensor cores. Its sums leave through the block's dynamic `memory`, once the operands are spent.

    A strip is 16 rows of each warp's part. Neighbouring threads take neighbouring vectors of it, so that stores are
    whole lines, and add up the slices in their order.
    """

    dtype, team, granules = "float16", WARP, (SIDE, SIDE, SIDE)

    def __init__(self, code: Code, tile: Tile, thread: Expr, memory: tirx.Buffer) -> None:
        super().__init__(code, tile, thread)
        self._high, self._wide = tile.part_rows // SIDE, tile.part_columns // SIDE
        self._strips = code.view(memory, "strips", 0, self.strip_bytes(tile), "float32")

    @staticmethod
    def strip_bytes(tile: Tile) -> int:
        return 4 * tile.slices * tile.parts[0] * SIDE * (tile.panel + 8)

    def finish(self, prepare: Prepare, after: Callable[[Expr], None] | None = None) -> None:
        """`after` gets the number of each strip, once all threads have finished it."""
        code, tile, lanes = self._code, self._tile, vector_lanes(self.dtype)
        pitch, height, per_row = tile.panel + 8, tile.parts[0] * SIDE, tile.panel // lanes
        if self.threads(tile) % per_row:
            raise ValueError(f"{tile} does not divide evenly")
        first, vector = code.split(self._thread, [None, per_row])
        rows = [first + start for start in range(0, height, self.threads(tile) // per_row)]
        with code.loop(self._high, "strip", unroll=False) as strip:
            sums = [code.array("own_sums", [lanes], "float32") for _ in rows]
            places = [code.let("row", (row >> 4) * tile.part_rows + strip * SIDE + (row & 15)) for row in rows]
            stores = [prepare(row, vector * lanes, own[LANE], lanes) for row, own in zip(places, sums, strict=True)]
            start = (self._slice * height + self._down * SIDE) * pitch + self._across * tile.part_columns
            with code.loop(self._high, "i", unroll=True) as i, code.when(i == strip):  # registers have no addresses
                self._put_strip(i, start, pitch)
            code.barrier()
            for row, own, store in zip(rows, sums, stores, strict=True):
                parts = [[(part * height + row) * pitch + vector * lanes] for part in range(tile.slices)]
                code.sum_vectors(own, self._strips, parts)
                store()
            code.barrier()
            if after:
                after(strip)

    def _put_strip(self, i: Expr, start: Expr, pitch: int) -> None:
        raise NotImplementedError


class WmmaProduct(StripProduct):
    """For every architecture with tensor cores."""

    def __init__(self, code: Code, tile: Tile, thread: Expr, memory: tirx.Buffer) -> None:
        super().__init__(code, tile, thread, memory)
        border = 2 * tile.rows * self._left_pitch
        self.left = code.view(memory, "left", 0, border, self.dtype)
        self.right = code.view(memory, "right", border, self.operand_bytes(tile), self.dtype)
        self._sums = self._fragments("sums", self._high * self._wide, "float32", "accumulator")
        with code.loop(self._high * self._wide, "i", unroll=True) as i:
            self._call("fill_fragment", self._sums.data, SIDE, SIDE, SIDE, i, f32(0))

    def accumulate(self) -> None:
        code, tile = self._code, self._tile
        a = self._fragments("a", self._high, "float16", "matrix_a")
        b = self._fragments("b", self._wide, "float16", "matrix_b")
        with code.loop(tile.depth // SIDE, "k", unroll=True) as k:
            with code.loop(self._high, "i", unroll=True) as i:
                start = (self._down * tile.part_rows + i * SIDE) * self._left_pitch + k * SIDE
                self._move("load", a, i, self.left, start, self._left_pitch)
            with code.loop(self._wide, "j", unroll=True) as j:
                start = k * SIDE * self._right_pitch + self._across * tile.part_columns + j * SIDE
                self._move("load", b, j, self.right, start, self._right_pitch)
            with code.loop(self._high, "i", unroll=True) as i, code.loop(self._wide, "j", unroll=True) as j:
                own = self._sums.data, i * self._wide + j
                self._call("mma_sync", *own, a.data, i, b.data, j, *own)

    def _put_strip(self, i: Expr, start: Expr, pitch: int) -> None:
        with self._code.loop(self._wide, "j", unroll=True) as j:
            self._move("store", self._sums, i * self._wide + j, self._strips, start + j * SIDE, pitch)

    def _fragments(self, name: str, count: int, dtype: str, use: str) -> tirx.Buffer:
        return self._code.array(name, [count * SIDE * SIDE], dtype, f"wmma.{use}")

    def _move(self, way: str, fragments: tirx.Buffer, index: Expr, memory: tirx.Buffer, at: Expr, pitch: int) -> None:
        pointer = memory.access_ptr("r" if way == "load" else "w", offset=at, extent=SIDE * pitch)
        self._call(f"{way}_matrix_sync", fragments.data, SIDE, SIDE, SIDE, index, pointer, pitch, "row_major")

    def _call(self, name: str, *arguments: object) -> None:
        self._code.emit(tirx.call_intrin("void", f"tirx.tvm_{name}", *arguments))
