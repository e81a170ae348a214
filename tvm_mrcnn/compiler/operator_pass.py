"""The pass that gives our operators their kernels in a user's own Relax module."""

import json
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm import relax, tirx

from tvm_mrcnn import targets
from tvm_mrcnn.compiler.dispatch import Dispatcher
from tvm_mrcnn.graph.builder import Graph, Tensor, tensor_type
from tvm_mrcnn.ops import arguments, checks, layout, public
from tvm_mrcnn.ops.compute import Expr, size, substituted
from tvm_mrcnn.ops.kernel import Kernel
from tvm_mrcnn.ops.packing import Packing, repacked
from tvm_mrcnn.schedules import pass_context

_USUAL_ROWS = 4096  # what knobs are chosen for where a size is symbolic
_OPAQUE = 8  # Relax's pattern for a function that fuses with nothing


@tvm.transform.module_pass(opt_level=0, name="tvm_mrcnn.ScheduleOperators")
class ScheduleOperators:
    """Replaces each call of one of the three computes in `tvm_mrcnn.ops` by scheduled kernels.

    `target` is what `compile --target` takes, or a TVM target. The attribute `target` is the TVM target to compile for.
    """

    def __init__(self, target: Any = "llvm") -> None:
        self._target = targets.resolve(str(target))
        self.target = self._target.tvm

    def context(self) -> tvm.transform.PassContext:
        """The options to compile the module under. Without them the kernels are right, but slower."""
        return pass_context(self._target)

    def transform_module(self, module: tvm.IRModule, _: tvm.transform.PassContext) -> tvm.IRModule:
        rewriter = _Rewriter(module, Dispatcher(self._target))
        for name, function in module.functions_items():
            if isinstance(function, relax.Function):
                rewriter.builder_.update_func(name, rewriter.visit_expr(function))
        rewritten = rewriter.builder_.get()
        for name in rewriter.replaced:
            del rewritten[name]
        return rewritten


@relax.expr_functor.mutator
class _Rewriter(relax.PyExprMutator):
    def __init__(self, module: tvm.IRModule, kernels: Dispatcher) -> None:
        super().__init__(module)
        self._module, self._kernels = module, kernels
        self.replaced: set[str] = set()

    def visit_call_(self, call: relax.Call) -> Any:
        call = self.visit_expr_post_order(call)
        if not call.op.same_as(tvm.ir.Op.get("relax.call_tir")):
            return call
        name = call.args[0].name_hint
        if (found := _read_notes(name, self._module[name])) is None:
            return call
        self.replaced.add(name)
        operator, positions = found
        given = {argument: call.args[1].fields[position] for argument, position in positions.items()}
        emitter = _Emitter(self._kernels, self.builder_)
        result = emitter.conv(given, operator["conv"]) if "conv" in operator else emitter.pool(given, operator["pool"])
        return self.builder_.match_cast(result, call.ty)


def _read_notes(name: str, func: tirx.PrimFunc) -> tuple[dict[str, Any], dict[str, int]] | None:
    """The operator that is all of `func`, and the position of each of its arguments."""
    blocks: list[Any] = []
    tvm_ffi.structural_walk(func.body, (tvm.s_tir.SBlock, blocks.append))
    results = [block for block in blocks if public.OPERATOR in block.annotations]
    if not results:
        return None

    def position(region: Any) -> int | None:
        return next((index for index, param in enumerate(func.params) if param.same_as(region.source)), None)

    copies = [block for block in blocks if public.ARGUMENT in block.annotations]
    positions = {str(block.annotations[public.ARGUMENT]): position(block.reads[0]) for block in copies}
    written = {position(region) for block in blocks for region in block.writes} - {None}
    if len(results) > 1 or None in positions.values() or written != {position(results[0].writes[0])}:
        warnings.warn(
            f"{name} holds a tvm_mrcnn operator among other computes, so it stays unscheduled. "
            "Give the operator an emit_te of its own.",
            stacklevel=1,
        )
        return None
    known = {argument: index for argument, index in positions.items() if index is not None}
    return json.loads(str(results[0].annotations[public.OPERATOR])), known


