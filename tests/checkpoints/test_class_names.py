import json
from pathlib import Path

import pytest
from checkpoints.samples import benchmark_state, detectron2_state, torchvision_state
from pycocotools.coco import COCO
from torchvision.models.detection import MaskRCNN_ResNet50_FPN_Weights

from tvm_mrcnn import checkpoints
from tvm_mrcnn.checkpoints.class_names import naming
from tvm_mrcnn.errors import InputError

STATE = torchvision_state(depth=18)
NAMES = ("traffic light", "кошка", "犬")


def names_of(given):
    return checkpoints.from_state(STATE, class_names=given).class_names


def coco(ids, names=NAMES):
    return json.dumps({"categories": [{"id": i, "name": name} for i, name in zip(ids, names, strict=True)][::-1]})


@pytest.mark.parametrize("given", [NAMES, ["__background__", *NAMES], ["BG", *NAMES], [*NAMES, "background"]])
def test_list(given):
    assert names_of(given) == NAMES


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "text",
    [
        "\n".join(NAMES),
        "\r\n_background_\r\n\r\n" + " \r\n".join(NAMES) + "\r\n\r\n",
        "__ignore__\n_background_\n" + "\n".join(NAMES),
        json.dumps(NAMES),
        '[ "traffic light",\n  "кошка", "犬" ]',
        str(list(NAMES)),
        f"CLASSES = {NAMES}",
        "[traffic light, кошка, 犬]",
        "traffic light, кошка, 犬",
        "0 traffic light\n1 кошка\n2 犬",
        "0: background\n1: traffic light\n3: 犬\n2: кошка",
        "1. traffic light\n2. кошка\n3. 犬",
        'id,name\n0,"traffic light"\n1,кошка\n2,犬',
        "\n".join(f"{name}\t{i}" for i, name in enumerate(NAMES, 1)),
        "# mine\n'traffic light',\n'кошка',\n'犬'",
        "1.0;traffic light\n2.0;кошка\n3.0;犬",
        "- traffic light\n- кошка\n- 犬",
        "path: data\nnames:\n  0: traffic light\n  1: кошка\n  2: 犬",
        json.dumps(dict(enumerate(NAMES))),
        json.dumps({"犬": 3, "кошка": 2, "traffic light": 1}),
        coco([1, 2, 3]),
        coco([0, 1, 2]),
        coco([5, 20, 100]),
        coco([0, 1, 2, 3], ["everything", *NAMES]),
    ],
)
def test_file(text, encoding, tmp_path):
    (tmp_path / "names").write_bytes(text.encode(encoding))
    assert names_of(tmp_path / "names") == NAMES


@pytest.mark.parametrize(
    "names",
    [("grade 1", "grade 2", "grade 3"), ("1 euro", "2 euro", "5 euro"), ("7 up", "cola", "[x] y"), ("1", "2", "3")],
)
def test_numbers_that_belong_to_the_names(names, tmp_path):
    (tmp_path / "names.txt").write_text("\n".join(names))
    assert names_of(tmp_path / "names.txt") == names


def test_names_in_place_of_a_file():
    assert naming(Path("person"), 1, 1).names == ("person",)
    assert names_of(Path("traffic light,кошка,犬")) == NAMES
    with pytest.raises(InputError, match=r"names\.txt cannot be read"):
        naming(Path("names.txt"), 1, 1)
    with pytest.raises(InputError, match="'names', which is no file, names 1 class"):
        names_of(Path("names"))


def test_a_background_that_is_one_of_the_classes():
    found = naming(["_background_", "a", "b"], 3, 0)
    assert found.names == ("_background_", "a", "b")
    assert "lacks a name" in found.warnings[0]


@pytest.mark.parametrize("family", ["mmdet", "maskrcnn_benchmark", "detectron2", "torchvision"])
def test_label_order_of_annotations(family, tmp_path):
    (path := tmp_path / "train.json").write_text(coco([1, 2], ["dog", "cat"]))
    # The first two frameworks number what getCatIds gives, and the others sort it.
    data, in_file_order = COCO(path), family in ("mmdet", "maskrcnn_benchmark")
    ids = data.getCatIds() if in_file_order else sorted(data.getCatIds())
    found = naming(path, 2, 0, family)
    assert found.names == tuple(data.cats[i]["name"] for i in ids)
    assert ["another order (cat, dog)" in doubt for doubt in found.warnings] == [True] * in_file_order


def test_mmdet_takes_its_classes_in_the_order_of_the_annotations(tmp_path):
    (path := tmp_path / "train.json").write_text(coco([3, 2, 1], ["dog", "bird", "cat"]))
    data, stored = COCO(path), {"meta": ("dog", "cat")}
    found = naming(path, 2, 0, "mmdet", stored)
    assert found.names == tuple(data.cats[i]["name"] for i in data.getCatIds(catNms=stored["meta"])) == ("cat", "dog")
    assert "than the checkpoint's `classes` (dog, cat)" in found.warnings[0]
    assert "annotation file's order" in naming(None, 2, 0, "mmdet", stored).notes[-1]


def test_unused_category_ids_keep_their_place(tmp_path):
    (tmp_path / "names.json").write_text(coco([1, 3], "ac"))
    assert names_of(tmp_path / "names.json") == ("a", "N/A", "c")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"a\nb", "names 2 class.*has 3"),
        (b"a\nb\nc\nd", "names 4 class.*has 3"),
        (b"__background__\na", "names 1 class"),
        ("a\nb\nc".encode("utf-16-le"), "NUL bytes. Save the class names as UTF-8"),
        (b"1 dollar\n5 cents\n20 pence", "'20 pence' could be a label or a part of the name"),
        (b"0,a,red\n1,b,red\n2,c,red", "more columns"),
        (b"a,red\nb,red\nc,red", "several columns"),
        (b"\n", "is empty"),
        (b"item {\n id: 1\n}", "TensorFlow label map"),
        (b"['a', 'b', 'c'", "nor a Python list"),
        pytest.param(b"[ " * 100_000, "nested too deeply", id="nested"),
        (b"a\nb\ncaf\xe9\n", "line 3 has the byte 0xe9. Save the class names as UTF-8"),
        (b'{"images": []}', "categories"),
        (b'{"categories": [', "not valid JSON"),
        (coco([1, 1, 2]).encode(), "same id"),
        (None, "cannot be read"),
    ],
)
def test_bad_file(content, message, tmp_path):
    if content is not None:
        (tmp_path / "names").write_bytes(content)
    with pytest.raises(InputError, match=message):
        names_of(tmp_path / "names")


@pytest.mark.parametrize(
    ("state", "toothbrush"), [(torchvision_state(90), 90), (benchmark_state(80), 80), (detectron2_state(80), 79)]
)
def test_coco_names_in_each_familys_order(state, toothbrush):
    spec = checkpoints.from_state(state)
    categories = MaskRCNN_ResNet50_FPN_Weights.COCO_V1.meta["categories"][1:]
    assert [name for name in spec.class_names if name != "N/A"] == [name for name in categories if name != "N/A"]
    assert spec.class_names[toothbrush - spec.config.first_class_id] == "toothbrush"
