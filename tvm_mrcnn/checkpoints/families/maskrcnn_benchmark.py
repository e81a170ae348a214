"""maskrcnn-benchmark's GeneralizedRCNN on an FPN, and its YAML configs."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tvm_mrcnn.checkpoints.claims import Claims
from tvm_mrcnn.checkpoints.configs import yaml_file
from tvm_mrcnn.checkpoints.configs.values import Section
from tvm_mrcnn.checkpoints.family import Family, centred, is_resnext, level_bounds, reading_backbone
from tvm_mrcnn.checkpoints.formats.state import Checkpoint
from tvm_mrcnn.checkpoints.keymap import KeyMap
from tvm_mrcnn.checkpoints.layers import Layers
from tvm_mrcnn.checkpoints.messages import listed
from tvm_mrcnn.checkpoints.settings import Settings
from tvm_mrcnn.errors import CheckpointError
from tvm_mrcnn.spec.layer import count

_ANCHOR_BUFFER = "rpn.anchor_generator.cell_anchors."

# Those of its stock R-50-FPN config.
_CONVENTIONS = {
    "resize_rule": "short_side",
    "interpolation": "antialiased",
    "channel_order": "bgr",
    "pixel_range": 1,
    "pixel_mean": (102.9801, 115.9465, 122.7717),
    "pixel_std": (1, 1, 1),
    "stride_in_1x1": True,
    "anchor_step": "fixed",
    "rpn_level_post_nms_top_n": 1000,
    "rpn_min_size": 0,
    "inclusive_boxes": True,
    "box_min_size": 0,
    "keep_ties": True,
}
_SETTINGS = {
    "min_size": "INPUT.MIN_SIZE_TEST",
    "max_size": "INPUT.MAX_SIZE_TEST",
    "pixel_mean": "INPUT.PIXEL_MEAN",
    "pixel_std": "INPUT.PIXEL_STD",
    "stride_in_1x1": "MODEL.RESNETS.STRIDE_IN_1X1",
    "deform_modulated": "MODEL.RESNETS.WITH_MODULATED_DCN",
    "norm_groups": "MODEL.GROUP_NORM.NUM_GROUPS",
    "norm_eps": "MODEL.GROUP_NORM.EPSILON",
    "anchor_sizes": "MODEL.RPN.ANCHOR_SIZES",
    "aspect_ratios": "MODEL.RPN.ASPECT_RATIOS",
    "rpn_pre_nms_top_n": "MODEL.RPN.PRE_NMS_TOP_N_TEST",
    "rpn_level_post_nms_top_n": "MODEL.RPN.POST_NMS_TOP_N_TEST",
    "rpn_post_nms_top_n": "MODEL.RPN.FPN_POST_NMS_TOP_N_TEST",
    "rpn_nms_threshold": "MODEL.RPN.NMS_THRESH",
    "rpn_min_size": "MODEL.RPN.MIN_SIZE",
    "box_pool_size": "MODEL.ROI_BOX_HEAD.POOLER_RESOLUTION",
    "box_sampling_ratio": "MODEL.ROI_BOX_HEAD.POOLER_SAMPLING_RATIO",
    "mask_pool_size": "MODEL.ROI_MASK_HEAD.POOLER_RESOLUTION",
    "mask_sampling_ratio": "MODEL.ROI_MASK_HEAD.POOLER_SAMPLING_RATIO",
    "box_delta_weights": "MODEL.ROI_HEADS.BBOX_REG_WEIGHTS",
    "score_threshold": "MODEL.ROI_HEADS.SCORE_THRESH",
    "nms_threshold": "MODEL.ROI_HEADS.NMS",
    "max_detections": "MODEL.ROI_HEADS.DETECTIONS_PER_IMG",
}
# The values that are supported. The first is the framework's default.
_SUPPORTED: dict[str, tuple[Any, ...]] = {
    "MODEL.META_ARCHITECTURE": ("GeneralizedRCNN",),
    "MODEL.RETINANET_ON": (False,),
    "MODEL.RPN_ONLY": (False,),
    "MODEL.KEYPOINT_ON": (False,),
    "MODEL.RESNETS.TRANS_FUNC": ("BottleneckWithFixedBatchNorm", "BottleneckWithGN"),
    "MODEL.RESNETS.STEM_FUNC": ("StemWithFixedBatchNorm", "StemWithGN"),
    "MODEL.RESNETS.RES5_DILATION": (1,),
    "MODEL.FPN.USE_GN": (False, True),
    "MODEL.GROUP_NORM.DIM_PER_GP": (-1,),
    "MODEL.FPN.USE_RELU": (False,),
    "MODEL.RPN.RPN_HEAD": ("SingleConvRPNHead",),
    "MODEL.ROI_BOX_HEAD.USE_GN": (False, True),
    "MODEL.ROI_BOX_HEAD.DILATION": (1,),
    "MODEL.ROI_MASK_HEAD.PREDICTOR": ("MaskRCNNC4Predictor",),
    "MODEL.ROI_MASK_HEAD.USE_GN": (False, True),
    "MODEL.ROI_MASK_HEAD.DILATION": (1,),
    "TEST.BBOX_AUG.ENABLED": (False,),
}
# Keys that are read further down, that the weights' shapes tell, or that only training uses.
_OTHER_KEYS = (
    r".*(_TRAIN|_IOU_THRESHOLD|BATCH_SIZE_PER_IMAGE|POSITIVE_FRACTION|USE_FPN|OUT_CHANNELS)",
    r"MODEL\.(MASK_ON|DEVICE|WEIGHT|CLS_AGNOSTIC_BBOX_REG|BACKBONE\.(CONV_BODY|FREEZE_CONV_BODY_AT))",
    r"MODEL\.RESNETS\.(NUM_GROUPS|WIDTH_PER_GROUP|STAGE_WITH_DCN|DEFORMABLE_GROUPS)",
    r"MODEL\.RPN\.(ANCHOR_STRIDE|STRADDLE_THRESH|FPN_POST_NMS_PER_BATCH)",
    r"MODEL\.ROI_(BOX|MASK)_HEAD\.(FEATURE_EXTRACTOR|PREDICTOR|POOLER_SCALES|NUM_CLASSES|\w+_DIM|NUM_STACKED_CONVS)",
    r"MODEL\.ROI_MASK_HEAD\.(CONV_LAYERS|RESOLUTION|SHARE_BOX_FEATURE_EXTRACTOR|POSTPROCESS_MASKS(_THRESHOLD)?)",
    r"TEST\.(EXPECTED_RESULTS\w*|IMS_PER_BATCH|DETECTIONS_PER_IMG)",  # the last is RetinaNet's
)
_BACKBONE_KEY = re.compile(r"MODEL\.(BACKBONE|RESNETS|FPN)\..*")
_SECTIONS = "BACKBONE RESNETS FPN RPN ROI_HEADS ROI_BOX_HEAD ROI_MASK_HEAD"
_TWO_LAYERS, _CONVOLUTIONS = "FPN2MLPFeatureExtractor", "FPNXconv1fcFeatureExtractor"
_GROUP_NORMS = {
    "RESNETS.STEM_FUNC": "stem",
    "RESNETS.TRANS_FUNC": "stage",
    "FPN.USE_GN": "fpn",
    "ROI_BOX_HEAD.USE_GN": "box",
    "ROI_MASK_HEAD.USE_GN": "mask",
}
_C4_HEAD = "ResNet50Conv5ROIFeatureExtractor"


def _keys(state: Mapping[str, np.ndarray]) -> KeyMap:
    box = "roi_heads.box.feature_extractor"
    step = 3 if f"{box}.xconvs.1.weight" in state else 2  # a ReLU follows each convolution, or its GroupNorm
    positions = range(0, count(state, rf"{box}\.xconvs\.(\d{{1,3}})\."), step)
    either = [
        ("backbone.fpn.fpn_inner{s+1}", "fpn.lateral{s}"),
        ("backbone.fpn.fpn_layer{s+1}", "fpn.output{s}"),
        (box + ".fc{i+6}", "box.fc{i}"),
        ("roi_heads.mask.feature_extractor.mask_fcn{i+1}", "mask.conv{i}"),
    ]
    return KeyMap(
        ("backbone.body.stem.conv1", "stem"),
        ("backbone.body.stem.bn1", "stem.norm"),
        ("backbone.body.layer{s+1}.{b}.conv{i}", "stage{s}.{b}.conv{i}"),
        ("backbone.body.layer{s+1}.{b}.conv2.conv", "stage{s}.{b}.conv2"),
        ("backbone.body.layer{s+1}.{b}.conv2.offset", "stage{s}.{b}.conv2.offset"),
        ("backbone.body.layer{s+1}.{b}.bn{i}", "stage{s}.{b}.conv{i}.norm"),
        ("backbone.body.layer{s+1}.{b}.downsample.0", "stage{s}.{b}.shortcut"),
        ("backbone.body.layer{s+1}.{b}.downsample.1", "stage{s}.{b}.shortcut.norm"),
        # With GroupNorm, each of these is a sequence of two layers.
        *(
            (theirs + at, ours + tail)
            for at, tail in (("", ""), (".0", ""), (".1", ".norm"))
            for theirs, ours in either
        ),
        ("rpn.head.conv", "rpn.conv0"),
        ("rpn.head.cls_logits", "rpn.objectness"),
        ("rpn.head.bbox_pred", "rpn.deltas"),
        *((f"{box}.xconvs.{position}", f"box.conv{i}") for i, position in enumerate(positions)),
        *((f"{box}.xconvs.{position + 1}", f"box.conv{i}.norm") for i, position in enumerate(positions) if step == 3),
        ("roi_heads.box.predictor.cls_score", "box.scores"),
        ("roi_heads.box.predictor.bbox_pred", "box.deltas"),
        ("roi_heads.mask.predictor.conv5_mask", "mask.upsample"),
        ("roi_heads.mask.predictor.mask_fcn_logits", "mask.logits"),
    )


def _read_settings(settings: Settings, layers: Layers, checkpoint: Checkpoint, path: Path | None) -> None:
    strides = settings.detector.neck.strides
    settings.assume(roi_level_bounds=level_bounds(strides[:-1], 224, 1e-6))
    settings.read("bn_eps", lambda: 0)  # its frozen BatchNorm adds none
    if path is None:
        _assume_stock(settings, layers)
    else:
        config = yaml_file.read_file(path)
        if not settings.imported:
            _check_backbone(config, layers)
        _refuse_unsupported(config, strides, bool(settings.imported))
        _check_claims(config, layers)
        for key, pattern in _GROUP_NORMS.items():
            if config.get(f"MODEL.{key}") in (True, "StemWithGN", "BottleneckWithGN"):
                Claims(config, layers).group_norms(f"MODEL.{key}", "GroupNorm", pattern)
        _copy_settings(settings, config, strides)
    if "rpn_post_nms_top_n" in settings.overrides and "rpn_level_post_nms_top_n" not in settings.overrides:
        # Otherwise the limit on each level would quietly hold a raised total down.
        limit, total = settings.config.rpn_level_post_nms_top_n, settings.config.rpn_post_nms_top_n
        settings.read("rpn_level_post_nms_top_n", lambda: limit and max(limit, total))
    _take_stored_anchors(settings, checkpoint.state, strides, has_config=path is not None)


def _assume_stock(settings: Settings, layers: Layers) -> None:
    resnext = is_resnext(settings, layers)
    settings.assume(stride_in_1x1=not resnext)
    if not settings.detector.stages[0].convs:
        settings.required_layers.add("box.fc1")
    model = "X-101" if resnext else "R-50"
    settings.notes.append(f"With no --config, the settings are those of maskrcnn-benchmark's stock {model}-FPN config.")


def _check_backbone(config: Section, layers: Layers) -> None:
    model = config.section("MODEL")
    with reading_backbone():
        model.allow("BACKBONE.CONV_BODY", "R-50-FPN", "R-101-FPN", "R-152-FPN", default="R-50-C4")
        for key in filter(_BACKBONE_KEY.match, _SUPPORTED):
            config.allow(key, *_SUPPORTED[key])
    claims = Claims(model, layers)
    claims.depth("BACKBONE.CONV_BODY", int(model.get("BACKBONE.CONV_BODY").split("-")[1]))
    claims.deformable("RESNETS.STAGE_WITH_DCN", model.get("RESNETS.STAGE_WITH_DCN", ()))


def _refuse_unsupported(config: Section, strides: Sequence[int], imported: bool) -> None:
    for key, allowed in _SUPPORTED.items():
        if not _BACKBONE_KEY.match(key):
            config.allow(key, *allowed)
    model, scales = config.section("MODEL"), [1 / stride for stride in strides]
    model.allow("RPN.ANCHOR_STRIDE", strides, default=(16,))
    model.allow("ROI_BOX_HEAD.FEATURE_EXTRACTOR", _TWO_LAYERS, _CONVOLUTIONS, default=_C4_HEAD)
    model.allow("ROI_BOX_HEAD.PREDICTOR", "FPNPredictor", default="FastRCNNPredictor")
    pooled = model.leading("ROI_BOX_HEAD.POOLER_SCALES", scales, default=(1 / 16,))
    if model.get("MASK_ON"):
        model.allow("ROI_MASK_HEAD.FEATURE_EXTRACTOR", "MaskRCNNFPNFeatureExtractor", default=_C4_HEAD)
        model.allow("ROI_MASK_HEAD.POOLER_SCALES", scales[:pooled], default=(1 / 16,))
        model.allow("ROI_MASK_HEAD.SHARE_BOX_FEATURE_EXTRACTOR", False, default=True)
    for key in ("RPN.NMS_THRESH", "ROI_HEADS.NMS"):
        if model.get(key) == 0:
            raise model.refusal(key, "0 turns NMS off")
    sections = ["MODEL", "TEST", *(f"MODEL.{name}" for name in _SECTIONS.split())]
    replaced = [_BACKBONE_KEY.pattern] * imported
    yaml_file.refuse_unknown(config, [*_SETTINGS.values(), *_SUPPORTED, *_OTHER_KEYS, *replaced], sections)


def _check_claims(config: Section, layers: Layers) -> None:
    model = config.section("MODEL")
    claims = Claims(model, layers)
    stacked = model.get("ROI_BOX_HEAD.FEATURE_EXTRACTOR") == _CONVOLUTIONS
    claims.series("ROI_BOX_HEAD.FEATURE_EXTRACTOR", 1 if stacked else 2, "box.fc")
    convolutions = model.get("ROI_BOX_HEAD.NUM_STACKED_CONVS", 4) if stacked else 0
    claims.series("ROI_BOX_HEAD.NUM_STACKED_CONVS", convolutions, "box.conv")
    claims.classes("ROI_BOX_HEAD.NUM_CLASSES", model.get("ROI_BOX_HEAD.NUM_CLASSES", 81), counts_background=True)
    claims.masks("MASK_ON", bool(model.get("MASK_ON")))
    if model.get("MASK_ON"):
        widths = model.get("ROI_MASK_HEAD.CONV_LAYERS", [256] * 4)
        claims.series("ROI_MASK_HEAD.CONV_LAYERS", np.size(widths), "mask.conv")


def _copy_settings(settings: Settings, config: Section, strides: Sequence[int]) -> None:
    # Where the framework's defaults are not those of the stock config.
    settings.assume(rpn_pre_nms_top_n=6000, rpn_post_nms_top_n=2000, deform_modulated=False)
    settings.assume(box_pool_size=14, box_sampling_ratio=0, mask_sampling_ratio=0)
    settings.copy_from(config, **_SETTINGS)
    settings.read("channel_order", lambda: "bgr" if config.get("INPUT.TO_BGR255", True) else "rgb")
    settings.read("pixel_range", lambda: 1 if config.get("INPUT.TO_BGR255", True) else 255)
    settings.read("size_divisor", lambda: config.get("DATALOADER.SIZE_DIVISIBILITY") or 1)
    pooled = len(config.get("MODEL.ROI_BOX_HEAD.POOLER_SCALES"))
    settings.read("roi_level_bounds", lambda: level_bounds(strides[:pooled], 224, 1e-6))
    for head in ("box", "mask"):
        settings.read(f"{head}_pool_aligned", lambda: False)  # no config can change it
    if config.get("MODEL.ROI_MASK_HEAD.POSTPROCESS_MASKS"):
        settings.copy_from(config, mask_threshold="MODEL.ROI_MASK_HEAD.POSTPROCESS_MASKS_THRESHOLD")


def _take_stored_anchors(
    settings: Settings, state: Mapping[str, np.ndarray], strides: Sequence[int], has_config: bool
) -> None:
    """Loading a checkpoint there overwrites the config's anchors with its buffers. Only an override beats them."""
    stored = _stored_anchors(state, len(strides))
    if stored is None:
        return
    config = settings.config
    configured = FAMILY.anchors(config, strides) if _anchor_shape(settings) == stored.shape else None
    overridden = settings.overrides.keys() & {"anchor_sizes", "aspect_ratios"}
    if configured is None and has_config and not overridden:
        return  # the count is wrong, which is reported with the RPN's shapes
    sizes, ratios = config.anchor_sizes, config.aspect_ratios
    if configured is None or not np.allclose(configured, stored, atol=1e-2):
        sizes, ratios = _described(stored, strides)
        if has_config and not overridden:
            settings.warnings.append("The checkpoint's anchors differ from the config's, so they are used instead.")
    settings.read("anchor_sizes", lambda: sizes)
    settings.read("aspect_ratios", lambda: ratios)
    settings.anchors = None if overridden else stored


