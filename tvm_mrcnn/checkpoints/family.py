"""What a checkpoint family contributes."""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tvm_mrcnn.checkpoints.formats.state import Checkpoint
from tvm_mrcnn.checkpoints.keymap import KeyMap
from tvm_mrcnn.checkpoints.layers import OTHER_BACKBONES, Layers
from tvm_mrcnn.checkpoints.settings import Settings
from tvm_mrcnn.config import ModelConfig
from tvm_mrcnn.errors import CheckpointError
from tvm_mrcnn.spec.backbones.resnet import ResNet
from tvm_mrcnn.spec.detector import Detector
from tvm_mrcnn.spec.layer import Shapes, count


@dataclass(frozen=True)
class Family:
    name: str
    keys: Callable[[Mapping[str, np.ndarray]], KeyMap]  # some names depend on how many layers a state has
    other_keys: str  # a pattern for the keys that are no layer's, and are left out on purpose
    background_first: bool  # and with a box and a mask of its own; otherwise last, with neither
    conventions: Mapping[str, Any]  # where it departs from ModelConfig's defaults
    read_settings: Callable[[Settings, Layers, Checkpoint, Path | None], None]
    level_anchors: Callable[[Sequence[float], Sequence[float], int], np.ndarray]  # of sizes, ratios and a stride

    def anchors(self, config: ModelConfig, strides: Sequence[int]) -> np.ndarray:
        levels = zip(config.anchor_sizes, strides, strict=True)
        return np.array([self.level_anchors(sizes, config.aspect_ratios, step) for sizes, step in levels], np.float32)


def centred(widths: np.ndarray, heights: np.ndarray) -> np.ndarray:
    """Corners, (n, 4), of boxes around the origin."""
    return np.stack([-widths, -heights, widths, heights], axis=-1).reshape(-1, 4) / 2


def level_bounds(strides: Sequence[int], side_at_16: float, epsilon: float) -> list[float]:
    """The sides from which `floor(4 + log2(side / side_at_16 + epsilon))` picks each level but the first."""
    return [side_at_16 * (stride / 16 - epsilon) for stride in strides[1:]]


def pooled_strides(settings: Settings) -> Sequence[int]:
    """Of the levels that the heads usually pool from. An imported backbone does not tell its extra level."""
    neck = settings.detector.neck
    return neck.strides[: max(sum(stride <= 32 for stride in neck.strides), 1) if settings.imported else neck.pooled]


@contextlib.contextmanager
def reading_backbone() -> Iterator[None]:
    """Adds the way out to an error about a config's backbone or neck."""
    try:
        yield
    except CheckpointError as error:
        raise type(error)(f"{error}\n{OTHER_BACKBONES}") from error


def first_pyramid_stage(state: Mapping[str, np.ndarray], stage_key: str, level_key: str) -> int:
    """For a pyramid that numbers its own inputs from 0. The patterns capture a stage, from 1, and such a number."""
    stages = count(state, stage_key) - 1
    return max(0, stages - (count(state, level_key) or stages))


def assume_from_shapes(settings: Settings, layers: Layers) -> None:
    """The defaults that follow from the weights, in every family."""
    detector, shapes = settings.detector, layers.shapes
    settings.assume(anchor_sizes=[8 * stride for stride in detector.neck.strides])
    settings.assume(box_pool_size=_box_pool_size(detector, shapes))
    # An offset branch has 27 rows for each deformable group in DCNv2, and 18 in v1.
    branches = [layer.offsets for section in detector.backbone.sections for layer in section.layers if layer.offsets]
    if branches and (shape := shapes[branches[0].name]):
        settings.assume(deform_modulated=shape[0] % 27 == 0)


def is_resnext(settings: Settings, layers: Layers) -> bool:
    if not isinstance(backbone := settings.detector.backbone, ResNet):
        return False
    first, second = (layers.shape(layer.name) for layer in backbone.stages[0][0].convs[:2])
    return len(first) == len(second) == 4 and second[1] < first[0]


def _box_pool_size(detector: Detector, shapes: Shapes) -> int:
    """The side that fits the first fully connected layer. Where none does, the shape check will say so."""
    stage = detector.stages[0]
    channels = (*shapes[stage.convs[-1].name], 0)[0] if stage.convs else detector.rpn.width
    fc = shapes[stage.fcs[0].name] if stage.fcs else ()
    if len(fc) != 2 or 0 in (channels, *fc):
        return 7
    size = math.isqrt(fc[1] // channels)
    return size if channels * size * size == fc[1] else 7
