"""Swin, ConvNeXt and ViTDet with random weights under their frameworks' names, and LazyConfigs."""

from checkpoints.samples import WIDTH, State, detectron2_state, mmdet_state


def _block(state, block, width, names):
    for name, shape in zip(names, [(3, 1), (1, 1), (4, 1), (1, 4)], strict=True):
        state.layer(f"{block}.{name}", *(width * side for side in shape))
    for name in ("norm1", "norm2"):
        state.layer(f"{block}.{name}", width)


def _under_mmdet_heads(state, widths):
    for stage, width in enumerate(widths):
        state.layer(f"backbone.norm{stage}", width)
        state.layer(f"neck.lateral_convs.{stage}.conv", WIDTH, width, 1, 1)
    return {key: array for key, array in mmdet_state().items() if not key.startswith("backbone.")} | state


def swin_state(depths=(2, 2, 6, 2)):
    state, widths = State(), [4, 8, 16, 32]
    state.layer("backbone.patch_embed.projection", 4, 3, 4, 4)
    state.layer("backbone.patch_embed.norm", 4)
    for stage, (width, depth) in enumerate(zip(widths, depths, strict=True)):
        for block in (f"backbone.stages.{stage}.blocks.{index}" for index in range(depth)):
            _block(state, block, width, ["attn.w_msa.qkv", "attn.w_msa.proj", "ffn.layers.0.0", "ffn.layers.1"])
            state.fill(f"{block}.attn.w_msa.relative_position_bias_table", 25, 2)
            state.fill(f"{block}.attn.w_msa.relative_position_index", 9, 9)
        if stage < 3:
            state.layer(f"backbone.stages.{stage}.downsample.norm", 4 * width)
            state.fill(f"backbone.stages.{stage}.downsample.reduction.weight", 2 * width, 4 * width)
    return _under_mmdet_heads(state, widths)


def convnext_state():
    state = State()
    for stage in range(4):
        down, block = f"backbone.downsample_layers.{stage}", f"backbone.stages.{stage}.0"
        state.layer(f"{down}.{int(stage > 0)}", 6, *((6, 2, 2) if stage else (3, 4, 4)))
        state.layer(f"{down}.{int(stage == 0)}", 6)
        state.layer(f"{block}.depthwise_conv", 6, 1, 7, 7)
        state.layer(f"{block}.norm", 6)
        state.layer(f"{block}.pointwise_conv1", 24, 6)
        state.layer(f"{block}.pointwise_conv2", 6, 24)
        state.fill(f"{block}.gamma", 6)
    return _under_mmdet_heads(state, [6] * 4)


def vitdet_body(width=16, heads=2, sides=(3, 8), outputs=WIDTH):
    """`sides` are those of each block's windows."""
    state = State()
    state.layer("backbone.net.patch_embed.proj", width, 3, 16, 16)
    state.fill("backbone.net.pos_embed", 1, 197, width)
    for index, side in enumerate(sides):
        _block(state, block := f"backbone.net.blocks.{index}", width, ["attn.qkv", "attn.proj", "mlp.fc1", "mlp.fc2"])
        for axis in "hw":
            state.fill(f"{block}.attn.rel_pos_{axis}", 2 * side - 1, width // heads)
    for name, inputs in (("2.0", width), ("2.3", width // 2), ("3.0", width)):
        state.fill(f"backbone.simfp_{name}.weight", inputs, inputs // 2, 2, 2)
        state.fill(f"backbone.simfp_{name}.bias", inputs // 2)
    state.layer("backbone.simfp_2.1", width // 2)
    for level, place, inputs in ((2, 4, width // 4), (3, 1, width // 2), (4, 0, width), (5, 1, width)):
        for step, shape in enumerate([(inputs, 1, 1), (outputs, 3, 3)]):
            state.fill(f"backbone.simfp_{level}.{place + step}.weight", outputs, *shape)
            state.layer(f"backbone.simfp_{level}.{place + step}.norm", outputs)
    return dict(state)


def vitdet_state():
    return {key: array for key, array in detectron2_state().items() if not key.startswith("backbone.")} | vitdet_body()


LAZY_CONFIG = """\
from functools import partial
from detectron2 import modeling as M
from detectron2.config import LazyCall as L
from detectron2.data import transforms as T
from torch import nn

levels = ['p2', 'p3', 'p4', 'p5']
model = L(M.GeneralizedRCNN)(
    input_format='RGB', pixel_mean=[1, 2, 3], pixel_std=[4, 5, 6],
    backbone=L(M.FPN)(
        bottom_up=L(M.ResNet)(stem=L(M.BasicStem)(norm='SyncBN'), stages=L(M.ResNet.make_default_stages)(depth=50)),
        in_features=['res2', 'res3', 'res4', 'res5'], top_block=L(M.LastLevelMaxPool)()),
    proposal_generator=L(M.RPN)(
        in_features=levels + ['p6'], head=L(M.StandardRPNHead)(num_anchors=3),
        anchor_generator=L(M.DefaultAnchorGenerator)(
            sizes=[[16], [32], [64], [128], [256]], aspect_ratios=[0.25, 1, 4], strides=[4, 8, 16, 32, 64]),
        box2box_transform=L(M.Box2BoxTransform)(weights=(1, 1, 2, 2)), pre_nms_topk=(9, 900), post_nms_topk=(8, 800)),
    roi_heads=L(M.StandardROIHeads)(
        num_classes=3, box_in_features=levels, mask_in_features=levels,
        box_pooler=L(M.ROIPooler)(
            output_size=7, scales=(1 / 4, 1 / 8, 1 / 16, 1 / 32), sampling_ratio=2, pooler_type='ROIAlign'),
        box_head=L(M.FastRCNNConvFCHead)(conv_dims=[], fc_dims=[16, 16]),
        box_predictor=L(M.FastRCNNOutputLayers)(box2box_transform=L(M.Box2BoxTransform)(weights=(9, 9, 4, 4))),
        mask_pooler=L(M.ROIPooler)(
            output_size=12, scales=(1 / 4, 1 / 8, 1 / 16, 1 / 32), sampling_ratio=0, pooler_type='ROIAlignV2'),
        mask_head=L(M.MaskRCNNConvUpsampleHead)(conv_dims=[8] * 5)))
dataloader = dict(test=dict(mapper=dict(augmentations=[L(T.ResizeShortestEdge)(short_edge_length=96, max_size=128)])))
"""

VITDET_CONFIG = (
    LAZY_CONFIG
    + """\
model.backbone = L(M.SimpleFeaturePyramid)(
    net=L(M.ViT)(depth=2, num_heads=2, use_rel_pos=True, window_size=3, window_block_indexes=[0],
                 norm_layer=partial(nn.LayerNorm, eps=1e-4)),
    scale_factors=(4.0, 2.0, 1.0, 0.5), top_block=L(M.LastLevelMaxPool)(), norm='LN', square_pad=160)
"""
)
