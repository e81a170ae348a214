"""LayerNorm: a warp per row, which it keeps in registers, with neighbouring threads on neighbouring channels."""

import functools
from collections.abc import Iterator

from tvm import tirx

from tvm_mrcnn.ops import layer_norm as ops
from tvm_mrcnn.ops.compute import Expr, ceil_div, f32, i64
from tvm_mrcnn.ops.kernel import Kernel
from tvm_mrcnn.ops.layer_norm import LayerNorm
from tvm_mrcnn.schedules.code import WARP, Code

_ROWS = 4  # of a block


def build(op: LayerNorm) -> Kernel:
    code, at, steps = Code(), ops.Operands(op), ceil_div(op.stored_channels, WARP)
    with code.launch(ceil_div(at.rows, _ROWS), _ROWS * WARP) as (block, thread):
        warp, lane = code.split(thread, [_ROWS, WARP])
        row = code.let("row", i64(block) * _ROWS + i64(warp))
        values, shared = (
            code.array("values", [op.parts, steps], "float32"),
            code.array("sums", [2, _ROWS], "float32", "shared"),
        )

        def own() -> Iterator[tuple[int, Expr, Expr]]:
            """The part, step and channel of each value of this thread's."""
            for part in range(op.parts):
                with code.loop(steps, "step", unroll=True) as step:
                    channel = step * WARP + lane
                    with code.when(tirx.all(row < at.rows, channel < op.stored_channels)):
                        yield part, step, channel

        def of_warp(which: int, value: Expr) -> Expr:
            total = code.team_sum(value, WARP)
            with code.when(lane == 0):
                code.store(shared, [which, warp], total)
            code.barrier()
            return shared[which, warp]

        sources = [code.let("source", at.source(row, part)) for part in range(op.parts)]
        total, squares = code.variable("total", f32(0)), code.variable("squares", f32(0))
        for part, step, channel in own():
            code.store(values, [part, step], at.read(sources[part], channel))
            code.store(total, 0, total[0] + values[part, step])
        mean = code.let("mean", at.mean(of_warp(0, total[0])))
        for part, step, channel in own():
            code.store(values, [part, step], at.real(channel, values[part, step] - mean))
            code.store(squares, 0, squares[0] + values[part, step] * values[part, step])
        factor = code.let("factor", at.factor(of_warp(1, squares[0])))
        for part, step, channel in own():
            code.emit(at.written(row, part, channel, values[part, step] * factor))
    return Kernel(code.function(at.parameters), op.name, functools.partial(ops.pack, op), overwrites=op.overwrites)
