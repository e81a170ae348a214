"""Live torchvision detectors, against themselves."""

import copy

import imported_models as models
import pytest
import torch
from tiny_models import as_tensor, picture
from torch import nn
from torchvision.models.detection import MaskRCNN, roi_heads

from tvm_mrcnn import Module, agreement, compile_model, importers
from tvm_mrcnn.artifact import Manifest
from tvm_mrcnn.errors import CheckpointError, InputError

THREE_LEVELS = ((24,), (48,), (96,))
CASES = {
    "mobilenet": lambda: models.detector(models.mobilenet(), ((16, 40, 80),) * 3),
    "convnext": lambda: models.detector(models.conv_next(), THREE_LEVELS, mask_names="1", size_divisible=4),
    "efficientnet": lambda: models.detector(models.efficient_net(), THREE_LEVELS, masks=False),
    "deformable": lambda: models.detector(models.Deformable(), ((24,), (64,)), names=["fine", "coarse"]),
    "single map": lambda: models.detector(models.single_map(), ((16, 32, 64),), names="0", size_divisible=1),
}


@torch.no_grad()
def assert_same_answers(artifact, model):
    module, pictures = Module.load(artifact), [picture(96, 128, 1), picture(203, 131, 2)]
    report = agreement.compare(module(pictures), [model([as_tensor(pixels)])[0] for pixels in pictures])
    assert report.ok and report.expected >= 20, report
    assert module.has_masks == model.roi_heads.has_mask()


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    return CASES["single map"]()


def test_settings_come_from_the_object_which_is_left_unchanged(tmp_path):
    torch.manual_seed(0)
    settings = {"image_mean": [0.3, 0.5, 0.4], "image_std": [0.3, 0.2, 0.25], "min_size": (64, 112), "max_size": 150}
    settings |= {"rpn_pre_nms_top_n_test": 150, "rpn_post_nms_top_n_test": 90, "rpn_nms_thresh": 0.6}
    settings |= {"rpn_score_thresh": 0.55, "bbox_reg_weights": (8, 9, 4, 3), "box_nms_thresh": 0.4}
    model = models.detector(models.mobilenet(), ((16, 40, 80),) * 3, **settings)
    model.roi_heads.score_thresh, model.roi_heads.detections_per_img, model.rpn.min_size = 0.2, 37, 6
    before = copy.deepcopy(model.train().state_dict())
    compile_model(model, out=tmp_path, class_names=["a", "b", "c"])
    assert all(module.training for module in model.modules())
    assert all(torch.equal(tensor, before[name]) for name, tensor in model.state_dict().items())
    assert_same_answers(tmp_path, model.eval())
    manifest = Manifest.read(tmp_path)
    assert manifest.class_names == ["a", "b", "c"] and manifest.config["anchor_sizes"] == [[16, 40, 80]] * 3
    # Norms, activations and sums are inside the convolutions. Left are two squeeze-excitations and a pooling.
    assert [call["kernel"].startswith("elementwise") for call in manifest.calls].count(True) == 3


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=pytest.mark.shared) for name in ("convnext", "deformable")]
    + [pytest.param(name, marks=pytest.mark.full) for name in ("efficientnet", "single map")],
)
def test_backbones(name, tmp_path):
    torch.manual_seed(0)
    model = CASES[name]()
    assert_same_answers(compile_model(model, out=tmp_path), model)


def test_replaced_parts_are_all_named(model):
    class Softer(roi_heads.RoIHeads):
        def postprocess_detections(self, *arguments):
            return super().postprocess_detections(*arguments)

    changed = copy.deepcopy(model)
    changed.roi_heads.__class__ = Softer
    changed.transform.normalize = lambda image: image
    changed.rpn.register_forward_hook(lambda *_: None)
    changed.roi_heads.box_roi_pool = nn.Identity()
    with pytest.raises(CheckpointError) as caught:
        importers.load(changed, {})
    for line in (
        "Softer with its own postprocess_detections(): roi_heads",
        "with its own normalize(): transform",
        "a forward hook: rpn",
        "Identity in place of MultiScaleRoIAlign: roi_heads.box_roi_pool",
    ):
        assert line in str(caught.value)


def test_unusual_heads_are_all_named(model):
    changed = copy.deepcopy(model)
    changed.transform.fixed_size = (64, 64)
    changed.roi_heads.mask_head[0][0].dilation = (2, 2)
    changed.roi_heads.mask_head[0][1] = nn.GroupNorm(2, 32)
    changed.rpn.head.conv[0][1] = nn.GELU()
    with pytest.raises(CheckpointError) as caught:
        importers.load(changed, {})
    for line in ("fixed_size", "dilation=(2, 2)", "GroupNorm in a head: roi_heads.mask_head.0.1", "GELU in a head"):
        assert line in str(caught.value)


def test_a_subclass_that_only_builds_is_accepted(model):
    changed = copy.deepcopy(model)
    changed.__class__ = type("Mine", (MaskRCNN,), {"describe": lambda self: "mine"})
    assert importers.load(changed.double(), {"min_size": 64}).config.min_size == 64


class Odd(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x.cumsum(2).sort(3).values, r"(?s)aten.cumsum.default: 3/cumsum.*aten.sort.default: 3/sort"),
        (lambda x: x * 2 if x.shape[2] > 24 else x, "takes another path at 129x"),
        (lambda x: x * 2 if x.shape[2] > 10 else x, r"takes another path at \d\dx"),
        (lambda x: x + torch.ones(32, 44), "An artifact serves every image size"),
        (lambda x: x if x.sum() > 0 else -x, "cannot trace the backbone"),
    ],
)
def test_backbones_that_cannot_be_imported(model, function, message):
    changed = copy.deepcopy(model)
    changed.backbone.append(Odd(function))
    with pytest.raises(CheckpointError, match=message):
        importers.load(changed, {})


def test_requests_that_cannot_apply(model, tmp_path):
    for given, options, message in [
        (nn.Sequential(model), {}, r"wraps a detector.*model\.0"),
        (nn.ReLU(), {}, "Give example_inputs"),
        (nn.ReLU(), {"example_inputs": torch.ones(2), "min_size": 5}, "Leave out min_size"),
        (model.state_dict(), {}, "Cannot compile"),
        (model, {"config": "model.yaml"}, "holds its own settings"),
    ]:
        with pytest.raises(InputError, match=message):
            compile_model(given, out=tmp_path, **options)
