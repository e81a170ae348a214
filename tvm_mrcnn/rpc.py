"""`python -m tvm_mrcnn.rpc`, which is `tvm-mrcnn rpc`."""

from tvm_mrcnn.commands import ending
from tvm_mrcnn.commands.rpc import main

if __name__ == "__main__":
    ending.run(main)
