import dataclasses
import json
import os
import signal
import subprocess
import sys
import time

import pytest

from tvm_mrcnn import Module, agreement, compile_model, targets, tune
from tvm_mrcnn.artifact import Manifest
from tvm_mrcnn.compiler import build, logs
from tvm_mrcnn.errors import Error
from tvm_mrcnn.quantization import reduction
from tvm_mrcnn.schedules.llvm.winograd import WinogradKnobs
from tvm_mrcnn.system import cuda_driver
from tvm_mrcnn.tuning import rounds
from tvm_mrcnn.tuning.planner import record_of
from tvm_mrcnn.tuning.tasks import model_tasks

CONV = ["--op", "conv2d", "--shape", "1,16,9,11"]


def distinct(records):
    return len({json.dumps(record["knobs"]) for record in records})


@pytest.mark.parametrize("stop", [signal.SIGINT, pytest.param(signal.SIGKILL, marks=pytest.mark.full)])
@pytest.mark.slow
def test_a_stopped_run_resumes_and_keeps_its_budget(tmp_path, logged, capsys, stop):
    folder, arguments = tmp_path / "logs", [*CONV, "--tuning-logs", str(tmp_path / "logs")]
    command, environment = [sys.executable, "-m", "tvm_mrcnn.tune", *arguments], {**os.environ, "TMPDIR": str(tmp_path)}
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, env=environment) as run:
        while run.poll() is None and sum(path.read_text().count("\n") for path in folder.rglob("*.jsonl")) < 2:
            time.sleep(0.05)
        run.send_signal(stop)
        table, errors = run.communicate()
    assert run.returncode == (130 if stop == signal.SIGINT else -stop) and "Traceback" not in errors
    assert stop == signal.SIGKILL or "tuned ms" in table
    before = logged(folder)
    assert before[0]["knobs"] == before[0]["default"] and before[0]["default_seconds"] > 0

    assert tune.main([*arguments, "--trials", "2", "--plot", str(tmp_path / "plot.svg")]) == 0
    after = logged(folder)
    assert distinct(after) == len(after) == len(before) + 2
    assert not any(record["error"] for record in after)
    assert f"in {len(after) - 1} trials" in capsys.readouterr().out
    assert "<svg" in (tmp_path / "plot.svg").read_text()


@pytest.mark.parametrize(
    "name",
    ["deform_roi_pool", *(pytest.param(n, marks=pytest.mark.full) for n in ("roi_align", "modulated_deform_conv2d"))],
)
@pytest.mark.slow
def test_the_custom_operators_are_tuned(tmp_path, logged, name):
    settings = ["--set", "rois=9"] if "roi" in name else []
    tune.main(["--op", name, "--shape", "2,32,9,11", *settings, "--trials", "2", "--tuning-logs", str(tmp_path)])
    assert [record["ratio"] > 0 for record in logged(tmp_path)] == [True] * 3


@pytest.mark.slow
def test_a_round_is_measured_without_the_compiler_and_imported_once(tmp_path, logged):
    where, round_ = ["--tuning-logs", str(tmp_path / "logs")], tmp_path / "round"
    tune.main([*CONV, *where, "--trials", "3", "--export", str(round_)])
    assert sum(path.stat().st_size for path in round_.rglob("*")) < rounds.MOST_BYTES

    # A Python that has the two packages and nothing else, on a machine with no programs.
    (packages := tmp_path / "packages").mkdir()
    home = os.path.dirname(os.path.dirname(sys.modules["numpy"].__file__))  # noqa: PTH120
    for entry in os.scandir(home):
        if entry.name.startswith(("numpy", "tvm_ffi", "apache_tvm_ffi", "typing_extensions")):
            (packages / entry.name).symlink_to(entry.path)
    command = [sys.executable, "-S", round_ / "measure.py", "--out", tmp_path / "out"]
    environment = {"PYTHONPATH": str(packages), "PATH": "", "TVM_NUM_THREADS": "1"}
    subprocess.run(command, env=environment, cwd=tmp_path, check=True)
    results = tmp_path / "out" / "results.jsonl"
    results.write_bytes(results.read_bytes()[:-40])
    subprocess.run(command, env=environment, cwd=tmp_path, check=True)

    for _ in range(2):
        tune.main([*CONV, *where, "--import", str(tmp_path / "out")])
    records = logged(tmp_path / "logs")
    assert distinct(records) == len(records) == 4 and all(record["ratio"] > 0 for record in records)

    tune.main([*CONV, *where, "--trials", "2", "--export", str(tmp_path / "second")])
    (job,) = json.loads((tmp_path / "second" / "round.json").read_text())["jobs"]
    assert distinct([*records, *job["records"].values()]) == 6


