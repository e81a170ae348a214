"""Seeded comparisons with torchvision, at sizes on both sides of each tile's edge, and hostile coordinates."""

import itertools

import pytest
import torch
import torchvision
from operator_cases import assert_close, random_rois

from tvm_mrcnn import schedules, targets, torch_ops
from tvm_mrcnn.errors import InputError
from tvm_mrcnn.ops.arguments import deformable_conv
from tvm_mrcnn.ops.compute import CHANNEL_MULTIPLE
from tvm_mrcnn.torch_ops import _devices, _kernels

TARGET = targets.resolve("llvm")
BACKEND = schedules.backend_for(TARGET)
WILD = [float("nan"), float("inf"), -float("inf"), 3e38, -3e38, 1e19, -1e19, 2.0**31, -(2.0**31), 1e6]
slow = pytest.mark.full


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def short_bands(monkeypatch):
    """Bands of CHANNEL_MULTIPLE pixels or RoIs."""
    monkeypatch.setattr(_devices.device(torch.device("cpu")), "band_bytes", 1)


@pytest.fixture(autouse=True)
def guarded_outputs(monkeypatch):
    """Each kernel writes between two guards, and reads between NaNs."""
    call = _kernels.Loaded.__call__

    def fenced(tensor, value):
        room = torch.full((tensor.numel() + 2048,), value)
        return room, room[1024:-1024].view(tensor.shape).copy_(tensor.detach())

    def guarded(self, *arguments):
        room, output = fenced(arguments[-1], 7.0)
        call(self, *(fenced(a, torch.nan)[1] if torch.is_tensor(a) else a for a in arguments[:-1]), output)
        assert (room[:1024] == 7).all() and (room[-1024:] == 7).all()
        arguments[-1].copy_(output)

    monkeypatch.setattr(_kernels.Loaded, "__call__", guarded)


def around(*edges):
    return sorted({size for edge in edges for size in (edge - 1, edge, edge + 1) if size > 0})


def compare(ours, theirs, *inputs):
    """Outputs and all gradients. torchvision works in float64."""
    mine, doubles = ([t.detach().to(dtype).requires_grad_() for t in inputs] for dtype in (torch.float, torch.double))
    got, want = ours(*mine), theirs(*doubles)
    assert_close(got, want, "output")
    upstream = torch.randn_like(got)
    gradients = torch.autograd.grad(got, mine, upstream), torch.autograd.grad(want, doubles, upstream.double())
    for position, pair in enumerate(zip(*gradients, strict=True)):
        assert_close(*pair, f"gradient {position}")


def compare_roi_align(shape, count, size, ratio, aligned):
    rois = random_rois(count, shape, 0.25)
    compare(
        lambda x: torch_ops.roi_align(x, rois, size, 0.25, ratio, "avg", aligned),
        lambda x: torchvision.ops.roi_align(x, rois.double(), size, 0.25, ratio, aligned),
        torch.randn(shape),
    )


@pytest.mark.parametrize(("ratio", "aligned"), [(0, True), (-1, False), (2, False), (3, True)])
def test_roi_align_on_any_map(ratio, aligned, short_bands):
    maps = itertools.cycle([(1, 1, 1), (3, 1, 13), (2, 29, 2), (33, 9, 11), (1, 60, 45)])
    for count, (images, *sides) in zip(around(1, CHANNEL_MULTIPLE, 2 * CHANNEL_MULTIPLE), maps, strict=False):
        compare_roi_align((images, 5, *sides), count, (3, 2), ratio, aligned)


@pytest.mark.parametrize("channels", [1, *around(CHANNEL_MULTIPLE, 64, 256)])
def test_roi_align_with_any_channel_count(channels):
    compare_roi_align((2, channels, 9, 8), 5, (3, 2), 0, True)


def test_a_list_of_boxes_is_a_table_of_rois():
    x, boxes = torch.randn(3, 5, 9, 9), [random_rois(count, (1, 5, 9, 9))[:, 1:] for count in (2, 0, 3)]
    assert_close(torch_ops.roi_align(x, boxes, (3, 2)), torchvision.ops.roi_align(x, boxes, (3, 2), aligned=True))


