"""`python -m tvm_mrcnn.bench`, which is `tvm-mrcnn bench`."""

from tvm_mrcnn.commands import ending
from tvm_mrcnn.commands.bench import main

if __name__ == "__main__":
    ending.run(main)
