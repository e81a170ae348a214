"""Inputs and comparisons for the tests of the three operators."""

import json
from pathlib import Path

import numpy as np
import torch

RECORDED = sorted((Path(__file__).resolve().parents[2] / "shared" / "operators").glob("*/*.npz"))


def name_of(path):
    return f"{path.parent.name}/{path.stem}"


def read_case(path):
    """The name of mmcv's function or class, its settings, and the arrays."""
    arrays = dict(np.load(path))
    return str(arrays.pop("op")), json.loads(str(arrays.pop("attrs"))), arrays


def assert_close(got, want, name=""):
    """|got - want| <= 1e-4 * (1 + |want|), with equal shapes."""
    got, want = (value.detach().numpy() if isinstance(value, torch.Tensor) else value for value in (got, want))
    assert got.shape == want.shape, name
    np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-4, equal_nan=False, err_msg=name)


def random_rois(count, shape, scale=1.0):
    """RoIs of all sizes on maps of that shape. Some reach over the border."""
    images, _, height, width = shape
    corners = (torch.rand(count, 2, 2) * 1.4 - 0.2).sort(dim=1).values * torch.tensor([width, height]) / scale
    return torch.cat([torch.randint(images, (count, 1)), corners.flatten(1)], dim=1)
