"""Reads the model that the options of `model_options.py` name. Apart from those, since it loads the compiler."""

import argparse
from collections.abc import Callable
from typing import Any

from tvm_mrcnn.compiler import build


def read_model(
    args: argparse.Namespace, settings: dict[str, Any], progress: Callable[[str], None], say: Callable[[str], None]
) -> build.Model:
    progress(f"Reading {args.weights}" if args.weights else "No --weights given: reading the bundled demo model")
    weights = args.weights or "demo"
    spec = build.load_spec(
        weights, args.config, args.min_size, args.max_size, settings, args.class_names, weights_key=args.weights_key
    )
    for doubt in build.doubts(spec):
        say(f"warning: {doubt}")
    return spec
