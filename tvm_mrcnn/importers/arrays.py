"""A graph that is compiled as it stands: arrays in, arrays out."""

from collections.abc import Mapping, Sequence
from typing import Any

from tvm import relax

from tvm_mrcnn.config import ModelConfig
from tvm_mrcnn.errors import CheckpointError
from tvm_mrcnn.graph.builder import Graph, Kernels, Program, tensor_type
from tvm_mrcnn.graph.layers import Layers
from tvm_mrcnn.graph.precision import Precision
from tvm_mrcnn.importers import lowering
from tvm_mrcnn.importers.lowering.elementwise import DTYPES
from tvm_mrcnn.importers.lowering.emitter import Emitter
from tvm_mrcnn.importers.lowering.sizes import is_fixed
from tvm_mrcnn.importers.lowering.values import from_array, stored_shape, stored_type
from tvm_mrcnn.importers.network import Network

_USUAL_BATCH, _USUAL_SIDE = 1, 64  # for sizes that an ONNX file leaves open. They steer the choice of kernels alone


class ArrayGraph:
    def __init__(
        self,
        network: Network,
        output_names: Sequence[str],
        usual: Mapping[str, int] | None = None,
        ranges: Mapping[str, Sequence[int | None]] | None = None,
    ) -> None:
        """For each named size, `usual` has a typical value, and `ranges` the least and the most that it may be."""
        if odd := [f"{each.name} is of {each.dtype}" for each in network.inputs if each.dtype not in DTYPES]:
            raise CheckpointError(f"The input {' and '.join(odd)}. Supported types: {', '.join(DTYPES)}.")
        self._network, self._output_names = network, list(output_names)
        self.source: Mapping[str, Any] = {"family": "PyTorch", "weights": None}  # for the manifest
        self._usual, self._ranges = dict(usual or {}), dict(ranges or {})

    def program(self, backend: Kernels, precision: Precision | None = None) -> Program:
        graph, inputs = Graph(backend), self._network.inputs
        variables: dict[str, Any] = {}
        for each in inputs:
            for axis, side in enumerate(each.shape):
                if isinstance(side, str) and side not in variables:
                    usual = self._usual.get(side, _USUAL_BATCH if (axis, len(each.shape)) == (0, 4) else _USUAL_SIDE)
                    variables[side] = graph.input_size(f"side{len(variables)}", usual)
        shapes = [tuple(variables[side] if isinstance(side, str) else side for side in each.shape) for each in inputs]
        parameters = [
            relax.Var(f"input{n}", tensor_type(stored_shape(shapes[n]), stored_type(each.dtype)))
            for n, each in enumerate(inputs)
        ]
        with graph.function():
            graph.stage = "graph"
            low = Emitter(Layers(graph, ModelConfig(), {}, precision), list(variables.values()), usual_must_fit=False)
            values = [from_array(parameters[n], shapes[n], each.dtype) for n, each in enumerate(inputs)]
            results = lowering.lower(low, self._network, values)
            graph.finish(parameters, {f"output{n}": low.array(result) for n, result in enumerate(results)})
        arrays = {
            "inputs": [{"name": each.name, "dtype": each.dtype, "shape": list(each.shape)} for each in inputs],
            "outputs": [
                {"name": name, "dtype": x.dtype, "shape": [side if is_fixed(side) else None for side in x.shape]}
                for name, x in zip(self._output_names, results, strict=True)
            ],
            "ranges": self._ranges,
        }
        return graph.program(arrays)
