"""The C library, built from a packed folder: through its example, and call by call."""

import dataclasses
import gc
import hashlib
import json
import os
import shutil
import tarfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import family_models
import numpy as np
import pytest
import tiny_models
from c_api import Api, rows
from PIL import Image
from toy_artifact import write_toy

from tvm_mrcnn import Module, artifact, checkpoints, compile_model
from tvm_mrcnn.runtime.engine import Engine
from tvm_mrcnn.runtime.record import Record
from tvm_mrcnn.system import host

pytestmark = pytest.mark.shared

PICTURE = tiny_models.picture(101, 139)


@pytest.fixture(scope="module")
def built(packed, build_c):
    return build_c(packed)


@pytest.fixture(scope="module")
def api(built):
    return Api(built / "libtvm_mrcnn.so")


@pytest.fixture
def model(api, tiny_artifact):
    yield (model := api.load(bytes(tiny_artifact), 2, 0))
    api.free(model)


@pytest.fixture
def copy(tiny_artifact, tmp_path):
    return shutil.copytree(tiny_artifact, tmp_path / "modèle")


def edit_manifest(folder, edit):
    content = json.loads((folder / "manifest.json").read_text())
    edit(content)
    (folder / "manifest.json").write_text(json.dumps(content, ensure_ascii=False), encoding="utf-8-sig")


@pytest.mark.parametrize("shape", [(101, 139), (300, 37)])
def test_the_example_gives_the_results_of_python(built, detect_c, copy, shape):
    edit_manifest(copy, lambda m: m.update(class_names=['a "b"', "猫", "c\\d"]))
    picture = tiny_models.picture(*shape)
    found, names = detect_c([built / "detect"], copy, picture)
    expected = Module.load(copy)(picture)
    assert len(expected) > 10
    assert names == expected.class_name.tolist()
    for field in ("xyxy", "confidence", "class_id", "mask"):
        np.testing.assert_array_equal(getattr(found, field), getattr(expected, field))


def test_the_example_needs_no_python(built, shell):
    libraries = shell("ldd", built / "detect").stdout
    assert "python" not in libraries.replace(str(built), "")
    assert f"{built}/libtvm_runtime.so" in libraries


def test_the_example_reports_errors(built, shell, tiny_artifact, tmp_path):
    Image.fromarray(PICTURE[:, :, 0]).save(grey := tmp_path / "grey.pgm")
    grey.write_bytes(grey.read_bytes().replace(b"P5\n", b"P5\n# a comment\n#\n", 1))
    assert "takes 3 channels, not 1" in shell(built / "detect", tiny_artifact, grey, status=1).stderr
    assert "has no manifest.json" in shell(built / "detect", tmp_path, grey, status=1).stderr
    grey.write_bytes(grey.read_bytes()[:-1])
    assert "cannot be read" in shell(built / "detect", tiny_artifact, grey, status=1).stderr


def test_limits_strides_and_empty_results(api, model, tiny_artifact):
    module, crop = Module.load(tiny_artifact), PICTURE[5:90, 7:100]
    assert api.channels(model) == 3
    assert api.rows(api.call(model, crop, 0.3, 7)) == rows(module(crop, score_threshold=0.3, max_detections=7)) != []
    assert api.rows(api.call(model, PICTURE, 1)) == []
    assert api.rows(api.call(model, crop, 0.9, 2**31 - 1)) == rows(
        module(crop, score_threshold=0.9, max_detections=999)
    )


OPTIONS = [{"masks": False}, {"classes": [3, 1]}, {"classes": []}, {"max_proposals": 9}, {"scale": 0.75}]


@pytest.mark.parametrize("options", [*OPTIONS, {"nms_threshold": 0.25}, {"mask_threshold": 0.75}], ids=str)
def test_options_give_the_results_of_python(api, model, tiny_artifact, options):
    pictures = [PICTURE, PICTURE[5:91, 7:100]]
    found = api.batch(model, pictures, **options)
    assert found == [*map(rows, Module.load(tiny_artifact)(pictures, **options))] != api.batch(model, pictures)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"classes": [0]}, "classes are 1 to 3"),
        ({"scale": 0}, "scale"),
        ({"scale": 1000}, "at once"),
        ({"max_proposals": 0}, "max_proposals"),
        ({"nms_threshold": 2}, "nms threshold"),
        ({"size": 0}, "TVM_MRCNN_OPTIONS"),
    ],
)
def test_bad_options(api, model, options, message):
    assert message in api.batch(model, [PICTURE], **options)


