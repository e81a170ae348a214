"""Between and after the stages of a cascade. A head's row holds an RoI's class logits, then its deltas."""

import functools
import operator
from collections.abc import Sequence

from tvm import te, tirx

from tvm_mrcnn.config import ModelConfig
from tvm_mrcnn.ops.boxes import decoded
from tvm_mrcnn.ops.compute import Expr, Tiled, f32, i64, pick, placed


def refined_rois(
    head: te.Tensor,
    rois: te.Tensor,
    height: Expr,
    width: Expr,
    *,
    classes: int,
    shared_box: bool,
    weights: Sequence[float],
    config: ModelConfig,
) -> te.Tensor:
    """Each RoI moved by the deltas of its best class that is not the background."""
    count, k, j = rois.shape[0], te.reduce_axis((0, classes), "k"), te.reduce_axis((0, classes), "j")
    peak = te.compute((count,), lambda r: te.max(head[r, k + 1], k), "peak")
    best = te.compute(
        (count,), lambda r: te.min(tirx.Select(head[r, j + 1] >= peak[r], i64(j), i64(classes - 1)), j), "best"
    )

    def corner(r: Expr, column: Expr) -> Expr:
        first = classes + 1 + (0 if shared_box else 4 * best[r])
        roi, deltas = [rois[r, 1 + at] for at in range(4)], [head[r, first + at] for at in range(4)]
        return pick(column, [f32(0), *decoded(roi, deltas, weights, (width, height), config)[0]])

    return te.compute((count, 5), corner, "refined")


def merged_heads(*heads: te.Tensor, classes: int, probabilities: bool) -> Tiled:
    """The last head, with logits whose softmax is that of the heads' mean logits, or the mean of their softmaxes."""
    count = heads[-1].shape[0]

    def log_total(stage: int, head: te.Tensor) -> te.Tensor:
        k, n = te.reduce_axis((0, classes + 1), "k"), te.reduce_axis((0, classes + 1), "n")
        peak = te.compute((count,), lambda r: te.max(head[r, k], k), f"peak{stage}")
        total = te.compute((count,), lambda r: te.sum(tirx.exp(head[r, n] - peak[r]), n), f"total{stage}")
        return te.compute((count,), lambda r: peak[r] + tirx.log(total[r]), f"log_total{stage}")

    totals = [log_total(*each) for each in enumerate(heads)] if probabilities else []

    def column(r: Expr, c: Expr) -> Expr:
        terms = [tirx.exp(h[r, c] - t[r]) for h, t in zip(heads, totals, strict=False)] or [h[r, c] for h in heads]
        mean = functools.reduce(operator.add, terms) / float(len(heads))
        return tirx.if_then_else(c <= classes, tirx.log(mean) if probabilities else mean, heads[-1][r, c])

    # The last axis, of one element, keeps the condition out of vectors.
    shape = (count, heads[-1].shape[1])
    return Tiled(te.compute((*shape, 1), lambda r, c, _: placed(column(r, c), True, r, c), "merged"), shape)


def mean_masks(*maps: te.Tensor) -> te.Tensor:
    return te.compute(maps[0].shape, lambda d, y, x: sum(m[d, y, x] for m in maps) / float(len(maps)), "mean")
