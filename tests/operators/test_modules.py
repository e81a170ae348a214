"""`torch_ops` as a stand-in for mmcv's classes, and as a citizen of PyTorch."""

import copy
import io
import pickle
from pathlib import Path

import onnx
import onnxruntime
import pytest
import torch
from operator_cases import assert_close, random_rois
from torch import nn

from tvm_mrcnn import torch_ops
from tvm_mrcnn.errors import InputError
from tvm_mrcnn.torch_ops import _devices

CONV_PACKS = [torch_ops.DeformConv2dPack, torch_ops.ModulatedDeformConv2dPack]


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.v2 = torch_ops.ModulatedDeformConv2dPack(4, 6, 3, padding=1)
        self.v1 = torch_ops.DeformConv2dPack(6, 6, 1)
        self.align = torch_ops.RoIAlign((3, 2))
        self.pool = torch_ops.ModulatedDeformRoIPoolPack((3, 2), 6, 8, sampling_ratio=1, gamma=0.2)
        for parameter in self.parameters():
            nn.init.normal_(parameter, std=0.2)

    def forward(self, x, rois):
        x = self.v1(self.v2(x))
        return self.align(x, rois) + self.pool(x, rois)


def inputs(shape=(2, 4, 8, 9), count=5):
    return torch.randn(shape), random_rois(count, shape)


def gradients(net, run, *given):
    return torch.autograd.grad(run(*given).float().square().mean(), list(net.parameters()))


@pytest.fixture
def net():
    torch.manual_seed(0)
    return Net()


def test_parameter_names_and_initial_values():
    v2, v1 = torch_ops.ModulatedDeformConv2dPack(32, 48, (3, 2), groups=2), torch_ops.DeformConv2dPack(32, 48, 3)
    assert list(v2.state_dict()) == ["weight", "bias", "conv_offset.weight", "conv_offset.bias"]
    assert list(v1.state_dict()) == ["weight", "conv_offset.weight", "conv_offset.bias"]
    assert v2.weight.abs().max().item() == pytest.approx((32 * 6) ** -0.5, rel=0.01)
    assert v1.weight.abs().max().item() == pytest.approx((6 / (32 * 9)) ** 0.5, rel=0.01)
    assert not any(p.any() for p in (v2.bias, *v2.conv_offset.parameters(), *v1.conv_offset.parameters()))
    pool = torch_ops.ModulatedDeformRoIPoolPack(3, 4, 8)
    assert {key.rpartition(".")[0]: bool(tensor.any()) for key, tensor in pool.state_dict().items()} == {
        **{"offset_fc.0": True, "offset_fc.2": True, "offset_fc.4": False},
        **{"mask_fc.0": True, "mask_fc.2": False},
    }


def test_a_new_pack_is_a_plain_convolution_at_half_strength():
    pack, x = torch_ops.ModulatedDeformConv2dPack(4, 6, 3, padding=1), torch.randn(1, 4, 2, 1)
    assert_close(pack(x), nn.functional.conv2d(x, pack.weight, padding=1) / 2)


@pytest.mark.parametrize("kind", CONV_PACKS)
def test_the_old_offset_keys_load(kind):
    model = nn.Sequential(nn.ModuleDict({"conv2": kind(4, 6, 3)}))
    state = {key: torch.randn_like(tensor) for key, tensor in model.state_dict().items()}
    old = {key.replace(".conv_offset", "_offset"): tensor for key, tensor in state.items()}
    assert "0.conv2_offset.weight" in old
    model.load_state_dict(old)
    assert all(torch.equal(tensor, state[key]) for key, tensor in model.state_dict().items())
    assert model.state_dict()._metadata["0.conv2"]["version"] == 2


def test_former_argument_names():
    with pytest.deprecated_call():
        assert torch_ops.ModulatedDeformConv2dPack(4, 4, 3, deformable_groups=2).conv_offset.out_channels == 54
    with pytest.deprecated_call():
        layer = torch_ops.RoIAlign(out_size=7, sample_num=2)
    assert repr(layer) == (
        "RoIAlign(output_size=(7, 7), spatial_scale=1.0, sampling_ratio=2, pool_mode=avg, aligned=True, "
        "use_torchvision=False)"
    )


