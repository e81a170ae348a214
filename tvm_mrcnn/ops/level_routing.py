"""Sending each RoI through the layers of its own pyramid level, and collecting the results in the first order."""

from tvm import te, tirx

from tvm_mrcnn.ops.compute import Expr, branch, i64
from tvm_mrcnn.ops.roi_pool import Levels


def routes(rois: te.Tensor, *, levels: Levels) -> te.Tensor:
    """For each RoI, its level and how many before it share that level."""
    level = te.compute(rois.shape[:1], lambda r: levels.of(rois, r), "level")
    other = te.reduce_axis((0, rois.shape[0]), "other")
    rank = te.compute(level.shape, lambda r: te.sum(i64(tirx.all(other < r, level[other] == level[r])), other), "rank")
    return te.compute((rois.shape[0], 2), lambda r, field: tirx.Select(field == 0, level[r], rank[r]), "routes")


def count_on_level(route: te.Tensor, *, level: int) -> te.Tensor:
    r = te.reduce_axis((0, route.shape[0] + 1), "r")  # a sum over nothing would leave its result unset
    on_level = tirx.if_then_else(r < route.shape[0], i64(route[r, 0] == level), i64(0))
    return te.compute((1,), lambda _: te.sum(on_level, r), "count")


def rois_on_level(rois: te.Tensor, route: te.Tensor, count: Expr, *, level: int) -> te.Tensor:
    r = te.reduce_axis((0, route.shape[0]), "r")
    source = te.compute(
        (count,), lambda rank: te.sum(i64(tirx.all(route[r, 0] == level, route[r, 1] == rank)) * r, r), "source"
    )
    return te.compute((count, 5), lambda rank, column: rois[source[rank], column], "rois_on_level")


def merge_levels(route: te.Tensor, *parts: te.Tensor) -> te.Tensor:
    shape = (route.shape[0], parts[0].shape[1])
    return te.compute(shape, lambda r, c: branch(route[r, 0], [part[route[r, 1], c] for part in parts]), "merged")
