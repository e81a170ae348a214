"""The manual's links, commands and Python examples. The walkthrough, the services and tracking have their own tests."""

import argparse
import importlib
import json
import re
import shlex
import shutil
from pathlib import Path

import av
import numpy as np
import pytest
import tiny_models
from PIL import Image

from tvm_mrcnn import Module

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
_COMMAND = r"(?m)^    (?:\.venv/bin/)?(?:tvm-mrcnn |python -m tvm_mrcnn\.)(.*)"
# These need a GPU, another machine or minutes, so only their options are checked. So are summaries of options.
_PARSED_ONLY = r"^(tune|rpc|pack)\b|--(target|precision|peers?|operators|scaling|set|min-size)\b|deploy/"
# These need a GPU, MMDetection or a command line.
_NOT_RUN = r"artifacts/gpu|from mmdet|sys\.argv"


def commands(page):
    text = re.sub(r"\\\n +", "", page.read_text())
    lines = (re.sub(r"\s+#.*", "", line) for line in re.findall(_COMMAND, text))
    return [line for line in lines if not re.search(r"\[(--|[A-Z])", line)]


def examples(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)


def run(line):
    name, *arguments = shlex.split(line)
    return importlib.import_module(f"tvm_mrcnn.{name}").main(arguments)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            titles = re.findall(r"(?m)^#+ (.*)", target.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles], file


@pytest.mark.parametrize("line", [line for page in PAGES for line in commands(page)])
def test_a_command_takes_its_options(line, monkeypatch):
    def stopping(parse):
        def stop(parser, arguments):
            raise StopIteration(parse(parser, arguments))

        return stop

    for name in ("parse_args", "parse_intermixed_args"):
        monkeypatch.setattr(argparse.ArgumentParser, name, stopping(getattr(argparse.ArgumentParser, name)))
    with pytest.raises(StopIteration):
        run(line)


@pytest.fixture
def desk(tiny_checkpoint, tiny_artifact, tmp_path, monkeypatch):
    """A folder with every file that the manual names."""
    monkeypatch.chdir(tmp_path)
    shutil.copy(tiny_checkpoint, "model.pth")
    for name in ("ARTIFACT", "artifacts/model"):
        shutil.copytree(tiny_artifact, name)
    pixels = tiny_models.picture(96, 128)
    for name in ("street.jpg", "photos/a.jpg", "scans/b.tif", "slide.tif", "val/0.png", "val/1.png"):
        Path(name).parent.mkdir(exist_ok=True)
        Image.fromarray(pixels).save(name)
    Image.fromarray(pixels[..., 0].astype(np.uint16) * 16).save("scan.tif")
    rows = [row for index in (0, 1) for row in Module.load(tiny_artifact)(pixels, max_detections=3).to_coco(index)]
    labels = {
        "images": [{"id": index, "file_name": f"{index}.png", "height": 96, "width": 128} for index in (0, 1)],
        "annotations": [{**row, "id": at, "iscrowd": 0} for at, row in enumerate(rows, 1)],
        "categories": [{"id": at, "name": f"class_{at}"} for at in (1, 2, 3)],
    }
    Path("val.json").write_text(json.dumps(labels))
    with av.open("clip.mp4", "w") as clip:
        stream = clip.add_stream("mpeg4", 10, width=128, height=96)
        for frame in [av.VideoFrame.from_ndarray(np.roll(pixels, step, 1), "rgb24") for step in range(3)] + [None]:
            clip.mux(stream.encode(frame))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("page", [page for page in PAGES if commands(page) or examples(page)], ids=lambda p: p.name)
def test_a_page_runs(page, desk, tiny_model):
    """Its commands in order, and then its examples, with the tiny model at its own sizes."""
    sizes = " --min-size {min_size} --max-size {max_size}".format(**tiny_models.SIZES)
    for line in commands(page):
        if not re.search(_PARSED_ONLY, line):
            assert run(line + sizes * line.startswith("compile")) == 0, line
    names = {"model": tiny_model, "torch": importlib.import_module("torch"), "Module": Module}
    for example in examples(page):
        code = compile(example, page.name, "exec")
        if not re.search(_NOT_RUN, example):
            exec(code, names)
