"""Checks masks before pycocotools sees them. Its C code trusts its input, and hangs or crashes on a bad one."""

from typing import Any

import numpy as np

from tvm_mrcnn.coco.annotations import whole
from tvm_mrcnn.system.optional import require

MAX_PIXELS = 2**31 - 1  # pycocotools numbers an image's pixels with C ints
MAX_OUTLINE = 2_000_000  # pixels; it takes 80 bytes for each
_MARGIN = 10_000  # pixels; tools let a polygon reach past the image, and cropping a data set leaves such points

Rle = dict[str, Any]
Shape = tuple[int, int]


def to_rle(segmentation: Any, shape: Shape) -> Rle | None:
    """Polygons or either kind of RLE as compressed RLE, or None if there is no mask. Raises ValueError."""
    if not segmentation:
        return None
    height, width = shape
    if height * width > MAX_PIXELS:
        raise ValueError(f"masks are scored in images of up to {MAX_PIXELS:,} pixels, and its own is {width}x{height}")
    if not isinstance(segmentation, dict):
        return _filled(segmentation if isinstance(segmentation[0], list) else [segmentation], shape)
    if [whole(side) for side in segmentation["size"]] != [height, width]:
        raise ValueError(f"its mask has the size {segmentation['size']}, and its image {[height, width]}")
    counts = segmentation["counts"]
    runs = _decompressed(counts) if isinstance(counts, str) else [whole(run) for run in counts]
    if sum(runs) != height * width or min(runs) < 0:
        doubled = isinstance(counts, str) and "\\\\" in counts
        cause = "its backslashes may have been doubled" if doubled else "it may be cut off" if runs else "it is empty"
        raise ValueError(f"the RLE of its mask does not add up to its image: {cause}")
    if isinstance(counts, str):
        return {"size": [height, width], "counts": counts}
    return _library().frPyObjects({"size": [height, width], "counts": runs}, height, width)


def box_rle(box: list[float], shape: Shape) -> Rle | None:
    x1, x2 = np.clip([box[0], box[0] + box[2]], 0, shape[1])
    y1, y2 = np.clip([box[1], box[1] + box[3]], 0, shape[0])
    return to_rle([x1, y1, x1, y2, x2, y2, x2, y1], shape)


def _filled(parts: list[Any], shape: Shape) -> Rle | None:
    numbers = [np.asarray(part, np.float64).ravel() for part in parts]
    # pycocotools takes four numbers for a box, and fails on fewer.
    polygons = [part[: len(part) // 2 * 2].reshape(-1, 2) for part in numbers if len(part) >= 6]
    for points in polygons:
        if not np.all((points >= -_MARGIN) & (points <= np.add(shape[::-1], _MARGIN))):
            raise ValueError(f"its polygon has a point that is not within {_MARGIN:,} pixels of its image")
    if sum(np.abs(points - np.roll(points, 1, axis=0)).max(axis=1).sum() for points in polygons) > MAX_OUTLINE:
        raise ValueError(f"its outline is longer than {MAX_OUTLINE:,} pixels; give the mask as RLE")
    library = _library()
    return library.merge(library.frPyObjects([p.ravel().tolist() for p in polygons], *shape)) if polygons else None


def _decompressed(counts: str) -> list[int]:
    """Signed groups of 5 bits, lowest first. From the fourth on, a run is stored less the one two before it."""
    if counts.startswith(("b'", 'b"')):
        raise ValueError("the RLE of its mask is Python's b'...': write counts.decode(), not str(counts)")
    if not counts:
        return []
    codes = np.frombuffer(counts.encode("utf-8", "replace"), np.uint8).astype(np.int64) - 48
    ends = np.flatnonzero(codes < 32)
    lengths = np.diff(ends, prepend=-1)
    if not counts.isascii() or codes.min() < 0 or codes.max() > 63 or lengths.max(initial=0) > 7:
        raise ValueError("the counts of its mask are not COCO's compressed RLE")
    if codes[-1] >= 32:
        raise ValueError("the RLE of its mask is cut off")
    starts = ends + 1 - lengths
    runs = np.add.reduceat((codes & 31) << 5 * (np.arange(len(codes)) - starts.repeat(lengths)), starts)
    runs -= (codes[ends] >> 4) << 5 * lengths
    runs[1::2], runs[2::2] = runs[1::2].cumsum(), runs[2::2].cumsum()
    return runs.tolist()


def _library() -> Any:
    return require("pycocotools.mask", "evaluate")
