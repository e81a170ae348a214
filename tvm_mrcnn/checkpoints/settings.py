"""Gathers a ModelConfig from the user's overrides, a config file and defaults, and knows what nobody stated."""

import functools
import json
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from tvm_mrcnn.checkpoints.configs.values import Section, UnreadableError
from tvm_mrcnn.checkpoints.layers import Layers
from tvm_mrcnn.config import ModelConfig
from tvm_mrcnn.errors import CheckpointError, InputError
from tvm_mrcnn.spec.detector import Detector
from tvm_mrcnn.spec.parts import Backbone

# Settings that differ between models of one family, by the topic under which an assumption is reported.
_TOPICS = {
    "the image size": "min_size max_size",
    "the normalisation": "channel_order pixel_mean pixel_std",
    "the backbone": "bn_eps stride_in_1x1",
    "the anchors": "anchor_sizes aspect_ratios",
    "the proposals": "rpn_pre_nms_top_n rpn_post_nms_top_n rpn_nms_threshold",
    "the pooling": "box_sampling_ratio box_pool_aligned mask_pool_size mask_sampling_ratio mask_pool_aligned",
    "the cascade": "cascade_delta_weights",
    "the detections": "score_threshold nms_threshold max_detections",
}


class Settings:
    """What a family has found out about a model so far."""

    def __init__(
        self,
        layers: Layers,
        conventions: Mapping[str, Any],
        overrides: Mapping[str, Any],
        imported: Backbone | None = None,
    ) -> None:
        ModelConfig().replace(overrides)  # a mistake in these is the user's, not the file's
        self._layers, self.overrides = layers, dict(overrides)
        self._config = ModelConfig().replace(conventions)
        self._stated = set(overrides)
        self.imported = imported  # takes the place of the backbone and the neck, whose config is then not read
        self.class_names: dict[str, Any] = {}  # what may be names, by where it is, the most trusted first
        self.required_layers: set[str] = set()  # canonical layers that the weights must have
        self.anchors: np.ndarray | None = None  # those that the checkpoint stores
        self.anchor_centres: list[float] = [0.0]  # in pixels from where the family puts them; one, or one per level
        self.notes: list[str] = []
        self.warnings: list[str] = []

    @property
    def config(self) -> ModelConfig:
        return self._config.replace(self.overrides)

    @property
    def detector(self) -> Detector:
        """As the layers and the settings so far describe it."""
        return Detector.found(self._layers.shapes, self.config, self.imported)

    def is_stated(self, name: str) -> bool:
        return name in self._stated

    def assume(self, **values: Any) -> None:
        """Sets defaults."""
        self._config = self._config.replace({k: v for k, v in values.items() if not self.is_stated(k)})

    def read(self, name: str, value: Callable[[], Any]) -> None:
        """Sets a field from a file. `value` is not called if the field is overridden; None leaves the default."""
        if name in self.overrides:
            return
        try:
            found = value()
            if found is not None:
                self._config = self._config.replace({name: found})
                self._stated.add(name)
        except UnreadableError as error:
            raise CheckpointError(f"{error} Or give the value with --set {name}=VALUE.") from error
        except (InputError, TypeError, ValueError, LookupError, ArithmeticError) as error:
            raise CheckpointError(
                f"The config gives no usable {name}: {str(error).rstrip('.')}. Correct it, or use --set {name}=VALUE."
            ) from error

    def copy_from(self, section: Section, **keys: str) -> None:
        """Sets each field to the value under its key. Other spellings of a key follow it, after spaces."""
        for name, key in keys.items():
            self.read(name, functools.partial(section.first, *key.split()))

    def assumed(self, has_masks: bool) -> list[str]:
        """A sentence per topic on which defaults were taken."""
        sentences, config = [], self.config
        unused = {"min_size", "max_size"} if config.scale else set()
        for topic, names in _TOPICS.items():
            values = [
                f"{name}={json.dumps(_plain(getattr(config, name)), separators=(',', ':'))}"
                for name in names.split()
                if not self.is_stated(name)
                and getattr(config, name) != ()
                and name not in unused
                and (has_masks or not name.startswith("mask_"))
            ]
            if values:
                sentences.append(f"For {topic}: {' '.join(values)}.")
        return sentences


def _plain(value: Any) -> Any:
    if isinstance(value, tuple):
        return [_plain(item) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value
