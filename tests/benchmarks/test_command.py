"""`bench` on a compiled model."""

import json
import re
import shutil

import pytest
import torch
from PIL import Image

from tvm_mrcnn import Error, Module, bench


@pytest.fixture(scope="module")
def artifact(checkpoint, settings, tmp_path_factory):
    from tvm_mrcnn import compile_model

    out = tmp_path_factory.mktemp("artifact") / "model"
    compile_model(checkpoint, out=out, settings=settings)
    return out


@pytest.fixture
def run(artifact, picture, tmp_path):
    Image.fromarray(picture).save(tmp_path / "picture.png")

    def status_and_results(*options):
        common = [artifact, tmp_path / "picture.png", "--threads", 1, "--runs", 2, "--json", tmp_path / "out.json"]
        status = bench.main([str(argument) for argument in (*common, *options)])
        return status, json.loads((tmp_path / "out.json").read_text())

    return status_and_results


def test_beside_a_peer(run, artifact, picture, capsys):
    pytest.importorskip("onnxruntime")
    status, results = run("--peer", "onnxruntime")
    ours, peer = results["runtimes"]
    assert status == 0 and ours["same_answers"] and peer["same_answers"]
    assert ours["detections"] == len(Module.load(artifact, threads=1)(picture)) == 8
    assert len(ours["seconds"]) == len(peer["seconds"]) == 2
    assert results["speedup"] == {"peer": "onnxruntime", "ratio": peer["median"] / ours["median"]}
    profile, calls = results["profile"], json.loads((artifact / "manifest.json").read_text())["calls"]
    assert [call["kernel"] for call in profile["calls"]] == [call["kernel"] for call in calls]
    assert sum(stage["share"] for stage in profile["stages"]) == pytest.approx(1)
    assert profile["fma_peak_gflops"] > 0
    assert "x the speed of the fastest peer, onnxruntime" in capsys.readouterr().out


@pytest.mark.full
def test_other_answers_fail_and_earn_no_ratio(run, tiny, tmp_path, capsys):
    torch.save(tiny(seed=1).state_dict(), tmp_path / "other.pth")
    status, results = run("--peer", "torchvision", "--weights", tmp_path / "other.pth")
    assert status == 1 and results["speedup"] is None
    assert "tvm_mrcnn against torchvision: DIFFERENT" in capsys.readouterr().out


@pytest.mark.full
def test_peers_that_cannot_run_leave_our_figures(run, capsys):
    status, results = run("--peers", "--weights", "moved.pth")
    assert status == 0 and results["runtimes"][0]["median"] > 0
    assert len(re.findall("cannot run: The checkpoint moved.pth does not exist", capsys.readouterr().out)) == 4


def test_scaling(run, artifact, picture, tmp_path):
    status, results = run("--scaling", "--sizes", 6, "--beside", shutil.copytree(artifact, tmp_path / "copy"))
    sizes, pixels = results["scaling"]["sizes"], results["scaling"]["pixels"]
    assert status == 0 and len({(row["height"], row["width"]) for row in sizes}) == 6
    assert sum(row["repeat_seconds"] is not None for row in sizes) == 2
    assert [row["picture_pixels"] / picture[..., 0].size for row in pixels] == pytest.approx([1, 3, 10, 1], rel=0.01)
    assert [row["working_pixels"] for row in pixels] == pytest.approx([96 * 140] * 4, rel=0.01)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["{artifact}/absent"], "is not a folder"),
        (["{artifact}", "{artifact}/manifest.json"], "not an image"),
        (["{artifact}", "--json", "{artifact}/manifest.json"], "would overwrite"),
        (["{artifact}", "--scaling", "--peers"], "one after the other"),
        (["{artifact}", "--avx2"], "Add --peers"),
    ],
)
def test_bad_input(artifact, options, message):
    with pytest.raises(Error, match=message):
        bench.main([option.format(artifact=artifact) for option in options])
