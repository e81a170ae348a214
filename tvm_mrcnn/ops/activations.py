"""The activations of imported networks, in plain arithmetic: LLVM would call libm's `exp` once for each lane."""

import math
from collections.abc import Callable, Sequence

from tvm import tirx

from tvm_mrcnn.ops.compute import Expr, dtype_of, f32

_LN2_HIGH, _LN2_LOW = 0.693359375, math.log(2) - 0.693359375  # the first has few bits, so its multiples are exact
_EXP_SERIES = [1 / math.factorial(power) for power in range(7)]
# Abramowitz and Stegun, formula 7.1.26, which is within 1.5e-7 of erf.
_ERF_STEP, _ERF_SERIES = 0.3275911, [0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429]


def let(value: Expr, body: Callable[[Expr], Expr]) -> Expr:
    """`body(value)` with `value` written once. TVM's passes walk an expression as a tree."""
    name = tirx.Var("shared", dtype_of(value))
    return tirx.Let(name, value, body(name))


def _polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    total = f32(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + coefficient
    return total


def _between(x: Expr, low: float, high: float) -> Expr:
    return tirx.min(tirx.max(x, f32(low)), f32(high))


def _exp(x: Expr) -> Expr:
    """Within 3e-7, relatively, and saturating at the ends of float32's range."""

    def scaled(x: Expr, n: Expr) -> Expr:
        power = tirx.reinterpret("float32", (n.astype("int32") + 127) << 23)
        return let(x - n * _LN2_HIGH - n * _LN2_LOW, lambda rest: _polynomial(rest, _EXP_SERIES)) * power

    return let(_between(x, -87, 87), lambda x: let(tirx.floor(x * math.log2(math.e) + 0.5), lambda n: scaled(x, n)))


def _gelu(x: Expr) -> Expr:
    distance = tirx.abs(x)
    series = let(1.0 / (distance * (_ERF_STEP / math.sqrt(2)) + 1.0), lambda t: t * _polynomial(t, _ERF_SERIES))
    return tirx.max(x, f32(0)) - 0.5 * distance * series * _exp(x * x * -0.5)


def _hardsigmoid(x: Expr) -> Expr:
    return _between(x * (1 / 6) + 0.5, 0, 1)


FURTHER: dict[str, Callable[[Expr], Expr]] = {
    "relu6": lambda x: _between(x, 0, 6),
    "hardsigmoid": _hardsigmoid,
    "hardswish": lambda value: let(value, lambda x: x * _hardsigmoid(x)),
    "silu": lambda value: let(value, lambda x: x / (_exp(-x) + 1.0)),
    "gelu": lambda value: let(value, _gelu),
}
