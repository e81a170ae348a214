"""The inputs of `main`, and the image as the network reads it."""

from tvm import relax, tirx

from tvm_mrcnn.config import ModelConfig
from tvm_mrcnn.graph.builder import Graph, tensor_type
from tvm_mrcnn.graph.layers import Map
from tvm_mrcnn.ops import picture
from tvm_mrcnn.ops.compute import Expr, round_up


class Request:
    """Make it first in the graph's function. `old_*` is the image's size, and `height` and `width` the resized one."""

    def __init__(self, graph: Graph, config: ModelConfig, classes: int) -> None:
        self._graph, self._config, self._channels = graph, config, len(config.pixel_mean)
        usual = (min(config.min_size, config.max_size), min(config.min_size * 4 // 3, config.max_size))
        self.old_height, self.old_width = map(graph.input_size, ("picture_height", "picture_width"), usual)
        self.max_detections = graph.input_size("max_detections", config.max_detections)
        self.max_proposals = graph.input_size("max_proposals", config.rpn_post_nms_top_n)
        self._masks = graph.input_size("masks", 1)  # or 0
        given = [graph.input_size(name, 0) for name in ("given_height", "given_width")]

        shape, limits = (self.old_height, self.old_width, self._channels), [self.max_detections, self.max_proposals]
        self.picture = relax.Var("picture", tensor_type(shape, config.pixel_type))
        self.thresholds = relax.Var("thresholds", tensor_type([3]))
        self.classes = relax.Var("classes", tensor_type([classes], "uint8"))
        shapes = relax.Var("limits", relax.ShapeType([*limits, self._masks, *given]))
        self.inputs = [self.picture, self.thresholds, self.classes, shapes]

        by_rule = picture.resized_size(config, self.old_height, self.old_width)
        resized = [tirx.Select(side > 0, side, ruled) for side, ruled in zip(given, by_rule, strict=True)]
        self.height, self.width = map(graph.derived_size, ("height", "width"), resized, usual)

    def masked(self, count: Expr) -> Expr:
        """How many of `count` detections get a mask: all, or none."""
        return count * self._masks

    def image(self, border: int) -> Map:
        """Resized, normalised and padded, with a further `border` of zeros."""
        sides, config = (self.height, self.width), self._config
        pixels = self._graph.compute(picture.network_input, self.picture, *sides, config=config, border=border)
        height, width = (round_up(side, config.size_divisor) + 2 * border for side in sides)
        return Map(pixels, self._channels, height, width, padded=False)
