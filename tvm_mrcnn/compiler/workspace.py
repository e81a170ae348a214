"""Placing a function's intermediate tensors in one workspace that its caller keeps.

The VM's own allocators do not suit changing sizes: the pooled one keeps every size that it has seen, and the naive
one pays for fresh pages on every picture. Here tensors that are never alive together share a slot, a slot is as large
as its largest tensor, and the offsets follow from the inputs' shapes at run time.
"""

import functools
import math
from dataclasses import dataclass, field

import numpy as np
import tvm
import tvm_ffi
from tvm import relax, tirx

from tvm_mrcnn.artifact import ALIGNMENT
from tvm_mrcnn.graph.builder import OVERWRITES, Sizes, define_sizes
from tvm_mrcnn.ops.compute import Expr, i64, round_up, size, substituted


@dataclass
class _Slot:
    sizes: list[Expr] = field(default_factory=list)
    usual: int = 0
    busy_until: int = -1


def plan_workspace(module: tvm.IRModule, inputs: int, sizes: Sizes) -> tvm.IRModule:
    """Give `main` a workspace after its first `inputs` parameters, and add the function `workspace_size`."""
    main = module["main"]
    bindings = [binding for block in main.body.blocks for binding in block.bindings]
    slots, slot_of = _assign_slots(module, bindings, main.body.body, sizes)
    workspace = relax.Var("workspace", relax.TensorType([size("workspace_bytes")], "uint8"))
    builder = relax.BlockBuilder(module)
    prelude = 2 * len(sizes.derived)  # the bindings that define them, which come first

    def emit_offsets() -> list[Expr]:
        for binding in bindings[:prelude]:
            builder.emit_normalized(binding)
        lengths = [size(f"slot{index}") for index in range(len(slots))]
        largest = [round_up(functools.reduce(tirx.max, slot.sizes), ALIGNMENT) for slot in slots]
        define_sizes(builder, dict(zip(lengths, largest, strict=True)))
        starts = {size(f"offset{index}"): sum(lengths[:index], i64(0)) for index in range(len(slots) + 1)}
        define_sizes(builder, starts)
        return list(starts)

    with builder.function("workspace_size", main.params[:inputs]):
        builder.emit_func_output(builder.emit(relax.ShapeExpr(emit_offsets()[-1:])))

    parameters = [*main.params[:inputs], workspace, *main.params[inputs:]]
    with builder.function("planned", parameters, pure=False, private=True):
        offsets = emit_offsets()
        for binding in bindings[prelude:]:
            if binding.var in slot_of:
                tensor = binding.var.ty
                view = relax.op.memory.view(workspace, tensor.shape, str(tensor.dtype), offsets[slot_of[binding.var]])
                view = builder.normalize(relax.op.memory.ensure_zero_offset(builder.emit(view)))
                builder.emit_normalized(relax.VarBinding(binding.var, view))
                callee, arguments = binding.value.args
                builder.emit(relax.Call(callee, [*arguments.fields, binding.var]))
            else:
                builder.emit_normalized(binding)
        builder.emit_func_output(main.body.body)

    planned = builder.get()
    planned["main"] = planned["planned"].with_attr("global_symbol", "main")
    planned["workspace_size"] = relax.utils.copy_with_new_vars(planned["workspace_size"])
    del planned["planned"]
    return planned


def _variables(node: tvm.ir.Expr) -> list[tvm.ir.Var]:
    """The variables that a flat expression uses."""
    if isinstance(node, relax.Var):
        return [node]
    if isinstance(node, relax.TupleGetItem):
        return _variables(node.tuple_value)
    parts = node.args if isinstance(node, relax.Call) else node.fields if isinstance(node, relax.Tuple) else []
    return [variable for part in parts for variable in _variables(part)]


def _most_bytes(binding: relax.Binding, sizes: Sizes) -> Expr | None:
    """The largest that a kernel's one output can be, from the inputs' shapes alone; None if that is not known."""
    call, tensor = binding.value, binding.var.ty
    is_kernel = isinstance(call, relax.Call) and call.op == tvm.ir.Op.get("relax.call_tir")
    if not is_kernel or not isinstance(tensor, relax.TensorType):
        return None
    length = math.prod(tensor.shape.values, start=i64(np.dtype(str(tensor.dtype)).itemsize))
    for count, bound in reversed(sizes.bounds.items()):  # a bound can name earlier counts
        if bound is not None:
            length = substituted(length, {count: bound})
    used: set[tirx.Var] = set()
    tvm_ffi.structural_walk(length, (tirx.Var, used.add))
    return None if used & sizes.bounds.keys() else length


def _assign_slots(
    module: tvm.IRModule, bindings: list[relax.Binding], result: relax.Expr, sizes: Sizes
) -> tuple[list[_Slot], dict[relax.Var, int]]:
    last_use = {variable: at for at, binding in enumerate(bindings) for variable in _variables(binding.value)}
    tuples = [binding.value for binding in bindings if isinstance(binding.value, relax.Tuple)]
    calls = [binding.value for binding in bindings if isinstance(binding.value, relax.Call)]
    views = [call for call in calls if call.op == tvm.ir.Op.get("relax.memory.view")]
    escaping = {variable for value in [result, *tuples, *views] for variable in _variables(value)}
    slots: list[_Slot] = []
    slot_of: dict[relax.Var, int] = {}
    for at, binding in enumerate(bindings):
        length = None if binding.var in escaping else _most_bytes(binding, sizes)
        if length is None:
            continue
        usual, spent = sizes.estimate(length), _overwritten(module, binding.value)
        in_place = spent in slot_of and last_use[spent] == at
        index = slot_of[spent] if in_place else _best_slot(slots, at, usual)
        slot, slot_of[binding.var] = slots[index], index
        slot.usual, slot.busy_until = max(slot.usual, usual), last_use.get(binding.var, at)
        if not any(tvm_ffi.structural_equal(length, known) for known in slot.sizes):
            slot.sizes.append(length)
    return slots, slot_of


def _overwritten(module: tvm.IRModule, call: relax.Call) -> relax.Var | None:
    callee, arguments = call.args
    position = module[callee].attrs.get(OVERWRITES)
    if position is None:
        return None
    tensor = arguments.fields[int(position)]
    return tensor if sum(tensor.same_as(other) for other in arguments.fields) == 1 else None


def _best_slot(slots: list[_Slot], at: int, usual: int) -> int:
    """The free slot nearest in size, or a new one. A small tensor does not tie up a far larger slot."""
    free = [index for index, slot in enumerate(slots) if slot.busy_until < at and slot.usual <= 4 * usual + 4096]
    if not free:
        slots.append(_Slot())
        return len(slots) - 1
    return min(free, key=lambda index: (slots[index].usual < usual, abs(slots[index].usual - usual)))
