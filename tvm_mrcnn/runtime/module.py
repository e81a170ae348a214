"""A compiled model, as programs use it."""

import functools
import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, overload

import numpy as np
from PIL import Image

from tvm_mrcnn.artifact.manifest import MASK_OUTPUTS
from tvm_mrcnn.errors import ArtifactError, InputError
from tvm_mrcnn.runtime.arrays import ArrayGraph
from tvm_mrcnn.runtime.ceilings import Ceilings
from tvm_mrcnn.runtime.detections import Detections
from tvm_mrcnn.runtime.engine import Engine
from tvm_mrcnn.runtime.masks import split_masks
from tvm_mrcnn.runtime.options import Given, Options
from tvm_mrcnn.runtime.pictures import Picture, as_array, read_picture

if TYPE_CHECKING:
    from typing_extensions import Unpack


class Module:
    """Call it with pictures. It is safe to share between threads, survives a fork, and pickles as its path."""

    def __init__(self, engine: Engine) -> None:
        """Use `Module.load`."""
        if not isinstance(engine, Engine):
            raise InputError("Load an artifact with Module.load(path).")
        self._engine = engine
        self._names = np.array(engine.manifest.class_names, np.str_)
        self._first_id: int = engine.manifest.config["first_class_id"]
        self._ceilings = Ceilings(engine.manifest)

    @classmethod
    def load(cls, path: str | os.PathLike[str], threads: int | None = None, device: int = 0) -> "Module":
        """Load the artifact in the folder `path`. `threads` defaults to the CPUs that this process may use."""
        engine = Engine(path, threads, device)
        return ArrayModule(engine) if engine.manifest.arrays else cls(engine)

    @property
    def path(self) -> Path:
        return self._engine.folder

    @property
    def threads(self) -> int:
        return self._engine.threads

    @property
    def channels(self) -> int:
        """Of the pictures that the model takes."""
        return self._engine.manifest.channels

    @property
    def has_masks(self) -> bool:
        return self._engine.manifest.has_masks

    @property
    def class_names(self) -> dict[int, str]:
        """The name of each `class_id`."""
        return dict(enumerate(self._engine.manifest.class_names, self._first_id))

    @overload
    def __call__(  # type: ignore[overload-overlap]
        self, pictures: Picture, *, bgr: bool = False, **options: "Unpack[Given]"
    ) -> Detections: ...

    @overload
    def __call__(
        self, pictures: Iterable[Any], *, bgr: bool = False, padding_mask: Any = None, **options: "Unpack[Given]"
    ) -> list[Any]: ...

    def __call__(self, pictures: Any, *, bgr: bool = False, padding_mask: Any = None, **given: Any) -> Any:
        """The detections in an image, or a list of them for a batch: a list, or an array (N, H, W, C).

        Batches nest, so a list of clips gives a list of lists. Each image gets the result that it has alone.
        `bgr` says that arrays have OpenCV's channel order. `padding_mask` (N, H, W) is true where a batch was padded,
        on the right and below.

        `score_threshold`, `nms_threshold`, `mask_threshold`, `max_detections` and `max_proposals` replace the
        artifact's settings for this call. `masks=False` skips the mask head, `classes` lists the names or ids to look
        for, and `scale` resizes by that factor in place of the model's size rule.
        """
        options = self._check(**given)

        def detect(picture: Picture) -> Detections:
            return self._detect(read_picture(picture, self.channels, bgr=bgr), options)

        if padding_mask is None:
            return _each(detect, pictures)
        batch, padding = as_array(pictures), as_array(padding_mask)
        if padding.ndim < 2 or padding.shape not in (batch.shape[:-1], batch.shape):
            raise InputError(
                f"A batch (N, H, W, {self.channels}) takes a padding_mask (N, H, W), "
                f"and these are {batch.shape} and {padding.shape}."
            )
        if padding.size and padding.all():
            raise InputError("padding_mask is true everywhere. It must be true on the padding, false on the pictures.")
        return self._each_unpadded(detect, options.masks, batch, padding.astype(np.bool_))

    def close(self) -> None:
        """Free the model's memory and threads now. Results stay valid."""
        self._engine.close()

    def __enter__(self) -> "Module":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        # A default thread count is worked out again, since the other process may have other CPUs.
        threads = self.threads if self._engine.threads_given else None
        return functools.partial(type(self).load, threads=threads, device=self._engine.device), (str(self.path),)

    def __repr__(self) -> str:
        manifest = self._engine.manifest
        return f"<Module {self.path}: {manifest.target.get('name')}, {manifest.precision}, {len(self._names)} classes>"

    def _check(self, **given: Any) -> Options:
        return Options.of(self._engine.manifest, **given)

    def _detect(self, pixels: np.ndarray, options: Options) -> Detections:
        results = self._engine.run(pixels, options)
        self._ceilings.check(pixels.shape, options, results)
        return self._detections(pixels.shape, results, options.masks)

    def _each_unpadded(
        self, detect: Callable[[Picture], Detections], masks: bool, batch: np.ndarray, padding: np.ndarray
    ) -> Any:
        if padding.ndim > 2:
            return [self._each_unpadded(detect, masks, *pair) for pair in zip(batch, padding, strict=True)]
        height, width = np.count_nonzero(~padding[:, :1]), np.count_nonzero(~padding[:1])
        if padding[:height, :width].any() or np.count_nonzero(~padding) != height * width:
            raise InputError("padding_mask must be false on each picture, and true only to its right and below it.")
        if height:
            return detect(batch[:height, :width])
        # The frames that fill up a short clip.
        nothing = {
            "boxes": np.empty((0, 4), np.float32),
            "scores": np.empty(0, np.float32),
            "class_ids": np.empty(0, np.int64),
            **dict.fromkeys(MASK_OUTPUTS, np.empty(0)),
        }
        return self._detections((0, 0), nothing, masks)

    def _detections(self, shape: tuple[int, ...], results: Mapping[str, np.ndarray], masks: bool) -> Detections:
        boxes, scores, ids = results["boxes"], results["scores"], results["class_ids"]
        rows = ids - self._first_id
        if len(rows) and not 0 <= rows.min() <= rows.max() < len(self._names):
            raise ArtifactError(f"The manifest of {self.path} names too few classes. Recompile the model.")
        box_masks = split_masks(*(results[name] for name in MASK_OUTPUTS)) if masks else None
        inclusive = self._engine.manifest.config["inclusive_boxes"]
        return Detections(boxes, scores, ids, self._names[rows], (shape[0], shape[1]), box_masks, inclusive)


