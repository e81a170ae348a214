"""Box arithmetic: from the heads' outputs to candidates for NMS, and from those kept to RoIs and results."""

import math
from collections.abc import Sequence

from tvm import te, tirx

from tvm_mrcnn.config import ModelConfig
from tvm_mrcnn.ops.compute import Expr, Tiled, branch, clamp, f32, i64, pick, placed
from tvm_mrcnn.ops.selection import ABSENT, CANDIDATE_WIDTH, GROUP, SCORE

_LARGEST_LOG_GROWTH = math.log(1000 / 16)


def _decoded(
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


def proposal_candidates(anchors: te.Tensor, height: Expr, width: Expr, *per_level: Expr, config: ModelConfig) -> Tiled:
    """Decode only the anchors that top-k chose. A candidate's score is its logit and its group is its level.

    Each level gives five arguments: the head's output (logits, then deltas), the chosen indices, the grid's width,
    and the anchors' step in y and in x.
    """
    heads, chosen, columns, y_steps, x_steps = (per_level[field::5] for field in range(5))
    count, per_cell = chosen[0].shape[0], anchors.shape[1]

    def gather(level: int, slot: Expr, field: Expr) -> Expr:
        index = i64(tirx.max(chosen[level][slot], 0))
        cell, anchor = index // per_cell, index % per_cell
        y, x = (
            tirx.truncdiv(cell, columns[level]) * y_steps[level],
            tirx.truncmod(cell, columns[level]) * x_steps[level],
        )
        corners = [anchors[level, anchor, corner] + f32(y if corner % 2 else x) for corner in range(4)]
        deltas = [heads[level][cell, per_cell + 4 * anchor + corner] for corner in range(4)]
        return pick(
            field, [*corners, *deltas, tirx.Select(chosen[level][slot] < 0, f32(ABSENT), heads[level][cell, anchor])]
        )

    raw = te.compute(
        (len(heads), count, 9),
        lambda p, slot, field: branch(p, [gather(n, slot, field) for n in range(len(heads))]),
        "raw",
    )

    def candidate(level: Expr, slot: Expr, column: Expr) -> Expr:
        *values, logit = (raw[level, slot, field] for field in range(9))
        box, sides = _decoded(values[:4], values[4:], config.rpn_delta_weights, (width, height), config)
        least = config.rpn_min_size
        tests = [side > least if config.rpn_min_size_strict else side >= least for side in sides]
        if config.rpn_score_threshold > 0:
            tests.append(tirx.sigmoid(logit) >= config.rpn_score_threshold)
        score = tirx.Select(tirx.all(*tests), logit, f32(ABSENT))
        return placed(pick(column, [*box, score, f32(level)]), True, level * count + slot, column)

    tiled = te.compute((len(heads), count, CANDIDATE_WIDTH), candidate, "candidates")
    return Tiled(tiled, (len(heads) * count, CANDIDATE_WIDTH))


def class_candidates(
    head: te.Tensor,
    rois: te.Tensor,
    threshold: te.Tensor,
    height: Expr,
    width: Expr,
    *,
    classes: int,
    shared_box: bool,
    config: ModelConfig,
) -> Tiled:
    """A candidate per RoI and class, decoded only if its score passes. `head` holds the logits, then the deltas."""
    count = rois.shape[0]
    k, n = te.reduce_axis((0, classes + 1), "k"), te.reduce_axis((0, classes + 1), "n")
    peak = te.compute((count,), lambda r: te.max(head[r, k], k), "peak")
    odds = te.compute((count, classes + 1), lambda r, label: tirx.exp(head[r, label] - peak[r]), "odds")
    total = te.compute((count,), lambda r: te.sum(odds[r, n], n), "total")

    def candidate(r: Expr, label: Expr, column: Expr) -> Expr:
        score, first = odds[r, label + 1] / total[r], classes + 1 + (0 if shared_box else 4 * label)
        roi, deltas = [rois[r, 1 + corner] for corner in range(4)], [head[r, first + corner] for corner in range(4)]
        box, sides = _decoded(roi, deltas, config.box_delta_weights, (width, height), config)
        kept = score
        if config.box_min_size > 0:
            kept = tirx.Select(tirx.min(*sides) >= config.box_min_size, score, f32(ABSENT))
        value = tirx.if_then_else(score > threshold[0], pick(column, [*box, kept, f32(label)]), f32(ABSENT))
        return placed(value, True, r * classes + label, column)

    tiled = te.compute((count, classes, CANDIDATE_WIDTH), candidate, "candidates")
    return Tiled(tiled, (count * classes, CANDIDATE_WIDTH))


def kept_rois(candidates: te.Tensor, kept: te.Tensor, count: Expr) -> te.Tensor:
    return te.compute(
        (count, 5),
        lambda r, column: tirx.Select(column == 0, f32(0), candidates[kept[r], tirx.max(column - 1, 0)]),
        "rois",
    )


def kept_scores(candidates: te.Tensor, kept: te.Tensor, count: Expr) -> te.Tensor:
    return te.compute((count,), lambda r: candidates[kept[r], SCORE], "scores")


def kept_labels(candidates: te.Tensor, kept: te.Tensor, count: Expr, *, first: int) -> te.Tensor:
    return te.compute((count,), lambda r: i64(candidates[kept[r], GROUP]) + first, "labels")


def original_boxes(
    rois: te.Tensor, height: Expr, width: Expr, old_height: Expr, old_width: Expr, *, clip: bool
) -> te.Tensor:
    """RoIs in the resized picture as boxes in the original one."""

    def corner(r: Expr, column: Expr) -> Expr:
        old, new = (f32(pick(column % 2, pair)) for pair in ((old_width, old_height), (width, height)))
        value = rois[r, column + 1] * (old / new)
        return clamp(value, 0, old) if clip else value

    return te.compute((rois.shape[0], 4), corner, "boxes")
