"""Attention and LayerNorm on the stand-in, against PyTorch."""

import dataclasses

import numpy as np
from transformer_cases import CASES, calls

from tvm_mrcnn.ops.attention import Attention
from tvm_mrcnn.schedules.cuda import attention, layer_norm


def test_kernels_match_pytorch(driver):
    halves = [
        dataclasses.replace(CASES[n], dtype="float16", output_dtype="float16") for n in ("shifted windows", "norm")
    ]
    cases, wanted = [], []
    for op in [*CASES.values(), *halves]:
        func = (attention if isinstance(op, Attention) else layer_norm).build(op).func
        for arguments, expected in calls(op):
            cases.append((func, [*arguments, np.full(expected.shape, np.nan, op.output_dtype)]))
            wanted.append((op, expected))
    for arrays, (op, expected) in zip(driver.run(cases), wanted, strict=True):
        rounding = np.finfo(op.output_dtype).eps
        np.testing.assert_allclose(arrays[-1], expected, atol=3e-5, rtol=rounding, err_msg=str(op))
