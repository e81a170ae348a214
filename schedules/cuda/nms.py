"""NMS in two launches.

The first, over the whole GPU, merges the lists and fills a table of bits: which earlier candidates of its list overlap
each one. In the second, one block goes through the candidates, 64 at a time, until it has kept enough. It compares
those 64 with each other, and looks the rest up. Where the table has no row, it compares with the boxes kept so far.
"""

from dataclasses import dataclass

from tvm import tirx

from tvm_mrcnn.ops.compute import Expr, ceil_div, f32
from tvm_mrcnn.ops.kernel import Kernel
from tvm_mrcnn.ops.selection import ABSENT, CANDIDATE_WIDTH, DROPPED, GROUP, SCORE, Nms, Suppression
from tvm_mrcnn.schedules.code import Code, i32, load
from tvm_mrcnn.schedules.cuda import soft_nms
from tvm_mrcnn.targets import Target

_BATCH = 64  # and the bits of a word
_FEW_KEPT = 128  # with a limit up to this, comparing a batch with the boxes kept is less work than a launch


@dataclass(frozen=True)
class NmsKnobs:
    team: int = 16  # threads per candidate
    table_words: int = 128  # the table covers 64 times so many candidates of each list, and grows with the square

    @staticmethod
    def candidates(op: Nms, target: Target) -> dict[str, list[int]]:
        return {"team": [2, 4, 8, 16], "table_words": [32, 64, 128, 256]}


def build(op: Nms, knobs: NmsKnobs) -> Kernel:
    if op.decay:
        return Kernel(soft_nms.function(Suppression(op), _BATCH * knobs.team), "nms")
    return Kernel(_Greedy(op, knobs).function(), "nms")


