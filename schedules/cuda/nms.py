"""NMS in one block, 64 candidates at a time, which stops once it has kept enough and needs no table of all pairs.

All threads test those candidates against the boxes kept so far and against each other. What is left to decide in
order is then a few operations on bits for each.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from tvm import tirx

from tvm_mrcnn.ops.compute import Expr, f32, i64, size
from tvm_mrcnn.ops.kernel import Kernel
from tvm_mrcnn.ops.selection import CANDIDATE_WIDTH, GROUP, SCORE, Nms
from tvm_mrcnn.schedules.cuda.code import Code, i32, load, parameter
from tvm_mrcnn.targets import Target

_BATCH = 64
_MOST_LIMITED_GROUPS = 4096  # their counts are in shared memory


@dataclass(frozen=True)
class NmsKnobs:
    team: int = 16  # threads per candidate

    @staticmethod
    def candidates(op: Nms, target: Target) -> dict[str, list[int]]:
        return {"team": [2, 4, 8, 16]}


def build(op: Nms, knobs: NmsKnobs) -> Kernel:
    if op.group_limit and op.groups > _MOST_LIMITED_GROUPS:
        raise ValueError(f"a limit per group works for up to {_MOST_LIMITED_GROUPS} groups")
    return Kernel(_Suppression(op, knobs.team).function(), "nms")


class _Suppression:
    def __init__(self, op: Nms, team: int) -> None:
        self._op, self._team, self._code, slots = op, team, Code(), size("slots")
        self._candidates = parameter("candidates", [size("rows"), CANDIDATE_WIDTH], "float32")
        self._order, self._kept = parameter("order", [slots], "int32"), parameter("kept", [slots], "int32")
        self._limit, self._count = size("limit"), parameter("count", [1], "int64")
        self._slots = self._code.on_host("slot_count", slots)

    def function(self) -> tirx.PrimFunc:
        code, op = self._code, self._op
        self._winners = code.array("winners", [self._slots, 8], "float32", "global")  # candidates, in whole vectors
        with code.launch(1, _BATCH * self._team) as (_, thread):
            self._batch = code.array("batch", [_BATCH, 8], "float32", "shared")
            self._rows = code.array("rows", [_BATCH], "int32", "shared")
            # Bit j of a candidate's word: j suppresses it, if kept. Its own bit: it is out already.
            self._words = code.array("words", [self._team, _BATCH], "uint64", "shared")
            self._verdict = code.array("verdict", [2], "uint64", "shared")  # who is accepted, and who returned
            self._done = code.array("done", [1], "int32", "shared")
            self._per_group = code.array("per_group", [op.groups if op.group_limit else 1], "int32", "shared")
            with code.strided(thread, self._per_group.shape[0], _BATCH * self._team) as group:
                code.store(self._per_group, group, 0)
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
                code.store(self._count, 0, returned[0])
        return code.function([self._candidates, self._order, self._limit, self._kept, self._count])

    def _read_batch(self, slot: Expr, own: Expr) -> None:
        code = self._code
        row = code.let("row", tirx.if_then_else(slot < self._slots, load(self._order, slot), -1))
        code.store(self._rows, own, row)
        for field in range(8):
            value = tirx.if_then_else(row >= 0, load(self._candidates, row, field), 0.0) if field <= GROUP else 0
            code.store(self._batch, [own, field], value)

    def _compare(self, own: Expr, member: Expr, accepted: Expr) -> None:
        code = self._code
        box, word = self._box(self._batch, own), code.variable("word", _u64(0))
        for boxes, count in ((self._winners, accepted), (self._batch, own)):
            with code.strided(member, count, self._team, "rival") as rival:
                other = self._box(boxes, rival)
                with code.when(other[GROUP] == box[GROUP]), code.when(self._overlap(box, other)):
                    code.store(word, 0, word[0] | _bit(rival if boxes is self._batch else own))
        code.store(self._words, [member, own], word[0])

    def _decide(self, before: Expr, lowest: tirx.Buffer) -> None:
        code, op = self._code, self._op
        accepted, done = code.variable("so_far", before), code.variable("ended", i32(0))
        chosen, shown = code.variable("chosen", _u64(0)), code.variable("shown", _u64(0))
        with code.loop(_BATCH, "next") as at:
            box, word = self._box(self._batch, at), code.let("word", self._words[0, at])
            full = i64(accepted[0]) >= self._limit
            full = tirx.all(full, box[SCORE] < lowest[0]) if op.keep_ties else full
            code.store(done, 0, done[0] | i32(tirx.any(self._rows[at] < 0, full)))
            group = i32(box[GROUP]) if op.group_limit else 0
            free = [done[0] == 0, word & (chosen[0] | _bit(at)) == _u64(0)]
            with code.when(tirx.all(*free, *([self._per_group[group] < op.group_limit] if op.group_limit else []))):
                code.store(chosen, 0, chosen[0] | _bit(at))
                with code.when(self._area(box) > 0.0 if op.drop_empty else True):
                    code.store(shown, 0, shown[0] | _bit(at))
                code.store(accepted, 0, accepted[0] + 1)
                code.store(lowest, 0, box[SCORE])
                if op.group_limit:
                    code.store(self._per_group, group, self._per_group[group] + 1)
        code.store(self._verdict, 0, chosen[0])
        code.store(self._verdict, 1, shown[0])
        code.store(self._done, 0, done[0])

    def _append(self, own: Expr, member: Expr, accepted: tirx.Buffer, returned: tirx.Buffer) -> None:
        code = self._code
        for which, count in enumerate((accepted, returned)):
            bits = code.let("bits", self._verdict[which])
            with code.when(tirx.all(member == 0, bits & _bit(own) != _u64(0))):
                place = count[0] + i32(tirx.popcount(bits & _bit(own) - _u64(1)))
                if count is accepted:
                    code.copy(self._winners, [place, 0], self._batch, [own, 0], 8)
                else:
                    code.store(self._kept, place, self._rows[own])
            code.store(count, 0, count[0] + i32(tirx.popcount(bits)))

    def _box(self, boxes: tirx.Buffer, row: Expr) -> list[Expr]:
        box = self._code.array("box", [8], "float32")
        self._code.copy(box, [0], boxes, [row, 0], 8)
        return [box[field] for field in range(CANDIDATE_WIDTH)]

    def _area(self, box: Sequence[Expr]) -> Expr:
        extra = float(self._op.inclusive_boxes)
        return (box[2] - box[0] + extra) * (box[3] - box[1] + extra)

    def _overlap(self, box: Sequence[Expr], other: Sequence[Expr]) -> Expr:
        op = self._op
        width, height = (
            tirx.max(tirx.min(box[2 + a], other[2 + a]) - tirx.max(box[a], other[a]) + float(op.inclusive_boxes), 0.0)
            for a in (0, 1)
        )
        iou = width * height / (self._area(box) + self._area(other) - width * height)
        return iou >= op.threshold if op.inclusive_boxes else iou > op.threshold


def _u64(value: int) -> Expr:
    return tirx.const(value, "uint64")


def _bit(position: Expr) -> Expr:
    return _u64(1) << position.astype("uint64")
