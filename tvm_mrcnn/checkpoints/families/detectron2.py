"""Detectron2's GeneralizedRCNN, and its YAML configs. `detectron2_heads.py` reads the RoI heads."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tvm_mrcnn.checkpoints.claims import Claims
from tvm_mrcnn.checkpoints.configs import lazy_file, yaml_file
from tvm_mrcnn.checkpoints.configs.values import Section
from tvm_mrcnn.checkpoints.families import detectron2_anchors, detectron2_heads, detectron2_lazy, detectron2_vit
from tvm_mrcnn.checkpoints.family import Family, centred, is_resnext, level_bounds, pooled_strides, reading_backbone
from tvm_mrcnn.checkpoints.formats.state import Checkpoint
from tvm_mrcnn.checkpoints.keymap import KeyMap
from tvm_mrcnn.checkpoints.layers import Layers
from tvm_mrcnn.checkpoints.settings import Settings


def _keys(state: Mapping[str, np.ndarray]) -> KeyMap:
    body = "backbone" if any(key.startswith("backbone.stem.") for key in state) else "backbone.bottom_up"
    return KeyMap(
        *detectron2_heads.with_norms(
            (f"{body}.stem.conv1", "stem"),
            (body + ".res{s+2}.{b}.conv{i}", "stage{s}.{b}.conv{i}"),
            (body + ".res{s+2}.{b}.shortcut", "stage{s}.{b}.shortcut"),
            ("backbone.fpn_lateral{s+2}", "fpn.lateral{s}"),
            ("backbone.fpn_output{s+2}", "fpn.output{s}"),
        ),
        (body + ".res{s+2}.{b}.conv2_offset", "stage{s}.{b}.conv2.offset"),
        ("proposal_generator.rpn_head.conv", "rpn.conv0"),
        ("proposal_generator.rpn_head.conv.conv{i}", "rpn.conv{i}"),
        ("proposal_generator.rpn_head.objectness_logits", "rpn.objectness"),
        ("proposal_generator.rpn_head.anchor_deltas", "rpn.deltas"),
        *detectron2_heads.key_pairs(state),
        *detectron2_vit.key_pairs(state),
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
    "keypoint_sampling_ratio": 0,
    "keypoint_pool_aligned": True,
    "keypoint_score": "probability",
    "cascade_scores": "probabilities",
    "box_min_size": 0,
    "clip_output": True,
    "first_class_id": 0,
    "mask_paste": "sampled",
}
_SETTINGS = {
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
    "score_threshold": "MODEL.ROI_HEADS.SCORE_THRESH_TEST",
    "nms_threshold": "MODEL.ROI_HEADS.NMS_THRESH_TEST",
    "max_detections": "TEST.DETECTIONS_PER_IMAGE",
}
# The values that are supported. The first is the framework's default.
_SUPPORTED: dict[str, tuple[Any, ...]] = {
    "VERSION": (2,),
    "MODEL.META_ARCHITECTURE": ("GeneralizedRCNN",),
    "MODEL.PROPOSAL_GENERATOR.NAME": ("RPN",),
    "MODEL.ANCHOR_GENERATOR.NAME": ("DefaultAnchorGenerator",),
    "MODEL.RPN.HEAD_NAME": ("StandardRPNHead",),
    "INPUT.FORMAT": ("BGR", "RGB", "L", "RGBA"),
    "TEST.AUG.ENABLED": (False,),
}
# Keys that are read further down, that the weights' shapes tell, or that only training uses.
_OTHER_KEYS = (
    r"INPUT\.MIN_SIZE_TEST",
    r".*(_TRAIN|_LOSS_TYPE|LOSS_WEIGHT|SMOOTH_L1_BETA|IOU_THRESHOLDS|IOU_LABELS|BATCH_SIZE_PER_IMAGE|_FRACTION)",
    r"MODEL\.(LOAD_PROPOSALS|DEVICE|WEIGHTS|BACKBONE\.(NAME|FREEZE_AT)|PANOPTIC_FPN\..*)",
    r"MODEL\.RESNETS\.(DEPTH|OUT_FEATURES|(DEFORM_)?NUM_GROUPS|WIDTH_PER_GROUP|\w+_OUT_CHANNELS|DEFORM_ON_PER_STAGE)",
    r"MODEL\.(FPN\.(IN_FEATURES|OUT_CHANNELS)|ANCHOR_GENERATOR\.(SIZES|ASPECT_RATIOS|ANGLES|OFFSET))",
    r"MODEL\.(RPN\.(IN_FEATURES|BOUNDARY_THRESH|CONV_DIMS)|ROI_HEADS\.IN_FEATURES|(RESNETS|FPN)\.NORM)",
    r"MODEL\.(RESNETS\.RES5_DILATION|FPN\.FUSE_TYPE)",
    *detectron2_heads.KEYS,
    r"TEST\.(EXPECTED_RESULTS|EVAL_PERIOD|KEYPOINT_OKS_SIGMAS|PRECISE_BN\..*)",
)
_SECTIONS = "BACKBONE RESNETS FPN PROPOSAL_GENERATOR ANCHOR_GENERATOR RPN ROI_HEADS ROI_BOX_HEAD ROI_MASK_HEAD"


def _read_settings(settings: Settings, layers: Layers, checkpoint: Checkpoint, path: Path | None) -> None:
    settings.read("bn_eps", lambda: 1e-5)  # no config can change it
    lazy = path is not None and lazy_file.is_lazy(path)
    config = None if path is None else (lazy_file if lazy else yaml_file).read_file(path)
    has_fpn = len(settings.detector.neck.strides) > 1
    # Without an FPN, a last stage that runs on the whole image is DC5's.
    if not has_fpn if config is None else config.get("MODEL.RESNETS.RES5_DILATION") == 2:
        settings.assume(stage_strides=(1, 2, 2, 1), stage_dilations=(1, 1, 1, 2))
    strides, pooled = settings.detector.neck.strides, pooled_strides(settings)
    settings.assume(roi_level_bounds=level_bounds(pooled, 224, 1e-8))
    settings.assume(size_divisor=pooled[-1] if has_fpn else 1)
    if layers.shapes.has(r"vit\."):
        detectron2_vit.assume_stock(settings, layers)
    if config is None:
        _assume_stock(settings, layers, checkpoint, has_fpn)
    elif lazy:
        detectron2_lazy.read(settings, layers, config)
    else:
        _read_backbone(settings, config.section("MODEL"), layers, has_fpn)
        _refuse_unsupported(config, bool(settings.imported))
        convolutions = np.size(config.get("MODEL.RPN.CONV_DIMS", [-1]))
        Claims(config, layers).series("MODEL.RPN.CONV_DIMS", convolutions, "rpn.conv")
        _copy_settings(settings, config, strides, has_fpn)
        detectron2_heads.read(settings, layers, config.section("MODEL"))
    if layers.supply_statistics():
        settings.notes.append("The backbone's BatchNorm has no statistics: mean 0 and variance 1, as in Detectron2.")


def _assume_stock(settings: Settings, layers: Layers, checkpoint: Checkpoint, has_fpn: bool) -> None:
    resnext, stages = is_resnext(settings, layers), settings.detector.stages
    settings.assume(cascade_delta_weights=detectron2_heads.CASCADE_WEIGHTS[1 : len(stages)])
    if not has_fpn:
        settings.assume(anchor_sizes=[(32, 64, 128, 256, 512)], rpn_pre_nms_top_n=6000)
    if stages[0].blocks:
        settings.assume(box_pool_size=14)
    if resnext:
        settings.assume(stride_in_1x1=False, pixel_std=(57.375, 57.12, 58.395))
    for name in ("pixel_mean", "pixel_std"):
        if name in checkpoint.state:  # its older releases saved them
            settings.read(name, checkpoint.state[name].ravel().tolist)
    model = f"{'X101' if resnext else 'R50'}-{'FPN' if has_fpn else 'C4' if stages[0].blocks else 'DC5'}"
    model = "ViTDet" if layers.shapes.has(r"vit\.") else model
    settings.notes.append(f"With no --config, the settings are those of Detectron2's stock {model} config.")


def _refuse_unsupported(config: Section, imported: bool) -> None:
    for key, allowed in _SUPPORTED.items():
        config.allow(key, *allowed)
    sections = ["MODEL", "TEST", *(f"MODEL.{name}" for name in _SECTIONS.split())]
    replaced = [r"MODEL\.(BACKBONE|RESNETS|FPN)\..*"] * imported
    yaml_file.refuse_unknown(config, [*_SETTINGS.values(), *_SUPPORTED, *_OTHER_KEYS, *replaced], sections)


def _read_backbone(settings: Settings, model: Section, layers: Layers, has_fpn: bool) -> None:
    if settings.imported:
        if layers.shapes.has(r"shared\."):
            detectron2_heads.read_norm(layers, model, "RESNETS.NORM", r"shared")
        return
    plain, strides = "build_resnet_backbone", settings.detector.neck.strides
    with reading_backbone():
        model.allow("BACKBONE.NAME", "build_resnet_fpn_backbone" if has_fpn else plain, default=plain)
        model.allow("RESNETS.RES5_DILATION", *(1, 2)[: 1 if has_fpn else 2])
        model.allow("FPN.FUSE_TYPE", "sum")
        if has_fpn:
            model.allow("FPN.IN_FEATURES", [f"res{stride.bit_length() - 1}" for stride in strides[:-1]], default=[])
    detectron2_heads.read_norm(layers, model, "RESNETS.NORM", r"stem|stage|shared")
    detectron2_heads.read_norm(layers, model, "FPN.NORM", r"fpn", "")
    claims = Claims(model, layers)
    claims.depth("RESNETS.DEPTH", model.get("RESNETS.DEPTH", 50))
    claims.deformable("RESNETS.DEFORM_ON_PER_STAGE", model.get("RESNETS.DEFORM_ON_PER_STAGE", ()))


def _copy_settings(settings: Settings, config: Section, strides: Sequence[int], has_fpn: bool) -> None:
    # Where the framework's defaults are not those of the stock config.
    settings.assume(rpn_pre_nms_top_n=6000, deform_modulated=False)
    settings.assume(anchor_sizes=[(32, 64, 128, 256, 512)] * len(strides))
    settings.copy_from(config, **_SETTINGS)
    if "min_size" not in settings.overrides and config.get("INPUT.MIN_SIZE_TEST") == 0:  # no resizing
        settings.read("scale", lambda: 1)
    else:
        settings.copy_from(config, min_size="INPUT.MIN_SIZE_TEST")
    settings.read("channel_order", lambda: "bgr" if config.get("INPUT.FORMAT", "BGR") == "BGR" else "rgb")

    last_stage = f"res{len(settings.detector.backbone.strides) + 1}"
    if settings.imported and not has_fpn:  # its one map can have any name
        last_stage = str(np.ravel(config.get("MODEL.RPN.IN_FEATURES") or "res4")[0])
    levels = [f"p{stride.bit_length() - 1}" for stride in strides] if has_fpn else [last_stage]
    config.allow("MODEL.RPN.IN_FEATURES", levels, default=["res4"])
    pooled = config.leading("MODEL.ROI_HEADS.IN_FEATURES", levels, default=["res4"])
    settings.read("roi_level_bounds", lambda: level_bounds(strides[:pooled], 224, 1e-8))

    detectron2_anchors.read(settings, config.section("MODEL.ANCHOR_GENERATOR"), "SIZES", "ASPECT_RATIOS", "OFFSET", 0)


def _level_anchors(sizes: Sequence[float], ratios: Sequence[float], stride: int) -> np.ndarray:
    widths = np.sqrt(np.square(sizes)[:, None] / np.array(ratios))  # by size, then by ratio, unlike the others
    return centred(widths, widths * np.array(ratios))


FAMILY = Family(
    name="detectron2",
    keys=_keys,
    # Buffers that it now builds from the config, and the class frequencies of a loss.
    other_keys=r"(.*\.)?anchor_generator\.cell_anchors\.\d+|pixel_mean|pixel_std|.*\.fed_loss_cls_weights",
    background_first=False,
    conventions=_CONVENTIONS,
    read_settings=_read_settings,
    level_anchors=_level_anchors,
)
