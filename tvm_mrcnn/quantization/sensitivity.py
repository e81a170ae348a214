"""How much of the backbone must stay float32 at int8.

Every layer can round well and the network still amplify the noise, as a deformable one does through its sampling
positions. Only a run shows that. The first layers' noise grows most, and their weights are the smallest.
"""

import itertools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np

from tvm_mrcnn.quantization.calibration import observe_layers, spread
from tvm_mrcnn.quantization.policy import Reduced, Statistics, before_deformable, decibels
from tvm_mrcnn.spec import ModelSpec
from tvm_mrcnn.spec.layer import Layer, Role

# Of the pyramid's signal over its noise. At 23 dB about 90% of detections keep a match, which is the least allowed.
_LEAST_DECIBELS = 24
# Of the weights, at most. With the layers that read a float32 map, the artifact stays under half a checkpoint's size.
_FLOAT_SHARE = 0.22
_FEWEST, _MOST, _ROWS = 3, 10, 2048  # images that are compared, and rows of each level

Pyramids = list[list[np.ndarray]]  # by picture and level


def quiet_plan(
    statistics: Mapping[str, Statistics],
    options: Sequence[tuple[str, ...]],
    pictures: Sequence[Path],
    yardstick: Path,
    build: Callable[[Reduced], Path],
) -> Reduced:
    """The first plan whose pyramid is close enough to that of the float32 `yardstick`, or else the last.

    `options` are the `float_parts` to try.
    """
    pictures = spread(pictures, min(max(len(pictures) // 4, _FEWEST), _MOST))
    *trials, last = (Reduced(statistics, parts) for parts in options)
    expected = _pyramids(yardstick, pictures, None) if trials else []
    for plan in trials:
        found = _pyramids(build(plan), pictures, plan)
        if np.median([_clarity(*pair) for pair in zip(found, expected, strict=True)]) >= _LEAST_DECIBELS:
            return plan
    return last


def float_parts(spec: ModelSpec) -> list[tuple[str, ...]]:
    """Ever longer beginnings of the backbone, from the stem or from all that feeds its last deformable section."""
    sections, most = spec.detector.backbone.sections, _FLOAT_SHARE * sum(array.size for array in spec.weights.values())

    def size(layer: Layer | None) -> int:
        own = [spec.weights.get(f"{layer.name}.{part}", ()) for part in ("weight", "bias")] if layer else []
        return sum(map(np.size, own)) + (size(layer.offsets) if layer else 0)

    totals = itertools.accumulate((sum(map(size, section.layers)) for section in sections), initial=0)
    options = [tuple(section.name for section in sections[:n]) for n, total in enumerate(totals) if total <= most]
    return options[max(len(before_deformable(sections)), 1) :] or options[-1:]


def _pyramids(artifact: Path, pictures: Sequence[Path], plan: Reduced | None) -> Pyramids:
    pyramids: Pyramids = [[] for _ in pictures]

    def note(picture: int, layer: Layer, output: np.ndarray) -> None:
        if layer.role is Role.LEVEL:
            channels = output.shape[1]
            unit = plan.storage(layer, "none", channels).unit(channels) if plan else np.float32(1)
            pyramids[picture].append(output[:: len(output) // _ROWS | 1] * unit)

    observe_layers(artifact, pictures, note, score_threshold=1, max_detections=1)
    return pyramids


def _clarity(found: Sequence[np.ndarray], expected: Sequence[np.ndarray]) -> float:
    """A pyramid's signal over its noise, with all levels counting alike."""
    levels = [(np.square(a - b).mean(), b.var(0).mean()) for a, b in zip(found, expected, strict=True)]
    return decibels(1, float(np.mean([noise / signal for noise, signal in levels if signal > 0] or [0])))
