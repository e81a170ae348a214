"""Taking apart the Mask R-CNN or Faster R-CNN that torchvision exports to ONNX.

The backbone is cut out as a network. The heads' layers and the detection settings are read off the nodes around it.
"""

import collections
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from tvm_mrcnn.checkpoints.class_names import ClassNames
from tvm_mrcnn.errors import CheckpointError
from tvm_mrcnn.importers import lowering, rewrites
from tvm_mrcnn.importers.detectors import Layer, Parts
from tvm_mrcnn.importers.network import Input, Network, Node, refuse
from tvm_mrcnn.spec import ModelSpec

_MOVING = {"Cast", "Concat", "Flatten", "Gather", "Reshape", "Slice", "Split", "Squeeze", "Transpose", "Unsqueeze"}
_LAYERS = {"Conv", "ConvTranspose", "Gemm", "BatchNormalization", "Relu"}
# All else that torchvision's transform and detection stages are exported as.
_STAGES = _MOVING | {
    *("Add", "And", "Ceil", "Clip", "ConstantOfShape", "Div", "Equal", "Exp", "Expand", "Floor", "Greater", "If"),
    *("GreaterOrEqual", "Less", "Log", "Loop", "Max", "Min", "Mul", "NonZero", "Not", "Pad", "Range", "Reciprocal"),
    *("ReduceMax", "ReduceMin", "ReduceProd", "Resize", "RoiAlign", "ScatterElements", "Shape", "Sigmoid", "Softmax"),
    *("Sqrt", "Sub", "TopK", "Where", "NonMaxSuppression", "SequenceAt", "SplitToSequence", "Pow"),
}
_NEEDED = (
    "min_size max_size size_divisor pixel_mean pixel_std rpn_pre_nms_top_n rpn_post_nms_top_n rpn_nms_threshold "
    "rpn_score_threshold rpn_min_size rpn_delta_weights box_delta_weights box_min_size score_threshold nms_threshold "
    "max_detections"
)


def _nested(node: Node) -> Iterator[tuple[Node, Network]]:
    for body in node.bodies():
        for inner in body.nodes:
            yield inner, body
            yield from _nested(inner)


def _suppresses(node: Node) -> bool:
    return any(each.op == "NonMaxSuppression" for each in [node, *(inner for inner, _ in _nested(node))])


def is_detector(network: Network) -> bool:
    return any(map(_suppresses, network.nodes)) and any(node.op == "RoiAlign" for node in network.nodes)


def load(
    network: Network, overrides: Mapping[str, Any], class_names: ClassNames, source: Mapping[str, Any]
) -> ModelSpec:
    parts = Parts(settings=_size_limits(_Graph(network)))
    network = rewrites.simplified(network)
    graph = _Graph(network)
    try:
        maps = _read_rpn(graph, parts)
        picture = _read_transform(graph, parts)
        _read_heads(graph, parts, maps)
        _read_selection(graph, parts)
    except (LookupError, ValueError, StopIteration) as error:
        raise CheckpointError(
            f"{source['weights']} has RoiAlign and NonMaxSuppression nodes, but is not a Mask R-CNN or Faster R-CNN as "
            f"torch.onnx.export(..., dynamo=False) writes torchvision's ({error}). Compile its checkpoint instead."
        ) from error
    channels = len(parts.settings.get("pixel_mean") or overrides.get("pixel_mean") or range(3))
    backbone = network.part([Input(picture, "float32", (1, channels, "height", "width"))], maps)
    known = {id(node) for node in backbone.nodes} | graph.claimed
    foreign = [(node.op, node.name) for node in network.nodes if id(node) not in known and node.op not in _STAGES]
    backbone = rewrites.with_free_upsampling(backbone)
    lowering.check_operators(backbone.nodes, [*((f"{op}, outside the backbone", at) for op, at in foreign)])
    refuse("The model has parts that are not supported:", parts.problems, "Export torchvision's model as it is.")
    needed = _NEEDED.split() + ["anchor_sizes", "aspect_ratios"] * ("rpn.anchors" not in parts.weights)
    if missing := [name for name in needed if name not in parts.settings and name not in overrides]:
        raise CheckpointError(
            f"These settings cannot be recovered from {source['weights']}. Give the values that the model was "
            f"exported with: {' '.join(f'--set {name}=...' for name in missing)}"
        )
    parts.weights.setdefault("rpn.anchors", np.ones((len(maps), len(parts.weights["rpn.objectness.bias"]), 4)))
    return parts.spec(backbone, overrides, class_names, source)


