import dataclasses

import numpy as np
import pytest
from scripted_engine import pack

from tvm_mrcnn.agreement import Answers, compare
from tvm_mrcnn.errors import InputError
from tvm_mrcnn.runtime import BoxMask


def answers(count=1, shift=0.0, score=0.8, label=1, mask=None):
    xyxy = np.array([[200.0 * i + shift, 0, 200.0 * i + 100 + shift, 100] for i in range(count)])
    return Answers(xyxy, np.full(count, score), np.full(count, label), mask)


def at(*shifts):
    return Answers([[shift, 0, shift + 100, 100] for shift in shifts], [0.8] * len(shifts), [1] * len(shifts))


@pytest.mark.parametrize(
    ("precision", "change", "ok"),
    [
        ("fp32", {"shift": 0.5, "score": 0.809}, True),
        ("fp32", {"shift": 0.51}, False),
        ("fp32", {"score": 0.811}, False),
        ("fp32", {"label": 2}, False),
        ("fp32", {"score": np.nan}, False),
        ("fp32", {"shift": np.nan}, False),
        ("fp16", {"shift": 5, "score": 0.849}, True),  # IoU 95 / 105
        ("bf16", {"shift": 5.5}, False),
        ("bf16", {"score": 0.851}, False),
        ("int8", {"shift": 11, "score": 0.899}, True),  # IoU 89 / 111
        ("int8", {"shift": 11.5}, False),
        ("int8", {"score": 0.901}, False),
    ],
)
def test_limits(precision, change, ok):
    report = compare(answers(**change), answers(), precision)
    assert report.ok is ok and bool(report) is ok
    assert ("DIFFERENT" in str(report)) is not ok


@pytest.mark.parametrize(("precision", "least"), [("fp32", 98), ("fp16", 95), ("int8", 90)])
def test_shares_hold_both_ways(precision, least):
    for count, ok in ((least, True), (least - 1, False)):
        assert compare(answers(count), answers(100), precision).ok is ok
        assert compare(answers(100), answers(count), precision).ok is ok


def test_weak_detections_need_no_partner_but_can_be_one():
    assert compare(answers(0), answers(score=0.1)).ok
    assert compare(answers(0), answers(score=0.4), "fp16").ok
    report = compare(answers(score=0.098), answers(score=0.102))
    assert (report.ok, report.expected_matched, report.found) == (True, 1, 0)


def test_a_partner_serves_once():
    report = compare(at(0, 0), at(0))
    assert (report.ok, report.found, report.found_matched) == (False, 2, 1)


def test_matching_is_not_greedy():
    assert compare(at(0.1, -0.45), at(0, 0.55)).ok


def test_pooling():
    report = compare([answers(60), answers(0)], [answers(60), answers(1)])
    assert (report.ok, report.pictures, report.expected, report.expected_matched) == (True, 2, 61, 60)
    assert not compare([answers(1), answers(0)], [answers(0), answers(1)]).ok
    with pytest.raises(InputError, match="2 images"):
        compare([answers(), answers()], [answers()])


def test_masks_in_every_form():
    full = np.zeros((1, 40, 50), bool)
    full[0, 10:20, 5:25] = True
    reference = answers(mask=full)
    torchvision = {"boxes": reference.xyxy, "scores": [0.8], "labels": [1], "masks": np.where(full, 0.6, 0.4)[:, None]}
    assert compare(reference, torchvision).mask_iou == 1

    def box_sized(x, y):
        return dataclasses.replace(reference, mask=[BoxMask(x, y, 20, 10, pack(np.ones((10, 20), bool)), None)])

    assert compare(box_sized(5, 10), reference).ok
    for other in (reference, box_sized(5, 10)):
        assert compare(box_sized(4, 12), other).mask_iou == pytest.approx(152 / 248)
        assert compare(box_sized(30, 30), other).mask_iou == 0
    assert not compare(box_sized(6, 10), reference).ok
    assert not compare(answers(), reference).ok
    assert compare(answers(mask=full & False), answers(mask=full & False)).ok
