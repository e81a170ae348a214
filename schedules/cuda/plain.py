"""The schedule for computes that need no template of their own: a thread per element of each stage.

Stages that do not depend on each other share a launch, in which each has its own run of blocks.
"""

import functools
import itertools
import math
from collections.abc import Sequence

from tvm import tirx

from tvm_mrcnn.ops.compute import Compute, Expr, ceil_div, i64
from tvm_mrcnn.schedules.code import WARP, load
from tvm_mrcnn.schedules.cuda.stages import Stages
from tvm_mrcnn.targets import Target

_THREADS = 256


def build(compute: Compute, target: Target) -> tirx.PrimFunc:
    stages = Stages(compute, narrow=False)
    code = stages.code
    for names in _waves(stages):
        memory = {name: _memory(stages, name) for name in names}
        counts = [code.on_host("count", math.prod(stages.shape(n)) * _team(stages, n), "int64") for n in names]
        ends = [code.on_host("end", end) for end in itertools.accumulate(ceil_div(n, _THREADS) for n in counts)]
        with code.launch(ends[-1], _THREADS) as (block, thread):
            for name, count, first in zip(names, counts, [0, *ends], strict=False):
                index = i64(block - first) * _THREADS + i64(thread)
                with code.when(tirx.all(block >= first, index < count)):
                    _element(stages, name, memory[name], code.let("index", index))
        stages.held |= {name: functools.partial(load, memory[name]) for name in names}
    return stages.function()


def _waves(stages: Stages) -> list[list[str]]:
    """The stages, in groups that read only earlier groups."""
    depths: dict[str, int] = {}
    for name, tensor in stages.tensors.items():
        depths[name] = 1 + max((depths.get(source.name, -1) for source in tensor.op.input_tensors), default=-1)
    return [[name for name in depths if depths[name] == depth] for depth in range(max(depths.values()) + 1)]


def _memory(stages: Stages, name: str) -> tirx.Buffer:
    if name == stages.compute.result.name:
        return stages.output
    return stages.code.array(name, stages.shape(name), str(stages.tensors[name].dtype), "global")


def _team(stages: Stages, name: str) -> int:
    """A list of long sums gets a warp for each. Sums in float64 are there to match a source bit for bit, in order."""
    tensor = stages.tensors[name]
    return WARP if len(tensor.op.reduce_axis) == len(tensor.shape) == 1 and str(tensor.dtype) != "float64" else 1


def _element(stages: Stages, name: str, memory: tirx.Buffer, thread: Expr) -> None:
    code, team = stages.code, _team(stages, name)
    *index, member = code.split(thread, [*stages.shape(name), team])
    if len(stages.tensors[name].op.reduce_axis):
        total = _warp_total(stages, name, index, member) if team > 1 else stages.total(name, index)
        with code.when(member == 0):
            code.store(memory, index, total)
    elif name == stages.compute.result.name:
        stages.write(index)
    else:
        code.store(memory, index, stages.element(name, *index))


def _warp_total(stages: Stages, name: str, index: Sequence[Expr], member: Expr) -> Expr:
    code, (axis,) = stages.code, stages.body(name).axis
    total = code.variable("total", stages.identity(name))
    with code.strided(member, stages.size(axis.dom.extent), WARP) as step:
        stages.add_term(name, total, index, [step])
    return code.team_sum(code.settled(total), WARP, functools.partial(stages.combined, name))
