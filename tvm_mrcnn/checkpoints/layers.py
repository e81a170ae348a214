"""From a family's keys to canonical weights: every key accounted for, BatchNorm folded, classes in one order."""

import re
from collections.abc import Mapping

import numpy as np

from tvm_mrcnn.checkpoints.architecture import Architecture
from tvm_mrcnn.checkpoints.keymap import KeyMap
from tvm_mrcnn.checkpoints.messages import listed
from tvm_mrcnn.errors import CheckpointError

_STATISTICS = ("running_mean", "running_var")
_NORM_PARTS = ("weight", "bias", *_STATISTICS)
_IN_BACKBONE = re.compile(r"stem|stage\d+\.\d+\.\w+")
# What a surplus key tells of the model, in any family's words.
_UNSUPPORTED = {
    r"keypoint": "Keypoint heads",
    r"(box_head|bbox_head|box_predictor)\.\d+\.[a-z]": "Cascade heads",
    r"\.gn\d*\.": "GroupNorm layers",
    r"sem_seg|semantic": "Semantic segmentation heads",
    r"extra_blocks|top_block|top_blocks": "Pyramid levels made by extra convolutions",
    r"\.stem\.\d": "Deep stems (ResNet-C and -D)",
}


class Layers:
    """A checkpoint's arrays, grouped by canonical layer."""

    def __init__(self, state: Mapping[str, np.ndarray], keys: KeyMap) -> None:
        self._keys = keys
        self._parts: dict[str, dict[str, np.ndarray]] = {}
        self._origins: dict[str, str] = {}
        self._surplus: list[str] = []
        for key, array in state.items():
            origin, _, part = key.rpartition(".")
            layer = keys.canonical(origin)
            known = (*_NORM_PARTS, "num_batches_tracked") if layer and layer.endswith(".norm") else ("weight", "bias")
            if layer and part in known and self._origins.setdefault(layer, origin) == origin:
                self._parts.setdefault(layer, {})[part] = array
            else:
                self._surplus.append(key)
        self.architecture = Architecture(layer.removesuffix(".norm") for layer in self._parts)

    def origin(self, layer: str) -> str:
        """The name that the checkpoint has, or would have, for a canonical layer."""
        return self._origins.get(layer) or self._keys.source(layer) or layer

    def shape(self, layer: str) -> tuple[int, ...]:
        """Of a layer's weight; empty if it has none."""
        return np.shape(self._parts.get(layer, {}).get("weight", 0))

    def variances(self) -> dict[str, np.ndarray]:
        return {self.origin(k): parts["running_var"] for k, parts in self._parts.items() if "running_var" in parts}

    def supply_statistics(self) -> bool:
        """Gives mean 0 and variance 1 to the backbone's norms if none has statistics, and says whether it did."""
        norms = [parts for layer, parts in self._parts.items() if re.match(r"st.*\.norm", layer) and "weight" in parts]
        if not norms or any(name in parts for parts in norms for name in _STATISTICS):
            return False
        for parts in norms:
            parts.update(running_mean=np.zeros_like(parts["weight"]), running_var=np.ones_like(parts["weight"]))
        return True

    def check_keys(self, family: str, also_required: set[str]) -> None:
        self._refuse_group_norm()
        misplaced = self.architecture.surplus()
        surplus = self._surplus + [
            f"{self.origin(layer)}.{part}"
            for layer, parts in self._parts.items()
            for part in parts
            if layer.removesuffix(".norm") in misplaced
        ]
        wanted = (self.architecture.required() | self.architecture.layers | also_required) - misplaced
        missing = [key for layer in wanted for key in self._missing(layer)]
        if missing or surplus:
            lines = [f"The checkpoint is not a whole {family} Mask R-CNN on a ResNet and an FPN."]
            lines += [f"Missing keys: {listed(missing)}."] if missing else []
            lines += [f"Surplus keys: {listed(surplus)}."] if surplus else []
            lines += [f"{what} are not supported." for sign, what in _UNSUPPORTED.items() if _any_has(sign, surplus)]
            raise CheckpointError("\n".join(lines))

    def _missing(self, layer: str) -> list[str]:
        norm = f"{layer}.norm"
        normalised = norm in self._parts or _IN_BACKBONE.fullmatch(layer)
        wanted = {layer: ("weight",), norm: _NORM_PARTS} if normalised else {layer: ("weight", "bias")}
        return [
            f"{self.origin(name)}.{part}"
            for name, parts in wanted.items()
            for part in parts
            if part not in self._parts.get(name, {})
        ]

    def _refuse_group_norm(self) -> None:
        bare = [
            self.origin(layer)
            for layer, parts in self._parts.items()
            if layer.endswith(".norm") and set(parts) == {"weight", "bias"}
        ]
        if bare:
            raise CheckpointError(
                f"These layers have no running_mean and running_var: {listed(bare, most=6)}. Either those keys were "
                "lost, or the layers are GroupNorm or LayerNorm, which are not supported."
            )

    def check_values(self) -> None:
        arrays = {
            f"{self.origin(layer)}.{part}": array
            for layer, parts in self._parts.items()
            for part, array in parts.items()
            if part != "num_batches_tracked"
        }
        if wrong := [key for key, array in arrays.items() if array.dtype.kind != "f"]:
            raise CheckpointError(f"These weights are not floating-point: {listed(wrong)}. Use the unquantised model.")
        if wrong := [key for key, array in arrays.items() if not np.isfinite(array).all()]:
            raise CheckpointError(
                f"These weights hold NaN or infinity: {listed(wrong)}. If training diverged, use an earlier checkpoint."
            )

    def folded(self, eps: float) -> dict[str, np.ndarray]:
        """Canonical float32 weights."""
        weights = {}
        for layer in sorted(self.architecture.layers):
            parts = self._parts[layer]
            with np.errstate(all="ignore"):  # what is not finite is reported, by layer
                pair = self._fold(layer, eps) if f"{layer}.norm" in self._parts else (parts["weight"], parts["bias"])
                weights[f"{layer}.weight"], weights[f"{layer}.bias"] = (np.asarray(x, np.float32, "C") for x in pair)
        return weights

    def _fold(self, layer: str, eps: float) -> tuple[np.ndarray, np.ndarray]:
        parts, norm = self._parts[layer], f"{layer}.norm"
        channels = parts["weight"].shape[:1]
        vectors = {f"{self.origin(norm)}.{part}": self._parts[norm][part] for part in _NORM_PARTS}
        vectors[f"{self.origin(layer)}.bias"] = parts.get("bias", np.zeros(channels))
        if wrong := [f"{key} {vector.shape}" for key, vector in vectors.items() if vector.shape != channels]:
            raise CheckpointError(
                f"The shape of {self.origin(layer)}.weight, {parts['weight'].shape}, does not fit {listed(wrong)}."
            )
        gain, shift, mean, variance, bias = (vector.astype(np.float64) for vector in vectors.values())
        scale = gain / np.sqrt(variance + eps)
        weight = (parts["weight"] * scale.reshape(-1, *[1] * (parts["weight"].ndim - 1))).astype(np.float32)
        bias = (shift + (bias - mean) * scale).astype(np.float32)
        if not (np.isfinite(weight).all() and np.isfinite(bias).all()):
            raise CheckpointError(
                f"Folding {self.origin(norm)} into its convolution gives NaN or infinity: its least variance is "
                f"{variance.min():g} and bn_eps is {eps:g}. If the model had another epsilon, use --set bn_eps=VALUE."
            )
        return weight, bias


def _any_has(pattern: str, keys: list[str]) -> bool:
    return any(re.search(pattern, key) for key in keys)


def order_classes(weights: dict[str, np.ndarray], background_first: bool) -> None:
    """Puts the background's score first, and drops the box and the mask that some families predict for it."""
    for part in ("weight", "bias"):
        if not background_first:
            weights[f"box.scores.{part}"] = np.roll(weights[f"box.scores.{part}"], 1, axis=0)
            continue
        weights[f"box.deltas.{part}"] = weights[f"box.deltas.{part}"][4:]
        if f"mask.logits.{part}" in weights:
            weights[f"mask.logits.{part}"] = weights[f"mask.logits.{part}"][1:]
