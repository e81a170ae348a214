"""Checks that weights and settings make one model, so that whoever builds it can trust a ModelSpec."""

import json
from collections.abc import Callable, Mapping

import numpy as np

from tvm_mrcnn.checkpoints.architecture import Architecture
from tvm_mrcnn.checkpoints.messages import listed
from tvm_mrcnn.config import ModelConfig
from tvm_mrcnn.errors import CheckpointError
from tvm_mrcnn.spec import ModelSpec

ANCHORS = "rpn.anchors"


def architecture_of(weights: Mapping[str, np.ndarray]) -> Architecture:
    return Architecture(name.rpartition(".")[0] for name in weights if name != ANCHORS)


def validate(spec: ModelSpec) -> None:
    """Raises CheckpointError unless `spec` is what ModelSpec describes."""
    architecture = architecture_of(spec.weights)
    layers = (architecture.required() | architecture.layers) - architecture.surplus()
    wanted = {f"{layer}.{part}" for layer in layers for part in ("weight", "bias")} | {ANCHORS}
    for problem, names in (
        ("are missing", wanted - set(spec.weights)),
        ("have no place in the model", set(spec.weights) - wanted),
        ("are not float32", [name for name, array in spec.weights.items() if array.dtype != np.float32]),
        ("hold NaN or infinity", [name for name, array in spec.weights.items() if not np.isfinite(array).all()]),
    ):
        if names:
            raise CheckpointError(f"These weights {problem}: {listed(names)}.")
    check_shapes(spec.weights, spec.config)
    check_settings(spec.weights, spec.config)
    anchors = (len(architecture.strides), len(spec.weights["rpn.objectness.bias"]), 4)
    if spec.weights[ANCHORS].shape != anchors:
        raise CheckpointError(f"The anchors have the shape {spec.weights[ANCHORS].shape}, but the RPN needs {anchors}.")
    classes = len(spec.weights["box.scores.bias"]) - 1
    if len(spec.class_names) != classes:
        raise CheckpointError(f"The model has {classes} classes, but {len(spec.class_names)} class names.")


def check_settings(weights: Mapping[str, np.ndarray], config: ModelConfig) -> None:
    """Checks the settings that must agree with the weights' shapes."""
    architecture = architecture_of(weights)
    channels = weights["stem.weight"].shape[1]
    if not len(config.pixel_mean) == len(config.pixel_std) == channels:
        raise CheckpointError(
            f"The model reads pictures of {channels} channel(s), but pixel_mean has {len(config.pixel_mean)} value(s) "
            f"and pixel_std {len(config.pixel_std)}. Give one per channel with --set pixel_mean=[...] "
            "--set pixel_std=[...]."
        )
    if config.channel_order == "bgr" and channels != 3:
        raise CheckpointError(f"channel_order bgr needs 3 channels, not {channels}. Use --set channel_order=rgb.")
    levels, per_cell = len(architecture.strides), len(weights["rpn.objectness.bias"])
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
    for head in ("box", "mask"):
        pools = architecture.pools(head)
        if pools not in ([], [f"{head}.pool"]) and len(pools) != pooled:
            raise CheckpointError(
                f"The {head} head has deformable pooling layers for {len(pools)} levels, but roi_level_bounds has "
                f"values for {pooled}. Either some layers are missing, or it needs {len(pools) - 1} values."
            )


def check_shapes(
    weights: Mapping[str, np.ndarray], config: ModelConfig, origin: Callable[[str], str] = str, background: int = 0
) -> None:
    """Checks every layer against its neighbours.

    `origin` names a layer in the error. `background` is 1 while the box and mask outputs still have a row for it.
    """
    shapes = _Shapes(weights, config, origin)
    shapes.check_ranks()
    if not shapes.problems:
        width = shapes.check_pyramid(shapes.check_backbone())
        shapes.check_rpn(width)
        shapes.check_heads(width, background)
    if shapes.problems:
        raise CheckpointError("\n".join(["Some weights do not fit their neighbours.", *shapes.problems[:12]]))