def test_compile_uses_logs_and_gives_the_same_answers(tmp_path, target, tiny_checkpoint, tiny_artifact):
    import tiny_models

    spec = build.load_spec(tiny_checkpoint, None, *tiny_models.SIZES.values(), None, None)
    tasks = {task.name: task for task in model_tasks(spec, target, "fp32")}
    writer, knobs = logs.Writer(tmp_path / "logs", logs.hardware_name(target)), WinogradKnobs(6, 5, 1, 3, shared=True)
    stale = dataclasses.replace(knobs, patch=3)
    for name, chosen in [("rpn.conv0", knobs), ("fpn.output0", knobs), ("mask.conv0", knobs), ("fpn.output1", stale)]:
        writer.append(record_of(tasks[name], chosen, target, "a CPU", 1, ratio=0.9, confirmed=True))
    with pytest.warns(UserWarning, match="no longer fit"):
        out = compile_model(tiny_checkpoint, out=tmp_path / "out", tuning_logs=tmp_path / "logs", **tiny_models.SIZES)
    manifest = Manifest.read(out)
    assert manifest.tuned_kernels == len({c["kernel"] for c in manifest.calls if "winograd6" in c["kernel"]}) == 3
    picture = tiny_models.picture(70, 131)
    report = agreement.compare(Module.load(out)(picture), Module.load(tiny_artifact)(picture))
    assert report.ok and report.expected > 0, report


@pytest.mark.shared
def test_int8_kernels_are_tuned_without_photos(tiny_checkpoint, tmp_path, logged):
    if "int8" not in reduction.precisions(targets.resolve("llvm")):
        pytest.skip("hardware: this CPU cannot speed up int8")
    model = ["--weights", str(tiny_checkpoint), "--min-size", "96", "--precision", "int8"]
    kernels = ["--kernel", "stage1.0.conv3", "--kernel", "fpn.output0"]
    assert tune.main([*model, *kernels, "--trials", "8", "--tuning-logs", str(tmp_path)]) == 0
    records = logged(tmp_path)
    assert {record["op"]["coding"]["output"] for record in records} == {"uint8", "int8"}
    assert len(records) == 10 and not any(record["error"] for record in records)


@pytest.mark.shared
def test_int16_kernels_are_tuned(tmp_path, logged):
    if "int16" not in reduction.precisions(targets.resolve("llvm")):
        pytest.skip("hardware: this CPU cannot speed up int16")
    operator = ["--op", "conv2d", "--shape", "1,64,20,20", "--set", "after_relu=true", "--precision", "int16"]
    assert tune.main([*operator, "--trials", "4", "--tuning-logs", str(tmp_path)]) == 0
    records = logged(tmp_path)
    assert len(records) == 5 and all(record["knobs"]["int16"] and not record["error"] for record in records)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--tuning-logs", "file/logs"], "Cannot write logs"),
        (["--export", "."], "left alone"),
        (["--export", "file/round"], "Cannot write"),
        (["--import", "."], "holds no results"),
        ([*CONV, "--precision", "int8"], "Leave out --op"),
        (["--plot", "plot.docx"], "--plot takes"),
        (["--op", "roi_aling"], "Did you mean roi_align"),
        (["--op", "conv2d", "--shape", "1,2,3"], "N,C,H,W"),
        ([*CONV, "--set", "kernel=0"], "positive whole number"),
        ([*CONV, "--set", "groups=3"], "must divide"),
        (["--kernel", "mask.conv9"], "Did you mean mask.conv0"),
    ],
)
def test_bad_requests(tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").touch()
    with pytest.raises(Error, match=message):
        tune.main(["--tuning-logs", "logs", *arguments])


def test_a_cuda_run_needs_a_gpu(tmp_path):
    try:
        cuda_driver.gpus()
    except Error:
        with pytest.raises(Error, match=r"no GPU to measure on.*--export"):
            tune.main([*CONV, "--target", "cuda", "--tuning-logs", str(tmp_path)])
    else:
        pytest.skip("hardware: this machine has a GPU")
