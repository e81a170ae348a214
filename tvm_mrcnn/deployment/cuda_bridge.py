"""TVM's CUDA runtime, relinked for a device with CUDA 12.

TVM's wheel links libcudart.so.13. Every function that it takes from there is in libcudart.so.12 too, with the same
arguments, so the library only has to ask for the other name. One of them fills a structure that differs,
cudaGetDeviceProperties, and running an artifact never calls it.
"""

import dataclasses
import struct

from tvm_mrcnn.deployment.tvm_files import TvmFiles
from tvm_mrcnn.errors import Error

_LIBRARY = "libtvm_runtime_cuda.so"
_OLD, _NEW = b"libcudart.so.13", b"libcudart.so.12"
_VERSION_NEEDS = 0x6FFFFFFE  # the type of that ELF section
_NOTICE = f"tvm-mrcnn has changed {_LIBRARY}: it links {_NEW.decode()} in place of {_OLD.decode()}.\n"


def bridged(tvm: TvmFiles) -> TvmFiles:
    runtime = {**tvm.runtime, _LIBRARY: _relinked(tvm.runtime[_LIBRARY])}
    return dataclasses.replace(tvm, runtime=runtime, licences={**tvm.licences, "tvm/CHANGES": _NOTICE.encode()})


def _relinked(library: bytes) -> bytes:
    """The name is both the file's and its symbols' version, which the loader also compares by hash."""
    (table,), (entry_size, count) = struct.unpack_from("<Q", library, 0x28), struct.unpack_from("<HH", library, 0x3A)
    sections = [struct.unpack_from("<4xI16xQQI", library, table + index * entry_size) for index in range(count)]
    needs = next(section for section in sections if section[0] == _VERSION_NEEDS)
    strings, changed = sections[needs[3]], bytearray(library)
    for (_, start, size, _), old, new in ((strings, _OLD, _NEW), (needs, _hash(_OLD), _hash(_NEW))):
        if old not in (content := library[start : start + size]):
            raise Error(f"This TVM's {_LIBRARY} does not link {_OLD.decode()}. Reinstall tvm-mrcnn's dependencies.")
        changed[start : start + size] = content.replace(old, new)
    return bytes(changed)


def _hash(name: bytes) -> bytes:
    """The System V ABI's hash of a name."""
    value = 0
    for byte in name:
        value = (value << 4) + byte
        value = (value ^ ((value >> 24) & 0xF0)) & 0x0FFFFFFF
    return struct.pack("<I", value)
