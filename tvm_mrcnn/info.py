"""`python -m tvm_mrcnn.info`, which is `tvm-mrcnn info`."""

from tvm_mrcnn.commands import ending
from tvm_mrcnn.commands.info import main

if __name__ == "__main__":
    ending.run(main)
