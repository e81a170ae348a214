"""The matrix products of an Arm build, read as assembly."""

import platform
import re
import shutil

import pytest

from tvm_mrcnn import Error, compile_model, targets
from tvm_mrcnn.compiler.dispatch import Dispatcher
from tvm_mrcnn.ops.conv import Conv
from tvm_mrcnn.ops.deform_sampling import Deformation
from tvm_mrcnn.ops.window import Window
from tvm_mrcnn.schedules import compile_kernel

# Layers of R50-FPN with their usual pixel counts, and one for each narrower tile.
LAYERS = {
    "pointwise": (Conv(64, 256, activation="relu", residual="same"), 54400),
    "winograd": (Conv(256, 256, Window.square(3)), 54400),
    "stem": (Conv(3, 64, Window((7, 7), (2, 2)), dense_channels=True), 217600),
    "strided": (Conv(128, 128, Window.square(3, 2)), 13600),
    "shortcut": (Conv(256, 512, Window.square(1, 2)), 13600),
    "deep": (Conv(2048, 512), 850),
    "dense": (Conv(256, 1024, Window((7, 7)), fixed_size=(7, 7)), 1000),
    "narrow": (Conv(256, 15), 54400),
    "grouped": (Conv(128, 128, Window.square(3), groups=32), 54400),
    "deformable": (Conv(128, 128, Window.square(3), deformation=Deformation()), 13600),
}
QUICK = [("rpi5", "pointwise"), ("rpi4", "dense"), ("aarch64", "strided")]
OTHERS = [(target, layer) for target in ("aarch64", "rpi4", "rpi5") for layer in LAYERS if (target, layer) not in QUICK]


def product_loops(assembly):
    """The innermost loops that multiply vectors by broadcast values, each as its list of instructions."""
    for loop in re.finditer(r"^(\.LBB\w+):.*\n((?:\t.*\n)+?)\t(?:b\.\w+|[ct]bn?z)\t.*\1$", assembly, re.MULTILINE):
        lines = [line.strip() for line in loop[2].splitlines()]
        if sum(bool(re.match(r"fmla\tv\d+\.4s, v\d+\.4s, v\d+\.s\[", line)) for line in lines) >= 8:
            yield lines


@pytest.mark.parametrize(("name", "layer"), [*QUICK, *(pytest.param(*case, marks=pytest.mark.full) for case in OTHERS)])
def test_the_hot_loops_are_neon_fmas_without_spills(name, layer):
    target = targets.resolve(name)
    kernel = Dispatcher(target).kernel(*LAYERS[layer])
    functions = compile_kernel(kernel.func, target).inspect_source("s").split(".Lfunc_end")
    loops = [(function, lines) for function in functions for lines in product_loops(function)]
    assert loops
    for function, lines in loops:
        stack = "(sp|x29)" if "\tx29, sp" in function else "sp"  # without a frame pointer, x29 is like any register
        assert not [line for line in lines if re.match(r"st|fmul|fadd|fmadd", line)]
        assert not [line for line in lines if re.match(rf"ld\w+\t[qds]\d.*\[{stack}", line)]


@pytest.mark.skipif(platform.machine() == "aarch64", reason="hardware: nothing is cross-compiled here")
@pytest.mark.parametrize("name", ["aarch64", "rpi4", "rpi5"])
def test_a_missing_cross_compiler_is_named(name, monkeypatch, tmp_path):
    monkeypatch.setattr(shutil, "which", lambda name: None)
    with pytest.raises(Error, match=r"apt install g\+\+-aarch64-linux-gnu"):
        compile_model(target=name, out=tmp_path / "model")
