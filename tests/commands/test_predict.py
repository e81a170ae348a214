import json
import os
import sys
from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image
from predicting import files, on_call, pictures_in, rows, run
from pycocotools import mask as rle
from scripted_engine import data_set, save, scene
from videos import film

from tvm_mrcnn.commands.batch import progress
from tvm_mrcnn.errors import Error

pytestmark = pytest.mark.usefixtures("workplace")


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
        (["--classes", "3", "green,1", "--threshold", "0.8"], ["red"]),
        (["--classes", "3", "--max-detections", "1"], ["blue"]),
        (["--threshold", "1"], []),
    ],
)
def test_filters(options, names):
    assert run(save(Path("a.png")), "--json", "out.json", *options) == 0
    assert [row["class_name"] for row in rows()] == names


@pytest.mark.parametrize(
    ("name", "message"), [("gren", "Did you mean green"), ("", "no class"), (",", "no class"), ("0", "from 1 to 3")]
)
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
    assert "4/4" in errors and "images/s, ETA 0:00:00" in errors
    assert ("\x1b" in errors) == bar


def test_an_older_artifact_filters_classes_after_the_limit():
    manifest = json.loads(Path("model/manifest.json").read_text())
    manifest["inputs"] = ["picture", "score_threshold", "max_detections"]
    Path("model/manifest.json").write_text(json.dumps(manifest))
    assert run(save(Path("a.png")), "--json", "out.json", "--classes", "green", "3", "--max-detections", "2") == 0
    assert [row["class_name"] for row in rows()] == ["green"]
    for option in (["--no-masks"], ["--tile", "64"], ["--nms-threshold", "0.1"]):
        with pytest.raises(Error, match="Recompile"):
            run("a.png", *option)


def test_options_reach_the_model(monkeypatch):
    calls = on_call(monkeypatch, 0, None)
    flags = "--nms-threshold 0.25 --mask-threshold 0.75 --max-proposals 2,000 --scale 0.5 --no-masks"
    assert run(save(Path("a.png")), "--json", "out.json", *flags.split()) == 0
    ((_, _, got),) = calls
    assert (got.nms_threshold, got.mask_threshold, got.max_proposals, got.scale) == (0.25, 0.75, 2000, 0.5)
    assert not got.masks and rows() and not any("segmentation" in row for row in rows())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--no-masks --masks out", "Leave --masks out"),
        ("--overlap 8", "--tile"),
        ("--tile 64 --overlap 64", "overlap"),
        ("--scale 0", "scale"),
        ("--pixel-window 9 1", "pixel_window"),
        ("--simplify 1", "--geojson"),
        ("--json out --csv out", "another option"),
    ],
)
def test_options_that_cannot_work_are_refused_at_once(options, message):
    with pytest.raises(Error, match=message):
        run("gone.png", *options.split())


def test_a_device_by_name_gets_a_hint(capsys):
    with pytest.raises(SystemExit):
        run("a.png", "--device", "cuda")
    assert "compile --target cuda" in capsys.readouterr().err


@pytest.mark.parametrize("tiles", [[], ["--tile", "64"]])
@pytest.mark.parametrize("window", [["-10", "2047"], ["auto"]])
def test_a_sensors_range(window, tiles, capsys):
    np.save("a.npy", scene().astype(np.uint16) * 8)
    assert run("--pixel-window", *window, "a.npy", *tiles, "--draw", "drawn", "--json", "out.json") == 0
    assert [row["bbox"] for row in rows()] == [[4, 8, 24, 32], [40, 4, 32, 16], [44, 32, 16, 24]]
    assert np.asarray(Image.open("drawn/a.png"))[-1, 0, 0] == pytest.approx(100, abs=2)
    assert "warning" not in capsys.readouterr().err


def test_a_warning_is_one_line_and_comes_once(capsys):
    for name in "abc":
        np.save(name, scene().astype(np.uint16) * 8)
    assert run(".") == 0
    warning, summary = capsys.readouterr().err.splitlines()
    assert warning.startswith("warning: ") and "--pixel-window" in warning and summary.startswith("Ran 3")


def test_tiles_of_an_image_past_the_limit_on_pixels(monkeypatch, capsys):
    monkeypatch.setattr(progress, "_LOG_EVERY", 0)
    pixels = scene(100, 200, red=(30, 20, 170, 40), green=(150, 70, 160, 80), blue=None)
    tifffile.imwrite("a.tif", pixels, tile=(32, 32))
    assert run("a.tif", "--max-pixels", "1e4") == 1
    assert "a.tif: An image of 200x100 is past the limit of 10,000 pixels" in capsys.readouterr().err
    assert run("a.tif", "--max-pixels", "1e4", "--tile", "64", "--json", "out.json", "--draw", "drawn") == 0
    assert [(row["bbox"], row["area"]) for row in rows()] == [([30, 20, 140, 20], 2800), ([150, 70, 10, 10], 100)]
    assert "0/1, tile 3/8, ETA" in capsys.readouterr().err and files("drawn") == ["a.png"]
    assert run("a.tif", "--max-pixels", "1e4", "--tile", "64", "--masks", "masks") == 1
    assert "--geojson" in capsys.readouterr().err


def test_paths_that_are_not_utf_8(tmp_path):
    odd = os.fsdecode(b"caf\xe9")
    save(Path(odd, f"{odd}.png"))
    Path(film("a.mp4", [scene()])).rename(f"{odd}/{odd}.mp4")
    outputs = [f"--{name}={odd}.{name}" for name in ("json", "jsonl", "csv", "geojson", "draw", "masks")]
    assert run(odd, *outputs) == 0
    assert [name for _, name in pictures_in(f"{odd}.json")] == [f"{odd}/{odd}.mp4", f"{odd}/{odd}.png"]
    assert files(f"{odd}.draw") == [f"{odd}.mp4", f"{odd}.png"]
    assert "caf\\udce9.png" in Path(f"{odd}.csv").read_text(encoding="utf-8")
