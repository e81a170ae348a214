"""The packed wheel in a new environment, with neither torch nor TVM's compiler."""

import json
import shutil
from pathlib import Path

import pytest
import tiny_models
from PIL import Image

import tvm_mrcnn
from tvm_mrcnn import compile_model, predict

pytestmark = pytest.mark.shared

MEMORY = """
import sys
from pathlib import Path

def megabytes(field):
    return int(Path("/proc/self/status").read_text().split(field + ":")[1].split()[0]) * 1024 / 1e6
"""


def test_it_brings_only_small_dependencies(device):
    names = {path.name.partition("-")[0].lower() for path in device.parent.glob("lib/*/site-packages/*.dist-info")}
    assert names == {"tvm_mrcnn", "apache_tvm_ffi", "numpy", "pillow", "typing_extensions"}


def test_predict_gives_what_it_gives_on_the_host(device, shell, tiny_artifact, tmp_path):
    Image.fromarray(tiny_models.picture(120, 90)).save(picture := tmp_path / "a.png")
    arguments = [str(tiny_artifact), str(picture), "--json"]
    shell(device / "tvm-mrcnn", "predict", *arguments, tmp_path / "device.json", "--draw", tmp_path / "drawn")
    assert predict.main([*arguments, str(tmp_path / "host.json")]) == 0
    assert json.loads((tmp_path / "device.json").read_text()) == json.loads((tmp_path / "host.json").read_text()) != []
    assert (tmp_path / "drawn/a.png").is_file()


def test_verify(device, shell, tiny_artifact, tmp_path):
    command = [device / "python", "-m", "tvm_mrcnn.verify"]
    assert "10 of the 10" in shell(*command, tiny_artifact).stdout
    assert "machine that compiles" in shell(*command, tiny_artifact, "--images", tmp_path, status=1).stderr
    copy = shutil.copytree(tiny_artifact, tmp_path / "model")
    manifest = json.loads((copy / "manifest.json").read_text())
    manifest["versions"]["tvm"] = "0.99.0"
    (copy / "manifest.json").write_text(json.dumps(manifest))
    assert "compiled with tvm 0.99.0" in shell(*command, copy, status=1).stderr


def test_compiling_is_refused_in_words(device, shell):
    assert "invalid choice" in shell(device / "tvm-mrcnn", "compile", status=2).stderr
    code = "import tvm_mrcnn\ntry: tvm_mrcnn.compile_model\nexcept ImportError as error: print(error)"
    assert "runtime-only" in shell(device / "python", "-c", code).stdout


def test_memory_is_flat_over_2000_frames_of_changing_size(device, shell, tiny_artifact, tmp_path):
    Image.fromarray(tiny_models.picture(400, 400)).save(tmp_path / "a.png")
    code = f"""{MEMORY}
import numpy as np
from PIL import Image
from tvm_mrcnn import Module

module, scene = Module.load(sys.argv[1], threads=1), np.asarray(Image.open(sys.argv[2]))
for frame, (height, width) in enumerate(np.random.default_rng(0).integers(30, 400, (2000, 2)), 1):
    found = module(scene[:height, :width], max_detections=10)
    assert found.mask.any()
    if frame % 200 == 0:
        print(megabytes("VmRSS"))
"""
    first, *later = map(float, shell(device / "python", "-c", code, tiny_artifact, tmp_path / "a.png").stdout.split())
    assert len(later) == 9
    assert max(later) < first + 4  # a leak of one small picture per frame would be 5 MB


def test_the_demo_model_runs_in_under_250_mb(device, shell, tmp_path):
    code = f"{MEMORY}\nfrom tvm_mrcnn import predict\nassert predict.main(sys.argv[1:]) == 0\nprint(megabytes('VmHWM'))"
    artifact, sample = compile_model(out=tmp_path / "demo"), Path(tvm_mrcnn.__file__).with_name("demo") / "sample.jpg"
    outputs = ["--json", tmp_path / "found.json", "--draw", tmp_path / "drawn"]
    peak = float(shell(device / "python", "-c", code, artifact, sample, "--threads", "4", *outputs).stdout)
    assert json.loads((tmp_path / "found.json").read_text())[0]["score"] > 0.9
    assert peak < 250
