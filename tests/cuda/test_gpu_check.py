"""scripts/gpu_check.py on the stand-in, with torchvision on the CPU. The times that it prints mean nothing here."""

import importlib
import json
import runpy
import sys
from pathlib import Path
from unittest import mock

import pytest
from cuda_standin import HERE

from tvm_mrcnn.compiler import recording
from tvm_mrcnn.errors import InputError

SCRIPT = Path(__file__).resolve().parents[2] / "scripts" / "gpu_check.py"
# In place of a job's interpreter. Its arguments are the script, "job", the kit, the job's name and the file for rows.
SCRIPTED = """
import json, os, sys, time
name, rows = sys.argv[4:6]
print(json.dumps({"name": name, "text": " ".join(sys.argv[6:]), "ok": True}), file=open(rows, "w"), flush=True)
if name == "r50-fp16":
    print("error: CUDA_ERROR_ILLEGAL_ADDRESS in conv3x3_64_64", flush=True)
    os._exit(134)
time.sleep(60 * (name == "cudnn"))
"""
ON_STANDIN = (
    f"import sys; sys.path[:0] = [{str(HERE)!r}]; import jobs; sys.exit(jobs.script(sys.argv[1], sys.argv[2:])[0])"
)


@pytest.fixture
def main(monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    return runpy.run_path(SCRIPT)["main"]


def results(main, kit, interpreter, *options):
    with mock.patch.object(importlib.import_module("gpu_kit.running"), "PYTHON", [sys.executable, *interpreter]):
        status = main(["run", str(kit), "--out", str(kit.parent / "out"), *options])
    return status, json.loads((kit.parent / "out" / "results.json").read_text())["rows"]


@pytest.fixture
def empty_kit(tmp_path):
    (kit := tmp_path / "kit").mkdir()
    (kit / "kit.json").write_text("{}")
    return kit


def test_a_fault_costs_only_its_own_job(main, empty_kit):
    status, (before, fault, after) = results(main, empty_kit, ["-c", SCRIPTED], "--only=r50-fp16", "--only=demo-fp16")
    assert status == 1 and before["ok"] and after["ok"] and after["job"] == "demo-fp16"
    assert not fault["ok"] and "ILLEGAL_ADDRESS in conv3x3_64_64" in fault["text"]


def test_a_peer_that_hangs_is_stopped_and_misses_no_target(main, empty_kit):
    status, rows = results(main, empty_kit, ["-c", SCRIPTED], "--only=cudnn", "--job-minutes=0.01")
    assert status == 0 and rows[-1]["text"].startswith("stopped after")


def test_a_job_without_time_or_without_a_name(main, empty_kit):
    status, (row,) = results(main, empty_kit, ["-c", SCRIPTED], "--only=operators", "--minutes=0")
    assert status == 1 and "no time" in row["text"]
    with pytest.raises(InputError, match=r"no job 'r51'.*r50-fp16"):
        main(["run", str(empty_kit), "--only=r51"])


def test_the_sanitizer_wraps_an_untimed_job(main, empty_kit, tmp_path, monkeypatch):
    (tool := tmp_path / "compute-sanitizer").write_text('#!/bin/sh\necho "$@"; echo "Invalid __global__ read"; exit 1')
    tool.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    status, (row,) = results(main, empty_kit, [], "--only=sanitizer:operators")
    assert status == 1 and row["text"].endswith("--untimed | Invalid __global__ read")


def test_a_time_without_detections_meets_no_target(main):
    speed = importlib.import_module("gpu_kit.bench").speed
    verdicts = [speed("", "", count, fast).get("ok") for count in (0, 3) for fast in (None, False, True)]
    assert verdicts == [False, False, False, None, False, True]


@pytest.mark.full
def test_a_small_kit(driver, nvcc, main, tmp_path, monkeypatch):
    kit, standin = tmp_path / "kit", driver.beside_torch
    with standin.twins(real=False), mock.patch.object(recording, "add_record", lambda folder, manifest, *_: manifest):
        assert main(["build", str(kit), "--target", "cuda:sm_86", "--trials", "1", "--small"]) == 0
    assert not [*kit.rglob("weights.bin")] and json.loads((kit / "round" / "round.json").read_text())["jobs"]
    for name, value in {**standin.environment, "STANDIN_GPUS": "86", "TORCHDYNAMO_DISABLE": "1"}.items():
        monkeypatch.setenv(name, value)
    jobs = [f"--only={name}" for name in importlib.import_module("gpu_kit.running").JOBS]
    options = ["--torch-device=cpu", "--seconds=0", "--job-minutes=20"]
    status, rows = results(main, kit, ["-c", ON_STANDIN], *options, *jobs)
    assert not [row for row in rows if row["text"].startswith("exit status")]
    judged = {row["name"]: row["ok"] for row in rows if "ok" in row}
    assert [ok for name, ok in judged.items() if name.endswith("answers")] == [True] * 9
    assert all(row["detections"] for row in rows if "detections" in row)
    assert status == 1 and not judged["r50 fp16 speed"]  # an emulated GPU is slower than any CPU
