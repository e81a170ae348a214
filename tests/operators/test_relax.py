"""The TE computes in a user's own Relax graph, with the pass and without, and the examples of their page."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision
import tvm
from operator_cases import RECORDED, assert_close, name_of, random_rois, read_case
from tvm import relax, te, tirx

from tvm_mrcnn import ScheduleOperators, ops, torch_ops
from tvm_mrcnn.errors import InputError

PAGE = Path(__file__).parents[2] / "docs" / "operators.md"
both_ways = pytest.mark.parametrize("scheduled", [True, False], ids=["scheduled", "unscheduled"])


def example(index):
    names = {}
    exec(re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)[index], names)
    return names


def module_of(emit, shapes):
    """A side that is a string is symbolic."""
    sides = {side: tirx.Var(side, "int64") for shape in shapes for side in shape if isinstance(side, str)}
    inputs = [relax.Var("given", relax.TensorType([sides.get(s, s) for s in shape], "float32")) for shape in shapes]
    builder = relax.BlockBuilder()
    with builder.function("main", inputs):
        with builder.dataflow():
            output = builder.emit_output(emit(builder, *inputs))
        builder.emit_func_output(output)
    return builder.get()


def compiled(emit, shapes, scheduled=True):
    schedule, module = ScheduleOperators("llvm"), module_of(emit, shapes)
    with schedule.context():
        executable = tvm.compile(schedule(module) if scheduled else module, schedule.target)
    main = relax.VirtualMachine(executable, tvm.cpu())["main"]
    return lambda *inputs: main(*(tvm.runtime.tensor(np.asarray(given)) for given in inputs)).numpy()


def test_the_first_example():
    assert_close(example(0)["result"], np.ones((1, 16, 7, 7), np.float32))


@both_ways
def test_roi_align_of_any_size_and_its_batch_index(scheduled):
    torch.manual_seed(0)
    run = compiled(
        lambda builder, x, rois: builder.emit_te(ops.roi_align, rois=rois, input=x, output_size=(2, 3), aligned=False),
        [("n", 5, "h", "w"), ("r", 5)],
        scheduled,
    )
    for shape, count in [((2, 5, 9, 7), 6), ((1, 5, 1, 4), 1), ((3, 5, 4, 4), 0)]:
        x, rois = torch.randn(shape), random_rois(count, shape)
        assert_close(run(x, rois), torchvision.ops.roi_align(x, rois, (2, 3), 1.0, 0, False))
    for index in (3, -1, 0.5, float("nan")):
        with pytest.raises(ValueError, match="batch index"):
            run(x, torch.tensor([[0, 0, 0, 1, 1], [index, 0, 0, 1, 1.0]]))


@both_ways
def test_a_list_of_boxes_per_image(scheduled):
    torch.manual_seed(0)
    run = compiled(
        lambda builder, x, *boxes: builder.emit_te(ops.roi_align, x, list(boxes), (6, 9), 1.0, 2),
        [(3, 3, 10, 10), ("first", 4), ("second", 4), (2, 4)],
        scheduled,
    )
    x = torch.randn(3, 3, 10, 10)
    for counts in [(3, 1, 2), (0, 4, 2), (1, 0, 2)]:
        boxes = [random_rois(count, x.shape)[:, 1:].contiguous() for count in counts]
        assert_close(run(x, *boxes), torchvision.ops.roi_align(x, boxes, (6, 9), 1.0, 2, True))


@both_ways
def test_dcn_v1_of_any_size(scheduled):
    torch.manual_seed(0)
    run = compiled(
        lambda builder, x, offset, weight: builder.emit_te(
            ops.modulated_deform_conv2d, x, offset, None, weight, None, (2, 1), 1, groups=2, deform_groups=3
        ),
        [("n", 6, "h", "w"), ("n", 36, "ho", "wo"), (4, 3, 3, 2)],
        scheduled,
    )
    for images, height, width in [(1, 7, 5), (3, 1, 2)]:
        x, weight = torch.randn(images, 6, height, width), torch.randn(4, 3, 3, 2)
        offset = 2 * torch.randn(images, 36, (height + 1) // 2, width + 1)
        assert_close(run(x, offset, weight), torchvision.ops.deform_conv2d(x, offset, weight, None, (2, 1), 1))
    with pytest.raises((RuntimeError, ValueError), match=r"(?i)match|offset"):
        run(x, offset[:, :, :, :1].contiguous(), weight)


def learned(module):
    for parameter in module.parameters():
        torch.nn.init.normal_(parameter, std=0.2)
    return {name: relax.const(tensor.numpy()) for name, tensor in module.state_dict().items()}


@torch.no_grad()
def test_the_pack_examples():
    torch.manual_seed(0)
    conv, pool = torch_ops.ModulatedDeformConv2dPack(4, 6, 3, padding=1), torch_ops.ModulatedDeformRoIPoolPack(3, 6, 8)
    packs, x, rois = example(1), torch.randn(2, 4, 8, 9), random_rois(5, (2, 4, 8, 9))

    def emit(builder, x, rois):
        y = packs["conv_pack"](builder, x, learned(conv), padding=1)
        return packs["pool_pack"](builder, y, rois, learned(pool), 3)

    assert_close(compiled(emit, [(2, 4, "h", "w"), ("r", 5)])(x, rois), pool(conv(x), rois))


@pytest.mark.parametrize("target", ["llvm", "aarch64", tvm.target.Target({"kind": "llvm", "mcpu": "generic"})])
def test_the_pass_leaves_nothing_of_ours_unscheduled(target):
    module = module_of(lambda builder, *given: builder.emit_te(ops.roi_align, *given, 7), [(1, 8, 9, 9), (4, 5)])
    before = module.script()
    kernels = [func for func in ScheduleOperators(target)(module).functions.values() if isinstance(func, tirx.PrimFunc)]
    assert len(kernels) > 1 and all(func.attrs["tirx.is_scheduled"] for func in kernels)
    assert module.script() == before


def test_the_kernels_survive_fusion_and_the_default_options():
    def emit(builder, x, offset, weight, rois):
        y = builder.emit_te(ops.modulated_deform_conv2d, builder.emit(relax.op.nn.relu(x)), offset, None, weight)
        return builder.emit(relax.op.negative(builder.emit_te(ops.roi_align, y, rois, 2)))

    torch.manual_seed(0)
    given = [torch.randn(1, 3, 6, 7), torch.randn(1, 2, 6, 7), torch.randn(64, 3, 1, 1), random_rois(3, (1, 3, 6, 7))]
    schedule = ScheduleOperators()
    module = relax.get_pipeline("zero")(schedule(module_of(emit, [tensor.shape for tensor in given])))
    main = relax.VirtualMachine(tvm.compile(module, schedule.target), tvm.cpu())["main"]
    y = torchvision.ops.deform_conv2d(given[0].relu(), *given[1:3])
    expected = -torchvision.ops.roi_align(y, given[3], 2, aligned=True)
    assert_close(main(*(tvm.runtime.tensor(tensor.numpy()) for tensor in given)).numpy(), expected)


def test_an_operator_inside_a_larger_compute_stays_right():
    def doubled(x, rois):
        pooled = ops.roi_align(x, rois, 2, sampling_ratio=1)
        return te.compute(pooled.shape, lambda *at: 2 * pooled[at])

    with pytest.warns(UserWarning, match="emit_te of its own"):
        run = compiled(lambda builder, *given: builder.emit_te(doubled, *given), [(1, 2, 5, 5), (3, 5)])
    x, rois = torch.randn(1, 2, 5, 5), random_rois(3, (1, 2, 5, 5))
    assert_close(run(x, rois), 2 * torchvision.ops.roi_align(x, rois, 2, 1.0, 1, True))


def test_wrong_arguments_are_named():
    x, rois = te.placeholder((1, 4, 5, 5)), te.placeholder((3, 5))
    for call, message in [
        (lambda: ops.roi_align(te.placeholder((4, 5, 5)), rois, 2), "4D"),
        (lambda: ops.roi_align(te.placeholder((1, 4, 5, 5), "float16"), rois, 2), "float32"),
        (lambda: ops.roi_align(te.placeholder((1, te.var("c"), 5, 5)), rois, 2), "constant"),
        (lambda: ops.roi_align(x, te.placeholder((3, 4)), 2), "RoIs must have the shape"),
        (lambda: ops.roi_align(x, rois, 2, pool_mode="sum"), "pool_mode"),
        (lambda: ops.deform_roi_pool(x, rois, te.placeholder((2, 2, 2, 2)), 2), "offset must have the shape"),
        (lambda: ops.modulated_deform_conv2d(x, x, None, te.placeholder((2, 4, 7, 7))), "too small"),
    ]:
        with pytest.raises(InputError, match=message):
            call()


def recorded_output(path, scheduled):
    name, settings, arrays = read_case(path)
    state = {key[6:]: relax.const(array) for key, array in arrays.items() if key.startswith("state/")}
    keys = [key for key in ("input", "rois", "offset", "mask", "weight", "bias") if key in arrays]

    def emit(builder, *inputs):
        if name == "ModulatedDeformConv2dPack":
            names = ("stride", "padding", "dilation", "groups", "deform_groups")
            return example(1)["conv_pack"](builder, *inputs, state, *map(settings.get, names))
        if name.endswith("Pack"):
            del settings["output_channels"], settings["deform_fc_channels"]
            return example(1)["pool_pack"](builder, *inputs, state, **settings)
        absent = {"roi_align": {}, "deform_roi_pool": {"offset": None}}.get(name, {"mask": None})
        operator = getattr(ops, name, ops.modulated_deform_conv2d)
        return builder.emit_te(operator, **absent | dict(zip(keys, inputs, strict=True)), **settings)

    run = compiled(emit, [arrays[key].shape for key in keys], scheduled)
    assert_close(run(*map(arrays.get, keys)), arrays["output"])


@pytest.mark.shared
@pytest.mark.parametrize("path", [path for path in RECORDED if path.stem.startswith("module_")], ids=name_of)
def test_recorded_packs(path):
    recorded_output(path, scheduled=True)


@pytest.mark.full
@both_ways
@pytest.mark.parametrize("path", RECORDED, ids=name_of)
def test_every_recorded_output(path, scheduled):
    recorded_output(path, scheduled)
