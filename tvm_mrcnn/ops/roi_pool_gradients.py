"""The gradients of RoIAlign and deformable RoI pooling over one map, as mmcv defines them."""

from dataclasses import dataclass

from tvm import te, tirx

from tvm_mrcnn.ops.compute import CHANNEL_MULTIPLE, Compute, DerivedSizes, Expr, f32, i64, matrix, pick, placed, size
from tvm_mrcnn.ops.deform_sampling import interpolated
from tvm_mrcnn.ops.roi_pool import Neighbour, RoiPool, Samples

_RANKS = 1 << 32


@dataclass(frozen=True)
class PoolMapGradient:
    """Called with the output's gradient, the map in max mode, the RoIs and offsets if any; then images, H and W.

    It adds to its output, which is laid out like the map. Many elements of `result` go to one place.
    """

    forward: RoiPool


@dataclass(frozen=True)
class PoolOffsetGradient:
    """Called with the output's gradient, the map, the RoIs and offsets; then images, H and W.

    Its output is laid out like the offsets, with the padding left as it was.
    """

    forward: RoiPool


class _Arguments:
    def __init__(self, op: RoiPool) -> None:
        self.derived, self.sizes = DerivedSizes(), (size("images"), size("height"), size("width"))
        self.gradient, self.map = matrix("gradient", op.stored_channels), matrix("map", op.stored_channels)
        rois, offsets = matrix("rois", 5), None if op.gamma is None else matrix("offsets", op.stored_offsets)
        self.boxes = [rois] if offsets is None else [rois, offsets]
        self.samples = Samples(op, rois, offsets, self.sizes[0], [self.sizes[1:]], self.derived)


def map_gradient(op: RoiPool) -> Compute:
    """Stages: those of `Samples`; `winner` and its tables in max mode; `target_row`, `target_weight` and `result`."""
    given = _Arguments(op)
    samples, winner = given.samples, _winner(op, given) if op.mode == "max" else None

    def share(neighbour: Neighbour) -> Expr:
        if winner is None:
            return neighbour.weight
        return tirx.Select(neighbour.exact[0] > -1.0, neighbour.weight, f32(0))  # mmcv reads y = -1 as "no winner"

    rows, weights = samples.table("target_row", lambda n: n.row), samples.table("target_weight", share)

    def term(r: Expr, y: Expr, x: Expr, i: Expr, j: Expr, n: Expr, c: Expr) -> Expr:
        gradient, weight = given.gradient[r * op.bins + y * op.size[1] + x, c], weights[r, y, x, i, j, n]
        if winner is None:
            value = gradient * (weight / samples.per_bin(r))
        else:
            won = winner[r, y, x, c] & i64(_RANKS - 1) == _rank(samples, i, j)
            value = tirx.Select(won, gradient * weight, f32(0))
        return placed(value, samples.exists((r, y, x), i, j), rows[r, y, x, i, j, n], c)

    result = te.compute((*rows.shape, op.stored_channels), term, "result")
    inputs = [given.gradient, *([] if winner is None else [given.map]), *given.boxes]
    return Compute(inputs, given.sizes, result, (size("pixels"), op.stored_channels), given.derived)


def _rank(samples: Samples, i: Expr, j: Expr) -> Expr:
    """Higher for an earlier sample."""
    return i64(_RANKS - 1) - (i64(i) * samples.most[1] + i64(j))


def _winner(op: RoiPool, given: _Arguments) -> te.Tensor:
    """Each bin's largest sample above its rank, in one integer, so that a plain maximum finds the first of equals."""
    samples = given.samples
    (rows, weights), (i, j) = samples.corners(), samples.axes()

    def best(r: Expr, y: Expr, x: Expr, c: Expr) -> Expr:
        bits = tirx.reinterpret("int32", interpolated(given.map, rows, weights, (r, y, x, i, j), c))
        ordered = tirx.Select(bits < 0, 0 - (bits & 0x7FFFFFFF), bits)
        key = i64(ordered) * i64(_RANKS) + _rank(samples, i.var, j.var)
        return te.max(samples.either((r, y, x), i, j, key, tirx.min_value("int64")), axis=[i, j])

    return te.compute((*samples.grid, op.stored_channels), best, "winner")


def offset_gradient(op: RoiPool) -> Compute:
    """Stages: those of `Samples`; `corner_row` and `corner_slope` per sample; `lanes`, `total` and `result` per bin."""
    given = _Arguments(op)
    samples, width = given.samples, CHANNEL_MULTIPLE
    rows = samples.table("corner_row", lambda n: n.row)

    def slope(r: Expr, y: Expr, x: Expr, i: Expr, j: Expr, axis: Expr, corner: Expr) -> Expr:
        """mmcv weighs by the position before clamping, so at the map's edge this is not the true derivative."""
        near, far = samples.neighbour((r, y, x), i, j, 0), samples.neighbour((r, y, x), i, j, 3)
        ends = [corner // 2, corner % 2]
        shares = [tirx.Select(ends[a] == 1, near.exact[a] - near.cell[a], far.cell[a] - near.exact[a]) for a in (0, 1)]
        value = pick(axis, [f32(2 * ends[a] - 1) * shares[1 - a] for a in (0, 1)])
        return tirx.Select(near.inside, value, f32(0))

    slopes = te.compute((*samples.grid, *samples.most, 2, 4), slope, "corner_slope")
    (i, j), v = samples.axes(), te.reduce_axis((0, op.stored_channels // width), "v")

    def by_lane(r: Expr, y: Expr, x: Expr, axis: Expr, lane: Expr) -> Expr:
        c = v * width + lane
        terms = [given.map[rows[r, y, x, i, j, n], c] * slopes[r, y, x, i, j, axis, n] for n in range(4)]
        value = sum(terms[1:], terms[0]) * given.gradient[r * op.bins + y * op.size[1] + x, c]
        return te.sum(samples.either((r, y, x), i, j, value, f32(0)), axis=[i, j, v])

    lanes, lane = te.compute((*samples.grid, 2, width), by_lane, "lanes"), te.reduce_axis((0, width), "lane")
    total = te.compute((*samples.grid, 2), lambda r, y, x, a: te.sum(lanes[r, y, x, a, lane], lane), "total")

    def finish(r: Expr, y: Expr, x: Expr, axis: Expr) -> Expr:
        sums = total[r, y, x, axis]
        # An RoI of infinite size has no sample on the map, and must not turn that 0 into NaN.
        value = tirx.Select(sums == 0.0, f32(0), sums * op.gamma * samples.length(r, axis) / samples.per_bin(r))
        return placed(value, True, r, (1 - axis) * op.bins + y * op.size[1] + x)

    result, inputs = te.compute(total.shape, finish, "result"), [given.gradient, given.map, *given.boxes]
    return Compute(inputs, given.sizes, result, (samples.grid[0], op.stored_offsets), given.derived)
