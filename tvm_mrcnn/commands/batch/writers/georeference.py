"""Where a GeoTIFF's pixels lie on the map."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tvm_mrcnn.system.optional import require
from tvm_mrcnn.system.terminal import say

_TIFF_MAGIC = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_TAGS = {"orientation": 274, "scale": 33550, "ties": 33922, "matrix": 34264, "keys": 34735}
_MODEL_TYPE, _RASTER_TYPE, _GEOGRAPHIC_SYSTEM, _PROJECTED_SYSTEM = 1024, 1025, 2048, 3072
_GEOGRAPHIC, _PIXEL_IS_POINT, _USER_DEFINED = 2, 2, 32767


@dataclass(frozen=True)
class Georeference:
    affine: np.ndarray  # (2, 3), from x, y and 1, where the image's corner is at 0, 0
    epsg: int | None = None

    def apply(self, points: np.ndarray) -> np.ndarray:
        return points.astype(np.float64) @ self.affine[:, :2].T + self.affine[:, 2]


PIXELS = Georeference(np.eye(2, 3))


def read_georeference(path: Path) -> Georeference:
    """`PIXELS` for an image that is no GeoTIFF."""
    tags = _tags(path)
    if not tags.keys() & {"ties", "matrix"}:
        return PIXELS
    try:
        entries = tags.get("keys", np.empty(0))[4:].astype(np.int64).reshape(-1, 4).tolist()
        keys = {key: value for key, elsewhere, _, value in entries if not elsewhere}
        affine = _affine(tags)
    except ValueError as error:
        say(f"warning: The GeoJSON of {path} is in pixels, since {error}. gdalwarp makes a plain GeoTIFF of it.")
        return PIXELS
    if keys.get(_RASTER_TYPE) == _PIXEL_IS_POINT:  # the tags count from the first pixel's centre
        affine[:, 2] -= affine[:, :2].sum(axis=1) / 2
    code = keys.get(_GEOGRAPHIC_SYSTEM if keys.get(_MODEL_TYPE) == _GEOGRAPHIC else _PROJECTED_SYSTEM, 0)
    if 0 < code < _USER_DEFINED:
        return Georeference(affine, code)
    say(f"warning: The coordinate system of {path} has no EPSG code. In a GIS, assign the image's to its GeoJSON.")
    return Georeference(affine)


def _tags(path: Path) -> dict[str, Any]:
    if not path.is_file():
        return {}
    with path.open("rb") as file:
        if file.read(4) not in _TIFF_MAGIC:
            return {}
    with require("tifffile", "Reading a GeoTIFF's tags").TiffFile(path) as tiff:
        values = {name: tiff.pages[0].tags.valueof(code) for name, code in _TAGS.items()}
    return {name: np.ravel(value) for name, value in values.items() if value is not None}


def _affine(tags: dict[str, Any]) -> np.ndarray:
    if tags.get("orientation", [1])[0] != 1:
        raise ValueError("the image is stored turned or mirrored")
    if "scale" in tags and "ties" in tags:
        (width, height), (column, row, _, x, y) = tags["scale"][:2].astype(float), tags["ties"][:5].astype(float)
        affine = np.array([[width, 0, x - column * width], [0, -height, y + row * height]])
    elif "matrix" in tags:
        affine = tags["matrix"].astype(float).reshape(4, 4)[:2, [0, 1, 3]]
    else:
        raise ValueError("only control points tie the image to the map")
    if not np.isfinite(affine).all() or not np.linalg.det(affine[:, :2]):
        raise ValueError("the image's pixels have no size on the map")
    return affine
