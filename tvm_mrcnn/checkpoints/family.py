"""What a checkpoint family contributes."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tvm_mrcnn.checkpoints.keymap import KeyMap
from tvm_mrcnn.checkpoints.layers import Layers
from tvm_mrcnn.checkpoints.settings import Settings
from tvm_mrcnn.checkpoints.state import Checkpoint
from tvm_mrcnn.config import ModelConfig


@dataclass(frozen=True)
class Family:
    name: str
    keys: Callable[[Mapping[str, np.ndarray]], KeyMap]  # some names depend on how many layers a state has
    other_keys: str  # a pattern for the keys that are no layer's, and are left out on purpose
    background_first: bool  # and with a box and a mask of its own; otherwise last, with neither
    conventions: Mapping[str, Any]  # where it departs from ModelConfig's defaults
    read_settings: Callable[[Settings, Layers, Checkpoint, Path | None], None]
    level_anchors: Callable[[Sequence[float], Sequence[float], int], np.ndarray]  # of sizes, ratios and a stride
    # Anchors that a checkpoint or its config fixes in a way that the settings cannot express.
    own_anchors: Callable[[Checkpoint, Settings], np.ndarray | None] = lambda checkpoint, settings: None

    def anchors(self, config: ModelConfig, strides: Sequence[int]) -> np.ndarray:
        levels = zip(config.anchor_sizes, strides, strict=True)
        return np.array([self.level_anchors(sizes, config.aspect_ratios, step) for sizes, step in levels], np.float32)


def centred(widths: np.ndarray, heights: np.ndarray) -> np.ndarray:
    """Corners, (n, 4), of boxes around the origin."""
    return np.stack([-widths, -heights, widths, heights], axis=-1).reshape(-1, 4) / 2


def level_bounds(strides: Sequence[int], side_at_16: float, epsilon: float) -> list[float]:
    """The sides from which `floor(4 + log2(side / side_at_16 + epsilon))` picks each level but the first."""
    return [side_at_16 * (stride / 16 - epsilon) for stride in strides[1:]]
