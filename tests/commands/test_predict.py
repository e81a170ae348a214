import contextlib
import json
import os
import signal
import sys
import tracemalloc
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image
from pycocotools import mask as rle
from scripted_engine import ScriptedEngine, data_set, save, scene, scripted, write_artifact

from tvm_mrcnn import Module, predict
from tvm_mrcnn.commands.batch import inputs, pipeline, progress, writers
from tvm_mrcnn.errors import Error


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_artifact(tmp_path / "model")
    with scripted():
        yield


def run(*arguments):
    return predict.main(["model", *arguments])


def rows(name="out.json"):
    return json.loads(Path(name).read_text())


def pictures_in(name="out.json"):
    return list(dict.fromkeys((row["image_id"], row["file_name"]) for row in rows(name)))


def files(folder):
    return sorted(str(path.relative_to(folder)) for path in Path(folder).rglob("*") if path.is_file())


def film(name, frames, ticks=None, rotation=0, codec="libx264"):
    with av.open(name, "w") as container:
        stream = container.add_stream(codec, 10)
        stream.height, stream.width = frames[0].shape[:2]
        stream.pix_fmt = "yuv444p"
        if rotation:
            stream.set_display_rotation(rotation)
        for pixels, tick in zip(frames, ticks or range(len(frames)), strict=True):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), format="rgb24")
            frame.pts, frame.time_base = tick, Fraction(1, 10)
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return name


def test_coco_results():
    assert run(save(Path("a.png")), "--json", "new/out.json") == 0
    red, green, blue = rows("new/out.json")
    assert (red["file_name"], red["image_id"], red["category_id"], red["bbox"]) == ("a.png", 0, 1, [4, 8, 24, 32])
    assert (green["class_name"], blue["score"]) == ("green", pytest.approx(0.3))
    np.testing.assert_array_equal(rle.decode(red["segmentation"]), scene()[..., 0] == 255)
    assert files("new") == ["out.json"]


def test_files_folders_and_patterns():
    for name in ("in/B.PNG", "in/sub/写真.png", "in/.hidden.png", "more/x/1.png", "more/2.png", "odd[1].png"):
        save(Path(name))
    Path("in/notes.txt").write_text("no picture")
    Path("in/sub/loop").symlink_to("..")
    assert run("odd[1].png", "in", "--json", "out.json", "more/**/*.png", "in/B.PNG") == 0
    assert pictures_in() == list(enumerate(["odd[1].png", "in/B.PNG", "in/sub/写真.png", "more/2.png", "more/x/1.png"]))


def test_without_outputs_it_prints(capsys):
    save(Path(os.fsdecode(b"caf\xe9\x1b.png")))
    assert run(".") == 0
    assert capsys.readouterr().out == "caf\\udce9\\x1b.png: 1 red, 1 green\n"


@pytest.mark.parametrize(
    ("options", "names"),
    [
        (["--threshold", "0.5"], ["red", "green"]),
        (["--classes", "Blue", "red"], ["red", "blue"]),
        (["--classes", "blue,green", "--threshold", "0.5"], ["green"]),
        (["--max-detections", "1"], ["red"]),
        (["--threshold", "1"], []),
    ],
)
def test_filters(options, names):
    assert run(save(Path("a.png")), "--json", "out.json", *options) == 0
    assert [row["class_name"] for row in rows()] == names


@pytest.mark.parametrize(("name", "message"), [("gren", "Did you mean green"), ("", "no class"), (",", "no class")])
def test_unknown_class(name, message):
    with pytest.raises(Error, match=message):
        run(save(Path("a.png")), "--classes", name)


def test_bad_inputs_are_reported_and_skipped(capsys):
    save(Path("in/a.png"))
    save(Path("in/d.png"))
    Path("in/b.jpg").write_text("no picture")
    Path("in/c.mp4").write_text("no video")
    Path("empty").mkdir()
    assert run("in", "gone.jpg", "empty", "*.gif", "--json", "out.json", "--draw", "drawn") == 1
    assert pictures_in() == [(0, "in/a.png"), (3, "in/d.png")]
    assert files("drawn") == ["a.png", "d.png"]
    errors = capsys.readouterr().err
    assert all(name in errors for name in ("b.jpg", "c.mp4", "gone.jpg", "empty", "*.gif", "Skipped 5"))


def test_a_run_that_does_nothing_keeps_the_earlier_results():
    Path("out.json").write_text("[1]")
    assert run("gone.jpg", "--json", "out.json") == 1
    assert rows() == [1]


