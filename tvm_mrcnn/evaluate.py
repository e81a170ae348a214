"""`python -m tvm_mrcnn.evaluate`, which is `tvm-mrcnn evaluate`."""

from tvm_mrcnn.commands import ending
from tvm_mrcnn.commands.evaluate import main

if __name__ == "__main__":
    ending.run(main)
