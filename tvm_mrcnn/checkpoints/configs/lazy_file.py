"""Detectron2's LazyConfig: Python files, and the YAML that it saves beside checkpoints.

A call is never made. `L(cls)(a=1)` and `ShapeSpec(a=1)` become {"_target_": "cls", "a": 1}. `partial(cls, a=1)` and
`lambda x: cls(x, a=1)` also get "_partial_": True.
"""

import ast
from pathlib import Path
from typing import Any

from tvm_mrcnn.checkpoints.configs import interpolation, yaml_file
from tvm_mrcnn.checkpoints.configs.expressions import Evaluator, NotData
from tvm_mrcnn.checkpoints.configs.sources import Source, package_folder
from tvm_mrcnn.checkpoints.configs.statements import Follower, parsed
from tvm_mrcnn.checkpoints.configs.values import MORE_KEYS, PARTIAL, TARGET, Section, Unreadable
from tvm_mrcnn.errors import CheckpointError


def is_lazy(path: Path) -> bool:
    """Whether a config for Detectron2 is of this kind, and not of yacs's."""
    if path.suffix.lower() == ".py":
        return True
    values = yaml_file.document(Source.file(path))
    return isinstance(values, dict) and isinstance(values.get("model"), dict) and TARGET in values["model"]


def read_file(path: Path) -> Section:
    source = Source.file(path)
    values = _Reader(source).config() if path.suffix.lower() == ".py" else yaml_file.document(source)
    if not isinstance(values, dict) or "model" not in values:
        raise CheckpointError(f"There is no `model` in {path}. Pass the model's own config with --config.")
    evaluator = Evaluator(source.label, source.budget)
    try:
        return Section(_with_named_targets(interpolation.resolved(evaluator, values)), source.label)
    except RecursionError as error:
        raise evaluator.too_deep() from error


def _with_named_targets(value: Any) -> Any:
    if isinstance(value, dict):
        if name := getattr(value.get(TARGET), "imported", ""):
            value[TARGET] = name
        return {key: _with_named_targets(item) for key, item in value.items()}
    return list(map(_with_named_targets, value)) if isinstance(value, list) else value


class _Node(dict):
    """OmegaConf's DictConfig, which keeps a copy of whatever is put into it."""


class _Reader(Follower):
    def variables(self) -> dict[str, Any]:
        self.run(parsed(self.source.text(), self.label))
        return self.names

    def config(self) -> _Node:
        return self.copied({name: value for name, value in self.variables().items() if name[0] != "_"}, _Node)

    def follow(self, node: ast.stmt) -> None:
        if not (isinstance(node, ast.ImportFrom) and node.level and node.module):
            return super().follow(node)
        values = _Reader(self.source.base("../" * (node.level - 1) + node.module.replace(".", "/") + ".py")).variables()
        for alias in node.names:
            for name in values if alias.name == "*" else [alias.name]:
                self.names[alias.asname or name] = self.copied(values.get(name, self.unknown(node)), _Node)

    def store(self, container: Any, key: Any, value: Any) -> None:
        super().store(container, key, self.copied(value, _Node) if isinstance(container, _Node) else value)

    def evaluate(self, node: ast.expr) -> Any:
        match node:
            case ast.Attribute() | ast.Subscript():
                return self._item(node)[0]
            case ast.Lambda(body=ast.Call() as call):
                own = [argument.arg for argument in node.args.args]
                fixed = [keyword for keyword in call.keywords if getattr(keyword.value, "id", None) not in own]
                if any(getattr(argument, "id", None) not in own for argument in call.args):
                    raise NotData
                # Its body runs later, when a variable may have another value.
                keywords = {keyword.arg: ast.literal_eval(keyword.value) for keyword in fixed}
                return self._record(self.value(call.func), {PARTIAL: True, **self.weighed(keywords)})
        return super().evaluate(node)

    def _item(self, node: ast.expr) -> tuple[Any, tuple[Any, ...]]:
        """A value, and the dicts and lists through which the expression reaches it."""
        if not isinstance(node, ast.Attribute | ast.Subscript):
            return self.value(node), ()
        self.step()
        owner, around = self._item(node.value)
        if isinstance(node, ast.Attribute) and (module := getattr(owner, "imported", "")):
            return self.unknown(node, self.sized(f"{module}.{node.attr}")), ()
        item = owner[node.attr if isinstance(node, ast.Attribute) else self.whole(node.slice)]
        # The root that an absolute reference starts from is not known before the file's end.
        found, parents = interpolation.referent(self, item, (None, *around, owner))
        return self.sized(found) if isinstance(found, list | tuple | str) else found, tuple(parents[1:])

    def call(self, function: ast.expr, args: list[Any], keywords: dict[str, Any]) -> Any:
        if isinstance(function, ast.Call) and self._imported(function.func) == "LazyCall" and not args:
            (target,) = function.args
            return self._record(self.value(target), keywords)
        match self._imported(function), args:
            case "partial", [target]:
                return self._record(target, {PARTIAL: True, **keywords})
            case "ShapeSpec", []:
                return self._record(self.value(function), keywords)
            case "create" | "DictConfig", [] | [dict()] if not keywords.keys() - {"flags"}:
                return self.copied(args[0] if args else {}, _Node)
            case "get_config", [str(name)] if name.endswith(".py"):
                return _Reader(self.source.base(self._in_zoo(name))).config()
            case "load_rel", [str(name)] if name.endswith(".py") and not keywords:
                return _Reader(self.source.base(name)).config()
        return super().call(function, args, keywords)

    def _imported(self, node: ast.expr) -> str:
        """The last part of the imported name that `node` stands for, whatever it is called here."""
        name = node.attr if isinstance(node, ast.Attribute) else ""
        root = node
        while isinstance(root, ast.Attribute):
            root = root.value
        imported = getattr(self.names.get(getattr(root, "id", "")), "imported", "")
        return imported and (name or imported.rpartition(".")[2])

    def _record(self, target: Any, keywords: dict[str, Any]) -> _Node:
        if not isinstance(target, str | Unreadable | dict) or MORE_KEYS in keywords:
            raise NotData
        return self.copied({TARGET: target, **keywords}, _Node)

    def _in_zoo(self, name: str) -> Path:
        """In the checkout of Detectron2 that holds this file, or else in the installed package."""
        folders = [folder / "configs" for folder in self.source.path.resolve().parents]
        for folder in (*folders, package_folder("detectron2") / "model_zoo" / "configs"):
            self.step(100)
            if len(name) < 256 and (folder / name).is_file():
                return folder / name
        raise CheckpointError(
            f"{self.label} takes {name} from Detectron2's model zoo, which is neither installed nor in a `configs` "
            "folder beside or above it. Copy Detectron2's `configs` folder there, or pass the config.yaml that "
            "training wrote beside its checkpoints."
        )
