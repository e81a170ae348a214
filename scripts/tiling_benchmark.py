"""Measure tiles on a mosaic of labelled photos: accuracy and time beside supervision's InferenceSlicer, how time grows
with area, and the memory that `predict` needs for a huge TIFF."""

import argparse
import functools
import itertools
import json
import math
import os
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import imagecodecs
import numpy as np
import tifffile
from PIL import Image
from pycocotools import mask as rle

from tvm_mrcnn import Module, boxes
from tvm_mrcnn.runtime import read_picture

SCORE = 0.5
STORED_TILE = 512


class Scene(NamedTuple):
    pixels: np.ndarray
    boxes: np.ndarray
    masks: list[tuple[int, int, np.ndarray]]  # x, y, and the mask from there


def photos(annotations: Path, folder: Path) -> list[Scene]:
    content, scenes = json.loads(annotations.read_text()), []
    for image in content["images"]:
        rows = [row for row in content["annotations"] if row["image_id"] == image["id"]]
        xyxy = boxes.convert(np.array([row["bbox"] for row in rows]).reshape(-1, 4), "xywh", "xyxy")
        masks = [(0, 0, rle.decode(row["segmentation"]).astype(bool)) for row in rows]
        scenes.append(Scene(read_picture(folder / image["file_name"]), xyxy, masks))
    return scenes


def mosaic(scenes: list[Scene], seed: int) -> Scene:
    """Shuffled, in rows, on grey."""
    side = math.sqrt(1.2 * sum(scene.pixels[..., 0].size for scene in scenes))
    placed, x, y, bottom = [], 0, 0, 0
    for index in np.random.default_rng(seed).permutation(len(scenes)):
        height, width = scenes[index].pixels.shape[:2]
        x, y = (0, bottom) if x + width > side else (x, y)
        placed.append((x, y, scenes[index]))
        x, bottom = x + width, max(bottom, y + height)
    pixels = np.full((bottom, max(x + scene.pixels.shape[1] for x, _, scene in placed), 3), 114, np.uint8)
    for x, y, scene in placed:
        pixels[y : y + scene.pixels.shape[0], x : x + scene.pixels.shape[1]] = scene.pixels
    xyxy = np.vstack([scene.boxes + np.array([x, y, x, y]) for x, y, scene in placed])
    return Scene(pixels, xyxy, [(x, y, mask) for x, y, scene in placed for _, _, mask in scene.masks])


def mask_iou(a: tuple[int, int, np.ndarray], b: tuple[int, int, np.ndarray]) -> float:
    left, top = max(a[0], b[0]), max(a[1], b[1])
    one, other = (mask[top - y :, left - x :] for x, y, mask in (a, b))
    height, width = np.minimum(one.shape, other.shape)
    both = np.count_nonzero(one[:height, :width] & other[:height, :width])
    return float(both and both / (np.count_nonzero(a[2]) + np.count_nonzero(b[2]) - both))


def f1(pairs: Iterable[tuple[Scene, Scene]]) -> str:
    """Of boxes and of masks, at IoU 0.5. A pair is what was found, best first, and the labels."""
    hits, count = [0, 0], 0
    for found, truth in pairs:
        count += len(found.boxes) + len(truth.boxes)
        of_masks = np.array([[mask_iou(a, b) for b in truth.masks] for a in found.masks])
        for kind, table in enumerate((boxes.iou(found.boxes, truth.boxes), of_masks)):
            free = np.ones(len(truth.boxes))
            for row in table:
                if (row * free).max(initial=0) >= 0.5:
                    free[(row * free).argmax()] = 0
            hits[kind] += int(np.count_nonzero(free == 0))
    return f"box F1 {2 * hits[0] / count:.3f}, mask F1 {2 * hits[1] / count:.3f}"


def of_ours(found: Any) -> Scene:
    return Scene(np.empty(0), found.xyxy, [(mask.x, mask.y, mask.mask) for mask in found.box_masks])


def of_supervision(found: Any) -> Scene:
    found = found[np.argsort(-found.confidence)]
    return Scene(np.empty(0), found.xyxy, [(x, y, found.mask.crop(i)) for i, (x, y) in enumerate(found.mask.offsets)])


def timed(args: argparse.Namespace, function: Callable[..., Any], *arguments: Any) -> tuple[Any, float]:
    started = args.clock()
    return function(*arguments), args.clock() - started


