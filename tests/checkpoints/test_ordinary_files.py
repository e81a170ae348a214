"""What training scripts and older frameworks save, and errors whose advice works."""

import argparse
import json
import pickle
import re

import numpy as np
import pytest
import safetensors.numpy
from checkpoints.samples import (
    MMDET2_CONFIG,
    MMDET3_CONFIG,
    MMDET_MODEL,
    assert_same_weights,
    mmdet_state,
    renamed,
    torchvision_state,
)

from tvm_mrcnn import checkpoints
from tvm_mrcnn import compile as compile_command
from tvm_mrcnn.config import ModelConfig
from tvm_mrcnn.errors import CheckpointError, Error, InputError

STATE, MMDET, NAMES = torchvision_state(depth=18), mmdet_state(), ("a", "b", "c")


@pytest.mark.parametrize(
    ("beside", "where"),
    [
        ({"class_names": ["__background__", *NAMES]}, "class_names"),
        ({"classes": np.array(NAMES)}, "classes"),
        ({"hyper_parameters": {"lr": 0.1, "classes": 3, "id2label": {1: "a", 3: "c", 2: "b"}}}, "hyper_parameters.id2"),
        ({"args": argparse.Namespace(class_to_idx={"c": 3, "a": 1, "b": 2})}, "args.class_to_idx"),
    ],
)
def test_class_names_beside_the_weights(beside, where, load):
    spec = load({"model": STATE, **beside})
    assert spec.class_names == NAMES
    assert f"class names are those in the checkpoint's {where}" in " ".join(spec.assumed)
    assert load({"model": STATE, **beside}, class_names=["x", "y", "z"]).source["class_names"] == "given"


def test_class_names_in_safetensors(tmp_path):
    safetensors.numpy.save_file(STATE, tmp_path / "model", {"class_names": json.dumps(NAMES)})
    assert checkpoints.load(tmp_path / "model").class_names == NAMES


def test_the_chosen_set_is_recorded(load):
    content = {"model": torchvision_state(depth=18, seed=1), "best_model": STATE}
    with pytest.raises(CheckpointError, match=r"\(best_model, model\). Choose one with --weights-key"):
        load(content)
    spec = load(content, weights_key="best_model")
    assert_same_weights(spec.weights, checkpoints.from_state(STATE).weights)
    assert spec.source["weights_key"] == "best_model"


def test_another_backbone_is_sent_to_the_live_route():
    with pytest.raises(CheckpointError, match=r"no ResNet.*compile_model\(model\.eval\(\)\)"):
        checkpoints.from_state(renamed(STATE, (r"body\.(layer|conv|bn)(\d)", r"body.\2.\1")))


def test_the_advice_on_variances_that_half_precision_lost_works():
    state = {key: array.astype(np.float16) for key, array in STATE.items()}
    state["backbone.body.bn1.running_var"][0] = 1e-12
    with pytest.raises(CheckpointError) as caught:
        checkpoints.from_state(state, {"bn_eps": 0})
    for advice in (str(caught.value), checkpoints.from_state(state).warnings[0]):
        (eps,) = re.findall(r"--set bn_eps=(\S+)\.", advice)
        assert not checkpoints.from_state(state, {"bn_eps": json.loads(eps)}).warnings


@pytest.mark.parametrize(
    "name", ["min_size", "size_divisor", "mask_pool_size", "first_class_id", "pixel_mean", "scale"]
)
def test_huge_and_nested_settings(name):
    nested = []
    for _ in range(5000):
        nested = [nested]
    for value in (10**9, 10**5000, [10**400], 1e300, nested, "x" * 10**5):
        with pytest.raises(InputError, match=f"^{name} .{{1,200}}$"):
            ModelConfig().replace({name: value})


def loader(**keys):
    return MMDET3_CONFIG + f"test_pipeline[0].update({keys})\n"


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({}, ("color", True, "rgb")),
        ({"color_type": "color_ignore_orientation"}, ("color", False, "rgb")),
        ({"color_type": "unchanged"}, ("unchanged", False, "rgb")),
        ({"channel_order": "rgb"}, ("color", True, "bgr")),
        ({"imdecode_backend": "tifffile"}, ("auto", False, "bgr")),
        ({"imdecode_backend": "pillow"}, ("auto", True, "rgb")),
    ],
)
def test_mmdets_loader(keys, expected, load):
    config = load(MMDET, loader(**keys), ".py").config
    assert (config.color_type, config.exif_orientation, config.channel_order, config.pixel_type) == (*expected, "uint8")


@pytest.mark.parametrize("to_rgb", [False, True])
def test_four_channels_are_what_opencv_feeds(to_rgb, load, tmp_path):
    cv2 = pytest.importorskip("cv2")
    from PIL import Image

    Image.new("RGBA", (2, 2), (0, 1, 2, 3)).save(tmp_path / "a.png")
    fed = cv2.imread(str(tmp_path / "a.png"), cv2.IMREAD_UNCHANGED).astype(np.float32)
    if to_rgb:
        cv2.cvtColor(fed, cv2.COLOR_BGR2RGB, fed)  # as mmcv's imnormalize does
    text = MMDET2_CONFIG + "data['test']['pipeline'][0]['color_type'] = 'unchanged'\n"
    config = load(
        mmdet_state(channels=4), f"{text}steps[2].update(mean=[0] * 4, std=[1] * 4, to_rgb={to_rgb})", ".py"
    ).config
    assert {"rgb": [0, 1, 2, 3], "bgr": [2, 1, 0, 3]}[config.channel_order] == fed[0, 0].tolist()


def test_a_mean_beyond_255_selects_16_bits(load):
    bright = "model['data_preprocessor']['mean'] = [900, 800, 700]"
    assert load(MMDET, loader(color_type="unchanged") + bright, ".py").config.pixel_type == "uint16"
    assert load(MMDET, loader() + bright, ".py").config.pixel_type == "uint8"


