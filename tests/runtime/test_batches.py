import numpy as np
import pytest
import torch
from PIL import Image
from scripted_engine import save, scene, scripted, write_artifact

from tvm_mrcnn import Module
from tvm_mrcnn.errors import InputError

SMALL = scene(30, 40, red=(1, 2, 11, 22), green=None, blue=None)


@pytest.fixture
def module(tmp_path):
    with scripted():
        yield Module.load(write_artifact(tmp_path / "model"))


def summary(results):
    return [summary(item) for item in results] if isinstance(results, list) else (len(results), results.picture_shape)


def test_one_picture(module):
    found = module(scene())
    assert found.class_name.tolist() == ["red", "green", "blue"]
    assert module.class_names == {1: "red", 2: "green", 3: "blue"}
    np.testing.assert_array_equal(found.mask, (scene() == 255).transpose(2, 0, 1))
    assert module(SMALL[..., ::-1], bgr=True).class_name.tolist() == ["red"]


def test_lists_arrays_and_clips(module, tmp_path):
    big, small, path = (3, (60, 80)), (1, (30, 40)), save(tmp_path / "a.png")
    assert summary(module([path, SMALL, Image.fromarray(SMALL * 0)])) == [big, small, (0, (30, 40))]
    assert summary(module(tmp_path.glob("*.png"))) == summary(module(np.array([path]))) == [big]
    assert summary(module(np.stack([SMALL] * 3))) == [small] * 3
    assert summary(module([np.stack([SMALL] * 2), (scene(),)])) == [[small, small], [big]]
    assert module([]) == []
    with pytest.raises(InputError, match="come first"):
        module(np.stack([SMALL] * 2).transpose(0, 3, 1, 2))


def test_padded_batches(module):
    batch, padding = np.zeros((2, 2, 64, 96, 3), np.uint8), np.ones((2, 2, 64, 96), bool)
    batch[..., 1] = 255  # would be found if the padding were read
    for index, picture in (((0, 0), scene()), ((0, 1), SMALL), ((1, 0), SMALL)):
        height, width = picture.shape[:2]
        batch[index][:height, :width], padding[index][:height, :width] = picture, False
    clips = module(batch, padding_mask=padding)
    assert summary(clips) == [[(3, (60, 80)), (1, (30, 40))], [(1, (30, 40)), (0, (0, 0))]]
    assert clips[1][1].mask.shape == (0, 0, 0)
    np.testing.assert_array_equal(module(batch[0], padding_mask=padding[0])[1].mask, module(SMALL).mask)
    for wrong in (~padding[0], padding[0, :, 1:], padding[0] | True):
        with pytest.raises(InputError, match="padding_mask"):
            module(batch[0], padding_mask=wrong)


def test_what_is_no_picture_and_no_batch(module, tmp_path):
    with pytest.raises(InputError, match="not dict"):
        module({save(tmp_path / "a.png"): SMALL})
    for tensor in (torch.rand(30, 40, 3, requires_grad=True), torch.rand(30, 40, 3).bfloat16()):
        with pytest.raises(InputError, match="cannot read this Tensor"):
            module(tensor)
    with pytest.raises(InputError, match="cannot read this list"):
        module([SMALL, scene()], padding_mask=np.zeros((2, 60, 80), bool))
    with (tmp_path / "a.png").open() as file, pytest.raises(InputError, match="open as text"):
        module(file)


def test_a_model_without_masks(tmp_path):
    with scripted():
        found = Module.load(write_artifact(tmp_path / "model", has_masks=False, first_class_id=0))(scene())
    assert found.mask is None and found[:1].box_masks is None
    assert found.class_id.tolist() == [0, 1, 2] and found.class_name[0] == "red"
    assert "segmentation" not in found.to_coco()[0]
    assert found.draw(scene()).size == (80, 60)
