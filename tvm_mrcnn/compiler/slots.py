"""Which of a function's tensors share memory: those that are never alive together."""

import math
from dataclasses import dataclass, field

import numpy as np
import tvm
import tvm_ffi
from tvm import relax, tirx

from tvm_mrcnn.graph.builder import OVERWRITES, Sizes
from tvm_mrcnn.ops.compute import Expr, i64, substituted

Output = tuple[relax.Var, int]  # a kernel call, and the position of one of its outputs


@dataclass
class Slot:
    sizes: list[Expr] = field(default_factory=list)
    usual: int = 0
    busy_until: int = -1


class Lifetimes:
    def __init__(self, bindings: list[relax.Binding], result: relax.Expr) -> None:
        self.memory: dict[relax.Var, list[Output]] = {}  # in which a tensor, a view of one, or a tuple lies
        self.last_use: dict[Output, int] = {}
        for at, binding in enumerate(bindings):
            value, used = binding.value, self._used(binding.value)
            if is_kernel(value):
                self.memory[binding.var] = [(binding.var, index) for index in range(len(output_types(binding)))]
            elif isinstance(value, relax.Tuple | relax.TupleGetItem) or _calls(value, "relax.memory.view"):
                self.memory[binding.var] = used
            self.last_use |= dict.fromkeys([*used, *self.memory.get(binding.var, ())], at)
        self.returned = set(self._used(result))
        self.last_use |= dict.fromkeys(self.returned, len(bindings))

    def _used(self, node: tvm.ir.Expr) -> list[Output]:
        if isinstance(node, relax.Var):
            return self.memory.get(node, [])
        if isinstance(node, relax.TupleGetItem):
            return [self._used(node.tuple_value)[node.index]]
        parts = node.args if isinstance(node, relax.Call) else node.fields if isinstance(node, relax.Tuple) else []
        return [output for part in parts for output in self._used(part)]


def is_kernel(value: relax.Expr) -> bool:
    return _calls(value, "relax.call_tir")


def _calls(value: relax.Expr, operator: str) -> bool:
    return isinstance(value, relax.Call) and value.op == tvm.ir.Op.get(operator)


def output_types(binding: relax.Binding) -> list[relax.TensorType]:
    kind = binding.var.ty
    return [kind] if isinstance(kind, relax.TensorType) else list(kind.fields)


def byte_size(tensor: relax.TensorType) -> Expr:
    return math.prod(tensor.shape.values, start=i64(np.dtype(str(tensor.dtype)).itemsize))


def assign(
    module: tvm.IRModule, bindings: list[relax.Binding], lifetimes: Lifetimes, sizes: Sizes
) -> tuple[list[Slot], dict[Output, int]]:
    """Results get no slot, and nor does a tensor whose size has no bound."""
    slots: list[Slot] = []
    slot_of: dict[Output, int] = {}
    for at, binding in enumerate(bindings):
        for position, tensor in enumerate(output_types(binding) if is_kernel(binding.value) else ()):
            output = binding.var, position
            if output in lifetimes.returned or (length := _most_bytes(tensor, sizes)) is None:
                continue
            usual, spent = sizes.estimate(length), _overwritten(module, binding.value, lifetimes)
            if spent is not None and spent in slot_of and lifetimes.last_use[spent] == at and position == 0:
                slot_of[output] = slot_of[spent]
            else:
                slot_of[output] = _best_slot(slots, at, usual)
            slot = slots[slot_of[output]]
            slot.usual, slot.busy_until = max(slot.usual, usual), lifetimes.last_use[output]
            if not any(tvm_ffi.structural_equal(length, known) for known in slot.sizes):
                slot.sizes.append(length)
    return slots, slot_of


def _most_bytes(tensor: relax.TensorType, sizes: Sizes) -> Expr | None:
    """The largest that it can be, from the inputs' shapes alone; None if that is not known."""
    length = byte_size(tensor)
    for count, bound in reversed(sizes.bounds.items()):  # a bound can name earlier counts
        if bound is not None:
            length = substituted(length, {count: bound})
    used: set[tirx.Var] = set()
    tvm_ffi.structural_walk(length, (tirx.Var, used.add))
    return None if used & sizes.bounds.keys() else length


def _overwritten(module: tvm.IRModule, call: relax.Call, lifetimes: Lifetimes) -> Output | None:
    callee, arguments = call.args
    position = module[callee].attrs.get(OVERWRITES)
    if position is None:
        return None
    memory = [lifetimes.memory.get(tensor, []) if isinstance(tensor, relax.Var) else [] for tensor in arguments.fields]
    spent = set(memory[int(position)])
    return next(iter(spent)) if sum(not spent.isdisjoint(other) for other in memory) == 1 else None


def _best_slot(slots: list[Slot], at: int, usual: int) -> int:
    """The free slot nearest in size, or a new one. A small tensor does not tie up a far larger slot."""
    free = [index for index, slot in enumerate(slots) if slot.busy_until < at and slot.usual <= 4 * usual + 4096]
    if not free:
        slots.append(Slot())
        return len(slots) - 1
    return min(free, key=lambda index: (slots[index].usual < usual, abs(slots[index].usual - usual)))
