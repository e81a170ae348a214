"""Wheels for another machine, through pip, so that the user's index and proxy settings hold."""

import importlib.util
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from tvm_mrcnn.errors import Error
from tvm_mrcnn.system import cache

GLIBC_MINOR = 28  # of the manylinux that TVM's wheels are built for
HOST_PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"


def download(requirements: Sequence[str], machine: str, python: str, folder: Path, *options: str) -> None:
    if not importlib.util.find_spec("pip"):
        raise Error(f"Fetching wheels for {machine} needs pip. Install it with: {sys.executable} -m ensurepip")
    # pip takes a named platform literally, and would pass over the wheels for older systems.
    systems = [*(f"manylinux_2_{minor}" for minor in range(GLIBC_MINOR, 16, -1)), "manylinux2014", "manylinux1"]
    command = [sys.executable, "-m", "pip", "download", "--quiet", "--only-binary=:all:", f"--dest={folder}", *options]
    command += [f"--python-version={python}", *(f"--platform={system}_{machine}" for system in systems)]
    done = subprocess.run([*command, *requirements], capture_output=True, text=True, errors="replace")
    if done.returncode:
        lines = done.stderr.strip().splitlines() or ["no message"]
        cause = [line for line in lines if line.startswith("ERROR")] or lines
        raise Error(
            f"pip could not fetch {', '.join(requirements)} for {machine} and Python {python} ({cause[-1]}). "
            "Check the network and pip's index, or set PIP_FIND_LINKS to a folder that has the wheels."
        )


def cached_wheel(package: str, version: str, machine: str) -> Path:
    """For the libraries in it, which are the same for every Python."""
    path = cache.folder("wheels") / f"{package}-{version}-{machine}.whl"
    if not path.is_file():
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as staging:
            download([f"{package}=={version}"], machine, HOST_PYTHON, Path(staging), "--no-deps")
            next(Path(staging).glob("*.whl")).replace(path)
    return path
