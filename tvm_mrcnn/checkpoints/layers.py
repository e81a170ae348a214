"""From a family's keys to canonical weights: every key accounted for, BatchNorm folded, classes in one order."""

import re
from collections.abc import Callable, Mapping

import numpy as np

from tvm_mrcnn.checkpoints.keymap import KeyMap
from tvm_mrcnn.checkpoints.messages import listed
from tvm_mrcnn.errors import CheckpointError
from tvm_mrcnn.spec.detector import Detector
from tvm_mrcnn.spec.layer import Shapes
from tvm_mrcnn.spec.table import Entry, Table

BODY = ("backbone.", "neck.")  # how every family's keys for the backbone and the neck begin
OTHER_BACKBONES = """\
A backbone or neck that is not built in can be compiled from its PyTorch module, with its weights loaded:
    module = torch.nn.Sequential(model.backbone, model.neck)  # or whichever returns the pyramid's levels
    tvm_mrcnn.compile_model(CHECKPOINT, config=CONFIG, backbone=module)"""
_STATISTICS = ("running_mean", "running_var")
_NORM_PARTS = ("weight", "bias", *_STATISTICS)
_BARE = ".array"  # how the canonical name of a parameter that is no layer's ends, such as a position embedding
NEARLY_NO_EPSILON = (
    "Half precision rounds variances under 3e-8 to 0: compile the float32 file, or else use --set bn_eps=3e-8."
)
# What a surplus key tells of the model, in any family's words.
_UNSUPPORTED = {
    r"sem_seg": "Semantic segmentation heads",
    r"extra_blocks|top_block|top_blocks": "Pyramid levels made by extra convolutions",
}


