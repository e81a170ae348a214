"""The labelled objects of an annotation file, checked and completed for scoring."""

import collections
import math
from typing import Any

from tvm_mrcnn.coco import masks
from tvm_mrcnn.coco.annotations import FAULTS, Annotations, describe, key, whole
from tvm_mrcnn.errors import InputError
from tvm_mrcnn.system.optional import require

Row = dict[str, Any]


def read_truth(annotations: Annotations) -> list[Row]:
    """A row per object, with the `key` of its image as `image_id`."""
    if not annotations.objects:
        raise InputError(f"{annotations.path} has no 'annotations' to score against.")
    any_mask = any(entry.get("segmentation") for entry in annotations.objects)
    rows = []
    for number, entry in enumerate(annotations.objects, 1):
        try:
            rows.append(_object(entry, annotations, any_mask))
        except FAULTS as error:
            name = f"with id {entry['id']}" if isinstance(entry.get("id"), int | str) else f"number {number}"
            raise InputError(f"The annotation {name} in {annotations.path} {describe(error)}.") from None
    if all(row["iscrowd"] for row in rows):
        raise InputError(
            f"Every object in {annotations.path} has iscrowd=1, and AP ignores crowds, so there is nothing to score. "
            "CVAT exports brush masks so. Set iscrowd to 0 where an annotation is a single object."
        )
    return rows


def remarks(truth: list[Row], limit: int) -> list[str]:
    """Sentences on what in the labels the scores will not reflect."""
    notes, single = [], [row for row in truth if not row["iscrowd"]]
    crowds = len(truth) - len(single)  # COCO itself has 1%
    if 10 * crowds > len(truth) or len({r["category_id"] for r in single}) < len({r["category_id"] for r in truth}):
        notes.append(f"{crowds} of {len(truth)} labelled objects have iscrowd=1. AP ignores them.")
    if 0 < (bare := sum("segmentation" not in row for row in truth)) < len(truth):
        notes.append(f"{bare} labelled object(s) have no mask. Mask AP ignores what is found in their boxes.")
    if (most := max(collections.Counter((row["image_id"], row["category_id"]) for row in single).values())) > limit:
        notes.append(
            f"An image has {most} labelled objects of one class, and only {limit} detections of a class count, "
            "so AP is too low. Raise --max-detections."
        )
    return notes


def numbers(values: Any, name: str) -> list[float]:
    if not isinstance(values, list) or not all(map(math.isfinite, found := [float(value) for value in values])):
        raise ValueError(f"{name} takes a list of finite numbers")
    return found


def box_of(values: Any) -> list[float]:
    if len(box := numbers(values, "bbox")) != 4:
        raise ValueError("bbox takes four numbers")
    return box


def keypoints_of(values: Any) -> list[float]:
    if len(points := numbers(values, "keypoints")) % 3:
        raise ValueError("keypoints takes three numbers for each point")
    return points


def _object(entry: Row, annotations: Annotations, any_mask: bool) -> Row:
    if (picture := annotations.pictures.get(key(entry["image_id"]))) is None:
        raise ValueError(f"no image has the id {entry['image_id']}")
    if (category := whole(entry["category_id"])) not in annotations.categories:
        raise ValueError(f"no category has the id {category}")
    if picture.shape is None:
        raise ValueError(f"its image, {picture.file_name}, has no width and height")
    rle, mask = require("pycocotools.mask", "evaluate"), masks.to_rle(entry.get("segmentation"), picture.shape)
    box = box_of(rle.toBbox(mask).tolist() if mask and not entry.get("bbox") else entry["bbox"])
    area = float(entry.get("area") or (rle.area(mask) if mask else box[2] * box[3]))
    row = {"image_id": key(picture.id), "category_id": category, "bbox": box, "area": area}
    row["iscrowd"] = int(whole(entry.get("iscrowd") or 0) != 0)
    if mask:
        row["segmentation"] = mask
    elif any_mask:
        row["region"] = masks.box_rle(box, picture.shape)
    if entry.get("keypoints"):
        row["keypoints"] = keypoints_of(entry["keypoints"])
    return row
