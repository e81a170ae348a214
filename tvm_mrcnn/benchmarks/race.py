"""Times an artifact and its peers on one picture, in turns."""

import contextlib
import importlib.util
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from tvm_mrcnn import agreement
from tvm_mrcnn.artifact import Manifest
from tvm_mrcnn.benchmarks import kernels, ours, peers
from tvm_mrcnn.benchmarks.peers import quantising
from tvm_mrcnn.benchmarks.process import Remote, RemoteError
from tvm_mrcnn.benchmarks.timing import summary
from tvm_mrcnn.system import optional

Progress = Callable[[str], None]
Row = dict[str, Any]  # a runtime's entry in the results


@dataclass(frozen=True)
class Plan:
    artifact: Path
    threads: int
    runs: int
    warmup: int
    peers: Sequence[str] = ()
    weights: str | None = None  # in place of the manifest's
    avx2: bool = False  # the peers are held to it


@dataclass
class _Entrant:
    row: Row
    remote: Remote | None = None  # None once it has failed
    seconds: list[float] = field(default_factory=list)


def run(plan: Plan, manifest: Manifest, picture: np.ndarray, progress: Progress) -> dict[str, Any]:
    with contextlib.ExitStack() as processes:
        artifact = processes.enter_context(ours.start(plan.artifact, plan.threads))
        entrants = [_Entrant({"name": ours.NAME}, artifact), *(_Entrant({"name": name}) for name in plan.peers)]
        expected = _start_peers(entrants[1:], plan, manifest, picture, processes, progress) if plan.peers else None
        for entrant in entrants:
            precision = entrant.row.setdefault(
                "precision", manifest.precision if entrant.remote is artifact else "fp32"
            )
            _warm_up(entrant, picture, expected, precision, plan.warmup, progress)
        for round_ in range(plan.runs):
            progress(f"round {round_ + 1} of {plan.runs}")
            first = round_ % len(entrants)
            for entrant in entrants[first:] + entrants[:first]:
                _time(entrant, picture)
        rows = [_finished(entrant) for entrant in entrants]
        progress("timing each kernel")
        profile = kernels.measure(artifact, manifest, picture, plan.threads, min(plan.runs, 5))
    return {"runtimes": rows, "speedup": speedup(rows), "profile": profile}


def speedup(rows: Sequence[Row]) -> dict[str, Any] | None:
    """Against the fastest of the peers that gave the same answers on equal terms. Wrong answers earn none.

    A peer at a reduced precision counts whatever its answers: one picture says little of those.
    """
    timed = [row for row in rows[1:] if "median" in row and not row.get("uncapped")]
    rivals = [row for row in timed if row["same_answers"] or row.get("precision", "fp32") != "fp32"]
    if not rivals or not rows[0]["same_answers"]:
        return None
    fastest = min(rivals, key=lambda row: row["median"])
    return {"peer": fastest["name"], "ratio": fastest["median"] / rows[0]["median"]}


@contextlib.contextmanager
def _excusing(*entrants: _Entrant) -> Iterator[None]:
    """A peer's failure becomes its result. Ours ends the benchmark."""
    try:
        yield
    except RemoteError as error:
        for entrant in entrants:
            if entrant.row["name"] == ours.NAME:
                raise
            entrant.row.setdefault("error", str(error))
            entrant.remote = None


def _start_peers(
    entrants: list[_Entrant],
    plan: Plan,
    manifest: Manifest,
    picture: np.ndarray,
    processes: contextlib.ExitStack,
    progress: Progress,
) -> agreement.Answers | None:
    """Give each entrant its process or its reason, and return the right answers if torchvision can give them."""
    progress("running the source checkpoint in torchvision")
    variables = peers.environment(plan.threads, avx2=False)
    factory = f"{peers.__name__}.source:Source"
    with _excusing(*entrants), Remote(factory, manifest, plan.weights, environment=variables) as source:
        expected = source.call("answers", picture)
        for entrant in entrants:
            progress(f"preparing {entrant.row['name']}")
            with _excusing(entrant):
                peer = peers.PEERS[entrant.row["name"]]
                if importlib.util.find_spec(peer.package) is None:
                    raise RemoteError(f"{peer.package} is not installed. {optional.advice(peer.package)}")
                model = source.call("onnx_file", picture) if peer.exported else source.call("state_file")
                entrant.row["precision"] = precision = (
                    manifest.precision if manifest.precision in peer.precisions else "fp32"
                )
                photos = quantising.calibration_file(manifest, picture.shape) if precision == "int8" else None
                threshold = manifest.config["mask_threshold"]
                remote = peers.start(peer, model, picture, plan.threads, threshold, plan.avx2, precision, photos)
                entrant.remote = processes.enter_context(remote)
                entrant.row["uncapped"] = plan.avx2 and not peer.can_cap
        return expected
    return None


def _warm_up(
    entrant: _Entrant,
    picture: np.ndarray,
    expected: agreement.Answers | None,
    precision: str,
    runs: int,
    progress: Progress,
) -> None:
    if entrant.remote is None:
        return
    progress(f"warming up {entrant.row['name']}")
    with _excusing(entrant):
        found = entrant.remote.call("detect", picture)
        entrant.row |= {"version": entrant.remote.call("version"), "detections": len(found.xyxy)}
        if expected is not None:
            report = agreement.compare(found, expected, precision)
            entrant.row |= {"same_answers": report.ok, "agreement": str(report)}
        for _ in range(runs - 1):
            entrant.remote.call("seconds", picture)
        entrant.remote.call("end_warmup")


def _time(entrant: _Entrant, picture: np.ndarray) -> None:
    if entrant.remote is not None:
        with _excusing(entrant):
            entrant.seconds.append(entrant.remote.call("seconds", picture))


def _finished(entrant: _Entrant) -> Row:
    if entrant.remote is not None:
        with _excusing(entrant):
            entrant.row |= {**entrant.remote.call("peaks"), **summary(entrant.seconds), "seconds": entrant.seconds}
    return entrant.row
