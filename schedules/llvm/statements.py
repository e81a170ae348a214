"""Writing a CPU kernel as TIR statements, where one stage carries state into the next pass of another.

`s_tir.Schedule` has no way to say that, and a running softmax needs it.
"""

import contextlib
from collections.abc import Iterator, Sequence

from tvm import tirx

from tvm_mrcnn.ops.compute import Expr, as_type, dtype_of, i64
from tvm_mrcnn.schedules.lowering import finished


class Statements:
    def __init__(self, lanes: int) -> None:
        self.lanes = lanes
        self._open: list[list[tirx.Stmt]] = [[]]

    def function(self, params: Sequence[tirx.Var]) -> tirx.PrimFunc:
        func = tirx.PrimFunc(list(params), tirx.stmt_seq(*self._open[0]))
        return finished(func.with_attr("tirx.noalias", True).with_attr("s_tir", True))

    def emit(self, statement: tirx.Stmt) -> None:
        self._open[-1].append(statement)

    @contextlib.contextmanager
    def loop(self, extent: Expr, name: str, kind: tirx.ForKind = tirx.ForKind.SERIAL) -> Iterator[Expr]:
        index = tirx.Var(name, "int64")
        self._open.append([])
        yield index
        body = tirx.stmt_seq(*self._open.pop())
        self.emit(tirx.For(index, i64(0), i64(extent), kind, body))

    def threads(self, extent: Expr) -> contextlib.AbstractContextManager[Expr]:
        return self.loop(extent, "task", tirx.ForKind.PARALLEL)

    def vector(self, lanes: int = 0) -> contextlib.AbstractContextManager[Expr]:
        return self.loop(lanes or self.lanes, "lane", tirx.ForKind.VECTORIZED)

    @contextlib.contextmanager
    def across(self, count: int, unroll: bool = False) -> Iterator[Expr]:
        """Each of `count` values, a vector at a time."""
        kind = tirx.ForKind.UNROLLED if unroll else tirx.ForKind.SERIAL
        with self.loop(count // self.lanes, "vector", kind) as vector, self.vector() as lane:
            yield vector * self.lanes + lane

    @contextlib.contextmanager
    def when(self, condition: Expr) -> Iterator[None]:
        self._open.append([])
        yield
        body = tirx.stmt_seq(*self._open.pop())
        self.emit(tirx.IfThenElse(condition, body, None))

    def scratch(self, name: str, shape: Sequence[int], dtype: str = "float32") -> tirx.Buffer:
        """Memory from the thread's pool."""
        buffer = tirx.decl_buffer([i64(side) for side in shape], dtype, name, layout=None)
        self.emit(tirx.AllocBuffer(buffer))
        return buffer

    def registers(self, name: str, shape: Sequence[int], dtype: str = "float32") -> tirx.Buffer:
        """Memory on the stack, which LLVM keeps in registers if every index is a constant."""
        buffer = tirx.decl_buffer([i64(side) for side in shape], dtype, name, scope="local", layout=None)
        self.emit(tirx.AllocBuffer(buffer, {"disable_lower_builtin": tirx.const(True, "bool")}))
        return buffer

    def store(self, buffer: tirx.Buffer, index: Sequence[Expr], value: Expr) -> None:
        self.emit(tirx.BufferStore(buffer, as_type(value, str(buffer.dtype)), [i64(at) for at in index]))

    def prefetch(self, element: Expr) -> None:
        """Bring its cache line into the second-level cache. An address outside the buffer is harmless."""
        flags = (tirx.const(flag, "int32") for flag in (0, 2, 1))  # to read; the level; data
        self.emit(tirx.Evaluate(tirx.call_llvm_intrin("void", "llvm.prefetch", tirx.address_of(element), *flags)))

    def let(self, name: str, value: Expr) -> Expr:
        """`value`, worked out here. TVM would put the value of a plain binding back into each use."""
        if isinstance(value, int):
            return value
        register = self.registers(name, [1], dtype_of(value))
        self.store(register, [0], value)
        return register[i64(0)]

    def split(self, index: Expr, sides: Sequence[Expr]) -> list[Expr]:
        """The coordinates of a row-major index."""
        coordinates = []
        for side in reversed(sides[1:]):
            coordinates.append(self.let("at", tirx.truncmod(index, i64(side))))
            index = self.let("rest", tirx.truncdiv(index, i64(side)))
        return [index, *reversed(coordinates)]
