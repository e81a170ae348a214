"""Tuning by post: exporting a round of built candidates, and importing its results."""

import dataclasses
import hashlib
import json
import lzma
import platform
import shutil
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tvm_mrcnn.compiler import export, logs
from tvm_mrcnn.errors import InputError
from tvm_mrcnn.runtime import libraries
from tvm_mrcnn.system.sources import PACKAGE, needed_by
from tvm_mrcnn.targets import Target
from tvm_mrcnn.tuning import offline
from tvm_mrcnn.tuning.history import History, TaskHistory
from tvm_mrcnn.tuning.planner import Plan, Planner, record_of
from tvm_mrcnn.tuning.run import BATCH, Budget, workshop
from tvm_mrcnn.tuning.stopwatch import Built

MOST_BYTES = 40 << 20  # so that a round and this project travel together within 64 MiB
_FAST_AND_FAR_SIGHTED = {"id": lzma.FILTER_LZMA2, "preset": 1, "dict_size": 16 << 20}  # weights repeat far apart
_SCRIPT = '''"""Measures this round of kernels. See `python measure.py --help`."""

from pathlib import Path

from tvm_mrcnn.commands import ending
from tvm_mrcnn.tuning import offline

ending.run(lambda argv: offline.main(Path(__file__).resolve().parent, argv))
'''


def check_destination(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} exists and is not an empty folder, so it is left alone. Give --export a new one.")
    try:
        folder.absolute().parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder.absolute().parent).close()
    except OSError as error:
        raise InputError(f"Cannot write {folder} ({error.strerror}). Give --export another folder.") from None


def export_round(
    folder: Path, target: Target, history: History, budget: Budget, strategy: str, seed: int, say: Callable[[str], None]
) -> int:
    """Build candidates until the budget or the room is used up, and return the round's size in bytes."""
    folder = folder.resolve()
    with workshop(target) as (builders, built), tempfile.TemporaryDirectory(dir=folder.parent, prefix=".") as staging:
        bundle, planner = _Bundle(Path(staging, "round"), built, target), Planner(history, builders, strategy, seed)
        planner.learn()
        planned: Counter[TaskHistory] = Counter()
        while budget.spent < 1 and (promising := history.most_promising(planned)):
            plan = planner.plan(promising[0], int(min(BATCH, budget.trials - budget.spent_trials)), budget.deadline)
            if plan is None or not bundle.add(plan):
                break
            planner.discard(plan)
            planned[plan.known] += plan.trials
            budget.spent_trials += plan.trials
            say(f"[{time.monotonic() - budget.started:4.0f} s] {budget.spent_trials} candidates built")
        size = bundle.finish()
        bundle.folder.rename(folder)
    return size


class _Bundle:
    def __init__(self, folder: Path, built: Path, target: Target) -> None:
        self.folder, self._built, self._target = folder, built, target
        self._entries: dict[TaskHistory, dict[str, Any]] = {}
        self._copied: dict[str, Built] = {}
        (folder / offline.KERNELS).mkdir(parents=True)
        _copy_program(folder, target)

    def add(self, plan: Plan) -> bool:
        """False, with nothing added, if there is no room."""
        kernels = self.folder / offline.KERNELS
        before = set(kernels.iterdir())
        default, *candidates = map(self._copy, [plan.job.default, *plan.job.candidates])
        if self._size() + len(json.dumps([*self._entries.values()])) > MOST_BYTES - (1 << 16):
            for path in set(kernels.iterdir()) - before:
                path.unlink()
            return False
        job = dataclasses.asdict(dataclasses.replace(plan.job, default=default, candidates=[]))
        entry = self._entries.setdefault(plan.known, {"job": job, "records": {}, "failed": []})
        entry["job"]["candidates"] += [built for built in candidates if built["library"] not in entry["records"]]
        entry["records"] |= {library: self._record(plan, knobs) for library, knobs in plan.knobs.items()}
        entry["failed"] += [self._record(plan, knobs, error=cause) for knobs, cause in plan.failed.items()]
        return True

    def finish(self) -> int:
        content = {"target": export.describe_target(self._target), "jobs": [*self._entries.values()]}
        (self.folder / offline.ROUND).write_text(json.dumps(content), encoding="utf-8")
        return self._size()

    def _size(self) -> int:
        return sum(path.stat().st_size for path in self.folder.rglob("*") if path.is_file())

    def _record(self, plan: Plan, knobs: Any, **fields: Any) -> dict[str, Any]:
        return record_of(plan.known.task, knobs, self._target, device="", threads=0, **fields).content()

    def _copy(self, built: Built) -> Built:
        if (library := built["library"]) not in self._copied:
            shutil.copy(self._built / library, self.folder / offline.KERNELS)
            self._copied[library] = {**built, "weights": [*map(self._compressed, built["weights"])]}
        return self._copied[library]

    def _compressed(self, name: str) -> str:
        """Many candidates pack their weights alike, and then share a file."""
        content = (self._built / name).read_bytes()
        if not (path := self.folder / offline.KERNELS / f"{hashlib.sha256(content).hexdigest()[:16]}.npy.xz").exists():
            path.write_bytes(lzma.compress(content, filters=[_FAST_AND_FAR_SIGHTED]))
        return path.name


def _copy_program(folder: Path, target: Target) -> None:
    (folder / "measure.py").write_text(_SCRIPT, encoding="ascii")
    # The packages' own `__init__` files would bring in more, so empty ones stand in for them.
    for path in needed_by(["tvm_mrcnn.commands.ending", "tvm_mrcnn.tuning.offline"], with_packages=False):
        copy = folder / path.relative_to(PACKAGE.parent)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, copy)
    for package in (folder / PACKAGE.name).glob("**"):
        (package / "__init__.py").touch()
    if target.machine == platform.machine():
        home, version = libraries.runtime_home()
        (bundled := folder / libraries.BUNDLED.relative_to(PACKAGE.parent)).mkdir()
        (bundled / "VERSION").write_text(version, encoding="ascii")
        for name in ["libtvm_runtime.so", *["libtvm_runtime_cuda.so"] * (target.device == "cuda")]:
            shutil.copy(home / name, bundled)


def import_results(source: Path, folder: Path, notice: logs.Notice) -> tuple[list[logs.Measurement], int]:
    """Log the results in `source` that `folder` lacks. Returns all the results, and how many of them were new."""
    results = logs.read(source, None, notice) if source.is_dir() else []
    if not results:
        raise InputError(
            f"{source} holds no results. Run the round's measure.py, and bring its {offline.RESULTS} back."
        )
    known, new = {record.line() for record in logs.read(folder, None, lambda _: None)}, 0
    writers = {hardware: logs.Writer(folder, hardware) for hardware in {record.hardware for record in results}}
    for record in results:
        if record.line() not in known:
            known.add(record.line())
            writers[record.hardware].append(record)
            new += 1
    return results, new