def test_pixel_types_and_class_ids(api, model, tiny_artifact):
    assert api.pixel_type(model) == 0
    assert "takes uint8 values" in api.batch(model, [PICTURE, PICTURE.astype(np.uint16)])
    assert api.class_id(model, Module.load(tiny_artifact).class_names[2].encode()) == 2
    assert api.class_id(model, b"unicorn") == -1 and b"no class 'unicorn'" in api.last_error()


@pytest.mark.parametrize("pixel_type", ["uint16", pytest.param("float32", marks=pytest.mark.full)])
def test_deep_pixels_and_keypoints_give_the_results_of_python(api, tmp_path, pixel_type):
    settings = tiny_models.SIZES | family_models.LIMITS | {"pixel_type": pixel_type, "pixel_range": 2040}
    spec = checkpoints.from_state(family_models.keypoint_model().state_dict(), settings)
    out = compile_model(spec, out=tmp_path / "model")
    model, deep = api.load(bytes(out), 1, 0), (PICTURE.astype(pixel_type) * 8 + 3)[:, 5:]
    found, record = Module.load(out)(deep), Record.read(out)
    assert api.batch(model, [deep]) == [rows(found)] and found.keypoints.size
    assert record.picture.dtype == pixel_type and record.picture.max() > 1000 and record.compare(Engine(out)).ok
    record.results["keypoints"] += 1
    assert not record.compare(Engine(out)).ok
    assert api.call(model, PICTURE) is None and f"takes {pixel_type} values" in api.last_error().decode()
    api.free(model)


def test_format_1_loads_and_refuses_the_newer_options(api, tmp_path):
    with tarfile.open(next(Path(__file__).with_name("artifacts").glob("format-1-*"))) as tar:
        for entry in filter(tarfile.TarInfo.isfile, tar):
            (tmp_path / Path(entry.name).name).write_bytes(tar.extractfile(entry).read())
    model = api.load(bytes(tmp_path), 1, 0)
    assert api.rows(api.call(model, PICTURE)) == rows(Module.load(tmp_path)(PICTURE)) != []
    assert all("Recompile" in api.batch(model, [PICTURE], **options) for options in OPTIONS)
    api.free(model)


def test_subnormals_count_as_zero_on_every_thread_and_any_path_serves(api, tmp_path):
    folder = write_toy(tmp_path / "toy", score=1e-40).rename(tmp_path / os.fsdecode(b"caf\xe9"))
    dataclasses.replace(artifact.Manifest.read(folder), source={"weights": str(folder)}).write(folder)
    model = api.load(bytes(folder), 4, 0)
    assert api.rows(api.call(model, PICTURE))[0][0] == [0, 0, 139, 101]
    assert np.float32(1e-30) * np.float32(1e-10) * np.float32(1e30) > 0
    api.free(model)


def test_one_model_from_many_threads(api, model, tiny_artifact):
    pictures = [tiny_models.picture(40 + 9 * seed, 120 - 7 * seed, seed) for seed in range(12)]
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda picture: api.rows(api.call(model, picture)), pictures))
    assert found == list(map(rows, Module.load(tiny_artifact)(pictures)))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((0, 5, 3, 0, -1, -1), b"not 0x5"),
        ((2**30, 2**30, 3, 0, -1, -1), b"pixels"),
        ((5, 5, 4, 0, -1, -1), b"3 channels, not 4"),
        ((5, 5, 3, 5, -1, -1), b"stride of 5"),
        ((5, 5, 3, -15, -1, -1), b"stride"),
        ((5, 5, 3, 0, 50, -1), b"threshold"),
        ((5, 5, 3, 0, np.nan, -1), b"threshold"),
        ((5, 5, 3, 0, -1, 0), b"max_detections"),
    ],
)
def test_bad_arguments(api, model, arguments, message):
    assert api.run(model, PICTURE.ctypes.data, *arguments) is None
    assert message in api.last_error()


