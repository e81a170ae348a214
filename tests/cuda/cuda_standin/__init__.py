"""A stand-in for NVIDIA's driver, on which the generated kernels run on the CPU. See driver.cc and kernel.h.

It must not meet the real CUDA runtime that torch loads, so what runs on it runs in a process of its own.
"""

import contextlib
import functools
import hashlib
import os
import pickle
import re
import struct
import subprocess
import sys
import tempfile
import zlib
from pathlib import Path
from unittest import mock

import numpy as np

from cuda_standin.twin import for_host

HERE = Path(__file__).resolve().parent
_CXX = ["g++", "-std=c++17", "-O1", "-march=native", "-shared", "-fPIC", "-w", "-fno-strict-aliasing", "-Wl,-Bsymbolic"]


class StandIn:
    def __init__(self, folder):
        self.folder = Path(folder)
        self.environment = {"LD_LIBRARY_PATH": str(folder), "STANDIN_TWINS": str(folder)}

    def build(self):
        (versions := self.folder / "versions").write_text("libcudart.so.13 { global: cuda*; };\n")
        library = self.folder / "libcuda.so.1"
        subprocess.run([*_CXX, HERE / "driver.cc", f"-Wl,--version-script={versions}", "-o", library], check=True)
        (self.folder / "libcudart.so.13").symlink_to(library.name)
        return self

    @functools.cached_property
    def beside_torch(self):
        """The same for a process in which torch loads the real CUDA runtime. See `jobs.beside_torch`."""
        from tvm_mrcnn.runtime import libraries

        other, home = StandIn(self.folder / "beside_torch"), libraries.runtime_home()[0]
        other.folder.mkdir()
        (other.folder / "libcuda.so.1").symlink_to(self.folder / "libcuda.so.1")
        links = ["-Wl,--no-as-needed", f"-L{other.folder}", "-l:libcuda.so.1", f"-L{home}", "-ltvm_runtime_cuda"]
        command = ["g++", "-shared", "-xc++", os.devnull, *links, f"-Wl,-rpath,{home}", "-o", other.folder / "both.so"]
        subprocess.run(command, check=True)
        return other

    @contextlib.contextmanager
    def twins(self, real=True, edit=lambda source: source):
        """Each library that is linked meanwhile gets a twin for the host, of its source after `edit`.

        Without `real` no CUDA compiler runs, and the library holds a mere tag in place of machine code.
        """
        from tvm_mrcnn.compiler import cuda_library

        compile_for_gpu = cuda_library.machine_code

        def both(source, target):
            edited = edit(source)
            tag = struct.pack("<IHHQ", 0xBA55ED50, 1, 16, 32) + hashlib.sha256(edited.encode()).digest()
            image = compile_for_gpu(source, target) if real else tag
            command = [
                *_CXX,
                "-include",
                HERE / "kernel.h",
                "-xc++",
                "-",
                "-o",
                self.folder / f"{zlib.crc32(image)}.so",
            ]
            subprocess.run(command, input=for_host(edited) + _parameter_counts(edited), text=True, check=True)
            return image

        with mock.patch.object(cuda_library, "machine_code", both):
            yield

    def library(self, funcs, **options):
        """One library with each function of a dict under its name. `options` are those of `twins`."""
        import tvm

        from tvm_mrcnn import schedules, targets
        from tvm_mrcnn.compiler import export

        target, path = targets.resolve("cuda:sm_75"), Path(tempfile.mkdtemp(dir=self.folder), "kernels.so")
        module = tvm.IRModule({name: func.with_attr("global_symbol", name) for name, func in funcs.items()})
        with schedules.lowering_for(target) as pipeline, self.twins(**{"real": False, **options}):
            export.write_library(tvm.tirx.build(module, target.tvm, pipeline), path, target)
        return path

    def run(self, cases):
        """A case is a function and the arguments of a call. Returns each call's arrays as they are afterwards.

        Blocks and threads run in both orders, which must give the same.
        """
        names = {func: f"kernel{index}" for index, (func, _) in enumerate(cases)}
        library = self.library({name: func for func, name in names.items()})
        calls = [(names[func], arguments) for func, arguments in cases]
        results = self.call("kernels", library, calls)
        np.testing.assert_equal(self.call("kernels", library, calls, reverse=1), results)
        return results

    def call(self, function, *arguments, **settings):
        """`function(*arguments)` of jobs.py in a new process. `settings` are the variables `STANDIN_*`."""
        variables = {f"STANDIN_{name.upper()}": str(value) for name, value in settings.items()}
        done = subprocess.run(
            [sys.executable, HERE / "jobs.py"],
            input=pickle.dumps((function, arguments)),
            env={**os.environ, **self.environment, **variables},
            capture_output=True,
        )
        assert done.returncode == 0, f"exit status {done.returncode}: {done.stderr.decode()[-3000:]}"
        result, error = pickle.loads(done.stdout)
        if error is not None:
            raise error
        return result


def _parameter_counts(source):
    """A graph keeps a copy of each launch's arguments, so the driver must know how many there are."""
    kernels = dict(re.findall(r"__global__ void (?:__launch_bounds__\([^()]*\) )?(\w+)\(([^()]*)\)", source))
    return "".join(
        f'\nextern "C" const int parameters_{name} = {text.count(",") + 1};' for name, text in kernels.items()
    )
