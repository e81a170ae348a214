"""What `tune` does with its arguments."""

import argparse
import fnmatch
import math
import shlex
import sys
from pathlib import Path

from tvm_mrcnn import targets
from tvm_mrcnn.commands.model_options import parsed_settings
from tvm_mrcnn.commands.model_reading import read_model
from tvm_mrcnn.compiler import build, export, logs
from tvm_mrcnn.errors import InputError, nearest_names
from tvm_mrcnn.tuning import report, rounds
from tvm_mrcnn.tuning.history import History
from tvm_mrcnn.tuning.local import Here
from tvm_mrcnn.tuning.remote import Tracker
from tvm_mrcnn.tuning.run import Budget, Tuner
from tvm_mrcnn.tuning.standalone import operator_task
from tvm_mrcnn.tuning.tasks import Task, model_tasks

_USUAL_MINUTES, _USUAL_ROUND = 10, 400


def run(args: argparse.Namespace, started: float) -> int:
    if args.op and args.precision in ("int8", "bf16"):
        raise InputError(f"At {args.precision} an operator's types follow from its model. Leave out --op.")
    _check_plot(args.plot)
    target, folder = build.check_target(args.target, args.precision), args.tuning_logs or logs.default_folder()
    if args.export:
        rounds.check_destination(args.export)
    if args.results:
        _import(args, target, folder)
    if args.export:
        minutes = args.minutes or math.inf
        _export(args, target, Budget(minutes * 60, args.trials or _USUAL_ROUND, started))
    if not args.results and not args.export:
        minutes = args.minutes or (math.inf if args.trials else _USUAL_MINUTES)
        _tune(args, target, folder, Budget(minutes * 60, args.trials or math.inf, started))
    return 0


def _import(args: argparse.Namespace, target: targets.Target, folder: Path) -> None:
    results, new = rounds.import_results(args.results, folder, _notice)
    if not args.export and any(record.hardware == logs.hardware_name(target) for record in results):
        history = _history(args, target)
        if any(known.task.key == results[0].key for known in history.tasks):
            _summarise(args, history)
    tuned = len({record.key for record in logs.winners(results)})
    print(f"Logged {new} new results of {len(results)} in {folder}. Kernels with a confirmed gain: {tuned}.")


def _export(args: argparse.Namespace, target: targets.Target, budget: Budget) -> None:
    size = rounds.export_round(args.export, target, _history(args, target), budget, args.search, args.seed, _say)
    script = shlex.quote(str(args.export / "measure.py"))
    print(f"Built {budget.spent_trials} candidates ({size / 2**20:.1f} MiB). On the device, run: python {script}")


def _tune(args: argparse.Namespace, target: targets.Target, folder: Path, budget: Budget) -> None:
    writer = logs.Writer(folder, logs.hardware_name(target))
    place = Tracker(args.rpc, args.rpc_key, target.device) if args.rpc else Here(export.describe_target(target))
    with Tuner(target, place) as tuner:
        history = _history(args, target)
        _say(f"Measuring on {tuner.device} (threads: {tuner.threads}). Ctrl-C stops, and loses nothing.")
        progress = report.Progress(history, budget)

        def logged(record: logs.Measurement) -> None:
            writer.append(record)
            progress.show()

        try:
            tuner.tune(history, budget, logged, args.search, args.seed)
        finally:
            progress.end()
            _summarise(args, history)
            if writer.path.exists():
                option = f" --tuning-logs {shlex.quote(str(folder))}" if args.tuning_logs else ""
                print(f"Logged in {writer.path}, which `tvm-mrcnn compile{option}` reads.")


def _say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def _notice(text: str) -> None:
    _say(f"notice: {text}")


def _check_plot(path: Path | None) -> None:
    if path is not None:
        report.plotter()
        if path.suffix.lower() not in (".png", ".svg", ".pdf") or not path.parent.is_dir():
            raise InputError(f"--plot takes a .png, .svg or .pdf file in a folder that exists, not {path}.")


def _history(args: argparse.Namespace, target: targets.Target) -> History:
    unused = args.tuning_logs is not None and not args.tuning_logs.exists()  # before a first round's results
    records = [] if unused else logs.load(target, args.tuning_logs, _notice)
    history = History(_tasks(args, target), target, records, _notice)
    if history.order:
        _say(f"Going on from {len(history.order)} logged trials.")
    return history


def _tasks(args: argparse.Namespace, target: targets.Target) -> list[Task]:
    settings = parsed_settings(args.set)
    if args.op:
        return [operator_task(args.op, args.shape, settings, target, args.precision)]
    spec = read_model(args, settings, _say, _say)
    tasks = model_tasks(spec, target, args.precision)
    names, patterns = [task.name for task in tasks], args.kernel or ["*"]
    for pattern in patterns:
        if not fnmatch.filter(names, pattern):
            raise InputError(f"The model has no kernel {pattern!r}. {nearest_names(pattern, names)}")
    return [task for task in tasks if any(fnmatch.fnmatchcase(task.name, pattern) for pattern in patterns)]


def _summarise(args: argparse.Namespace, history: History) -> None:
    print(report.table(history))
    if history.order:
        print(report.text_plot(report.curve(history)))
    if args.plot:
        report.save_plot(report.curve(history), args.plot)
