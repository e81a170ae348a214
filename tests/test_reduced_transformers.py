"""Swin, ConvNeXt and ViTDet at the CPU's reduced precisions. Their weights are noise, so pyramids are compared."""

import numpy as np
import pytest
from kernels import HOST

from tvm_mrcnn import checkpoints
from tvm_mrcnn.compiler import build
from tvm_mrcnn.quantization import calibration, policy
from tvm_mrcnn.spec.layer import Role

# Of signal over noise. A bit gives 6 dB, and some 40 layers' roundings add up.
LEAST_DECIBELS = {"int16": 55, "bf16": 30, "int8": 15}


def levels(artifact, images, plan):
    found = []

    def note(_, layer, output):
        if layer.role is Role.LEVEL:
            output = (output.astype(np.uint32) << 16).view(np.float32) if output.dtype == np.uint16 else output
            found.append(output * (plan.storage(layer, "none", output.shape[1]).unit(output.shape[1]) if plan else 1))

    calibration.observe_layers(artifact, images, note, score_threshold=1, max_detections=1)
    return np.concatenate(found)


@pytest.mark.full
@pytest.mark.parametrize("name", ["mmdet_swin", "mmdet_convnext", "detectron2_vitdet"])
def test_pyramids_stay_close(name, shared, standin, tmp_path):
    folder, images = standin(name), sorted(shared.glob("data/coco/val/*"))[:2]
    spec = checkpoints.load(next(folder.glob("model.*")), folder / "config.py")
    build._write(spec, HOST, "fp32", tmp_path / "fp32", None)
    expected = levels(tmp_path / "fp32", images, None)
    plans = {precision: policy.without_photos(precision, ()) for precision in LEAST_DECIBELS}
    plans["int8"] = policy.Reduced(calibration.measure(tmp_path / "fp32", images))
    for precision, plan in plans.items():
        build._write(spec, HOST, precision, tmp_path / precision, plan)
        noise = np.square(levels(tmp_path / precision, images, plan) - expected).mean()
        print(precision, decibels := policy.decibels(expected.var(0).mean(), noise))
        assert LEAST_DECIBELS[precision] < decibels < 100, precision
