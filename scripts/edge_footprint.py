"""Measures install size, cold start and peak memory in new environments, beside ONNX Runtime.

    python scripts/edge_footprint.py ARTIFACT PICTURE --work DIR [--demo ARTIFACT]

Each side has an environment of its own in DIR, which is kept, and reads the picture's file, loads its model and gives
boxes and box-sized masks. ONNX Runtime gets its best case: the graph of `bench`, optimised beforehand.
"""

import argparse
import inspect
import json
import os
import shutil
import statistics
import subprocess
import sys
import time
from importlib import metadata
from pathlib import Path
from typing import Any

from tvm_mrcnn import agreement, pack
from tvm_mrcnn.artifact import Manifest
from tvm_mrcnn.benchmarks.peers import onnx_runtime, paste
from tvm_mrcnn.benchmarks.peers.source import Source
from tvm_mrcnn.runtime import read_picture
from tvm_mrcnn.system import host

_SAMPLE = Path(pack.__file__).with_name("demo") / "sample.jpg"
_START = "import json, sys, time\nmodel, path, threads, pictures = *sys.argv[1:3], *map(int, sys.argv[3:])\n"
_END = """
boxes, scores, labels, masks = detect()
ended = time.monotonic()
for _ in range(pictures - 1):
    detect()
peak = int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) * 1024
print(json.dumps([ended, peak, boxes.tolist(), scores.tolist(), labels.tolist()]))
"""
_OURS = """
from tvm_mrcnn import Module
module = Module.load(model, threads)
def detect():
    found = module(path)
    return found.xyxy, found.confidence, found.class_id, [mask.mask for mask in found.box_masks]
"""
_ONNX_RUNTIME = f"""
import numpy as np, onnxruntime
from PIL import Image
def Window(*fields): return fields
{inspect.getsource(paste.paste)}
{inspect.getsource(paste._weights)}
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = threads
options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
def detect():
    picture = np.asarray(Image.open(path).convert("RGB"))
    boxes, scores, labels, probabilities = session.run(None, dict(picture=picture))
    return boxes, scores, labels, paste(boxes, probabilities[:, 0], *picture.shape[:2], 0.5)
"""
_STEADY = 3  # pictures, after which ONNX Runtime has laid out its memory


def environment(folder: Path, *requirements: str) -> Path:
    """Without pip in it, which neither side needs to run."""
    if not folder.exists():
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    pip = [sys.executable, "-m", "pip", "--python", str(folder / "bin/python"), "install", "--quiet"]
    subprocess.run([*pip, *requirements], check=True, cwd=folder)
    return folder


def files(*paths: Path) -> list[Path]:
    return [file for path in paths for file in (path, *path.rglob("*")) if file.is_file() and not file.is_symlink()]


def megabytes(path: Path) -> float:
    return sum(file.stat().st_size for file in files(path)) / 1e6


def first_result(
    env: Path, code: str, model: Path, picture: Path, threads: int, evict: bool, pictures: int = 1
) -> dict[str, Any]:
    """One new process. With `evict`, the environment and the model are dropped from the page cache first."""
    for file in files(env, model) if evict else ():
        with file.open("rb") as opened:
            os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    command = [env / "bin/python", "-I", "-c", _START + code + _END, model, picture, threads, pictures]
    variables = os.environ | {"OPENBLAS_NUM_THREADS": "1", "ORT_DISABLE_TELEMETRY": "1"}
    started = time.monotonic()
    ended, peak, *answers = json.loads(subprocess.check_output([*map(str, command)], env=variables))
    return {"seconds": ended - started, "peak": peak / 1e6, "answers": agreement.Answers(*answers)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("artifact", type=Path, help="of a torchvision Mask R-CNN")
    parser.add_argument("picture", type=Path)
    parser.add_argument("--work", type=Path, required=True, help="a folder for the environments")
    parser.add_argument("--demo", type=Path, help="the demo model's artifact, for its peak memory")
    parser.add_argument("--threads", type=int, default=host.default_threads())
    parser.add_argument("--runs", type=int, default=3)
    args = parser.parse_args()
    work, manifest = args.work.absolute(), Manifest.read(args.artifact)

    pack.main([str(args.artifact), "-o", str(work / "pack")])
    ours = environment(work / "tvm_mrcnn", str(next((work / "pack").glob("*.whl"))))
    theirs = environment(work / "onnxruntime", f"onnxruntime=={metadata.version('onnxruntime')}", "pillow")
    exported = Source(manifest, None).onnx_file(read_picture(args.picture))
    graph = Path(shutil.copyfile(onnx_runtime.convert(exported, args.threads, None), work / "model.onnx"))
    os.sync()  # pages that are not written yet cannot be dropped

    sides = {"tvm_mrcnn": (ours, _OURS, work / "pack/model"), "onnxruntime": (theirs, _ONNX_RUNTIME, graph)}
    runs: dict[tuple[str, bool], list[dict[str, Any]]] = {}
    for _ in range(args.runs):
        for name, side in sides.items():
            for evict in (True, False):
                runs.setdefault((name, evict), []).append(first_result(*side, args.picture, args.threads, evict))

    print(f"\n{args.threads} threads, median of {args.runs} new processes\n")
    print("| | Install MB | Model MB | First result s, files cached | First result s, from disk | ", end="")
    print(f"Peak MB, 1 picture | Peak MB, {_STEADY} pictures |\n" + "| --- " * 7 + "|")
    for name, (env, code, model) in sides.items():
        cached, cold = (statistics.median(run["seconds"] for run in runs[name, evict]) for evict in (False, True))
        peak = statistics.median(run["peak"] for run in runs[name, False])
        steady = first_result(env, code, model, args.picture, args.threads, False, _STEADY)["peak"]
        sizes = f"{megabytes(env):.0f} | {megabytes(model):.0f}"
        print(f"| {name} | {sizes} | {cached:.2f} | {cold:.2f} | {peak:.0f} | {steady:.0f} |")
    found, expected = (runs[name, False][0]["answers"] for name in sides)
    print(f"\nBoxes against ONNX Runtime's: {agreement.compare(found, expected, manifest.precision)}")
    print(f"The wheel: {megabytes(next((work / 'pack').glob('*.whl'))):.2f} MB")
    if args.demo:
        demo = first_result(ours, _OURS, args.demo, _SAMPLE, args.threads, evict=False)
        print(f"The demo model's peak: {demo['peak']:.0f} MB")


if __name__ == "__main__":
    main()
