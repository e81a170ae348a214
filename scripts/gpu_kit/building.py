"""Building the kit: artifacts without their weights, three operators' kernels, a tuning round and TVM's runtime."""

import dataclasses
import json
import lzma
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np
import tvm

from gpu_kit import bench, models
from tvm_mrcnn import artifact, checkpoints, schedules, targets
from tvm_mrcnn.compiler import export, logs
from tvm_mrcnn.compiler.build import build_artifact
from tvm_mrcnn.compiler.dispatch import Dispatcher
from tvm_mrcnn.errors import Error, InputError
from tvm_mrcnn.model import detector
from tvm_mrcnn.ops.conv import Conv
from tvm_mrcnn.ops.deform_sampling import Deformation
from tvm_mrcnn.ops.roi_pool import RoiPool
from tvm_mrcnn.ops.window import Window
from tvm_mrcnn.runtime import libraries
from tvm_mrcnn.spec import ModelSpec
from tvm_mrcnn.tuning import rounds
from tvm_mrcnn.tuning.history import History
from tvm_mrcnn.tuning.run import Budget
from tvm_mrcnn.tuning.tasks import model_tasks

_SMALL = {
    "demo": {"min_size": 96, "max_size": 128, "rpn_post_nms_top_n": 20, "max_detections": 2},
    "r50": {"min_size": 32, "max_size": 48, "rpn_post_nms_top_n": 8, "max_detections": 2},
}
_MOST_MEBIBYTES = 60  # of what travels to the GPU
_DIGIT_BITS = 10  # float16 holds whole numbers of so many bits exactly


def build(kit: Path, target_name: str, cpu_name: str, python: str, trials: int, small: bool) -> None:
    target, cpu = targets.resolve(target_name), targets.resolve(cpu_name)
    settings: dict[str, dict[str, int]] = _SMALL if small else {"demo": {}, "r50": {}}
    scales: dict[str, float] = {}
    if target.device != "cuda":
        raise InputError(f"The kit is for a GPU, and {target_name} is none. Give a target such as cuda:sm_90.")
    if cpu.device != "cpu":
        raise InputError(f"{cpu_name} is no CPU. Give --cpu-target one such as x86-64-v3.")
    if kit.exists():
        raise InputError(f"{kit} exists. Remove it, or name a new folder.")
    kit.mkdir(parents=True)
    _copy_runtime(kit, python)
    specs = {
        "demo": checkpoints.load("demo", overrides=settings["demo"]),
        "r50": models.r50(settings["r50"], scales, small)[1],
    }
    for name, spec in specs.items():
        for precision in models.PRECISIONS:
            _say(f"Building {name} at {precision}")
            folder = kit / f"{name}-{precision}"
            manifest = build_artifact(spec, target, precision, folder)
            models.write_recipe(folder, _sources(spec, Dispatcher(target, precision)))
            models.write_weights(folder, spec, manifest, folder / artifact.WEIGHTS)  # which checks the recipe
            (folder / artifact.WEIGHTS).unlink()
    _say(f"Building r50 for {cpu_name}")
    _for_cpu(kit / bench.CPU_ARTIFACT, models.r50(settings["r50"], {}, small, periodic=True)[1], cpu)
    if trials:
        history = History(model_tasks(specs["r50"], target, "fp16"), target, [], _say)
        rounds.export_round(kit / bench.ROUND, target, history, Budget(trials=trials), "xgboost", 0, _say)
    content = {"small": small, "settings": settings, "scales": scales, "operators": _operators(kit, target, small)}
    (kit / bench.CONTENT).write_text(json.dumps(content, indent=1))
    own, repository = _mebibytes(kit.rglob("*")), _mebibytes(_repository_files())
    if own + repository > _MOST_MEBIBYTES:
        raise Error(
            f"{kit} has {own:.1f} MiB and the repository {repository:.1f}, over {_MOST_MEBIBYTES} together. "
            "Build it for one architecture, or with fewer --trials."
        )
    _say(f"Built {kit}: {own:.1f} MiB, beside the repository's {repository:.1f}")


def _say(text: str) -> None:
    print(text, flush=True)


