"""From a `Network` to calls of the same kernels that a checkpoint's model is made of."""

from collections.abc import Sequence
from typing import Any

from tvm_mrcnn.errors import CheckpointError, InputError
from tvm_mrcnn.importers.lowering import (  # noqa: F401
    attention,
    elementwise,
    indexing,
    norms,
    products,
    reductions,
    sampling,
    windows,
)
from tvm_mrcnn.importers.lowering.emitter import Emitter
from tvm_mrcnn.importers.lowering.folding import folded
from tvm_mrcnn.importers.lowering.registry import RULES, objection
from tvm_mrcnn.importers.lowering.sizes import Unfit
from tvm_mrcnn.importers.lowering.values import Value
from tvm_mrcnn.importers.network import Network, Node, refuse

_LONGEST_FORMULA = 24  # operations; a longer one gets a kernel to itself


def check_operators(nodes: Sequence[Node], others: Sequence[tuple[str, str]] = ()) -> None:
    """List every node that cannot be lowered, after `others` that a reader has found."""
    found = [(problem, node.name) for node in nodes if (problem := objection(node))]
    remedy = "docs/importing.md lists the operators that are supported."
    refuse("The model has operators that are not supported, at these nodes:", [*others, *found], remedy)


def lower(low: Emitter, network: Network, inputs: Sequence[Value]) -> list[Value]:
    """The network's outputs."""
    known: dict[str, Any] = {"": None, **network.constants}
    known.update(zip((each.name for each in network.inputs), inputs, strict=True))
    readers = network.readers()
    for node in network.nodes:
        low.layer = node.name
        try:
            for name, result in zip(node.outputs, _results(low, node, known), strict=False):
                shared = len(readers[name]) + (name in network.outputs) > 1
                if isinstance(result, Value) and (shared or result.cost > _LONGEST_FORMULA):
                    result = low.stored(result)
                known[name] = result
        except (Unfit, InputError) as error:
            raise CheckpointError(f"The node {node.name} ({node.op}) cannot be compiled: {error}.") from None
        except (ValueError, TypeError, IndexError, ZeroDivisionError) as error:
            cause = str(error).strip().rpartition("\n")[2]
            raise CheckpointError(f"The inputs or attributes of {node.name} ({node.op}) do not fit: {cause}") from error
    return [low.value(known[name]) for name in network.outputs]


def _results(low: Emitter, node: Node, known: dict[str, Any]) -> list[Any]:
    inputs = [known[name] for name in node.inputs]
    result = folded(node, inputs)
    if result is None:
        result = RULES[node.op].function(low, *inputs, **node.attributes)
    results = result if isinstance(result, list) else [result]
    if any(node.outputs[len(results) :]):
        raise Unfit("only its first output is supported")
    return results
