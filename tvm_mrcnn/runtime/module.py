"""A compiled model, as programs use it."""

import dataclasses
import functools
import os
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypedDict, overload

import numpy as np

from tvm_mrcnn.artifact import info
from tvm_mrcnn.artifact.manifest import MASK_OUTPUTS
from tvm_mrcnn.errors import ArtifactError, InputError
from tvm_mrcnn.runtime import batches, stream, tiling
from tvm_mrcnn.runtime.arrays import ArrayGraph
from tvm_mrcnn.runtime.ceilings import Ceilings
from tvm_mrcnn.runtime.detections import Detections
from tvm_mrcnn.runtime.engine import Engine, Pixels
from tvm_mrcnn.runtime.gpu_images import GpuArray
from tvm_mrcnn.runtime.masks import split_masks
from tvm_mrcnn.runtime.options import Options
from tvm_mrcnn.runtime.pictures import Picture, Reading, check_size
from tvm_mrcnn.runtime.stream import FrameDetections

if TYPE_CHECKING:
    from typing_extensions import Unpack


class _Given(TypedDict, total=False):
    score_threshold: float | None
    nms_threshold: float | None
    mask_threshold: float | None
    max_detections: int | None
    max_proposals: int | None
    masks: bool
    classes: Iterable[str | int] | str | int | None
    scale: float | None
    tile: int | None
    overlap: int | None
    progress: Callable[[int, int], object] | None
    bgr: bool
    pixel_window: tuple[float, float] | str | None


class _Call(NamedTuple):
    options: Options
    reading: Reading
    tiles: dict[str, Any] | None  # the keywords of `tiling.detect`


