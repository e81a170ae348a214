"""Time two artifacts of one model in turns, such as a default and a tuned build, and compare their answers."""

import argparse
import statistics
import sys
import time
from pathlib import Path

import numpy as np
from PIL import Image

import tvm_mrcnn
from tvm_mrcnn import agreement
from tvm_mrcnn.artifact import Manifest


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("first", type=Path)
    parser.add_argument("second", type=Path)
    parser.add_argument("image", type=Path, nargs="?", default=Path(tvm_mrcnn.__file__).parent / "demo" / "sample.jpg")
    parser.add_argument("--pairs", type=int, default=30, help="default: %(default)s")
    args = parser.parse_args()
    picture = np.asarray(Image.open(args.image).convert("RGB"))
    modules = [tvm_mrcnn.Module.load(folder) for folder in (args.first, args.second)]
    report = agreement.compare(modules[1](picture), modules[0](picture), Manifest.read(args.second).precision)
    seconds: list[list[float]] = [[], []]
    for turn in range(args.pairs + 2):
        for index in (turn % 2, 1 - turn % 2):
            started = time.perf_counter()
            modules[index](picture)
            if turn >= 2:
                seconds[index].append(time.perf_counter() - started)
    ratios = [second / first for first, second in zip(*seconds, strict=True)]
    for folder, times in zip((args.first, args.second), seconds, strict=True):
        print(f"{folder}: median {statistics.median(times) * 1e3:.1f} ms, best {min(times) * 1e3:.1f} ms")
    low, middle, high = statistics.quantiles(ratios)
    wins = sum(ratio < 1 for ratio in ratios)
    print(f"second / first: {middle:.3f} (quartiles {low:.3f} and {high:.3f}), faster in {wins} of {len(ratios)} pairs")
    print(report)
    return 0 if report.ok else 1


if __name__ == "__main__":
    sys.exit(main())
