"""What a run shows: its progress, and at the end a table and a plot."""

import sys
import time
from pathlib import Path
from typing import Any

from tvm_mrcnn.ops.conv import Conv
from tvm_mrcnn.system import optional
from tvm_mrcnn.tuning.history import History, TaskHistory
from tvm_mrcnn.tuning.run import Budget

_LOG_EVERY = 10.0  # seconds
_PLOT_WIDTH, _PLOT_HEIGHT = 60, 8


class Progress:
    """On standard error: one line that changes on a terminal, and a new one now and then elsewhere."""

    def __init__(self, history: History, budget: Budget) -> None:
        self._history, self._budget, self._shown = history, budget, -_LOG_EVERY

    def show(self) -> None:
        elapsed, (default, best) = time.monotonic() - self._budget.started, self._history.totals()
        profiled = sum(known.default_seconds is not None for known in self._history.tasks)
        line = (
            f"[{elapsed:4.0f} s] {min(self._budget.spent, 1):4.0%}, {self._budget.spent_trials} trials; "
            f"{profiled}/{len(self._history.tasks)} kernels: {_change(default, best)}"
        )
        if sys.stderr.isatty():
            print(f"\x1b[K{line}", end="\r", file=sys.stderr, flush=True)
        elif elapsed - self._shown >= _LOG_EVERY:
            self._shown = elapsed
            print(line, file=sys.stderr, flush=True)

    def end(self) -> None:
        if sys.stderr.isatty():
            print("\x1b[K", end="", file=sys.stderr, flush=True)


def _change(default: float, best: float) -> str:
    return f"{_ms(default)} -> {_ms(best)} ms, {1 - best / default if default else 0:.1%} less"


def _ms(seconds: float) -> str:
    return f"{seconds * 1e3:.{1 if seconds >= 0.1 else 3}f}"


def table(history: History) -> str:
    measured = sorted((k for k in history.tasks if k.default_seconds), key=lambda k: -(k.default_seconds or 0))
    if not measured:
        return "Nothing has been measured."
    rows = [("kernel", "operator", "rows", "calls", "default ms", "tuned ms", "gain", "trials", "knobs changed")]
    rows += [_row(known) for known in measured]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [
        "  ".join(f"{cell:{side}{width}}" for cell, side, width in zip(row, "<<>>>>>><", widths, strict=True)).rstrip()
        for row in rows
    ]
    tuned, unmeasured = sum(known.best < 1 for known in measured), len(history.tasks) - len(measured)
    total = f"{tuned} of {len(measured)} kernels tuned in {len(history.order)} trials: {_change(*history.totals())}."
    return "\n".join([*lines, total + (f" {unmeasured} more have not been measured." if unmeasured else "")])


def _row(known: TaskHistory) -> Any:
    task, op, seconds = known.task, known.task.op, known.default_seconds or 0
    if isinstance(op, Conv):
        height, width = op.window.kernel
        what = f"{'dcn' if op.deformation else 'conv'} {height}x{width} {op.channels}>{op.outputs}"
    else:
        what = f"{'roi_align' if op.gamma is None else 'deform_roi_pool'} {op.size[0]}x{op.size[1]} {op.channels}"
    changed = [f"{name}={v}" for name, v in vars(known.best_knobs).items() if getattr(task.default, name, None) != v]
    if type(known.best_knobs) is not type(task.default):
        changed.insert(0, type(known.best_knobs).__name__.removesuffix("Knobs").lower())
    times = _ms(seconds), _ms(seconds * known.best), f"{1 - known.best:.1%}"
    calls = sum(count for _, count in task.calls)
    return task.name, what, str(task.rows), str(calls), *times, str(known.trials), " ".join(changed)


def curve(history: History) -> list[float]:
    """Milliseconds per picture in the measured kernels: at the start, and after each trial."""
    points, bests = [history.totals()[0] * 1e3], dict.fromkeys(history.tasks, 1.0)
    for known, best in history.order:
        points.append(points[-1] - (bests[known] - best) * (known.default_seconds or 0) * 1e3)
        bests[known] = best
    return points


def text_plot(points: list[float]) -> str:
    high, last = points[0], len(points) - 1
    span = max(high - points[-1], high / 100, 1e-9)
    columns = [points[round(x * last / (_PLOT_WIDTH - 1))] for x in range(_PLOT_WIDTH)]
    levels = [round((high - value) / span * (_PLOT_HEIGHT - 1)) for value in columns]
    lines = [f"{'ms':>9}"]
    for level in range(_PLOT_HEIGHT):
        marks = "".join("*" if at == level else " " for at in levels).rstrip()
        lines.append(f"{_ms((high - span * level / (_PLOT_HEIGHT - 1)) / 1e3):>9} |{marks}")
    return "\n".join([*lines, f"{'':9} +{'-' * _PLOT_WIDTH}", f"{'':11}0{f'{last} trials':>{_PLOT_WIDTH - 1}}"])


def plotter() -> Any:
    return optional.require("matplotlib.figure", "--plot")


def save_plot(points: list[float], path: Path) -> None:
    figure = plotter().Figure(figsize=(6, 3.5), layout="constrained")
    axes = figure.subplots()
    axes.step(range(len(points)), points, where="post")
    axes.set(xlabel="trials", ylabel="ms per image in the tuned operators")
    figure.savefig(path)
