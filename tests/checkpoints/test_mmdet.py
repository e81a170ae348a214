"""MMDetection's checkpoints and its Python configs."""

import numpy as np
import pytest
from checkpoints.samples import MMDET2_CONFIG, MMDET3_CONFIG, assert_same_weights, mmdet_state, renamed

from tvm_mrcnn import checkpoints
from tvm_mrcnn.errors import CheckpointError

STATE = mmdet_state()


@pytest.fixture
def derived(load, tmp_path):
    """derived(text) loads with a config that inherits from the 3.x sample and then says `text`."""

    def run(text, state=STATE, base=MMDET3_CONFIG, **options):
        (tmp_path / "base.py").write_text(base)
        return load({"state_dict": state}, f"_base_ = ['./base.py']\n{text}", ".py", **options)

    return run


@pytest.mark.parametrize(("text", "key"), [(MMDET2_CONFIG, "config"), (MMDET3_CONFIG, "cfg")])
def test_settings_from_a_file_or_from_the_checkpoint(text, key, load):
    config = load({"state_dict": STATE, "meta": {key: text}}).config
    assert (config.min_size, config.max_size, config.size_divisor) == (400, 600, 32)
    assert (config.channel_order, config.pixel_mean, config.pixel_std) == ("rgb", (1, 2, 3), (4, 5, 6))
    assert (config.rpn_pre_nms_top_n, config.rpn_post_nms_top_n, config.rpn_nms_threshold) == (900, 800, 0.6)
    assert (config.score_threshold, config.nms_threshold, config.max_detections) == (0.1, 0.4, 70)
    assert (config.rpn_min_size, config.mask_threshold, config.box_delta_weights) == (2, 0.3, (10, 10, 5, 5))
    assert load({"state_dict": STATE, "meta": {key: "not ( Python"}}, text, ".py").config == config


def test_caffe_style_and_other_conventions(derived):
    text = """
roi_layer = dict(aligned=False, sampling_ratio=2, output_size=(7, 7))
model = dict(
    data_preprocessor=dict(bgr_to_rgb=False),
    backbone=dict(style='caffe', norm_cfg=dict(type='SyncBN', eps=1e-3)),
    roi_head=dict(bbox_head=dict(bbox_coder=dict(target_stds=[0.05, 0.05, 0.1, 0.1])),
                  bbox_roi_extractor=dict(finest_scale=40, roi_layer=roi_layer),
                  mask_roi_extractor=dict(finest_scale=40)))
"""
    config = derived(text).config
    assert (config.channel_order, config.stride_in_1x1, config.bn_eps) == ("bgr", True, 1e-3)
    assert (config.box_pool_aligned, config.box_sampling_ratio, config.mask_pool_aligned) == (False, 2, True)
    assert config.box_delta_weights == (20, 20, 10, 10)
    assert config.roi_level_bounds == pytest.approx((80, 160, 320))
    assert config.roi_level_bounds[0] < 80


def test_soft_and_class_agnostic_nms(derived):
    def read(nms):
        config = derived(f"model = dict(test_cfg=dict(rcnn=dict(nms=dict(_delete_=True, {nms}))))").config
        soft = config.soft_nms, config.soft_nms_sigma, config.soft_nms_min_score
        return config.nms_threshold, config.class_agnostic_nms, *soft

    assert read("type='soft_nms'") == (0.3, False, "linear", 0.5, 1e-3)
    gaussian = "type='soft_nms', iou_threshold=0.6, method='gaussian', sigma=0.4, min_score=0.05"
    assert read(gaussian) == (0.6, False, "gaussian", 0.4, 0.05)
    assert read("type='nms', iou_threshold=0.7, class_agnostic=True")[:3] == (0.7, True, "off")


def test_anchors_run_by_ratio_then_scale(derived):
    text = "model = dict(rpn_head=dict(anchor_generator=dict(scales=[2, 8], ratios=[0.25, 1], center_offset=0.5)))"
    anchors = derived(text, mmdet_state(anchors=4)).weights["rpn.anchors"]
    corners = np.array([[-8, -2, 8, 2], [-32, -8, 32, 8], [-4, -4, 4, 4], [-16, -16, 16, 16]]) + 2
    assert np.array_equal(anchors, [corners * 2**level for level in range(5)])
    with pytest.raises(CheckpointError, match="predict 3 anchors"):
        derived(text)


