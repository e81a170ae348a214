"""COCO's average precision, by pycocotools."""

import contextlib
import io
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from tvm_mrcnn.coco.annotations import Annotations, key
from tvm_mrcnn.coco.truth import Row, read_truth, remarks
from tvm_mrcnn.errors import InputError
from tvm_mrcnn.system.optional import require

METRICS = ("AP", "AP50", "AP75", "APs", "APm", "APl", "AR1", "AR10", "AR100", "ARs", "ARm", "ARl")
_LIMITS = {"bbox": [1, 10, 100], "segm": [1, 10, 100], "keypoints": [20]}  # detections per image and class
_COCO_KEYPOINTS = 17


class Scorer:
    """Checks the labelled objects at once, so that a fault in them shows before any image is run."""

    def __init__(
        self, annotations: Annotations, max_detections: int | None = None, sigmas: Sequence[float] | None = None
    ) -> None:
        self._coco, self._cocoeval, self._rle = (
            require(f"pycocotools.{name}", "evaluate") for name in ("coco", "cocoeval", "mask")
        )
        self._annotations, self._limit, self._sigmas = annotations, max_detections or 0, sigmas
        # pycocotools wants ids of one type, and breaks ties between scores in their order.
        ordered = sorted(annotations.pictures, key=lambda name: (len(name) if name.isdecimal() else 0, name))
        self._numbers = {name: number for number, name in enumerate(ordered, 1)}
        self._truth = read_truth(annotations)
        self._keypoints = {len(row["keypoints"]) // 3 for row in self._truth if "keypoints" in row}
        if sigmas and self._keypoints != {len(sigmas)}:
            raise InputError(f"--keypoint-sigmas has {len(sigmas)} values, and {self._labelled_keypoints()}.")
        self.remarks = remarks(self._truth, max(self._limit, 100))
        self.unscored: list[str] = []  # why `score` gave no keypoint AP

    def score(self, rows: Sequence[Row], masks: bool, left_out: Collection[int | str] = ()) -> dict[str, Any]:
        """Box AP, and mask and keypoint AP where both sides have those. In points; None where nothing is labelled."""
        numbers = sorted(set(self._numbers.values()) - {self._numbers[key(image_id)] for image_id in left_out})
        found = [{**row, "iscrowd": 0} for row in rows]
        sized = [{**row, "area": row["bbox"][2] * row["bbox"][3]} for row in found]
        scores = {"box": self._evaluate("bbox", self._truth, sized, numbers)}
        if masks and any("segmentation" in row for row in self._truth):
            sized = [{**row, "area": float(self._rle.area(row["segmentation"]))} for row in found]
            scores["mask"] = self._evaluate("segm", list(map(_masked, self._truth)), sized, numbers)
        if count := self._scored_keypoints(found):
            spans = (np.ptp(np.reshape(row["keypoints"], (-1, 3))[:, :2], axis=0) for row in found)
            sized = [{**row, "area": float(span.prod())} for row, span in zip(found, spans, strict=True)]
            scores["keypoint"] = self._evaluate("keypoints", [_posed(r, count) for r in self._truth], sized, numbers)
        return scores

    def _scored_keypoints(self, found: list[Row]) -> int:
        """How many keypoints an object has, or 0 if they cannot be scored."""
        counts = {len(row.get("keypoints") or ()) // 3 for row in found}
        if not self._keypoints or not any(counts):
            return 0
        if len(counts | self._keypoints) > 1:
            self.unscored.append(f"No keypoint AP: results have {_either(counts)}, and {self._labelled_keypoints()}.")
        elif counts != {_COCO_KEYPOINTS} and not self._sigmas:
            self.unscored.append(f"No keypoint AP: COCO's sigmas are for {_COCO_KEYPOINTS}. Give --keypoint-sigmas.")
        else:
            return counts.pop()
        return 0

    def _labelled_keypoints(self) -> str:
        return f"the objects in {self._annotations.path} have {_either(self._keypoints or {0})} keypoints"

    def _evaluate(self, kind: str, truth: list[Row], found: list[Row], numbers: list[int]) -> dict[str, Any]:
        with contextlib.redirect_stdout(io.StringIO()):
            evaluation = self._cocoeval.COCOeval(self._indexed(truth), self._indexed(found), kind)
            params = evaluation.params
            params.imgIds = numbers
            params.maxDets = _LIMITS[kind] + [self._limit] * (self._limit > _LIMITS[kind][-1])
            if self._sigmas:
                params.kpt_oks_sigmas = np.array(self._sigmas)
            evaluation.evaluate()
            evaluation.accumulate()
        # Its own summary holds for the standard limits alone.
        precision = evaluation.eval["precision"][..., -1]  # IoU threshold, recall, class, area
        recall = evaluation.eval["recall"]  # IoU threshold, class, area, limit
        sizes = list(enumerate(name[0] for name in params.areaRngLbl))[1:]
        per_class = [
            {
                "category_id": int(category),
                "name": self._annotations.categories[category],
                "AP": _points(precision[:, :, index, 0]),
                "AP50": _points(precision[0, :, index, 0]),
            }
            for index, category in enumerate(params.catIds)
        ]
        return {
            "AP": _points(precision[..., 0]),
            "AP50": _points(precision[0, ..., 0]),
            "AP75": _points(precision[5, ..., 0]),
            **{f"AP{size}": _points(precision[..., index]) for index, size in sizes},
            **{f"AR{limit}": _points(recall[:, :, 0, index]) for index, limit in enumerate(params.maxDets)},
            **{f"AR{size}": _points(recall[:, :, index, -1]) for index, size in sizes},
            "per_class": per_class,
        }

    def _indexed(self, rows: list[Row]) -> Any:
        sizes = {self._numbers[name]: picture.shape or (0, 0) for name, picture in self._annotations.pictures.items()}
        coco = self._coco.COCO()
        coco.dataset = {
            "images": [{"id": number, "height": height, "width": width} for number, (height, width) in sizes.items()],
            "categories": [{"id": category} for category in self._annotations.categories],
            # From 1: pycocotools reads a match with id 0 as no match.
            "annotations": [
                {**row, "id": number, "image_id": self._numbers[key(row["image_id"])]}
                for number, row in enumerate(rows, 1)
            ],
        }
        coco.createIndex()
        return coco


def _masked(row: Row) -> Row:
    """An object with only a box becomes a crowd region: what is found in it counts neither for nor against."""
    return row if "segmentation" in row else {**row, "iscrowd": 1, "segmentation": row["region"]}


def _posed(row: Row, count: int) -> Row:
    points = row.get("keypoints", [0.0] * 3 * count)
    return {**row, "keypoints": points, "num_keypoints": sum(flag > 0 for flag in points[2::3])}


def _either(counts: set[int]) -> str:
    return " or ".join(map(str, sorted(counts)))


def _points(shares: np.ndarray) -> float | None:
    """-1 marks what has no labels."""
    known = shares[shares > -1]
    return 100 * float(known.mean()) if known.size else None
