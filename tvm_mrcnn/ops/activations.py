"""Activations and exponentials in plain arithmetic: LLVM would call libm's `exp` once for each lane."""

import math
from collections.abc import Callable, Sequence

from tvm import tirx

from tvm_mrcnn.ops.compute import Expr, dtype_of, f32

_LN2_HIGH, _LN2_LOW = 0.693359375, math.log(2) - 0.693359375  # the first has few bits, so its multiples are exact
_EXP_SERIES = [1 / math.factorial(power) for power in range(7)]
_POWER_OF_2 = [1, 0.693146978, 0.240222421, 0.0555073375, 0.00967151286, 0.00132647271]  # within 1e-7 on [-1/2, 1/2]
# Abramowitz and Stegun, formula 7.1.28: erfc is within 3e-7 of this polynomial to the power of -16.
_ERFC_ROOT = [1, 0.0705230784, 0.0422820123, 0.0092705272, 0.0001520143, 0.0002765672, 0.0000430638]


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


def exp(x: Expr) -> Expr:
    """Within 3e-7, relatively, and saturating at the ends of float32's range."""

    def scaled(x: Expr, n: Expr) -> Expr:
        power = tirx.reinterpret("float32", (n.astype("int32") + 127) << 23)
        return let(x - n * _LN2_HIGH - n * _LN2_LOW, lambda rest: _polynomial(rest, _EXP_SERIES)) * power

    return let(_between(x, -87, 87), lambda x: let(tirx.floor(x * math.log2(math.e) + 0.5), lambda n: scaled(x, n)))


def decay(x: Expr) -> Expr:
    """exp(x) for x <= 0, within 2e-7 absolutely. It is exactly 0 from -88 down to minus infinity."""

    def scaled(x: Expr, n: Expr) -> Expr:
        power = tirx.reinterpret("float32", (n.astype("int32") + 127) << 23)
        return let(x - n, lambda rest: _polynomial(rest, _POWER_OF_2)) * power

    return let(tirx.max(f32(-127), x * math.log2(math.e)), lambda x: let(tirx.nearbyint(x), lambda n: scaled(x, n)))


def _gelu(x: Expr) -> Expr:
    """The erf form, within 1e-6."""
    series = [coefficient / math.sqrt(2) ** power for power, coefficient in enumerate(_ERFC_ROOT)]
    divisor = _polynomial(tirx.abs(x), series)
    for _ in range(4):
        divisor = let(divisor, lambda root: root * root)
    return tirx.max(x, f32(0)) - 0.5 * tirx.abs(x) / divisor


def _hardsigmoid(x: Expr) -> Expr:
    return _between(x * (1 / 6) + 0.5, 0, 1)


FURTHER: dict[str, Callable[[Expr], Expr]] = {
    "relu6": lambda x: _between(x, 0, 6),
    "hardsigmoid": _hardsigmoid,
    "hardswish": lambda value: let(value, lambda x: x * _hardsigmoid(x)),
    "silu": lambda value: let(value, lambda x: x / (exp(-x) + 1.0)),
    "gelu": lambda value: let(value, _gelu),
}
