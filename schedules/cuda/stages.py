"""The elements of a compute's stages, as code inside a kernel. All arithmetic of an operator comes from here."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import tvm
import tvm_ffi
from tvm import te, tirx

from tvm_mrcnn.ops.compute import PLACED, Compute, Expr, as_type, dtype_of, i64, size
from tvm_mrcnn.schedules.code import Code, load, parameter, variables

Bindings = dict[tirx.Var, Expr]
LANE = tirx.Var("lane", "int32")  # in an index: each of a vector's consecutive elements


class Stages:
    """A stage is inlined where it is read, unless the template has put a reader for it into `held`.

    What does not depend on `LANE` is worked out once, outside the loops that it does not depend on.
    With `narrow`, integer arithmetic has 32 bits, which holds rows and channels; only addresses have 64.
    """

    def __init__(self, compute: Compute, narrow: bool, code: Code | None = None) -> None:
        self.code, self.compute, self._narrow = code or Code(), compute, narrow
        self.held: dict[str, Callable[..., Expr]] = {}
        self.tensors = {tensor.name: tensor for tensor in _in_order(compute.result, [*compute.inputs])}
        self._inputs = {t.op: parameter(t.name, t.shape, str(t.dtype)) for t in compute.inputs}
        shape = compute.result.shape
        if compute.output_shape is not None:
            shape = [side if isinstance(side, int | tirx.IntImm) else size("side") for side in compute.output_shape]
        self.output = parameter("output", shape, str(compute.result.dtype))
        self._lanes, self._analyzer = 1, tvm.sym.Analyzer()
        # The depth of the condition that keeps loads within bounds. None: one that differs from lane to lane.
        self._guard: int | None = 0
        self._elements: dict[tuple[str, tvm_ffi.StructuralKey], Expr] = {}
        self._sizes: Bindings = {}
        given = [*compute.sizes, *(side for t in compute.inputs for side in t.shape if isinstance(side, tirx.Var))]
        for variable, value in [*zip(given, given, strict=True), *compute.derived.values.items()]:
            value = tvm_ffi.structural_map(value, (tirx.Var, lambda v: i64(self._sizes.get(v, v))))
            self._sizes[variable] = self.code.on_host(variable.name, value, self._type("int64"))

    def function(self) -> tirx.PrimFunc:
        return self.code.function([*self._inputs.values(), *self.compute.sizes, self.output])

    @property
    def output_rows(self) -> Expr:
        return self.size((self.compute.output_shape or self.compute.result.shape)[0])

    def input(self, name: str) -> tirx.Buffer:
        return next(buffer for op, buffer in self._inputs.items() if op.name == name)

    def shape(self, name: str) -> list[Expr]:
        return [self.size(side) for side in self.tensors[name].shape]

    def size(self, value: Expr) -> Expr:
        """An expression of the compute's sizes, on the host or in a kernel."""
        return tvm_ffi.structural_map(i64(value), (tirx.Var, lambda v: i64(self._sizes[v]))).astype(self._type("int64"))

    def bind(self, name: str, index: Sequence[Expr], reduced: Sequence[Expr] = ()) -> Bindings:
        """A stage's axes, and then those of its reduction, as `evaluate` takes them."""
        op = self.tensors[name].op
        pairs = [*zip(op.axis, index, strict=True), *zip(op.reduce_axis, reduced, strict=False)]
        return {axis.var: as_type(value, self._type(dtype_of(axis.var))) for axis, value in pairs}

    def body(self, name: str) -> Expr:
        return self.tensors[name].op.body[0]

    def element(self, name: str, *index: Expr) -> Expr:
        return self.evaluate(self.body(name), self.bind(name, index))

    def read(self, name: str, *index: Expr) -> Expr:
        """An element of an input or a stage, as another stage would get it."""
        tensor = next((t for t in self.compute.inputs if t.name == name), self.tensors.get(name))
        return self._read(tensor, [as_type(part, self._type("int64")) for part in index])

    def vector(self, node: Expr, bindings: Bindings, lanes: int) -> Expr:
        """`evaluate` where `LANE` counts up to `lanes`, from a multiple of that. The inputs' loads are emitted now, as
        vectors; the arithmetic on them is left to `assign`, so that other work can hide their latency.
        """
        with self._mode(lanes, guard=0):
            return self.evaluate(node, bindings)

    def assign(self, to: tirx.Buffer, at: Sequence[Expr], value: Expr, lanes: int) -> None:
        """Store a vector."""
        code = self.code
        if lanes == 1:
            code.store(to, at, at_lane(value, 0))
            return
        if not _is_register_vector(value):
            registers = code.array("vector", [lanes], dtype_of(value))
            with code.loop(lanes, "lane", unroll=True) as lane:
                code.store(registers, lane, at_lane(value, lane))
            value = registers[LANE]
        code.copy(to, at, value.source, [0], lanes)

    def write(self, index: Sequence[Expr], lanes: int = 1, adding: bool = False) -> None:
        """Put elements of the result where they belong, or add them to what is there, atomically."""
        code, (node, bindings, exists, index) = self.code, self._placement(index)
        with code.when(exists):
            value = self.vector(node, bindings, lanes)
            if not adding:
                self.assign(self.output, [at_lane(part, 0) for part in index], value, lanes)
                return
            with code.loop(lanes, "lane", unroll=True) as lane:
                term, total = (
                    code.let("term", at_lane(value, lane)),
                    load(self.output, *(at_lane(i, lane) for i in index)),
                )
                with code.when(term != 0.0):
                    code.emit(tirx.call_extern("float32", "atomicAdd", tirx.address_of(total), term))

    def result_vector(self, index: Sequence[Expr], lanes: int) -> tuple[Expr, Expr, list[Expr]]:
        """Elements of a result that can be computed past its end, as `vector`; whether they exist; and their place."""
        node, bindings, exists, place = self._placement(index)
        return self.vector(node, bindings, lanes), exists, [at_lane(part, 0) for part in place]

    def total(self, name: str, index: Sequence[Expr], extents: Sequence[Expr] = ()) -> Expr:
        """An element of a reduction, by one thread. Its first loops stop at `extents`, beyond which they are void."""
        total, axes = self.code.variable("total", self.identity(name)), self.body(name).axis
        with contextlib.ExitStack() as loops:
            extents = [*extents, *(self.size(axis.dom.extent) for axis in axes[len(extents) :])]
            self.add_term(name, total, index, [loops.enter_context(self.code.loop(extent)) for extent in extents])
        return self.code.settled(total)

    def add_term(self, name: str, total: tirx.Buffer, index: Sequence[Expr], steps: Sequence[Expr]) -> None:
        term = self.evaluate(self.body(name).source[0], self.bind(name, index, steps))
        self.code.store(total, 0, self.combined(name, total[0], term))

    def factors(self, name: str) -> list[Expr]:
        """The two loads that a matrix product multiplies."""
        term = self.body(name).source[0]
        return [side.value if isinstance(side, tirx.Cast) else side for side in (term.a, term.b)]

    def combined(self, name: str, total: Expr, term: Expr) -> Expr:
        """One step of a stage's reduction."""
        combiner = self.body(name).combiner
        return self.evaluate(combiner.result[0], {combiner.lhs[0]: total, combiner.rhs[0]: term})

    def identity(self, name: str) -> Expr:
        return self.evaluate(self.body(name).combiner.identity_element[0], {})

    def evaluate(self, node: Expr, bindings: Mapping[tirx.Var, Expr]) -> Expr:
        return self._value(node, {**self._sizes, **bindings})

    def _placement(self, index: Sequence[Expr]) -> tuple[Expr, Bindings, Expr, Sequence[Expr]]:
        name = self.compute.result.name
        node, bindings, exists = self.body(name), self.bind(name, index), True
        if _callee(node) == "tirx.call_pure_extern" and node.args[0].value == PLACED:
            _, node, exists, *place = node.args
            exists, *index = (self.evaluate(part, bindings) for part in (exists, *place))
        return node, bindings, exists, index

    def _value(self, node: Expr, known: dict[Any, Expr]) -> Expr:
        if isinstance(node, tirx.IntImm | tirx.FloatImm):  # as keys, constants of different types would be equal
            return tirx.const(node.value, self._type(dtype_of(node)))
        if node not in known:
            known[node] = self._rebuilt(node, known)
            if isinstance(node, tvm.ir.Call | tirx.Select | tirx.Min | tirx.Div):  # often repeated, or slow
                known[node] = self._named(known[node])
        return known[node]

    def _named(self, value: Expr) -> Expr:
        used = variables(value)
        is_register = isinstance(value, tvm.ir.TensorLoad) and value.source.scope() == "local"
        if is_register or not used or LANE in used or self.code.can_change(used):
            return value
        reads_memory = any(tirx.is_buffer_var(variable) and variable.scope() == "global" for variable in used)
        least_depth = self._guard if reads_memory else 0
        return value if least_depth is None else self.code.hoisted("value", value, least_depth)

    @contextlib.contextmanager
    def _mode(self, lanes: int, guard: int | None) -> Iterator[None]:
        before = self._lanes, self._guard
        self._lanes, self._guard = lanes, guard
        yield
        self._lanes, self._guard = before

    def _rebuilt(self, node: Expr, known: dict[Any, Expr]) -> Expr:
        if isinstance(node, tirx.Cast):
            return self._value(node.value, known).astype(self._type(dtype_of(node)))
        if isinstance(node, tirx.Let):
            return self._value(node.body, {**known, node.var: self._named(self._value(node.value, known))})
        if isinstance(node, tirx.Not | tirx.BitwiseNot):
            return type(node)(self._value(node.a, known))
        if isinstance(node, tirx.Select):
            return self._choice(node.condition, node.true_value, node.false_value, known, lazy=False)
        if _callee(node) == "prim.if_then_else":
            return self._choice(*node.args, known, lazy=True)  # type: ignore[call-arg, misc]
        if _callee(node) == "te.tensor_load":
            return self._read(node.args[0], [self._value(part, known) for part in node.args[1:]])
        if isinstance(node, tvm.ir.Call):
            return tirx.call_intrin(self._type(dtype_of(node)), node.op, *(self._value(a, known) for a in node.args))
        return type(node)(self._value(node.a, known), self._value(node.b, known)) if hasattr(node, "b") else node

    def _choice(self, test: Expr, then: Expr, other: Expr, known: dict[Any, Expr], lazy: bool) -> Expr:
        condition = self._value(test, known)
        if not variables(condition):
            return self._value(then if self._analyzer.simplify(condition).value else other, known)
        if not lazy:
            return tirx.Select(condition, self._value(then, known), self._value(other, known))
        lanes = self._lanes
        if self._guard is None or LANE in variables(condition):
            with self._mode(1, guard=None):
                return tirx.if_then_else(condition, self._value(then, dict(known)), self._value(other, dict(known)))
        chosen = self.code.array("chosen", [lanes], self._type(dtype_of(then)))
        for branch, node in ((self.code.when(condition), then), (self.code.otherwise(), other)):
            with branch, self._mode(lanes, guard=self.code.depth):
                self.assign(chosen, [0], self._value(node, dict(known)), lanes)
        return chosen[LANE] if lanes > 1 else self.code.settled(chosen)

    def _read(self, tensor: te.Tensor, index: list[Expr]) -> Expr:
        if tensor.op in self._inputs:
            return self._input(self._inputs[tensor.op], index)
        if tensor.name in self.held:
            return self.held[tensor.name](*index)
        if any(LANE in variables(part) for part in index):
            return self.element(tensor.name, *index)
        key = tensor.name, tvm_ffi.StructuralKey([self._analyzer.simplify(part) for part in index])
        if key not in self._elements or not self.code.in_scope(self._elements[key]):
            with self._mode(1, guard=0):  # a stage is defined at each of its indices
                self._elements[key] = self._named(self.element(tensor.name, *index))
        return self._elements[key]

    def _input(self, buffer: tirx.Buffer, index: list[Expr]) -> Expr:
        start = [at_lane(part, 0) for part in index]
        steps = [self._analyzer.simplify(part - first) for part, first in zip(index, start, strict=True)]
        consecutive = not any(map(variables, steps[:-1])) and tvm_ffi.structural_equal(steps[-1].astype("int32"), LANE)
        if self._lanes == 1 or not consecutive:
            return load(buffer, *index).astype(self._type(str(buffer.dtype)))
        registers = self.code.array(f"{buffer.name}_vector", [self._lanes], str(buffer.dtype))
        self.code.copy(registers, [0], buffer, start, self._lanes)
        return registers[LANE]

    def _type(self, dtype: str) -> str:
        return "int32" if self._narrow and dtype == "int64" else dtype


def at_lane(value: Expr, lane: Expr) -> Expr:
    return tvm_ffi.structural_map(value, (tirx.Var, lambda v: as_type(lane, "int32") if v.same_as(LANE) else v))


def _callee(node: Expr) -> str | None:
    return node.op.name if isinstance(node, tvm.ir.Call) else None


def _is_register_vector(value: Expr) -> bool:
    return isinstance(value, tvm.ir.TensorLoad) and len(value.indices) == 1 and value.indices[0].same_as(LANE)


def _in_order(tensor: te.Tensor, seen: list[te.Tensor]) -> Iterator[te.Tensor]:
    """The stages that lead to `tensor`, each after those that it reads."""
    if not any(tensor.op.same_as(other.op) for other in seen):
        seen.append(tensor)
        for source in tensor.op.input_tensors:
            yield from _in_order(source, seen)
        yield tensor
