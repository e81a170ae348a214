"""The torchvision stand-ins against torchvision, run live on the validation photos."""

from collections import Counter

import numpy as np
import pytest
import torch
from PIL import Image
from tiny_models import as_tensor
from torchvision.models import detection

from tvm_mrcnn import Module, agreement

pytestmark = pytest.mark.filterwarnings("ignore:The file does not record BatchNorm's epsilon")
BUILDERS = {"torchvision": detection.maskrcnn_resnet50_fpn, "torchvision_v2": detection.maskrcnn_resnet50_fpn_v2}


@pytest.fixture
def compare(standin, standin_artifact):
    @torch.no_grad()
    def compare(name, sizes, pictures):
        model = BUILDERS[name](weights=None, weights_backbone=None, min_size=sizes[0], max_size=sizes[1]).eval()
        model.load_state_dict(torch.load(standin(name) / "model.pth"))
        module, wanted = Module.load(standin_artifact(name, *sizes)), []
        for pixels in pictures:
            (found,) = model([as_tensor(pixels)])
            wanted.append({**found, "masks": found["masks"] > 0.5})
        report = agreement.compare([module(pixels) for pixels in pictures], wanted)
        print(report)
        return report

    return compare


def photos(shared, step):
    return [np.array(Image.open(path).convert("RGB")) for path in sorted(shared.glob("data/*/val/*"))[::step]]


@pytest.mark.parametrize(
    ("name", "sizes", "step"),
    [
        pytest.param("torchvision", (320, 512), 7, marks=pytest.mark.shared),
        pytest.param("torchvision", (800, 1333), 18, marks=pytest.mark.shared),
        *(
            pytest.param(name, sizes, 1, marks=pytest.mark.full)
            for name in BUILDERS
            for sizes in [(320, 512), (800, 1333)]
        ),
    ],
    ids=str,
)
def test_same_answers(compare, shared, name, sizes, step):
    report = compare(name, sizes, photos(shared, step))
    if not report.ok and step > 1:
        # The rule's 2% are for near-ties in NMS, and a single one can exceed that in a few photos. All of them decide.
        report = compare(name, sizes, photos(shared, 1))
    assert report.ok and report.expected > 0, report


@pytest.mark.shared
def test_extreme_sizes(compare, shared):
    photo = Image.open(sorted(shared.glob("data/pennfudan/val/*"))[0])
    pictures = [np.array(photo.resize(size)) for size in [(1, 1), (2000, 40), (40, 2000), (4000, 3000)]]
    report = compare("torchvision", (320, 512), pictures)
    assert report.ok and report.expected > 0, report


@pytest.mark.parametrize(
    "name",
    [
        pytest.param("mmdet", marks=pytest.mark.shared),
        *(pytest.param(name, marks=pytest.mark.full) for name in ("maskrcnn_benchmark", "detectron2")),
    ],
)
def test_class_order_and_the_cap(shared, standin_artifact, name):
    """All stand-ins are conversions of one model, so with no threshold they favour the same classes, by name."""

    def votes(artifact):
        module, total = Module.load(artifact), Counter()
        for path in sorted(shared.glob("data/coco/val/*"))[:3]:
            assert len(module(path, score_threshold=0)) == 100
            found = module(path, score_threshold=0, max_detections=150)
            assert len(found) == 150 and (np.diff(found.confidence) <= 0).all()
            total.update(found.class_name[found.class_name != "person"].tolist())
        return total

    ours, torchvisions = votes(standin_artifact(name)), votes(standin_artifact("torchvision"))
    assert (ours & torchvisions).total() > torchvisions.total() / 2 > 5
