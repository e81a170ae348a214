"""The RoI heads of a Detectron2 YAML config: C4's, the standard and the cascade, with masks, points and keypoints."""

import functools
from collections.abc import Mapping

import numpy as np

from tvm_mrcnn.checkpoints.claims import Claims
from tvm_mrcnn.checkpoints.configs.values import Section
from tvm_mrcnn.checkpoints.layers import Layers
from tvm_mrcnn.checkpoints.settings import Settings
from tvm_mrcnn.spec.stages import numbered

BATCH_NORMS = ("FrozenBN", "BN", "SyncBN", "nnSyncBN", "naiveSyncBN", "naiveSyncBN_N")
CASCADE_WEIGHTS = ((10, 10, 5, 5), (20, 20, 10, 10), (30, 30, 15, 15))  # the framework's default
_POOLERS = ("ROIAlignV2", "ROIAlign")
# The keys that are read here, that the weights' shapes tell, or that only training uses.
KEYS = (
    r"MODEL\.(MASK_ON|KEYPOINT_ON|ROI_HEADS\.(NAME|NUM_CLASSES|\w+_APPEND_GT)|ROI_BOX_CASCADE_HEAD\.\w+)",
    r"MODEL\.ROI_(BOX|MASK|KEYPOINT)_HEAD\.(NAME|NORM|POOLER_(TYPE|RESOLUTION|SAMPLING_RATIO)|NUM_FC|NUM_CONV|\w+_DIMS?)",
    r"MODEL\.ROI_BOX_HEAD\.(BBOX_REG_WEIGHTS|USE_SIGMOID_CE|CLS_AGNOSTIC_\w+|TRAIN_ON_PRED_BOXES|\w*FED_LOSS\w*)",
    r"MODEL\.ROI_MASK_HEAD\.(CLS_AGNOSTIC_MASK|IN_FEATURES|OUTPUT_SIDE_RESOLUTION|POINT_HEAD_ON)",
    r"MODEL\.(POINT_HEAD|IMPLICIT_POINTREND)\.\w+",
)


def with_norms(*pairs: tuple[str, str]) -> list[tuple[str, str]]:
    return [(source + tail, canonical + tail) for source, canonical in pairs for tail in ("", ".norm")]


def key_pairs(state: Mapping[str, np.ndarray]) -> list[tuple[str, str]]:
    cascade = any(key.startswith("roi_heads.box_predictor.0.") for key in state)
    pairs: list[tuple[str, str]] = []
    for index, name in ((".0", "box"), (".{n}", "box{n}")) if cascade else (("", "box"),):
        pairs += with_norms((f"box_head{index}.conv{{i+1}}", f"{name}.conv{{i}}"))
        pairs += [(f"box_head{index}.fc{{i+1}}", f"{name}.fc{{i}}")]
        pairs += [
            (f"box_predictor{index}.{a}", f"{name}.{b}") for a, b in (("cls_score", "scores"), ("bbox_pred", "deltas"))
        ]
    pairs += with_norms(
        ("res5.{b}.conv{i}", "shared.{b}.conv{i}"),
        ("res5.{b}.shortcut", "shared.{b}.shortcut"),
        ("mask_head.mask_fcn{i+1}", "mask.conv{i}"),
    )
    pairs += [("mask_head.deconv", "mask.upsample"), ("mask_head.predictor", "mask.logits")]
    pairs += [("keypoint_head.conv_fcn{i+1}", "keypoint.conv{i}"), ("keypoint_head.score_lowres", "keypoint.logits")]
    for coarse, point in (("mask_head.coarse_head", "mask_head.point_head"), ("mask_coarse_head", "mask_point_head")):
        pairs += [
            (f"{coarse}.reduce_channel_dim_conv", "coarse.narrow"),
            (f"{coarse}.reduce_spatial_dim_conv", "coarse.shrink"),
        ]
        pairs += [(f"{coarse}.{fc}{{i+1}}", "coarse.fc{i}") for fc in ("fc", "coarse_mask_fc")]
        pairs += [
            (f"{coarse}.prediction", "coarse.logits"),
            (f"{point}.fc{{i+1}}", "point.fc{i}"),
            (f"{point}.predictor", "point.logits"),
        ]
    return [(f"roi_heads.{source}", canonical) for source, canonical in pairs]


def read_norm(layers: Layers, model: Section, key: str, pattern: str, *others: str) -> None:
    """`others` are the values that `key` can have besides a BatchNorm and GroupNorm, its default first."""
    model.allow(key, *others, *BATCH_NORMS, "GN")
    if model.get(key) == "GN":
        Claims(model, layers).group_norms(key, "GN", pattern)


