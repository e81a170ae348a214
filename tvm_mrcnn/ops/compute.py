"""What every operator shares: the description of a compute, and arithmetic on sizes.

A feature map is a matrix with a row per pixel, pixels in (image, y, x) order, and its channels padded with zeros to
a multiple of `CHANNEL_MULTIPLE`. Its height and width travel beside it as scalars.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import tvm
import tvm_ffi
from tvm import te, tirx

Expr = Any  # a TIR expression, or a Python number
CHANNEL_MULTIPLE = 16  # the widest vector of any target, so that no kernel has a tail in its channels
PLACED = "placed"


@dataclass
class Compute:
    """A kernel before scheduling. It is called with `inputs`, then `sizes`, then its output."""

    inputs: Sequence[te.Tensor]
    sizes: Sequence[tirx.Var]
    result: te.Tensor
    output_shape: Sequence[Expr] | None = None  # given where the elements of `result` are `placed`
    derived: "DerivedSizes" = field(default_factory=lambda: DerivedSizes())

    def prim_func(self) -> tirx.PrimFunc:
        params = [*self.inputs, *self.sizes, *self.derived.values, self.result]
        return te.create_prim_func(params, index_dtype_override="int64")


class Tiled(NamedTuple):
    """A result whose elements are `placed`, and the shape of the output that they go to."""

    tensor: te.Tensor
    shape: Sequence[Expr]


class DerivedSizes:
    """Names for sizes that a kernel works out once, on entry. Loops over a plain name are easy to analyse."""

    def __init__(self) -> None:
        self.values: dict[tirx.Var, Expr] = {}

    def __call__(self, name: str, value: Expr) -> Expr:
        if isinstance(value, int | tirx.IntImm | tirx.Var):
            return value
        variable = size(name)
        self.values[variable] = value
        return variable

    def get(self, name: str, default: Expr) -> Expr:
        return next((variable for variable in self.values if variable.name == name), default)


def placed(value: Expr, exists: Expr, *index: Expr) -> Expr:
    """An element of a tiled result that goes to `index` of the kernel's output, if it `exists`.

    Tiled stages are computed whole, past the end of the data, so that no loop has a ragged edge. Lowering turns the
    store of this expression into a guarded store to the output.
    """
    return tirx.call_pure_extern(dtype_of(value), PLACED, value, tirx.convert(exists), *map(i64, index))


def size(name: str) -> tirx.Var:
    return tirx.Var(name, "int64")


def substituted(value: Expr, values: Mapping[tirx.Var, Expr]) -> Expr:
    """A size with some of its variables replaced, simplified."""
    value = tvm_ffi.structural_map(i64(value), (tirx.Var, lambda variable: i64(values.get(variable, variable))))
    return tvm.sym.Analyzer().simplify(value)


def matrix(name: str, columns: int, dtype: str = "float32") -> te.Tensor:
    """An input with any number of rows."""
    return te.placeholder((size(f"{name}_rows"), columns), dtype, name)


def ceil_div(value: Expr, divisor: Expr) -> Expr:
    return (value + (divisor - 1)) // divisor


def round_up(value: Expr, multiple: int) -> Expr:
    return ceil_div(value, multiple) * multiple


def unravel(index: Expr, height: Expr, width: Expr) -> tuple[Expr, Expr, Expr]:
    """(image, y, x) of a row of a feature map."""
    line = tirx.truncdiv(index, width)
    image = tirx.truncdiv(line, height)
    return image, line - image * height, index - line * width


def clamp(value: Expr, low: Expr, high: Expr) -> Expr:
    """`value` within [low, high]. NaN gives `low`, so the result is always safe to turn into an index."""
    low, high = (as_type(bound, dtype_of(value)) for bound in (low, high))
    return tirx.Select(value > low, tirx.Select(value < high, value, high), low)


def dtype_of(value: Expr) -> str:
    return str((value.asobject() if isinstance(value, te.TensorSlice) else value).ty)


def as_type(value: Expr, dtype: str) -> Expr:
    return tirx.const(value, dtype) if isinstance(value, int | float) else value.astype(dtype)


def f32(value: Expr) -> Expr:
    return as_type(value, "float32")


def i64(value: Expr) -> Expr:
    return as_type(value, "int64")


def pick(index: Expr, options: Sequence[Expr]) -> Expr:
    """options[index], as a chain of selects that folds away once the loop over `index` is unrolled."""
    chosen = options[-1]
    for position in reversed(range(len(options) - 1)):
        chosen = tirx.Select(index == position, options[position], chosen)
    return chosen


def branch(index: Expr, options: Sequence[Expr]) -> Expr:
    """options[index], with the others not evaluated: they may be loads that would be out of bounds."""
    chosen = options[-1]
    for position in reversed(range(len(options) - 1)):
        chosen = tirx.if_then_else(index == position, options[position], chosen)
    return chosen
