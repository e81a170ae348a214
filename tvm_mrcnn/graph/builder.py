"""Building a Relax function out of kernel calls, with the weights kept outside it."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
import tvm
import tvm_ffi
from tvm import relax, te, tirx

from tvm_mrcnn.errors import Error
from tvm_mrcnn.ops.compute import Compute, Expr, Tiled, size, substituted
from tvm_mrcnn.ops.kernel import Kernel

Tensor = Any  # a relax.Var of tensor type
OVERWRITES = "tvm_mrcnn.overwrites"  # the attribute of a PrimFunc that holds `Kernel.overwrites`


class Kernels(Protocol):
    """Where a graph gets its kernels."""

    dtype: str  # of feature maps and weights

    def kernel(self, op: Any, rows: int) -> Kernel:
        """The kernel for an operator that has a template, given the usual number of rows in its output."""

    def serves(self, kind: type) -> bool:
        """Whether this class of operators has a template. A fused one may exist on one back end alone."""

    def plain(self, compute: Compute) -> tirx.PrimFunc:
        """The kernel for any other compute."""


@dataclass
class Sizes:
    """What is known of a function's symbolic sizes before it runs."""

    usual: dict[tirx.Var, int] = field(default_factory=dict)  # a representative value of each
    derived: dict[tirx.Var, Expr] = field(default_factory=dict)  # those that follow from the inputs' shapes
    bounds: dict[tirx.Var, Expr | None] = field(default_factory=dict)  # the most that counts in the data can reach

    def estimate(self, value: Expr) -> int:
        return int(substituted(value, self.usual))


@dataclass(frozen=True)
class Program:
    module: tvm.IRModule  # `main` takes its inputs, then the weights
    weights: list[tuple[str, np.ndarray]]
    calls: list[dict[str, Any]]  # as in the manifest
    sizes: Sizes
    inputs: list[str]  # the names of those that come before the weights
    outputs: list[str]
    arrays: dict[str, Any] | None = None  # as in the manifest


