"""A real artifact that compiles in a moment, for tests of loading that need several different libraries.

It finds one box around the whole image. Its class is baked into the library, and its score is a weight. Each
edge of the box comes from a thread of its own, and is 1 more if that thread sees a score just above 0.
"""

import dataclasses
import importlib.metadata
import os

import numpy as np

from tvm_mrcnn import artifact
from tvm_mrcnn.config import ModelConfig


def write_toy(folder, class_id=1, score=0.5):
    import tvm
    from tvm import relax, s_tir, te, tirx

    height, width, most, size = (tirx.Var(name, "int64") for name in ("height", "width", "most", "size"))

    def inputs():
        picture = relax.Var("picture", relax.TensorType((height, width, 3), "uint8"))
        threshold = relax.Var("threshold", relax.TensorType((1,), "float32"))
        return [picture, threshold, relax.Var("most", relax.ShapeType([most]))]

    def whole_picture(picture, weight):
        def corner(_, i):
            return tirx.if_then_else(i < 2, 0, tirx.if_then_else(i < 3, picture.shape[1], picture.shape[0]))

        tiny = tirx.all(weight[0] > 0, weight[0] < 1e-30)
        return te.compute((1, 4), lambda n, i: (corner(n, i) + tiny.astype("int64")).astype("float32"))

    builder = relax.BlockBuilder()
    with builder.function("workspace_size", inputs()):
        builder.emit_func_output(relax.ShapeExpr([height * width * 4]))
    workspace = relax.Var("workspace", relax.TensorType((size,), "uint8"))
    weight = relax.Var("weight", relax.TensorType((1,), "float32"))
    with builder.function("main", parameters := [*inputs(), workspace, weight]):
        kernels = {
            "boxes": (whole_picture, parameters[0], weight),
            "scores": (lambda w: te.compute((1,), lambda i: w[i]), weight),
            "ids": (lambda _: te.compute((1,), lambda i: tirx.const(class_id, "int64")), weight),
        }
        builder.emit_func_output([builder.emit_te(*k, primfunc_name_hint=name) for name, k in kernels.items()])
    schedule = s_tir.Schedule(builder.get())
    schedule.parallel(schedule.get_loops(schedule.get_sblock("compute", func_name="boxes"))[-1])

    with artifact.replacing(folder) as staging:
        tvm.compile(schedule.mod, "llvm").export_library(str(staging / artifact.LIBRARY))
        np.array([score], np.float32).tofile(staging / artifact.WEIGHTS)
        packages = {"tvm_mrcnn": "tvm-mrcnn", "tvm": "apache-tvm", "tvm_ffi": "apache-tvm-ffi"}
        artifact.Manifest(
            versions={name: importlib.metadata.version(package) for name, package in packages.items()},
            target={"name": "llvm", "device": "cpu", "machine": os.uname().machine, "cpu_features": []},
            precision="fp32",
            source={},
            config=dataclasses.asdict(ModelConfig()),
            channels=3,
            class_names=["first", "second"],
            has_masks=False,
            tuned_kernels=0,
            files={name: artifact.describe_file(staging / name) for name in (artifact.LIBRARY, artifact.WEIGHTS)},
            weights=[{"name": "score", "dtype": "float32", "shape": [1], "offset": 0}],
            calls=[{"kernel": name, "layer": name, "stage": name, "flops_per_row": 0} for name in kernels],
        ).write(staging)
    return folder
