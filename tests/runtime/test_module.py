"""A compiled Mask R-CNN, through `Module`."""

import io
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tvm_mrcnn import Module
from tvm_mrcnn.runtime.engine import Engine
from tvm_mrcnn.runtime.options import Options


def noise(height, width, seed=0):
    coarse = np.random.default_rng(seed).integers(0, 256, (8, 8, 3), np.uint8)
    return np.asarray(Image.fromarray(coarse).resize((width, height)))


def assert_equal(got, wanted):
    for name in ("xyxy", "confidence", "class_id", "class_name", "mask"):
        np.testing.assert_array_equal(getattr(got, name), getattr(wanted, name), strict=True)


@pytest.fixture(scope="module")
def module(tiny_artifact):
    with Module.load(tiny_artifact, threads=1) as loaded:
        yield loaded


def test_results(module):
    found = module(noise(70, 90))
    n = len(found)
    assert n > 1 and (np.diff(found.confidence) <= 0).all()
    assert (found.xyxy.shape, found.xyxy.dtype, found.confidence.dtype) == ((n, 4), np.float32, np.float32)
    assert found.class_name.tolist() == [module.class_names[label] for label in found.class_id]
    assert (found.mask.shape, found.mask.dtype) == ((n, 70, 90), bool) and found.mask.any()
    assert all(0 <= m.probabilities.min() <= m.probabilities.max() <= 1 for m in found.box_masks)


def test_nothing_found(module):
    found = module(noise(70, 90), score_threshold=1)
    assert (found.xyxy.shape, found.xyxy.dtype, found.class_id.dtype) == ((0, 4), np.float32, np.int64)
    assert (found.mask.shape, found.mask.dtype, found.class_name.dtype.kind) == ((0, 70, 90), bool, "U")
    assert found.to_coco() == found.to_polygons() == []


def test_limits_equal_filtering_afterwards(module):
    picture = noise(70, 90)
    found = module(picture)
    threshold = found.confidence[len(found) // 2]
    assert_equal(module(picture, score_threshold=threshold), found[found.confidence > threshold])
    assert_equal(module(picture, max_detections=1), found[:1])
    assert_equal(module(picture, max_detections=10**12)[: len(found)], found)


def test_no_picture_affects_another(module, tiny_artifact):
    blank = np.zeros((64, 64, 3), np.uint8)
    pictures = [blank, noise(150, 61), blank, noise(1, 1), noise(40, 2000), noise(2000, 40), noise(33, 47)]
    for picture, found in zip(pictures, module(pictures), strict=True):
        assert_equal(found, Module.load(tiny_artifact, threads=1)(picture))
        height, width = picture.shape[:2]
        assert (found.xyxy >= 0).all() and (found.xyxy <= np.array([width, height] * 2) * (1 + 1e-6)).all()


def test_every_carrier_gives_the_same_result(module, tmp_path):
    picture = noise(70, 90)
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(picture)).save(path := tmp_path / "a.png", exif=exif)
    found = module(picture)
    for other in (path, path.read_bytes(), Image.open(io.BytesIO(path.read_bytes())), np.asfortranarray(picture)):
        assert_equal(module(other), found)
    assert_equal(module(picture[..., ::-1], bgr=True), found)
    assert not np.array_equal(module(picture[..., ::-1]).confidence, found.confidence)


def test_the_thread_count_changes_no_result(module, tiny_artifact):
    assert_equal(Module.load(tiny_artifact, threads=2)(noise(70, 90)), module(noise(70, 90)))


def test_profile_covers_every_call(tiny_artifact):
    engine = Engine(tiny_artifact, threads=1)
    times = engine.profile(noise(70, 90), Options.of(engine.manifest, max_detections=3))
    assert len(times) == len(engine.manifest.calls)
    assert 3 in {call.rows for call in times} and all(call.seconds > 0 for call in times)


def resident_mib():
    return int(Path("/proc/self/statm").read_text().split()[1]) / 256


@pytest.mark.parametrize("frames", [60, pytest.param(2000, marks=pytest.mark.full)])
def test_memory_is_flat_over_frames_of_changing_size(module, frames):
    rng, picture = np.random.default_rng(0), noise(400, 400)
    for height, width in [(400, 400), (400, 200), (200, 400), (300, 400), (400, 300)]:
        module(picture[:height, :width])
    before = resident_mib()
    for height, width in rng.integers(20, 400, (frames, 2)):
        module(picture[:height, :width])
    assert resident_mib() - before < 10
