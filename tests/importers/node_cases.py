"""ONNX's own node tests for the operators that are claimed, from its package."""

import dataclasses
import importlib
import pkgutil
import warnings

import numpy as np
import onnx
from onnx import numpy_helper
from onnx.backend.test.case import node as package

from tvm_mrcnn.importers.lowering import RULES

# The inputs that settle a shape or are weights, which must be constants.
CONSTANT_INPUTS = {
    **dict.fromkeys(["ConstantOfShape", "Range"], slice(None)),
    **dict.fromkeys(["Conv", "ConvTranspose", "BatchNormalization", "Dropout", "Resize", "Upsample"], slice(1, None)),
    **dict.fromkeys(["Expand", "Pad", "Reshape", "Slice", "Split", "Squeeze", "Tile", "Unsqueeze"], slice(1, None)),
    **{f"Reduce{kind}": slice(1, None) for kind in ("Sum", "Prod", "Mean", "Max", "Min")},
}
CLAIMED = sorted(op for op in [*RULES, "Constant", "Dropout", "Upsample"] if onnx.defs.has(op))


@dataclasses.dataclass
class Case:
    name: str
    model: onnx.ModelProto
    inputs: dict  # those that the model still takes
    expected: list
    rtol: float = 0
    atol: float = 0

    @property
    def opset(self):
        return self.model.opset_import[0].version

    def with_constants(self, names):
        model = onnx.ModelProto()
        model.CopyFrom(self.model)
        model.graph.initializer.extend(numpy_helper.from_array(self.inputs[name], name) for name in names)
        inputs = {name: array for name, array in self.inputs.items() if name not in names}
        return dataclasses.replace(self, model=model, inputs=inputs)

    def check(self, found):
        for result, expected in zip(found, self.expected, strict=True):
            is_float = "float" in str(expected.dtype)
            assert (result.shape, result.dtype) == (expected.shape, "float32" if is_float else expected.dtype), (
                self.name
            )
            if is_float:  # narrower floats are computed and returned as float32
                result = result.astype(expected.dtype).astype("float32")
                np.testing.assert_allclose(result, expected.astype("float32"), self.rtol, self.atol, err_msg=self.name)
            else:
                np.testing.assert_array_equal(result, expected, self.name)


def standard_cases(ops):
    """Importing a module of the package generates its cases. Those on sequences and optionals are left out."""
    wanted = {"rangeop" if op == "Range" else op.lower() for op in ops}
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        for module in pkgutil.iter_modules(package.__path__):
            if module.name.replace("_", "") in wanted:
                importlib.import_module(f"{package.__name__}.{module.name}")
    cases = []
    for case in package._NodeTestCases:
        graph = case.model.graph
        on_tensors = all(each.type.HasField("tensor_type") for each in graph.input)
        if graph.node[0].op_type in ops and "_expanded" not in case.name and on_tensors:
            inputs, expected = ([_array(x) for x in arrays] for arrays in case.data_sets[0])
            inputs = dict(zip([each.name for each in graph.input], inputs, strict=True))
            constants = filter(None, graph.node[0].input[CONSTANT_INPUTS.get(graph.node[0].op_type, slice(0))])
            whole = Case(case.name.removeprefix("test_"), case.model, inputs, expected, case.rtol, case.atol)
            cases.append(_adapted(whole.with_constants(list(constants))))
    return cases


def _adapted(case):
    """At the newest opset if its operator has not changed since, so that cases can share a model."""
    graph = case.model.graph
    if graph.node[0].op_type != "Upsample" and onnx.defs.get_schema(graph.node[0].op_type).since_version <= case.opset:
        case.model.opset_import[0].version = onnx.defs.onnx_opset_version()
    if graph.node[0].op_type in ("LayerNormalization", "MaxPool"):  # only their first output is claimed
        del graph.output[1:], case.expected[1:]
    if graph.node[0].op_type == "CastLike" and case.inputs[like := graph.node[0].input[1]].dtype in ("f2", "f8"):
        return case.with_constants([like])  # no input can have these types
    return case


def _array(x):
    return numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else np.asarray(x)


def joined(cases):
    """One model that holds several of one opset side by side, and its inputs."""
    model, inputs = onnx.helper.make_model(onnx.GraphProto(), opset_imports=cases[0].model.opset_import), {}
    for case in cases:
        model.graph.MergeFrom(onnx.compose.add_prefix_graph(case.model.graph, f"{case.name}/"))
        inputs |= {f"{case.name}/{name}": array for name, array in case.inputs.items()}
    return model, inputs
