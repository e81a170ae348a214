"""What a run of `predict` leaves when it fails, or is stopped."""

import contextlib
import errno
import json
import os
import resource
import signal
from pathlib import Path

import av
import pytest
from PIL import Image
from predicting import files, on_call, pictures_in, rows, run
from scripted_engine import ScriptedEngine, data_set, save, scene
from videos import film

from tvm_mrcnn import Detections, Module
from tvm_mrcnn.commands.batch import inputs, pipeline, writers
from tvm_mrcnn.errors import Error

pytestmark = pytest.mark.usefixtures("workplace")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_run_keeps_what_it_finished(monkeypatch, number):
    on_call(monkeypatch, 4, lambda: signal.raise_signal(number))
    handler = signal.getsignal(number)
    assert run(save(Path("a.png")), film("b.mp4", [scene()] * 9), "--json", "out.json", "--draw", "drawn") == 130
    assert [row.get("frame") for row in rows()[::3]] == [None, 0, 1, 2]
    assert files("drawn") == ["a.png", "b.mp4"]
    with av.open("drawn/b.mp4") as container:
        assert len(list(container.decode(video=0))) == 3
    assert signal.getsignal(number) == handler


def test_a_failed_run_keeps_what_it_finished(tmp_path, monkeypatch):
    def fail():
        raise Error("no room")

    data_set(tmp_path)
    on_call(monkeypatch, 3, fail)
    with pytest.raises(Error, match="no room"):
        run("images", "--json", "out.json")
    assert len(pictures_in()) == 2


def test_a_killed_run_would_leave_valid_results():
    source = inputs.Source(Path("a.png"), 0, "a.png")
    with contextlib.closing(writers.CocoResults(Path("out.json"), None)) as writer:
        for count in (3, 6):
            writer.write(pipeline.Frame(source, scene()), Module.load("model")(scene()))
            assert len(rows(next(Path().glob("out.json.*.partial")))) == count


def fail(error):
    def action():
        raise error

    return action


def kept(capsys):
    (partial,) = Path().glob("out.json.*.partial")
    assert partial.name in capsys.readouterr().err
    return partial


def test_a_failed_drawing_leaves_the_earlier_results(tmp_path, monkeypatch, capsys):
    data_set(tmp_path)
    Path("out.json").write_text("[1]")
    on_call(monkeypatch, 2, fail(OSError(errno.ENOSPC, "No space")), Image.Image, "save")
    with pytest.raises(OSError, match=r"drawn/1\.png"):
        run("images", "--json", "out.json", "--draw", "drawn")
    assert rows() == [1] and len(pictures_in(kept(capsys))) == 2 and files("drawn") == ["0.png"]


def test_an_interrupted_run_leaves_every_earlier_file(monkeypatch):
    arguments = [film("a.mp4", [scene()] * 6), "--json=o/a.json", "--csv=o/a.csv", "--jsonl=o/a.jsonl", "--draw=o"]
    assert run(*arguments) == run(*arguments) == 0
    earlier = {name: Path("o", name).read_bytes() for name in files("o")}
    assert len(earlier) == 4
    on_call(monkeypatch, 2, lambda: signal.raise_signal(signal.SIGINT))
    assert run(*arguments) == 130
    assert next(Path("o").glob("a.jsonl.*.earlier")).read_bytes() == earlier.pop("a.jsonl")
    assert len(Path("o/a.jsonl").read_text().splitlines()) == 2
    assert {name: Path("o", name).read_bytes() for name in earlier} == earlier
    assert len(list(Path("o").glob("*.partial"))) == 3


def test_an_interruption_does_not_wait_for_every_tile(monkeypatch):
    calls = on_call(monkeypatch, 2, lambda: signal.raise_signal(signal.SIGINT))
    assert run(save(Path("a.png"), scene(300, 300)), "--tile", "64") == 130
    assert len(calls) == 2


def test_a_full_disk_keeps_the_rows_so_far(tmp_path, capsys):
    data_set(tmp_path)
    run("images", "--json", "out.json")
    whole, before = rows(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (Path("out.json").stat().st_size * 5 // 8, before[1]))
    try:
        with pytest.raises(OSError) as caught:
            run("images", "--json", "out.json")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert caught.value.filename == "out.json"
    assert rows() == whole and rows(kept(capsys)) == whole[:6]


@pytest.mark.parametrize("mounted", [False, True])
def test_a_replaced_file_keeps_its_permissions(monkeypatch, mounted):
    Path("out.json").write_text("[1]" + " " * 10_000)
    Path("out.json").chmod(0o640)
    if mounted:  # as a rename onto a file that is mounted by itself fails
        on_call(monkeypatch, 1, fail(OSError(errno.EBUSY, "Busy")), Path, "replace")
    assert run(save(Path("a.png")), "--json", "out.json") == 0
    assert len(rows()) == 3 and Path("out.json").stat().st_mode & 0o777 == 0o640 and not list(Path().glob("*.partial"))


def test_results_into_a_pipe():
    source, sink = os.pipe()
    assert run(save(Path("a.png")), "--json", f"/dev/fd/{sink}") == 0
    os.close(sink)
    with os.fdopen(source) as file:
        assert len(json.load(file)) == 3


@pytest.mark.parametrize(("owner", "name"), [(Image, "open"), (ScriptedEngine, "run"), (Detections, "draw")])
def test_an_image_that_exhausts_memory_does_not_end_the_run(tmp_path, monkeypatch, capsys, owner, name):
    data_set(tmp_path)
    on_call(monkeypatch, 2, fail(MemoryError()), owner, name)
    assert run("images", "--draw", "drawn") == 1
    assert files("drawn") == ["0.png", "2.png", "3.png"]
    assert "images/1.png needs more memory" in capsys.readouterr().err