class ArrayModule(Module):
    """Call it with arrays, by position or by name. It returns an array, or a tuple if the graph has several outputs."""

    def __init__(self, engine: Engine) -> None:
        """Use `Module.load`."""
        super().__init__(engine)
        self._graph = ArrayGraph(engine)

    @property
    def input_names(self) -> tuple[str, ...]:
        return self._graph.input_names

    @property
    def output_names(self) -> tuple[str, ...]:
        return self._graph.output_names

    @property
    def channels(self) -> int:
        """Raises, as does all that is about images."""
        self._engine.manifest.require_detector(self.path)
        return super().channels

    @property
    def class_names(self) -> dict[int, str]:
        self._engine.manifest.require_detector(self.path)
        return super().class_names

    def __call__(self, /, *arrays: Any, **named: Any) -> Any:  # type: ignore[override]
        return self._graph.run(arrays, named)

    def __repr__(self) -> str:
        return f"<Module {self.path}: ({', '.join(self.input_names)}) -> ({', '.join(self.output_names)})>"

    def _check(self, **given: Any) -> Options:
        self._engine.manifest.require_detector(self.path)
        return super()._check(**given)


def _each(detect: Callable[[Picture], Detections], pictures: Any) -> Any:
    if isinstance(pictures, str | bytes | bytearray | memoryview | Image.Image) or hasattr(pictures, "read"):
        return detect(pictures)
    if hasattr(pictures, "__array__"):
        pictures = as_array(pictures)
        # An array of paths or of arrays, as a data frame's column gives, is a batch too.
        if pictures.ndim <= 3 and not (pictures.ndim and pictures.dtype.kind in "OU"):
            return detect(pictures)
    batch = isinstance(pictures, Iterable) and not isinstance(pictures, Mapping)  # a dict's keys are not paths
    return [_each(detect, item) for item in pictures] if batch else detect(pictures)
