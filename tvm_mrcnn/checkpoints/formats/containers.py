"""The file formats that hold weights, told apart by their content."""

import functools
import json
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

import numpy as np
import safetensors

from tvm_mrcnn.checkpoints.formats.pickles import LEGACY_MAGIC, Storage, decoded, element_type, read_legacy, unpickle
from tvm_mrcnn.errors import CheckpointError, Error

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
                f"{path} is cut off, damaged or not a checkpoint ({_cause(error)}). "
                f"Copy or download it again. {_FORMATS}"
            ) from error


def _cause(error: Exception) -> str:
    # An error's arguments can be the file's own objects, of any size.
    text = str(error) if all(isinstance(part, str | int) for part in error.args) else ""
    return text[:200] if text and not isinstance(error, KeyError) else type(error).__name__


def _read(path: Path, file: IO[bytes]) -> Container:
    head = file.read(64)
    file.seek(0)
    if head.startswith(b"PK\x03\x04"):
        return Container(_read_zip(path, file))
    if head[4:9] == b"\0\0\0\0{":  # a 64-bit length, then JSON
        return _read_safetensors(path, file.read())
    for start, problem in _LOOKALIKES.items():
        if head.lstrip().lower().startswith(start):
            raise CheckpointError(f"{path} {problem}.")
    if not head.startswith((b"\x80", b"(", b"}", b"]", b"c", b"L")):  # the pickle of a container or of the magic
        raise CheckpointError(f"{path} is {'not a checkpoint' if head else 'empty'}. {_FORMATS}")
    first = unpickle(file)
    return Container(read_legacy(file) if isinstance(first, int) and first == LEGACY_MAGIC else first)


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


def _read_safetensors(path: Path, content: bytes) -> Container:
    metadata = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")]).get("__metadata__") or {}
    arrays = {}
    # The library's NumPy reader has no bfloat16, so take the bytes.
    for name, tensor in safetensors.deserialize(content):
        if tensor["dtype"] not in _SAFETENSORS_TYPES:
            raise CheckpointError(f"{path} holds {name} as {tensor['dtype']}. Save it in float32, float16 or bfloat16.")
        type_name = _SAFETENSORS_TYPES[tensor["dtype"]]
        elements = np.frombuffer(tensor.pop("data"), element_type(type_name))
        arrays[name] = decoded(elements.reshape(tensor["shape"]), type_name)
    return Container(dict(sorted(arrays.items())), metadata)
