"""torchvision's published weights: by name, from a server on loopback, and by their hash."""

import functools
import hashlib
import http.server
import threading

import pytest
import torch
from checkpoints.samples import assert_same_weights, torchvision_state
from torchvision.models import detection

from tvm_mrcnn import checkpoints
from tvm_mrcnn.checkpoints import published
from tvm_mrcnn.errors import CheckpointError

STATE = torchvision_state(classes=90, depth=18)


@pytest.fixture
def served(tmp_path, monkeypatch):
    """A file that stands in for COCO_V1, in the folder of the server."""
    (folder := tmp_path / "served").mkdir()
    torch.save({key: torch.from_numpy(array) for key, array in STATE.items()}, path := folder / "model.pth")
    name = f"model-{hashlib.sha256(path.read_bytes()).hexdigest()[:8]}.pth"
    monkeypatch.setitem(published.COCO, "coco", name)
    monkeypatch.setitem(published.EPSILONS, name, 0.0)
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        monkeypatch.setattr(published, "_SERVER", f"http://127.0.0.1:{server.server_port}")
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield path.rename(folder / name)
        server.shutdown()


def test_the_addresses_are_torchvisions():
    enums = (getattr(detection, name) for name in dir(detection) if "RCNN_ResNet50" in name and "Weights" in name)
    assert {f"{published._SERVER}/{name}" for name in published.EPSILONS} == {w.url for enum in enums for w in enum}
    assert detection.MaskRCNN_ResNet50_FPN_Weights.COCO_V1.url.endswith(published.COCO["coco"])
    assert detection.MaskRCNN_ResNet50_FPN_V2_Weights.COCO_V1.url.endswith(published.COCO["coco-v2"])


def test_a_download_is_kept_in_pytorchs_cache(served, tmp_path):
    spec, cached = checkpoints.load("coco"), tmp_path / "hub/checkpoints" / served.name
    assert_same_weights(spec.weights, checkpoints.from_state(STATE, {"bn_eps": 0}).weights)
    assert (spec.config.bn_eps, spec.source["weights"]) == (0, "coco")
    assert list(spec.class_names) == detection.MaskRCNN_ResNet50_FPN_Weights.COCO_V1.meta["categories"][1:]
    served.unlink()
    assert_same_weights(checkpoints.load("coco").weights, spec.weights)
    cached.write_bytes(b"cut")
    with pytest.raises(CheckpointError, match="is damaged"):
        checkpoints.load("coco")


def test_a_failed_download_leaves_nothing_and_says_where_the_file_goes(served, tmp_path):
    served.write_bytes(served.read_bytes()[:-1])
    for cause in ("another checksum", "404"):
        with pytest.raises(CheckpointError, match=f"{cause}.*put it at {tmp_path}/hub/checkpoints/{served.name}"):
            checkpoints.load("coco")
        assert not any((tmp_path / "hub/checkpoints").iterdir())
        served.unlink(missing_ok=True)


def test_a_published_file_is_known_under_any_name(served):
    by_name, path = checkpoints.load("coco"), served.rename(served.with_name("mine.pth"))
    assert_same_weights(checkpoints.load(path).weights, by_name.weights)
    assert checkpoints.load(path).config == by_name.config != checkpoints.from_state(STATE).config
    assert checkpoints.load(path, overrides={"bn_eps": 1e-3}).config.bn_eps == 1e-3
