"""How much AP one artifact loses against another on the Penn-Fudan validation photos, which no model was trained on."""

import contextlib
import io

import numpy as np
from pycocotools import mask as rle
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from tvm_mrcnn import Module

_RESAMPLES = 200


class Unseen:
    def __init__(self, shared):
        self._folder = shared / "data/pennfudan/val"
        with contextlib.redirect_stdout(io.StringIO()):
            self._truth = COCO(self._folder.with_suffix(".json"))
        self._ids = sorted(self._truth.imgs)

    def detect(self, artifact):
        with Module.load(artifact) as module:
            return [module(self._folder / self._truth.imgs[image]["file_name"]) for image in self._ids]

    def change(self, found, expected, kind):
        """The AP of `expected`, that of `found` less it, and the 90% interval of that over resampled photos."""
        ours, theirs = (self._scores(side, kind) for side in (found, expected))
        interval = np.quantile((ours - theirs)[1:], [0.05, 0.95]).round(1).tolist()
        return float(theirs[0]), float(ours[0] - theirs[0]), interval

    def _scores(self, found, kind):
        """On the photos as they are, and then on each resample."""
        (person,) = self._truth.cats
        rows = [
            {"image_id": image, "category_id": person, "score": float(each.confidence[i]), **_shape(each, i, kind)}
            for image, each in zip(self._ids, found, strict=True)
            for i in np.flatnonzero(each.class_name == "person")
        ]
        count, scores = len(self._ids), []
        with contextlib.redirect_stdout(io.StringIO()):
            evaluation = COCOeval(self._truth, self._truth.loadRes(rows), kind)
            evaluation.params.areaRng, evaluation.params.maxDets = [[0, 1e10]], [100]
            evaluation.evaluate()
            by_image = evaluation.evalImgs
            for sample in [range(count), *np.random.default_rng(0).integers(count, size=(_RESAMPLES, count))]:
                evaluation.evalImgs = [by_image[index] for index in sample]
                evaluation.accumulate()
                scores.append(100 * evaluation.eval["precision"].mean())
        return np.array(scores)


def _shape(found, index, kind):
    if kind == "segm":
        return {"segmentation": rle.encode(np.asfortranarray(found[index : index + 1].mask[0], np.uint8))}
    corner, end = found.xyxy[index].reshape(2, 2)
    return {"bbox": [*corner.tolist(), *(end - corner).tolist()]}
