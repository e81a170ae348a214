"""The table of operators that can be lowered."""

import inspect
from collections.abc import Callable, Collection
from typing import Any, NamedTuple, TypeVar

from tvm_mrcnn.importers.network import Node

_F = TypeVar("_F", bound=Callable[..., Any])


class Rule(NamedTuple):
    function: Callable[..., Any]  # of an Emitter, the node's inputs, and its attributes by name
    choices: dict[str, Collection[Any]]  # for the attributes of which only some values are supported


RULES: dict[str, Rule] = {}


def lowers(*ops: str, **choices: Collection[Any]) -> Callable[[_F], _F]:
    """ONNX has turned many attributes into inputs over time. A parameter of that name receives either."""

    def register(function: _F) -> _F:
        RULES.update(dict.fromkeys(ops, Rule(function, choices)))
        return function

    return register


def objection(node: Node) -> str | None:
    """What is not supported about a node, as far as can be told without shapes."""
    if node.op not in RULES:
        return node.op
    rule = RULES[node.op]
    for name, allowed in rule.choices.items():
        if name in node.attributes and node.attributes[name] not in allowed:
            return f"{node.op} with {name}={node.attributes[name]}"
    try:
        inspect.signature(rule.function).bind(None, *node.inputs, **node.attributes)
    except TypeError as error:
        return f"{node.op} ({error})"
    return None