def test_null_and_other_bad_handles(api, model, tiny_artifact):
    assert api.call(None, PICTURE) is api.run(model, None, 5, 5, 3, 0, -1, -1) is api.load(None, 0, 0) is None
    assert api.load(bytes(tiny_artifact), -1, 0) is api.load(bytes(tiny_artifact), 0, 1) is None
    assert not api.get(None, 0)
    api.free(None)
    api.free_result(None)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda m: m.update(format_version=99), "format version 99"),
        (lambda m: m["target"].update(machine="riscv64"), "compiled for riscv64"),
        (lambda m: m["target"].update(cpu_features=["avx9000"]), r"lacks (avx9000)"),
        (lambda m: m["versions"].update(tvm="0.99.0"), "compiled with tvm 0.99.0"),
        (lambda m: m["versions"].update(tvm_ffi="2.0.0"), "compiled with tvm_ffi 2.0.0"),
        (lambda m: m["weights"][0].update(offset=4), "misplaced"),
        (lambda m: m["weights"][-1].update(shape=[2**40, 2**40]), "misplaced"),
        (lambda m: m.update(target=None), "damaged"),
        (lambda m: m.update(arrays={"inputs": []}), "takes arrays"),
        (lambda m: m.pop("class_names"), "lacks class_names"),
        (lambda m: m["inputs"].append("weather"), "input weather is unknown"),
        (lambda m: m["outputs"].remove("bits"), "lacks the output bits"),
    ],
)
def test_manifests_that_do_not_fit(api, copy, edit, message):
    edit_manifest(copy, edit)
    assert api.load(bytes(copy), 1, 0) is None
    assert message in api.last_error().decode()


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("model.so", lambda data: data[:5000], b"has 5000 bytes"),
        ("model.so", lambda data: data[:-1] + b"x", b"checksum"),
        ("weights.bin", lambda data: b"", b"has 0 bytes"),
        ("manifest.json", lambda data: data[:50], b"damaged"),
        ("manifest.json", lambda data: b"[" * 10**6, b"nested too deeply"),
    ],
)
def test_damaged_files(api, copy, name, damage, message):
    (copy / name).write_bytes(damage((copy / name).read_bytes()))
    assert api.load(bytes(copy), 1, 0) is None
    assert message in api.last_error()


@pytest.mark.parametrize("size", [1, 55, 56, 63, 64, 119, 120])
def test_checksums_at_the_ends_of_blocks(api, copy, size):
    (copy / "model.so").write_bytes(data := bytes(range(255, 255 - size, -1)))
    entry = {"size": size, "sha256": hashlib.sha256(data).hexdigest()}
    edit_manifest(copy, lambda m: m["files"].update({"model.so": entry}))
    assert api.load(bytes(copy), 1, 0) is None
    assert b"Failed to load" in api.last_error()


def test_replacing_a_loaded_artifact_that_has_no_masks(api, tmp_path):
    first = api.load(bytes(write_toy(tmp_path / "toy", 1, 0.25)), 1, 0)
    second = api.load(bytes(write_toy(tmp_path / "toy", 2, 0.75)), 1, 0)
    assert api.rows(api.call(first, PICTURE)) == [([0, 0, 139, 101], 0.25, "first", b"", [])]
    assert api.rows(api.call(second, PICTURE)) == [([0, 0, 139, 101], 0.75, "second", b"", [])]
    api.free(first)
    api.free(second)


@pytest.mark.parametrize("threads", [0, 3])
def test_freeing_ends_the_threads_and_mappings_and_spares_the_results(api, copy, threads):
    gc.collect()
    before, affinity = {*Path("/proc/self/task").iterdir()}, os.sched_getaffinity(0)
    model = api.load(bytes(copy), threads, 0)
    expected, result = api.rows(api.call(model, PICTURE)), api.call(model, PICTURE)
    assert len({*Path("/proc/self/task").iterdir()} - before) == (threads or host.default_threads())
    assert os.sched_getaffinity(0) == affinity
    assert f"{copy}/{artifact.WEIGHTS}" in Path("/proc/self/maps").read_text()
    api.free(model)
    assert str(copy) not in Path("/proc/self/maps").read_text()
    assert api.rows(result) == expected
