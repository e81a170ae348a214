"""An artifact that was compiled from a plain graph: arrays in, arrays out."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tvm_mrcnn.errors import ArtifactError, InputError
from tvm_mrcnn.runtime.engine import Engine, ShapeMisfit


class ArrayGraph:
    """Checks the arrays of a call against the manifest, and runs them."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._path = engine, engine.folder
        try:
            arrays: Any = engine.manifest.arrays
            self._inputs, self._outputs = (
                [(entry["name"], np.dtype(entry["dtype"]), tuple(entry["shape"])) for entry in arrays[side]]
                for side in ("inputs", "outputs")
            )
            self._ranges = {name: (least, most) for name, (least, most) in arrays["ranges"].items()}
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise ArtifactError(f"The manifest of {self._path} is damaged ({error!r}). Recompile the model.") from None
        self.input_names: tuple[str, ...] = tuple(name for name, _, _ in self._inputs)
        self.output_names: tuple[str, ...] = tuple(name for name, _, _ in self._outputs)

    def run(self, arrays: Sequence[Any], named: Mapping[str, Any]) -> Any:
        sizes: dict[str, int] = {}
        given = zip(self._inputs, self._in_order(arrays, named), strict=True)
        inputs = [self._checked(*entry, value, sizes) for entry, value in given]
        try:
            results = self._engine.run_arrays(inputs)
        except ShapeMisfit as error:
            shapes = ", ".join(f"{name} {x.shape}" for name, x in zip(self.input_names, inputs, strict=True))
            raise InputError(
                f"The graph cannot take {shapes}: sizes that must agree differ, a map is smaller than a window, "
                "or the model takes another path at these sizes than at those of its example inputs."
            ) from error.__cause__
        # Scalars travel as one element, and booleans as bytes.
        outputs = tuple(
            result.view(dtype).reshape(result.shape if shape else ())
            for result, (_, dtype, shape) in zip(results, self._outputs, strict=True)
        )
        return outputs[0] if len(outputs) == 1 else outputs

    def _in_order(self, arrays: Sequence[Any], named: Mapping[str, Any]) -> list[Any]:
        rest = self.input_names[len(arrays) :]
        if len(arrays) > len(self._inputs) or set(named) != set(rest):
            given = ", ".join([f"{len(arrays)} by position", *named])
            raise InputError(f"{self._path} takes the arrays {', '.join(self.input_names)}, and was given {given}.")
        return [*arrays, *(named[name] for name in rest)]

    def _checked(self, name: str, dtype: np.dtype, shape: tuple, value: Any, sizes: dict[str, int]) -> np.ndarray:
        """`sizes` collects the named sizes, on which the inputs must agree."""
        try:
            array = np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)
        except (ValueError, TypeError) as error:
            raise InputError(f"The input {name} is not an array: {error}") from None
        if array.dtype != dtype and array.size:
            whole = array.dtype.kind in "iub" and np.array_equal(array.astype(dtype), array)
            if not (array.dtype.kind in "fiub" if dtype.kind == "f" else whole):
                raise InputError(
                    f"The input {name} must be of {dtype}, and this one of {array.dtype} does not fit that."
                )
        pairs = list(zip(shape, array.shape, strict=False))
        wanted = tuple(sizes.setdefault(side, found) if isinstance(side, str) else side for side, found in pairs)
        if array.ndim != len(shape) or wanted != array.shape:
            sides = [f"{side}={sizes[side]}" if side in sizes else str(side) for side in shape]
            raise InputError(f"The input {name} must have the shape ({', '.join(sides)}), not {array.shape}.")
        for axis, (side, found) in enumerate(pairs):
            least, most = self._ranges.get(side, (0, None))
            if found < least or (most is not None and found > most):
                limits = f"at least {least}" if most is None else f"from {least} to {most}"
                raise InputError(f"The model was exported for axis {axis} of {name} being {limits}, not {found}.")
        return np.atleast_1d(array.astype(dtype, copy=False).view(np.uint8 if dtype.kind == "b" else dtype))
