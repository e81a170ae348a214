"""Which algorithm a convolution gets and with which knobs: the defaults, and what tuning may try."""

import math
from typing import Any

import numpy as np

from tvm_mrcnn.ops import rounding, winograd
from tvm_mrcnn.ops.coding import BFLOAT16, FLOAT32
from tvm_mrcnn.ops.compute import ceil_div
from tvm_mrcnn.ops.conv import Conv
from tvm_mrcnn.schedules.llvm import zeros
from tvm_mrcnn.schedules.llvm.conv import DirectKnobs
from tvm_mrcnn.schedules.llvm.dot import Instruction, instruction_of, int16_of
from tvm_mrcnn.schedules.llvm.tiles import default_tile, largest_divisor
from tvm_mrcnn.schedules.llvm.winograd import WinogradKnobs
from tvm_mrcnn.targets import Target

_TASKS = 16  # a layer of the usual size is cut into at least so many, for as many cores
# Costs in multiply-adds, measured roughly on an AVX-512 server: of taking a value through one of Winograd's
# transforms and the cache, and of a weight. That is twice the time to fetch it, since it takes up memory as well.
_TRANSFORM_COST, _WEIGHT_COST = 48, 40
# Transforming the weights on each call costs as much as some 10 patches, and leaves a fifth of their bytes to store.
_COMPACT_PATCHES, _COMPACT_BYTES = 48, 4 << 20
_LEAST_ROUNDED = 32  # channels of a stretch, and outputs, that make up for rounding the inputs
_LEAST_LISTED = 128  # outputs that make up for listing the inputs that are not zero
_BAND = 256  # outputs that share the work of gathering, rounding or listing a block, at least
# CPUs with 256-bit vectors read their shared cache fast enough for each core to stream so many bytes of weights.
_STREAMED_BYTES = 8 << 20


def convolution_knobs(op: Conv, pixels: int, target: Target) -> DirectKnobs | WinogradKnobs:
    if winograd.applies(op):
        direct, pairs = _direct_instruction(op, target), _int16(op, target)
        # Larger patches are no faster on large maps, and cost accuracy and memory.
        patch = min((2, 4, 5), key=lambda m: _winograd_cost(op, pixels, m, pairs))
        per_weight = pixels / (direct.speed if direct else 1) + _WEIGHT_COST * _weight_bytes(direct) / 4
        if _winograd_cost(op, pixels, patch, pairs) < 9 * op.stored_channels * op.stored_outputs * per_weight:
            return _winograd_knobs(op, pixels, patch, target)
    return direct_knobs(op, pixels, target)


def _int16(op: Conv, target: Target) -> Instruction | None:
    """The instruction for int16 products, where they are allowed and worth their rounding."""
    pairs = int16_of(op, target)
    return pairs if pairs and min(rounding.stretch_of(op.stored_channels), op.outputs) >= _LEAST_ROUNDED else None


def _direct_instruction(op: Conv, target: Target) -> Instruction | None:
    """For bfloat16 maps on x86 this is int16's, which is as fast as theirs on AMD's CPUs and faster on Intel's."""
    if op.dtype == BFLOAT16 and target.machine == "x86_64":
        return int16_of(op, target)
    return instruction_of(op, target) or _int16(op, target)


def _weight_bytes(instruction: Instruction | None) -> int:
    return np.dtype(instruction.dot.weight).itemsize if instruction else 4


def _must_be_small(op: Conv) -> bool:
    """int8 is chosen for its size too, so a layer that stays float32 must not make up for the others."""
    return op.coding is not None and op.dtype != BFLOAT16


def _patches(op: Conv, pixels: int, m: int) -> float:
    if op.fixed_size:
        return pixels / math.prod(op.fixed_size) * math.prod(ceil_div(side, m) for side in op.fixed_size)
    return (math.sqrt(pixels) / m + 0.5) ** 2


def _winograd_cost(op: Conv, pixels: int, m: int, instruction: Instruction | None) -> float:
    patches = _patches(op, pixels, m)
    pairs, values = op.stored_channels * op.stored_outputs, op.stored_channels + op.stored_outputs
    per_weight = patches / (instruction.speed if instruction else 1) + _WEIGHT_COST * _weight_bytes(instruction) / 4
    return (m + 2) ** 2 * (pairs * per_weight + values * patches * _TRANSFORM_COST)


