"""Which of our source files a module needs, read from its imports: for shipping a part of the package."""

import ast
from collections.abc import Iterable, Iterator
from pathlib import Path

PACKAGE = Path(__file__).parents[1]


def needed_by(modules: Iterable[str], with_packages: bool) -> list[Path]:
    """The files of `modules` and of all that they import.

    Without `with_packages`, an `__init__.py` counts only where a name is taken from it, and not as a module's parent.
    """
    found: set[Path] = set()
    waiting = list(modules)
    while waiting:
        name = waiting.pop()
        if (path := _file(name)) and path not in found:
            found.add(path)
            waiting += _imports(ast.parse(path.read_bytes()))
            waiting += [name.rpartition(".")[0]] * with_packages
    return sorted(found)


def _file(module: str) -> Path | None:
    top, *parts = module.split(".")
    base = PACKAGE.joinpath(*parts)
    options = [base / "__init__.py", base.with_suffix(".py")] if top == PACKAGE.name else []
    return next(filter(Path.is_file, options), None)


def _imports(node: ast.AST) -> Iterator[str]:
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        inside = (f"{node.module}.{alias.name}" for alias in node.names)
        yield from (name if _file(name) else str(node.module) for name in inside)
    elif not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
        for child in ast.iter_child_nodes(node):
            yield from _imports(child)
