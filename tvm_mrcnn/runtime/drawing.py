"""Draws detections on an image."""

import collections
import colorsys
import contextlib
import functools
import itertools
import math
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from tvm_mrcnn.runtime.masks import BoxMask
from tvm_mrcnn.runtime.pictures import Raster

Colour = tuple[int, int, int]
Font = ImageFont.FreeTypeFont | ImageFont.ImageFont
Rectangle = tuple[float, float, float, float]

MAX_DRAWN_PIXELS = 2**27  # Pillow holds so many in 540 MB. A larger image is reduced by a whole factor

_OPACITY = 110  # of 255
# Pillow's own font has little beyond ASCII. These are tried, where installed, for names in other scripts.
_FALLBACK_FONTS = ("DejaVuSans.ttf", "NotoSans-Regular.ttf", "NotoSansCJK-Regular.ttc", "DroidSansFallbackFull.ttf")


def colour(index: int) -> Colour:
    """Hues a golden angle apart, so that any run of indices is spread around the wheel."""
    saturation, value = ((0.85, 1.0), (0.6, 1.0), (0.95, 0.75))[index // 5 % 3]
    red, green, blue = colorsys.hsv_to_rgb((0.55 + index * 0.381966) % 1, saturation, value)
    return round(255 * red), round(255 * green), round(255 * blue)


def draw(
    raster: Raster,
    xyxy: np.ndarray,
    labels: Sequence[str],
    masks: Sequence[BoxMask] | None,
    keypoints: np.ndarray | None,
) -> Image.Image:
    """Earlier detections are drawn over later ones, and labels over everything."""
    factor = math.ceil(math.sqrt(math.prod(raster.shape) / MAX_DRAWN_PIXELS))
    image = _reduced(raster, factor)
    for index, mask in reversed(list(enumerate(masks or ()))):
        rows = np.unpackbits(mask.bits[-mask.y % factor :: factor], axis=1, count=mask.width, bitorder="little")
        if (inside := rows[:, -mask.x % factor :: factor]).size:
            origin = -(-mask.x // factor), -(-mask.y // factor)
            image.paste(colour(index), origin, Image.fromarray(inside * np.uint8(_OPACITY)))
    boxes = [(min(x1, x2), min(y1, y2), max(x1, x2), max(y1, y2)) for x1, y1, x2, y2 in (xyxy / factor).tolist()]
    # Lines and labels grow with the image, until they would hide its objects.
    typical = np.median([math.sqrt((x2 - x1) * (y2 - y1)) for x1, y1, x2, y2 in boxes] or [0])
    pen, scale = ImageDraw.Draw(image), min(math.sqrt(image.width * image.height), max(10 * float(typical), 700))
    for index, box in reversed(list(enumerate(boxes))):
        pen.rectangle(box, outline=colour(index), width=max(1, round(scale / 350)))
        for x, y, _ in () if keypoints is None else (keypoints[index] / factor).tolist():
            radius = max(2, scale / 200)
            pen.ellipse((x - radius, y - radius, x + radius, y + radius), fill=colour(index), outline="white")
    _draw_labels(pen, image.size, boxes, labels, size=max(11, round(scale / 45)))
    return image


def _reduced(raster: Raster, factor: int) -> Image.Image:
    image = Image.new("RGB", (-(-raster.shape[1] // factor), -(-raster.shape[0] // factor)))
    for rows, columns in raster.blocks(factor):
        block = Image.fromarray(np.ascontiguousarray(raster.read(rows, columns)))
        image.paste(block.reduce(factor) if factor > 1 else block, (columns.start // factor, rows.start // factor))
    return image


def _draw_labels(
    pen: ImageDraw.ImageDraw, bounds: tuple[int, int], boxes: Sequence[Rectangle], labels: Sequence[str], size: int
) -> None:
    runs = [_runs(label, size) for label in labels]
    margin, places, taken = size // 5, list[Rectangle](), _Taken(8 * size)
    for box, label in zip(boxes, runs, strict=True):
        width = sum(font.getlength(text) for text, font in label)
        places.append(_place(box, width + 2 * margin, size + 2 * margin, bounds, taken))
        taken.add(places[-1])
    for index, place in reversed(list(enumerate(places))):
        red, green, blue = fill = colour(index)
        ink = "black" if 0.299 * red + 0.587 * green + 0.114 * blue > 125 else "white"
        pen.rectangle(place, fill=fill)
        x = place[0] + margin
        for text, font in runs[index]:
            pen.text((x, place[1] + size), text, fill=ink, font=font, anchor="ls")
            x += font.getlength(text)


def _runs(label: str, size: int) -> list[tuple[str, Font]]:
    """The label in pieces that each have a font. One for Chinese may have no digits."""
    text = " ".join(label.split())
    if text.isascii():
        return [(text, _font(size, None))]
    if name := _font_for(frozenset(text)):
        return [(text, _font(size, name))]
    groups = itertools.groupby(text, lambda letter: _font_for(frozenset(letter)))
    return [("".join(letters), _font(size, name)) for name, letters in groups]


class _Taken:
    """Rectangles by the cells of a grid, since a huge image has too many to compare each with all."""

    def __init__(self, cell: int) -> None:
        self._cell, self._cells = cell, collections.defaultdict[tuple[int, int], list[Rectangle]](list)

    def add(self, spot: Rectangle) -> None:
        for cell in self._touched(spot):
            cell.append(spot)

    def overlaps(self, spot: Rectangle) -> bool:
        near = itertools.chain.from_iterable(self._touched(spot))
        return any(spot[0] < x2 and x1 < spot[2] and spot[1] < y2 and y1 < spot[3] for x1, y1, x2, y2 in near)

    def _touched(self, spot: Rectangle) -> list[list[Rectangle]]:
        x1, y1, x2, y2 = (int(edge // self._cell) for edge in spot)
        return [self._cells[x, y] for x in range(x1, x2 + 1) for y in range(y1, y2 + 1)]


def _place(box: Rectangle, width: float, height: float, bounds: tuple[int, int], taken: _Taken) -> Rectangle:
    """The first free spot along the box's edges, kept inside the image; above the box if none is free."""
    x = max(0, min(box[0], bounds[0] - width))
    tops = (box[1] - height, box[1], box[1] + height, box[3] - height, box[3])
    spots = [(x, y, x + width, y + height) for y in (max(0, min(top, bounds[1] - height)) for top in tops)]
    for spot in spots:
        if not taken.overlaps(spot):
            return spot
    return spots[0]


@functools.lru_cache(maxsize=1024)
def _font_for(letters: frozenset[str]) -> str | None:
    for name in _FALLBACK_FONTS:
        with contextlib.suppress(OSError):
            font = ImageFont.truetype(name, 16)
            missing = bytes(font.getmask("\uffff"))
            if all(bytes(font.getmask(letter)) != missing for letter in letters - {" "}):
                return name
    return None


@functools.lru_cache(maxsize=32)
def _font(size: int, name: str | None) -> Font:
    return ImageFont.truetype(name, size) if name else ImageFont.load_default(size)
