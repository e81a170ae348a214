"""Each peer, started as `bench` starts it, against torchvision."""

import dataclasses
import importlib.util
from pathlib import Path

import numpy as np
import pytest
import torch
from torchvision.models.detection.roi_heads import paste_masks_in_image

from tvm_mrcnn import agreement, reference
from tvm_mrcnn.benchmarks import peers
from tvm_mrcnn.benchmarks.peers import cache
from tvm_mrcnn.benchmarks.peers.paste import paste
from tvm_mrcnn.benchmarks.peers.source import Source
from tvm_mrcnn.benchmarks.process import call_once


@pytest.fixture(scope="module")
def source(manifest):
    return Source(manifest, None)


@pytest.mark.parametrize(
    "name", ["torchvision", "onnxruntime", "openvino", pytest.param("torch.compile", marks=pytest.mark.full)]
)
@pytest.mark.slow
def test_a_peer_gives_torchvisions_answers(source, tiny, picture, name):
    peer = peers.PEERS[name]
    if not importlib.util.find_spec(peer.package):
        pytest.skip(f"{name} is not installed")
    model = source.onnx_file(picture) if peer.exported else source.state_file()
    with peers.start(peer, model, picture, 1, 0.5, avx2=False) as remote:
        for pixels in (picture, picture[::-1].copy()):  # the second shows that the trace kept no value
            report = agreement.compare(remote.call("detect", pixels), reference.detect(tiny(), pixels))
            assert report.ok and report.expected == 8, report
        assert ("libtorch" in Path(f"/proc/{remote.pid}/maps").read_text()) != peer.exported


def test_the_sources_answers_keep_their_masks(source, tiny, picture):
    found, expected = source.answers(picture), reference.detect(tiny(), picture)
    assert expected.mask.any() and agreement.compare(found, expected).mask_iou == 1


def test_the_cache_follows_the_weights_and_the_settings(source, manifest, checkpoint, tiny, tmp_path):
    (tmp_path / "copy.pth").write_bytes(checkpoint.read_bytes())
    assert Source(manifest, str(tmp_path / "copy.pth")).state_file() == source.state_file()
    torch.save(tiny(seed=1).state_dict(), tmp_path / "copy.pth")
    assert Source(manifest, str(tmp_path / "copy.pth")).state_file() != source.state_file()
    other = dataclasses.replace(manifest, config=manifest.config | {"min_size": 64})
    assert Source(other, None).state_file() != source.state_file()


def test_a_failed_export_leaves_nothing_in_the_cache(tmp_path):
    def fail(path):
        path.write_text("half")
        raise RuntimeError

    with pytest.raises(RuntimeError):
        cache.cached(tmp_path / "model.onnx", fail)
    assert not list(tmp_path.iterdir())


@pytest.mark.skipif(torch.backends.cpu.get_cpu_capability() != "AVX512", reason="hardware: there is nothing to cap")
def test_the_cap_reaches_pytorch():
    assert call_once("torch.backends.cpu:get_cpu_capability", environment=peers.environment(1, avx2=True)) == "AVX2"


def test_the_hosts_paste_is_torchvisions():
    generator = np.random.default_rng(0)
    corners = np.sort(generator.uniform(0, 1, (40, 2, 2)), axis=1).reshape(40, 4) * [90, 70, 90, 70]
    boxes = np.float32([*corners, [0, 0, 90, 70], [5.2, 5.2, 5.3, 5.3], [89.5, 69.5, 90, 70], [90, 70, 90, 70]])
    maps = generator.uniform(0, 1, (len(boxes), 28, 28)).astype(np.float32)
    expected = paste_masks_in_image(torch.tensor(maps)[:, None], torch.tensor(boxes), (70, 90))[:, 0].numpy()
    for (x, y, mask), probability in zip(paste(boxes, maps, 70, 90, 0.5), expected, strict=True):
        whole = np.zeros((70, 90), bool)
        whole[y : y + mask.shape[0], x : x + mask.shape[1]] = mask
        assert (np.abs(probability - 0.5)[whole != (probability > 0.5)] < 1e-5).all()