class Graph:
    """Use inside `with graph.function():`, and end with `finish`."""

    def __init__(self, backend: Kernels) -> None:
        self.sizes, self.stage, self.dtype = Sizes(), "", backend.dtype
        self._backend, self._builder = backend, relax.BlockBuilder()
        self._weights: dict[Any, list[tuple[Tensor, np.ndarray]]] = {}
        self.calls: list[dict[str, Any]] = []
        self._makers: dict[Tensor, dict[str, Any]] = {}
        self._scalars: dict[tvm_ffi.StructuralKey, tirx.Var] = {}
        self._checked: set[tvm_ffi.StructuralKey] = set()

    @contextlib.contextmanager
    def function(self) -> Iterator[None]:
        with self._builder.function("main"):
            try:
                yield
            except Error:
                self._builder._end_block()  # TVM would print a warning about it, after the user's error
                raise

    def finish(self, inputs: Sequence[relax.Var], outputs: Mapping[str, Tensor]) -> None:
        self._names = [str(variable.name) for variable in inputs], list(outputs)
        weights = [variable for group in self._weights.values() for variable, _ in group]
        self._builder.emit_func_output(relax.Tuple(list(outputs.values())), [*inputs, *weights])

    def program(self, arrays: dict[str, Any] | None = None) -> Program:
        weights = [(variable.name, array) for group in self._weights.values() for variable, array in group]
        return Program(self._builder.get(), weights, self.calls, self.sizes, *self._names, arrays)

    def input_size(self, name: str, usual: int) -> tirx.Var:
        variable = size(name)
        self.sizes.usual[variable] = usual
        return variable

    def derived_size(self, name: str, value: Expr, usual: int) -> tirx.Var:
        """A name for a long expression of the inputs' sizes. Such names come before the first call."""
        variable = self.input_size(name, usual)
        self.sizes.derived[variable] = value
        define_sizes(self._builder, {variable: value})
        return variable

    def counted_size(self, name: str, count: Tensor, usual: int, bound: Expr | None) -> tirx.Var:
        """The value of an int64 tensor of shape (1,), as a size."""
        variable = self.input_size(name, usual)
        self.sizes.bounds[variable] = bound
        shape = relax.call_pure_packed("vm.builtin.tensor_to_shape", count, ty_args=relax.ShapeType(ndim=1))
        self._builder.match_cast(self._builder.emit(shape), relax.ShapeType([variable]))
        return variable

    def first_rows(self, tensor: Tensor, count: Expr) -> Tensor:
        """A view, which costs no kernel."""
        shape = tensor_type([count, *list(tensor.ty.shape.values)[1:]]).shape
        return self._builder.emit(relax.op.memory.view(tensor, shape))

    def check_size(self, value: Expr, wanted: Expr) -> None:
        """Make a call fail at this point unless two sizes are equal."""
        difference = substituted(value - wanted, {})
        key = tvm_ffi.StructuralKey(difference)
        if key not in self._checked and not (isinstance(difference, tirx.IntImm) and difference.value == 0):
            self._checked.add(key)
            define_sizes(self._builder, {substituted(0, {}): difference})

    def kernel(self, op: object, rows: Expr) -> Kernel:
        return self._backend.kernel(op, self.sizes.estimate(rows))

    def call_of(self, output: Tensor | None) -> dict[str, Any]:
        """The entry of `calls` that made `output`, or else the last."""
        return self.calls[-1] if output is None else self._makers[output]

    def serves(self, kind: type) -> bool:
        return self._backend.serves(kind)

    def constant(self, name: str, array: np.ndarray) -> Tensor:
        return self._constants(name, name, lambda: [array])[0]

    def call(
        self,
        op: object,
        layer: str,
        inputs: Sequence[Tensor],
        sizes: Sequence[Expr],
        result: relax.TensorType | list[relax.TensorType],
        weights: tuple[np.ndarray, np.ndarray] | None = None,
        rows: Expr | None = None,
    ) -> Any:
        """Call an operator's kernel. Calls with one `layer` and equal kernels share their packed weights.

        `rows` is the output size to choose the kernel for, where that is not this call's own.
        """
        if rows is None:
            rows = (result[0] if isinstance(result, list) else result).shape[0]
        kernel = self.kernel(op, rows)
        if weights is not None:
            assert kernel.pack is not None
            inputs = [*inputs, *self._constants((layer, kernel), layer, functools.partial(kernel.pack, *weights))]
        output = self._emit(kernel, layer, [*inputs, *sizes], result)
        return [self._builder.emit(output[i]) for i in range(len(result))] if isinstance(result, list) else output

    def compute(self, function: Callable[..., te.Tensor | Tiled], *arguments: Any, **settings: Any) -> Tensor:
        """Call a plain TE function of tensors and sizes. `settings` are its compile-time arguments."""
        actual: dict[tirx.Var, Expr] = {}

        def formal(value: Expr) -> Expr:
            variable = size(f"size{len(actual)}")
            actual[variable] = value
            return variable

        def placeholder(index: int, tensor: Tensor) -> te.Tensor:
            shape = [side if isinstance(side, tirx.IntImm) else formal(side) for side in tensor.ty.shape.values]
            return te.placeholder(shape, str(tensor.ty.dtype), f"input{index}")

        formals = [placeholder(i, a) if _is_tensor(a) else formal(a) for i, a in enumerate(arguments)]
        made = function(*formals, **settings)
        tensor, shape = made if isinstance(made, Tiled) else (made, None)
        tensors = [argument for argument in formals if isinstance(argument, te.Tensor)]
        scalars = [argument for argument in formals if not isinstance(argument, te.Tensor)]
        kernel = Kernel(self._backend.plain(Compute(tensors, scalars, tensor, shape)), function.__name__)
        result = relax.TensorType([substituted(side, actual) for side in shape or tensor.shape], str(tensor.dtype))
        return self._emit(kernel, function.__name__, sorted(arguments, key=lambda a: not _is_tensor(a)), result)

    def _constants(self, key: Any, name: str, make: Callable[[], list[np.ndarray]]) -> list[Tensor]:
        if key not in self._weights:
            self._weights[key] = [
                (relax.Var(f"{name}:{index}", relax.TensorType(array.shape, str(array.dtype))), array)
                for index, array in enumerate(make())
            ]
        return [variable for variable, _ in self._weights[key]]

    def _emit(self, kernel: Kernel, layer: str, arguments: Sequence[Any], result: Any) -> Tensor:
        func = kernel.func if kernel.overwrites is None else kernel.func.with_attr(OVERWRITES, kernel.overwrites)
        callee = self._builder.add_func(func, kernel.name)
        self.calls.append(
            {"kernel": callee.name_hint, "layer": layer, "stage": self.stage, "flops_per_row": kernel.flops_per_row}
        )
        values = [a if _is_tensor(a) else self._scalar(a) for a in arguments]
        output = self._builder.emit(relax.call_tir(callee, values, result))
        self._makers[output] = self.calls[-1]
        return output

    def _scalar(self, value: Expr) -> Expr:
        """The VM passes constants and variables, but no expressions."""
        value = substituted(value, {})
        if isinstance(value, tirx.IntImm | tirx.Var):
            return value
        key = tvm_ffi.StructuralKey(value)
        if key not in self._scalars:
            self._scalars[key] = size(f"size{len(self._scalars)}")
            define_sizes(self._builder, {self._scalars[key]: value})
        return self._scalars[key]


def define_sizes(builder: relax.BlockBuilder, values: Mapping[tirx.Var, Expr]) -> None:
    """Bind variables to values. The copy keeps Relax from putting the values back into every later type."""
    shape = relax.ShapeExpr(list(values.values()))
    opaque = relax.call_pure_packed("vm.builtin.copy", shape, ty_args=relax.ShapeType(ndim=len(values)))
    builder.match_cast(builder.emit(opaque), relax.ShapeType(list(values)))


def tensor_type(shape: Sequence[Expr], dtype: str = "float32") -> relax.TensorType:
    return relax.TensorType([substituted(side, {}) for side in shape], dtype)


def _is_tensor(value: Any) -> bool:
    return isinstance(getattr(value, "ty", None), relax.TensorType)
