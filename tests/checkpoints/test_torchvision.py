"""torchvision's checkpoints, against its own layers run live."""

import numpy as np
import pytest
import torch
from checkpoints.samples import assert_same_weights, renamed, torchvision_state
from torch.nn import functional
from torchvision.models import detection, resnet
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.backbone_utils import _resnet_fpn_extractor
from torchvision.ops.poolers import LevelMapper

from tvm_mrcnn import checkpoints
from tvm_mrcnn.errors import CheckpointError, InputError

STATE = torchvision_state()


def live_model(block, returned_layers, **options):
    """With v2's norms and heads, and BatchNorm far from the identity."""
    torch.manual_seed(0)
    norm, levels = torch.nn.BatchNorm2d, len(returned_layers) + 1
    backbone = _resnet_fpn_extractor(resnet.ResNet(block, [1, 2, 1, 1], **options), 5, returned_layers, None, norm)
    model = detection.MaskRCNN(
        backbone,
        rpn_anchor_generator=AnchorGenerator(((32,),) * levels, ((0.5, 1, 2),) * levels),
        rpn_head=detection.rpn.RPNHead(256, 3, conv_depth=2),
        box_head=detection.faster_rcnn.FastRCNNConvFCHead((256, 5, 5), [8, 6], [16, 12], norm_layer=norm),
        box_predictor=detection.faster_rcnn.FastRCNNPredictor(12, 2),
        mask_head=detection.mask_rcnn.MaskRCNNHeads(256, [8], 1, norm_layer=norm),
        mask_predictor=detection.mask_rcnn.MaskRCNNPredictor(8, 4, 2),
    )
    for layer in model.modules():
        if isinstance(layer, norm):
            for tensor in (layer.weight, layer.bias, layer.running_mean, layer.running_var):
                tensor.data.uniform_(0.2, 2)
    return model.eval()


@pytest.mark.parametrize(
    ("block", "returned_layers", "options"),
    [(resnet.BasicBlock, [1, 2, 3, 4], {}), (resnet.Bottleneck, [2, 3], {"groups": 4, "width_per_group": 2})],
)
def test_folded_layers_compute_what_the_model_does(block, returned_layers, options):
    model = live_model(block, returned_layers, **options)
    spec = checkpoints.from_state(model.state_dict())
    body, fpn, heads = model.backbone.body, model.backbone.fpn, model.roi_heads
    pairs = {
        "stem": (body.conv1, body.bn1),
        "stage1.1.conv2": (body.layer2[1].conv2, body.layer2[1].bn2),
        "stage2.0.shortcut": body.layer3[0].downsample,
        f"fpn.lateral{returned_layers[0] - 1}": fpn.inner_blocks[0],
        f"fpn.output{returned_layers[-1] - 1}": fpn.layer_blocks[-1],
        "rpn.conv1": (model.rpn.head.conv[1][0],),
        "box.conv1": list(heads.box_head[1])[:2],
        "mask.conv0": list(heads.mask_head[0])[:2],
    }
    for name, (conv, *norm) in pairs.items():
        picture = torch.randn(1, conv.in_channels, 9, 9)
        weight, bias = (torch.from_numpy(spec.weights[f"{name}.{part}"]) for part in ("weight", "bias"))
        found = functional.conv2d(picture, weight, bias, conv.stride, conv.padding, groups=conv.groups)
        torch.testing.assert_close(found, torch.nn.Sequential(conv, *norm)(picture), atol=1e-4, rtol=1e-4)
    assert np.array_equal(spec.weights["box.fc1.weight"], heads.box_head[5].weight.detach())
    assert np.array_equal(spec.weights["box.deltas.weight"], heads.box_predictor.bbox_pred.weight[4:].detach())
    assert np.array_equal(spec.weights["mask.logits.bias"], heads.mask_predictor.mask_fcn_logits.bias[1:].detach())
    assert (spec.config.box_pool_size, spec.class_names) == (5, ("class_1",))
    assert not np.shares_memory(spec.weights["rpn.deltas.bias"], model.rpn.head.bbox_pred.bias.detach().numpy())

    sides = torch.tensor([20, 111.9, 112, 223.9, 224, 447.9, 448, 900])
    boxes = torch.stack([0 * sides, 0 * sides, sides, sides], dim=1)
    levels = LevelMapper(returned_layers[0] + 1, returned_layers[-1] + 1)([boxes])
    assert np.searchsorted(spec.config.roi_level_bounds, sides.numpy(), side="right").tolist() == levels.tolist()


def test_anchors_are_torchvisions():
    sizes, ratios = [[9 + 7 * level, 25 * 2**level] for level in range(5)], [0.04, 0.25, 1, 3.3, 4]
    spec = checkpoints.from_state(torchvision_state(anchors=10), {"anchor_sizes": sizes, "aspect_ratios": ratios})
    assert np.array_equal(spec.weights["rpn.anchors"], torch.stack(AnchorGenerator(sizes, [ratios] * 5).cell_anchors))
    assert not any("anchor" in sentence for sentence in spec.assumed)


def test_assumed_anchors_are_said_and_must_fit():
    assert any("anchor_sizes=[[32],[64],[128],[256],[512]]" in line for line in checkpoints.from_state(STATE).assumed)
    with pytest.raises(CheckpointError, match=r"predict 6 anchors per location.*--set anchor_sizes"):
        checkpoints.from_state(torchvision_state(anchors=6))


