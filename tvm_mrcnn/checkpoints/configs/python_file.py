"""Configs written in Python, in the dialect of mmcv and mmengine."""

import ast
import os
import re
from pathlib import Path
from typing import Any

from tvm_mrcnn.checkpoints.configs.expressions import Inherited, dotted, merged
from tvm_mrcnn.checkpoints.configs.sources import Budget, Source, package_folder
from tvm_mrcnn.checkpoints.configs.statements import Follower, parsed
from tvm_mrcnn.checkpoints.configs.values import Section
from tvm_mrcnn.errors import CheckpointError

_BASE = "_base_"
_ENVIRONMENT = re.compile(r"""\{\{\s*['"]?\$\w+:[^{}]*\}\}""")  # {{$NAME:default}}, which is not Python
_PATH_LINE = re.compile(r"^((?:/|[A-Za-z]:[\\/]).*\.py)\r?$", re.MULTILINE)


def read_file(path: Path) -> Section:
    return Section(_Reader(Source.file(path)).read(), str(path))


def read_embedded(text: str) -> Section:
    """A config that a checkpoint holds. Early mmcv stored each base and then the config, each under its path."""
    label = "the checkpoint's config"
    before, *rest = _PATH_LINE.split(text)
    paths = [os.path.normpath("/" + path.replace("\\", "/").lstrip("/")) for path in rest[::2]]
    paths, texts = (["config.py"], [text]) if before.strip() or not rest else (paths, rest[1::2])
    source = Source(Path(paths[-1]), label, Budget(label), stored=dict(zip(paths, texts, strict=True)))
    return Section(_Reader(source).read(), label)


class _Reader(Follower):
    def read(self) -> dict[str, Any]:
        inherited, body = Inherited(), []
        try:
            for statement in parsed(_ENVIRONMENT.sub("__environment__", self.source.text()), self.label):
                match statement:
                    case ast.Assign(targets=[ast.Name(id="_base_")]):
                        inherited = self._bases(statement.value)
                    case _:
                        body.append(statement)
        except RecursionError as error:
            raise self.too_deep() from error
        self.names[_BASE] = inherited
        self.run(body)
        own = {name: value for name, value in self.names.items() if name != _BASE}
        return merged(self.copied(inherited), self.copied(own))

    def follow(self, node: ast.stmt) -> None:
        match node:
            case ast.With(items=[ast.withitem(ast.Call(func=called))]) if dotted(called) == "read_base":
                for statement in node.body:
                    self._import_base(statement)
            case _:
                super().follow(node)

    def _bases(self, node: ast.expr) -> Inherited:
        names = self.value(node)
        names = [names] if isinstance(names, str) else names
        if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
            raise CheckpointError(f"_base_ in {self.label} must be a file name or a list of them.")
        values = Inherited()
        for name in names:
            base = self._inherit(name)
            if twice := [str(key) for key in base if key in values and not getattr(base[key], "imported", "")]:
                raise CheckpointError(f"Two bases of {self.label} set {', '.join(twice)}, which only one may do.")
            values.update(base)
        return values

    def _inherit(self, name: str) -> dict[str, Any]:
        package, in_package, rest = name.partition("::")
        path = package_folder(package) / ".mim/configs" / rest if in_package else name
        return self.copied(_Reader(self.source.base(path)).read(), Inherited)

    def _import_base(self, node: ast.stmt) -> None:
        """One import under `with read_base():`, which is how mmengine's newer configs inherit."""
        if not isinstance(node, ast.ImportFrom) or not node.module:
            raise CheckpointError(f"Only `from ... import` can follow read_base(), on {self.unknown(node).where}.")
        package, _, rest = node.module.partition(".")
        folder = Path(*[".."] * (node.level - 1)) if node.level else package_folder(package)
        values = self._inherit(f"{folder}/{(node.module if node.level else rest).replace('.', '/')}.py")
        for alias in node.names:
            self.names |= values if alias.name == "*" else {alias.asname or alias.name: values[alias.name]}
