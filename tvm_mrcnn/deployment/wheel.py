"""The runtime-only wheel: this installation's own source files, and TVM's runtime libraries."""

import base64
import hashlib
import zipfile
from pathlib import Path

import tvm_mrcnn
from tvm_mrcnn.deployment.tvm_files import Files, TvmFiles
from tvm_mrcnn.system.downloads import GLIBC_MINOR
from tvm_mrcnn.system.sources import PACKAGE, needed_by

# These and all that they import. The import contract in pyproject.toml keeps torch and the compiler out of that.
ENTRY_POINTS = [
    f"tvm_mrcnn.{name}" for name in ("__main__", "runtime", "boxes", "config", "evaluate", "info", "predict", "verify")
]


def sources() -> Files:
    paths = [*needed_by(ENTRY_POINTS, with_packages=True), PACKAGE / "py.typed"]
    return {str(path.relative_to(PACKAGE.parent)): path.read_bytes() for path in paths}


def requirements(tvm: TvmFiles, machine: str, cuda_major: int) -> list[str]:
    if cuda_major == 12:  # on Arm that is a Jetson, which has its own, and for which PyPI's is not built
        cuda = ["nvidia-cuda-runtime-cu12"] * (machine == "x86_64")
    else:
        cuda = [f"nvidia-cuda-runtime=={cuda_major}.*"] if cuda_major else []
    return [f"apache-tvm-ffi=={tvm.ffi_version}", "numpy>=1.26", "pillow>=10.1", *cuda]


def write(folder: Path, tvm: TvmFiles, machine: str, required: list[str]) -> Path:
    libraries = {**tvm.runtime, "VERSION": f"{tvm.tvm_version}\n".encode()}
    files = sources() | {f"tvm_mrcnn/runtime/lib/{name}": data for name, data in libraries.items()}
    # It has the full package's name, since they share files, and pip then never installs one over the other. The
    # version follows the content, since pip passes over a wheel whose version is installed already.
    content = hashlib.sha256(_record(files) + repr(required).encode()).hexdigest()[:8]
    version, tag = f"{tvm_mrcnn.__version__}+runtime.h{content}", f"py3-none-manylinux_2_{GLIBC_MINOR}_{machine}"
    metadata = [
        "Metadata-Version: 2.1",
        "Name: tvm-mrcnn",
        f"Version: {version}",
        "Summary: Runs Mask R-CNN artifacts of tvm-mrcnn, without PyTorch or TVM's compiler",
        "Requires-Python: >=3.10",
        *(f"Requires-Dist: {requirement}" for requirement in required),
    ]
    about = {
        "METADATA": "\n".join([*metadata, ""]).encode(),
        "WHEEL": f"Wheel-Version: 1.0\nGenerator: tvm-mrcnn\nRoot-Is-Purelib: false\nTag: {tag}\n".encode(),
        "entry_points.txt": b"[console_scripts]\ntvm-mrcnn = tvm_mrcnn.__main__:main\n",
        **{f"licenses/{name}": data for name, data in tvm.licences.items() if name.startswith("tvm/")},
    }
    info = f"tvm_mrcnn-{version}.dist-info"
    files |= {f"{info}/{name}": data for name, data in about.items()}
    files[f"{info}/RECORD"] = _record(files) + f"{info}/RECORD,,\n".encode()
    path = folder / f"tvm_mrcnn-{version}-{tag}.whl"
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in files.items():
            entry = zipfile.ZipInfo(name)  # with no date, so that equal content gives an equal file
            entry.external_attr = 0o100644 << 16
            archive.writestr(entry, data, zipfile.ZIP_DEFLATED)
    return path


def _record(files: Files) -> bytes:
    def digest(data: bytes) -> str:
        return base64.urlsafe_b64encode(hashlib.sha256(data).digest()).decode().rstrip("=")

    return "".join(f"{name},sha256={digest(data)},{len(data)}\n" for name, data in files.items()).encode()
