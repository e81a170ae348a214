"""Choosing the knobs to try next, with MetaSchedule's evolutionary search and its XGBoost cost model.

Our computes depend on their knobs, and our kernels are edited after scheduling, so no trace can turn one workload into
all the candidates. MetaSchedule therefore searches a token workload, whose trace only samples a decision per knob.
"""

import dataclasses
import math
import random
import sys
import types
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tvm
from tvm import s_tir, te
from tvm.ir.utils import derived_object
from tvm.s_tir import meta_schedule as ms
from tvm.s_tir.meta_schedule.cost_model.xgb_model import XGBConfig

from tvm_mrcnn.compiler.knobs import Space
from tvm_mrcnn.ops.conv import Conv
from tvm_mrcnn.tuning.tasks import Task

_POPULATION, _GENERATIONS, _PARENTS = 48, 3, 3
_WARM_UP = 8  # measurements before the cost model is listened to
_LOYALTY = 0.6  # the chance that a fresh sample keeps a knob of the best so far
_STEP_COST, _JITTER = 0.006, 0.015  # on scores near 1: per knob moved from the best so far, and at random
_TEMPLATE_DISTANCE = 3  # another algorithm is as large a step as moving so many knobs
_LEAST_SHARE = 10  # each template gets about one in so many of a task's trials
_FEATURES = 128