class _Graph:
    def __init__(self, network: Network) -> None:
        self.network, self.nodes, self.constants = network, network.nodes, network.constants
        self.producers, self.readers = network.producers(), network.readers()
        self.claimed: set[int] = set()  # the heads' nodes, by id

    def constant(self, node: Node) -> np.ndarray | None:
        """The constant among a node's inputs."""
        return next((self.constants[name] for name in node.inputs if name in self.constants), None)

    def number(self, node: Node | None) -> float | None:
        """Its one constant number, as the decimal that float32 rounded."""
        value = None if node is None else self.constant(node)
        return float(str(value.reshape(-1)[0])) if value is not None and value.size == 1 else None

    def before(self, node: Node | None, op: str, through: set[str] = _MOVING) -> Node | None:
        """The nearest node of kind `op` that feeds `node`, by way of nodes of the kinds `through` alone."""
        return next(self._search(node, op, through, lambda at: [self.producers.get(name) for name in at.inputs]), None)

    def after(self, node: Node | None, op: str, through: set[str] = _MOVING) -> list[Node]:
        return list(self._search(node, op, through, lambda at: [r for name in at.outputs for r in self.readers[name]]))

    def _search(self, start: Node | None, op: str, through: set[str], step: Callable[[Node], list]) -> Iterator[Node]:
        queue, seen = collections.deque(step(start) if start else []), set()
        while queue:
            node = queue.popleft()
            if node is not None and id(node) not in seen:
                seen.add(id(node))
                if node.op == op:
                    yield node
                elif node.op in through:
                    queue.extend(step(node))

    def layer(self, node: Node, parts: Parts) -> tuple[Layer, str]:
        """The layer that starts at a node, with the normalisation and ReLU that follow, and its output."""
        weight, settings = self.constants[node.inputs[1]], node.attributes
        kind = {"Conv": "conv", "Gemm": "fc", "ConvTranspose": "upsample"}[node.op]
        side = weight.shape[-1]
        wanted: dict[str, Any] = {"alpha": 1, "beta": 1, "transA": 0, "dilations": [1, 1], "auto_pad": "NOTSET"}
        wanted |= {"group": 1, "output_padding": [0, 0], "strides": [1 + (kind == "upsample")] * 2}
        shaped = weight.shape[2:] == (side, side) and (side == 2 if kind == "upsample" else side % 2)
        pads = [side // 2 if kind == "conv" else 0] * 4
        if any(settings.get(name, value) != value for name, value in wanted.items()) or (
            kind != "fc" and not (shaped and settings.get("pads", [0] * 4) == pads)
        ):
            parts.problems.append(("a head's layer with an unusual window, stride, dilation or groups", node.name))
        weight = weight.T if kind == "fc" and not settings.get("transB") else weight
        bias = self.constants[node.inputs[2]] if node.inputs[2:] else np.zeros(weight.shape[kind == "upsample"])
        layer = Layer(node.name, kind, weight, bias)
        self.claimed.add(id(node))
        while not layer.relu and len(users := self.readers[node.outputs[0]]) == 1 and self._absorb(layer, users[0]):
            node = users[0]
            self.claimed.add(id(node))
        return layer, node.outputs[0]

    def _absorb(self, layer: Layer, node: Node) -> bool:
        value, ones = self.constant(node), np.ones_like(layer.bias)
        if node.op == "Relu":
            layer.relu = True
        elif node.op == "BatchNormalization":
            scale, shift, mean, variance = (self.constants[name] for name in node.inputs[1:])
            factor = scale / np.sqrt(variance + node.attributes.get("epsilon", 1e-5))
            layer.scale(factor, shift - mean * factor)
        elif node.op in ("Mul", "Add") and value is not None and value.size in (1, ones.size):
            layer.scale(*((value.reshape(-1) * ones, 0 * ones) if node.op == "Mul" else (ones, value.reshape(-1))))
        else:
            return False
        return True

    def layers(self, tensor: str, parts: Parts) -> tuple[list[Layer], list[tuple[Layer, str]]]:
        """The layers in a row from a tensor on, and then those side by side that end the head, with their outputs."""
        hidden: list[Layer] = []
        while True:
            users = self.readers[tensor]
            starts = [node for node in users if node.op in ("Conv", "ConvTranspose", "Gemm")]
            if not starts and len(users) == 1 and users[0].op in ("Cast", "Flatten", "Reshape", "ScatterElements"):
                tensor = users[0].outputs[0]
                continue
            if not starts:
                raise LookupError(f"a head goes on with {', '.join(f'{node.op} at {node.name}' for node in users)}")
            found = [self.layer(node, parts) for node in starts]
            if len(found) > 1 or not found[0][0].relu:
                return hidden, sorted(found, key=lambda each: len(each[0].bias))
            hidden.append(found[0][0])
            tensor = found[0][1]


def _read_rpn(graph: _Graph, parts: Parts) -> list[str]:
    """Returns the maps that the RPN reads."""
    pooled = next(node.inputs[0] for node in graph.nodes if node.op == "RoiAlign")
    predictors = [node for node in graph.nodes if node.op == "Conv" and graph.after(node, "TopK")]
    if not predictors:
        raise LookupError("it has no RPN")

    def first_conv(map_: str) -> Node | None:
        """The RPN's first layer, if it reads this tensor."""
        convs = (node for node in graph.readers[map_] if node.op == "Conv")
        return next((c for c in convs if c in predictors or graph.after(c, "TopK", _MOVING | _LAYERS)), None)

    def source(node: Node, depth: int) -> list[str]:
        chain = [node.inputs[0]]
        while len(chain) <= depth and (earlier := graph.before(node, "Conv", {"Relu"})):
            node = earlier
            chain.append(node.inputs[0])
        return chain

    depth = next(chain.index(pooled) for node in predictors if pooled in (chain := source(node, 16)))
    maps = [source(node, depth)[depth] for node in predictors]
    for map_ in maps:  # every level has the same weights, and each is walked to claim its nodes
        tensor, hidden = map_, []
        for _ in range(depth):
            layer, tensor = graph.layer(first_conv(tensor) or graph.producers[""], parts)
            hidden.append(layer)
        objectness, deltas = (layer for layer, _ in graph.layers(tensor, parts)[1])
    parts.add_head("rpn", hidden, {"objectness": objectness, "deltas": deltas})

    shape = (1, len(objectness.bias), 4)
    sums = [value for node in graph.nodes if node.op == "Add" and (value := graph.constant(node)) is not None]
    anchors = [value[0] for value in sums if value.shape == shape and value.dtype.kind == "f"]
    if len(anchors) == len(maps):
        parts.weights["rpn.anchors"] = np.array(anchors, np.float32)
    return maps


def _size_limits(graph: _Graph) -> dict[str, float]:
    """From min(min_size / short, max_size / long), which is all constants in a file traced at a fixed size."""
    resize = next((node for node in graph.nodes if node.op == "Resize"), None)
    scale, found = graph.before(resize, "Min", _MOVING | {"Floor", "Mul"}), {}
    for name, tensor in zip(("min_size", "max_size"), scale.inputs if scale else (), strict=False):
        limit = graph.producers.get(tensor)
        if limit and limit.op in ("Mul", "Div") and (value := graph.number(limit)):
            found[name] = value
    return found


def _read_transform(graph: _Graph, parts: Parts) -> str:
    """Returns the backbone's input."""
    resize = next((node for node in graph.nodes if node.op == "Resize"), None)
    padding = graph.after(resize, "Pad")
    if resize is None or resize.attributes.get("mode") != "linear" or not padding:
        raise LookupError("it does not resize and pad its image")
    if sum(map(_suppresses, graph.nodes)) > 2 or len(graph.network.inputs) > 1:
        raise LookupError("it was exported with several images or inputs, and must be with one")
    settings, divide = parts.settings, graph.before(resize, "Div", {"Unsqueeze", "Cast"})
    subtract = graph.before(divide, "Sub", set())
    if divide is None or subtract is None:
        raise LookupError("it does not normalise its image")
    for name, node in (("pixel_mean", subtract), ("pixel_std", divide)):
        settings[name] = [float(str(value)) for value in graph.constants[node.inputs[1]].reshape(-1)]
    tensor = subtract.inputs[0]
    while node_before := graph.producers.get(tensor):
        if node_before.op not in ("Cast", "Gather", "Split", "Squeeze", "Unsqueeze", "SequenceAt", "SplitToSequence"):
            parts.problems.append(("a step before torchvision's own transform", node_before.name))
        tensor = node_before.inputs[0]

    ceiling = graph.before(padding[0], "Ceil", _MOVING | {"Sub", "Mul"})
    if divisor := graph.number(graph.before(ceiling, "Div", set())):
        settings["size_divisor"] = divisor
    tensor, batched = padding[0].outputs[0], False
    while len(users := graph.readers[tensor]) == 1 and users[0].op in ("Unsqueeze", "Concat", "Cast"):
        tensor, batched = users[0].outputs[0], True
    if not batched:
        raise LookupError("its image does not become a batch")
    return tensor


def _read_heads(graph: _Graph, parts: Parts, maps: list[str]) -> None:
    pools = [node for node in graph.nodes if node.op == "RoiAlign"]
    last_selection = max(position for position, node in enumerate(graph.nodes) if _suppresses(node))
    boxes = [node for node in graph.nodes[:last_selection] if node.op == "RoiAlign"]
    for head, nodes in (("box", boxes), ("mask", pools[len(boxes) :])):
        if not nodes:
            continue
        first = nodes[0].attributes
        if first["output_height"] != first["output_width"] or first.get("mode", "avg") != "avg":
            parts.problems.append(("RoIs that are not pooled to a square by averaging", nodes[0].name))
        parts.settings[f"{head}_pool_size"] = first["output_height"]
        parts.settings[f"{head}_sampling_ratio"] = max(first.get("sampling_ratio", 0), 0)
        parts.settings[f"{head}_pool_aligned"] = first.get("coordinate_transformation_mode") != "output_half_pixel"
        scales = [node.attributes.get("spatial_scale", 1.0) for node in nodes]
        levels = _level_mapper(graph, nodes[0]) if len(nodes) > 1 else {}
        parts.add_pooling(head, [maps.index(node.inputs[0]) for node in nodes], scales, levels)
        hidden, last = graph.layers(nodes[0].outputs[0], parts)
        names = ("scores", "deltas") if head == "box" else ("logits",)
        if len(last) != len(names):
            raise LookupError(f"its {head} head ends at {last[0][0].name}")
        parts.add_head(head, hidden, {name: layer for name, (layer, _) in zip(names, last, strict=True)})
        if head == "box":
            _read_weights(graph, parts, "box_delta_weights", graph.producers[last[1][1]])
    if len(graph.network.outputs) != 3 + ("mask" in parts.pooling):
        raise LookupError("its outputs are not the boxes, labels, scores and masks")


def _level_mapper(graph: _Graph, pool: Node) -> dict[str, float]:
    """floor(lvl0 + log2(side / s0) + eps), held between k_min and k_max."""
    clip = graph.before(graph.before(pool, "NonZero"), "Clip", {"Equal", "Cast", "Sub"})
    nudge = graph.before(clip, "Add", {"Floor", "Cast"})
    shift = graph.before(nudge, "Add", set())
    ratio = graph.before(graph.before(shift, "Log", {"Div"}), "Div", set())
    eps, lvl0, s0 = (graph.number(node) for node in (nudge, shift, ratio))
    if clip is None or eps is None or lvl0 is None or s0 is None:
        raise LookupError("it does not assign RoIs to levels as torchvision does")
    k_min, k_max = (graph.constants[name].item() for name in clip.inputs[1:])
    return {"k_min": k_min, "k_max": k_max, "s0": s0, "lvl0": lvl0, "eps": eps}


def _read_weights(graph: _Graph, parts: Parts, name: str, predictor: Node) -> None:
    """Each of the four deltas is sliced out and divided. An optimiser drops a division by 1."""
    weights = {}
    for node in graph.after(predictor, "Slice"):
        start, step = (graph.constants.get(tensor) for tensor in (node.inputs[1], node.inputs[-1]))
        if start is not None and step is not None and step.tolist() == [4]:
            divisions = graph.after(node, "Div", set())
            weights[start.item()] = graph.number(divisions[0]) if divisions else 1.0
    if sorted(weights) == [0, 1, 2, 3] and None not in weights.values():
        parts.settings[name] = [weights[position] for position in range(4)]


def _read_selection(graph: _Graph, parts: Parts) -> None:
    found: dict[str, Any] = {}
    ranking = next(node for node in graph.nodes if node.op == "TopK")
    limit = graph.before(graph.producers.get(ranking.inputs[1]), "Concat", {"ReduceMin", "Cast"})
    found["rpn_pre_nms_top_n"] = graph.number(limit)
    logits = graph.before(ranking, "Conv")
    sibling = next(node for node in graph.readers[logits.inputs[0]] if node is not logits) if logits else ranking
    _read_weights(graph, parts, "rpn_delta_weights", sibling)

    selections = [node for node in graph.nodes if _suppresses(node)]
    names = [("rpn_nms_threshold", "rpn_post_nms_top_n"), ("nms_threshold", "max_detections")]
    for selection, (threshold, most) in zip(selections, names, strict=True):
        nested = [(selection, graph.network), *_nested(selection)]
        nms, body = next((node, body) for node, body in nested if node.op == "NonMaxSuppression")
        value = {**graph.constants, **body.constants}.get(nms.inputs[3]) if len(nms.inputs) > 3 else None
        found[threshold] = None if value is None else float(str(value.reshape(-1)[0]))
        ends = [graph.constants.get(node.inputs[2]) for node in graph.after(selection, "Slice")[:1]]
        found[most] = ends[0].item() if ends and ends[0] is not None else None

    stages = np.searchsorted([graph.nodes.index(node) for node in selections], range(len(graph.nodes)))
    for node, stage in zip(graph.nodes, stages.tolist(), strict=True):
        if node.op in ("Greater", "GreaterOrEqual", "Less") and graph.after(node, "NonZero", {"And", "Not", "Cast"}):
            _read_filter(graph, parts, node, stage, found)
    parts.settings.update({name: value for name, value in found.items() if value is not None})


def _read_filter(graph: _Graph, parts: Parts, node: Node, stage: int, found: dict[str, Any]) -> None:
    """A comparison that drops candidates. `stage` counts the suppressions before it."""
    of_size = getattr(graph.producers.get(node.inputs[0]), "op", "") == "Sub"
    names = [("rpn_score_threshold", "rpn_min_size"), ("score_threshold", "box_min_size"), ("", "")]
    name, value = names[stage][of_size], graph.number(node)
    keeps_large = (node.op == "Less") == bool(graph.after(node, "Not", set()))  # before opset 12, >= is not <
    if not name or not keeps_large or not math.isclose(found.setdefault(name, value) or 0, value or 0):
        parts.problems.append(("a filter that torchvision's model does not have", node.name))
