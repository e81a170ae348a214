"""Writing a kernel's loops, barriers and launches as TIR statements.

The templates use this in place of `s_tir.Schedule`, which has no way to say that a tile's loads start one step ahead
of their use, or that a sample's corners stay in registers from one step to the next.
"""

import contextlib
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import tvm
import tvm_ffi
from tvm import tirx

from tvm_mrcnn.ops.compute import Expr, as_type, ceil_div, dtype_of, i64
from tvm_mrcnn.schedules.lowering import finished

WARP = 32
MOST_THREADS = 1024  # of a block
MOST_SHARED_BYTES = 48 << 10  # of a block's static arrays, on every architecture
VECTOR_BYTES = 16  # the widest load


@dataclass(eq=False)
class _Scope:
    statements: list[tirx.Stmt] = field(default_factory=list)
    known: dict[tvm_ffi.StructuralKey, Expr] = field(default_factory=dict)


class Code:
    """A host function under construction. What is written inside `launch` runs on the GPU."""

    def __init__(self) -> None:
        self._scopes = [_Scope()]
        self._homes: dict[tirx.Var, _Scope] = {}
        self._changing: set[tirx.Buffer] = set()
        self._launch_depth = 0

    def function(self, params: Sequence[tirx.Var]) -> tirx.PrimFunc:
        func = tirx.PrimFunc(list(params), _sequence(self._scopes[0]))
        return finished(func.with_attr("tirx.noalias", True).with_attr("s_tir", True))

    def emit(self, statement: tirx.Stmt | Expr) -> None:
        self._scopes[-1].statements.append(statement if isinstance(statement, tirx.Stmt) else tirx.Evaluate(statement))

    def on_host(self, name: str, value: Expr, dtype: str = "int32") -> Expr:
        """A size that the host works out and passes in. The intrinsic keeps the simplifier from inlining it."""
        value = tvm.sym.Analyzer().simplify(as_type(value, dtype))
        if isinstance(value, tirx.IntImm):
            return value
        variable = tirx.Var(name, dtype)
        self.emit(tirx.Bind(variable, tirx.call_llvm_intrin(dtype, "llvm.smax", value, tirx.const(0, dtype))))
        return variable

    @contextlib.contextmanager
    def launch(self, blocks: Expr, threads: int, roomy: bool = False) -> Iterator[tuple[Expr, Expr]]:
        """Yields the indices of block and thread. Grids have one axis, since only that one has room for 2^31 blocks.

        Unless a kernel is `roomy`, ptxas spills a few registers where one more block then fits on a multiprocessor.
        """
        if not 0 < threads <= MOST_THREADS or threads % WARP:
            raise ValueError(f"a block cannot have {threads} threads")
        extents = {"blockIdx.x": self.on_host("blocks", blocks), "threadIdx.x": i32(threads)}
        block, thread = indices = [tirx.Var(tag.replace(".", "_"), "int32") for tag in extents]
        with self.when(extents["blockIdx.x"] > 0):  # TVM launches an empty grid as one block
            with self._nested() as scope:
                self._launch_depth = self.depth
                yield block, thread
            body = tirx.AttrStmt(0, "hand_threaded", i32(0), _sequence(scope))  # TVM adds no barriers of its own
            if roomy:
                body = tirx.AttrStmt(0, "tirx.launch_bounds_min_blocks_per_sm", i32(1), body)
            for (tag, extent), index in reversed([*zip(extents.items(), indices, strict=True)]):
                axis = tirx.IterVar(tvm.ir.Range(0, extent), index, tirx.IterVar.ThreadIndex, tag)
                body = tirx.AttrStmt(axis, "thread_extent", extent, body)
            self.emit(body)

    @contextlib.contextmanager
    def each(self, count: Expr, threads: int = 256) -> Iterator[Expr]:
        """Launch a thread for each of `count` items, and yield its int64 index."""
        count = self.on_host("count", count, "int64")
        with self.launch(ceil_div(count, threads), threads) as (block, thread):
            index = i64(block) * threads + i64(thread)
            with self.when(index < count):
                yield self.let("index", index)

    @contextlib.contextmanager
    def loop(self, extent: Expr, name: str = "i", unroll: bool | None = None, parallel: bool = False) -> Iterator[Expr]:
        """Whether it is unrolled is left to the CUDA compiler, unless `unroll` says. `parallel` is for the CPU."""
        extent = i32(extent) if isinstance(extent, int) else extent
        index = tirx.Var(name, dtype_of(extent))
        with self._nested() as scope:
            self._homes[index] = scope
            yield index
        kind = tirx.ForKind.UNROLLED if unroll else tirx.ForKind.PARALLEL if parallel else tirx.ForKind.SERIAL
        notes = {"disable_unroll": True} if unroll is False else {}
        self.emit(tirx.For(index, as_type(0, dtype_of(extent)), extent, kind, _sequence(scope), annotations=notes))

    @contextlib.contextmanager
    def strided(self, start: Expr, stop: Expr, step: int, name: str = "i") -> Iterator[Expr]:
        """`range(start, stop, step)`, for a start that is below `step`."""
        with self.loop(self.let("turns", tirx.truncdiv(stop - start + (step - 1), step)), "turn") as turn:
            yield self.let(name, start + turn * step)

    @contextlib.contextmanager
    def repeat_while(self, condition: Expr) -> Iterator[None]:
        with self._nested() as scope:
            yield
        self.emit(tirx.While(condition, _sequence(scope)))

    @contextlib.contextmanager
    def when(self, condition: Expr, lasting: bool = False) -> Iterator[None]:
        """With `lasting`, the arrays declared inside can be read after it."""
        with self._nested() as scope:
            yield
        for allocation in [s for s in scope.statements if lasting and isinstance(s, tirx.AllocBuffer)]:
            scope.statements.remove(allocation)
            self.emit(allocation)
            self._homes[allocation.buffer] = self._scopes[-1]
        self.emit(tirx.IfThenElse(tirx.convert(condition), _sequence(scope), None))

    @contextlib.contextmanager
    def otherwise(self) -> Iterator[None]:
        """Directly after `when`."""
        test = self._scopes[-1].statements.pop()
        with self._nested() as scope:
            yield
        self.emit(tirx.IfThenElse(test.condition, test.then_case, _sequence(scope)))

    def barrier(self) -> None:
        self.emit(tirx.call_intrin("int32", "tirx.tvm_storage_sync", "shared"))

    def team_sum(self, value: Expr, team: int, add: Callable[[Expr, Expr], Expr] = operator.add) -> Expr:
        """The sum over `team` neighbouring threads, which only the first of them gets. All of a warp must call this."""
        everyone = tirx.const(0xFFFFFFFF, "uint32")
        for distance in (1 << bit for bit in reversed(range(team.bit_length() - 1))):
            other = self.let("other", tirx.call_extern(dtype_of(value), "__shfl_down_sync", everyone, value, distance))
            value = self.let("sum", add(value, other))
        return value

    def array(self, name: str, shape: Sequence[Expr], dtype: str, scope: str = "local") -> tirx.Buffer:
        """Registers, or memory of another scope. A `global` array is declared outside the launches."""
        sides = [i64(side) if scope == "global" else i32(side) for side in shape]
        buffer = tirx.decl_buffer(sides, dtype, name, scope=scope, layout=None)
        self.emit(tirx.AllocBuffer(buffer))
        self._homes[buffer] = self._scopes[-1]
        if scope != "global":  # there, a launch writes an array and later ones only read it
            self._changing.add(buffer)
        return buffer

    def view(self, memory: tirx.Buffer, name: str, start: int, end: int, dtype: str) -> tirx.Buffer:
        """Some bytes of an array in shared memory, as another array."""
        first, count = (i32(length // item_bytes(dtype)) for length in (start, end - start))
        buffer = tirx.decl_buffer([count], dtype, name, elem_offset=first, scope=memory.scope(), layout=None)
        self.emit(tirx.DeclBuffer(buffer, data=memory.data))
        self._homes[buffer] = self._scopes[-1]
        self._changing.add(buffer)
        return buffer

    def store(self, buffer: tirx.Buffer, index: Expr | Sequence[Expr], value: Expr) -> None:
        self.emit(tirx.BufferStore(buffer, as_type(value, str(buffer.dtype)), _indices(buffer, index)))

    def variable(self, name: str, value: Expr) -> tirx.Buffer:
        """A register, to read as `[0]` and to `store` to."""
        register = self.array(name, [1], dtype_of(value))
        self.store(register, 0, value)
        return register

    def let(self, name: str, value: Expr) -> Expr:
        """`value`, worked out here. TVM would put the value of a plain binding back into each use."""
        register = self.variable(name, value)
        return self.settled(register)

    def settled(self, register: tirx.Buffer) -> Expr:
        """The value of a register that is not stored to again."""
        self._changing.remove(register)
        return register[0]

    @property
    def depth(self) -> int:
        """Of the innermost open loop or condition."""
        return len(self._scopes) - 1

    def can_change(self, used: set[tirx.Var]) -> bool:
        return not self._changing.isdisjoint(used)

    def hoisted(self, name: str, value: Expr, least_depth: int = 0) -> Expr:
        """`value`, worked out once, as far outside the open loops as its operands allow. None of them may change."""
        homes = [self._homes[variable] for variable in variables(value) if variable in self._homes]
        depth = max([self._launch_depth, least_depth, *map(self._scopes.index, homes)])
        known, key = self._scopes[depth].known, tvm_ffi.StructuralKey(value)
        known = next((scope.known for scope in self._scopes if key in scope.known), known)
        if key not in known:
            self._scopes, inner = self._scopes[: depth + 1], self._scopes[depth + 1 :]
            known[key] = self.let(name, value)
            self._scopes += inner
        return known[key]

    def in_scope(self, value: Expr) -> bool:
        return all(self._homes[variable] in self._scopes for variable in variables(value) if variable in self._homes)

    def copy(self, to: tirx.Buffer, at: Sequence[Expr], source: tirx.Buffer, start: Sequence[Expr], count: int) -> None:
        """Move consecutive values with vector loads and stores. Both places are multiples of `count`, a power of 2."""
        lanes = min(count, vector_lanes(str(to.dtype)))
        for first in range(0, count, lanes):
            sides = [_indices(to, at), _indices(source, start)]
            for index in sides:
                index[-1] += first
                if lanes > 1:
                    index[-1] = tirx.Ramp(_aligned(index[-1], lanes), as_type(1, dtype_of(index[-1])), lanes)
            self.emit(tirx.BufferStore(to, tirx.BufferLoad(source, sides[1]), sides[0]))

    def sum_vectors(self, total: tirx.Buffer, source: tirx.Buffer, starts: Sequence[Sequence[Expr]]) -> None:
        """Fill some registers with the sum of vectors, in their order."""
        lanes = int(total.shape[0])
        self.copy(total, [0], source, starts[0], lanes)
        for start in starts[1:]:
            term = self.array("term", [lanes], str(total.dtype))
            self.copy(term, [0], source, start, lanes)
            with self.loop(lanes, "lane", unroll=True) as lane:
                self.store(total, lane, total[lane] + term[lane])

    def split(self, index: Expr, sides: Sequence[Expr]) -> list[Expr]:
        """The coordinates of a row-major index."""
        coordinates = []
        for side in reversed(sides[1:]):
            side = as_type(side, dtype_of(index))
            coordinates.append(self.let("at", tirx.truncmod(index, side)))
            index = self.let("rest", tirx.truncdiv(index, side))
        return [index, *reversed(coordinates)]

    @contextlib.contextmanager
    def _nested(self) -> Iterator[_Scope]:
        self._scopes.append(_Scope())
        yield self._scopes[-1]
        self._scopes.pop()


def most_dynamic_bytes(architectures: Sequence[int]) -> int:
    """Of a block's dynamic shared memory, on every GPU that can run code for these. That of sm_80 runs on sm_86 too."""
    return (99 if min(architectures) >= 80 else 64) << 10


def parameter(name: str, shape: Sequence[Expr], dtype: str) -> tirx.Buffer:
    return tirx.decl_buffer([i64(side) for side in shape], dtype, name, layout=None)


def load(buffer: tirx.Buffer, *index: Expr) -> Expr:
    """An element. Addresses in global memory are worked out in 64 bits."""
    return tirx.BufferLoad(buffer, _indices(buffer, index))


def i32(value: Expr) -> Expr:
    return as_type(value, "int32")


def item_bytes(dtype: str) -> int:
    return tvm.DataType(dtype).bits // 8


def vector_lanes(dtype: str) -> int:
    return min(VECTOR_BYTES // item_bytes(dtype), 8 if dtype == "float16" else 4)


def variables(value: Expr) -> set[tirx.Var]:
    """Those that occur in `value`, its buffers among them."""
    found: set[tirx.Var] = set()
    tvm_ffi.structural_walk(value, (tirx.Var, found.add))
    return found


def _indices(buffer: tirx.Buffer, index: Expr | Sequence[Expr]) -> list[Expr]:
    index = index if isinstance(index, list | tuple) else [index]
    return [i64(part) if buffer.scope() == "global" else i32(part) for part in index]


def _aligned(index: Expr, lanes: int) -> Expr:
    """A multiple of `lanes`, written so that TVM can tell. It would otherwise move the values one by one."""
    known = tvm.sym.Analyzer().modular_set(index)
    return index if known.coeff % lanes == known.base % lanes == 0 else index // lanes * lanes


def _sequence(scope: _Scope) -> tirx.Stmt:
    return tirx.SeqStmt(scope.statements) if len(scope.statements) > 1 else (*scope.statements, tirx.Evaluate(0))[0]
