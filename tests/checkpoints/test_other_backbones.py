"""Reading Swin, ConvNeXt and ViTDet checkpoints, LazyConfigs, and heads whose backbone is given."""

import dataclasses
import re
from types import SimpleNamespace

import numpy as np
import pytest
from checkpoints.backbone_samples import LAZY_CONFIG, VITDET_CONFIG, convnext_state, swin_state, vitdet_state
from checkpoints.samples import (
    BENCHMARK_CONFIG,
    DETECTRON2_CONFIG,
    MMDET3_CONFIG,
    assert_same_weights,
    benchmark_state,
    detectron2_state,
    mmdet_state,
    renamed,
)

from tvm_mrcnn import checkpoints
from tvm_mrcnn.checkpoints import native
from tvm_mrcnn.errors import CheckpointError, Error

WAY_OUT = re.escape("compile_model(CHECKPOINT, config=CONFIG, backbone=module)")
SWIN, CONVNEXT = "type='SwinTransformer'", "type='mmpretrain.ConvNeXt', arch='tiny', gap_before_final_norm=False"


def mmdet_config(backbone):
    return MMDET3_CONFIG.replace("type='ResNet', depth=50", backbone)


def test_the_original_swin_merges_in_another_order(load):
    state = swin_state()
    original = renamed(
        state,
        (r"stages", "layers"),
        (r"projection", "proj"),
        (r"w_msa\.", ""),
        (r"ffn\.layers\.0\.0", "mlp.fc1"),
        (r"ffn\.layers\.1", "mlp.fc2"),
    )
    for key in [key for key in original if ".downsample." in key]:  # it joins the pixels down, then across
        original[key] = np.concatenate([original[key][..., pixel::4] for pixel in (0, 2, 1, 3)], -1)
    config = mmdet_config(SWIN + ", embed_dim=4, mlp_ratio=4., qk_scale=None, ape=False, use_checkpoint=False")
    ours, theirs = load(state, mmdet_config(SWIN), ".py"), load(original, config, ".py")
    assert_same_weights(theirs.weights, ours.weights)
    assert ours.config == theirs.config and ours.config.layer_norm_eps == load(state).config.layer_norm_eps == 1e-5


def test_the_spellings_of_convnext(load):
    state = convnext_state()
    expected = load(state, mmdet_config(CONVNEXT), ".py")
    original = renamed(state, ("depthwise_conv", "dwconv"), ("pointwise_conv", "pwconv"))
    found = load(original, mmdet_config("type='ConvNeXt', in_chans=3, depths=[1] * 4, dims=[6] * 4"), ".py")
    assert_same_weights(found.weights, expected.weights)
    assert found.config.layer_norm_eps == 1e-6
    as_convolutions = {k: v[..., None, None] if re.search(r"pointwise.*weight", k) else v for k, v in state.items()}
    assert_same_weights(load(as_convolutions).weights, expected.weights)


@pytest.mark.parametrize(
    ("state", "backbone", "message"),
    [
        (swin_state, SWIN + ", use_abs_pos_embed=True", "use_abs_pos_embed"),
        (swin_state, SWIN + ", qk_scale=0.1", "qk_scale"),
        (swin_state, SWIN + ", act_cfg=dict(type='ReLU')", "act_cfg.type"),
        (swin_state, SWIN + ", depths=[2, 2, 18, 2]", r"lacks backbone\.stages\.2\.blocks\.6"),
        (swin_state, CONVNEXT, "the checkpoint's backbone is another"),
        (mmdet_state, SWIN, "the checkpoint lacks"),
        (convnext_state, "type='mmcls.ConvNeXt'", "gap_before_final_norm"),
        (convnext_state, CONVNEXT + ", use_grn=True", "use_grn"),
    ],
)
def test_what_would_change_the_result_is_refused(load, state, backbone, message):
    with pytest.raises(CheckpointError, match=message):
        load(state(), mmdet_config(backbone), ".py")


@pytest.mark.parametrize("make", [lambda: swin_state((1, 1, 1, 1)), convnext_state, vitdet_state])
def test_a_lost_or_malformed_weight_is_named(make):
    state = make()
    some = r"backbone.(norm0.weight|(stages.0.(blocks.)?0|net.blocks.0)\..*(qkv.weight|conv.weight|table|gamma|_w))"
    for key in filter(re.compile(some).fullmatch, state):
        for changed in ({k: v for k, v in state.items() if k != key}, {**state, key: state[key][None]}):
            with pytest.raises(Error, match=re.escape(key.removesuffix(".weight"))):
                checkpoints.from_state(changed)


@pytest.mark.parametrize("make", [swin_state, convnext_state, vitdet_state])
def test_our_own_format_holds_them(make, tmp_path):
    native.save(spec := checkpoints.from_state(make()), tmp_path / "model.safetensors")
    again = checkpoints.load(tmp_path / "model.safetensors")
    assert again.detector == spec.detector and again.config == spec.config


