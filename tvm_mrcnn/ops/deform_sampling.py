"""The sampling half of a deformable convolution (Dai et al. 2017; modulated: Zhu et al. 2019)."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from tvm import te, tirx

from tvm_mrcnn.ops.compute import Expr, clamp, f32, i64
from tvm_mrcnn.ops.window import Window


@dataclass(frozen=True)
class Deformation:
    """A row of offsets holds (dy, dx) for each group and tap, then the mask for each group and tap."""

    groups: int = 1
    mask: Literal["none", "factor", "logit"] = "logit"

    def channels(self, window: Window) -> int:
        return self.groups * window.taps * (2 if self.mask == "none" else 3)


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
    height, width = extent

    def neighbour(at: tuple, ky: Expr, kx: Expr, group: Expr, corner: Expr) -> tuple[Expr, Expr]:
        image, *centre = position(*at)
        tap = (group * window.kernel[0] + ky) * window.kernel[1] + kx
        weight, coordinates = f32(1), []
        if deformation.mask != "none":
            weight = offsets[pixel(*at), 2 * deformation.groups * window.taps + tap]
            weight = tirx.sigmoid(weight) if deformation.mask == "logit" else weight
        for axis, (index, side, far) in enumerate([(ky, height, corner // 2), (kx, width, corner % 2)]):
            exact = f32(window.tap(axis, centre[axis], index)) + offsets[pixel(*at), 2 * tap + axis]
            exact = clamp(exact, -1, side)  # nothing at or beyond these has weight
            near = tirx.floor(exact)
            coordinate = i64(near) + far
            share = tirx.Select(far == 1, exact - near, 1.0 - (exact - near))
            weight *= tirx.Select(tirx.all(coordinate >= 0, coordinate < side), share, f32(0))
            coordinates.append(tirx.max(tirx.min(coordinate, side - 1), 0))
        return (image * height + coordinates[0]) * width + coordinates[1], weight

    shape = (*grid, *window.kernel, deformation.groups, 4)
    rows = te.compute(shape, lambda b, t, r, ky, kx, g, n: neighbour((b, t, r), ky, kx, g, n)[0], "corner_row")
    weights = te.compute(shape, lambda b, t, r, ky, kx, g, n: neighbour((b, t, r), ky, kx, g, n)[1], "corner_weight")

    def sample(b: Expr, t: Expr, r: Expr, ky: Expr, kx: Expr, c: Expr) -> Expr:
        group = (
            0 if deformation.groups == 1 else tirx.min(c // (channels // deformation.groups), deformation.groups - 1)
        )
        terms = [f32(x[rows[b, t, r, ky, kx, group, n], c]) * weights[b, t, r, ky, kx, group, n] for n in range(4)]
        return sum(terms[1:], terms[0]).astype(x.dtype)

    return te.compute((*grid, *window.kernel, x.shape[1]), sample, "columns")
