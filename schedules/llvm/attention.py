"""Attention.

The loops, outermost first: group and run of queries (across threads), block of keys, panel of queries. A block's keys
and values are gathered once for all panels of a run. Scores are held as (key, query), with the queries along the
vectors, so the softmax needs no sum across lanes and the keys no transposition. Both products run in register tiles.
"""

import math
from collections.abc import Callable, Iterator

from tvm import tirx

from tvm_mrcnn.ops.activations import decay
from tvm_mrcnn.ops.attention import ACROSS_REGIONS, LOWEST, Attention, Group, Operands, Part
from tvm_mrcnn.ops.compute import Expr, ceil_div, f32, i64
from tvm_mrcnn.ops.kernel import Kernel
from tvm_mrcnn.schedules.llvm.statements import Statements
from tvm_mrcnn.schedules.llvm.tiles import LINE
from tvm_mrcnn.targets import Target

# With heads 64 deep, each of a product's three matrices is then 16 KiB at most.
_MOST_KEYS = _WIDEST_PANEL = 64
_MOST_PANELS = 5  # of a run

Element = Callable[[Expr, Expr], Expr]


def build(op: Attention, target: Target) -> Kernel:
    return Kernel(_Attention(op, target).function(), op.name, flops_per_row=op.flops_per_row)


def _even(total: int, most: int) -> int:
    """The length of the fewest equal pieces of at most `most` that cover `total`."""
    return ceil_div(total, ceil_div(total, most))


