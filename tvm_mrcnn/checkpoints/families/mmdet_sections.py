"""What the readers of an MMDetection config's parts share. Every key is read, known to be harmless, or refused."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np

from tvm_mrcnn.checkpoints.claims import Claims
from tvm_mrcnn.checkpoints.configs.values import Section
from tvm_mrcnn.checkpoints.layers import Layers
from tvm_mrcnn.checkpoints.settings import Settings

_TRAINING_KEY = re.compile(r"type|_scope_|init_cfg|pretrained|train_cfg|loss_\w+|reg_decoded_bbox")
_BATCH_NORMS = ("BN", "BN2d", "BatchNorm2d", "SyncBN", "SyncBatchNorm", "MMSyncBN", "FrozenBN")


def check_keys(section: Section, free: str, **fixed: Any) -> None:
    """The keys in `free` can have any value, and those in `fixed` only the one given. Others are refused."""
    for key, value in fixed.items():
        section.allow(key, value)
    for key in section.names():
        if key not in (*free.split(), *fixed) and not _TRAINING_KEY.fullmatch(key) and section.get(key) is not None:
            raise section.refusal(key, "its effect on the result is not reproduced")


def delta_weights(coder: Section) -> Any:
    """None without a coder: the head's own default then holds."""
    coder.allow_kind("DeltaXYWHBBoxCoder")
    check_keys(
        coder, "target_stds ctr_clamp use_box_type", target_means=(0, 0, 0, 0), clip_border=True, add_ctr_clamp=False
    )
    return [1 / std for std in coder.get("target_stds", (1, 1, 1, 1))] if coder else None


class Reader:
    """One model's settings and layers, as its parts are read."""

    def __init__(self, settings: Settings, layers: Layers) -> None:
        self.settings, self.layers, self._agreed = settings, layers, dict[str, Any]()

    def agree(self, name: str, value: Callable[[], Any], part: Section, key: str) -> None:
        """`Settings.read`, for a field that all the parts which have it must give alike."""
        self.settings.read(name, value)
        found = getattr(self.settings.config, name)
        if self._agreed.setdefault(name, found) != found:
            raise part.refusal(key, f"all layers must have the same {name}, and another has {self._agreed[name]}")

    def convolutions(self, part: Section, pattern: str, always_normed: bool = False) -> None:
        """Follow a part's `conv_cfg` and `norm_cfg` for the canonical layers that fit `pattern`."""
        conv, norm = part.section("conv_cfg"), part.section("norm_cfg")
        if conv.allow_kind("Conv2d", "Conv", "ConvWS", "ConvWS2d").startswith("ConvWS"):
            check_keys(conv, "", eps=1e-5)
            self.layers.change(pattern, _standardised)
        grouped = norm.allow_kind(*_BATCH_NORMS, "GN", "GroupNorm") not in _BATCH_NORMS
        check_keys(
            norm,
            "requires_grad eps momentum stats_mode" + " num_groups" * grouped,
            affine=True,
            track_running_stats=True,
        )
        if not isinstance(eps := norm.get("eps", 1e-5), int | float):
            raise norm.refusal("eps", "it must be a number")
        if grouped:
            Claims(part, self.layers).group_norms("norm_cfg", "GroupNorm", pattern)
            self.agree("norm_groups", lambda: norm.get("num_groups"), norm, "num_groups")
            self.agree("norm_eps", lambda: eps, norm, "eps")
        elif always_normed or (norm and self.layers.shapes.has(pattern)):
            self.agree("bn_eps", lambda: eps, norm, "eps")


def _standardised(weight: np.ndarray) -> np.ndarray:
    if weight.ndim != 4 or weight.dtype.kind != "f" or weight[:1].size < 2:  # reported later, by name
        return weight
    with np.errstate(all="ignore"):
        centred = weight - weight.mean((1, 2, 3), np.float64, keepdims=True)
        return centred / (centred.std((1, 2, 3), ddof=1, keepdims=True) + 1e-5)
