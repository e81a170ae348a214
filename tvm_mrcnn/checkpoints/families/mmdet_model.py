"""The `model` and `test_cfg` of an MMDetection config. Every key is read, known to be harmless, or refused."""

import contextlib
import re
from typing import Any

from tvm_mrcnn.checkpoints.claims import Claims
from tvm_mrcnn.checkpoints.configs.values import Section, UnreadableError
from tvm_mrcnn.checkpoints.layers import Layers
from tvm_mrcnn.checkpoints.settings import Settings
from tvm_mrcnn.errors import CheckpointError

_TRAINING_KEY = re.compile(r"type|_scope_|init_cfg|pretrained|train_cfg|loss_\w+|reg_decoded_bbox")
# The shared convolutions and fully connected layers of each box head.
_BOX_HEADS = {"Shared2FCBBoxHead": (0, 2), "Shared4Conv1FCBBoxHead": (4, 1), "ConvFCBBoxHead": (0, 0)}
_POOL_BRANCHES = {"RoIAlign": (), "DeformRoIPoolPack": ("offset",), "ModulatedDeformRoIPoolPack": ("offset", "mask")}


def check_keys(section: Section, free: str, **fixed: Any) -> None:
    """The keys in `free` can have any value, and those in `fixed` only the one given. Others are refused."""
    for key, value in fixed.items():
        section.allow(key, value)
    for key in section.names():
        if key not in (*free.split(), *fixed) and not _TRAINING_KEY.fullmatch(key) and section.get(key) is not None:
            raise section.refusal(key, "its effect on the result is not reproduced")


def level_bounds(finest_scale: float, levels: int) -> list[float]:
    """Its levels count from the pyramid's first, whatever the stride there."""
    return [finest_scale * (2**level - 1e-6) for level in range(1, levels)]


def read(settings: Settings, config: Section, layers: Layers) -> None:
    model = config.section("model")
    if not model:
        raise CheckpointError(f"There is no `model` in {config.file}. Pass the model's own config with --config.")
    model.allow_kind("MaskRCNN", "FasterRCNN", "TwoStageDetector")
    check_keys(model, "data_preprocessor backbone neck rpn_head roi_head test_cfg")
    for part in ("backbone", "neck", "rpn_head", "roi_head"):
        if not any(model.sections(part)):
            raise model.refusal(part, "a model without one is not a Mask R-CNN on an FPN")
    epsilons = _read_backbone(settings, model.section("backbone"), layers)
    epsilons |= _read_neck(settings, model)
    _read_rpn(settings, model.section("rpn_head"), layers)
    epsilons |= _read_heads(settings, model.section("roi_head"), layers)
    if len(epsilons) > 1:
        raise model.refusal("norm_cfg", "all BatchNorm layers must have the same eps")
    settings.read("bn_eps", epsilons.pop)
    _read_test_cfg(settings, model.section("test_cfg") or config.section("test_cfg"))  # outside it before 2.9


def _norm_epsilons(part: Section, always: bool = False) -> set[Any]:
    """The epsilon of a part's BatchNorm, if it has one."""
    part.section("conv_cfg").allow_kind("Conv2d", "Conv")
    norm = part.section("norm_cfg")
    norm.allow_kind("BN", "BN2d", "BatchNorm2d", "SyncBN", "SyncBatchNorm", "MMSyncBN", "FrozenBN")
    check_keys(norm, "requires_grad eps momentum stats_mode", affine=True, track_running_stats=True)
    if not isinstance(norm.get("eps", 0), int | float):
        raise norm.refusal("eps", "it must be a number")
    return {norm.get("eps", 1e-5)} if norm or always else set()


def _read_backbone(settings: Settings, backbone: Section, layers: Layers) -> set[Any]:
    backbone.allow_kind("ResNet", "ResNeXt")
    stages = len(settings.detector.backbone.strides)
    shapes = "depth in_channels stem_channels base_channels groups base_width out_indices num_stages strides dilations"
    others = "style dcn stage_with_dcn conv_cfg norm_cfg frozen_stages norm_eval with_cp zero_init_residual"
    check_keys(backbone, f"{shapes} {others}", deep_stem=False, avg_down=False)
    backbone.allow("strides", (1, 2, 2, 2)[:stages])
    backbone.allow("dilations", (1,) * stages)
    backbone.allow("style", "pytorch", "caffe")
    epsilons = _norm_epsilons(backbone, always=True)
    settings.read("stride_in_1x1", lambda: backbone.get("style") == "caffe")

    dcn, claims = backbone.section("dcn"), Claims(backbone, layers)
    kind = dcn.allow_kind("DCN", "DCNv2", "DeformConv2dPack", "ModulatedDeformConv2dPack")
    check_keys(dcn, "deform_groups deformable_groups fallback_on_stride im2col_step")
    settings.read("deform_modulated", lambda: kind in ("DCNv2", "ModulatedDeformConv2dPack"))
    claims.depth("depth", backbone.get("depth"))
    flags = backbone.get("stage_with_dcn", ()) if dcn else ()
    claims.deformable("stage_with_dcn", flags, first_block_optional=bool(dcn.get("fallback_on_stride")))
    return epsilons


