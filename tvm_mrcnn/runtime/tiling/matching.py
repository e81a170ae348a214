"""Which pieces from neighbouring tiles show the same object.

Two tiles can only be compared where both looked, so pieces are compared inside their tiles' shared region alone. There
a fingertip agrees with the whole person, and two people who overlap do not agree.
"""

import bisect
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tvm_mrcnn.runtime.tiling.pieces import SLACK, Piece, Region, clearance, enclosing

_SAME = 0.4  # IoU in the shared region
_SAME_OF_ANOTHER_CLASS = 0.7
_PART = 0.8  # the share of a cut piece, in the shared region, that lies within another
_THIN = 4 * SLACK  # tiles that share fewer pixels are also compared by what faces each other at their seam


class _Link(NamedTuple):
    first: Piece
    second: Piece
    iou: float
    within: float  # the intersection over the smaller area


def groups(tiles: Sequence[Sequence[Piece]], rows: Sequence[slice], columns: Sequence[slice]) -> list[list[Piece]]:
    """The pieces of each object. `tiles` go row by row."""
    group_of = {piece: [piece] for piece in itertools.chain.from_iterable(tiles)}
    regions = list(itertools.product(rows, columns))
    links = [
        link for a, b in _neighbours(rows, columns) for link in _links(tiles[a], tiles[b], (regions[a], regions[b]))
    ]
    links.sort(key=lambda link: -link.iou * (link.first.score * link.second.score) ** 0.25)
    for accepts in (_same_object, _same_but_for_its_class, _arm_of_a_cut_object):
        for link in links:
            first, second = group_of[link.first], group_of[link.second]
            if first is not second and accepts(link, first, second):
                smaller, larger = sorted((first, second), key=len)
                larger += smaller
                group_of.update(dict.fromkeys(smaller, larger))
    distinct = (group for piece, group in group_of.items() if piece is group[0])
    return [group for group in distinct if not _is_scrap(group, rows, columns)]


def _same_object(link: _Link, first: list[Piece], second: list[Piece]) -> bool:
    return link.first.class_id == link.second.class_id and link.iou > _SAME and not _told_apart(first, second)


def _same_but_for_its_class(link: _Link, first: list[Piece], second: list[Piece]) -> bool:
    """Boxes alone say too little for that."""
    return link.first.mask is not None and link.iou > _SAME_OF_ANOTHER_CLASS and not _told_apart(first, second)


def _told_apart(first: list[Piece], second: list[Piece]) -> bool:
    return not {piece.tile for piece in first}.isdisjoint(piece.tile for piece in second)


def _arm_of_a_cut_object(link: _Link, first: list[Piece], second: list[Piece]) -> bool:
    """A bent object enters a tile more than once, and that tile takes its arms for objects of their own."""
    if link.first.class_id != link.second.class_id or link.within < _PART:
        return False
    if not all(piece.cut for piece in first + second):
        return False
    twins = ((a, b) for a in first for b in second if a.tile == b.tile)
    return all(_compared(a, b, _extent(a), None)[1] < 1 - _PART for a, b in twins)


def _is_scrap(group: list[Piece], rows: Sequence[slice], columns: Sequence[slice]) -> bool:
    """Whether only cut views found it, though some other tile had all of its place in view."""
    if not all(piece.cut for piece in group):
        return False
    box, shape, own = enclosing(group), (rows[-1].stop, columns[-1].stop), {piece.tile for piece in group}
    return any(
        row * len(columns) + column not in own and clearance(box, (rows[row], columns[column]), shape) >= 0
        for row in _meeting(rows, box[1], box[3])
        for column in _meeting(columns, box[0], box[2])
    )


def _meeting(spans: Sequence[slice], start: float, stop: float) -> range:
    """The spans that overlap or touch this one."""
    first = bisect.bisect_left(spans, start, key=lambda span: span.stop)
    return range(first, bisect.bisect_right(spans, stop, key=lambda span: span.start))


