"""The plain vision transformer of ViTDet. Its square is fixed, so its position tables are resized here, once."""

import math
from collections.abc import Callable

import numpy as np

from tvm_mrcnn.graph import transformer
from tvm_mrcnn.graph.layers import Layers, Map
from tvm_mrcnn.graph.precision import Storage
from tvm_mrcnn.model import parts
from tvm_mrcnn.ops.window import Window
from tvm_mrcnn.spec.backbones.vit import Vit


@parts.backbone.register
def vit(part: Vit, layers: Layers, image: Map) -> parts.Pyramid:
    config = layers.config
    for side in (image.height, image.width):
        layers.graph.check_size(side, config.size_divisor)
    grid = config.size_divisor // part.patch
    positions = _positions(layers, part.positions, grid) if part.positions else None
    x = layers.conv(image, part.embed, plus=positions, window=Window((part.patch,) * 2, (part.patch,) * 2))
    for block, window in zip(part.blocks, config.vit_windows, strict=True):
        window = window or grid
        axes = [_resized(layers.arrays[f"{name}.weight"], 2 * window - 1, _linear) for name in block.axes]
        x = transformer.window_attention(layers, block.attention, x, config.vit_heads, window, axes=axes)
        x = transformer.mlp(layers, block.mlp, x, plus=x)
    return parts.Pyramid([x], list(part.strides))


def _positions(layers: Layers, name: str, grid: int) -> Map:
    (table,), dtype = layers.arrays[f"{name}.weight"], layers.graph.dtype
    side, channels = math.isqrt(len(table)), table.shape[1]
    table = table[-side * side :].reshape(side, side, channels)
    for _ in range(2):
        table = _resized(table, grid, _cubic).swapaxes(0, 1)
    rows = transformer.in_padded_parts(table.reshape(-1, channels), 1, 1).astype(dtype)
    return Map(layers.graph.constant(name, rows), channels, grid, grid, storage=Storage(dtype))


def _resized(table: np.ndarray, length: int, kernel: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    """Along the first axis, with half-pixel centres and the ends repeated."""
    places = (np.arange(length) + 0.5) * (len(table) / length) - 0.5
    taps = np.floor(places).astype(int) + np.arange(-1, 3)[:, None]
    weights = kernel(np.abs(taps - places)).reshape(*taps.shape, *[1] * (table.ndim - 1))
    return (weights * table[np.clip(taps, 0, len(table) - 1)]).sum(0)


def _linear(distance: np.ndarray) -> np.ndarray:
    return np.maximum(1 - distance, 0)


def _cubic(distance: np.ndarray) -> np.ndarray:
    """Keys's kernel with a = -0.75, as in PyTorch."""
    inner, outer = (1.25 * distance - 2.25) * distance**2 + 1, -0.75 * (distance - 1) * (distance - 2) ** 2
    return np.where(distance <= 1, inner, outer)
