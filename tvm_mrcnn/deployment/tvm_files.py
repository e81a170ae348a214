"""TVM's runtime libraries, headers and licences, for this machine or another."""

import fnmatch
import importlib.metadata
import platform
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tvm_mrcnn.errors import Error
from tvm_mrcnn.system import downloads

Files = dict[str, bytes]  # relative path -> content

_TVM, _FFI = "apache-tvm", "apache-tvm-ffi"


@dataclass(frozen=True)
class TvmFiles:
    tvm_version: str
    ffi_version: str
    runtime: Files
    ffi_library: Files
    headers: Files
    licences: Files


def collect(machine: str, cuda: bool) -> TvmFiles:
    names = ["libtvm_runtime.so", *["libtvm_runtime_cuda.so"] * cuda]
    licences = {
        f"tvm/{name}": data for name, data in _read(_TVM, machine, "tvm/", ["LICENSE", "NOTICE", "licenses/*"]).items()
    }
    ffi_licences = f"{_FFI.replace('-', '_')}-{importlib.metadata.version(_FFI)}.dist-info/licenses/"
    licences |= {f"tvm-ffi/{name}": data for name, data in _read(_FFI, machine, ffi_licences, ["*"]).items()}
    return TvmFiles(
        tvm_version=importlib.metadata.version(_TVM),
        ffi_version=importlib.metadata.version(_FFI),
        runtime=_read(_TVM, machine, "tvm/lib/", names),
        ffi_library=_read(_FFI, machine, "tvm_ffi/lib/", ["libtvm_ffi.so"]),
        headers=_read(_FFI, machine, "tvm_ffi/include/", ["tvm/*", "dlpack/*"]),
        licences=licences,
    )


def _read(package: str, machine: str, folder: str, patterns: Sequence[str]) -> Files:
    """The matching files below `folder`: of the installed package, or of its wheel for another machine."""
    installed = importlib.metadata.distribution(package)

    def matching(names: Sequence[str]) -> list[str]:
        groups = [fnmatch.filter(names, folder + pattern) for pattern in patterns]
        if not all(groups):
            raise Error(f"{package} for {machine} lacks {folder}{patterns[groups.index([])]}. Reinstall it.")
        return [name for group in groups for name in group if not name.endswith("/")]

    if machine == platform.machine():
        names = matching([str(file) for file in installed.files or ()])
        return {name.removeprefix(folder): Path(str(installed.locate_file(name))).read_bytes() for name in names}
    path = downloads.cached_wheel(package, installed.version, machine)
    try:
        with zipfile.ZipFile(path) as wheel:
            return {name.removeprefix(folder): wheel.read(name) for name in matching(wheel.namelist())}
    except zipfile.BadZipFile as error:
        raise Error(f"{path} is damaged ({error}). Delete it, and it is fetched again.") from None
