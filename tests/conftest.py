"""Models that several areas test with: the stand-ins of `../shared`, and a tiny seeded one."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

SHARED = Path(__file__).resolve().parents[2] / "shared"
CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "tvm_mrcnn-tests"


def pytest_configure():
    # A shell's background job ignores Ctrl-C, and so would the commands that tests start and interrupt.
    if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session", autouse=True)
def _no_user_tuning_logs(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_DATA_HOME", str(tmp_path_factory.mktemp("data")))
        yield


@pytest.fixture(scope="session")
def shared():
    if not SHARED.is_dir():
        pytest.skip("../shared is not here")
    return SHARED


@pytest.fixture(scope="session")
def standin(shared):
    """standin(name) is the folder of that stand-in checkpoint, built once per machine."""

    def folder(name):
        path = CACHE / "standins" / name
        if not path.is_dir():
            staging = path.with_name(f"building-{os.getpid()}")
            command = [sys.executable, shared / "checkpoints" / "build.py", staging, name]
            built = subprocess.run(command, capture_output=True, text=True)
            if built.returncode:
                pytest.skip(f"the stand-in needs a model download: {built.stderr.splitlines()[-1]}")
            with contextlib.suppress(OSError):  # another test process was faster
                (staging / name).rename(path)
            shutil.rmtree(staging)
        return path

    return folder


@pytest.fixture(scope="session")
def standin_artifact(standin, tmp_path_factory):
    """standin_artifact(name, min_size, max_size) is that stand-in compiled for this CPU, once per test run."""
    from tvm_mrcnn import compile_model

    built = {}

    def folder(name, min_size=320, max_size=512):
        key = (name, min_size, max_size)
        if key not in built:
            source, out = standin(name), tmp_path_factory.mktemp(name) / "artifact"
            weights, config = next(source.glob("model.*")), next(source.glob("config.*"), None)
            compile_model(weights, config=config, min_size=min_size, max_size=max_size, out=out)
            built[key] = out
        return built[key]

    return folder


@pytest.fixture(scope="session")
def tiny_model():
    """A small seeded torchvision Mask R-CNN with three classes, which works at 96/160."""
    import tiny_models

    return tiny_models.mask_rcnn_model()


@pytest.fixture(scope="session")
def tiny_checkpoint(tiny_model, tmp_path_factory):
    import torch

    path = tmp_path_factory.mktemp("tiny") / "model.pth"
    torch.save(tiny_model.state_dict(), path)
    return path


@pytest.fixture(scope="session")
def tiny_artifact(tiny_checkpoint):
    """`tiny_model`, compiled for this CPU."""
    import tiny_models

    from tvm_mrcnn import compile_model

    return compile_model(tiny_checkpoint, out=tiny_checkpoint.with_name("artifact"), **tiny_models.SIZES)
