"""An engine whose answers are known, for testing all that surrounds a model without compiling one.

It finds the strongly red, green and blue pixels of a picture: at most one detection of each of its three classes.
"""

import contextlib
import dataclasses
import json
from pathlib import Path

import numpy as np
from PIL import Image

from tvm_mrcnn.artifact import Manifest
from tvm_mrcnn.config import ModelConfig
from tvm_mrcnn.runtime import module

SCORES = (0.9, 0.7, 0.3)


class ScriptedEngine:
    def __init__(self, folder, threads=None, device=0):
        self.folder, self.manifest = Path(folder), Manifest.read(Path(folder))

    def run(self, picture, options):
        assert picture.dtype == np.uint8 and picture.shape[2] == 3
        masks = [(picture[..., c] > 180) & (np.delete(picture, c, axis=2).max(axis=2) < 80) for c in range(3)]
        wanted = [c for c in range(3) if SCORES[c] > options.score_threshold and all(options.classes[c : c + 1])]
        kept = [c for c in wanted if masks[c].any()][: options.max_detections]
        boxes = np.array([Image.fromarray(masks[c]).getbbox() for c in kept], np.int32).reshape(-1, 4)
        bits = [pack(masks[c][y1:y2, x1:x2]).ravel() for c, (x1, y1, x2, y2) in zip(kept, boxes, strict=True)]
        results = {
            "boxes": boxes.astype(np.float32),
            "scores": np.array(SCORES, np.float32)[kept],
            "class_ids": np.array(kept, np.int64) + self.manifest.config["first_class_id"],
            "probabilities": np.ones((len(kept), 2, 2), np.float32),
            "windows": np.hstack([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]]),
            "bits": np.hstack([np.empty(0, np.uint8), *bits]),
        }
        return {name: results[name] for name in self.manifest.outputs}

    def close(self):
        pass


@contextlib.contextmanager
def scripted():
    """Within this, `Module.load` takes the folders that `write_artifact` writes."""
    real, module.Engine = module.Engine, ScriptedEngine
    try:
        yield
    finally:
        module.Engine = real


def write_artifact(folder, names=("red", "green", "blue"), first_class_id=1, has_masks=True):
    folder.mkdir()
    config = dataclasses.asdict(ModelConfig(first_class_id=first_class_id))
    inputs = ["picture", "thresholds", "classes", "limits"]
    Manifest({}, {}, "fp32", {}, config, 3, list(names), has_masks, 0, {}, [], [], inputs=inputs).write(folder)
    return str(folder)


def pack(mask):
    return np.packbits(mask, axis=1, bitorder="little")


def scene(height=60, width=80, red=(4, 8, 28, 40), green=(40, 4, 72, 20), blue=(44, 32, 60, 56)):
    """A grey picture with rectangles at these x1, y1, x2, y2."""
    pixels = np.full((height, width, 3), 100, np.uint8)
    for channel, box in enumerate((red, green, blue)):
        if box:
            pixels[box[1] : box[3], box[0] : box[2]] = np.eye(3)[channel] * 255
    return pixels


def save(path, pixels=None, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(scene() if pixels is None else pixels).save(path, **options)
    return str(path)


def data_set(folder, pictures=4):
    """Scenes, and COCO annotations that describe them exactly. Category ids follow neither order nor labels."""
    categories = {"green": 2, "blue": 17, "red": 40}
    content = {"images": [], "annotations": [], "categories": [{"id": i, "name": n} for n, i in categories.items()]}
    for index in range(pictures):
        boxes = {"red": (4 + index, 8, 28, 40), "green": (40, 4, 72 - index, 20), "blue": (44, 32, 60, 56)}
        save(folder / "images" / f"{index}.png", scene(**boxes))
        content["images"].append({"id": 100 - index, "file_name": f"{index}.png", "height": 60, "width": 80})
        for name, (x1, y1, x2, y2) in boxes.items():
            content["annotations"].append(
                {
                    "id": len(content["annotations"]) + 1,
                    "image_id": 100 - index,
                    "category_id": categories[name],
                    "bbox": [x1, y1, x2 - x1, y2 - y1],
                    "area": (x2 - x1) * (y2 - y1),
                    "iscrowd": 0,
                    "segmentation": [[x1, y1, x2, y1, x2, y2, x1, y2]],
                }
            )
    (folder / "labels.json").write_text(json.dumps(content))
    return content
