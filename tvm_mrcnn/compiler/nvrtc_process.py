"""`python nvrtc_process.py LIBRARY OPTION...` turns CUDA source on standard input into a cubin on standard output."""

import ctypes
import os
import sys


def main(library: str, *options: str) -> int:
    nvrtc, program = ctypes.CDLL(library), ctypes.c_void_p()
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), sys.stdin.buffer.read(), b"kernels.cu", 0, None, None)
    words = (ctypes.c_char_p * len(options))(*map(os.fsencode, options))
    failed = nvrtc.nvrtcCompileProgram(program, len(options), words)
    kind, stream = ("ProgramLog", sys.stderr) if failed else ("CUBIN", sys.stdout)
    size = ctypes.c_size_t()
    getattr(nvrtc, f"nvrtcGet{kind}Size")(program, ctypes.byref(size))
    output = ctypes.create_string_buffer(size.value)
    getattr(nvrtc, f"nvrtcGet{kind}")(program, output)
    stream.buffer.write(output.value if failed else output.raw)
    return failed


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