def test_errors():
    x, offset, mask = torch.zeros(1, 4, 5, 5), torch.zeros(1, 18, 3, 3), torch.zeros(1, 9, 3, 3)
    v2, v1, rois = torch_ops.ModulatedDeformConv2d(4, 6, 3), torch_ops.DeformConv2d(4, 6, 3), torch.zeros(1, 5)
    for call, kind, message in [
        (lambda: v2(x[0], offset, mask), ValueError, "Expected 4D tensor as input, got 3D"),
        (lambda: v1(x[0], offset), ValueError, "Expected 4D tensor as input, got 3D"),
        (lambda: v2(x[..., :2], offset, mask), ValueError, r"too small \(output would be 1x6x3x0\)"),
        (lambda: v2(x, offset[..., :2], mask), InputError, "offset must have the shape"),
        (lambda: v2(x, offset, mask[:, :8]), InputError, "mask must have the shape"),
        (lambda: v2(x[:, :3], offset, mask), InputError, "does not fit 3 input channels"),
        (lambda: torch_ops.DeformConv2d(4, 6, 3, bias=True), AssertionError, "not supported"),
        (lambda: torch_ops.DeformConv2d(4, 6, 3, groups=4), AssertionError, "out_channels 6"),
        (lambda: torch_ops.roi_align(x, rois[:, :4], 2), AssertionError, "RoI must be"),
        (lambda: torch_ops.roi_align(x, rois, 2, pool_mode="sum"), AssertionError, "pool_mode"),
        (lambda: torch_ops.roi_align(x.long(), rois, 2), InputError, "floating-point"),
        (lambda: torch_ops.roi_align(x[..., :0], rois, 2), InputError, "empty"),
        (lambda: torch_ops.deform_roi_pool(x, rois, offset, 3), InputError, "must have the shape"),
        (lambda: torch_ops.DeformRoIPoolPack(2, 3)(x, rois), AssertionError, "3 channels"),
        (lambda: _devices.device(torch.device("mps")), InputError, "no kernels for tensors on mps"),
    ]:
        with pytest.raises(kind, match=message):
            call()


def test_no_rois(net):
    output = net(*inputs(count=0))
    assert output.shape == (0, 6, 3, 2)
    output.sum().backward()
    assert not net.v2.weight.grad.any()


def test_any_layout_and_type(net):
    x, rois = inputs((2, 16, 8, 9))
    expected = net.align(x, rois)
    shifted = torch.empty(x.numel() + 1)[1:].view(2, 8, 9, 16).permute(0, 3, 1, 2).copy_(x)
    for same in (x.to(memory_format=torch.channels_last), x.mT.contiguous().mT, shifted, x.double()):
        output = net.align(same, rois.to(same.dtype))
        assert output.is_contiguous() and output.dtype == same.dtype and torch.equal(output.float(), expected)
    x = x[:, :4].contiguous()
    last = net.v2(x.to(memory_format=torch.channels_last))
    assert net.v2(x).is_contiguous() and last.is_contiguous(memory_format=torch.channels_last)
    assert_close(last, net.v2(x))


def test_copies_and_pickles(net):
    given = inputs()
    assert torch.equal(pickle.loads(pickle.dumps(copy.deepcopy(net)))(*given), net(*given))


def test_the_operators_pass_opcheck():
    x, rois = inputs()
    x, offset, mask = (t.requires_grad_() for t in (x, torch.randn(2, 18, 8, 9), torch.rand(2, 9, 8, 9)))
    layer = torch.randn(6, 4, 3, 3, requires_grad=True), torch.randn(6, requires_grad=True)
    torch.library.opcheck(torch.ops.tvm_mrcnn.deform_conv2d, (x, offset, mask, *layer, [1, 1], [1, 1], [1, 1], 1, 1))
    for moves in (None, torch.randn(5, 2, 3, 2, requires_grad=True)):
        torch.library.opcheck(torch.ops.tvm_mrcnn.roi_pool, (x, rois, moves, [3, 2], 1.0, 1, "avg", True, 0.2))


