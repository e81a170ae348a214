"""From a compute to a kernel: `s_tir.Schedule`, and the few steps that it has no primitive for."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import tvm
import tvm_ffi
from tvm import s_tir, tirx

from tvm_mrcnn.ops.compute import PLACED, Compute, Expr, i64

Loop: TypeAlias = Any  # a schedule's handles
Block: TypeAlias = Any
# Made from the kernel's buffers by name: its inputs, "output", and each stage's, cut down to the part that is live.
Statement = Callable[[Mapping[str, tirx.Buffer]], tirx.Stmt]

_BLOCKS_TO_LOOPS = tvm.ir.transform.Sequential(
    [
        s_tir.transform.LowerCrossThreadReduction(),
        s_tir.transform.LowerInitBlock(),
        s_tir.transform.PlanAndUpdateBufferAllocationLocation(),
        s_tir.transform.ConvertBlocksToOpaque(),
        s_tir.transform.LiftThreadBinding(),
        s_tir.transform.CompactBufferAllocation(False),
        s_tir.transform.UnifyThreadBinding(),
        s_tir.transform.LowerMatchBuffer(),
        s_tir.transform.LowerOpaqueBlock(),
    ]
)


class Lowering:
    """Schedule `sch`; then, once its loops are final, edit them with the methods here; then take `kernel()`."""

    def __init__(self, compute: Compute) -> None:
        self.compute = compute
        self.sch = s_tir.Schedule(compute.prim_func())
        self._limits: dict[tirx.Var, Expr | None] = {}
        self._prologues: dict[tirx.Var, list[Statement]] = defaultdict(list)
        self._rewrites: dict[tirx.Var, list[Callable[[Any], tirx.Stmt]]] = defaultdict(list)
        self.buffers: dict[str, tirx.Buffer] = {}  # as a `Statement` is given them, once `kernel` runs
        self._output = self.sch.mod["main"].params[-1]
        if compute.output_shape is not None:
            shape = [
                i64(side) if isinstance(side, int | tirx.IntImm) else tirx.Var("side", "int64")
                for side in compute.output_shape
            ]
            self._output = tirx.decl_buffer(shape, compute.result.dtype, "output")

    def index(self, loop: Loop) -> Expr:
        node = self.sch.get(loop)
        return i64(0) if isinstance(node.extent, tirx.IntImm) and node.extent.value == 1 else i64(node.loop_var)

    def limit(self, loop: Loop, extent: Expr) -> None:
        """Stop `loop` at `extent`. Buffers keep the constant sizes and strides that its full extent gives them."""
        self._limits[self.sch.get(loop).loop_var] = extent

    def trim(self, loop: Loop) -> None:
        """Stop `loop` at a count that depends on the data. Its stage tests `index < count` and is void beyond."""
        self._limits[self.sch.get(loop).loop_var] = None

    def prepend(self, loop: Loop, statement: Statement) -> None:
        """Start each pass of `loop`, which must have several, with a statement."""
        self._prologues[self.sch.get(loop).loop_var].append(statement)

    def replace(self, loop: Loop, rewrite: Callable[[tirx.For], tirx.Stmt]) -> None:
        """Put another statement in the place of `loop`, once its blocks have become plain loads and stores.

        A second rewrite of one loop is given the result of the first.
        """
        self._rewrites[self.sch.get(loop).loop_var].append(rewrite)

    def itemsize(self, name: str) -> int:
        """Bytes per value of an input, a stage or the output."""
        func = self.sch.mod["main"]
        buffers = [*func.params[: len(self.compute.inputs)], self._output, *func.body.block.alloc_buffers]
        return tvm.DataType(str(next(buffer for buffer in buffers if buffer.name == name).dtype)).itemsize

    def kernel(self) -> tirx.PrimFunc:
        func = _BLOCKS_TO_LOOPS(self.sch.mod)["main"]
        self.buffers = {buffer.name: buffer for buffer in [*func.params, self._output]}
        tvm_ffi.structural_walk(func.body, (tirx.AllocBuffer, self._note_buffer))
        rewrites = [
            (tirx.For, self._edited),
            (tirx.BufferStore, self._placed),
            (tirx.AllocBuffer, on_stack),
        ]
        body = tvm_ffi.structural_map(func.body, rewrites)
        # An intrinsic hides each definition from the simplifier, which would put it back into every index.
        definitions = [
            tirx.Bind(name, tirx.call_llvm_intrin("int64", "llvm.smax", value, i64(0)))
            for name, value in self.compute.derived.values.items()
        ]
        params = [*func.params[: len(self.compute.inputs) + len(self.compute.sizes)], self._output]
        return finished(tirx.PrimFunc(params, tirx.stmt_seq(*definitions, body), func.ret_type, func.attrs))

    def _note_buffer(self, allocation: tirx.AllocBuffer) -> None:
        self.buffers[allocation.buffer.name] = allocation.buffer

    def _edited(self, loop: tirx.For) -> tirx.Stmt:
        statement = self._with_prologue(self._limited(loop))
        for rewrite in self._rewrites.get(loop.loop_var, ()):
            statement = rewrite(statement)
        return statement

    def _with_prologue(self, loop: tirx.For) -> tirx.For:
        statements = [make(self.buffers) for make in self._prologues.get(loop.loop_var, ())]
        return _rebuilt(loop, loop.extent, tirx.stmt_seq(*statements, loop.body)) if statements else loop

    def _limited(self, loop: tirx.For) -> tirx.For:
        if loop.loop_var not in self._limits:
            return loop
        extent = self._limits[loop.loop_var]

        def take_count(test: tirx.LT) -> Expr:
            nonlocal extent
            if not (test.a.value if isinstance(test.a, tirx.Cast) else test.a).same_as(loop.loop_var):
                return test
            extent = test.b
            return tirx.const(True, "bool")

        body = tvm_ffi.structural_map(loop.body, (tirx.LT, take_count)) if extent is None else loop.body
        return _rebuilt(loop, i64(extent).astype(loop.loop_var.ty), body)

    def _placed(self, store: tirx.BufferStore) -> tirx.Stmt:
        call = store.value
        if not (isinstance(call, tvm.ir.Call) and call.args and getattr(call.args[0], "value", None) == PLACED):
            return store
        _, value, exists, *index = call.args
        return tirx.IfThenElse(exists, tirx.BufferStore(self._output, value, index), None)


def finished(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """`func`, marked so that no later pass schedules it."""
    return func.with_attr("tirx.is_scheduled", True).without_attr("global_symbol")


def on_stack(allocation: tirx.AllocBuffer) -> tirx.AllocBuffer:
    """TVM moves a buffer of 1 KiB or more to the heap, from where LLVM cannot keep it in registers."""
    if allocation.buffer.scope() != "local":
        return allocation
    return tirx.AllocBuffer(
        allocation.buffer, {**allocation.annotations, "disable_lower_builtin": tirx.const(True, "bool")}
    )


def _rebuilt(loop: tirx.For, extent: Expr, body: tirx.Stmt) -> tirx.For:
    return tirx.For(loop.loop_var, loop.min, extent, loop.kind, body, loop.thread_binding, loop.annotations)
