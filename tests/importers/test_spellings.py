"""The many ways in which users and exporters write the same steps, against PyTorch and torchvision."""

import math
import warnings

import onnx
import pytest
import torch
import torchvision
from imported_models import Function, assert_close, compiled
from onnx import TensorProto, helper, numpy_helper
from torch import nn
from torch.export import Dim
from torch.nn import functional as F

from tvm_mrcnn import Module, compile_model, importers
from tvm_mrcnn.errors import CheckpointError, InputError


def box_steps(x, boxes):
    low, high = boxes.unflatten(1, (2, 2)).aminmax(dim=1)
    wide = boxes > 0
    return (
        torch.vstack([torch.hstack([low, high]), boxes.narrow(1, 0, 2).tile(1, 2)]).T,
        torch.column_stack([boxes[:, 0], boxes.round(), boxes.trunc(), boxes.sign()]),
        boxes * (x.shape[2] / x.shape[3]) + 1 / x.shape[2],
        boxes.gather(1, boxes.long() % 4),
        torch.stack([wide.any(1), wide.all(1), wide[:, 0] ^ wide[:, 1]]),
        boxes.masked_select(wide),
        boxes.prod(1),
        F.pixel_shuffle(x, 2).movedim(1, -1),
    )


def test_steps_that_prepare_boxes(tmp_path):
    torch.manual_seed(0)
    module = compiled(Function(box_steps), (torch.rand(1, 4, 5, 6), torch.randn(5, 4)), [[2, 3], [0]], tmp_path, "live")
    for count in (0, 1, 40):
        inputs = torch.rand(1, 4, 7, 3), torch.randint(-9, 9, (count, 4)) / 2
        assert_close(module(*inputs), box_steps(*inputs))


def test_formulas_that_use_an_operand_or_an_index_twice(tmp_path):
    def run(x, rows, row):
        y = F.leaky_relu(x, 0.3)
        return (
            x.flatten()[rows],
            torch.cat([x, -x])[rows % 3],
            F.pad(x, (1, 1, 1, 1), "reflect")[:, rows],
            y % 2,
            x.flatten(0, 1)[-2],
            F.layer_norm(x.index_select(0, row)[0], [5]),
        )

    torch.manual_seed(0)
    inputs = torch.randn(3, 4, 5), torch.tensor([3, -1, 0]), torch.tensor(1)
    assert_close(compiled(Function(run), inputs, [[0], [], []], tmp_path, "live")(*inputs), run(*inputs))


def test_pooling_from_several_maps(tmp_path):
    def run(fine, coarse, boxes, pool):
        return pool({"0": fine, "1": coarse}, [boxes], [(64, 64)])

    torch.manual_seed(0)
    model = Function(
        run, pool=torchvision.ops.MultiScaleRoIAlign(["0", "1"], 3, 2, canonical_scale=32, canonical_level=3)
    )
    boxes = torch.tensor([[0, 0, 32, 32], [3, 4, 9, 20], [5, 1, 60, 50], [0, 0, 31.9, 32]])
    inputs = torch.rand(1, 3, 16, 16), torch.rand(1, 3, 8, 8), boxes
    module = compiled(model, inputs, [[], [], []], tmp_path, "live")
    for each in (boxes, boxes / 8):  # the second leaves a map without boxes
        assert_close(module(*inputs[:2], each), model(*inputs[:2], each))


@pytest.mark.parametrize(
    ("function", "same_path", "other_paths"),
    [
        (lambda x, y: x + 1 if x.shape[0] % 2 == 0 else x - 1, [(8, 9), (0, 1)], [(7, 3)]),
        (lambda x, y: x + 1 if x.shape[0] > y.shape[0] else x - 1, [(5, 4), (3, 0)], [(5, 5), (4, 9)]),
        (lambda x, y: x + 1 if x.shape[0] != y.shape[0] ** 2 else x - 1, [(8, 3), (10, 3)], [(9, 3)]),
        (lambda x, y: x.split(y.shape[0])[-1], [(10, 5)], [(11, 5), (5, 5)]),
    ],
    ids=["parity", "order", "a square", "parts"],
)
def test_sizes_for_which_the_trace_does_not_hold_are_refused(function, same_path, other_paths, tmp_path):
    module = compiled(Function(function), (torch.rand(6), torch.rand(3)), [[0], [0]], tmp_path, "live")
    for lengths in same_path:
        inputs = [torch.rand(length) for length in lengths]
        assert_close(module(*inputs), function(*inputs))
    for lengths in other_paths:
        with pytest.raises(InputError):
            module(*map(torch.rand, lengths))


def test_derived_sizes_are_checked(tmp_path):
    model, half = Function(lambda x: x + 1 if x.shape[0] % 2 else x - 1), Dim("half", max=100)
    free = (({0: 2 * half + 1},),)
    module = Module.load(compile_model(model, out=tmp_path, example_inputs=(torch.rand(7),), dynamic_shapes=free))
    assert_close(module(x := torch.rand(9)), model(x))
    with pytest.raises(InputError, match="cannot take"):
        module(torch.rand(8))


def test_a_test_of_sizes_that_cannot_be_checked_is_named():
    model = Function(lambda x: x + 1 if x.shape[0] / x.shape[1] < 1.5 else x)
    with pytest.raises(CheckpointError, match=r"not in whole numbers: test_spellings\.py:\d+"):
        importers.load(model, {}, None, (torch.rand(4, 5),), (({0: Dim.DYNAMIC, 1: Dim.DYNAMIC},),))


