"""Which algorithm a convolution gets and with which knobs: the defaults, and what tuning may try."""

import math
from typing import Any

import numpy as np

from tvm_mrcnn.ops import winograd
from tvm_mrcnn.ops.coding import BFLOAT16, FLOAT32
from tvm_mrcnn.ops.compute import ceil_div
from tvm_mrcnn.ops.conv import Conv
from tvm_mrcnn.schedules.llvm.conv import DirectKnobs
from tvm_mrcnn.schedules.llvm.dot import Instruction, instruction_of
from tvm_mrcnn.schedules.llvm.tiles import default_tile, largest_divisor
from tvm_mrcnn.schedules.llvm.winograd import WinogradKnobs
from tvm_mrcnn.targets import Target

_TASKS = 16  # a layer of the usual size is cut into at least so many, for as many cores
# Costs in multiply-adds, measured roughly on an AVX-512 server: of taking a value through one of Winograd's
# transforms and the cache, and of a weight. That is twice the time to fetch it, since it takes up memory as well.
_TRANSFORM_COST, _WEIGHT_COST = 48, 40
# Transforming the weights on each call costs as much as some 10 patches, and leaves a fifth of their bytes to store.
_COMPACT_PATCHES, _COMPACT_BYTES = 48, 4 << 20


def convolution_knobs(op: Conv, pixels: int, target: Target) -> DirectKnobs | WinogradKnobs:
    if winograd.applies(op):
        instruction = instruction_of(op, target)
        # Larger patches are no faster on large maps, and cost accuracy and memory.
        patch = min((2, 4, 5), key=lambda m: _winograd_cost(op, pixels, m))
        per_weight = pixels / (instruction.speed if instruction else 1) + _WEIGHT_COST * _weight_bytes(instruction) / 4
        if _winograd_cost(op, pixels, patch) < 9 * op.stored_channels * op.stored_outputs * per_weight:
            return _winograd_knobs(op, pixels, patch, target)
    return direct_knobs(op, pixels, target)


def _weight_bytes(instruction: Instruction | None) -> int:
    return np.dtype(instruction.dot.weight).itemsize if instruction else 4


def _must_be_small(op: Conv) -> bool:
    """int8 is chosen for its size too, so a layer that stays float32 must not make up for the others."""
    return op.coding is not None and op.dtype != BFLOAT16


def _patches(op: Conv, pixels: int, m: int) -> float:
    if op.fixed_size:
        return pixels / math.prod(op.fixed_size) * math.prod(ceil_div(side, m) for side in op.fixed_size)
    return (math.sqrt(pixels) / m + 0.5) ** 2


def _winograd_cost(op: Conv, pixels: int, m: int) -> float:
    patches = _patches(op, pixels, m)
    pairs, values = op.stored_channels * op.stored_outputs, op.stored_channels + op.stored_outputs
    return (m + 2) ** 2 * (pairs * (patches + _WEIGHT_COST) + values * patches * _TRANSFORM_COST)


def _winograd_knobs(op: Conv, pixels: int, m: int, target: Target) -> WinogradKnobs:
    rows, vectors = default_tile(target, op.stored_outputs)
    weight_bytes = 4 * (m + 2) ** 2 * op.stored_channels * op.stored_outputs
    compact = weight_bytes > _COMPACT_BYTES and _patches(op, pixels, m) >= _COMPACT_PATCHES
    compact |= _must_be_small(op)
    if weight_bytes <= target.cache_bytes:
        return WinogradKnobs(m, rows, vectors, 2, shared=False, compact=compact)
    # Some 120 patches make up for reading the weights, and their spectra still fit a shared cache.
    return WinogradKnobs(m, rows, vectors, 120 // rows, shared=True, compact=compact)


def direct_knobs(op: Conv, pixels: int, target: Target) -> DirectKnobs:
    if op.groups > 1:  # a narrow panel holds few zeros between its groups
        return DirectKnobs(default_tile(target, target.lanes)[0], 1, 1, op.stored_outputs // target.lanes)
    rows, vectors = default_tile(target, op.stored_outputs)
    width, length = vectors * target.lanes, op.window.taps * op.stored_channels
    panels, instruction = op.stored_outputs // width, instruction_of(op, target)
    dot = instruction.dot if instruction else FLOAT32
    itemsize, gathers = 4 // dot.width, op.gathers or (op.coding is not None and op.dtype != dot.operand)
    # A block's inputs and a panel of weights must stay in cache, together with the next of each.
    fitting = (target.cache_bytes * 3 // 8 // (itemsize * length) - width // 2) // rows
    if fitting >= 4 or op.stored_channels < 64:
        tiles, band, depth = max(min(fitting, 16 if instruction else 8), 1), panels if gathers else 1, 0
    else:
        tiles, band = 192 // rows, largest_divisor(panels, 256 // width)
        depth = largest_divisor(op.stored_channels // 16, target.cache_bytes // (itemsize << 14)) * 16
    tiles = min(tiles, ceil_div(pixels * (panels // band), rows * _TASKS))
    return DirectKnobs(rows, vectors, max(tiles, 1), band, depth, instruction.unroll if instruction else 4)


def convolution_candidates(op: Conv, target: Target) -> dict[type, dict[str, list[Any]]]:
    def divisors(value: int, options: tuple[int, ...]) -> list[int]:
        return [option for option in options if value % option == 0]

    common: dict[str, list[Any]] = {
        "rows": [4, 5, 6, 7, 8, 10, 12, 14],
        "vectors": divisors(op.stored_outputs // target.lanes, (1, 2, 3, 4, 6)),
        "tiles": [1, 2, 3, 4, 6, 8, 12, 16, 20, 24, 32],
        "unroll": [1, 2, 4, 8],
        "prefetch": [False, True],
    }
    panels = divisors(op.stored_outputs // target.lanes, (1, 2, 4, 8, 16))
    depths = [0, *divisors(op.stored_channels, (64, 128, 256, 512))] if op.groups == 1 else [0]
    spaces: dict[type, dict[str, list[Any]]] = {DirectKnobs: {**common, "panels": panels, "depth": depths}}
    if winograd.applies(op):
        spaces[WinogradKnobs] = {**common, "patch": list(winograd.PATCH_SIZES), "shared": [False, True]}
        if _must_be_small(op):  # otherwise `compact` stays the default's: a search sees time, but not memory
            spaces[WinogradKnobs]["compact"] = [True]
    return spaces
