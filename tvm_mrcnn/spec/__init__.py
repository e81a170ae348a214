"""A model as the compiler sees it, whichever framework trained it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tvm_mrcnn.config import ModelConfig


@dataclass(frozen=True)
class ModelSpec:
    """Settings and canonical weights.

    Weights are finite float32 arrays in PyTorch's layouts, with BatchNorm folded in. Every layer below has a
    `.weight` and a `.bias`. Indices count from 0, and the layers that exist decide the architecture.

    stem                      7x7, stride 2, followed by ReLU and 3x3 max pooling
    stage{s}.{b}.conv{1,2,3}  block b of stage s; a basic block has no conv3. Groups follow from the shapes
    stage{s}.{b}.shortcut     where the block projects its input
    stage{s}.{b}.conv{i}.offset   makes that convolution deformable; channels as in `ops.modulated_deform_conv2d`,
                              offsets first and then the mask's logits
    fpn.lateral{s}, fpn.output{s}   for each stage s that feeds the pyramid. One more level subsamples the last
    rpn.conv{i}, rpn.objectness, rpn.deltas   channel 4a + i of the deltas belongs to anchor a
    box.conv{i}, box.fc{i}    fc0 reads its input flattened as (channel, row, column)
    box.scores                row 0 is the background
    box.deltas                four rows per class, without the background; four in all if classes share a box
    mask.conv{i}, mask.upsample   upsample is a 2x2 transposed convolution (in, out, 2, 2). No mask.*: boxes only
    mask.logits               a row per class, without the background; one in all if classes share a mask
    {box,mask}.pool{l}.offset{0,1,2}   makes pooling deformable: the offset branch of pyramid level l, from 0
    {box,mask}.pool{l}.mask{0,1}       its modulation branch. `pool` with no level serves every level

    One array is not a layer: `rpn.anchors`, (levels, anchors, 4), holds the corners of each level's anchors at
    cell (0, 0), in the order of the RPN's channels.
    """

    config: ModelConfig
    weights: Mapping[str, np.ndarray]
    class_names: tuple[str, ...]  # without the background: class_id k is class_names[k - config.first_class_id]
    # For the manifest: "family", "weights" (a path or a published name), "config", and what else describes the origin.
    source: Mapping[str, Any] = field(default_factory=dict)
    assumed: tuple[str, ...] = ()  # sentences for `compile` to print: what no file stated
    warnings: tuple[str, ...] = ()
    # From `importers`. A backbone, with `border` and `pyramid`, takes the place of the layers stem, stage* and fpn.*.
    # A graph of arrays, with `program`, takes the place of the whole model.
    imported: Any = None

    @property
    def takes_arrays(self) -> bool:
        return hasattr(self.imported, "program")
