import functools
import json
import os
import shutil
import threading

import numpy as np
import pytest
import tiny_models
from PIL import Image

from tvm_mrcnn import artifact, compile_model, verify
from tvm_mrcnn.runtime.record import Record


@pytest.fixture
def copy(tiny_artifact, tmp_path):
    return shutil.copytree(tiny_artifact, tmp_path / "model")


@pytest.fixture
def run(command):
    return functools.partial(command, verify)


@pytest.fixture
def photos(tmp_path):
    (tmp_path / "photos").mkdir()
    for seed, shape in enumerate([(96, 128), (150, 90)]):
        Image.fromarray(tiny_models.picture(*shape, seed)).save(tmp_path / "photos" / f"{seed}.png")
    return tmp_path / "photos"


def edit_manifest(folder, edit):
    content = json.loads((folder / "manifest.json").read_text())
    edit(content)
    (folder / "manifest.json").write_text(json.dumps(content))


def renew_checksum(folder, name):
    edit_manifest(folder, lambda m: m["files"].update({name: artifact.describe_file(folder / name)}))


def test_a_sound_artifact(run, tiny_artifact):
    status, text = run(tiny_artifact)
    assert status == 0
    assert [line.split()[0] for line in text.splitlines()] == ["ok"] * 3
    assert "10 of the 10 best detections recorded at compile time" in text


def test_the_record_is_what_torchvision_finds(tiny_artifact, tiny_model):
    import torch

    record = Record.read(tiny_artifact)
    with torch.no_grad():
        (expected,) = tiny_model([tiny_models.as_tensor(record.picture)])
    np.testing.assert_allclose(record.results["boxes"][:10], expected["boxes"][:10], atol=0.05)
    np.testing.assert_allclose(record.results["scores"][:10], expected["scores"][:10], atol=1e-3)


@pytest.mark.parametrize("name", ["weights.bin", "model.so", "record.npz"])
@pytest.mark.parametrize(
    ("damage", "message"),
    [(lambda data: data[:-9] + bytes([data[-9] ^ 1]) + data[-8:], "checksum"), (lambda data: data[:999], "999 bytes")],
)
def test_changed_files(run, copy, name, damage, message):
    (copy / name).write_bytes(damage((copy / name).read_bytes()))
    status, text = run(copy)
    assert status == 1
    assert name in text
    assert message in text


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda m: m.update(format_version=99), "Upgrade"),
        (lambda m: m["target"].update(machine="riscv64"), "compiled for riscv64"),
        (lambda m: m["versions"].update(tvm="0.99.0"), "tvm 0.99.0"),
        (lambda m: m["files"].pop("record.npz"), "no recorded results"),
        (lambda m: m["files"].pop("weights.bin"), "damaged"),
        (lambda m: m.update(files=None), "damaged"),
    ],
)
def test_manifests_that_do_not_fit(run, copy, edit, message):
    edit_manifest(copy, edit)
    status, text = run(copy)
    assert status == 1
    assert message in text


@pytest.mark.parametrize("layer", ["stem", "box.fc", "mask.conv"])
def test_wrong_arithmetic_shows_though_the_checksums_hold(run, copy, layer):
    weight = next(w for w in artifact.Manifest.read(copy).weights if w["name"].startswith(layer))
    values = np.memmap(copy / "weights.bin", weight["dtype"], "r+", weight["offset"], tuple(weight["shape"]))
    values *= -1
    values.flush()
    renew_checksum(copy, "weights.bin")
    status, text = run(copy)
    assert status == 1
    assert "FAILED Built-in image" in text


def test_photos_against_torchvision(run, tiny_artifact, photos):
    status, text = run(tiny_artifact, "--images", photos)
    assert status == 0
    assert "Photos: 2 compared with torchvision, same answers" in text
    (photos / "cut.jpg").write_bytes(b"\xff\xd8")
    status, text = run(tiny_artifact, "--images", photos)
    assert status == 1
    assert "cut.jpg" in text
    assert "2 compared with torchvision, same answers" in text


def test_photos_against_other_weights(run, tiny_artifact, photos, tmp_path):
    import torch

    torch.save(tiny_models.mask_rcnn_model(seed=1).state_dict(), tmp_path / "other.pth")
    status, text = run(tiny_artifact, "--images", photos, "--weights", tmp_path / "other.pth")
    assert status == 1
    assert "0.png: DIFFERENT" in text
    assert "FAILED Photos" in text


def test_no_photos(run, tiny_artifact, tmp_path):
    assert run(tiny_artifact, "--images", tmp_path)[0] == 1
    assert "does not exist" in run(tiny_artifact, "--images", tmp_path / "absent")[1]


@pytest.mark.shared
def test_a_model_that_finds_nothing_is_still_compared_and_compiling_leaves_the_threads_alone(run, photos, tmp_path):
    import torch

    state = tiny_models.mask_rcnn_model(basic=True).state_dict()
    state["roi_heads.box_predictor.cls_score.weight"] *= 0.1  # a random model is very sure about a real photo
    state["roi_heads.box_predictor.cls_score.bias"][0] += 20
    torch.save(state, tmp_path / "shy.pth")
    before = (threading.enumerate(), os.sched_getaffinity(0))
    out = compile_model(tmp_path / "shy.pth", out=tmp_path / "shy", **tiny_models.SIZES)
    assert (threading.enumerate(), os.sched_getaffinity(0)) == before
    assert Record.read(out).results["scores"].max() < 1e-3
    status, text = run(out, "--images", photos)
    assert "ok     Built-in image: 10 of the 10" in text
    assert status == 1
    assert "That shows nothing" in text
