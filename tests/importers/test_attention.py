"""Imported attention and norms, against PyTorch."""

import torch
from imported_models import Function, assert_close, compiled
from torch import nn
from torch.nn import functional as F


def test_attention_at_any_length(tmp_path):
    def run(x, memory, mask, layer, norm, groups):
        q, k = x.unflatten(2, (4, 6)).transpose(1, 2), memory.unflatten(2, (4, 6)).transpose(1, 2)
        return (
            layer(x),
            F.scaled_dot_product_attention(q, k, k[..., :5], mask[:, None, None] > 0, scale=0.7),
            F.scaled_dot_product_attention(q, k[:, :2], k[:, 2:], is_causal=True, enable_gqa=True),
            F.scaled_dot_product_attention(x, memory, memory, x[0, :, :1] * mask[0]),
            F.gelu(norm(x)) + F.layer_norm(x, [24], x[0, 0]),
            F.relu(groups(x.mT)),
        )

    def inputs(batch, queries, keys):
        return torch.randn(batch, queries, 24), torch.randn(batch, keys, 24), torch.randn(batch, keys)

    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(24, 3, 32, batch_first=True)
    model = Function(run, layer=layer, norm=nn.LayerNorm(24), groups=nn.GroupNorm(3, 24)).eval()
    for vector in (value for value in model.parameters() if value.ndim == 1):
        nn.init.normal_(vector)
    module = compiled(model, inputs(2, 5, 7), [[0, 1]] * 3, tmp_path, "live")
    for case in (inputs(3, 70, 131), inputs(1, 4, 2)):
        assert_close(module(*case), model(*case))
