"""How an MMDetection config prepares a test image: its pipeline, and in 3.x its data preprocessor."""

from collections.abc import Iterator
from typing import Any

from tvm_mrcnn.checkpoints.configs.values import Section, UnreadableError
from tvm_mrcnn.checkpoints.families.mmdet_sections import check_keys
from tvm_mrcnn.checkpoints.settings import Settings
from tvm_mrcnn.errors import CheckpointError

_LOADERS = ("LoadImageFromFile", "LoadImageFromWebcam", "LoadImageFromNDArray", "LoadMultiChannelImageFromFiles")
_PACKING = ("LoadAnnotations", "PackDetInputs", "ImageToTensor", "DefaultFormatBundle", "Collect", "ToTensor")
_COLOR_TYPES = ("color", "grayscale", "unchanged", "color_ignore_orientation", "grayscale_ignore_orientation")
_INTERPOLATIONS = {"cv2": "fixed_point", "pillow": "antialiased"}


def read(settings: Settings, config: Section) -> None:
    steps = _steps(settings, config)
    preprocessor = config.section("model.data_preprocessor")
    if steps or preprocessor:  # what neither asks for is not done
        settings.assume(channel_order="bgr", pixel_mean=(0, 0, 0), pixel_std=(1, 1, 1), size_divisor=1)
    loader = next((step for step, _ in steps if step.kind() in _LOADERS), Section({}, config.file))
    done: list[str] = []
    for step, wrapper in steps:
        kind = step.allow_kind(*_LOADERS, "Resize", "RandomFlip", "Normalize", "Pad", *_PACKING)
        _read_step(settings, step, wrapper, done)
        done.append(kind)
    if steps and "Resize" not in done and not {"min_size", "max_size"} <= settings.overrides.keys():
        raise CheckpointError(
            f"The test pipeline in {config.file} has no Resize. Give a working size with --min-size and --max-size."
        )
    if preprocessor:
        if "Normalize" in done or "Pad" in done:
            raise config.refusal("model.data_preprocessor", "the pipeline must not normalise or pad as well")
        _read_preprocessor(settings, preprocessor)
    if steps or preprocessor:
        normalise = next((step for step, _ in steps if step.kind() == "Normalize"), None)
        settings.read("channel_order", lambda: _channel_order(settings, loader, normalise, preprocessor))
    if loader:
        _read_loader(settings, loader)


def _read_loader(settings: Settings, loader: Section) -> None:
    stacks = loader.kind() == "LoadMultiChannelImageFromFiles"
    loader.allow("color_type", *_COLOR_TYPES)
    loader.allow("imdecode_backend", "cv2", "pillow", "tifffile", "turbojpeg", None)
    flag, backend = (
        loader.get("color_type", "unchanged" if stacks else "color"),
        loader.get("imdecode_backend") or "cv2",
    )
    settings.read("exif_orientation", lambda: flag in ("color", "grayscale") and backend in ("cv2", "pillow"))
    if backend == "cv2" and not stacks:
        settings.read("color_type", lambda: flag.removesuffix("_ignore_orientation"))
    if (flag == "unchanged" or backend == "tifffile") and max(settings.config.pixel_mean, default=0) > 255:
        settings.read("pixel_type", lambda: "uint16")
        settings.notes.append(
            "The mean is beyond 255, so images are read with all their 16 bits. For a model that was trained on "
            "floats, use --set pixel_type=float32."
        )


def _channel_order(settings: Settings, loader: Section, normalise: Section | None, preprocessor: Section) -> str:
    """OpenCV swaps the red and blue of a file, with or without alpha, and a later step can swap them back."""
    channels = settings.detector.backbone.channels
    loader.allow("channel_order", "bgr", "rgb")
    # mmcv follows the loader's channel_order only for the flag `color`.
    as_filed = (loader.get("channel_order"), loader.get("color_type", "color")) == ("rgb", "color")
    as_filed |= loader.get("imdecode_backend") == "tifffile" or loader.kind() == "LoadMultiChannelImageFromFiles"
    swaps = any(map(preprocessor.get, ("bgr_to_rgb", "rgb_to_bgr")))  # either flag reverses the channels
    if channels == 3:
        return "rgb" if as_filed != (swaps or bool(normalise and normalise.get("to_rgb", True))) else "bgr"
    if as_filed or channels != 4 or loader.get("color_type") != "unchanged":  # the channels did not come from OpenCV
        return "rgb"
    if swaps:
        raise CheckpointError(
            f"The data preprocessor in {preprocessor.file} swaps red and blue, which in MMDetection drops the fourth "
            "channel that this model reads. Say what it was trained on: --set channel_order=rgb, or bgr."
        )
    return "bgr"  # Normalize's to_rgb converts in place, which has no effect on four channels


def class_names(config: Section) -> Any:
    """Those of the test set, if the config spells them out."""
    try:
        dataset = _dataset(config)
        names = dataset.first("metainfo.classes", "metainfo.CLASSES", "classes")
    except UnreadableError:
        return None
    return None if isinstance(names, str) and names.endswith(".txt") else names  # 2.x takes a file's name too


