"""Resizing, selection and pasting, each against the library that defines it."""

import math

import cv2
import numpy as np
import PIL
import pytest
import torch
import torchvision
import tvm
from kernels import HOST, run, run_plain
from PIL import Image
from tiny_models import picture
from torchvision.models.detection.roi_heads import paste_masks_in_image

from tvm_mrcnn.config import ModelConfig
from tvm_mrcnn.ops import masks
from tvm_mrcnn.ops import picture as picture_ops
from tvm_mrcnn.ops.compute import size
from tvm_mrcnn.ops.selection import ABSENT, Nms, TopK
from tvm_mrcnn.schedules import compile_kernel, llvm


def source_size(rule, height, width, least=320, most=512):
    short, long = sorted((height, width))
    if rule == "short_side":
        side = round(most * short / long) if long / short * least > most else least
        return [side if own == short else int(side * long / short) for own in (height, width)]
    if rule == "two_step":
        sides = [least if own == short else least / short * own for own in (height, width)]
        shrink = most / max(sides) if max(sides) > most else 1
        return [int(side * shrink + 0.5) for side in sides]
    scale = min(least / short, most / long)
    return [int(side * scale + (0.5 if rule == "round" else 0)) for side in (height, width)]


@pytest.mark.parametrize("rule", ["floor", "round", "short_side", "two_step"])
def test_resized_sizes_equal_pythons_arithmetic(rule):
    config = ModelConfig(min_size=320, max_size=512, resize_rule=rule)
    shapes = np.concatenate([np.random.default_rng(0).integers(1, 3000, (20000, 2)), [[1, 1], [1, 5000], [5, 1024]]])

    def sizes(table):
        def side(row, axis):
            return tvm.tirx.Select(axis == 0, *picture_ops.resized_size(config, table[row, 0], table[row, 1]))

        return tvm.te.compute(table.shape, side)

    want = np.maximum([source_size(rule, *map(int, shape)) for shape in shapes], 1)
    np.testing.assert_array_equal(run_plain(sizes, shapes)(shapes, shape=shapes.shape), want)


def torch_resize(pixels, height, width):
    planes = torch.tensor(pixels).permute(2, 0, 1)[None].float()
    return torch.nn.functional.interpolate(planes, (height, width), mode="bilinear")[0].permute(1, 2, 0).numpy()


RESIZERS = {
    "float": (torch_resize, 2e-2),
    "antialiased": (lambda p, h, w: np.array(Image.fromarray(p).resize((w, h), Image.Resampling.BILINEAR)), 0),
    "fixed_point": (lambda p, h, w: cv2.resize(p, (w, h), interpolation=cv2.INTER_LINEAR), 0),
}


@pytest.mark.parametrize("interpolation", RESIZERS)
def test_resizing(interpolation):
    config = ModelConfig(
        interpolation=interpolation, channel_order="bgr", pixel_range=1, pixel_mean=(0, 0, 0), pixel_std=(1, 1, 1)
    )
    kernel = run_plain(picture_ops.network_input, picture(2, 2), size("h"), size("w"), config=config, border=0)
    resize, tolerance = RESIZERS[interpolation]
    rng = np.random.default_rng(1)
    cases = [(1, 1, 9, 9), (64, 96, 32, 48), (33, 47, 33, 47), (500, 7, 20, 1), *rng.integers(1, 200, (40, 4)).tolist()]
    for old_height, old_width, height, width in cases:
        if interpolation == "antialiased" and int(PIL.__version__.split(".")[0]) < 13 and old_height > height:
            continue  # older releases can order the two passes otherwise
        pixels = rng.integers(0, 256, (old_height, old_width, 3), np.uint8)
        rows, columns = (math.ceil(side / 32) * 32 for side in (height, width))
        got = kernel(pixels, height, width, shape=(rows * columns, 3)).reshape(rows, columns, 3)
        want = np.pad(resize(pixels, height, width)[..., ::-1], ((0, rows - height), (0, columns - width), (0, 0)))
        np.testing.assert_allclose(got, want, rtol=0, atol=tolerance)


def test_top_k_ranks_every_sign_and_skips_empty_slots():
    kernel = compile_kernel(llvm.build(TopK(16, 2, 3), None, HOST).func, HOST)
    rng = np.random.default_rng(2)
    for rows, k in [(0, 4), (1, 1), (5, 100), (400, 1), (400, 64), (3000, 6000)]:
        values = rng.choice([*rng.normal(-3, 2, 500), 0.0, -0.0, np.inf, np.nan, ABSENT], (rows, 16)).astype("f4")
        flat = values[:, 2:5].ravel()
        best = [index for index in np.argsort(-flat, kind="stable") if flat[index] > ABSENT][:k]
        (got,) = run(kernel, [values], [((k,), "int32")])
        assert got.tolist() == best + [-1] * (k - len(best))