def test_a_lazy_config_gives_its_settings_and_the_classes_defaults(load):
    spec = load(detectron2_state(), LAZY_CONFIG, ".py")
    expected = {
        **{"min_size": 96, "max_size": 128, "channel_order": "rgb", "pixel_std": (4, 5, 6), "stride_in_1x1": False},
        **{"rpn_pre_nms_top_n": 900, "rpn_post_nms_top_n": 800, "rpn_delta_weights": (1, 1, 2, 2), "size_divisor": 32},
        **{"box_sampling_ratio": 2, "box_pool_aligned": False, "mask_pool_size": 12, "mask_pool_aligned": True},
        **{"box_delta_weights": (9, 9, 4, 4), "score_threshold": 0, "aspect_ratios": (0.25, 1, 4)},
    }
    assert {name: getattr(spec.config, name) for name in expected} == expected
    assert spec.weights["rpn.anchors"][0, 1].tolist() == [-6, -6, 10, 10]  # the class's offset is half a cell


def test_vitdet_with_and_without_its_config(load):
    stated, assumed = load(vitdet_state(), VITDET_CONFIG, ".py").config, load(vitdet_state()).config
    assert (stated.size_divisor, stated.max_size, stated.layer_norm_eps) == (160, 128, 1e-4)
    assert (assumed.size_divisor, assumed.max_size, assumed.layer_norm_eps) == (128, 128, 1e-6)
    for config in (stated, assumed):
        assert (config.vit_windows, config.vit_heads, config.norm, config.square_input) == ((3, 0), 2, "layer", True)
    with pytest.raises(Error, match=r"square of 160 pixels.*size_divisor=SIDE"):
        load(vitdet_state(), VITDET_CONFIG, ".py", overrides={"max_size": 200})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("model.backbone.square_pad = 0", "square_pad"),
        ("model.backbone.net.residual_block_indexes = [1]", "residual_block_indexes"),
        ("model.backbone.net.act_layer = nn.ReLU", "act_layer"),
        ("model.backbone.net.depth = 3", "a ViT of 2 blocks"),
        ("model.backbone.net.num_heads = 4", "for vit_heads 4"),
        ("model.roi_heads.box_predictor.use_sigmoid_ce = True", "use_sigmoid_ce"),
        ("model.roi_heads.mask_pooler.canonical_level = 3", "canonical_level"),
        ("model.roi_heads.mask_head.conv_norm = 'GN'", "cannot both"),
        ("model.roi_heads.mask_head.conv_dims = [8]", "also has roi_heads.mask_head.mask_fcn1"),
        ("model.proposal_generator.top_k = 3", "top_k"),
    ],
)
def test_lazy_arguments_that_would_change_the_result(load, change, message):
    with pytest.raises(CheckpointError, match=message):
        load(vitdet_state(), VITDET_CONFIG + change, ".py")


OTHERS = {
    "mmdet backbone": (mmdet_state, MMDET3_CONFIG, ".py", "'ResNet'", "'HRNet'"),
    "mmdet plugin": (mmdet_state, MMDET3_CONFIG, ".py", "depth=50", "depth=50, plugins=[dict(type='ContextBlock')]"),
    "mmdet neck": (mmdet_state, MMDET3_CONFIG, ".py", "'FPN'", "'PAFPN'"),
    "detectron2": (detectron2_state, DETECTRON2_CONFIG, ".yaml", "resnet_fpn_backbone}", "vovnet_backbone, BODY: V39}"),
    "lazy": (detectron2_state, LAZY_CONFIG, ".py", "L(M.ResNet)(", "L(M.RegNet)("),
    "maskrcnn_benchmark": (benchmark_state, BENCHMARK_CONFIG, ".yaml", "R-50-FPN", "FBNet"),
}


@pytest.mark.parametrize("case", OTHERS)
def test_another_backbone_is_refused_with_the_way_out_and_then_read(load, case):
    make, config, suffix, known, unknown = OTHERS[case]
    expected = load(make(), config, suffix)
    with pytest.raises(CheckpointError, match=WAY_OUT):
        load(make(), config.replace(known, unknown), suffix)
    given = SimpleNamespace(channels=3, strides=(4, 8, 16, 32, 64), sections=(), enter=lambda table: [0] * 5)
    found = load(make() | {"backbone.odd.weight": np.zeros(3)}, config.replace(known, unknown), suffix, imported=given)
    heads = {name: array for name, array in expected.weights.items() if not name.startswith(("st", "fpn"))}
    assert_same_weights(found.weights, heads)
    unused = {"stride_in_1x1": False, "deform_modulated": False}
    assert dataclasses.replace(found.config, **unused) == dataclasses.replace(expected.config, **unused)


def test_unknown_or_absent_backbone_weights_show_the_way_out(load):
    heads = {key: array for key, array in mmdet_state().items() if not key.startswith(("backbone.", "neck."))}
    for state in (heads, mmdet_state() | {"neck.pafpn_convs.0.conv.weight": np.zeros(3)}):
        with pytest.raises(CheckpointError, match=WAY_OUT):
            load(state)
