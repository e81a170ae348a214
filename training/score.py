"""Prints a stored checkpoint's box and mask AP for people on the val splits, run in PyTorch."""

import argparse
import contextlib
import io
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from pycocotools import mask as rle
from pycocotools.cocoeval import COCOeval
from torchvision.models.detection import MaskRCNN
from torchvision.transforms.functional import to_tensor

from training import data, model
from tvm_mrcnn import checkpoints


@torch.inference_mode()
def _results(net: MaskRCNN, path: Path) -> list[dict[str, Any]]:
    (found,) = net([to_tensor(Image.open(path).convert("RGB"))])
    rows = zip(found["boxes"].tolist(), found["scores"].tolist(), (found["masks"][:, 0] > 0.5).numpy(), strict=True)
    return [
        {"bbox": [x1, y1, x2 - x1, y2 - y1], "score": score, "segmentation": rle.encode(np.asfortranarray(mask))}
        for (x1, y1, x2, y2), score, mask in rows
    ]


def score(net: MaskRCNN, folder: Path) -> dict[str, float]:
    """AP and AP50 of boxes and masks on folder/val, in percent."""
    truth = data.read_annotations(folder / "val.json")
    (person,) = truth.getCatIds(catNms=["person"])
    results = [
        {**row, "image_id": image["id"], "category_id": person}
        for image in truth.imgs.values()
        for row in _results(net, folder / "val" / image["file_name"])
    ]
    scores: dict[str, float] = {}
    for name, kind in (("box", "bbox"), ("mask", "segm")):
        with contextlib.redirect_stdout(io.StringIO()):
            evaluation = COCOeval(truth, truth.loadRes(results), kind)
            evaluation.params.catIds = [person]
            evaluation.evaluate()
            evaluation.accumulate()
            evaluation.summarize()
        scores |= {f"{name} AP": 100 * evaluation.stats[0], f"{name} AP50": 100 * evaluation.stats[1]}
    return scores


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="holds pennfudan/ and coco/, each with val/ and val.json")
    parser.add_argument("checkpoint", type=Path)
    args = parser.parse_args()
    net = model.to_torch(checkpoints.load(args.checkpoint))
    for name in ("pennfudan", "coco"):
        print(name, *(f"{metric} {value:.1f}" for metric, value in score(net, args.data / name).items()), sep="  ")


if __name__ == "__main__":
    main()