def _mebibytes(paths: Iterable[Path]) -> float:
    return sum(path.stat().st_size for path in paths if path.is_file()) / 2**20


def _repository_files() -> list[Path]:
    root = Path(__file__).resolve().parents[2]
    names = subprocess.run(["git", "ls-files", "-z"], cwd=root, check=True, capture_output=True, text=True).stdout
    return [root / name for name in names.split("\0")]


def _for_cpu(folder: Path, spec: ModelSpec, target: targets.Target) -> None:
    """Winograd's weights are sums of the plain ones, which no recipe gives. So these travel, compressed."""
    build_artifact(spec, target, "fp32", folder, records=logs.load(target, None, _say))
    with (folder / artifact.WEIGHTS).open("rb") as plain, lzma.open(folder / bench.PACKED, "wb", preset=2) as packed:
        shutil.copyfileobj(plain, packed)
    (folder / artifact.WEIGHTS).unlink()


def _sources(spec: ModelSpec, kernels: Dispatcher) -> list[np.ndarray]:
    """Where each packed value comes from, found by packing the digits of the values' own places."""
    places, first = {}, 1
    for key, array in sorted(spec.weights.items()):
        places[key], first = (
            np.arange(first, first + array.size, dtype=np.int32).reshape(array.shape),
            first + array.size,
        )
    passes = []
    for shift in range(0, first.bit_length(), _DIGIT_BITS):
        digits = {key: (place >> shift & (1 << _DIGIT_BITS) - 1).astype(np.float32) for key, place in places.items()}
        packed = detector.build(dataclasses.replace(spec, weights=digits), kernels).weights
        passes.append([array.astype(np.int32) << shift for _, array in packed])
    return [sum(parts[1:], parts[0]) for parts in zip(*passes, strict=True)]


def _operators(kit: Path, target: targets.Target, small: bool) -> list[dict[str, Any]]:
    """At the shapes that they have in R50-FPN at 800 x 1088."""
    shrink, kernels, cases, module = 8 if small else 1, Dispatcher(target), [], tvm.IRModule()
    for name, gamma in (("roi_align", None), ("deform_roi_pool", 0.1)):
        op, count = RoiPool(256 // shrink, (7, 7), (0.25,), 2, gamma=gamma), 1000 // shrink**2
        module[name] = kernels.kernel(op, count * op.bins).func.with_attr("global_symbol", name)
        cases.append({"name": name, "shape": [op.channels, 200 // shrink, 272 // shrink], "rois": count})
    for shape in ([128, 100, 136], [256, 50, 68], [512, 25, 34]):
        channels, height, width = shape = [side // shrink for side in shape]
        name, conv = f"dcn_{channels}", Conv(channels, channels, Window.square(3), deformation=Deformation(1, "factor"))
        module[name] = func = kernels.kernel(conv, height * width).func.with_attr("global_symbol", name)
        cases.append({"name": name, "shape": shape, "panel": int(func.params[2].shape[-1])})
    with schedules.lowering_for(target) as pipeline:
        export.write_library(tvm.tirx.build(module, target.tvm, pipeline), kit / "operators.so", target)
    return cases


def _copy_runtime(kit: Path, python: str) -> None:
    home, version = libraries.runtime_home()
    (kit / "lib").mkdir()
    (kit / "lib" / "VERSION").write_text(version)
    for name in ("libtvm_runtime.so", "libtvm_runtime_cuda.so", "../LICENSE", "../NOTICE"):
        shutil.copy(home / name, kit / "lib")
    with tempfile.TemporaryDirectory() as folder:
        wanted = f"apache-tvm-ffi=={metadata.version('apache-tvm-ffi')}"
        options = ["--no-deps", "--only-binary", ":all:", "--python-version", python, "-d", folder]
        done = subprocess.run(
            [sys.executable, "-m", "pip", "download", *options, wanted], capture_output=True, text=True
        )
        if done.returncode:
            raise Error(f"pip cannot download {wanted} for Python {python}: {done.stderr.strip()[-300:]}")
        shutil.copy(next(Path(folder).glob("*.whl")), kit)
