import os
import sys
import tracemalloc
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest
from predicting import files, pictures_in, rows, run
from scripted_engine import save, scene
from videos import film, moving

from tvm_mrcnn import Module

pytestmark = pytest.mark.usefixtures("workplace")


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
    assert (
        run(
            film("a.mp4", [np.rot90(scene(), -turns)], prepare=lambda s: s.set_display_rotation(90 * turns)),
            "--json",
            "out.json",
        )
        == 0
    )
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


@pytest.mark.parametrize("turns", range(4))
@pytest.mark.parametrize("axis", [0, 1])
def test_a_mirrored_video_is_shown_as_players_show_it(turns, axis):
    def mirror(stream):
        stream.set_display_rotation(90 * turns, vflip=axis == 0, hflip=axis == 1)

    assert run(film("a.mp4", [np.rot90(np.flip(scene(), axis), -turns)] * 2, prepare=mirror), "--json", "out.json") == 0
    np.testing.assert_allclose([row["bbox"] for row in rows()[::3]], [[4, 8, 24, 32]] * 2, atol=1)


# Kr and Kb, from the standards, and FFmpeg's number for each.
@pytest.mark.parametrize(("tag", "kr", "kb"), [(1, 0.2126, 0.0722), (6, 0.299, 0.114), (9, 0.2627, 0.0593)])
@pytest.mark.parametrize("full", [False, True])
def test_colours_follow_the_videos_matrix_and_range(tag, kr, kb, full):
    red, green, blue = colour = (200, 60, 30)
    luma = kr * red + (1 - kr - kb) * green + kb * blue
    chroma = np.array([(blue - luma) / (1 - kb), (red - luma) / (1 - kr)]) / 2
    values = [luma, *128 + chroma] if full else [16 + luma * 219 / 255, *128 + chroma * 224 / 255]
    with av.open("a.mkv", "w") as container:
        stream = container.add_stream("ffv1", 10)
        stream.width, stream.height, stream.pix_fmt = 32, 32, "yuv444p"
        stream.codec_context.colorspace, stream.codec_context.color_range = tag, 1 + full
        planes = np.round(values).astype(np.uint8).repeat(32 * 32).reshape(3, 32, 32)
        container.mux(stream.encode(av.VideoFrame.from_ndarray(planes, format="yuv444p")) + stream.encode(None))
    (found,) = Module.load("model").stream("a.mkv")
    np.testing.assert_allclose(found.image[16, 16], colour, atol=2)


@pytest.mark.parametrize(("degrees", "aspect"), [(0, Fraction(4, 3)), (90, Fraction(3, 4))])
def test_a_drawn_video_keeps_the_pixel_aspect(degrees, aspect):
    def stretch(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(4, 3)
        stream.set_display_rotation(degrees)

    assert run(film("a.mp4", [scene()], prepare=stretch), "--draw", "drawn") == 0
    with av.open("drawn/a.mp4") as container:
        assert container.streams.video[0].sample_aspect_ratio == aspect


def test_a_video_too_wide_for_the_encoder_is_drawn_smaller():
    assert run(film("a.mkv", [scene(20, 20000)], codec="ffv1"), "--draw", "drawn") == 0
    with av.open("drawn/a.mp4") as container:
        assert next(container.decode(video=0)).to_ndarray(format="rgb24").shape == (8, 8190, 3)


@pytest.mark.parametrize(
    ("name", "codec"),
    [
        ("a.avi", "mjpeg"),
        ("a.avi", "mpeg4"),
        ("a.avi", "libx264"),
        ("a.mp4", "libx264"),
        ("a.mkv", "mjpeg"),
        ("a.flv", "libx264"),
    ],
)
@pytest.mark.parametrize("within", [0, 3])
def test_a_short_video_that_is_cut_off(name, codec, within, capsys):
    options = {"movflags": "faststart"} if name == "a.mp4" else {}
    assert run(film(name, moving(28), codec=codec, rate=30, options=options)) == 0
    with av.open(name) as container:
        end = list(container.demux())[12].pos
    os.truncate(name, end + within)
    assert run(name) == 1
    assert f"{name} is cut off" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["a.avi", "a.mp4", "a.mkv", "a.flv", "a.ts"])
def test_a_whole_video_with_pauses_is_not_called_cut_off(name):
    assert run(film(name, moving(6), [0, 1, 2, 20, 21, 50]), "--json", "out.json") == 0
    assert [row["frame"] for row in rows()] == list(range(6))


def test_every_nth_frame():
    assert run(film("a.mp4", moving(8)), "--every", "3", "--json", "out.json", "--draw", "drawn") == 0
    assert [(row["frame"], row["time"]) for row in rows()] == [(0, 0), (3, 0.3), (6, 0.6)]
    np.testing.assert_allclose([row["bbox"][0] for row in rows()], [0, 6, 12], atol=1)
    with av.open("drawn/a.mp4") as container:
        assert [frame.time for frame in container.decode(video=0)] == pytest.approx([0, 0.3, 0.6])