class Layers:
    """A checkpoint's arrays, grouped by canonical layer. A parameter that is no layer's counts as a weight alone."""

    def __init__(self, state: Mapping[str, np.ndarray], keys: KeyMap) -> None:
        self._keys = keys
        self._parts: dict[str, dict[str, np.ndarray]] = {}
        self._origins: dict[str, str] = {}
        self._surplus: list[str] = []
        self._unfolded: set[str] = set()
        for key, array in state.items():
            origin, _, part = key.rpartition(".")
            if (layer := keys.canonical(origin)) is None:
                layer, origin, part = keys.canonical(key), key, "weight"
                layer = layer if layer and layer.endswith(_BARE) else None
            known = (*_NORM_PARTS, "num_batches_tracked") if layer and layer.endswith(".norm") else ("weight", "bias")
            if layer and part in known and self._origins.setdefault(layer, origin) == origin:
                self._parts.setdefault(layer, {})[part] = array
            else:
                self._surplus.append(key)

    @property
    def shapes(self) -> Shapes:
        """Of the layers that are left once BatchNorm is folded."""
        names = {name if name in self._unfolded else name.removesuffix(".norm") for name in self._parts}
        return Shapes({name: self.shape(name) for name in names})

    def keep_norms(self, pattern: str, bare_only: bool = False) -> None:
        """The norms after the layers whose names begin so are GroupNorm or LayerNorm, and stay layers of their own."""
        norms = (name for name, parts in self._parts.items() if not (bare_only and _STATISTICS[0] in parts))
        self._unfolded.update(name for name in norms if name.endswith(".norm") and re.match(pattern, name))

    def drop(self, pattern: str) -> None:
        """Leave out the layers whose names begin so, which the framework holds and does not run."""
        self._parts = {name: parts for name, parts in self._parts.items() if not re.match(pattern, name)}

    def change(self, pattern: str, changed: Callable[[np.ndarray], np.ndarray], part: str = "weight") -> None:
        """Replace an array of each layer whose name fits, as the framework does before it uses it."""
        for name, parts in self._parts.items():
            if re.fullmatch(pattern, name) and part in parts:
                parts[part] = changed(parts[part])

    def origin(self, layer: str) -> str:
        """The name that the checkpoint has, or would have, for a canonical layer."""
        return self._origins.get(layer) or self._keys.source(layer) or layer

    def shape(self, layer: str) -> tuple[int, ...]:
        """Of a layer's weight; empty if it has none."""
        return np.shape(self._parts.get(layer, {}).get("weight", 0))

    def variances(self, pattern: str = "") -> dict[str, np.ndarray]:
        found = (name for name, parts in self._parts.items() if "running_var" in parts and re.match(pattern, name))
        return {self.origin(name): self._parts[name]["running_var"] for name in found}

    def supply_statistics(self) -> bool:
        """Gives mean 0 and variance 1 to the backbone's norms if none has statistics, and says whether it did."""
        folded = {layer: parts for layer, parts in self._parts.items() if layer not in self._unfolded}
        norms = [parts for layer, parts in folded.items() if re.match(r"s[th].*\.norm", layer) and "weight" in parts]
        if not norms or any(name in parts for parts in norms for name in _STATISTICS):
            return False
        for parts in norms:
            parts.update(running_mean=np.zeros_like(parts["weight"]), running_var=np.ones_like(parts["weight"]))
        return True

    def check_keys(self, family: str, entries: Mapping[str, Entry], also_required: set[str]) -> None:
        """`entries` is the table of the detector that these layers are part of."""
        self._refuse_bare_norms()
        surplus = self._surplus + [
            self._key(layer, part)
            for layer, parts in self._parts.items()
            for part in parts
            if layer.removesuffix(".norm") not in entries or (layer in self._unfolded and part in _STATISTICS)
        ]
        wanted = dict.fromkeys(also_required, Entry()) | dict(entries)
        missing = [key for layer, entry in wanted.items() for key in self._missing(layer, entry)]
        if missing or surplus:
            lines = [f"The checkpoint is not a whole {family} Mask R-CNN."]
            lines += [f"Missing keys: {listed(missing)}."] if missing else []
            lines += [f"Surplus keys: {listed(surplus)}."] if surplus else []
            lines += [f"{what} are not supported." for sign, what in _UNSUPPORTED.items() if _any_has(sign, surplus)]
            has_body = any(origin.startswith(BODY) for origin in self._origins.values())
            if any(key.startswith(BODY) for key in (surplus if has_body else surplus + missing)):
                lines.append(OTHER_BACKBONES)
            raise CheckpointError("\n".join(lines))

    def _key(self, layer: str, part: str) -> str:
        return self.origin(layer) if layer.endswith(_BARE) else f"{self.origin(layer)}.{part}"

    def _missing(self, layer: str, entry: Entry) -> list[str]:
        norm, wanted = f"{layer}.norm", {layer: ["weight"]}
        if norm not in self._unfolded and (norm in self._parts or entry.bias == "norm"):
            wanted[norm] = [*_NORM_PARTS]
        elif norm not in self._parts and entry.bias == "needed":
            wanted[layer].append("bias")
        absent = ((name, part) for name in wanted for part in wanted[name] if part not in self._parts.get(name, {}))
        return [self._key(*each) for each in absent]

    def _refuse_bare_norms(self) -> None:
        bare = [
            self.origin(layer)
            for layer, parts in self._parts.items()
            if layer.endswith(".norm") and layer not in self._unfolded and set(parts) == {"weight", "bias"}
        ]
        if bare:
            raise CheckpointError(
                f"These layers have no running_mean and running_var: {listed(bare, most=6)}. Either those keys were "
                "lost, or the layers are GroupNorm: then pass the model's --config, or give --set norm_groups=32."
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
            halved = " If half precision overflowed, save it in float32." * (arrays[wrong[0]].dtype == np.float16)
            raise CheckpointError(
                f"These weights hold NaN or infinity: {listed(wrong)}. "
                f"If training diverged, use an earlier checkpoint.{halved}"
            )

    def folded(self, eps: float, entries: Mapping[str, Entry]) -> dict[str, np.ndarray]:
        """Canonical float32 weights."""
        weights = {}
        for layer, entry in sorted(entries.items()):
            parts, norm = self._parts[layer], f"{layer}.norm"
            zeros = np.zeros(parts["weight"].shape[entry.output_axis :][:1])
            arrays = (parts["weight"], parts.get("bias", zeros))[: 1 + (entry.bias != "none")]
            with np.errstate(all="ignore"):  # what is not finite is reported, by layer
                arrays = self._fold(layer, eps) if norm in self._parts and norm not in self._unfolded else arrays
                for part, array in zip(("weight", "bias"), arrays, strict=False):
                    weights[f"{layer}.{part}"] = np.asarray(array, np.float32, "C")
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
                f"{variance.min():g} and bn_eps is {eps:g}. "
                + (
                    NEARLY_NO_EPSILON
                    if variance.min() == eps == 0
                    else "If the model had another, use --set bn_eps=VALUE."
                )
            )
        return weight, bias


def _any_has(pattern: str, keys: list[str]) -> bool:
    return any(re.search(pattern, key) for key in keys)


def order_classes(weights: dict[str, np.ndarray], detector: Detector, table: Table) -> None:
    """Puts the background's score first, and drops what some families predict for it besides."""
    for part in ("weight", "bias"):
        for key in (f"{stage.scores.name}.{part}" for stage in detector.stages if not table.background):
            weights[key] = np.roll(weights[key], 1, axis=0)
        for name, entry in table.entries.items():
            if rows := entry.class_rows * table.background:
                weights[f"{name}.{part}"] = weights[f"{name}.{part}"][rows:]
