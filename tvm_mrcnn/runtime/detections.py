"""What a model found in one picture."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from tvm_mrcnn.errors import InputError
from tvm_mrcnn.runtime import drawing, masks
from tvm_mrcnn.runtime.masks import BoxMask
from tvm_mrcnn.runtime.pictures import Picture, as_array, read_picture
from tvm_mrcnn.system.optional import require


@dataclass(frozen=True, eq=False, repr=False)
class Detections:
    """Parallel arrays, best detection first. Any index gives another `Detections`."""

    xyxy: np.ndarray  # float32 (n, 4), in pixels of the upright picture
    confidence: np.ndarray  # float32 (n,)
    class_id: np.ndarray  # int64 (n,): the label that the source framework gives
    class_name: np.ndarray  # str (n,)
    picture_shape: tuple[int, int]  # height and width
    box_masks: tuple[BoxMask, ...] | None = None  # None from a model without a mask head
    inclusive_boxes: bool = False  # x2 and y2 name the last pixel inside, as in the source framework

    def __post_init__(self) -> None:
        n = len(self.xyxy)
        shapes = [array.shape for array in (self.xyxy, self.confidence, self.class_id, self.class_name)]
        if shapes != [(n, 4), (n,), (n,), (n,)] or (self.box_masks is not None and len(self.box_masks) != n):
            raise InputError(f"Detections takes (n, 4) boxes, and n scores, ids, names and masks, not {shapes}.")

    def __len__(self) -> int:
        return len(self.xyxy)

    def __getitem__(self, index: Any) -> "Detections":
        if hasattr(index, "__array__"):  # NumPy would take a tensor of one boolean for the number 0 or 1
            index = as_array(index)
        rows = np.atleast_1d(np.arange(len(self))[index])
        return dataclasses.replace(
            self,
            xyxy=self.xyxy[rows],
            confidence=self.confidence[rows],
            class_id=self.class_id[rows],
            class_name=self.class_name[rows],
            box_masks=None if self.box_masks is None else tuple(self.box_masks[row] for row in rows),
        )

    def __iter__(self) -> Iterator["Detections"]:
        return (self[row] for row in range(len(self)))

    def __repr__(self) -> str:
        names, counts = np.unique(self.class_name, return_counts=True)
        found = ", ".join(f"{count} {name}" for name, count in zip(names, counts, strict=True)) or "nothing"
        return f"<Detections in {self.picture_shape[1]}x{self.picture_shape[0]}: {found}>"

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "mask"}

    @functools.cached_property
    def mask(self) -> np.ndarray | None:
        """bool (n, H, W), built on first use. It takes a byte per pixel and detection, unlike `box_masks`."""
        if self.box_masks is None:
            return None
        full = np.zeros((len(self), *self.picture_shape), np.bool_)
        for plane, box_mask in zip(full, self.box_masks, strict=True):
            plane[box_mask.window] = box_mask.mask
        return full

    def to_coco(self, image_id: int | str = 0, category_ids: Mapping[int, int] | None = None) -> list[dict[str, Any]]:
        """Rows of a COCO results file, with masks as RLE. `category_ids` maps `class_id` to a data set's ids."""
        labels = self.class_id.tolist()
        if category_ids is not None and (unknown := set(labels) - set(category_ids)):
            raise InputError(f"category_ids has no entry for class {min(unknown)}. Add it, or filter that class out.")
        corners = self.xyxy.astype(np.float64)
        sized = np.hstack([corners[:, :2], corners[:, 2:] - corners[:, :2] + self.inclusive_boxes])
        rows = [
            {
                "image_id": image_id.item() if hasattr(image_id, "item") else image_id,
                "category_id": label if category_ids is None else int(category_ids[label]),
                "bbox": box,
                "score": score,
            }
            for label, box, score in zip(labels, sized.tolist(), self.confidence.tolist(), strict=True)
        ]
        for row, box_mask in zip(rows, self.box_masks or (), strict=False):
            row["segmentation"] = masks.to_rle(box_mask, *self.picture_shape)
        return rows

    def to_polygons(self) -> list[list[np.ndarray]]:
        """For each detection, a float32 (k, 2) outline of x and y per connected part of its mask."""
        if self.box_masks is None:
            raise InputError("This model has no mask head, so there are no outlines. Use xyxy.")
        return [masks.to_polygons(box_mask) for box_mask in self.box_masks]

    def to_torchvision(self) -> dict[str, Any]:
        """torchvision's dict of tensors. `masks` is bool (n, 1, H, W), so the usual `> 0.5` changes nothing."""
        torch = require("torch", "to_torchvision")
        arrays = {"boxes": self.xyxy, "labels": self.class_id, "scores": self.confidence}
        if self.mask is not None:
            arrays["masks"] = self.mask[:, None]
        return {name: torch.from_numpy(array) for name, array in arrays.items()}

    def to_supervision(self) -> Any:
        """A `supervision.Detections`, with the names in `data["class_name"]`."""
        return require("supervision", "to_supervision").Detections(
            xyxy=self.xyxy,
            mask=self.mask,
            confidence=self.confidence,
            class_id=self.class_id,
            data={"class_name": self.class_name},
        )

    def draw(self, picture: Picture, *, bgr: bool = False) -> Image.Image:
        """A copy of the picture with masks, boxes and labels, in RGB. A notebook shows it."""
        pixels = read_picture(picture, bgr=bgr)
        if pixels.shape[:2] != self.picture_shape:
            raise InputError(
                f"These detections belong to a picture of shape {self.picture_shape}, not {pixels.shape[:2]}. "
                "Draw on the picture that the model saw."
            )
        labels = [f"{name} {score:.2f}" for name, score in zip(self.class_name, self.confidence, strict=True)]
        return drawing.draw(pixels, self.xyxy, labels, self.box_masks)
