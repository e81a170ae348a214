"""A model as the compiler sees it, whichever framework trained it: typed parts, plain settings and canonical weights.

Each part's file gives the canonical names of its layers. Nothing outside this package reads meaning into them.
"""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tvm_mrcnn.config import ModelConfig
from tvm_mrcnn.spec.detector import Detector
from tvm_mrcnn.spec.layer import Shapes
from tvm_mrcnn.spec.parts import Backbone


@dataclass(frozen=True)
class ModelSpec:
    config: ModelConfig
    weights: Mapping[str, np.ndarray]  # finite and float32
    class_names: tuple[str, ...]  # without the background: class_id k is class_names[k - config.first_class_id]
    # For the manifest: "family", "weights" (a path or a published name), "config", and what else describes the origin.
    source: Mapping[str, Any] = field(default_factory=dict)
    assumed: tuple[str, ...] = ()  # sentences for `compile` to print: what no file stated
    warnings: tuple[str, ...] = ()
    imported_backbone: Backbone | None = None  # takes the place of the backbone and the neck, and has its own weights

    @functools.cached_property
    def detector(self) -> Detector:
        """It follows from the weights and the settings, so that a file of those two holds a whole model."""
        return Detector.found(Shapes.of(self.weights), self.config, self.imported_backbone)
