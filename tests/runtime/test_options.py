"""A call's options as the runtime checks them and passes them on, and its warnings about limits."""

import dataclasses
import pickle
import re
import warnings
from pathlib import Path

import numpy as np
import pytest
from scripted_engine import scene, scripted, write_artifact

from tvm_mrcnn import InputError, Module
from tvm_mrcnn.artifact import Manifest
from tvm_mrcnn.errors import ArtifactError
from tvm_mrcnn.runtime.ceilings import Ceilings
from tvm_mrcnn.runtime.options import Options


@pytest.fixture
def manifest(tmp_path):
    return Manifest.read(Path(write_artifact(tmp_path / "model", names=("red", "7", "red"), first_class_id=5)))


@pytest.fixture
def module(tmp_path):
    with scripted():
        return Module.load(write_artifact(tmp_path / "model"))


@pytest.mark.parametrize(
    ("classes", "wanted"),
    [
        (None, [1, 1, 1]),
        ("red", [1, 0, 1]),
        (["7"], [0, 1, 0]),
        ([7], [0, 0, 1]),
        (np.array([5, 6]), [1, 1, 0]),
        (np.int64(6), [0, 1, 0]),
        ({"7", 5}, [1, 1, 0]),
        ([], [0, 0, 0]),
    ],
)
def test_classes_by_name_or_id(manifest, classes, wanted):
    assert Options.of(manifest, classes=classes).inputs(1, 1)["classes"].tolist() == wanted


def test_the_inputs(manifest):
    assert Options.of(manifest).inputs(30, 50)["limits"] == (100, 1000, 1, 0, 0)
    given = {"max_detections": 10**12, "max_proposals": 7, "masks": False, "scale": 0.25, "nms_threshold": 0.75}
    inputs = Options.of(manifest, **given).inputs(1, 50)
    assert inputs["limits"] == (21, 7, 0, 1, 13)
    assert inputs["thresholds"].tolist() == [np.float32(0.05), 0.75, 0.5]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"classes": ["gren"]}, "no class 'gren'. Did you mean green"),
        ({"classes": [0]}, "from 1 to 3, not 0"),
        ({"classes": [1.5]}, "not 1.5"),
        ({"masks": "no"}, "True or False"),
        ({"nms_threshold": 2}, "nms threshold"),
        ({"mask_threshold": np.nan}, "mask threshold"),
        ({"max_proposals": 10**9}, "max_proposals .* to 100000"),
        ({"scale": 0}, "positive"),
        ({"scale": 10**400}, "positive"),
        ({"overlap": 8}, "belongs to tile"),
        ({"tile": 1}, "tile"),
    ],
)
def test_bad_options_are_refused_even_without_an_image(module, options, message):
    with pytest.raises(InputError, match=message):
        module([], **options)


def test_a_mistyped_option(module):
    with pytest.raises(TypeError, match="Did you mean masks"):
        module(scene(), mask=False)


def test_a_scale_that_would_exhaust_memory(manifest):
    with pytest.raises(InputError, match=r"20000x10000 pixels at once.*tile"):
        Options.of(manifest, scale=100).inputs(100, 200)
    with pytest.raises(InputError, match="at once"):
        Options.of(dataclasses.replace(manifest, config=manifest.config | {"scale": 1})).inputs(9000, 9000)


def test_a_scale_beyond_a_fixed_square(manifest):
    square = dataclasses.replace(manifest, config=manifest.config | {"square_input": True, "size_divisor": 64})
    assert Options.of(square, scale=2).inputs(32, 10)["limits"][3:] == (64, 20)
    with pytest.raises(InputError, match="reads a square of 64"):
        Options.of(square, scale=2).inputs(33, 10)


@pytest.mark.parametrize(
    "options",
    [
        {"masks": False},
        {"classes": [5]},
        {"nms_threshold": 1},
        {"mask_threshold": 1},
        {"max_proposals": 5},
        {"scale": 1},
    ],
)
def test_an_older_artifact_must_be_recompiled(manifest, options):
    older = dataclasses.replace(manifest, inputs=())
    assert Options.of(older, masks=True, nms_threshold=0.5, classes=[5, 6, 7]) == Options.of(older)
    with pytest.raises(ArtifactError, match=f"{next(iter(options))}.*Recompile"):
        Options.of(older, **options)


def test_options_reach_the_result(module):
    found = module(scene(), classes=["green", 3], masks=False)
    assert found.class_name.tolist() == ["green", "blue"] and found.box_masks is None
    assert module(scene(), tile=48, max_detections=2).xyxy.tolist() == module(scene()).xyxy[:2].tolist()
    assert len(module(scene().astype(np.uint16) * 8, pixel_window=(0, 2040))) == 3


def test_an_iterator_that_reuses_its_buffer(module):
    def frames(buffer):
        for missing in ("red", "green"):
            buffer[...] = scene(**{missing: None})
            yield buffer

    assert [found.class_name[0] for found in module(frames(scene()))] == ["green", "red"]


def test_max_pixels_holds_after_pickling_too(tiny_artifact):
    module = pickle.loads(pickle.dumps(Module.load(tiny_artifact, max_pixels=100)))
    with pytest.raises(InputError, match="limit of 100 pixels"):
        module(scene())


@pytest.mark.parametrize(
    ("shape", "scores", "cutoff", "options", "advice"),
    [
        ((3024, 4032), [0.9] * 5, (1000, 0.01), {}, None),
        ((6000, 6000), [], (1000, 0.01), {}, "shrunk 7.5 times.*--tile"),
        ((100, 9000), [], (1000, 0.01), {}, "shrunk 6.8 times"),
        ((6000, 6000), [], (1000, 0.01), {"scale": 0.1}, None),
        ((600, 600), [0.9] * 100, (1000, 0.01), {}, "limit of 100 detections.*--max-detections"),
        ((600, 600), [0.9] * 30 + [0.1] * 70, (1000, 0.01), {}, None),
        ((600, 600), [0.9] * 5, (1000, 0.01), {"max_detections": 5}, None),
        ((600, 600), [0.9] * 150, (1000, 0.9), {"max_detections": 2000}, "limit of 1000 proposals.*--max-proposals"),
        ((600, 600), [0.9] * 3, (1000, 0.9), {}, None),
        ((600, 600), [0.9] * 5, (10, 0.9), {"max_proposals": 10}, None),
    ],
)
def test_each_ceiling_warns_once(manifest, shape, scores, cutoff, options, advice):
    ceilings, results = Ceilings(manifest), {"scores": np.array(scores), "proposal_cutoff": np.array(cutoff)}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            ceilings.check(shape, Options.of(manifest, **options), results)
    assert len(caught) == bool(advice)
    assert not advice or re.search(advice, str(caught[0].message))
