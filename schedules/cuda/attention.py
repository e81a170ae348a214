"""Attention: a thread per query, with the query and its sums in registers. Products are float32 at every precision.

A block brings its group's keys and values through shared memory, where all its threads read the same ones at a time.
"""

import math

from tvm import tirx

from tvm_mrcnn.ops.attention import ACROSS_REGIONS, LOWEST, Attention, Group, Operands, Part
from tvm_mrcnn.ops.compute import Expr, ceil_div, f32, i64, round_up
from tvm_mrcnn.ops.kernel import Kernel
from tvm_mrcnn.schedules.code import MOST_SHARED_BYTES, WARP, Code, i32, load

_MOST_THREADS, _MOST_KEYS = 128, 64
_AT_ONCE = 8  # keys whose scores are in registers. The sums are rescaled once for so many
_LANES = 4  # of a read from shared memory


def build(op: Attention) -> Kernel:
    return Kernel(_Attention(op).function(), op.name, flops_per_row=op.flops_per_row)


class _Attention:
    def __init__(self, op: Attention) -> None:
        self._op, self._at, self._code = op, Operands(op), Code()
        tokens = op.window**2 or _MOST_THREADS
        self._threads = round_up(ceil_div(tokens, ceil_div(tokens, _MOST_THREADS)), WARP)
        room = MOST_SHARED_BYTES // (4 * (op.stored_depth + op.stored_value_depth + 4)) // _AT_ONCE * _AT_ONCE
        if not room:
            raise ValueError(f"heads that are {op.depth} deep do not fit a GPU's shared memory")
        self._block = min(round_up(tokens, _AT_ONCE), _MOST_KEYS, room)

    def function(self) -> tirx.PrimFunc:
        op, at, code = self._op, self._at, self._code
        sides = [code.on_host("side", side) for side in (*at.groups, ceil_div(at.queries, self._threads))]
        with code.launch(math.prod(sides), self._threads, roomy=True) as (block, thread):
            *group, run = code.split(block, sides)
            self._group, self._token = Group(*group), code.let("token", run * self._threads + thread)
            row = code.let("row", at.row(self._group, self._token, at.queries))
            self._start(row)
            with code.loop(i32(ceil_div(at.keys, self._block)), "block") as turn:
                start = turn * self._block
                self._gather(start, thread)
                count = code.let("count", tirx.min(i32(at.keys) - start, self._block))
                with code.when(row >= 0), code.loop(ceil_div(count, _AT_ONCE), "batch") as batch:
                    self._attend(start, batch * _AT_ONCE, count)
                code.barrier()
            factor = code.let("factor", tirx.Select(self._total[0] == 0, f32(0), 1.0 / self._total[0]))
            with code.when(row >= 0), code.loop(op.stored_value_depth, "channel", unroll=True) as channel:
                code.emit(at.written(self._group, row, channel, self._sums[channel] * factor))
        return code.function(at.parameters)

    def _start(self, row: Expr) -> None:
        op, at, code = self._op, self._at, self._code
        self._keys = code.array("keys", [self._block, op.stored_depth], "float32", "shared")
        self._values = code.array("values", [self._block, op.stored_value_depth], "float32", "shared")
        self._rows = code.array("key_rows", [self._block], "int64", "shared")
        self._query = code.array("query", [op.stored_depth], "float32")
        self._sums = code.array("sums", [op.stored_value_depth], "float32")
        self._peak, self._total = code.variable("peak", f32(LOWEST)), code.variable("total", f32(0))
        with code.loop(op.stored_depth, "channel", unroll=True) as channel:
            code.store(self._query, channel, at.read(Part.QUERY, self._group, tirx.max(row, 0), channel) * op.scale)
        with code.loop(op.stored_value_depth, "channel", unroll=True) as channel:
            code.store(self._sums, channel, 0)
        if op.shift:
            self._regions = code.array("regions", [self._block], "int32", "shared")
            self._region = code.let("region", at.region(self._group, self._token))
        if op.terms == "axes":
            self._by_place, side = code.array("by_place", [2, op.window], "float32"), op.window
            for axis, own in enumerate(code.split(tirx.min(self._token, side * side - 1), [side, side])):
                with code.loop(side, "place") as place:
                    term = code.variable("term", f32(0))
                    with code.loop(op.depth, "channel", unroll=True) as channel:
                        weight = load(at.table, axis, own - place + side - 1, channel)
                        code.store(term, 0, term[0] + self._query[channel] * weight)
                    code.store(self._by_place, [axis, place], term[0])

    def _gather(self, start: Expr, thread: Expr) -> None:
        at, code = self._at, self._code
        with code.strided(thread, self._block, self._threads, "key") as key:
            code.store(self._rows, key, at.row(self._group, start + key, at.keys))
            if self._op.shift:
                code.store(self._regions, key, at.region(self._group, start + key))
        code.barrier()
        for part, buffer in ((Part.KEY, self._keys), (Part.VALUE, self._values)):
            depth = int(buffer.shape[1])
            with code.strided(thread, self._block * depth, self._threads) as element:
                key, channel = code.split(element, [self._block, depth])
                row = code.let("key_row", self._rows[key])
                value = at.read(part, self._group, row, channel)
                code.store(buffer, [key, channel], tirx.if_then_else(row >= 0, value, f32(0)))
        code.barrier()

    def _terms(self, start: Expr, key: Expr) -> Expr:
        op, at, value = self._op, self._at, f32(0)
        token = tirx.min(start + key, i32(at.keys) - 1)
        if op.terms == "offsets":
            value = load(at.table, self._group.head, token, self._token)
        elif op.terms == "axes":
            y, x = tirx.truncdiv(token, op.window), tirx.truncmod(token, op.window)
            value = self._by_place[0, y] + self._by_place[1, x]
        elif op.terms != "none":
            value = at.masking(self._group, i64(self._token), token)
        if op.shift:
            value += tirx.Select(self._regions[key] != self._region, f32(ACROSS_REGIONS), f32(0))
        return value

    def _attend(self, start: Expr, first: Expr, count: Expr) -> None:
        op, code = self._op, self._code
        scores, fetched = code.array("scores", [_AT_ONCE], "float32"), code.array("fetched", [_LANES], "float32")
        peak = code.variable("new_peak", self._peak[0])
        with code.loop(_AT_ONCE, "key", unroll=True) as key:
            code.store(scores, key, 0)
            with code.loop(op.stored_depth // _LANES, "vector", unroll=True) as vector:
                code.copy(fetched, [0], self._keys, [first + key, vector * _LANES], _LANES)
                for lane in range(_LANES):
                    code.store(scores, key, scores[key] + self._query[vector * _LANES + lane] * fetched[lane])
            score = scores[key] + self._terms(start, first + key)
            code.store(scores, key, tirx.Select(first + key < count, score, f32(-math.inf)))
            code.store(peak, 0, tirx.max(peak[0], scores[key]))
        fading = code.let("fading", tirx.exp(self._peak[0] - peak[0]))
        code.store(self._peak, 0, peak[0])
        code.store(self._total, 0, self._total[0] * fading)
        with code.loop(op.stored_value_depth, "channel", unroll=True) as channel:
            code.store(self._sums, channel, self._sums[channel] * fading)
        with code.loop(_AT_ONCE, "key", unroll=True) as key:
            weight = code.let("weight", tirx.exp(scores[key] - peak[0]))
            code.store(self._total, 0, self._total[0] + weight)
            with code.loop(op.stored_value_depth // _LANES, "vector", unroll=True) as vector:
                code.copy(fetched, [0], self._values, [first + key, vector * _LANES], _LANES)
                for lane in range(_LANES):
                    channel = vector * _LANES + lane
                    code.store(self._sums, channel, self._sums[channel] + weight * fetched[lane])
