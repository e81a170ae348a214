"""Configs written in YAML, in the dialect of yacs and fvcore."""

import ast
import re
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml

from tvm_mrcnn.checkpoints.configs.expressions import Evaluator, merged
from tvm_mrcnn.checkpoints.configs.values import Section, Unreadable, config_text, unreadable_in
from tvm_mrcnn.errors import CheckpointError

_BASE = "_BASE_"


def read_file(path: Path) -> Section:
    if path.suffix == ".py":
        raise CheckpointError(f"This checkpoint needs a YAML config, not {path}. Detectron2's LazyConfig is not read.")
    return Section(_values(path, ()), str(path))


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


def _values(path: Path, chain: tuple[Path, ...]) -> dict[str, Any]:
    text = config_text(path, chain)
    try:
        content = yaml.load(text, _Loader)
        values = _decoded(Evaluator(str(path)).copied(content), str(path))
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise CheckpointError(f"Cannot read {path} as YAML: {error}") from error
    if not isinstance(values, dict) or not (chain or values.keys() & {"MODEL", _BASE}):
        raise CheckpointError(f"{path} is not a model's YAML config: it has neither MODEL nor {_BASE}.")
    bases = values.pop(_BASE, [])
    inherited: dict[str, Any] = {}
    for base in bases if isinstance(bases, list) else [bases]:
        if not isinstance(base, str):
            raise CheckpointError(f"{_BASE} in {path} must be a file name or a list of them.")
        base_path = path.parent / Path(base.replace("\\", "/")).expanduser()
        inherited = merged(inherited, _values(base_path, (*chain, path)))
    return merged(inherited, values)


class _Loader(yaml.SafeLoader):
    """Builds nothing but plain data, whatever the tags ask for."""


class _Expression(str):
    """The argument of an `eval` tag."""


def _python_tag(loader: _Loader, tag: str, node: Any) -> Any:
    if tag == "tuple":
        return loader.construct_sequence(node, deep=True)
    if tag == "object/apply:eval" and isinstance(node, yaml.SequenceNode) and len(node.value) == 1:
        return _Expression(loader.construct_scalar(node.value[0]))
    if tag.endswith(".CfgNode") and isinstance(node, yaml.MappingNode):  # from yaml.dump(cfg)
        return loader.construct_mapping(node, deep=True).get("dictitems", {})
    return Unreadable(f"the tag python/{tag} on line {node.start_mark.line + 1}")


_Loader.add_multi_constructor("tag:yaml.org,2002:python/", _python_tag)


def _decoded(value: Any, label: str) -> Any:
    """yacs reads a string as a Python literal if it is one, which is how configs write tuples."""
    if isinstance(value, dict):
        return {key: _decoded(item, label) for key, item in value.items()}
    if isinstance(value, list):
        return [_decoded(item, label) for item in value]
    if not isinstance(value, str):
        return value
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            expression = ast.parse(value.strip(), mode="eval").body
        if not isinstance(value, _Expression):
            return ast.literal_eval(expression)
        result = Evaluator(label).value(expression)
        if not unreadable_in(result):
            return result
    except (SyntaxError, ValueError, TypeError, MemoryError):
        pass
    return Unreadable(f"an eval tag in {label}") if isinstance(value, _Expression) else value
