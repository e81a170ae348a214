"""`python -m tvm_mrcnn.predict`, which is `tvm-mrcnn predict`."""

from tvm_mrcnn.commands import ending
from tvm_mrcnn.commands.predict import main

if __name__ == "__main__":
    ending.run(main)
