"""What must hold before an artifact's code is loaded. Past this point a mismatch is a crash, not an error."""

import importlib.metadata
import math
import os
from pathlib import Path

import numpy as np

from tvm_mrcnn.artifact import ALIGNMENT, LIBRARY, MANIFEST, WEIGHTS, Manifest, describe_file
from tvm_mrcnn.errors import ArtifactError
from tvm_mrcnn.runtime import libraries
from tvm_mrcnn.system import host

_REMEDY = "Copy the artifact again, or recompile it."
_SETTINGS = (
    *("score_threshold", "nms_threshold", "mask_threshold", "max_detections", "rpn_post_nms_top_n"),
    *("min_size", "max_size", "first_class_id", "inclusive_boxes"),
)


def check_artifact(folder: Path, manifest: Manifest) -> None:
    """Raise ArtifactError unless the artifact is whole and can run on this machine."""
    try:
        _check_processor(folder, manifest)
        _check_versions(folder, manifest)
        _check_files(folder, manifest)
        _check_fields(manifest)
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise ArtifactError(f"{folder / MANIFEST} is damaged ({error!r}). {_REMEDY}") from None


def check_manifest(folder: Path, manifest: Manifest) -> None:
    """The part of `check_artifact` that holds for an artifact meant for another machine."""
    try:
        if manifest.target["machine"] not in ("x86_64", "aarch64") or not manifest.target["name"]:
            raise ValueError("its target is unknown")
        _check_versions(folder, manifest)
        _check_fields(manifest)
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise ArtifactError(f"{folder / MANIFEST} is damaged ({error!r}). {_REMEDY}") from None


def _check_processor(folder: Path, manifest: Manifest) -> None:
    target, machine = manifest.target, os.uname().machine
    if target["machine"] != machine:
        cause = f"was compiled for {target['machine']}, and this machine is {machine}"
    elif (features := host.cpu_features()) is not None and (missing := set(target["cpu_features"]) - features):
        cause = f"needs instructions that this CPU lacks ({', '.join(sorted(missing))})"
    else:
        return
    if target["device"] == "cuda":
        raise ArtifactError(f"{folder} {cause}. Compile it on this machine with --target cuda.")
    raise ArtifactError(
        f"{folder} {cause}. Compile it with --target {host.suitable_target()}, or on this machine with --target llvm."
    )


def _check_versions(folder: Path, manifest: Manifest) -> None:
    installed = {"tvm": libraries.runtime_home()[1], "tvm_ffi": importlib.metadata.version("apache-tvm-ffi")}
    for name, version in installed.items():
        wanted = manifest.versions[name]
        if wanted.split(".")[:2] != version.split(".")[:2]:  # patch releases keep the binary interface
            raise ArtifactError(
                f"{folder} was compiled with {name} {wanted}, and {version} is installed. "
                f"Recompile it, or install tvm-mrcnn {manifest.versions['tvm_mrcnn']} with its dependencies."
            )


def _check_files(folder: Path, manifest: Manifest) -> None:
    for name in (LIBRARY, WEIGHTS):
        path, size = folder / name, manifest.files[name]["size"]
        if not path.is_file():
            raise ArtifactError(f"{path} is missing. {_REMEDY}")
        if path.stat().st_size != size:
            raise ArtifactError(f"{path} has {path.stat().st_size} bytes, and should have {size}. {_REMEDY}")
    if describe_file(folder / LIBRARY)["sha256"] != manifest.files[LIBRARY]["sha256"]:
        raise ArtifactError(f"{folder / LIBRARY} is damaged: its checksum differs from the manifest's. {_REMEDY}")


def _check_fields(manifest: Manifest) -> None:
    for weight in manifest.weights:
        start, size = weight["offset"], math.prod(weight["shape"]) * np.dtype(weight["dtype"]).itemsize
        if start % ALIGNMENT or not 0 <= start <= start + size <= manifest.files[WEIGHTS]["size"]:
            raise ValueError(f"weight {weight['name']} is misplaced")
    for name in _SETTINGS:
        if not isinstance(manifest.config[name], int | float):
            raise ValueError(f"{name} is not a number")
    if not isinstance(manifest.target["device"], str) or not isinstance(manifest.channels, int):
        raise ValueError("the device or the channel count is missing")
    if manifest.target["device"] == "cuda":
        numbers = [min(manifest.target["gpu_architectures"]), *manifest.target["cuda_version"]]
        if len(numbers) != 3 or not all(isinstance(number, int) for number in numbers):
            raise ValueError("the GPU architectures or the CUDA version are not numbers")
    if not isinstance(manifest.class_names, list) or not (manifest.class_names or manifest.arrays):
        raise ValueError("the class names are missing")
