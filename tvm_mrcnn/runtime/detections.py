"""What a model found in one image."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal, overload

import numpy as np
from PIL import Image

from tvm_mrcnn.errors import Error, InputError
from tvm_mrcnn.runtime import drawing, masks
from tvm_mrcnn.runtime.masks import BoxMask
from tvm_mrcnn.runtime.pictures import Picture, Reading, as_array
from tvm_mrcnn.system.optional import require

_DENSE_BYTES = 2 * 10**9
_AS_USUAL = Reading()


@dataclass(frozen=True, eq=False, repr=False)
class Detections:
    """Parallel arrays, best detection first. Any index gives another `Detections`."""

    xyxy: np.ndarray  # float32 (n, 4), in pixels of the upright image
    confidence: np.ndarray  # float32 (n,)
    class_id: np.ndarray  # int64 (n,): the label that the source framework gives
    class_name: np.ndarray  # str (n,)
    picture_shape: tuple[int, int]  # height and width
    box_masks: tuple[BoxMask, ...] | None = None  # None without a mask head, or with masks turned off
    inclusive_boxes: bool = False  # x2 and y2 name the last pixel inside, as in the source framework
    keypoints: np.ndarray | None = None  # float32 (n, k, 3): x, y and score
    reading: Reading = _AS_USUAL  # how the image was read, which `draw` repeats

    def __post_init__(self) -> None:
        n = len(self.xyxy)
        shapes = [array.shape for array in (self.xyxy, self.confidence, self.class_id, self.class_name)]
        if shapes != [(n, 4), (n,), (n,), (n,)] or (self.box_masks is not None and len(self.box_masks) != n):
            raise InputError(f"Detections takes (n, 4) boxes, and n scores, ids, names and masks, not {shapes}.")
        if self.keypoints is not None and (self.keypoints.ndim != 3 or self.keypoints.shape[::2] != (n, 3)):
            raise InputError(f"{n} detections take keypoints ({n}, k, 3), not {self.keypoints.shape}.")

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
            keypoints=None if self.keypoints is None else self.keypoints[rows],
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

    @property
    def area(self) -> np.ndarray:
        """(n,): the int64 count of each mask's pixels. Without masks, each box's area in float64."""
        if self.box_masks is None:
            return self._xywh[:, 2:].prod(axis=1)
        return np.array([mask.area for mask in self.box_masks], np.int64)

    @property
    def centroid(self) -> np.ndarray:
        """float64 (n, 2): x and y of each mask's centre of mass, or of the box's centre where there is no mask."""
        centres = self._xywh[:, :2] + self._xywh[:, 2:] / 2
        for row, mask in enumerate(self.box_masks or ()):
            centres[row] = mask.centroid or centres[row]
        return centres

    @property
    def _xywh(self) -> np.ndarray:
        corners = self.xyxy.astype(np.float64)
        return np.hstack([corners[:, :2], corners[:, 2:] - corners[:, :2] + self.inclusive_boxes])

    def _masks_for(self, purpose: str) -> tuple[BoxMask, ...]:
        if self.box_masks is None:
            raise InputError(
                f"There are no masks, and so no {purpose}: the model has no mask head, or masks were turned off. "
                "Use xyxy."
            )
        return self.box_masks

    def to_label_image(self) -> np.ndarray:
        """uint16 (H, W), or uint32 past 65535 detections: 0, or the row from 1 of the first mask that covers it."""
        box_masks = self._masks_for("label image")
        labels = np.zeros(self.picture_shape, np.uint16 if len(self) <= 0xFFFF else np.uint32)
        for label, mask in reversed(list(enumerate(box_masks, 1))):
            labels[mask.window][mask.mask] = label
        return labels

    def to_coco(self, image_id: int | str = 0, category_ids: Mapping[int, int] | None = None) -> list[dict[str, Any]]:
        """Rows of a COCO results file, with masks as RLE. `category_ids` maps `class_id` to a data set's ids."""
        labels = self.class_id.tolist()
        if category_ids is not None and (unknown := set(labels) - set(category_ids)):
            raise InputError(f"category_ids has no entry for class {min(unknown)}. Add it, or filter that class out.")
        columns = (self.class_name, self._xywh, self.confidence, self.area)
        rows = [
            {
                "image_id": image_id.item() if hasattr(image_id, "item") else image_id,
                "category_id": label if category_ids is None else int(category_ids[label]),
                "class_name": name,
                "bbox": box,
                "score": score,
                "area": area,
            }
            for label, name, box, score, area in zip(labels, *(column.tolist() for column in columns), strict=True)
        ]
        for row, box_mask in zip(rows, self.box_masks or (), strict=False):
            row["segmentation"] = masks.to_rle(box_mask, *self.picture_shape)
        for row, points in zip(rows, () if self.keypoints is None else self.keypoints, strict=False):
            row["keypoints"] = points.ravel().tolist()
        return rows

    @overload
    def to_polygons(self, *, holes: Literal[False] = False, tolerance: float = 0) -> list[list[np.ndarray]]: ...

    @overload
    def to_polygons(self, *, holes: Literal[True], tolerance: float = 0) -> list[list[list[np.ndarray]]]: ...

    def to_polygons(self, *, holes: bool = False, tolerance: float = 0) -> list[Any]:
        """For each detection, a float32 (k, 2) outline of x and y per connected part of its mask.

        With `holes`, a part is a list of such rings: the outer one, then its holes. `tolerance` simplifies them by up
        to that many pixels. No ring crosses or touches itself or another.
        """
        if not 0 <= tolerance < np.inf:
            raise InputError(f"tolerance is a distance in pixels, 0 or more, not {tolerance}.")
        traced = (masks.to_polygons(mask, holes, tolerance) for mask in self._masks_for("outlines"))
        return [parts if holes else [outline for (outline,) in parts] for parts in traced]

    def to_torchvision(self) -> dict[str, Any]:
        """torchvision's dict of tensors. `masks` is bool (n, 1, H, W), so the usual `> 0.5` changes nothing."""
        torch = require("torch", "to_torchvision")
        arrays = {"boxes": self.xyxy, "labels": self.class_id, "scores": self.confidence}
        if self.mask is not None:
            arrays["masks"] = self.mask[:, None]
        if self.keypoints is not None:  # its third column is a visibility that is always 1
            arrays["keypoints"], arrays["keypoints_scores"] = self.keypoints.copy(), self.keypoints[..., 2].copy()
            arrays["keypoints"][..., 2] = 1
        return {name: torch.from_numpy(array) for name, array in arrays.items()}

    def to_supervision(self, *, compact: bool | None = None) -> Any:
        """A `supervision.Detections`, with the names in `data["class_name"]`.

        `compact` gives the masks as a `supervision.CompactMask`. By default it does where an array would pass 2 GB.
        """
        supervision = require("supervision", "to_supervision")
        if compact is None:
            compact = len(self) * self.picture_shape[0] * self.picture_shape[1] > _DENSE_BYTES
        return supervision.Detections(
            xyxy=self.xyxy,
            mask=self._compact_masks(supervision) if compact and self.box_masks is not None else self.mask,
            confidence=self.confidence,
            class_id=self.class_id,
            data={"class_name": self.class_name},
        )

    def _compact_masks(self, supervision: Any) -> Any:
        if not hasattr(getattr(supervision, "CompactMask", None), "from_crops"):
            raise Error("Compact masks need a newer supervision: `pip install -U supervision`. Or pass compact=False.")
        box_masks = self._masks_for("compact masks")
        # It takes no window without area.
        crops = [mask.mask if mask.bits.size else np.zeros((1, 1), np.bool_) for mask in box_masks]
        origins = np.array([mask.origin if mask.bits.size else (0, 0) for mask in box_masks], np.int32).reshape(-1, 2)
        try:
            return supervision.CompactMask.from_crops(crops, origins, self.picture_shape)
        except ValueError as error:
            raise InputError(f"supervision refuses these masks ({error}). Use box_masks or to_polygons().") from None

    def draw(self, picture: Picture, *, bgr: bool = False) -> Image.Image:
        """An RGB copy of the image with masks, boxes and labels, reduced if it is huge. A notebook shows it."""
        with dataclasses.replace(self.reading, bgr=bgr).open(picture, shown=True) as raster:
            if raster.shape != tuple(self.picture_shape):
                raise InputError(
                    f"These detections belong to an image of shape {self.picture_shape}, not {raster.shape}. "
                    "Draw on the image that the model saw."
                )
            labels = [f"{name} {score:.2f}" for name, score in zip(self.class_name, self.confidence, strict=True)]
            return drawing.draw(raster, self.xyxy, labels, self.box_masks, self.keypoints)
