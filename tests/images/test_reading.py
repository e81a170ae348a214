import io
import struct
import warnings
import zlib

import numpy as np
import pytest
import tifffile
from PIL import Image, ImageOps, PngImagePlugin

from tvm_mrcnn.errors import InputError
from tvm_mrcnn.runtime import read_picture
from tvm_mrcnn.runtime.pictures import Reading

RGB = np.random.default_rng(0).integers(0, 256, (12, 20, 3), np.uint8)
GREY = RGB[..., 0]


def encoded(image, format, **options):
    buffer = io.BytesIO()
    image.save(buffer, format, **options)
    return buffer.getvalue()


def same(got, wanted):
    assert got.dtype == np.uint8
    np.testing.assert_array_equal(got, wanted)


@pytest.mark.parametrize("name", ["a.png", "A.PNG", "Straße 写真.tiff", "a.webp", "a.bmp", "no suffix"])
def test_every_carrier_gives_the_same_pixels(tmp_path, name):
    path = tmp_path / name
    Image.fromarray(RGB).save(path, None if path.suffix else "PNG", lossless=True)
    data = path.read_bytes()
    with Image.open(path) as image:
        for picture in (path, str(path), data, bytearray(data), memoryview(data), io.BytesIO(data), image, RGB):
            same(read_picture(picture), RGB)


