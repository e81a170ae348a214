"""Follows the statements of a Python config, whatever its dialect."""

import ast
import warnings
from collections.abc import Iterator

from tvm_mrcnn.checkpoints.configs.expressions import FAILURES, Evaluator, NotData
from tvm_mrcnn.checkpoints.configs.sources import Source
from tvm_mrcnn.errors import CheckpointError


def parsed(text: str, label: str) -> list[ast.stmt]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of the backslashes in Windows paths
            return ast.parse(text).body
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise CheckpointError(
            f"Cannot read {label} as Python: {str(error) or 'it is nested too deeply'}. "
            "Pass the model's .py config with --config."
        ) from error


class Follower(Evaluator):
    """What a statement that it cannot follow may have changed becomes unreadable."""

    def __init__(self, source: Source) -> None:
        super().__init__(source.label, source.budget)
        self.source = source

    def run(self, statements: list[ast.stmt]) -> None:
        try:
            for statement in statements:
                self.step()
                try:
                    self.follow(statement)
                except FAILURES:
                    self._give_up(statement)
        except RecursionError as error:
            raise self.too_deep() from error

    def follow(self, node: ast.stmt) -> None:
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
                    self.step(len(container) // 16)
                    del container[key]
            case ast.If() if not self._jumps(node):
                self.run(node.body if self.whole(node.test) else node.orelse)
            case ast.For(orelse=[]) if not self._jumps(node):
                for item in self.sized(list(self.known(node.iter))):
                    self.assign(node.target, item)
                    self.run(node.body)
            case ast.Import() | ast.ImportFrom():
                for alias in self.sized(node.names):
                    self.names[alias.asname or alias.name.partition(".")[0]] = self.unknown(node, alias.name)
            case ast.Pass() | ast.Assert():
                pass
            case _:
                raise NotData

    def _give_up(self, statement: ast.stmt) -> None:
        changed = statement.targets if isinstance(statement, ast.Assign) else [statement]  # not what it only reads
        for name in (node for part in changed for node in self._walk(part) if isinstance(node, ast.Name)):
            if isinstance(name.ctx, ast.Load):
                self.spoil(name)
            else:
                self.names[name.id] = self.unknown(statement)
        if isinstance(statement, ast.FunctionDef | ast.ClassDef):
            self.names[statement.name] = self.unknown(statement)

    def _jumps(self, node: ast.stmt) -> bool:
        return any(isinstance(part, ast.Break | ast.Continue) for part in self._walk(node))

    def _walk(self, node: ast.AST) -> Iterator[ast.AST]:
        for part in ast.walk(node):
            self.step()
            yield part
