"""Rewrites of a network that come before lowering."""

import dataclasses
import math
from typing import Any

from tvm_mrcnn.importers.lowering.folding import fold_constants
from tvm_mrcnn.importers.network import Network, Node

# How exporters spell activations that their opset lacks. "x" is the input, and a number is a constant.
_ERF = ("Add", ("Erf", ("Div", "x", math.sqrt(2))), 1.0)
_SPELLINGS: list[tuple[str, Any]] = [
    ("Silu", ("Mul", "x", ("Sigmoid", "x"))),
    ("HardSwish", ("Mul", "x", ("HardSigmoid", "x"))),
    ("Gelu", ("Mul", ("Mul", "x", _ERF), 0.5)),
    ("Gelu", ("Mul", ("Mul", _ERF, 0.5), "x")),
    ("Gelu", ("Mul", ("Mul", "x", 0.5), _ERF)),
]


def simplified(network: Network) -> Network:
    """With constants folded, copies left out, and each activation in one node, which a convolution can absorb."""
    network = _with_counts(_without_copies(fold_constants(network)))
    producers = network.producers()
    return network.with_nodes([_activation(node, network, producers) or node for node in network.nodes])


def _without_copies(network: Network) -> Network:
    originals: dict[str, str] = {}
    nodes = []
    for node in network.nodes:
        inputs = tuple(originals.get(name, name) for name in node.inputs)
        if node.op == "Identity":
            originals[node.outputs[0]] = inputs[0]
        else:
            nodes.append(dataclasses.replace(node, inputs=inputs))
    return dataclasses.replace(network, nodes=nodes, outputs=[originals.get(name, name) for name in network.outputs])


def _with_counts(network: Network) -> Network:
    """For `x[mask] = values`, PyTorch's exporter expands the values to the mask's sum, which must then be a size."""
    producers, counts = network.producers(), {}
    for shape in (producers.get(node.inputs[-1]) for node in network.nodes if node.op == "Expand"):
        for total in map(producers.get, shape.inputs) if shape and shape.op == "Concat" else [shape]:
            if total and total.op == "ReduceSum" and len(total.inputs) == 1 and _sums_a_vector(total, network):
                counts[total] = Node("CountSet", total.name, producers[total.inputs[0]].inputs, total.outputs)
    return network.with_nodes([counts.get(node, node) for node in network.nodes])


def _sums_a_vector(total: Node, network: Network) -> bool:
    """Whether its input is flattened and cast, and its one axis is summed and kept."""
    producers, settings = network.producers(), total.attributes
    cast = producers.get(total.inputs[0])
    flat = producers.get(cast.inputs[0]) if cast and cast.op == "Cast" else None
    shape = network.constants.get(flat.inputs[-1]) if flat and flat.op == "Reshape" else None
    whole = settings.get("keepdims", 1) and not settings.get("noop_with_empty_axes")
    return bool(whole) and shape is not None and shape.size == 1


def _activation(node: Node, network: Network, producers: dict[str, Node]) -> Node | None:
    def inputs_for(name: str, pattern: Any) -> list[set[str]]:
        """For each way in which a tensor matches, the tensors that stand for x."""
        if pattern == "x":
            return [{name}]
        if isinstance(pattern, float):
            value = network.constants.get(name)
            fits = value is not None and value.ndim == 0 and math.isclose(value, pattern, rel_tol=1e-6)
            return [set()] if fits else []
        found = producers.get(name)
        if found is None or found.op != pattern[0] or (found.op == "HardSigmoid" and not _has_slope_one_sixth(found)):
            return []
        if len(found.inputs) == 1:
            return inputs_for(found.inputs[0], pattern[1])
        orders = [found.inputs] if found.op == "Div" else [found.inputs, found.inputs[::-1]]
        return [p | q for a, b in orders for p in inputs_for(a, pattern[1]) for q in inputs_for(b, pattern[2])]

    for op, spelling in _SPELLINGS if node.op == "Mul" else ():
        for inputs in inputs_for(node.outputs[0], spelling):
            if len(inputs) == 1:
                return Node(op, node.name, tuple(inputs), node.outputs)
    return None


def _has_slope_one_sixth(node: Node) -> bool:
    return (
        math.isclose(node.attributes.get("alpha", 0), 1 / 6, rel_tol=1e-6) and node.attributes.get("beta", 0.5) == 0.5
    )


def with_free_upsampling(network: Network) -> Network:
    """A trace at one size can leave a resize with a constant size. It gets that of the map that it is added to."""
    readers, nodes = network.readers(), []
    waiting: dict[str, Node] = {}
    for node in network.nodes:
        users = readers[node.outputs[0]]
        fixed = node.op == "Resize" and len(node.inputs) == 4 and node.inputs[3] in network.constants
        if fixed and [user.op for user in users] == ["Add"] and not set(users[0].inputs) & waiting.keys():
            waiting[node.outputs[0]] = node
            continue
        for name in waiting.keys() & set(node.inputs):
            resize, partner = waiting.pop(name), next(other for other in node.inputs if other != name)
            attributes = {key: value for key, value in resize.attributes.items() if key != "axes"}
            nodes.append(Node("Shape", resize.name, (partner,), (f"{name}:shape",)))
            nodes.append(Node("Resize", resize.name, (resize.inputs[0], "", "", f"{name}:shape"), (name,), attributes))
        nodes.append(node)
    return network.with_nodes(nodes)
