"""Taking apart a live torchvision MaskRCNN, FasterRCNN or KeypointRCNN.

The backbone is exported, so it can be anything. The other parts are replaced by our own stages, so each must be
torchvision's own: a part that could behave otherwise is refused by name.
"""

import inspect
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import sympy
import torch
from torch import nn
from torch.export import Dim, ExportedProgram
from torchvision.models.detection import _utils, anchor_utils, faster_rcnn, mask_rcnn, roi_heads, rpn, transform
from torchvision.models.detection.generalized_rcnn import GeneralizedRCNN
from torchvision.models.detection.keypoint_rcnn import KeypointRCNNPredictor
from torchvision.ops import FrozenBatchNorm2d, MultiScaleRoIAlign

from tvm_mrcnn.checkpoints.class_names import ClassNames
from tvm_mrcnn.config import ModelConfig
from tvm_mrcnn.errors import CheckpointError
from tvm_mrcnn.importers.detectors import Layer, Parts
from tvm_mrcnn.importers.network import refuse
from tvm_mrcnn.importers.torch import conditions as torch_conditions
from tvm_mrcnn.importers.torch import reader as torch_reader
from tvm_mrcnn.ops.compute import round_up
from tvm_mrcnn.spec import ModelSpec

_STAGES = {
    "": GeneralizedRCNN,
    "transform": transform.GeneralizedRCNNTransform,
    "rpn": rpn.RegionProposalNetwork,
    "rpn.anchor_generator": anchor_utils.AnchorGenerator,
    "rpn.box_coder": _utils.BoxCoder,
    "rpn.head": rpn.RPNHead,
    "roi_heads": roi_heads.RoIHeads,
    "roi_heads.box_coder": _utils.BoxCoder,
    "roi_heads.box_roi_pool": MultiScaleRoIAlign,
    "roi_heads.box_predictor": faster_rcnn.FastRCNNPredictor,
}
# Overriding these changes nothing that is compiled. The anchors are read as the generator has made them.
_HARMLESS = {
    *("generate_anchors", "compute_loss", "assign_targets_to_anchors", "assign_targets_to_proposals", "subsample"),
    *("add_gt_proposals", "check_targets", "select_training_samples", "encode", "encode_single", "torch_choice"),
    *("reset_parameters", "extra_repr", "_load_from_state_dict"),
}
_LEAST_SIDE = 256  # traced at no less, so that no map is a single cell, which export would take for a constant


def is_detector(model: Any) -> bool:
    return isinstance(model, GeneralizedRCNN)


def load(model: Any, overrides: Mapping[str, Any], class_names: ClassNames) -> ModelSpec:
    parts = Parts()
    for path, kind in _STAGES.items():
        _is_plain(_part(model, path), kind, path or "the model", parts)
    heads = ["box", *["mask"] * model.roi_heads.has_mask(), *["keypoint"] * model.roi_heads.has_keypoint()]
    for path in (f"roi_heads.{head}_roi_pool" for head in heads[1:]):
        _is_plain(_part(model, path), MultiScaleRoIAlign, path, parts)
    _refuse(parts)
    _read_settings(model, parts)
    _read_heads(model, parts)
    _refuse(parts)

    config = ModelConfig().replace({**parts.settings, **overrides})
    program, size = export_backbone(model.backbone, config)
    backbone = torch_reader.read(program)
    spec = program.call_spec.out_spec
    names = list(spec.context) if isinstance(spec.context, list) else ["0"]
    if len(names) != len(backbone.outputs):
        raise CheckpointError("The backbone must return one map, or a dictionary of maps.")
    heights = [_hint(node.meta["val"].shape[2]) for node in program.graph.output_node().args[0]]  # type: ignore[union-attr]
    for head in heads:
        _read_pooling(head, getattr(model.roi_heads, f"{head}_roi_pool"), names, [h / size for h in heights], parts)
    _refuse(parts)
    return parts.spec(backbone, overrides, class_names, {"family": "live torchvision", "weights": None, "config": None})


