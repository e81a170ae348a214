"""Attention and LayerNorm on the CPU, against PyTorch."""

import numpy as np
import pytest
import torch
from kernels import HOST, run, run_plain
from transformer_cases import CASES, calls
from tvm import te

from tvm_mrcnn.ops.activations import FURTHER, decay
from tvm_mrcnn.ops.attention import Attention
from tvm_mrcnn.schedules import compile_kernel
from tvm_mrcnn.schedules.llvm import attention, layer_norm


@pytest.mark.parametrize("name", CASES)
def test_kernels_match_pytorch(name):
    op = CASES[name]
    kernel = compile_kernel((attention if isinstance(op, Attention) else layer_norm).build(op, HOST).func, HOST)
    for arguments, expected in calls(op):
        (found,) = run(kernel, arguments, [(expected.shape, "float32")])
        np.testing.assert_allclose(found, expected, atol=3e-5)


def applied(function, x):
    kernel = run_plain(lambda x: te.compute(x.shape, lambda i, j: function(x[i, j])), x)
    return kernel(x, shape=x.shape)


def test_gelu_is_the_erf_form():
    x = np.r_[np.linspace(-12, 12, 16 * 999), np.geomspace(12, 1e30, 8), -np.geomspace(12, 1e30, 8)].astype("float32")
    expected = torch.nn.functional.gelu(torch.from_numpy(x).double()).numpy()
    np.testing.assert_allclose(applied(FURTHER["gelu"], x.reshape(-1, 16)).ravel(), expected, atol=1e-6, rtol=1e-7)


def test_decay_is_the_exponential_and_ends_in_zero():
    x = np.r_[np.linspace(-87, 0, 16 * 999), -np.geomspace(88, 3e38, 15), -np.inf].astype("float32").reshape(-1, 16)
    found = applied(decay, x)
    np.testing.assert_allclose(found, np.exp(x.astype(float)), atol=2e-7, rtol=0)
    assert not found[-1].any()
