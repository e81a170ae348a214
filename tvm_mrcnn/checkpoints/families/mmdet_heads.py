"""The `roi_head` of an MMDetection config: one box head or a cascade, and the heads that run on each detection."""

import contextlib
from typing import Any

from tvm_mrcnn.checkpoints.claims import Claims
from tvm_mrcnn.checkpoints.configs.values import Section, UnreadableError
from tvm_mrcnn.checkpoints.families.mmdet_sections import Reader, check_keys, delta_weights
from tvm_mrcnn.spec.stages import numbered

_CASCADE = "num_stages stage_loss_weights"
_HYBRID = "interleaved mask_info_flow semantic_roi_extractor semantic_head semantic_fusion"
# The keys that each kind of head adds to the usual ones.
_KINDS = {
    "StandardRoIHead": "shared_head",
    "PISARoIHead": "",  # it differs in training alone
    "MaskScoringRoIHead": "mask_iou_head",
    "CascadeRoIHead": _CASCADE,
    "HybridTaskCascadeRoIHead": f"{_CASCADE} {_HYBRID}",
}
# The shared convolutions and fully connected layers of each box head.
_BOX_HEADS = {"Shared2FCBBoxHead": (0, 2), "Shared4Conv1FCBBoxHead": (4, 1), "ConvFCBBoxHead": (0, 0)}
_POOL_BRANCHES = {"RoIAlign": (), "DeformRoIPoolPack": ("offset",), "ModulatedDeformRoIPoolPack": ("offset", "mask")}
_MOST_STAGES = 99


def level_bounds(finest_scale: float, levels: int) -> list[float]:
    """Its levels count from the pyramid's first, whatever the stride there."""
    return [finest_scale * (2**level - 1e-6) for level in range(1, levels)]


def read(reader: Reader, roi_head: Section, is_version_3: bool) -> None:
    settings, claims, kind = reader.settings, Claims(roi_head, reader.layers), roi_head.allow_kind(*_KINDS)
    check_keys(roi_head, f"bbox_roi_extractor bbox_head mask_roi_extractor mask_head {_KINDS[kind]}")
    stages = roi_head.get("num_stages", 1)
    if not isinstance(stages, int) or not 0 < stages <= _MOST_STAGES:
        raise roi_head.refusal("num_stages", f"it must be from 1 to {_MOST_STAGES}")
    shared, boxes = roi_head.section("shared_head"), _per_stage(roi_head, "bbox_head", stages)
    _read_shared(reader, shared, claims)
    claims.exactly("num_stages", stages, r"box\d*\.scores", (f"{numbered('box', i)}.scores" for i in range(stages)))
    for index, head in enumerate(boxes):
        _read_box_head(reader, head, numbered("box", index), bool(shared))
    settings.read("box_delta_weights", lambda: delta_weights(boxes[0].section("bbox_coder")))
    later = [head.section("bbox_coder") for head in boxes[1:]]
    settings.read("cascade_delta_weights", lambda: [delta_weights(coder) or [10, 10, 5, 5] for coder in later])

    box_extractors = _per_stage(roi_head, "bbox_roi_extractor", stages)
    box_extractors[0].allow_kind("SingleRoIExtractor")
    levels = box_extractors[0].leading("featmap_strides", settings.detector.neck.strides)
    for extractor in box_extractors:
        _read_extractor(reader, extractor, "box", levels)
    masks = _per_stage(roi_head, "mask_head", stages) if roi_head.sections("mask_head") else []
    claims.exactly(
        "mask_head", len(masks), r"mask\d*\.logits", (f"{numbered('mask', i)}.logits" for i in range(len(masks)))
    )
    for index, head in enumerate(masks):
        _read_mask_head(reader, head, numbered("mask", index))
    own_extractor = bool(roi_head.sections("mask_roi_extractor"))
    for extractor in (
        _per_stage(roi_head, "mask_roi_extractor", stages) if own_extractor and masks else box_extractors[: len(masks)]
    ):
        _read_extractor(reader, extractor, "mask", levels)
    _read_mask_scoring(roi_head.section("mask_iou_head"), claims)
    _read_semantics(reader, roi_head)
    hybrid = kind == "HybridTaskCascadeRoIHead"
    # Version 3 runs all of a hybrid cascade's mask heads, and then keeps the last one's result alone.
    settings.read("cascade_masks", lambda: "last" if hybrid and is_version_3 else "mean")
    if hybrid and not roi_head.get("mask_info_flow", True):
        reader.layers.drop(r"mask\d*\.inflow")
    else:
        flows = (f"{numbered('mask', i)}.inflow" for i in range(1, len(masks) * hybrid))
        claims.exactly("mask_info_flow", hybrid, r"mask\d+\.inflow", flows)


