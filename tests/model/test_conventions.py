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


def scaled_size(rule, height, width, scale=0.3):
    sides = [max(int(side * scale + (0 if rule == "floor_then_fit" else 0.5)), 1) for side in (height, width)]
    return sides if rule == "round" else source_size("round", height, width, *sorted(sides))


@pytest.mark.parametrize(
    ("source", "rule"),
    [(source_size, rule) for rule in ("floor", "round", "short_side", "two_step")]
    + [(scaled_size, rule) for rule in ("round", "round_then_fit", "floor_then_fit")],
)
def test_resized_sizes_equal_pythons_arithmetic(source, rule):
    config = ModelConfig(scale=0.3, scale_rule=rule, resize_rule="round") if source is scaled_size else None
    config = config or ModelConfig(min_size=320, max_size=512, resize_rule=rule)
    shapes = np.concatenate([np.random.default_rng(0).integers(1, 3000, (20000, 2)), [[1, 1], [1, 5000], [5, 1024]]])

    def sizes(table):
        def side(row, axis):
            return tvm.tirx.Select(axis == 0, *picture_ops.resized_size(config, table[row, 0], table[row, 1]))

        return tvm.te.compute(table.shape, side)

    want = np.maximum([source(rule, *map(int, shape)) for shape in shapes], 1)
    np.testing.assert_array_equal(run_plain(sizes, shapes)(shapes, shape=shapes.shape), want)


def torch_resize(pixels, height, width):
    planes = torch.tensor(pixels.astype("f4")).permute(2, 0, 1)[None]
    return torch.nn.functional.interpolate(planes, (height, width), mode="bilinear")[0].permute(1, 2, 0).numpy()


def pillow_resize(pixels, height, width):
    return np.array(Image.fromarray(pixels).resize((width, height), Image.Resampling.BILINEAR))


def opencv_resize(pixels, height, width):
    return cv2.resize(pixels, (width, height), interpolation=cv2.INTER_LINEAR)


# Blends in float32 differ by up to 8e-5 of the values' range, through the rounding of a sample's position.
@pytest.mark.parametrize(
    ("interpolation", "dtype", "resize", "tolerance"),
    [
        ("float", "uint8", torch_resize, 2e-2),
        ("antialiased", "uint8", pillow_resize, 0),
        ("fixed_point", "uint8", opencv_resize, 0),
        ("float", "uint16", torch_resize, 5),
        ("antialiased", "float32", torch_resize, 2e-2),
        ("fixed_point", "uint16", opencv_resize, 1),
        ("fixed_point", "float32", opencv_resize, 2e-2),
    ],
)
def test_resizing(interpolation, dtype, resize, tolerance):
    config = ModelConfig(
        interpolation=interpolation, channel_order="bgr", pixel_range=1, pixel_mean=(0, 0, 0), pixel_std=(1, 1, 1)
    )
    example = picture(2, 2).astype(dtype)
    kernel = run_plain(picture_ops.network_input, example, size("h"), size("w"), config=config, border=0)
    rng = np.random.default_rng(1)
    cases = [(1, 1, 9, 9), (64, 96, 32, 48), (33, 47, 33, 47), (500, 7, 20, 1), *rng.integers(1, 200, (40, 4)).tolist()]
    for old_height, old_width, height, width in cases:
        if resize is pillow_resize and int(PIL.__version__.split(".")[0]) < 13 and old_height > height:
            continue  # older releases can order the two passes otherwise
        low, high = {"uint8": (0, 256), "uint16": (0, 65536), "float32": (-100, 150)}[dtype]
        pixels = rng.uniform(low, high, (old_height, old_width, 3)).astype(dtype)
        rows, columns = (math.ceil(side / 32) * 32 for side in (height, width))
        got = kernel(pixels, height, width, shape=(rows * columns, 3)).reshape(rows, columns, 3)
        want = np.pad(resize(pixels, height, width)[..., ::-1], ((0, rows - height), (0, columns - width), (0, 0)))
        np.testing.assert_allclose(got, want, rtol=0, atol=tolerance)
