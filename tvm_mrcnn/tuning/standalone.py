"""One operator at one shape, as `tune --op` names it."""

import math
from collections.abc import Mapping
from typing import Any

from tvm_mrcnn.compiler.dispatch import Dispatcher
from tvm_mrcnn.errors import InputError, nearest_names
from tvm_mrcnn.ops.conv import Conv
from tvm_mrcnn.ops.deform_sampling import Deformation
from tvm_mrcnn.ops.roi_pool import RoiPool
from tvm_mrcnn.ops.window import Window
from tvm_mrcnn.targets import Target
from tvm_mrcnn.tuning.tasks import Task, single_task

# 0 outputs: as many as channels
_CONV = {"outputs": 0, "kernel": 3, "stride": 1, "groups": 1, "relu": False, "after_relu": False}
_POOL = {"rois": 1000, "size": 7, "scale": 0.25, "sampling_ratio": 0, "aligned": True}
_SETTINGS: dict[str, dict[str, Any]] = {
    "conv2d": _CONV,
    "modulated_deform_conv2d": {**_CONV, "deform_groups": 1},
    "roi_align": _POOL,
    "deform_roi_pool": {**_POOL, "gamma": 0.1},
}


def operator_task(name: str, shape: str | None, given: Mapping[str, Any], target: Target, precision: str) -> Task:
    if name not in _SETTINGS:
        raise InputError(f"There is no operator {name!r}. {nearest_names(name, _SETTINGS)}")
    parts = (shape or "").split(",")
    if len(parts) != 4 or not all(part.strip().isdecimal() and int(part) > 0 for part in parts):
        raise InputError("--op needs the input's --shape N,C,H,W, such as 1,256,50,68.")
    images, channels, height, width = map(int, parts)
    chosen, dtype = _checked(name, given), Dispatcher(target, precision).dtype
    if "rois" in chosen:
        bins, ratio = (chosen["size"],) * 2, chosen["sampling_ratio"]
        scales, gamma = (float(chosen["scale"]),), chosen.get("gamma")
        pool = RoiPool(channels, bins, scales, ratio, chosen["aligned"], gamma=gamma, dtype=dtype)
        return single_task(name, pool, (chosen["rois"], images, height, width), target)
    outputs, groups = chosen["outputs"] or channels, chosen["groups"]
    if channels % groups or outputs % groups or channels % chosen.get("deform_groups", 1):
        raise InputError("The groups must divide the channels.")
    conv = Conv(
        channels,
        outputs,
        Window.square(chosen["kernel"], chosen["stride"]),
        groups,
        "relu" if chosen["relu"] else "none",
        deformation=Deformation(chosen["deform_groups"]) if "deform_groups" in chosen else None,
        dtype=dtype,
        int16=precision == "int16",
        rectified=chosen["after_relu"],
    )
    return single_task(name, conv, (images, height, width), target)


def _checked(name: str, given: Mapping[str, Any]) -> dict[str, Any]:
    usual = _SETTINGS[name]
    for key, value in given.items():
        if key not in usual:
            raise InputError(f"{name} has no setting {key!r}. {nearest_names(key, usual)}")
        kind = type(usual[key])
        fits = type(value) is kind or (kind is float and type(value) is int)
        if not fits or (kind is not bool and value != usual[key] and not 0 < value < math.inf):
            wanted = {bool: "true or false", int: "a positive whole number", float: "a positive number"}[kind]
            raise InputError(f"{key} must be {wanted}, not {value!r}.")
    return {**usual, **given}
