"""Top-k as a merge sort that drops what can no longer be among the best. Its work does not depend on the values.

A key is a value's bits, made to order as the value does, above its index counted downwards. No two keys are equal.
"""

from dataclasses import dataclass

from tvm import tirx

from tvm_mrcnn.ops.compute import Expr, ceil_div, f32, i64, round_up, size
from tvm_mrcnn.ops.kernel import Kernel
from tvm_mrcnn.ops.selection import ABSENT, TopK
from tvm_mrcnn.schedules.cuda.code import Code, i32, load, parameter
from tvm_mrcnn.targets import Target

_LAST_INDEX = 2**31 - 1
_EMPTY = -_LAST_INDEX  # below the bits of any value


@dataclass(frozen=True)
class TopKKnobs:
    run_bits: int = 10  # a block sorts 2 to the power of this many keys
    merge_bits: int = 4  # and a round merges 2 to the power of this many runs

    @staticmethod
    def candidates(op: TopK, target: Target) -> dict[str, list[int]]:
        return {"run_bits": [8, 9, 10, 11], "merge_bits": [1, 2, 3, 4, 5]}


def build(op: TopK, knobs: TopKKnobs) -> Kernel:
    if not (6 <= knobs.run_bits <= 11 and 1 <= knobs.merge_bits <= 8):
        raise ValueError(f"{knobs} is out of range")
    code, run = Code(), 1 << knobs.run_bits
    values, order = parameter("values", [size("rows"), op.width], "float32"), parameter("order", [size("k")], "int32")
    count, k = code.on_host("count", values.shape[0] * op.columns), code.on_host("wanted", order.shape[0])
    padded = code.on_host("padded", round_up(count, run))
    keys = code.array("keys", [2, padded], "int64", "global")  # each round reads one half and writes the other

    def key(index: Expr) -> Expr:
        row, column = code.split(tirx.min(index, count - 1), [None, op.columns])
        value = code.let("value", load(values, row, op.first + column))
        bits = code.let("bits", tirx.reinterpret("int32", value))
        ordered = tirx.Select(bits < 0, -(bits & _LAST_INDEX), bits)
        present = tirx.all(index < count, value > f32(ABSENT))
        return i64(tirx.Select(present, ordered, i32(_EMPTY))) * i64(2**32) + i64(_LAST_INDEX - index)

    with code.launch(ceil_div(count, run), run // 2) as (block, thread):
        own = code.array("run", [run], "int64", "shared")
        for at in (thread, thread + run // 2):
            code.store(own, at, key(block * run + at))
        code.barrier()
        _bitonic_sort(code, own, thread, knobs.run_bits)
        for at in (thread, thread + run // 2):
            code.store(keys, [0, block * run + at], own[at])

    rounds = code.on_host(
        "rounds", sum(i32(padded > 1 << bits) for bits in range(knobs.run_bits, 31, knobs.merge_bits))
    )
    with code.loop(rounds, "round") as turn:
        span_bits, half = code.on_host("span_bits", knobs.run_bits + turn * knobs.merge_bits), turn % 2
        _merge(code, keys, code.on_host("source", half), padded, k, span_bits, knobs.merge_bits)

    half = code.on_host("source", rounds % 2)
    with code.each(k) as slot:
        code.store(order, slot, -1)
        with code.when(slot < i64(count)):
            best = code.let("best", load(keys, half, slot))
            with code.when(best >> 32 != _EMPTY):
                code.store(order, slot, _LAST_INDEX - i32(best & _LAST_INDEX))
    return Kernel(code.function([values, order]), "top_k")


def _bitonic_sort(code: Code, keys: tirx.Buffer, thread: Expr, bits: int) -> None:
    """Into falling order, with a thread for each pair."""
    with code.loop(bits, "stage") as stage, code.loop(stage + 1, "step") as step:
        distance = code.let("distance", i32(1) << stage - step)
        low = code.let("low", 2 * thread - (thread & distance - 1))
        first, second = code.let("first", keys[low]), code.let("second", keys[low + distance])
        with code.when(i32(first < second) != low >> stage + 1 & 1):
            code.store(keys, low, second)
            code.store(keys, low + distance, first)
        code.barrier()


def _merge(code: Code, keys: tirx.Buffer, half: Expr, padded: Expr, k: Expr, span_bits: Expr, merge_bits: int) -> None:
    """A run starts at a multiple of its span and has at most k keys. A key's new place is the count of larger ones."""
    with code.each(padded) as wide_index:
        index, span = code.let("at", i32(wide_index)), code.let("span", i32(1) << span_bits)
        with code.when(index & span - 1 < k):
            key, rank = code.let("key", load(keys, half, index)), code.variable("rank", i32(0))
            first = code.let("first", index >> span_bits >> merge_bits << merge_bits)
            runs = code.let("runs", tirx.min((padded - 1 >> span_bits) + 1 - first, 1 << merge_bits))
            with code.loop(runs, "other") as other, code.when(rank[0] < k):
                start = code.let("start", first + other << span_bits)
                low, high = code.variable("low", i32(0)), code.variable("high", tirx.min(span, padded - start))
                code.store(high, 0, tirx.min(high[0], k - rank[0]))
                with code.repeat_while(low[0] < high[0]):
                    middle = code.let("middle", low[0] + high[0] >> 1)
                    with code.when(load(keys, half, start + middle) > key):
                        code.store(low, 0, middle + 1)
                    with code.otherwise():
                        code.store(high, 0, middle)
                code.store(rank, 0, rank[0] + low[0])
            with code.when(rank[0] < k):
                code.store(keys, [1 - half, (first << span_bits) + rank[0]], key)
