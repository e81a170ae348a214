import itertools

import numpy as np
import pytest
import torch
from torchvision import ops
from torchvision.models.detection.transform import resize_boxes
from torchvision.ops._utils import convert_boxes_to_roi_format

from tvm_mrcnn import boxes
from tvm_mrcnn.errors import InputError


def sample(count, seed):
    corners = np.random.default_rng(seed).uniform(-10, 100, (count, 2, 2)).astype(np.float32)
    return np.sort(corners, axis=1).reshape(count, 4)


A, B = sample(7, 0), sample(5, 1)
TA, TB = torch.from_numpy(A), torch.from_numpy(B)


def close(got, wanted):
    np.testing.assert_allclose(got, wanted.numpy(), rtol=1e-5, atol=1e-5, strict=True)


@pytest.mark.parametrize(("source", "target"), list(itertools.product(["xyxy", "xywh", "cxcywh"], repeat=2)))
def test_formats(source, target):
    close(boxes.convert(A, source, target), ops.box_convert(TA, source, target))


def test_measures():
    close(boxes.area(A), ops.box_area(TA))
    close(boxes.iou(A, B), ops.box_iou(TA, TB))
    close(boxes.giou(A, B), ops.generalized_box_iou(TA, TB))
    close(boxes.iou(A[:5], B, paired=True), ops.box_iou(TA[:5], TB).diagonal())
    close(boxes.giou(A[:5], B, paired=True), ops.generalized_box_iou(TA[:5], TB).diagonal())


def test_geometry():
    close(boxes.clip(A, (40, 70, 3)), ops.clip_boxes_to_image(TA, (40, 70)))
    close(boxes.resize(A, (40, 70), (90, 35)), resize_boxes(TA, [40, 70], [90, 35]))
    close(boxes.standardize(A[:, [2, 1, 0, 3]]), TA)
    close(boxes.to_rois([A, [], B]), convert_boxes_to_roi_format([TA, torch.empty(0, 4), TB]))


def test_boxes_follow_their_masks():
    masks = np.zeros((2, 10, 16), bool)
    masks[0, 2:5, 3:4] = True
    assert boxes.from_masks(masks).tolist() == [[3, 2, 4, 5], [0, 0, 0, 0]]
    box = boxes.from_masks(masks[0])
    assert boxes.flip(box, (10, 16)).tolist() == boxes.from_masks(masks[0, :, ::-1]).tolist()
    assert boxes.flip(box, (10, 16), vertical=True).tolist() == boxes.from_masks(masks[0, ::-1]).tolist()


@pytest.mark.filterwarnings("error")
def test_empty_degenerate_and_narrow_types():
    assert boxes.iou([], A).shape == (0, 7)
    assert boxes.from_masks(np.zeros((0, 4, 4))).shape == (0, 4)
    assert boxes.to_rois([]).shape == (0, 5)
    assert (
        boxes.iou([[1, 1, 1, 1]], [[1, 1, 1, 1]]).tolist()
        == boxes.giou([[1, 1, 1, 1]], [[1, 1, 1, 1]]).tolist()
        == [[0]]
    )
    assert boxes.area([5, 5, 1, 1]) == 0
    assert boxes.area(np.array([0, 0, 512, 512], np.float16)) == 512 * 512
    with pytest.raises(InputError, match="Did you mean"):
        boxes.convert(A, "xyxy", "xyhw")
    with pytest.raises(InputError, match="shape"):
        boxes.area(A.T)
    with pytest.raises(InputError, match="For one image"):
        boxes.to_rois(A)
    with pytest.raises(InputError, match="cannot be paired"):
        boxes.iou(A, B, paired=True)