def _read_neck(settings: Settings, model: Section) -> set[Any]:
    neck, *others = model.sections("neck")
    for part in (neck, *others):
        part.allow_kind("FPN")
    if others:
        raise model.refusal("neck", "it must be a single FPN")
    free = "in_channels out_channels num_outs start_level end_level conv_cfg norm_cfg no_norm_on_lateral upsample_cfg"
    check_keys(neck, f"{free} relu_before_extra_convs extra_convs_on_inputs", add_extra_convs=False)
    neck.allow("upsample_cfg", {"mode": "nearest"}, {"mode": "nearest", "scale_factor": 2})
    neck.allow("num_outs", len(settings.detector.neck.strides))
    return _norm_epsilons(neck)


def _read_rpn(settings: Settings, rpn: Section, layers: Layers) -> None:
    rpn.allow_kind("RPNHead")
    check_keys(rpn, "in_channels feat_channels num_convs anchor_generator bbox_coder", num_classes=1)
    if rpn.section("loss_cls"):
        rpn.allow("loss_cls.use_sigmoid", True, default=rpn.section("loss_cls").kind() == "FocalLoss")
    _read_coder(settings, rpn.section("bbox_coder"), "rpn_delta_weights")
    Claims(rpn, layers).series("num_convs", rpn.get("num_convs", 1), "rpn.conv")

    anchors, strides = rpn.section("anchor_generator"), settings.detector.neck.strides
    anchors.allow_kind("AnchorGenerator")
    free = "strides ratios scales base_sizes octave_base_scale scales_per_octave center_offset use_box_type"
    check_keys(anchors, free, scale_major=True)
    anchors.allow("strides", strides, [(stride, stride) for stride in strides])
    settings.copy_from(anchors, aspect_ratios="ratios")
    settings.read("anchor_sizes", lambda: _anchor_sizes(anchors, strides))
    try:
        if offset := anchors.get("center_offset"):
            bases = zip(anchors.get("base_sizes") or strides, strides, strict=True)
            settings.anchor_centres = [float(offset) * base for base, _ in bases]
    except (TypeError, ValueError) as error:
        raise anchors.refusal("center_offset", "it must be a number, with one of base_sizes per level") from error


def _anchor_sizes(anchors: Section, strides: tuple[int, ...]) -> list[list[float]] | None:
    scales, steps = anchors.get("scales"), anchors.get("scales_per_octave")
    if scales is None and steps:
        scales = [anchors.get("octave_base_scale") * 2 ** (i / steps) for i in range(min(steps, 999))]
    return scales and [[float(base) * scale for scale in scales] for base in anchors.get("base_sizes") or strides]


def _read_coder(settings: Settings, coder: Section, name: str) -> None:
    coder.allow_kind("DeltaXYWHBBoxCoder")
    fixed = {"target_means": (0, 0, 0, 0), "clip_border": True, "add_ctr_clamp": False}
    check_keys(coder, "target_stds ctr_clamp use_box_type", **fixed)
    if coder:  # without one, the head's own default holds
        settings.read(name, lambda: [1 / std for std in coder.get("target_stds", (1, 1, 1, 1))])


def _read_heads(settings: Settings, roi_head: Section, layers: Layers) -> set[Any]:
    roi_head.allow_kind("StandardRoIHead")
    check_keys(roi_head, "bbox_roi_extractor bbox_head mask_roi_extractor mask_head")
    box_extractor, mask_head = roi_head.section("bbox_roi_extractor"), roi_head.section("mask_head")
    epsilons = _read_box_head(settings, roi_head.section("bbox_head"), layers)
    box_extractor.allow_kind("SingleRoIExtractor")
    levels = box_extractor.leading("featmap_strides", settings.detector.neck.strides)
    _read_extractor(settings, box_extractor, "box", layers, levels)
    settings.read("roi_level_bounds", lambda: level_bounds(box_extractor.get("finest_scale", 56), levels))
    if mask_head:
        epsilons |= _read_mask_head(mask_head, layers)
        extractor = roi_head.section("mask_roi_extractor") or box_extractor
        _read_extractor(settings, extractor, "mask", layers, levels)
        extractor.allow("finest_scale", box_extractor.get("finest_scale", 56), default=56)
    Claims(roi_head, layers).masks("mask_head", bool(mask_head))
    return epsilons