class _Greedy:
    def __init__(self, op: Nms, knobs: NmsKnobs) -> None:
        self._op, self._knobs, self._team, self._call = op, knobs, knobs.team, Suppression(op)
        self._code = code = Code()
        self._slots = code.on_host("slot_count", self._call.slots)
        tabled = tirx.Select(self._call.limit > _FEW_KEPT, tirx.min(self._slots, _BATCH * knobs.table_words), i32(0))
        self._tabled = code.on_host("tabled", tabled)
        self._width = code.on_host("words", ceil_div(self._tabled, _BATCH))
        self._table = code.array("table", [op.lists, self._width + 1, self._tabled + 1], "uint64", "global")
        self._winners = code.array("winners", [op.lists * self._slots + 1, 8], "float32", "global")  # whole vectors
        self._order = code.array("order", [op.lists * self._slots + 1], "int32", "global") if op.lists > 1 else None

    def function(self) -> tirx.PrimFunc:
        code, lists = self._code, self._op.lists
        merged = code.on_host("merged", lists * self._slots if lists > 1 else 0, "int64")
        with code.each(merged + lists * self._width * self._tabled) as index:
            if lists > 1:
                with code.when(index < merged):
                    self._merge(*code.split(i32(index), [lists, self._slots]))
            with code.when(index >= merged):
                self._tabulate(*code.split(i32(index - merged), [lists, self._width, self._tabled]))
        with code.launch(1, _BATCH * self._team, roomy=True) as (_, thread):
            self._scan(thread)
        return code.function(self._call.parameters)

    def _merge(self, which: Expr, slot: Expr) -> None:
        """A candidate's place is the count of those before it. Among equal scores, the earlier list comes first."""
        code, call = self._code, self._call
        score, place = code.let("score", call.candidate(which, slot)[SCORE]), code.variable("place", slot)
        with code.loop(self._op.lists, "other") as other, code.when(other != which):
            low, high = code.variable("low", i32(0)), code.variable("high", self._slots)
            with code.repeat_while(low[0] < high[0]):
                middle = code.let("middle", low[0] + high[0] >> 1)
                theirs = code.let("theirs", call.candidate(other, middle)[SCORE])
                with code.when(tirx.Select(other < which, theirs >= score, theirs > score)):
                    code.store(low, 0, middle + 1)
                with code.otherwise():
                    code.store(high, 0, middle)
            code.store(place, 0, place[0] + low[0])
        code.store(self._order, place[0], which * self._slots + slot)

    def _tabulate(self, which: Expr, word: Expr, slot: Expr) -> None:
        code, call = self._code, self._call
        with code.when(tirx.all(word * _BATCH < slot, call.candidate(which, slot)[SCORE] > f32(ABSENT))):
            box = [code.let("own", value) for value in call.candidate(which, slot)]
            bits = code.variable("bits", _u64(0))
            with code.loop(code.let("rivals", tirx.min(slot - word * _BATCH, _BATCH)), "bit") as bit:
                other = call.candidate(which, word * _BATCH + bit)
                with code.when(call.rivals(box, other)), code.when(call.overlaps(box, other)):
                    code.store(bits, 0, bits[0] | _bit(bit))
            code.store(self._table, [which, word, slot], bits[0])

    def _scan(self, thread: Expr) -> None:
        code, lists, table_words = self._code, self._op.lists, self._knobs.table_words
        self._batch = code.array("batch", [_BATCH, 8], "float32", "shared")
        self._origins = code.array("origins", [2, _BATCH], "int32", "shared")  # list and slot
        # Bit j of a candidate's word: j suppresses it, if kept. Its own bit: it is out already.
        self._words = code.array("words", [self._team, _BATCH], "uint64", "shared")
        self._verdict = code.array("verdict", [2], "uint64", "shared")  # who is accepted, and who returned
        self._done = code.array("done", [1], "int32", "shared")
        self._per_list = code.array("per_list", [lists], "int32", "shared")
        self._kept = code.array("kept", [lists, table_words], "uint64", "shared")  # a bit per column of the table
        with code.strided(thread, lists, _BATCH * self._team) as which:
            code.store(self._per_list, which, 0)
        with code.strided(thread, lists * table_words, _BATCH * self._team) as index:
            code.store(self._kept, code.split(index, [lists, table_words]), 0)

        member, own = code.split(thread, [self._team, _BATCH])
        start, accepted, returned = (code.variable(name, i32(0)) for name in ("start", "accepted", "returned"))
        lowest, going = code.variable("lowest", f32(0)), code.variable("going", i32(1))
        with code.repeat_while(going[0] == 1):
            with code.when(member == 0):
                self._read_batch(start[0] + own, own)
            code.barrier()
            self._compare(own, member, accepted[0])
            code.barrier()
            with code.when(member == 0), code.loop(self._team - 1, "other", unroll=True) as other:
                code.store(self._words, [0, own], self._words[0, own] | self._words[other + 1, own])
            code.barrier()
            with code.when(thread == 0):
                self._decide(accepted[0], lowest)
            code.barrier()
            self._append(own, member, accepted, returned)
            code.store(going, 0, 1 - self._done[0])
            code.store(start, 0, start[0] + _BATCH)
            code.barrier()
        with code.when(thread == 0):
            code.emit(self._call.finish(returned[0], lowest[0]))

    def _read_batch(self, place: Expr, own: Expr) -> None:
        code = self._code
        for field in range(8):
            code.store(self._batch, [own, field], {SCORE: ABSENT, GROUP: DROPPED}.get(field, 0))
        for field in range(2):
            code.store(self._origins, [field, own], 0)
        with code.when(place < self._op.lists * self._slots):
            origin = (
                [i32(0), place] if self._order is None else code.split(load(self._order, place), [None, self._slots])
            )
            box = self._call.candidate(*origin)
            with code.when(box[SCORE] > f32(ABSENT)):
                for field, value in enumerate(box):
                    code.store(self._batch, [own, field], value)
                for field, value in enumerate(origin):
                    code.store(self._origins, [field, own], value)

    def _compare(self, own: Expr, member: Expr, accepted: Expr) -> None:
        code, call = self._code, self._call
        box, word = self._box(self._batch, own), code.variable("word", _bit(own))
        which, slot = (code.let("origin", self._origins[field, own]) for field in range(2))

        def against(boxes: tirx.Buffer, count: Expr) -> None:
            with code.strided(member, count, self._team, "rival") as rival:
                other = self._box(boxes, rival)
                with code.when(call.rivals(box, other)), code.when(call.overlaps(box, other)):
                    code.store(word, 0, word[0] | _bit(rival if boxes is self._batch else own))

        with code.when(box[GROUP] != DROPPED):
            code.store(word, 0, 0)
            against(self._batch, own)
            with code.when(slot >= self._tabled):
                against(self._winners, accepted)
            with code.otherwise(), code.strided(member, ceil_div(slot, _BATCH), self._team, "column") as column:
                hits = load(self._table, which, column, slot) & self._kept[which, column]
                code.store(word, 0, word[0] | tirx.Select(hits != _u64(0), _bit(own), _u64(0)))
        code.store(self._words, [member, own], word[0])

    def _decide(self, before: Expr, lowest: tirx.Buffer) -> None:
        code, call = self._code, self._call
        accepted, done = code.variable("so_far", before), code.variable("ended", i32(0))
        chosen, shown = code.variable("chosen", _u64(0)), code.variable("shown", _u64(0))
        with code.loop(_BATCH, "next", unroll=True) as at:
            box = [self._batch[at, field] for field in range(CANDIDATE_WIDTH)]
            score, word = code.let("score", box[SCORE]), code.let("word", self._words[0, at])
            code.store(done, 0, done[0] | i32(tirx.any(score <= f32(ABSENT), call.full(accepted[0], score, lowest[0]))))
            room = call.list_has_room(self._per_list[self._origins[0, at]])
            with code.when(tirx.all(done[0] == 0, word & (chosen[0] | _bit(at)) == _u64(0), room)):
                code.store(chosen, 0, chosen[0] | _bit(at))
                with code.when(call.returned(box)):
                    code.store(shown, 0, shown[0] | _bit(at))
                code.store(accepted, 0, accepted[0] + 1)
                code.store(lowest, 0, score)
                if self._op.limit_lists:
                    code.store(self._per_list, self._origins[0, at], self._per_list[self._origins[0, at]] + 1)
        code.store(self._verdict, 0, chosen[0])
        code.store(self._verdict, 1, shown[0])
        code.store(self._done, 0, done[0])

    def _append(self, own: Expr, member: Expr, accepted: tirx.Buffer, returned: tirx.Buffer) -> None:
        code = self._code
        for which, count in enumerate((accepted, returned)):
            bits = code.let("bits", self._verdict[which])
            with code.when(tirx.all(member == which % self._team, bits & _bit(own) != _u64(0))):
                place = code.let("place", count[0] + i32(tirx.popcount(bits & _bit(own) - _u64(1))))
                if count is accepted:
                    code.copy(self._winners, [place, 0], self._batch, [own, 0], 8)
                    self._mark(own, bits)
                else:
                    code.emit(self._call.keep(place, self._box(self._batch, own)))
            code.store(count, 0, count[0] + i32(tirx.popcount(bits)))

    def _mark(self, own: Expr, chosen: Expr) -> None:
        """Of the chosen candidates whose bits share a word, the first sets them all."""
        code = self._code
        which, slot = (code.let("origin", self._origins[field, own]) for field in range(2))
        with code.when(slot < self._tabled):
            column, bits = code.let("column", slot >> 6), code.variable("marks", _u64(0))
            with code.loop(_BATCH, "other", unroll=True) as other:
                theirs = code.let("theirs", self._origins[1, other])
                same = tirx.all(
                    chosen & _bit(other) != _u64(0), self._origins[0, other] == which, theirs >> 6 == column
                )
                code.store(bits, 0, bits[0] | tirx.Select(same, _bit(theirs & 63), _u64(0)))
            with code.when(bits[0] & _bit(slot & 63) - _u64(1) == _u64(0)):
                code.store(self._kept, [which, column], self._kept[which, column] | bits[0])

    def _box(self, boxes: tirx.Buffer, row: Expr) -> list[Expr]:
        box = self._code.array("box", [8], "float32")
        self._code.copy(box, [0], boxes, [row, 0], 8)
        return [box[field] for field in range(CANDIDATE_WIDTH)]


def _u64(value: int) -> Expr:
    return tirx.const(value, "uint64")


def _bit(position: Expr) -> Expr:
    return _u64(1) << position.astype("uint64")