def test_equal_names_get_their_own_outputs():
    for name in ("in/a/x.png", "in/b/x.png", "in/b/x.jpg", "in/b/x.bmp"):
        save(Path(name))
    assert run("in/a", "in/b", "--draw", "drawn", "--masks", "masks") == 0
    assert files("drawn") == ["a/x.png", "b/x.jpg", "b/x.png", "b/x.png.png"]
    assert len(files("masks")) == 4
    assert run("in/a", "in/b", "--draw", "both", "--masks", "both") == 0
    assert len(files("both")) == 8


@pytest.mark.parametrize(
    "options",
    [
        ["--draw", "images"],
        ["--masks", "link"],
        ["--json", "images/0.png"],
        ["--json", "model/manifest.json"],
        ["--json", "labels.json", "--annotations", "labels.json"],
        ["--json", "images"],
        ["--draw", "labels.json"],
        ["--json", "labels.json"],
        ["--json", "-"],
        ["--draw", "drawn.jpg"],
    ],
)
def test_no_input_is_overwritten(tmp_path, options):
    data_set(tmp_path)
    Path("link").symlink_to("images")
    before = {name: Path(name).read_bytes() for name in files(".")}
    with pytest.raises(Error, match=options[0]):
        run("images", *options)
    assert {name: Path(name).read_bytes() for name in files(".")} == before


@pytest.mark.parametrize(
    ("option", "name"),
    [
        ("--draw", "a.jpg"),
        ("--draw", "b.png"),
        ("--draw", "c.mp4"),
        ("--masks", "a.png"),
        ("--masks", "c.frames/000001.png"),
    ],
)
def test_only_earlier_outputs_are_replaced(option, name):
    noise = np.random.default_rng(0).integers(0, 256, (120, 160, 3), np.uint8)  # for files past their metadata's size
    sources = [save(Path("a.jpg"), noise), save(Path("b.png"), noise), film("c.mp4", [noise] * 2)]
    for _ in range(2):
        assert run(*sources, option, "out") == 0
    path = Path("out", name)
    film(str(path), [scene()]) if path.suffix == ".mp4" else save(path)
    mine = path.read_bytes()
    with pytest.raises(Error, match=f"{name}, which `predict` did not write"):
        run(*sources, option, "out")
    assert path.read_bytes() == mine


def test_names_of_the_greatest_length():
    assert run(*(save(Path("n" * 251 + suffix)) for suffix in (".jpg", ".png")), "--masks", "masks") == 0
    assert len(files("masks")) == 2


@pytest.mark.parametrize("argument", ["in", "in/**/*.png", "in/*"])
def test_outputs_inside_the_input_folder_are_not_read_back(argument):
    save(Path("in/a.png"))
    for _ in range(2):
        assert run(argument, "--draw", "in/drawn") == 0
    assert files("in") == ["a.png", "drawn/a.png"]


@pytest.mark.parametrize(("options", "shown"), [([], 2), (["--threshold", "0.1"], 3)])
def test_drawings_and_masks_are_upright(options, shown):
    exif = Image.Exif()
    exif[0x0112] = 6
    assert run(save(Path("a.png"), np.rot90(scene()), exif=exif), "--draw", "drawn", "--masks", "masks", *options) == 0
    with Image.open("masks/a.png") as masks, Image.open("drawn/a.png") as drawn:
        np.testing.assert_array_equal(masks, sum((scene()[..., c] == 255) * (c + 1) for c in range(shown)))
        assert drawn.size == (80, 60) and not drawn.getexif()
        assert (drawn.getpixel((52, 52)) != (0, 0, 255)) == (shown == 3)


def test_annotations_give_the_ids(tmp_path, capsys):
    data_set(tmp_path, pictures=2)
    save(Path("images/stranger.png"))
    assert run("images", "--annotations", "labels.json", "--json", "out.json") == 1
    assert pictures_in() == [(100, "0.png"), (99, "1.png")]
    assert [row["category_id"] for row in rows()] == [40, 2, 17] * 2
    assert "stranger.png matches no" in capsys.readouterr().err


@pytest.mark.parametrize("shards", [("0/3", "1/3", "2/3"), ("1/3", "2/3", "3/3"), [f"{i}/6" for i in range(6)]])
def test_shards_cover_everything_once(tmp_path, shards):
    data_set(tmp_path)
    run("images", "--json", "out.json")
    merged = []
    for shard in shards:
        assert run("images", "--shard", shard, "--json", f"{shard[0]}.json") == 0
        merged += rows(f"{shard[0]}.json")
    assert sorted(merged, key=lambda row: row["image_id"]) == rows()


@pytest.mark.parametrize("options", [["--shard", "4/3"], ["--shard", "0/0"], ["--shard", "1"], ["--threshold", "50"]])
def test_bad_options(options):
    with pytest.raises(SystemExit):
        run("a.png", *options)


