"""The tests of sizes that a module made while it was traced. The graph holds only where they come out the same."""

import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import sympy
import torch
from torch import fx

from tvm_mrcnn.importers.torch.writer import Writer, shape_of

_TORCH = Path(torch.__file__).parent
_JOINS = {"Add": "Add", "Mul": "Mul", "Min": "Min", "Max": "Max", "And": "Min", "Or": "Max"}
_DIVISIONS = {"FloorDiv": "FloorDiv", "CleanDiv": "FloorDiv", "Mod": "Mod", "PythonMod": "Mod"}


def own_tests(shape_env: Any) -> list[tuple[Any, str]]:
    """Each with its place in the source. PyTorch's operators test sizes too, for cases that our kernels do not have."""
    found = []
    for guard in shape_env.guards:
        frame = guard.sloc.framework_loc
        if hasattr(frame, "filename") and _TORCH not in Path(frame.filename).parents:
            found.append((shape_env.replace(guard.expr), f"{Path(frame.filename).name}:{frame.lineno}"))
    return found


def write(w: Writer, inputs: list[fx.Node], output: str) -> tuple[str, list[tuple[str, str]]]:
    """`output` again, from a node that checks the sizes on each call, and the tests that it cannot check."""
    free = [
        (side.node, w.side(x, axis))
        for x in inputs
        for axis, side in enumerate(shape_of(x))
        if isinstance(side, torch.SymInt) and not side.node.expr.is_number
    ]
    if not free:
        return output, []
    names = {side.expr: name for side, name in free if side.expr.is_Symbol}
    margins, problems = [], []
    for side, name in free:
        if not side.expr.is_Symbol:  # a derived size, such as 2 * n + 1
            offset, rest = side.expr.as_coeff_Add()
            factor, symbol = rest.as_coeff_Mul()
            unit = names.setdefault(symbol, w("FloorDiv", w("Sub", name, int(offset)), int(factor)))
            excess = w("Sub", name, w("Add", w("Mul", unit, int(factor)), int(offset)))
            margins += [excess, w("Neg", excess)]
    for test, place in own_tests(free[0][0].shape_env):
        try:
            margins += [_margin(w, test, names)] if test != sympy.true else []
        except LookupError:
            problems.append(("a test of sizes that is not in whole numbers", place))
    return w("Require", output, *margins) if margins else output, problems


def _margin(w: Writer, term: Any, names: Mapping[Any, str]) -> Any:
    """A size's value, or for a test a number that is negative where it fails."""
    if term in names or getattr(term, "is_Integer", False):
        return names.get(term) or int(term)
    kind, parts = type(term).__name__, [_margin(w, part, names) for part in term.args]
    if kind == "Pow" and term.exp.is_Integer and term.exp > 0:
        kind, parts = "Mul", parts[:1] * int(term.exp)
    if kind in _JOINS:
        return functools.reduce(functools.partial(w, _JOINS[kind]), parts)
    if kind in _DIVISIONS:
        return w(_DIVISIONS[kind], parts[0], w("Max", parts[1], 1))
    if kind == "Not":
        return w("Sub", -1, parts[0])
    if not term.is_Relational:
        raise LookupError(kind)
    above, below = w("Sub", *parts), w("Sub", *parts[::-1])
    weak = {">=": above, "<=": below, "==": w("Min", above, below)}
    return weak.get(term.rel_op) or w("Sub", {">": above, "<": below, "!=": w("Max", above, below)}[term.rel_op], 1)
