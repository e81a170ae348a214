import json

import pytest
from checkpoints.samples import benchmark_state, detectron2_state, torchvision_state
from torchvision.models.detection import MaskRCNN_ResNet50_FPN_Weights

from tvm_mrcnn import checkpoints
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


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize(
    "text",
    [
        "\n".join(NAMES),
        "\r\n_background_\r\n\r\n" + " \r\n".join(NAMES) + "\r\n\r\n",
        "__ignore__\n_background_\n" + "\n".join(NAMES),
        json.dumps(NAMES),
        coco([1, 2, 3]),
        coco([0, 1, 2]),
        coco([5, 20, 100]),
        coco([0, 1, 2, 3], ["everything", *NAMES]),
    ],
)
def test_file(text, encoding, tmp_path):
    (tmp_path / "names").write_bytes(text.encode(encoding))
    assert names_of(tmp_path / "names") == NAMES


def test_unused_category_ids_keep_their_place(tmp_path):
    (tmp_path / "names.json").write_text(coco([1, 3], "ac"))
    assert names_of(tmp_path / "names.json") == ("a", "N/A", "c")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"a\nb", "names 2 class.*has 3"),
        (b"a\nb\nc\nd", "names 4 class.*has 3"),
        (b"__background__\na\nb", "names 2 class"),
        (b"background\na\nb", "names 2 class"),
        (b"a\nb\ncaf\xe9\n", "Save the class names as UTF-8"),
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
