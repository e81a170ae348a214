"""`scripts/demo` in a fresh clone, and what its environment can and cannot do."""

import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
from checkpoints.samples import torchvision_state

ROOT = Path(__file__).parents[1]
pytestmark = pytest.mark.slow  # pip downloads the dependencies

DOWNLOAD = """
import hashlib, http.server, importlib.util, os, threading
from tvm_mrcnn import checkpoints
from tvm_mrcnn.checkpoints import published

assert not importlib.util.find_spec("torch")
name = f"model-{hashlib.sha256(open('model.pkl', 'rb').read()).hexdigest()[:8]}.pth"
os.rename("model.pkl", name)
server = http.server.HTTPServer(("127.0.0.1", 0), http.server.SimpleHTTPRequestHandler)
threading.Thread(target=server.serve_forever, daemon=True).start()
published._SERVER, published.COCO["coco"], published.EPSILONS[name] = f"http://127.0.0.1:{server.server_port}", name, 0
print(checkpoints.load("coco").class_names[0])
"""


def run(command, cwd, fails=False, **variables):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | variables
    done = subprocess.run(command, capture_output=True, text=True, cwd=cwd, env=environment)
    assert bool(done.returncode) == fails, done.stdout + done.stderr
    return done.stdout + done.stderr


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    if not (ROOT / ".git").exists():
        pytest.skip("not a git checkout")
    folder = tmp_path_factory.mktemp("clone")
    run(["git", "clone", "--quiet", ROOT, "."], folder)
    run([folder / "scripts/demo"], folder, PYTHON=sys.executable)
    return folder


def test_the_demo_draws_with_under_a_gigabyte(clone):
    assert len(list((clone / "artifacts/drawn").iterdir())) == 1
    assert int(run(["du", "--summarize", "--block-size=1", ".venv"], clone).split()[0]) < 10**9


def test_published_weights_download_without_torch(clone, tmp_path):
    (tmp_path / "model.pkl").write_bytes(pickle.dumps(torchvision_state(classes=90, depth=18)))
    said = run([clone / ".venv/bin/python", "-c", DOWNLOAD], tmp_path, TORCH_HOME=str(tmp_path), no_proxy="127.0.0.1")
    assert said.startswith("person")
    assert len(list(tmp_path.glob("hub/checkpoints/model-*.pth"))) == 1


@pytest.mark.parametrize(
    ("words", "packages"),
    [
        ("-m tvm_mrcnn.verify artifacts/demo --images tvm_mrcnn/demo", "torch torchvision"),
        ("-m tvm_mrcnn.bench --operators", "torchvision"),
        ("-m tvm_mrcnn.tune", "xgboost"),
        ("-m tvm_mrcnn.torch_ops._pool", "torch torchvision"),
    ],
)
def test_a_missing_package_is_named_with_its_command(words, packages, clone):
    said = run([clone / ".venv/bin/python", *words.split()], clone, fails=True)
    assert f"`{clone}/.venv/bin/python -m pip install {packages}`" in said
    assert "Traceback" not in said or "torch_ops" in words  # which is an import, and no command
