"""Works out Python expressions over plain data, by walking their syntax. Nothing is compiled, imported or run."""

import ast
import functools
import math
import operator
from collections.abc import Callable, Iterator, Sized
from typing import Any

from tvm_mrcnn.checkpoints.configs.sources import Budget
from tvm_mrcnn.checkpoints.configs.values import MORE_KEYS, Unreadable, unreadable_in
from tvm_mrcnn.errors import CheckpointError

_DEEPEST = 64  # dicts and lists within each other
_MOST_BITS = 256  # of a whole number
_MOST_ITEMS = 100_000  # in a list or a string
_NESTING, _TEXT = (dict, list, tuple), (str, bytes)
_OPERATORS: dict[type, Callable[..., Any]] = {
    **{ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv},
    **{ast.FloorDiv: operator.floordiv, ast.Mod: operator.mod, ast.Pow: operator.pow},
    **{ast.Eq: operator.eq, ast.NotEq: operator.ne, ast.Is: operator.is_, ast.IsNot: operator.is_not},
    **{ast.Lt: operator.lt, ast.LtE: operator.le, ast.Gt: operator.gt, ast.GtE: operator.ge},
    **{ast.In: lambda item, items: item in items, ast.NotIn: lambda item, items: item not in items},
}
_UNARY: dict[type, Callable[..., Any]] = {ast.USub: operator.neg, ast.UAdd: operator.pos, ast.Not: operator.not_}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{function.__name__: function for function in (abs, bool, float, int, len, max, min, str)},
    **{"list": list, "tuple": tuple, "sorted": sorted},
    "round": lambda number, ndigits=None: round(number, ndigits and max(ndigits, -_MOST_BITS)),
    "range": lambda *limits: list(_short(range(*limits))),
    "zip": lambda *lists: list(zip(*lists, strict=False)),
    "enumerate": lambda *args: list(enumerate(*args)),
}
_METHODS = {dict: ("get", "pop", "setdefault", "copy"), list: ("append", "extend", "insert", "pop", "copy")}


class Inherited(dict):
    """A dict from a base config. As in mmengine, its `update` merges nested dicts rather than replacing them."""


class NotData(Exception):
    """Only running it would tell what a piece of code gives."""


# What wrong operands raise. The file may well be right, and the value one that no plain type stands for.
FAILURES = (NotData, TypeError, ValueError, LookupError, ArithmeticError)


def merged(base: Any, changes: Any) -> Any:
    """`changes` laid over `base`, dict by dict. One that has `_delete_` set replaces its counterpart."""
    if not isinstance(changes, dict):
        return changes
    if changes.get("_delete_") or MORE_KEYS in changes or not isinstance(base, dict | Unreadable):
        base = {}
    result = Inherited({MORE_KEYS: base} if isinstance(base, Unreadable) else base)
    for key, value in changes.items():
        if key != "_delete_":
            result[key] = merged(result.get(key, result.get(MORE_KEYS)), value)
    return result


def _short(items: Any) -> Any:
    if len(items) > _MOST_ITEMS:
        raise NotData
    return items


def dotted(node: ast.expr) -> str:
    """`a` or `a.b` as text, and any other expression as none."""
    if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):
        return f"{node.value.id}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else ""


