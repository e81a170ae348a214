import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from tvm_mrcnn import pack
from tvm_mrcnn.agreement import Answers
from tvm_mrcnn.commands import ending


@pytest.fixture(scope="session")
def shell():
    """shell(*words) runs a program that can see nothing of this checkout, and must end with `status`."""

    def run(*words, status=0, cwd="/", **variables):
        environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | variables
        done = subprocess.run([*map(str, words)], capture_output=True, text=True, cwd=cwd, env=environment)
        assert done.returncode == status, done.stdout + done.stderr
        assert "Traceback" not in done.stderr
        return done

    return run


@pytest.fixture(scope="session")
def need():
    def need(*programs):
        if missing := [name for name in programs if not shutil.which(name)]:
            pytest.skip(f"{', '.join(missing)} not installed")

    return need


@pytest.fixture
def command(capsys):
    """command(module, *arguments) is its exit status and all that it printed."""

    def run(module, *arguments):
        with pytest.raises(SystemExit) as end:
            ending.run(module.main, [str(argument) for argument in arguments])
        return end.value.code, "".join(capsys.readouterr())

    return run


@pytest.fixture(scope="session")
def packed(tiny_artifact, tmp_path_factory):
    folder = tmp_path_factory.mktemp("packed") / "for the dévice"
    assert pack.main([str(tiny_artifact), "-o", str(folder)]) == 0
    return folder


@pytest.fixture(scope="session")
def device(tiny_artifact, tmp_path_factory, shell):
    """The `bin` of a new environment, installed from an offline pack with no index."""
    folder = tmp_path_factory.mktemp("device")
    assert pack.main([str(tiny_artifact), "-o", str(folder / "pack"), "--offline"]) == 0
    shell(sys.executable, "-m", "venv", "--without-pip", folder / "env")
    pip = [sys.executable, "-m", "pip", "--isolated", "--python", folder / "env/bin/python", "install", "--no-compile"]
    shell(*pip, "--no-index", "--find-links", folder / "pack/wheels", *(folder / "pack").glob("*.whl"))
    return folder / "env/bin"


@pytest.fixture(scope="session")
def build_c(shell, need, tmp_path_factory):
    """build_c(packed) builds its CMake project, and gives the built files at a place of their own."""

    def build(packed, *options):
        need("cmake")
        folder = tmp_path_factory.mktemp("c")
        strict = [f"-DCMAKE_{language}_FLAGS=-Wall -Wextra -Werror" for language in ("C", "CXX")]
        shell("cmake", "-S", packed / "c", "-B", folder / "build", *strict, *options)
        shell("cmake", "--build", folder / "build")
        return (folder / "build/bin").rename(folder / "moved")

    return build


@pytest.fixture
def detect_c(shell, tmp_path_factory):
    """detect_c(example, artifact, picture) is what the C example finds, and the classes' names."""

    def detect(example, artifact, picture, **variables):
        folder = tmp_path_factory.mktemp("detect")
        Image.fromarray(picture).save(folder / "in.ppm")
        lines = shell(*example, artifact, folder / "in.ppm", folder / "out.pgm", **variables).stdout.splitlines()
        rows = [line.split(" ", 6) for line in lines]
        numbers = np.array([row[:6] for row in rows], np.float32)
        height, width, _ = picture.shape
        masks = np.fromfile(folder / "out.pgm", np.uint8).reshape(len(rows), -1)[:, -height * width :]
        found = Answers(numbers[:, :4], numbers[:, 4], numbers[:, 5], masks.reshape(-1, height, width) > 0)
        return found, [row[6] for row in rows]

    return detect
