"""The way from a checkpoint to a ModelSpec, the same for every family."""

import dataclasses
import re
from collections.abc import Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any

import numpy as np

from tvm_mrcnn.checkpoints import native, published
from tvm_mrcnn.checkpoints.class_names import ClassNames, default_names, given_names
from tvm_mrcnn.checkpoints.families import detectron2, maskrcnn_benchmark, mmdet, torchvision
from tvm_mrcnn.checkpoints.family import Family, assume_from_shapes
from tvm_mrcnn.checkpoints.formats import containers
from tvm_mrcnn.checkpoints.formats.state import Checkpoint, find_checkpoint
from tvm_mrcnn.checkpoints.layers import Layers, order_classes
from tvm_mrcnn.checkpoints.messages import listed
from tvm_mrcnn.checkpoints.settings import Settings
from tvm_mrcnn.checkpoints.validation import check_settings, check_shapes, validate
from tvm_mrcnn.config import ModelConfig
from tvm_mrcnn.errors import CheckpointError
from tvm_mrcnn.spec import ModelSpec
from tvm_mrcnn.spec.backbones.resnet import ResNet
from tvm_mrcnn.spec.stages import ANCHORS
from tvm_mrcnn.spec.table import Table

_FAMILIES = (torchvision.FAMILY, maskrcnn_benchmark.FAMILY, mmdet.FAMILY, detectron2.FAMILY)
_NO_OVERRIDES: Mapping[str, Any] = MappingProxyType({})


def load(
    weights: str | Path,
    config: Path | str | None = None,
    overrides: Mapping[str, Any] = _NO_OVERRIDES,
    class_names: ClassNames = None,
) -> ModelSpec:
    """Reads a checkpoint of any family, and runs nothing from it or from its config.

    `weights` is a path, or one of the strings "demo", "coco" and "coco-v2". `overrides` are fields of ModelConfig
    with JSON values, and win over `config`. `class_names` is a list, a text file or a COCO annotation file.
    """
    ModelConfig().replace(overrides)  # a mistyped setting should not wait for a download
    config = None if config is None else Path(config)
    if isinstance(weights, str) and weights in published.COCO:
        state, eps = published.coco_state(weights)
        spec = _converted(find_checkpoint(state, weights), config, {"bn_eps": eps, **overrides}, class_names)
        spec = dataclasses.replace(spec, assumed=())  # the defaults are this very model's
    else:
        spec = _from_file(published.DEMO if weights == "demo" else Path(weights), config, overrides, class_names)
    origin = {"weights": str(weights), "config": None if config is None else str(config)}
    return dataclasses.replace(spec, source={**spec.source, **origin})


def from_state(
    state: Mapping[str, Any], overrides: Mapping[str, Any] = _NO_OVERRIDES, class_names: ClassNames = None
) -> ModelSpec:
    """`load` for a state dict of tensors or arrays. The result shares no memory with it."""
    return _converted(find_checkpoint(state, "The state dict"), None, overrides, class_names)


def _from_file(path: Path, config: Path | None, overrides: Mapping[str, Any], class_names: ClassNames) -> ModelSpec:
    with containers.opened(path) as container:
        found = native.read(container, path) if native.is_native(container) else None
        checkpoint = found or find_checkpoint(container.content, str(path))
    del container
    if isinstance(checkpoint, Checkpoint):
        return _converted(checkpoint, config, overrides, class_names)
    if config is not None:
        raise CheckpointError(f"{path} holds its own settings, so {config} cannot apply. Use --set instead.")
    return _overridden(checkpoint, overrides, class_names)


def _recognised(state: Mapping[str, np.ndarray]) -> Family:
    """The family that knows most of the keys, so that a model with odd parts still gets a precise error."""

    def known(family: Family) -> int:
        keys = family.keys(state)
        return sum(keys.canonical(key.rpartition(".")[0]) is not None for key in state)

    family = max(_FAMILIES, key=known)
    if not known(family):
        raise CheckpointError(
            f"The weights' names ({listed(state, most=4)}) are not those of a Mask R-CNN from "
            f"{', '.join(family.name for family in _FAMILIES)}."
        )
    return family


