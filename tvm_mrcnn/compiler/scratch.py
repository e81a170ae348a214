"""Turns the global memory that a GPU kernel allocates for itself into arguments.

TVM takes such memory from a pool that moves it as it grows, and a CUDA graph would keep the old address.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import tvm_ffi
from tvm import relax, tirx

from tvm_mrcnn.graph.builder import tensor_type
from tvm_mrcnn.ops.compute import Expr, i64, size, substituted


class Lifted(NamedTuple):
    func: tirx.PrimFunc  # takes a vector for each scratch array, and then `params`
    params: list[tirx.Var]
    arrays: list[tuple[Expr, str]]  # length, in the sizes of `params`, and type

    def types(self, arguments: Sequence[Any]) -> list[relax.TensorType]:
        """Of the scratch vectors, for a call with these inputs and outputs."""
        pairs: list[tuple[Expr, Expr]] = []
        for param, argument in zip(self.params, arguments, strict=True):
            is_tensor = tirx.is_buffer_var(param)
            pairs += zip(param.shape, argument.ty.shape.values, strict=True) if is_tensor else [(param, argument)]
        actual = {formal: value for formal, value in pairs if isinstance(formal, tirx.Var)}
        return [tensor_type([substituted(length, actual)], dtype) for length, dtype in self.arrays]


def lifted(func: tirx.PrimFunc) -> Lifted:
    """`func` comes from `schedules.code`, which declares such arrays among the host's statements."""
    statements = list(func.body.seq) if isinstance(func.body, tirx.SeqStmt) else [func.body]
    named: dict[tirx.Var, Expr] = {}
    vectors: list[tirx.Buffer] = []
    arrays = []

    def spelled_out(value: Expr) -> Expr:
        return tvm_ffi.structural_map(value, (tirx.Var, lambda variable: named.get(variable, variable)))

    for index, statement in enumerate(statements):
        if isinstance(statement, tirx.Bind):  # of `Code.on_host`: the intrinsic is a maximum
            named[statement.var] = tirx.max(*map(spelled_out, list(statement.value.args)[-2:]))
        elif _is_scratch(statement):
            buffer, name = statement.buffer, f"scratch{len(vectors)}"
            vectors.append(tirx.decl_buffer([size(f"{name}_length")], buffer.dtype, name, layout=None))
            arrays.append((spelled_out(math.prod(map(i64, buffer.shape), start=i64(1))), str(buffer.dtype)))
            statements[index] = tirx.DeclBuffer(buffer, data=vectors[-1].data)
    if not vectors:
        return Lifted(func, list(func.params), [])
    changed = tirx.PrimFunc([*vectors, *func.params], tirx.SeqStmt(statements), func.ret_type, func.attrs)
    return Lifted(changed, list(func.params), arrays)


def _is_scratch(statement: tirx.Stmt) -> bool:
    return isinstance(statement, tirx.AllocBuffer) and statement.buffer.scope() == "global"
