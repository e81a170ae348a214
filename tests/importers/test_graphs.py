"""PyTorch modules as graphs of arrays, live and through ONNX, against PyTorch."""

import pickle
import warnings

import numpy as np
import pytest
import torch
import torchvision
from imported_models import Function, assert_close, compiled
from torch import nn
from torch.export import Dim
from torch.nn import functional as F

from tvm_mrcnn import Module, compile_model, torch_ops
from tvm_mrcnn.errors import InputError


class BoxesToRois(nn.Module):
    """Swaps inverted corners in place through index lists, and joins the boxes of two maps."""

    def forward(self, x, first, second):
        rois = []
        for image, boxes in enumerate((first, second)):
            fixed = boxes.flatten(end_dim=-2).clone()
            for low, high in ((0, 2), (1, 3)):
                wrong = fixed[:, high] < fixed[:, low]
                rows = torch.arange(wrong.numel()).view(wrong.shape)[wrong]
                fixed[:, low][rows], fixed[:, high][rows] = fixed[:, high][rows], fixed[:, low][rows]
            fixed = fixed.view(boxes.shape) * torch.ones(1)
            rois.append(torch.cat([torch.full_like(fixed[:, :1], image), fixed], dim=1))
        return torchvision.ops.roi_align(x, torch.cat(rois), output_size=(6, 9), spatial_scale=1.0, sampling_ratio=2)


@pytest.fixture(scope="module")
def boxes_module(tmp_path_factory):
    inputs = torch.rand(2, 3, 10, 10), torch.rand(10, 4), torch.rand(7, 4)
    return compiled(BoxesToRois(), inputs, [[2, 3], [0], [0]], tmp_path_factory.mktemp("boxes"), "live")


@pytest.mark.parametrize("counts", [(10, 10), (1, 300), (0, 3), (0, 0)], ids=str)
def test_inverted_boxes_as_an_input(boxes_module, counts):
    torch.manual_seed(0)
    inputs = torch.rand(2, 3, 12, 9), *(torch.rand(count, 4) * 12 for count in counts)
    assert_close(boxes_module(*(x.numpy() for x in inputs)), BoxesToRois()(*inputs))
    upright = [inputs[0], *(boxes.sort().values for boxes in inputs[1:])]
    assert_close(boxes_module(*upright), BoxesToRois()(*upright))


@pytest.mark.full
def test_inverted_boxes_through_onnx(tmp_path):
    """By the default exporter. The tracing one writes a graph for this module that ONNX Runtime cannot run either."""
    torch.manual_seed(0)
    model, x, path = BoxesToRois().eval(), torch.rand(2, 3, 10, 10), tmp_path / "model.onnx"
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        free = [{}, {0: Dim.DYNAMIC}, {0: Dim.DYNAMIC}]
        torch.onnx.export(model, (x, torch.rand(10, 4), torch.rand(7, 4)), path, dynamic_shapes=free)
    inputs = x, torch.rand(30, 4) * 9, torch.rand(3, 4) * 9
    assert_close(Module.load(compile_model(path, out=tmp_path / "out"))(*inputs), model(*inputs))


def test_arrays_by_name_and_after_pickling(boxes_module):
    x, first, second = torch.rand(2, 3, 10, 10), torch.rand(3, 4) * 9, torch.rand(4, 4) * 9
    expected = BoxesToRois()(x, first, second)
    assert isinstance(boxes_module, Module) and boxes_module.input_names == ("x", "first", "second")
    assert_close(boxes_module(x, second=second.tolist(), first=np.asfortranarray(first.double())), expected)
    assert_close(pickle.loads(pickle.dumps(boxes_module))(x, first, second), expected)


def test_wrong_arrays_are_named(boxes_module):
    x, boxes = np.zeros((2, 3, 5, 5), np.float32), np.zeros((1, 4), np.float32)
    for inputs, named, message in [
        ((x, boxes), {}, "takes the arrays x, first, second"),
        ((x, boxes, boxes), {"first": boxes}, "takes the arrays"),
        ((x, boxes, boxes[:, :3]), {}, r"second must have the shape .*4\), not \(1, 3\)"),
        ((x[0], boxes, boxes), {}, "x must have the shape"),
        (("picture.jpg", boxes, boxes), {}, "x must be of float32"),
        ((x[:, :, :0], boxes, boxes), {}, r"cannot take x \(2, 3, 0, 5\)"),
    ]:
        with pytest.raises(InputError, match=message):
            boxes_module(*inputs, **named)


