"""Running the float32 model on the user's photos: what its layers hold, and what it finds."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tvm_mrcnn.config import ModelConfig
from tvm_mrcnn.errors import InputError
from tvm_mrcnn.quantization.policy import LEVELS, Statistics
from tvm_mrcnn.runtime.engine import Engine
from tvm_mrcnn.runtime.pictures import PICTURE_SUFFIXES, read_picture
from tvm_mrcnn.spec.layer import Layer, Role

# More no longer move the ranges: so many images, or so many pixels at the working size.
_FEWEST_PICTURES, _MOST_PICTURES, _MOST_PIXELS = 20, 120, 17e6
_HELD_OUT_EVERY = 5
_ROWS_FOR_PEAKS, _ROWS_FOR_MEANS = 8192, 1024  # of each map, at least


@dataclass(frozen=True)
class Photos:
    folder: Path
    calibration: list[Path]
    held_out: list[Path]


def find_photos(folder: Path, config: ModelConfig, notice: Callable[[str], None]) -> Photos:
    """The readable images under `folder`, with every fifth set aside."""
    if not folder.is_dir():
        raise InputError(
            f"{folder} is not a folder. Give --calibrate a folder of photos like those the model will see."
        )
    paths = sorted(path for path in folder.rglob("*") if path.suffix.lower() in PICTURE_SUFFIXES and path.is_file())
    most = int(np.clip(_MOST_PIXELS / (config.min_size**2 * 4 / 3), _FEWEST_PICTURES, _MOST_PICTURES))
    readable, channels = [], len(config.pixel_mean)
    for path in spread(paths, most):
        try:
            read_picture(path, channels)
        except InputError as error:
            notice(f"Left out of the calibration: {error}")
        else:
            readable.append(path)
    if len(readable) < 2:
        raise InputError(
            f"{folder} holds {len(readable)} readable images. Calibration needs 2, and does well with 20 to 50."
        )
    held_out = readable[1::_HELD_OUT_EVERY]
    return Photos(folder, [path for path in readable if path not in held_out], held_out)


def spread(paths: Sequence[Path], most: int) -> list[Path]:
    """Up to `most` of them, evenly apart."""
    count = min(len(paths), most)
    return [paths[index * len(paths) // count] for index in range(count)]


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
        many, some = (output[:: max(len(output) // rows - 1, 0) | 1] for rows in (_ROWS_FOR_PEAKS, _ROWS_FOR_MEANS))
        peak = np.maximum(many.max(0), -many.min(0))
        power = np.einsum("ij,ij->j", some, some, dtype=np.float64) / len(some)
        seen.setdefault(LEVELS if layer.role is Role.LEVEL else layer.name, []).append(
            Statistics(peak, some.mean(0, np.float64), power, len(many))
        )

    # With no threshold, the mask head runs on every image, however little is found.
    observe_layers(artifact, pictures, note, score_threshold=0, max_detections=20)
    return {layer: _pooled(layer, samples) for layer, samples in seen.items()}


def _pooled(layer: str, samples: Sequence[Statistics]) -> Statistics:
    peaks, means, powers, pixels = (np.array(values) for values in zip(*map(dataclasses.astuple, samples), strict=True))
    if not np.isfinite(peaks).all():
        raise InputError(f"The layer {layer} overflows on a calibration image. Check the model's pixel settings.")
    return Statistics(peaks.max(0), means.mean(0), powers.mean(0), int(pixels.sum()))
