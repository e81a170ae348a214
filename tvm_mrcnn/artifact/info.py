"""What an artifact holds and needs, for people and for a service's logs."""

import copy
import hashlib
from typing import Any

from tvm_mrcnn.artifact.manifest import LIBRARY, WEIGHTS, Manifest

# The extension that a user would look for in a CPU's data sheet, by its flag. Each implies those before it.
_VECTORS = {"sse4_2": "SSE4.2", "avx": "AVX", "avx2": "AVX2", "avx512f": "AVX-512", "asimd": "NEON", "sve": "SVE"}


def describe(manifest: Manifest) -> dict[str, Any]:
    """`Module.info`, as docs/python-api.md lists it."""
    target, detector = manifest.target, not manifest.arrays
    digests = "".join(manifest.files[name]["sha256"] for name in (LIBRARY, WEIGHTS))
    needs = ("device", "machine", "cpu_features", "gpu_architectures", "cuda_version")
    return copy.deepcopy(
        {
            "source": manifest.source,
            "settings": manifest.config if detector else {},
            "classes": dict(enumerate(manifest.class_names, manifest.config["first_class_id"])),
            "outputs": list(manifest.outputs),
            "precision": manifest.precision,
            "target": target_name(manifest),
            "checksum": hashlib.sha256(digests.encode()).hexdigest(),
            "versions": manifest.versions,
            "needs": {name: target[name] for name in needs if name in target},
        }
    )


def target_name(manifest: Manifest) -> str:
    return "cpu" if manifest.target["name"] == "llvm" else manifest.target["name"]


def hardware(manifest: Manifest) -> str:
    """The processors that can run it, as a phrase."""
    target, flags = manifest.target, manifest.target["cpu_features"]
    vectors = [name for flag, name in _VECTORS.items() if flag in flags]
    cpu = f"an {target['machine']} CPU" + (f" with {vectors[-1]}" if vectors else "")
    cpu += f" (flags: {' '.join(flags)})" if flags else ""
    if target["device"] != "cuda":
        return cpu
    built = ", ".join(f"sm_{architecture}" for architecture in target["gpu_architectures"])
    gpu = f"an NVIDIA GPU ({built}{' or newer' if target.get('ptx') else ''})"
    return f"{gpu}, a driver for CUDA {target['cuda_version'][0]} or newer, and {cpu}"
