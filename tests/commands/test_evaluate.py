import io
import json
import sys
import unicodedata
from pathlib import Path

import numpy as np
import pytest
from pycocotools import mask as rle
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from scripted_engine import data_set, save, scene, scripted, write_artifact

from tvm_mrcnn import evaluate, predict
from tvm_mrcnn.coco.annotations import Annotations
from tvm_mrcnn.coco.categories import map_categories
from tvm_mrcnn.coco.scoring import METRICS
from tvm_mrcnn.errors import InputError


@pytest.fixture(autouse=True)
def labels(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_artifact(tmp_path / "model")
    with scripted():
        yield data_set(tmp_path)


def scores(labels=None, *options, model="model", status=0):
    if labels is not None:
        Path("labels.json").write_text(json.dumps(labels))
    assert evaluate.main([model, "labels.json", "images", "--json", "scores.json", *options]) == status
    return json.loads(Path("scores.json").read_text())


def both(result):
    return round(result["box"]["AP"], 6), round(result["mask"]["AP"], 6)


@pytest.mark.parametrize("first_class_id", [0, 1])
def test_exact_detections_score_100(tmp_path, first_class_id):
    assert both(scores(model=write_artifact(tmp_path / "other", first_class_id=first_class_id))) == (100, 100)


def test_every_figure_is_that_of_pycocotools(labels, capsys):
    rng = np.random.default_rng(0)
    for entry in labels["annotations"]:
        entry["bbox"] = (entry["bbox"] + rng.uniform(-3, 3, 4)).tolist()
        entry["segmentation"] = [(entry["segmentation"][0] + rng.uniform(-4, 4, 8)).tolist()]
    labels["annotations"][0]["iscrowd"] = 1
    result, printed = scores(labels), capsys.readouterr().out
    predict.main(["model", "images", "--annotations", "labels.json", "--json", "rows.json"])
    for kind, name in (("bbox", "box"), ("segm", "mask")):
        truth = COCO("labels.json")
        evaluation = COCOeval(truth, truth.loadRes("rows.json"), kind)
        for category in (None, *result[name]["per_class"]):
            if category:
                evaluation.params.catIds = [category["category_id"]]
            evaluation.evaluate(), evaluation.accumulate(), evaluation.summarize()
            figures = METRICS[:2] if category else METRICS
            wanted = [None if share < 0 else pytest.approx(100 * share) for share in evaluation.stats]
            assert [(category or result[name])[figure] for figure in figures] == wanted[: len(figures)]
        assert 10 < result[name]["AP"] < 90
        assert f"{result[name]['AP']:.2f}" in printed and "green" in printed


def test_two_artifacts(tmp_path, capsys):
    result = scores(None, "--compare", write_artifact(tmp_path / "other", ["red", "blue", "green"]))
    assert both(result) == (100, 100) and both(result["compared"]) == (33.333333, 33.333333)
    assert "-66.67" in capsys.readouterr().out


def test_nothing_found():
    for index in range(4):
        save(Path(f"images/{index}.png"), scene() * 0)
    assert both(scores()) == (0, 0)


def test_box_ap_alone_where_either_side_has_no_masks(tmp_path, labels):
    assert "mask" not in scores(model=write_artifact(tmp_path / "boxes", has_masks=False))
    for entry in labels["annotations"]:
        entry["segmentation"] = []
    result = scores(labels)
    assert "mask" not in result and result["box"]["AP"] == pytest.approx(100)


def test_unusable_pictures_are_reported_and_left_out(capsys):
    save(Path("images/1.png"), np.rot90(scene()))
    Path("images/2.png").unlink()
    result = scores(status=1)
    assert (result["pictures"], result["skipped"], both(result)) == (2, ["1.png", "2.png"], (100, 100))
    assert "1.png is 60x80, and its annotation says 80x60" in capsys.readouterr().err


def test_shards_merge(labels, capsys):
    labels["annotations"][0]["bbox"][2] = 15
    whole = scores(labels)
    for index in (0, 1):
        predict.main(
            ["model", "images", "--annotations", "labels.json", "--shard", f"{index}/2", "--json", f"{index}.json"]
        )
    assert scores(None, "--results", "1.json", "0.json") == whole
    scores(None, "--results", "1.json")
    assert "2 of 4 images have no rows" in capsys.readouterr().err
    with pytest.raises(InputError, match="each shard once"):
        scores(None, "--results", "0.json", "1.json", "0.json")
    predict.main(["model", "images", "--json", "plain.json"])
    with pytest.raises(InputError, match="predict --annotations"):
        scores(None, "--results", "plain.json")


def test_inputs_are_not_overwritten():
    with pytest.raises(InputError, match="is an input"):
        evaluate.main(["model", "labels.json", "images", "--json", "labels.json"])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_other_annotations_are_not_overwritten(labels, encoding):
    Path("train.json").write_text(json.dumps(labels), encoding)
    with pytest.raises(InputError, match="holds COCO annotations"):
        evaluate.main(["model", "labels.json", "images", "--json", "train.json"])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_annotations_as_editors_save_them(tmp_path, labels, encoding):
    labels["categories"][0]["name"] = "зелёный"
    labels["images"][0]["file_name"] = "été.png"
    Path("images/0.png").rename("images/été.png")
    text = "\n" + json.dumps(labels, indent=2, ensure_ascii=False) + "\n\n"
    Path("labels.json").write_bytes(text.replace("\n", "\r\n").encode(encoding))
    assert both(scores(model=write_artifact(tmp_path / "other", ["Red", "Зелёный", "blue"]))) == (100, 100)


def test_annotations_as_labelling_tools_write_them(labels):
    for image in labels["images"]:
        image.update(id=str(image["id"]), file_name=f"C:\\data\\{image['file_name']}", width="80", height=60.0)
    for entry in labels["annotations"]:
        entry["id"] = 0
        del entry["area"], entry["iscrowd"]
    first, second, third, fourth, fifth = labels["annotations"][:5]
    first["segmentation"] = {"size": [60, 80], "counts": [248, *[32, 28] * 23, 32, 4800 - 248 - 60 * 23 - 32]}
    second["segmentation"] = rle.encode(np.asfortranarray(scene()[..., 1] == 255))
    second["segmentation"]["counts"] = second["segmentation"]["counts"].decode()
    third["segmentation"].insert(0, [1, 1, 2, 2])
    del fourth["segmentation"], fifth["bbox"]
    labels["categories"].append({"id": 0, "name": "red"})
    assert both(scores(labels)) == (100, 100)


def test_ids_as_text_break_ties_as_numbers_do(labels):
    labels["annotations"][0]["bbox"][2] = 15
    wanted = scores(labels)
    for image in labels["images"]:
        image["id"] = str(image["id"])
    assert scores(labels) == wanted


def test_names_that_the_locale_cannot_print(labels, monkeypatch):
    labels["categories"][0]["name"] = "grün"
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True))
    scores(labels)
    assert b"gr\\xfcn" in sys.stdout.buffer.getvalue()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda c: c.pop("images"), "not a COCO annotation file"),
        (lambda c: c.pop("annotations"), "no 'annotations'"),
        (lambda c: c["images"][0].pop("file_name"), "has no 'file_name'"),
        (lambda c: c["images"][0].pop("width"), "no width and height"),
        (lambda c: c["images"][0].update(id=99), "same id"),
        (lambda c: c["annotations"][1].update(image_id=5), "id 2 .*no image has the id 5"),
        (lambda c: c["annotations"][1].update(category_id=5), "no category has the id 5"),
        (lambda c: c["annotations"][1].update(bbox=[1, 2]), "four numbers"),
        (lambda c: c["annotations"][1].update(segmentation={"size": [80, 60], "counts": "0"}), "its mask has the size"),
        (lambda c: [image.update(file_name=f"{image['id']}.jpg") for image in c["images"]], "Is images their folder"),
    ],
)
def test_faulty_annotations(labels, damage, message):
    damage(labels)
    with pytest.raises(InputError, match=message):
        scores(labels)


