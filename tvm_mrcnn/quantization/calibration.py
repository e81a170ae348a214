"""Running the float32 model on the user's photos: what its layers hold, and what it finds."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tvm_mrcnn.errors import InputError
from tvm_mrcnn.quantization.policy import LEVELS, Statistics
from tvm_mrcnn.runtime.engine import Engine
from tvm_mrcnn.runtime.pictures import PICTURE_SUFFIXES, read_picture
from tvm_mrcnn.spec.layer import Layer, Role

_MOST_PICTURES = 120  # more no longer move the ranges
_HELD_OUT_EVERY = 5
_ROWS_FOR_MEANS = 2048  # of each map; peaks are taken over all rows


@dataclass(frozen=True)
class Photos:
    folder: Path
    calibration: list[Path]
    held_out: list[Path]


def find_photos(folder: Path, channels: int, notice: Callable[[str], None]) -> Photos:
    """The readable pictures under `folder`, with every fifth set aside."""
    if not folder.is_dir():
        raise InputError(
            f"{folder} is not a folder. Give --calibrate a folder of photos like those the model will see."
        )
    paths = sorted(path for path in folder.rglob("*") if path.suffix.lower() in PICTURE_SUFFIXES and path.is_file())
    readable = []
    for path in paths[:: -(-len(paths) // _MOST_PICTURES) or 1]:
        try:
            read_picture(path, channels)
        except InputError as error:
            notice(f"Left out of the calibration: {error}")
        else:
            readable.append(path)
    if len(readable) < 2:
        raise InputError(
            f"{folder} holds {len(readable)} readable pictures. Calibration needs at least 2, and does well with 50."
        )
    held_out = readable[1::_HELD_OUT_EVERY]
    return Photos(folder, [path for path in readable if path not in held_out], held_out)


def observe_layers(
    artifact: Path,
    pictures: Sequence[Path],
    note: Callable[[int, Layer, np.ndarray], None],
    score_threshold: float,
    max_detections: int,
) -> None:
    """Show `note` the output of each layer that has declared its role, with the image's index."""

    def pass_on(index: int, call: dict, output: np.ndarray) -> None:
        for name, role, section in call.get("roles", ()) if len(output) else ():
            note(index, Layer(name, Role(role), section), output)

    with contextlib.closing(Engine(artifact)) as engine:
        for index, path in enumerate(pictures):
            picture = read_picture(path, engine.manifest.channels)
            engine.observe(picture, functools.partial(pass_on, index), score_threshold, max_detections)


def measure(artifact: Path, pictures: Sequence[Path]) -> dict[str, Statistics]:
    """The statistics of each convolution's output, by layer."""
    seen: dict[str, list[Statistics]] = {}

    def note(_picture: int, layer: Layer, output: np.ndarray) -> None:
        some = output[:: len(output) // _ROWS_FOR_MEANS | 1].astype(np.float64)
        peak = np.maximum(output.max(0), -output.min(0))
        seen.setdefault(LEVELS if layer.role is Role.LEVEL else layer.name, []).append(
            Statistics(peak, some.mean(0), np.square(some).mean(0), len(output))
        )

    # With no threshold, the mask head runs on every picture, however little is found.
    observe_layers(artifact, pictures, note, score_threshold=0, max_detections=20)
    return {layer: _pooled(layer, samples) for layer, samples in seen.items()}


def _pooled(layer: str, samples: Sequence[Statistics]) -> Statistics:
    peaks, means, powers, pixels = (np.array(values) for values in zip(*map(dataclasses.astuple, samples), strict=True))
    if not np.isfinite(peaks).all():
        raise InputError(f"The layer {layer} overflows on a calibration picture. Check the model's pixel settings.")
    return Statistics(peaks.max(0), means.mean(0), powers.mean(0), int(pixels.sum()))
