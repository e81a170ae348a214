"""Images that Pillow decodes."""

import dataclasses
from typing import IO, Any

import numpy as np
from PIL import Image

from tvm_mrcnn.errors import InputError
from tvm_mrcnn.runtime.pictures.stored import ORIENTATION, Stored, Wanted
from tvm_mrcnn.system.optional import require

_BITS, _COMPRESSION, _PHOTOMETRIC, _SAMPLES, _PLANAR, _EXTRA_SAMPLES = 258, 259, 262, 277, 284, 338


def from_file(file: IO[bytes], wanted: Wanted) -> Stored:
    return decode(open_header(file, wanted), file, wanted)


def open_header(file: IO[bytes], wanted: Wanted) -> Any:
    try:
        with wanted.limit.lifted():
            image = Image.open(file)
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise wanted.limit.refusal("It") from None
    wanted.limit.check(image.height, image.width)
    return image


def decode(image: Any, file: IO[bytes], wanted: Wanted) -> Stored:
    if wanted.grey and image.format in ("JPEG", "MPO"):
        image.draft("L", None)  # the stored luma
    if wanted.all_bits and (pixels := _all_bits(image, file)) is not None:
        return Stored.of(pixels, wanted.limit, format=image.format, orientation=_orientation(image))
    if image.format == "TIFF":  # Pillow checks its limit again
        with wanted.limit.lifted():
            image.load_prepare()
    try:
        return from_image(image, wanted)
    except ValueError as error:
        if "MAX_TEXT_CHUNK" not in str(error):
            raise
    with wanted.limit.lifted():  # a PNG with large metadata behind its pixels
        image = Image.open(file)
        image.load()
    return from_image(image, wanted)


def from_image(image: Any, wanted: Wanted) -> Stored:
    wanted.limit.check(image.height, image.width)
    if image.format == "EPS":  # a program, which Pillow would hand to Ghostscript
        raise InputError("PostScript is not read. Convert it to PNG.")
    if misreads(image):
        raise InputError("Pillow misreads this kind of TIFF. Give its path or its bytes.")
    bits, tags = _bits(image), getattr(image, "tag_v2", {})
    if wanted.all_bits and bits > 8 and len(image.getbands()) > 1:
        raise InputError(f"Pillow keeps only 8 of its {bits} bits. Give the path of a PNG or TIFF, or an array.")
    image.load()  # before the orientation is read: Pillow turns a TIFF as it loads it, and drops the tag
    stored = Stored.of(_pixels(image, wanted.channels), wanted.limit, bits, orientation=_orientation(image))
    return dataclasses.replace(stored, format=image.format or "PIL", straight_alpha=tags.get(_EXTRA_SAMPLES) == (2,))


def misreads(image: Any) -> bool:
    """Whether this is a TIFF of which Pillow gives noise, a negative, or one band of several."""
    tags = getattr(image, "tag_v2", {})
    photometric, samples, deep = tags.get(_PHOTOMETRIC), tags.get(_SAMPLES, 1), tags.get(_BITS, (1,))[0] > 8
    bands = photometric in (0, 1) and samples > 1 and image.mode != "LA"
    raw_planes = samples > 1 and tags.get(_PLANAR) == 2 and tags.get(_COMPRESSION, 1) == 1
    return bands or (deep and (photometric == 0 or raw_planes))


def _bits(image: Any) -> int:
    """Per value in the file, as far as the header tells, and at least 8."""
    if image.format == "TIFF":
        return max(8, *image.tag_v2.get(_BITS, (8,)))
    deep_png = image.format == "PNG" and image.tile and ";16" in str(image.tile[0][3])
    return 16 if deep_png or image.mode.startswith("I") else 8


def _all_bits(image: Any, file: IO[bytes]) -> np.ndarray | None:
    """The values of the formats that Pillow would narrow or stretch, or None for the others."""
    if image.format == "PPM" and image.tile[0][0] == "ppm" and image.tile[0][3][-1] > 255:
        shape = (image.height, image.width, len(image.getbands()))
        file.seek(image.tile[0][2])
        return np.frombuffer(file.read(2 * int(np.prod(shape))), ">u2").reshape(shape)
    if image.format == "JPEG2000" or (image.format == "PNG" and _bits(image) > 8 and len(image.getbands()) > 1):
        codecs = require("imagecodecs", f"Reading all bits of this {image.format} file")
        file.seek(0)
        return (codecs.png_decode if image.format == "PNG" else codecs.jpeg2k_decode)(file.read())
    return None


def _orientation(image: Image.Image) -> Any:
    try:
        return image.getexif().get(ORIENTATION)
    except Exception:  # viewers, too, show an image with damaged metadata as it is stored
        return None


def _pixels(image: Image.Image, channels: int) -> np.ndarray:
    if image.mode.startswith(("I", "F")) or image.mode in ("RGBA", "RGBX"):
        return np.asarray(image)
    if image.has_transparency_data and (channels == 4 or image.mode in ("P", "PA")):
        return np.asarray(image.convert("RGBA"))
    return np.asarray(image if image.mode in ("L", "LA", "RGB") else image.convert("RGB"))
