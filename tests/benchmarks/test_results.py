"""From timings to figures, text and the chart."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tvm_mrcnn.benchmarks import context, kernels, race, report, scaling
from tvm_mrcnn.benchmarks.timing import summary
from tvm_mrcnn.runtime.engine import CallTime
from tvm_mrcnn.system import host

CALLS = [
    {"kernel": "resize", "layer": "input", "stage": "prepare", "flops_per_row": 0},
    {"kernel": "conv", "layer": "a", "stage": "backbone", "flops_per_row": 1e9},
    {"kernel": "conv", "layer": "b", "stage": "heads", "flops_per_row": 1e9},
]
PROFILES = [[CallTime(0.1, 1), CallTime(middle, 10), CallTime(0.1, 2)] for middle in (9.0, 0.2, 0.1)]


def row(name, median, **more):
    figures = {"peak_bytes": 2e8, "running_peak_bytes": 1e8, "detections": 3, "version": "1", "same_answers": True}
    return {"name": name, **summary([median * 0.9, median, median * 2]), **figures, **more}


def results(rows, peak=80):
    return {
        "cpu": "a CPU",
        "artifact": {"path": "model", "target": "llvm", "precision": "fp32", "min_size": 800, "max_size": 1333},
        "picture": {"path": "a.jpg", "width": 4, "height": 3},
        **{"threads": 2, "warmup": 2, "runs": 3, "peers_capped_to_avx2": False},
        **{"runtimes": rows, "speedup": race.speedup(rows), "profile": kernels.tabulate(CALLS, PROFILES, peak)},
    }


ROWS = [
    row("tvm_mrcnn", 1.0),
    row("slow", 5.0),
    row("fast", 2.0),
    row("wrong", 0.1, same_answers=False, agreement="DIFFERENT answers"),
    row("wide", 0.2, uncapped=True),
    {"name": "broken", "error": "no such operator"},
]


def test_the_ratio_is_against_the_fastest_peer_that_counts():
    assert race.speedup(ROWS) == {"peer": "fast", "ratio": 2.0}
    assert race.speedup([ROWS[0], *ROWS[3:]]) is None
    assert race.speedup([row("tvm_mrcnn", 1.0, same_answers=False), ROWS[1]]) is None


def test_kernels_sum_the_medians_of_their_calls():
    table = kernels.tabulate(CALLS, PROFILES, 80)
    conv, resize = table["kernels"]
    assert (conv["name"], conv["layers"], conv["calls"]) == ("conv", ["a", "b"], 2)
    assert [conv[key] for key in ("seconds", "share", "gflops", "of_peak")] == pytest.approx([0.3, 0.75, 40, 0.5])
    assert resize["gflops"] is resize["of_peak"] is None
    assert [(s["name"], s["seconds"]) for s in table["stages"]] == [("prepare", 0.1), ("backbone", 0.2), ("heads", 0.1)]


def test_the_text_accounts_for_every_runtime():
    text = report.text(results(ROWS), kernels=1)
    for part in (
        "2.00x the speed of the fastest peer, fast.",
        "broken cannot run: no such operator",
        "wrong against torchvision: DIFFERENT answers",
        "wide has no setting that holds it to AVX2",
        "1 more kernels take 100.0 ms",
        "of peak",
    ):
        assert part in text
    assert "of peak" not in report.text(results(ROWS, peak=None), kernels=1)


@pytest.mark.parametrize(
    ("machine", "artifact", "asked", "capped"),
    [
        (["avx512f"], ["avx2"], False, True),
        (["avx512f"], ["avx512f"], False, False),
        (["avx512f"], ["avx512f"], True, True),
        (["avx2"], ["avx2"], True, False),
    ],
)
def test_when_peers_are_capped(manifest, monkeypatch, machine, artifact, asked, capped):
    monkeypatch.setattr(host, "cpu_features", lambda: set(machine))
    monkeypatch.setitem(manifest.target, "cpu_features", artifact)
    assert context.needs_avx2_cap(manifest, asked) is capped


@pytest.mark.parametrize("shape", [(480, 640), (1, 1)])
def test_sizes_never_repeat(shape):
    sizes = scaling.different_sizes(*shape, 200)
    assert len(set(sizes)) == 200 and min(map(min, sizes)) >= 1


def test_the_chart(tmp_path):
    pytest.importorskip("matplotlib")
    (tmp_path / "a.json").write_text(json.dumps(results(ROWS)))
    script = Path(__file__).parents[2] / "scripts" / "bench_chart.py"
    subprocess.run([sys.executable, script, "a.json", "a.json", "-o", "chart.svg"], cwd=tmp_path, check=True)
    chart = (tmp_path / "chart.svg").read_text()
    assert "2,000 ms" in chart and "wrong (other answers)" in chart and "broken" not in chart
