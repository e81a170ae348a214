"""One detection's mask, no larger than its box, as run lengths and as outlines."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from tvm_mrcnn.system.optional import require

Part = list[np.ndarray]  # the outer ring, then the holes; the last point of a ring is not its first again
Point = tuple[float, float]

# A slit's sides, in pixels to the right of a column of pixel centres. It holds no centre, so filling gives the mask
# again, and float32 tells its sides apart up to x = 262144.
_SLIT = (1 / 32, 2 / 32)


@dataclass(frozen=True, eq=False)
class BoxMask:
    """A window of the image, outside which the mask is empty. It lies inside the image, and may have no area."""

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
        """Rows and columns, so that `image[m.window][m.mask]` are the object's pixels."""
        return slice(self.y, self.y + self.height), slice(self.x, self.x + self.width)

    @property
    def mask(self) -> np.ndarray:
        """bool (height, width), unpacked on each use."""
        return np.unpackbits(self.bits, axis=1, count=self.width, bitorder="little").view(np.bool_)

    @property
    def area(self) -> int:
        return int(np.count_nonzero(self.mask))

    @property
    def centroid(self) -> tuple[float, float] | None:
        """x and y of the mean of its pixels' centres, the image's first being at 0.5, 0.5. None if it is empty."""
        mask = self.mask
        columns, rows = np.count_nonzero(mask, axis=0), np.count_nonzero(mask, axis=1)
        if not (area := rows.sum()):
            return None
        x, y = (float(counts @ np.arange(len(counts)) / area) + 0.5 for counts in (columns, rows))
        return self.x + x, self.y + y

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
    """COCO's compressed run lengths of the mask in an image of that size, straight from the packed bits."""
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


def to_polygons(mask: BoxMask, holes: bool, tolerance: float) -> list[Part]:
    """The connected parts, in float32. Without `holes`, a slit opens each hole, so that a part is one ring."""
    if not mask.bits.size:
        return []
    inside = np.pad(mask.mask, 1)
    tracer = require("contourpy", "Tracing polygons").contour_generator(z=inside, fill_type="OuterOffset")
    parts = []
    # Every point lies halfway between the centres of a pixel inside and one outside, and is used once.
    for points, offsets in zip(*tracer.filled(0.5, 2), strict=True):
        rings = [np.round(2 * ring[:-1]) / 2 for ring in np.split(points, offsets[1:-1])]
        parts.append([_corners(ring) for ring in (rings if holes or len(rings) == 1 else [_slit(rings, inside)])])
    if tolerance and parts:
        parts = _simplified(parts, tolerance)
    origin = np.array(mask.origin) - 0.5  # grid point 1 is the centre of the window's first pixel
    return [[(ring + origin).astype(np.float32) for ring in part] for part in parts]


def _corners(ring: np.ndarray) -> np.ndarray:
    before, after = ring - np.roll(ring, 1, axis=0), np.roll(ring, -1, axis=0) - ring
    return ring[before[:, 0] * after[:, 1] != before[:, 1] * after[:, 0]]


def _slit(part: Part, inside: np.ndarray) -> np.ndarray:
    """One ring, by a slit from the top of each hole straight up to the next ring."""
    rings: list[list[Point]] = [list(map(tuple, ring.tolist())) for ring in part]
    following = {ring[at - 1]: point for ring in rings for at, point in enumerate(ring)}
    right_edges = {min(edge): edge for edge in following.items() if edge[0][0] != edge[1][0] and min(edge)[0] % 1 == 0}

    def opened(point: Point) -> list[Point]:
        """Take the slit's width out of the edge to the right of `point`. The gap's ends, in the ring's direction."""
        (x1, y1), (x2, y2) = start, end = right_edges[point]
        columns = sorted((point[0] + side for side in _SLIT), reverse=x2 < x1)
        gap = [(x, y1 + (x - x1) * (y2 - y1) / (x2 - x1)) for x in columns]
        following[start], following[gap[1]] = gap[0], end
        return gap

    for hole in rings[1:]:
        x, y = min(hole, key=lambda point: point[1])
        run = int(inside[int(y) :: -1, int(x)].argmin())
        lower, upper = opened((x, y)), opened((x, y - run))
        following[lower[0]], following[upper[0]] = upper[1], lower[1]
    outline = [rings[0][0]]
    while following[outline[-1]] != outline[0]:
        outline.append(following[outline[-1]])
    return np.array(outline)


def _simplified(parts: list[Part], tolerance: float) -> list[Part]:
    shapely = require("shapely", "Simplifying polygons")
    whole = shapely.MultiPolygon([(outer, holes) for outer, *holes in parts])
    while tolerance > 0.05:  # GEOS keeps rings from crossing, but can leave a small one on the wrong side of another
        simple = whole.simplify(tolerance, preserve_topology=True)
        if simple.is_valid:
            rings = ([polygon.exterior, *polygon.interiors] for polygon in shapely.get_parts(simple))
            return [[shapely.get_coordinates(ring)[:-1] for ring in part] for part in rings]
        tolerance /= 2
    return parts
