"""RoIAlign (He et al. 2017) over a feature pyramid, and deformable RoI pooling, which is RoIAlign with moved bins."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from tvm import te, tirx

from tvm_mrcnn.ops.compute import (
    CHANNEL_MULTIPLE,
    Compute,
    DerivedSizes,
    Expr,
    branch,
    clamp,
    f32,
    i64,
    matrix,
    pick,
    placed,
    round_up,
    size,
)

# The fields of the stage `span`, for each RoI and axis, in cells of the RoI's level.
_START, _LENGTH, _SAMPLES, _SIDE = range(4)


@dataclass(frozen=True)
class Levels:
    """Which level of a pyramid an RoI reads: as many as the `bounds` that the root of its area reaches."""

    bounds: tuple[float, ...] = ()
    inclusive_boxes: bool = False

    def of(self, rois: te.Tensor, roi: Expr) -> Expr:
        width, height = (rois[roi, 3 + axis] - rois[roi, 1 + axis] + float(self.inclusive_boxes) for axis in (0, 1))
        return sum((i64(tirx.sqrt(width * height) >= bound) for bound in self.bounds), i64(0))


@dataclass(frozen=True)
class RoiPool:
    """Called with each level's map, the RoIs, offsets and modulation if any; then images and each level's H and W.

    An RoI is (image, x1, y1, x2, y2). The output is a batch of maps of `size`, one per RoI.
    """

    channels: int
    size: tuple[int, int]
    scales: tuple[float, ...] = (1.0,)
    sampling_ratio: int = 0  # samples per bin and axis; 0 or less takes ceil(bin size)
    # True: coordinate 0.5 is the centre of cell 0, so a box from 0 to 1 covers exactly that cell.
    # False: coordinate 0 is, and an RoI is widened to at least one cell.
    aligned: bool = True
    mode: Literal["avg", "max"] = "avg"
    levels: Levels = Levels()
    gamma: float | None = None  # given: a row of offsets per RoI, every bin's x and then y, in RoI sizes over gamma
    modulated: bool = False  # a row of factors per RoI, one per bin
    dtype: str = "float32"  # of the maps and the output

    @property
    def stored_channels(self) -> int:
        return round_up(self.channels, CHANNEL_MULTIPLE)


def roi_pool(op: RoiPool) -> Compute:
    """Stages: `level` and `span` per RoI; `start` per bin, with `first` and `count` if the sampling is adaptive;
    `corner_row` and `corner_weight` per sample; `pooled` and `result`. Axis 0 is y and axis 1 is x.
    """
    derived, bins, channels = DerivedSizes(), op.size[0] * op.size[1], op.stored_channels
    maps = [matrix(f"map{level}", channels, op.dtype) for level in range(len(op.scales))]
    images, sides = size("images"), [(size(f"height{level}"), size(f"width{level}")) for level in range(len(maps))]
    rois = matrix("rois", 5)
    offsets = matrix("offsets", round_up(2 * bins, CHANNEL_MULTIPLE)) if op.gamma is not None else None
    factors = matrix("factors", round_up(bins, CHANNEL_MULTIPLE)) if op.modulated else None
    grid = (rois.shape[0], *op.size)

    level = te.compute(grid[:1], lambda r: op.levels.of(rois, r), "level")
    span = te.compute((grid[0], 2, 4), lambda r, a, field: pick(field, _span(op, rois, r, a, level[r], sides)), "span")

    def bin_size(r: Expr, axis: Expr) -> Expr:
        return span[r, axis, _LENGTH] / pick(axis, [f32(side) for side in op.size])

    def bin_start(r: Expr, y: Expr, x: Expr, axis: Expr) -> Expr:
        corner = span[r, axis, _START]
        if offsets is not None:
            corner += span[r, axis, _LENGTH] * op.gamma * offsets[r, (1 - axis) * bins + y * op.size[1] + x]
        return corner + f32(pick(axis, [y, x])) * bin_size(r, axis)

    start = te.compute((*grid, 2), bin_start, "start")
    first = count = None
    most: Sequence[Expr] = (op.sampling_ratio,) * 2
    if op.sampling_ratio <= 0:
        # Samples lie more than half a cell apart, so only so many of a bin's can be on the map, however large it is.
        most = [derived("samples", 2 * sum(pair[axis] for pair in sides) + 12) for axis in (0, 1)]
        first, count = _samples_near_map(start, span, bin_size, most)

    def neighbour(at: tuple, samples: tuple, corner: Expr) -> tuple[Expr, Expr]:
        r, weight = at[0], f32(1)
        row = i64(clamp(rois[r, 0], 0, images - 1))
        for axis, far in enumerate([corner // 2, corner % 2]):
            index = f32(samples[axis]) if first is None else f32(samples[axis]) + first[(*at, axis)]
            exact = start[(*at, axis)] + (index + 0.5) * bin_size(r, axis) / span[r, axis, _SAMPLES]
            side = span[r, axis, _SIDE]
            within = clamp(exact, 0, side - 1.0)
            near = tirx.floor(within)
            share = tirx.Select(far == 1, within - near, 1.0 - (within - near))
            weight *= tirx.Select(tirx.all(exact >= -1.0, exact <= side), share, f32(0))
            row = row * i64(side) + tirx.min(i64(near) + far, i64(side) - 1)
        return row, weight

    shape = (*grid, *most, 4)
    rows = te.compute(shape, lambda r, y, x, i, j, n: neighbour((r, y, x), (i, j), n)[0], "corner_row")
    weights = te.compute(shape, lambda r, y, x, i, j, n: neighbour((r, y, x), (i, j), n)[1], "corner_weight")
    i, j = te.reduce_axis((0, most[0]), "i"), te.reduce_axis((0, most[1]), "j")

    def pool(r: Expr, y: Expr, x: Expr, c: Expr) -> Expr:
        def sample(source: te.Tensor) -> Expr:
            terms = [f32(source[rows[r, y, x, i, j, n], c]) * weights[r, y, x, i, j, n] for n in range(4)]
            return sum(terms[1:], terms[0])

        value = branch(level[r], [sample(source) for source in maps])
        if count is not None:
            nothing = f32(0) if op.mode == "avg" else tirx.min_value("float32")
            value = tirx.if_then_else(tirx.all(i < count[r, y, x, 0], j < count[r, y, x, 1]), value, nothing)
        return (te.sum if op.mode == "avg" else te.max)(value, axis=[i, j])

    pooled = te.compute((*grid, channels), pool, "pooled")

    def finish(r: Expr, y: Expr, x: Expr, c: Expr) -> Expr:
        factor = f32(1) if factors is None else factors[r, y * op.size[1] + x]
        if op.mode == "avg":
            factor /= tirx.max(span[r, 0, _SAMPLES] * span[r, 1, _SAMPLES], 1.0)
        return placed((pooled[r, y, x, c] * factor).astype(op.dtype), True, r * bins + y * op.size[1] + x, c)

    inputs = [*maps, *(tensor for tensor in (rois, offsets, factors) if tensor is not None)]
    sizes = [images, *(side for pair in sides for side in pair)]
    return Compute(inputs, sizes, te.compute(pooled.shape, finish, "result"), (grid[0] * bins, channels), derived)


def _span(op: RoiPool, rois: te.Tensor, r: Expr, axis: Expr, level: Expr, sides: Sequence[tuple]) -> list[Expr]:
    scale, shift = pick(level, [f32(scale) for scale in op.scales]), 0.5 * op.aligned
    start, end = (rois[r, column - axis] * scale - shift for column in (2, 4))
    length = end - start if op.aligned else tirx.max(end - start, 1.0)
    samples = f32(op.sampling_ratio)
    if op.sampling_ratio <= 0:
        samples = clamp(tirx.ceil(length / pick(axis, [f32(side) for side in op.size])), 0, 1e18)
    return [start, length, samples, f32(pick(level, [pick(axis, pair) for pair in sides]))]


def _samples_near_map(start: te.Tensor, span: te.Tensor, bin_size: Expr, most: Sequence[Expr]) -> list[te.Tensor]:
    """The run of a bin's samples that can be on the map, with one beyond each end: those compete in a maximum."""

    def sample_at(coordinate: Expr, r: Expr, y: Expr, x: Expr, axis: Expr) -> Expr:
        return tirx.floor((coordinate - start[r, y, x, axis]) / bin_size(r, axis) * span[r, axis, _SAMPLES])

    def first_sample(r: Expr, y: Expr, x: Expr, axis: Expr) -> Expr:
        return clamp(sample_at(f32(-1), r, y, x, axis) - 2.0, 0, tirx.max(span[r, axis, _SAMPLES] - 1.0, 0.0))

    first = te.compute(start.shape, first_sample, "first")

    def length(r: Expr, y: Expr, x: Expr, axis: Expr) -> Expr:
        end = tirx.max(sample_at(span[r, axis, _SIDE], r, y, x, axis) + 3.0, first[r, y, x, axis] + 1.0)
        return i64(clamp(tirx.min(end, span[r, axis, _SAMPLES]) - first[r, y, x, axis], 0, pick(axis, most)))

    return [first, te.compute(start.shape, length, "count")]
