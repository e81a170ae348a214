"""Running the kit: a process for each job, since a fault ends a process's use of the GPU."""

import argparse
import fnmatch
import importlib
import importlib.util
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from gpu_kit.bench import CONTENT, ROUND, Bench, Row
from tvm_mrcnn.errors import InputError
from tvm_mrcnn.system import cuda_driver

PYTHON = [sys.executable]
_SCRIPT = Path(__file__).resolve().parents[1] / "gpu_check.py"
_SANITIZED = "sanitizer:"
# The most important first. Each is a module, a function of it that yields rows, and its arguments.
JOBS: dict[str, tuple[str, ...]] = {
    "machine": ("host", "about"),
    "r50-fp16": ("detectors", "answers_and_speed", "r50", "fp16"),
    "demo-fp16": ("detectors", "answers_and_speed", "demo", "fp16"),
    "r50-large": ("detectors", "large"),
    "r50-fp32": ("detectors", "answers_and_speed", "r50", "fp32"),
    "demo-fp32": ("detectors", "answers_and_speed", "demo", "fp32"),
    "operators": ("operators", "answers_and_speed"),
    "cudnn": ("peers", "layers"),
    "cpu": ("host", "scaling"),
    "torch-compile": ("peers", "compiled"),
    "tensorrt": ("peers", "tensorrt"),
}
_CHECKED = ("r50-fp16", "demo-fp16", "r50-fp32", "demo-fp32", "operators")
ORDER = [*[*JOBS][:-2], *(_SANITIZED + name for name in _CHECKED), "tuning", *[*JOBS][-2:]]


def run(args: argparse.Namespace) -> int:
    """1 if answers differ, a speed target is missed, or one of our jobs fails or finds no time."""
    if not (args.kit / CONTENT).is_file():
        raise InputError(f"{args.kit} is no kit. Make one with: gpu_check.py build")
    patterns, rows, deadline = args.only or ["*"], [], time.monotonic() + 60 * args.minutes
    if unknown := [pattern for pattern in patterns if not fnmatch.filter(ORDER, pattern)]:
        raise InputError(f"There is no job {unknown[0]!r}. The jobs are: {', '.join(ORDER)}.")
    args.out.mkdir(parents=True, exist_ok=True)
    results = args.json or args.out / "results.json"
    for wheel in args.kit.glob("*.whl"):  # it travels packed, at a third of the size
        shutil.unpack_archive(wheel, args.kit / "site", "zip")
    for name in (name for name in ORDER if any(fnmatch.fnmatch(name, pattern) for pattern in patterns)):
        for row in _rows(name, args, min(deadline - time.monotonic(), 60 * args.job_minutes)):
            rows.append({"job": name, **row})
            verdict = {True: "met", False: "MISSED", None: ""}[row.get("ok")]
            print(f"{verdict:7}{row['name']:30}{row['text']}", flush=True)
            (partial := results.with_suffix(".part")).write_text(json.dumps({"rows": rows}, indent=1))
            partial.replace(results)
    return int(not all(row.get("ok", True) for row in rows))


def job(name: str, bench: Bench, path: Path) -> None:
    """In the job's process. Each row is written at once, so that a later fault does not lose it."""
    module, function, *arguments = JOBS[name]
    with path.open("w", buffering=1) as file:
        for row in getattr(importlib.import_module(f"gpu_kit.{module}"), function)(bench, *arguments):
            file.write(json.dumps(row) + "\n")


def _rows(name: str, args: argparse.Namespace, seconds: float) -> Iterator[Row]:
    own, log = name.removeprefix(_SANITIZED), args.out / f"{name.replace(':', '-')}.log"
    missed = {} if JOBS.get(own, ("",))[0] == "peers" else {"ok": False}
    places = ["compute-sanitizer", *(str(root / "bin" / "compute-sanitizer") for root in cuda_driver.toolkit_roots())]
    sanitizer = next(filter(None, map(shutil.which, places)), "")
    if own != name and not sanitizer:
        yield {"name": name, "text": "not run: compute-sanitizer is not installed"}
        return
    if seconds <= 0:
        yield {"name": name, "text": "not run: no time was left", **missed}
        return
    if name == "tuning":
        yield _tuning(args, seconds, log)
        return
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "rows")).touch()
        command = [*PYTHON, str(_SCRIPT), "job", str(args.kit), own, str(path)]
        command += ["--torch-device", args.torch_device, "--seconds", str(args.seconds)]
        if own != name:
            # Our kernels' names end so. Libraries probe for features with calls that fail, which is no fault.
            options = ["--error-exitcode=1", "--kernel-name", r"regex=_kernel(_[0-9]+)?$", "--report-api-errors=no"]
            command = [sanitizer, *options, *command, "--untimed"]
        problem = _problem(command, seconds, log)
        rows = [json.loads(line) for line in path.read_text().splitlines(keepends=True) if line.endswith("\n")]
    if own == name:
        yield from rows
    if problem:
        yield {"name": name, "text": problem, **missed}
    elif own != name:
        yield {"name": name, "text": "no memory fault", "ok": all(row.get("ok", True) for row in rows)}


def _tuning(args: argparse.Namespace, seconds: float, log: Path) -> Row:
    if not (script := args.kit / ROUND / "measure.py").is_file():
        return {"name": "tuning", "text": "not run: the kit has no candidates"}
    command = [*PYTHON, str(script), "--minutes", str(0.8 * seconds / 60), "--out", str(args.out)]
    site = "" if importlib.util.find_spec("tvm_ffi") else str(args.kit.resolve() / "site")
    paths = [os.environ.get("PYTHONPATH", ""), site]
    if problem := _problem(command, seconds, log, PYTHONPATH=os.pathsep.join(filter(None, paths))):
        return {"name": "tuning", "text": problem, "ok": False}
    records = [json.loads(line) for line in (args.out / "results.jsonl").read_text().splitlines()]
    gains, failed = (sum(bool(record[key]) for record in records) for key in ("confirmed", "error"))
    text = f"{len(records)} records, {gains} confirmed gains, {failed} failed. Give {args.out} to `tune --import`"
    return {"name": "tuning", "text": text}


def _problem(command: list[str], seconds: float, log: Path, **environment: str) -> str:
    """How a command failed, with the end of its output; empty if it did not."""
    with log.open("w") as file:
        child = subprocess.Popen(
            command, stdout=file, stderr=file, env=os.environ | environment, start_new_session=True
        )
    try:
        ending = f"exit status {status}" if (status := child.wait(seconds)) else ""
    except subprocess.TimeoutExpired:
        ending = f"stopped after {seconds:.0f} s"
    finally:
        if child.poll() is None:
            os.killpg(child.pid, signal.SIGKILL)
            child.wait()
    return ending and f"{ending} (see {log}): {' | '.join(log.read_text(errors='replace').splitlines()[-3:])[-600:]}"
