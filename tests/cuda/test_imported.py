"""An imported backbone, on the stand-in for the driver."""

from unittest import mock

import imported_models as models
import pytest
import torch
from tiny_models import as_tensor, picture

from tvm_mrcnn import agreement, compile_model
from tvm_mrcnn.compiler import recording


@pytest.mark.full
@torch.no_grad()
def test_depthwise_convolution_layer_norm_and_gelu(driver, nvcc, tmp_path):
    torch.manual_seed(0)
    model = models.detector(models.conv_next(), ((24,), (48,), (96,)), masks=False, rpn_post_nms_top_n_test=50)
    with driver.twins(real=False), mock.patch.object(recording, "add_record", lambda folder, manifest, *_: manifest):
        artifact = compile_model(model, "cuda:sm_75", tmp_path / "artifact")
    pixels = picture(131, 77, seed=2)
    found, _ = driver.call("detect", artifact, [pixels])
    report = agreement.compare(found, model([as_tensor(pixels)]))
    assert report.ok and report.expected >= 10, report
