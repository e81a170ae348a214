"""A call's options: checked, completed from the artifact's settings, and turned into the inputs of its program."""

import math
import numbers
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from tvm_mrcnn.artifact import Manifest
from tvm_mrcnn.errors import ArtifactError, InputError, nearest_names
from tvm_mrcnn.runtime.gpu_images import GpuArray

INPUTS = ("picture", "thresholds", "classes", "limits", "score_threshold", "max_detections")
MAX_PROPOSALS = 100_000  # or the compiled number; each takes some 55 kB in an R50-FPN
MAX_SCALED_PIXELS = 2**26  # an R50-FPN needs over 10 GB for so many

Input = np.ndarray | GpuArray | tuple[int, ...]  # a tensor or a shape


@dataclass(frozen=True)
class Options:
    score_threshold: float
    max_detections: int
    masks: bool
    classes: tuple[bool, ...]  # whether each is wanted
    nms_threshold: float
    mask_threshold: float
    max_proposals: int
    scale: float | None
    own_scale: float  # the model's, if a factor is its size rule; else 0
    square: int  # the side of the one square that the model reads; else 0

    @classmethod
    def of(cls, manifest: Manifest, **given: Any) -> "Options":
        """`given` are a call's options. None, like a missing key, stands for the artifact's value."""
        compiled = {
            **{name: manifest.config[name] for name in (*_THRESHOLDS, "max_detections")},
            "max_proposals": manifest.config["rpn_post_nms_top_n"],
            "masks": True,
            "classes": None,
            "scale": None,
        }
        for name in given.keys() - compiled.keys():
            raise TypeError(f"There is no option {name!r}. {nearest_names(name, compiled)}")
        values = compiled | {name: value for name, value in given.items() if value is not None}
        proposals = whole_number(
            "max_proposals", values["max_proposals"], 1, max(MAX_PROPOSALS, compiled["max_proposals"])
        )
        if not isinstance(values["masks"], bool | np.bool_):
            raise InputError(f"masks must be True or False, not {values['masks']!r}.")
        options = cls(
            **{name: _fraction(name, values[name]) for name in _THRESHOLDS},
            # The workspace grows with this limit, and no image has more detections than candidates.
            max_detections=min(
                whole_number("max_detections", values["max_detections"], 1), proposals * len(manifest.class_names)
            ),
            masks=bool(values["masks"]) and manifest.has_masks,
            classes=_wanted(manifest, values["classes"]),
            max_proposals=proposals,
            scale=_scale(values["scale"]),
            own_scale=manifest.config.get("scale", 0),
            square=manifest.config["size_divisor"] if manifest.config.get("square_input") else 0,
        )
        for name, carrier, changed in (
            ("masks", "limits", options.masks != manifest.has_masks),
            ("classes", "classes", not all(options.classes)),
            ("nms_threshold", "thresholds", options.nms_threshold != compiled["nms_threshold"]),
            ("mask_threshold", "thresholds", options.mask_threshold != compiled["mask_threshold"]),
            ("max_proposals", "limits", proposals != compiled["max_proposals"]),
            ("scale or tile", "limits", options.scale is not None),
        ):
            if changed and carrier not in manifest.inputs:
                raise ArtifactError(f"This artifact was compiled before a call could set {name}. Recompile the model.")
        return options

    def inputs(self, height: int, width: int) -> dict[str, Input]:
        """Every input that a program may name, but for the image itself."""
        return {
            "thresholds": np.array([self.score_threshold, self.nms_threshold, self.mask_threshold], np.float32),
            "classes": np.array(self.classes, np.uint8),
            "limits": (self.max_detections, self.max_proposals, int(self.masks), *self._scaled(height, width)),
            "score_threshold": np.array([self.score_threshold], np.float32),
            "max_detections": (self.max_detections,),
        }

    def _scaled(self, height: int, width: int) -> tuple[int, int]:
        scale = self.scale or self.own_scale
        rows, columns = (max(math.floor(min(side * scale, 2**40) + 0.5), 1) for side in (height, width))
        if 0 < self.square < max(rows, columns):
            raise InputError(
                f"At scale {scale:g} the model would see {columns}x{rows} pixels, and it reads a square of "
                f"{self.square}. Lower the scale, or work in smaller tiles."
            )
        if rows * columns > MAX_SCALED_PIXELS:
            raise InputError(
                f"At scale {scale:g} the model would see {columns}x{rows} pixels at once, and the limit is "
                f"{MAX_SCALED_PIXELS:,}. Lower the scale, or work in tiles (tile=1024, --tile 1024)."
            )
        return (rows, columns) if self.scale else (0, 0)


_THRESHOLDS = ("score_threshold", "nms_threshold", "mask_threshold")


def whole_number(name: str, value: Any, least: int, most: float = math.inf) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not least <= int(value) <= most:
        bounds = f"of at least {least}" if most == math.inf else f"from {least} to {most}"
        raise InputError(f"{name} must be a whole number {bounds}, not {value!r}.")
    return int(value)


def _fraction(name: str, value: Any) -> float:
    if not isinstance(value, numbers.Real) or value < 0 or not value <= 1:
        raise InputError(f"The {name.replace('_', ' ')} must be a number from 0 to 1, not {value!r}.")
    return float(value)


def _scale(value: Any) -> float | None:
    if value is not None and (not isinstance(value, numbers.Real) or value <= 0 or not value < 2**40):
        raise InputError(f"scale must be a positive number, not {value!r}.")
    return None if value is None else float(value)


def _wanted(manifest: Manifest, classes: Any) -> tuple[bool, ...]:
    """A name stands for every class that has it."""
    names, first = manifest.class_names, manifest.config["first_class_id"]
    if classes is None:
        return (True,) * len(names)
    classes = classes.tolist() if hasattr(classes, "tolist") else classes
    rows: set[int] = set()
    for item in classes if isinstance(classes, Iterable) and not isinstance(classes, str | bytes) else [classes]:
        if isinstance(item, str):
            if item not in names:
                raise InputError(f"The model has no class {item!r}. {nearest_names(item, names)}")
            rows.update(row for row, name in enumerate(names) if name == item)
        else:
            rows.add(whole_number("A class that is not given by name", item, first, first + len(names) - 1) - first)
    return tuple(row in rows for row in range(len(names)))