def _neighbours(rows: Sequence[slice], columns: Sequence[slice]) -> Iterator[tuple[int, int]]:
    down, across = ([_meeting(spans, span.start, span.stop) for span in spans] for spans in (rows, columns))
    for tile, near in enumerate(itertools.product(down, across)):
        for row, column in itertools.product(*near):
            other = row * len(columns) + column
            # Tiles that merely touch have a tile between them, unless there is no overlap at all.
            if other > tile and all(
                abs(a - b) < 2 or spans[min(a, b)].stop > spans[max(a, b)].start
                for spans, a, b in zip((rows, columns), divmod(tile, len(columns)), (row, column), strict=True)
            ):
                yield tile, other


def _links(first: Sequence[Piece], second: Sequence[Piece], regions: tuple[Region, Region]) -> list[_Link]:
    shared = [slice(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(*regions, strict=True)]
    links = list(_agreeing(first, second, (shared[0], shared[1]), None))
    axis = int(regions[0][0] == regions[1][0])  # across the seam, for tiles that lie side by side
    if shared[axis].stop - shared[axis].start < _THIN and regions[0][1 - axis] == regions[1][1 - axis]:
        shared[axis] = slice(shared[axis].start - SLACK, shared[axis].stop + SLACK)
        linked = {piece for link in links for piece in (link.first, link.second)}
        first, second = ([piece for piece in side if piece not in linked] for side in (first, second))
        facing = _agreeing(first, second, (shared[0], shared[1]), axis)
        links += (link for link in facing if link.first.class_id == link.second.class_id)
    return links


def _agreeing(first: Sequence[Piece], second: Sequence[Piece], shared: Region, flat: int | None) -> Iterator[_Link]:
    low, high = [span.start for span in shared[::-1]], [span.stop for span in shared[::-1]]
    a, b = (np.array([piece.box for piece in side]).reshape(-1, 2, 2).clip(low, high) for side in (first, second))
    inside_a, inside_b = (np.flatnonzero((side[:, 1] > side[:, 0]).all(axis=1)) for side in (a, b))
    a, b = a[inside_a, None], b[inside_b]
    meet = np.minimum(a[..., 1, :], b[..., 1, :]) > np.maximum(a[..., 0, :], b[..., 0, :])  # along x, and along y
    for i, j in np.argwhere(meet.all(axis=2) if flat is None else meet[..., flat]):
        one, other = first[inside_a[i]], second[inside_b[j]]
        iou, within = _compared(one, other, shared, flat)
        if iou > _SAME or within >= _PART:
            yield _Link(one, other, iou, within)


def _compared(first: Piece, second: Piece, region: Region, flat: int | None) -> tuple[float, float]:
    """IoU, and intersection over the smaller area, within the region, which is flattened along the axis `flat`."""
    extents = zip(region, _extent(first), _extent(second), strict=True)
    rows, columns = (
        slice(max(span.start, min(a.start, b.start)), min(span.stop, max(a.stop, b.stop))) for span, a, b in extents
    )
    one, other = (_pixels(piece, rows, columns) for piece in (first, second))
    if flat is not None:
        one, other = np.asarray(one.any(axis=flat)), np.asarray(other.any(axis=flat))
    areas, both = (np.count_nonzero(one), np.count_nonzero(other)), np.count_nonzero(one & other)
    return (both / (sum(areas) - both), both / min(areas)) if both else (0, 0)


def _extent(piece: Piece) -> Region:
    if piece.mask:
        return piece.mask.window
    x1, y1, x2, y2 = piece.box.tolist()
    return slice(int(y1), max(round(y2), int(y1) + 1)), slice(int(x1), max(round(x2), int(x1) + 1))


def _pixels(piece: Piece, rows: slice, columns: slice) -> np.ndarray:
    """Its mask in that region, or without one its box."""
    pixels = np.zeros((max(rows.stop - rows.start, 0), max(columns.stop - columns.start, 0)), np.bool_)
    down, across = _extent(piece)
    top, left = max(rows.start, down.start), max(columns.start, across.start)
    bottom, right = min(rows.stop, down.stop), min(columns.stop, across.stop)
    if top < bottom and left < right:
        part = pixels[top - rows.start : bottom - rows.start, left - columns.start : right - columns.start]
        if piece.mask is None:
            part[:] = True
        else:
            bits = piece.mask.bits[top - down.start : bottom - down.start]
            part[:] = np.unpackbits(bits, axis=1, bitorder="little")[:, left - across.start : right - across.start]
    return pixels
