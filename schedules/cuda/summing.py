"""A block's sum of convolutions, by the product that its type, its knobs and the architecture call for."""

from collections.abc import Callable, Sequence

from tvm import tirx

from tvm_mrcnn.ops.compute import Expr
from tvm_mrcnn.ops.conv import Conv
from tvm_mrcnn.schedules.code import MOST_SHARED_BYTES, Code, most_dynamic_bytes
from tvm_mrcnn.schedules.cuda import instructions as ptx
from tvm_mrcnn.schedules.cuda.matmul import multiply
from tvm_mrcnn.schedules.cuda.operands import Operands, PipelinedOperands, Terms
from tvm_mrcnn.schedules.cuda.pipeline import PipelinedProduct
from tvm_mrcnn.schedules.cuda.products import SIDE, FmaProduct, Prepare, StripProduct, Tile, WmmaProduct
from tvm_mrcnn.targets import Target


def block_size(op: Conv, knobs: Tile, target: Target) -> int:
    if knobs.stages > 1 and not can_pipeline(op, target):
        raise ValueError(f"several stages need float16 and sm_{ptx.ASYNC_COPIES}")
    if knobs.stages == 1 and knobs.slices > 1:
        raise ValueError("slices need several stages")
    return (PipelinedProduct if knobs.stages > 1 else WmmaProduct if op.dtype == "float16" else FmaProduct).threads(
        knobs
    )


def sum_up(sums: Sequence[Terms], knobs: Tile, target: Target, thread: Expr, prepare: Prepare) -> None:
    """Add up the terms of one or more convolutions in a block's tile, and hand out the sums."""
    code = sums[0].stages.code
    if sums[0].op.dtype == "float16":
        on_tensor_cores(sums, knobs, target, thread, dynamic_memory(code, knobs, target), lambda p: p.finish(prepare))
        return
    _check_room(knobs, FmaProduct.operand_bytes(knobs), MOST_SHARED_BYTES)
    product = FmaProduct(code, knobs, thread)
    _step_by_step(sums, knobs, thread, product)
    product.finish(lambda *vector: prepare(*vector)())


def dynamic_memory(code: Code, knobs: Tile, target: Target, after_strips: int = 0) -> tirx.Buffer:
    """A launch asks for the same on every architecture."""
    needs = [StripProduct.strip_bytes(knobs) + after_strips]
    for kind, tile in _products(knobs, target):
        needs += [kind.operand_bytes(tile), kind.strip_bytes(tile)]
    _check_room(knobs, max(needs), most_dynamic_bytes(target.gpu_architectures))
    return code.array("memory", [max(needs) // 2], "float16", "shared.dyn")


def on_tensor_cores(
    sums: Sequence[Terms],
    knobs: Tile,
    target: Target,
    thread: Expr,
    memory: tirx.Buffer,
    finish: Callable[[StripProduct], None],
) -> None:
    """A build for old and new architectures has both products in its source, and each one's code keeps its own."""
    code, products = sums[0].stages.code, _products(knobs, target)
    branches = [code.when(ptx.has_async_copies()), code.otherwise()] if len(products) > 1 else [code.when(True)]
    for branch, (kind, tile) in zip(branches, products, strict=True):
        with branch:
            product = kind(code, tile, thread, memory)
            if isinstance(product, PipelinedProduct):
                _pipelined(sums, tile, thread, product)
            else:
                _step_by_step(sums, tile, thread, product)
            finish(product)


def can_pipeline(op: Conv, target: Target) -> bool:
    return op.dtype == "float16" and max(target.gpu_architectures) >= ptx.ASYNC_COPIES


def _products(knobs: Tile, target: Target) -> list[tuple[type[PipelinedProduct | WmmaProduct], Tile]]:
    """`wmma` stands in with the same weights, blocks and threads. In place of slices it has smaller parts."""
    if knobs.stages == 1:
        return [(WmmaProduct, knobs)]
    if min(target.gpu_architectures) >= ptx.ASYNC_COPIES:
        return [(PipelinedProduct, knobs)]
    older = Tile(knobs.rows, knobs.panel, 2 * SIDE, knobs.part_rows, knobs.part_columns // knobs.slices)
    return [(PipelinedProduct, knobs), (WmmaProduct, older)]


def _check_room(knobs: Tile, needed: int, most: int) -> None:
    if needed > most:
        raise ValueError(f"{knobs} needs {needed} bytes of shared memory")


def _step_by_step(sums: Sequence[Terms], knobs: Tile, thread: Expr, product: FmaProduct | WmmaProduct) -> None:
    for terms in sums:
        operands = Operands(terms, knobs, thread, product.threads(knobs))
        multiply(terms.stages.code, product, (operands.left, operands.right), terms.steps(knobs.depth), operands.fetch)


def _pipelined(sums: Sequence[Terms], knobs: Tile, thread: Expr, product: PipelinedProduct) -> None:
    """A second convolution follows the first in the same pipeline. Both must be copied then."""
    code, steps = sums[0].stages.code, [terms.steps(knobs.depth) for terms in sums]
    first, *others = (PipelinedOperands(terms, knobs, thread, product.threads(knobs), product) for terms in sums)

    def both(step: Expr, stage: Expr) -> None:
        with code.when(step < steps[0]):
            first.feed(step, stage)
        with code.otherwise():
            others[0].feed(step - steps[0], stage)

    product.multiply(sum(steps), both if others else first.feed)
