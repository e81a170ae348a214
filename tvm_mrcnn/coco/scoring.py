"""COCO's average precision, by pycocotools."""

import contextlib
import io
import math
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from tvm_mrcnn.coco.annotations import Annotations, PictureEntry, describe, key, whole
from tvm_mrcnn.errors import InputError
from tvm_mrcnn.system.optional import require

METRICS = ("AP", "AP50", "AP75", "APs", "APm", "APl", "AR1", "AR10", "AR100", "ARs", "ARm", "ARl")

Row = dict[str, Any]


class Scorer:
    """Checks the labelled objects at once, so that a fault in them shows before any picture is run."""

    def __init__(self, annotations: Annotations) -> None:
        self._coco, self._cocoeval, self._rle = (
            require(f"pycocotools.{name}", "evaluate") for name in ("coco", "cocoeval", "mask")
        )
        self._annotations = annotations
        if not annotations.objects:
            raise InputError(f"{annotations.path} has no 'annotations' to score against.")
        # pycocotools wants ids of one type, and breaks ties between scores in their order.
        ordered = sorted(annotations.pictures, key=lambda name: (int(name) if name.isdecimal() else -1, name))
        self._numbers = {name: number for number, name in enumerate(ordered, 1)}
        self._truth = []
        for number, entry in enumerate(annotations.objects, 1):
            try:
                self._truth.append(self._object(entry))
            except (KeyError, TypeError, ValueError, OverflowError) as error:
                name = f"with id {entry['id']}" if "id" in entry else f"number {number}"
                raise InputError(f"The annotation {name} in {annotations.path} {describe(error)}.") from None
        self.without_mask = sum("segmentation" not in row for row in self._truth)

    def score(self, rows: Sequence[Row], masks: bool, left_out: Collection[int | str] = ()) -> dict[str, Any]:
        """Box AP, and mask AP if `masks` and any object has a mask. In points; None where nothing is labelled."""
        numbers = sorted(set(self._numbers.values()) - {self._numbers[key(image_id)] for image_id in left_out})
        found = [{**row, "image_id": self._numbers[key(row["image_id"])], "iscrowd": 0} for row in rows]
        sized = [{**row, "area": row["bbox"][2] * row["bbox"][3]} for row in found]
        scores = {"box": self._evaluate("bbox", self._truth, sized, numbers)}
        if masks and self.without_mask < len(self._truth):
            sized = [{**row, "area": float(self._rle.area(row["segmentation"]))} for row in found]
            scores["mask"] = self._evaluate("segm", [self._masked(row) for row in self._truth], sized, numbers)
        return scores

    def _object(self, entry: Row) -> Row:
        if (picture := self._annotations.pictures.get(key(entry["image_id"]))) is None:
            raise ValueError(f"no image has the id {entry['image_id']}")
        if (category := whole(entry["category_id"])) not in self._annotations.categories:
            raise ValueError(f"no category has the id {category}")
        if picture.shape is None:
            raise ValueError(f"its image, {picture.file_name}, has no width and height")
        mask = self._mask(entry.get("segmentation"), picture)
        box = [
            float(number) for number in (self._rle.toBbox(mask) if mask and not entry.get("bbox") else entry["bbox"])
        ]
        if len(box) != 4 or not all(map(math.isfinite, box)):
            raise ValueError("bbox takes four numbers")
        area = float(entry.get("area") or (self._rle.area(mask) if mask else box[2] * box[3]))
        row = {"image_id": self._numbers[key(picture.id)], "category_id": category, "bbox": box, "area": area}
        row |= {"iscrowd": whole(entry.get("iscrowd") or 0), "shape": picture.shape}
        return {**row, "segmentation": mask} if mask else row

    def _mask(self, segmentation: Any, picture: PictureEntry) -> Row | None:
        assert picture.shape
        height, width = picture.shape
        if isinstance(segmentation, dict):
            counts = segmentation["counts"]
            if [whole(side) for side in segmentation["size"]] != [height, width]:
                raise ValueError(f"its mask has the size {segmentation['size']}, and its image {[height, width]}")
            if isinstance(counts, str):
                return {"size": [height, width], "counts": counts}
            runs = [whole(run) for run in counts]
            if sum(runs) != height * width:
                raise ValueError("the runs of its mask do not add up to its image")
            return self._rle.frPyObjects({"size": [height, width], "counts": runs}, height, width)
        parts = segmentation or []
        parts = [parts] if parts and not isinstance(parts[0], list) else parts
        polygons = [np.asarray(part, np.float64).ravel() for part in parts]
        if not all(np.all(np.abs(polygon) < 1e7) for polygon in polygons):
            raise ValueError("its polygon has a point that is not in any picture")
        # pycocotools takes four numbers for a box, and fails on fewer.
        drawable = [polygon.tolist() for polygon in polygons if len(polygon) >= 6]
        return self._rle.merge(self._rle.frPyObjects(drawable, height, width)) if drawable else None

    def _masked(self, row: Row) -> Row:
        """An object with only a box becomes a crowd region: what is found in it counts neither for nor against."""
        if "segmentation" in row:
            return row
        return {**row, "iscrowd": 1, "segmentation": self._rle.frPyObjects(np.array([row["bbox"]]), *row["shape"])[0]}

    def _evaluate(self, kind: str, truth: list[Row], found: list[Row], numbers: list[int]) -> dict[str, Any]:
        with contextlib.redirect_stdout(io.StringIO()):
            evaluation = self._cocoeval.COCOeval(self._indexed(truth), self._indexed(found), kind)
            evaluation.params.imgIds = numbers
            evaluation.evaluate()
            evaluation.accumulate()
            evaluation.summarize()
        precision = evaluation.eval["precision"][..., 0, -1]  # IoU threshold, recall, class; any area, 100 detections
        per_class = [
            {
                "category_id": int(category),
                "name": self._annotations.categories[category],
                "AP": _points(precision[:, :, index].mean()),
                "AP50": _points(precision[0, :, index].mean()),
            }
            for index, category in enumerate(evaluation.params.catIds)
        ]
        return {**dict(zip(METRICS, map(_points, evaluation.stats), strict=True)), "per_class": per_class}

    def _indexed(self, rows: list[Row]) -> Any:
        sizes = {self._numbers[name]: picture.shape or (0, 0) for name, picture in self._annotations.pictures.items()}
        coco = self._coco.COCO()
        coco.dataset = {
            "images": [{"id": number, "height": height, "width": width} for number, (height, width) in sizes.items()],
            "categories": [{"id": category} for category in self._annotations.categories],
            # From 1: pycocotools reads a match with id 0 as no match.
            "annotations": [{**row, "id": number} for number, row in enumerate(rows, 1)],
        }
        coco.createIndex()
        return coco


def _points(share: float) -> float | None:
    return None if share < 0 else 100 * float(share)
