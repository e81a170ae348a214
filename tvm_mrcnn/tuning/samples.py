"""The data that kernels are measured on. It is made from short recipes, on the machine that measures."""

import math
from typing import Any

import numpy as np

Recipe = dict[str, Any]  # shape, dtype, fill ("normal", "rectified" or "boxes"); for boxes, images, height and width
_PERIOD = 100_003  # a prime, so that no two rows of a map are alike for long
_QUIET_SHARE = 0.35  # of the channels after a ReLU, which are zero in all the rows of a register tile


def make(recipe: Recipe, seed: int) -> np.ndarray:
    rng, shape = np.random.default_rng(seed), recipe["shape"]
    if recipe["fill"] == "boxes":
        return _boxes(rng, shape[0], recipe["images"], recipe["height"], recipe["width"])
    values = rng.standard_normal(min(math.prod(shape), _PERIOD))
    if recipe["fill"] == "normal":
        return np.resize(_stored(values, recipe["dtype"]), shape)
    return np.resize(_stored(np.maximum(values + 0.5, 0), recipe["dtype"]), shape) * (
        rng.random(shape[-1]) > _QUIET_SHARE
    )


def _stored(values: np.ndarray, dtype: str) -> np.ndarray:
    if dtype == "uint16":  # the bits of bfloat16
        return (values.astype(np.float32).view(np.uint32) >> 16).astype(dtype)
    return {"uint8": np.abs(values) * 24, "int8": values * 24}.get(dtype, values).astype(dtype)


def numbers(stored: np.ndarray) -> np.ndarray:
    """A kernel's output in a floating-point type."""
    if stored.dtype == np.uint16:
        return (stored.astype(np.uint32) << 16).view(np.float32)
    return stored if stored.dtype.kind == "f" else stored.astype(np.float32)


def _boxes(rng: np.random.Generator, count: int, images: int, height: float, width: float) -> np.ndarray:
    """Like proposals: of every scale from a fiftieth of the picture up, and scattered over it."""
    extent = np.array([width, height])
    sides = np.minimum(np.exp(rng.uniform(-4, -0.3, (count, 1)) + rng.normal(0, 0.3, (count, 2))), 1) * extent
    corners = rng.random((count, 2)) * (extent - sides)
    return np.column_stack([rng.integers(0, images, count), corners, corners + sides]).astype(np.float32)


def layer_weights(shape: tuple[int, int, int, int]) -> tuple[np.ndarray, np.ndarray]:
    """A weight and a bias that keep values near 1.

    The weight repeats along both channel axes, so that it compresses well however it is packed. The periods are
    primes that no tile is a multiple of, so a kernel that reads the wrong tile still gives itself away.
    """
    rng = np.random.default_rng(0)
    pattern = (rng.standard_normal((13, 17, *shape[2:])) / math.sqrt(math.prod(shape[1:]))).astype(np.float32)
    weight = pattern[:, np.arange(shape[1]) % 17][np.arange(shape[0]) % 13]
    return weight, rng.standard_normal(shape[0]).astype(np.float32)
