"""The options that `predict` and `evaluate` share, and what they select."""

import argparse
from collections.abc import Sequence

from tvm_mrcnn.errors import InputError, nearest_names
from tvm_mrcnn.runtime import Module


def add_hardware(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--threads", type=int, metavar="N", help="default: the CPUs that this process may use")
    parser.add_argument("--device", type=int, default=0, metavar="I", help="which GPU, for an artifact that uses one")


def score(text: str) -> float:
    if not 0 <= (value := float(text)) <= 1:
        raise argparse.ArgumentTypeError(f"{text} is not from 0 to 1")
    return value


def class_ids(module: Module, wanted: Sequence[str]) -> list[int]:
    """The labels of the classes with these names, in any case. Commas separate names, unless a class has them."""
    known: dict[str, list[int]] = {}
    for label, name in module.class_names.items():
        known.setdefault(name.casefold(), []).append(label)
    labels = []
    for text in wanted:
        parts = [part.strip() for part in text.split(",") if part.strip()]
        for name in parts if parts and text.casefold() not in known else [text]:
            if name.casefold() not in known:
                raise InputError(f"The model has no class {name!r}. {nearest_names(name, module.class_names.values())}")
            labels += known[name.casefold()]
    return labels
