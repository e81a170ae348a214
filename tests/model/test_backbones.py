"""Swin, ConvNeXt and other backbones under a checkpoint's heads, against torchvision run live."""

import pickle

import backbone_models as models
import imported_models
import pytest
import torch
from checkpoints.samples import MMDET_MODEL
from tiny_models import as_tensor, picture
from torch import nn
from torchvision.models import regnet
from torchvision.models.detection import faster_rcnn, mask_rcnn
from torchvision.ops import Conv2dNormActivation

from tvm_mrcnn import Module, agreement, compile_model
from tvm_mrcnn.errors import CheckpointError, InputError
from tvm_mrcnn.model.backbones import vit

pytestmark = pytest.mark.filterwarnings("ignore:An image reached the limit")
WIDTH = 32


def small_detector(backbone):
    heads = {
        "box_head": faster_rcnn.TwoMLPHead(WIDTH * 49, 40),
        "box_predictor": faster_rcnn.FastRCNNPredictor(40, 4),
        "mask_head": mask_rcnn.MaskRCNNHeads(WIDTH, (WIDTH,) * 4, 1),
        "mask_predictor": mask_rcnn.MaskRCNNPredictor(WIDTH, 16, 4),
    }
    return models.detector(backbone, None, picture(128, 160), min_size=128, max_size=224, **heads)


def saved(state, folder):
    (path := folder / "model.pkl").write_bytes(pickle.dumps(state))
    return path


@torch.no_grad()
def assert_same_detections(artifact, model):
    images = [picture(131, 77, seed=2), picture(128, 160, seed=3)]
    with Module.load(artifact) as module:
        found = [module(image) for image in images]
    wanted = [{**each, "masks": each["masks"] > 0.5} for image in images for each in model([as_tensor(image)])]
    report = agreement.compare(found, wanted)
    assert report.ok and report.expected >= 20, report


BUILT_IN = {
    "swin": lambda: models.swin(20, [2, 1, 2, 2], [2, 2, 4, 4], 3, WIDTH),
    "convnext": lambda: models.conv_next([20, 24, 24, 40], [1, 2, 1, 1], WIDTH),
}


@pytest.mark.parametrize(
    "name", [pytest.param("swin", marks=pytest.mark.slow), pytest.param("convnext", marks=pytest.mark.full)]
)
def test_the_original_releases_at_odd_widths(name, tmp_path):
    torch.manual_seed(0)
    model = small_detector(BUILT_IN[name]())
    weights, settings = saved(models.mmdet_state(model), tmp_path), models.torchvision_settings(model)
    assert_same_detections(compile_model(weights, out=tmp_path / "artifact", settings=settings), model)


def reg_net():
    blocks = regnet.BlockParams([1, 1, 1, 1], [16, 16, 32, 32], [8] * 4, [1.0] * 4, [2] * 4, se_ratio=0.25)
    network = regnet.RegNet(blocks, stem_width=16)
    return imported_models.with_fpn(nn.Sequential(network.stem, *network.trunk_output), [1, 2, 3, 4], WIDTH)


class PathAggregation(nn.Module):
    """A grouped network with GroupNorm, whose neck goes down the pyramid and up again. It returns a list."""

    out_channels = WIDTH

    def __init__(self):
        super().__init__()
        normed = {"norm_layer": lambda channels: nn.GroupNorm(4, channels), "activation_layer": nn.SiLU}
        later = (Conv2dNormActivation(WIDTH, WIDTH, 3, 2, groups=2, **normed) for _ in range(4))
        self.stages = nn.ModuleList([nn.Conv2d(3, WIDTH, 4, 4), *later])
        self.downs = nn.ModuleList(nn.Conv2d(WIDTH, WIDTH, 3, 2, 1) for _ in range(4))

    def forward(self, x):
        maps = [x := stage(x) for stage in self.stages]
        for level in reversed(range(4)):
            maps[level] = maps[level] + nn.functional.interpolate(maps[level + 1], size=maps[level].shape[2:])
        for level, down in enumerate(self.downs):
            maps[level + 1] = maps[level + 1] + down(maps[level])
        return maps


class Named(nn.Module):
    """torchvision's own detector needs a dict."""

    def __init__(self, body):
        super().__init__()
        self.body, self.out_channels = body, body.out_channels

    def forward(self, x):
        return {str(level): each for level, each in enumerate(self.body(x))}


@pytest.mark.full
def test_a_regnet_under_mmdetection_heads(tmp_path):
    torch.manual_seed(0)
    model = small_detector(reg_net())
    weights, config = saved(models.mmdet_state(model), tmp_path), tmp_path / "config.py"
    config.write_text(MMDET_MODEL.replace("type='ResNet', depth=50", "type='RegNet', arch='regnetx_3.2gf'"))
    options = {"out": tmp_path / "artifact", "config": config, "settings": models.torchvision_settings(model)}
    assert_same_detections(compile_model(weights, backbone=model.backbone, **options), model)


@pytest.mark.slow
def test_an_own_neck_under_torchvision_heads_alone(tmp_path):
    torch.manual_seed(0)
    model = small_detector(Named(PathAggregation()))
    heads = {key: value.numpy() for key, value in model.state_dict().items() if not key.startswith("backbone.")}
    options = {"min_size": 128, "max_size": 224, "settings": {"aspect_ratios": models.RATIOS}}
    artifact = compile_model(saved(heads, tmp_path), out=tmp_path / "artifact", backbone=model.backbone.body, **options)
    assert_same_detections(artifact, model)


@pytest.mark.parametrize(
    ("backbone", "message"),
    [
        ("resnet50", "must be a torch.nn.Module, not a str"),
        (nn.Linear(5, 5), "fails on an image of 256x256"),
        (nn.Flatten(), "something other than maps"),
        (imported_models.Function(lambda x: [x[..., ::8, ::8], x[..., ::4, ::4]]), r"the strides \[8, 4\]"),
        (imported_models.Function(lambda x: [x[..., ::4, ::4]]), r"\[3\] channels, and the RPN reads 32"),
    ],
)
def test_a_module_that_is_no_backbone(backbone, message, tiny_checkpoint, tmp_path):
    with pytest.raises((CheckpointError, InputError), match=message):
        compile_model(tiny_checkpoint, out=tmp_path / "artifact", backbone=backbone)


@pytest.mark.parametrize(("old", "new"), [(14, 64), (27, 27), (127, 9), (1, 4)])
def test_position_tables_are_resized_as_in_pytorch(old, new):
    table = torch.randn(old, 3, dtype=torch.float64)
    for kernel, mode in ((vit._linear, "bilinear"), (vit._cubic, "bicubic")):
        expected = nn.functional.interpolate(table[None, None], (new, 3), mode=mode)[0, 0]
        torch.testing.assert_close(torch.from_numpy(vit._resized(table.numpy(), new, kernel)), expected)
