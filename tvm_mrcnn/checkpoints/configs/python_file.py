"""Configs written in Python, in the dialect of mmcv and mmengine."""

import ast
import importlib.util
import re
import warnings
from pathlib import Path
from typing import Any

from tvm_mrcnn.checkpoints.configs.expressions import FAILURES, Evaluator, Inherited, NotData, merged
from tvm_mrcnn.checkpoints.configs.values import Section, config_text
from tvm_mrcnn.errors import CheckpointError

_BASE = "_base_"
_ENVIRONMENT = re.compile(r"""\{\{\s*['"]?\$\w+:[^{}]*\}\}""")  # {{$NAME:default}}, which is not Python


def read_file(path: Path) -> Section:
    return Section(_values(config_text(path, ()), str(path), (path,)), str(path))


def read_embedded(text: str) -> Section:
    """A config that a checkpoint holds. It has no folder, so it can have no bases."""
    label = "the checkpoint's config"
    return Section(_values(text, label, ()), label)


def _values(text: str, label: str, chain: tuple[Path, ...]) -> dict[str, Any]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of the backslashes in Windows paths
            module = ast.parse(_ENVIRONMENT.sub("__environment__", text))
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise CheckpointError(
            f"Cannot read {label} as Python: {error}. Pass the model's .py config with --config."
        ) from error
    try:
        return _Reader(label, chain).read(module)
    except RecursionError as error:
        raise CheckpointError(f"The values in {label} are nested too deeply, or contain themselves.") from error


class _Reader(Evaluator):
    """Follows a file's statements. What a statement that it cannot follow may have changed becomes unreadable."""

    def __init__(self, label: str, chain: tuple[Path, ...]) -> None:
        super().__init__(label)
        self.chain = chain  # the files that inherit from this one, then this one

    def read(self, module: ast.Module) -> dict[str, Any]:
        inherited, body = Inherited(), []
        for statement in module.body:
            match statement:
                case ast.Assign(targets=[ast.Name(id="_base_")]):
                    inherited = self.bases(statement.value)
                case _:
                    body.append(statement)
        self.names[_BASE] = inherited
        self.run(body)
        return merged(inherited, self.copied({name: value for name, value in self.names.items() if name != _BASE}))

    def bases(self, node: ast.expr) -> Inherited:
        names = self.value(node)
        names = [names] if isinstance(names, str) else names
        if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
            raise CheckpointError(f"_base_ in {self.label} must be a file name or a list of them.")
        values = Inherited()
        for name in names:
            base = self.inherit(name)
            if twice := [key for key in base if key in values and not getattr(base[key], "imported", "")]:
                raise CheckpointError(f"Two bases of {self.label} set {', '.join(twice)}, which only one may do.")
            values.update(base)
        return values

    def inherit(self, name: str) -> dict[str, Any]:
        if not self.chain:
            raise CheckpointError(f"The base config {name} is not in the checkpoint. Pass the config with --config.")
        package, in_package, rest = name.partition("::")
        path = _package_folder(package) / ".mim/configs" / rest if in_package else Path(name.replace("\\", "/"))
        path = self.chain[-1].parent / path
        values = _values(config_text(path, self.chain), str(path), (*self.chain, path))
        return self.copied(values, Inherited)

    def run(self, statements: list[ast.stmt]) -> None:
        for statement in statements:
            try:
                self.follow(statement)
            except FAILURES:
                self.give_up(statement)

    def follow(self, node: ast.stmt) -> None:
        self.step()
        match node:
            case ast.Assign():
                value = self.value(node.value)
                for target in node.targets:
                    self.assign(target, value)
            case ast.AnnAssign(value=ast.expr() as given):
                self.assign(node.target, self.value(given))
            case ast.AugAssign():
                old = self.known(node.target)
                new = self.operate(node.op, old, self.known(node.value))
                if isinstance(old, list):  # changed in place, so under its other names too
                    old[:] = new
                else:
                    self.assign(node.target, new)
            case ast.Expr():
                self.value(node.value)
            case ast.Delete():
                for target in node.targets:
                    container, key = (self.names, target.id) if isinstance(target, ast.Name) else self.place(target)
                    del container[key]
            case ast.If() if not _jumps(node):
                self.run(node.body if self.whole(node.test) else node.orelse)
            case ast.For(orelse=[]) if not _jumps(node):
                for item in list(self.known(node.iter)):
                    self.assign(node.target, item)
                    self.run(node.body)
            case ast.With(items=[item]) if ast.unparse(item.context_expr) == "read_base()":
                for statement in node.body:
                    self.import_base(statement)
            case ast.Import() | ast.ImportFrom():
                for alias in node.names:
                    self.names[alias.asname or alias.name.partition(".")[0]] = self.unknown(node, alias.name)
            case ast.Pass() | ast.Assert():
                pass
            case _:
                raise NotData

    def import_base(self, node: ast.stmt) -> None:
        """One import under `with read_base():`, which is how mmengine's newer configs inherit."""
        if not isinstance(node, ast.ImportFrom) or not node.module:
            raise CheckpointError(f"Only `from ... import` can follow read_base(), on {self.unknown(node).where}.")
        package, _, rest = node.module.partition(".")
        folder = Path(*[".."] * (node.level - 1)) if node.level else _package_folder(package)
        values = self.inherit(f"{folder}/{(node.module if node.level else rest).replace('.', '/')}.py")
        for alias in node.names:
            self.names |= values if alias.name == "*" else {alias.asname or alias.name: values[alias.name]}

    def give_up(self, statement: ast.stmt) -> None:
        names = [node for node in ast.walk(statement) if isinstance(node, ast.Name)]
        if isinstance(statement, ast.Assign):  # what it only reads is unchanged
            names = [node for target in statement.targets for node in ast.walk(target) if isinstance(node, ast.Name)]
        for name in names:
            if isinstance(name.ctx, ast.Load):
                self.spoil(name)
            else:
                self.names[name.id] = self.unknown(statement)
        if isinstance(statement, ast.FunctionDef | ast.ClassDef):
            self.names[statement.name] = self.unknown(statement)


def _jumps(node: ast.stmt) -> bool:
    return any(isinstance(part, ast.Break | ast.Continue) for part in ast.walk(node))


def _package_folder(name: str) -> Path:
    """Where a package is installed, found without importing it. Otherwise a path that names it in the error."""
    found = importlib.util.find_spec(name) if name.isidentifier() else None
    return Path(found.origin).parent if found and found.origin else Path(f"/<{name}, which is not installed>")
