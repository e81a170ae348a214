"""A tuning run: profile the defaults, then propose, build, measure and log until the budget is spent."""

import contextlib
import math
import queue
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tvm_mrcnn.compiler import logs
from tvm_mrcnn.system import host
from tvm_mrcnn.targets import Target
from tvm_mrcnn.tuning.building import Builders
from tvm_mrcnn.tuning.history import History, TaskHistory
from tvm_mrcnn.tuning.measurer import Measurer, Place
from tvm_mrcnn.tuning.planner import Plan, Planner, record_of

BATCH = 4  # candidates per task between two lessons of the cost model
_PROFILE_SHARE = 0.25  # of the time, at most. Tasks that it does not reach are ranked by their arithmetic


@dataclass
class Budget:
    seconds: float = math.inf
    trials: float = math.inf  # measuring a default is no trial
    started: float = field(default_factory=time.monotonic)
    spent_trials: int = 0

    @property
    def deadline(self) -> float:
        return self.started + self.seconds

    @property
    def spent(self) -> float:
        """As a share."""
        return max((time.monotonic() - self.started) / self.seconds, self.spent_trials / self.trials)


@contextlib.contextmanager
def workshop(target: Target) -> Iterator[tuple[Builders, Path]]:
    """Builders, and the folder that they fill."""
    with tempfile.TemporaryDirectory(prefix="tvm_mrcnn-tune-") as folder:
        builders = Builders(target, Path(folder), min(host.default_threads(), BATCH))
        try:
            yield builders, Path(folder)
        finally:
            builders.close()


class Tuner:
    """Holds the processes that build and measure. Use it in a `with`."""

    def __init__(self, target: Target, place: Place) -> None:
        self._target, self._place = target, place
        place.workers()
        with contextlib.ExitStack() as self._stack:
            self.builders, self._folder = self._stack.enter_context(workshop(target))
            self.measurers: list[Measurer] = []
            self.device, self.threads = self._measurer(0).describe()
            self._stack = self._stack.pop_all()

    def __enter__(self) -> "Tuner":
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def tune(
        self,
        history: History,
        budget: Budget,
        logged: Callable[[logs.Measurement], None],
        strategy: str = "xgboost",
        seed: int = 0,
    ) -> None:
        """Each record goes to `history` and to `logged` as soon as it is made."""
        planner = Planner(history, self.builders, strategy, seed)

        def note(known: TaskHistory, knobs: Any, fields: dict[str, Any]) -> None:
            record = record_of(known.task, knobs, self._target, self.device, self.threads, **fields)
            history.add(known, knobs, record)
            budget.spent_trials += knobs != known.task.default
            logged(record)

        unknown = [known for known in history.tasks if known.default_seconds is None]
        profile_ends = time.monotonic() + _PROFILE_SHARE * budget.seconds
        while unknown and time.monotonic() < min(profile_ends, budget.deadline):
            some, unknown = unknown[:BATCH], unknown[BATCH:]
            planner.build_defaults(some, budget.deadline)
            self._measure([plan for known in some if (plan := planner.plan(known, 0, budget.deadline))], budget, note)

        while budget.spent < 1 and (promising := history.most_promising()):
            planner.learn()
            plans, left = [], budget.trials - budget.spent_trials
            for known in (promising * (workers := self._place.workers()))[:workers]:
                if left and (plan := planner.plan(known, int(min(BATCH, left)), budget.deadline)):
                    plans.append(plan)
                    left -= plan.trials
            self._measure(plans, budget, note)
            for plan in plans:
                planner.discard(plan)

    def _measurer(self, index: int) -> Measurer:
        while len(self.measurers) <= index:
            self.measurers.append(Measurer(self._place, self._folder))
            self._stack.callback(self.measurers[-1].close)
        return self.measurers[index]

    def _measure(self, plans: list[Plan], budget: Budget, note: Callable[..., None]) -> None:
        """On all workers at once, while nothing compiles. Results are noted in this thread."""
        results: queue.SimpleQueue[tuple | None] = queue.SimpleQueue()
        for plan in plans:
            for knobs, cause in plan.failed.items():
                note(plan.known, knobs, {"error": cause})

        def work(measurer: Measurer, share: list[Plan]) -> None:
            try:
                for plan in share:
                    for built, fields in measurer.run(plan.job, budget.deadline):
                        results.put((plan.known, plan.knobs[built["library"]], fields))
            finally:
                results.put(None)

        count = min(self._place.workers(), len(plans))
        threads = ThreadPoolExecutor(max(count, 1))
        futures = [threads.submit(work, self._measurer(index), plans[index::count]) for index in range(count)]
        threads.shutdown(wait=False)  # after Ctrl-C, closing the measurers ends them
        for _ in futures:
            while result := results.get():
                note(*result)
        for future in futures:
            future.result()
