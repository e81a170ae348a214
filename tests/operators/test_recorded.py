"""mmcv's recorded outputs and gradients."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

from tvm_mrcnn import torch_ops

pytestmark = pytest.mark.shared
CASES = sorted((Path(__file__).resolve().parents[3] / "shared" / "operators").glob("*/*.npz"))
ARGUMENTS = {
    "roi_align": ["input", "rois"],
    "deform_roi_pool": ["input", "rois", "offset"],
    "deform_conv2d": ["input", "offset", "weight"],
    "modulated_deform_conv2d": ["input", "offset", "mask", "weight", "bias"],
}


def assert_close(got, want, name):
    np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-4, err_msg=name, strict=True)


@pytest.mark.parametrize("path", CASES, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_output_and_gradients(path):
    case = dict(np.load(path))
    name, settings = str(case.pop("op")), json.loads(str(case.pop("attrs")))
    tensors = {key: torch.tensor(array, requires_grad=f"grad_{key}" in case) for key, array in case.items()}
    if name in ARGUMENTS:
        output = getattr(torch_ops, name)(*map(tensors.get, ARGUMENTS[name]), **settings)
    else:
        module = getattr(torch_ops, name)(**settings)
        module.load_state_dict({key[6:]: tensor for key, tensor in tensors.items() if key.startswith("state/")})
        tensors |= {f"state/{key}": parameter for key, parameter in module.named_parameters()}
        output = module(*(tensors[key] for key in ("input", "rois") if key in tensors))
    assert_close(output.detach().numpy(), case["output"], "output")
    output.backward(torch.tensor(case.pop("grad_output")))
    for key in [key for key in case if key.startswith("grad_")]:
        assert_close(tensors[key.removeprefix("grad_")].grad.numpy(), case[key], key)
