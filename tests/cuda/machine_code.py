"""Reading nvdisasm's listing of a cubin."""

import collections
import re
import shutil
import subprocess

import pytest

from tvm_mrcnn.system import cuda_driver

COUNTED = ("HMMA", "LDSM", "LDGSTS", "LDG", "LDS", "STS", "BAR")
# A label, or an instruction and its operands. Those under `@!PT` never run.
_LINE = re.compile(r"^(\.L_\w+):|^\s+/\*[0-9a-f]{4,}\*/\s+(?:@(?!!PT)!?U?P\w+\s+)?(\w+)([^;]*);", re.M)


def kernels(cubin):
    """Each kernel's listing, by name."""
    places = ["nvdisasm", *(root / "bin" / "nvdisasm" for root in cuda_driver.toolkit_roots())]
    if not (disassembler := next(filter(None, map(shutil.which, places)), None)):
        pytest.skip("nvdisasm is not installed")
    command = [disassembler, "--print-code", "--no-dataflow", cubin]
    listing = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    return {code.partition(":")[0]: code for code in listing.split("\n.text.")[1:]}


def main_loop(code):
    """The counts of `COUNTED` and of `other` in the innermost loop with the most HMMA, or else in the whole kernel."""
    names, labels, loops = [], {}, []
    for label, name, operands in _LINE.findall(code):
        if label:
            labels[label] = len(names)
            continue
        names.append(name)
        if name == "BRA" and (target := re.search(r"\.L_\w+", operands)) and target[0] in labels:
            loops.append(names[labels[target[0]] :])
    loops = [body for body in loops if "HMMA" in body]
    body = max(loops, key=lambda body: (body.count("HMMA"), -len(body)), default=names)
    return collections.Counter(name if name in COUNTED else "other" for name in body)
