"""Unpickling that imports and calls nothing: tensors and containers are rebuilt here, all else stays inert."""

import functools
import io
import math
import os
import pickle
from collections.abc import Callable
from dataclasses import dataclass
from typing import IO, Any, ClassVar

import numpy as np

LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_HEAVIEST_TUPLE = 5000  # items, with those of the tuples in it
_MOST_REPEATED = 2**20  # elements in a tensor that is larger than its storage
# PyTorch's storage classes and the dtypes that its newer files name.
_TORCH_TYPES = {
    **{"FloatStorage": "float32", "DoubleStorage": "float64", "HalfStorage": "float16", "BFloat16Storage": "bfloat16"},
    **{"LongStorage": "int64", "IntStorage": "int32", "ShortStorage": "int16", "CharStorage": "int8"},
    **{"ByteStorage": "uint8", "BoolStorage": "bool", "ComplexFloatStorage": "complex64"},
    **{"ComplexDoubleStorage": "complex128", "UntypedStorage": "uint8"},
    **{"QInt8Storage": "int8", "QUInt8Storage": "uint8", "QInt32Storage": "int32"},
}


def element_type(name: str) -> np.dtype:
    """How NumPy holds elements of this type. It has no bfloat16, so those are held as their bits."""
    return np.dtype("uint16" if name == "bfloat16" else name)


def decoded(elements: np.ndarray, type_name: str) -> np.ndarray:
    """A contiguous, writable copy of elements that are held as `element_type(type_name)`."""
    if type_name == "bfloat16":
        return np.array(elements.astype(np.uint32) << np.uint32(16), order="C").view(np.float32)
    return np.array(elements, dtype=elements.dtype.newbyteorder("="), order="C")


class Inert(dict):
    """Stands in for an object of any other class. It keeps the items and the state that the file gives it."""

    origin = ""  # the class or function that the file named
    state: Any = None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        # OrderedDict and its kin were once pickled as a call on their items.
        if len(args) == 1 and isinstance(args[0], dict):
            self.update(args[0])

    def __hash__(self) -> int:  # type: ignore[override]
        return id(self)

    def __eq__(self, other: object) -> bool:
        return self is other

    def __repr__(self) -> str:
        return f"<{self.origin}>"

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __call__(self, *args: Any, **kwargs: Any) -> "Inert":
        return type(self)()

    def extend(self, items: Any) -> None:
        """Subclasses of list and set are filled through this, `append` and `add`."""

    append = add = extend


class Stored:
    """An array in the file. It is read on demand, so an optimiser's state costs nothing."""

    def read(self) -> np.ndarray:
        raise NotImplementedError


@dataclass(frozen=True)
class Storage:
    """The flat memory that PyTorch's tensors view."""

    type_name: str
    key: str
    content: Callable[[str], bytes]


class _Tensor(Stored):
    def __init__(self, storage: Storage, offset: int, shape: tuple, strides: tuple, *unused: Any) -> None:
        self.layout = storage, offset, shape, strides

    def read(self) -> np.ndarray:
        storage, offset, shape, strides = self.layout
        dtype = element_type(storage.type_name)
        steps = [int(stride) * dtype.itemsize for stride in strides]
        # This constructor checks the view against the size of the buffer, unless that is empty.
        content = storage.content(storage.key) or b"\0"
        if math.prod(map(int, shape)) > max(len(content), _MOST_REPEATED):
            raise pickle.UnpicklingError("a tensor is far larger than its storage")
        view = np.ndarray(shape, dtype, content, int(offset) * dtype.itemsize, steps)
        return decoded(view, storage.type_name)


class _Dtype:
    """NumPy's own dtype trusts the state that it is given, so the file never gets hold of one."""

    def __init__(self, code: str, *unused: Any) -> None:
        self.code = code[:16] if isinstance(code, str) else ""
        self.byte_order: Any = "="

    def __setstate__(self, state: tuple) -> None:
        self.byte_order = state[1]

    def elements(self, content: Any) -> np.ndarray:
        raw = content.encode("latin1") if isinstance(content, str) else content  # Python 2 had one type for both
        return np.frombuffer(raw, np.dtype(self.code).newbyteorder(self.byte_order))


class _Array(Stored):
    def __init__(self, *unused: Any) -> None:
        self.state: tuple = ()

    def __setstate__(self, state: tuple) -> None:
        self.state = state

    def read(self) -> np.ndarray:
        shape, dtype, is_fortran, content = self.state[-4:]
        if dtype.code.startswith("O"):
            return np.fromiter(content, dtype=object)
        return decoded(dtype.elements(content).reshape(shape, order="F" if is_fortran else "C"), dtype.code)


def _array_from_buffer(content: bytes, dtype: _Dtype, shape: tuple, order: str, axes: tuple | None = None) -> Stored:
    if axes is not None:  # contiguous, but in an order of its own
        content = dtype.elements(content).reshape(shape).transpose(axes).tobytes()
        shape = tuple(shape[axis] for axis in axes)
    array = _Array()
    array.state = (shape, dtype, order == "F", content)
    return array


def _scalar(dtype: _Dtype, content: Any = None) -> Any:
    return dtype.elements(content).item() if content and dtype.code[0] in "biufU" else Inert()


