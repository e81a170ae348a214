"""Where an artifact's time goes: by stage, by kernel and by call."""

import statistics
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tvm_mrcnn.artifact import Manifest
from tvm_mrcnn.benchmarks.process import Remote, RemoteError, call_once
from tvm_mrcnn.runtime.engine import CallTime


def measure(artifact: Remote, manifest: Manifest, picture: np.ndarray, threads: int, runs: int) -> dict[str, Any]:
    profiles = [artifact.call("profile", picture) for _ in range(runs)]
    return tabulate(manifest.calls, profiles, _fma_peak(manifest, threads))


def tabulate(
    calls: Sequence[Mapping[str, Any]], profiles: Sequence[Sequence[CallTime]], peak: float | None
) -> dict[str, Any]:
    """Each call's median time over `profiles`, and their sums. `peak` is in GFLOP/s."""
    timed = [
        {
            **{name: call[name] for name in ("kernel", "layer", "stage")},
            "seconds": statistics.median(time.seconds for time in times),
            "flops": call["flops_per_row"] * times[0].rows,
        }
        for call, *times in zip(calls, *profiles, strict=True)
    ]
    kernels = sorted(_totals(timed, "kernel", peak), key=lambda row: -row["seconds"])
    return {"fma_peak_gflops": peak, "stages": _totals(timed, "stage", peak), "kernels": kernels, "calls": timed}


def _totals(calls: list[dict[str, Any]], key: str, peak: float | None) -> list[dict[str, Any]]:
    whole, rows = sum(call["seconds"] for call in calls), []
    for name in dict.fromkeys(call[key] for call in calls):
        group = [call for call in calls if call[key] == name]
        seconds, flops = sum(call["seconds"] for call in group), sum(call["flops"] for call in group)
        gflops = flops / seconds / 1e9 if flops else None
        rows.append(
            {
                "name": name,
                "layers": list(dict.fromkeys(call["layer"] for call in group)),
                "calls": len(group),
                "seconds": seconds,
                "share": seconds / whole,
                "gflops": gflops,
                "of_peak": gflops / peak if gflops and peak else None,
            }
        )
    return rows


def _fma_peak(manifest: Manifest, threads: int) -> float | None:
    """None on a GPU, and where the compiler, which builds the measuring kernel, is not installed."""
    if manifest.target["device"] != "cpu":
        return None
    try:
        return call_once("tvm_mrcnn.compiler.peak:measure_fma_peak", manifest.target["name"], threads)
    except RemoteError:
        return None