def annotations(categories=None, file_names=()):
    images = [{"id": index, "file_name": name} for index, name in enumerate(file_names)]
    categories = [{"id": id, "name": name} for id, name in (categories or {}).items()]
    Path("other.json").write_text(json.dumps({"images": images, "categories": categories}))
    return Annotations(Path("other.json"))


def unnamed(first, count):
    return {label: f"class_{label}" for label in range(first, first + count)}


@pytest.mark.parametrize(
    ("names", "categories", "wanted"),
    [
        ({1: "person", 2: "N/A", 3: "stop sign"}, {1: "person", 3: "stop sign"}, {1: 1, 3: 3}),
        ({0: "person", 1: "stop_sign"}, {1: "person", 13: "Stop Sign"}, {0: 1, 1: 13}),
        ({1: "person", 2: "car"}, {7: "car", 8: "bus"}, {2: 7}),
        (unnamed(0, 2), {9: "b", 4: "a"}, {0: 4, 1: 9}),
        (unnamed(1, 2), {0: "background", 1: "a", 2: "b"}, {1: 1, 2: 2}),
        (unnamed(1, 5), {2: "a", 5: "b"}, {2: 2, 5: 5}),
    ],
)
def test_labels_map_to_categories(names, categories, wanted):
    assert map_categories(names, annotations(categories))[0] == wanted


@pytest.mark.parametrize("names", [{1: "cat", 2: "dog"}, unnamed(0, 3)])
def test_labels_that_cannot_be_mapped(names):
    with pytest.raises(InputError, match="--class-names"):
        map_categories(names, annotations({1: "car", 2: "bus"}))


def test_pictures_match_by_their_longest_ending():
    known = annotations(file_names=["a/x.jpg", "b\\x.jpg", "y.jpg", "sub/y.jpg", unicodedata.normalize("NFD", "é.jpg")])
    paths = ["/data/a/x.jpg", "/data/b/x.jpg", "/data/y.jpg", "/data/sub/y.jpg", "/é.jpg", "/data/c/x.jpg", "/z.jpg"]
    assert [getattr(known.find(path), "id", None) for path in paths] == [0, 1, 2, 3, 4, None, None]
