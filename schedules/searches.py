"""The searches of the keypoint and PointRend heads. They are sequential, and the same on both back ends."""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator

from tvm import tirx

from tvm_mrcnn.ops.compute import Expr, ceil_div, clamp, f32, size
from tvm_mrcnn.ops.kernel import Kernel
from tvm_mrcnn.ops.keypoints import OVERSHOOT, Peaks, bicubic_weights
from tvm_mrcnn.ops.points import Uncertain
from tvm_mrcnn.schedules.backend import Template
from tvm_mrcnn.schedules.code import Code, i32, load, parameter
from tvm_mrcnn.targets import Target

_TEAM = 128  # GPU threads that search one map
_LONGEST_SIDE = 1 << 15  # of a box; it bounds the loops whatever the RoIs hold


@contextlib.contextmanager
def _each(code: Code, count: Expr, target: Target, team: int = 1) -> Iterator[tuple[Expr, Expr]]:
    """Yields an item's index, and a thread's place in the team that shares it."""
    if target.device == "cpu":
        with code.loop(count, parallel=True) as index:
            yield index, i32(0)
    elif team == 1:
        with code.each(count, 64) as index:
            yield index, i32(0)
    else:
        with code.launch(count, team) as indices:
            yield indices


def peaks(op: Peaks, knobs: None, target: Target) -> Kernel:
    """The row through the heatmap's best cell sets a mark. Of the others, only those that can reach it are scanned."""
    code, side, count = Code(), op.side, size("count")
    maps, rois = parameter("maps", [count, side, side], "float32"), parameter("rois", [size("rois"), 5], "float32")
    output = parameter("peaks", [count, 3], "float32")
    with _each(code, count, target) as (at, _):
        corners = [code.let("corner", load(rois, at // op.keypoints, 1 + corner)) for corner in range(4)]
        width, height = (code.let("length", clamp(corners[2 + a] - corners[a], 1, _LONGEST_SIDE)) for a in (0, 1))
        columns, rows = (code.let("pixels", tirx.ceil(length)) for length in (width, height))
        line = code.array("line", [side + 4], "float32")  # with two copies of each end
        best, best_x, best_y = (
            code.variable("best", f32(float("-inf"))),
            code.variable("x", i32(0)),
            code.variable("y", i32(0)),
        )

        def taps(pixel: Expr, pixels: Expr) -> tuple[Expr, list[Expr]]:
            exact = code.let("exact", float(side) / pixels * (f32(pixel) + 0.5) - 0.5)
            near = code.let("near", tirx.floor(exact))
            return code.let("first", i32(near) - 1), [code.let("weight", w) for w in bicubic_weights(exact - near)]

        def fill_line(y: Expr) -> None:
            first, weights = taps(y, rows)
            sources = [code.let("source", tirx.max(tirx.min(first + n, side - 1), 0)) for n in range(4)]
            with code.loop(side) as j:
                code.store(line, j + 2, _dot(weights, lambda n: load(maps, at, sources[n], j)))
            for end in (0, 1):
                code.store(line, end, line[2])
                code.store(line, side + 2 + end, line[side + 1])

        def scan(y: Expr) -> None:
            with code.loop(code.let("columns", i32(columns))) as x:
                first, weights = taps(x, columns)
                value = code.let("value", _dot(weights, lambda n: line[first + 2 + n]))
                with code.when(tirx.any(value > best[0], tirx.all(value == best[0], y < best_y[0]))):
                    for register, new in ((best, value), (best_x, x), (best_y, y)):
                        code.store(register, 0, new)

        top, top_row = code.variable("top", f32(float("-inf"))), code.variable("top_row", i32(0))
        with code.loop(side) as i, code.loop(side) as j, code.when(load(maps, at, i, j) > top[0]):
            code.store(top, 0, load(maps, at, i, j))
            code.store(top_row, 0, i)
        fill_line(start := code.let("start", i32((f32(top_row[0]) + 0.5) * rows / float(side))))
        scan(start)
        with code.loop(code.let("rows", i32(rows))) as y:
            fill_line(y)
            mark, hits = code.let("mark", best[0] - 1e-5 * tirx.abs(best[0])), code.variable("hits", i32(0))
            with code.loop(side + 1) as j:
                inner = tirx.max(line[j + 1], line[j + 2])
                reach = inner + OVERSHOOT * (tirx.max(inner - line[j], 0.0) + tirx.max(inner - line[j + 3], 0.0))
                code.store(hits, 0, hits[0] | i32(reach >= mark))
            with code.when(hits[0] > 0):
                scan(y)
        x, y = (
            corners[0] + (f32(best_x[0]) + 0.5) * (width / columns),
            corners[1] + (f32(best_y[0]) + 0.5) * (height / rows),
        )
        for column, value in enumerate((x, y, best[0])):
            code.store(output, [at, column], value)
    return Kernel(code.function([maps, rois, output]), "keypoint_peaks")


def _dot(weights: list[Expr], term: Callable[[int], Expr]) -> Expr:
    return functools.reduce(operator.add, (term(n) * weight for n, weight in enumerate(weights)))


def uncertain(op: Uncertain, knobs: None, target: Target) -> Kernel:
    """The magnitude of the last cell that is picked is found bit by bit, each bit by one count."""
    code, count, team = Code(), size("count"), 1 if target.device == "cpu" else _TEAM
    maps, output = (
        parameter("maps", [count, op.cells], "float32"),
        parameter("chosen", [count, op.cells + op.points], "int32"),
    )
    with _each(code, count, target, team) as (at, member):
        shares = code.array("shares", [team], "int32", "shared" if team > 1 else "local")
        start = code.let("start", member * ceil_div(op.cells, team))
        length = code.let("length", tirx.min(op.cells - start, ceil_div(op.cells, team)))

        def magnitude(cell: Expr) -> Expr:
            return tirx.reinterpret("int32", load(maps, at, cell)) & 0x7FFFFFFF

        def counted(test: Callable[[Expr], Expr]) -> tuple[Expr, Expr]:
            """How many cells pass in all, and among those of the threads before this one."""
            own = code.variable("own", i32(0))
            with code.loop(length) as step:
                code.store(own, 0, own[0] + i32(test(magnitude(start + step))))
            if team == 1:
                return own[0], i32(0)
            total, before = code.variable("total", i32(0)), code.variable("before", i32(0))
            code.store(shares, member, own[0])
            code.barrier()
            with code.loop(team) as other:
                code.store(total, 0, total[0] + shares[other])
                code.store(before, 0, before[0] + shares[other] * i32(other < member))
            code.barrier()
            return total[0], before[0]

        last = code.variable("last", i32(0))
        with code.loop(31) as bit:
            trial = code.let("trial", last[0] | i32(1) << 30 - bit)
            with code.when(counted(lambda value: value < trial)[0] < op.points):
                code.store(last, 0, trial)
        limit = code.settled(last)
        below, below_before = counted(lambda value: value < limit)
        places = [code.variable("place", below_before), code.variable("tie", below + counted(lambda v: v == limit)[1])]
        with code.loop(length) as step:
            cell = code.let("cell", start + step)
            code.store(output, [at, cell], -1)
            for place, belongs in zip(places, (magnitude(cell) < limit, magnitude(cell) == limit), strict=True):
                with code.when(tirx.all(belongs, place[0] < op.points)):
                    code.store(output, [at, cell], place[0])
                    code.store(output, [at, op.cells + place[0]], cell)
                    code.store(place, 0, place[0] + 1)
    return Kernel(code.function([maps, output]), f"uncertain{op.cells}")


TEMPLATES: dict[type, Template] = {Peaks: Template(peaks), Uncertain: Template(uncertain)}
