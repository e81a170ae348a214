"""Runs a model over a large image tile by tile, and gives each object once."""

import dataclasses
import itertools
import math
from collections.abc import Callable

import numpy as np

from tvm_mrcnn.errors import InputError
from tvm_mrcnn.runtime.detections import Detections
from tvm_mrcnn.runtime.options import whole_number
from tvm_mrcnn.runtime.pictures import Picture, Reading
from tvm_mrcnn.runtime.tiling import matching, pieces

MIN_TILE, MAX_TILES = 32, 10**6
_STRIDE = 32  # of a backbone. Tiles that begin at its multiples see an object on the same grid of features


def detect(
    picture: Picture,
    detect: Callable[[np.ndarray], Detections],
    reading: Reading,
    *,
    tile: int,
    overlap: int | None = None,
    max_detections: int | None = None,
    progress: Callable[[int, int], object] | None = None,
) -> Detections:
    """`detect` runs one tile. `progress` gets the count of tiles that are done and of all, first with 0."""
    tile, overlap = checked(tile, overlap)
    with reading.open(picture) as raster:
        rows, columns = (spans(side, tile, overlap) for side in raster.shape)
        if (total := len(rows) * len(columns)) > MAX_TILES:
            raise InputError(
                f"That makes {total:,} tiles, and the limit is {MAX_TILES:,}. Use larger tiles or less overlap."
            )
        report = progress or (lambda done, total: None)
        report(0, total)
        tiles: list[list[pieces.Piece]] = []
        for region in itertools.product(rows, columns):
            found = detect(raster.read(*region))
            tiles.append(pieces.of_tile(found, len(tiles), region, raster.shape))
            report(len(tiles), total)
    objects = sorted(map(pieces.joined, matching.groups(tiles, rows, columns)), key=lambda piece: -piece.score)
    like = dataclasses.replace(found, picture_shape=raster.shape, reading=reading)
    return pieces.as_detections(objects[:max_detections], like)


def checked(tile: int, overlap: int | None) -> tuple[int, int]:
    """The overlap defaults to a quarter of the tile."""
    tile = whole_number("tile", tile, MIN_TILE)
    return tile, tile // 4 if overlap is None else whole_number("overlap", overlap, 0, 3 * tile // 4)


def spans(side: int, tile: int, overlap: int) -> list[slice]:
    """The fewest tiles of at most that size, made about equal, of which neighbours share exactly `overlap`."""
    if side <= tile:
        return [slice(0, side)]
    count = math.ceil((side - overlap) / (tile - overlap))
    step = min(tile - overlap, _STRIDE * math.ceil((side - overlap) / count / _STRIDE))
    return [slice(start, min(start + step + overlap, side)) for start in range(0, side - overlap, step)]
