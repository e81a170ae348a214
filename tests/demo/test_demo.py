"""The bundled model, compiled as a new user compiles it."""

import dataclasses
import json

import numpy as np
import pytest

from tvm_mrcnn import Module, agreement, checkpoints, evaluate, reference
from tvm_mrcnn.checkpoints.published import DEMO
from tvm_mrcnn.runtime import read_picture


@pytest.fixture(scope="module")
def artifact(tmp_path_factory):
    from tvm_mrcnn import compile_model

    out = tmp_path_factory.mktemp("demo") / "model"
    compile_model("demo", out=out)
    return out


def test_it_is_small():
    assert DEMO.stat().st_size < 24_000_000


def test_it_finds_the_one_person_in_the_sample(artifact):
    found = Module.load(artifact)(DEMO.with_name("sample.jpg"), score_threshold=0.5)
    assert found.class_name.tolist() == ["person"]
    face, chest, flag, shuttle, helmet = (115, 225), (330, 180), (60, 20), (130, 420), (440, 400)
    assert [found.mask[0][point] for point in (face, chest, flag, shuttle, helmet)] == [True, True, False, False, False]


@pytest.mark.parametrize("part", [np.s_[:, :], np.s_[20:390, :60:-1]], ids=["whole", "mirrored"])
def test_it_gives_the_answers_of_its_torch_model(artifact, part):
    picture = np.ascontiguousarray(read_picture(DEMO.with_name("sample.jpg"), 3)[part])
    expected = reference.detect(reference.from_spec(checkpoints.load("demo")), picture)
    report = agreement.compare(Module.load(artifact)(picture), expected)
    assert report.ok and report.expected, report


@pytest.mark.parametrize("branch", ["stage2.0.conv2.offset", "stage3.1.conv2.offset", "box.pool.offset2"])
def test_its_learned_offsets_matter(artifact, branch):
    spec, picture = checkpoints.load("demo"), read_picture(DEMO.with_name("sample.jpg"), 3)
    zeroed = {key: weight.copy() for key, weight in spec.weights.items()}
    for part in ("weight", "bias"):
        zeroed[f"{branch}.{part}"][: 18 if branch.startswith("stage") else None] = 0
    rigid = reference.detect(reference.from_spec(dataclasses.replace(spec, weights=zeroed)), picture)
    assert not agreement.compare(Module.load(artifact)(picture), rigid).ok


@pytest.mark.shared
def test_its_mask_ap50_on_pedestrians(artifact, shared, tmp_path):
    data = shared / "data" / "pennfudan"
    assert (
        evaluate.main([str(artifact), str(data / "val.json"), str(data / "val"), "--json", str(tmp_path / "ap.json")])
        == 0
    )
    assert json.loads((tmp_path / "ap.json").read_text())["mask"]["AP50"] >= 70
