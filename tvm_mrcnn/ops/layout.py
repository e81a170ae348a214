"""Between (N, C, H, W) tensors and the matrices that kernels work on."""

from collections.abc import Sequence

from tvm import te, tirx

from tvm_mrcnn.ops.compute import CHANNEL_MULTIPLE, Expr, Tiled, f32, placed, round_up, unravel


def to_rows(*parts: te.Tensor) -> te.Tensor:
    """A row per pixel, with the parts' channels side by side."""
    images, _, height, width = parts[0].shape
    ends = _ends([int(part.shape[1]) for part in parts])

    def element(row: Expr, c: Expr) -> Expr:
        (image, y, x), value = unravel(row, height, width), f32(0)
        for part, start, end in reversed(list(zip(parts, ends, ends[1:], strict=False))):
            value = tirx.Select(c < end, part[image, tirx.max(tirx.min(c, end - 1) - start, 0), y, x], value)
        return value

    return te.compute((images * height * width, round_up(ends[-1], CHANNEL_MULTIPLE)), element, "rows")


def to_maps(rows: te.Tensor, images: Expr, height: Expr, width: Expr, *, channels: int) -> Tiled:
    def element(line: Expr, c: Expr, x: Expr) -> Expr:
        return placed(rows[line * width + x, c], True, tirx.truncdiv(line, height), c, tirx.truncmod(line, height), x)

    return Tiled(te.compute((images * height, channels, width), element, "maps"), (images, channels, height, width))


def offset_rows(offset: te.Tensor, *, size: tuple[int, int]) -> te.Tensor:
    """Deformable pooling's (R, 2, *size) as a row per RoI. Nothing reads the padding."""
    bins = size[0] * size[1]
    shape = (offset.shape[0], round_up(2 * bins, CHANNEL_MULTIPLE))
    return te.compute(shape, lambda r, k: offset[r, k // bins % 2, k % bins // size[1], k % size[1]], "offset_rows")


def padded(bias: te.Tensor) -> te.Tensor:
    count = int(bias.shape[0])
    shape = (round_up(count, CHANNEL_MULTIPLE),)
    return te.compute(shape, lambda k: tirx.Select(k < count, bias[tirx.min(k, count - 1)], f32(0)), "padded")


def roi_table(*boxes: te.Tensor) -> te.Tensor:
    """(R, 5) from the (L, 4) boxes of each image."""
    ends = _ends([part.shape[0] for part in boxes])

    def element(r: Expr, column: Expr) -> Expr:
        value = f32(0)
        for image, part in reversed(list(enumerate(boxes))):
            own = tirx.Select(column == 0, f32(image), part[r - ends[image], tirx.max(column - 1, 0)])
            value = tirx.if_then_else(r < ends[image + 1], own, value)
        return value

    return te.compute((ends[-1], 5), element, "roi_table")


def _ends(lengths: Sequence[Expr]) -> list[Expr]:
    return [sum(lengths[:count]) for count in range(len(lengths) + 1)]
