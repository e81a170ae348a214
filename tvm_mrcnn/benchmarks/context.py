"""The conditions of a measurement: the machine, the artifact and the image."""

from pathlib import Path
from typing import Any

import numpy as np

from tvm_mrcnn.artifact import Manifest
from tvm_mrcnn.benchmarks.race import Plan
from tvm_mrcnn.system import host


def needs_avx2_cap(manifest: Manifest, asked: bool) -> bool:
    """Whether the peers would otherwise use wider vectors than were asked for, or than the artifact has."""
    narrow = manifest.target["device"] == "cpu" and "avx512f" not in manifest.target["cpu_features"]
    return (asked or narrow) and "avx512f" in (host.cpu_features() or ())


def describe(plan: Plan, manifest: Manifest, image: Path, picture: np.ndarray) -> dict[str, Any]:
    return {
        "cpu": host.cpu_name(),
        "artifact": {
            "path": str(plan.artifact),
            "target": manifest.target["name"],
            "precision": manifest.precision,
            "tuned_kernels": manifest.tuned_kernels,
            "min_size": manifest.config["min_size"],
            "max_size": manifest.config["max_size"],
        },
        "picture": {"path": str(image), "height": picture.shape[0], "width": picture.shape[1]},
        "threads": plan.threads,
        "warmup": plan.warmup,
        "runs": plan.runs,
        "peers_capped_to_avx2": plan.avx2,
    }