class Search:
    """One cost model serves all tasks, so what is learned on one layer guides the others."""

    def __init__(self, tasks: Sequence[Task], spaces: Mapping[Task, Space], strategy: str, seed: int) -> None:
        self._rng, self._strategy = random.Random(seed), strategy
        self._tokens = {task: _Token(f"task{index}", task, spaces[task]) for index, task in enumerate(tasks)}
        by_name = {token.name: token for token in self._tokens.values()}
        config = XGBConfig(max_depth=5, gamma=1e-4, min_child_weight=1, eta=0.3, seed=seed, nthread=1)
        self._model = ms.cost_model.XGBModel(
            extractor=_Extractor(by_name), config=config, num_warmup_samples=_WARM_UP, early_stopping_rounds=3
        )
        self._learned: dict[Task, set[Any]] = {task: set() for task in tasks}

    def learn(self, ratios: Mapping[Task, Mapping[Any, float]]) -> None:
        """Train on the measurements that are new: for each task, knobs and their time over the default's."""
        news = {task: [k for k in known if k not in self._learned[task]] for task, known in ratios.items()}
        tasks = [task for task in news if news[task]] if self._strategy == "xgboost" else []
        for task in tasks:
            token = self._tokens[task]
            # The model retrains once it has a fifth more data than this. Once, after the last task, is enough.
            self._model.last_train_size = 0 if task is tasks[-1] else sys.maxsize
            candidates = [ms.MeasureCandidate(token.schedule(knobs), []) for knobs in news[task]]
            results = [ms.runner.RunnerResult([ratios[task][knobs]], None) for knobs in news[task]]
            self._model.update(self._context(token), candidates, results)
            self._learned[task].update(news[task])

    def propose(self, task: Task, ratios: Mapping[Any, float], seen: set[Any], count: int) -> list[Any]:
        """Up to `count` knobs that are not among the `seen`, the most promising first."""
        token = self._tokens[task]
        if self._strategy == "random":
            proposed = self._generate(token, ms.search_strategy.ReplayTrace(), count, [*token.designs(None).values()])
        else:
            parents = sorted({task.default: 1.0, **ratios}.items(), key=lambda pair: pair[1])[:_PARENTS]
            designs, proposed = token.designs(parents[0][0]), []
            # The model cannot like an algorithm that it has hardly seen, so each is given a share of the trials.
            for kind, design in designs.items():
                if sum(type(knobs) is kind for knobs in ratios) < (len(ratios) + _LEAST_SHARE // 2) // _LEAST_SHARE:
                    proposed += self._generate(token, ms.search_strategy.ReplayTrace(), 2, [design])
            proposed += self._evolve(token, parents, [*designs.values()], seen, count)
        return [knobs for knobs in dict.fromkeys(proposed) if knobs not in seen][:count]

    def _evolve(self, token: "_Token", parents: list[Any], designs: list[Any], seen: set[Any], count: int) -> list[Any]:
        """`parents` are the best knobs so far, with their ratios. They make up half of the first generation."""
        database = ms.database.MemoryDatabase()
        workload = database.commit_workload(token.module)
        records = [ms.database.TuningRecord(token.schedule(knobs).trace, workload, [ratio]) for knobs, ratio in parents]
        for record in records * (_POPULATION // 2 // len(parents)):
            database.commit_tuning_record(record)
        strategy = ms.search_strategy.EvolutionarySearch(
            population_size=_POPULATION,
            init_measured_ratio=0.5,
            init_min_unmeasured=_POPULATION // 2,
            genetic_num_iters=_GENERATIONS,
            eps_greedy=0,
        )
        scores = _Scores(self._model, token, parents[0][0], seen, self._rng)
        return self._generate(token, strategy, count, designs, database, scores)

    def _generate(self, token: "_Token", strategy: Any, count: int, designs: list[Any], *guides: Any) -> list[Any]:
        context = self._context(token, strategy)
        context.pre_tuning(count, count, designs, *guides)
        candidates = context.generate_measure_candidates() or ()
        context.post_tuning()
        return [token.knobs(candidate.sch) for candidate in candidates]

    def _context(self, token: "_Token", strategy: Any = None) -> ms.TuneContext:
        # TuneContext imports this package, which takes over a minute to parse intrinsics that we do not use.
        unused = "tvm.s_tir.tensor_intrin"
        placeholder = sys.modules.setdefault(unused, types.ModuleType(unused))
        try:
            generator = ms.space_generator.ScheduleFn(
                lambda sch: None, sch_rules=[], postprocs=[], mutator_probs={_MoveOneKnob(self._rng): 1.0}
            )
            return ms.TuneContext(
                token.module,
                target="llvm",
                space_generator=generator,
                search_strategy=strategy,
                task_name=token.name,
                rand_state=self._rng.randrange(1, 2**31 - 1),
                num_threads=1,
            )
        finally:
            if not hasattr(placeholder, "__file__"):
                del sys.modules[unused]


class _Token:
    """A task's token workload. Its block is annotated with the template's number, then each knob's choice."""

    def __init__(self, name: str, task: Task, space: Space) -> None:
        self.name, self.task, self._templates = name, task, list(space.items())
        func = te.create_prim_func([te.compute((1,), lambda _: 0.0, "token")])
        self.module = tvm.IRModule({"main": func.with_attr("task", name)})

    def designs(self, favourite: Any) -> dict[type, s_tir.Schedule]:
        """A design space per template, in which the values of `favourite` are likelier than the rest."""
        return {kind: self._sampled(at, favourite, fixed=False) for at, (kind, _) in enumerate(self._templates)}

    def schedule(self, knobs: Any) -> s_tir.Schedule:
        return self._sampled([kind for kind, _ in self._templates].index(type(knobs)), knobs, fixed=True)

    def knobs(self, sch: s_tir.Schedule) -> Any:
        choices = sch.mod["main"].body.block.body.body.block.annotations
        kind, space = self._templates[int(choices["_template"])]
        return kind(**{name: values[int(choices[name])] for name, values in space.items()})

    def _sampled(self, number: int, knobs: Any, fixed: bool) -> s_tir.Schedule:
        sch = s_tir.Schedule(self.module)
        sch.annotate(block := sch.get_sblock("token"), "_template", number)
        for name, values in self._templates[number][1].items():
            chances, value = np.ones(len(values)) / len(values), getattr(knobs, name, None)
            own = values.index(value) if value in values else None
            if own is not None:
                chances *= 1 - _LOYALTY
                chances[own] += _LOYALTY
            choice = sch.sample_categorical([*range(len(values))], chances.tolist(), own if fixed else None)
            sch.annotate(block, name, choice)
        return sch


@derived_object
class _MoveOneKnob(ms.mutator.PyMutator):
    def __init__(self, rng: random.Random) -> None:
        self._rng = rng

    def _initialize_with_tune_context(self, context: ms.TuneContext) -> None:
        pass

    def apply(self, trace: s_tir.Trace, _: Any) -> s_tir.Trace | None:
        movable = [step for step in trace.insts if step.kind.name == "SampleCategorical" and len(step.attrs[0]) > 1]
        if not movable:
            return None
        step = self._rng.choice(movable)
        others = [choice for choice in range(len(step.attrs[0])) if choice != int(trace.get_decision(step))]
        return trace.with_decision(step, self._rng.choice(others), remove_postproc=True)

    def clone(self) -> Any:
        return _MoveOneKnob(self._rng)


@derived_object
class _Scores(ms.cost_model.PyCostModel):
    """The cost model's opinion, with a taste for small steps. With few trials per task, that is worth much."""

    def __init__(self, model: Any, token: _Token, best: Any, seen: set[Any], rng: random.Random) -> None:
        self._model, self._token, self._best, self._seen, self._rng = model, token, best, seen, rng

    def predict(self, context: ms.TuneContext, candidates: list[ms.MeasureCandidate]) -> np.ndarray:
        warm = self._model.data_size >= _WARM_UP
        scores = self._model.predict(context, candidates) if warm else np.ones(len(candidates))
        for index, candidate in enumerate(candidates):
            knobs = self._token.knobs(candidate.sch)
            scores[index] += self._rng.gauss(0, _JITTER) - _STEP_COST * _distance(knobs, self._best)
            if knobs in self._seen:  # still fit to be a parent, but behind the new ones
                scores[index] /= 2
        return np.maximum(scores, 1e-3)


@derived_object
class _Extractor(ms.feature_extractor.PyFeatureExtractor):
    def __init__(self, tokens: Mapping[str, _Token]) -> None:
        self._tokens = tokens

    def extract_from(self, context: ms.TuneContext, candidates: list[ms.MeasureCandidate]) -> list[Any]:
        token = self._tokens[str(context.task_name)]
        return [tvm.runtime.tensor(_features(token.task, token.knobs(candidate.sch))) for candidate in candidates]


def _distance(knobs: Any, other: Any) -> int:
    moved = sum(getattr(other, name, value) != value for name, value in vars(knobs).items())
    return moved + _TEMPLATE_DISTANCE * (type(knobs) is not type(other))


def _features(task: Task, knobs: Any) -> np.ndarray:
    """The layer's shape, and each knob by itself, against its default and times each other knob.

    Products give the sizes of tiles and blocks, whatever a template calls their sides. Each has a hashed place.
    """
    op = task.op
    shape = [task.rows, op.channels, type(knobs) is type(task.default), _distance(knobs, task.default)]
    shape += [op.outputs, op.window.taps, op.gathers, op.residual != "none"] if isinstance(op, Conv) else [0] * 4
    sizes = {name: math.log2(v + 0.01) for name, v in dataclasses.asdict(knobs).items() if isinstance(v, int | float)}
    named = {type(knobs).__name__: 1.0, **sizes}
    for name, size in sizes.items():
        if hasattr(task.default, name):
            named[f"{name}/default"] = size - math.log2(getattr(task.default, name) + 0.01)
        if not isinstance(getattr(knobs, name), bool):
            named |= {f"{name}*{other}": size + sizes[other] for other in list(sizes)[:3] if other != name}
    row = np.zeros((1, len(shape) + _FEATURES), np.float32)
    row[0, : len(shape)] = shape
    for name, value in named.items():
        row[0, len(shape) + zlib.crc32(name.encode()) % _FEATURES] += value
    return row
