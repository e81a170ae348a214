"""Operators against the standard's own node tests, and against ONNX Runtime where those have no case."""

import itertools
import re

import numpy as np
import onnx
import pytest
from importers.node_cases import CLAIMED, Case, joined, standard_cases
from onnx import TensorProto, helper, numpy_helper

from tvm_mrcnn import Module, compile_model
from tvm_mrcnn.errors import CheckpointError
from tvm_mrcnn.importers.lowering.elementwise import DTYPES
from tvm_mrcnn.importers.lowering.folding import fold_constants
from tvm_mrcnn.importers.onnx import reader

# What docs/importing.md does not claim.
REFUSED = re.compile(
    r"^(averagepool|maxpool|convtranspose)_[13]d|training|dropout_default_mask|to_(FLOAT[48]|U?INT[24])|int64_fmod|mod_mixed_sign_float32$|wrap"
    r"|convtranspose_(output_shape|kernel_shape|dilations|autopad|group)|gathernd.*(selected_kv|batch_dim)"
    r"|gemm_(linear_vector|high_rank_transpose)|matmul.*1d|resize.*(cubic|crop|antialias|_not_|_symmetric)"
    r"|scatter.*_(mean|add|mul|max|min|duplicate)"
)
# These take a fraction as the resized length. The standard's text, ONNX Runtime and PyTorch take the whole number.
AGAINST_RUNTIME = ("resize_downsample_scales_linear_align_corners",)
QUICK = ["Div", "Pow", "Mod", "RoiAlign", "DeformConv"]
OTHERS = [op for op in CLAIMED if op not in QUICK]
GROUPS = [
    pytest.param(QUICK, id="quick", marks=pytest.mark.slow),
    *(pytest.param(OTHERS[i::6], id=f"others{i}", marks=pytest.mark.full) for i in range(6)),
]


def is_claimed(case):
    return not REFUSED.search(case.name) and all(str(x.dtype) in DTYPES for x in case.inputs.values())


def by_runtime(case):
    runtime = pytest.importorskip("onnxruntime")
    case.model.ir_version, case.model.opset_import[0].version = 10, min(case.opset, 24)
    case.expected = runtime.InferenceSession(case.model.SerializeToString()).run(None, case.inputs)
    return case


def check_compiled(cases, folder):
    failures = []
    for opset in sorted({case.opset for case in cases}):
        batch = [case for case in cases if case.opset == opset]
        model, inputs = joined(batch)
        onnx.save(model, folder / "model.onnx")
        with Module.load(compile_model(folder / "model.onnx", out=folder / f"opset{opset}")) as module:
            found = module(**inputs)
        results = iter(found if isinstance(found, tuple) else [found])
        for case in batch:
            try:
                case.check(list(itertools.islice(results, len(case.expected))))
            except AssertionError as error:
                failures.append(str(error))
    assert not failures, "\n".join(failures)


def check_folded(case, folder):
    """Whether the case needs no kernel once its inputs are constants."""
    onnx.save(case.with_constants(list(case.inputs)).model, folder / "constant.onnx")
    network = fold_constants(reader.read(folder / "constant.onnx"))
    if not network.nodes:
        case.check([network.constants[name] for name in network.outputs])
    return not network.nodes


def is_refused(case, folder):
    onnx.save(case.model, folder / "refused.onnx")
    try:
        compile_model(folder / "refused.onnx", out=folder / "refused")
    except CheckpointError as error:
        return "supported" in str(error).lower()
    return False


@pytest.mark.parametrize("ops", GROUPS)
def test_the_standard_s_node_tests(ops, tmp_path):
    cases = standard_cases(ops)
    assert {case.model.graph.node[0].op_type for case in filter(is_claimed, cases)} == set(ops)
    claimed = [by_runtime(case) if case.name in AGAINST_RUNTIME else case for case in filter(is_claimed, cases)]
    check_compiled(claimed, tmp_path)
    assert sum(check_folded(case, tmp_path) for case in claimed)
    assert not [case.name for case in cases if not is_claimed(case) and not is_refused(case, tmp_path)]


def made(name, nodes, inputs, constants, opset=24, free=False):
    """A case with ONNX Runtime's result. With `free`, the last two axes of its inputs have no fixed length."""
    infos = [
        helper.make_tensor_value_info(
            key,
            helper.np_dtype_to_tensor_dtype(x.dtype),
            [*x.shape[:-2], f"{name}_h", f"{name}_w"] if free else x.shape,
        )
        for key, x in inputs.items()
    ]
    arrays = [numpy_helper.from_array(np.array(value), key) for key, value in constants.items()]
    graph = helper.make_graph(nodes, name, infos, [helper.make_empty_tensor_value_info("y")], arrays)
    return by_runtime(Case(name, helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)]), inputs, []))


def node(op, inputs, output="y", **attributes):
    return helper.make_node(op, inputs.split(), [output], **attributes)


def test_corners_that_the_node_tests_lack(tmp_path):
    x = {"x": np.arange(70, dtype=np.float32).reshape(1, 1, 7, 10)}
    sizes = [node("Shape", "x", "sides"), node("Sub", "sides less", "signed"), node("Div", "signed by")]
    backwards = {"starts": [-99, -11], "ends": [-200, -99], "axes": [2, 3], "steps": [-1, -3]}
    bases, exponents = np.array([3, 7, -5, 2, -1, -1, 1, 0, 9]), np.array([30, 15, 11, -1, -3, 101, 64, 0, 1])
    small = np.int32([-40000, 0, 3])
    cases = [
        made("div", sizes, x, {"less": [0, 0, 14, 3], "by": [1, 1, 2, -2]}, free=True),
        made("pow", [node("Pow", "a b")], {"a": bases, "b": exponents}, {}),
        made("root", [node("Pow", "a b")], {"a": np.array([2**25 + 1, 27])}, {"b": np.float32([1, 0.5])}),
        made("small", [node("Sign", "a", "b"), node("Pow", "a c", "d"), node("Mul", "b d")], {"a": small}, {"c": 2}),
        made("cast", [node("Cast", "x", to=TensorProto.INT32, round_mode="up")], x, {}),
        made("slice", [node("Slice", "x starts ends axes steps")], x, backwards),
        made("free_slice", [node("Slice", "x starts ends axes steps")], x, backwards, free=True),
        *(
            made(f"resize{n}", [node("Resize", "x scales")], x, {"scales": np.float32([1, 1, *scales])}, 10, free=True)
            for n, scales in enumerate([(0.6, 0.6), (1.5, 0.7)])
        ),
    ]
    check_compiled(cases, tmp_path)
    assert all(check_folded(case, tmp_path) for case in cases if case.name in ("pow", "root", "cast", "slice"))


def test_floats_of_8_bits_are_not_passed_over(tmp_path):
    nodes = [node("Cast", "c", "small", to=TensorProto.FLOAT8E5M2), node("Cast", "small", to=TensorProto.FLOAT)]
    onnx.save(made("cast", nodes, {}, {"c": np.float32([1.1])}).model, tmp_path / "model.onnx")
    with pytest.raises(CheckpointError, match="float8e5m2 is not supported"):
        compile_model(tmp_path / "model.onnx", out=tmp_path / "out")
