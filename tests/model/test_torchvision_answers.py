"""Small seeded models against torchvision, run live."""

import numpy as np
import pytest
import torch
from tiny_models import SIZES, as_tensor, mask_rcnn_model, picture

from tvm_mrcnn import Module, agreement, checkpoints, compile_model, targets
from tvm_mrcnn.compiler.build import build_artifact
from tvm_mrcnn.runtime.engine import Engine

SHAPES = [(96, 128), (131, 77), (61, 200), (300, 411)]


@torch.no_grad()
def assert_same_answers(artifact, model, pictures, least=10):
    module = Module.load(artifact)
    report = agreement.compare([module(p) for p in pictures], [model([as_tensor(p)])[0] for p in pictures])
    assert report.ok, report
    assert report.expected >= least


@pytest.mark.parametrize("shape", [*SHAPES, (40, 2000), (2000, 40)], ids=str)
def test_one_artifact_serves_every_size(tiny_artifact, tiny_model, shape):
    pixels = picture(*shape, seed=1)
    assert_same_answers(tiny_artifact, tiny_model, [pixels], least=1)
    boxes = Module.load(tiny_artifact)(pixels).xyxy
    assert (boxes >= 0).all() and (boxes <= np.array(shape[::-1] * 2) + 1e-3).all()


def test_twelve_megapixels(tiny_artifact, tiny_model, monkeypatch):
    pixels, module = picture(3000, 4000), Module.load(tiny_artifact)
    assert len(module(pixels)) == 100
    monkeypatch.setattr(tiny_model.roi_heads, "detections_per_img", 5)  # torchvision pastes 48 MB for each
    with torch.no_grad():
        report = agreement.compare(module(pixels, max_detections=5), tiny_model([as_tensor(pixels)])[0])
    assert report.ok and report.expected == 5, report


@pytest.mark.parametrize("shape", [(1, 1), (1, 5000)], ids=str)
def test_pictures_one_pixel_high(tiny_artifact, shape):
    """torchvision refuses the second. On the first, this small model's anchors tie: test_standins.py compares it."""
    found = Module.load(tiny_artifact)(picture(*shape))
    assert len(found) > 0 and found.mask.shape[1:] == shape
    assert (found.xyxy >= 0).all() and (found.xyxy <= np.array(shape[::-1] * 2) + 1e-3).all()


