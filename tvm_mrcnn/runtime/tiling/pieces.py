"""What one tile saw of an object, and the object that several such pieces make."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tvm_mrcnn.runtime.detections import Detections
from tvm_mrcnn.runtime.masks import BoxMask

Region = tuple[slice, slice]  # rows and columns

# A model ends a cut object's box a little before the edge: by up to so many pixels, plus this share of its side.
SLACK, _RELATIVE_SLACK = 4, 0.06


@dataclass(frozen=True, eq=False)
class Piece:
    """In pixels of the whole image."""

    tile: int
    box: np.ndarray
    score: float
    class_id: int
    class_name: str
    mask: BoxMask | None
    keypoints: np.ndarray | None
    clearance: float  # see the function

    @property
    def cut(self) -> bool:
        return self.clearance < 0


def clearance(box: np.ndarray, region: Region, shape: Sequence[int]) -> float:
    """How far the box is from counting as cut by the region's edges. The image's own edges cut nothing."""
    x1, y1, x2, y2 = box.tolist()
    gaps = [np.inf]
    for span, start, stop, side in zip(region, (y1, x1), (y2, x2), shape, strict=True):
        slack = SLACK + _RELATIVE_SLACK * (stop - start)
        gaps += [start - span.start - slack] * (span.start > 0) + [span.stop - stop - slack] * (span.stop < side)
    return min(gaps)


def of_tile(found: Detections, tile: int, region: Region, shape: Sequence[int]) -> list[Piece]:
    y, x = (span.start for span in region)
    boxes = found.xyxy + np.array([x, y, x, y], np.float32)
    points = None if found.keypoints is None else found.keypoints + np.array([x, y, 0], np.float32)
    masks = [dataclasses.replace(mask, x=mask.x + x, y=mask.y + y) for mask in found.box_masks or ()]
    labels = zip(found.confidence.tolist(), found.class_id.tolist(), found.class_name.tolist(), strict=True)
    return [
        Piece(
            tile,
            box,
            *label,
            masks[row] if masks else None,
            None if points is None else points[row],
            clearance(box, region, shape),
        )
        for row, (box, label) in enumerate(zip(boxes, labels, strict=True))
    ]


def joined(group: Sequence[Piece]) -> Piece:
    """The best piece that shows the object whole. If none does, their union, with the best one's score and class."""
    whole = [piece for piece in group if not (piece.cut or any(_outgrows(other, piece) for other in group))]
    best = max(whole or group, key=lambda piece: (piece.score, piece.clearance))
    if whole or len(group) == 1:
        return best
    box, keypoints = enclosing(group), None
    if best.keypoints is not None:  # each from the piece that is surest of it
        points = np.array([piece.keypoints for piece in group])
        keypoints = points[points[..., 2].argmax(axis=0), np.arange(points.shape[1])]
    return dataclasses.replace(best, box=box, mask=best.mask and _joined_mask(group, box), keypoints=keypoints)


def enclosing(group: Sequence[Piece]) -> np.ndarray:
    corners = np.array([piece.box for piece in group])
    return np.hstack([corners[:, :2].min(axis=0), corners[:, 2:].max(axis=0)])


def _outgrows(cut: Piece, whole: Piece) -> bool:
    """Whether a surer view shows that the piece which seems whole is only a part."""
    larger, smaller = (np.prod(piece.box[2:] - piece.box[:2]) for piece in (cut, whole))
    return bool(cut.cut and cut.score > whole.score and larger > 1.2 * smaller)


def _joined_mask(group: Sequence[Piece], box: np.ndarray) -> BoxMask:
    masks = [piece.mask for piece in group if piece.mask]
    x, y = min(mask.x for mask in masks), min(mask.y for mask in masks)
    width, height = max(mask.x + mask.width for mask in masks) - x, max(mask.y + mask.height for mask in masks) - y
    bits = np.zeros((height, (width + 7) // 8), np.uint8)  # never unpacked: a road may cross the whole image
    probabilities = np.zeros_like(masks[0].probabilities)
    for piece, mask in zip(group, masks, strict=True):
        byte, bit = divmod(mask.x - x, 8)
        part = np.packbits(np.pad(mask.mask, ((0, 0), (bit, 0))), axis=1, bitorder="little")
        bits[mask.y - y :, byte:][: len(part), : part.shape[1]] |= part
        np.maximum(probabilities, _resampled(mask.probabilities, piece.box, box), out=probabilities)
    return BoxMask(x, y, width, height, bits, probabilities)


def _resampled(grid: np.ndarray, box: np.ndarray, larger: np.ndarray) -> np.ndarray:
    """A grid that spans `box`, as one of the same shape that spans `larger`."""
    indices = []
    for count, (start, stop), (first, last) in zip(
        grid.shape, (box[1::2], box[::2]), (larger[1::2], larger[::2]), strict=True
    ):
        centres = first + (np.arange(count) + 0.5) * (last - first) / count
        indices.append(np.floor((centres - start) * count / max(stop - start, 1e-3)).clip(-1, count).astype(int) + 1)
    return np.pad(grid, 1)[np.ix_(*indices)]


def as_detections(objects: Sequence[Piece], like: Detections) -> Detections:
    """`like` says whether there are masks and keypoints, also where nothing was found."""
    points = None
    if like.keypoints is not None:
        points = np.array([one.keypoints for one in objects], np.float32).reshape(
            len(objects), *like.keypoints.shape[1:]
        )
    return dataclasses.replace(
        like,
        xyxy=np.array([one.box for one in objects], np.float32).reshape(-1, 4),
        confidence=np.array([one.score for one in objects], np.float32),
        class_id=np.array([one.class_id for one in objects], np.int64),
        class_name=np.array([one.class_name for one in objects], np.str_),
        box_masks=None if like.box_masks is None else tuple(one.mask for one in objects if one.mask),
        keypoints=points,
    )
