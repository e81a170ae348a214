"""`evaluate` on labels that are crowded, ordered in their own way, damaged, or have keypoints."""

import copy
import json
import random
from pathlib import Path

import numpy as np
import pytest
from predicting import on_call, rows, run
from pycocotools import mask as rle
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from scripted_engine import data_set

from tvm_mrcnn import evaluate
from tvm_mrcnn.coco import annotations, masks
from tvm_mrcnn.errors import InputError


@pytest.fixture
def labels(workplace, tmp_path):
    return data_set(tmp_path, pictures=2)


def scores(labels, *options, results=None):
    Path("labels.json").write_text(json.dumps(labels))
    if results is not None:
        Path("rows.json").write_text(json.dumps(results))
        options = (*options, "--results", "rows.json")
    assert evaluate.main(["model", "labels.json", "images", "--json", "scores.json", *options]) == 0
    return rows("scores.json")


def trained(names, **source):
    Path("model/manifest.json").write_text(
        json.dumps(rows("model/manifest.json") | {"class_names": names, "source": source})
    )


def as_results(labels):
    return [{**entry, "score": 0.9} for entry in copy.deepcopy(labels["annotations"])]


@pytest.mark.parametrize(
    ("names", "source", "followed"),
    [
        (["blue", "red", "green"], {"family": "mmdet"}, True),
        (["class_1", "class_2", "class_3"], {"family": "mmdet"}, True),
        (["class_1", "class_2", "class_3"], {"family": "maskrcnn_benchmark"}, True),
        (["blue", "red", "green"], {"family": "mmdet", "class_names": "given"}, False),
        (["class_1", "class_2", "class_3"], {"family": "detectron2"}, False),
    ],
)
def test_labels_in_the_order_of_the_annotation_file(labels, capsys, names, source, followed):
    labels["categories"].insert(0, labels["categories"].pop())  # red, green, blue, with the ids 40, 2, 17
    trained(names, **source)
    assert scores(labels)["box"]["AP"] == pytest.approx(100 if followed else 0)
    assert ("warning: " in capsys.readouterr().err) == followed


def test_predict_names_classes_in_that_order_too(labels, capsys):
    labels["categories"].insert(0, labels["categories"].pop())
    trained(["red", "green", "blue"], family="mmdet")
    scores(labels)
    assert "warning" not in capsys.readouterr().err
    trained(["blue", "red", "green"], family="mmdet")
    assert run("images/0.png", "--annotations", "labels.json", "--json", "out.json", "--classes", "red") == 0
    assert [(row["class_name"], row["category_id"], row["bbox"]) for row in rows()] == [("red", 40, [4, 8, 24, 32])]


def encoded(mask):
    return {"size": list(mask.shape), "counts": rle.encode(np.asfortranarray(mask, np.uint8))["counts"].decode()}


def test_every_rle_of_pycocotools_is_accepted():
    rng = np.random.default_rng(0)
    for share in (0, 1, *rng.random(60) ** 4):
        mask = encoded(rng.random(rng.integers(1, 300, 2)) < share)
        assert masks.to_rle(mask, tuple(mask["size"])) == mask


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda counts: counts[:-3], "cut off"),
        (lambda counts: counts[:1], "cut off"),
        (lambda counts: counts.replace("\\", "\\\\"), "doubled"),
        (lambda counts: str(counts.encode()), "decode"),
        (lambda counts: "", "empty"),
        (lambda counts: "eJw+é", "not COCO's"),
        (lambda counts: [4801, -1], "does not add up"),
    ],
)
def test_damaged_rle_is_refused_before_any_image_is_run(labels, monkeypatch, damage, cause):
    calls, results = on_call(monkeypatch, 0, None), as_results(labels)
    mask = encoded(np.pad(np.ones((9, 9)), ((44, 7), (0, 71))))
    assert "\\" in mask["counts"]
    results[1]["segmentation"] = mask = {**mask, "counts": damage(mask["counts"])}
    with pytest.raises(InputError, match=f"Row 2 of rows.json .*{cause}"):
        scores(labels, results=results)
    labels["annotations"][4]["segmentation"] = mask
    with pytest.raises(InputError, match=f"with id 5 .*{cause}"):
        scores(labels)
    assert not calls


@pytest.mark.parametrize(
    ("polygon", "cause"),
    [
        ([0, 0, 9e6, 0, 9, 9], "not within"),
        ([0, 0, 9, float("nan"), 9, 9], "not within"),
        ([0, 0, 9999, 9] * 999, "longer"),
    ],
)
def test_polygons_that_pycocotools_cannot_fill(labels, polygon, cause):
    labels["annotations"][0]["segmentation"] = [polygon]
    with pytest.raises(InputError, match=f"with id 1 .*{cause}"):
        scores(labels)


def test_a_huge_box_without_a_mask(labels):
    labels["annotations"][0].update(segmentation=[], bbox=[-9e9, 0, 9e11, 9e6])
    assert scores(labels)["mask"]["AP"] == pytest.approx(100)


def test_crowds(labels, capsys):
    for entry in labels["annotations"][1:]:
        entry["iscrowd"] = 1
    scores(labels)
    assert "5 of 6 labelled objects have iscrowd=1" in capsys.readouterr().err
    labels["annotations"][0]["iscrowd"] = True
    with pytest.raises(InputError, match=r"Every object .* iscrowd=1"):
        scores(labels)