VARIANTS = {
    "v2 heads, ResNeXt, odd width, no padding": {
        "v2": True,
        "groups": 4,
        "width": 40,
        "classes": 17,
        "size_divisible": 1,
    },
    "basic blocks, one class, one channel, thin anchors": {
        "basic": True,
        "classes": 1,
        "channels": 1,
        "anchors": (((8, 20), (24, 40), (48, 60), (64, 96), (128, 150)), (0.1, 1.0, 7.0)),
        "image_mean": [0.4],
        "image_std": [0.3],
    },
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_other_architectures(variant, tmp_path):
    options = VARIANTS[variant]
    model, settings = mask_rcnn_model(seed=2, **options), {**SIZES, "size_divisor": options.get("size_divisible", 32)}
    if "anchors" in options:
        settings |= dict(zip(("anchor_sizes", "aspect_ratios"), options["anchors"], strict=True))
        settings |= {"pixel_mean": options["image_mean"], "pixel_std": options["image_std"]}
    artifact = compile_model(checkpoints.from_state(model.state_dict(), settings), out=tmp_path / "artifact")
    assert_same_answers(artifact, model, [picture(*shape, channels=options.get("channels", 3)) for shape in SHAPES])


@pytest.mark.slow
def test_raised_limits_and_negative_objectness(tmp_path):
    """More than 4096 and 5000 at each step, with every logit below -1."""
    limits = {"rpn_pre_nms_top_n_test": 6000, "rpn_post_nms_top_n_test": 5200, "box_detections_per_img": 5100}
    model = mask_rcnn_model(
        seed=3, width=16, min_size=192, max_size=256, rpn_nms_thresh=0.95, box_nms_thresh=0.9, **limits
    )
    with torch.no_grad():
        model.rpn.head.cls_logits.bias -= 15
    model.roi_heads.mask_head = None
    state = {key: value for key, value in model.state_dict().items() if ".mask_" not in key}
    settings = {"min_size": 192, "max_size": 256, "rpn_nms_threshold": 0.95, "nms_threshold": 0.9}
    settings |= {"rpn_pre_nms_top_n": 6000, "rpn_post_nms_top_n": 5200, "max_detections": 5100}
    artifact = compile_model(checkpoints.from_state(state, settings), out=tmp_path / "artifact")
    assert len(Module.load(artifact)(picture(192, 256))) == 5100
    assert_same_answers(artifact, model, [picture(192, 256)], least=5000)


@pytest.fixture(scope="module")
def between_stages(tiny_model, tmp_path_factory):
    """An artifact that also returns what passes between its stages, built for vectors of another width."""
    names = ["input", "stages", "pyramid", "rpn", "proposals", "box_head"]
    here = targets.resolve("llvm")
    target = targets.resolve("x86-64-v3") if "avx512f" in here.cpu_features else here
    out = tmp_path_factory.mktemp("stages") / "artifact"
    build_artifact(checkpoints.from_state(tiny_model.state_dict(), SIZES), target, "fp32", out, extra_outputs=names)
    return Engine(out)


@pytest.mark.parametrize("shape", SHAPES[:3], ids=str)
@torch.no_grad()
def test_stage_by_stage(between_stages, tiny_model, shape):
    pixels = picture(*shape, seed=4)
    boxes, scores, labels, probabilities, _, _, _, *between = between_stages.run(pixels).values()
    ours = iter(between)

    def check_maps(maps):
        for want in maps:
            rows = want[0].flatten(1).T.numpy()
            np.testing.assert_allclose(next(ours)[:, : rows.shape[1]], rows, atol=1e-4 * np.abs(rows).max())

    images, _ = tiny_model.transform([as_tensor(pixels)])
    check_maps([torch.nn.functional.pad(images.tensors, (3, 3, 3, 3))])
    check_maps(tiny_model.backbone.body(images.tensors).values())
    features = tiny_model.backbone(images.tensors)
    check_maps(features.values())
    check_maps(torch.cat(pair, 1) for pair in zip(*tiny_model.rpn.head(list(features.values())), strict=True))

    proposals, (want,) = torch.tensor(next(ours)[:, 1:]), tiny_model.rpn(images, features)[0]
    distances = torch.cdist(proposals, want, p=float("inf"))
    assert min((distances.amin(axis) < 0.01).float().mean() for axis in (0, 1)) >= 0.99

    heads = tiny_model.roi_heads
    logits, deltas = heads.box_predictor(heads.box_head(heads.box_roi_pool(features, [proposals], images.image_sizes)))
    np.testing.assert_allclose(next(ours)[:, :16], torch.cat([logits, deltas[:, 4:]], 1), atol=2e-3)

    (want_boxes,), (want_scores,), (want_labels,) = heads.postprocess_detections(
        logits, deltas, [proposals], images.image_sizes
    )
    scale = torch.tensor(shape[::-1] * 2) / torch.tensor(images.image_sizes[0][::-1] * 2)
    assert agreement.compare(
        agreement.Answers(boxes, scores, labels),
        agreement.Answers((want_boxes * scale).numpy(), want_scores.numpy(), want_labels.numpy()),
    ).ok

    pooled = heads.mask_roi_pool(features, [torch.tensor(boxes) / scale], images.image_sizes)
    want = heads.mask_predictor(heads.mask_head(pooled)).sigmoid()[np.arange(len(labels)), labels]
    np.testing.assert_allclose(probabilities, want, atol=2e-3)


def test_no_proposals(tiny_model, tmp_path):
    spec = checkpoints.from_state(tiny_model.state_dict(), {**SIZES, "rpn_min_size": 100})
    module = Module.load(compile_model(spec, out=tmp_path / "artifact"))
    assert module(picture(96, 128)).mask.shape == (0, 96, 128)


def test_a_limit_far_beyond_the_candidates(tiny_artifact):
    found = Module.load(tiny_artifact)(picture(96, 128), max_detections=10**12)
    assert 100 < len(found) <= 3000
