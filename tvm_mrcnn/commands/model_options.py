"""The command-line options that say which model to build, and for what."""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tvm_mrcnn.agreement import RULES
from tvm_mrcnn.errors import InputError


def add_model_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--weights", metavar="FILE", help="a checkpoint, or demo, coco or coco-v2 (default: demo)")
    add("--weights-key", metavar="NAME", help="which set of weights, in a checkpoint that holds several")
    add("--config", type=Path, metavar="FILE", help="the training framework's config file")
    add(
        "--target",
        default="cpu",
        help="cpu (this one, the default), cuda, cuda:sm_87, a preset such as x86-64-v3, or a TVM target in JSON",
    )
    add("--precision", default="fp32", choices=list(RULES), help="default: fp32")
    add(
        "--calibrate",
        type=Path,
        metavar="DIR",
        help="photos to calibrate int8 on, and to compare int16, bf16 or int8 with fp32",
    )
    add("--min-size", type=int, metavar="N", help="the short side that images are resized to")
    add("--max-size", type=int, metavar="N", help="the most that the long side may then be")
    add("--set", action="append", default=[], metavar="KEY=VALUE", help="override a setting with a JSON value")
    add("--class-names", type=Path, metavar="NAMES", help="a file of names, COCO annotations, or a list: cat,dog")
    add("--tuning-logs", type=Path, metavar="DIR", help="use this folder in place of the shipped logs and your own")


def parsed_settings(assignments: Sequence[str]) -> dict[str, Any]:
    """`--set` arguments as a dictionary. A value that is not JSON is taken as text, so words need no quotes."""
    settings = {}
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        if not equals:
            raise InputError(f"--set takes KEY=VALUE, such as score_threshold=0.5, not {assignment!r}.")
        try:
            settings[key.strip()] = json.loads(text)
        except (ValueError, RecursionError):
            settings[key.strip()] = text
    return settings
