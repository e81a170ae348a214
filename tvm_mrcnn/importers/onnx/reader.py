"""Reading an ONNX file into a Network. The file is data: nothing in it is run."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import external_data_helper, helper, inliner, numpy_helper

from tvm_mrcnn.errors import CheckpointError
from tvm_mrcnn.importers.network import Input, Network, Node

_OLDEST_OPSET = 9
# Early releases of mmcv write its nodes without a domain, and MMDeploy writes them in its own.
_MMCV_DOMAINS = ("", "ai.onnx", "mmcv", "mmdeploy")
_MMCV_ATTRIBUTES = {"group": "groups", "deformable_group": "deform_groups", "deformable_groups": "deform_groups"}
_AGAIN = "Copy or export it again."


def read(path: Path) -> Network:
    """The attribute of a node that holds a graph becomes a Network too."""
    model = _parsed(path)
    opset = next((entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")), _OLDEST_OPSET)
    if opset < _OLDEST_OPSET:
        raise CheckpointError(f"{path} has opset {opset}. Export it with opset {_OLDEST_OPSET} or later.")
    _load_external_data(model, path)
    try:
        network = _network((inliner.inline_local_functions(model) if model.functions else model).graph, opset)
    except (ValueError, TypeError, KeyError, IndexError, RuntimeError, onnx.checker.ValidationError) as error:
        raise CheckpointError(f"{path} is damaged ({error}). {_AGAIN}") from None
    defined = {"", *network.constants, *(each.name for each in network.inputs)}
    for node in [*network.nodes, Node("", "its output", tuple(network.outputs), ("",))]:
        if (missing := set(node.inputs) - defined) or not node.outputs:
            fault = f"reads {min(missing)}, which nothing before it makes" if missing else "has no output"
            raise CheckpointError(f"{path} is damaged: {node.name} {fault}. {_AGAIN}")
        defined.update(node.outputs)
    return network


def _parsed(path: Path) -> onnx.ModelProto:
    try:
        content = path.read_bytes()
    except OSError as error:
        raise CheckpointError(f"{path} cannot be read: {error.strerror}.") from None
    if content.startswith(b"version https://git-lfs"):
        raise CheckpointError(f"{path} is a Git LFS pointer, not the model. Fetch that with `git lfs pull`.")
    try:
        model = onnx.load_model_from_string(content)
    except (DecodeError, UnicodeError):
        raise CheckpointError(f"{path} is cut off or damaged, or is no ONNX file. {_AGAIN}") from None
    if not model.graph.output or not model.opset_import:
        raise CheckpointError(f"{path} holds no complete ONNX model. {_AGAIN}")
    return model


def _tensors(graph: onnx.GraphProto) -> Iterator[onnx.TensorProto]:
    yield from graph.initializer
    for attribute in (attribute for node in graph.node for attribute in node.attribute):
        yield from [attribute.t] if attribute.HasField("t") else []
        yield from _tensors(attribute.g) if attribute.HasField("g") else []


def _load_external_data(model: onnx.ModelProto, path: Path) -> None:
    """The `onnx` package refuses a location outside the file's folder."""
    for tensor in filter(external_data_helper.uses_external_data, _tensors(model.graph)):
        data = path.parent / next((entry.value for entry in tensor.external_data if entry.key == "location"), "")
        if not data.is_file():
            raise CheckpointError(
                f"{path} keeps its weights in {data}, which is missing. Copy that file along with it."
            )
        try:
            external_data_helper.load_external_data_for_tensor(tensor, str(path.parent))
            tensor.data_location = onnx.TensorProto.DEFAULT
            numpy_helper.to_array(tensor)
        except (OSError, ValueError, RuntimeError, onnx.checker.ValidationError) as error:
            raise CheckpointError(f"{path} cannot get {tensor.name} from {data} ({error}). {_AGAIN}") from None


def _array(tensor: onnx.TensorProto) -> np.ndarray:
    array = numpy_helper.to_array(tensor)
    if array.dtype == object:
        raise ValueError(f"{tensor.name} holds text")
    return array.astype(np.float32, copy=False) if "float" in str(array.dtype) else array


def _attribute(attribute: onnx.AttributeProto, opset: int) -> Any:
    value = helper.get_attribute_value(attribute)
    if isinstance(value, onnx.GraphProto):
        return _network(value, opset)
    return (
        _array(value) if isinstance(value, onnx.TensorProto) else value.decode() if isinstance(value, bytes) else value
    )


def _input(info: onnx.ValueInfoProto) -> Input:
    tensor = info.type.tensor_type
    if not tensor.HasField("shape") or not tensor.elem_type:
        return Input(info.name, "a type without a declared shape", ())
    shape = [
        side.dim_value
        if side.HasField("dim_value") and side.dim_value >= 0
        else side.dim_param or f"{info.name}_{axis}"
        for axis, side in enumerate(tensor.shape.dim)
    ]
    return Input(info.name, str(helper.tensor_dtype_to_np_dtype(tensor.elem_type)), tuple(shape))


def _network(graph: onnx.GraphProto, opset: int) -> Network:
    constants, nodes = {tensor.name: _array(tensor) for tensor in graph.initializer}, []
    inputs = [_input(info) for info in graph.input if info.name not in constants]
    read = {*(name for proto in graph.node for name in proto.input if name), *(each.name for each in graph.output)}
    for proto in graph.node:
        op = proto.op_type if proto.domain in ("", "ai.onnx") else f"{proto.domain}::{proto.op_type}"
        attributes = {attribute.name: _attribute(attribute, opset) for attribute in proto.attribute}
        if proto.op_type.startswith("MMCV") and proto.domain in _MMCV_DOMAINS:
            op = f"mmcv::{proto.op_type}"
            attributes = {_MMCV_ATTRIBUTES.get(name, name): value for name, value in attributes.items()}
        if op == "Constant":
            ((kind, value),) = attributes.items()
            constants[proto.output[0]] = np.asarray(value, np.float32 if kind.startswith("value_float") else None)
        else:
            name = proto.name or f"{op} -> {', '.join(proto.output)}"
            nodes.append(_modern(Node(op, name, tuple(proto.input), tuple(proto.output), attributes), opset, read))
    return Network(inputs, constants, nodes, [output.name for output in graph.output])


def _modern(node: Node, opset: int, read: set[str]) -> Node:
    """The node with the meaning that its opset gives it spelled out. `read` has the tensors that are in use."""
    defaults: dict[str, Any] = {}
    if node.op == "Upsample" or (node.op == "Resize" and opset < 11):
        node = dataclasses.replace(node, op="Resize", inputs=(node.inputs[0], "", node.inputs[1]))
        defaults = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "by_direction"}
    elif node.op == "RoiAlign" and opset < 16:
        defaults = {"coordinate_transformation_mode": "output_half_pixel"}
    elif node.op == "Softmax" and opset < 13:
        defaults = {"axis": 1, "to_the_end": True}
    elif node.op == "Split":
        defaults = {"num_outputs": len(node.outputs)}
    elif node.op == "Dropout" and len(node.inputs) < 3 and not read.intersection(node.outputs[1:]):
        return Node("Identity", node.name, node.inputs[:1], node.outputs[:1])
    elif node.op in ("LayerNormalization", "MaxPool") and not read.intersection(node.outputs[1:]):
        node = dataclasses.replace(node, outputs=node.outputs[:1])
    return dataclasses.replace(node, attributes={**defaults, **node.attributes})