def test_pyramid_from_a_later_stage(derived):
    state = {key: array for key, array in STATE.items() if "_convs.0." not in key}
    text = """
pooled = dict(featmap_strides=[8, 16, 32])
model = dict(neck=dict(start_level=1, num_outs=4), rpn_head=dict(anchor_generator=dict(strides=[8, 16, 32, 64])),
             roi_head=dict(bbox_roi_extractor=pooled, mask_roi_extractor=pooled))
"""
    spec = derived(text, renamed(state, (r"_convs\.(\d)", "_convs.<-1>")))
    assert np.array_equal(spec.weights["fpn.lateral1.weight"], STATE["neck.lateral_convs.1.conv.weight"])
    assert spec.config.anchor_sizes == ((64,), (128,), (256,), (512,))
    assert spec.config.roi_level_bounds == pytest.approx((112, 224))


@pytest.mark.parametrize(("kind", "rows"), [("DCN", 18), ("DCNv2", 27)])
def test_deformable_stages(kind, rows, derived):
    text = f"model = dict(backbone=dict(dcn=dict(type='{kind}'), stage_with_dcn=(False, True, True, True)))"
    state = mmdet_state(offsets=rows)
    spec = derived(text, state)
    assert spec.config.deform_modulated == (kind == "DCNv2")
    assert_same_weights(derived(text, renamed(state, (r"\.conv_offset", "_offset"))).weights, spec.weights)
    with pytest.raises(CheckpointError, match=r"lacks backbone\.layer2\.0\.conv2\.conv_offset"):
        derived(text)
    with pytest.raises(CheckpointError, match="rows per deformable group"):
        derived(text, mmdet_state(offsets=45 - rows))


@pytest.mark.parametrize(
    ("kind", "branches"), [("DeformRoIPoolPack", ["offset"]), ("ModulatedDeformRoIPoolPack", ["offset", "mask"])]
)
def test_deformable_pooling(kind, branches, derived):
    layer = f"dict(_delete_=True, type='{kind}', output_size=7, output_channels=8, gamma=0.2)"
    text, state = (
        f"model = dict(roi_head=dict(bbox_roi_extractor=dict(roi_layer={layer})))",
        mmdet_state(pooling=branches),
    )
    spec = derived(text, state)
    source = "roi_head.bbox_roi_extractor.roi_layers.2.offset_fc.4.weight"
    assert np.array_equal(spec.weights["box.pool2.offset2.weight"], state[source])
    assert ("box.pool3.mask1.bias" in spec.weights) == ("mask" in branches)
    assert (spec.config.box_pool_gamma, spec.config.box_pool_aligned) == (0.2, True)
    with pytest.raises(CheckpointError, match="lacks"):
        derived(text)
    with pytest.raises(CheckpointError, match=f"Missing keys: {source}"):
        derived(text, {key: array for key, array in state.items() if key != source})


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("type", "'SCNet'"),
        ("backbone.type", "'HRNet'"),
        ("backbone.norm_cfg", "dict(type='GN', num_groups=32)"),
        ("backbone.conv_cfg", "dict(type='ConvAWS')"),
        ("backbone.avg_down", "True"),
        ("backbone.deep_stem", "True"),
        ("backbone.avg_down", "True"),
        ("backbone.plugins", "[dict(position='after_conv3')]"),
        ("backbone.depth", "101"),
        ("neck.type", "'PAFPN'"),
        ("neck.add_extra_convs", "'on_input'"),
        ("neck.act_cfg", "dict(type='ReLU')"),
        ("neck.upsample_cfg", "dict(mode='bilinear')"),
        ("neck.num_outs", "6"),
        ("rpn_head.bbox_coder", "dict(clip_border=False)"),
        ("rpn_head.anchor_generator.scale_major", "False"),
        ("roi_head.type", "'SCNetRoIHead'"),
        ("roi_head.num_stages", "3"),
        ("roi_head.bbox_head.bbox_coder", "dict(target_means=[1, 0, 0, 0])"),
        ("roi_head.bbox_head.loss_cls", "dict(type='SeesawLoss')"),
        ("roi_head.bbox_head.num_classes", "80"),
        ("roi_head.bbox_roi_extractor.roi_layer.pool_mode", "'max'"),
        ("roi_head.bbox_roi_extractor.featmap_strides", "[8, 16, 32]"),
        ("roi_head.mask_roi_extractor.featmap_strides", "[4, 8, 16]"),
        ("roi_head.mask_roi_extractor.finest_scale", "28"),
        ("roi_head.mask_head.upsample_cfg", "dict(type='carafe')"),
        ("roi_head.mask_head", "None"),
        ("test_cfg.rpn.nms.type", "'soft_nms'"),
        ("test_cfg.rpn.nms.class_agnostic", "True"),
        ("test_cfg.rcnn.never_heard_of", "1"),
        ("data_preprocessor.pad_value", "114"),
    ],
)
def test_refused_by_name(key, value, derived):
    with pytest.raises(CheckpointError, match=rf"^model\.{key}\S* in "):
        derived(f"_base_.model.{key} = {value}")