def test_more_than_100_objects_in_an_image(labels, capsys):
    boxes = [[4 * (index % 20), 4 * (index // 20), 3, 3] for index in range(125)]
    labels["annotations"] = [{"image_id": 100, "category_id": 2, "bbox": box} for box in boxes]
    limited = scores(labels, results=as_results(labels))["box"]
    assert limited["AR100"] == pytest.approx(80) and "125 labelled objects" in capsys.readouterr().err
    raised = scores(labels, "--max-detections", "200", results=as_results(labels))["box"]
    assert [raised[name] for name in ("AP", "APs", "AR100", "AR200")] == pytest.approx([100, 100, 80, 100])
    printed = capsys.readouterr()
    assert "AR200" in printed.out and "labelled objects" not in printed.err


def test_the_options_of_predict(labels, monkeypatch):
    calls = on_call(monkeypatch, 0, None)
    result = scores(labels, "--tile", "48", "--overlap", "8", "--max-detections", "300")
    assert len(calls) == 8 and [result[kind]["AP"] for kind in ("box", "mask")] == pytest.approx([100, 100])
    assert "mask" not in scores(labels, "--no-masks")
    with pytest.raises(InputError, match="Give --tile to `predict`"):
        scores(labels, "--tile", "48", results=[])


@pytest.mark.parametrize("count", [17, 3])
def test_keypoint_ap_is_that_of_pycocotools(labels, capsys, count):
    rng, results = np.random.default_rng(0), as_results(labels)
    for entry, row in zip(labels["annotations"], results, strict=True):
        points = rng.uniform(0, 60, (count, 2))
        entry.update(keypoints=np.c_[points, np.arange(count) % 3].ravel().tolist(), area=2000)
        row["keypoints"] = np.c_[points + rng.normal(0, 3, points.shape), np.ones(count)].ravel().tolist()
    sigmas = [] if count == 17 else ["--keypoint-sigmas", "0.05", "0.08", "0.06"]
    if sigmas:
        assert "keypoint" not in scores(labels, results=results) and sigmas[0] in capsys.readouterr().err
    ours = scores(labels, *sigmas, results=results)["keypoint"]
    assert 10 < ours["AP"] < 90 and f"{ours['AP']:.2f}" in capsys.readouterr().out
    truth = COCO("labels.json")
    for entry in truth.anns.values():
        entry["num_keypoints"] = np.count_nonzero(entry["keypoints"][2::3])
    official = [{name: row[name] for name in ("image_id", "category_id", "score", "keypoints")} for row in results]
    evaluation = COCOeval(truth, truth.loadRes(official), "keypoints")
    if sigmas:
        evaluation.params.kpt_oks_sigmas = np.array(sigmas[1:], float)
    evaluation.evaluate(), evaluation.accumulate(), evaluation.summarize()
    assert [ours[name] for name in ("AP", "AP50", "AP75", "APm", "AR20")] == pytest.approx(
        100 * evaluation.stats[[0, 1, 2, 3, 5]]
    )


def test_matching_a_name_does_not_look_at_the_others(labels, monkeypatch):
    labels["images"] = [{"id": index, "file_name": f"clip{index}/00000.jpg"} for index in range(500)]
    Path("labels.json").write_text(json.dumps(labels))
    known = annotations.Annotations(Path("labels.json"))
    calls = on_call(monkeypatch, 0, None, annotations, "_parts")
    assert known.find("/data/clip77/00000.jpg").id == 77 and len(calls) == 1


@pytest.mark.parametrize("arguments", [["deep.json", "images"], ["labels.json", "images", "--results", "deep.json"]])
def test_deeply_nested_json(labels, arguments):
    Path("deep.json").write_text("[" * 100_000 + "]" * 100_000)
    with pytest.raises(InputError, match="nested too deeply"):
        evaluate.main(["model", *arguments])


ODD = [None, True, -1, 0, 0.5, 9e6, 2**31, 2**64, 10**400, 1e308, float("inf"), float("nan"), "", "7", "9" * 5000]
ODD += ["\0", "\ud800", "/", "²", [], {}, [[]], [None], [1] * 7, [[1] * 6, 3], {"size": [60, 80], "counts": "0"}]


def slots(value):
    for name in list(value) if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, name
        yield from slots(value[name])


@pytest.mark.filterwarnings("ignore:overflow")
@pytest.mark.parametrize("seed", range(3))
def test_any_file_gives_scores_or_our_error(labels, seed):
    rng, outcomes = random.Random(seed), set()
    labels["annotations"] = labels["annotations"][2:4]
    labels["annotations"][0].update(segmentation=encoded(np.eye(60, 80)), keypoints=[1, 2, 2])
    labels["annotations"][1].update(keypoints=[5, 5, 1])
    for _ in range(100):
        both = copy.deepcopy(labels), as_results(labels)
        for holder, name in rng.sample([*slots(both[0]), *slots(both[1])], rng.randint(1, 2)):
            holder[name] = copy.deepcopy(rng.choice(ODD))
            if isinstance(holder, dict) and rng.random() < 0.2:
                del holder[name]
        try:
            result = scores(both[0], "--keypoint-sigmas", "0.1", results=both[1])
            assert result["box"]["AP"] is None or 0 <= result["box"]["AP"] <= 100
            outcomes.add("scores")
        except InputError:
            outcomes.add("error")
    assert len(outcomes) == 2
