"""The backward kernels. Scatters add atomically, so the last bits of a gradient vary from run to run.

None needs memory of its own, so they can run on several streams at once.
"""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tvm import tirx

from tvm_mrcnn.ops import conv_gradients, roi_pool_gradients
from tvm_mrcnn.ops.compute import Compute, Expr, ceil_div, f32, i64
from tvm_mrcnn.ops.conv import Conv
from tvm_mrcnn.ops.kernel import Kernel
from tvm_mrcnn.ops.roi_pool import RoiPool
from tvm_mrcnn.schedules.code import WARP, i32
from tvm_mrcnn.schedules.cuda.matmul import Share, multiply
from tvm_mrcnn.schedules.cuda.products import FmaProduct, Tile
from tvm_mrcnn.schedules.cuda.roi_pool import sample_counts
from tvm_mrcnn.schedules.cuda.stages import LANE, Stages

_PIXELS_PER_BLOCK = 512  # of the weight gradient's sum, which is long where its result is small


def build(op: Any) -> Kernel:
    template = TEMPLATES[type(op)]
    return Kernel(template(op.forward), template.__name__.lstrip("_"))


def _pool_map_gradient(op: RoiPool) -> tirx.PrimFunc:
    stages = Stages(roi_pool_gradients.map_gradient(op), narrow=op.mode == "avg")  # a winner's key has 64 bits
    code, shape = stages.code, stages.shape("result")
    with _threads(stages, [*shape[:3], shape[-1]]) as (*at, channel):
        counts = sample_counts(op, stages, at)
        if op.mode == "max":
            winner = stages.total("winner", [*at, channel], counts)
            stages.held["winner"] = lambda *_: winner
        with code.loop(counts[0], "i") as i, code.loop(counts[1], "j") as j:
            for corner in range(4):
                stages.write([*at, i, j, corner, channel], adding=True)
    return stages.function()


def _pool_offset_gradient(op: RoiPool) -> tirx.PrimFunc:
    stages = Stages(roi_pool_gradients.offset_gradient(op), narrow=True)
    *shape, team = stages.shape("lanes")
    with _teams(stages, shape, int(team)) as (at, member, writes):
        own = stages.total("lanes", [*at, member], sample_counts(op, stages, at[:3]))
        total = stages.code.team_sum(own, int(team))
        stages.held["total"] = lambda *_: total
        with stages.code.when(writes):
            stages.write(at)
    return stages.function()