def deformable():
    def run(x, rois, v2, v1, pool, offsets, theirs):
        y = v1(v2(x).relu())
        z = theirs(y, offsets(y))
        return z, pool(z, rois), torch_ops.roi_align(z, rois, (2, 3), 0.5)

    layers = {
        "v2": torch_ops.ModulatedDeformConv2dPack(6, 8, 3, padding=1, deform_groups=2),
        "v1": torch_ops.DeformConv2dPack(8, 8, 3, stride=2, padding=1, groups=2),
        "pool": torch_ops.ModulatedDeformRoIPoolPack(3, 5, 16, spatial_scale=0.5),
        "offsets": nn.Conv2d(8, 6, (1, 3)),
        "theirs": torchvision.ops.DeformConv2d(8, 5, (1, 3)),
    }
    model = Function(run, **layers)
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.2)
    return model.eval()


@pytest.mark.parametrize("route", ["live", pytest.param("onnx", marks=pytest.mark.shared)])
def test_deformable_operators(route, tmp_path):
    def inputs(images, height, width, count):
        corners = (torch.rand(count, 2, 2) * 14).sort(1).values.flatten(1)
        return torch.randn(images, 6, height, width), torch.cat([torch.randint(images, (count, 1)), corners], 1)

    torch.manual_seed(0)
    model = deformable()
    if route == "onnx":  # the tracing exporter has no node for torchvision's operator
        model.layers["theirs"] = Function(lambda y, offsets: y[:, :5] + offsets[:, :5, :, :1])
    module = compiled(model, inputs(2, 12, 15, 4), [[0, 2, 3], [0]], tmp_path, route)
    for case in (inputs(2, 12, 15, 4), inputs(3, 17, 10, 9)):
        assert_close(module(*case), model(*case))


def layers():
    def run(x, strided, wide, norm, up, linear, layer_norm, same):
        y = F.hardswish(strided(x))
        z = F.gelu(linear(layer_norm(F.silu(wide(y)).permute(0, 2, 3, 1)))).permute(0, 3, 1, 2) + y
        return (
            z * F.hardsigmoid(z.mean((2, 3), keepdim=True)),
            F.relu6(up(norm(z))),
            F.max_pool2d(y, 3, 2, 1, ceil_mode=True),
            F.avg_pool2d(y, 3, 2, 1, count_include_pad=False),
            F.interpolate(y, size=x.shape[2:], mode="bilinear"),
            F.interpolate(y, size=x.shape[2:]) + x,
            F.leaky_relu(same(torch.cat([F.pad(y, (1, 2, 0, 1)), F.pad(y, (2, 1, 1, 0), "reflect")], 1))),
            y.flatten(2).softmax(-1).amax(1),
        )

    return Function(
        run,
        strided=nn.Conv2d(20, 20, 5, 2, 2, groups=20),
        wide=nn.Conv2d(20, 20, 3, 1, 2, dilation=2, groups=20),
        norm=nn.GroupNorm(4, 20),
        up=nn.ConvTranspose2d(20, 3, 3, 2, 1, output_padding=1),
        linear=nn.Linear(20, 20),
        layer_norm=nn.LayerNorm(20),
        same=nn.Conv2d(40, 4, (2, 3), padding="same"),
    ).eval()


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("route", ["live", pytest.param("onnx", marks=pytest.mark.shared)])
def test_layers(route, tmp_path):
    torch.manual_seed(0)
    model = layers()
    module = compiled(model, (torch.randn(2, 20, 14, 19),), [[0, 2, 3]], tmp_path, route)
    for x in (torch.randn(2, 20, 14, 19) * 4, torch.randn(1, 20, 9, 38)):
        assert_close(module(x), model(x))


def rearranged(x, rows):
    changed = x.clone()
    changed[changed > 1] = 0
    changed[1:, ::2] += 3
    changed[rows, :, rows] = x[0, :, 0]
    first, second = x.chunk(2, -1)
    return (
        changed,
        x[:, rows, rows],
        x[x[:, 0, 0] > 0].sum(0),
        torch.stack([first.flip(1), second[:, :, -2:].repeat(1, 1, 1)], 1).reshape(-1, 5),
        torch.where(x > 0, x**2, -x).clamp(max=1) @ x.transpose(1, 2),
        (x > 0) & ~(x > 1),
        (rows * 3 - 1) // 2 % 3,
        x.max(),
    )


@pytest.mark.shared
def test_indexing(tmp_path):
    torch.manual_seed(0)
    rows = torch.tensor([2, -1, 0])
    module = compiled(Function(rearranged), (torch.randn(6, 5, 4), rows), [[0], []], tmp_path, "live")
    for x in (torch.randn(6, 5, 4), torch.randn(9, 5, 4)):
        assert_close(module(x, rows), rearranged(x, rows))
