"""The outputs of `predict`. Each writer takes frames in order, and keeps what it was given when it is closed."""

from tvm_mrcnn.commands.batch.writers.base import Writer
from tvm_mrcnn.commands.batch.writers.geojson import Features
from tvm_mrcnn.commands.batch.writers.images import Drawings, MaskMaps
from tvm_mrcnn.commands.batch.writers.rows import (
    STANDARD_OUTPUT,
    CocoResults,
    JsonLines,
    Lines,
    RowFile,
    Table,
    coco_rows,
)

__all__ = [
    "STANDARD_OUTPUT",
    "CocoResults",
    "Drawings",
    "Features",
    "JsonLines",
    "Lines",
    "MaskMaps",
    "RowFile",
    "Table",
    "Writer",
    "coco_rows",
]
