"""The inputs of `main`, and the image as the network reads it."""

from tvm import relax

from tvm_mrcnn.config import ModelConfig
from tvm_mrcnn.graph.builder import Graph, tensor_type
from tvm_mrcnn.graph.layers import Map
from tvm_mrcnn.ops import picture
from tvm_mrcnn.ops.compute import round_up


class Request:
    """Make it first in the graph's function. `old_*` is the image's size, and `height` and `width` the resized one."""

    def __init__(self, graph: Graph, config: ModelConfig) -> None:
        self._graph, self._config, self._channels = graph, config, len(config.pixel_mean)
        usual = (min(config.min_size, config.max_size), min(config.min_size * 4 // 3, config.max_size))
        self.old_height, self.old_width = map(graph.input_size, ("picture_height", "picture_width"), usual)
        self.limit = graph.input_size("limit", config.max_detections)
        self.picture = relax.Var("picture", tensor_type((self.old_height, self.old_width, self._channels), "uint8"))
        self.threshold = relax.Var("score_threshold", tensor_type([1]))
        self.inputs = [self.picture, self.threshold, relax.Var("max_detections", relax.ShapeType([self.limit]))]
        resized = picture.resized_size(config, self.old_height, self.old_width)
        self.height, self.width = map(graph.derived_size, ("height", "width"), resized, usual)

    def image(self, border: int) -> Map:
        """Resized, normalised and padded, with a further `border` of zeros."""
        sides, config = (self.height, self.width), self._config
        pixels = self._graph.compute(picture.network_input, self.picture, *sides, config=config, border=border)
        height, width = (round_up(side, config.size_divisor) + 2 * border for side in sides)
        return Map(pixels, self._channels, height, width, padded=False)