class Evaluator:
    """Gives each expression a plain value or an Unreadable.

    No file can exhaust time or memory: whatever makes or goes through a value first pays for its size in steps.
    """

    def __init__(self, label: str, budget: Budget) -> None:
        self.label, self.step = label, budget.spend
        self.names: dict[str, Any] = {}

    def too_deep(self) -> CheckpointError:
        return CheckpointError(
            f"The values in {self.label} are nested over {_DEEPEST} deep, or contain themselves. "
            "Pass a config that spells them out with --config."
        )

    def check_depth(self, depth: int) -> None:
        if depth > _DEEPEST:
            raise self.too_deep()

    def sized(self, value: Any) -> Any:
        """Pays for the value itself, but not for what is nested in it."""
        if isinstance(value, _NESTING):
            self.step(len(value))
        elif isinstance(value, _TEXT):
            self.step(len(value) // 16)
        elif isinstance(value, int) and value.bit_length() > _MOST_BITS:
            raise NotData
        return value

    def weighed(self, value: Any, depth: int = 0) -> Any:
        """Pays for all that is nested in a value, as often as it is there."""
        if isinstance(self.sized(value), _NESTING):
            self.check_depth(depth)
            for item in (*value, *value.values()) if isinstance(value, dict) else value:
                self.weighed(item, depth + 1)
        return value

    def unknown(self, node: ast.AST, imported: str = "") -> Unreadable:
        return Unreadable(f"line {getattr(node, 'lineno', 1)} of {self.label}", imported)

    def value(self, node: ast.expr) -> Any:
        self.step()
        try:
            return self.evaluate(node)
        except FAILURES:
            if isinstance(node, ast.Call):  # it may change what it is handed
                for part in (getattr(node.func, "value", node.func), *node.args, *(k.value for k in node.keywords)):
                    self.spoil(part)
            return self.unknown(node)

    def known(self, node: ast.expr) -> Any:
        """A value that is not itself an Unreadable, though it may hold some."""
        value = self.value(node)
        if isinstance(value, Unreadable):
            raise NotData
        return value

    def whole(self, node: ast.expr) -> Any:
        value = self.weighed(self.value(node))
        if unreadable_in(value):
            raise NotData
        return value

    def spoil(self, node: ast.expr) -> None:
        """Forgets what is in the dict or list that `node` names, under every name that it has."""
        if isinstance(node, ast.Name | ast.Attribute | ast.Subscript):
            self._forget(self.value(node), self.unknown(node))

    def copied(self, value: Any, kind: type[dict] | None = None, depth: int = 0) -> Any:
        """A copy in which no two places share a dict or a list."""
        self.step(1 + len(value) // 16 if isinstance(value, _TEXT) else 1)
        self.check_depth(depth)
        if isinstance(value, dict):
            return (kind or type(value))({key: self.copied(item, kind, depth + 1) for key, item in value.items()})
        if isinstance(value, list | tuple):
            return type(value)(self.copied(item, kind, depth + 1) for item in value)
        return value

    def assign(self, target: ast.expr, value: Any) -> None:
        self.step()
        if isinstance(target, ast.Name):
            self.names[target.id] = value
        elif isinstance(target, ast.Tuple | ast.List):
            values = [value] * len(target.elts) if isinstance(value, Unreadable) else value
            for part, item in zip(target.elts, values, strict=True):
                self.assign(part, item)
        else:
            self.store(*self.place(target), value)

    def store(self, container: Any, key: Any, value: Any) -> None:
        container[key] = value
        if isinstance(key, slice):
            self.sized(container)

    def place(self, node: ast.expr) -> tuple[Any, Any]:
        """The container and the key that `a.b` or `a[b]` stands for."""
        if not isinstance(node, ast.Attribute | ast.Subscript):
            raise NotData
        return self.known(node.value), node.attr if isinstance(node, ast.Attribute) else self.whole(node.slice)

    def operate(self, op: ast.AST, left: Any, right: Any) -> Any:
        if isinstance(op, ast.Pow) and (abs(right) > 64 or abs(left) > 2**64):
            raise NotData
        if isinstance(op, ast.Mod) and isinstance(left, str | bytes):
            raise NotData
        if isinstance(op, ast.Mult):
            repeats = isinstance(left, Sized) or isinstance(right, Sized)
            size = math.prod(len(x) if isinstance(x, Sized) else abs(x) for x in (left, right))
            if size > (_MOST_ITEMS if repeats else 2**128):
                raise NotData
        result = _OPERATORS[type(op)](left, right)
        return self.sized(_short(result) if isinstance(result, Sized) else result)

    def evaluate(self, node: ast.expr) -> Any:
        match node:
            case ast.Constant():
                return self.sized(node.value)
            case ast.Name():
                return self.names[node.id]
            case ast.List() | ast.Tuple():
                return (list if isinstance(node, ast.List) else tuple)(self._items(node.elts))
            case ast.Dict():
                keys = [key if key is None else self.whole(key) for key in node.keys]
                return self._dict(zip(keys, node.values, strict=True))
            case ast.Set(elts=[ast.Set(elts=[ast.Attribute() as inherited])]):  # {{_base_.name}}
                return self.copied(self.value(inherited))
            case ast.Attribute() | ast.Subscript():
                container, key = self.place(node)
                return self.sized(container[key]) if isinstance(key, slice) else container[key]
            case ast.Slice():
                return slice(*(part and self.whole(part) for part in (node.lower, node.upper, node.step)))
            case ast.UnaryOp():
                return _UNARY[type(node.op)](self.whole(node.operand))
            case ast.BinOp():
                return self.operate(node.op, self.known(node.left), self.known(node.right))
            case ast.Compare(ops=[op], comparators=[right]):
                return self.operate(op, self.whole(node.left), self.whole(right))
            case ast.BoolOp():
                for operand in map(self.whole, node.values):
                    if bool(operand) == isinstance(node.op, ast.Or):
                        break
                return operand
            case ast.IfExp():
                return self.value(node.body if self.whole(node.test) else node.orelse)
            case ast.JoinedStr():
                return _short("".join(str(self.whole(part)) for part in node.values))
            case ast.FormattedValue(conversion=-1, format_spec=None):
                return self.whole(node.value)
            case ast.ListComp() | ast.GeneratorExp():
                return self._comprehension(node)
            case ast.Call():
                args = self._items(node.args)
                return self.call(node.func, args, self._dict((k.arg, k.value) for k in node.keywords))
        raise NotData

    def _items(self, nodes: list[ast.expr]) -> list[Any]:
        items: list[Any] = []
        for node in nodes:
            items += self.sized(self.known(node.value)) if isinstance(node, ast.Starred) else [self.value(node)]
        return _short(items)

    def _dict(self, entries: Any) -> dict[Any, Any]:
        """Of (key, expression) pairs, where the key None unpacks a dict."""
        result: dict[Any, Any] = {}
        for key, node in entries:
            value = self.value(node)
            more = {key: value} if key is not None else {MORE_KEYS: value} if isinstance(value, Unreadable) else value
            if MORE_KEYS in self.sized(more):
                result.clear()
            result |= more if isinstance(more, dict) else self.weighed(more)
        return result

    def _comprehension(self, node: ast.ListComp | ast.GeneratorExp) -> list[Any]:
        def items(loops: list[ast.comprehension]) -> Iterator[Any]:
            if not loops:
                yield self.value(node.elt)
                return
            for item in self.known(loops[0].iter):
                self.step()
                self.assign(loops[0].target, item)
                if all(map(self.whole, loops[0].ifs)):
                    yield from items(loops[1:])

        outer, self.names = self.names, dict(self.sized(self.names))
        try:
            return list(items(node.generators))
        finally:
            self.names = outer

    def call(self, function: ast.expr, args: list[Any], keywords: dict[str, Any]) -> Any:
        name = dotted(function)
        if name in ("deepcopy", "copy.deepcopy"):
            return self.copied(args[0])
        if name in ("dict", "print", "sum", *_FUNCTIONS) and name in self.names:
            raise NotData
        if name == "dict":
            return dict(*self.weighed(args)) | keywords
        if name == "print":
            return None
        if name == "sum" or name in _FUNCTIONS:
            compute = _FUNCTIONS.get(name, self._sum)
            return unreadable_in(self.weighed([args, keywords])) or self.sized(compute(*args, **keywords))
        if isinstance(function, ast.Attribute):
            return self._method(self.known(function.value), function.attr, self.weighed(args), keywords)
        raise NotData

    def _sum(self, items: Any, start: Any = 0) -> Any:
        return functools.reduce(functools.partial(self.operate, ast.Add()), items, start)

    def _method(self, owner: Any, name: str, args: list[Any], keywords: dict[str, Any]) -> Any:
        self.step(len(owner) // 16)
        if isinstance(owner, dict) and name in ("update", "merge"):
            changes = dict(*args) | keywords
            if MORE_KEYS in changes:
                raise NotData
            if isinstance(owner, Inherited):
                changes = merged(self.weighed(owner), self.weighed(changes))
            for key, value in changes.items():
                self.store(owner, key, value)
            return None
        for kind, methods in _METHODS.items():
            if isinstance(owner, kind) and name in methods and not (kind is dict and MORE_KEYS in owner):
                result = getattr(kind, name)(owner, *args)
                _short(owner)
                return result
        raise NotData

    def _forget(self, value: Any, unknown: Unreadable) -> None:
        self.step()
        if isinstance(value, dict | list | tuple):
            for item in list(value.values() if isinstance(value, dict) else value):
                self._forget(item, unknown)
        if isinstance(value, dict):
            value.clear()
            value[MORE_KEYS] = unknown
        elif isinstance(value, list):
            value[:] = [unknown] * max(1, len(value))
