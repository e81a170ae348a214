"""Narrow models with random weights, under the names and with the configs of each family."""

import re

import numpy as np

BLOCKS = {18: (2, 2, 2, 2), 34: (3, 4, 6, 3), 50: (3, 4, 6, 3), 101: (3, 4, 23, 3), 152: (3, 8, 36, 3)}
WIDTH = 8
MMDET_HEAD_NAMES = [
    (r"backbone\.fpn\.inner_blocks\.(\d)\.0", r"neck.lateral_convs.\1.conv"),
    (r"backbone\.fpn\.layer_blocks\.(\d)\.0", r"neck.fpn_convs.\1.conv"),
    (r"rpn\.head\.conv\.0\.0", "rpn_head.rpn_conv"),
    (r"rpn\.head\.cls_logits", "rpn_head.rpn_cls"),
    (r"rpn\.head\.bbox_pred", "rpn_head.rpn_reg"),
    (r"roi_heads\.box_head\.fc(\d)", "roi_head.bbox_head.shared_fcs.<-6>"),
    (r"roi_heads\.box_predictor\.cls_score", "roi_head.bbox_head.fc_cls"),
    (r"roi_heads\.box_predictor\.bbox_pred", "roi_head.bbox_head.fc_reg"),
    (r"roi_heads\.mask_head\.(\d)\.0", r"roi_head.mask_head.convs.\1.conv"),
    (r"roi_heads\.mask_predictor\.conv5_mask", "roi_head.mask_head.upsample"),
    (r"roi_heads\.mask_predictor\.mask_fcn_logits", "roi_head.mask_head.conv_logits"),
]


class State(dict):
    def __init__(self, seed=0):
        self.random = np.random.default_rng(seed)

    def fill(self, key, *shape):
        self[key] = self.random.standard_normal(shape).astype(np.float32)

    def layer(self, name, *shape):
        self.fill(f"{name}.weight", *shape)
        self.fill(f"{name}.bias", shape[0])

    def normalised(self, name, norm, *shape):
        self.fill(f"{name}.weight", *shape)
        for part in ("weight", "bias", "running_mean"):
            self.fill(f"{norm}.{part}", shape[0])
        self[f"{norm}.running_var"] = self.random.uniform(0.5, 2, shape[0]).astype(np.float32)


