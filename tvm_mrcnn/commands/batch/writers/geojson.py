"""A GeoJSON file per image, as QuPath and QGIS read it."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tvm_mrcnn.commands.batch.files import SIGNATURE
from tvm_mrcnn.commands.batch.inputs import Source
from tvm_mrcnn.commands.batch.pipeline import Frame
from tvm_mrcnn.commands.batch.replacement import replacing
from tvm_mrcnn.commands.batch.writers.base import Writer
from tvm_mrcnn.commands.batch.writers.georeference import PIXELS, Georeference, read_georeference
from tvm_mrcnn.runtime import Detections, drawing


class Features(Writer):
    def __init__(self, paths: Mapping[Path, Path], tolerance: float) -> None:
        self._paths, self._tolerance = paths, tolerance

    @staticmethod
    def suffix(source: Source) -> str:
        return ".frames" if source.is_video else ".geojson"

    def write(self, frame: Frame, found: Detections) -> None:
        path, place = self._paths[frame.source.path], PIXELS if frame.video else read_georeference(frame.source.path)
        head: dict[str, Any] = {"type": "FeatureCollection", "generator": SIGNATURE}
        if place.epsg:
            head["crs"] = {"type": "name", "properties": {"name": f"urn:ogc:def:crs:EPSG::{place.epsg}"}}
        with (
            replacing(path / f"{frame.video.index:06}.geojson" if frame.video else path) as partial,
            partial.open("w", encoding="ascii") as file,
        ):
            file.write(f'{json.dumps(head)[:-1]}, "features": [')
            for index, feature in enumerate(self._features(found, place)):
                file.write((",\n" if index else "\n") + json.dumps(feature, separators=(",", ":")))
            file.write("\n]}\n")

    def _features(self, found: Detections, place: Georeference) -> Iterator[dict[str, Any]]:
        for one in found:
            label, name = one.class_id.item(), one.class_name.item()
            measures = {"score": round(one.confidence.item(), 6), "area": one.area.item()}
            polygons = [
                [_ring(place.apply(ring), hole=index > 0) for index, ring in enumerate(part)]
                for part in self._parts(one)
            ]
            kind, coordinates = ("Polygon", polygons[0]) if len(polygons) == 1 else ("MultiPolygon", polygons)
            yield {
                "type": "Feature",
                "geometry": {"type": kind, "coordinates": coordinates},
                "properties": {
                    "class_id": label,
                    "class_name": name,
                    **measures,
                    # The same again, under the names that QuPath knows.
                    "objectType": "detection",
                    "classification": {"name": name, "color": drawing.colour(label)},
                    "measurements": measures,
                },
            }

    def _parts(self, one: Detections) -> list[list[np.ndarray]]:
        """The outlines of the mask, or else the box."""
        if one.box_masks and (parts := one.to_polygons(holes=True, tolerance=self._tolerance)[0]):
            return parts
        x1, y1, x2, y2 = one.xyxy[0].astype(np.float64).round(2) + np.array([0, 0, 1, 1]) * one.inclusive_boxes
        x2, y2 = max(x2, x1 + 0.01), max(y2, y1 + 0.01)  # a polygon without area is not valid
        return [[np.array([(x1, y1), (x2, y1), (x2, y2), (x1, y2)])]]


def _ring(points: np.ndarray, hole: bool) -> list[list[float]]:
    """Closed, and wound as GeoJSON asks: an outline counter-clockwise, a hole clockwise."""
    x, y = (points - points[0]).T
    clockwise = x[:-1] @ y[1:] < x[1:] @ y[:-1]
    return np.vstack([points, points[:1]])[:: 1 if clockwise == hole else -1].tolist()
