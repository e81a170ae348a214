"""No neck: the heads read the backbone's own maps, as in C4 and DC5 models and where the backbone is imported."""

from collections.abc import Sequence
from dataclasses import dataclass

from tvm_mrcnn.spec.table import Table


@dataclass(frozen=True)
class Direct:
    strides: tuple[int, ...]  # of the backbone's last maps, which are the levels
    summary = ""

    @property
    def pooled(self) -> int:
        return len(self.strides)

    def enter(self, table: Table, widths: Sequence[int], width: int) -> None:
        if width and (odd := {*widths[-len(self.strides) :]} - {0, width}):
            table.problems.append(
                f"The backbone's maps have {min(odd)} channels, and the RPN reads {width}. Is the FPN missing?"
            )
