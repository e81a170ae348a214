"""Calls of the attention and LayerNorm kernels, each with PyTorch's result, for both back ends."""

import numpy as np
import torch
import torch.nn.functional as F

from tvm_mrcnn.ops import attention
from tvm_mrcnn.ops.attention import Attention
from tvm_mrcnn.ops.layer_norm import LayerNorm

CASES = {
    "shifted windows": Attention(2, 32, 32, 0.2, window=7, shift=3, terms="offsets"),
    "windows of several blocks": Attention(1, 20, 20, 0.3, window=9, terms="offsets"),
    "terms by axis, several runs": Attention(2, 16, 16, 0.25, window=19, terms="axes"),
    "tiny windows": Attention(3, 8, 8, 0.5, window=2, shift=1),
    "masked sequences": Attention(2, 24, 40, 0.2, terms="mask"),
    "causal sequences": Attention(1, 16, 16, 0.25, terms="causal"),
    "norm": LayerNorm(96, 1e-5),
    "bare norm of odd width": LayerNorm(37, 1e-6, affine=False),
    "merging norm with GELU": LayerNorm(24, 1e-5, activation="gelu", merge=2),
}


def calls(op):
    """Each call's arguments without the output, and the output that is expected."""
    torch.manual_seed(0)
    if isinstance(op, LayerNorm):
        return [_norm(op, *shape) for shape in [(0, 3, 3), (1, 1, 1), (2, 5, 7), (1, 4, 6)]]
    if op.window:
        side = op.window
        return [_windows(op, *shape) for shape in [(0, 2, 2), (1, 1, 2), (1, side, side), (2, side + 1, 2 * side - 1)]]
    return [_sequences(op, *shape) for shape in [(1, 1, 1), (2, 3, 0), (2, 70, 64), (1, 330, 131)]]


def _random(op, *shape):
    return torch.randn(shape).to(getattr(torch, op.dtype)).double()


def _stored(x, rows_from, dtype):
    """With the last axis padded, and those before `rows_from` as rows."""
    return F.pad(x, (0, -x.shape[-1] % 16)).flatten(rows_from).flatten(0, rows_from - 1).numpy().astype(dtype)


def _norm(op, images, height, width):
    x, n = (_random(op, images, height, width, op.channels) + 30).to(getattr(torch, op.dtype)).double(), op.merge
    padded = F.pad(x, (0, 0, 0, -width % n, 0, -height % n))
    merged = torch.cat([padded[:, y::n, x::n] for y in range(n) for x in range(n)], -1)
    affine = list(torch.randn(2, merged.shape[-1]).double()) if op.affine else [None, None]
    result = F.layer_norm(merged, merged.shape[-1:], *affine, op.epsilon)
    result = (F.gelu(result) if op.activation == "gelu" else result).unflatten(-1, (n * n, -1))
    weights = [_stored(vector.view(n * n, -1), 1, "float32") for vector in affine if op.affine]
    return [_stored(x, 3, op.dtype), *weights, images, height, width], _stored(result, 3, "float64")


def _windows(op, images, height, width):
    side, x = op.window, _random(op, images, height, width, 3, op.heads, op.depth)
    padded = F.pad(x, (0, 0) * 3 + (0, -width % side, 0, -height % side)).roll((-op.shift, -op.shift), (1, 2))
    regions = torch.zeros(padded.shape[1:3])
    for axis, step in ((regions, 3), (regions.T, 1)):
        axis[-side:] += step
        axis[len(axis) - op.shift :] += step
    y, x_ = torch.arange(side * side) // side, torch.arange(side * side) % side
    dy, dx = y[:, None] - y + side - 1, x_[:, None] - x_ + side - 1
    offsets, axes = torch.randn(op.offsets**2, op.heads).double(), torch.randn(2, op.offsets, op.depth).double() / 4
    result = torch.zeros_like(padded[..., 0, :, :])
    for top, left in np.ndindex(padded.shape[1] // side, padded.shape[2] // side):
        place = slice(top * side, (top + 1) * side), slice(left * side, (left + 1) * side)
        q, k, v = padded[:, place[0], place[1]].flatten(1, 2).permute(2, 0, 3, 1, 4)
        terms = -100.0 * (regions[place].flatten()[:, None] != regions[place].flatten())
        if op.terms == "offsets":
            terms = terms + offsets[dy * op.offsets + dx].permute(2, 0, 1)
        if op.terms == "axes":
            terms = terms + torch.einsum("nhqd,qkd->nhqk", q, axes[0][dy] + axes[1][dx])
        attended = (q @ k.mT * op.scale + terms).softmax(-1) @ v
        result[:, place[0], place[1]] = attended.transpose(1, 2).unflatten(1, (side, side))
    result = result.roll((op.shift, op.shift), (1, 2))[:, :height, :width]
    tables = {
        "offsets": [attention.offset_table(op, offsets.numpy())],
        "axes": [attention.axis_table(op, *axes.numpy())],
    }
    return [_stored(x, 3, op.dtype), *tables.get(op.terms, []), images, height, width], _stored(result, 3, "float64")


def _sequences(op, batch, queries, keys):
    shapes = (queries, op.depth), (keys, op.depth), (keys, op.value_depth)
    parts, mask = [_random(op, batch, op.heads, *shape) for shape in shapes], None
    if op.terms == "mask":
        mask = torch.randn(batch, 1, queries, keys).double() * 20
        mask[mask < -10] = -np.inf
        mask[:, :, 1:2], mask[:, :, 2:3], mask[:, :, 3:4, :70] = -np.inf, attention.LOWEST, -np.inf
    result = F.scaled_dot_product_attention(*parts, mask, is_causal=op.terms == "causal", scale=op.scale)
    arrays = [*(_stored(part, 3, op.dtype) for part in parts), *([] if mask is None else [mask.float().numpy()])]
    return [*arrays, batch, queries, keys], _stored(result, 3, "float64")
