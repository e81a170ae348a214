"""ONNX files: torchvision's detectors, graphs of arrays, and files that cannot be compiled."""

import dataclasses

import imported_models as models
import numpy as np
import onnx
import pytest
import tiny_models
import torch
from onnx import TensorProto, helper, numpy_helper
from tiny_models import as_tensor, picture

from tvm_mrcnn import Module, agreement, checkpoints, compile_model, importers
from tvm_mrcnn import compile as compile_command
from tvm_mrcnn import predict as predict_command
from tvm_mrcnn.errors import CheckpointError, Error

SETTINGS = {
    "image_mean": [0.3, 0.5, 0.4],
    "rpn_pre_nms_top_n_test": 333,
    "rpn_post_nms_top_n_test": 222,
    "rpn_nms_thresh": 0.6,
    "rpn_score_thresh": 0.3,
    "box_score_thresh": 0.07,
    "box_nms_thresh": 0.45,
    "box_detections_per_img": 55,
    "bbox_reg_weights": (8.0, 9.0, 4.0, 3.0),
}


@pytest.fixture(scope="module")
def model():
    return tiny_models.mask_rcnn_model(v2=True, **SETTINGS)


@pytest.fixture(scope="module")
def exported(model, tmp_path_factory):
    return models.export_onnx(
        model, tmp_path_factory.mktemp("onnx") / "model.onnx", picture(100, 130), opset_version=11
    )


@torch.no_grad()
def assert_same_answers(artifact, model):
    pictures = [picture(96, 128, 1), picture(203, 131, 2)]
    report = agreement.compare(Module.load(artifact)(pictures), [model([as_tensor(p)])[0] for p in pictures])
    assert report.ok and report.expected >= 20, report


def assert_recovered(spec, model):
    config, heads = spec.config, model.roi_heads
    assert (config.min_size, config.max_size, config.size_divisor, config.pixel_mean) == (96, 160, 32, (0.3, 0.5, 0.4))
    assert (config.rpn_pre_nms_top_n, config.rpn_post_nms_top_n, config.max_detections) == (333, 222, 55)
    assert (config.rpn_nms_threshold, config.rpn_score_threshold, config.rpn_min_size) == (0.6, 0.3, 1e-3)
    assert (config.score_threshold, config.nms_threshold, config.box_delta_weights) == (0.07, 0.45, (8, 9, 4, 3))
    assert (config.anchor_sizes, config.aspect_ratios) == (model.rpn.anchor_generator.sizes, (0.5, 1, 2))
    assert (config.box_pool_size, config.mask_pool_size) == (heads.box_roi_pool.output_size[0], 14)
    np.testing.assert_allclose(config.roi_level_bounds, [112, 224, 448], rtol=1e-5)
    theirs = checkpoints.from_state(model.state_dict()).weights
    assert spec.weights.keys() == {name for name in theirs if name.startswith(("rpn", "box", "mask"))}
    for name, array in spec.weights.items():
        np.testing.assert_allclose(array, theirs[name], rtol=1e-5, atol=1e-6, err_msg=name)


def test_settings_and_heads_are_recovered(exported, model):
    assert_recovered(importers.load(exported, {}), model)


@pytest.mark.full
@pytest.mark.parametrize(
    "options",
    [
        {"opset_version": 17, "input_names": ["x"], "dynamic_axes": {"x": [1, 2]}},
        {"opset_version": 20, "as_batch": True},
        {"opset_version": 13, "do_constant_folding": False, "keep_initializers_as_inputs": True},
    ],
    ids=["free sizes", "a batch", "unfolded"],
)
def test_other_ways_to_export(model, options, tmp_path):
    assert_recovered(
        importers.load(models.export_onnx(model, tmp_path / "m.onnx", picture(90, 70), **options), {}), model
    )


@pytest.mark.shared
def test_a_file_traced_at_one_size_serves_others(exported, model, tmp_path, capsys):
    assert compile_command.main(["--weights", str(exported), "-o", str(tmp_path)]) == 0
    assert "Mask R-CNN on an imported backbone, from its ONNX graph" in capsys.readouterr().out
    assert_same_answers(tmp_path, model)


@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "opset"), [("mobilenet", 11), ("conv_next", 17), ("efficient_net", 14), ("single_map", 16)]
)
def test_other_backbones(name, opset, tmp_path):
    torch.manual_seed(0)
    sizes = ((16, 48),) * (1 if name == "single_map" else 3)
    model = models.detector(getattr(models, name)(), sizes, masks=name == "mobilenet")
    for pooler in filter(None, (model.roi_heads.box_roi_pool, model.roi_heads.mask_roi_pool)):
        pooler.sampling_ratio = 2
    path = models.export_onnx(model, tmp_path / "model.onnx", picture(96, 128), opset_version=opset)
    assert_same_answers(compile_model(path, out=tmp_path / "out"), model)


def test_lost_settings_are_asked_for(exported, tmp_path):
    """An optimiser folds the scale of a picture of fixed size into a constant."""
    proto = onnx.load(exported)
    scale = next(node for node in proto.graph.node if node.op_type == "Min")
    value = numpy_helper.from_array(np.array(0.96, np.float32))
    scale.CopyFrom(helper.make_node("Constant", [], scale.output, value=value))
    onnx.save(proto, path := tmp_path / "folded.onnx")
    with pytest.raises(CheckpointError, match=r"with: --set min_size=\.\.\. --set max_size=\.\.\.$"):
        importers.load(path, {})
    given = importers.load(path, {"min_size": 96, "max_size": 160}).config
    assert dataclasses.asdict(given) == dataclasses.asdict(importers.load(exported, {}).config)


