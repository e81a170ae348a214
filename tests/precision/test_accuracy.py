"""Trained and imported models at the CPU's reduced precisions, against their frameworks or against fp32."""

import contextlib
import json

import pytest
import torch
from average_precision import Unseen
from imported_models import detector
from kernels import HOST
from pycocotools import mask as rle
from tiny_models import as_tensor, picture

from tvm_mrcnn import Module, agreement, compile_model
from tvm_mrcnn.artifact import Manifest
from tvm_mrcnn.ops.coding import BFLOAT16
from tvm_mrcnn.quantization import reduction

pytestmark = [
    pytest.mark.skipif("int16" not in reduction.precisions(HOST), reason="hardware: this CPU cannot speed up int16"),
    pytest.mark.filterwarnings("ignore:__array__ implementation:DeprecationWarning"),  # in pycocotools
    pytest.mark.filterwarnings("ignore:The file does not record BatchNorm's epsilon"),
    pytest.mark.filterwarnings("ignore:An image reached the limit"),  # of detections, with random weights
]
OTHERS = ["torchvision", "torchvision_v2", "maskrcnn_benchmark", "mmdet", "mmdet_mdpool", "detectron2"]


@contextlib.contextmanager
def bfloat16_anywhere():
    """On x86 its default kernels need only int16's instruction, so the target's refusal is all that is in the way."""
    real = reduction.instruction_for
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(reduction, "instruction_for", lambda dtype, on: real("int16" if dtype == BFLOAT16 else dtype, on))
        yield


def int16_share(artifact):
    """Of the layers with products."""
    kernels = [call["kernel"] for call in Manifest.read(artifact).calls if call["flops_per_row"]]
    return sum("int16" in kernel for kernel in kernels) / len(kernels)


@pytest.mark.parametrize(
    "name",
    [pytest.param("mmdet_dcnv2", marks=pytest.mark.shared), *(pytest.param(n, marks=pytest.mark.full) for n in OTHERS)],
)
def test_int16_gives_the_frameworks_detections(name, shared, standin, tmp_path):
    recording, source = json.loads((shared / f"checkpoints/expected/{name}.json").read_text()), standin(name)
    options = {"config": next(source.glob("config.*"), None), **{k: recording[k] for k in ("min_size", "max_size")}}
    compile_model(next(source.glob("model.*")), out=tmp_path, precision="int16", **options)
    expected = [
        agreement.Answers(
            *([each[key] for each in found] for key in ("box", "score", "label")),
            [rle.decode(each["mask"]) for each in found],
        )
        for found in recording["images"].values()
    ]
    photos = [shared / "data" / photo for photo in recording["images"]]
    with Module.load(tmp_path, threads=1) as one, Module.load(tmp_path, threads=3) as three:
        report = agreement.compare(found := one(photos), expected, "int16")
        assert (three(photos[0]).xyxy == found[0].xyxy).all()
    print(f"RESULT {name}: {report}")
    assert report.ok and report.expected > 0 and int16_share(tmp_path) > 0.7, report


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["int16", "bf16"])
@torch.no_grad()
def test_an_imported_backbone(precision, tmp_path):
    torch.manual_seed(0)
    layers = [torch.nn.Conv2d(3, 32, 4, 4), torch.nn.GELU(), torch.nn.Conv2d(32, 32, 3, 2, 1), torch.nn.ReLU()]
    backbone = torch.nn.Sequential(*layers)
    backbone.out_channels = 32
    model = detector(backbone, ((16, 32, 64),), names="0", masks=False)
    with bfloat16_anywhere():
        compile_model(model, out=tmp_path, precision=precision)
    pixels = picture(96, 128, 1)
    report = agreement.compare(Module.load(tmp_path)(pixels), model([as_tensor(pixels)])[0], precision)
    assert report.ok and report.expected > 0, report
    assert any("3x3_32_32_int16" in call["kernel"] for call in Manifest.read(tmp_path).calls)


@torch.no_grad()
def test_int16_serves_a_graph_of_arrays(tmp_path):
    torch.manual_seed(0)
    model, x = torch.nn.Sequential(torch.nn.Linear(70, 90), torch.nn.ReLU(), torch.nn.Linear(90, 3)), torch.randn(9, 70)
    compile_model(model.eval(), out=tmp_path, example_inputs=(x,), precision="int16")
    torch.testing.assert_close(torch.tensor(Module.load(tmp_path)(x.numpy())), model(x), rtol=0, atol=2e-4)
    assert int16_share(tmp_path) == 0.5  # three outputs are not worth the rounding


@pytest.mark.parametrize("precision", ["int8", "bf16"])
@pytest.mark.parametrize(
    "name",
    [
        pytest.param("demo", marks=pytest.mark.shared),
        *(pytest.param(name, marks=pytest.mark.full) for name in ("torchvision", "mmdet_dcnv2")),
    ],
)
def test_accuracy_on_unseen_photos(name, precision, shared, standin, standin_artifact, once_per_run, tmp_path):
    if name == "demo":
        model, options, exact = name, {}, once_per_run("demo", lambda out: compile_model("demo", out=out))
    else:
        model, exact = standin(name) / "model.pth", standin_artifact(name)
        options = {"min_size": 320, "max_size": 512}
    photos = shared / "data/coco/train" if precision == "int8" else None
    with bfloat16_anywhere():
        compile_model(model, out=tmp_path, precision=precision, calibrate=photos, **options)
    size = sum(path.stat().st_size for path in tmp_path.iterdir())
    unseen = Unseen(shared)
    found, expected = unseen.detect(tmp_path), unseen.detect(exact)
    report = agreement.compare(found, expected, precision)
    changes = [unseen.change(found, expected, kind) for kind in ("bbox", "segm")]
    kept = Manifest.read(tmp_path).source.get("calibration", {}).get("kept_float")
    print(f"RESULT {name} {precision}: {report}; box and mask AP {changes}; {size / 1e6:.0f} MB; float32: {kept}")
    assert report.ok and report.expected > 0, report
    assert all(change > -1 for _, change, _ in changes)
    assert precision == "bf16" or name == "demo" or size <= model.stat().st_size / 2
