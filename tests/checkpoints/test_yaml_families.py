"""Detectron2 and maskrcnn-benchmark: their keys, conventions and YAML configs."""

import numpy as np
import pytest
import yaml
from checkpoints.samples import (
    BENCHMARK_CONFIG,
    DETECTRON2_CONFIG,
    assert_same_weights,
    benchmark_state,
    detectron2_state,
    mmdet_state,
    torchvision_state,
)

from tvm_mrcnn import checkpoints
from tvm_mrcnn.errors import CheckpointError

DETECTRON2, BENCHMARK = detectron2_state(), benchmark_state()


@pytest.fixture
def derived(load, tmp_path):
    """derived(state, {"MODEL.KEY": value}) loads with a config that changes those keys of its family's sample."""

    def run(state, changes=(), **options):
        is_detectron2 = any("bottom_up" in key for key in state)
        (tmp_path / "base.yaml").write_text(DETECTRON2_CONFIG if is_detectron2 else BENCHMARK_CONFIG)
        config = {"_BASE_": "base.yaml"}
        for key, value in dict(changes).items():
            *parents, last = key.split(".")
            node = config
            for parent in parents:
                node = node.setdefault(parent, {})
            node[last] = value
        return load({"model": state}, yaml.dump(config), **options)

    return run


def layers_of(spec):
    return {name: array for name, array in spec.weights.items() if name != "rpn.anchors"}


@pytest.mark.parametrize(
    ("make", "family", "first_id"),
    [(detectron2_state, "detectron2", 0), (benchmark_state, "maskrcnn_benchmark", 1), (mmdet_state, "mmdet", 0)],
)
@pytest.mark.parametrize("options", [{"classes": 1, "depth": 18}, {"groups": 2, "masks": False}, {"depth": 101}])
def test_every_family_gives_the_same_canonical_weights(make, family, first_id, options):
    spec = checkpoints.from_state(make(**options), {"bn_eps": 0})
    assert (spec.source["family"], spec.config.first_class_id) == (family, first_id)
    assert_same_weights(layers_of(spec), layers_of(checkpoints.from_state(torchvision_state(**options), {"bn_eps": 0})))
    assert "no --config" in spec.assumed[0]


@pytest.mark.parametrize("make", [detectron2_state, benchmark_state, mmdet_state])
@pytest.mark.parametrize(("rows", "modulated"), [(18, False), (72, False), (27, True), (108, True)])
def test_deformable_stages_without_a_config(make, rows, modulated):
    spec = checkpoints.from_state(make(offsets=rows))
    expected = torchvision_state(offsets=rows)["backbone.body.layer3.5.conv2.conv_offset.weight"]
    assert np.array_equal(spec.weights["stage2.5.conv2.offset.weight"], expected)
    assert spec.config.deform_modulated == modulated


def test_detectron2_settings(derived):
    changes = {
        "INPUT.MIN_SIZE_TEST": 500,
        "INPUT.FORMAT": "RGB",
        "MODEL.PIXEL_STD": [2, 3, 4],
        "MODEL.RESNETS.STRIDE_IN_1X1": False,
        "MODEL.ROI_BOX_HEAD.BBOX_REG_WEIGHTS": "(1., 2., 3., 4.)",
        "MODEL.ROI_MASK_HEAD.POOLER_TYPE": "ROIAlign",
        "MODEL.ROI_HEADS.SCORE_THRESH_TEST": "1e-3",
        "TEST.DETECTIONS_PER_IMAGE": 300,
        "SOLVER.ANYTHING": 1,
    }
    config = derived(DETECTRON2, changes, overrides={"max_detections": 7}).config
    assert (config.min_size, config.max_size, config.channel_order, config.pixel_std) == (500, 1333, "rgb", (2, 3, 4))
    assert (config.stride_in_1x1, config.box_pool_aligned, config.mask_pool_aligned) == (False, True, False)
    assert (config.box_delta_weights, config.score_threshold, config.max_detections) == ((1, 2, 3, 4), 0.001, 7)
    assert config.rpn_pre_nms_top_n == 6000  # the framework's default, not the stock config's 1000


def test_detectron2_anchors_run_by_size_then_ratio(derived):
    generator = {"SIZES": [[8, 32]], "ASPECT_RATIOS": [0.25, 1], "OFFSET": 0.5}
    anchors = derived(detectron2_state(anchors=4), {"MODEL.ANCHOR_GENERATOR": generator}).weights["rpn.anchors"]
    corners = np.array([[-8, -2, 8, 2], [-4, -4, 4, 4], [-32, -8, 32, 8], [-16, -16, 16, 16]])
    assert np.array_equal(anchors, [corners + centre for centre in (2, 4, 8, 16, 32)])


