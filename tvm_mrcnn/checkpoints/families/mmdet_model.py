"""The `model` and `test_cfg` of an MMDetection config. Its backbone and its `roi_head` have files of their own."""

from tvm_mrcnn.checkpoints.claims import Claims
from tvm_mrcnn.checkpoints.configs.values import Section
from tvm_mrcnn.checkpoints.families import mmdet_backbones, mmdet_heads
from tvm_mrcnn.checkpoints.families.mmdet_sections import Reader, check_keys, delta_weights
from tvm_mrcnn.checkpoints.family import reading_backbone
from tvm_mrcnn.checkpoints.layers import Layers
from tvm_mrcnn.checkpoints.settings import Settings
from tvm_mrcnn.errors import CheckpointError

_DETECTORS = ("MaskRCNN", "FasterRCNN", "TwoStageDetector", "CascadeRCNN", "HybridTaskCascade", "MaskScoringRCNN")


def read(settings: Settings, config: Section, layers: Layers) -> None:
    model, reader = config.section("model"), Reader(settings, layers)
    if not model:
        raise CheckpointError(f"There is no `model` in {config.file}. Pass the model's own config with --config.")
    model.allow_kind(*_DETECTORS)
    check_keys(model, "data_preprocessor backbone neck rpn_head roi_head test_cfg")
    for part in ("backbone", "rpn_head", "roi_head")[bool(settings.imported) :]:
        if not any(model.sections(part)):
            raise model.refusal(part, "a model without one is not a Mask R-CNN")
    if not settings.imported:
        with reading_backbone():
            mmdet_backbones.read(reader, model.section("backbone"))
            _read_neck(reader, model)
    _read_rpn(settings, model.section("rpn_head"), layers)
    is_version_3 = any(map(config.section, ("model.data_preprocessor", "data_preprocessor", "test_dataloader")))
    mmdet_heads.read(reader, model.section("roi_head"), is_version_3)
    _read_test_cfg(settings, model.section("test_cfg") or config.section("test_cfg"))  # outside it before 2.9


def _read_neck(reader: Reader, model: Section) -> None:
    neck, *others = model.sections("neck") or [model.section("neck")]
    for part in (neck, *others):
        part.allow_kind("FPN")
    if others:
        raise model.refusal("neck", "it must be a single FPN")
    if bool(neck) != reader.layers.shapes.has(r"fpn\."):
        raise Claims(model, reader.layers).contradiction(
            "neck", neck.kind(), f"the checkpoint has {'no' if neck else 'an'} FPN"
        )
    free = "in_channels out_channels num_outs start_level end_level conv_cfg norm_cfg no_norm_on_lateral upsample_cfg"
    check_keys(neck, f"{free} relu_before_extra_convs extra_convs_on_inputs", add_extra_convs=False)
    neck.allow("upsample_cfg", {"mode": "nearest"}, {"mode": "nearest", "scale_factor": 2})
    neck.allow("num_outs", len(reader.settings.detector.neck.strides))
    reader.convolutions(neck, r"fpn\.\w+")


def _read_rpn(settings: Settings, rpn: Section, layers: Layers) -> None:
    rpn.allow_kind("RPNHead")
    check_keys(rpn, "in_channels feat_channels num_convs anchor_generator bbox_coder", num_classes=1)
    if rpn.section("loss_cls"):
        rpn.allow("loss_cls.use_sigmoid", True, default=rpn.section("loss_cls").kind() == "FocalLoss")
    settings.read("rpn_delta_weights", lambda: delta_weights(rpn.section("bbox_coder")))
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


def _read_test_cfg(settings: Settings, test: Section) -> None:
    check_keys(test, "rpn rcnn")
    rpn, rcnn = test.section("rpn"), test.section("rcnn")
    # nms_post, max_num, nms_thr and iou_thr are the names in early 2.x.
    check_keys(rpn, "nms_pre max_per_img max_num nms_post nms nms_thr min_bbox_size", nms_across_levels=False)
    check_keys(rcnn, "score_thr nms max_per_img mask_thr_binary")
    rpn.section("nms").allow_kind("nms")
    check_keys(rpn.section("nms"), "iou_threshold iou_thr split_thr", class_agnostic=False, offset=0)
    _read_nms(settings, rcnn.section("nms"))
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


def _read_nms(settings: Settings, nms: Section) -> None:
    free = "iou_threshold iou_thr split_thr class_agnostic"
    if nms.allow_kind("nms", "soft_nms") == "soft_nms":
        free += " method sigma min_score"
        nms.allow("method", "linear", "gaussian", "naive")
        settings.assume(nms_threshold=0.3)
        settings.read("soft_nms", lambda: nms.get("method", "linear"))
        settings.copy_from(nms, soft_nms_sigma="sigma", soft_nms_min_score="min_score")
    check_keys(nms, free, offset=0)
    settings.copy_from(nms, class_agnostic_nms="class_agnostic")