def on_call(monkeypatch, number, action):
    calls, real = [], ScriptedEngine.run

    def counted(*arguments):
        calls.append(None)
        if len(calls) == number:
            action()
        return real(*arguments)

    monkeypatch.setattr(ScriptedEngine, "run", counted)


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


def test_video_keeps_its_frames_and_their_times():
    frames = [scene(61, 81, red=(8 + 8 * step, 24, 24 + 8 * step, 56), green=None, blue=None) for step in range(4)]
    assert run(film("a.mkv", frames, [0, 1, 5, 6]), "--json", "out.json", "--draw", "drawn", "--masks", "masks") == 0
    assert [(row["frame"], row["time"]) for row in rows()] == [(0, 0), (1, 0.1), (2, 0.5), (3, 0.6)]
    np.testing.assert_allclose([row["bbox"][0] for row in rows()], [8, 16, 24, 32], atol=1)
    assert files("masks") == [f"a.frames/00000{index}.png" for index in range(4)]
    with av.open("drawn/a.mp4") as container:
        drawn = list(container.decode(video=0))
    assert [frame.time for frame in drawn] == pytest.approx([0, 0.1, 0.5, 0.6])
    assert drawn[0].to_ndarray(format="rgb24")[45, 16, 2] > 60  # the red rectangle has a blue tint


@pytest.mark.parametrize("turns", [1, 2, 3])
def test_a_phones_video_is_turned_upright(turns):
    # FFmpeg's display rotation is counter-clockwise, as NumPy's is.
    assert run(film("a.mp4", [np.rot90(scene(), -turns)], rotation=90 * turns), "--json", "out.json") == 0
    assert rows()[0]["segmentation"]["size"] == [60, 80]
    np.testing.assert_allclose(rows()[0]["bbox"], [4, 8, 24, 32], atol=1)


def test_a_cut_off_video_is_reported(capsys):
    data = Path(film("a.mkv", [scene()] * 60, codec="ffv1")).read_bytes()
    Path("a.mkv").write_bytes(data[: len(data) // 2])
    assert run("a.mkv", "--json", "out.json") == 1
    assert "a.mkv is cut off" in capsys.readouterr().err
    assert 10 < rows()[-1]["frame"] < 40


def test_a_damaged_frame_does_not_end_the_video(capsys):
    with av.open(film("a.mp4", [scene()] * 9)) as container:
        packet = list(container.demux())[3]
    with Path("a.mp4").open("r+b") as file:
        file.seek(packet.pos)
        file.write(b"\xff" * packet.size)
    assert run("a.mp4", "--json", "out.json") == 1
    assert "1 frame(s) could not be decoded" in capsys.readouterr().err
    assert rows()[-1]["time"] == 0.8


def test_a_killed_run_would_leave_valid_results():
    source = inputs.Source(Path("a.png"), 0, "a.png")
    with contextlib.closing(writers.CocoResults(Path("out.json"), None)) as writer:
        for count in (3, 6):
            writer.write(pipeline.Frame(source, scene()), Module.load("model")(scene()))
            assert len(rows(next(Path().glob("out.json.*.partial")))) == count


def test_memory_does_not_grow_with_a_videos_length():
    peaks = []
    for count in (10, 10, 150):
        film("a.mp4", [scene(120, 160)] * count)
        tracemalloc.start()
        run("a.mp4", "--json", "out.json")
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert len(rows()) == 450
    assert peaks[2] - peaks[1] < 8 * scene(120, 160).nbytes


def test_without_pyav_only_videos_fail(monkeypatch, capsys):
    film("a.mp4", [scene()])
    monkeypatch.setitem(sys.modules, "av", None)
    assert run("a.mp4", save(Path("b.png")), "--json", "out.json") == 1
    assert "pip install av" in capsys.readouterr().err
    assert pictures_in() == [(1, "b.png")]


@pytest.mark.parametrize(("terminal", "rich", "bar"), [(False, True, False), (True, False, False), (True, True, True)])
def test_progress(tmp_path, monkeypatch, capsys, terminal, rich, bar):
    data_set(tmp_path)
    monkeypatch.setattr(progress, "_LOG_EVERY", 0)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal)
    monkeypatch.setenv("TERM", "xterm")
    if not rich:
        monkeypatch.setitem(sys.modules, "rich", None)
    run("images", "--json", "out.json")
    errors = capsys.readouterr().err
    assert "4/4" in errors and "pictures/s, ETA 0:00:00" in errors
    assert ("\x1b" in errors) == bar
