"""torchvision's Mask, Faster and Keypoint R-CNN. They have no config: ModelConfig's defaults are theirs."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from tvm_mrcnn.checkpoints.family import Family, centred, first_pyramid_stage, level_bounds
from tvm_mrcnn.checkpoints.formats.state import Checkpoint
from tvm_mrcnn.checkpoints.keymap import KeyMap
from tvm_mrcnn.checkpoints.layers import NEARLY_NO_EPSILON, Layers
from tvm_mrcnn.checkpoints.settings import Settings
from tvm_mrcnn.errors import CheckpointError
from tvm_mrcnn.spec.layer import count, indices

# Below this variance, an epsilon of 1e-5 rather than 0 changes a channel by more than 0.5%.
_SMALL_VARIANCE = 1e-3
_KEYPOINT_CONV = r"roi_heads\.keypoint_head\.(\d{1,3})\."  # a ReLU follows each


def _keys(state: Mapping[str, np.ndarray]) -> KeyMap:
    first = first_pyramid_stage(state, r"backbone\.body\.layer(\d+)\.", r"backbone\.fpn\.\w+_blocks\.(\d+)\.")
    return KeyMap(
        ("backbone.body.conv1", "stem"),
        ("backbone.body.bn1", "stem.norm"),
        ("backbone.body.layer{s+1}.{b}.conv{i}", "stage{s}.{b}.conv{i}"),
        ("backbone.body.layer{s+1}.{b}.bn{i}", "stage{s}.{b}.conv{i}.norm"),
        ("backbone.body.layer{s+1}.{b}.downsample.0", "stage{s}.{b}.shortcut"),
        ("backbone.body.layer{s+1}.{b}.downsample.1", "stage{s}.{b}.shortcut.norm"),
        *_block("backbone.fpn.inner_blocks.{i}", f"fpn.lateral{{i+{first}}}"),
        *_block("backbone.fpn.layer_blocks.{i}", f"fpn.output{{i+{first}}}"),
        ("rpn.head.conv.{i}.0", "rpn.conv{i}"),
        ("rpn.head.cls_logits", "rpn.objectness"),
        ("rpn.head.bbox_pred", "rpn.deltas"),
        *_box_head(state),
        ("roi_heads.box_predictor.cls_score", "box.scores"),
        ("roi_heads.box_predictor.bbox_pred", "box.deltas"),
        *_block("roi_heads.mask_head.{i}", "mask.conv{i}"),
        ("roi_heads.mask_predictor.conv5_mask", "mask.upsample"),
        ("roi_heads.mask_predictor.mask_fcn_logits", "mask.logits"),
        *(
            (f"roi_heads.keypoint_head.{2 * i}", f"keypoint.conv{i}")
            for i in range((count(state, _KEYPOINT_CONV) + 1) // 2)
        ),
        ("roi_heads.keypoint_predictor.kps_score_lowres", "keypoint.logits"),
        # Before 0.13:
        ("backbone.fpn.inner_blocks.{i}", f"fpn.lateral{{i+{first}}}"),
        ("backbone.fpn.layer_blocks.{i}", f"fpn.output{{i+{first}}}"),
        ("rpn.head.conv", "rpn.conv0"),
        ("roi_heads.mask_head.mask_fcn{i+1}", "mask.conv{i}"),
    )


def _block(source: str, canonical: str) -> list[tuple[str, str]]:
    """A Conv2dNormActivation."""
    return [(f"{source}.0", canonical), (f"{source}.1", f"{canonical}.norm")]


def _box_head(state: Mapping[str, np.ndarray]) -> list[tuple[str, str]]:
    """v1 names its two layers. v2 is a sequence: convolutions, a Flatten, then Linear and ReLU in turn."""
    if not any(re.match(r"roi_heads\.box_head\.\d", key) for key in state):
        return [("roi_heads.box_head.fc6", "box.fc0"), ("roi_heads.box_head.fc7", "box.fc1")]
    linear = indices(state, r"roi_heads\.box_head\.(\d{1,3})\.(?:weight|bias)")
    first = linear[0] if linear else count(state, r"roi_heads\.box_head\.(\d+)\.") + 1
    positions = range(first, max(linear, default=first) + 1, 2)
    fcs = [(f"roi_heads.box_head.{position}", f"box.fc{i}") for i, position in enumerate(positions)]
    return [*_block("roi_heads.box_head.{i}", "box.conv{i}"), *fcs]


def _read_settings(settings: Settings, layers: Layers, checkpoint: Checkpoint, config: Path | None) -> None:
    if config is not None:
        raise CheckpointError(f"A torchvision checkpoint takes no config, so {config} cannot apply. Use --set instead.")
    # Its epsilon is added to the level, after the logarithm.
    settings.assume(roi_level_bounds=level_bounds(settings.detector.neck.strides[:-1], 224 * 2**-1e-6, 0))
    first_fc = layers.origin("box.fc0").rpartition(".")[2]
    if first_fc == "fc6":
        settings.required_layers.add("box.fc1")
    else:  # its position tells how many convolutions come before it
        settings.required_layers.update(f"box.conv{i}" for i in range(int(first_fc) - 1))
    # A popular recipe replaces the box predictor alone. The labels then pick from the mask predictor's first rows.
    if 1 < (rows := settings.detector.classes + 1) < (masks := (*layers.shape("mask.logits"), 0)[0]):
        settings.notes.append(f"The mask predictor has {masks} rows; as in torchvision, the first {rows} are used.")
        for part in ("weight", "bias"):
            layers.change(r"mask\.logits", lambda array: array[:rows] if array.ndim else array, part)
    if not settings.is_stated("bn_eps"):
        _warn_of_epsilon(settings, layers)


def _warn_of_epsilon(settings: Settings, layers: Layers) -> None:
    least = {name: values.min() for name, values in layers.variances().items() if values.size}
    name = min(least, key=least.__getitem__, default=None)
    if name is not None and least[name] < _SMALL_VARIANCE:
        settings.warnings.append(
            f"The file does not record BatchNorm's epsilon, and its variances are small enough for that to matter "
            f"({least[name]:.2g} in {name}). 1e-5 was used, as in a model built afresh. If the model was built with "
            "weights=COCO_V1 (or DEFAULT, or pretrained=True) of maskrcnn_resnet50_fpn, "
            + ("use --set bn_eps=0." if least[name] else f"its epsilon is 0. {NEARLY_NO_EPSILON}")
        )


def _level_anchors(sizes: Sequence[float], ratios: Sequence[float], stride: int) -> np.ndarray:
    # In float32, as there: a corner near a half must round the same way.
    tall, sides = np.sqrt(np.array(ratios, np.float32))[:, None], np.array(sizes, np.float32)
    return np.round(centred(1 / tall * sides, tall * sides))


FAMILY = Family(
    name="torchvision",
    keys=_keys,
    other_keys="",
    background_first=True,
    conventions={},
    read_settings=_read_settings,
    level_anchors=_level_anchors,
)
