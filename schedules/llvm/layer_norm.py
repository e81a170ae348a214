"""LayerNorm: rows across threads. A row's second and third reading come from the first-level cache."""

import functools
from collections.abc import Callable

from tvm_mrcnn.ops import layer_norm as ops
from tvm_mrcnn.ops.compute import CHANNEL_MULTIPLE, Expr
from tvm_mrcnn.ops.kernel import Kernel
from tvm_mrcnn.ops.layer_norm import LayerNorm
from tvm_mrcnn.schedules.llvm.statements import Statements
from tvm_mrcnn.targets import Target


def build(op: LayerNorm, target: Target) -> Kernel:
    code, at = Statements(target.lanes), ops.Operands(op)
    with code.threads(at.rows) as row:
        sources = [code.let("source", at.source(row, part)) for part in range(op.parts)]

        def total(term: Callable[[Expr, Expr], Expr]) -> Expr:
            """In the same order on every CPU."""
            sums = code.registers("sums", [CHANNEL_MULTIPLE])
            with code.vector(CHANNEL_MULTIPLE) as lane:
                code.store(sums, [lane], 0)
            for source in sources:
                steps = op.stored_channels // CHANNEL_MULTIPLE
                with code.loop(steps, "step") as step, code.vector(CHANNEL_MULTIPLE) as lane:
                    channel = step * CHANNEL_MULTIPLE + lane
                    code.store(sums, [lane], term(channel, at.read(source, channel)) + sums[lane])
            for half in (8, 4, 2):
                halved = code.registers("halved", [half])
                with code.vector(half) as lane:
                    code.store(halved, [lane], sums[lane] + sums[lane + half])
                sums = halved
            return sums[0] + sums[1]

        mean = code.let("mean", at.mean(total(lambda channel, x: x)))
        factor = code.let("factor", at.factor(total(lambda channel, x: at.real(channel, (x - mean) * (x - mean)))))
        for part, source in enumerate(sources):
            with code.across(op.stored_channels) as channel:
                code.emit(at.written(row, part, channel, (at.read(source, channel) - mean) * factor))
    return Kernel(code.function(at.parameters), op.name, functools.partial(ops.pack, op), overwrites=op.overwrites)
