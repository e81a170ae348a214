"""Models that several areas test with: the stand-ins of `../shared`, and a tiny seeded one."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from filelock import FileLock

SHARED = Path(__file__).resolve().parents[2] / "shared"
CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "tvm_mrcnn-tests"


def pytest_addoption(parser):
    parser.addoption("--strict-skips", action="store_true", help="fail a test that skips for want of a tool or of data")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return _strictly((yield), item.config)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return _strictly((yield), collector.config)


def _strictly(report, config):
    """A reason that starts with "hardware:" says that nothing could be installed to make the test run."""
    if report.skipped and config.getoption("--strict-skips") and not hasattr(report, "wasxfail"):
        reason = report.longrepr[-1].removeprefix("Skipped: ")
        if not reason.startswith("hardware:"):
            report.outcome, report.longrepr = "failed", f"A test may not skip here: {reason}"
    return report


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


def _made_once(path, make):
    """`path`, which `make` writes under another name. Of the workers that ask at once, the others wait."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{path}.lock"):
        if not path.exists():
            shutil.rmtree(staging := path.with_name(f"{path.name}.partial"), ignore_errors=True)
            staging.mkdir()
            make(staging / path.name)
            (staging / path.name).rename(path)
            shutil.rmtree(staging)
    return path


@pytest.fixture(scope="session")
def once_per_run(tmp_path_factory):
    """once_per_run(name, make) is a file or folder that `make(path)` writes once for all the run's workers."""
    own = tmp_path_factory.getbasetemp()
    common = own.parent if "PYTEST_XDIST_WORKER" in os.environ else own
    return lambda name, make: _made_once(common / "once" / name, make)


@pytest.fixture(scope="session")
def standin(shared):
    """standin(name) is the folder of that stand-in checkpoint, plain or of the zoo, built once per machine."""

    def build(path):
        script = "build_zoo.py" if (shared / f"checkpoints/expected_zoo/{path.name}.json").exists() else "build.py"
        command = [sys.executable, shared / "checkpoints" / script, path.parent, path.name]
        built = subprocess.run(command, capture_output=True, text=True)
        if built.returncode:
            pytest.skip(f"the stand-in needs a model download: {built.stderr.splitlines()[-1]}")

    return lambda name: _made_once(CACHE / "standins" / name, build)


@pytest.fixture(scope="session")
def standin_artifact(standin, once_per_run):
    """standin_artifact(name, min_size, max_size) is that stand-in compiled for this CPU, once per test run."""
    from tvm_mrcnn import compile_model

    def folder(name, min_size=320, max_size=512):
        source = standin(name)
        weights, config = next(source.glob("model.*")), next(source.glob("config.*"), None)
        options = {"config": config, "min_size": min_size, "max_size": max_size}
        return once_per_run(f"{name}-{min_size}-{max_size}", lambda out: compile_model(weights, out=out, **options))

    return folder


@pytest.fixture(scope="session")
def tiny_model():
    """A small seeded torchvision Mask R-CNN with three classes, which works at 96/160."""
    import tiny_models

    return tiny_models.mask_rcnn_model()


@pytest.fixture(scope="session")
def tiny_checkpoint(tiny_model, once_per_run):
    import torch

    def save(folder):
        folder.mkdir()
        torch.save(tiny_model.state_dict(), folder / "model.pth")

    return once_per_run("tiny", save) / "model.pth"


@pytest.fixture(scope="session")
def tiny_artifact(tiny_checkpoint, once_per_run):
    """`tiny_model`, compiled for this CPU."""
    import tiny_models

    from tvm_mrcnn import compile_model

    return once_per_run("tiny-artifact", lambda out: compile_model(tiny_checkpoint, out=out, **tiny_models.SIZES))
