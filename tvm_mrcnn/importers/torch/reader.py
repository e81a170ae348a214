"""Reading a PyTorch module into a Network, through `torch.export`."""

import copy
import warnings
from typing import Any

import torch
from torch import fx, nn
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind

from tvm_mrcnn.errors import CheckpointError, InputError
from tvm_mrcnn.importers import lowering, rewrites
from tvm_mrcnn.importers.arrays import ArrayGraph
from tvm_mrcnn.importers.network import Input, Network
from tvm_mrcnn.importers.torch import conditions as torch_conditions
from tvm_mrcnn.importers.torch import operators as torch_operators
from tvm_mrcnn.importers.torch.writer import Writer, dtype_name


def private_copy(module: nn.Module) -> Any:
    """In evaluation mode, in float32 and on the CPU. The user's module is left as it is."""
    try:
        return copy.deepcopy(module).eval().to("cpu", torch.float32)
    except (RuntimeError, TypeError, NotImplementedError) as error:
        raise CheckpointError(f"The model cannot be copied, which compiling it needs: {error}") from error


def export(module: nn.Module, inputs: tuple, keywords: dict, dynamic_shapes: Any, what: str) -> ExportedProgram:
    if isinstance(module, torch.jit.ScriptModule):
        raise CheckpointError(f"{what} is TorchScript, which torch.export cannot read. Give the module it was made of.")
    try:
        with torch.no_grad(), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return torch.export.export(module, inputs, keywords, dynamic_shapes=dynamic_shapes, strict=False)
    except Exception as error:  # it runs the user's code, which can raise anything
        cause = "\n".join(str(error).strip().splitlines()[:6])
        raise CheckpointError(f"torch.export cannot trace {what}. {type(error).__name__}: {cause}") from error


def read(program: ExportedProgram, checks_sizes: bool = False) -> Network:
    """Raises one error for all operators that are not supported.

    With `checks_sizes`, a call fails at sizes for which the module would have taken another path.
    """
    program = _decomposed(program)
    writer, inputs, tensors = Writer(), [], []
    stored = {**program.state_dict, **program.constants}
    placeholders = [node for node in program.graph.nodes if node.op == "placeholder"]
    for node, entry in zip(placeholders, program.graph_signature.input_specs, strict=True):
        if entry.kind != InputKind.USER_INPUT:
            writer.bind(node, writer.constant(stored[entry.target or ""]))
        elif isinstance(value := node.meta.get("val"), torch.Tensor):
            shape = tuple(side if isinstance(side, int) else _size_name(side) for side in value.shape)
            inputs.append(Input(node.name, dtype_name(value.dtype), shape))
            writer.bind(node, node.name)
            tensors.append(node)
        elif node.users:
            raise InputError(f"The input {node.name} is no tensor. Make it one, or a constant of the module.")
    unsupported = [found for node in program.graph.nodes if (found := torch_operators.write(writer, node))]
    results = zip(program.graph.output_node().args[0], program.graph_signature.output_specs, strict=True)  # type: ignore[arg-type]
    outputs = [writer.name(result) for result, entry in results if entry.kind == OutputKind.USER_OUTPUT]
    outputs = [name for name in outputs if name]  # None is left out
    if not outputs:
        raise CheckpointError("The model returns no tensor. Its forward() must return its results.")
    if checks_sizes:
        writer.current = program.graph.output_node()
        outputs[0], unchecked = torch_conditions.write(writer, tensors, outputs[0])
        unsupported += unchecked
    state = [e.target for e in program.graph_signature.output_specs if e.kind == OutputKind.BUFFER_MUTATION]
    unsupported += [("a buffer that changes from call to call", str(name)) for name in state]
    network = rewrites.simplified(Network(inputs, writer.constants, writer.nodes, outputs))
    lowering.check_operators(network.nodes, unsupported)
    return network


def _decomposed(program: ExportedProgram) -> ExportedProgram:
    """Without writes in place and composite operators. All other operators stay whole."""
    tried: set[Any] = set()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if not all(map(_can_stay, program.graph.nodes)):
            program = program.run_decompositions({})
        # One composite can be made of others.
        while found := {n.target for n in program.graph.nodes if torch_operators.is_composite(n)} - tried:
            known = torch.export.default_decompositions()
            tried |= found
            program = program.run_decompositions({op: known[op] for op in tried if op in known})
    return program


def _size_name(side: Any) -> int | str:
    return int(side.node.expr) if side.node.expr.is_number else str(side.node.expr)


def _can_stay(node: fx.Node) -> bool:
    """False for a write in place that something else could see, and for a nested graph."""
    schema = getattr(node.target, "_schema", None)
    if schema is None or not schema.is_mutable:
        return node.op != "get_attr"
    target = node.args[0]
    if not isinstance(target, fx.Node) or not torch_operators.supports(node):
        return False
    readers = [
        user for user in target.users if "sym_size" not in str(user.target) and "_assert" not in str(user.target)
    ]
    maker = getattr(target.target, "_schema", None)
    fresh = maker is not None and (maker.is_mutable or not any(result.alias_info for result in maker.returns))
    return fresh and readers == [node] and "dropout" not in str(target.target)


def _example(value: Any) -> Any:
    """None, text and flags stay as they are, and are compiled in."""
    if value is None or isinstance(value, str | bool):
        return value
    try:
        return torch.as_tensor(value).detach().cpu().clone()
    except (RuntimeError, TypeError, ValueError) as error:
        raise InputError(f"example_inputs holds a {type(value).__name__} ({error}). Give tensors.") from None


def array_graph(model: nn.Module | ExportedProgram, example_inputs: Any, dynamic_shapes: Any) -> ArrayGraph:
    if isinstance(model, nn.Module):
        if example_inputs is None:
            raise InputError(
                f"{type(model).__name__} is not a torchvision MaskRCNN or FasterRCNN, so it is compiled as a graph of "
                "arrays. Give example_inputs=(tensor, ...), and dynamic_shapes for sizes that can change."
            )
        given = torch.utils._pytree.tree_map(_example, example_inputs)
        keywords = given if isinstance(given, dict) else {}
        positional = () if keywords else tuple(given) if isinstance(given, tuple | list) else (given,)
        model = export(private_copy(model), positional, keywords, dynamic_shapes, "the model")
    network = read(model, checks_sizes=True)
    sides: list[Any] = [
        side for tensor in user_inputs(model) for side in tensor.shape if isinstance(side, torch.SymInt)
    ]
    ranges = {
        # Export starts every range at 2 to spare itself special cases, which our kernels do not have.
        str(symbol): [
            int(limits.lower) * (int(limits.lower) > 2),
            int(limits.upper) if limits.upper.is_Integer else None,
        ]
        for symbol, limits in model.range_constraints.items()
        if any(side.node.expr == symbol for side in sides)
    }
    usual = {str(side.node.expr): int(side.node.hint or 1) for side in sides}
    return ArrayGraph(network, [f"output{n}" for n in range(len(network.outputs))], usual, ranges)


def user_inputs(program: ExportedProgram) -> list[Any]:
    """The stand-ins, with symbolic sizes, that the program was traced with."""
    return [node.meta["val"] for node in program.graph.nodes if node.name in program.graph_signature.user_inputs]
