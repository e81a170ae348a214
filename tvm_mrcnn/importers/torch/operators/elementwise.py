"""Arithmetic, comparisons and activations."""

import functools
from typing import Any

from tvm_mrcnn.importers.torch.operators.registry import RULES, as_result, rank_of, require, rule
from tvm_mrcnn.importers.torch.writer import Writer, type_of


def promoting(op: str, count: int, w: Writer, *arguments: Any) -> str:
    return w(op, *(as_result(w, x) for x in arguments[:count]))


def _comparing(op: str, w: Writer, a: Any, b: Any) -> str:
    kinds = ["bool", "uint8", "int32", "int64", "float32"]
    require(type_of(a) in kinds and type_of(b) in kinds, "this type")
    common = max(type_of(a), type_of(b), key=kinds.index)
    return w(op, w.cast(a, common), w.cast(b, common))


for _names, _op in {
    **{name.lower(): name for name in ("Abs", "Neg", "Exp", "Log", "Sqrt", "Erf", "Sin", "Cos")},
    **{name.lower(): name for name in ("Tanh", "Relu", "Sigmoid", "Silu", "HardSwish", "Reciprocal", "Sign")},
    "logical_not": "Not",
    "alias clone contiguous detach lift_fresh_copy to _to_copy type_as": "Identity",
}.items():
    rule(_names)(functools.partial(promoting, _op, 1))
for _names, _op in {
    **{
        "mul multiply": "Mul",
        "pow": "Pow",
        "maximum": "Max",
        "minimum": "Min",
        "floor_divide": "FloorDiv",
        "remainder": "Mod",
    },
    **{"logical_and": "And", "logical_or": "Or", "logical_xor": "Xor", "matmul mm bmm": "MatMul"},
}.items():
    rule(_names)(functools.partial(promoting, _op, 2))
for _names, _op in {"eq": "Equal", "lt": "Less", "le": "LessOrEqual", "gt": "Greater", "ge": "GreaterOrEqual"}.items():
    rule(_names)(functools.partial(_comparing, _op))


def _on_masks(op: str, w: Writer, *operands: Any) -> str:
    require(type_of(w.current) == "bool", "integers")
    return promoting(op, 2, w, *operands)


for _op in ("Not", "And", "Or", "Xor"):
    rule(f"bitwise_{_op.lower()} __{_op.lower()}__")(functools.partial(_on_masks, _op))


def scaled(w: Writer, x: Any, factor: Any) -> Any:
    return as_result(w, x) if factor == 1 else w("Mul", as_result(w, x), as_result(w, factor))


def _clip(w: Writer, x: Any, low: Any = None, high: Any = None) -> str:
    return w("Clip", *(as_result(w, each) for each in (x, low, high)))


def _to_whole(op: str, w: Writer, x: Any, decimals: int = 0) -> str:
    require(decimals == 0, "decimals")
    if type_of(x) != "float32":
        return w("Identity", x)
    return w("Mul", w("Sign", x), w("Floor", w("Abs", x))) if op == "Trunc" else w(op, x)


for _op in ("Floor", "Ceil", "Round", "Trunc"):
    rule(_op.lower())(functools.partial(_to_whole, _op))


@rule("div true_divide")
def _divide(w: Writer, a: Any, b: Any, rounding: str | None = None) -> str:
    require(rounding != "trunc" or type_of(w.current) != "float32", "rounding_mode='trunc'")
    return promoting("FloorDiv" if rounding == "floor" else "Div", 2, w, a, b)


@rule("dropout feature_dropout alpha_dropout")
def _dropout(w: Writer, x: Any, share: float, training: bool) -> str:
    require(not training or share == 0, "training=True")
    return w("Identity", x)


@rule("softplus")
def _softplus(w: Writer, x: Any, beta: float, threshold: float) -> str:
    return scaled(w, w("Softplus", scaled(w, x, beta)), 1 / beta)


@rule("elu")
def _elu(w: Writer, x: Any, alpha: float, scale: float, input_scale: float) -> str:
    require(scale == input_scale == 1, "a scale")
    return w("Elu", x, alpha=float(alpha))


RULES |= {
    "add": lambda w, a, b, alpha=1: w("Add", as_result(w, a), scaled(w, b, alpha)),
    "sub": lambda w, a, b, alpha=1: w("Sub", as_result(w, a), scaled(w, b, alpha)),
    "rsub": lambda w, a, b, alpha=1: w("Sub", as_result(w, b), scaled(w, a, alpha)),
    "rsqrt": lambda w, x: w("Reciprocal", w("Sqrt", as_result(w, x))),
    # In float32, log(x) / log(2) can fall short of a whole number, and RoIs are given levels by its floor.
    "log2": lambda w, x: w("Log2", as_result(w, x)),
    "square": lambda w, x: w("Pow", x, 2),
    "ne": lambda w, a, b: w("Not", _comparing("Equal", w, a, b)),
    **dict.fromkeys(["clamp", "clip", "clamp_min", "hardtanh"], _clip),
    "clamp_max": lambda w, x, high: _clip(w, x, None, high),
    "relu6": lambda w, x: _clip(w, x, 0, 6),
    "hardsigmoid": lambda w, x: w("HardSigmoid", x, alpha=1 / 6),
    "gelu": lambda w, x, approximate: w("Gelu", x, approximate=approximate),
    "mish": lambda w, x: w("Mul", x, w("Tanh", w("Softplus", x))),
    "leaky_relu": lambda w, x, slope: w("LeakyRelu", x, alpha=float(slope)),
    "prelu": lambda w, x, slope: w("PRelu", x, w("Reshape", slope, [-1] + [1] * (rank_of(x) - 2))),
}
