"""Warnings about the limits that silently cost objects in a huge or crowded image."""

import warnings
from collections.abc import Iterator, Mapping

import numpy as np

from tvm_mrcnn.artifact import Manifest
from tvm_mrcnn.runtime.options import Options

_MOST_SHRINKING = 4
_CONFIDENT = 0.5
_CROWDED = 0.05  # confident detections per proposal. A few large objects can fill the proposals too, and lose nothing


class Ceilings:
    """Gives each kind of warning once."""

    def __init__(self, manifest: Manifest) -> None:
        self._config = manifest.config
        self._remedy = "" if "limits" in manifest.inputs else "Recompile the model. "
        self._warned: set[str] = set()

    def check(self, shape: tuple[int, ...], options: Options, results: Mapping[str, np.ndarray]) -> None:
        for kind, text in self._reached(shape, options, results):
            if kind not in self._warned:
                self._warned.add(kind)
                warnings.warn(text, stacklevel=2)

    def _reached(
        self, shape: tuple[int, ...], options: Options, results: Mapping[str, np.ndarray]
    ) -> Iterator[tuple[str, str]]:
        """A limit that the call itself lowered is meant, and gets no warning."""
        config, confident = self._config, int(np.count_nonzero(results["scores"] >= _CONFIDENT))
        shrinking = max(min(shape[:2]) / config["min_size"], max(shape[:2]) / config["max_size"])
        if shrinking > _MOST_SHRINKING and not (options.scale or options.own_scale):
            yield (
                "shrinking",
                f"An image of {shape[1]}x{shape[0]} pixels was shrunk {shrinking:.1f} times for the model, which loses "
                f"small objects. {self._remedy}To keep them, work in tiles (tile=1024, --tile 1024) or set scale "
                "(--scale).",
            )
        if confident >= options.max_detections >= config["max_detections"]:
            yield (
                "detections",
                f"An image reached the limit of {options.max_detections} detections with confident ones, so objects "
                "are probably missing. Raise max_detections (--max-detections).",
            )
        kept, weakest = results.get("proposal_cutoff", (0, 0))
        cut_off = weakest >= _CONFIDENT and confident >= _CROWDED * kept
        if cut_off and kept >= options.max_proposals >= config["rpn_post_nms_top_n"]:
            yield (
                "proposals",
                f"An image reached the limit of {options.max_proposals} proposals with confident ones, so objects are "
                "probably missing. Raise max_proposals (--max-proposals), or work in smaller tiles (--tile).",
            )