def _columns(op: Conv) -> tirx.PrimFunc:
    stages, lanes = Stages(conv_gradients.columns(op), narrow=True), math.gcd(conv_gradients.group_width(op), 4)
    with _threads(stages, [*stages.shape("result")[:3], op.stored_channels // lanes]) as (*at, vector):
        assert op.deformation is not None
        group = op.deformation.group_of(vector * lanes, op.channels)
        for name in ("corner_row", "corner_weight"):
            _hold_by_corner(stages, name, [stages.read(name, *at, group, corner) for corner in range(4)])
        stages.write([*at, vector * lanes + LANE], lanes)
    return stages.function()


def _map_gradient(op: Conv) -> tirx.PrimFunc:
    stages = Stages(conv_gradients.map_gradient(op), narrow=True)
    *taps, _, channels = stages.shape("result")
    with _threads(stages, [*taps, channels]) as (*at, channel):
        for corner in range(4):
            stages.write([*at, corner, channel], adding=True)
    return stages.function()


def _offset_gradient(op: Conv) -> tirx.PrimFunc:
    stages = Stages(conv_gradients.offset_gradient(op), narrow=True)
    code, (*shape, _, team) = stages.code, stages.shape("lanes")
    with _teams(stages, shape, int(team)) as (at, member, writes):
        dots = [code.team_sum(stages.total("lanes", [*at, corner, member]), int(team)) for corner in range(4)]
        _hold_by_corner(stages, "dots", dots)
        with code.when(writes):
            for field in range(int(stages.shape("result")[-1])):
                stages.write([*at, field])
    return stages.function()


def _column_gradient(op: Conv) -> tirx.PrimFunc:
    lanes = 4 if op.groups == 1 else math.gcd(op.outputs // op.groups, 4)
    return _product(op, conv_gradients.column_gradient, lanes, 0)


def _weight_gradient(op: Conv) -> tirx.PrimFunc:
    return _product(op, conv_gradients.weight_gradient, 1, _PIXELS_PER_BLOCK)


def _product(op: Conv, compute: Callable[[Conv, int, int], Compute], left_lanes: int, run: int) -> tirx.PrimFunc:
    """With a `run`, each block sums only so many terms, and adds them to the output."""
    panel = math.gcd(op.stored_channels, 64 if op.groups == 1 else 16)
    tile = Tile(64, panel, 16, panel // 8, 4)
    stages, threads = Stages(compute(op, tile.rows, panel), narrow=True), FmaProduct.threads(tile)
    code, length = stages.code, stages.size(stages.body("product").axis[0].dom.extent)
    grid = [code.on_host("side", side) for side in [*stages.shape("result")[:4], ceil_div(length, run) if run else 1]]
    with code.launch(math.prod(grid), threads, roomy=True) as (block, thread):
        *at, part = code.split(block, grid)
        product, pitches = FmaProduct(code, tile, thread), tile.pitches("float32")
        left = Share(stages, thread, threads, (tile.rows, tile.depth), left_lanes, pitches[0])
        right = Share(stages, thread, threads, (tile.depth, panel), 4, pitches[1])

        def fetch(step: Expr) -> tuple[list[Expr], list[Expr]]:
            def vector(share: Share, node: Expr, row: Expr, column: Expr, term: Expr) -> Expr:
                term = code.let("term", part * run + step * tile.depth + term)
                lane = LANE if share is left else 0
                bindings = stages.bind("product", [*at, row, column], [term + lane])
                return share.fetch(tirx.if_then_else(term < length, node, f32(0)), bindings)

            factors = stages.factors("product")
            return (
                [vector(left, factors[0], row, 0, left.column) for row in left.rows],
                [vector(right, factors[1], 0, right.column + LANE, row) for row in right.rows],
            )

        def finish(row: Expr, column: Expr, sums: Expr, lanes: int) -> None:
            stages.held["product"] = lambda *_: sums
            stages.write([*at, row, column + LANE], lanes, adding=run > 0)

        terms = tirx.min(length - part * run, run) if run else length
        multiply(code, product, (left, right), code.let("steps", ceil_div(terms, tile.depth)), fetch)
        product.finish(finish)
    return stages.function()


def _hold_by_corner(stages: Stages, name: str, values: Sequence[Expr]) -> None:
    stages.held[name] = lambda *index: values[int(index[-1])]


@contextlib.contextmanager
def _threads(stages: Stages, shape: Sequence[Expr]) -> Iterator[list[Expr]]:
    """A thread for each index of `shape`."""
    with stages.code.each(math.prod(map(i64, shape))) as thread:
        yield [stages.code.let("at", i32(part)) for part in stages.code.split(thread, shape)]


@contextlib.contextmanager
def _teams(stages: Stages, shape: Sequence[Expr], team: int) -> Iterator[tuple[list[Expr], Expr, Expr]]:
    """Yields a team's index, the thread's place in it, and whether it writes. Spare teams repeat the last one."""
    code = stages.code
    count = code.on_host("teams", math.prod(map(i64, shape)), "int64")
    with code.each(ceil_div(count * team, WARP) * WARP) as thread:
        index, member = code.split(thread, [None, team])
        at = [code.let("at", i32(part)) for part in code.split(tirx.min(index, count - 1), shape)]
        yield at, i32(member), tirx.all(member == 0, index < count)


TEMPLATES: dict[type, Callable[[Any], tirx.PrimFunc]] = {
    roi_pool_gradients.PoolMapGradient: _pool_map_gradient,
    roi_pool_gradients.PoolOffsetGradient: _pool_offset_gradient,
    conv_gradients.Columns: _columns,
    conv_gradients.ColumnGradient: _column_gradient,
    conv_gradients.MapGradient: _map_gradient,
    conv_gradients.OffsetGradient: _offset_gradient,
    conv_gradients.WeightGradient: _weight_gradient,
}
