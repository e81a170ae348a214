"""Linking a library that holds machine code for the GPU.

Without a driver, TVM embeds CUDA source, which the thin runtime cannot run; with one, it compiles with fast-math for
one architecture. So TVM is always asked for source, and our machine code takes its place in the packed modules.
"""

import struct
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import tvm
from tvm.support import cc

from tvm_mrcnn.compiler import cuda_compilers
from tvm_mrcnn.targets import Target

_MODULES_SYMBOL = "__tvm_ffi__library_bin"


def machine_code(source: str, target: Target) -> bytes:
    return cuda_compilers.find(target).image(cuda_compilers.standalone(source), target.gpu_architectures)


def write(module: tvm.runtime.Module, target: Target, path: Path, linker: str, options: Sequence[str]) -> None:
    """`module` was built under `schedules.lowering_for`, and so holds source."""
    modules = list(_tree(module))
    packed = tvm.get_global_func("runtime.ModulePackImportsToTensor")(module).numpy().tobytes()[8:]
    for source in (str(part.inspect_source()) for part in modules if part.kind == "cuda"):
        packed = _with_image(packed, source.encode(), machine_code(source, target))
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "modules").write_bytes(_counted(packed))
        files = [Path(folder, "modules.s")]
        files[0].write_text(
            f'.section .note.GNU-stack,"",%progbits\n.section .rodata\n.balign 64\n.globl {_MODULES_SYMBOL}\n'
            f'.type {_MODULES_SYMBOL},%object\n{_MODULES_SYMBOL}:\n.incbin "modules"\n'
        )
        for host in (part for part in modules if part.kind == "llvm"):
            files.append(Path(folder, f"host{len(files)}.o"))
            host.write_to_file(str(files[-1]))
        cc.create_shared(str(path.absolute()), [*map(str, files)], [*options], cc=linker, cwd=folder)


def _tree(module: tvm.runtime.Module) -> Iterator[tvm.runtime.Module]:
    yield module
    for imported in module.imports:
        yield from _tree(imported)


def _with_image(packed: bytes, source: bytes, image: bytes) -> bytes:
    """A CUDA module is packed as its kind, and then its format, its table of kernels and its code as one string."""
    kind = _counted(b"cuda")
    code = packed.index(_counted(source))
    start = packed.rindex(kind, 0, packed.rindex(kind, 0, code)) + len(kind)  # the format is "cuda" too
    end, table = code + len(_counted(source)), packed[start + 8 + len(kind) : code]
    assert packed[start:end] == _counted(kind + table + _counted(source)), "TVM packs CUDA modules in another way"
    form = b"cubin" if image.startswith(b"\x7fELF") else b"fatbin"
    return packed[:start] + _counted(_counted(form) + table + _counted(image)) + packed[end:]


def _counted(data: bytes) -> bytes:
    return struct.pack("<Q", len(data)) + data
