"""What is known of each task, from earlier logs and from this run, and so where the next trials should go."""

import statistics
from collections.abc import Iterable, Sequence
from typing import Any

from tvm_mrcnn.compiler.knobs import Superseded, knobs_of, space_of
from tvm_mrcnn.compiler.logs import Measurement, Notice
from tvm_mrcnn.targets import Target
from tvm_mrcnn.tuning.tasks import Task

_FAILED_RATIO = 4.0  # what the cost model is told of a candidate that failed
_RECENT = 8  # trials


class TaskHistory:
    def __init__(self, task: Task, target: Target) -> None:
        self.task, self.space = task, space_of(task.op, task.default, target)
        self.ratios: dict[Any, float] = {}  # by knobs
        self.seen = {task.default}  # also those that do not fit the template, or are being measured
        self.best, self.best_knobs = 1.0, task.default  # confirmed
        self.exhausted = False
        self._seconds: list[float] = []
        self._bests: list[float] = []  # before each trial

    @property
    def trials(self) -> int:
        return len(self._bests)

    @property
    def default_seconds(self) -> float | None:
        """Per picture."""
        return statistics.median(self._seconds) * self.task.weight if self._seconds else None

    @property
    def recent_gain(self) -> float:
        return self._bests[-_RECENT:][0] - self.best if self._bests else 0.0

    def allows(self, knobs: Any) -> bool:
        space = self.space.get(type(knobs))
        return space is not None and all(getattr(knobs, name) in values for name, values in space.items())

    def add(self, knobs: Any, record: Measurement) -> None:
        if knobs != self.task.default:
            self._bests.append(self.best)
        self.seen.add(knobs)
        self.ratios[knobs] = record.ratio or _FAILED_RATIO
        if record.default_seconds:
            self._seconds.append(record.default_seconds)
        if record.confirmed and record.ratio < self.best:
            self.best, self.best_knobs = record.ratio, knobs


class History:
    def __init__(self, tasks: Sequence[Task], target: Target, records: Iterable[Measurement], notice: Notice) -> None:
        self.tasks = [TaskHistory(task, target) for task in tasks]
        self.order: list[tuple[TaskHistory, float]] = []  # each trial's task, and its best ratio afterwards
        by_key, misfits = {known.task.key: known for known in self.tasks}, []
        for record in records:
            if known := by_key.get(record.key):
                try:
                    self.add(known, knobs_of(record, known.task.default, known.space, comparable=True), record)
                except Superseded:
                    continue
                except ValueError as error:
                    misfits.append(str(error))
        if misfits:
            notice(f"Skipped tuning records that no longer fit their template: {len(misfits)} ({misfits[0]}).")

    def add(self, known: TaskHistory, knobs: Any, record: Measurement) -> None:
        known.add(knobs, record)
        if knobs != known.task.default:
            self.order.append((known, known.best))

    def borrowed(self, known: TaskHistory) -> list[Any]:
        """Untried knobs that have beaten this task's default ones on another task, the largest gain first."""
        alike = [other for other in self.tasks if other.task.default == known.task.default]
        offers = dict.fromkeys(other.best_knobs for other in sorted(alike, key=lambda other: other.best))
        return [knobs for knobs in offers if knobs not in known.seen and known.allows(knobs)]

    def totals(self) -> tuple[float, float]:
        """Seconds per picture in the measured kernels: with the default knobs, and with the best."""
        seconds = [(known.default_seconds or 0, known.best) for known in self.tasks]
        return sum(default for default, _ in seconds), sum(default * best for default, best in seconds)

    def most_promising(self, planned: dict[TaskHistory, int] | None = None) -> list[TaskHistory]:
        """Tasks get trials in proportion to their time, and more while they gain. `planned` trials count as made."""
        measured = [(seconds, known.task.work) for known in self.tasks if (seconds := known.default_seconds)]
        pace = sum(seconds for seconds, _ in measured) / sum(work for _, work in measured) if measured else 1.0

        def promise(known: TaskHistory) -> float:
            seconds = (known.default_seconds or pace * known.task.work) * known.best
            return seconds * (1 + 10 * known.recent_gain) / (known.trials + (planned or {}).get(known, 0) + 2)

        return sorted((known for known in self.tasks if not known.exhausted), key=promise, reverse=True)
