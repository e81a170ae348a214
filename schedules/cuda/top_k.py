"""Top-k of all lists in two launches.

In the first, each block sorts a run of one list, after dropping the scores that do not pass. In the second, a warp
finds a key's place in its list by counting the larger ones in every run, and decodes its candidate there.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce

from tvm import tirx

from tvm_mrcnn.ops.compute import Expr, branch, ceil_div, f32, i64, pick, size
from tvm_mrcnn.ops.kernel import Kernel
from tvm_mrcnn.ops.selection import (
    ABSENT,
    CANDIDATE_WIDTH,
    SCORE,
    Ranking,
    TopK,
    buffer,
    key_index,
    key_score,
    sort_key,
    stored,
)
from tvm_mrcnn.schedules.code import WARP, Code, i32, load
from tvm_mrcnn.schedules.cuda.scans import block_scan, warp_reduce
from tvm_mrcnn.targets import Target

NO_KEY = -(2**63) + 1  # below the key of any score
_PLACING_WARPS = 2048  # per list, which is two for each of the usual k keys
_WARPS_PER_BLOCK = 8


@dataclass(frozen=True)
class TopKKnobs:
    run_bits: int = 11  # a block sorts up to 2 to the power of this many keys

    @staticmethod
    def candidates(op: TopK, target: Target) -> dict[str, list[int]]:
        return {"run_bits": [8, 9, 10, 11]}


def build(op: TopK, knobs: TopKKnobs) -> Kernel:
    if not 6 <= knobs.run_bits <= 11:
        raise ValueError(f"{knobs} is out of range")
    return Kernel(_Selection(op.source.ranking(), knobs.run_bits).function(), "top_k")


class _Selection:
    def __init__(self, ranking: Ranking, run_bits: int) -> None:
        self._ranking, self._run_bits, self._run = ranking, run_bits, 1 << run_bits
        self._code = code = Code()
        self._lists, k = len(ranking.matrices), size("k")
        self._candidates, self._k = buffer("candidates", [self._lists, k, CANDIDATE_WIDTH]), code.on_host("wanted", k)
        self._counts = [code.on_host("count", matrix.shape[0] * ranking.columns) for matrix in ranking.matrices]
        self._runs = [code.on_host("runs", tirx.max(ceil_div(count, self._run), 1)) for count in self._counts]
        *self._firsts, self._all_runs = itertools.accumulate(self._runs, initial=i32(0))
        self._keys = code.array("keys", [self._all_runs, self._run], "int64", "global")
        self._lengths = code.array("lengths", [self._all_runs], "int32", "global")

    def function(self) -> tirx.PrimFunc:
        code = self._code
        with code.launch(self._all_runs, self._run // 2, roomy=True) as (block, thread):
            self._clear(block * (self._run // 2) + thread, self._all_runs * (self._run // 2))
            self._sort_run(block, thread)
        warps = reduce(tirx.max, self._runs, 2 * tirx.min(self._k, _PLACING_WARPS // 2))
        blocks = code.on_host("blocks_per_list", ceil_div(warps, _WARPS_PER_BLOCK))
        with code.launch(self._lists * blocks, _WARPS_PER_BLOCK * WARP) as (block, thread):
            which, part = code.split(block, [self._lists, blocks])
            self._place(which, part * _WARPS_PER_BLOCK + thread // WARP, blocks * _WARPS_PER_BLOCK, thread % WARP)
        return code.function([*self._ranking.parameters, self._candidates])

    def _clear(self, thread: Expr, threads: Expr) -> None:
        with self._code.strided(thread, self._lists * self._k, threads) as index:
            self._code.store(self._candidates, [*self._code.split(index, [None, self._k]), SCORE], ABSENT)

    def _sort_run(self, block: Expr, thread: Expr) -> None:
        code, ranking, threads = self._code, self._ranking, self._run // 2
        which = code.let("which", sum((i32(block >= first) for first in self._firsts[1:]), i32(0)))
        count, runs, first = self._of_list(which, self._counts, self._runs, self._firsts)
        own, run = code.array("own", [self._run], "int64", "shared"), code.let("run", block - first)

        def value(row: Expr, column: Expr) -> Expr:
            return branch(which, [load(matrix, row, column) for matrix in ranking.matrices])

        score_of = self._softmax(value, run, count, thread) if ranking.softmax else value
        keys = []
        for at in (thread, thread + threads):
            code.store(own, at, NO_KEY)
            # Good scores lie close together. Dealt out over the runs, they give the second launch even work.
            index = code.let("index", run * self._run + at if ranking.softmax else at * runs + run)
            keys.append(code.variable("key", i64(NO_KEY)))
            with code.when(index < count):
                row, column = code.split(index, [None, ranking.columns])
                score = code.let("score", score_of(row, ranking.first + column))
                with code.when(tirx.all(score > f32(ABSENT), ranking.passes(i64(column), score))):
                    code.store(keys[-1], 0, sort_key(score, index))

        present = [i32(key[0] != i64(NO_KEY)) for key in keys]
        before, length = block_scan(code, present[0] + present[1], thread, threads)
        for key, place in zip(keys, (before, before + present[0]), strict=True):
            with code.when(key[0] != i64(NO_KEY)):
                code.store(own, place, key[0])
        code.barrier()
        _bitonic_sort(code, own, thread, code.let("bits", sum(i32(length > 1 << bit) for bit in range(self._run_bits))))
        length = code.let("length", tirx.min(length, self._k))
        with code.strided(thread, length, threads) as at:
            code.store(self._keys, [block, at], own[at])
        with code.when(thread == 0):
            code.store(self._lengths, block, length)

    def _softmax(self, logit: Callable[..., Expr], run: Expr, count: Expr, thread: Expr) -> Callable[..., Expr]:
        """A thread sums each row that the run reaches into."""
        code, first, columns = self._code, self._ranking.first, self._ranking.columns
        sums = code.array("sums", [2, self._run // columns + 2], "float32", "shared")
        top = code.let("top", run * self._run // columns)
        rows = code.let("rows", ceil_div(tirx.min((run + 1) * self._run, count), columns) - top)
        with code.strided(thread, rows, self._run // 2) as row:
            peak, total = code.variable("peak", logit(top + row, 0)), code.variable("total", f32(0))
            with code.loop(first + columns) as column:
                code.store(peak, 0, tirx.max(peak[0], logit(top + row, column)))
            with code.loop(first + columns) as column:
                code.store(total, 0, total[0] + tirx.exp(logit(top + row, column) - peak[0]))
            code.store(sums, [0, row], peak[0])
            code.store(sums, [1, row], total[0])
        code.barrier()
        return lambda row, column: tirx.exp(logit(row, column) - sums[0, row - top]) / sums[1, row - top]

    def _place(self, which: Expr, warp: Expr, warps: Expr, lane: Expr) -> None:
        """The warps of a run take its keys in turns, until one is not among the list's k best."""
        code, ranking = self._code, self._ranking
        runs, first = self._of_list(which, self._runs, self._firsts)
        start, run = code.split(warp, [None, runs])
        step, at = code.let("step", tirx.truncdiv(warps, runs)), code.variable("at", start)
        end = code.variable("end", tirx.Select(start < step, load(self._lengths, first + run), i32(0)))
        with code.repeat_while(at[0] < end[0]):
            key, larger = code.let("key", load(self._keys, first + run, at[0])), code.variable("larger", i32(0))
            with code.strided(lane, runs, WARP) as other:
                code.store(larger, 0, larger[0] + self._larger(first + other, key))
            place = warp_reduce(code, larger[0])
            with code.when(place >= self._k):
                code.store(end, 0, 0)
            with code.otherwise(), code.when(lane == 0):
                row, column = code.split(key_index(key), [None, ranking.columns])
                values = [code.let("value", value) for value in ranking.fetch(i64(which), row, column)]
                candidate = ranking.decode(which, column, code.let("score", key_score(key)), values)
                code.emit(stored(self._candidates, [which, place], candidate))
            code.store(at, 0, at[0] + step)

    def _larger(self, run: Expr, key: Expr) -> Expr:
        """How many of a run's keys are larger. Mostly few are, so the search's steps grow from the start."""
        code = self._code
        low, high = code.variable("low", i32(0)), code.variable("high", load(self._lengths, run))
        with code.repeat_while(low[0] < high[0]):
            probe = code.let("probe", tirx.min(2 * low[0], low[0] + high[0] >> 1))
            with code.when(load(self._keys, run, probe) > key):
                code.store(low, 0, probe + 1)
            with code.otherwise():
                code.store(high, 0, probe)
        return low[0]

    def _of_list(self, which: Expr, *tables: Sequence[Expr]) -> list[Expr]:
        return [self._code.let("own", pick(which, table)) for table in tables]


def _bitonic_sort(code: Code, keys: tirx.Buffer, thread: Expr, bits: Expr) -> None:
    """The first 2 to the power of `bits` keys into falling order, with a thread for each pair."""
    with code.loop(bits, "stage") as stage, code.loop(stage + 1, "step") as step:
        distance = code.let("distance", i32(1) << stage - step)
        low = code.let("low", 2 * thread - (thread & distance - 1))
        with code.when(low >> bits == 0):
            first, second = code.let("first", keys[low]), code.let("second", keys[low + distance])
            with code.when(i32(first < second) != low >> stage + 1 & 1):
                code.store(keys, low, second)
                code.store(keys, low + distance, first)
        code.barrier()
