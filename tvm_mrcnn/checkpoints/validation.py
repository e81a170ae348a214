"""Checks that weights and settings make one model, so that whoever builds it can trust a ModelSpec."""

import json
from collections.abc import Mapping

import numpy as np

from tvm_mrcnn.checkpoints.messages import listed
from tvm_mrcnn.config import ModelConfig
from tvm_mrcnn.errors import CheckpointError
from tvm_mrcnn.spec import ModelSpec
from tvm_mrcnn.spec.detector import Detector
from tvm_mrcnn.spec.layer import Shapes
from tvm_mrcnn.spec.stages import ANCHORS
from tvm_mrcnn.spec.table import Table


def validate(spec: ModelSpec) -> None:
    """Raises CheckpointError unless the weights are those of `spec.detector`'s table, and the settings fit them."""
    detector = spec.detector
    table = detector.enter(Table(Shapes.of(spec.weights), spec.config))
    wanted = {ANCHORS, *(f"{name}.weight" for name in table.entries)}
    wanted |= {f"{name}.bias" for name, entry in table.entries.items() if entry.bias != "none"}
    for problem, names in (
        ("are missing", wanted - set(spec.weights)),
        ("have no place in the model", set(spec.weights) - wanted),
        ("are not float32", [name for name, array in spec.weights.items() if array.dtype != np.float32]),
        ("hold NaN or infinity", [name for name, array in spec.weights.items() if not np.isfinite(array).all()]),
    ):
        if names:
            raise CheckpointError(f"These weights {problem}: {listed(names)}.")
    check_shapes(spec.weights, table)
    check_settings(detector, spec.config)
    anchors = (len(detector.neck.strides), detector.rpn.anchors, 4)
    if spec.weights[ANCHORS].shape != anchors:
        raise CheckpointError(f"The anchors have the shape {spec.weights[ANCHORS].shape}, but the RPN needs {anchors}.")
    if len(spec.class_names) != detector.classes:
        raise CheckpointError(f"The model has {detector.classes} classes, but {len(spec.class_names)} class names.")


def check_settings(detector: Detector, config: ModelConfig) -> None:
    """Checks the settings that must agree with the weights' shapes."""
    channels = detector.backbone.channels
    if not len(config.pixel_mean) == len(config.pixel_std) == channels:
        raise CheckpointError(
            f"The model reads images of {channels} channel(s), but pixel_mean has {len(config.pixel_mean)} value(s) "
            f"and pixel_std {len(config.pixel_std)}. Give one per channel with --set pixel_mean=[...] "
            "--set pixel_std=[...]."
        )
    if config.channel_order == "bgr" and channels < 3:
        raise CheckpointError(
            f"channel_order bgr needs 3 channels or more, not {channels}. Use --set channel_order=rgb."
        )
    levels, per_cell = len(detector.neck.strides), detector.rpn.anchors
    counts = [len(sizes) * len(config.aspect_ratios) for sizes in config.anchor_sizes]
    if counts != [per_cell] * levels:
        raise CheckpointError(
            f"The RPN's weights predict {per_cell} anchors per location on each of {levels} levels, but anchor_sizes "
            f"{json.dumps(config.anchor_sizes)} and aspect_ratios {json.dumps(config.aspect_ratios)} make {counts}. "
            "Give those of training with --set anchor_sizes=[[...],...] (a list per level) --set aspect_ratios=[...]."
        )
    pooled = len(config.roi_level_bounds) + 1
    if pooled > levels:
        raise CheckpointError(
            f"The pyramid has {levels} levels, so roi_level_bounds takes {levels - 1} values at most."
        )
    if (given := 1 + len(config.cascade_delta_weights)) != len(detector.stages):
        raise CheckpointError(
            f"The model has {len(detector.stages)} box stage(s), and delta weights for {given}. Give those of each "
            "stage after the first with --set cascade_delta_weights=[[20,20,10,10],...]."
        )


def check_shapes(weights: Mapping[str, np.ndarray], table: Table) -> None:
    """Raises what the table has found, and for each bias that does not fit its weight."""
    problems = list(table.problems)
    for name, entry in table.entries.items():
        shape, bias = table.shapes[name], weights.get(f"{name}.bias")
        if bias is not None and not table.problems and bias.shape != shape[entry.output_axis :][:1]:
            problems.append(
                f"{table.origin(name)}.bias has the shape {bias.shape}, and {table.origin(name)}.weight {shape}."
            )
    if problems:
        raise CheckpointError(
            "\n".join(["Some weights do not fit their neighbours.", *[*dict.fromkeys(problems)][:12]])
        )
