"""OmegaConf's references from one value to another: `${a.b}` from the root, `${.a}` beside it, `${..a}` one up."""

import re
from collections.abc import Sequence
from typing import Any

from tvm_mrcnn.checkpoints.configs.expressions import FAILURES, Evaluator, NotData
from tvm_mrcnn.checkpoints.configs.values import Unreadable

_REFERENCE = re.compile(r"\$\{(\.*)(\w[\w.\[\]-]*)\}")
_LONGEST_CHAIN = 20


def is_reference(value: Any) -> bool:
    return isinstance(value, str) and "${" in value


def resolved(evaluator: Evaluator, value: Any, parents: Sequence[Any] = ()) -> Any:
    """A copy of `value` without references. `parents` are the dicts and lists around it, from the root."""
    evaluator.step()
    try:
        value, parents = referent(evaluator, value, parents)
    except FAILURES:
        return Unreadable(f"the interpolation {value[:80]} in {evaluator.label}")
    evaluator.check_depth(len(parents))
    if isinstance(value, dict):
        return {key: resolved(evaluator, item, (*parents, value)) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [resolved(evaluator, item, (*parents, value)) for item in value]
    return value


def referent(evaluator: Evaluator, value: Any, parents: Sequence[Any], hops: int = 0) -> tuple[Any, Sequence[Any]]:
    """What `value` stands for, and the dicts and lists around that."""
    if not is_reference(value):
        return value, parents
    evaluator.sized(value)
    if hops > _LONGEST_CHAIN or "${" in _REFERENCE.sub("", value):  # a cycle, or a resolver, which is code
        raise NotData

    def follow(reference: re.Match[str]) -> tuple[Any, Sequence[Any]]:
        level = len(parents) - len(reference[1]) if reference[1] else 0
        if level < 0:
            raise NotData
        found, around = parents[level], parents[:level]
        for key in re.findall(r"[\w-]+", reference[2]):
            item = found[key if isinstance(found, dict) else int(key)]
            found, around = referent(evaluator, item, (*around, found), hops + 1)
        return found, around

    def text(reference: re.Match[str]) -> str:
        found = follow(reference)[0]
        if not isinstance(found, str | int | float):
            raise NotData
        return evaluator.sized(str(found))

    whole = _REFERENCE.fullmatch(value)
    return follow(whole) if whole else (_REFERENCE.sub(text, value), parents)