class _Attention:
    def __init__(self, op: Attention, target: Target) -> None:
        self._op, self._at, self._code, self._registers = op, Operands(op), Statements(target.lanes), target.registers
        tokens = op.window**2 or _WIDEST_PANEL * _MOST_PANELS
        widths = range(_WIDEST_PANEL, 31 if tokens > _WIDEST_PANEL else 0, -target.lanes)
        self._width = min(widths, key=lambda width: ceil_div(tokens, width) * width)  # of a panel
        self._filled = min(self._width, tokens)
        self._panels = _even(ceil_div(tokens, self._width), _MOST_PANELS)
        self._block = _even(tokens, _MOST_KEYS)

    def function(self) -> tirx.PrimFunc:
        at, code, width = self._at, self._code, self._width
        sides = [*at.groups, ceil_div(at.queries, self._panels * width)]
        with code.threads(math.prod(map(i64, sides))) as task:
            *group, run = code.split(task, sides)
            self._group, self._first = Group(*group), code.let("first", run * (self._panels * width))
            self._following = Group(*code.split(task + 1, sides)[:-1])
            self._allocate()
            panels = code.let("panels", tirx.min(ceil_div(at.queries - self._first, width), self._panels))
            with code.loop(panels, "panel") as panel:
                self._start(panel)
            with code.loop(ceil_div(at.keys, self._block), "block") as block:
                start = block * self._block
                count = code.let("count", tirx.min(at.keys - start, self._block))
                self._gather(start)
                with code.loop(panels, "panel") as panel:
                    self._score(panel, start)
                    self._add_values(panel, count, self._soften(panel, start, count))
            with code.loop(panels, "panel") as panel:
                self._finish(panel)
        return code.function(at.parameters)

    def _allocate(self) -> None:
        op, scratch, panels, width = self._op, self._code.scratch, self._panels, self._width
        self._queries = scratch("queries", [panels, op.depth, width])
        self._keys = scratch("keys", [self._block, op.stored_depth])
        self._values = scratch("values", [self._block, op.stored_value_depth])
        self._scores = scratch("scores", [self._block, width])
        self._sums = scratch("sums", [panels, width, op.stored_value_depth])
        self._peaks, self._totals = scratch("peaks", [panels, width]), scratch("totals", [panels, width])
        self._rows = scratch("rows", [panels, width], "int64")
        if op.shift:
            self._query_regions = scratch("query_regions", [panels, width], "int32")
            self._key_regions = scratch("key_regions", [self._block], "int32")
        if op.terms == "axes":
            self._by_offset = scratch("by_offset", [op.offsets, width])
            self._by_place = scratch("by_place", [panels, 2, op.window, width])

    def _query(self, panel: Expr, index: Expr) -> Expr:
        return self._first + panel * self._width + index

    def _start(self, panel: Expr) -> None:
        """Gather a panel's queries, and clear their sums."""
        op, at, code, group = self._op, self._at, self._code, self._group
        with code.loop(self._width, "query") as query:
            row = code.let("row", at.row(group, self._query(panel, query), at.queries))
            code.store(self._rows, [panel, query], row)
            with code.loop(op.depth, "channel") as channel:
                value = at.read(Part.QUERY, group, tirx.max(row, 0), channel)
                code.store(self._queries, [panel, channel, query], value * op.scale)
            with code.across(op.stored_value_depth) as channel:
                code.store(self._sums, [panel, query, channel], 0)
            if op.shift:
                code.store(self._query_regions, [panel, query], at.region(group, self._query(panel, query)))
        with code.across(self._width) as query:
            code.store(self._peaks, [panel, query], LOWEST)
            code.store(self._totals, [panel, query], 0)
        if op.terms == "axes":
            self._axis_terms(panel)

    def _axis_terms(self, panel: Expr) -> None:
        """Each query's term for every row of keys, and for every column."""
        op, code, side = self._op, self._code, self._op.window
        with code.loop(2, "axis") as axis:
            self._product(
                (op.offsets, self._width, op.depth),
                lambda offset, channel: self._at.table[axis, offset, channel],
                lambda channel, query: self._queries[panel, channel, query],
                lambda offset, query, value: code.store(self._by_offset, [offset, query], value),
            )
            with code.loop(self._width, "query") as query:
                token = tirx.min(self._query(panel, query), side * side - 1)
                own = code.let("own", tirx.Select(axis == 0, tirx.truncdiv(token, side), tirx.truncmod(token, side)))
                with code.loop(side, "place") as place:
                    code.store(
                        self._by_place, [panel, axis, place, query], self._by_offset[own - place + side - 1, query]
                    )

    def _gather(self, start: Expr) -> None:
        at, code, group = self._at, self._code, self._group
        with code.loop(self._block, "key") as key:
            row = code.let("row", at.row(group, start + key, at.keys))
            for part, buffer in ((Part.KEY, self._keys), (Part.VALUE, self._values)):
                with code.across(int(buffer.shape[1])) as channel:
                    value = at.read(part, group, row, channel)
                    code.store(buffer, [key, channel], tirx.if_then_else(row >= 0, value, f32(0)))
            if self._op.shift:
                code.store(self._key_regions, [key], at.region(group, start + key))

    def _score(self, panel: Expr, start: Expr) -> None:
        op, at, code = self._op, self._at, self._code
        if op.terms in ("mask", "causal"):
            with code.loop(self._width, "query") as query, code.loop(self._block, "key") as key:
                code.store(self._scores, [key, query], at.masking(self._group, self._query(panel, query), start + key))

        def terms(key: Expr, query: Expr) -> Expr:
            token, value = tirx.min(start + key, at.keys - 1), f32(0)
            if op.terms == "offsets":
                vector = tirx.min(self._query(panel, query - query % code.lanes), at.table.shape[2] - code.lanes)
                value = at.table[self._group.head, token, vector + query % code.lanes]
            elif op.terms == "axes":
                y, x = tirx.truncdiv(token, op.window), tirx.truncmod(token, op.window)
                value = self._by_place[panel, 0, y, query] + self._by_place[panel, 1, x, query]
            elif op.terms != "none":
                value = self._scores[key, query]
            if op.shift:
                apart = self._key_regions[key] != self._query_regions[panel, query]
                value += tirx.Select(apart, f32(ACROSS_REGIONS), f32(0))
            return value

        self._product(
            (self._block, self._width, op.depth),
            lambda key, channel: self._keys[key, channel],
            lambda channel, query: self._queries[panel, channel, query],
            lambda key, query, value: code.store(self._scores, [key, query], value + terms(key, query)),
        )

    def _soften(self, panel: Expr, start: Expr, count: Expr) -> tirx.Buffer:
        """Turn scores into weights, relative to the new peaks. Returns the factors that bring earlier sums to those."""
        code, width, scores = self._code, self._width, self._scores
        peaks, totals, fading = (code.registers(name, [width]) for name in ("peak", "total", "fading"))
        with code.across(width, unroll=True) as query:
            code.store(peaks, [query], self._peaks[panel, query])
            code.store(totals, [query], 0)
        with code.loop(count, "key") as key, code.across(width, unroll=True) as query:
            code.store(peaks, [query], tirx.max(peaks[query], scores[key, query]))
        with code.loop(count, "key") as key:
            with code.when(panel == 0):
                self._prefetch(start + key)
            with code.across(width, unroll=True) as query:
                code.store(scores, [key, query], decay(scores[key, query] - peaks[query]))
                code.store(totals, [query], totals[query] + scores[key, query])
        with code.across(width) as query:
            code.store(fading, [query], decay(self._peaks[panel, query] - peaks[query]))
            code.store(self._totals, [panel, query], self._totals[panel, query] * fading[query] + totals[query])
            code.store(self._peaks, [panel, query], peaks[query])
        return fading

    def _prefetch(self, token: Expr) -> None:
        """A token of the next group, where one run takes a whole window, and else a key and value of the next block.

        A head's part of a row is too short for the processor to fetch ahead by itself.
        """
        op, at, parts = self._op, self._at, list(Part)
        whole = 0 < op.window**2 <= self._panels * self._width
        group, token = (self._following, token) if whole else (self._group, token + self._block)
        row = self._code.let("row", at.row(group, token, at.keys))
        for part in parts if whole else parts[1:]:
            for channel in range(0, op.value_depth if part is Part.VALUE else op.depth, LINE):
                self._code.prefetch(at.stored(part, group, row, channel))

    def _add_values(self, panel: Expr, count: Expr, fading: tirx.Buffer) -> None:
        def add(query: Expr, channel: Expr, value: Expr) -> None:
            at = panel, query, channel
            self._code.store(self._sums, at, self._sums[at] * fading[query] + value)

        self._product(
            (self._filled, self._op.stored_value_depth, count),
            lambda query, key: self._scores[key, query],
            lambda key, channel: self._values[key, channel],
            add,
        )

    def _finish(self, panel: Expr) -> None:
        """A query whose keys are all masked gets zeros, as in PyTorch."""
        code = self._code
        with code.loop(self._filled, "query") as query:
            row, total = code.let("row", self._rows[panel, query]), self._totals[panel, query]
            factor = code.let("factor", tirx.Select(total == 0, f32(0), 1.0 / total))
            with code.when(row >= 0), code.across(self._op.stored_value_depth) as channel:
                code.emit(self._at.written(self._group, row, channel, self._sums[panel, query, channel] * factor))

    def _product(
        self,
        shape: tuple[int, int, Expr],
        left: Element,
        right: Element,
        finish: Callable[[Expr, Expr, Expr], None],
    ) -> None:
        """A matrix product of (rows, columns, steps). Beside its sums, a tile holds a row of `right` and one `left`."""
        code, (rows, columns, steps), lanes = self._code, shape, self._code.lanes
        for first, vectors in self._pieces(columns // lanes, self._registers // 8):
            for top, height in self._pieces(rows, min((self._registers - 2) // vectors - 1, 10)):
                sums = code.registers("tile", [height, vectors, lanes])
                cells = [(r, v) for r in range(height) for v in range(vectors)]
                for r, v in cells:
                    with code.vector() as lane:
                        code.store(sums, [r, v, lane], 0)
                with code.loop(steps, "step") as step:
                    for r, v in cells:
                        with code.vector() as lane:
                            term = left(top + r, step) * right(step, (first + v) * lanes + lane)
                            code.store(sums, [r, v, lane], term + sums[r, v, lane])
                for r, v in cells:
                    with code.vector() as lane:
                        finish(top + r, (first + v) * lanes + lane, sums[r, v, lane])

    def _pieces(self, total: int, most: int) -> Iterator[tuple[Expr, int]]:
        """The starts and lengths of pieces that differ by 1 at most. Each length comes inside a loop of its own."""
        count = ceil_div(total, most)
        length, longer = divmod(total, count)
        for start, repeats, size in ((0, longer, length + 1), (longer * (length + 1), count - longer, length)):
            if repeats:
                with self._code.loop(repeats, "piece") as piece:
                    yield start + piece * size, size
