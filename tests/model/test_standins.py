"""The torchvision stand-ins against torchvision, run live on the validation photos."""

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
        # Every photo: the rule's 2% are for near-ties in NMS, and one tie in a crowd changes several detections.
        pytest.param("torchvision", (320, 512), 1, marks=pytest.mark.shared),
        pytest.param("torchvision", (800, 1333), 18, marks=pytest.mark.shared),
        pytest.param("torchvision", (800, 1333), 1, marks=pytest.mark.full),
        pytest.param("torchvision_v2", (320, 512), 1, marks=pytest.mark.full),
        pytest.param("torchvision_v2", (800, 1333), 1, marks=pytest.mark.full),
    ],
    ids=str,
)
def test_same_answers(compare, shared, name, sizes, step):
    report = compare(name, sizes, photos(shared, step))
    assert report.ok and report.expected > 0, report


@pytest.mark.shared
def test_extreme_sizes(compare, shared):
    photo = Image.open(sorted(shared.glob("data/pennfudan/val/*"))[0])
    pictures = [np.array(photo.resize(size)) for size in [(1, 1), (2000, 40), (40, 2000), (4000, 3000)]]
    report = compare("torchvision", (320, 512), pictures)
    assert report.ok and report.expected > 0, report


@pytest.mark.shared
def test_every_class_and_the_cap(shared, standin, standin_artifact):
    """With no threshold, classes other than person appear, and the limit cuts the list."""
    model = BUILDERS["torchvision"](
        weights=None, weights_backbone=None, min_size=320, max_size=512, box_score_thresh=0, box_detections_per_img=150
    )
    model.eval().load_state_dict(torch.load(standin("torchvision") / "model.pth"))
    module, pixels = Module.load(standin_artifact("torchvision")), photos(shared, 100)[0]
    assert len(module(pixels, score_threshold=0)) == 100
    found = module(pixels, score_threshold=0, max_detections=150)
    with torch.no_grad():
        (wanted,) = model([as_tensor(pixels)])
    assert len(found) == 150 and len(set(found.class_id)) > 1
    # Adding to all scores alike brings every detection under the rule, and keeps their differences.
    ours = agreement.Answers(found.xyxy, found.confidence + 1, found.class_id)
    report = agreement.compare(ours, agreement.Answers(wanted["boxes"], wanted["scores"] + 1, wanted["labels"]))
    assert report.ok and report.expected == 150, report
