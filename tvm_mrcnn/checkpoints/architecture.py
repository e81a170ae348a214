"""The architecture that a set of canonical layer names describes."""

import re
from collections.abc import Iterable


class Architecture:
    """Counts are read from the highest index, so a gap shows as a missing layer, not as a smaller model."""

    def __init__(self, layers: Iterable[str]) -> None:
        self.layers = frozenset(layers)
        self.blocks = tuple(max(1, self.count(rf"stage{s}\.(\d+)")) for s in range(max(1, self.count(r"stage(\d+)"))))
        self.bottleneck = self.has(r"stage\d+\.\d+\.conv3")
        fed = self.indices(r"fpn\.(?:lateral|output)(\d+)")
        last = len(self.blocks) - 1
        self.pyramid = tuple(range(min([*fed, last]) if fed else 0, last + 1))  # the stages that feed it
        self.strides = tuple(4 << stage for stage in (*self.pyramid, last + 1))  # of the levels that the RPN reads
        self.has_masks = self.has(r"mask\.")

    def has(self, pattern: str) -> bool:
        return any(re.match(pattern, layer) for layer in self.layers)

    def indices(self, pattern: str) -> list[int]:
        return sorted({int(match[1]) for layer in self.layers if (match := re.match(pattern, layer))})

    def count(self, pattern: str) -> int:
        return max(self.indices(pattern), default=-1) + 1

    def series(self, stem: str, least: int = 0) -> list[str]:
        """The layers `stem0`, `stem1` and so on."""
        return [f"{stem}{i}" for i in range(max(least, self.count(re.escape(stem) + r"(\d+)")))]

    def convolutions(self, stage: int, block: int) -> list[str]:
        return [f"stage{stage}.{block}.conv{i}" for i in ((1, 2, 3) if self.bottleneck else (1, 2))]

    def pools(self, head: str) -> list[str]:
        """The deformable pooling layers of a head: none, one for all levels, or one per level."""
        if self.has(rf"{head}\.pool\."):
            return [f"{head}.pool"]
        return self.series(f"{head}.pool")

    def pool_branches(self, head: str) -> list[list[str]]:
        """The chains of fully connected layers in those."""
        lengths = {"offset": 3, "mask": 2} if self.has(rf"{head}\.pool\d*\.mask") else {"offset": 3}
        return [[f"{pool}.{kind}{i}" for i in range(n)] for pool in self.pools(head) for kind, n in lengths.items()]

    def required(self) -> set[str]:
        """The layers that a whole model of this architecture has."""
        layers = {"stem", "rpn.objectness", "rpn.deltas", "box.scores", "box.deltas"}
        for stage, blocks in enumerate(self.blocks):
            layers.update(name for block in range(blocks) for name in self.convolutions(stage, block))
            if stage > 0 or self.bottleneck:
                layers.add(f"stage{stage}.0.shortcut")
        layers.update(f"fpn.{kind}{stage}" for stage in self.pyramid for kind in ("lateral", "output"))
        layers.update(self.series("rpn.conv", 1), self.series("box.conv"), self.series("box.fc", 1))
        if self.has_masks:
            layers.update(self.series("mask.conv"), ("mask.upsample", "mask.logits"))
        return layers.union(*self.pool_branches("box"), *self.pool_branches("mask"))

    def surplus(self) -> set[str]:
        """The layers that have no place in it."""
        required = self.required()
        optional = {f"stage{s}.{b}.shortcut" for s, blocks in enumerate(self.blocks) for b in range(blocks)}
        optional.update(f"{layer}.offset" for layer in required if re.fullmatch(r"stage.*conv\d", layer))
        return set(self.layers - required - optional)