def torchvision_state(classes=3, depth=50, *, seed=0, channels=3, groups=1, anchors=3, masks=True, offsets=0, pool=7):
    """`offsets` adds a branch with that many rows to the last three stages, for the families that have them."""
    state, body, inputs = State(seed), "backbone.body", 4
    state.normalised(f"{body}.conv1", f"{body}.bn1", inputs, channels, 7, 7)
    for stage, blocks in enumerate(BLOCKS[depth]):
        inner = 4 * (stage + 1)
        outputs = inner if depth < 50 else 2 * inner
        for name in (f"{body}.layer{stage + 1}.{block}" for block in range(blocks)):
            shapes = [(inner, inputs, 1, 1), (inner, inner // groups, 3, 3), (outputs, inner, 1, 1)]
            for i, shape in enumerate([(inner, inputs, 3, 3), (inner, inner, 3, 3)] if depth < 50 else shapes, 1):
                state.normalised(f"{name}.conv{i}", f"{name}.bn{i}", *shape)
            if inputs != outputs:
                state.normalised(f"{name}.downsample.0", f"{name}.downsample.1", outputs, inputs, 1, 1)
            if offsets and stage:
                state.layer(f"{name}.conv2.conv_offset", offsets, inner, 3, 3)
            inputs = outputs
        state.layer(f"backbone.fpn.inner_blocks.{stage}.0", WIDTH, outputs, 1, 1)
        state.layer(f"backbone.fpn.layer_blocks.{stage}.0", WIDTH, WIDTH, 3, 3)
    state.layer("rpn.head.conv.0.0", WIDTH, WIDTH, 3, 3)
    state.layer("rpn.head.cls_logits", anchors, WIDTH, 1, 1)
    state.layer("rpn.head.bbox_pred", 4 * anchors, WIDTH, 1, 1)
    state.layer("roi_heads.box_head.fc6", 16, WIDTH * pool * pool)
    state.layer("roi_heads.box_head.fc7", 16, 16)
    state.layer("roi_heads.box_predictor.cls_score", classes + 1, 16)
    state.layer("roi_heads.box_predictor.bbox_pred", 4 * (classes + 1), 16)
    if masks:
        for i in range(4):
            state.layer(f"roi_heads.mask_head.{i}.0", WIDTH, WIDTH, 3, 3)
        state.layer("roi_heads.mask_predictor.conv5_mask", WIDTH, WIDTH, 2, 2)
        state.layer("roi_heads.mask_predictor.mask_fcn_logits", classes + 1, WIDTH, 1, 1)
    return dict(state)


def renamed(state, *rules):
    """Each rule is a pattern and its replacement, in which `<n>` stands for the first group's number plus n."""

    def replace(match, text):
        return match.expand(re.sub(r"<(-?\d)>", lambda shift: str(int(match[1]) + int(shift[1])), text))

    for pattern, text in rules:
        state = {re.sub(pattern, lambda match, text=text: replace(match, text), k): v for k, v in state.items()}
    return state


def background_last(state):
    rows = {
        "cls_score": lambda array: np.concatenate([array[1:], array[:1]]),
        "box_predictor.bbox_pred": lambda array: array[4:],
        "mask_fcn_logits": lambda array: array[1:],
    }
    return {k: next((take(v) for name, take in rows.items() if name in k), v) for k, v in state.items()}


def benchmark_state(*args, **kwargs):
    return renamed(
        torchvision_state(*args, **kwargs),
        (r"body\.(conv1|bn1)", r"body.stem.\1"),
        (r"conv_offset", "offset"),
        *[(r"(layer[234]\.\d+\.conv2)\.weight", r"\1.conv.weight")] * bool(kwargs.get("offsets")),
        (r"inner_blocks\.(\d)\.0", "fpn_inner<1>"),
        (r"layer_blocks\.(\d)\.0", "fpn_layer<1>"),
        (r"head\.conv\.0\.0", "head.conv"),
        (r"box_head", "box.feature_extractor"),
        (r"mask_head\.(\d)\.0", "mask.feature_extractor.mask_fcn<1>"),
        (r"(box|mask)_predictor", r"\1.predictor"),
    )


def detectron2_state(*args, **kwargs):
    return renamed(
        background_last(torchvision_state(*args, **kwargs)),
        (r"body\.(conv1|bn1)", r"bottom_up.stem.\1"),
        (r"body\.layer(\d)", "bottom_up.res<1>"),
        (r"conv2\.conv_offset", "conv2_offset"),
        (r"bn(\d)", r"conv\1.norm"),
        (r"downsample\.0", "shortcut"),
        (r"downsample\.1", "shortcut.norm"),
        (r"fpn\.inner_blocks\.(\d)\.0", "fpn_lateral<2>"),
        (r"fpn\.layer_blocks\.(\d)\.0", "fpn_output<2>"),
        (r"rpn\.head\.conv\.0\.0", "proposal_generator.rpn_head.conv"),
        (r"rpn\.head\.cls_logits", "proposal_generator.rpn_head.objectness_logits"),
        (r"rpn\.head\.bbox_pred", "proposal_generator.rpn_head.anchor_deltas"),
        (r"head\.fc(\d)", "head.fc<-5>"),
        (r"mask_head\.(\d)\.0", "mask_head.mask_fcn<1>"),
        (r"mask_predictor\.conv5_mask", "mask_head.deconv"),
        (r"mask_predictor\.mask_fcn_logits", "mask_head.predictor"),
    )


def mmdet_state(*args, pooling=(), **kwargs):
    """`pooling` names the branches of deformable pooling: "offset", and perhaps "mask"."""
    extra = State(1)
    shapes = {"offset": [(6, WIDTH * 49), (6, 6), (98, 6)], "mask": [(6, WIDTH * 49), (49, 6)]}
    for level in range(4):
        for branch in pooling:
            for i, shape in enumerate(shapes[branch]):
                extra.layer(f"roi_head.bbox_roi_extractor.roi_layers.{level}.{branch}_fc.{2 * i}", *shape)
    return dict(extra) | renamed(
        background_last(torchvision_state(*args, **kwargs)),
        (r"backbone\.body", "backbone"),
        *MMDET_HEAD_NAMES,
    )


def assert_same_weights(found, expected):
    assert found.keys() == expected.keys()
    for name, array in expected.items():
        assert found[name].dtype == np.float32
        assert np.array_equal(found[name], array), name


DETECTRON2_CONFIG = """\
MODEL:
  MASK_ON: True
  BACKBONE: {NAME: build_resnet_fpn_backbone}
  FPN: {IN_FEATURES: [res2, res3, res4, res5]}
  ANCHOR_GENERATOR: {SIZES: [[32], [64], [128], [256], [512]]}
  RPN: {IN_FEATURES: [p2, p3, p4, p5, p6]}
  ROI_HEADS: {NAME: StandardROIHeads, IN_FEATURES: [p2, p3, p4, p5], NUM_CLASSES: 3}
  ROI_BOX_HEAD: {NAME: FastRCNNConvFCHead, NUM_FC: 2, POOLER_RESOLUTION: 7}
  ROI_MASK_HEAD: {NUM_CONV: 4}
"""

BENCHMARK_CONFIG = """\
DATALOADER: {SIZE_DIVISIBILITY: 32}
MODEL:
  MASK_ON: True
  BACKBONE: {CONV_BODY: R-50-FPN}
  RPN:
    USE_FPN: True
    ANCHOR_STRIDE: (4, 8, 16, 32, 64)
  ROI_BOX_HEAD:
    NUM_CLASSES: 4
    FEATURE_EXTRACTOR: FPN2MLPFeatureExtractor
    PREDICTOR: FPNPredictor
    POOLER_RESOLUTION: 7
    POOLER_SCALES: (0.25, 0.125, 0.0625, 0.03125)
  ROI_MASK_HEAD:
    FEATURE_EXTRACTOR: MaskRCNNFPNFeatureExtractor
    SHARE_BOX_FEATURE_EXTRACTOR: False
    POOLER_SCALES: (0.25, 0.125, 0.0625, 0.03125)
"""

MMDET_MODEL = """\
strides = [4, 8, 16, 32]
model = dict(
    type='MaskRCNN',
    backbone=dict(type='ResNet', depth=50),
    neck=dict(type='FPN', num_outs=5),
    rpn_head=dict(
        type='RPNHead',
        anchor_generator=dict(type='AnchorGenerator', scales=[8], ratios=[.5, 1, 2], strides=strides + [64])),
    roi_head=dict(
        type='StandardRoIHead',
        bbox_roi_extractor=dict(roi_layer=dict(type='RoIAlign', output_size=7), featmap_strides=strides),
        bbox_head=dict(type='Shared2FCBBoxHead', num_classes=3),
        mask_roi_extractor=dict(roi_layer=dict(type='RoIAlign', output_size=14), featmap_strides=strides),
        mask_head=dict(type='FCNMaskHead', num_classes=3)))
"""

MMDET3_CONFIG = (
    MMDET_MODEL
    + """\
model['data_preprocessor'] = dict(mean=[1, 2, 3], std=[4, 5, 6], bgr_to_rgb=True, pad_size_divisor=32)
model['test_cfg'] = dict(
    rpn=dict(nms_pre=900, max_per_img=800, nms=dict(type='nms', iou_threshold=0.6), min_bbox_size=2),
    rcnn=dict(score_thr=0.1, nms=dict(type='nms', iou_threshold=0.4), max_per_img=70, mask_thr_binary=0.3))
test_pipeline = [dict(type='LoadImageFromFile'), dict(type='Resize', scale=(600, 400), keep_ratio=True)]
test_dataloader = dict(dataset=dict(pipeline=test_pipeline))
"""
)

# The same settings as early 2.x spells them.
MMDET2_CONFIG = (
    MMDET_MODEL
    + """\
test_cfg = dict(
    rpn=dict(nms_across_levels=False, nms_pre=900, nms_post=800, max_num=800, nms_thr=0.6, min_bbox_size=2),
    rcnn=dict(score_thr=0.1, nms=dict(type='nms', iou_thr=0.4), max_per_img=70, mask_thr_binary=0.3))
norm = dict(mean=[1, 2, 3], std=[4, 5, 6], to_rgb=True)
steps = [dict(type='Resize', keep_ratio=True), dict(type='RandomFlip'), dict(type='Normalize', **norm),
         dict(type='Pad', size_divisor=32), dict(type='Collect', keys=['img'])]
data = dict(test=dict(pipeline=[
    dict(type='LoadImageFromFile'), dict(type='MultiScaleFlipAug', img_scale=(600, 400), transforms=steps)]))
"""
)
