"""Whole models at int8 and bf16."""

import dataclasses

import numpy as np
import pytest
from kernels import HOST
from PIL import Image
from tiny_models import SIZES, picture

from tvm_mrcnn import Module, agreement, compile
from tvm_mrcnn.commands import ending
from tvm_mrcnn.config import ModelConfig
from tvm_mrcnn.graph.precision import FLOAT
from tvm_mrcnn.ops.coding import BFLOAT16
from tvm_mrcnn.quantization import calibration, reduction, sensitivity
from tvm_mrcnn.quantization.policy import Reduced, Statistics, without_photos
from tvm_mrcnn.spec import ModelSpec
from tvm_mrcnn.spec.layer import Layer

needs_int8 = pytest.mark.skipif(
    "int8" not in reduction.precisions(HOST), reason="hardware: this CPU cannot speed up int8"
)
pytestmark = pytest.mark.filterwarnings("ignore:The file does not record BatchNorm's epsilon")


@pytest.fixture
def command(capsys, tiny_checkpoint, tmp_path):
    def run(*arguments):
        sizes = ["--min-size", SIZES["min_size"], "--max-size", SIZES["max_size"]]
        with pytest.raises(SystemExit) as end:
            ending.run(
                compile.main, list(map(str, ["--weights", tiny_checkpoint, *sizes, "-o", tmp_path / "out", *arguments]))
            )
        return end.value.code, " ".join("".join(capsys.readouterr()).split())

    return run


@needs_int8
@pytest.mark.slow
def test_compile_calibrates_and_reports(command, tiny_artifact, tmp_path, monkeypatch):
    """A random network amplifies rounding noise layer by layer, so accuracy is tested on the trained ones below."""
    monkeypatch.setattr(sensitivity, "float_parts", lambda weights: [(), ("stem", "stage0")])  # one trial, for time
    (photos := tmp_path / "photos").mkdir()
    for seed in range(10):
        Image.fromarray(picture(96, 128, seed)).save(photos / f"{seed}.PNG")
    (photos / "broken.jpg").write_text("no picture")
    status, text = command("--precision", "int8", "--calibrate", photos)
    assert status == 0
    assert "broken.jpg" in text and "from 8 images" in text and "on 2 images set aside" in text
    assert "as sensitive: stem, stage0" in text

    held_out = [picture(96, 128, seed) for seed in (1, 6)]
    report = agreement.compare(*(Module.load(folder)(held_out) for folder in (tmp_path / "out", tiny_artifact)), "int8")
    assert str(report) in text
    assert ("is poor" in text) == (not report.ok)
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == sorted(
        path.name for path in tiny_artifact.iterdir()
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--precision", "int8", "--target", "x86-64-v2"], "cannot speed up int8. Use --precision fp32."),
        (
            ["--precision", "bf16", "--target", "x86-64-v3"],
            "cannot speed up bf16. Use --precision fp32 or int16 or int8.",
        ),
        (["--precision", "int16", "--target", "x86-64-v4"], "cannot speed up int16. Use --precision fp32."),
        (["--precision", "int16", "--target", "rpi5"], "cannot speed up int16. Use --precision fp32 or int8."),
        (["--precision", "int8", "--target", "x86-64-v3"], "needs --calibrate DIR"),
        (["--precision", "int8", "--target", "x86-64-v3", "--calibrate", "{}/missing"], "is not a folder"),
        (["--precision", "int8", "--target", "x86-64-v3", "--calibrate", "{}"], "holds 0 readable images"),
        (["--calibrate", "{}"], "not fp32"),
    ],
)
@pytest.mark.skipif(HOST.machine != "x86_64", reason="hardware: names x86 targets")
def test_requests_that_cannot_work(command, tmp_path, arguments, message):
    (tmp_path / "cut off.jpg").write_bytes(b"\xff\xd8\xff")
    status, text = command(*(argument.format(tmp_path) for argument in arguments))
    assert status == 1 and message in text
    assert not (tmp_path / "out").exists()


