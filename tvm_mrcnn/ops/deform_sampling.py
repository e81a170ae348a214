"""The sampling half of a deformable convolution (Dai et al. 2017; modulated: Zhu et al. 2019)."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from tvm import te, tirx

from tvm_mrcnn.ops.coding import narrowed, widened
from tvm_mrcnn.ops.compute import Expr, clamp, f32, i64, pick, unravel
from tvm_mrcnn.ops.window import Window


@dataclass(frozen=True)
class Deformation:
    """A row of offsets holds (dy, dx) for each group and tap, then the mask for each group and tap."""

    groups: int = 1
    mask: Literal["none", "factor", "logit"] = "logit"

    def channels(self, window: Window) -> int:
        return self.groups * window.taps * (2 if self.mask == "none" else 3)

    def group_of(self, channel: Expr, channels: int) -> Expr:
        """The channels that pad a map go with the last group."""
        return 0 if self.groups == 1 else tirx.min(channel // (channels // self.groups), self.groups - 1)


class Neighbour(NamedTuple):
    """One of the four pixels around a sample. Pairs are (y, x)."""

    row: Expr  # of the map; always within it
    mask: Expr
    shares: list[Expr]  # 0 for a pixel outside the map
    slopes: list[Expr]  # the shares' derivatives by the offsets

    @property
    def weight(self) -> Expr:
        return self.mask * self.shares[0] * self.shares[1]


@dataclass(frozen=True)
class Taps:
    """The displaced taps of a deformable convolution. A tap is (ky, kx, group), of the output pixel `pixel`."""

    offsets: te.Tensor
    window: Window
    deformation: Deformation
    extent: tuple[Expr, Expr]

    def index(self, ky: Expr, kx: Expr, group: Expr) -> Expr:
        return (group * self.window.kernel[0] + ky) * self.window.kernel[1] + kx

    def mask_column(self, tap: tuple) -> Expr:
        return 2 * self.deformation.groups * self.window.taps + self.index(*tap)

    def displaced(self, pixel: Expr, centre: Sequence[Expr], tap: tuple) -> list[Expr]:
        """Where a tap samples, held between -1 and the map's size: nothing at or beyond these has weight."""
        regular = [f32(self.window.tap(axis, centre[axis], tap[axis])) for axis in (0, 1)]
        column = 2 * self.index(*tap)
        return [clamp(regular[axis] + self.offsets[pixel, column + axis], -1, self.extent[axis]) for axis in (0, 1)]

    def neighbour(self, pixel: Expr, image: Expr, tap: tuple, displaced: Sequence[Expr], corner: Expr) -> Neighbour:
        row, mask, shares, slopes = image, f32(1), [], []
        if self.deformation.mask != "none":
            mask = self.offsets[pixel, self.mask_column(tap)]
            mask = tirx.sigmoid(mask) if self.deformation.mask == "logit" else mask
        for exact, side, far in zip(displaced, self.extent, (corner // 2, corner % 2), strict=True):
            near = tirx.floor(exact)
            coordinate = i64(near) + far
            inside = tirx.all(coordinate >= 0, coordinate < side)
            shares.append(tirx.Select(inside, tirx.Select(far == 1, exact - near, 1.0 - (exact - near)), f32(0)))
            slopes.append(tirx.Select(tirx.all(inside, exact > -1.0), f32(2 * far - 1), f32(0)))
            row = row * side + tirx.max(tirx.min(coordinate, side - 1), 0)
        return Neighbour(row, mask, shares, slopes)


class Band:
    """The taps of `pixels` output pixels from the `first` on. Stages: `position` per pixel and `displaced` per tap."""

    def __init__(self, taps: Taps, output_size: Sequence[Expr], first: Expr, pixels: Expr) -> None:
        self.taps, self.first, self.grid = taps, first, (pixels, *taps.window.kernel)
        self._position = te.compute((pixels, 3), lambda m, a: pick(a, unravel(first + m, *output_size)), "position")

        def displaced(m: Expr, ky: Expr, kx: Expr, g: Expr, axis: Expr) -> Expr:
            return pick(axis, taps.displaced(first + m, [self._position[m, 1], self._position[m, 2]], (ky, kx, g)))

        self._displaced = te.compute((*self.grid, taps.deformation.groups, 2), displaced, "displaced")

    def neighbour(self, m: Expr, ky: Expr, kx: Expr, g: Expr, corner: Expr) -> Neighbour:
        displaced = [self._displaced[m, ky, kx, g, axis].asobject() for axis in (0, 1)]
        return self.taps.neighbour(self.first + m, self._position[m, 0], (ky, kx, g), displaced, corner)

    def table(self, name: str, value: Callable[[Neighbour], Expr]) -> te.Tensor:
        """A stage with a value for each neighbour of each tap."""
        shape = (*self.grid, self.taps.deformation.groups, 4)
        return te.compute(shape, lambda m, ky, kx, g, n: value(self.neighbour(m, ky, kx, g, n)), name)

    def corners(self) -> tuple[te.Tensor, te.Tensor]:
        return self.table("corner_row", lambda n: n.row), self.table("corner_weight", lambda n: n.weight)


def interpolated(x: te.Tensor, rows: te.Tensor, weights: te.Tensor, sample: tuple, channel: Expr) -> Expr:
    """A channel of one sample, from the tables of its four neighbours."""
    terms = [widened(x[rows[(*sample, n)], channel]) * weights[(*sample, n)] for n in range(4)]
    return sum(terms[1:], terms[0])


def sampled_columns(
    x: te.Tensor,
    offsets: te.Tensor,
    channels: int,
    window: Window,
    deformation: Deformation,
    extent: tuple[Expr, Expr],
    grid: tuple,
    pixel: Callable,
    position: Callable,
) -> te.Tensor:
    """Bilinear samples under each output pixel's displaced window; a neighbour outside the map counts as 0.

    The stages `corner_row` and `corner_weight` hold a sample's four neighbours, which all channels of a group share.
    """
    taps = Taps(offsets, window, deformation, extent)

    def neighbour(at: tuple, tap: tuple, corner: Expr) -> Neighbour:
        image, *centre = position(*at)
        return taps.neighbour(pixel(*at), image, tap, taps.displaced(pixel(*at), centre, tap), corner)

    shape = (*grid, *window.kernel, deformation.groups, 4)
    rows = te.compute(shape, lambda b, t, r, ky, kx, g, n: neighbour((b, t, r), (ky, kx, g), n).row, "corner_row")
    weights = te.compute(
        shape, lambda b, t, r, ky, kx, g, n: neighbour((b, t, r), (ky, kx, g), n).weight, "corner_weight"
    )

    def sample(b: Expr, t: Expr, r: Expr, ky: Expr, kx: Expr, c: Expr) -> Expr:
        value = interpolated(x, rows, weights, (b, t, r, ky, kx, deformation.group_of(c, channels)), c)
        return narrowed(value, str(x.dtype))

    return te.compute((*grid, *window.kernel, x.shape[1]), sample, "columns")
