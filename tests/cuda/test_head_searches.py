"""The keypoint and PointRend searches, on the CPU and on the CUDA stand-in."""

import numpy as np
import torch
from torchvision.models.detection.roi_heads import heatmaps_to_keypoints

from tvm_mrcnn.ops.keypoints import Peaks
from tvm_mrcnn.ops.points import Uncertain


def test_peaks_are_those_of_the_whole_resized_heatmap(run):
    """Noise has many rival peaks, and bicubic resizing can lift any of them over the best cell."""
    rng = np.random.default_rng(0)
    sides = np.array([[0, 0], [0.4, 3], [5.5, 7.2], [16, 16], [17, 90.3], [211.7, 40], [150, 151]])
    corners = rng.uniform(0, 50, sides.shape)
    rois = np.hstack([np.zeros((len(sides), 1)), corners, corners + sides]).astype("f4")
    maps = rng.normal(size=(len(rois), 9, 16, 16)).astype("f4")
    flat, op = maps.reshape(-1, 16, 16), Peaks(16, 9)
    (found,), (none,) = run([(op, [flat[: 9 * n], rois[:n]], [((9 * n, 3), "float32")]) for n in (len(rois), 0)])
    points, scores = heatmaps_to_keypoints(torch.tensor(maps), torch.tensor(rois[:, 1:]))
    np.testing.assert_allclose(found[:, :2], points[..., :2].reshape(-1, 2), atol=1e-3)
    np.testing.assert_allclose(found[:, 2], scores.ravel(), atol=1e-4)
    assert none.shape == (0, 3)


def test_the_cells_nearest_zero_are_picked_and_the_first_among_equals(run):
    rng, op = np.random.default_rng(1), Uncertain(300, 70)
    maps = np.stack([rng.normal(size=300), rng.integers(-3, 4, 300), np.zeros(300), np.full(300, np.nan)]).astype("f4")
    ((chosen,),) = run([(op, [maps], [((4, 370), "int32")])])
    for logits, places, cells in zip(maps, chosen[:, :300], chosen[:, 300:], strict=True):
        assert sorted(cells) == sorted(np.argsort(np.abs(logits), kind="stable")[:70])
        assert places[cells].tolist() == list(range(70)) and (places >= 0).sum() == 70
