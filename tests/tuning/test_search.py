import math

import pytest

from tvm_mrcnn import checkpoints
from tvm_mrcnn.compiler.knobs import space_of
from tvm_mrcnn.ops.roi_pool import RoiPool
from tvm_mrcnn.tuning.history import History
from tvm_mrcnn.tuning.planner import record_of
from tvm_mrcnn.tuning.search import Search
from tvm_mrcnn.tuning.standalone import operator_task
from tvm_mrcnn.tuning.tasks import model_tasks


def test_the_search_finds_the_other_algorithm_and_its_knobs(target):
    task = operator_task("conv2d", "1,64,40,40", {}, target, "fp32")
    search = Search([task], {task: space_of(task.op, task.default, target)}, "xgboost", seed=0)

    def ratio(knobs):
        return (
            1.0
            if type(knobs) is type(task.default)
            else 0.5 + 0.1 * abs(math.log2(knobs.tiles / 12)) + knobs.unroll / 40
        )

    ratios = {task.default: 1.0}
    for _ in range(10):
        search.learn({task: ratios})
        proposed = search.propose(task, ratios, set(ratios), 24)[:4]
        assert len(proposed) == 4 and not set(proposed) & set(ratios)
        ratios |= {knobs: ratio(knobs) for knobs in proposed}
    assert min(ratios.values()) < 0.62


def test_trials_go_where_the_time_is(target):
    tasks = [operator_task("conv2d", shape, {}, target, "fp32") for shape in ("1,64,40,40", "1,16,8,8")]
    times = [1e-3, 9e-3]  # against their arithmetic
    records = [
        record_of(t, t.default, target, "", 1, default_seconds=s, ratio=1.0) for t, s in zip(tasks, times, strict=True)
    ]
    history = History(tasks, target, records, pytest.fail)
    planned = dict.fromkeys(history.tasks, 0)
    for _ in range(96):
        planned[history.most_promising(planned)[0]] += 1
    assert list(planned.values()) == [8, 88]


def test_tasks_have_the_sizes_of_torchvisions_layers(target, tiny_model):
    import tiny_models
    import torch

    shapes = []
    hook = tiny_model.rpn.head.conv.register_forward_pre_hook(lambda _, x: shapes.append((1, *x[0].shape[2:])))
    with torch.no_grad():
        tiny_model([tiny_models.as_tensor(tiny_models.picture(96, 128))])
    hook.remove()
    spec = checkpoints.from_state(tiny_model.state_dict(), tiny_models.SIZES)
    tasks = {task.name: task for task in model_tasks(spec, target, "fp32")}
    assert tasks["rpn.conv0"].calls == tuple((shape, 1) for shape in shapes)
    assert isinstance(tasks["box.pool"].op, RoiPool)
    assert len({task.key for task in tasks.values()}) == len(tasks)