def test_inputs_and_outputs_that_are_no_tensors(tmp_path):
    model = Function(lambda x, mask, mode, twice: (None, x * 2 if mask is None and mode == "a" and twice else x))
    x = torch.rand(3)
    module = Module.load(compile_model(model, out=tmp_path, example_inputs=(x, None, "a", True)))
    assert_close(module(x), model(x, None, "a", True)[1])
    with pytest.raises(CheckpointError, match="returns no tensor"):
        importers.load(Function(lambda x: None), {}, None, (x,))
    with pytest.raises(InputError, match="example_inputs holds a PosixPath"):
        importers.load(model, {}, None, (tmp_path,))


def test_infinite_extremes_and_scales_near_one(tmp_path):
    def run(x, y):
        return F.interpolate(x, scale_factor=1.1, mode="bilinear"), y.amax(1), y.amin(1), y.amax((2, 3))

    y = torch.tensor([math.inf, -math.inf]).view(2, 1, 1, 1).repeat(1, 2, 2, 2)
    module = compiled(Function(run), (torch.rand(1, 2, 13, 15), y), [[2, 3], []], tmp_path, "live")
    for x in (torch.rand(1, 2, 9, 25), torch.rand(1, 2, 7, 5)):
        assert_close(module(x, y), run(x, y))


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_decomposed_program(tmp_path):
    torch.manual_seed(0)
    maps = [nn.Conv2d(3, 4, 3, 2, 1), nn.GroupNorm(2, 4), nn.ConvTranspose2d(4, 2, 2, 2), nn.MaxPool2d(2)]
    model, x = nn.Sequential(*maps, nn.Linear(5, 6), nn.LayerNorm(6), nn.Softmax(1)).eval(), torch.randn(2, 3, 8, 10)
    program = torch.export.export(model, (x,)).run_decompositions()
    assert_close(Module.load(compile_model(program, out=tmp_path))(x), model(x))


@pytest.mark.shared
def test_assignment_through_a_mask_in_onnx(tmp_path):
    def upright(boxes):
        boxes, wrong = boxes.clone(), boxes[:, 2] < boxes[:, 0]
        boxes[wrong] = boxes[wrong][:, [2, 1, 0, 3]]
        wrong = boxes[:, 3] < boxes[:, 1]
        boxes[wrong, 1], boxes[wrong, 3] = boxes[wrong, 3], boxes[wrong, 1]
        boxes[boxes > 0.9] = 0
        return boxes

    torch.manual_seed(0)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        free = (({0: Dim.DYNAMIC},),)
        torch.onnx.export(Function(upright).eval(), (torch.rand(9, 4),), tmp_path / "m.onnx", dynamic_shapes=free)
    module = Module.load(compile_model(tmp_path / "m.onnx", out=tmp_path / "out"))
    for boxes in (torch.rand(30, 4), torch.rand(0, 4), torch.tensor([[0.5, 0.4, 0.2, 0.1]]), torch.zeros(2, 4)):
        assert_close(module(boxes), upright(boxes))


def mmcv_file(path, nodes, inputs, constants):
    graph = helper.make_graph(
        nodes,
        "graph",
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, x.shape) for name, x in inputs.items()],
        [helper.make_empty_tensor_value_info(node.output[0]) for node in nodes],
        [numpy_helper.from_array(x.numpy(), name) for name, x in constants.items()],
    )
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 11)]), path)
    return path


def test_mmcv_s_nodes_in_every_domain_and_spelling(tmp_path):
    torch.manual_seed(0)
    x, offsets, mask, weight = map(torch.randn, [(1, 4, 6, 7), (1, 36, 6, 7), (1, 18, 6, 7), (6, 2, 3, 3)])
    rois, window = torch.tensor([[0, 1, 2, 9.5, 11]]), {"stride": [1, 1], "padding": [1, 1], "dilation": [1, 1]}
    plain, modulated = ["x", "offsets", "weight"], ["x", "offsets", "mask", "weight"]
    pooling = {"output_height": 2, "output_width": 3, "spatial_scale": 0.5, "sampling_ratio": 2, "mode": "avg"}
    nodes = [
        helper.make_node("MMCVDeformConv2d", plain, ["a"], group=2, deformable_group=2, bias=0, **window),
        helper.make_node(
            "MMCVModulatedDeformConv2d", modulated, ["b"], "", "", "mmdeploy", groups=2, deform_groups=2, **window
        ),
        helper.make_node("MMCVRoiAlign", ["x", "rois"], ["c"], domain="mmcv", aligned=1, **pooling),
    ]
    inputs = {"x": x, "offsets": offsets, "mask": mask, "rois": rois}
    path = mmcv_file(tmp_path / "m.onnx", nodes, inputs, {"weight": weight})
    expected = [torchvision.ops.deform_conv2d(x, offsets, weight, padding=1, mask=each) for each in (None, mask)]
    expected.append(torchvision.ops.roi_align(x, rois, (2, 3), 0.5, 2, aligned=True))
    assert_close(Module.load(compile_model(path, out=tmp_path / "out"))(**inputs), tuple(expected))

    odd = helper.make_node("MMCVDeformConv2d", plain, ["a"], "first", domain="mmcv", layout="NHWC")
    with pytest.raises(CheckpointError, match=r"unexpected keyword argument 'layout'\): first"):
        importers.load(mmcv_file(path, [odd], inputs, {"weight": weight}), {})
