"""Placing a function's intermediate tensors in one workspace that its caller keeps.

The VM's own allocators do not suit changing sizes: the pooled one keeps every size that it has seen, and the naive
one pays for fresh pages on every image. Here tensors that are never alive together share a slot, a slot is as large
as its largest tensor, and the offsets follow from the inputs' shapes at run time.

For a CPU, the VM allocates what has no slot. For a GPU, where that is slow, such tensors lie one after the other
beyond the slots, so the results come in one copy; and the calls before the first count form a function of their own,
`prologue`, which can be replayed as a CUDA graph.
"""

import functools

import tvm
from tvm import relax, tirx

from tvm_mrcnn.artifact import ALIGNMENT
from tvm_mrcnn.compiler import scratch, slots
from tvm_mrcnn.graph.builder import Sizes, Tensor, define_sizes
from tvm_mrcnn.ops.compute import Expr, i64, round_up, size


def plan_workspace(module: tvm.IRModule, inputs: int, sizes: Sizes, on_gpu: bool) -> tvm.IRModule:
    """Give `main` a workspace after its first `inputs` parameters, and add the function `workspace_size`."""
    main, plan = module["main"], _Plan(module, sizes, on_gpu)
    builder, everything = plan.builder, len(plan.bindings)
    first_count = next((at for at, binding in enumerate(plan.bindings) if _reads_count(binding)), everything)
    parameters = [*main.params[:inputs], plan.workspace, *main.params[inputs:]]

    with builder.function("workspace_size", main.params[:inputs]):
        builder.emit_func_output(builder.emit(relax.ShapeExpr(plan.emit_offsets()[-1:])))
    with builder.function("planned", parameters, pure=False, private=True):
        plan.emit(first_count if on_gpu else 0, everything)
        builder.emit_func_output(main.body.body)
    if on_gpu:
        with builder.function("prologue", parameters, pure=False):
            plan.emit(0, first_count)
            builder.emit_func_output(relax.Tuple([]))

    planned = builder.get()
    planned["main"] = planned["planned"].with_attr("global_symbol", "main")
    for name in ("workspace_size", *["prologue"] * on_gpu):
        planned[name] = relax.utils.copy_with_new_vars(planned[name])
    del planned["planned"]
    return planned


def _reads_count(binding: relax.Binding) -> bool:
    callee = binding.value.args[0] if isinstance(binding.value, relax.Call) else None
    return isinstance(callee, relax.ExternFunc) and callee.global_symbol == "vm.builtin.tensor_to_shape"


class _Plan:
    def __init__(self, module: tvm.IRModule, sizes: Sizes, on_gpu: bool) -> None:
        body = module["main"].body
        self.bindings = [binding for block in body.blocks for binding in block.bindings]
        self.builder = relax.BlockBuilder(None if on_gpu else module)
        self.workspace = relax.Var("workspace", relax.TensorType([size("workspace_bytes")], "uint8"))
        self._lifetimes = slots.Lifetimes(self.bindings, body.body)
        self._slots, self._slot_of = slots.assign(module, self.bindings, self._lifetimes, sizes)
        self._prelude = 2 * len(sizes.derived)  # the bindings that define them, which come first
        self._on_gpu = on_gpu
        self._lifted: dict[str, tuple[relax.GlobalVar, scratch.Lifted]] = {}
        for callee, func in module.functions_items() if on_gpu else ():
            if isinstance(func, tirx.PrimFunc):
                kernel = scratch.lifted(func)
                self._lifted[callee.name_hint] = self.builder.add_func(kernel.func, callee.name_hint), kernel

    def emit_offsets(self) -> list[Expr]:
        """Of each slot, and of their end."""
        for binding in self.bindings[: self._prelude]:
            self.builder.emit_normalized(binding)
        lengths = [size(f"slot{index}") for index in range(len(self._slots))]
        largest = [round_up(functools.reduce(tirx.max, slot.sizes), ALIGNMENT) for slot in self._slots]
        define_sizes(self.builder, dict(zip(lengths, largest, strict=True)))
        starts = {size(f"offset{index}"): sum(lengths[:index], i64(0)) for index in range(len(lengths) + 1)}
        define_sizes(self.builder, starts)
        return list(starts)

    def emit(self, start: int, stop: int) -> None:
        """The bindings up to `stop`. The kernels before `start` have run, and their outputs are in the workspace."""
        *offsets, end = self.emit_offsets()
        for at, binding in [*enumerate(self.bindings)][self._prelude : stop]:
            memory = self._lifetimes.memory.get(binding.var, [])
            alive = not memory or any(self._lifetimes.last_use[output] >= start for output in memory)
            if not slots.is_kernel(binding.value) or not (self._on_gpu or self._slot_of.keys() >= set(memory)):
                if alive:
                    self.builder.emit_normalized(binding)
                continue
            outputs = []
            for output, tensor in zip(memory, slots.output_types(binding), strict=True):
                if output in self._slot_of:
                    offset = offsets[self._slot_of[output]]
                else:
                    offset, end = end, self._after(end, tensor)
                outputs += [self._view(tensor, offset)] if alive else []
            if at >= start:
                self._call(binding.value, outputs, end)
            if alive:
                value = outputs[0] if isinstance(binding.var.ty, relax.TensorType) else relax.Tuple(outputs)
                self.builder.emit_normalized(relax.VarBinding(binding.var, self.builder.normalize(value)))

    def _call(self, call: relax.Call, outputs: list[Tensor], free: Expr) -> None:
        """The kernel's scratch arrays lie from `free` on."""
        callee, arguments = call.args[0], [*call.args[1].fields, *outputs]
        callee, kernel = self._lifted.get(callee.name_hint, (callee, None))
        arrays = kernel.types(arguments) if kernel else []
        offsets = [free]
        for tensor in arrays[:-1]:
            offsets.append(self._after(offsets[-1], tensor))
        self.builder.emit(relax.Call(callee, [*map(self._view, arrays, offsets), *arguments]))

    def _after(self, offset: Expr, tensor: relax.TensorType) -> Expr:
        end = size("end")
        define_sizes(self.builder, {end: offset + round_up(slots.byte_size(tensor), ALIGNMENT)})
        return end

    def _view(self, tensor: relax.TensorType, offset: Expr) -> Tensor:
        view = self.builder.emit(relax.op.memory.view(self.workspace, tensor.shape, str(tensor.dtype), offset))
        return self.builder.emit(relax.op.memory.ensure_zero_offset(view))
