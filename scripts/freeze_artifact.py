"""Writes a very small artifact with torchvision's answers, which tests/edge/test_old_artifacts.py then loads for ever.

    PYTHONPATH=tests python scripts/freeze_artifact.py tests/edge/artifacts/format-2-tvm-0.27.tar.xz

Add one, and keep the others, whenever the format version or TVM's pin moves.
"""

import dataclasses
import importlib
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np

from tvm_mrcnn import checkpoints, compile_model, reference


def anonymous(entry: tarfile.TarInfo) -> tarfile.TarInfo:
    entry.uid = entry.gid = entry.mtime = 0
    entry.uname = entry.gname = ""
    return entry


def main(archive: str) -> None:
    tiny_models = importlib.import_module("tiny_models")
    model = tiny_models.mask_rcnn_model(basic=True, width=8, min_size=48, max_size=64, box_detections_per_img=12)
    spec = checkpoints.from_state(model.state_dict(), {"min_size": 48, "max_size": 64, "max_detections": 12})
    picture = tiny_models.picture(53, 70, seed=1)
    with tempfile.TemporaryDirectory() as folder, tarfile.open(archive, "x:xz") as tar:
        compile_model(spec, "x86-64-v2", Path(folder, "model"))
        fields = dataclasses.asdict(reference.detect(model, picture))
        answers = {name: value for name, value in fields.items() if value is not None}
        np.savez(Path(folder, "torchvision.npz"), picture=picture, **answers)
        for name in ("model", "torchvision.npz"):
            tar.add(Path(folder, name), name, filter=anonymous)


if __name__ == "__main__":
    main(*sys.argv[1:])
