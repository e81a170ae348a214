"""An imported network as the backbone of our own detection stages."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import tvm_ffi
from tvm import tirx

from tvm_mrcnn.errors import CheckpointError
from tvm_mrcnn.graph.layers import Layers, Map
from tvm_mrcnn.importers import lowering
from tvm_mrcnn.importers.lowering import products
from tvm_mrcnn.importers.lowering.emitter import Emitter
from tvm_mrcnn.importers.lowering.sizes import simple
from tvm_mrcnn.importers.lowering.values import CHANNELS_LAST, Matrix, Source, from_matrix, view
from tvm_mrcnn.importers.network import Input, Network, Node
from tvm_mrcnn.model import parts
from tvm_mrcnn.model.parts import Pooled, Pyramid
from tvm_mrcnn.spec.parts import Section
from tvm_mrcnn.spec.table import Table

_FRAMED = Input("the image with its border", "float32", ())


@dataclass(frozen=True)
class Pooling:
    """Where a head reads its RoIs."""

    maps: Sequence[int]  # positions among the backbone's outputs
    scales: Sequence[float]
    bounds: tuple[float, ...]  # as `roi_level_bounds`


class ImportedBackbone:
    """`network` leads from the normalised and padded image, (1, C, H, W), to the maps that the RPN reads."""

    summary, sections = "an imported backbone", (Section(products.STEM, ()),)

    def __init__(
        self, network: Network, pooling: Mapping[str, Pooling], width: int, strides: tuple[int, ...] = ()
    ) -> None:
        """`width` is the channel count that the RPN reads. Without `strides`, `pyramid` finds them."""
        self._pooling, self._width, self.channels = pooling, width, int(network.inputs[0].shape[1])
        self.strides = strides or tuple(4 << level for level in range(len(network.outputs)))
        self.border, nodes = 0, network.nodes
        if stem := _stem(network):
            # The image brings this convolution's padding along, as it does for a checkpoint's.
            self.border = stem.attributes.get("pads", [0])[0]
            attributes = {**stem.attributes, "pads": [0] * 4, "stem": True}
            changed = dataclasses.replace(stem, inputs=(_FRAMED.name, *stem.inputs[1:]), attributes=attributes)
            nodes = [changed if node is stem else node for node in nodes]
        self._network = dataclasses.replace(network, inputs=[*network.inputs, _FRAMED], nodes=nodes)

    def enter(self, table: Table) -> list[int]:
        return [0] * len(self.strides)

    def pyramid(self, layers: Layers, picture: Map) -> Pyramid:
        variables: dict[tirx.Var, None] = {}
        for side in (picture.height, picture.width):
            tvm_ffi.structural_walk(side, (tirx.Var, lambda variable: variables.update({variable: None})))
        low = Emitter(layers, list(variables), usual_must_fit=True)
        shape = (1, picture.channels, simple(picture.height), simple(picture.width))
        framed = from_matrix(Matrix(Source(lambda: picture.tensor), padded=False), shape, CHANNELS_LAST)
        inner = (*shape[:2], *(simple(side - 2 * self.border) for side in shape[2:]))
        x = view(framed, inner, lambda i: [*i[:2], i[2] + self.border, i[3] + self.border], CHANNELS_LAST)
        maps = [low.map(products.as_level(low, output)) for output in lowering.lower(low, self._network, [x, framed])]
        if any(level.channels != self._width for level in maps):
            found = [level.channels for level in maps]
            raise CheckpointError(f"The backbone's maps have {found} channels, and the RPN reads {self._width}.")
        estimate = layers.graph.sizes.estimate
        height = estimate(picture.height) - 2 * self.border
        strides = [2 ** round(math.log2(height / max(estimate(level.height), 1))) for level in maps]
        pooled = {
            head: Pooled([maps[position] for position in at.maps], tuple(at.scales), at.bounds)
            for head, at in self._pooling.items()
        }
        return Pyramid(maps, strides, pooled)


parts.backbone.register(ImportedBackbone, ImportedBackbone.pyramid)


def _stem(network: Network) -> Node | None:
    """The convolution that first reads the image, if it is of the usual kind."""
    users = [node for node in network.nodes if node.op == "Conv" and node.inputs[0] == network.inputs[0].name]
    if not users:
        return None
    settings: Any = users[0].attributes
    plain = settings.get("group", 1) == 1 and settings.get("auto_pad", "NOTSET") == "NOTSET"
    return users[0] if plain and len(set(settings.get("pads", [0]))) == 1 else None
