"""`python -m tvm_mrcnn.compile`, which is `tvm-mrcnn compile`."""

from tvm_mrcnn.commands import ending
from tvm_mrcnn.commands.compile import main

if __name__ == "__main__":
    ending.run(main)
