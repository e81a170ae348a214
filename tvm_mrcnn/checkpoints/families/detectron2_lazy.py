"""The settings in one of Detectron2's LazyConfigs, which ViTDet and the new baselines use."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tvm_mrcnn.checkpoints.claims import Claims
from tvm_mrcnn.checkpoints.configs.values import TARGET, Section
from tvm_mrcnn.checkpoints.families import detectron2_anchors, detectron2_lazy_backbones
from tvm_mrcnn.checkpoints.families.detectron2_lazy_sections import call, checked, read_norm, transform_weights
from tvm_mrcnn.checkpoints.family import level_bounds, reading_backbone
from tvm_mrcnn.checkpoints.layers import Layers
from tvm_mrcnn.checkpoints.settings import Settings
from tvm_mrcnn.errors import CheckpointError
from tvm_mrcnn.spec.stages import numbered

_PARTS = {  # of each kind of RoI heads, besides the mask head
    "StandardROIHeads": "box_head box_predictor",
    "CascadeROIHeads": "box_heads box_predictors",
    "Res5ROIHeads": "in_features pooler res5 box_predictor",
}
_POOLED = "box_in_features box_pooler mask_in_features mask_pooler keypoint_in_features keypoint_pooler keypoint_head"


def read(settings: Settings, layers: Layers, config: Section) -> None:
    if not config.section("model"):
        raise CheckpointError(f"There is no `model` in {config.file}. Pass the model's own config with --config.")
    model = call(
        config, "model", "GeneralizedRCNN", "backbone proposal_generator roi_heads pixel_mean pixel_std input_format"
    )
    if settings.imported:
        detectron2_lazy_backbones.read_square(settings, model.section("backbone"))
    else:
        with reading_backbone():
            detectron2_lazy_backbones.read(settings, layers, model)
    _read_input(settings, model, config.section("dataloader.test.mapper"))
    _read_rpn(settings, layers, model)
    _read_heads(settings, layers, model.section("roi_heads"))


def _read_input(settings: Settings, model: Section, mapper: Section) -> None:
    settings.copy_from(model, pixel_mean="pixel_mean", pixel_std="pixel_std")
    section, key = (mapper, "image_format") if mapper.get("image_format") else (model, "input_format")
    section.allow(key, None, "BGR", "RGB", "L", "RGBA")
    settings.read("channel_order", lambda: section.get(key) and ("bgr" if section.get(key) == "BGR" else "rgb"))
    if not mapper or {"min_size", "max_size"} <= settings.overrides.keys():
        return
    steps = mapper.sections("augmentations")
    if len(steps) != 1:
        raise mapper.refusal("augmentations", "it must be one ResizeShortestEdge. Or give --min-size and --max-size")
    resize = checked(steps[0], "ResizeShortestEdge", "short_edge_length max_size sample_style")

    def side(key: str) -> Any:
        if len(sides := set(np.ravel(resize.get(key, ())).tolist())) != 1:
            raise ValueError(f"{resize.name(key)} must be one number")
        return sides.pop()

    settings.read("min_size", lambda: side("short_edge_length"))
    settings.read("max_size", lambda: side("max_size"))


def _levels(settings: Settings) -> list[str]:
    strides = settings.detector.neck.strides
    return [f"{'p' if len(strides) > 1 else 'res'}{stride.bit_length() - 1}" for stride in strides]


def _read_rpn(settings: Settings, layers: Layers, model: Section) -> None:
    limits = "pre_nms_topk post_nms_topk nms_thresh min_box_size"
    rpn = call(model, "proposal_generator", "RPN", f"in_features head anchor_generator box2box_transform {limits}")
    rpn.allow("in_features", _levels(settings))
    head = call(rpn, "head", "StandardRPNHead", "in_channels num_anchors conv_dims", box_dim=4)
    Claims(head, layers).series("conv_dims", np.size(head.get("conv_dims", [-1])), "rpn.conv")
    settings.read("rpn_pre_nms_top_n", lambda: rpn.get("pre_nms_topk")[1])
    settings.read("rpn_post_nms_top_n", lambda: rpn.get("post_nms_topk")[1])
    settings.read("rpn_nms_threshold", lambda: rpn.get("nms_thresh", 0.7))
    settings.read("rpn_min_size", lambda: rpn.get("min_box_size", 0))
    settings.read("rpn_delta_weights", lambda: transform_weights(rpn))
    strides = settings.detector.neck.strides
    anchors = call(rpn, "anchor_generator", "DefaultAnchorGenerator", "sizes aspect_ratios offset", strides=strides)
    detectron2_anchors.read(settings, anchors, "sizes", "aspect_ratios", "offset", 0.5)


def _read_heads(settings: Settings, layers: Layers, heads: Section) -> None:
    kind, claims = heads.allow_kind(*_PARTS, key=TARGET), Claims(heads, layers)
    shared, plural = kind == "Res5ROIHeads", "s" * (kind == "CascadeROIHeads")
    checked(heads, kind, f"num_classes mask_head {_PARTS[kind]} {_POOLED * (not shared)}")
    claims.exactly(TARGET, kind, r"shared\.0\.conv1", ["shared.0.conv1"] * shared)
    claims.classes("num_classes", heads.get("num_classes"))
    _read_predictors(settings, claims, heads, f"box_predictor{plural}")
    for index, head in enumerate(heads.sections(f"box_head{plural}")):
        checked(head, "FastRCNNConvFCHead", "input_shape conv_dims fc_dims conv_norm")
        if not head.get("fc_dims"):
            raise head.refusal("fc_dims", "the box head needs a fully connected layer")
        for layer in ("conv", "fc"):
            _check_count(layers, head, f"{layer}_dims", f"{numbered('box', index)}.{layer}")
        read_norm(settings, layers, head, "conv_norm", rf"{numbered('box', index)}\.conv")
    if shared:
        shapes = "block_class num_blocks in_channels bottleneck_channels out_channels num_groups"
        res5 = call(heads, "res5", "make_stage", f"{shapes} norm stride_in_1x1", stride_per_block=[2, 1, 1])
        detectron2_lazy_backbones.read_stages(settings, layers, res5, "shared")

    masks, keypoints = heads.section("mask_head"), heads.section("keypoint_head")
    claims.masks("mask_head", bool(masks))
    claims.exactly("keypoint_head", bool(keypoints), r"keypoint\.logits", ["keypoint.logits"] * bool(keypoints))
    if masks:
        checked(masks, "MaskRCNNConvUpsampleHead", "input_shape num_classes conv_dims conv_norm")
        _check_count(layers, masks, "conv_dims", "mask.conv", others=1)  # the last is the transposed convolution's
        read_norm(settings, layers, masks, "conv_norm", r"mask\.conv")
    if keypoints:
        checked(keypoints, "KRCNNConvDeconvUpsampleHead", "input_shape num_keypoints conv_dims")
        _check_count(layers, keypoints, "conv_dims", "keypoint.conv")
    _read_poolers(settings, heads, ["box", *["mask"] * bool(masks), *["keypoint"] * bool(keypoints)], shared)


def _check_count(layers: Layers, head: Section, key: str, stem: str, others: int = 0) -> None:
    Claims(head, layers).series(key, int(np.size(head.get(key, ()))) - others, stem)


def _read_predictors(settings: Settings, claims: Claims, heads: Section, key: str) -> None:
    predictors = heads.sections(key)
    if not predictors:
        raise heads.refusal(key, "it must be FastRCNNOutputLayers")
    names = (f"{numbered('box', index)}.scores" for index in range(len(predictors)))
    claims.exactly(key, f"{len(predictors)} box stage(s)", r"box\d*\.scores", names)
    free = "input_shape num_classes cls_agnostic_bbox_reg box2box_transform"
    for each in predictors:
        limits = "test_score_thresh test_nms_thresh test_topk_per_image"
        checked(each, "FastRCNNOutputLayers", f"{free} {limits}", use_sigmoid_ce=False)
    settings.read("box_delta_weights", lambda: transform_weights(predictors[0]))
    settings.read("cascade_delta_weights", lambda: [transform_weights(each) for each in predictors[1:]])
    settings.read("score_threshold", lambda: predictors[-1].get("test_score_thresh", 0))
    settings.read("nms_threshold", lambda: predictors[-1].get("test_nms_thresh", 0.5))
    settings.read("max_detections", lambda: predictors[-1].get("test_topk_per_image", 100))


def _read_poolers(settings: Settings, heads: Section, names: Sequence[str], shared: bool) -> None:
    """All heads must pool from the same levels."""
    levels, prefixes = _levels(settings), ["" if shared else f"{name}_" for name in names]
    strides = settings.detector.neck.strides[: heads.leading(f"{prefixes[0]}in_features", levels)]
    first = heads.section(f"{prefixes[0]}pooler")
    canonical = {"canonical_box_size": 224, "canonical_level": 4}
    side, level = (first.get(key, default) for key, default in canonical.items())
    settings.read("roi_level_bounds", lambda: level_bounds(strides, side * 2.0 ** (4 - level), 1e-8))
    for name, prefix in zip(names, prefixes, strict=True):
        heads.allow(f"{prefix}in_features", levels[: len(strides)])
        free = f"output_size sampling_ratio pooler_type {' '.join(canonical)}"
        pooler = call(heads, f"{prefix}pooler", "ROIPooler", free, scales=[1 / stride for stride in strides])
        for key, default in canonical.items():
            pooler.allow(key, first.get(key, default), default=default)
        _read_pooler(settings, pooler, name)


def _read_pooler(settings: Settings, pooler: Section, name: str) -> None:
    pooler.allow("pooler_type", "ROIAlignV2", "ROIAlign")
    if len(sides := set(np.ravel(pooler.get("output_size", ())).tolist())) != 1:
        raise pooler.refusal("output_size", "it must be square")
    settings.read(f"{name}_pool_size", sides.pop)
    settings.read(f"{name}_sampling_ratio", lambda: max(pooler.get("sampling_ratio"), 0))
    settings.read(f"{name}_pool_aligned", lambda: pooler.get("pooler_type") != "ROIAlign")