@pytest.mark.parametrize("channels", [5, 80])
def test_max_pooling_takes_the_largest_sample(channels):
    rois = random_rois(9, (2, channels, 9, 11))

    def samples_then_max(x):
        return torch.nn.functional.max_pool2d(torchvision.ops.roi_align(x, rois.double(), (9, 6), 1.0, 1, True), 3)

    compare(
        lambda x: torch_ops.roi_align(x, rois, (3, 2), 1.0, 3, "max"), samples_then_max, torch.randn(2, channels, 9, 11)
    )


def moved_bins(x, rois, offset, gamma):
    """One sample a bin, by grid_sample. It agrees with deformable pooling away from the map's border."""
    _, _, rows, columns = offset.shape
    cells = torch.stack(torch.meshgrid(torch.arange(columns), torch.arange(rows), indexing="xy"), dim=-1) + 0.5
    corner, size = rois[:, None, None, 1:3], (rois[:, 3:] - rois[:, 1:3])[:, None, None]
    points = corner + size * (cells.double() / torch.tensor([columns, rows]) + gamma * offset.permute(0, 2, 3, 1))
    grid = 2 * points / torch.tensor([x.shape[3], x.shape[2]]) - 1
    return torch.nn.functional.grid_sample(x[rois[:, 0].long()], grid, align_corners=False)


@pytest.mark.parametrize("channels", around(CHANNEL_MULTIPLE))
def test_deformable_pooling(channels, short_bands):
    for count in around(1, CHANNEL_MULTIPLE):
        rois = random_rois(count, (3, channels, 6, 7)) + torch.tensor([0, 5, 5, 5, 5])
        compare(
            lambda x, offset: torch_ops.deform_roi_pool(x, rois, offset, (3, 2), 1.0, 1, 0.2),  # noqa: B023
            lambda x, offset: moved_bins(x, rois.double(), offset, 0.2),  # noqa: B023
            torch.randn(3, channels, 16, 17),
            torch.rand(count, 2, 3, 2) * 2 - 1,
        )


