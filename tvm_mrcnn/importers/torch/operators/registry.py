"""The table of operators that can be translated.

A rule gets the writer and then every argument of the operator's schema, in order, with the defaults filled in.
"""

from collections.abc import Callable
from typing import Any

from torch import fx

from tvm_mrcnn.importers.torch.writer import Writer, shape_of, type_of

RULES: dict[str, Callable[..., Any]] = {}


class Unsupported(Exception):
    """The operator is known, but not with these arguments."""


def rule(names: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        RULES.update(dict.fromkeys(names.split(), function))
        return function

    return register


def require(condition: Any, otherwise: str) -> None:
    if not condition:
        raise Unsupported(f" with {otherwise}")


def rank_of(x: fx.Node) -> int:
    return len(shape_of(x))


def as_result(w: Writer, x: Any) -> Any:
    """`x` in the type of the current node's result."""
    return w.cast(x, type_of(w.current))
