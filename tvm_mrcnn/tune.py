"""`python -m tvm_mrcnn.tune`, which is `tvm-mrcnn tune`."""

from tvm_mrcnn.commands import ending
from tvm_mrcnn.commands.tune import main

if __name__ == "__main__":
    ending.run(main)
