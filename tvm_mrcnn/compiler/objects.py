"""A CPU kernel's machine code. Generating it is most of a compile's time, so it is kept for later ones."""

import importlib.metadata
import tempfile
from pathlib import Path

import tvm
from tvm import tirx

from tvm_mrcnn.schedules import lowering_for, pass_context
from tvm_mrcnn.system import cache
from tvm_mrcnn.targets import Target

_RELEASES = [importlib.metadata.version(name) for name in ("apache-tvm", "apache-tvm-ffi")]


def object_code(kernel: tirx.PrimFunc, target: Target) -> bytes:
    """An object file that defines the kernel's global symbol. The key is all that the code follows from."""

    def generated() -> bytes:
        module = tvm.IRModule({str(kernel.attrs["global_symbol"]): kernel})
        with lowering_for(target) as pipeline, tempfile.TemporaryDirectory() as folder:
            tirx.build(module, target.tvm, pipeline).write_to_file(str(file := Path(folder, "kernel.o")))
            return file.read_bytes()

    context = pass_context(target)
    options = sorted(map(str, context.config.items())), sorted(map(str, context.disabled_pass))
    return cache.kept("objects", f"{_RELEASES} {target.tvm} {options} {tvm.ir.save_json(kernel)}", generated)
