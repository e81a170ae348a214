"""Recording what a new artifact finds in the built-in image, for `verify`."""

import contextlib
import dataclasses
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image

from tvm_mrcnn.artifact import RECORD, Manifest, describe_file
from tvm_mrcnn.errors import ArtifactError
from tvm_mrcnn.runtime.engine import Engine
from tvm_mrcnn.runtime.record import Record

_SAMPLE = Path(__file__).parents[1] / "demo" / "sample.jpg"
# Small, since every artifact holds it. Neither square nor a multiple of a tile, so that edges are tested too.
_WIDTH, _HEIGHT = 139, 150


def add_record(
    folder: Path, manifest: Manifest, build_for_host: Callable[[Path], object], progress: Callable[[str], None]
) -> Manifest:
    """Write the record into the artifact in `folder`, and return its new manifest."""
    if engine := _load_here(folder, manifest):
        progress("Recording the built-in image's results")
        with contextlib.closing(engine):
            record = Record.take(engine, _picture(manifest))
    else:
        progress("Building for this machine's CPU too, to record the built-in image's results")
        with tempfile.TemporaryDirectory(dir=folder) as scratch:  # /tmp is often too small for weights
            build_for_host(Path(scratch, "host"))
            record = dataclasses.replace(Record.read(Path(scratch, "host")), host_build=True)
    record.write(folder)
    manifest = dataclasses.replace(manifest, files={**manifest.files, RECORD: describe_file(folder / RECORD)})
    manifest.write(folder)
    return manifest


def _load_here(folder: Path, manifest: Manifest) -> Engine | None:
    """The artifact, if this machine can run it. It launches kernels on threads of its own, which end with it."""
    if manifest.target["device"] != "cpu" and manifest.target["name"] != "cuda":  # meant for another machine's GPU
        return None
    try:
        return Engine(folder)
    except ArtifactError:
        if manifest.target["name"] == "llvm":
            raise
        return None


def _picture(manifest: Manifest) -> np.ndarray:
    with Image.open(_SAMPLE) as image:
        pixels = np.asarray(image.convert("RGB").resize((_WIDTH, _HEIGHT)))[:, :, np.arange(manifest.channels) % 3]
    if manifest.pixel_type != "uint8":  # the range is the model's own: two deviations to either side of its mean
        config = manifest.config
        deviations = (pixels / 255 - 0.5) * 4
        pixels = (np.array(config["pixel_mean"]) + deviations * config["pixel_std"]) * config["pixel_range"]
        pixels = pixels.clip(0, 65535) if manifest.pixel_type == "uint16" else pixels
    return np.ascontiguousarray(pixels, manifest.pixel_type)
