"""`tvm-mrcnn NAME ...`, which is `python -m tvm_mrcnn.NAME ...`."""

import argparse
import importlib
import importlib.util
import sys

from tvm_mrcnn import __version__
from tvm_mrcnn.commands import ending

_COMMANDS = {
    "compile": "compile a checkpoint into an artifact",
    "tune": "search for faster kernels, and log them for compile",
    "rpc": "start the tracker or a worker for tuning on other machines",
    "predict": "run an artifact on images",
    "evaluate": "measure an artifact's COCO box and mask AP",
    "bench": "time an artifact, alone or beside other runtimes",
    "info": "show what an artifact holds, and what a machine needs to run it",
    "verify": "check an artifact on this machine, or against torchvision",
    "pack": "write one folder with an artifact and all that a device needs",
}


def main() -> None:
    # A runtime-only installation holds only some of the commands.
    installed = {name: text for name, text in _COMMANDS.items() if importlib.util.find_spec(f"tvm_mrcnn.{name}")}
    parser = argparse.ArgumentParser(prog="tvm-mrcnn", description="Mask R-CNN, compiled with Apache TVM.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, text in installed.items():
        commands.add_parser(name, help=text)
    name = parser.parse_args(sys.argv[1:2]).command
    ending.run(importlib.import_module(f"tvm_mrcnn.{name}").main, sys.argv[2:])


if __name__ == "__main__":
    main()
