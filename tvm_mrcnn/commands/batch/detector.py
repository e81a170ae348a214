"""A module together with a command's options."""

import argparse
import dataclasses
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tvm_mrcnn.coco.annotations import Annotations
from tvm_mrcnn.coco.categories import map_categories, trained_names
from tvm_mrcnn.commands.batch import options
from tvm_mrcnn.runtime import Detections, Module
from tvm_mrcnn.system.terminal import say


class Detector:
    """It checks the options at once, so that a bad one shows before any image is run."""

    def __init__(
        self,
        module: Module,
        args: argparse.Namespace,
        annotations: Annotations | None,
        classes: Sequence[str] | None = None,
        score_threshold: float | None = None,
    ) -> None:
        manifest = module._engine.manifest
        self.module, self.class_names = module, module.class_names
        self.category_ids: dict[int, int] | None = None
        if annotations:
            self.class_names, warned = trained_names(self.class_names, annotations, manifest.source)
            self.category_ids, notes = map_categories(self.class_names, annotations, manifest.source.get("family"))
            for note in (*warned, *notes):
                say(note)
        self._options: dict[str, Any] = {**options.call_options(args), "score_threshold": score_threshold}
        self._kept = options.class_ids(self.class_names, classes) if classes else None
        if self._kept and "classes" in manifest.inputs:  # an older artifact's are filtered after the limit
            self._options["classes"], self._kept = self._kept, None
        self._reading = module._check(**self._options).reading
        self.has_masks = module.has_masks and not args.no_masks
        self.max_pixels: int | None = args.max_pixels
        self._tiled = args.tile is not None

    def read(self, image: Path | np.ndarray) -> Path | np.ndarray:
        """What `detect` takes. For tiles that is the image as it is, since it is decoded region by region."""
        return image if self._tiled else self._reading.read(image)

    def detect(self, image: Path | np.ndarray, on_tile: Callable[[int, int], None]) -> Detections:
        if self._tiled:
            found = self.module(image, **self._options, progress=on_tile)
        else:
            rest: dict[str, Any] = {**self._options, "pixel_window": None}  # `read` has applied that
            found = self.module(image, **rest)
        if self._kept:
            found = found[np.isin(found.class_id, self._kept)]
        names = np.array([self.class_names[label] for label in found.class_id.tolist()], np.str_)
        return dataclasses.replace(found, class_name=names)
