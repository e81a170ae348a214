"""What every output of `predict` does."""

from tvm_mrcnn.commands.batch.pipeline import Frame
from tvm_mrcnn.runtime import Detections


class Writer:
    def write(self, frame: Frame, found: Detections) -> None:
        raise NotImplementedError

    def close(self, complete: bool = True) -> None:
        """`complete` is false after an error or an interruption. Then no earlier file may be lost."""