def _converted(
    checkpoint: Checkpoint, config_file: Path | None, overrides: Mapping[str, Any], class_names: ClassNames
) -> ModelSpec:
    family = _recognised(checkpoint.state)
    state = {key: array for key, array in checkpoint.state.items() if not re.fullmatch(family.other_keys, key)}
    layers = Layers(state, family.keys(state))
    settings = Settings(layers, family.conventions, overrides)
    if {"norm", "norm_groups"} & overrides.keys():
        layers.keep_norms("", bare_only=True)
    assume_from_shapes(settings, layers)
    # The config comes first: it names an unsupported part better than a list of surplus keys does.
    family.read_settings(settings, layers, checkpoint, config_file)
    backbone = settings.detector.backbone
    # With other than 3 channels there is no red and blue to swap, unless MMDetection's loader is known to do so.
    if backbone.channels < 3 or (
        backbone.channels > 3 and not (family is mmdet.FAMILY and settings.is_stated("channel_order"))
    ):
        settings.read("channel_order", lambda: "rgb")
    if isinstance(backbone, ResNet) and not backbone.bottleneck:  # a basic block has no 1x1 convolution
        settings.read("stride_in_1x1", lambda: False)

    config, detector = settings.config, settings.detector
    table = detector.enter(Table(layers.shapes, config, layers.origin, int(family.background_first)))
    layers.check_keys(family.name, table.entries, settings.required_layers)
    layers.check_values()
    weights = layers.folded(config.bn_eps, table.entries)
    check_shapes(weights, table)
    check_settings(detector, config)
    order_classes(weights, detector, table)
    anchors = family.anchors(config, detector.neck.strides) if settings.anchors is None else settings.anchors
    weights[ANCHORS] = (anchors + np.reshape(settings.anchor_centres, (-1, 1, 1))).astype(np.float32)

    names = _class_names(class_names, settings, detector.classes)
    assumed = (*checkpoint.notes, *settings.notes, *settings.assumed(detector.has_masks))
    source = {"family": family.name, "weights": None, "config": None}
    spec = ModelSpec(config, weights, names, source, assumed, tuple(settings.warnings))
    validate(spec)
    return spec


def _class_names(given: ClassNames, settings: Settings, count: int) -> tuple[str, ...]:
    if given is not None:
        return given_names(given, count)
    if settings.class_names is not None:
        if len(settings.class_names) == count:
            return settings.class_names
        settings.warnings.append(
            f"The checkpoint names {len(settings.class_names)} classes but predicts {count}, so its names are not used."
        )
    names, note = default_names(count, settings.config.first_class_id)
    settings.notes.append(note)
    return names


def _overridden(spec: ModelSpec, overrides: Mapping[str, Any], class_names: ClassNames) -> ModelSpec:
    """A model in our own format, with the user's changes."""
    config, weights = spec.config.replace(overrides), dict(spec.weights)
    if config.bn_eps != spec.config.bn_eps:
        raise CheckpointError("bn_eps cannot be changed: this model's BatchNorm layers are already folded.")
    check_settings(spec.detector, config)
    if (config.anchor_sizes, config.aspect_ratios) != (spec.config.anchor_sizes, spec.config.aspect_ratios):
        strides = spec.detector.neck.strides
        makers = [each for each in _FAMILIES if np.allclose(each.anchors(spec.config, strides), weights[ANCHORS])]
        if not makers:
            raise CheckpointError("This model's anchors follow no known rule, so they cannot be changed.")
        weights[ANCHORS] = makers[0].anchors(config, strides)
    names = spec.class_names if class_names is None else given_names(class_names, len(spec.class_names))
    spec = ModelSpec(config, weights, names, {"family": native.FAMILY_NAME})
    validate(spec)
    return spec
