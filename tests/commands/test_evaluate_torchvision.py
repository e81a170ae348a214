"""Our AP beside that of torchvision's own model, scored by pycocotools alone."""

import json

import numpy as np
import pytest
from PIL import Image
from pycocotools import mask as rle
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from tvm_mrcnn import evaluate


def torchvision_ap(weights, annotations, images):
    import torch
    from torchvision.models.detection import maskrcnn_resnet50_fpn
    from torchvision.ops import box_convert
    from torchvision.transforms.functional import to_tensor

    model = maskrcnn_resnet50_fpn(weights=None, weights_backbone=None, min_size=320, max_size=512).eval()
    model.load_state_dict(torch.load(weights, weights_only=True))
    truth, rows = COCO(annotations), {"bbox": [], "segm": []}
    for entry in truth.imgs.values():
        with Image.open(images / entry["file_name"]) as image, torch.inference_mode():
            (found,) = model([to_tensor(image.convert("RGB"))])
        boxes = box_convert(found["boxes"], "xyxy", "xywh").tolist()
        for box, mask, label, score in zip(boxes, found["masks"], found["labels"], found["scores"], strict=True):
            row = {"image_id": entry["id"], "category_id": int(label), "score": float(score)}
            rows["bbox"].append({**row, "bbox": box})
            rows["segm"].append({**row, "segmentation": rle.encode(np.asfortranarray(mask[0] > 0.5))})
    stats = {}
    for kind, name in (("bbox", "box"), ("segm", "mask")):
        evaluation = COCOeval(truth, truth.loadRes(rows[kind]), kind)
        evaluation.evaluate(), evaluation.accumulate(), evaluation.summarize()
        stats[name] = 100 * evaluation.stats
    return stats


@pytest.mark.parametrize(
    "name", [pytest.param("pennfudan", marks=pytest.mark.shared), pytest.param("coco", marks=pytest.mark.full)]
)
def test_ap_is_within_a_tenth_of_a_point(shared, standin, standin_artifact, tmp_path, name):
    annotations, images = shared / "data" / name / "val.json", shared / "data" / name / "val"
    arguments = [standin_artifact("torchvision"), annotations, images, "--json", tmp_path / "scores.json"]
    assert evaluate.main(list(map(str, arguments))) == 0
    ours = json.loads((tmp_path / "scores.json").read_text())
    for kind, wanted in torchvision_ap(standin("torchvision") / "model.pth", annotations, images).items():
        assert wanted[0] > 0
        assert [ours[kind][figure] for figure in ("AP", "AP50", "AP75")] == pytest.approx(wanted[:3], abs=0.1)
