"""Collects the nodes and constants that a graph of torch.export is translated into."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from onnx import helper
from torch import fx

from tvm_mrcnn.importers.network import Node


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def computed_type(dtype: torch.dtype) -> str:
    return "float32" if dtype.is_floating_point else dtype_name(dtype)


def type_of(x: Any) -> str:
    value = x.meta["val"] if isinstance(x, fx.Node) else x
    if isinstance(value, torch.Tensor):
        return computed_type(value.dtype)
    kinds = {"bool": bool | torch.SymBool, "int64": int | torch.SymInt}
    return next((name for name, kind in kinds.items() if isinstance(value, kind)), "float32")  # type: ignore[arg-type]


def shape_of(x: fx.Node) -> Sequence[Any]:
    return x.meta["val"].shape


class Writer:
    """An argument is a node of the exported graph, the name of a tensor, a number, or a list of whole numbers."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.constants: dict[str, np.ndarray] = {}
        self.current: Any = None  # the node that is being translated
        self._names: dict[fx.Node, Any] = {}
        self._numbers = itertools.count()

    def bind(self, node: fx.Node, result: Any) -> None:
        self._names[node] = result

    def constant(self, value: Any) -> str:
        if isinstance(value, torch.Tensor):
            value = (value.float() if value.is_floating_point() else value).detach().cpu().numpy()
        name = f":{next(self._numbers)}"
        self.constants[name] = np.asarray(value)
        return name

    def name(self, x: Any) -> Any:
        if isinstance(x, fx.Node):
            return self._names[x]
        if isinstance(x, list | tuple):
            if all(isinstance(item, int) for item in x):
                return self.constant(np.array(x, np.int64))
            return self("Concat", *(self("Unsqueeze", item, [0]) for item in x), axis=0)
        return "" if x is None else x if isinstance(x, str) else self.constant(np.array(x, type_of(x)))

    def __call__(self, op: str, *inputs: Any, results: int = 0, **attributes: Any) -> Any:
        """Returns the name of the node's output, or a list of so many `results`."""
        names = tuple(map(self.name, inputs))
        outputs = [f":{next(self._numbers)}" for _ in range(results or 1)]
        self.nodes.append(Node(op, self.place(), names, tuple(outputs), attributes))
        return outputs if results else outputs[0]

    def place(self) -> str:
        """The current node's name, after that of the submodule that made it."""
        modules = [path for path, _ in self.current.meta.get("nn_module_stack", {}).values()]
        return "/".join(filter(None, [*modules[-1:], self.current.name]))

    def cast(self, x: Any, dtype: str) -> Any:
        if x is None or (isinstance(x, fx.Node) and type_of(x) == dtype):
            return x
        if isinstance(x, fx.Node | str):
            return self("Cast", x, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))
        with np.errstate(over="ignore"):
            return self.constant(np.array(x).astype(dtype))

    def side(self, x: Any, axis: int) -> str:
        return self("Gather", self("Shape", x), axis)
