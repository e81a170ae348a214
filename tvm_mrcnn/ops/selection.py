"""Top-k and non-maximum suppression. They are sequential, so each back end has an algorithm in place of a compute.

The arithmetic on single boxes is here and in `ops.boxes`, as expressions that the back ends put into their loops.
A *candidate* is a row (x1, y1, x2, y2, score, group), and a *list* holds candidates by falling score.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

from tvm import tirx

from tvm_mrcnn.ops.compute import Expr, f32, i64, size

SCORE, GROUP, CANDIDATE_WIDTH = 4, 5, 6
ABSENT = float("-inf")  # the score of each slot past the end of a list, whose other fields are unset
DROPPED = -1.0  # the group of a candidate that NMS passes over
SCORE_THRESHOLD, NMS_THRESHOLD, MASK_THRESHOLD = range(3)  # places in the program's input `thresholds`
_LAST_INDEX = 2**31 - 1


@dataclass(frozen=True)
class Ranking:
    """What `TopK` ranks. Each matrix gives a list, from its `columns` columns that start at `first`."""

    parameters: Sequence[tirx.Var]
    matrices: Sequence[tirx.Buffer]
    first: int
    columns: int
    softmax: bool  # a row's first `first + columns` values are logits, and the scores their softmax
    passes: Callable[[Expr, Expr], Expr]  # whether to rank a (column, score) at all
    fetch: Callable[[Expr, Expr, Expr], list[Expr]]  # the eight floats that a (list, row, column) is decoded from
    decode: Callable[[Expr, Expr, Expr, Sequence[Expr]], list[Expr]]  # (list, column, score, those) to a candidate


class Source(Protocol):
    def ranking(self) -> Ranking: ...


@dataclass(frozen=True)
class TopK:
    """The k best of each list, decoded. Among equal scores the lower row comes first, then the lower column.

    Called with the source's parameters. The output is (lists, k, CANDIDATE_WIDTH).
    """

    source: Source


@dataclass(frozen=True)
class Outputs:
    """Where `Nms` puts what it keeps."""

    buffers: Sequence[tirx.Buffer]
    keep: Callable[[Expr, Sequence[Expr]], tirx.Stmt]  # stores a (place, candidate)
    finish: Callable[[Expr, Expr], tirx.Stmt] | None = None  # is given their (count, lowest score)


class Results(Protocol):
    def outputs(self) -> Outputs: ...


@dataclass(frozen=True)
class Decay:
    """Soft-NMS, as `ModelConfig.soft_nms` describes it."""

    method: Literal["naive", "linear", "gaussian"]
    sigma: float
    min_score: float


@dataclass(frozen=True)
class Nms:
    """Greedy suppression within groups, by falling score over all lists, which stops once it has kept enough.

    Called with the output of `TopK`; `thresholds`, unless `threshold` is set; the limit; and the limit per list, if
    `limit_lists`. The outputs are the results', best first, with room for all that can be kept, and then their int64
    count, of shape (1,).
    """

    results: Results
    threshold: float | None = None
    lists: int = 1  # where there are several, each is one group
    inclusive_boxes: bool = False  # sides are 1 longer, and an IoU equal to the threshold suppresses too
    across_groups: bool = False
    limit_lists: bool = False
    keep_ties: bool = False  # the limit gives way to scores equal to the last one within it
    drop_empty: bool = False  # a box without area counts towards the limit but is not returned
    decay: Decay | None = None

    def __post_init__(self) -> None:
        assert not (self.across_groups or self.decay) or (self.lists == 1 and not self.limit_lists)


class Suppression:
    """The parameters of an `Nms` kernel, and its decisions on single candidates."""

    def __init__(self, op: Nms) -> None:
        self._op, self._outputs = op, op.results.outputs()
        self.slots, self.limit, self._list_limit = size("slots"), size("limit"), size("list_limit")
        self.candidates = buffer("candidates", [op.lists, self.slots, CANDIDATE_WIDTH])
        self._count, thresholds = buffer("count", [1], "int64"), buffer("thresholds", [3])
        self._threshold = thresholds[NMS_THRESHOLD] if op.threshold is None else f32(op.threshold)
        self.parameters = [
            self.candidates,
            *([thresholds] if op.threshold is None else []),
            self.limit,
            *([self._list_limit] if op.limit_lists else []),
            *self._outputs.buffers,
            self._count,
        ]

    def candidate(self, which: Expr, slot: Expr) -> list[Expr]:
        return [self.candidates[i64(which), i64(slot), i64(field)] for field in range(CANDIDATE_WIDTH)]

    def full(self, accepted: Expr, score: Expr, lowest: Expr) -> Expr:
        full = i64(accepted) >= self.limit
        return tirx.all(full, score < lowest) if self._op.keep_ties else full

    def list_has_room(self, accepted: Expr) -> Expr:
        return i64(accepted) < self._list_limit if self._op.limit_lists else tirx.const(True, "bool")

    def returned(self, box: Sequence[Expr]) -> Expr:
        return self._area(box) > 0.0 if self._op.drop_empty else tirx.const(True, "bool")

    def rivals(self, box: Sequence[Expr], other: Sequence[Expr]) -> Expr:
        return tirx.const(True, "bool") if self._op.across_groups else box[GROUP] == other[GROUP]

    def overlaps(self, box: Sequence[Expr], other: Sequence[Expr]) -> Expr:
        iou = self.iou(box, other)
        return iou >= self._threshold if self._op.inclusive_boxes else iou > self._threshold

    def iou(self, box: Sequence[Expr], other: Sequence[Expr]) -> Expr:
        extra = float(self._op.inclusive_boxes)
        width, height = (
            tirx.max(tirx.min(box[2 + a], other[2 + a]) - tirx.max(box[a], other[a]) + extra, 0.0) for a in (0, 1)
        )
        return width * height / (self._area(box) + self._area(other) - width * height)

    def decayed(self, score: Expr, iou: Expr, rivals: Expr) -> Expr:
        """A score once a box with this IoU has been kept. Two boxes without area, whose IoU is NaN, do not overlap."""
        decay = self._op.decay
        assert decay is not None
        if decay.method == "gaussian":
            applies, weight = iou > 0.0, tirx.exp(-(iou * iou) / decay.sigma)
        else:
            applies, weight = iou >= self._threshold, 1.0 - iou if decay.method == "linear" else f32(0)
        score = tirx.if_then_else(tirx.all(rivals, applies), score * weight, score)
        return tirx.Select(score >= decay.min_score, score, f32(ABSENT))

    def keep(self, place: Expr, candidate: Sequence[Expr]) -> tirx.Stmt:
        return self._outputs.keep(i64(place), candidate)

    def finish(self, count: Expr, lowest: Expr) -> tirx.Stmt:
        more = [self._outputs.finish(count, lowest)] if self._outputs.finish else []
        return tirx.stmt_seq(stored(self._count, [], [i64(count)]), *more)

    def _area(self, box: Sequence[Expr]) -> Expr:
        extra = float(self._op.inclusive_boxes)
        return (box[2] - box[0] + extra) * (box[3] - box[1] + extra)


def buffer(name: str, shape: Sequence[Expr], dtype: str = "float32") -> tirx.Buffer:
    return tirx.decl_buffer([i64(side) for side in shape], dtype, name, layout=None)


def stored(to: tirx.Buffer, row: Sequence[Expr], values: Sequence[Expr]) -> tirx.Stmt:
    """Stores along the last axis."""
    return tirx.stmt_seq(*(tirx.BufferStore(to, value, [*map(i64, row), i64(at)]) for at, value in enumerate(values)))


def sort_key(score: Expr, index: Expr) -> Expr:
    """A score's bits, made to order as the score does, above its index counted downwards. No two keys are equal."""
    bits = tirx.reinterpret("int32", score)
    return i64(tirx.Select(bits < 0, -(bits & _LAST_INDEX), bits)) * i64(2**32) + (i64(_LAST_INDEX) - i64(index))


def key_score(key: Expr) -> Expr:
    ordered = (key >> 32).astype("int32")
    magnitude = tirx.reinterpret("float32", tirx.max(ordered, -ordered))
    return tirx.Select(ordered < 0, -magnitude, magnitude)


def key_index(key: Expr) -> Expr:
    return i64(_LAST_INDEX) - (key & _LAST_INDEX)
