"""Holds what a config says of the architecture against the weights, to catch the config of another model."""

import re
from collections.abc import Iterable
from typing import Any

from tvm_mrcnn.checkpoints.configs.values import Section
from tvm_mrcnn.checkpoints.layers import Layers
from tvm_mrcnn.checkpoints.messages import listed
from tvm_mrcnn.config import ModelConfig
from tvm_mrcnn.errors import CheckpointError
from tvm_mrcnn.spec.backbones.resnet import ResNet

_BLOCKS = {18: (2, 2, 2, 2), 34: (3, 4, 6, 3), 50: (3, 4, 6, 3), 101: (3, 4, 23, 3), 152: (3, 8, 36, 3)}
_ADVICE = "Pass the config that this checkpoint was trained with."


class Claims:
    """Each method takes the key that makes the claim, for its error, and the value claimed."""

    def __init__(self, section: Section, layers: Layers) -> None:
        self._section, self._layers = section, layers

    def depth(self, key: str, depth: Any) -> None:
        if not isinstance(depth, int) or depth not in _BLOCKS:
            raise self._section.refusal(key, f"it is {depth!r}, and the depths are {listed(map(str, _BLOCKS))}")
        stages, last = range(len(self._blocks())), 2 if depth < 50 else 3
        blocks = [f"stage{s}.{b}" for s, count in zip(stages, _BLOCKS[depth], strict=False) for b in range(count)]
        self.exactly(key, depth, r"stage.*conv\d", (f"{block}.conv{i + 1}" for block in blocks for i in range(last)))

    def deformable(self, key: str, stages: Any, first_block_optional: bool = False) -> None:
        if not isinstance(stages, list | tuple):
            raise self._section.refusal(key, f"it must have one flag per stage, not {stages!r}")
        first = int(first_block_optional)
        flagged = [(s, count) for s, count in enumerate(self._blocks()) if any(stages[s : s + 1])]
        branches = (f"stage{s}.{b}.conv2.offset" for s, count in flagged for b in range(first, count))
        self.exactly(key, stages, rf"stage\d+\.[{first}-9]\d*\.conv\d\.offset", branches)

    def series(self, key: str, count: Any, stem: str) -> None:
        if not isinstance(count, int) or count > 999:
            raise self._section.refusal(key, f"it must be a number of layers, not {count!r}")
        self.exactly(key, count, re.escape(stem) + r"\d+", (f"{stem}{i}" for i in range(count)))

    def group_norms(self, key: str, value: Any, pattern: str) -> None:
        """The norms after the layers that fit `pattern` are GroupNorm, and are kept as such."""
        if batch_norms := self._layers.variances(pattern):
            raise self.contradiction(key, value, f"{listed(batch_norms, most=3)} hold BatchNorm's statistics")
        self._layers.keep_norms(pattern)

    def masks(self, key: str, present: bool) -> None:
        self.exactly(key, present, r"mask\.logits", ["mask.logits"] * present)

    def pooling(self, key: str, kind: str, head: str, branches: Iterable[str], levels: int) -> None:
        firsts = (f"{head}.pool{level}.{branch}0" for branch in branches for level in range(levels))
        self.exactly(key, kind, rf"{head}\.pool\d+\.[a-z]+0", firsts)

    def classes(self, key: str, count: Any, counts_background: bool = False) -> None:
        rows = self._layers.shape("box.scores")[:1]
        if rows and count != rows[0] - (not counts_background):
            raise CheckpointError(
                f"{self._claim(key, count)}, but {self._layers.origin('box.scores')}.weight has {rows[0]} rows, "
                f"for {rows[0] - 1} class(es) and the background. {_ADVICE}"
            )

    def _blocks(self) -> list[int]:
        return [len(stage) for stage in ResNet.found(self._layers.shapes, ModelConfig()).stages]

    def exactly(self, key: str, value: Any, pattern: str, names: Iterable[str]) -> None:
        """Of the layers that fit `pattern`, the checkpoint must have `names` and no others."""
        wanted, present = set(names), {name for name in self._layers.shapes.names if re.fullmatch(pattern, name)}
        for verb, odd in (("lacks", wanted - present), ("also has", present - wanted)):
            if odd:
                keys = listed((f"{self._layers.origin(name)}.weight" for name in odd), most=6)
                raise self.contradiction(key, value, f"the checkpoint {verb} {keys}")

    def contradiction(self, key: str, value: Any, fact: str) -> CheckpointError:
        return CheckpointError(f"{self._claim(key, value)}, but {fact}. {_ADVICE}")

    def _claim(self, key: str, value: Any) -> str:
        return f"{self._section.name(key)} in {self._section.file} amounts to {value!r}"
