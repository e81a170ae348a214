"""`predict --jsonl`, `--csv` and `--geojson`."""

import contextlib
import csv
import json
from pathlib import Path

import numpy as np
import pytest
import shapely
import tifffile
from predicting import files, rows, run
from scripted_engine import save, scene, write_artifact
from shapely.geometry import shape
from videos import film

from tvm_mrcnn import Module, predict
from tvm_mrcnn.commands.batch import inputs, pipeline, writers
from tvm_mrcnn.errors import Error

pytestmark = pytest.mark.usefixtures("workplace")


def table(encoding="utf-8"):
    with Path("out.csv").open(encoding=encoding, newline="") as file:
        return list(csv.DictReader(file))


def shapes(name="out/a.geojson"):
    return [shape(feature["geometry"]) for feature in rows(name)["features"]]


@pytest.mark.parametrize("name", ["-", "new/out.jsonl"])
def test_a_line_for_every_image_and_frame(name, capsys):
    sources = [save(Path("a.png")), film("b.mp4", [scene() * 0, scene()])]
    assert run(*sources, "--jsonl", name, "--json", "out.json") == 0
    lines = list(map(json.loads, (capsys.readouterr().out if name == "-" else Path(name).read_text()).splitlines()))
    assert [(line["file_name"], line.get("frame"), len(line["detections"])) for line in lines] == [
        ("a.png", None, 2),
        ("b.mp4", 0, 0),
        ("b.mp4", 1, 2),
    ]
    assert [{"file_name": "a.png", **row} for row in lines[0]["detections"]] == rows()[:2]


def test_a_line_can_be_read_as_soon_as_it_is_done():
    frame = pipeline.Frame(inputs.Source(Path("a.png"), 0, "a.png"), scene())
    with contextlib.closing(writers.JsonLines(Path("out.jsonl"), None)) as writer:
        writer.write(frame, Module.load("model")(scene()))
        assert len(rows("out.jsonl")["detections"]) == 3


def test_a_row_per_object():
    pixels = scene()
    pixels[8:24, 4:16] = 100  # leaves an L of three blocks of 12x16
    assert run(save(Path("a.png"), pixels), "--csv", "out.csv") == 0
    red, green = table()
    assert list(red.values())[:3] == ["a.png", "1", "red"] and green["class_name"] == "green"
    assert {name: float(value) for name, value in list(red.items())[3:]} == pytest.approx(
        {"score": 0.9, "x1": 4, "y1": 8, "x2": 28, "y2": 40, "area": 576, "centroid_x": 18, "centroid_y": 26.67}
    )
    assert run("a.png", film("b.mp4", [scene()] * 2), "--csv", "out.csv", "--classes", "red") == 0
    assert [(row["frame"], row["time"]) for row in table()] == [("", ""), ("0", "0.0"), ("1", "0.1")]


def test_names_stay_text_in_a_spreadsheet(tmp_path):
    other = write_artifact(tmp_path / "other", ["=1+1", "-2", 'grün, "hell"\n'])
    assert predict.main([other, save(Path("@a.png")), "--csv", "out.csv", "--threshold", "0"]) == 0
    assert Path("out.csv").read_bytes().startswith(b"\xef\xbb\xbf")
    assert [(row["file_name"], row["class_name"]) for row in table("utf-8-sig")] == [
        ("'@a.png", "'=1+1"),
        ("'@a.png", "'-2"),
        ("'@a.png", 'grün, "hell"\n'),
    ]


def test_features_with_holes_and_parts():
    pixels = scene()
    pixels[16:24, 10:20] = pixels[:24, 50:54] = 100
    assert run(save(Path("a.png"), pixels), film("b.mp4", [scene()]), "--geojson", "out") == 0
    assert files("out") == ["a.geojson", "b.frames/000000.geojson"]
    red, green = shapes()
    assert red.is_valid and red.exterior.is_ccw and [ring.is_ccw for ring in red.interiors] == [False]
    assert green.is_valid and len(green.geoms) == 2
    x, y = np.meshgrid(np.arange(80) + 0.5, np.arange(60) + 0.5)
    for channel, polygon in enumerate((red, green)):
        np.testing.assert_array_equal(shapely.contains_xy(polygon, x, y), pixels[..., channel] == 255)
    properties = rows("out/a.geojson")["features"][0]["properties"]
    assert (properties["classification"]["name"], properties["measurements"]) == ("red", {"score": 0.9, "area": 688})


def test_simpler_polygons_and_boxes():
    y, x = np.mgrid[:60, :80]
    save(Path("a.png"), (np.hypot(x - 40, y - 30) < 20)[..., None] * np.uint8([255, 0, 0]))
    found = []
    for options in ([], ["--simplify", "1"], ["--no-masks"]):
        assert run("a.png", "--geojson", "out", *options) == 0
        found += shapes()
    exact, simple, box = found
    assert len(simple.exterior.coords) < len(exact.exterior.coords) / 2 and exact.hausdorff_distance(simple) <= 1
    assert box.equals(shapely.box(21, 11, 60, 50))


def test_a_users_own_polygons_are_not_overwritten():
    Path("a.geojson").write_text('{"type": "FeatureCollection", "features": []}')
    with pytest.raises(Error, match="did not write"):
        run(save(Path("a.png")), "--geojson", ".")


NORTH_UP = {33550: (0.5, 2.0, 0.0), 33922: (0.0, 0.0, 0.0, 500000.0, 4000000.0, 0.0)}
TURNED = {34264: (0.0, 2.0, 0.0, 10.0, 0.5, 0.0, 0.0, 20.0, *[0.0] * 7, 1.0)}


@pytest.mark.parametrize(
    ("tags", "keys", "bounds", "crs", "warning"),
    [
        (NORTH_UP, {1024: 1, 1025: 1, 3072: 32633}, (500002, 3999920, 500014, 3999984), "32633", ""),
        (NORTH_UP, {1024: 1, 1025: 2, 3072: 32633}, (500001.75, 3999921, 500013.75, 3999985), "32633", ""),
        (TURNED, {1024: 2, 2048: 4326}, (26, 22, 90, 34), "4326", ""),
        (TURNED, {1024: 1, 2048: 4326, 3072: 32767}, (26, 22, 90, 34), "", "no EPSG code"),
        ({33922: NORTH_UP[33922] * 3}, {1024: 1, 3072: 32633}, (4, 8, 28, 40), "", "control points"),
        ({}, {1024: 1}, (4, 8, 28, 40), "", ""),
    ],
)
def test_a_geotiff_gives_map_coordinates(tags, keys, bounds, crs, warning, capsys):
    directory = [1, 1, 0, len(keys), *(number for key, value in keys.items() for number in (key, 0, 1, value))]
    extra = [(code, "d", len(values), values) for code, values in tags.items()]
    tifffile.imwrite("a.tif", scene(), extratags=[*extra, (34735, "H", len(directory), directory)])
    assert run("a.tif", "--geojson", "out") == 0
    red = shapes()[0]
    assert red.bounds == pytest.approx(bounds, abs=1e-6) and red.exterior.is_ccw
    assert rows("out/a.geojson").get("crs", {"properties": {"name": ""}})["properties"]["name"].split(":")[-1] == crs
    errors = capsys.readouterr().err
    assert warning in errors and ("warning" in errors) == bool(warning)
