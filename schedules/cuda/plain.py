"""The schedule for computes that need no template of their own: a launch per stage, a thread per element."""

import functools
import math
from collections.abc import Sequence

from tvm import tirx

from tvm_mrcnn.ops.compute import Compute, Expr
from tvm_mrcnn.schedules.cuda.code import WARP, load
from tvm_mrcnn.schedules.cuda.stages import Stages
from tvm_mrcnn.targets import Target


def build(compute: Compute, target: Target) -> tirx.PrimFunc:
    stages = Stages(compute, narrow=False)
    code = stages.code
    for name, tensor in stages.tensors.items():
        shape, last = stages.shape(name), name == compute.result.name
        memory = stages.output if last else code.array(name, shape, str(tensor.dtype), "global")
        reduces = len(tensor.op.reduce_axis) > 0
        # A list of long sums gets a warp for each. Sums in float64 are there to match a source bit for bit, in order.
        team = WARP if len(tensor.op.reduce_axis) == len(shape) == 1 and str(tensor.dtype) != "float64" else 1
        with code.each(math.prod(shape) * team) as thread:
            *index, member = code.split(thread, [*shape, team])
            if reduces:
                total = _warp_total(stages, name, index, member) if team > 1 else stages.total(name, index)
                with code.when(member == 0):
                    code.store(memory, index, total)
            elif last:
                stages.write(index)
            else:
                code.store(memory, index, stages.element(name, *index))
        stages.held[name] = functools.partial(load, memory)
    return stages.function()


def _warp_total(stages: Stages, name: str, index: Sequence[Expr], member: Expr) -> Expr:
    code, (axis,) = stages.code, stages.body(name).axis
    total = code.variable("total", stages.identity(name))
    with code.strided(member, stages.size(axis.dom.extent), WARP) as step:
        stages.add_term(name, total, index, [step])
    return code.team_sum(code.settled(total), WARP, functools.partial(stages.combined, name))
