"""MMDetection 2.x and 3.x: their key names, and where their settings and class names are."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tvm_mrcnn.checkpoints.configs import mmdet_versions, python_file
from tvm_mrcnn.checkpoints.configs.values import Section
from tvm_mrcnn.checkpoints.families import mmdet_backbones, mmdet_heads, mmdet_model, mmdet_pipeline
from tvm_mrcnn.checkpoints.family import Family, centred, pooled_strides
from tvm_mrcnn.checkpoints.formats.state import Checkpoint
from tvm_mrcnn.checkpoints.keymap import KeyMap
from tvm_mrcnn.checkpoints.layers import Layers
from tvm_mrcnn.checkpoints.settings import Settings
from tvm_mrcnn.errors import CheckpointError
from tvm_mrcnn.spec.layer import count

# Those of its stock R50-FPN config.
_CONVENTIONS = {
    "resize_rule": "round",
    "interpolation": "fixed_point",
    "pixel_range": 1,
    "pixel_mean": (123.675, 116.28, 103.53),
    "pixel_std": (58.395, 57.12, 57.375),
    "anchor_step": "fixed",
    "rpn_min_size": 0,
    "rpn_min_size_strict": True,
    "clamp_shrinking": True,
    "box_sampling_ratio": 0,
    "box_pool_aligned": True,
    "mask_sampling_ratio": 0,
    "mask_pool_aligned": True,
    "box_min_size": 0,
    "first_class_id": 0,
    "mask_paste": "sampled",
}


_CASCADE_WEIGHTS = [[1 / std for std in (xy, xy, wh, wh)] for xy, wh in ((0.05, 0.1), (0.033, 0.067))]


def _keys(state: Mapping[str, np.ndarray]) -> KeyMap:
    backbone = mmdet_backbones.of_state(state)
    first = max(0, backbone.stages(state) - (count(state, r"neck\.lateral_convs\.(\d+)\.") or backbone.stages(state)))
    cascade = any(key.startswith("roi_head.bbox_head.0.") for key in state)
    return KeyMap(
        *backbone.keys(state),
        *_conv_module("neck.lateral_convs.{i}", f"fpn.lateral{{i+{first}}}"),
        *_conv_module("neck.fpn_convs.{i}", f"fpn.output{{i+{first}}}"),
        ("rpn_head.rpn_conv", "rpn.conv0"),
        ("rpn_head.rpn_conv.{i}.conv", "rpn.conv{i}"),
        ("rpn_head.rpn_cls", "rpn.objectness"),
        ("rpn_head.rpn_reg", "rpn.deltas"),
        *_pooling("roi_head.bbox_roi_extractor", "box"),
        *_pooling("roi_head.mask_roi_extractor", "mask"),
        *mmdet_backbones.block_keys(state, "roi_head.shared_head.layer4", "shared"),
        *([*_heads(".0", ""), *_heads(".{n}", "{n}")] if cascade else _heads("", "")),
        *_conv_module("roi_head.semantic_head.lateral_convs.{i}", "semantic.lateral{i}"),
        *_conv_module("roi_head.semantic_head.convs.{i}", "semantic.conv{i}"),
        *_conv_module("roi_head.semantic_head.conv_embedding", "semantic.embedding"),
        ("roi_head.mask_iou_head.convs.{i}", "mask_score.conv{i}"),
        ("roi_head.mask_iou_head.fcs.{i}", "mask_score.fc{i}"),
        ("roi_head.mask_iou_head.fc_mask_iou", "mask_score.ious"),
    )


def _heads(index: str, number: str) -> list[tuple[str, str]]:
    box, mask = f"roi_head.bbox_head{index}", f"roi_head.mask_head{index}"
    return [
        *_conv_module(f"{box}.shared_convs.{{i}}", f"box{number}.conv{{i}}"),
        (f"{box}.shared_fcs.{{i}}", f"box{number}.fc{{i}}"),
        (f"{box}.fc_cls", f"box{number}.scores"),
        (f"{box}.fc_reg", f"box{number}.deltas"),
        *_conv_module(f"{mask}.convs.{{i}}", f"mask{number}.conv{{i}}"),
        *_conv_module(f"{mask}.conv_res", f"mask{number}.inflow"),
        (f"{mask}.upsample", f"mask{number}.upsample"),
        (f"{mask}.conv_logits", f"mask{number}.logits"),
    ]


def _conv_module(source: str, canonical: str) -> list[tuple[str, str]]:
    return [(f"{source}.conv", canonical), *((f"{source}.{norm}", f"{canonical}.norm") for norm in ("bn", "gn"))]


def _pooling(extractor: str, head: str) -> list[tuple[str, str]]:
    return [
        (f"{extractor}.roi_layers.{{l}}.{branch}_fc.{2 * i}", f"{head}.pool{{l}}.{branch}{i}")
        for branch, length in (("offset", 3), ("mask", 2))
        for i in range(length)
    ]


def _read_settings(settings: Settings, layers: Layers, checkpoint: Checkpoint, path: Path | None) -> None:
    if any(key.startswith("bbox_head.fc_cls.") for key in checkpoint.state):
        raise CheckpointError("This is a checkpoint of MMDetection 1.x, whose box conventions are not supported.")
    settings.assume(roi_level_bounds=mmdet_heads.level_bounds(56, len(pooled_strides(settings))))
    settings.assume(average_shortcuts=mmdet_backbones.has_averaging_shortcuts(checkpoint.state))
    mmdet_backbones.of_state(checkpoint.state).prepare(settings, layers)
    config = _config(checkpoint.meta, path)
    if config is None:
        settings.assume(cascade_delta_weights=_CASCADE_WEIGHTS[: len(settings.detector.stages) - 1])
        settings.notes.append(
            "With no --config and none in the checkpoint, the settings are those of MMDetection's stock R50-FPN "
            "config. A caffe-style model needs its own."
        )
    else:
        _read_config(settings, layers, config, checkpoint.meta.get("mmdet_version"), embedded=path is None)
    dataset = checkpoint.meta.get("dataset_meta")
    stored = [dataset.get("classes"), dataset.get("CLASSES")] if isinstance(dataset, Mapping) else []
    settings.class_names = {
        "the checkpoint's metadata": next(filter(None, map(_names, [*stored, checkpoint.meta.get("CLASSES")])), None),
        "the config": _names(config and mmdet_pipeline.class_names(config)),
    }


def _read_config(settings: Settings, layers: Layers, config: Section, version: Any, embedded: bool) -> None:
    settings.notes += ["The config is the one inside the checkpoint."] * embedded
    try:
        config, doubts = mmdet_versions.current(config, version, settings.detector.classes)
        settings.warnings += doubts
        mmdet_model.read(settings, config, layers)
        mmdet_pipeline.read(settings, config)
    except CheckpointError as error:
        if not embedded or "--config" in str(error):
            raise
        raise CheckpointError(f"{error} To use another config than the checkpoint's own, give --config.") from error


def _config(meta: Mapping[str, Any], path: Path | None) -> Section | None:
    if path is not None:
        if path.suffix.lower() in (".yaml", ".yml"):
            raise CheckpointError(f"This checkpoint is MMDetection's, so it needs a Python config, not {path}.")
        return python_file.read_file(path)
    text = meta.get("cfg") or meta.get("config")
    if text is not None and not isinstance(text, str):
        raise CheckpointError("The config in the checkpoint is not text. Pass the model's .py config with --config.")
    return python_file.read_embedded(text) if text else None


def _names(value: Any) -> tuple[str, ...] | None:
    value = [value] if isinstance(value, str) else value  # ('balloon') for ('balloon',) is a common slip
    return tuple(value) if isinstance(value, list | tuple) and all(isinstance(x, str) for x in value) else None


def _level_anchors(sizes: Sequence[float], ratios: Sequence[float], stride: int) -> np.ndarray:
    tall = np.sqrt(ratios)[:, None]
    return centred(np.array(sizes) / tall, np.array(sizes) * tall)


FAMILY = Family(
    name="mmdet",
    keys=_keys,
    # Training alone uses the semantic logits, nothing flows into the first mask head, and Swin's index is a constant.
    other_keys=r"data_preprocessor\.(mean|std)|roi_head\.(semantic_head\.conv_logits|mask_head\.0\.conv_res)\..*"
    r"|backbone\..*\.relative_position_index",
    background_first=False,
    conventions=_CONVENTIONS,
    read_settings=_read_settings,
    level_anchors=_level_anchors,
)
