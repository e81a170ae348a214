"""What the two readers of torchvision's detectors share: from the parts that they found to a ModelSpec."""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tvm_mrcnn.checkpoints.class_names import ClassNames, naming
from tvm_mrcnn.checkpoints.families import torchvision
from tvm_mrcnn.config import ModelConfig
from tvm_mrcnn.errors import CheckpointError, InputError
from tvm_mrcnn.importers.backbone import ImportedBackbone, Pooling
from tvm_mrcnn.importers.network import Network
from tvm_mrcnn.spec import ModelSpec
from tvm_mrcnn.spec.detector import Detector
from tvm_mrcnn.spec.heads.masks import MaskHead
from tvm_mrcnn.spec.layer import Shapes
from tvm_mrcnn.spec.stages import ANCHORS, Rpn

# Settings that say how to read a checkpoint. In a graph, the layers themselves say it.
_PART_OF_THE_GRAPH = ("bn_eps", "stride_in_1x1", "deform_modulated")


@dataclass
class Layer:
    """A layer of a head, with any normalisation folded in."""

    name: str  # in the source
    kind: str  # "conv", which keeps the map's size; "fc"; or "upsample", a transposed convolution of stride 2
    weight: np.ndarray
    bias: np.ndarray
    relu: bool = False

    def scale(self, factor: np.ndarray, shift: np.ndarray) -> None:
        shape = [-1 if axis == (self.kind == "upsample") else 1 for axis in range(self.weight.ndim)]
        self.weight, self.bias = self.weight * factor.reshape(shape), self.bias * factor + shift


@dataclass
class Parts:
    """A detector, taken apart."""

    settings: dict[str, Any] = field(default_factory=dict)
    weights: dict[str, np.ndarray] = field(default_factory=dict)
    pooling: dict[str, Pooling] = field(default_factory=dict)
    problems: list[tuple[str, str]] = field(default_factory=list)  # what is not supported, and where

    def add_head(self, head: str, hidden: Sequence[Layer], last: Mapping[str, Layer]) -> None:
        """`hidden` are the layers in a row, and `last` those that read their result, by canonical name."""
        order = {"rpn": ["conv"], "box": ["conv", "fc"], "mask": ["conv", "upsample"], "keypoint": ["conv"]}[head]
        counts = dict.fromkeys(order, 0)
        for layer in hidden:
            if layer.kind not in order or counts.get("upsample") or (layer.kind == "conv" and counts.get("fc")):
                self.problems.append((f"a layer that has no place there in a {head} head", layer.name))
                continue
            if layer.kind == "upsample" and layer.weight.shape[2:] != (2, 2):
                self.problems.append(("a transposed convolution that is not 2x2", layer.name))
            if not layer.relu:
                self.problems.append(("a hidden layer without ReLU", layer.name))
            self._add(f"{head}.{layer.kind}{'' if layer.kind == 'upsample' else counts[layer.kind]}", layer)
            counts[layer.kind] += 1
        if head == "mask" and not counts["upsample"]:
            self.problems.append(("a mask head without its 2x2 transposed convolution", last["logits"].name))
        for name, layer in last.items():
            pointwise = layer.kind == "conv" and layer.weight.shape[2:] == (1, 1)
            if head == "keypoint":
                if layer.relu or layer.kind != "upsample" or layer.weight.shape[2:] != (4, 4):
                    self.problems.append(("a predictor that is not a plain 4x4 transposed convolution", layer.name))
            elif layer.relu or not (layer.kind == "fc" if head == "box" else pointwise):
                self.problems.append(("a predictor that is not a plain linear or 1x1 layer", layer.name))
            background = {"box.deltas": 4, "mask.logits": 1}.get(f"{head}.{name}", 0)
            rest = dataclasses.replace(layer, weight=layer.weight[background:], bias=layer.bias[background:])
            self._add(f"{head}.{name}", rest)

    def add_pooling(self, head: str, maps: Sequence[int], scales: Sequence[float], levels: Mapping[str, float]) -> None:
        """`levels` has the fields of torchvision's LevelMapper: k_min, k_max, s0, lvl0 and eps."""
        count = int(levels["k_max"] - levels["k_min"]) + 1 if len(maps) > 1 else 1
        if not 0 < count <= len(maps):
            self.problems.append(("pooling from maps whose strides do not double one by one", f"the {head} pooler"))
        firsts = (levels["k_min"] + step for step in range(1, count))
        bounds = tuple(levels["s0"] * 2 ** (level - levels["lvl0"] - levels["eps"]) for level in firsts)
        self.pooling[head] = Pooling(maps[:count], scales[:count], bounds)
        self.settings.setdefault("roi_level_bounds", bounds)

    def _add(self, name: str, layer: Layer) -> None:
        if not (np.isfinite(layer.weight).all() and np.isfinite(layer.bias).all()):
            self.problems.append(("weights that hold NaN or infinity", layer.name))
        self.weights[f"{name}.weight"] = layer.weight.astype(np.float32, copy=False)
        self.weights[f"{name}.bias"] = layer.bias.astype(np.float32, copy=False)

    def spec(
        self, backbone: Network, overrides: Mapping[str, Any], class_names: ClassNames, source: Mapping[str, Any]
    ) -> ModelSpec:
        if fixed := [name for name in _PART_OF_THE_GRAPH if name in overrides]:
            raise InputError(f"{' and '.join(fixed)} cannot be set: an imported model's layers are taken as they are.")
        sizes, ratios = describe_anchors(self.weights[ANCHORS])
        found = ModelConfig().replace({"anchor_sizes": sizes, "aspect_ratios": ratios, **self.settings})
        config, weights, pooling = found.replace(overrides), dict(self.weights), self.pooling
        if {"anchor_sizes", "aspect_ratios"} & overrides.keys():
            weights[ANCHORS] = _other_anchors(config, weights[ANCHORS].shape)
        if "roi_level_bounds" in overrides:
            pooling = {head: _other_bounds(at, config.roi_level_bounds) for head, at in pooling.items()}
        # Where only the box predictor was replaced, the labels pick from the mask predictor's first rows.
        for key in weights.keys() & {"mask.logits.weight", "mask.logits.bias"}:
            weights[key] = weights[key][: len(weights["box.scores.bias"]) - 1]
        shapes = Shapes.of(weights)
        imported = ImportedBackbone(backbone, pooling, Rpn.found(shapes).width)
        detector = Detector.found(shapes, config, imported)
        _check_sizes(detector, config, shapes, weights[ANCHORS].shape)
        named = naming(class_names, detector.classes, config.first_class_id)
        return ModelSpec(config, weights, named.names, source, named.notes, named.warnings, imported_backbone=imported)


