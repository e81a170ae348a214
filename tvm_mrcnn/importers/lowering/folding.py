"""Operators on constants and on sizes, worked out at compile time."""

import functools
import operator
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from onnx import TensorProto, helper

from tvm_mrcnn.importers.lowering import sizes
from tvm_mrcnn.importers.lowering.sizes import Size, Unfit, is_fixed, simple, size_array
from tvm_mrcnn.importers.network import Network, Node

_ZERO = np.zeros(1, np.float32)


class _Undecided(Exception):
    """The result depends on the sizes' values in a way that only a kernel can follow."""


def element_type(code: int) -> str:
    """What we compute in for one of ONNX's types."""
    name = str(helper.tensor_dtype_to_np_dtype(code))
    if name in ("float16", "bfloat16", "float32", "float64"):
        return "float32"
    if not re.fullmatch(r"bool|u?int(8|16|32|64)", name):
        raise Unfit(f"the type {TensorProto.DataType.Name(code).lower()} is not supported")
    return name


def _slice(x: np.ndarray, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> np.ndarray:
    for position, axis in enumerate(range(len(starts)) if axes is None else axes):
        bounds = starts[position], ends[position], 1 if steps is None else steps[position]
        x = np.take(x, np.array(sizes.slice_indices(x.shape[axis], *map(int, bounds)), np.int64), axis)
    return x


def _power(base: np.ndarray, exponent: np.ndarray) -> np.ndarray:
    if "f" in (base.dtype.kind, exponent.dtype.kind):
        return np.power(base, exponent).astype(base.dtype)
    whole = np.power(base.astype(np.int64), abs(exponent.astype(np.int64)))
    return np.where((exponent < 0) & (abs(base) != 1), 0, whole).astype(base.dtype)


def _reshape(x: np.ndarray, shape: np.ndarray, allowzero: int = 0) -> np.ndarray:
    return x.reshape([side if side or allowzero else x.shape[axis] for axis, side in enumerate(shape)])


def _reduction(function: Callable[..., Any]) -> Callable[..., np.ndarray]:
    def reduce(x: np.ndarray, axes: Any = None, keepdims: int = 1, noop_with_empty_axes: int = 0) -> np.ndarray:
        chosen = () if axes is None else tuple(axes)
        over = chosen if chosen or noop_with_empty_axes else None
        return np.asarray(function(x, over, keepdims=bool(keepdims)), x.dtype)

    return reduce


# These only move or multiply the elements of their first input, so those can be sizes.
_MOVES: dict[str, Callable[..., Any]] = {
    "Identity": lambda x: x,
    "Gather": lambda x, indices, axis=0: np.take(x, indices.reshape(-1), axis).reshape(
        x.shape[:axis] + indices.shape + x.shape[axis % x.ndim + 1 :]
    ),
    "Reshape": _reshape,
    "Slice": _slice,
    "Squeeze": lambda x, axes=None: np.squeeze(x, None if axes is None else tuple(axes)),
    "Transpose": lambda x, perm=None: np.transpose(x, perm),
    "Unsqueeze": lambda x, axes: np.expand_dims(x, tuple(axes)),
}
_NUMBERS: dict[str, Callable[..., Any]] = {
    **_MOVES,
    **{"Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "Neg": np.negative, "FloorDiv": np.floor_divide},
    **{"Sqrt": np.sqrt, "Floor": np.floor, "Ceil": np.ceil, "Exp": np.exp, "Log": np.log, "Abs": np.abs},
    **{"Equal": np.equal, "Less": np.less, "Greater": np.greater, "Not": np.logical_not, "Where": np.where},
    **{"ReduceMin": _reduction(np.min), "ReduceMax": _reduction(np.max), "ReduceProd": _reduction(np.prod)},
    "Cast": lambda x, to, **_: x.astype(element_type(to)),
    "Concat": lambda *parts, axis: np.concatenate(parts, axis),
    "ConstantOfShape": lambda shape, value=_ZERO: np.full(shape, value.item(), value.dtype),
    "Div": lambda a, b: a / b if a.dtype.kind == "f" else np.sign(a) * np.sign(b) * (abs(a) // abs(b)),
    "Expand": lambda x, shape: np.broadcast_to(x, np.broadcast_shapes(x.shape, tuple(shape))),
    "Max": lambda *parts: functools.reduce(np.maximum, parts),
    "Min": lambda *parts: functools.reduce(np.minimum, parts),
    "Mod": lambda a, b, fmod=0: np.fmod(a, b) if fmod else np.mod(a, b),
    "Pow": _power,
    "Range": lambda start, limit, delta: np.arange(start, limit, delta, dtype=start.dtype),
    "Reciprocal": lambda x: 1 / x,
}


def _equal(first: Size, second: Size) -> bool:
    if any(is_fixed(side) and side < 0 for side in (first, second)) or is_fixed(simple(first - second)):
        return sizes.same(first, second)
    raise _Undecided


_ON_SIZES: dict[str, Callable[..., Any]] = {
    **{"Add": operator.add, "Sub": operator.sub, "Mul": operator.mul, "Mod": operator.mod},
    "Neg": operator.neg,
    **{"Div": sizes.truncated_quotient, "FloorDiv": operator.floordiv},
    "Min": lambda *parts: functools.reduce(sizes.smaller, parts),
    "Max": lambda *parts: functools.reduce(sizes.larger, parts),
    "Equal": _equal,
}


def folded(node: Node, inputs: Sequence[Any]) -> np.ndarray | None:
    """The node's one output, if it needs no kernel. An input that is left out is None."""
    given = [x for x in inputs if x is not None]
    if not all(isinstance(x, np.ndarray) for x in given):
        return None
    if all(x.dtype != object for x in given):
        with np.errstate(all="ignore"):
            return np.asarray(_NUMBERS[node.op](*inputs, **node.attributes)) if node.op in _NUMBERS else None
    if any(x.dtype.kind == "f" for x in given):
        return None
    try:
        result = _with_sizes(node, inputs)
    except _Undecided:
        return None
    if result.dtype != object:
        return result
    return size_array([simple(size) for size in result.flat], result.shape)


def _with_sizes(node: Node, inputs: Sequence[Any]) -> np.ndarray:
    if node.op in _ON_SIZES:
        arrays = np.broadcast_arrays(*inputs)
        results = [_ON_SIZES[node.op](*map(simple, each)) for each in zip(*(x.flat for x in arrays), strict=True)]
        return size_array(results, arrays[0].shape).astype(bool if node.op == "Equal" else object)
    if node.op == "Cast" and element_type(node.attributes["to"]) in ("int32", "int64"):
        return inputs[0]
    if node.op == "ReduceProd" and inputs[0].ndim == 1:
        return size_array([sizes.product(inputs[0])], [1] * node.attributes.get("keepdims", 1))
    settings_known = all(x is None or x.dtype != object for x in inputs[1:])
    if (
        node.op == "Concat"
        or (node.op in _MOVES and settings_known)
        or (node.op == "Where" and inputs[0].dtype == bool)
    ):
        return _NUMBERS[node.op](*inputs, **node.attributes)
    raise _Undecided


def fold_constants(network: Network) -> Network:
    """The network with what follows from its constants alone among them."""
    constants, nodes = dict(network.constants), []
    for node in network.nodes:
        result = None
        if all(name in constants for name in node.inputs if name):
            try:
                result = folded(node, [constants.get(name) for name in node.inputs])
            except (Unfit, ValueError, TypeError, IndexError):
                result = None  # lowering meets the node again, and names it
        if result is None:
            nodes.append(node)
        else:
            constants[node.outputs[0]] = result
    return Network(network.inputs, constants, nodes, network.outputs).part(network.inputs, network.outputs)