def _winograd_knobs(op: Conv, pixels: int, m: int, target: Target) -> WinogradKnobs:
    (rows, vectors), patches, pairs = (
        default_tile(target, op.stored_outputs),
        _patches(op, pixels, m),
        _int16(op, target),
    )
    weights = (m + 2) ** 2 * op.stored_channels * op.stored_outputs
    # Transformed weights in 16 bits take no more room than float32's compact ones and their scratch memory.
    compact = 4 * weights > _COMPACT_BYTES and patches >= _COMPACT_PATCHES and not (pairs and op.coding is None)
    # Some 120 patches make up for reading the weights, and their spectra still fit a shared cache.
    tiles, shared, weight_bytes = 120 // rows, True, weights * _weight_bytes(pairs)
    if weight_bytes <= target.cache_bytes:
        tiles, shared = 2, False
    elif target.lanes == 8 and weight_bytes <= _STREAMED_BYTES and patches >= 3 * rows * _TASKS:
        tiles, shared = 3, False
    return WinogradKnobs(m, rows, vectors, tiles, shared, compact=compact or _must_be_small(op), int16=bool(pairs))


def direct_knobs(op: Conv, pixels: int, target: Target) -> DirectKnobs:
    if op.groups > 1:  # a narrow panel holds few zeros between its groups
        return DirectKnobs(default_tile(target, target.lanes)[0], 1, 1, op.stored_outputs // target.lanes)
    rows, vectors = default_tile(target, op.stored_outputs)
    width, length = vectors * target.lanes, op.window.taps * op.stored_channels
    panels, instruction = op.stored_outputs // width, _direct_instruction(op, target)
    dot = instruction.dot if instruction else FLOAT32
    itemsize, int16 = 4 // dot.width, dot == rounding.INT16
    # A block's inputs and a panel of weights must stay in cache, together with the next of each.
    fitting = (target.cache_bytes * 3 // 8 // (itemsize * length) - width // 2) // rows
    if fitting >= 4 or op.stored_channels < 64:
        tiles, band, depth = max(min(fitting, 16 if instruction and not int16 else 8), 1), panels, 0
    elif int16:
        tiles, band = target.cache_bytes // (5 << 10) // rows, largest_divisor(panels, 2 * _BAND // width)
        depth = rounding.stretch_of(op.stored_channels)
    else:
        tiles, band = 192 // rows, largest_divisor(panels, _BAND // width)
        depth = largest_divisor(op.stored_channels // 16, 64 // itemsize) * 16
    if pixels * (panels // band) < rows * tiles * _TASKS:  # each block reads all weights, so bands shrink first
        band = largest_divisor(band, _BAND // width)
    tiles = max(min(tiles, ceil_div(pixels * (panels // band), rows * _TASKS)), 1)
    # A word of four channels is seldom zero in all rows.
    words = (depth or (rounding.stretch_of(op.stored_channels) if int16 else op.stored_channels)) // dot.width
    sparse = op.rectified and dot.width < 4 and band * width >= _LEAST_LISTED and zeros.fits(op, words, rows, 4)
    return DirectKnobs(rows, vectors, tiles, band, depth, int16=int16, sparse=sparse)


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
    if int16_of(op, target):  # at int16 the weights stay in 16 bits
        common["int16"] = [True] if op.coding is None and _int16(op, target) else [False, True]
    panels = divisors(op.stored_outputs // target.lanes, (1, 2, 4, 8, 16, 32, 64))
    depths = [0, *divisors(op.stored_channels, (64, 128, 256, 512))] if op.groups == 1 else [0]
    spaces: dict[type, dict[str, list[Any]]] = {DirectKnobs: {**common, "panels": panels, "depth": depths}}
    if op.rectified and op.groups == 1:
        spaces[DirectKnobs]["sparse"] = [False, True]
    if winograd.applies(op):
        # Patches of 6 amplify the rounding to 16 bits beyond int16's rule.
        patches = [m for m in winograd.PATCH_SIZES if m < 6 or not op.int16]
        spaces[WinogradKnobs] = {**common, "patch": patches, "shared": [False, True]}
        if _must_be_small(op):  # otherwise `compact` stays the default's: a search sees time, but not memory
            spaces[WinogradKnobs]["compact"] = [True]
    return spaces
