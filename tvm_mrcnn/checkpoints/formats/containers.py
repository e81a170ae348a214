"""The file formats that hold weights, told apart by their content."""

import functools
import os
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

import numpy as np
import safetensors

from tvm_mrcnn.checkpoints.formats.pickles import Storage, decoded, element_type, unpickle
from tvm_mrcnn.errors import CheckpointError, Error

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_SAFETENSORS_TYPES = {
    **{"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16", "BOOL": "bool"},
    **{"I64": "int64", "I32": "int32", "I16": "int16", "I8": "int8", "U8": "uint8"},
}
_LOOKALIKES = {
    b"version https://git-lfs": "is a Git LFS pointer. Fetch the file itself with `git lfs pull`",
    b"<!doctype": "is a web page, so its download failed. Download it again",
    b"<html": "is a web page, so its download failed. Download it again",
    b"\x1f\x8b": "is compressed with gzip. Unpack it first",
    b"\x89hdf": "is an HDF5 file. Keras models are not supported",
}
_FORMATS = "A checkpoint is a file from torch.save, a pickle of NumPy arrays or a safetensors file."


@dataclass(frozen=True)
class Container:
    content: Any  # nested dicts, whose arrays are ndarrays or `Stored`
    metadata: dict[str, str] = field(default_factory=dict)  # of a safetensors file


@contextmanager
def opened(path: Path) -> Iterator[Container]:
    """The content of a file. Its stored arrays can be read until the block ends."""
    if not path.is_file():
        problem = "is a folder. Name the checkpoint file in it" if path.is_dir() else "does not exist"
        raise CheckpointError(f"The checkpoint {path} {problem}.")
    with path.open("rb") as file:
        try:
            yield _read(path, file)
        except Error:
            raise
        except Exception as error:  # a damaged pickle can raise nearly anything
            raise CheckpointError(
                f"{path} is cut off, damaged or not a checkpoint ({str(error) or type(error).__name__}). "
                f"Copy or download it again. {_FORMATS}"
            ) from error


def _read(path: Path, file: IO[bytes]) -> Container:
    head = file.read(64)
    file.seek(0)
    if head.startswith(b"PK\x03\x04"):
        return Container(_read_zip(path, file))
    if head[4:9] == b"\0\0\0\0{":  # a 64-bit length, then JSON
        return _read_safetensors(path)
    for start, problem in _LOOKALIKES.items():
        if head.lstrip().lower().startswith(start):
            raise CheckpointError(f"{path} {problem}.")
    if not head.startswith((b"\x80", b"(", b"}", b"c", b"L")):  # how the pickle of a dict or of the magic starts
        raise CheckpointError(f"{path} is {'not a checkpoint' if head else 'empty'}. {_FORMATS}")
    first = unpickle(file)
    return Container(_read_legacy(file) if isinstance(first, int) and first == _LEGACY_MAGIC else first)


def _read_zip(path: Path, file: IO[bytes]) -> Any:
    archive = zipfile.ZipFile(file)
    names = archive.namelist()
    root = names[0].partition("/")[0]
    if f"{root}/constants.pkl" in names:
        raise CheckpointError(f"{path} is a TorchScript program. Save the model's state_dict() instead.")
    if f"{root}/data.pkl" not in names:
        raise CheckpointError(f"{path} is a zip archive that torch.save did not write. {_FORMATS}")
    if f"{root}/byteorder" in names and archive.read(f"{root}/byteorder") != b"little":
        raise CheckpointError(f"{path} was saved on a big-endian machine. Load and save it again on this one.")

    @functools.lru_cache(maxsize=1)  # neighbouring tensors can view one storage
    def content(key: str) -> bytes:
        return archive.read(f"{root}/data/{key}")

    with archive.open(f"{root}/data.pkl") as pickled:
        return unpickle(pickled, lambda type_name, key: Storage(type_name, key, content))


def _read_legacy(file: IO[bytes]) -> Any:
    """torch.save before 1.6: pickles of a version, the system, the object and its storages' keys; then each storage."""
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
    if file.tell() > os.fstat(file.fileno()).st_size:
        raise EOFError("it ends within its tensors")
    return result


def _read_safetensors(path: Path) -> Container:
    with safetensors.safe_open(path, framework="numpy") as file:
        metadata = file.metadata() or {}
    arrays = {}
    # The library's NumPy reader has no bfloat16, so take the bytes.
    for name, tensor in safetensors.deserialize(path.read_bytes()):
        if tensor["dtype"] not in _SAFETENSORS_TYPES:
            raise CheckpointError(f"{path} holds {name} as {tensor['dtype']}. Save it in float32, float16 or bfloat16.")
        type_name = _SAFETENSORS_TYPES[tensor["dtype"]]
        elements = np.frombuffer(tensor.pop("data"), element_type(type_name))
        arrays[name] = decoded(elements.reshape(tensor["shape"]), type_name)
    return Container(dict(sorted(arrays.items())), metadata)