def _anchors(sizes: Sequence[Sequence[float]], ratios: Sequence[float]) -> np.ndarray:
    return np.array([torchvision.FAMILY.level_anchors(level, ratios, 0) for level in sizes], np.float32)


def describe_anchors(anchors: np.ndarray) -> tuple[list[list[float]], list[float]]:
    """The sizes and ratios that come nearest to making `anchors`. They are for display: the corners are rounded."""
    levels, count, _ = anchors.shape
    sides = np.maximum(anchors[..., 2:] - anchors[..., :2], 1).astype(np.float64)
    options = []
    for shapes in (n for n in range(1, count + 1) if count % n == 0):
        widths, heights = np.moveaxis(sides.reshape(levels, shapes, -1, 2), -1, 0)
        ratios, sizes = heights.sum((0, 2)) / widths.sum((0, 2)), np.sqrt(widths * heights).mean(1)
        for digits, step in itertools.product((1, 2), (8, 1)):
            rounded = np.maximum(np.round(sizes / step) * step, 1), np.maximum(np.round(ratios, digits), 0.01)
            options.append((rounded[0].tolist(), rounded[1].tolist()))
    return min(options, key=lambda option: np.abs(_anchors(*option) - anchors).sum())


def _other_anchors(config: ModelConfig, shape: tuple[int, ...]) -> np.ndarray:
    counts = [len(sizes) * len(config.aspect_ratios) for sizes in config.anchor_sizes]
    if counts != [shape[1]] * shape[0]:
        raise InputError(
            f"The RPN predicts {shape[1]} anchors per location on each of {shape[0]} level(s), but anchor_sizes and "
            f"aspect_ratios make {counts}."
        )
    return _anchors(config.anchor_sizes, config.aspect_ratios)


def _other_bounds(pooling: Pooling, bounds: tuple[float, ...]) -> Pooling:
    if len(bounds) >= len(pooling.maps):
        raise InputError(f"roi_level_bounds takes {len(pooling.maps) - 1} value(s) at most for this model.")
    return Pooling(pooling.maps[: len(bounds) + 1], pooling.scales[: len(bounds) + 1], bounds)


def _check_sizes(detector: Detector, config: ModelConfig, shapes: Shapes, anchors: tuple[int, ...]) -> None:
    """Kernels trust their shapes, so parts that do not fit must be caught here.

    The table of a checkpoint would ask more: a live model's heads may have any kernel size, and no hidden layers.
    """
    rpn, (box,), classes = detector.rpn, detector.stages, detector.classes
    width = shapes[box.convs[-1].name][0] if box.convs else rpn.width
    masks = [shapes[head.stages[0].logits.name][0] for head in detector.heads if isinstance(head, MaskHead)]
    for what, found, wanted in [
        ("channels of pixel_mean", len(config.pixel_mean), detector.backbone.channels),
        ("channels of pixel_std", len(config.pixel_std), detector.backbone.channels),
        ("levels of anchors", anchors[0], len(detector.backbone.strides)),
        ("objectness outputs", rpn.anchors, anchors[1]),
        ("outputs of the RPN's regression", shapes[rpn.deltas.name][0], 4 * anchors[1]),
        ("inputs of the first linear layer", shapes[(*box.fcs, box.scores)[0].name][1], width * box.pooler.size**2),
        ("outputs of the box regression, without the background", shapes[box.deltas.name][0], 4 * classes),
        *(("masks, without the background", rows, classes) for rows in masks),
    ]:
        if found != wanted:
            raise CheckpointError(f"The model's parts do not fit: it has {found} {what}, and needs {wanted}.")
    if classes < 1:
        raise CheckpointError("The model has no class but the background.")
