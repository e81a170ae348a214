"""The way from a checkpoint to a ModelSpec, the same for every family."""

import dataclasses
import re
from collections.abc import Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any

import numpy as np

from tvm_mrcnn.checkpoints import native, published
from tvm_mrcnn.checkpoints.class_names import ClassNames, naming
from tvm_mrcnn.checkpoints.families import detectron2, maskrcnn_benchmark, mmdet, torchvision
from tvm_mrcnn.checkpoints.family import Family, assume_from_shapes
from tvm_mrcnn.checkpoints.formats import containers
from tvm_mrcnn.checkpoints.formats.state import Checkpoint, find_checkpoint
from tvm_mrcnn.checkpoints.layers import BODY, OTHER_BACKBONES, Layers, order_classes
from tvm_mrcnn.checkpoints.messages import listed
from tvm_mrcnn.checkpoints.settings import Settings
from tvm_mrcnn.checkpoints.validation import check_settings, check_shapes, validate
from tvm_mrcnn.config import ModelConfig
from tvm_mrcnn.errors import CheckpointError
from tvm_mrcnn.spec import ModelSpec
from tvm_mrcnn.spec.backbones.resnet import ResNet
from tvm_mrcnn.spec.parts import Backbone
from tvm_mrcnn.spec.stages import ANCHORS
from tvm_mrcnn.spec.table import Table

_FAMILIES = (torchvision.FAMILY, maskrcnn_benchmark.FAMILY, mmdet.FAMILY, detectron2.FAMILY)
_NO_OVERRIDES: Mapping[str, Any] = MappingProxyType({})


def load(
    weights: str | Path,
    config: Path | str | None = None,
    overrides: Mapping[str, Any] = _NO_OVERRIDES,
    class_names: ClassNames = None,
    weights_key: str | None = None,
    imported: Backbone | None = None,
) -> ModelSpec:
    """Reads a checkpoint of any family, and runs nothing from it or from its config.

    `weights` is a path, or one of the strings "demo", "coco" and "coco-v2". `overrides` are fields of ModelConfig
    with JSON values, and win over `config`. `class_names` is a list, a text file or a COCO annotation file.
    With `imported`, the checkpoint's own backbone and neck are ignored.
    `weights_key` chooses among several sets of weights in the file.
    """
    ModelConfig().replace(overrides)  # a mistyped setting should not wait for a download
    config = None if config is None else Path(config)
    path = published.located(weights)
    stock = published.COCO.get(weights) if isinstance(weights, str) else None
    found = _read(path, weights_key, downloaded=stock is not None)
    if isinstance(found, Checkpoint):
        stock = stock or published.recognised(path)
        spec = _converted(found, config, overrides, class_names, stock, imported)
    elif imported:
        raise CheckpointError(f"{path} is in tvm_mrcnn's own format. Another backbone needs a framework's checkpoint.")
    elif config is not None:
        raise CheckpointError(f"{path} holds its own settings, so {config} cannot apply. Use --set instead.")
    else:
        spec = _overridden(found, overrides, class_names)
    origin = {"weights": str(weights), "config": None if config is None else str(config)}
    origin |= {} if weights_key is None else {"weights_key": weights_key}
    return dataclasses.replace(spec, source={**spec.source, **origin})


def from_state(
    state: Mapping[str, Any], overrides: Mapping[str, Any] = _NO_OVERRIDES, class_names: ClassNames = None
) -> ModelSpec:
    """`load` for a state dict of tensors or arrays. The result shares no memory with it."""
    return _converted(find_checkpoint(state, "The state dict"), None, overrides, class_names)


def _read(path: Path, key: str | None, downloaded: bool) -> ModelSpec | Checkpoint:
    try:
        with containers.opened(path) as container:
            if key is None and native.is_native(container):
                return native.read(container, path)
            return find_checkpoint(container.content, str(path), key, container.metadata)
    except CheckpointError as error:
        if downloaded and key is None:
            raise CheckpointError(f"{path} is damaged. Delete it, and it will be downloaded again.") from error
        raise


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
    keys, body = family.keys(state), [key for key in state if re.match(r"backbone\.(?!fpn\.)", key)]
    if family is torchvision.FAMILY and body and not any(keys.canonical(key.rpartition(".")[0]) for key in body):
        raise CheckpointError(
            f"The backbone ({listed(body, most=3)}) is no ResNet, and a state dict does not describe its layers. "
            "Build the model in Python as for training, and compile that: model.load_state_dict(torch.load(FILE)); "
            f"tvm_mrcnn.compile_model(model.eval()).\n{OTHER_BACKBONES}"
        )
    return family


def _converted(
    checkpoint: Checkpoint,
    config_file: Path | None,
    overrides: Mapping[str, Any],
    class_names: ClassNames,
    stock: str | None = None,
    imported: Backbone | None = None,
) -> ModelSpec:
    """`stock` names the published file that this is."""
    overrides = overrides if stock is None else {"bn_eps": published.EPSILONS[stock], **overrides}
    if imported:
        heads = {key: array for key, array in checkpoint.state.items() if not key.startswith(BODY)}
        checkpoint = dataclasses.replace(checkpoint, state=heads)
    family = _recognised(checkpoint.state)
    state = {key: array for key, array in checkpoint.state.items() if not re.fullmatch(family.other_keys, key)}
    layers = Layers(state, family.keys(state))
    settings = Settings(layers, family.conventions, overrides, imported)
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
    if not (backbone.bottleneck if isinstance(backbone, ResNet) else settings.detector.stages[0].blocks):
        settings.read("stride_in_1x1", lambda: False)  # only a bottleneck has such a convolution
    if not isinstance(backbone, ResNet) and not layers.variances():
        settings.read("bn_eps", lambda: settings.config.bn_eps)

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

    stored = {**settings.class_names, **checkpoint.class_names}
    named = naming(class_names, detector.classes, config.first_class_id, family.name, stored)
    assumed = (*checkpoint.notes, *settings.notes, *named.notes, *settings.assumed(detector.has_masks))
    if stock is not None:  # the defaults are this very model's
        assumed = ()
    source = {"family": family.name, "weights": None, "config": None, "class_names": named.origin}
    doubts = (*checkpoint.warnings, *settings.warnings, *named.warnings)
    spec = ModelSpec(config, weights, named.names, source, assumed, doubts, imported)
    validate(spec)
    return spec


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
    spec = ModelSpec(config, weights, spec.class_names, {"family": native.FAMILY_NAME})
    if class_names is not None:
        named = naming(class_names, len(spec.class_names), config.first_class_id)
        spec = dataclasses.replace(spec, class_names=named.names, assumed=named.notes, warnings=named.warnings)
    validate(spec)
    return spec