@pytest.mark.parametrize(
    ("base", "change", "message"),
    [
        (MMDET3_CONFIG, "test_pipeline[1]['keep_ratio'] = False", "keep_ratio"),
        (MMDET3_CONFIG, "test_pipeline[1]['interpolation'] = 'bicubic'", "bicubic"),
        (MMDET3_CONFIG, "test_pipeline.append(dict(type='CLAHE'))", "CLAHE"),
        (MMDET3_CONFIG, "test_pipeline += [dict(type='Pad', size=(640, 640))]", "Pad"),
        (MMDET3_CONFIG, "del test_pipeline[1]", "no Resize"),
        (MMDET2_CONFIG, "data['test']['pipeline'][1].update(flip=True)", "flip"),
        (MMDET2_CONFIG, "data['test']['pipeline'][1]['img_scale'] = [(6, 4), (9, 6)]", "several scales"),
    ],
)
def test_refused_pipelines(base, change, message, load):
    with pytest.raises(CheckpointError, match=message):
        load(STATE, base + change, ".py")


@pytest.mark.parametrize(
    "text",
    [
        "n = 11 * 3\nmodel = dict(test_cfg=dict(rcnn=dict(max_per_img=n)))",
        "model = dict(test_cfg=dict(rcnn=dict(max_per_img={{_base_.model.roi_head.bbox_head.num_classes}} + 30)))",
        "model = dict(test_cfg=dict(rcnn=dict(max_per_img=_base_.strides[-1] + 1)))",
        "_base_.model.test_cfg.rcnn.max_per_img = 33",
        "model = _base_.model\nmodel.update(dict(test_cfg=dict(rcnn=dict(max_per_img=33))))",
        "for part in [_base_.model.test_cfg.rcnn]:\n    if part.get('score_thr') < 1:\n        part.max_per_img = 33",
        "import copy\nr = copy.deepcopy(_base_.model.test_cfg)\nr.rcnn.max_per_img = 33\nmodel = {'test_cfg': r}",
        "import os\nroot = os.getcwd() + '{{$HOME:/data}}'\nx = {{$N:3}}\n_base_.model.test_cfg.rcnn.max_per_img = 33",
    ],
)
def test_ways_of_changing_a_base(text, derived):
    config = derived(text).config
    assert (config.max_detections, config.score_threshold) == (33, 0.1)


def test_delete_drops_what_was_inherited(derived):
    config = derived("model = dict(test_cfg=dict(rcnn=dict(_delete_=True, max_per_img=33)))").config
    assert (config.max_detections, config.score_threshold) == (33, 0.05)


def test_a_new_test_pipeline_counts_only_where_the_dataset_takes_it(derived):
    text = "test_pipeline = [dict(type='Resize', scale=(90, 50), keep_ratio=True)]\n"
    assert derived(text).config.min_size == 400
    assert derived(text + "test_dataloader = dict(dataset=dict(pipeline=test_pipeline))").config.min_size == 50


