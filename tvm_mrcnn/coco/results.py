"""Merges the results files of several `predict` runs."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tvm_mrcnn.coco.annotations import FAULTS, Annotations, describe, key, read_json, whole
from tvm_mrcnn.coco.masks import to_rle
from tvm_mrcnn.coco.truth import box_of, keypoints_of
from tvm_mrcnn.errors import InputError


def merge_results(paths: Sequence[Path], annotations: Annotations) -> list[dict[str, Any]]:
    """All rows. Raises if they do not carry the ids of `annotations`, or if two files hold the same image."""
    rows, owners = [], dict[str, int]()
    for index, path in enumerate(paths):
        content = read_json(path)
        if not isinstance(content, list):
            raise InputError(f"{path} is not a COCO results file, which is a list. `predict --json` writes one.")
        for number, row in enumerate(content, 1):
            try:
                rows.append(_checked(row, annotations))
            except FAULTS as error:
                raise InputError(
                    f"Row {number} of {path} {describe(error)}. "
                    f"Write the results with `predict --annotations {annotations.path}`."
                ) from None
            if (owner := owners.setdefault(picture := key(row["image_id"]), index)) != index:
                name = annotations.pictures[picture].file_name
                raise InputError(f"{paths[owner]} and {path} both hold {name}. Give each shard once.")
    return rows


def _checked(row: dict[str, Any], annotations: Annotations) -> dict[str, Any]:
    picture = annotations.pictures.get(key(row["image_id"]))
    if picture is None or row.get("file_name", picture.file_name) != picture.file_name:
        raise ValueError(f"image_id {row['image_id']} and its file_name are not those of the annotations")
    if (category := whole(row["category_id"])) not in annotations.categories:
        raise ValueError(f"the annotations have no category {category}")
    if not math.isfinite(score := float(row["score"])):
        raise ValueError("score takes a finite number")
    checked: dict[str, Any] = {"image_id": picture.id, "category_id": category, "score": score}
    checked["bbox"] = box_of(row["bbox"])
    if mask := row.get("segmentation"):
        height, width = picture.shape or (max(whole(side), 1) for side in mask["size"])
        if rle := to_rle(mask, (height, width)):
            checked["segmentation"] = rle
    if row.get("keypoints"):
        checked["keypoints"] = keypoints_of(row["keypoints"])
    return checked