def test_progressive_jpeg_equals_baseline():
    image = Image.fromarray(RGB)
    same(read_picture(encoded(image, "JPEG", progressive=True)), read_picture(encoded(image, "JPEG")))


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientation_is_applied_once(tmp_path, format, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    path = tmp_path / "picture"
    Image.fromarray(RGB).save(path, format, exif=exif, lossless=True)
    with Image.open(io.BytesIO(path.read_bytes())) as image:
        upright = ImageOps.exif_transpose(image)
    assert upright.size == ((12, 20) if orientation > 4 else (20, 12))
    with Image.open(path) as image:
        for picture in (path, image, image, upright):
            same(read_picture(picture), np.asarray(upright))


@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
def test_damaged_exif_is_ignored():
    same(read_picture(encoded(Image.fromarray(RGB), "PNG", exif=b"Exif\0\0nonsense")), RGB)


@pytest.mark.parametrize(
    ("mode", "format"), [("L", "PNG"), ("LA", "PNG"), ("1", "PNG"), ("P", "GIF"), ("RGBA", "PNG"), ("CMYK", "TIFF")]
)
def test_modes_become_rgb(mode, format):
    image = Image.fromarray(RGB).convert(mode)
    if mode.endswith("A"):
        image.putalpha(Image.fromarray(GREY))
    same(read_picture(encoded(image, format)), np.asarray(image.convert("RGB")))


@pytest.mark.filterwarnings("error")
def test_palette_with_transparency():
    image = Image.fromarray(RGB).quantize(16)
    same(read_picture(encoded(image, "PNG", transparency=bytes(range(16)))), np.asarray(image.convert("RGB")))


@pytest.mark.parametrize("suffix", [".png", ".tif", ".ppm"])
@pytest.mark.parametrize("pixels", [GREY, RGB], ids=["grey", "colour"])
def test_16_bit_files_are_scaled(tmp_path, suffix, pixels):
    cv2 = pytest.importorskip("cv2")
    path = tmp_path / f"deep{'.pgm' if suffix == '.ppm' and pixels.ndim == 2 else suffix}"
    deep = pixels.astype(np.uint16) * 257
    assert cv2.imwrite(str(path), deep[..., ::-1] if deep.ndim == 3 else deep)
    wanted = np.asarray(Image.fromarray(pixels).convert("RGB"))
    same(read_picture(path), wanted)
    same(read_picture(deep), wanted)


def test_big_endian_16_bit_tiff(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", GREY.astype(np.uint16) * 256 + 7, byteorder=">")
    same(read_picture(tmp_path / "a.tif", 1), GREY[..., None])


def test_arrays_of_any_layout():
    frozen = RGB.copy()
    frozen.flags.writeable = False
    for array in (frozen, np.asfortranarray(RGB), RGB.repeat(2, axis=1)[:, ::2], np.dstack([RGB, GREY])):
        same(read_picture(array), RGB)
    same(read_picture(GREY), np.dstack([GREY] * 3))


def test_bgr_concerns_arrays_only():
    same(read_picture(RGB[..., ::-1], bgr=True), RGB)
    same(read_picture(np.dstack([RGB[..., ::-1], GREY]), bgr=True), RGB)
    same(read_picture(np.dstack([RGB[..., ::-1], GREY]), 4, bgr=True), np.dstack([RGB, GREY]))
    same(read_picture(Image.fromarray(RGB), bgr=True), RGB)


def test_one_channel():
    for picture in (GREY, GREY[..., None], Image.fromarray(GREY), Image.fromarray(GREY).convert("RGB")):
        same(read_picture(picture, 1), GREY[..., None])
    with pytest.raises(InputError, match=r"\(H, W, 1\).*convert the image to grey"):
        read_picture(RGB, 1)


@pytest.mark.parametrize("channels", [4, 6])
def test_more_channels(tmp_path, channels):
    bands = np.dstack([RGB, 255 - RGB])[..., :channels]
    np.save(tmp_path / "a.npy", bands)
    tifffile.imwrite(tmp_path / "a.tif", bands, photometric="minisblack", planarconfig="contig")
    tifffile.imwrite(tmp_path / "b.tif", bands.transpose(2, 0, 1), photometric="minisblack", planarconfig="separate")
    for picture in (bands, *tmp_path.iterdir()):
        same(read_picture(picture, channels), bands)
    with pytest.raises(InputError, match=f"takes {channels} channels, not 3"):
        read_picture(RGB, channels)


def test_rgba_file_feeds_four_channels():
    bands = np.dstack([RGB, GREY])
    same(read_picture(encoded(Image.fromarray(bands), "PNG"), 4), bands)


@pytest.mark.parametrize(
    ("picture", "message"),
    [
        (RGB / 255, r"uint8 array of shape \(H, W, 3\).*range of float64"),
        (RGB.astype(np.int64), "range of int64"),
        (RGB.transpose(2, 0, 1), r"\(H, W, 3\).*channels seem to come first"),
        (np.dstack([RGB, RGB]), "takes 3 channels, not 6"),
        (RGB[:0], r"got uint8 \(0, 20, 3\)"),
        (None, "not NoneType"),
        (b"", "not an image"),
        (b"some text", "not an image"),
        (encoded(Image.fromarray(RGB), "PNG")[:300], "damaged"),
        (encoded(Image.fromarray(GREY.astype(np.float32)), "TIFF"), "floats"),
        (encoded(Image.fromarray(RGB), "EPS"), "PostScript"),
        ("no such file.jpg", "no such file.jpg cannot be read .No such file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_errors_name_the_cause(picture, message):
    with pytest.raises(InputError, match=message):
        read_picture(picture)


def test_npy_files_are_not_unpickled(tmp_path):
    np.save(tmp_path / "a.npy", np.array([[{}]]), allow_pickle=True)
    with pytest.raises(InputError, match="allow_pickle"):
        read_picture(tmp_path / "a.npy")


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [18_000, 100_000])
def test_huge_pictures_are_refused_from_their_header(side):
    data = bytearray(encoded(Image.fromarray(RGB), "PNG"))
    data[16:24] = struct.pack(">II", side, side)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    with pytest.raises(InputError, match="limit of 300,000,000 pixels"):
        read_picture(data)


@pytest.mark.parametrize("format", ["PNG", "JPEG", "TIFF"])
def test_lower_limits_apply(monkeypatch, format):
    data = encoded(Image.fromarray(RGB), format)
    for picture in (data, RGB, Image.open(io.BytesIO(data))):
        assert read_picture(picture, max_pixels=240).shape == RGB.shape
        with pytest.raises(InputError, match=r"20x12 is past the limit of 239 pixels.*--max-pixels"):
            read_picture(picture, max_pixels=239)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    with pytest.raises(InputError, match=r"limit of 100 pixels.*MAX_IMAGE_PIXELS"):
        read_picture(data, max_pixels=1000)
    same(read_picture(RGB), RGB)
    assert Image.MAX_IMAGE_PIXELS == 100


@pytest.mark.filterwarnings("error")
def test_pillows_warning_is_kept_away_below_our_limit():
    limit = Image.MAX_IMAGE_PIXELS
    data = bytearray(encoded(Image.fromarray(GREY), "PNG"))
    data[16:24] = struct.pack(">II", 10_000, 10_000)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    with pytest.raises(InputError, match="damaged"):  # it got as far as the pixels
        read_picture(data[:60])
    assert limit == Image.MAX_IMAGE_PIXELS


def test_png_with_large_metadata():
    data = encoded(Image.fromarray(RGB), "PNG", icc_profile=bytes(1_500_000))
    text = b"zTXtnote\0\0" + zlib.compress(bytes(1_500_000))
    late = data[:-12] + struct.pack(">I", len(text) - 4) + text + struct.pack(">I", zlib.crc32(text)) + data[-12:]
    for content in (data, late):
        same(read_picture(content), RGB)
    assert PngImagePlugin.MAX_TEXT_CHUNK == 2**20


_OPENCV_FLAGS = {"color": 1, "grayscale": 0, "unchanged": -1, "color_ignore": 129, "grayscale_ignore": 128}


@pytest.mark.parametrize("flag", _OPENCV_FLAGS)
@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF", "BMP"])
def test_color_types_give_what_opencv_does(format, flag):
    cv2 = pytest.importorskip("cv2")
    exif = Image.Exif()
    exif[0x0112] = 6
    pixels = np.random.default_rng(1).integers(1, 256, (48, 64, 4), np.uint8)
    modes = {"PNG": "RGB RGBA L LA P", "TIFF": "RGB RGBA L", "WEBP": "RGB RGBA"}.get(format, "RGB L")
    options = {"color_type": flag.partition("_")[0], "exif_orientation": flag in ("color", "grayscale")}
    for mode in modes.split():
        image = Image.fromarray(pixels if mode.endswith("A") else pixels[..., :3]).convert(mode)
        data = encoded(image, format, exif=exif, lossless=True)
        wanted = np.atleast_3d(cv2.imdecode(np.frombuffer(data, np.uint8), _OPENCV_FLAGS[flag]))
        channels = wanted.shape[2]
        same(read_picture(data, channels, **options), read_picture(wanted, channels, bgr=True))


@pytest.mark.parametrize("suffix", [".png", ".tif", ".pnm", ".jp2"])
@pytest.mark.parametrize("channels", [1, 3])
def test_16_bit_files_reach_a_16_bit_model_whole(suffix, channels):
    cv2 = pytest.importorskip("cv2")
    deep = np.random.default_rng(2).integers(0, 2**16, (40, 48, channels), np.uint16)
    data = cv2.imencode(suffix, deep)[1]
    wanted = np.atleast_3d(cv2.imdecode(data, cv2.IMREAD_UNCHANGED))[..., ::-1]
    for kind in ("uint16", "float32"):
        got = read_picture(data.tobytes(), channels, pixel_type=kind)
        np.testing.assert_array_equal(got, wanted.astype(kind), strict=True)
    if suffix in (".png", ".tif"):
        same(read_picture(data.tobytes(), color_type="color"), cv2.imdecode(data, cv2.IMREAD_COLOR)[..., ::-1])


def test_pixel_types_keep_values_or_say_why_not():
    floats = RGB.astype(np.float64) - 0.5
    np.testing.assert_array_equal(read_picture(floats, pixel_type="float32"), floats.astype("f4"), strict=True)
    np.testing.assert_array_equal(read_picture(RGB.astype(">i4"), pixel_type="uint16"), RGB.astype("u2"), strict=True)
    with pytest.raises(InputError, match="pixel_type=float32"):
        read_picture(floats, pixel_type="uint16")
    with pytest.warns(UserWarning, match="NaN"):
        assert read_picture(np.array([[np.nan, 2]]), 1, pixel_type="float32").ravel().tolist() == [0, 2]
    with pytest.warns(UserWarning, match="8-bit image unscaled"):
        read_picture(Image.fromarray(RGB), pixel_type="uint16")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("dtype", ["u2", ">u2", "i2", "f4", "i8"])
def test_pixel_window(dtype):
    sensor = (RGB.astype(np.int64) * 8 + 100).astype(dtype)
    same(read_picture(sensor, pixel_window=(100, 100 + 255 * 8)), RGB)
    same(read_picture(sensor, pixel_window=np.array([900, 1920])), (2 * (RGB.astype(int) - 100)).clip(0, 255))
    wanted = np.interp(sensor, np.percentile(sensor, [0.1, 99.9]), [0, 255])
    assert np.abs(read_picture(sensor, pixel_window="auto") - wanted).max() <= 0.5001
    same(read_picture(np.zeros((2, 2), dtype), 1, pixel_window="auto"), np.zeros((2, 2, 1)))


@pytest.mark.parametrize("window", [(5, 5), (9, 1), (0, np.inf), (np.nan, 1), "12", "automatic", 7, (1, 2, 3)])
def test_bad_windows(window):
    with pytest.raises(InputError, match="pixel_window is"):
        Reading(pixel_window=window)


def test_a_sliver_of_16_bits_gets_a_warning():
    cv2 = pytest.importorskip("cv2")
    for sensor in (RGB.astype(np.uint16), RGB * np.uint16(16), RGB * np.uint16(8) + 40_000):
        for picture in (sensor, *(cv2.imencode(suffix, sensor)[1].tobytes() for suffix in (".png", ".tif"))):
            with pytest.warns(UserWarning, match="sliver.*pixel_window"):
                read_picture(picture)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        same(read_picture(RGB * np.uint16(257)), RGB)
        same(read_picture(RGB // 16), RGB // 16)