def test_configs_that_import_their_bases_and_classes(load, tmp_path):
    (tmp_path / "parts").mkdir()
    base = "from mmdet.models import MaskRCNN\n" + MMDET3_CONFIG.replace("'MaskRCNN'", "MaskRCNN")
    (tmp_path / "parts/base.py").write_text(base)
    text = "from mmengine.config import read_base\nwith read_base():\n    from .parts.base import *\n"
    config = load(STATE, text + "model.update(backbone=dict(style='caffe'))", ".py").config
    assert (config.stride_in_1x1, config.max_detections) == (True, 70)


def test_code_is_never_run(load, tmp_path):
    text = MMDET3_CONFIG + f"import os\nos.mkdir({str(tmp_path / 'made')!r})\n"
    assert load({"state_dict": STATE, "meta": {"cfg": text}}).config.max_detections == 70
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize("value", ["int(input())", "9**9**9", "len([0] * 10**10)"])
def test_a_computed_value_is_asked_for(value, derived):
    text = f"model = dict(test_cfg=dict(rcnn=dict(max_per_img={value})))"
    with pytest.raises(CheckpointError, match=r"max_per_img depends on code \(line 2.*--config.*--set max_detections"):
        derived(text)
    assert derived(text, overrides={"max_detections": 5}).config.max_detections == 5


def test_a_computed_class_count_is_not_needed(derived):
    assert len(derived("_base_.model.roi_head.bbox_head.num_classes = len(open('x').read())").class_names) == 3


@pytest.mark.parametrize(
    "code",
    [
        "adjust(model)",
        "alias = model['test_cfg']\nwhile busy():\n    alias['rcnn']['max_per_img'] = 1",
        "if unknown:\n    model = None",
        "model['test_cfg'][unknown] = 1",
        "model['test_cfg']['rcnn'].update(unknown)",
        "model['test_cfg']['rcnn'] = dict(**unknown)",
        "def change():\n    model['test_cfg'] = None\nchange()",
    ],
)
def test_what_code_may_have_changed_is_not_trusted(code, load):
    with pytest.raises(CheckpointError, match="depends on code"):
        load(STATE, MMDET3_CONFIG + code, ".py")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("_base_ = '../nowhere/r50.py'", r"base config .*nowhere/r50\.py, which .*config\.py names, is missing"),
        ("_base_ = 'absent_package::r50.py'", "absent_package, which is not installed"),
        ("_base_ = 'config.py'", "inherits from itself"),
        ("model = dict(", "as Python"),
        ("x = 1", "no `model`"),
        ("a = []\na.append(a)", "contain themselves"),
    ],
)
def test_bad_config(text, message, load):
    with pytest.raises(CheckpointError, match=message):
        load(STATE, text, ".py")


def test_embedded_config_with_a_base(load):
    with pytest.raises(CheckpointError, match=r"base config r50\.py .*--config"):
        load({"state_dict": STATE, "meta": {"cfg": "_base_ = 'r50.py'"}})


def test_class_names_from_metadata_or_config(load, derived):
    for meta in ({"CLASSES": ["a", "b", "c"]}, {"dataset_meta": {"classes": ("a", "b", "c")}}):
        assert load({"state_dict": STATE, "meta": meta}).class_names == ("a", "b", "c")
    assert derived("test_dataloader = dict(dataset=dict(metainfo=dict(classes=list('xyz'))))").class_names[2] == "z"
    assert load({"state_dict": mmdet_state(1), "meta": {"CLASSES": "balloon"}}).class_names == ("balloon",)
    stale = load({"state_dict": STATE, "meta": {"CLASSES": ["a"]}})
    assert stale.class_names == ("class_0", "class_1", "class_2")
    assert "names 1 classes but predicts 3" in stale.warnings[0]


def test_a_missing_level_of_deformable_pooling():
    state = {key: array for key, array in mmdet_state(pooling=["offset"]).items() if "roi_layers.3" not in key}
    with pytest.raises(CheckpointError, match="pooling layers for 3 levels"):
        checkpoints.from_state(state)


def test_version_1_is_refused():
    with pytest.raises(CheckpointError, match=r"MMDetection 1\.x"):
        checkpoints.from_state(renamed(STATE, (r"roi_head\.", "")))
