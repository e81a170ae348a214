"""Configs written in YAML, in the dialect of yacs and fvcore."""

import ast
import re
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml

from tvm_mrcnn.checkpoints.configs.expressions import FAILURES, Evaluator, merged
from tvm_mrcnn.checkpoints.configs.sources import Source
from tvm_mrcnn.checkpoints.configs.values import PARTIAL, TARGET, Section, Unreadable, unreadable_in
from tvm_mrcnn.errors import CheckpointError

_BASE = "_BASE_"


def read_file(path: Path) -> Section:
    if path.suffix == ".py":
        raise CheckpointError(f"This checkpoint needs a YAML config, not the LazyConfig {path}.")
    return Section(_values(Source.file(path)), str(path))


def refuse_unknown(config: Section, known: Iterable[str], sections: Iterable[str]) -> None:
    """Refuses what a fork or a project adds, since nobody can tell what it changes.

    `known` are patterns for the framework's own keys. In the `sections` that the model is built from, any other key
    that is set counts. Elsewhere only a switch does, as the rest describes parts that are not in use.
    """
    pattern, closed = re.compile("|".join(known)), set(sections)
    for key in config.leaves():
        if key.startswith(("MODEL.", "TEST.", "INPUT.")) and not pattern.fullmatch(key):
            parent = key.rpartition(".")[0]
            suspect = r".*TEST.*" if key.startswith("INPUT.") else r".*(ENABLED|_ON)"
            if (parent in closed or re.fullmatch(suspect, key)) and config.get(key):
                raise config.refusal(key, "the framework has no such key. Remove it if it does not change results")


def document(source: Source) -> Any:
    """One file's content, in which no two places share a dict or a list."""
    text = source.text()
    try:
        content = _Loader(text, source).get_single_data()
    except CheckpointError:
        raise
    except Exception as error:  # a tag on the wrong kind of value can raise nearly anything
        cause = "it is nested too deeply" if isinstance(error, RecursionError) else error
        raise CheckpointError(f"Cannot read {source.label} as YAML: {cause}") from error
    return Evaluator(source.label, source.budget).copied(content)


def _values(source: Source) -> dict[str, Any]:
    values = _decoded(document(source), Evaluator(source.label, source.budget))
    if not isinstance(values, dict) or not (source.heirs or values.keys() & {"MODEL", _BASE}):
        raise CheckpointError(f"{source.label} is not a model's YAML config: it has neither MODEL nor {_BASE}.")
    bases = values.pop(_BASE, [])
    inherited: dict[str, Any] = {}
    for base in bases if isinstance(bases, list | tuple) else [bases]:
        if not isinstance(base, str):
            raise CheckpointError(f"{_BASE} in {source.label} must be a file name or a list of them.")
        inherited = merged(inherited, _values(source.base(base)))
    return merged(inherited, values)


class _Loader(yaml.SafeLoader):
    """Builds nothing but plain data, whatever the tags ask for."""

    def __init__(self, text: str, source: Source) -> None:
        super().__init__(text)
        self.source = source

    def flatten_mapping(self, node: Any) -> None:
        super().flatten_mapping(node)
        self.source.budget.spend(len(node.value))  # merge keys can double a mapping on every line

    def construct_object(self, node: Any, deep: bool = False) -> Any:
        if node.tag.endswith(":int") and len(node.value) > 64:
            raise ValueError(f"the number on line {node.start_mark.line + 1} is too long.")
        return super().construct_object(node, deep)


class _Expression(str):
    """The argument of an `eval` tag."""


def _python_tag(loader: _Loader, tag: str, node: Any) -> Any:
    if tag == "tuple":
        return loader.construct_sequence(node, deep=True)
    if tag == "object/apply:eval" and isinstance(node, yaml.SequenceNode) and len(node.value) == 1:
        return _Expression(loader.construct_scalar(node.value[0]))
    if tag.endswith(".CfgNode") and isinstance(node, yaml.MappingNode):  # from yaml.dump(cfg)
        return loader.construct_mapping(node, deep=True).get("dictitems", {})
    if tag.startswith("object:") and tag.endswith(".ShapeSpec") and isinstance(node, yaml.MappingNode):
        return {TARGET: tag.partition(":")[2], **loader.construct_mapping(node, deep=True)}
    if tag == "object/apply:functools.partial":
        match loader.construct_mapping(node, deep=True).get("state"):
            case [function, [], dict(keywords), _]:
                return {TARGET: function, PARTIAL: True, **keywords}
    imported = tag.removeprefix("name:") if re.fullmatch(r"name:[\w.]+", tag) else ""
    return Unreadable(f"the tag python/{tag} on line {node.start_mark.line + 1}", imported)


_Loader.add_multi_constructor("tag:yaml.org,2002:python/", _python_tag)


def _decoded(value: Any, evaluator: Evaluator) -> Any:
    """yacs reads a string as a Python literal if it is one, which is how configs write tuples."""
    if isinstance(value, dict):
        return {key: _decoded(item, evaluator) for key, item in value.items()}
    if isinstance(value, list):
        return [_decoded(item, evaluator) for item in value]
    if not isinstance(value, str):
        return value
    evaluator.step(len(value) // 4)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            expression = ast.parse(value.strip(), mode="eval").body
        if not isinstance(value, _Expression):
            return evaluator.weighed(ast.literal_eval(expression))
        result = evaluator.copied(evaluator.value(expression))
        if not unreadable_in(result):
            return result
    except (*FAILURES, SyntaxError, MemoryError, RecursionError):
        pass
    return Unreadable(f"an eval tag in {evaluator.label}") if isinstance(value, _Expression) else value
