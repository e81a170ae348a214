"""Our own format."""

import dataclasses
import re
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from checkpoints.samples import assert_same_weights, mmdet_state

from tvm_mrcnn import checkpoints
from tvm_mrcnn.checkpoints import native
from tvm_mrcnn.config import ModelConfig
from tvm_mrcnn.errors import CheckpointError

STATE = mmdet_state(offsets=27, pooling=["offset", "mask"])
SPEC = checkpoints.from_state(STATE, {"min_size": 96}, ["a", "犬", "c"])


@pytest.fixture
def path(tmp_path):
    native.save(SPEC, tmp_path / "model.safetensors")
    return tmp_path / "model.safetensors"


def test_round_trip(path):
    spec = checkpoints.load(path)
    assert_same_weights(spec.weights, SPEC.weights)
    assert (spec.config, spec.class_names, spec.assumed) == (SPEC.config, SPEC.class_names, ())


@pytest.mark.parametrize(("dtype", "error"), [("float16", 2**-11), ("int8", 1 / 254)])
def test_narrow_types_err_by_half_a_step_of_each_output_channel(dtype, error, path):
    native.save(SPEC, path, lambda name: dtype)
    assert safetensors.numpy.load_file(path)["stem.weight"].dtype == dtype
    for name, found in checkpoints.load(path).weights.items():
        exact = SPEC.weights[name]
        if name == "mask.upsample.weight":
            found, exact = found.swapaxes(0, 1), exact.swapaxes(0, 1)
        peak = np.abs(exact).reshape(len(exact), -1).max(axis=1, keepdims=True)
        allowed = 0 if name == "rpn.anchors" else peak * error * 1.001 + 2**-25
        assert (np.abs(found - exact).reshape(len(exact), -1) <= allowed).all(), name


def test_overrides(path):
    overrides = {"anchor_sizes": [10, 20, 30, 40, 50], "min_size": 64}
    spec = checkpoints.load(path, overrides=overrides, class_names=["x", "y", "z"])
    assert_same_weights(spec.weights, checkpoints.from_state(STATE, overrides).weights)
    assert (spec.config.min_size, spec.class_names) == (64, ("x", "y", "z"))
    with pytest.raises(CheckpointError, match="already folded"):
        checkpoints.load(path, overrides={"bn_eps": 0})


def test_one_pooling_layer_can_serve_every_level(path):
    weights = {k.replace("pool0", "pool"): v for k, v in SPEC.weights.items() if not re.search("pool[123]", k)}
    native.save(dataclasses.replace(SPEC, weights=weights), path)
    assert_same_weights(checkpoints.load(path).weights, weights)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"fpn.output2.bias": None}, r"missing: fpn\.output2\.bias"),
        ({"neck.weight": np.ones(1, np.float32)}, r"no place in the model: neck\.weight"),
        ({"stem.bias": np.full(4, np.inf, np.float32)}, r"NaN or infinity: stem\.bias"),
        ({"box.fc1.weight": np.ones((16, 15), np.float32)}, r"box\.fc1\.weight has the shape"),
        ({"box.fc1.weight": np.ones((16, 16), np.int8)}, r"needs box\.fc1\.weight\.scale"),
        ({"rpn.anchors": np.ones((4, 3, 4), np.float32)}, "anchors have the shape"),
    ],
)
def test_a_file_is_checked_as_a_whole(changes, message, path):
    with safetensors.safe_open(path, "numpy") as file:
        metadata = file.metadata()
    arrays = {name: array for name, array in (SPEC.weights | changes).items() if array is not None}
    safetensors.numpy.save_file(arrays, path, metadata)
    with pytest.raises(CheckpointError, match=message):
        checkpoints.load(path)


def test_every_setting_is_documented():
    page = (Path(__file__).parents[2] / "docs/settings.md").read_text()
    assert [field.name for field in dataclasses.fields(ModelConfig) if f"| `{field.name}` |" not in page] == []
