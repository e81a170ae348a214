"""`predict` as a process, on a compiled model."""

import json
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

import tvm_mrcnn
from tvm_mrcnn import Module
from tvm_mrcnn.agreement import compare

# The process reports its own peak: that of wait4 starts from the parent's size.
MEASURED = """
import sys
from tvm_mrcnn import predict

status = predict.main(sys.argv[1:])
print(next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")))
sys.exit(status)
"""


def photo(path, size):
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (9, 12, 3), np.uint8)).resize(size).save(path)


def python(folder, *arguments):
    return subprocess.run([sys.executable, *arguments], cwd=folder, capture_output=True, text=True, timeout=240)


def test_good_and_bad_files(tiny_artifact, tmp_path):
    photo(tmp_path / "good.jpg", (90, 70))
    (tmp_path / "bad.jpg").write_text("no picture")
    done = python(tmp_path, "-m", "tvm_mrcnn.predict", tiny_artifact, ".", "--json", "out.json", "--draw", "drawn")
    assert done.returncode == 1 and "bad.jpg is not an image" in done.stderr and "Traceback" not in done.stderr
    wanted = Module.load(tiny_artifact)(tmp_path / "good.jpg").to_coco(image_id=1)
    rows = json.loads((tmp_path / "out.json").read_text())
    assert wanted and [{key: row[key] for key in wanted[0]} for row in rows] == wanted


def test_a_folder_that_is_no_artifact(tmp_path):
    done = python(tmp_path, "-m", "tvm_mrcnn", "predict", ".", "a.jpg")
    assert done.returncode == 1 and done.stderr.startswith("error: ") and "has no manifest.json" in done.stderr


def test_100_detections_on_a_large_photo_take_under_1_gb(tiny_artifact, tmp_path):
    photo(tmp_path / "large.jpg", (4000, 3000))
    limits = ["--threshold", "0", "--max-detections", "100"]
    done = python(tmp_path, "-c", MEASURED, tiny_artifact, "large.jpg", "--json", "out.json", *limits)
    assert done.returncode == 0, done.stderr
    rows = json.loads((tmp_path / "out.json").read_text())
    assert [row["segmentation"]["size"] for row in rows] == [[3000, 4000]] * 100
    assert int(done.stdout) * 1024 < 1e9


@pytest.mark.full
def test_a_model_of_four_channels(tmp_path):
    import tiny_models
    import torch

    mean, std = [0.4, 0.5, 0.45, 0.3], [0.2, 0.3, 0.25, 0.35]
    model = tiny_models.mask_rcnn_model(basic=True, channels=4, image_mean=mean, image_std=std)
    torch.save(model.state_dict(), tmp_path / "model.pth")
    settings = {"pixel_mean": mean, "pixel_std": std}
    artifact = tvm_mrcnn.compile_model(
        tmp_path / "model.pth", out=tmp_path / "model", settings=settings, **tiny_models.SIZES
    )
    pixels = tiny_models.picture(96, 128, channels=4)
    Image.fromarray(pixels).save(tmp_path / "four.png")
    photo(tmp_path / "three.png", (90, 70))
    with torch.no_grad():
        report = compare(Module.load(artifact)(tmp_path / "four.png"), model([tiny_models.as_tensor(pixels)])[0])
    assert report.ok and report.expected, report
    done = python(tmp_path, "-m", "tvm_mrcnn.predict", artifact, "*.png", "--draw", "drawn")
    assert done.returncode == 1 and "takes 4 channels, not 3" in done.stderr
    assert [path.name for path in (tmp_path / "drawn").iterdir()] == ["four.png"]
