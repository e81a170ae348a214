"""One detection's mask, no larger than its box, and its COCO encodings."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from tvm_mrcnn.system.optional import require


@dataclass(frozen=True, eq=False)
class BoxMask:
    """A window of the picture, outside which the mask is empty. It lies inside the picture, and may have no area."""

    x: int
    y: int
    width: int
    height: int
    bits: np.ndarray  # uint8 (height, ceil(width / 8)), lowest bit first
    probabilities: np.ndarray  # float32 (m, m): the mask head's output, which spans the detection's box

    @property
    def origin(self) -> tuple[int, int]:
        """x and y of the window's top left pixel."""
        return self.x, self.y

    @property
    def window(self) -> tuple[slice, slice]:
        """Rows and columns, so that `picture[m.window][m.mask]` are the object's pixels."""
        return slice(self.y, self.y + self.height), slice(self.x, self.x + self.width)

    @property
    def mask(self) -> np.ndarray:
        """bool (height, width), unpacked on each use."""
        return np.unpackbits(self.bits, axis=1, count=self.width, bitorder="little").view(np.bool_)

    @property
    def area(self) -> int:
        return int(np.count_nonzero(self.mask))

    def __repr__(self) -> str:
        return f"BoxMask(x={self.x}, y={self.y}, width={self.width}, height={self.height})"


def split_masks(probabilities: np.ndarray, windows: np.ndarray, bits: np.ndarray) -> tuple[BoxMask, ...]:
    """Views of the three mask results of an artifact's `main`."""
    masks, start = [], 0
    for (x, y, width, height), head in zip(windows.tolist(), probabilities, strict=True):
        row = (width + 7) // 8
        masks.append(BoxMask(x, y, width, height, bits[start : start + height * row].reshape(height, row), head))
        start += height * row
    return tuple(masks)


def to_rle(mask: BoxMask, height: int, width: int) -> dict[str, Any]:
    """COCO's compressed run lengths of the mask in a picture of that size, straight from the packed bits."""
    padded = np.pad(mask.bits, ((1, 1), (0, 0)))
    changes = padded[1:] ^ padded[:-1]  # runs go down the columns
    rows, byte = np.nonzero(changes)
    which, bit = np.nonzero(np.unpackbits(changes[rows, byte][:, None], axis=1, bitorder="little"))
    edges, times = np.unique((mask.x + 8 * byte[which] + bit) * height + mask.y + rows[which], return_counts=True)
    # A run that leaves the bottom of one column and enters the top of the next is one run.
    edges = edges[(times == 1) & (edges < height * width)]
    return {"size": [height, width], "counts": _compressed(np.diff(edges, prepend=0, append=height * width))}


def _compressed(runs: np.ndarray) -> str:
    """From the fourth on, a run is stored less the one two before it: in signed groups of 5 bits, lowest first."""
    values = runs.astype(np.int64)
    values[3:] -= runs[1:-2]
    shifted = values[:, None] >> np.arange(0, 35, 5)
    more = (shifted >= 16) | (shifted < -16)
    used = np.pad(more[:, :-1], ((0, 0), (1, 0)), constant_values=True)
    return ((shifted & 31) + 32 * more + 48)[used].astype(np.uint8).tobytes().decode("ascii")


def to_polygons(mask: BoxMask) -> list[np.ndarray]:
    """A float32 (k, 2) outline of x and y for each connected part. A cut without width joins each hole to it."""
    contourpy = require("contourpy", "Tracing polygons")
    tracer = contourpy.contour_generator(z=np.pad(mask.mask, 1), fill_type="OuterOffset")
    polygons = []
    for points, offsets in zip(*tracer.filled(0.5, 2), strict=True):
        outline, *holes = (_corners(ring[:-1]) for ring in np.split(points, offsets[1:-1]))
        for hole in holes:
            at = int(np.abs(outline - hole[0]).sum(axis=1).argmin())
            outline = np.concatenate([outline[: at + 1], hole, hole[:1], outline[at:]])
        # Grid point 1 is the centre of the window's first pixel.
        polygons.append((outline + np.array([mask.x - 0.5, mask.y - 0.5])).astype(np.float32))
    return polygons


def _corners(ring: np.ndarray) -> np.ndarray:
    before, after = ring - np.roll(ring, 1, axis=0), np.roll(ring, -1, axis=0) - ring
    return ring[before[:, 0] * after[:, 1] != before[:, 1] * after[:, 0]]
