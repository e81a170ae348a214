"""Detectron2's GeneralizedRCNN with StandardROIHeads, and its YAML configs."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tvm_mrcnn.checkpoints.claims import Claims
from tvm_mrcnn.checkpoints.configs import yaml_file
from tvm_mrcnn.checkpoints.configs.values import Section
from tvm_mrcnn.checkpoints.family import Family, centred, is_resnext, level_bounds
from tvm_mrcnn.checkpoints.formats.state import Checkpoint
from tvm_mrcnn.checkpoints.keymap import KeyMap
from tvm_mrcnn.checkpoints.layers import Layers
from tvm_mrcnn.checkpoints.settings import Settings


def _with_norms(*pairs: tuple[str, str]) -> list[tuple[str, str]]:
    return [(source + tail, canonical + tail) for source, canonical in pairs for tail in ("", ".norm")]


_KEYS = KeyMap(
    *_with_norms(
        ("backbone.bottom_up.stem.conv1", "stem"),
        ("backbone.bottom_up.res{s+2}.{b}.conv{i}", "stage{s}.{b}.conv{i}"),
        ("backbone.bottom_up.res{s+2}.{b}.shortcut", "stage{s}.{b}.shortcut"),
        ("backbone.fpn_lateral{s+2}", "fpn.lateral{s}"),
        ("backbone.fpn_output{s+2}", "fpn.output{s}"),
        ("roi_heads.box_head.conv{i+1}", "box.conv{i}"),
        ("roi_heads.mask_head.mask_fcn{i+1}", "mask.conv{i}"),
    ),
    ("backbone.bottom_up.res{s+2}.{b}.conv2_offset", "stage{s}.{b}.conv2.offset"),
    ("proposal_generator.rpn_head.conv", "rpn.conv0"),
    ("proposal_generator.rpn_head.conv.conv{i}", "rpn.conv{i}"),
    ("proposal_generator.rpn_head.objectness_logits", "rpn.objectness"),
    ("proposal_generator.rpn_head.anchor_deltas", "rpn.deltas"),
    ("roi_heads.box_head.fc{i+1}", "box.fc{i}"),
    ("roi_heads.box_predictor.cls_score", "box.scores"),
    ("roi_heads.box_predictor.bbox_pred", "box.deltas"),
    ("roi_heads.mask_head.deconv", "mask.upsample"),
    ("roi_heads.mask_head.predictor", "mask.logits"),
)

# Those of its stock R50-FPN config.
_CONVENTIONS = {
    "resize_rule": "two_step",
    "interpolation": "antialiased",
    "channel_order": "bgr",
    "pixel_range": 1,
    "pixel_mean": (103.53, 116.28, 123.675),
    "pixel_std": (1, 1, 1),
    "stride_in_1x1": True,
    "anchor_step": "fixed",
    "rpn_min_size": 0,
    "rpn_min_size_strict": True,
    "box_sampling_ratio": 0,
    "box_pool_aligned": True,
    "mask_sampling_ratio": 0,
    "mask_pool_aligned": True,
    "box_min_size": 0,
    "clip_output": True,
    "first_class_id": 0,
    "mask_paste": "sampled",
}
_SETTINGS = {
    "min_size": "INPUT.MIN_SIZE_TEST",
    "max_size": "INPUT.MAX_SIZE_TEST",
    "pixel_mean": "MODEL.PIXEL_MEAN",
    "pixel_std": "MODEL.PIXEL_STD",
    "stride_in_1x1": "MODEL.RESNETS.STRIDE_IN_1X1",
    "deform_modulated": "MODEL.RESNETS.DEFORM_MODULATED",
    "rpn_pre_nms_top_n": "MODEL.RPN.PRE_NMS_TOPK_TEST",
    "rpn_post_nms_top_n": "MODEL.RPN.POST_NMS_TOPK_TEST",
    "rpn_nms_threshold": "MODEL.RPN.NMS_THRESH",
    "rpn_min_size": "MODEL.PROPOSAL_GENERATOR.MIN_SIZE",
    "rpn_delta_weights": "MODEL.RPN.BBOX_REG_WEIGHTS",
    "box_pool_size": "MODEL.ROI_BOX_HEAD.POOLER_RESOLUTION",
    "box_sampling_ratio": "MODEL.ROI_BOX_HEAD.POOLER_SAMPLING_RATIO",
    "mask_pool_size": "MODEL.ROI_MASK_HEAD.POOLER_RESOLUTION",
    "mask_sampling_ratio": "MODEL.ROI_MASK_HEAD.POOLER_SAMPLING_RATIO",
    "box_delta_weights": "MODEL.ROI_BOX_HEAD.BBOX_REG_WEIGHTS",
    "score_threshold": "MODEL.ROI_HEADS.SCORE_THRESH_TEST",
    "nms_threshold": "MODEL.ROI_HEADS.NMS_THRESH_TEST",
    "max_detections": "TEST.DETECTIONS_PER_IMAGE",
}
_BATCH_NORMS = ("FrozenBN", "BN", "SyncBN", "nnSyncBN", "naiveSyncBN", "naiveSyncBN_N")
_POOLERS = ("ROIAlignV2", "ROIAlign")
# The values that are supported. The first is the framework's default.
_SUPPORTED: dict[str, tuple[Any, ...]] = {
    "VERSION": (2,),
    "MODEL.META_ARCHITECTURE": ("GeneralizedRCNN",),
    "MODEL.KEYPOINT_ON": (False,),
    "MODEL.PROPOSAL_GENERATOR.NAME": ("RPN",),
    "MODEL.RESNETS.NORM": _BATCH_NORMS,
    "MODEL.RESNETS.RES5_DILATION": (1,),
    "MODEL.FPN.NORM": ("", *_BATCH_NORMS),
    "MODEL.FPN.FUSE_TYPE": ("sum",),
    "MODEL.ANCHOR_GENERATOR.NAME": ("DefaultAnchorGenerator",),
    "MODEL.RPN.HEAD_NAME": ("StandardRPNHead",),
    "MODEL.ROI_BOX_HEAD.NORM": ("", *_BATCH_NORMS),
    "MODEL.ROI_BOX_HEAD.POOLER_TYPE": _POOLERS,
    "MODEL.ROI_BOX_HEAD.USE_SIGMOID_CE": (False,),
    "MODEL.ROI_MASK_HEAD.NAME": ("MaskRCNNConvUpsampleHead",),
    "MODEL.ROI_MASK_HEAD.NORM": ("", *_BATCH_NORMS),
    "MODEL.ROI_MASK_HEAD.POOLER_TYPE": _POOLERS,
    "INPUT.FORMAT": ("BGR", "RGB", "L", "RGBA"),
    "TEST.AUG.ENABLED": (False,),
}
# Keys that are read further down, that the weights' shapes tell, or that only training uses.
_OTHER_KEYS = (
    r".*(_TRAIN|_LOSS_TYPE|LOSS_WEIGHT|SMOOTH_L1_BETA|IOU_THRESHOLDS|IOU_LABELS|BATCH_SIZE_PER_IMAGE|_FRACTION)",
    r"MODEL\.(MASK_ON|LOAD_PROPOSALS|DEVICE|WEIGHTS|BACKBONE\.(NAME|FREEZE_AT)|PANOPTIC_FPN\..*)",
    r"MODEL\.RESNETS\.(DEPTH|OUT_FEATURES|(DEFORM_)?NUM_GROUPS|WIDTH_PER_GROUP|\w+_OUT_CHANNELS|DEFORM_ON_PER_STAGE)",
    r"MODEL\.(FPN\.(IN_FEATURES|OUT_CHANNELS)|ANCHOR_GENERATOR\.(SIZES|ASPECT_RATIOS|ANGLES|OFFSET))",
    r"MODEL\.(RPN\.(IN_FEATURES|BOUNDARY_THRESH|CONV_DIMS)|ROI_HEADS\.(NAME|NUM_CLASSES|IN_FEATURES|\w+_APPEND_GT))",
    r"MODEL\.ROI_(BOX|MASK)_HEAD\.(NAME|NUM_FC|NUM_CONV|\w+_DIM|CLS_AGNOSTIC_\w+|TRAIN_ON_PRED_BOXES|\w*FED_LOSS\w*)",
    r"TEST\.(EXPECTED_RESULTS|EVAL_PERIOD|KEYPOINT_OKS_SIGMAS|PRECISE_BN\..*)",
)
_SECTIONS = "BACKBONE RESNETS FPN PROPOSAL_GENERATOR ANCHOR_GENERATOR RPN ROI_HEADS ROI_BOX_HEAD ROI_MASK_HEAD"


def _read_settings(settings: Settings, layers: Layers, checkpoint: Checkpoint, path: Path | None) -> None:
    strides = settings.detector.neck.strides
    settings.assume(roi_level_bounds=level_bounds(strides[:-1], 224, 1e-8), size_divisor=strides[-2])
    settings.read("bn_eps", lambda: 1e-5)  # no config can change it
    if path is None:
        _assume_stock(settings, layers, checkpoint)
    else:
        config = yaml_file.read_file(path)
        _refuse_unsupported(config, strides)
        _check_claims(config, layers)
        _copy_settings(settings, config, strides)
    if layers.supply_statistics():
        settings.notes.append("The backbone's BatchNorm has no statistics: mean 0 and variance 1, as in Detectron2.")


def _assume_stock(settings: Settings, layers: Layers, checkpoint: Checkpoint) -> None:
    resnext = is_resnext(settings, layers)
    if resnext:
        settings.assume(stride_in_1x1=False, pixel_std=(57.375, 57.12, 58.395))
    for name in ("pixel_mean", "pixel_std"):
        if name in checkpoint.state:  # its older releases saved them
            settings.read(name, checkpoint.state[name].ravel().tolist)
    model = "X101" if resnext else "R50"
    settings.notes.append(f"With no --config, the settings are those of Detectron2's stock {model}-FPN config.")


def _refuse_unsupported(config: Section, strides: Sequence[int]) -> None:
    for key, allowed in _SUPPORTED.items():
        config.allow(key, *allowed)
    model, numbers = config.section("MODEL"), [stride.bit_length() - 1 for stride in strides]
    model.allow("BACKBONE.NAME", "build_resnet_fpn_backbone", default="build_resnet_backbone")
    model.allow("ROI_HEADS.NAME", "StandardROIHeads", default="Res5ROIHeads")
    model.allow("ROI_BOX_HEAD.NAME", "FastRCNNConvFCHead", default="")
    model.allow("FPN.IN_FEATURES", [f"res{n}" for n in numbers[:-1]], default=[])
    model.allow("RPN.IN_FEATURES", [f"p{n}" for n in numbers], default=["res4"])
    if not model.get("ROI_BOX_HEAD.NUM_FC"):
        raise model.refusal("ROI_BOX_HEAD.NUM_FC", "the box head needs a fully connected layer")
    sections = ["MODEL", "TEST", *(f"MODEL.{name}" for name in _SECTIONS.split())]
    yaml_file.refuse_unknown(config, [*_SETTINGS.values(), *_SUPPORTED, *_OTHER_KEYS], sections)


def _check_claims(config: Section, layers: Layers) -> None:
    model = config.section("MODEL")
    claims = Claims(model, layers)
    claims.depth("RESNETS.DEPTH", model.get("RESNETS.DEPTH", 50))
    claims.deformable("RESNETS.DEFORM_ON_PER_STAGE", model.get("RESNETS.DEFORM_ON_PER_STAGE", ()))
    claims.series("RPN.CONV_DIMS", np.size(model.get("RPN.CONV_DIMS", [-1])), "rpn.conv")
    claims.series("ROI_BOX_HEAD.NUM_CONV", model.get("ROI_BOX_HEAD.NUM_CONV", 0), "box.conv")
    claims.series("ROI_BOX_HEAD.NUM_FC", model.get("ROI_BOX_HEAD.NUM_FC"), "box.fc")
    claims.classes("ROI_HEADS.NUM_CLASSES", model.get("ROI_HEADS.NUM_CLASSES", 80))
    claims.masks("MASK_ON", bool(model.get("MASK_ON")))
    if model.get("MASK_ON"):
        claims.series("ROI_MASK_HEAD.NUM_CONV", model.get("ROI_MASK_HEAD.NUM_CONV", 0), "mask.conv")


def _copy_settings(settings: Settings, config: Section, strides: Sequence[int]) -> None:
    # Where the framework's defaults are not those of the stock config.
    settings.assume(rpn_pre_nms_top_n=6000, box_pool_size=14, deform_modulated=False)
    settings.assume(anchor_sizes=[(32, 64, 128, 256, 512)] * len(strides))
    settings.copy_from(config, **_SETTINGS)
    settings.read("channel_order", lambda: "bgr" if config.get("INPUT.FORMAT", "BGR") == "BGR" else "rgb")
    for head in ("box", "mask"):
        pooler = config.get(f"MODEL.ROI_{head.upper()}_HEAD.POOLER_TYPE", _POOLERS[0])
        settings.read(f"{head}_pool_aligned", functools.partial(bool, pooler == "ROIAlignV2"))

    levels = [f"p{stride.bit_length() - 1}" for stride in strides]
    pooled = config.leading("MODEL.ROI_HEADS.IN_FEATURES", levels, default=["res4"])
    settings.read("roi_level_bounds", lambda: level_bounds(strides[:pooled], 224, 1e-8))

    anchors = config.section("MODEL.ANCHOR_GENERATOR")
    settings.read("anchor_sizes", lambda: _per_level(anchors.get("SIZES"), len(strides)))
    settings.read("aspect_ratios", lambda: _shared_ratios(anchors, len(strides)))
    offset = anchors.get("OFFSET", 0)
    if not isinstance(offset, int | float):
        raise anchors.refusal("OFFSET", "it must be a number")
    settings.anchor_centres = [offset * stride for stride in strides]


def _per_level(values: Any, levels: int) -> Any:
    """One list, bare or nested, serves every level."""
    if values is None:
        return None
    lists = values if isinstance(values[0], list | tuple) else [values]
    return list(lists) * levels if len(lists) == 1 else lists


def _shared_ratios(anchors: Section, levels: int) -> Any:
    lists = _per_level(anchors.get("ASPECT_RATIOS"), levels)
    if lists and any(list(ratios) != list(lists[0]) for ratios in lists):
        raise anchors.refusal("ASPECT_RATIOS", "all levels must have the same ratios")
    return lists and lists[0]


def _level_anchors(sizes: Sequence[float], ratios: Sequence[float], stride: int) -> np.ndarray:
    widths = np.sqrt(np.square(sizes)[:, None] / np.array(ratios))  # by size, then by ratio, unlike the others
    return centred(widths, widths * np.array(ratios))


FAMILY = Family(
    name="detectron2",
    keys=lambda state: _KEYS,
    # Buffers that it now builds from the config, and the class frequencies of a loss.
    other_keys=r"(.*\.)?anchor_generator\.cell_anchors\.\d+|pixel_mean|pixel_std|.*\.fed_loss_cls_weights",
    background_first=False,
    conventions=_CONVENTIONS,
    read_settings=_read_settings,
    level_anchors=_level_anchors,
)
