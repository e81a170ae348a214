"""Rounds the weights that `training.train` wrote and stores them as a checkpoint in our own format."""

import argparse
from pathlib import Path

from safetensors.numpy import load_file

from training import model
from tvm_mrcnn.checkpoints import native


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trained", type=Path)
    parser.add_argument("out", type=Path)
    args = parser.parse_args()
    native.save(model.to_spec(load_file(args.trained)), args.out, model.stored_dtype)
    print(f"{args.out}: {args.out.stat().st_size:,} bytes")


if __name__ == "__main__":
    main()
