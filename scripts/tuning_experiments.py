"""Tune two small kernels from deliberately poor knobs, with the XGBoost search and with random search.

Each run's best knobs are then timed in turns with the real defaults. 1.00 means as fast as those.
"""

import argparse
import dataclasses
import statistics
import sys
from typing import Any

from tvm_mrcnn.system.torchless import import_without_torch

import_without_torch("tvm")

from tvm_mrcnn import targets  # noqa: E402
from tvm_mrcnn.schedules.llvm.conv import DirectKnobs  # noqa: E402
from tvm_mrcnn.tuning.history import History  # noqa: E402
from tvm_mrcnn.tuning.local import Here  # noqa: E402
from tvm_mrcnn.tuning.measurer import Job  # noqa: E402
from tvm_mrcnn.tuning.run import Budget, Tuner  # noqa: E402
from tvm_mrcnn.tuning.standalone import operator_task  # noqa: E402
from tvm_mrcnn.tuning.tasks import Task  # noqa: E402

KERNELS = {
    "3x3, 128 to 128, 50x68": ("1,128,50,68", {}),
    "1x1, 256 to 512, 25x34": ("1,256,25,34", {"kernel": 1, "outputs": 512}),
}
POOR = DirectKnobs(rows=4, vectors=1, tiles=1, unroll=1, prefetch=False)
PAIRS = 61


def against_default(tuner: Tuner, task: Task, knobs: Any) -> float:
    requests = [(task.op, task.default), (task.op, knobs)]
    default, other = map(tuner.builders.build(requests, 2).built.__getitem__, requests)
    return tuner.measurers[0].ratio(Job(task.name, task.cases(), [], default, [other], 1.0), PAIRS)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=32, help="per run (default: %(default)s)")
    parser.add_argument("--seeds", type=int, default=3, help="default: %(default)s")
    args, target = parser.parse_args(), targets.resolve("llvm")
    with Tuner(target, Here(target.describe())) as tuner:
        print(f"{tuner.device}, {tuner.threads} threads, {args.trials} trials per run. Time over the defaults':\n")
        print("| Kernel | Poor knobs | Search | Each seed | Median |\n| --- | --- | --- | --- | --- |")
        for name, (shape, settings) in KERNELS.items():
            task = operator_task("conv2d", shape, settings, target, "fp32")
            start = against_default(tuner, task, POOR)
            ratios: dict[str, list[float]] = {"xgboost": [], "random": []}
            for seed in range(args.seeds):
                for strategy, found in ratios.items():
                    history = History([dataclasses.replace(task, default=POOR)], target, [], print)
                    tuner.tune(history, Budget(trials=args.trials), lambda record: None, strategy, seed)
                    found.append(against_default(tuner, task, history.tasks[0].best_knobs))
                    print(f"{strategy} {seed}: {found[-1]:.2f} {history.tasks[0].best_knobs}", file=sys.stderr)
            for strategy, found in ratios.items():
                each = " ".join(f"{ratio:.2f}" for ratio in found)
                print(f"| {name} | {start:.2f} | {strategy} | {each} | {statistics.median(found):.2f} |", flush=True)


if __name__ == "__main__":
    main()