def conv_inputs(shape, outputs, kernel=(3, 3), stride=1, padding=1, dilation=1, groups=1, deform_groups=1):
    weight = torch.randn(outputs, shape[1] // groups, *kernel)
    weight /= weight[0].numel() ** 0.5
    x, samples = torch.randn(shape), deform_groups * kernel[0] * kernel[1]
    size = torch.nn.functional.conv2d(x, weight, None, stride, padding, dilation, groups).shape[2:]
    # Odd multiples of 1/64 are exact in float32 and never on a pixel, where the slope jumps.
    offset = (2 * torch.randint(-80, 80, (shape[0], 2 * samples, *size)) + 1) / 64
    return x, offset, torch.rand(shape[0], samples, *size), weight, torch.randn(outputs)


def compare_conv(shape, outputs, kernel=(3, 3), *settings):
    settings = (*settings, *(1, 1, 1, 1, 1)[len(settings) :])
    compare(
        lambda *tensors: torch_ops.modulated_deform_conv2d(*tensors, *settings),
        lambda x, offset, mask, *layer: torchvision.ops.deform_conv2d(x, offset, *layer, *settings[:3], mask),
        *conv_inputs(shape, outputs, kernel, *settings),
    )


def test_dcn_with_any_number_of_pixels():
    op = deformable_conv((1, 4, 1, 1), (1, 18, 1, 1), (1, 9, 1, 1), (6, 4, 3, 3), None, 1, 1, 1, 1, 1)
    knobs = BACKEND.default_knobs(op, _kernels._USUAL_ROWS, TARGET)
    block = knobs.rows * knobs.tiles
    for pixels in around(1, knobs.rows, 2 * knobs.rows, block, 2 * block):
        compare_conv((1, 4, 1, pixels), 6)


def test_dcn_in_several_bands(short_bands):
    for pixels in around(CHANNEL_MULTIPLE, 2 * CHANNEL_MULTIPLE):
        compare_conv((1, 4, pixels, 1), 6)
    compare_conv((3, 4, 5, 7), 6)


@pytest.mark.parametrize(
    ("channels", "outputs"),
    [
        (17, 65),
        *(pytest.param(*pair, marks=slow) for pair in zip(around(16, 32, 64), around(16, 32, 64)[::-1], strict=True)),
        pytest.param(528, 48, marks=slow),
    ],
)
def test_dcn_with_any_channel_count(channels, outputs):
    compare_conv((2, channels, 5, 6), outputs)


@pytest.mark.parametrize(
    "arguments",
    [
        ((2, 40, 7, 9), 60, (2, 3), (2, 1), (0, 2), (1, 2), 5, 2),
        pytest.param(((1, 128, 6, 5), 128, (3, 3), 2, 1, 1, 32, 4), marks=slow),
        pytest.param(((2, 96, 2, 1), 64, (3, 3), 1, 2, 2, 2, 3), marks=slow),
        pytest.param(((1, 35, 6, 5), 70, (1, 1), 1, 0, 1, 35, 7), marks=slow),
        pytest.param(((1, 1024, 3, 4), 1024, (3, 3), 1, 1, 1, 2, 1), marks=slow),
    ],
)
def test_dcn_with_groups_and_any_window(arguments):
    compare_conv(*arguments)


@pytest.mark.parametrize("images", [0, 3, 33])
def test_each_picture_of_a_batch_equals_its_single_run(images):
    *maps, weight, bias = (tensor.requires_grad_() for tensor in conv_inputs((images, 4, 5, 7), 6))
    together = torch_ops.modulated_deform_conv2d(*maps, weight, bias, 1, 1)
    assert together.shape == (images, 6, 5, 7)
    for image, expected in enumerate(together):
        alone = torch_ops.modulated_deform_conv2d(*(tensor[[image]] for tensor in maps), weight, bias, 1, 1)
        assert torch.equal(alone[0], expected)
    together.sum().backward()
    assert weight.grad.any() == bool(images)


def test_wild_dcn_offsets_sample_nothing():
    x, offset, mask, weight, bias = conv_inputs((2, 4, 5, 7), 6)
    chosen = torch.rand(offset.shape) < 0.3
    wild = torch.where(chosen, torch.tensor(WILD)[torch.randint(len(WILD), offset.shape)], offset)
    compare(
        lambda *tensors: torch_ops.modulated_deform_conv2d(*tensors, 1, 1),
        lambda x, offset, mask, *layer: torchvision.ops.deform_conv2d(
            x, torch.where(chosen, 100.5, offset), *layer, 1, 1, 1, mask
        ),
        *(x, wild, mask, weight, bias),
    )


@pytest.mark.parametrize(("ratio", "mode"), [(0, "avg"), (0, "max"), (3, "avg"), (3, "max")])
def test_wild_rois_stay_on_the_map(ratio, mode):
    values = torch.tensor([*WILD, 0, 2, 5.5, 8])
    rois = torch.cat([torch.zeros(2000, 1), values[torch.randint(len(values), (2000, 4))]], dim=1)
    x = (1 + torch.rand(1, 5, 9, 8)).requires_grad_()
    pooled = torch_ops.roi_align(x, rois, (3, 2), 1.0, ratio, mode)
    assert (((pooled >= 0) & (pooled <= 2.001)) | (pooled == torch.finfo().min)).all()
    pooled.backward(torch.ones_like(pooled))
    assert x.grad.isfinite().all()


def test_a_huge_roi_averages_over_all_its_samples():
    x, rois = torch.rand(1, 5, 9, 8) * 1e4, torch.tensor([[0, -700, -300, 900, 1200.0]])
    assert_close(torch_ops.roi_align(x, rois, (3, 2)), torchvision.ops.roi_align(x, rois, (3, 2), aligned=True))


@pytest.mark.parametrize("ratio", [0, 1])
def test_wild_pooling_offsets_sample_nothing(ratio):
    x = torch.randn(1, 5, 9, 8, requires_grad=True)
    offset = torch.tensor(WILD)[torch.randint(len(WILD), (50, 2, 3, 2))].requires_grad_()
    pooled = torch_ops.deform_roi_pool(x, torch.tensor([[0, 1, 1, 7, 8.0]] * 50), offset, (3, 2), 1.0, ratio, 0.2)
    pooled.sum().backward()
    assert not pooled.any() and not x.grad.any() and not offset.grad.any()


@pytest.mark.parametrize("index", [2, -1, 0.5, float("nan"), float("inf"), 1e20])
def test_a_wrong_batch_index_is_an_error(index):
    x, rois = torch.randn(2, 5, 9, 8), torch.tensor([[1, 0, 0, 4, 4], [index, 0, 0, 4, 4.0]])
    for pool in (torch_ops.RoIAlign(2), torch_ops.DeformRoIPool(2)):
        with pytest.raises(InputError, match="RoI 1 has the batch index"):
            pool(x, rois)
