"""Count the zoos' configs that the readers accept, and give the reason for each of the others.

    python scripts/zoo_coverage.py LIST.tsv --mmdet MMDETECTION/configs --detectron2 DETECTRON2/configs

The list has the columns `zoo` and `config`. No weights are needed: where a config claims that the checkpoint has some
layers, it is taken at its word. So this counts what the readers understand, not what has been compiled.
"""

import argparse
import collections
import csv
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

from tvm_mrcnn.checkpoints.claims import Claims
from tvm_mrcnn.checkpoints.families import detectron2, mmdet
from tvm_mrcnn.checkpoints.family import Family, assume_from_shapes
from tvm_mrcnn.checkpoints.formats.state import Checkpoint
from tvm_mrcnn.checkpoints.keymap import KeyMap
from tvm_mrcnn.checkpoints.layers import Layers
from tvm_mrcnn.checkpoints.settings import Settings
from tvm_mrcnn.errors import Error

_FPN = [f"fpn.lateral{stage}" for stage in range(4)]
_STAGES = [f"stage{stage}.0.conv1" for stage in range(4)]
# The few layers that readers look at before they claim any, for each outline of a model. The first is the usual one.
_OUTLINES = [[*_STAGES, *_FPN], _STAGES, _STAGES[:3]]
_OUTLINES += [[*(f"{name}{stage}.0.fc1" for stage in range(4)), *_FPN] for name in ("swin", "convnext")]


class _Claimed(Layers):
    """Layers without values."""

    def __init__(self, names: Iterable[str]) -> None:
        super().__init__({}, KeyMap())
        self.add(names)

    def add(self, names: Iterable[str]) -> None:
        self._parts |= {name: {"weight": np.zeros(())} for name in names}


def _taken_at_its_word(claims: Claims, key: str, value: Any, pattern: str, names: Iterable[str]) -> None:
    assert isinstance(claims._layers, _Claimed)
    claims._layers.add(names)


def refusal(family: Family, path: Path) -> str | None:
    errors = []
    for outline in _OUTLINES:
        settings = Settings(layers := _Claimed(outline), family.conventions, {})
        try:
            assume_from_shapes(settings, layers)
            with mock.patch.object(Claims, "exactly", _taken_at_its_word):
                family.read_settings(settings, layers, Checkpoint({}), path)
        except Error as error:
            errors.append(str(error))
        else:
            return None
    return re.sub(r" in \S+\.(py|yaml)", "", errors[0]).partition(". ")[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("list", type=Path)
    families = {"mmdet": mmdet.FAMILY, "detectron2": detectron2.FAMILY}
    for zoo in families:
        parser.add_argument(f"--{zoo}", type=Path, required=True, metavar="DIR")
    args = parser.parse_args()
    rows = list(csv.DictReader(args.list.read_text().splitlines(), delimiter="\t"))
    refused = collections.defaultdict(list)
    for row in rows:
        if reason := refusal(families[row["zoo"]], getattr(args, row["zoo"]) / row["config"]):
            refused[reason].append(row["config"])
    for reason, configs in sorted(refused.items(), key=lambda item: -len(item[1])):
        print(f"{len(configs):3} {reason}, as in {configs[0]}")
    print(f"{len(rows) - sum(map(len, refused.values()))} of {len(rows)} configs are accepted")


if __name__ == "__main__":
    main()