class Module:
    """Call it with images. It is safe to share between threads, survives a fork, and pickles as its path."""

    def __init__(self, engine: Engine, max_pixels: int | None = None) -> None:
        """Use `Module.load`."""
        if not isinstance(engine, Engine):
            raise InputError("Load an artifact with Module.load(path).")
        self._engine = engine
        self._names = np.array(engine.manifest.class_names, np.str_)
        self._first_id: int = engine.manifest.config["first_class_id"]
        self._reading = Reading.of(engine.manifest, max_pixels=max_pixels)
        self._on_gpu = engine.manifest.target.get("device") == "cuda"
        self._ceilings = Ceilings(engine.manifest)

    @classmethod
    def load(
        cls, path: str | os.PathLike[str], threads: int | None = None, device: int = 0, *, max_pixels: int | None = None
    ) -> "Module":
        """Load the artifact in the folder `path`.

        `threads` defaults to the CPUs that this process may use, and `device` picks a GPU. An image of more than
        `max_pixels` is refused before it is decoded.
        """
        engine = Engine(path, threads, device)
        return (ArrayModule if engine.manifest.arrays else cls)(engine, max_pixels)

    @property
    def path(self) -> Path:
        return self._engine.folder

    @property
    def threads(self) -> int:
        return self._engine.threads

    @property
    def channels(self) -> int:
        """Of the images that the model takes."""
        return self._engine.manifest.channels

    @property
    def has_masks(self) -> bool:
        return self._engine.manifest.has_masks

    @property
    def class_names(self) -> dict[int, str]:
        """The name of each `class_id`."""
        return dict(enumerate(self._engine.manifest.class_names, self._first_id))

    @property
    def pixel_type(self) -> str:
        """Of the values that the model takes: "uint8", "uint16" or "float32"."""
        return self._engine.manifest.pixel_type

    @property
    def info(self) -> dict[str, Any]:
        """The artifact's source, settings, classes, precision and checksum, and what a machine needs to run it."""
        return info.describe(self._engine.manifest)

    @overload
    def __call__(self, pictures: Picture, **options: "Unpack[_Given]") -> Detections: ...  # type: ignore[overload-overlap]

    @overload
    def __call__(
        self, pictures: Iterable[Any], *, padding_mask: Any = None, **options: "Unpack[_Given]"
    ) -> list[Any]: ...

    def __call__(self, pictures: Any, *, padding_mask: Any = None, **options: Any) -> Any:
        """The detections in an image, or a list of them for a batch: a list, or an array (N, H, W, C).

        Batches nest, so a list of clips gives a list of lists. Each image gets the result that it has alone.
        `bgr` says that arrays have OpenCV's channel order. `padding_mask` (N, H, W) is true where a batch was padded,
        on the right and below. `pixel_window` is the range of a sensor's values that an 8-bit model sees, or "auto".

        `score_threshold`, `nms_threshold`, `mask_threshold`, `max_detections` and `max_proposals` replace the
        artifact's settings for this call. `masks=False` skips the mask head, `classes` lists the names or ids to look
        for, and `scale` resizes by that factor in place of the model's size rule. `tile` runs a large image in tiles of
        that size, which share `overlap` pixels; `progress` is told how many are done, and how many there are.
        """
        call = self._check(**options)
        if padding_mask is None:
            with stream.pointed_to(pictures):
                return batches.each(functools.partial(self._detect_all, call), pictures)

        def detect(pixels: np.ndarray) -> Detections:
            return self._detect_all(call, [pixels])[0] if len(pixels) else self._nothing(call)

        return batches.each_unpadded(detect, pictures, padding_mask, self.channels)

    def stream(
        self, source: Any, *, every: int = 1, live: bool | None = None, **options: "Unpack[_Given]"
    ) -> Generator[FrameDetections, None, None]:
        """A result per frame, or per `every`th, of a video's path, file or address, a camera's number, or an iterable.

        Another thread decodes ahead. A `live` source drops the frames that the model is too slow for; by default that
        is a camera, or an address without a duration. `options` are those of a call.
        """
        call = self._check(**options)
        decoded = call._replace(reading=self._reading)
        return stream.results(source, call.reading, lambda pixels: self._detect_all(decoded, [pixels])[0], every, live)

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
        device, most = self._engine.device, self._reading.max_pixels
        return functools.partial(type(self).load, threads=threads, device=device, max_pixels=most), (str(self.path),)

    def __repr__(self) -> str:
        manifest = self._engine.manifest
        return f"<Module {self.path}: {manifest.target.get('name')}, {manifest.precision}, {len(self._names)} classes>"

    def _check(
        self,
        *,
        bgr: bool = False,
        pixel_window: Any = None,
        tile: int | None = None,
        overlap: int | None = None,
        progress: Callable[[int, int], object] | None = None,
        **given: Any,
    ) -> _Call:
        """Raise if a call could not take these options."""
        manifest = self._engine.manifest
        manifest.require_detector(self.path)
        reading = dataclasses.replace(self._reading, bgr=bgr, pixel_window=pixel_window)
        if tile is None:
            if overlap is not None:
                raise InputError("overlap (--overlap) belongs to tile (--tile). Add that.")
            return _Call(Options.of(manifest, **given), reading, None)
        tile, overlap = tiling.checked(tile, overlap)
        given["scale"] = 1 if given.get("scale") is None else given["scale"]
        options, most = Options.of(manifest, **given), given.pop("max_detections", None)
        # The call's limit is one on the whole image, so it can raise that on a tile but not lower it.
        options = max(options, Options.of(manifest, **given), key=lambda options: options.max_detections)
        return _Call(options, reading, {"tile": tile, "overlap": overlap, "max_detections": most, "progress": progress})

    def _detect_all(self, call: _Call, pictures: Sequence[Any]) -> list[Detections]:
        def detect(pixels: Pixels) -> Detections:
            return self._detections(call, pixels.shape, self._engine.run(pixels, call.options))

        def read(picture: Any) -> Pixels:
            return self._checked_on_gpu(call, picture) if isinstance(picture, GpuArray) else call.reading.read(picture)

        if call.tiles and not any(isinstance(picture, GpuArray) for picture in pictures):
            return [tiling.detect(picture, detect, call.reading, **call.tiles) for picture in pictures]
        if self._on_gpu:
            return [self._detections(call, *pair) for pair in self._engine.run_all(map(read, pictures), call.options)]
        return [detect(read(picture)) for picture in pictures]

    def _checked_on_gpu(self, call: _Call, image: GpuArray) -> GpuArray:
        """Nothing converts such an image, so it must be as the model takes it."""
        if not self._on_gpu or image.gpu != self._engine.device:
            place = f"GPU {self._engine.device}" if self._on_gpu else "a CPU"
            raise InputError(f"The image is on GPU {image.gpu}, and the model runs on {place}. Move the image there.")
        if call.tiles or call.reading.bgr or call.reading.pixel_window:
            raise InputError("tile, bgr and pixel_window do not apply to an image on a GPU. Move it to the CPU.")
        if image.dtype != self.pixel_type or image.shape[2:] != (self.channels,) or not image.nbytes:
            raise InputError(
                f"An image on a GPU must be a {self.pixel_type} array of shape (H, W, {self.channels}), "
                f"not {image.dtype} {image.shape}."
            )
        check_size(image.shape[0], image.shape[1], call.reading.max_pixels)
        return image

    def _nothing(self, call: _Call) -> Detections:
        manifest = self._engine.manifest
        results: dict[str, np.ndarray] = {
            "boxes": np.empty((0, 4), np.float32),
            "scores": np.empty(0, np.float32),
            "class_ids": np.empty(0, np.int64),
            **dict.fromkeys(MASK_OUTPUTS, np.empty(0)),
            **({"keypoints": np.empty((0, 0, 3), np.float32)} if "keypoints" in manifest.outputs else {}),
        }
        return self._detections(call, (0, 0), results)

    def _detections(self, call: _Call, shape: tuple[int, ...], results: Mapping[str, np.ndarray]) -> Detections:
        rows = results["class_ids"] - self._first_id
        if len(rows) and not 0 <= rows.min() <= rows.max() < len(self._names):
            raise ArtifactError(f"The manifest of {self.path} names too few classes. Recompile the model.")
        self._ceilings.check(shape, call.options, results)
        return Detections(
            xyxy=results["boxes"],
            confidence=results["scores"],
            class_id=results["class_ids"],
            class_name=self._names[rows],
            picture_shape=(shape[0], shape[1]),
            box_masks=split_masks(*(results[name] for name in MASK_OUTPUTS)) if call.options.masks else None,
            inclusive_boxes=self._engine.manifest.config["inclusive_boxes"],
            keypoints=results.get("keypoints"),
            reading=call.reading,
        )


class ArrayModule(Module):
    """Call it with arrays, by position or by name. It returns an array, or a tuple if the graph has several outputs."""

    def __init__(self, engine: Engine, max_pixels: int | None = None) -> None:
        """Use `Module.load`."""
        super().__init__(engine, max_pixels)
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
