"""Box arithmetic: from the heads' outputs to candidates for NMS, and from those kept to RoIs and results."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from tvm import te, tirx

from tvm_mrcnn.config import ModelConfig
from tvm_mrcnn.ops.compute import Expr, branch, clamp, f32, i64, pick, size
from tvm_mrcnn.ops.selection import ABSENT, DROPPED, GROUP, SCORE, SCORE_THRESHOLD, Outputs, Ranking, buffer, stored

_LARGEST_LOG_GROWTH = math.log(1000 / 16)


def decoded(
    box: Sequence[Expr], deltas: Sequence[Expr], weights: Sequence[float], limits: Sequence[Expr], config: ModelConfig
) -> tuple[list[Expr], list[Expr]]:
    """The corners of `box` moved by `deltas` and clipped to `limits` (width, height), and the clipped sides."""
    extra = float(config.inclusive_boxes)
    lows, highs = [], []
    for axis, limit in enumerate(limits):
        side = box[2 + axis] - box[axis] + extra
        centre = deltas[axis] / weights[axis] * side + (box[axis] + 0.5 * side)
        growth = tirx.min(deltas[2 + axis] / weights[2 + axis], _LARGEST_LOG_GROWTH)
        half = 0.5 * tirx.exp(tirx.max(growth, -_LARGEST_LOG_GROWTH) if config.clamp_shrinking else growth) * side
        lows.append(clamp(centre - half, 0, f32(limit) - extra))
        highs.append(clamp(centre + half - extra, 0, f32(limit) - extra))
    return [*lows, *highs], [high - low + extra for low, high in zip(lows, highs, strict=True)]


@dataclass(frozen=True)
class AnchorScores:
    """A list per level for `TopK`. A candidate's score is its logit and its group is its level.

    The parameters are the anchors of a cell on each level; each level's head output (logits, then deltas); the
    image's height and width; and for each level its grid's width and the anchors' step in y and in x.
    """

    config: ModelConfig
    levels: int
    per_cell: int
    width: int  # of a head's output

    def ranking(self) -> Ranking:
        config, per_cell, height, width = self.config, self.per_cell, size("height"), size("width")
        anchors = buffer("anchors", [self.levels, per_cell, 4])
        heads = [buffer(f"head{level}", [size(f"cells{level}"), self.width]) for level in range(self.levels)]
        grids = [[size(f"{name}{level}") for name in ("columns", "y_step", "x_step")] for level in range(self.levels)]

        def passes(anchor: Expr, logit: Expr) -> Expr:
            least = config.rpn_score_threshold
            return tirx.sigmoid(logit) >= least if least > 0 else logit > f32(ABSENT)

        def fetch(level: Expr, cell: Expr, anchor: Expr) -> list[Expr]:
            columns, y_step, x_step = (pick(level, options) for options in zip(*grids, strict=True))
            y, x = tirx.truncdiv(cell, columns) * y_step, tirx.truncmod(cell, columns) * x_step
            corners = [anchors[level, anchor, corner] + f32(y if corner % 2 else x) for corner in range(4)]
            return corners + [
                branch(level, [head[cell, per_cell + 4 * anchor + d] for head in heads]) for d in range(4)
            ]

        def decode(level: Expr, anchor: Expr, logit: Expr, values: Sequence[Expr]) -> list[Expr]:
            box, sides = decoded(values[:4], values[4:], config.rpn_delta_weights, (width, height), config)
            side, least = tirx.min(*sides), config.rpn_min_size
            large = side > least if config.rpn_min_size_strict else side >= least
            return [*box, logit, tirx.Select(large, f32(level), f32(DROPPED))]

        parameters = [anchors, *heads, height, width, *(extent for grid in grids for extent in grid)]
        return Ranking(parameters, heads, 0, per_cell, False, passes, fetch, decode)


@dataclass(frozen=True)
class ClassScores:
    """One list for `TopK`, with a candidate per RoI and wanted class whose score passes. Its group is its class.

    The parameters are the head's output (the background's score, the classes', then the deltas), the RoIs,
    `thresholds`, a flag per class, and the image's height and width.
    """

    config: ModelConfig
    classes: int
    width: int  # of the head's output
    delta_weights: tuple[float, ...]
    shared_box: bool = False  # the head has four deltas in all, not four per class
    probabilities: bool = False  # the scores are those already, and not logits

    def ranking(self) -> Ranking:
        config, height, width = self.config, size("height"), size("width")
        head, rois = buffer("head", [size("rows"), self.width]), buffer("rois", [size("roi_count"), 5])
        thresholds, wanted = buffer("thresholds", [3]), buffer("wanted", [self.classes], "uint8")

        def passes(label: Expr, score: Expr) -> Expr:
            return tirx.all(score > thresholds[SCORE_THRESHOLD], wanted[label] != 0)

        def fetch(_: Expr, row: Expr, label: Expr) -> list[Expr]:
            first = self.classes + 1 + (0 if self.shared_box else 4 * label)
            return [rois[row, 1 + corner] for corner in range(4)] + [head[row, first + delta] for delta in range(4)]

        def decode(_: Expr, label: Expr, score: Expr, values: Sequence[Expr]) -> list[Expr]:
            box, sides = decoded(values[:4], values[4:], self.delta_weights, (width, height), config)
            if config.box_min_size > 0:
                return [*box, score, tirx.Select(tirx.min(*sides) >= config.box_min_size, f32(label), f32(DROPPED))]
            return [*box, score, f32(label)]

        parameters = [head, rois, thresholds, wanted, height, width]
        return Ranking(parameters, [head], 1, self.classes, not self.probabilities, passes, fetch, decode)


@dataclass(frozen=True)
class Proposals:
    """Results of `Nms`: RoIs, and the pair of their count and the objectness probability of the last."""

    def outputs(self) -> Outputs:
        rois, cutoff = buffer("rois", [size("room"), 5]), buffer("cutoff", [2])

        def keep(place: Expr, candidate: Sequence[Expr]) -> tirx.Stmt:
            return stored(rois, [place], [f32(0), *candidate[:4]])

        def finish(count: Expr, logit: Expr) -> tirx.Stmt:
            return stored(cutoff, [], [f32(count), tirx.Select(count > 0, tirx.sigmoid(logit), f32(0))])

        return Outputs([rois, cutoff], keep, finish)


@dataclass(frozen=True)
class Detections:
    """Results of `Nms`: RoIs, scores and labels."""

    first_label: int = 0

    def outputs(self) -> Outputs:
        room = size("room")
        rois, scores, labels = buffer("rois", [room, 5]), buffer("scores", [room]), buffer("labels", [room], "int64")

        def keep(place: Expr, candidate: Sequence[Expr]) -> tirx.Stmt:
            return tirx.stmt_seq(
                stored(rois, [place], [f32(0), *candidate[:4]]),
                tirx.BufferStore(scores, candidate[SCORE], [place]),
                tirx.BufferStore(labels, i64(candidate[GROUP]) + self.first_label, [place]),
            )

        return Outputs([rois, scores, labels], keep)


def original_boxes(
    rois: te.Tensor, height: Expr, width: Expr, old_height: Expr, old_width: Expr, *, clip: bool
) -> te.Tensor:
    """RoIs in the resized image as boxes in the original one."""

    def corner(r: Expr, column: Expr) -> Expr:
        old, new = (f32(pick(column % 2, pair)) for pair in ((old_width, old_height), (width, height)))
        value = rois[r, column + 1] * (old / new)
        return clamp(value, 0, old) if clip else value

    return te.compute((rois.shape[0], 4), corner, "boxes")
