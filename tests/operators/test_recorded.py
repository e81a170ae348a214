"""mmcv's recorded outputs and gradients."""

import pytest
import torch
from operator_cases import RECORDED, assert_close, name_of, read_case

from tvm_mrcnn import torch_ops

pytestmark = pytest.mark.shared
ARGUMENTS = {
    "roi_align": ["input", "rois"],
    "deform_roi_pool": ["input", "rois", "offset"],
    "deform_conv2d": ["input", "offset", "weight"],
    "modulated_deform_conv2d": ["input", "offset", "mask", "weight", "bias"],
}


@pytest.mark.parametrize("path", RECORDED, ids=name_of)
def test_output_and_gradients(path):
    name, settings, arrays = read_case(path)
    tensors = {key: torch.tensor(array, requires_grad=f"grad_{key}" in arrays) for key, array in arrays.items()}
    if name in ARGUMENTS:
        output = getattr(torch_ops, name)(*map(tensors.get, ARGUMENTS[name]), **settings)
    else:
        module = getattr(torch_ops, name)(**settings)
        module.load_state_dict({key[6:]: tensor for key, tensor in tensors.items() if key.startswith("state/")})
        tensors |= {f"state/{key}": parameter for key, parameter in module.named_parameters()}
        output = module(*(tensors[key] for key in ("input", "rois") if key in tensors))
    assert_close(output, arrays["output"], "output")
    output.backward(torch.tensor(arrays.pop("grad_output")))
    for key in [key for key in arrays if key.startswith("grad_")]:
        assert_close(tensors[key.removeprefix("grad_")].grad, arrays[key], key)
