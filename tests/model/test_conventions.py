"""Resizing, against the library that defines it."""

import math

import cv2
import numpy as np
import PIL
import pytest
import torch
import tvm
from kernels import run_plain
from PIL import Image
from tiny_models import picture

from tvm_mrcnn.config import ModelConfig
from tvm_mrcnn.ops import picture as picture_ops
from tvm_mrcnn.ops.compute import size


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
