"""The options that `predict` and `evaluate` share, and what they select."""

import argparse
import math
import re
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from tvm_mrcnn.errors import InputError, nearest_names

# The flags that are options of a module's call, under the same names.
_CALL = ("max_detections", "max_proposals", "nms_threshold", "mask_threshold", "scale", "tile", "overlap")
_WINDOW = "--pixel-window"


def add_hardware(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--threads", type=int, metavar="N", help="default: the CPUs that this process may use")
    parser.add_argument("--device", type=_gpu, default=0, metavar="I", help="which GPU, for an artifact that uses one")


def add_detection(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("detection", "The defaults are the artifact's settings.").add_argument
    add("--max-detections", type=count, metavar="N", help="per image, of all classes")
    add("--max-proposals", type=count, metavar="N", help="regions that the box head looks at, per image or tile")
    add("--nms-threshold", type=score, metavar="IOU", help="boxes of a class that overlap by more are dropped")
    add("--mask-threshold", type=score, metavar="P", help="the probability from which a pixel is in a mask")
    add("--no-masks", action="store_true", help="find only boxes, which is faster")
    add = parser.add_argument_group("large and 16-bit images").add_argument
    add("--tile", type=count, metavar="N", help="work in tiles of up to N x N pixels, and join their objects")
    add("--overlap", type=int, metavar="PIXELS", help="of neighbouring tiles (default: a quarter of --tile)")
    add("--scale", type=float, metavar="S", help="resize by this factor, not by the model's rule (1 with --tile)")
    add(
        _WINDOW,
        type=_window,
        metavar="LOW HIGH",
        help="the values that an 8-bit model sees as 0 and 255; or auto, for percentiles of each image",
    )
    add("--max-pixels", type=count, metavar="N", help="skip an image that needs more pixels decoded at once")


def parse(parser: argparse.ArgumentParser, argv: Sequence[str] | None) -> argparse.Namespace:
    """argparse has no option of one or two values, so those of --pixel-window are joined first."""
    words = list(sys.argv[1:] if argv is None else argv)
    for index, word in reversed(list(enumerate(words[:-1]))):
        if word == _WINDOW:
            end = index + (2 if words[index + 1] == "auto" or "," in words[index + 1] else 3)
            words[index:end] = [f"{_WINDOW}={','.join(words[index + 1 : end])}"]
    return parser.parse_intermixed_args(words)


def call_options(args: argparse.Namespace) -> dict[str, Any]:
    """What `add_detection` parsed, as the keywords of a module's call."""
    given = {name: getattr(args, name) for name in (*_CALL, "pixel_window")}
    return {name: value for name, value in given.items() if value is not None} | {"masks": not args.no_masks}


def score(text: str) -> float:
    if not 0 <= (value := float(text)) <= 1:
        raise argparse.ArgumentTypeError(f"{text} is not from 0 to 1")
    return value


def count(text: str) -> int:
    """Also 5e7 and 50,000,000."""
    value = float(text.replace(",", "") if re.fullmatch(r"\d{1,3}(,\d{3})+", text) else text)
    if not (value.is_integer() and 1 <= value < 2**53):
        raise argparse.ArgumentTypeError(f"{text} is not a whole number of at least 1")
    return int(value)


def positive(text: str) -> float:
    if not 0 < (value := float(text)) < math.inf:
        raise argparse.ArgumentTypeError(f"{text} is not a positive number")
    return value


def _gpu(text: str) -> int:
    try:
        return int(text)
    except ValueError:
        raise argparse.ArgumentTypeError(
            f"it takes a GPU's number, such as 0, not {text!r}. An artifact runs on what it was compiled for: "
            "use `compile --target cuda` for a GPU, and `compile --target cpu` for the CPU"
        ) from None


def _window(text: str) -> tuple[float, float] | str:
    if text == "auto":
        return text
    try:
        low, high = map(float, text.split(","))
    except ValueError:
        raise argparse.ArgumentTypeError(f"it takes two numbers, or auto, not {text.replace(',', ' ')!r}") from None
    return low, high


def class_ids(class_names: Mapping[int, str], wanted: Sequence[str]) -> list[int]:
    """The labels of the classes with these names, in any case, or ids. Commas separate them, unless a name has them."""
    named: dict[str, list[int]] = {}
    for label, name in class_names.items():
        named.setdefault(name.casefold(), []).append(label)
    known = {str(label): [label] for label in class_names} | named  # where a name is a number, it is the name
    labels = []
    for text in wanted:
        parts = [part.strip() for part in text.split(",") if part.strip()]
        for name in parts if parts and text.casefold() not in known else [text]:
            if name.casefold() not in known:
                ids = f"Its ids run from {min(class_names)} to {max(class_names)}."
                hint = ids if name.isdecimal() else nearest_names(name, class_names.values())
                raise InputError(f"The model has no class {name!r}. {hint}")
            labels += known[name.casefold()]
    return labels
