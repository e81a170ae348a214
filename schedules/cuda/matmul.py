"""A block's walk along the sum of a matrix product.

While it multiplies one step's operands out of shared memory, the next step's are on their way into registers.
"""

from collections.abc import Callable, Iterator

from tvm import tirx

from tvm_mrcnn.ops.compute import Expr
from tvm_mrcnn.schedules.code import Code
from tvm_mrcnn.schedules.cuda.products import FmaProduct, WmmaProduct
from tvm_mrcnn.schedules.cuda.stages import Stages, at_lane

_MOST_FETCHES = 16  # of one operand, per thread and step


class Share:
    """A thread's share of a tile in shared memory: the vector at one `column`, in each of a few `rows`."""

    def __init__(self, stages: Stages, thread: Expr, threads: int, shape: tuple[int, int], lanes: int, pitch: int):
        height, per_row = shape[0], shape[1] // lanes
        if shape[1] % lanes or threads % per_row or height * per_row > _MOST_FETCHES * threads:
            raise ValueError(f"{threads} threads cannot share a tile of {shape} in vectors of {lanes}")
        self.first, vector = stages.code.split(thread, [None, per_row])
        self._stages, self._pitch, self.lanes, self.column = stages, pitch, lanes, vector * lanes
        self._starts = range(0, height, threads // per_row)
        self.rows = [self.first + start for start in self._starts]
        self._owns_last = self.rows[-1] < height if height % (threads // per_row) else True
        if self._owns_last is not True:
            self.rows[-1] = tirx.min(self.rows[-1], height - 1)

    def owned(self) -> Iterator[int]:
        """How far each row is below the first. What is written meanwhile is skipped for one that is past the tile."""
        for start in self._starts:
            with self._stages.code.when(self._owns_last if start == self._starts[-1] else True):
                yield start

    def fetch(self, node: Expr, bindings: dict[tirx.Var, Expr]) -> Expr:
        value = self._stages.vector(node, bindings, self.lanes)
        return value if self.lanes > 1 else self._stages.code.let("single", at_lane(value, 0))

    def put(self, tile: tirx.Buffer, vectors: list[Expr]) -> None:
        for below, vector in zip(self.owned(), vectors, strict=True):
            self._stages.assign(tile, [(self.first + below) * self._pitch + self.column], vector, self.lanes)


def multiply(
    code: Code,
    product: FmaProduct | WmmaProduct,
    shares: tuple[Share, Share],
    steps: Expr,
    fetch: Callable[[Expr], tuple[list[Expr], list[Expr]]],
) -> None:
    """`fetch(step)` starts the loads of the thread's shares of the left and the right operand."""
    with code.loop(steps + 1, "step") as step:
        with code.when(step < steps, lasting=True):
            vectors = fetch(step)
        with code.when(step > 0):
            product.accumulate()
        code.barrier()
        with code.when(step < steps):
            for share, tile, own in zip(shares, (product.left, product.right), vectors, strict=True):
                share.put(tile, own)
        code.barrier()
