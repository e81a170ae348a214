"""Rewrites what earlier versions of MMDetection spell otherwise, so that the family reads one layout."""

import re
from typing import Any

from tvm_mrcnn.checkpoints.configs.values import Section

_ROI_PARTS = ("bbox_roi_extractor", "bbox_head", "mask_roi_extractor", "mask_head", "num_stages")
_ANCHOR_KEYS = {"anchor_scales": "scales", "anchor_ratios": "ratios", "anchor_strides": "strides"}
_ANCHOR_KEYS |= {"anchor_base_sizes": "base_sizes"}
_EARLY_LAYOUT = (
    "The config has the layout of MMDetection 1.x, and the weights that of 2.x. It is read with 2.x's conventions, "
    "such as aligned RoIAlign. To be sure of the settings, pass the model's 2.x or 3.x config with --config."
)


def current(config: Section, version: Any, classes: int) -> tuple[Section, list[str]]:
    """The config, and doubts about it. `version` is the one in the checkpoint, and `classes` the weights' count."""
    doubts: list[str] = []

    def change(values: dict[Any, Any]) -> None:
        model = _dict(values.get("model"))
        doubts.extend([_EARLY_LAYOUT] * _from_version_1(model, classes))
        if "data_preprocessor" in values:  # mmengine's Runner hands it to a model that has none
            model.setdefault("data_preprocessor", values["data_preprocessor"])
        test = _dict(model.get("test_cfg") or values.get("test_cfg"))
        if test.get("keep_all_stages") is False:
            del test["keep_all_stages"]
        # Up to 2.9, nms_post limits the proposals and max_num is not used. From 2.10 on it is the other way round.
        rpn, numbers = (
            _dict(test.get("rpn")),
            re.match(r"(\d{1,3})\.(\d{1,3})", version if isinstance(version, str) else ""),
        )
        early = tuple(map(int, numbers.groups())) < (2, 10) if numbers else not model.get("test_cfg")
        if early and "nms_post" in rpn:
            rpn.setdefault("max_per_img", rpn["nms_post"])

    return config.rewritten(change), doubts


def _from_version_1(model: dict[Any, Any], classes: int) -> bool:
    """Models that were trained while 2.0 was being written have all or some of 1.x's layout."""
    rpn = _dict(model.get("rpn_head"))
    moved = {key: model.pop(key) for key in _ROI_PARTS if key in model and "roi_head" not in model and rpn}
    if moved:
        model["roi_head"] = {"type": "CascadeRoIHead" if "num_stages" in moved else "StandardRoIHead", **moved}
    anchors = {new: rpn.pop(old) for old, new in _ANCHOR_KEYS.items() if old in rpn}
    if anchors:
        rpn["anchor_generator"] = {"scales": [8, 16, 32], "ratios": [0.5, 1, 2], **anchors}
    heads = [rpn]
    for key in ("bbox_head", "mask_head"):
        part = _dict(model.get("roi_head")).get(key)
        heads += map(_dict, part if isinstance(part, list | tuple) else [part])
    for head in heads:
        if coder := {key: head.pop(key) for key in ("target_means", "target_stds") if key in head}:
            head["bbox_coder"] = coder if "target_stds" in coder else {}
        if head.get("type") == "SharedFCBBoxHead":
            head.update(type="ConvFCBBoxHead", num_shared_fcs=head.pop("num_fcs", 2))
        if (moved or anchors) and head is not rpn and head.get("num_classes") == classes + 1:  # with the background
            head["num_classes"] = classes
    if "modulated" in (dcn := _dict(_dict(model.get("backbone")).get("dcn"))):
        dcn["type"] = "DCNv2" if dcn.pop("modulated") else "DCN"
    return bool(moved or anchors)


def _dict(value: Any) -> dict[Any, Any]:
    return value if isinstance(value, dict) else {}
