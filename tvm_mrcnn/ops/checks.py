"""Run-time checks of what a user's graph supplies. Kernels only clamp a batch index, since a GPU cannot raise."""

from collections.abc import Sequence

import tvm
from tvm import te, tirx

from tvm_mrcnn.ops.compute import Expr, f32, i64

WRONG_INDEX = "An RoI's batch index is not that of an image in the input. Rows are (index, x1, y1, x2, y2)."


def wrong_indices(rois: te.Tensor, images: Expr) -> te.Tensor:
    """How many RoIs name no image, as a tensor of shape (1,)."""
    r = te.reduce_axis((0, rois.shape[0]), "r")
    right = tirx.all(rois[r, 0] >= 0.0, rois[r, 0] < f32(images), rois[r, 0] == tirx.floor(rois[r, 0]))
    return te.compute((1,), lambda _: te.sum(tirx.Select(right, i64(0), i64(1)), r), "wrong_indices")


def refusal(faults: Expr, message: str) -> tirx.Stmt:
    # The condition comes first, whatever the constructor calls its arguments.
    return tirx.AssertStmt(tirx.convert(faults == 0), tvm.ir.StringImm("ValueError"), [tvm.ir.StringImm(message)])


def with_right_indices(rois: te.Tensor, images: Expr) -> te.Tensor:
    return _passed(rois, rois.shape, wrong_indices(rois, images), WRONG_INDEX)


def with_shape(name: str, tensor: te.Tensor, shape: Sequence[Expr]) -> te.Tensor:
    same = tirx.all(*(i64(side) == i64(wanted) for side, wanted in zip(tensor.shape, shape, strict=True)))
    if tvm.sym.Analyzer().can_prove(same):
        return tensor
    faults = te.compute((1,), lambda _: tirx.Select(same, i64(0), i64(1)), "wrong_shape")
    return _passed(tensor, shape, faults, f"The shape of the {name} does not match that of the output.")


def _passed(tensor: te.Tensor, shape: Sequence[Expr], faults: te.Tensor, message: str) -> te.Tensor:
    """A copy that depends on the check, and so comes after it."""

    def body(inputs: list[tirx.Buffer], outputs: list[tirx.Buffer]) -> tirx.Stmt:
        count = tirx.BufferLoad(inputs[0], [0])
        return tirx.stmt_seq(refusal(count, message), tirx.BufferStore(outputs[0], count, [0]))

    zero = te.extern([(1,)], [faults], body, name="refusal", dtype="int64")
    return te.compute(shape, lambda *at: tensor[at] + f32(zero[0]), "checked")
