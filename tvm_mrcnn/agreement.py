"""Whether two sets of detections are the same answers. Tests, `verify` and `bench` all ask here.

report = compare(ours, reference)                       # one image
report = compare([a, b], [ref_a, ref_b], "bf16")        # pooled over several
assert report.ok, report
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tvm_mrcnn import boxes
from tvm_mrcnn.errors import InputError, nearest_names

__all__ = ["RULES", "Answers", "Report", "Rule", "compare"]


@dataclass(frozen=True)
class Rule:
    min_score: float  # detections over this need a match, whose own score may be lower
    share: float  # of them must have one, on each side
    score_error: float
    mask_iou: float  # the least mean over the matches
    edge_error: float | None = None  # pixels
    box_iou: float | None = None
    keypoint_share: float = 0.0  # of the matched detections' keypoints must lie within `KEYPOINT_ERROR`


KEYPOINT_ERROR = 0.5  # pixels. A keypoint is an argmax, so the least rounding can move a few far
RULES = {
    "fp32": Rule(min_score=0.1, share=0.98, score_error=0.01, mask_iou=0.99, edge_error=0.5, keypoint_share=0.98),
    "int16": Rule(min_score=0.1, share=0.98, score_error=0.01, mask_iou=0.98, edge_error=0.5, keypoint_share=0.98),
    "fp16": Rule(min_score=0.5, share=0.95, score_error=0.05, mask_iou=0.95, box_iou=0.9),
    "bf16": Rule(min_score=0.5, share=0.95, score_error=0.05, mask_iou=0.95, box_iou=0.9),
    "int8": Rule(min_score=0.5, share=0.90, score_error=0.1, mask_iou=0.9, box_iou=0.8),
}


@dataclass(frozen=True, eq=False)
class Answers:
    """One image's detections as plain arrays."""

    xyxy: Any
    confidence: Any
    class_id: Any
    mask: Any = None  # n masks, (H, W) or (1, H, W), set where over 0.5; or n box-sized ones with x, y and mask
    keypoints: Any = None  # (n, k, 2 or more): x and y come first


@dataclass(frozen=True)
class Report:
    precision: str
    pictures: int
    expected: int  # the reference's detections over the rule's score
    expected_matched: int
    found: int  # ours
    found_matched: int
    mask_iou: float | None  # the mean over the matches; None if there are no masks to compare
    edge_error: float  # the largest among the matches, in pixels
    score_error: float
    keypoints: float | None = None  # the share that lie within `KEYPOINT_ERROR`; None if there are none to compare

    @property
    def ok(self) -> bool:
        """Two sides with nothing to match agree, so a test should also look at `expected`."""
        rule = RULES[self.precision]
        sides = ((self.expected_matched, self.expected), (self.found_matched, self.found))
        matched = all(total == 0 or part / total >= rule.share for part, total in sides)
        matched &= self.keypoints is None or self.keypoints >= rule.keypoint_share
        return matched and (self.mask_iou is None or self.mask_iou >= rule.mask_iou)

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        rule = RULES[self.precision]
        verdict = f"{'same' if self.ok else 'DIFFERENT'} answers at {self.precision}"
        if not self.expected and not self.found:
            return f"{verdict}: neither side has a detection over {rule.min_score}"
        masks = "" if self.mask_iou is None else f"; mean mask IoU {self.mask_iou:.4f} (needs {rule.mask_iou})"
        if self.keypoints is not None:
            masks += f"; {self.keypoints:.1%} of keypoints within {KEYPOINT_ERROR} px (needs {rule.keypoint_share:.0%})"
        return (
            f"{verdict}: {self.expected_matched} of the reference's {self.expected} detections over {rule.min_score} "
            f"have a match, and {self.found_matched} of our {self.found} (needs {rule.share:.0%}){masks}; "
            f"matches differ by up to {self.edge_error:.2g} px and {self.score_error:.2g} in score"
        )

    __repr__ = __str__


