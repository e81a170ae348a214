"""From a task's history to a job: proposing candidates and building them."""

import math
from dataclasses import dataclass
from typing import Any

from tvm_mrcnn.compiler import logs
from tvm_mrcnn.errors import Error
from tvm_mrcnn.targets import Target
from tvm_mrcnn.tuning.building import Builders
from tvm_mrcnn.tuning.history import History, TaskHistory
from tvm_mrcnn.tuning.measurer import Job
from tvm_mrcnn.tuning.search import Search
from tvm_mrcnn.tuning.stopwatch import Built
from tvm_mrcnn.tuning.tasks import Task

_SPARE = 6  # proposals per candidate wanted, since templates refuse many
_ATTEMPTS = 6


@dataclass
class Plan:
    known: TaskHistory
    job: Job
    knobs: dict[str, Any]  # by library
    failed: dict[Any, str]  # knobs that did not compile, and why

    @property
    def trials(self) -> int:
        return len(self.failed) + sum(built != self.job.default for built in self.job.candidates)


def record_of(task: Task, knobs: Any, target: Target, device: str, threads: int, **fields: Any) -> logs.Measurement:
    encoded = logs.encode_op(task.op), task.rows, logs.encode_knobs(knobs), logs.encode_knobs(task.default)
    return logs.Measurement(logs.hardware_name(target), device, threads, *encoded, **fields)


class Planner:
    def __init__(self, history: History, builders: Builders, strategy: str, seed: int) -> None:
        self._history, self._builders = history, builders
        spaces = {known.task: known.space for known in history.tasks}
        self._search = Search(list(spaces), spaces, strategy, seed)
        self._defaults: dict[tuple[Any, Any], Built] = {}

    def learn(self) -> None:
        self._search.learn({known.task: known.ratios for known in self._history.tasks})

    def build_defaults(self, tasks: list[TaskHistory], deadline: float = math.inf) -> None:
        wanted = {(known.task.op, known.task.default): known.task.name for known in tasks}
        missing = [request for request in wanted if request not in self._defaults]
        batch = self._builders.build(missing, len(missing), deadline)
        self._defaults |= batch.built
        for request in [*batch.failed, *batch.misfits]:
            cause = batch.failed.get(request, "its template refuses the operator")
            raise Error(f"The default kernel of {wanted[request]} cannot be built ({cause}).")

    def plan(self, known: TaskHistory, count: int, deadline: float = math.inf) -> Plan | None:
        """A job of up to `count` new candidates, after the default if that has no record. None if time is up."""
        task = known.task
        self.build_defaults([known], deadline)
        if (default := self._defaults.get((task.op, task.default))) is None:
            return None
        built, failed = self._candidates(known, count, deadline)
        if task.default not in known.ratios:
            built = {task.default: default, **built}
        job = Job(task.name, task.cases(), task.quick_cases(), default, list(built.values()), known.best)
        return Plan(known, job, {files["library"]: knobs for knobs, files in built.items()}, failed)

    def discard(self, plan: Plan) -> None:
        for built in plan.job.candidates:
            if built != plan.job.default:
                self._builders.discard(built)

    def _candidates(self, known: TaskHistory, count: int, deadline: float) -> tuple[dict[Any, Built], dict[Any, str]]:
        built: dict[Any, Built] = {}
        failed: dict[Any, str] = {}
        size, fruitless = sum(math.prod(map(len, knobs.values())) for knobs in known.space.values()), 0
        while (missing := count - len(built) - len(failed)) and not known.exhausted:
            searched = self._search.propose(known.task, known.ratios, known.seen, _SPARE * count)
            proposed = list(dict.fromkeys([*self._history.borrowed(known)[: (missing + 1) // 2], *searched]))
            batch = self._builders.build([(known.task.op, knobs) for knobs in proposed], missing, deadline)
            built |= {knobs: files for (_, knobs), files in batch.built.items()}
            failed |= {knobs: cause for (_, knobs), cause in batch.failed.items()}
            tried = [knobs for _, knobs in (*batch.built, *batch.failed, *batch.misfits)]
            if proposed and not tried:  # time is up
                break
            known.seen.update(tried)
            fruitless += not tried
            known.exhausted = len(known.seen) >= size or fruitless >= _ATTEMPTS
        return built, failed