def read(settings: Settings, layers: Layers, model: Section) -> None:
    model.allow("ROI_HEADS.NAME", "Res5ROIHeads", "StandardROIHeads", "CascadeROIHeads", "PointRendROIHeads")
    claims, kind = Claims(model, layers), model.get("ROI_HEADS.NAME", "Res5ROIHeads")
    shared, cascade = kind == "Res5ROIHeads", kind == "CascadeROIHeads"
    claims.exactly("ROI_HEADS.NAME", kind, r"shared\.\d+\.conv1", (f"shared.{b}.conv1" for b in range(3 * shared)))
    _read_boxes(settings, layers, model, shared, cascade)
    claims.classes("ROI_HEADS.NUM_CLASSES", model.get("ROI_HEADS.NUM_CLASSES", 80))

    masks, name = bool(model.get("MASK_ON")), model.get("ROI_MASK_HEAD.NAME")
    points = masks and (name in ("PointRendMaskHead", "CoarseMaskHead") or kind == "PointRendROIHeads")
    claims.masks("MASK_ON", masks and not points)
    claims.exactly("ROI_MASK_HEAD.NAME", name, r"point\.logits", ["point.logits"] * points)
    if points:
        _read_points(settings, model, claims)
    elif masks:
        model.allow("ROI_MASK_HEAD.NAME", "MaskRCNNConvUpsampleHead")
        read_norm(layers, model, "ROI_MASK_HEAD.NORM", r"mask\.conv", "")
        claims.series("ROI_MASK_HEAD.NUM_CONV", model.get("ROI_MASK_HEAD.NUM_CONV", 0), "mask.conv")
        _read_pooler(settings, model.section("ROI_BOX_HEAD" if shared else "ROI_MASK_HEAD"), "mask")

    keypoints, head = bool(model.get("KEYPOINT_ON")), model.section("ROI_KEYPOINT_HEAD")
    claims.exactly("KEYPOINT_ON", keypoints, r"keypoint\.logits", ["keypoint.logits"] * keypoints)
    if keypoints:
        head.allow("NAME", "KRCNNConvDeconvUpsampleHead")
        claims.series("ROI_KEYPOINT_HEAD.CONV_DIMS", np.size(head.get("CONV_DIMS", [512] * 8)), "keypoint.conv")
        _read_pooler(settings, head, "keypoint")


def _read_boxes(settings: Settings, layers: Layers, model: Section, shared: bool, cascade: bool) -> None:
    head, claims = model.section("ROI_BOX_HEAD"), Claims(model, layers)
    head.allow("USE_SIGMOID_CE", False)
    _read_pooler(settings, head, "box")
    key = "ROI_BOX_CASCADE_HEAD.BBOX_REG_WEIGHTS"
    weights = model.get(key, CASCADE_WEIGHTS) if cascade else [head.get("BBOX_REG_WEIGHTS")]
    if not isinstance(weights, list | tuple) or not weights:
        raise model.refusal(key, "it must list four weights for each stage")
    names = [numbered("box", index) for index in range(len(weights))]
    claims.exactly(
        key if cascade and model.get(key) else "ROI_HEADS.NAME",
        f"{len(names)} box stage(s)",
        r"box\d*\.scores",
        (f"{name}.scores" for name in names),
    )
    settings.read("box_delta_weights", lambda: weights[0])
    settings.read("cascade_delta_weights", lambda: weights[1:])
    if shared:
        return
    head.allow("NAME", "FastRCNNConvFCHead", default="")
    if not head.get("NUM_FC"):
        raise head.refusal("NUM_FC", "the box head needs a fully connected layer")
    read_norm(layers, model, "ROI_BOX_HEAD.NORM", r"box\d*\.conv", "")
    for name in names:
        claims.series("ROI_BOX_HEAD.NUM_CONV", head.get("NUM_CONV", 0), f"{name}.conv")
        claims.series("ROI_BOX_HEAD.NUM_FC", head.get("NUM_FC"), f"{name}.fc")


def _read_points(settings: Settings, model: Section, claims: Claims) -> None:
    finest = [f"p{settings.detector.neck.strides[0].bit_length() - 1}"]
    model.allow("ROI_MASK_HEAD.POINT_HEAD_ON", True, default=False)
    model.allow("POINT_HEAD.NAME", "StandardPointHead")
    for key in ("ROI_MASK_HEAD.IN_FEATURES", "POINT_HEAD.IN_FEATURES"):
        model.allow(key, finest, default=["p2"])
    claims.series("ROI_MASK_HEAD.NUM_FC", model.get("ROI_MASK_HEAD.NUM_FC", 2), "coarse.fc")
    claims.series("POINT_HEAD.NUM_FC", model.get("POINT_HEAD.NUM_FC", 3), "point.fc")
    settings.copy_from(
        model,
        mask_pool_size="ROI_MASK_HEAD.POOLER_RESOLUTION",
        point_steps="POINT_HEAD.SUBDIVISION_STEPS",
        point_count="POINT_HEAD.SUBDIVISION_NUM_POINTS",
    )


def _read_pooler(settings: Settings, head: Section, name: str) -> None:
    head.allow("POOLER_TYPE", *_POOLERS)
    settings.read(f"{name}_pool_size", lambda: head.get("POOLER_RESOLUTION", 14))
    settings.read(f"{name}_sampling_ratio", lambda: head.get("POOLER_SAMPLING_RATIO", 0))
    settings.read(f"{name}_pool_aligned", functools.partial(bool, head.get("POOLER_TYPE", _POOLERS[0]) == _POOLERS[0]))