def suppress(op, candidates, limit):
    order = np.argsort(-candidates[:, 4], kind="stable").astype(np.int32)
    kernel = compile_kernel(llvm.build(op, None, HOST).func, HOST)
    kept, count = run(kernel, [candidates.astype("f4"), order, limit], [(order.shape, "int32"), ((1,), "int64")])
    return kept[: count[0]].tolist()


@pytest.mark.parametrize("limit", [7, 10000])
def test_nms_keeps_what_torchvision_keeps_in_each_class(limit):
    rng = np.random.default_rng(3)
    corners, groups, scores = rng.uniform(0, 300, (6000, 2)), rng.integers(0, 5, 6000), rng.permutation(6000) - 9000.0
    boxes = np.hstack([corners, corners + rng.uniform(5, 40, (6000, 2))]).astype("f4")
    want = torchvision.ops.boxes._batched_nms_vanilla(*map(torch.tensor, (boxes, scores.astype("f4"), groups)), 0.4)
    assert suppress(Nms(0.4, groups=5), np.column_stack([boxes, scores, groups]), limit) == want[:limit].tolist()


def test_nms_conventions():
    apart = np.array([[20 * i, 0, 20 * i + 10, 10, score, i % 2] for i, score in enumerate([0.9, 0.8, 0.8, 0.8, 0.7])])
    assert suppress(Nms(0.5, groups=2), apart, 2) == [0, 1]
    assert suppress(Nms(0.5, groups=2, keep_ties=True), apart, 2) == [0, 1, 2, 3]
    assert suppress(Nms(0.5, groups=2, group_limit=1), apart, 5) == [0, 1]
    apart[0, 2] = 0
    assert suppress(Nms(0.5, groups=2, drop_empty=True), apart, 3) == [1, 2]
    # With the last pixel counted, these are 10 x 10 and 10 x 5: an IoU of exactly one half.
    halves = np.array([[0, 0, 9, 9, 0.9, 0], [0, 0, 9, 4, 0.8, 0]])
    assert suppress(Nms(0.5, inclusive_boxes=True), halves, 5) == [0]
    assert suppress(Nms(0.5), halves + np.array([0, 0, 1, 1, 0, 0]), 5) == [0, 1]


def sampled_paste(maps, boxes, shape):
    ys, xs = (torch.arange(side) + 0.5 for side in shape)
    pasted = []
    for plane, (x1, y1, x2, y2) in zip(maps, boxes, strict=True):
        grid = torch.stack(torch.meshgrid((xs - x1) / (x2 - x1), (ys - y1) / (y2 - y1), indexing="xy"), -1) * 2 - 1
        pasted.append(torch.nn.functional.grid_sample(plane[None], grid[None], align_corners=False)[0])
    return torch.stack(pasted)


@pytest.mark.parametrize(("rule", "source"), [("padded", paste_masks_in_image), ("sampled", sampled_paste)])
def test_paste(rule, source):
    op, shape, rng = masks.Paste(28, rule, 0.5), (280, 560), np.random.default_rng(4)
    corners = np.sort(rng.uniform(0, 1, (30, 2, 2)) * shape[::-1], 1).reshape(-1, 4)
    boxes = np.vstack([corners, [0, 0, 560, 280], [559.5, 279.5, 560, 280], [3.2, 4.1, 3.4, 90]]).astype("f4")
    maps = rng.uniform(0, 1, (len(boxes), 28, 28)).astype("f4")
    windows = run_plain(masks.windows, boxes, size("h"), size("w"), paste=op)(boxes, *shape, shape=boxes.shape)
    offsets = run_plain(masks.offsets, windows)(windows, shape=(len(boxes) + 1,))
    kernel = compile_kernel(llvm.build(op, None, HOST).func, HOST)
    (bits,) = run(kernel, [maps, boxes, windows, offsets, *shape], [((int(offsets[-1]),), "uint8")])

    wanted = source(torch.tensor(maps)[:, None], torch.tensor(boxes), shape)[:, 0].numpy()
    for (x, y, width, height), start, end, want in zip(windows, offsets, offsets[1:], wanted, strict=False):
        rows, got = np.unpackbits(bits[start:end].reshape(height, -1), 1, bitorder="little"), np.zeros(shape, bool)
        got[y : y + height, x : x + width] = rows[:, :width]
        decided = np.abs(want - 0.5) > 1e-4
        assert not rows[:, width:].any()
        np.testing.assert_array_equal(got[decided], want[decided] > 0.5)