def test_unsupported_operators_in_a_detector_are_all_listed(exported, tmp_path):
    proto = onnx.load(exported)
    first, second = [node for node in proto.graph.node if node.op_type == "Relu"][:2]
    softmax = next(node for node in proto.graph.node if node.op_type == "Softmax")
    first.op_type, second.op_type, softmax.op_type = "Selu", "Shrink", "Hardmax"
    onnx.save(proto, path := tmp_path / "odd.onnx")
    with pytest.raises(CheckpointError) as caught:
        importers.load(path, {})
    for line in (f"Selu: {first.name}", f"Shrink: {second.name}", f"Hardmax, outside the backbone: {softmax.name}"):
        assert line in str(caught.value)


def saved(path, nodes, inputs, constants=(), opset=17, **options):
    graph = helper.make_graph(
        nodes,
        "graph",
        [helper.make_tensor_value_info(name, kind, shape) for name, kind, shape in inputs],
        [helper.make_empty_tensor_value_info(nodes[-1].output[0])],
        [numpy_helper.from_array(array, name) for name, array in constants],
    )
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)]), path, **options)
    return path


def test_roi_align_of_opset_10_is_not_aligned(tmp_path):
    import torchvision

    node = helper.make_node("RoiAlign", ["x", "boxes", "images"], ["y"], output_height=2, output_width=3)
    inputs = [("x", TensorProto.FLOAT, ["n", 2, "h", "w"]), ("boxes", TensorProto.FLOAT, ["r", 4])]
    path = saved(tmp_path / "m.onnx", [node], [*inputs, ("images", TensorProto.INT64, [None])], opset=10)
    module = Module.load(compile_model(path, out=tmp_path / "out"))
    x, rois = torch.arange(120.0).sin().view(2, 2, 5, 6), torch.tensor([[1, 0.5, 1, 5.5, 4], [0, 2, 2, 2.1, 2.2]])
    expected = torchvision.ops.roi_align(x, rois, (2, 3))
    np.testing.assert_allclose(module(x, rois[:, 1:], images=[1, 0]), expected, atol=1e-5)
    with pytest.raises(Error, match="sizes that must agree differ"):
        module(x, rois[:, 1:], [1])
    with pytest.raises(Error, match="takes arrays, not images"):
        predict_command.main([str(tmp_path / "out"), str(path)])


def test_unsupported_operators_are_all_listed(tmp_path):
    nodes = [
        helper.make_node("Det", ["x"], ["a"], "first"),
        helper.make_node("Resize", ["a", "", "x"], ["b"], "enlarge", mode="cubic"),
        helper.make_node("MMCVCornerPool", ["b"], ["c"], "corner", domain="mmcv"),
        helper.make_node("Det", ["c"], ["d"], "second"),
    ]
    with pytest.raises(CheckpointError) as caught:
        compile_model(saved(tmp_path / "m.onnx", nodes, [("x", TensorProto.FLOAT, [4])]), out=tmp_path / "out")
    for line in ("Det: first, second", "Resize with mode=cubic: enlarge", "mmcv::MMCVCornerPool: corner"):
        assert line in str(caught.value)
    assert not (tmp_path / "out").exists()


def test_shapes_that_do_not_fit_name_their_node(tmp_path):
    nodes, weight = [helper.make_node("Conv", ["x", "w"], ["y"], "narrow")], np.ones((2, 5, 1, 1), np.float32)
    path = saved(tmp_path / "m.onnx", nodes, [("x", TensorProto.FLOAT, [1, 3, 4, 4])], [("w", weight)])
    with pytest.raises(CheckpointError, match=r"narrow \(Conv\).*3 against 5"):
        compile_model(path, out=tmp_path / "out")


def test_damaged_files(exported, tmp_path):
    whole, path = exported.read_bytes(), tmp_path / "model.onnx"
    with pytest.raises(CheckpointError, match="No such file"):
        importers.load(path, {})
    for content, message in [
        (whole[: len(whole) // 2], "cut off or damaged"),
        (b"<html>Not found</html>", "no ONNX file"),
        (b"", "no complete ONNX model"),
        (b"version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
    ]:
        path.write_bytes(content)
        with pytest.raises(CheckpointError, match=message):
            importers.load(path, {})


def test_external_data(tmp_path):
    values, data = np.arange(2000, dtype=np.float32), tmp_path / "weights.data"
    nodes, inputs = [helper.make_node("Add", ["x", "w"], ["y"])], [("x", TensorProto.FLOAT, [])]
    path = saved(tmp_path / "m.onnx", nodes, inputs, [("w", values)], save_as_external_data=True, location=data.name)
    np.testing.assert_array_equal(Module.load(compile_model(path, out=tmp_path / "out"))(2), values + 2)
    data.write_bytes(data.read_bytes()[:100])
    with pytest.raises(CheckpointError, match=r"cannot get w from .*weights\.data"):
        importers.load(path, {})
    data.unlink()
    with pytest.raises(CheckpointError, match=r"weights\.data, which is missing"):
        importers.load(path, {})