def compare(ours: Any, reference: Any, precision: str = "fp32") -> Report:
    """Compare one image's detections, or two equally long lists of them, under the rule of `precision`.

    Each is a `Detections`, an `Answers` or anything else with those attributes, or torchvision's dict.
    A match has the same class, and serves one detection only. A mask that only one side has counts as IoU 0.
    """
    if precision not in RULES:
        raise InputError(f"There is no precision {precision!r}. {nearest_names(precision, RULES)}")
    ours, reference = _pictures(ours), _pictures(reference)
    if len(ours) != len(reference):
        raise InputError(f"Cannot compare the results of {len(ours)} images with those of {len(reference)}.")
    rule, counts = RULES[precision], np.zeros(4, np.int64)
    mask_ious, edge_errors, score_errors = [], [0.0], [0.0]
    near: list[bool] = []
    for found, expected in zip(map(_answers, ours), map(_answers, reference), strict=True):
        cost = _costs(expected, found, rule)
        # Written so that a score of NaN needs a match too, and finds none.
        rows, columns = (np.flatnonzero(~(side.confidence <= rule.min_score)).tolist() for side in (expected, found))
        forward, backward = _match(cost, rows), _match(cost.T, columns)
        counts += (len(rows), len(forward), len(columns), len(backward))
        for row, column in sorted(forward | {(row, column) for column, row in backward}):
            edge_errors.append(np.abs(expected.xyxy[row] - found.xyxy[column]).max())
            score_errors.append(abs(expected.confidence[row] - found.confidence[column]))
            if expected.mask is not None and found.mask is not None:
                mask_ious.append(_mask_iou(expected.mask[row], found.mask[column]))
            elif expected.mask is not None or found.mask is not None:
                mask_ious.append(0.0)
            near += _keypoints_near(expected.keypoints, row, found.keypoints, column)
    mask_iou = float(np.mean(mask_ious)) if mask_ious else None
    keypoints = float(np.mean(near)) if near else None
    wanted, wanted_matched, given, given_matched = counts.tolist()
    errors = float(max(edge_errors)), float(max(score_errors))
    return Report(precision, len(ours), wanted, wanted_matched, given, given_matched, mask_iou, *errors, keypoints)


def _pictures(results: Any) -> Sequence[Any]:
    return [results] if isinstance(results, Mapping) or hasattr(results, "xyxy") else list(results)


def _answers(result: Any) -> Answers:
    if isinstance(result, Mapping):
        result = Answers(
            result["boxes"], result["scores"], result["labels"], result.get("masks"), result.get("keypoints")
        )
    masks = getattr(result, "box_masks", None)
    return Answers(
        _array(result.xyxy).astype(np.float64).reshape(-1, 4),
        _array(result.confidence).astype(np.float64),
        _array(result.class_id),
        getattr(result, "mask", None) if masks is None else masks,
        getattr(result, "keypoints", None),
    )


def _array(values: Any) -> np.ndarray:
    return np.asarray(values.detach().cpu() if hasattr(values, "detach") else values)


def _costs(first: Answers, second: Answers, rule: Rule) -> np.ndarray:
    """How far apart each two detections are; infinite where they cannot be matches."""
    edges = np.abs(first.xyxy[:, None] - second.xyxy).max(axis=2)
    scores = np.abs(first.confidence[:, None] - second.confidence)
    allowed = (first.class_id[:, None] == second.class_id) & (scores <= rule.score_error)
    if rule.edge_error is not None:
        allowed &= edges <= rule.edge_error
    if rule.box_iou is not None:
        allowed &= (boxes.iou(first.xyxy, second.xyxy) >= rule.box_iou) | (edges == 0)
    return np.where(allowed, edges + scores, np.inf)


def _match(cost: np.ndarray, rows: list[int]) -> set[tuple[int, int]]:
    """As many one-to-one pairs for `rows` as there can be: the closest first, then by augmenting paths."""
    options = {row: np.flatnonzero(np.isfinite(cost[row])).tolist() for row in rows}
    owner: dict[int, int] = {}
    unpaired = set(rows)
    closest_first = sorted((cost[row, column], row, column) for row in rows for column in options[row])
    for _, row, column in closest_first:
        if row in unpaired and column not in owner:
            owner[column] = row
            unpaired.remove(row)

    def seat(row: int, tried: set[int]) -> bool:
        for column in options[row]:
            if column not in tried:
                tried.add(column)
                if column not in owner or seat(owner[column], tried):
                    owner[column] = row
                    return True
        return False

    for row in sorted(unpaired):
        seat(row, set())
    return {(row, column) for column, row in owner.items()}


def _keypoints_near(first: Any, row: int, second: Any, column: int) -> list[bool]:
    """For each keypoint of a pair of detections. Those that only one side has are all far off."""
    sides = [_array(points[at])[:, :2] for points, at in ((first, row), (second, column)) if points is not None]
    if len(sides) < 2 or sides[0].shape != sides[1].shape:
        return [False] * max(map(len, sides), default=0)
    return (np.abs(sides[0] - sides[1]).max(axis=1) <= KEYPOINT_ERROR).tolist()


def _mask_iou(first: Any, second: Any) -> float:
    (ax, ay, a), (bx, by, b) = _placed(first), _placed(second)
    x, y = max(ax, bx), max(ay, by)
    a_part, b_part = a[y - ay :, x - ax :], b[y - by :, x - bx :]
    height, width = np.minimum(a_part.shape, b_part.shape)
    shared = np.count_nonzero(a_part[:height, :width] & b_part[:height, :width])
    union = np.count_nonzero(a) + np.count_nonzero(b) - shared
    return float(shared / union) if union else 1.0


def _placed(mask: Any) -> tuple[int, int, np.ndarray]:
    if hasattr(mask, "x"):
        return mask.x, mask.y, mask.mask
    array = _array(mask)
    return 0, 0, array.reshape(array.shape[-2:]) > 0.5
