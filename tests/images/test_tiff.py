import contextlib
import io
import subprocess
import sys

import numpy as np
import pytest
import tifffile
from PIL import Image, ImageOps

from tvm_mrcnn.errors import Error, InputError
from tvm_mrcnn.runtime import read_picture
from tvm_mrcnn.runtime.pictures import Reading

DEEP = np.random.default_rng(0).integers(0, 2**16, (70, 90, 4), np.uint16)
RGB = (DEEP[..., :3] >> 8).astype(np.uint8)
PLANES = DEEP.transpose(2, 0, 1)
SEPARATE = {"planarconfig": "separate"}
BANDS = {"photometric": "minisblack", "planarconfig": "contig"}
PAGES = {"photometric": "minisblack", "metadata": {"axes": "CYX"}}

# Layouts that Pillow misreads or refuses: what is written, and how.
LAYOUTS = {
    "raw planes": (PLANES[:3], {"photometric": "rgb", **SEPARATE}),
    "deflated bands in planes": (PLANES[:3], {"photometric": "minisblack", "compression": "zlib", **SEPARATE}),
    "bands": (DEEP[..., :3], BANDS),
    "big-endian bands": (DEEP[..., :3], {**BANDS, "byteorder": ">"}),
    "OME": (PLANES[:3], {"ome": True, **PAGES}),
    "OME in tiles": (PLANES[:3], {"ome": True, "tile": (32, 16), "compression": "lzw", "bigtiff": True, **PAGES}),
    "ImageJ": (PLANES[:3], {"imagej": True, **PAGES}),
    "ImageJ with one page listed": (PLANES[:3], {"imagej": True, "truncate": True, **PAGES}),
    "tifffile's pages": (PLANES[:3], {"rowsperstrip": 9, "compression": "zstd", "predictor": True, **PAGES}),
    "white is zero": (~DEEP[..., 0], {"photometric": "miniswhite"}),
}


def written(array, **options):
    file = io.BytesIO()
    tifffile.imwrite(file, array, **options)
    return file.getvalue()


def by_pillow(image, **options):
    file = io.BytesIO()
    image.save(file, "TIFF", **options)
    return file.getvalue()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts_give_the_true_pixels(monkeypatch, layout):
    array, options = LAYOUTS[layout]
    data, wanted = written(array, **options), DEEP[..., [0, 0, 0] if array.ndim == 2 else [0, 1, 2]]
    np.testing.assert_array_equal(read_picture(data), (wanted >> 8).astype(np.uint8), strict=True)
    with Reading(pixel_type="uint16").open(data) as raster:
        for region in (np.s_[0:70, 0:90], np.s_[5:40, 17:50], np.s_[5:40, 40:90], np.s_[69:70, 0:90]):
            np.testing.assert_array_equal(raster.read(*region), wanted[region], strict=True)
    monkeypatch.setitem(sys.modules, "tifffile", None)
    with pytest.raises(Error, match="pip install tifffile"):
        read_picture(data)


def test_channel_counts():
    four = written(PLANES, ome=True, **PAGES)
    np.testing.assert_array_equal(read_picture(four, 4), DEEP >> 8)
    np.testing.assert_array_equal(read_picture(written(PLANES, photometric="minisblack"), 4), DEEP >> 8)
    with pytest.warns(UserWarning, match="fourth"):
        np.testing.assert_array_equal(read_picture(four), RGB)
    for data in (written(PLANES[:2], imagej=True, **PAGES), written(DEEP[..., :2], **BANDS)):
        with pytest.raises(InputError, match="takes 3 channels, not 2"):
            read_picture(data)


@pytest.mark.parametrize(("axes", "kind"), [("ZCYX", "imagej"), ("ZCYX", "ome"), ("CZYX", "ome")])
def test_a_stack_gives_its_first_plane_and_says_so(axes, kind):
    stack = np.stack([PLANES[:3], ~PLANES[:3]], axes.index("Z"))
    with pytest.warns(UserWarning, match="first plane"):
        pixels = read_picture(written(stack, photometric="minisblack", metadata={"axes": axes}, **{kind: True}))
    np.testing.assert_array_equal(pixels, RGB)


