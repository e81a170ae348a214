"""The packed folder. docs/edge.md lists what is in it."""

import json
import re
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path

from tvm_mrcnn import artifact
from tvm_mrcnn.artifact import LIBRARY, MANIFEST, Manifest, info
from tvm_mrcnn.artifact.manifest import read_json
from tvm_mrcnn.deployment import cuda_bridge, tvm_files, wheel
from tvm_mrcnn.deployment.tvm_files import Files, TvmFiles
from tvm_mrcnn.errors import ArtifactError, InputError
from tvm_mrcnn.runtime.checks import check_manifest
from tvm_mrcnn.system import cuda_driver, downloads
from tvm_mrcnn.targets import jetpacks

_C_SOURCES = Path(__file__).with_name("c")
_CONTENTS, _MODEL, _WHEELS = "contents.json", "model", "wheels"
_FORMAT = "tvm_mrcnn pack"


def write(source: Path, out: Path, offline: bool, python: str | None, progress: Callable[[str], None]) -> str:
    """Pack the artifact `source` into `out`, and return its README. `offline` adds the dependencies for `python`."""
    manifest = Manifest.read(source)
    check_manifest(source, manifest)
    artifact.check_checksums(source, manifest)
    if source.resolve() in (out.resolve(), *out.resolve().parents):
        raise InputError(f"{out} is, or is inside, the artifact. Give -o a folder of its own.")
    machine, cuda_major = manifest.target["machine"], _cuda_major(manifest)
    jetpack = jetpacks.PRESETS.get(manifest.target["name"])
    python = python or (jetpack.python if jetpack else downloads.HOST_PYTHON)
    with artifact.replacing(out, _check_replaceable) as folder:
        progress(f"Collecting TVM's runtime for {machine}")
        tvm = tvm_files.collect(machine, cuda=bool(cuda_major))
        tvm = cuda_bridge.bridged(tvm) if cuda_major == 12 else tvm
        glibc = _checked_glibc(source, tvm, jetpack)
        required = wheel.requirements(tvm, machine, cuda_major)
        wheel.write(folder, tvm, machine, required)
        if offline:
            progress(f"Fetching the dependencies for Python {python}")
            downloads.download(required, machine, python, folder / _WHEELS)
        _write_files(folder / "licenses", tvm.licences)
        if not manifest.arrays:
            _write_files(folder / "c", _c_project(tvm, machine, cuda_major))
        _copy_artifact(source, folder / _MODEL, manifest)
        readme = _readme(manifest, glibc, python if offline else None)
        (folder / "README.txt").write_text(readme, encoding="utf-8")
        (folder / _CONTENTS).write_text(json.dumps({"format": _FORMAT, "files": _listing(folder)}, indent=1) + "\n")
    return readme


def _cuda_major(manifest: Manifest) -> int:
    """Of the CUDA runtime library that the device will use; 0 for none."""
    if manifest.target["device"] != "cuda":
        return 0
    return 12 if manifest.target["cuda_version"][0] == 12 else cuda_driver.RUNTIME_MAJOR


def _checked_glibc(source: Path, tvm: TvmFiles, jetpack: jetpacks.JetPack | None) -> tuple[int, int]:
    floor = glibc_floor([(source / LIBRARY).read_bytes(), *tvm.runtime.values(), *tvm.ffi_library.values()])
    if jetpack and floor > jetpack.glibc:
        raise ArtifactError(
            f"{source} needs glibc {floor[0]}.{floor[1]}, and {jetpack.name} has "
            f"{jetpack.glibc[0]}.{jetpack.glibc[1]}. Compile it on an older system, such as Debian 12 or Ubuntu 22.04."
        )
    return max(floor, (2, downloads.GLIBC_MINOR))


def glibc_floor(libraries: Iterable[bytes]) -> tuple[int, int]:
    """The newest glibc whose symbols any of these libraries asks for."""
    versions = (found for data in libraries for found in re.findall(rb"\0GLIBC_(\d+)\.(\d+)", data))
    return max(((int(major), int(minor)) for major, minor in versions), default=(2, 0))


def _copy_artifact(source: Path, copy: Path, manifest: Manifest) -> None:
    copy.mkdir()
    for name in (MANIFEST, *manifest.files):
        shutil.copyfile(source / name, copy / name)
    if Manifest.read(source) != manifest:
        raise ArtifactError(f"{source} was replaced while it was packed. Pack it again.")


def _c_project(tvm: TvmFiles, machine: str, cuda_major: int) -> Files:
    files = {str(path.relative_to(_C_SOURCES)): path.read_bytes() for path in _C_SOURCES.rglob("*") if path.is_file()}
    for part, group in (("lib", tvm.runtime | tvm.ffi_library), ("include", tvm.headers), ("licenses", tvm.licences)):
        files |= {f"tvm/{part}/{name}": data for name, data in group.items()}
    facts = {
        "MACHINE": machine,
        "CUDA_MAJOR": cuda_major,
        "TVM_VERSION": tvm.tvm_version,
        "FFI_VERSION": tvm.ffi_version,
    }
    files["tvm/versions.cmake"] = "".join(f"set(TVM_MRCNN_{name} {value})\n" for name, value in facts.items()).encode()
    return files


def _write_files(folder: Path, files: Files) -> None:
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)


def _readme(manifest: Manifest, glibc: tuple[int, int], offline_python: str | None) -> str:
    python = offline_python or "3.10 or newer"
    index = f"--no-index --find-links {_WHEELS} " if offline_python else ""
    for_images = (
        f"    tvm-mrcnn predict {_MODEL} IMAGE --draw drawn\n\n"
        "For C or C++ with no Python, c/ is a CMake project: see c/include/tvm_mrcnn.h.\n"
    )
    return (
        f"A model compiled for {info.target_name(manifest)}.\n"
        f"It needs Linux on {manifest.target['machine']}, glibc {glibc[0]}.{glibc[1]} or newer, and Python {python}.\n"
        f"The machine needs {info.hardware(manifest)}.\n"
        "In this folder on the device, with a virtual environment active:\n\n"
        f"    pip install {index}*.whl\n"
        f"    tvm-mrcnn verify {_MODEL}\n{'' if manifest.arrays else for_images}"
        "The licences of TVM's libraries are in licenses/, and each wheel holds its own. Pass them on with the files.\n"
    )


def _listing(folder: Path) -> list[str]:
    paths = (path for entry in artifact.entries(folder) for path in (entry, *entry.rglob("*")))
    return sorted(str(path.relative_to(folder)) for path in paths if path.is_symlink() or not path.is_dir())


def _check_replaceable(folder: Path) -> None:
    """Raise unless `folder` is absent, empty, or a packed folder with nothing else in it."""
    if not folder.exists() or (folder.is_dir() and not artifact.entries(folder)):
        return
    try:
        content = read_json(folder / _CONTENTS)
        own = {_CONTENTS, *content["files"]} if content["format"] == _FORMAT else None
    except (OSError, ValueError, KeyError, TypeError):
        own = None
    if own is None:
        raise InputError(f"{folder} exists and was not written by `pack`, so it is left alone. Give -o a new folder.")
    if foreign := sorted(set(_listing(folder)) - own):
        raise InputError(
            f"{folder} holds files that `pack` did not write ({', '.join(foreign[:5])}), so it is left alone. "
            "Move them out, or give -o a new folder."
        )