def _dataset(config: Section) -> Section:
    for key in ("test_dataloader.dataset", "data.test", "val_dataloader.dataset", "data.val"):
        parent, _, last = key.partition(".")
        datasets = [dataset for holder in config.sections(parent) for dataset in holder.sections(last)]
        while datasets and not datasets[0].sections("pipeline"):  # a wrapper around others
            datasets = datasets[0].sections("dataset") or datasets[0].sections("datasets")
        if datasets:
            return datasets[0]
    return Section({}, config.file)


def _steps(settings: Settings, config: Section) -> list[tuple[Section, Section | None]]:
    """The pipeline's steps, each with the MultiScaleFlipAug that wraps it in 2.x."""
    try:
        return list(_unwrapped(_dataset(config).sections("pipeline") or config.sections("test_pipeline")))
    except UnreadableError as error:
        if not {"min_size", "max_size"} <= settings.overrides.keys():
            raise CheckpointError(f"{error} Or give its sizes with --set min_size=N --set max_size=N.") from error
        settings.warnings.append("The test pipeline cannot be read as data. It is taken to be the stock one.")
        return []


def _unwrapped(steps: list[Section]) -> Iterator[tuple[Section, Section | None]]:
    for step in steps:
        if step.kind() == "MultiScaleFlipAug":
            check_keys(step, "transforms img_scale scale_factor flip_direction", flip=False)
            yield from ((inner, step) for inner in step.sections("transforms"))
        else:
            yield step, None


def _read_step(settings: Settings, step: Section, wrapper: Section | None, done: list[str]) -> None:
    kind = step.kind()
    if kind in _LOADERS:
        free = "to_float32 color_type imdecode_backend backend_args file_client_args ignore_empty"
        check_keys(step, f"{free} channel_order")
        if step.get("to_float32"):
            settings.read("interpolation", lambda: "float")
    elif kind == "Resize":
        if {"Resize", "Pad", "Normalize"} & set(done):
            raise step.refusal("type", "the image must be resized once, before it is normalised and padded")
        _read_resize(settings, step, wrapper)
    elif kind == "RandomFlip" and wrapper is None and step.first("prob", "flip_ratio"):
        raise step.refusal("type", "RandomFlip makes results random")
    elif kind == "Normalize":
        check_keys(step, "mean std to_rgb")
        settings.copy_from(step, pixel_mean="mean", pixel_std="std")
    elif kind == "Pad":
        if "Normalize" not in done:
            raise step.refusal("type", "Pad must follow Normalize")
        check_keys(step, "size_divisor pad_val", pad_to_square=False)
        step.allow("pad_val.img" if isinstance(step.get("pad_val"), dict) else "pad_val", 0, (0, 0, 0))
        settings.copy_from(step, size_divisor="size_divisor")


def _read_resize(settings: Settings, step: Section, wrapper: Section | None) -> None:
    free = "scale img_scale scale_factor keep_ratio backend multiscale_mode clip_object_border bbox_clip_border"
    check_keys(step, free, interpolation="bilinear", override=False)
    step.allow("backend", *_INTERPOLATIONS)
    if step.get("backend", "cv2") != "cv2":
        settings.read("interpolation", lambda: _INTERPOLATIONS[step.get("backend")])
    # It keeps the ratio by default in 2.x, where it is wrapped, but not in 3.x.
    sized, keeps_ratio = wrapper or step, step.get("keep_ratio", wrapper is not None)
    if not _has_factor(sized):
        step.allow("keep_ratio", True, default=wrapper is not None)
        settings.read("min_size", lambda: min(_scale(sized)))
        settings.read("max_size", lambda: max(_scale(sized)))
    elif not {"min_size", "max_size"} & settings.overrides.keys():
        # The scaled sides become the size that an image is then fitted into. 2.x cuts their fractions off.
        step.allow("keep_ratio", *[True] if wrapper else [False, True])
        settings.read("scale", lambda: _factor(sized))
        settings.read(
            "scale_rule", lambda: "floor_then_fit" if wrapper else "round_then_fit" if keeps_ratio else "round"
        )


def _has_factor(step: Section) -> bool:
    try:
        return step.first("scale", "img_scale") is None and step.get("scale_factor") is not None
    except UnreadableError:  # reading the sizes says so, unless they are given
        return False


def _factor(step: Section) -> Any:
    factor = step.get("scale_factor")
    first, *others = factor if isinstance(factor, list | tuple) else [factor]
    if any(other != first for other in others) or not first > 0:
        raise step.refusal("scale_factor", "it must be one positive number, for both sides")
    return first


def _scale(step: Section) -> Any:
    scale = step.first("scale", "img_scale")
    if isinstance(scale, int):
        return scale, scale
    if isinstance(scale[0], list | tuple):
        if len(scale) > 1:
            raise step.refusal("img_scale", "testing at several scales is not reproduced")
        return scale[0]
    return scale


def _read_preprocessor(settings: Settings, preprocessor: Section) -> None:
    preprocessor.allow_kind("DetDataPreprocessor", "ImgDataPreprocessor")
    training = "pad_mask mask_pad_value pad_seg seg_pad_value boxtype2tensor non_blocking batch_augments"
    check_keys(preprocessor, f"mean std pad_size_divisor bgr_to_rgb rgb_to_bgr {training}", pad_value=0)
    settings.copy_from(preprocessor, pixel_mean="mean", pixel_std="std", size_divisor="pad_size_divisor")
