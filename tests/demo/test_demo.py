"""The bundled model, compiled as a new user compiles it."""

import json

import pytest

from tvm_mrcnn import Module, evaluate
from tvm_mrcnn.checkpoints.published import DEMO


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


@pytest.mark.shared
def test_its_mask_ap50_on_pedestrians(artifact, shared, tmp_path):
    data = shared / "data" / "pennfudan"
    assert (
        evaluate.main([str(artifact), str(data / "val.json"), str(data / "val"), "--json", str(tmp_path / "ap.json")])
        == 0
    )
    assert json.loads((tmp_path / "ap.json").read_text())["mask"]["AP50"] >= 70