def test_detectron2_published_quirks():
    state = {key: array for key, array in DETECTRON2.items() if "running_" not in key}
    state["proposal_generator.anchor_generator.cell_anchors.0"] = np.zeros((3, 4))
    state["pixel_mean"] = np.array([1.0, 2, 3]).reshape(3, 1, 1)
    spec = checkpoints.from_state(state)
    stem = "backbone.bottom_up.stem.conv1"
    expected = state[f"{stem}.weight"] * state[f"{stem}.norm.weight"][:, None, None, None] / (1 + 1e-5) ** 0.5
    np.testing.assert_allclose(spec.weights["stem.weight"], expected, rtol=1e-6)
    assert spec.weights["rpn.anchors"][0, 1].tolist() == [-16, -16, 16, 16]
    assert spec.config.pixel_mean == (1, 2, 3)


def test_pooling_from_other_levels(derived):
    spec = derived(DETECTRON2, {"MODEL.ROI_HEADS.IN_FEATURES": ["p2", "p3", "p4", "p5", "p6"]})
    assert spec.config.roi_level_bounds == pytest.approx((112, 224, 448, 896))
    spec = derived(BENCHMARK, {f"MODEL.ROI_{head}_HEAD.POOLER_SCALES": "(0.25, 0.125)" for head in ("BOX", "MASK")})
    assert spec.config.roi_level_bounds == pytest.approx((224 * (0.5 - 1e-6),), abs=1e-9)  # where its formula steps


def test_a_short_side_of_zero_keeps_the_size(derived):
    assert derived(DETECTRON2, {"INPUT.MIN_SIZE_TEST": 0}).config.scale == 1
    assert derived(DETECTRON2, {"INPUT.MIN_SIZE_TEST": 0}, overrides={"min_size": 320}).config.scale == 0


def test_class_agnostic_heads(derived):
    rows = {"box_predictor.bbox_pred": 4, "mask_head.predictor": 1}
    state = {key: array[: rows.get(key.split(".", 1)[1].rpartition(".")[0])] for key, array in DETECTRON2.items()}
    weights = derived(state, {"MODEL.ROI_BOX_HEAD.CLS_AGNOSTIC_BBOX_REG": True}).weights
    assert [len(weights[f"{name}.bias"]) for name in ("box.scores", "box.deltas", "mask.logits")] == [4, 4, 1]

    state = {key: array[:8] if "predictor.bbox_pred" in key else array for key, array in BENCHMARK.items()}
    weights = derived(state, {"MODEL.CLS_AGNOSTIC_BBOX_REG": True}).weights
    assert np.array_equal(weights["box.deltas.bias"], state["roi_heads.box.predictor.bbox_pred.bias"][-4:])


def test_benchmark_settings(derived):
    config = derived(BENCHMARK, {"INPUT.TO_BGR255": False, "MODEL.RPN.POST_NMS_TOP_N_TEST": 300}).config
    assert (config.channel_order, config.pixel_range, config.bn_eps) == ("rgb", 255, 0)
    assert (config.rpn_pre_nms_top_n, config.rpn_level_post_nms_top_n, config.rpn_post_nms_top_n) == (6000, 300, 2000)
    assert derived(BENCHMARK, overrides={"rpn_post_nms_top_n": 5000}).config.rpn_level_post_nms_top_n == 5000


def with_buffers(state, anchors):
    return state | {f"rpn.anchor_generator.cell_anchors.{level}": corners for level, corners in enumerate(anchors)}


def test_benchmark_anchors(derived):
    anchors = derived(BENCHMARK).weights["rpn.anchors"]
    # Faster R-CNN's well-known anchors of size 128 at stride 16, counted from pixel 0.
    assert anchors[2].tolist() == [[-84, -40, 99, 55], [-56, -56, 71, 71], [-36, -80, 51, 95]]
    stored = with_buffers(BENCHMARK, anchors + 1)
    spec = derived(stored)
    assert np.array_equal(spec.weights["rpn.anchors"], anchors + 1)
    assert "differ from the config" in spec.warnings[0]
    halved = derived(stored, overrides={"anchor_sizes": [16, 32, 64, 128, 256]})
    assert halved.weights["rpn.anchors"][2, 1].tolist() == [-24, -24, 39, 39]


def test_benchmark_buffers_describe_themselves(derived):
    state = benchmark_state(anchors=8)
    custom = {"anchor_sizes": [[5 * 2**i, 7 * 2**i] for i in range(5)], "aspect_ratios": [0.2, 0.5, 1, 3]}
    made = checkpoints.from_state(state, custom)
    stored = with_buffers(state, made.weights["rpn.anchors"])
    assert checkpoints.from_state(stored).config == made.config
    with pytest.raises(CheckpointError, match="predict 8 anchors"):
        derived(stored)
    with pytest.raises(CheckpointError, match=r"cell_anchors\.4"):
        checkpoints.from_state(with_buffers(state, made.weights["rpn.anchors"][:4]))


