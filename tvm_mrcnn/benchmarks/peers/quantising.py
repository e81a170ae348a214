"""What the int8 peers share: the pictures that they calibrate on, and the layers that they quantise."""

from pathlib import Path

import numpy as np
from PIL import Image

from tvm_mrcnn.artifact import Manifest
from tvm_mrcnn.benchmarks.peers import cache
from tvm_mrcnn.benchmarks.process import RemoteError
from tvm_mrcnn.runtime.pictures import PICTURE_SUFFIXES, read_picture

# In the names of the graph's nodes. Resizing, box arithmetic and scores stay in floating point, as ours do.
LAYERS = "/(backbone|head/conv|box_head|mask_head)"
_PICTURES = 8  # enough for their speed, which is what is compared


def calibration_file(manifest: Manifest, shape: tuple[int, ...]) -> Path:
    """Some of the artifact's calibration photos as one array, stretched to the size that the peers' graph is for."""
    folder = Path(manifest.source["calibration"]["folder"])
    paths = sorted(path for path in folder.rglob("*") if path.suffix.lower() in PICTURE_SUFFIXES)[:_PICTURES]
    if not paths:
        raise RemoteError(f"the calibration photos are no longer in {folder}")

    def stretched(path: Path) -> np.ndarray:
        planes = read_picture(path, shape[2]).transpose(2, 0, 1)
        return np.stack([np.asarray(Image.fromarray(plane).resize((shape[1], shape[0]))) for plane in planes], -1)

    name = f"calibration-{cache.key(paths, shape)}.npy"
    return cache.cached(cache.root() / name, lambda path: np.save(path, np.stack([*map(stretched, paths)])))
