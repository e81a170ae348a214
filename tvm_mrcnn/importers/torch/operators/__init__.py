"""ATen's operators, torchvision's and our own, as nodes of a Network."""

import operator
from typing import Any

import torch
from torch import fx

from tvm_mrcnn.importers.torch.operators import elementwise, indexing, layers, sampling  # noqa: F401
from tvm_mrcnn.importers.torch.operators.registry import RULES, Unsupported
from tvm_mrcnn.importers.torch.writer import Writer, type_of

_ON_SIZES: dict[Any, str] = {
    getattr(operator, op.lower()): op for op in ("Add", "Sub", "Mul", "Neg", "Mod", "FloorDiv")
}
_ON_SIZES |= {torch.sym_max: "Max", torch.sym_min: "Min"}
_ON_FRACTIONS: dict[Any, str] = {**_ON_SIZES, operator.truediv: "Div", torch.sym_float: "Identity"}
# PyTorch itself spells these in operators that have rules.
_COMPOSITE = {
    *("hstack", "vstack", "dstack", "column_stack", "concatenate", "atleast_1d", "atleast_2d", "atleast_3d", "tile"),
    *("narrow", "numpy_T", "mT", "movedim", "moveaxis", "unflatten", "ravel", "broadcast_to", "broadcast_tensors"),
    *("meshgrid", "aminmax", "addcmul", "pixel_shuffle", "pixel_unshuffle", "channel_shuffle"),
}


def _operator_name(node: fx.Node) -> str:
    """Without the overload, and the same for the variant that works in place."""
    schema = getattr(node.target, "_schema", None)
    if schema is None:
        return getattr(node.target, "__name__", str(node.target))
    name = schema.name.removeprefix("aten::")
    return name if name.endswith("__") else name.removesuffix("_")


def supports(node: fx.Node) -> bool:
    return _operator_name(node) in RULES


def is_composite(node: fx.Node) -> bool:
    """Whether a node must be decomposed before it is translated."""
    return hasattr(node.target, "_schema") and _operator_name(node) in _COMPOSITE


def _only_checks(node: fx.Node) -> bool:
    """Whether a node serves nothing but export's own assertions."""
    if isinstance(node.meta.get("val"), torch.Tensor | list | tuple) or node.op != "call_function":
        return False
    return all(map(_only_checks, node.users))


def write(w: Writer, node: fx.Node) -> tuple[str, str] | None:
    """Translate a node, or return what is not supported and where."""
    if node.op != "call_function" or not node.users or _only_checks(node):
        return None
    w.current = node
    try:
        w.bind(node, _translated(w, node))
    except Unsupported as error:
        w.bind(node, "missing")
        return f"{str(node.target) if hasattr(node.target, '_schema') else _operator_name(node)}{error}", w.place()
    return None


def _translated(w: Writer, node: Any) -> Any:
    if node.target is operator.getitem:
        results = w.name(node.args[0])
        if results != "missing" and node.args[1] >= len(results):
            raise Unsupported(f", of a further result of {node.args[0].target}")
        return results if results == "missing" else results[node.args[1]]
    if node.target in _ON_SIZES and type_of(node) == "int64":
        return w(_ON_SIZES[node.target], *node.args)
    if node.target in _ON_FRACTIONS and type_of(node) == "float32":
        return w(_ON_FRACTIONS[node.target], *(w.cast(x, "float32") for x in node.args))
    if not supports(node) or not hasattr(node.target, "_schema"):
        raise Unsupported
    rest = node.target._schema.arguments[len(node.args) :]
    return RULES[_operator_name(node)](w, *node.args, *(node.kwargs.get(a.name, a.default_value) for a in rest))
