"""Top-k and non-maximum suppression. They are sequential, so each back end has an algorithm in place of a compute.

A *candidate* is a row (x1, y1, x2, y2, score, group). A score of -infinity or NaN marks an empty slot.
"""

from dataclasses import dataclass

SCORE, GROUP, CANDIDATE_WIDTH = 4, 5, 6
ABSENT = float("-inf")


@dataclass(frozen=True)
class TopK:
    """Ranks the values in `columns` columns of a matrix, from column `first` on, leaving out empty slots.

    Called with the matrix. The int32 output, whose length is k, gets `row * columns + column - first` of the largest
    values in falling order, the lower index first among equals, and then -1.
    """

    width: int
    first: int
    columns: int


@dataclass(frozen=True)
class Nms:
    """Greedy suppression within groups, which stops once it has kept enough.

    Called with the candidates, their order from `TopK`, and the limit. The outputs are the int32 rows of those kept,
    in an array as long as the order, and their int64 count, of shape (1,).
    """

    threshold: float
    inclusive_boxes: bool = False  # sides are 1 longer, and an IoU equal to the threshold suppresses too
    groups: int = 1
    group_limit: int = 0  # at most so many of a group are kept; 0 sets no limit
    keep_ties: bool = False  # the limit gives way to scores equal to the last one within it
    drop_empty: bool = False  # a box without area counts towards the limit but is not returned
