"""ViTDet: the keys of Detectron2's ViT and SimpleFeaturePyramid, and what their shapes tell."""

from collections.abc import Mapping

import numpy as np

from tvm_mrcnn.checkpoints.families.detectron2_heads import with_norms
from tvm_mrcnn.checkpoints.layers import Layers
from tvm_mrcnn.checkpoints.settings import Settings
from tvm_mrcnn.spec.backbones.vit import Vit

_BLOCK = {"norm1": "norm1", "norm2": "norm2", "mlp.fc{i}": "fc{i}", "attn.qkv": "qkv", "attn.proj": "proj"}
_BLOCK |= {"attn.rel_pos_h": "rows.array", "attn.rel_pos_w": "columns.array"}
# For each level, the places of its layers in a Sequential. The output convolution follows the lateral one.
_LEVELS = [{"up0": 0, "up_norm": 1, "up1": 3, "lateral": 4}, {"up0": 0, "lateral": 1}, {"lateral": 0}, {"lateral": 1}]


def key_pairs(state: Mapping[str, np.ndarray]) -> list[tuple[str, str]]:
    pairs = [("net.patch_embed.proj", "vit.embed"), ("net.pos_embed", "vit.positions.array")]
    pairs += [(f"net.blocks.{{b}}.{theirs}", f"vit.{{b}}.{ours}") for theirs, ours in _BLOCK.items()]
    patch = (16, *np.shape(state.get("backbone.net.patch_embed.proj.weight", 0)))[-1]
    for level, places in enumerate(_LEVELS):
        stage = f"simfp_{patch.bit_length() - 3 + level}"  # named after its stride
        for name, place in (places | {"output": places["lateral"] + 1}).items():
            pair = f"{stage}.{place}", f"simple{level}.{name}"
            pairs += [pair] if name.startswith("up") else with_norms(pair)
    return [(f"backbone.{theirs}", ours) for theirs, ours in pairs]


def assume_stock(settings: Settings, layers: Layers) -> None:
    """The published models' settings. Of two lengths of position tables, the longer is the whole map's."""
    vit = settings.detector.backbone
    assert isinstance(vit, Vit)
    layers.keep_norms("", bare_only=True)
    settings.assume(norm="layer", norm_eps=1e-6, square_input=True, size_divisor=1024, channel_order="rgb")
    settings.assume(pixel_mean=(123.675, 116.28, 103.53), pixel_std=(58.395, 57.12, 57.375))
    tables = [layers.shape(name) for block in vit.blocks for name in block.axes[:1]]
    if tables and all(len(shape) == 2 and 0 < shape[0] < 512 and shape[1] for shape in tables):
        sides = [(shape[0] + 1) // 2 for shape in tables]
        settings.assume(vit_heads=max((*layers.shape(vit.embed.name), 0)[0] // tables[0][1], 1))
        if len(set(sides)) == 2:
            windows = [side % max(sides) for side in sides]
            settings.assume(vit_windows=windows, size_divisor=max(sides) * vit.patch)
    settings.assume(min_size=settings.config.size_divisor, max_size=settings.config.size_divisor)