@pytest.mark.parametrize(
    ("text", "rule"),
    [
        (MMDET3_CONFIG + "test_pipeline[1] = dict(type='Resize', scale_factor=1.5)", "round"),
        (MMDET3_CONFIG + "test_pipeline[1].update(scale=None, scale_factor=(1.5, 1.5))", "round_then_fit"),
        (MMDET2_CONFIG + "data['test']['pipeline'][1].update(img_scale=None, scale_factor=[1.5])", "floor_then_fit"),
    ],
    ids=["3.x", "3.x with keep_ratio", "2.x"],
)
def test_scale_factor(text, rule, load):
    config = load(MMDET, text, ".py").config
    assert (config.scale, config.scale_rule) == (1.5, rule)
    assert load(MMDET, text, ".py", overrides={"min_size": 64}).config.scale == 0
    with pytest.raises(CheckpointError, match=r"scale_factor .*one positive number"):
        load(MMDET, re.sub(r"scale_factor=.*", "scale_factor=(1.0, 2.0))", text), ".py")


def test_a_top_level_data_preprocessor(load):
    moved = MMDET3_CONFIG.replace("model['data_preprocessor']", "data_preprocessor")
    unused = MMDET3_CONFIG + "data_preprocessor = dict(mean=[7, 8, 9], std=[1, 1, 1])"
    assert (
        load(MMDET, moved, ".py").config
        == load(MMDET, unused, ".py").config
        == load(MMDET, MMDET3_CONFIG, ".py").config
    )


@pytest.mark.parametrize(("version", "limit"), [("2.3.0+abc", 300), ("2.9.0", 300), ("2.10.0", 800), (None, 300)])
def test_nms_post_limits_the_proposals_up_to_2_9(version, limit, load):
    meta = {"config": MMDET2_CONFIG.replace("nms_post=800", "nms_post=300"), "mmdet_version": version}
    assert load({"state_dict": MMDET, "meta": meta}).config.rpn_post_nms_top_n == limit


def test_an_embedded_config_with_its_bases_under_their_paths(load):
    rest = MMDET2_CONFIG.removeprefix(MMDET_MODEL)
    text = f"/c/_base_/model.py\n{MMDET_MODEL}\n/c/_base_/rest.py\n{rest}\n/c/mask/r50.py\n"
    text += "_base_ = ['../_base_/model.py', '../_base_/rest.py']\ntest_cfg = dict(rcnn=dict(max_per_img=33))"
    expected = load(MMDET, MMDET2_CONFIG, ".py", overrides={"max_detections": 33}).config
    assert load({"state_dict": MMDET, "meta": {"config": text}}).config == expected


VERSION_1 = """\
/home/me/mask_rcnn_r50_fpn_1x.py
extractor = dict(type='SingleRoIExtractor', featmap_strides=[4, 8, 16, 32])
model = dict(
    type='MaskRCNN', backbone=dict(type='ResNet', depth=50), neck=dict(type='FPN', num_outs=5),
    rpn_head=dict(type='RPNHead', anchor_scales=[4], anchor_ratios=[0.5, 1, 3], anchor_strides=[4, 8, 16, 32, 64],
                  target_means=[0, 0, 0, 0], target_stds=[1, 1, 1, 1]),
    bbox_roi_extractor=dict(extractor, roi_layer=dict(type='RoIAlign', out_size=7, sample_num=2)),
    bbox_head=dict(type='SharedFCBBoxHead', num_fcs=2, num_classes=4, target_stds=[0.5, 0.5, 0.25, 0.25]),
    mask_roi_extractor=dict(extractor, roi_layer=dict(type='RoIAlign', out_size=14, sample_num=2)),
    mask_head=dict(type='FCNMaskHead', num_convs=4, num_classes=4))
"""


def test_an_embedded_config_in_the_layout_of_version_1(load):
    spec = load({"state_dict": MMDET, "meta": {"config": VERSION_1 + MMDET2_CONFIG.removeprefix(MMDET_MODEL)}})
    assert (spec.config.anchor_sizes[0], spec.config.aspect_ratios) == ((16,), (0.5, 1, 3))
    assert (spec.config.box_delta_weights, spec.config.box_sampling_ratio) == ((2, 2, 4, 4), 2)
    assert "layout of MMDetection 1.x" in spec.warnings[0]


@pytest.mark.parametrize(
    "change", ["model['neck']['odd'] = 1", "model['backbone']['depth'] = 101", "del steps[0]", "("]
)
def test_every_refusal_of_an_embedded_config_names_the_option(change, load):
    with pytest.raises(CheckpointError, match="--config"):
        load({"state_dict": MMDET, "meta": {"config": MMDET2_CONFIG + change}})


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--weights-key", "absent"], "absent names no single model"),
        (["--weights-key", "best_model", "--class-names", "cat,dog"], r"names 2 class\(es\) \(cat, dog\)"),
        (["--set", "pixel_mean=" + "[" * 50_000], "pixel_mean takes a list"),
    ],
)
def test_options_reach_the_reader(words, message, tmp_path):
    (tmp_path / "model").write_bytes(pickle.dumps({"model": STATE, "best_model": STATE}))
    with pytest.raises(Error, match=message):
        compile_command.main([str(tmp_path / "model"), "-o", str(tmp_path / "out"), *words])


@pytest.mark.parametrize(("words", "hint"), [("--device cuda", "--target cuda"), ("a.pth --weights b.pth", "once")])
def test_hints_on_first_contact(words, hint, capsys):
    with pytest.raises(SystemExit):
        compile_command.main(words.split())
    assert hint in capsys.readouterr().err.splitlines()[-1]