class _Emitter(Graph):
    """Emits one operator: its arguments turned into matrices, its kernel, and the result turned back."""

    def __init__(self, kernels: Dispatcher, builder: relax.BlockBuilder) -> None:
        super().__init__(kernels)
        self._builder = builder

    def conv(self, given: Mapping[str, Tensor], settings: list[Any]) -> Tensor:
        names = ("input", "offset", "mask", "weight", "bias")
        op = arguments.deformable_conv(*(_shape(given[name]) if name in given else None for name in names), *settings)
        images, _, *extent = _shape(given["input"])
        height, width = op.window.output_size(*extent)
        rows = images * height * width
        kernel = self._backend.kernel(op, rows if isinstance(rows, int) else _USUAL_ROWS)

        parts = [given[name] for name in ("offset", "mask") if name in given]
        parts = [self._with_shape(part, images, _shape(part)[1], height, width) for part in parts]
        offsets = self.compute(layout.to_rows, *parts)
        weight = self.compute(repacked, given["weight"], op=Packing(op, int(kernel.func.params[2].shape[-1])))
        bias = self.compute(layout.padded, given.get("bias", relax.const(np.zeros(op.outputs, np.float32))))
        inputs = [self.compute(layout.to_rows, given["input"]), offsets, weight, bias, images, *extent]
        result = self._emit(kernel, kernel.name, inputs, tensor_type((rows, op.stored_outputs)))
        return self.compute(layout.to_maps, result, images, height, width, channels=op.outputs)

    def pool(self, given: Mapping[str, Tensor], fields: dict[str, Any]) -> Tensor:
        op, (images, _, *extent) = public.pool_of(fields), _shape(given["input"])
        boxes = [given[name] for image in range(len(given)) if (name := f"boxes{image}") in given]
        rois = self.compute(layout.roi_table, *boxes) if boxes else given["rois"]
        count = _shape(rois)[0]
        inputs = [self.compute(layout.to_rows, given["input"]), rois]
        if "offset" in given:
            offset = self._with_shape(given["offset"], count, 2, *op.size)
            inputs.append(self.compute(layout.offset_rows, offset, size=op.size))
        wrong = self.counted_size("wrong_indices", self.compute(checks.wrong_indices, rois, images), 0, None)
        kernel, result = _refusing(self._backend.kernel(op, _USUAL_ROWS)), (count * op.bins, op.stored_channels)
        rows = self._emit(kernel, kernel.name, [*inputs, images, *extent, wrong], tensor_type(result))
        return self.compute(layout.to_maps, rows, count, *op.size, channels=op.channels)

    def _with_shape(self, tensor: Tensor, *shape: Expr) -> Tensor:
        return self._builder.match_cast(tensor, tensor_type(shape))

    def _emit(self, kernel: Kernel, *call: Any) -> Tensor:  # type: ignore[override]
        """TVM's stock passes expect a function's body to be a block, and must not fuse this one."""
        root = tvm.s_tir.SBlockRealize([], True, tvm.s_tir.SBlock([], [], [], "root", kernel.func.body))
        return super()._emit(Kernel(kernel.func.with_body(root).with_attr("op_pattern", _OPAQUE), kernel.name), *call)


def _refusing(kernel: Kernel) -> Kernel:
    """With one more size, the number of wrong batch indices, which the host checks before the kernel starts."""
    func, wrong = kernel.func, size("wrong")
    params = [*func.params[:-1], wrong, func.params[-1]]
    body = tirx.stmt_seq(checks.refusal(wrong, checks.WRONG_INDEX), func.body)
    return Kernel(tirx.PrimFunc(params, body, func.ret_type, func.attrs), kernel.name)


def _shape(tensor: Tensor) -> list[Expr]:
    sides = [substituted(side, {}) for side in tensor.ty.shape.values]
    return [side.value if isinstance(side, tirx.IntImm) else side for side in sides]