def accuracy(args: argparse.Namespace, scenes: list[Scene]) -> None:
    import supervision as sv

    module = Module.load(args.artifact, args.threads)
    for name, scale in (("at the model's size", None), ("at scale 1", 1)):
        alone = module([scene.pixels for scene in scenes], score_threshold=SCORE, scale=scale)
        print(f"one by one, {name}: {f1(zip(map(of_ours, alone), scenes, strict=True))}")

    def one_slice(pixels: np.ndarray) -> Any:
        return module(pixels, score_threshold=SCORE, scale=1).to_supervision(compact=True)

    def slicer(**options: Any) -> Any:
        return sv.InferenceSlicer(one_slice, args.tile, args.overlap, compact_masks=True, **options)

    runners = {
        "tiles": (lambda pixels: module(pixels, score_threshold=SCORE, tile=args.tile, overlap=args.overlap), of_ours),
        "InferenceSlicer": (slicer(), of_supervision),
        "InferenceSlicer, merging by IoS": (
            slicer(overlap_filter="non_max_merge", overlap_metric="IOS"),
            of_supervision,
        ),
    }
    mosaics = [mosaic(scenes, seed) for seed in range(args.mosaics)]
    module(mosaics[0].pixels[: args.tile, : args.tile], scale=1)  # the workspace grows once
    results = [[timed(args, run, scene.pixels) for run, _ in runners.values()] for scene in mosaics]
    for (name, (_, convert)), runs in zip(runners.items(), zip(*results, strict=True), strict=True):
        scores = f1((convert(found), scene) for (found, _), scene in zip(runs, mosaics, strict=True))
        print(f"{name}: {scores}, {sum(seconds for _, seconds in runs) / len(runs):.2f} s a mosaic")


def growth(args: argparse.Namespace, scenes: list[Scene]) -> None:
    """The small image is run between the large one's tiles, so that a machine's drift affects both alike."""
    module, pixels = Module.load(args.artifact, args.threads), mosaic(scenes, 0).pixels
    side, small_times = round(args.side * math.sqrt(10)), []
    large = np.pad(pixels, [*((0, max(side - have, 0)) for have in pixels.shape[:2]), (0, 0)], "wrap")[:side, :side]
    run = functools.partial(module, score_threshold=SCORE, tile=args.tile, overlap=args.overlap)
    run(large[: args.tile, : args.tile])

    def between(done: int, total: int) -> None:
        if done in {total * eighths // 8 for eighths in (1, 3, 5, 7)}:
            small_times.append(timed(args, run, large[: args.side, : args.side])[1])

    _, seconds = timed(args, functools.partial(run, progress=between), large)
    small, seconds = np.mean(small_times), seconds - sum(small_times)
    print(
        f"side {args.side}: {small:.2f} s; side {side}: {seconds:.2f} s, which is {seconds / small:.1f} times as long"
    )


def memory(args: argparse.Namespace, scenes: list[Scene]) -> None:
    zoom, side, period = args.zoom, args.huge, 4 * args.zoom
    pattern, step = mosaic(scenes, 0).pixels, STORED_TILE // zoom

    @functools.cache
    def encoded(row: int, column: int) -> bytes:
        part = Image.fromarray(pattern[row * step :, column * step :][:step, :step])
        return bytes(imagecodecs.jpeg_encode(np.asarray(part.resize((STORED_TILE, STORED_TILE))), 90))

    places = itertools.product(range(math.ceil(side / STORED_TILE)), repeat=2)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        tiles = (encoded(row % period, column % period) for row, column in places)
        layout: dict[str, Any] = {"shape": (side, side, 3), "dtype": "uint8", "tile": (STORED_TILE, STORED_TILE)}
        tifffile.imwrite(folder / "huge.tif", tiles, compression="jpeg", bigtiff=True, **layout)
        command = ["predict", args.artifact, folder / "huge.tif", "--csv", folder / "a.csv", "--draw", folder / "drawn"]
        command += ["--tile", args.tile * zoom, "--overlap", args.overlap * zoom, "--scale", 1 / zoom]
        command += ["--threads", args.threads] * bool(args.threads)
        child = subprocess.Popen([sys.executable, "-m", "tvm_mrcnn", *map(str, command)])
        _, status, usage = os.wait4(child.pid, 0)
        if status:
            sys.exit("predict failed")
        objects = len((folder / "a.csv").read_text().splitlines()) - 1
    print(f"{side}x{side}: {objects} objects, {usage.ru_maxrss * 1024 / 1e9:.2f} GB at the peak")


def main() -> None:
    parts = {part.__name__: part for part in (accuracy, growth, memory)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("artifact", type=Path, help="a model of one class")
    parser.add_argument("annotations", type=Path, help="COCO labels, with masks as compressed RLE")
    parser.add_argument("images", type=Path)
    parser.add_argument("--only", choices=parts)
    parser.add_argument("--tile", type=int, default=1024, help="in pixels")
    parser.add_argument("--overlap", type=int, default=256, help="in pixels")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--mosaics", type=int, default=4, help="accuracy: arrangements of the photos")
    parser.add_argument("--side", type=int, default=6000, help="growth: the smaller image's side")
    parser.add_argument("--huge", type=int, default=30_000, help="memory: the TIFF's side")
    parser.add_argument("--zoom", type=int, default=1, help="memory: enlarge the photos and the tiles, to save time")
    parser.add_argument("--cpu-time", action="store_true", help="count CPU seconds, as on a busy machine")
    args = parser.parse_args()
    args.clock = time.process_time if args.cpu_time else time.perf_counter
    warnings.simplefilter("ignore", DeprecationWarning)
    scenes = photos(args.annotations, args.images)
    for name in [args.only] if args.only else parts:
        parts[name](args, scenes)


if __name__ == "__main__":
    main()
