"""RoIAlign (He et al. 2017) over a feature pyramid, and deformable RoI pooling, which is RoIAlign with moved bins."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from tvm import te, tirx

from tvm_mrcnn.ops.coding import narrowed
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
from tvm_mrcnn.ops.deform_sampling import interpolated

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

    @property
    def bins(self) -> int:
        return self.size[0] * self.size[1]

    @property
    def stored_offsets(self) -> int:
        return round_up(2 * self.bins, CHANNEL_MULTIPLE)


class Neighbour(NamedTuple):
    """One of the four cells around a sample. Pairs are (y, x)."""

    row: Expr  # of the map; always within it
    weight: Expr
    exact: list[Expr]  # the sample's position, before it is clamped into the map
    cell: list[Expr]
    inside: Expr  # whether the sample counts


class Samples:
    """Where the bins of some RoIs are sampled. A bin is (RoI, y, x), and sample (i, j) is in its row i.

    Stages: per RoI `span`, with `level` if there are several; per bin `start`, with `first` and `count` if adaptive.
    """

    def __init__(
        self,
        op: RoiPool,
        rois: te.Tensor,
        offsets: te.Tensor | None,
        images: Expr,
        sides: Sequence[tuple[Expr, Expr]],
        named: Callable[[str, Expr], Expr] = lambda _, value: value,
    ) -> None:
        self._op, self._rois, self._offsets, self._images = op, rois, offsets, images
        self.grid = grid = (rois.shape[0], *op.size)
        self.level = level = te.compute(grid[:1], lambda r: op.levels.of(rois, r), "level")
        self._span = te.compute(
            (grid[0], 2, 4), lambda r, a, field: pick(field, _span(op, rois, r, a, level[r], sides)), "span"
        )
        self._start = te.compute((*grid, 2), self._bin_start, "start")
        self._first = self._count = None
        self.most: Sequence[Expr] = (op.sampling_ratio,) * 2
        if op.sampling_ratio <= 0:
            # Samples lie over half a cell apart, so only so many of a bin's can be on the map, however large it is.
            self.most = [named("samples", 2 * sum(pair[axis] for pair in sides) + 12) for axis in (0, 1)]
            self._first, self._count = _samples_near_map(self._start, self._span, self._bin_size, self.most)

    def length(self, r: Expr, axis: Expr) -> Expr:
        return self._span[r, axis, _LENGTH]

    def per_bin(self, r: Expr) -> Expr:
        """What an average divides by: all the samples, those outside the map too."""
        return tirx.max(self._span[r, 0, _SAMPLES] * self._span[r, 1, _SAMPLES], 1.0)

    def exists(self, at: tuple, i: Expr, j: Expr) -> Expr:
        return True if self._count is None else tirx.all(i < self._count[(*at, 0)], j < self._count[(*at, 1)])

    def either(self, at: tuple, i: Expr, j: Expr, value: Expr, nothing: Expr) -> Expr:
        """`value`, or `nothing` beyond the bin's last sample."""
        return value if self._count is None else tirx.if_then_else(self.exists(at, i, j), value, nothing)

    def axes(self) -> list[tirx.IterVar]:
        return [te.reduce_axis((0, self.most[0]), "i"), te.reduce_axis((0, self.most[1]), "j")]

    def neighbour(self, at: tuple, i: Expr, j: Expr, corner: Expr) -> Neighbour:
        r, span, weight = at[0], self._span, f32(1)
        row, exacts, cells, insides = i64(clamp(self._rois[r, 0], 0, self._images - 1)), [], [], []
        for axis, (sample, far) in enumerate([(i, corner // 2), (j, corner % 2)]):
            index = f32(sample) if self._first is None else f32(sample) + self._first[(*at, axis)]
            exact = self._start[(*at, axis)] + (index + 0.5) * self._bin_size(r, axis) / span[r, axis, _SAMPLES]
            side = span[r, axis, _SIDE]
            within = clamp(exact, 0, side - 1.0)
            near, inside = tirx.floor(within), tirx.all(exact >= -1.0, exact <= side)
            share = tirx.Select(i64(far) == 1, within - near, 1.0 - (within - near))
            weight *= tirx.Select(inside, share, f32(0))
            cell = tirx.min(i64(near) + far, i64(side) - 1)
            row = row * i64(side) + cell
            exacts.append(exact)
            cells.append(f32(cell))
            insides.append(inside)
        return Neighbour(row, weight, exacts, cells, tirx.all(*insides))

    def table(self, name: str, value: Callable[[Neighbour], Expr]) -> te.Tensor:
        """A stage with a value for each neighbour of each sample."""
        shape = (*self.grid, *self.most, 4)
        return te.compute(shape, lambda r, y, x, i, j, n: value(self.neighbour((r, y, x), i, j, n)), name)

    def corners(self) -> tuple[te.Tensor, te.Tensor]:
        return self.table("corner_row", lambda n: n.row), self.table("corner_weight", lambda n: n.weight)

    def pooled(self, channels: Expr, sample: Callable[[tuple, Expr, Expr, Expr], Expr]) -> te.Tensor:
        """The stage `pooled`: the sum or the maximum of `sample(bin, i, j, channel)` over each bin."""
        i, j = self.axes()
        reduce, nothing = (te.sum, f32(0)) if self._op.mode == "avg" else (te.max, tirx.min_value("float32"))

        def pool(r: Expr, y: Expr, x: Expr, c: Expr) -> Expr:
            return reduce(self.either((r, y, x), i, j, sample((r, y, x), i, j, c), nothing), axis=[i, j])

        return te.compute((*self.grid, channels), pool, "pooled")

    def _bin_size(self, r: Expr, axis: Expr) -> Expr:
        return self.length(r, axis) / pick(axis, [f32(side) for side in self._op.size])

    def _bin_start(self, r: Expr, y: Expr, x: Expr, axis: Expr) -> Expr:
        op, corner = self._op, self._span[r, axis, _START]
        if self._offsets is not None:
            corner += self.length(r, axis) * op.gamma * self._offsets[r, (1 - axis) * op.bins + y * op.size[1] + x]
        return corner + f32(pick(axis, [y, x])) * self._bin_size(r, axis)


def roi_pool(op: RoiPool) -> Compute:
    """Stages: those of `Samples`; `corner_row` and `corner_weight` per sample; `pooled` and `result`.

    Axis 0 is y and axis 1 is x.
    """
    derived, bins, channels = DerivedSizes(), op.bins, op.stored_channels
    maps = [matrix(f"map{level}", channels, op.dtype) for level in range(len(op.scales))]
    images, sides = size("images"), [(size(f"height{level}"), size(f"width{level}")) for level in range(len(maps))]
    rois = matrix("rois", 5)
    offsets = matrix("offsets", op.stored_offsets) if op.gamma is not None else None
    factors = matrix("factors", round_up(bins, CHANNEL_MULTIPLE)) if op.modulated else None
    samples = Samples(op, rois, offsets, images, sides, derived)
    rows, weights = samples.corners()

    def sample(at: tuple, i: Expr, j: Expr, c: Expr) -> Expr:
        return branch(samples.level[at[0]], [interpolated(source, rows, weights, (*at, i, j), c) for source in maps])

    pooled = samples.pooled(channels, sample)

    def finish(r: Expr, y: Expr, x: Expr, c: Expr) -> Expr:
        factor = f32(1) if factors is None else factors[r, y * op.size[1] + x]
        if op.mode == "avg":
            factor /= samples.per_bin(r)
        return placed(narrowed(pooled[r, y, x, c] * factor, op.dtype), True, r * bins + y * op.size[1] + x, c)

    inputs = [*maps, *(tensor for tensor in (rois, offsets, factors) if tensor is not None)]
    sizes = [images, *(side for pair in sides for side in pair)]
    result = te.compute(pooled.shape, finish, "result")
    return Compute(inputs, sizes, result, (rois.shape[0] * bins, channels), derived)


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