def _per_stage(roi_head: Section, key: str, stages: int) -> list[Section]:
    """One config serves every stage."""
    given = roi_head.sections(key) or [roi_head.section(key)]
    if len(given) not in (1, stages):
        raise roi_head.refusal(key, f"it lists {len(given)} for {stages} stage(s)")
    return given * (stages // len(given))


def _read_shared(reader: Reader, shared: Section, claims: Claims) -> None:
    shared.allow_kind("ResLayer")
    check_keys(shared, "depth style norm_cfg norm_eval with_cp", stage=3, stride=2, dilation=1)
    claims.exactly(
        "shared_head", bool(shared), r"shared\.\d+\.conv1", (f"shared.{b}.conv1" for b in range(3 * bool(shared)))
    )
    if shared:
        reader.convolutions(shared, r"shared\.\d+\.(conv\d|shortcut)", always_normed=True)
        reader.agree("stride_in_1x1", lambda: shared.get("style") == "caffe", shared, "style")


def _read_box_head(reader: Reader, head: Section, name: str, after_shared: bool) -> None:
    convolutions, fcs = _BOX_HEADS.get(head.allow_kind(*(["BBoxHead"] if after_shared else _BOX_HEADS)), (0, 0))
    shapes = "in_channels conv_out_channels fc_out_channels roi_feat_size num_classes reg_class_agnostic with_avg_pool"
    others = "num_shared_convs num_shared_fcs bbox_coder conv_cfg norm_cfg cls_predictor_cfg reg_predictor_cfg"
    branches = dict.fromkeys(("num_cls_convs", "num_cls_fcs", "num_reg_convs", "num_reg_fcs"), 0)
    check_keys(head, f"{shapes} {others}", with_cls=True, with_reg=True, predict_box_type="hbox", **branches)
    head.allow("with_avg_pool", after_shared, default=False)
    for key in ("cls_predictor_cfg", "reg_predictor_cfg"):
        head.section(key).allow_kind("Linear")
    # A few losses bring their own activation, which takes the place of the softmax.
    head.section("loss_cls").allow_kind("CrossEntropyLoss", "FocalLoss")
    convolutions, fcs = head.get("num_shared_convs", convolutions), head.get("num_shared_fcs", fcs)
    if not fcs and not after_shared:
        raise head.refusal("num_shared_fcs", "the box head needs a fully connected layer")
    claims = Claims(head, reader.layers)
    claims.series("num_shared_convs", convolutions, f"{name}.conv")
    claims.series("num_shared_fcs", fcs, f"{name}.fc")
    reader.convolutions(head, rf"{name}\.conv\d+")
    with contextlib.suppress(UnreadableError):  # often counted from a file, and the weights tell it anyway
        claims.classes("num_classes", head.get("num_classes", 80))


def _read_mask_head(reader: Reader, head: Section, name: str) -> None:
    hybrid = head.allow_kind("FCNMaskHead", "HTCMaskHead") == "HTCMaskHead"
    shapes = (
        "num_convs roi_feat_size in_channels conv_out_channels num_classes class_agnostic" + " with_conv_res" * hybrid
    )
    check_keys(head, f"{shapes} upsample_cfg predictor_cfg conv_cfg norm_cfg", conv_kernel_size=3)
    head.section("upsample_cfg").allow_kind("deconv", "ConvTranspose2d")
    check_keys(head.section("upsample_cfg"), "", scale_factor=2)
    head.section("predictor_cfg").allow_kind("Conv", "Conv2d")
    Claims(head, reader.layers).series("num_convs", head.get("num_convs", 4), f"{name}.conv")
    reader.convolutions(head, rf"{name}\.(conv\d+|inflow)")


def _read_mask_scoring(head: Section, claims: Claims) -> None:
    head.allow_kind("MaskIoUHead")
    check_keys(head, "num_convs num_fcs roi_feat_size in_channels conv_out_channels fc_out_channels num_classes")
    claims.series("mask_iou_head.num_convs", head.get("num_convs", 4) if head else 0, "mask_score.conv")
    claims.series("mask_iou_head.num_fcs", head.get("num_fcs", 2) if head else 0, "mask_score.fc")


def _read_semantics(reader: Reader, roi_head: Section) -> None:
    head, strides = roi_head.section("semantic_head"), reader.settings.detector.neck.strides
    claims = Claims(roi_head, reader.layers)
    head.allow_kind("FusedSemanticHead")
    claims.series("semantic_head.num_ins", head.get("num_ins", 0), "semantic.lateral")
    claims.series("semantic_head.num_convs", head.get("num_convs", 4) if head else 0, "semantic.conv")
    if not head:
        return
    shapes = "num_convs in_channels conv_out_channels num_classes seg_scale_factor ignore_label"
    check_keys(head, f"{shapes} conv_cfg norm_cfg", num_ins=len(strides), fusion_level=1)
    roi_head.allow("semantic_fusion", ("bbox", "mask"), ("mask", "bbox"))
    reader.convolutions(head, r"semantic\.\w+")
    extractor = roi_head.section("semantic_roi_extractor")  # it must pool as the mask head does, from its one level
    extractor.allow("featmap_strides", strides[1:2])
    extractor.section("roi_layer").allow_kind("RoIAlign")
    _read_roi_layer(reader, extractor.section("roi_layer"), "mask")


def _read_extractor(reader: Reader, extractor: Section, head: str, levels: int) -> None:
    extractor.allow_kind("SingleRoIExtractor")
    check_keys(extractor, "roi_layer out_channels featmap_strides finest_scale")
    extractor.allow("featmap_strides", reader.settings.detector.neck.strides[:levels])
    layer = extractor.section("roi_layer")
    kind = _read_roi_layer(reader, layer, head)
    Claims(layer, reader.layers).pooling("type", kind, head, _POOL_BRANCHES[kind], levels)
    reader.settings.read(f"{head}_pool_gamma", lambda: layer.get("gamma"))
    reader.agree(
        "roi_level_bounds", lambda: level_bounds(extractor.get("finest_scale", 56), levels), extractor, "finest_scale"
    )


def _read_roi_layer(reader: Reader, layer: Section, head: str) -> str:
    kind = layer.allow_kind(*_POOL_BRANCHES)
    free = "output_size out_size sampling_ratio sample_num"
    free += " aligned use_torchvision" if kind == "RoIAlign" else " output_channels deform_fc_channels gamma"
    check_keys(layer, free, pool_mode="avg")
    reader.agree(f"{head}_pool_size", lambda: _side(layer), layer, "output_size")
    reader.agree(
        f"{head}_sampling_ratio",
        lambda: max(0, layer.first("sampling_ratio", "sample_num", default=0)),
        layer,
        "sampling_ratio",
    )
    reader.agree(f"{head}_pool_aligned", lambda: layer.get("aligned", True), layer, "aligned")
    return kind


def _side(layer: Section) -> Any:
    size = layer.first("output_size", "out_size")
    if isinstance(size, list | tuple) and len(set(size)) != 1:
        raise layer.refusal("output_size", "it must be square")
    return size[0] if isinstance(size, list | tuple) else size