def _refuse(parts: Parts) -> None:
    remedy = "Only the backbone can be of your own making. The other parts must behave as torchvision's do."
    refuse("The model has parts that are not supported:", parts.problems, remedy)


def _part(model: Any, path: str) -> Any:
    for name in filter(None, path.split(".")):
        model = getattr(model, name, None)
    return model


def _is_plain(part: Any, kind: type, path: str, parts: Parts) -> bool:
    """Whether `part` does what `kind` does. If not, that is noted."""
    problems = []
    if not isinstance(part, kind):
        problems.append(f"{type(part).__name__} in place of {kind.__name__}")
    else:
        own = [base for base in kind.__mro__ if base not in (nn.Module, object)]
        methods = {name for base in own for name, value in vars(base).items() if inspect.isfunction(value)}
        methods = {name for name in methods - _HARMLESS if not name.startswith("__")}
        methods |= {"__call__"} if isinstance(part, nn.Module) else set()
        for name in sorted(methods):
            if inspect.getattr_static(part, name, None) is not inspect.getattr_static(kind, name, None):
                problems.append(f"{type(part).__name__} with its own {name}()")
        if getattr(part, "_forward_hooks", None) or getattr(part, "_forward_pre_hooks", None):
            problems.append("a forward hook")
    parts.problems += [(problem, path) for problem in problems]
    return not problems


def _array(tensor: torch.Tensor) -> np.ndarray:
    return tensor.detach().to("cpu", torch.float32).numpy().copy()