def _anchor_shape(settings: Settings) -> tuple[int, ...]:
    config = settings.config
    return (len(config.anchor_sizes), *{len(sizes) * len(config.aspect_ratios) for sizes in config.anchor_sizes}, 4)


def _stored_anchors(state: Mapping[str, np.ndarray], levels: int) -> np.ndarray | None:
    found = {key: array for key, array in state.items() if key.startswith(_ANCHOR_BUFFER)}
    if not found:
        return None
    keys = [f"{_ANCHOR_BUFFER}{level}" for level in range(levels)]
    if odd := set(keys) ^ set(found):
        raise CheckpointError(f"Each of {levels} levels needs one anchor buffer. Missing or surplus: {listed(odd)}.")
    shape = (max(1, found[keys[0]].size // 4), 4)
    if odd := {key for key, a in found.items() if a.shape != shape or not np.isfinite(a).all() or _is_empty(a)}:
        raise CheckpointError(f"These buffers do not hold the corners of {shape[0]} anchors: {listed(odd)}.")
    return np.stack([found[key] for key in keys]).astype(np.float32)


def _is_empty(corners: np.ndarray) -> bool:
    return bool((corners[:, 2:] - corners[:, :2] + 1).max(axis=1).min() <= 0)


def _described(anchors: np.ndarray, strides: Sequence[int]) -> tuple[Any, Any]:
    """The sizes and ratios that these anchors were made from, as nearly as their rounding lets one tell."""
    sides = (anchors[..., 2:] - anchors[..., :2] + 1).astype(np.float64)
    shapes = sides[..., 1] / np.maximum(sides[..., 0], 1e-6)  # (levels, anchors)
    per_ratio = int(np.isclose(shapes[-1], shapes[-1, 0], rtol=1e-3).sum())
    per_ratio = per_ratio if shapes.shape[1] % per_ratio == 0 else 1
    ratios = [_simplest_ratio(column, strides) for column in shapes.T[::per_ratio]]
    widths = [max(1.0, _base_sides(ratios[0], stride)[0]) for stride in strides]
    sizes = sides[:, :per_ratio, 0] * (np.array(strides) / widths)[:, None]
    return np.round(sizes, 3).tolist(), ratios


def _simplest_ratio(shapes: np.ndarray, strides: Sequence[int]) -> float:
    """A ratio with few digits that rounds to these shapes on the levels."""
    rough = max(float(shapes[-1]), 1e-3)
    for parts in (1, 2, 4, 10, 3, 20, 100):
        ratio = max(1, round(rough * parts)) / parts
        widths, heights = _base_sides(ratio, np.array(strides))
        if np.allclose(heights, widths * shapes, atol=1e-2):
            return ratio
    return rough


def _base_sides(ratio: Any, stride: Any) -> tuple[Any, Any]:
    """A box of one stride's area, rounded to whole pixels before it is scaled up."""
    width = np.round(np.sqrt(stride * stride / ratio))
    return width, np.round(width * ratio)


def _level_anchors(sizes: Sequence[float], ratios: Sequence[float], stride: int) -> np.ndarray:
    widths, heights = _base_sides(np.array(ratios)[:, None], stride)
    scales = np.array(sizes) / stride
    return (stride - 1) / 2 + centred(widths * scales - 1, heights * scales - 1)


FAMILY = Family(
    name="maskrcnn_benchmark",
    keys=_keys,
    other_keys=_ANCHOR_BUFFER + r"\d+",
    background_first=True,
    conventions=_CONVENTIONS,
    read_settings=_read_settings,
    level_anchors=_level_anchors,
)