class _Shapes:
    """Walks the model, carrying the channel count from layer to layer."""

    def __init__(self, weights: Mapping[str, np.ndarray], config: ModelConfig, origin: Callable[[str], str]) -> None:
        self.weights, self.config, self.origin = weights, config, origin
        self.architecture = architecture_of(weights)
        self.problems: list[str] = []

    def shape(self, layer: str) -> tuple[int, ...]:
        return self.weights[f"{layer}.weight"].shape

    def report(self, layer: str, wanted: str) -> None:
        self.problems.append(f"{self.origin(layer)}.weight has the shape {self.shape(layer)}; expected {wanted}.")

    def check_ranks(self) -> None:
        for layer in sorted(self.architecture.layers):
            rank = 2 if layer.startswith(("box.fc", "box.scores", "box.deltas", "box.pool", "mask.pool")) else 4
            if len(self.shape(layer)) != rank or 0 in self.shape(layer):
                self.report(layer, f"{rank} axes, none of them empty")
                continue
            bias, wanted = self.weights[f"{layer}.bias"].shape, (self.shape(layer)[layer == "mask.upsample"],)
            if bias != wanted:
                self.problems.append(
                    f"{self.origin(layer)}.bias has the shape {bias}, and {self.origin(layer)}.weight "
                    f"{self.shape(layer)}."
                )

    def layer(self, name: str, inputs: int, kernel: int = 0, outputs: tuple[int, ...] = (), why: str = "") -> int:
        """Checks a convolution, or with no kernel a fully connected layer, and returns its output channels."""
        rest = (inputs, kernel, kernel) if kernel else (inputs,)
        wanted = [(count, *rest) for count in dict.fromkeys(outputs or self.shape(name)[:1])]
        if self.shape(name) in wanted:
            return self.shape(name)[0]
        self.report(name, " or ".join(map(str, wanted)) + why)
        return wanted[0][0]

    def chain(self, names: list[str], channels: int, kernel: int = 0) -> int:
        for name in names:
            channels = self.layer(name, channels, kernel)
        return channels

    def check_backbone(self) -> list[int]:
        channels, widths = self.layer("stem", self.shape("stem")[1], 7), []
        for stage, blocks in enumerate(self.architecture.blocks):
            for block in range(blocks):
                channels = self.check_block(stage, block, channels)
            widths.append(channels)
        return widths

    def check_block(self, stage: int, block: int, inputs: int) -> int:
        shortcut = f"stage{stage}.{block}.shortcut"
        outputs = self.layer(shortcut, inputs, 1) if shortcut in self.architecture.layers else inputs
        names, channels = self.architecture.convolutions(stage, block), inputs
        for name, kernel in zip(names, (1, 3, 1) if self.architecture.bottleneck else (3, 3), strict=True):
            if f"{name}.offset" in self.architecture.layers:
                self.check_offsets(f"{name}.offset", channels, kernel)
            count, per_group = self.shape(name)[:2]
            grouped = kernel == 3 and channels % per_group == 0 and count % (channels // per_group) == 0
            channels = self.layer(name, per_group if grouped else channels, kernel, (outputs,) * (name == names[-1]))
        return outputs

    def check_offsets(self, name: str, inputs: int, kernel: int) -> None:
        per_group = (3 if self.config.deform_modulated else 2) * kernel * kernel
        groups, rest = divmod(self.layer(name, inputs, kernel), per_group)
        if rest or inputs % groups:
            modulated = json.dumps(self.config.deform_modulated)
            self.report(name, f"{per_group} rows per deformable group, since deform_modulated is {modulated}")

    def check_pyramid(self, stage_widths: list[int]) -> int:
        width = self.shape("rpn.conv0")[1]
        for stage in self.architecture.pyramid:
            self.layer(f"fpn.lateral{stage}", stage_widths[stage], 1, (width,))
            self.layer(f"fpn.output{stage}", width, 3, (width,))
        return width

    def check_rpn(self, width: int) -> None:
        channels = self.chain(self.architecture.series("rpn.conv"), width, 3)
        anchors = self.layer("rpn.objectness", channels, 1)
        self.layer("rpn.deltas", channels, 1, (4 * anchors,), f" for the {anchors} rows of the objectness layer")

    def check_heads(self, width: int, background: int) -> None:
        size = self.config.box_pool_size
        self.check_pools("box", width, size)
        channels = self.chain(self.architecture.series("box.conv"), width, 3)
        first, *others = self.architecture.series("box.fc")
        channels = self.chain(others, self.layer(first, channels * size * size, why=f" for box_pool_size {size}"))
        classes = self.layer("box.scores", channels) - 1
        if classes < 1:
            self.report("box.scores", "a row for the background and one per class")
            return
        rows, why = (classes + background, 1 + background), f" for {classes} class(es)"
        self.layer("box.deltas", channels, 0, tuple(4 * count for count in rows), why)
        if self.architecture.has_masks:
            self.check_pools("mask", width, self.config.mask_pool_size)
            channels = self.chain(self.architecture.series("mask.conv"), width, 3)
            outputs = self.shape("mask.upsample")[1]
            self.layer("mask.upsample", outputs, 2, (channels,))
            self.layer("mask.logits", outputs, 1, rows, why)

    def check_pools(self, head: str, width: int, size: int) -> None:
        for first, *middle, last in self.architecture.pool_branches(head):
            why = f" for {head}_pool_size {size}"
            channels = self.chain(middle, self.layer(first, width * size * size, why=why))
            self.layer(last, channels, 0, ((2 if ".offset" in last else 1) * size * size,), why)
