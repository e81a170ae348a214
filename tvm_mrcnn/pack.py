"""`python -m tvm_mrcnn.pack`, which is `tvm-mrcnn pack`."""

from tvm_mrcnn.commands import ending
from tvm_mrcnn.commands.pack import main

if __name__ == "__main__":
    ending.run(main)
