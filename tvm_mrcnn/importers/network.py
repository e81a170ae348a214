"""A graph as both readers deliver it. Its operators, inputs and attributes have ONNX's names, where ONNX has one."""

import collections
import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tvm_mrcnn.errors import CheckpointError

_NAMES_SHOWN = 8


@dataclass(frozen=True, eq=False)
class Node:
    op: str
    name: str  # what the source calls it
    inputs: tuple[str, ...]  # "" stands for one that is left out
    outputs: tuple[str, ...]
    attributes: Mapping[str, Any] = field(default_factory=dict)

    def bodies(self) -> list["Network"]:
        """The graphs inside a branch or a loop."""
        return [value for value in self.attributes.values() if isinstance(value, Network)]

    def uses(self) -> set[str]:
        """Its inputs, and what the nodes in its bodies read."""
        return set(self.inputs).union(*(node.uses() for body in self.bodies() for node in body.nodes))


@dataclass(frozen=True)
class Input:
    name: str
    dtype: str
    shape: tuple[int | str, ...]  # a text names a size that can differ from call to call


@dataclass(frozen=True)
class Network:
    inputs: Sequence[Input]
    constants: Mapping[str, np.ndarray]
    nodes: Sequence[Node]  # each after those that it reads
    outputs: Sequence[str]

    def producers(self) -> dict[str, Node]:
        return {output: node for node in self.nodes for output in node.outputs}

    def readers(self) -> dict[str, list[Node]]:
        """For each tensor, the nodes that read its elements and not only its shape."""
        found = collections.defaultdict(list)
        for node in self.nodes:
            for name in node.inputs if node.op != "Shape" else ():
                found[name].append(node)
        return found

    def part(self, inputs: Sequence[Input], outputs: Sequence[str]) -> "Network":
        """The nodes and constants that lead from `inputs` to `outputs`."""
        given = {each.name for each in inputs}
        needed, nodes = set(outputs), []
        for node in reversed(self.nodes):
            if any(name in needed and name not in given for name in node.outputs):
                needed.update(node.uses())
                nodes.append(node)
        constants = {name: array for name, array in self.constants.items() if name in needed}
        return Network(inputs, constants, nodes[::-1], outputs)

    def with_nodes(self, nodes: Sequence[Node]) -> "Network":
        return dataclasses.replace(self, nodes=nodes).part(self.inputs, self.outputs)


def refuse(title: str, problems: Iterable[tuple[str, str]], remedy: str) -> None:
    """Raise one error for all `problems`, if there are any. Each is what is wrong, and where."""
    places = collections.defaultdict(list)
    for what, where in problems:
        places[what].append(where)
    lines = []
    for what, found in places.items():
        names = list(dict.fromkeys(found))
        more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
        lines.append(f"  {what}: {', '.join(names[:_NAMES_SHOWN])}{more}")
    if lines:
        raise CheckpointError("\n".join([title, *lines, remedy]))