def test_old_key_names():
    rules = (r"(_blocks\.\d)\.0", r"\1"), (r"conv\.0\.0", "conv"), (r"mask_head\.(\d)\.0", "mask_head.mask_fcn<1>")
    assert_same_weights(checkpoints.from_state(renamed(STATE, *rules)).weights, checkpoints.from_state(STATE).weights)


def test_faster_rcnn_has_no_mask_layers():
    spec = checkpoints.from_state(torchvision_state(masks=False))
    assert "box.scores.weight" in spec.weights
    assert not any(name.startswith("mask.") for name in spec.weights)


@pytest.mark.parametrize("channels", [1, 4])
def test_other_channel_counts_need_their_own_normalisation(channels):
    state = torchvision_state(channels=channels)
    with pytest.raises(CheckpointError, match=rf"{channels} channel.*--set pixel_mean"):
        checkpoints.from_state(state)
    spec = checkpoints.from_state(state, {"pixel_mean": [0.5] * channels, "pixel_std": [0.2] * channels})
    assert spec.weights["stem.weight"].shape[1] == channels


def test_epsilon():
    state = STATE | {"backbone.body.bn1.running_var": np.full(4, 1e-6, np.float32)}
    gain = state["backbone.body.conv1.weight"] * state["backbone.body.bn1.weight"][:, None, None, None]
    assumed, stated = checkpoints.from_state(state), checkpoints.from_state(state, {"bn_eps": 0})
    np.testing.assert_allclose(assumed.weights["stem.weight"], gain / 11e-6**0.5, rtol=1e-6)
    np.testing.assert_allclose(stated.weights["stem.weight"], gain * 1000, rtol=1e-6)
    assert "--set bn_eps=0" in assumed.warnings[0]
    assert not stated.warnings
    assert not checkpoints.from_state(STATE).warnings
    with pytest.raises(CheckpointError, match=r"Folding backbone\.body\.bn1 "):
        checkpoints.from_state(STATE | {"backbone.body.bn1.running_var": np.zeros(4)}, {"bn_eps": 0})


def test_any_missing_key_is_named():
    state = torchvision_state(depth=18)
    for key in state:
        with pytest.raises(CheckpointError) as error:
            checkpoints.from_state({other: array for other, array in state.items() if other != key})
        assert f"Missing keys: {key}." in str(error.value)


@pytest.mark.parametrize(
    "layer",
    [
        "backbone.body.layer3.2.",
        "backbone.body.layer2.0.downsample.",
        "backbone.body.layer4.2.conv3.",
        "backbone.fpn.layer_blocks.3.",
        "roi_heads.box_head.fc7.",
        "roi_heads.mask_head.1.",
        "roi_heads.mask_predictor.",
        "rpn.",
    ],
)
def test_a_missing_layer_is_not_a_smaller_model(layer):
    with pytest.raises(CheckpointError, match=f"Missing keys: {layer}"):
        checkpoints.from_state({key: array for key, array in STATE.items() if not key.startswith(layer)})


def test_any_misshapen_weight_is_refused():
    state = torchvision_state(depth=18)
    for key in (key for key in state if "layer" not in key or ".layer2.0." in key or "fpn" in key):
        for shape in ((*state[key].shape[:-1], state[key].shape[-1] + 1), (), (0, *state[key].shape[1:])):
            with pytest.raises(CheckpointError, match=key.rpartition(".")[0]):
                checkpoints.from_state(state | {key: np.ones(shape, np.float32)})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"roi_heads.sem_seg.0.weight": np.ones(1)}, r"Surplus keys: roi_heads\.sem_seg.*\nSemantic"),
        ({"roi_heads.keypoint_head.0.weight": np.ones(1)}, r"Missing keys: .*kps_score_lowres\.weight"),
        ({"backbone.body.layer1.0.conv4.weight": np.ones(1)}, r"Surplus keys: backbone\.body\.layer1\.0\.conv4"),
        ({"rpn.head.conv.weight": np.ones(1)}, r"Surplus keys: rpn\.head\.conv\.weight"),
        ({f"roi_heads.mask_head.0.1.{part}": np.ones(8) for part in ("weight", "bias")}, "GroupNorm"),
        ({"rpn.head.cls_logits.bias": np.array([0, np.nan, 0])}, r"NaN or infinity: rpn\.head\.cls_logits\.bias"),
        ({"rpn.head.cls_logits.bias": np.zeros(3, np.int8)}, "not floating-point"),
        (
            {k: v for k, v in torchvision_state(classes=2).items() if "mask_fcn_logits" in k},
            r"mask_fcn_logits\.weight has the shape \(3, 8, 1, 1\); expected \(4, 8, 1, 1\)",
        ),
    ],
)
def test_bad_weights(changes, message):
    with pytest.raises(CheckpointError, match=message):
        checkpoints.from_state(STATE | changes)


@pytest.mark.parametrize(
    ("overrides", "error", "message"),
    [
        ({"score_treshold": 0.5}, InputError, "Did you mean score_threshold"),
        ({"roi_level_bounds": [1, 2, 3, 4, 5]}, CheckpointError, "4 values at most"),
        ({"box_pool_size": 5}, CheckpointError, "fc6.* box_pool_size 5"),
    ],
)
def test_bad_overrides(overrides, error, message):
    with pytest.raises(error, match=message):
        checkpoints.from_state(STATE, overrides)


def test_a_config_is_not_ignored(load):
    with pytest.raises(CheckpointError, match="takes no config"):
        load(STATE, "MODEL: {}")