def _read_box_head(settings: Settings, head: Section, layers: Layers) -> set[Any]:
    convolutions, fcs = _BOX_HEADS[head.allow_kind(*_BOX_HEADS)]
    shapes = "in_channels conv_out_channels fc_out_channels roi_feat_size num_classes reg_class_agnostic"
    others = "num_shared_convs num_shared_fcs bbox_coder conv_cfg norm_cfg cls_predictor_cfg reg_predictor_cfg"
    branches = dict.fromkeys(("num_cls_convs", "num_cls_fcs", "num_reg_convs", "num_reg_fcs"), 0)
    fixed = {"with_avg_pool": False, "with_cls": True, "with_reg": True, "predict_box_type": "hbox", **branches}
    check_keys(head, f"{shapes} {others}", **fixed)
    for key in ("cls_predictor_cfg", "reg_predictor_cfg"):
        head.section(key).allow_kind("Linear")
    # A few losses bring their own activation, which takes the place of the softmax.
    head.section("loss_cls").allow_kind("CrossEntropyLoss", "FocalLoss")
    _read_coder(settings, head.section("bbox_coder"), "box_delta_weights")
    convolutions, fcs = head.get("num_shared_convs", convolutions), head.get("num_shared_fcs", fcs)
    if not fcs:
        raise head.refusal("num_shared_fcs", "the box head needs a fully connected layer")
    epsilons, claims = _norm_epsilons(head), Claims(head, layers)
    claims.series("num_shared_convs", convolutions, "box.conv")
    claims.series("num_shared_fcs", fcs, "box.fc")
    with contextlib.suppress(UnreadableError):  # often counted from a file, and the weights tell it anyway
        claims.classes("num_classes", head.get("num_classes", 80))
    return epsilons if convolutions else set()


def _read_mask_head(head: Section, layers: Layers) -> set[Any]:
    head.allow_kind("FCNMaskHead")
    shapes = "num_convs roi_feat_size in_channels conv_out_channels num_classes class_agnostic"
    check_keys(head, f"{shapes} upsample_cfg predictor_cfg conv_cfg norm_cfg", conv_kernel_size=3)
    head.section("upsample_cfg").allow_kind("deconv", "ConvTranspose2d")
    check_keys(head.section("upsample_cfg"), "", scale_factor=2)
    head.section("predictor_cfg").allow_kind("Conv", "Conv2d")
    epsilons = _norm_epsilons(head)
    Claims(head, layers).series("num_convs", head.get("num_convs", 4), "mask.conv")
    return epsilons


def _read_extractor(settings: Settings, extractor: Section, head: str, layers: Layers, levels: int) -> None:
    extractor.allow_kind("SingleRoIExtractor")
    check_keys(extractor, "roi_layer out_channels featmap_strides finest_scale")
    extractor.allow("featmap_strides", settings.detector.neck.strides[:levels])
    layer = extractor.section("roi_layer")
    kind = layer.allow_kind(*_POOL_BRANCHES)
    free = "output_size out_size sampling_ratio sample_num"
    free += " aligned use_torchvision" if kind == "RoIAlign" else " output_channels deform_fc_channels gamma"
    check_keys(layer, free, pool_mode="avg")
    Claims(layer, layers).pooling("type", kind, head, _POOL_BRANCHES[kind], levels)
    settings.read(f"{head}_pool_size", lambda: _side(layer))
    settings.read(f"{head}_sampling_ratio", lambda: max(0, layer.first("sampling_ratio", "sample_num", default=0)))
    settings.read(f"{head}_pool_aligned", lambda: layer.get("aligned", True))
    settings.read(f"{head}_pool_gamma", lambda: layer.get("gamma"))


def _side(layer: Section) -> Any:
    size = layer.first("output_size", "out_size")
    if isinstance(size, list | tuple) and len(set(size)) != 1:
        raise layer.refusal("output_size", "it must be square")
    return size[0] if isinstance(size, list | tuple) else size


def _read_test_cfg(settings: Settings, test: Section) -> None:
    check_keys(test, "rpn rcnn")
    rpn, rcnn = test.section("rpn"), test.section("rcnn")
    # nms_post, max_num, nms_thr and iou_thr are the names in early 2.x.
    check_keys(rpn, "nms_pre max_per_img max_num nms_post nms nms_thr min_bbox_size", nms_across_levels=False)
    check_keys(rcnn, "score_thr nms max_per_img mask_thr_binary")
    for nms in (rpn.section("nms"), rcnn.section("nms")):
        nms.allow_kind("nms")
        check_keys(nms, "iou_threshold iou_thr split_thr", class_agnostic=False, offset=0)
    settings.copy_from(
        rpn,
        rpn_pre_nms_top_n="nms_pre",
        rpn_post_nms_top_n="max_per_img max_num nms_post",
        rpn_nms_threshold="nms.iou_threshold nms.iou_thr nms_thr",
        rpn_min_size="min_bbox_size",
    )
    settings.copy_from(
        rcnn,
        score_threshold="score_thr",
        nms_threshold="nms.iou_threshold nms.iou_thr",
        max_detections="max_per_img",
        mask_threshold="mask_thr_binary",
    )
