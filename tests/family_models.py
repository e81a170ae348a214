"""Small seeded models with the rest of the family's parts."""

import copy
import dataclasses

import numpy as np
import tiny_models
import torch
from torch import nn
from torchvision.models.detection import _utils, keypoint_rcnn, mask_rcnn
from torchvision.ops import MultiScaleRoIAlign, clip_boxes_to_image

from tvm_mrcnn import checkpoints

LIMITS = {"rpn_post_nms_top_n": 60, "max_detections": 12}
LATER_WEIGHTS = [(20, 20, 10, 10), (30, 30, 15, 15)]


def limited(**options):
    return tiny_models.mask_rcnn_model(rpn_post_nms_top_n_test=60, box_detections_per_img=12, **options)


def keypoint_model():
    """With masks too, and a mask predictor that has more rows than there are classes, as a popular recipe leaves it."""
    model = limited(seed=1)
    heads = model.roi_heads
    heads.keypoint_roi_pool = MultiScaleRoIAlign(list("0123"), 14, 2)
    heads.keypoint_head = keypoint_rcnn.KeypointRCNNHeads(32, (32, 32))
    heads.keypoint_predictor = keypoint_rcnn.KeypointRCNNPredictor(32, 5)
    heads.mask_predictor = mask_rcnn.MaskRCNNPredictor(32, 24, 91)
    return model.eval()


def group_norm_model():
    """GroupNorm of 4 groups wherever torchvision's v2 has BatchNorm."""
    model = limited(seed=2, v2=True)
    for name, layer in list(model.named_modules()):
        if isinstance(layer, nn.BatchNorm2d):
            model.set_submodule(name, norm := nn.GroupNorm(4, layer.num_features))
            norm.load_state_dict({"weight": layer.weight, "bias": layer.bias})
    return model


class Cascade(nn.Module):
    """In the place of torchvision's box pooling, head and predictor: three stages with a box per class."""

    def __init__(self, heads):
        super().__init__()
        self.pool, self.first_weights = heads.box_roi_pool, heads.box_coder.weights
        self.stages = nn.ModuleList(
            copy.deepcopy(nn.ModuleList([heads.box_head, heads.box_predictor])) for _ in range(3)
        )
        for weight in self.stages[1:].parameters():
            weight.data *= 1 + 0.2 * torch.randn_like(weight)
        heads.box_roi_pool, heads.box_head, heads.box_predictor = self, nn.Identity(), nn.Identity()
        heads.box_coder = _utils.BoxCoder(LATER_WEIGHTS[-1])

    def forward(self, maps, proposals, shapes):
        """The last stage's boxes take the place of the proposals, in their list."""
        logits = []
        for (head, predictor), weights in zip(self.stages, [self.first_weights, *LATER_WEIGHTS], strict=True):
            scores, deltas = predictor(head(self.pool(maps, proposals, shapes)))
            logits.append(scores)
            if len(logits) < len(self.stages):
                moved = _utils.BoxCoder(weights).decode(deltas, proposals)
                proposals[0] = clip_boxes_to_image(moved[range(len(moved)), scores[:, 1:].argmax(1) + 1], shapes[0])
        return torch.stack(logits).mean(0), deltas


def cascade_model():
    """A cascade whose heads have convolutions with BatchNorm, and the same as a spec."""
    model = limited(seed=6, v2=True)
    spec = make_cascade(model, tiny_models.SIZES | LIMITS)
    return model.eval(), spec


def make_cascade(model, settings):
    """Gives `model` three box stages, and returns its spec."""
    plain, cascade, stages = copy.deepcopy(model), Cascade(model.roi_heads), []
    for head, predictor in cascade.stages:
        plain.roi_heads.box_head, plain.roi_heads.box_predictor = head, predictor
        stages.append(checkpoints.from_state(plain.state_dict(), settings))
    weights = dict(stages[0].weights)
    for index in (1, 2):
        weights |= _renamed(stages[index].weights, "box", f"box{index}")
    config = stages[0].config.replace({"cascade_delta_weights": LATER_WEIGHTS})
    return dataclasses.replace(stages[0], config=config, weights=weights)


def _renamed(weights, old, new):
    return {new + key.removeprefix(old): array for key, array in weights.items() if key.startswith(f"{old}.")}


def _noise(seed, **shapes):
    rng, weights = np.random.default_rng(seed), {}
    for name, shape in shapes.items():
        name = name.replace("__", ".")
        weights[f"{name}.weight"] = rng.normal(0, np.prod(shape[1:]) ** -0.5, shape).astype("f4")
        weights[f"{name}.bias"] = rng.normal(0, 0.1, shape[0]).astype("f4")
    return weights


def hybrid_spec():
    """A hybrid task cascade with GroupNorm in its FPN, averaging shortcuts, mask scoring and keypoints."""
    spec, square = cascade_model()[1], (32, 32, 1, 1)
    weights = {**spec.weights, **_renamed(spec.weights, "mask", "mask1")}
    weights |= _renamed(checkpoints.from_state(keypoint_model().state_dict()).weights, "keypoint", "keypoint")
    weights |= _noise(
        0, mask1__inflow=square, semantic__embedding=square, **{f"semantic__lateral{i}": square for i in range(5)}
    )
    weights |= _noise(1, mask_score__conv0=(16, 33, 3, 3), mask_score__fc0=(16, 16 * 49), mask_score__ious=(3, 16))
    weights["mask_score.ious.bias"] += 0.9
    weights["mask_score.ious.weight"] *= 0.2
    for stage in range(4):
        weights |= {
            f"fpn.lateral{stage}.norm.{part}": np.full(32, value, "f4") for part, value in (("weight", 1), ("bias", 0))
        }
    config = spec.config.replace({"norm_groups": 4, "average_shortcuts": True})
    return dataclasses.replace(spec, config=config, weights=weights)


def point_rend_spec():
    """PointRend on a C4 model, whose last stage runs on each RoI."""
    spec = checkpoints.from_state(limited(seed=4).state_dict(), tiny_models.SIZES | LIMITS)
    weights = {
        key: array for key, array in spec.weights.items() if key.startswith(("stem", "stage0", "stage1", "stage2"))
    }
    weights |= _renamed(spec.weights, "stage3", "shared") | {"rpn.anchors": spec.weights["rpn.anchors"][1:2]}
    weights |= _noise(2, rpn__conv0=(32, 64, 3, 3), rpn__objectness=(3, 32, 1, 1), rpn__deltas=(12, 32, 1, 1))
    weights |= _noise(
        3, box__scores=(4, 96), box__deltas=(12, 96), coarse__shrink=(16, 64, 2, 2), coarse__fc0=(16, 16 * 49)
    )
    weights |= _noise(4, coarse__logits=(3 * 49, 16), point__fc0=(16, 67, 1), point__logits=(3, 19, 1))
    weights["box.scores.weight"] *= 3
    changes = {"anchor_sizes": [64], "roi_level_bounds": [], "box_pool_size": 8, "point_steps": 3, "point_count": 196}
    return dataclasses.replace(spec, config=spec.config.replace(changes), weights=weights)
