"""`python -m tvm_mrcnn.verify`, which is `tvm-mrcnn verify`."""

from tvm_mrcnn.commands import ending
from tvm_mrcnn.commands.verify import main

if __name__ == "__main__":
    ending.run(main)