def _read_settings(model: Any, parts: Parts) -> None:
    resizing, proposals, heads = model.transform, model.rpn, model.roi_heads
    if resizing.fixed_size is not None:
        parts.problems.append(("fixed_size", "transform"))
    for path in ("rpn.box_coder", "roi_heads.box_coder"):
        if not math.isclose(_part(model, path).bbox_xform_clip, math.log(1000 / 16)):
            parts.problems.append(("another bbox_xform_clip", path))
    first = next((m for m in model.backbone.modules() if isinstance(m, nn.Conv2d)), None)
    mean, std = ([float(value) for value in values] for values in (resizing.image_mean, resizing.image_std))
    channels = first.in_channels if first and len(mean) == 1 else max(len(mean), len(std))  # one value is broadcast
    parts.settings |= {
        "min_size": int(resizing.min_size[-1]),
        "max_size": int(resizing.max_size),
        "size_divisor": int(resizing.size_divisible),
        "pixel_mean": mean * (channels // len(mean)),
        "pixel_std": std * (channels // len(std)),
        "rpn_pre_nms_top_n": int(proposals._pre_nms_top_n["testing"]),
        "rpn_post_nms_top_n": int(proposals._post_nms_top_n["testing"]),
        "rpn_nms_threshold": float(proposals.nms_thresh),
        "rpn_score_threshold": float(proposals.score_thresh),
        "rpn_min_size": float(proposals.min_size),
        "rpn_delta_weights": [float(weight) for weight in proposals.box_coder.weights],
        "box_delta_weights": [float(weight) for weight in heads.box_coder.weights],
        "score_threshold": max(float(heads.score_thresh), 0),
        "nms_threshold": float(heads.nms_thresh),
        "max_detections": int(heads.detections_per_img),
    }
    anchors = [_array(level) for level in proposals.anchor_generator.cell_anchors]
    if len({level.shape for level in anchors}) > 1:
        parts.problems.append(("levels with different numbers of anchors", "rpn.anchor_generator"))
    else:
        parts.weights["rpn.anchors"] = np.array(anchors)


def _read_heads(model: Any, parts: Parts) -> None:
    def row(*paths: str) -> list[Layer]:
        return _layers([leaf for path in paths for leaf in _leaves(_part(model, path), path, parts)], parts)

    def ends(path: str, **attributes: str) -> dict[str, Layer]:
        found = {name: row(f"{path}.{attribute}") for name, attribute in attributes.items()}
        parts.problems += [("a predictor that is not one layer", path) for each in found.values() if len(each) != 1]
        return {name: each[0] for name, each in found.items() if each}

    parts.add_head("rpn", row("rpn.head.conv"), ends("rpn.head", objectness="cls_logits", deltas="bbox_pred"))
    predictors = ends("roi_heads.box_predictor", scores="cls_score", deltas="bbox_pred")
    parts.add_head("box", row("roi_heads.box_head"), predictors)
    if model.roi_heads.has_mask() and (layers := row("roi_heads.mask_head", "roi_heads.mask_predictor")):
        parts.add_head("mask", layers[:-1], {"logits": layers[-1]})
    path = "roi_heads.keypoint_predictor"
    if model.roi_heads.has_keypoint() and _is_plain(
        predictor := _part(model, path), KeypointRCNNPredictor, path, parts
    ):
        if predictor.up_scale != 2:
            parts.problems.append(("another up_scale", path))
        parts.add_head("keypoint", row("roi_heads.keypoint_head"), ends(path, logits="kps_score_lowres"))


def _leaves(module: Any, path: str, parts: Parts) -> Iterator[tuple[str, Any]]:
    """The layers that a module applies, in order."""
    if isinstance(module, faster_rcnn.TwoMLPHead):
        _is_plain(module, faster_rcnn.TwoMLPHead, path, parts)
        for name in ("fc6", "fc7"):
            yield from _leaves(getattr(module, name), f"{path}.{name}", parts)
            yield path, nn.ReLU()
    elif isinstance(module, nn.Sequential | mask_rcnn.MaskRCNNPredictor):
        _is_plain(module, nn.Sequential, path, parts)
        for name, child in module._modules.items():  # named_children would skip a ReLU that is used twice
            yield from _leaves(child, f"{path}.{name}", parts)
    else:
        yield path, module


def _layers(leaves: list[tuple[str, Any]], parts: Parts) -> list[Layer]:
    kinds = (nn.Conv2d, nn.ConvTranspose2d, nn.Linear, nn.BatchNorm2d, nn.SyncBatchNorm, nn.BatchNorm1d)
    passive = (nn.Identity, nn.Dropout, nn.Dropout2d, nn.Flatten)
    layers: list[Layer] = []
    for path, leaf in leaves:
        kind = next((kind for kind in (*kinds, FrozenBatchNorm2d, nn.ReLU, *passive) if isinstance(leaf, kind)), None)
        if kind is None:
            parts.problems.append((f"{type(leaf).__name__} in a head", path))
        elif not _is_plain(leaf, kind, path, parts) or kind in passive:
            continue
        elif kind in kinds[:3]:
            layers.append(_layer(leaf, path, parts))
        elif not layers or (kind is not nn.ReLU and (layers[-1].relu or leaf.running_mean is None)):
            parts.problems.append((f"a {kind.__name__} that cannot be folded into the layer before it", path))
        elif kind is nn.ReLU:
            layers[-1].relu = True
        else:
            factor = (1 if leaf.weight is None else _array(leaf.weight)) / np.sqrt(_array(leaf.running_var) + leaf.eps)
            layers[-1].scale(
                factor, (0 if leaf.bias is None else _array(leaf.bias)) - _array(leaf.running_mean) * factor
            )
    return layers


def _layer(leaf: Any, path: str, parts: Parts) -> Layer:
    kind = "fc" if isinstance(leaf, nn.Linear) else "conv" if isinstance(leaf, nn.Conv2d) else "upsample"
    if kind != "fc":
        side, step = (4 if leaf.kernel_size[0] == 4 else 2, 2) if kind == "upsample" else (leaf.kernel_size[0] | 1, 1)
        margin = (side - 1) // 2
        wanted: dict[str, list[Any]] = {
            "kernel_size": [(side, side)],
            "stride": [(step, step)],
            "dilation": [(1, 1)],
            "groups": [1],
        }
        wanted |= {"padding": [(margin, margin), "same"], "padding_mode": ["zeros"], "output_padding": [(0, 0)]}
        for name, values in wanted.items():
            if getattr(leaf, name) not in values:
                parts.problems.append((f"{name}={getattr(leaf, name)} in a head", path))
    weight = _array(leaf.weight)
    return Layer(
        path, kind, weight, np.zeros(weight.shape[kind == "upsample"]) if leaf.bias is None else _array(leaf.bias)
    )


def _read_pooling(head: str, pooler: Any, names: list[str], shares: list[float], parts: Parts) -> None:
    """`shares` is each map's height over the picture's."""
    path, maps = f"roi_heads.{head}_roi_pool", [n for n, name in enumerate(names) if name in pooler.featmap_names]
    if not maps:
        raise CheckpointError(f"{path} reads the maps {pooler.featmap_names}, and the backbone returns {names}.")
    if len(set(pooler.output_size)) > 1:
        parts.problems.append(("an output_size that is not square", path))
    # torchvision works the scales out from the first picture that it sees, and keeps them.
    scales = pooler.scales or [2.0 ** round(math.log2(shares[position])) for position in maps]
    levels = {"s0": pooler.canonical_scale, "lvl0": pooler.canonical_level, "eps": 1e-6}
    levels |= {"k_min": -math.log2(scales[0]), "k_max": -math.log2(scales[-1])}
    parts.add_pooling(head, maps, scales, vars(pooler.map_levels) if pooler.map_levels else levels)
    parts.settings[f"{head}_pool_size"] = int(pooler.output_size[0])
    parts.settings[f"{head}_sampling_ratio"] = max(int(pooler.sampling_ratio), 0)


def _hint(side: Any) -> int:
    return side if isinstance(side, int) else int(side.node.hint)


def export_backbone(backbone: nn.Module, config: ModelConfig) -> tuple[ExportedProgram, int]:
    """The program, and the height at which it was traced."""
    step = config.size_divisor
    height = round_up(max(min(config.min_size, config.max_size), _LEAST_SIDE), step)
    example = torch.empty(1, len(config.pixel_mean), height, height + round_up(96, step))
    free = [{2: Dim.AUTO, 3: Dim.AUTO}]
    program = torch_reader.export(torch_reader.private_copy(backbone), (example,), {}, free, "the backbone")
    _check_any_size(program, config)
    return program, height


def _check_any_size(program: ExportedProgram, config: ModelConfig) -> None:
    """The trace holds for the sizes that meet its guards. Those that only tell maps of one cell apart do no harm."""
    sides = torch_reader.user_inputs(program)[0].shape[2:]
    if any(isinstance(side, int) or side.node.expr.is_number for side in sides):
        raise CheckpointError("The backbone works at one image size only: torch.export found a side to be constant.")
    height, width = (side.node.expr for side in sides)
    step, longest = config.size_divisor, max(config.max_size, _LEAST_SIDE)
    lengths = sorted({round_up(side, step) for side in range(_LEAST_SIDE // 2 + 1, longest + 1, 31)})
    short = round_up(max(min(config.min_size, config.max_size), _LEAST_SIDE // 2 + 1), step)
    shapes = [shape for side in lengths for shape in ((short, side), (side, short))]
    guards = {guard.expr for guard in sides[0].node.shape_env.guards}
    checks = [(guard, shapes) for guard in guards if not (guard.func.__name__ == "Unequality" and guard.rhs in (0, 1))]
    # The backbone's own tests are tried at small sizes too, down to a quarter of the usual side.
    usual = round_up(min(config.min_size, config.max_size), step)
    every = range(round_up(min(usual // 4 + 1, short), step), round_up(config.max_size, step) + 1, step)
    small = [shape for side in every for shape in ((usual, side), (side, usual))]
    checks += [(guard, small) for guard, _ in torch_conditions.own_tests(sides[0].node.shape_env)]
    for guard, tried in checks:
        for shape in tried:
            if guard.xreplace({height: sympy.Integer(shape[0]), width: sympy.Integer(shape[1])}) == sympy.false:
                condition = str(guard).replace(str(height), "height").replace(str(width), "width")
                raise CheckpointError(
                    f"The backbone takes another path at {shape[0]}x{shape[1]} than where it was traced: it tests "
                    f"{condition}. An artifact serves every image size, so remove that test."
                )
