"""Runs the commands of docs/walkthrough.md, with the tiny model at its own sizes, and the code of docs/c-api.md."""

import json
import os
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import tiny_models
from PIL import Image

from tvm_mrcnn import Module
from tvm_mrcnn.system import host

PAGE = Path(__file__).parents[2] / "docs/walkthrough.md"
NAMES = ["nut", "bolt", "washer"]


def write_data_set(folder, module):
    """Labelled with what the model itself finds."""
    (folder / "val").mkdir()
    images, rows = [], []
    for index, (height, width) in enumerate([(96, 128), (140, 100)]):
        Image.fromarray(picture := tiny_models.picture(height, width, index)).save(folder / f"val/{index}.png")
        images.append({"id": index, "file_name": f"{index}.png", "height": height, "width": width})
        rows += module(picture, max_detections=5).to_coco(index)
    labels = [
        {**row, "id": at, "iscrowd": 0, "area": row["bbox"][2] * row["bbox"][3]} for at, row in enumerate(rows, 1)
    ]
    categories = [{"id": at, "name": name} for at, name in enumerate(NAMES, 1)]
    (folder / "val.json").write_text(json.dumps({"images": images, "annotations": labels, "categories": categories}))
    return rows


@pytest.mark.shared
def test_the_walk(tiny_checkpoint, tiny_artifact, shell, tmp_path):
    sections = PAGE.read_text().split("## On the device")
    building, using = ("".join(re.findall(r"```sh\n(.*?)```", section, re.DOTALL)) for section in sections)
    sizes = "SIZES='--min-size {min_size} --max-size {max_size}'".format(**tiny_models.SIZES)
    building = re.sub(r"(?m)^SIZES=.*", sizes, building)
    if host.suitable_target() not in ("x86-64-v3", "x86-64-v4"):
        building = re.sub(r"(?m)^TARGET=.*", f"TARGET={host.suitable_target()}", building)
    desk, device = tmp_path / "desk", tmp_path / "device"
    desk.mkdir()
    shutil.copy(tiny_checkpoint, desk / "model.pth")
    expected = write_data_set(desk, Module.load(tiny_artifact))
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"

    assert "ok     Photos: 2 compared" in shell("bash", "-euc", building, cwd=desk, PATH=path).stdout
    shutil.copytree(desk / "deploy", device / "deploy")
    shutil.copytree(desk / "val", device / "photos")
    shutil.rmtree(desk)
    assert len(re.findall(r"(?m)^ok ", shell("bash", "-ec", using, cwd=device, PATH=path).stdout)) == 3

    assert not list(device.glob("env/lib/*/site-packages/torch")) + list(device.glob("env/lib/*/site-packages/tvm"))
    assert len(list((device / "drawn").iterdir())) == 2
    best = json.loads((device / "results.json").read_text())[0]
    assert best["class_name"] == NAMES[expected[0]["category_id"] - 1]
    assert best["bbox"] == pytest.approx(expected[0]["bbox"], abs=0.05)


@pytest.mark.full
def test_the_c_api_in_a_project_of_ones_own(packed, shell, need, tmp_path):
    need("cmake")
    page = PAGE.with_name("c-api.md").read_text()
    cmake, code = (page.split(f"```{kind}\n")[1].partition("```")[0] for kind in ("cmake", "c"))
    main = "int main(int n, char** args) { static uint8_t rgb[7200]; return print_objects(args[1], rgb, 60, 40); }"
    (tmp_path / "deploy").symlink_to(packed)
    (tmp_path / "app.c").write_text(code + main)
    start = "cmake_minimum_required(VERSION 3.16)\nproject(app C)\nadd_executable(app app.c)\n"
    (tmp_path / "CMakeLists.txt").write_text(start + cmake)
    shell("sh", "-c", "cmake -B build && cmake --build build", cwd=tmp_path)
    expected = Module.load(packed / "model")(np.zeros((40, 60, 3), np.uint8), score_threshold=0.5)
    lines = shell(tmp_path / "build/app", packed / "model").stdout.splitlines()
    assert [int(line[-1]) for line in lines] == expected.mask[:, 20, 30].tolist() != []
