"""What must hold before an artifact's code is loaded. Past this point a mismatch is a crash, not an error."""

import importlib.metadata
import math
import os
from pathlib import Path
from typing import Any

from tvm_mrcnn.artifact import ALIGNMENT, LIBRARY, WEIGHTS, Manifest, describe_file
from tvm_mrcnn.artifact.manifest import MASK_OUTPUTS, REMEDY, check_size, damaged
from tvm_mrcnn.errors import ArtifactError
from tvm_mrcnn.runtime import libraries
from tvm_mrcnn.runtime.options import INPUTS
from tvm_mrcnn.system import host

_ITEM_BYTES = {
    **{f"{kind}{bits}": bits // 8 for kind in ("int", "uint") for bits in (8, 16, 32, 64)},
    **{"bool": 1, "float16": 2, "float32": 4, "float64": 8},
}
_SETTINGS = {  # those that the runtime reads: type, least and most
    **dict.fromkeys(("score_threshold", "nms_threshold", "mask_threshold"), (float, 0, 1)),
    **dict.fromkeys(("max_detections", "rpn_post_nms_top_n"), (int, 1, 2**24 - 1)),
    **dict.fromkeys(("min_size", "max_size", "size_divisor"), (int, 1, 2**62)),
    "first_class_id": (int, 0, 2**62),
    "inclusive_boxes": (int, 0, 1),
    "scale": (float, 0, 2**40),
}


def check_artifact(folder: Path, manifest: Manifest) -> None:
    """Raise ArtifactError unless the artifact is whole and can run on this machine."""
    check_fields(folder, manifest)
    _check_processor(folder, manifest)
    _check_versions(folder, manifest)
    for name in (LIBRARY, WEIGHTS):
        check_size(folder / name, manifest.files[name]["size"])
    if describe_file(folder / LIBRARY)["sha256"] != manifest.files[LIBRARY]["sha256"]:
        raise ArtifactError(f"{folder / LIBRARY} is damaged: its checksum differs from the manifest's. {REMEDY}")


def check_manifest(folder: Path, manifest: Manifest) -> None:
    """The part of `check_artifact` that holds for an artifact meant for another machine."""
    check_fields(folder, manifest)
    if manifest.target["machine"] not in ("x86_64", "aarch64"):
        raise damaged(folder, "its target is unknown")
    _check_versions(folder, manifest)


def check_fields(folder: Path, manifest: Manifest) -> None:
    """Raise unless all that the runtime reads from the manifest is there, and makes sense."""
    try:
        _check_target(manifest.target)
        _check_weights(manifest)
        _check_model(manifest)
        _all(str, "a version", *(manifest.versions[name] for name in ("tvm_mrcnn", "tvm", "tvm_ffi")))
        _all(str, "a call", *(call[name] for call in manifest.calls for name in ("kernel", "layer")))
    except KeyError as error:
        raise damaged(folder, f"it lacks {error}") from None
    except (TypeError, ValueError) as error:
        raise damaged(folder, error) from None


def _all(kind: type, what: str, *values: Any) -> None:
    if not all(isinstance(value, kind) for value in values):
        raise ValueError(f"{what} has the wrong type")


def _check_target(target: dict[str, Any]) -> None:
    _all(str, "the target", target["name"], target["device"], target["machine"], *target["cpu_features"])
    if target["device"] == "cuda":
        (first, *others), (major, minor) = target["gpu_architectures"], target["cuda_version"]
        _all(int, "a GPU architecture or the CUDA version", first, *others, major, minor)


def _check_weights(manifest: Manifest) -> None:
    for entry in (manifest.files[LIBRARY], manifest.files[WEIGHTS]):
        _all(int, "a file's size", entry["size"])
        _all(str, "a checksum", entry["sha256"])
    for weight in manifest.weights:
        start, shape = weight["offset"], weight["shape"]
        _all(list, "a weight's shape", shape)
        if len(shape) > 32 or not all(type(side) is int and 0 <= side < 2**48 for side in (start, *shape)):
            raise ValueError(f"weight {weight['name']} has no proper shape or offset")
        size = math.prod(shape) * _ITEM_BYTES[weight["dtype"]]
        if start % ALIGNMENT or start + size > manifest.files[WEIGHTS]["size"]:
            raise ValueError(f"weight {weight['name']} is misplaced")


def _check_model(manifest: Manifest) -> None:
    config = {"scale": 0, **manifest.config}
    for name, (kind, least, most) in _SETTINGS.items():
        if not isinstance(config[name], int | kind) or not least <= config[name] <= most:
            raise ValueError(f"{name} is not a number from {least} to {most}")
    _all(str, "a name", *manifest.class_names, *manifest.inputs, *manifest.outputs)
    if manifest.arrays:
        return
    if not manifest.class_names or not 0 < manifest.channels < 2**16:
        raise ValueError("the class names or the channel count are missing")
    if manifest.pixel_type not in ("uint8", "uint16", "float32"):
        raise ValueError("the pixel type is unknown")
    if unknown := [name for name in manifest.inputs if name not in INPUTS]:
        raise ValueError(f"the input {unknown[0]} is unknown")
    for name in ("boxes", "scores", "class_ids", *(MASK_OUTPUTS if manifest.has_masks else ())):
        if name not in manifest.outputs:
            raise ValueError(f"it lacks the output {name}")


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
        f"{folder} {cause}. Compile it with --target {host.suitable_target()}, or on this machine with --target cpu."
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
