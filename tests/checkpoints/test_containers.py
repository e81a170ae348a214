"""Every way of saving the same weights gives the same model, and none runs code."""

import argparse
import os
import pickle
import re
import struct
import subprocess
import sys
import types
import zipfile
from collections import OrderedDict

import numpy as np
import pytest
import safetensors.torch
import torch
from checkpoints.samples import assert_same_weights, torchvision_state

from tvm_mrcnn import checkpoints
from tvm_mrcnn.checkpoints.formats.state import find_checkpoint
from tvm_mrcnn.errors import CheckpointError

STATE = torchvision_state(depth=18)
OTHER = torchvision_state(depth=18, seed=1)
EXPECTED = checkpoints.from_state(STATE).weights


def tensors(state=STATE):
    return OrderedDict((key, torch.from_numpy(array)) for key, array in state.items())


def prefixed(prefix, state=STATE):
    return {prefix + key: array for key, array in state.items()}


def save_legacy(content, path):
    torch.save(content, path, _use_new_zipfile_serialization=False)


def save_pickle(protocol):
    return lambda content, path: path.write_bytes(pickle.dumps({"model": STATE}, protocol))


SAVERS = {
    "zip": torch.save,
    "legacy": save_legacy,
    "safetensors": safetensors.torch.save_file,
    "pickled tensors": lambda content, path: path.write_bytes(pickle.dumps(content)),
    "pickled tensors, protocol 2": lambda content, path: path.write_bytes(pickle.dumps(content, 2)),
    "tuple": lambda content, path: torch.save((content, {"state": {0: {"step": torch.ones(1)}}}, 3), path),
    "list": lambda content, path: path.write_bytes(pickle.dumps([3, {"model": STATE}], 1)),
    **{f"pickle{protocol}": save_pickle(protocol) for protocol in range(6)},
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "weights.bin"  # the suffix tells nothing


@pytest.mark.parametrize("kind", SAVERS)
def test_container(kind, path):
    SAVERS[kind](tensors(), path)
    assert_same_weights(checkpoints.load(path).weights, EXPECTED)


@pytest.mark.parametrize("kind", ["zip", "legacy", "safetensors"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_other_precisions(kind, dtype, path):
    state = {key: tensor.to(dtype) for key, tensor in tensors().items()}
    SAVERS[kind](state, path)
    expected = checkpoints.from_state({key: tensor.float().numpy() for key, tensor in state.items()}).weights
    assert_same_weights(checkpoints.load(path).weights, expected)
    assert_same_weights(checkpoints.from_state(state).weights, expected)


@pytest.mark.parametrize("save", [torch.save, save_legacy])
def test_parameters_views_and_channels_last(save, path):
    flat = torch.cat([tensor.flatten() for tensor in tensors().values()])
    parts = flat.split([array.size for array in STATE.values()])
    state = {key: part.view(STATE[key].shape) for key, part in zip(STATE, parts, strict=True)}
    for key in [key for key in state if state[key].ndim == 4][::2]:
        state[key] = torch.nn.Parameter(state[key].contiguous(memory_format=torch.channels_last))
    save(state, path)
    assert_same_weights(checkpoints.load(path).weights, EXPECTED)


@pytest.mark.parametrize("protocol", [2, 5])
def test_arrays_in_other_layouts(protocol, path):
    layouts = [np.asfortranarray, lambda a: a.astype(">f4"), lambda a: np.moveaxis(np.moveaxis(a, 0, -1).copy(), -1, 0)]
    state = {key: layouts[i % 3](array) for i, (key, array) in enumerate(STATE.items())}
    path.write_bytes(pickle.dumps(state, protocol))
    assert_same_weights(checkpoints.load(path).weights, EXPECTED)


@pytest.mark.parametrize("save", [torch.save, save_legacy])
def test_tensors_saved_from_a_gpu(save, path, monkeypatch):
    monkeypatch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:1")
    save(tensors(), path)
    assert b"cuda:1" in path.read_bytes()
    assert_same_weights(checkpoints.load(path).weights, EXPECTED)


def test_python_2_pickle(path):
    class Python2(pickle._Pickler):
        """Writes text and bytes alike as its `str`."""

        def save_string(self, value):
            raw = value.encode() if isinstance(value, str) else value
            self.write(pickle.BINSTRING + struct.pack("<i", len(raw)) + raw)

        dispatch = pickle._Pickler.dispatch | {bytes: save_string, str: save_string}

    with path.open("wb") as file:
        Python2(file, 2).dump({"model": STATE})
    path.write_bytes(path.read_bytes().replace(b"numpy._core", b"numpy.core"))
    assert_same_weights(checkpoints.load(path).weights, EXPECTED)


@pytest.mark.parametrize("save", [torch.save, save_legacy])
def test_training_state_of_absent_frameworks(save, path, monkeypatch):
    framework = types.ModuleType("absent_framework")

    def make(name, *bases):
        setattr(framework, name, type(name, bases, {"__module__": framework.__name__}))
        return getattr(framework, name)

    history = make("HistoryBuffer")()
    history.log, history.methods = np.arange(3), {"min": str.upper}
    parameter = torch.nn.Parameter(torch.ones(2))
    parameter.grad = torch.ones(2)
    optimiser = torch.optim.Adam([parameter])
    optimiser.step()
    content = {
        "args": argparse.Namespace(output=path, device=torch.device("cpu"), dtype=torch.float16, classes={1, 2}),
        "optimizer": optimiser.state_dict(),
        "message_hub": {"loss": history, "best": np.float64(0.5), "names": np.array(["a", None], dtype=object)},
        "lists": make("Rows", list)([1, 2]),
        "model": make("AttributeDict", dict)(tensors()),
    }
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, framework.__name__, framework)
        save(content, path)
    assert_same_weights(checkpoints.load(path).weights, EXPECTED)


@pytest.mark.parametrize(
    "save", [torch.save, save_legacy, lambda content, path: path.write_bytes(pickle.dumps(content))]
)
def test_nothing_in_a_file_is_called(save, path, tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    save({"extra": MakesFolder(), "model": STATE}, path)
    assert_same_weights(checkpoints.load(path).weights, EXPECTED)
    assert not (tmp_path / "made").exists()


def test_torch_is_not_imported(path):
    torch.save(tensors(), path)
    code = "import sys; from tvm_mrcnn import checkpoints; checkpoints.load(sys.argv[1]); print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code, path], text=True).strip() == "False"


@pytest.mark.parametrize(
    "content",
    [
        {"state_dict": prefixed("model."), "epoch": 3},
        {"state_dict": prefixed("net.detector._orig_mod.")},
        {"model_state_dict": prefixed("module._orig_mod.module.")},
        {"checkpoint": {"model": {key.replace("backbone.", "backbone._orig_mod."): v for key, v in STATE.items()}}},
        {"model": STATE, "optimizer": {"exp_avg": OTHER}},
    ],
)
def test_nesting_and_prefixes(content, load):
    assert_same_weights(load(content).weights, EXPECTED)


FLATTENED = {"ema_" + key.replace(".", "_"): array for key, array in OTHER.items()}


@pytest.mark.parametrize(
    ("content", "said"),
    [
        ({"model": OTHER, "model_ema": prefixed("module.") | {"n_averaged": np.array(9)}}, "weights in 'model_ema'"),
        ({"model": OTHER, "ema_state_dict": STATE}, "(EMA) weights in 'ema_state_dict'"),
        ({"state_dict": prefixed("model.", OTHER) | prefixed("ema.module.")}, "weights in 'state_dict.ema'"),
        ({"meta": {}, "state_dict": STATE, "ema_state_dict": prefixed("module.", OTHER)}, "weights in 'state_dict'"),
        ({"state_dict": STATE, "current_model_state": OTHER}, "(EMA) weights in 'state_dict'"),
        ({"state_dict": STATE | FLATTENED}, "plain names"),
        ({"model": STATE, "ema_state": OTHER}, "weights in 'model'"),
        ({"model": STATE, "ema": {key: v for key, v in OTHER.items() if "running" not in key}}, "not a whole model"),
    ],
)
def test_one_whole_set_is_taken_and_named(content, said, load):
    spec = load(content)
    assert_same_weights(spec.weights, EXPECTED)
    assert said in spec.assumed[0]


def test_two_models_are_not_chosen_between(load):
    with pytest.raises(CheckpointError, match=r"several models \(student, teacher\)"):
        load(prefixed("student.") | prefixed("teacher.", OTHER))


@pytest.mark.parametrize(
    ("content", "key"),
    [
        ({"model": OTHER, "best_model": STATE}, "best_model"),
        ({"model": prefixed("net."), "model_ema": OTHER}, "model"),
        ({"state_dict": prefixed("student.", OTHER) | prefixed("teacher.")}, "teacher"),
        ((OTHER, STATE), "1"),
    ],
)
def test_a_key_chooses_the_set(content, key):
    assert_same_weights(find_checkpoint(content, "it", key).state, STATE)
    with pytest.raises(CheckpointError, match=r"names no single model in it\. It has"):
        find_checkpoint(content, "it", "absent")


BACKBONE = {key: array for key, array in STATE.items() if key.startswith("backbone.")}
ONE = np.ones(1)


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (STATE | {"criterion.weight": ONE}, "criterion.weight"),
        (prefixed("model.") | {"loss_fn.pos_weight": ONE}, "loss_fn.pos_weight"),
        (STATE | {"total_ops": ONE, "rpn.head.total_params": ONE}, "rpn.head.total_params, total_ops"),
        (prefixed("model.") | BACKBONE, "backbone.body.bn1.bias"),
        (prefixed("model.") | prefixed("features.", BACKBONE), "features.backbone.body.bn1.bias"),
        (STATE | prefixed("features.", BACKBONE), "features.backbone.body.bn1.bias"),
    ],
)
def test_what_detecting_does_not_use_is_left_out(content, said):
    found = find_checkpoint(content, "it")
    assert_same_weights(found.state, STATE)
    assert said in " ".join(found.notes)
    assert not found.warnings


def test_other_weights_are_a_doubt_outside_the_detector_and_an_error_inside(load):
    assert "adapter.weight" in find_checkpoint(prefixed("model.") | {"adapter.weight": ONE}, "it").warnings[0]
    for content in (STATE | {"adapter.weight": ONE}, prefixed("model.", STATE | {"rpn.criterion.weight": ONE})):
        with pytest.raises(CheckpointError, match=r"Surplus keys: (adapter|rpn\.criterion)\.weight"):
            load(content)


@pytest.mark.parametrize("kind", ["zip", "legacy", "safetensors", "pickle4"])
@pytest.mark.parametrize("kept", [0.0001, 0.01, 0.5, 0.9999])
def test_cut_off_file(kind, kept, path):
    SAVERS[kind](tensors(), path)
    os.truncate(path, int(path.stat().st_size * kept))
    with pytest.raises(CheckpointError, match=r"weights\.bin is cut off"):
        checkpoints.load(path)


def test_storage_shorter_than_its_tensor(path, tmp_path):
    torch.save(tensors(), tmp_path / "whole.pth")
    with zipfile.ZipFile(tmp_path / "whole.pth") as whole, zipfile.ZipFile(path, "w") as damaged:
        for name in whole.namelist():
            damaged.writestr(name, b"" if name.endswith("data/0") else whole.read(name))
    with pytest.raises(CheckpointError, match="damaged"):
        checkpoints.load(path)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"\xff\xd8\xff\xe0 a picture", "not a checkpoint"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"\n<!DOCTYPE html>", "web page"),
        (pickle.dumps([1, 2]), "holds no Mask R-CNN"),
        (pickle.dumps({"fc.weight": np.ones(2)}), r"It holds fc\.weight"),
        (pickle.dumps({"blobs": {}}), "Caffe2"),
        (pickle.dumps({"backbone.patch_embed.weight": np.ones(2)}), "patch_embed.* not those of a Mask R-CNN"),
    ],
)
def test_foreign_file(content, message, path):
    path.write_bytes(content)
    with pytest.raises(CheckpointError, match=message):
        checkpoints.load(path)


@pytest.mark.parametrize("wrap", [lambda model: model, lambda model: {"net": model}, lambda model: (3, model)])
def test_the_advice_for_a_whole_pickled_model_works(wrap, path):
    torch.save(wrap(torch.nn.Sequential(torch.nn.Linear(2, 2))), path)
    with pytest.raises(CheckpointError, match="whole pickled model") as caught:
        checkpoints.load(path)
    names = {"torch": torch, "FILE": path, "tvm_mrcnn": types.SimpleNamespace(compile_model=(compiled := []).append)}
    exec(re.search(r"model = .*eval\(\)\)", str(caught.value))[0], names)
    assert isinstance(compiled[0], torch.nn.Sequential)
    assert not compiled[0].training


@pytest.mark.parametrize("kind", ["zip", "safetensors"])
def test_a_path_that_is_not_utf8(kind, path):
    SAVERS[kind](tensors(), path)
    assert_same_weights(checkpoints.load(path.rename(path.with_name(os.fsdecode(b"caf\xe9")))).weights, EXPECTED)


def test_no_file(path):
    with pytest.raises(CheckpointError, match="does not exist"):
        checkpoints.load(path)
    with pytest.raises(CheckpointError, match="is a folder"):
        checkpoints.load(path.parent)