def test_autocast(net):
    given = inputs()
    with torch.autocast("cpu"):
        output, found = net(*given), gradients(net, net, *given)
    assert output.dtype == torch.bfloat16 and all(gradient.dtype == torch.float32 for gradient in found)
    assert (output - net(*given)).abs().max() < 0.02
    exact = gradients(net, net, *given)
    assert torch.cosine_similarity(*map(nn.utils.parameters_to_vector, (found, exact)), dim=0) > 0.99


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.full)])
def test_torch_compile(net, backend):
    compiled = torch.compile(net, backend=backend, fullgraph=True, dynamic=True)
    for given in (inputs(), inputs((3, 4, 7, 11), 8)):
        assert_close(compiled(*given), net(*given))
        for pair in zip(gradients(net, compiled, *given), gradients(net, net, *given), strict=True):
            assert_close(*pair)


def test_torch_export(net):
    free = torch.export.Dim.DYNAMIC
    program = torch.export.export(net, inputs(), dynamic_shapes=({0: free, 2: free, 3: free}, {0: free}))
    given = inputs((3, 4, 7, 11), 8)
    assert torch.equal(program.module()(*given), net(*given))


def exported(model, given, dynamo, **options):
    if dynamo:
        return torch.onnx.export(model.eval(), given, dynamo=True, verbose=False, **options).model_proto
    torch.onnx.export(model, given, file := io.BytesIO(), dynamo=False, **options)
    return onnx.load_from_string(file.getvalue())


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dynamo", [False, True])
def test_onnx_holds_mmcvs_nodes(net, dynamo):
    model = exported(net, inputs(), dynamo)
    onnx.checker.check_model(model)
    assert {entry.domain: entry.version for entry in model.opset_import}["mmcv"] == 1
    nodes = [
        (node.op_type, len(node.input), {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute})
        for node in model.graph.node
        if node.domain == "mmcv"
    ]
    window = {"stride": [1, 1], "dilation": [1, 1], "groups": 1, "deform_groups": 1}
    bins = {"pooled_height": 3, "pooled_width": 2, "spatial_scale": 1, "sampling_ratio": 1, "gamma": pytest.approx(0.2)}
    assert nodes == [
        ("MMCVModulatedDeformConv2d", 5, {**window, "padding": [1, 1]}),
        ("MMCVDeformConv2d", 3, {**window, "padding": [0, 0], "bias": 0, "im2col_step": 32}),
        ("MMCVDeformRoIPool", 2, bins),
        ("MMCVDeformRoIPool", 3, bins),
    ]
    assert isinstance(nodes[-1][2]["sampling_ratio"], float)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("aligned", [False, True])
@pytest.mark.parametrize(("dynamo", "opset"), [(False, 11), (False, 13), (False, 17), (True, 18)])
def test_exported_roi_align_runs_in_onnx_runtime(dynamo, opset, aligned):
    layer, x = torch_ops.RoIAlign((3, 2), 0.5, aligned=aligned), inputs()[0]
    rois = torch.tensor([[1, 0, 1, 9, 12], [0, 3.3, 2.1, 17, 8]])
    model = exported(layer, (x, rois), dynamo, opset_version=opset, input_names=["x", "rois"])
    session = onnxruntime.InferenceSession(model.SerializeToString())
    assert_close(session.run(None, {"x": x.numpy(), "rois": rois.numpy()})[0], layer(x, rois))


def test_exporting_a_maximum_warns():
    with pytest.warns(UserWarning, match="another maximum"):
        exported(torch_ops.RoIAlign((3, 2), pool_mode="max"), inputs(), dynamo=False)


def test_the_example_of_the_page():
    page, names = (Path(__file__).parents[2] / "docs" / "torch-ops.md").read_text(), {}
    exec(page.partition("```python\n")[2].partition("```")[0], names)
    assert names["pooled"].shape == (1, 32, 7, 7) and names["conv"].conv_offset.weight.grad.any()