@pytest.mark.parametrize(
    ("state", "key", "value"),
    [
        (DETECTRON2, "MODEL.ROI_HEADS.NAME", "CascadeROIHeads"),
        (DETECTRON2, "MODEL.BACKBONE.NAME", "build_resnet_backbone"),
        (DETECTRON2, "MODEL.RESNETS.NORM", "GN"),
        (DETECTRON2, "MODEL.RESNETS.RES5_DILATION", 2),
        (DETECTRON2, "MODEL.FPN.FUSE_TYPE", "avg"),
        (DETECTRON2, "MODEL.RPN.IN_FEATURES", ["p3", "p4", "p5"]),
        (DETECTRON2, "MODEL.ROI_BOX_HEAD.POOLER_TYPE", "ROIPool"),
        (DETECTRON2, "MODEL.ROI_BOX_HEAD.USE_SIGMOID_CE", True),
        (DETECTRON2, "MODEL.ROI_HEADS.SOFT_NMS_ENABLED", True),
        (DETECTRON2, "MODEL.ANCHOR_GENERATOR.ASPECT_RATIOS", [[1, 2, 3]] * 4 + [[1, 2, 4]]),
        (DETECTRON2, "TEST.AUG.ENABLED", True),
        (BENCHMARK, "MODEL.FPN.USE_RELU", True),
        (BENCHMARK, "MODEL.RESNETS.TRANS_FUNC", "BottleneckWithGN"),
        (BENCHMARK, "MODEL.ROI_MASK_HEAD.DILATION", 2),
        (BENCHMARK, "MODEL.ROI_BOX_HEAD.POOLER_SCALES", "(0.125, 0.0625)"),
        (BENCHMARK, "MODEL.MASKIOU_ON", True),
        (BENCHMARK, "MODEL.ROI_HEADS.NMS", 0),
        # These are supported, but belong to other weights.
        (DETECTRON2, "MODEL.RESNETS.DEPTH", 101),
        (DETECTRON2, "MODEL.RESNETS.DEFORM_ON_PER_STAGE", [False, True, True, True]),
        (DETECTRON2, "MODEL.ROI_HEADS.NUM_CLASSES", 80),
        (DETECTRON2, "MODEL.ROI_MASK_HEAD.NUM_CONV", 3),
        (BENCHMARK, "MODEL.MASK_ON", False),
        (BENCHMARK, "MODEL.ROI_BOX_HEAD.NUM_CLASSES", 3),
    ],
)
def test_refused_by_name(state, key, value, derived):
    with pytest.raises(CheckpointError, match=f"^{key} in "):
        derived(state, {key: value})


def test_bases(load, tmp_path):
    (tmp_path / "a").mkdir()
    (tmp_path / "a/first.yaml").write_text("_BASE_: second.yaml\nINPUT: {MIN_SIZE_TEST: 1, MAX_SIZE_TEST: 2}")
    with pytest.raises(CheckpointError, match=r"base config .*second\.yaml, which .*first\.yaml names, is missing"):
        load(DETECTRON2, "_BASE_: a/first.yaml")
    (tmp_path / "a/second.yaml").write_text(DETECTRON2_CONFIG, encoding="utf-16", newline="\r\n")
    config = load(DETECTRON2, "_BASE_: a/first.yaml\nINPUT: {MAX_SIZE_TEST: 3}").config
    assert (config.min_size, config.max_size) == (1, 3)
    with pytest.raises(CheckpointError, match="inherits from itself"):
        load(DETECTRON2, "_BASE_: config.yaml")


def test_eval_tags_are_worked_out_but_never_run(load, tmp_path):
    def config(code):
        return DETECTRON2_CONFIG.replace("[[32], [64], [128], [256], [512]]", f'!!python/object/apply:eval ["{code}"]')

    spec = load(detectron2_state(anchors=6), config("[[x, x * 4**(1.0/2)] for x in [1, 2, 3, 4, 5]]"))
    assert spec.config.anchor_sizes == ((1, 2), (2, 4), (3, 6), (4, 8), (5, 10))
    writes = config(f"open('{tmp_path}/made', 'w')")
    with pytest.raises(CheckpointError, match=r"SIZES depends on code.*--config.*--set anchor_sizes"):
        load(DETECTRON2, writes)
    assert load(DETECTRON2, writes, overrides={"anchor_sizes": [1, 2, 3, 4, 5]}).config.anchor_sizes[4] == (5,)
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    ("text", "suffix", "message"),
    [
        ("MODEL: [", ".yaml", "as YAML"),
        ("", ".yaml", "not a model's YAML config"),
        ("MODEL: 3", ".yaml", "must hold settings by name"),
        (BENCHMARK_CONFIG, ".yaml", r"MODEL\.BACKBONE\.NAME .* is not set"),
        (DETECTRON2_CONFIG + "INPUT: {MIN_SIZE_TEST: big}", ".yaml", "no usable min_size"),
        ("model = 1", ".py", "must hold settings by name"),
    ],
)
def test_bad_config(text, suffix, message, load):
    with pytest.raises(CheckpointError, match=message):
        load(DETECTRON2, text, suffix)