class _Ordered(dict):
    """A state dict carries attributes, which a plain dict cannot take."""

    def __setstate__(self, state: Any) -> None:
        pass


def _storage_from_bytes(content: bytes) -> Storage:
    """How plain `pickle` holds a storage: as a whole file in torch.save's older format."""
    file = io.BytesIO(content)
    unpickle(file)
    return read_legacy(file)


_REBUILDERS: dict[str, Callable[..., Any]] = {
    "collections.OrderedDict": _Ordered,
    "torch._utils._rebuild_tensor": _Tensor,
    "torch._utils._rebuild_tensor_v2": _Tensor,
    "torch._utils._rebuild_parameter": lambda tensor, *unused: tensor,
    "torch._utils._rebuild_parameter_with_state": lambda tensor, *unused: tensor,
    "torch._utils._rebuild_device_tensor_from_numpy": lambda array, *unused: array,
    "torch._utils._rebuild_device_tensor_from_cpu_tensor": lambda tensor, *unused: tensor,
    "torch._tensor._rebuild_from_type_v2": lambda rebuild, kind, args, state: rebuild(*args),
    "torch.storage._load_from_bytes": _storage_from_bytes,
    "numpy.dtype": _Dtype,
    "numpy.core.multiarray._reconstruct": _Array,
    "numpy.core.multiarray.scalar": _scalar,
    "numpy.core.numeric._frombuffer": _array_from_buffer,
    "_codecs.encode": lambda text, encoding="latin1": text.encode("latin1"),  # how protocol 2 writes bytes
}


class _Unpickler(pickle._Unpickler):
    """On the unpickler written in Python: the other lets a few bytes ask for gigabytes, or overflow its stack."""

    stack: list[Any]
    read: Callable[[int], bytes]

    def __init__(self, file: IO[bytes], open_storage: Callable[[str, str], Storage] | None) -> None:
        super().__init__(file, encoding="latin1")
        self.open_storage = open_storage
        self._weights: dict[int, tuple[int, tuple]] = {}  # by id; the tuple is kept, so that the id stays its own

    def _load_tuple(self, load: Callable[[Any], None]) -> None:
        """Hashing or printing a tuple goes through all that is nested in it, so a heavy one becomes inert."""
        load(self)
        made = self.stack[-1]
        weight = sum(1 + self._weights.get(id(item), (0,))[0] for item in made)
        if weight > _HEAVIEST_TUPLE:
            self.stack[-1] = Inert()
        else:
            self._weights[id(made)] = weight, made

    def _load_bytearray(self) -> None:
        self.stack.append(self.read(int.from_bytes(self.read(8), "little")))

    dispatch: ClassVar[dict[int, Any]] = {**pickle._Unpickler.dispatch, pickle.BYTEARRAY8[0]: _load_bytearray}
    for code in pickle.TUPLE + pickle.TUPLE1 + pickle.TUPLE2 + pickle.TUPLE3:
        dispatch[code] = functools.partial(_load_tuple, load=dispatch[code])

    def find_class(self, module: str, name: str) -> Any:
        origin = f"{module}.{name}".replace("numpy._core.", "numpy.core.")
        if origin in _REBUILDERS:
            # A pickle can set attributes on what it is handed, so it gets a wrapper of its own.
            return lambda *args: _REBUILDERS[origin](*args)
        return type("Inert", (Inert,), {"origin": origin})

    def persistent_load(self, identity: Any) -> Any:
        if identity[0] == "module":  # the old format keeps a module's source beside its class
            return identity[1]
        if self.open_storage is None:
            raise pickle.UnpicklingError("it refers to tensors that are kept elsewhere")
        if any(identity[5:]):
            raise pickle.UnpicklingError("it has views of storages, which PyTorch wrote before 0.4")
        if not isinstance(identity[2], str):
            raise pickle.UnpicklingError("a storage has no name")
        return self.open_storage(_TORCH_TYPES[identity[1].origin.rpartition(".")[2]], identity[2])


def unpickle(file: IO[bytes], open_storage: Callable[[str, str], Storage] | None = None) -> Any:
    """The next pickle in `file`. `open_storage(type_name, key)` finds the memory of PyTorch's tensors."""
    return _Unpickler(file, open_storage).load()


def read_legacy(file: IO[bytes]) -> Any:
    """torch.save before 1.6, after the magic: pickles of a version, the system, the object and keys; the storages."""
    storages: dict[str, Storage] = {}
    spans: dict[str, tuple[int, int]] = {}

    @functools.lru_cache(maxsize=1)
    def content(key: str) -> bytes:
        start, size = spans[key]
        file.seek(start)
        return file.read(size)

    unpickle(file), unpickle(file)
    result = unpickle(file, lambda type_name, key: storages.setdefault(key, Storage(type_name, key, content)))
    for key in unpickle(file):
        size = int.from_bytes(file.read(8), "little") * element_type(storages[key].type_name).itemsize
        spans[key] = file.tell(), size
        file.seek(size, os.SEEK_CUR)
    if file.tell() > file.seek(0, os.SEEK_END):
        raise EOFError("it ends within its tensors")
    return result