def test_sensitive_layers_stay_float():
    ones = np.ones(16, np.float32)
    plan = Reduced(
        {"usual": Statistics(6 * ones, ones / 2, ones, 10**5), "spiky": Statistics(900 * ones, ones / 2, ones, 10**5)}
    )
    usual = plan.storage(Layer("usual"), "relu", 16)
    assert usual.dtype == "uint8" and plan.storage(Layer("spiky"), "relu", 16) is FLOAT

    # One large weight on a channel that never varies leaves the others nothing but rounding error.
    source = dataclasses.replace(usual, statistics=Statistics(6 * ones, ones, np.append(1, 2 * ones[1:]), 10**5))
    weight = np.random.default_rng(0).normal(size=(4, 16, 1, 1))
    assert not plan.folded("even", weight, np.zeros(4), source, FLOAT, exact=False)[2]
    weight[:, 0] = 1000
    assert plan.folded("lopsided", weight, np.zeros(4), source, FLOAT, exact=False)[2]
    assert plan.kept_float == {"spiky", "lopsided"}


def test_the_backbone_stays_float_from_its_start_while_the_artifact_is_small():
    sizes = {"stem": 1, "stage0.0.conv1": 2, "stage0.0.shortcut": 2, "stage1.0.conv1": 10, "stage2.0.conv1": 15}
    weights = {f"{name}.weight": np.zeros(size) for name, size in {**sizes, "box.fc0": 70}.items()}
    parts = [("stem",), ("stem", "stage0"), ("stem", "stage0", "stage1")]
    spec = ModelSpec(ModelConfig(), weights, ())
    assert sensitivity.float_parts(spec) == parts
    deformable = ModelSpec(ModelConfig(), {**weights, "stage2.0.conv2.offset.weight": np.zeros(1)}, ())
    assert sensitivity.float_parts(deformable) == parts[-1:]
    assert [layer.name for layer in spec.detector.backbone.sections[0].layers] == ["stem", "stage0.0.shortcut"]

    ones = np.ones(16, np.float32)
    layers = [Layer("conv", section=section) for section in ("stage1", "stage10")]
    plan = Reduced(dict.fromkeys(["conv"], Statistics(6 * ones, ones / 2, ones, 10**5)), parts[-1])
    assert [plan.storage(layer, "relu", 16).dtype for layer in layers] == ["float32", "uint8"]


@pytest.mark.parametrize(
    ("deformable", "kept"),
    [([], ()), (["box.pool"], ()), (["stage1.0.conv2", "stage3.2.conv2"], ("stem", "stage0", "stage1", "stage2"))],
)
def test_bfloat16_starts_at_the_last_deformable_stage(deformable, kept):
    names = ["stem.weight", *(f"{layer}.offset.weight" for layer in deformable)]
    plan = without_photos(
        "bf16", ModelSpec(ModelConfig(), dict.fromkeys(names, np.zeros(1)), ()).detector.backbone.sections
    )
    assert plan.float_parts == kept
    assert plan.storage(Layer("conv", section="stage2"), "relu", 16).dtype == ("float32" if kept else BFLOAT16)
    assert plan.storage(Layer("conv", section="stage3"), "relu", 16).dtype == BFLOAT16


@pytest.mark.parametrize(
    ("noisy_trials", "kept"), [(0, ()), (2, ("stem", "stage0")), (9, ("stem", "stage0", "stage1"))]
)
def test_trials_end_with_the_first_quiet_one(tiny_artifact, tmp_path, noisy_trials, kept):
    """Every trial is the yardstick itself: exact if its maps are read as float32, and far off if as 8-bit codes."""
    Image.fromarray(picture(96, 128)).save(photo := tmp_path / "photo.png")
    options = [(), ("stem",), ("stem", "stage0"), ("stem", "stage0", "stage1")]
    tried = []

    def build(plan):
        tried.append(plan.float_parts)
        if len(tried) > noisy_trials:
            plan.statistics = {}
        return tiny_artifact

    plan = sensitivity.quiet_plan(calibration.measure(tiny_artifact, [photo]), options, [photo], tiny_artifact, build)
    assert plan.float_parts == kept and len(tried) == min(noisy_trials + 1, 3)
