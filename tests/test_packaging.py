"""The package as pip installs it, used from outside the checkout."""

import json
import site
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
pytestmark = pytest.mark.shared  # pip downloads the build's requirements


def run(*words, cwd):
    done = subprocess.run(list(map(str, words)), capture_output=True, text=True, cwd=cwd)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built from a git URL, and so from what is committed."""
    if not (ROOT / ".git").exists():
        pytest.skip("not a git checkout")
    folder = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--no-cache-dir", f"git+{ROOT.as_uri()}", cwd=folder)
    return next(folder.glob("*.whl"))


def test_the_wheel_holds_the_whole_package_and_nothing_else(wheel):
    names = set(zipfile.ZipFile(wheel).namelist())
    assert {name.partition("/")[0].partition("-")[0] for name in names} == {"tvm_mrcnn"}
    tracked = run(
        "git", "ls-tree", "-r", "--name-only", "HEAD", "tvm_mrcnn", "schedules", "tuning_logs", cwd=ROOT
    ).split()
    files = [name for name in tracked if not (ROOT / name).is_symlink() and not name.endswith(".md")]
    assert {"tvm_mrcnn/" + name.removeprefix("tvm_mrcnn/") for name in files} <= names


def test_the_main_job_runs_from_an_installed_wheel(wheel, tmp_path):
    run(sys.executable, "-m", "venv", "--without-pip", "env", cwd=tmp_path)
    run(sys.executable, "-m", "pip", "--python", "env/bin/python", "install", "--no-deps", wheel, cwd=tmp_path)
    # The dependencies are borrowed from this environment. Its own .pth files, and so the checkout, stay out of sight.
    packages = next(tmp_path.glob("env/lib/*/site-packages"))
    (packages / "dependencies.pth").write_text("\n".join(site.getsitepackages()))
    where = run("env/bin/python", "-c", "import tvm_mrcnn.schedules as s; print(s.__file__)", cwd=tmp_path)
    assert where.startswith(str(packages))

    assert "demo" in run("env/bin/tvm-mrcnn", "compile", cwd=tmp_path)
    sample = packages / "tvm_mrcnn/demo/sample.jpg"
    run(
        "env/bin/python",
        "-m",
        "tvm_mrcnn.predict",
        "artifacts/model",
        sample,
        "--json",
        "found.json",
        "--draw",
        "drawn",
        cwd=tmp_path,
    )
    assert json.loads((tmp_path / "found.json").read_text())[0]["score"] > 0.5
    assert len(list((tmp_path / "drawn").iterdir())) == 1
