"""The artifact folder and its manifest. docs/artifact-format.md describes both."""

from tvm_mrcnn.artifact.folder import check_replaceable, entries, replacing
from tvm_mrcnn.artifact.manifest import (
    ALIGNMENT,
    FORMAT_VERSION,
    LIBRARY,
    MANIFEST,
    RECORD,
    WEIGHTS,
    Manifest,
    check_checksums,
    describe_file,
)

__all__ = [
    "ALIGNMENT",
    "FORMAT_VERSION",
    "LIBRARY",
    "MANIFEST",
    "RECORD",
    "WEIGHTS",
    "Manifest",
    "check_checksums",
    "check_replaceable",
    "describe_file",
    "entries",
    "replacing",
]
