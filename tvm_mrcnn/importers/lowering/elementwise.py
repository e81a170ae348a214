"""Operators that work element by element, with broadcasting."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from onnx import helper
from tvm import tirx

from tvm_mrcnn.importers.lowering import products
from tvm_mrcnn.importers.lowering.emitter import Emitter, Operand
from tvm_mrcnn.importers.lowering.folding import element_type
from tvm_mrcnn.importers.lowering.indexing import broadcast_shape, is_set
from tvm_mrcnn.importers.lowering.registry import lowers
from tvm_mrcnn.importers.lowering.sizes import Unfit
from tvm_mrcnn.importers.lowering.values import Index, Memory, Value, broadcast_index
from tvm_mrcnn.ops import activations
from tvm_mrcnn.ops.compute import Expr, dtype_of, f32, i64
from tvm_mrcnn.ops.conv import Activation, activate

DTYPES = ("float32", "int64", "int32", "uint8", "bool")


def apply(low: Emitter, function: Callable[..., Expr], *operands: Operand, dtype: str | None = None) -> Value:
    values = [low.value(x) for x in operands]
    shape, result = broadcast_shape(low, [x.shape for x in values]), dtype or values[0].dtype

    def at(memory: Memory, index: Index) -> Expr:
        return tirx.convert(function(*(x.at(memory, broadcast_index(x, index)) for x in values))).astype(result)

    order = next((x.order for x in values if x.rank == len(shape) and x.order), None)
    return Value(shape, result, at, order, 1 + sum(x.cost for x in values))


def _is_float(x: Expr) -> bool:
    return dtype_of(x) == "float32"


def let(value: Expr, body: Callable[[Expr], Expr]) -> Expr:
    """Whole numbers are bound as int64, since TVM widens such a variable but not the expression around it."""
    return activations.let(value if _is_float(value) else i64(value), body)


def _nonzero(x: Expr) -> Expr:
    """A whole number divided by 0 would end the process."""
    return let(x, lambda x: tirx.Select(tirx.EQ(x, i64(0)), i64(1), x))


def _compared(relation: Callable[..., Expr], *operands: Expr) -> Expr:
    """TVM would compare booleans as floats, which LLVM rejects."""
    return relation(*(x.astype("int32") if dtype_of(x) == "bool" else x for x in operands))


def _plain(op: str, function: Callable[..., Expr], dtype: str | None = None) -> None:
    lowers(op)(lambda low, *operands: apply(low, function, *operands, dtype=dtype))


for _op, _function in {
    **{"Abs": tirx.abs, "Neg": operator.neg, "Floor": tirx.floor, "Ceil": tirx.ceil, "Round": tirx.nearbyint},
    **{"Exp": tirx.exp, "Log": tirx.log, "Sqrt": tirx.sqrt, "Erf": tirx.erf, "Sin": tirx.sin, "Cos": tirx.cos},
    "Tanh": tirx.tanh,
    "Log2": tirx.log2,
    "Sign": lambda value: let(value, lambda x: f32(x > 0) - f32(x < 0)),
    "Reciprocal": lambda x: 1.0 / x,
    "Softplus": lambda value: let(value, lambda x: tirx.max(x, f32(0)) + tirx.log(tirx.exp(-tirx.abs(x)) + 1.0)),
    "FloorDiv": lambda a, b: tirx.floor(a / b) if _is_float(a) else tirx.floordiv(a, _nonzero(b)),
    "Max": lambda *parts: functools.reduce(tirx.max, parts),
    "Min": lambda *parts: functools.reduce(tirx.min, parts),
    "Sum": lambda *parts: functools.reduce(operator.add, parts),
    "PRelu": lambda value, slope: let(value, lambda x: tirx.Select(x < 0.0, x * slope, x)),
}.items():
    _plain(_op, _function)
for _op, _function in {
    **{"Equal": tirx.EQ, "Less": tirx.LT, "LessOrEqual": tirx.LE, "Greater": tirx.GT, "GreaterOrEqual": tirx.GE},
    "Xor": tirx.NE,
}.items():
    _plain(_op, functools.partial(_compared, _function), "bool")
for _op, _function in {"And": tirx.And, "Or": tirx.Or, "Not": tirx.Not}.items():
    _plain(_op, _function, "bool")


def _activated(low: Emitter, x: Operand, activation: Activation) -> Value:
    return products.absorb_activation(low, x, activation) or apply(low, lambda x: activate(x, activation), x)


for _op in ("Relu", "Sigmoid", "HardSwish", "Silu"):
    lowers(_op)(functools.partial(_activated, activation=_op.lower()))  # type: ignore[arg-type]


@lowers("Gelu", approximate=["none", "tanh"])
def gelu(low: Emitter, x: Operand, *, approximate: str = "none") -> Value:
    def by_tanh(x: Expr) -> Expr:
        return 0.5 * x * (tirx.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)) + 1.0)

    return _activated(low, x, "gelu") if approximate == "none" else apply(low, lambda x: let(x, by_tanh), x)


@lowers("HardSigmoid")
def hard_sigmoid(low: Emitter, x: Operand, *, alpha: float = 0.2, beta: float = 0.5) -> Value:
    if math.isclose(alpha, 1 / 6, rel_tol=1e-6) and beta == 0.5:
        return _activated(low, x, "hardsigmoid")
    return apply(low, lambda x: tirx.min(tirx.max(x * alpha + beta, f32(0)), f32(1)), x)


@lowers("LeakyRelu")
def leaky_relu(low: Emitter, x: Operand, *, alpha: float = 0.01) -> Value:
    return apply(low, lambda value: let(value, lambda x: tirx.Select(x < 0.0, x * alpha, x)), x)


@lowers("Elu")
def elu(low: Emitter, x: Operand, *, alpha: float = 1.0) -> Value:
    return apply(low, lambda value: let(value, lambda x: tirx.Select(x < 0.0, (tirx.exp(x) - 1.0) * alpha, x)), x)


@lowers("Clip")
def clip(low: Emitter, x: Operand, min: Any = None, max: Any = None) -> Operand:
    lowest, highest = (np.array(bound, np.float32) if isinstance(bound, float) else bound for bound in (min, max))
    if [b.tolist() if isinstance(b, np.ndarray) and b.dtype == np.float32 else None for b in (lowest, highest)] == [
        0,
        6,
    ]:
        return _activated(low, x, "relu6")
    for function, bound in ((tirx.max, lowest), (tirx.min, highest)):
        x = x if bound is None else apply(low, function, x, bound)
    return x


@lowers("Add")
def add(low: Emitter, a: Operand, b: Operand) -> Value:
    # `a` comes first, since in a residual block it is the longer branch and `b` the shortcut.
    return products.absorb_term(low, a, b) or products.absorb_term(low, b, a) or apply(low, operator.add, a, b)


@lowers("Sub")
def subtract(low: Emitter, a: Operand, b: Operand) -> Value:
    fused = products.absorb_term(low, a, np.asarray(-b)) if _is_constant(b) else None  # type: ignore[operator]
    return fused or apply(low, operator.sub, a, b)


@lowers("Mul")
def multiply(low: Emitter, a: Operand, b: Operand) -> Value:
    return products.absorb_factor(low, a, b) or products.absorb_factor(low, b, a) or apply(low, operator.mul, a, b)


@lowers("Div")
def divide(low: Emitter, a: Operand, b: Any) -> Value:
    fused = products.absorb_factor(low, a, np.asarray(1 / b)) if _is_constant(b) and b.all() else None
    return fused or apply(low, lambda a, b: a / b if _is_float(a) else tirx.truncdiv(a, _nonzero(b)), a, b)


@lowers("Mod", fmod=[0])
def modulo(low: Emitter, a: Operand, b: Operand, *, fmod: int = 0) -> Value:
    return apply(low, lambda a, b: let(a, lambda a: let(b, functools.partial(_remainder, a))), a, b)


def _remainder(a: Expr, b: Expr) -> Expr:
    if not _is_float(a):
        return tirx.floormod(a, _nonzero(b))
    endless = tirx.And(tirx.abs(b) > tirx.max_value("float32"), tirx.abs(a) <= tirx.max_value("float32"))
    return tirx.Select(endless, tirx.Select(a * b < 0.0, b, a), a - tirx.floor(a / b) * b)


@lowers("Pow")
def power(low: Emitter, x: Operand, exponent: Operand) -> Value:
    if isinstance(exponent, np.ndarray) and exponent.ndim == 0 and exponent.dtype != object and exponent in (2, 3):
        return apply(low, lambda value: let(value, lambda x: x * x if exponent == 2 else x * x * x), x)
    return apply(low, _power, x, exponent)


def _power(base: Expr, exponent: Expr) -> Expr:
    if _is_float(base):
        return tirx.power(base, f32(exponent))
    if _is_float(exponent):
        return tirx.power(base.astype("float64"), exponent.astype("float64"))
    return let(base, lambda base: let(exponent, functools.partial(_whole_power, base)))


def _whole_power(base: Expr, exponent: Expr) -> Expr:
    """Exact, by squaring. Beyond six bits of exponent only 0, 1 and -1 do not overflow, so its parity is enough."""

    def from_bit(bit: int, square: Expr) -> Expr:
        taken = exponent // 2**bit % 2
        factor = (square - 1) * (tirx.max(taken, i64(exponent > 63)) if bit == 1 else taken) + 1
        return factor if bit == 5 else factor * let(square * square, functools.partial(from_bit, bit + 1))

    is_unit = i64(tirx.EQ(base, i64(1))) + i64(tirx.EQ(base, i64(-1)))
    return from_bit(0, base) * tirx.max(i64(exponent >= 0), is_unit)


@lowers("Where")
def where(low: Emitter, condition: Operand, a: Operand, b: Operand) -> Value:
    return apply(low, tirx.Select, condition, a, b, dtype=low.value(a).dtype)


@lowers("Cast")
def cast(low: Emitter, x: Operand, *, to: int, saturate: int = 1, round_mode: str = "up") -> Value:
    """The last two concern only floats of 8 bits, which are refused."""
    x, dtype = low.value(x), element_type(to)
    if dtype not in DTYPES:
        raise Unfit(f"the type {dtype} is not supported")
    if dtype == x.dtype:
        return x
    return apply(low, lambda x: is_set(x) if dtype == "bool" else x, x, dtype=dtype)


@lowers("CastLike")
def cast_like(low: Emitter, x: Operand, other: Operand, *, saturate: int = 1, round_mode: str = "up") -> Value:
    return cast(low, x, to=helper.np_dtype_to_tensor_dtype(np.dtype(low.value(other).dtype)))


@lowers("Identity")
def identity(low: Emitter, x: Operand) -> Operand:
    return x


@lowers("BatchNormalization", training_mode=[0], spatial=[1])
def batch_norm(
    low: Emitter,
    x: Operand,
    scale: Operand,
    shift: Operand,
    mean: Operand,
    variance: Operand,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0,
    training_mode: int = 0,
    spatial: int = 1,
) -> Value:
    shape = (-1, *[1] * (len(x.shape) - 2))
    scale, shift, mean, variance = (
        products.known(v, "statistics").reshape(shape) for v in (scale, shift, mean, variance)
    )
    factor = scale / np.sqrt(variance + np.float32(epsilon))
    return add(low, multiply(low, x, factor), shift - mean * factor)


def _is_constant(x: Operand) -> bool:
    return isinstance(x, np.ndarray) and x.dtype.kind == "f"
