"""An image and its results at compile time, kept in the artifact so that a device can check itself."""

import dataclasses
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tvm_mrcnn import agreement
from tvm_mrcnn.artifact import RECORD
from tvm_mrcnn.errors import ArtifactError
from tvm_mrcnn.runtime.engine import Engine
from tvm_mrcnn.runtime.masks import split_masks
from tvm_mrcnn.runtime.options import Options

# The image may hold none of the model's classes, so the best guesses are kept however weak they are. Only the better
# half needs matches: rounding can swap two detections across the end of the list.
_KEPT, _COMPARED = 20, 10
_UNRECORDED = ("probabilities", "proposal_cutoff")


@dataclass(frozen=True, eq=False)
class Record:
    picture: np.ndarray  # decoded, since JPEG decoders differ
    results: dict[str, np.ndarray]
    host_build: bool  # the results are those of a build for the compiling machine, not of the artifact itself

    @classmethod
    def take(cls, engine: Engine, picture: np.ndarray) -> "Record":
        results = engine.run(picture, Options.of(engine.manifest, score_threshold=0, max_detections=_KEPT))
        return cls(picture, {name: array for name, array in results.items() if name not in _UNRECORDED}, False)

    def write(self, folder: Path) -> None:
        arrays: dict[str, Any] = {"picture": self.picture, "host_build": self.host_build, **self.results}
        np.savez_compressed(folder / RECORD, **arrays)

    @classmethod
    def read(cls, folder: Path) -> "Record":
        try:
            with np.load(folder / RECORD, allow_pickle=False) as arrays:
                names = {"boxes", "scores", "class_ids", *arrays} - {"picture", "host_build"}
                results = {name: arrays[name] for name in names}
                return cls(arrays["picture"], results, bool(arrays["host_build"]))
        except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile) as error:
            raise ArtifactError(f"Cannot read {folder / RECORD} ({error}). Recompile the model.") from None

    def compare(self, engine: Engine) -> agreement.Report:
        """Run the image again, and compare."""
        found, expected = self.take(engine, self.picture)._answers(), self._answers()
        same_rounding = not self.host_build and engine.manifest.target["device"] == "cpu"  # GPUs differ in theirs
        if engine.manifest.precision != "fp32" and not same_rounding:
            return agreement.compare(found, expected, engine.manifest.precision)
        scores = expected.confidence
        cut = float(scores[_COMPARED - 1 : _COMPARED + 1].mean()) if len(scores) > _COMPARED else -1.0
        # Moving all scores alike puts the cut at the rule's least score, and keeps their differences.
        shift = agreement.RULES["fp32"].min_score - cut
        moved = (dataclasses.replace(side, confidence=side.confidence + shift) for side in (found, expected))
        return agreement.compare(next(moved), next(moved))

    def _answers(self) -> agreement.Answers:
        boxes, scores, class_ids = (self.results[name] for name in ("boxes", "scores", "class_ids"))
        packed = [self.results[name] for name in ("windows", "bits") if name in self.results]
        masks = split_masks(np.empty((len(boxes), 0, 0)), *packed) if packed else None
        ranked = scores - 1e-12 * np.arange(len(scores))  # a tie, as of scores that reach 1, must not empty the half
        return agreement.Answers(boxes, ranked, class_ids, masks, self.results.get("keypoints"))
