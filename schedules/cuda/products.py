"""The two ways in which a block multiplies the tiles in its shared memory. Both sum in float32."""

from collections.abc import Callable
from dataclasses import dataclass

from tvm import tirx

from tvm_mrcnn.ops.compute import Expr, f32
from tvm_mrcnn.schedules.cuda.code import WARP, Code, item_bytes, vector_lanes
from tvm_mrcnn.schedules.cuda.stages import LANE

Finish = Callable[[Expr, Expr, Expr, int], None]  # gets a row, a first column, a vector of sums and its length
_SIDE = 16  # of a tensor core's matrices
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
        self._code, self._tile = code, tile
        self._left_pitch, self._right_pitch = tile.pitches(self.dtype)
        self.left = code.array("left", [tile.rows * self._left_pitch], self.dtype, "shared")
        self.right = code.array("right", [tile.depth * self._right_pitch], self.dtype, "shared")
        self._down, self._across, self._member = code.split(thread, [*tile.parts, self.team])

    @classmethod
    def threads(cls, tile: Tile) -> int:
        """The size of the block. Raises ValueError if the tile cannot be cut up so."""
        pairs = [*zip((tile.part_rows, tile.part_columns, tile.depth), cls.granules, strict=True)]
        pairs += [(tile.rows, tile.part_rows), (tile.panel, tile.part_columns)]
        if any(whole < 1 or whole % part for whole, part in pairs):
            raise ValueError(f"{tile} does not divide evenly")
        if tile.part_rows * tile.part_columns > _MOST_SUMS * cls.team:
            raise ValueError(f"the sums of {tile} do not fit into registers")
        return tile.parts[0] * tile.parts[1] * cls.team

    @classmethod
    def shared_bytes(cls, tile: Tile) -> int:
        left, right = tile.pitches(cls.dtype)
        return (tile.rows * left + tile.depth * right) * item_bytes(cls.dtype)


class FmaProduct(_Product):
    """A thread's rows and its vectors of columns interleave with its neighbours', so no two read the same bank."""

    dtype, team, granules = "float32", 1, (1, 4, 4)

    def __init__(self, code: Code, tile: Tile, thread: Expr) -> None:
        super().__init__(code, tile, thread)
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


class TensorCoreProduct(_Product):
    """Which thread holds which sum is the hardware's secret, so the sums leave through shared memory, in strips."""

    dtype, team, granules = "float16", WARP, (_SIDE, _SIDE, _SIDE)

    def __init__(self, code: Code, tile: Tile, thread: Expr) -> None:
        super().__init__(code, tile, thread)
        self._high, self._wide = tile.part_rows // _SIDE, tile.part_columns // _SIDE
        self._strips = code.array("strips", [self._strip_values(tile)], "float32", "shared")
        self._sums = self._fragments("sums", self._high * self._wide, "float32", "accumulator")
        with code.loop(self._high * self._wide, "i", unroll=True) as i:
            self._call("fill_fragment", self._sums.data, _SIDE, _SIDE, _SIDE, i, f32(0))

    @classmethod
    def shared_bytes(cls, tile: Tile) -> int:
        return super().shared_bytes(tile) + 4 * cls._strip_values(tile)

    def accumulate(self) -> None:
        code, tile = self._code, self._tile
        a = self._fragments("a", self._high, "float16", "matrix_a")
        b = self._fragments("b", self._wide, "float16", "matrix_b")
        with code.loop(tile.depth // _SIDE, "k", unroll=True) as k:
            with code.loop(self._high, "i", unroll=True) as i:
                start = (self._down * tile.part_rows + i * _SIDE) * self._left_pitch + k * _SIDE
                self._move("load", a, i, self.left, start, self._left_pitch)
            with code.loop(self._wide, "j", unroll=True) as j:
                start = k * _SIDE * self._right_pitch + self._across * tile.part_columns + j * _SIDE
                self._move("load", b, j, self.right, start, self._right_pitch)
            with code.loop(self._high, "i", unroll=True) as i, code.loop(self._wide, "j", unroll=True) as j:
                own = self._sums.data, i * self._wide + j
                self._call("mma_sync", *own, a.data, i, b.data, j, *own)

    def finish(self, finish: Finish) -> None:
        code, tile, lanes = self._code, self._tile, vector_lanes(self.dtype)
        pitch = tile.part_columns + 4
        strip = (self._down * tile.parts[1] + self._across) * _SIDE * pitch
        with code.loop(self._high, "i", unroll=True) as i:
            with code.loop(self._wide, "j", unroll=True) as j:
                self._move("store", self._sums, i * self._wide + j, self._strips, strip + j * _SIDE, pitch)
            code.barrier()
            with code.loop(self._wide, "turn") as turn:
                row, vector = code.split(turn * WARP + self._member, [_SIDE, tile.part_columns // lanes])
                sums = code.array("own_sums", [lanes], "float32")
                code.copy(sums, [0], self._strips, [strip + row * pitch + vector * lanes], lanes)
                row += self._down * tile.part_rows + i * _SIDE
                finish(row, self._across * tile.part_columns + vector * lanes, sums[LANE], lanes)
            code.barrier()

    @staticmethod
    def _strip_values(tile: Tile) -> int:
        return tile.parts[0] * tile.parts[1] * _SIDE * (tile.part_columns + 4)

    def _fragments(self, name: str, count: int, dtype: str, use: str) -> tirx.Buffer:
        return self._code.array(name, [count * _SIDE * _SIDE], dtype, f"wmma.{use}")

    def _move(self, way: str, fragments: tirx.Buffer, index: Expr, memory: tirx.Buffer, at: Expr, pitch: int) -> None:
        pointer = memory.access_ptr("r" if way == "load" else "w", offset=at, extent=_SIDE * pitch)
        self._call(f"{way}_matrix_sync", fragments.data, _SIDE, _SIDE, _SIDE, index, pointer, pitch, "row_major")

    def _call(self, name: str, *arguments: object) -> None:
        self._code.emit(tirx.call_intrin("void", f"tirx.tvm_{name}", *arguments))