@pytest.mark.parametrize("missing", ["nothing", "imagecodecs", "tifffile"])
@pytest.mark.parametrize("compression", ["raw", "tiff_lzw", "packbits", "tiff_adobe_deflate", "jpeg", "group4"])
def test_plain_files_need_no_extra_package(monkeypatch, compression, missing):
    monkeypatch.setitem(sys.modules, missing, None)
    for mode in {"jpeg": "RGB L YCbCr", "group4": "1"}.get(compression, "RGB RGBA L LA P 1 CMYK").split():
        data = by_pillow(Image.fromarray(RGB).convert(mode), compression=compression)
        np.testing.assert_array_equal(read_picture(data), np.asarray(Image.open(io.BytesIO(data)).convert("RGB")), mode)


def test_without_imagecodecs_at_all(tmp_path):
    for compression in (None, "zlib", "lzma", "packbits", "lzw"):
        options = {"photometric": "rgb"} if compression == "lzw" else BANDS
        predictor = compression == "zlib"
        tifffile.imwrite(tmp_path / f"{compression}.tif", RGB, compression=compression, predictor=predictor, **options)
    np.save(tmp_path / "wanted.npy", RGB)
    script = """import sys; sys.modules["imagecodecs"] = None
from tvm_mrcnn.runtime import read_picture
assert len({read_picture(path).tobytes() for path in sys.argv[1:]}) == 1"""
    subprocess.run([sys.executable, "-c", script, *tmp_path.iterdir()], check=True)


@pytest.mark.parametrize("bits", [2, 4, 12])
def test_packed_bits_span_the_range(bits):
    data = written((DEEP[..., 0] >> (16 - bits)).astype("u2" if bits > 8 else "u1"), bitspersample=bits)
    wanted = RGB[..., 0] if bits > 8 else np.asarray(Image.open(io.BytesIO(data)))
    np.testing.assert_array_equal(read_picture(data, 1)[..., 0], wanted)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_regions_are_those_of_the_upright_image(orientation):
    image = Image.fromarray(RGB)
    image.getexif()[0x0112] = orientation
    data = written(RGB, tile=(16, 32), compression="zlib", extratags=[(0x0112, "H", 1, orientation)])
    with Reading().open(data) as raster:
        region = np.s_[3:41, 20:66]
        np.testing.assert_array_equal(raster.read(*region), np.asarray(ImageOps.exif_transpose(image))[region])


def test_the_limit_is_on_what_is_decoded_at_once():
    reading = Reading(max_pixels=2000, pixel_window="auto")
    data = written(DEEP[..., :3], tile=(16, 16), compression="zlib")
    with reading.open(data) as raster:
        np.testing.assert_array_equal(
            raster.read(*np.s_[9:49, 9:49]), read_picture(data, pixel_window="auto")[9:49, 9:49]
        )
    with pytest.raises(InputError, match="90x70 is past"):
        reading.read(data)
    with reading.open(written(RGB, compression="zlib")) as raster, pytest.raises(InputError, match="strip of 90x70"):
        raster.read(*np.s_[0:9, 0:9])


def test_missing_data_is_left_out_of_the_window():
    heights = np.tile(np.arange(256, dtype=np.float32), (10, 1))
    heights[0], heights[1] = -9999, np.nan
    data = written(heights, extratags=[(42113, "s", 0, "-9999")])
    pixels = read_picture(data, 1, pixel_window="auto")[..., 0]
    assert not pixels[:2].any() and pixels[2].tolist() == list(range(256))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("options", [{}, {"tile": (32, 32), "compression": "lzw"}, {"compression": "zlib"}])
def test_damaged_files_give_our_error(options):
    data, rng = written(RGB, **options), np.random.default_rng(0)
    for length in (6, 100, len(data) // 2, len(data) - 40):
        with pytest.raises(InputError, match="cut off" if length > 100 else "damaged"):
            read_picture(data[:length])
    for _ in range(100):
        changed = np.frombuffer(data, np.uint8).copy()
        changed[rng.integers(4, 200, 2)] = rng.integers(0, 256, 2)
        with contextlib.suppress(InputError):
            assert read_picture(changed.tobytes(), max_pixels=10**6).shape[2] == 3
