"""The model here finds connected areas of one value, so that SciPy on the whole image gives the right answer."""

import dataclasses
import io
import itertools

import numpy as np
import pytest
import tifffile
from scipy import ndimage
from scripted_engine import pack

from tvm_mrcnn.errors import InputError
from tvm_mrcnn.runtime import BoxMask, Detections, tiling
from tvm_mrcnn.runtime.pictures import Reading

GREY = Reading(channels=1)


def areas(pixels):
    """The score is the value over 255, the class its parity, and the one keypoint the box's lower right corner."""
    masks, values = [], []
    for value in np.unique(pixels[pixels > 0])[::-1].tolist():
        labels, _ = ndimage.label(pixels[..., 0] == value)
        for label, (rows, columns) in enumerate(ndimage.find_objects(labels), 1):
            mask = labels[rows, columns] == label
            masks.append(BoxMask(columns.start, rows.start, *mask.shape[::-1], pack(mask), np.ones((4, 4), np.float32)))
            values.append(value)
    boxes = np.array([[m.x, m.y, m.x + m.width, m.y + m.height] for m in masks], np.float32).reshape(-1, 4)
    ids = np.array(values, np.int64) % 2
    names = np.array(["even", "odd"])[ids]
    return Detections(boxes, np.array(values, np.float32) / 255, ids, names, pixels.shape[:2], tuple(masks))


def discs(seed, shape=(230, 310), largest=45):
    """Discs of distinct values, some touching and some cut by the image's edge."""
    rng, (y, x) = np.random.default_rng(seed), np.indices(shape)
    image = np.zeros((*shape, 1), np.uint8)
    for value in range(255, 150, -1):
        disc = np.hypot(y - rng.integers(shape[0]), x - rng.integers(shape[1])) < rng.uniform(2, largest)
        if not image[disc].any():
            image[disc] = value
    return image


def assert_same(got, wanted):
    assert got.picture_shape == wanted.picture_shape
    for name in ("xyxy", "confidence", "class_id", "mask"):
        np.testing.assert_array_equal(getattr(got, name), getattr(wanted, name), name, strict=True)
    assert got.class_name.tolist() == wanted.class_name.tolist()


@pytest.mark.parametrize(("tile", "overlap"), [(64, None), (64, 32), (100, 75), (90, 10), (50, 1), (128, 20), (400, 9)])
@pytest.mark.parametrize("seed", range(3))
def test_each_object_appears_once_and_whole(seed, tile, overlap):
    image = discs(seed)
    assert_same(tiling.detect(image, areas, GREY, tile=tile, overlap=overlap), areas(image))


@pytest.mark.parametrize("overlap", [0, 4, 16, 32])
def test_bent_objects_that_cross_many_tiles(overlap):
    image = np.zeros((300, 330, 1), np.uint8)
    distance = np.hypot(*(np.indices((300, 330)) - 150))
    image[(distance > 110) & (distance < 135)] = 200
    image[100:200, 70:80] = 180
    for top in range(100, 200, 18):  # a comb, whose teeth are apart in most tiles
        image[top : top + 8, 70:230] = 180
    assert_same(tiling.detect(image, areas, GREY, tile=64, overlap=overlap), areas(image))


def test_boxes_alone_and_keypoints():
    def corners(pixels):
        found = areas(pixels)
        points = np.dstack([*found.xyxy[:, 2:].T[..., None], found.area[:, None]]).astype(np.float32)
        return dataclasses.replace(found, box_masks=None, keypoints=points.reshape(-1, 1, 3))

    image = np.zeros((150, 260, 1), np.uint8)
    image[10:30, 20:250], image[70:85, 60:75], image[90:140, 180:200] = 250, 200, 100
    found = tiling.detect(image, corners, GREY, tile=96, overlap=32)
    assert_same(found, corners(image))
    assert found.keypoints[1, 0].tolist() == [75, 85, 225] and found.keypoints[0, 0, 1] == 30
    nothing = tiling.detect(image * 0, corners, GREY, tile=96)
    assert nothing.keypoints.shape == (0, 1, 3) and nothing.box_masks is None and nothing.xyxy.shape == (0, 4)


def test_tiles_that_differ_on_the_class_still_give_one_object():
    image, turns = np.zeros((60, 160, 1), np.uint8), itertools.count()
    image[20:40, 10:150] = 200
    found = tiling.detect(
        image, lambda pixels: areas(pixels + (pixels > 0) * np.uint8(next(turns))), GREY, tile=96, overlap=32
    )
    assert (found.xyxy.tolist(), found.class_name.tolist()) == ([[10, 20, 150, 40]], ["odd"])
    assert found.box_masks[0].probabilities.tolist() == np.ones((4, 4)).tolist()


def test_a_part_that_seems_whole_and_a_scrap_at_an_edge():
    left, right = np.zeros((2, 100, 128, 1), np.uint8)  # the tiles share columns 64 to 128
    left[10:30, 70:105], right[10:30, 6:128] = 100, 200
    left[60:70, 120:128] = 150  # the right tile has a full view of this place, and finds nothing there
    tiles = iter([left, right])
    found = tiling.detect(np.zeros((100, 192), np.uint8), lambda _: areas(next(tiles)), GREY, tile=128, overlap=64)
    assert found.xyxy.tolist() == [[70, 10, 192, 30]]


def test_a_tiff_is_read_by_region_with_one_window_for_all():
    image, file, steps = discs(0), io.BytesIO(), []
    tifffile.imwrite(file, image[..., 0] * np.uint16(8), tile=(32, 32), compression="zlib", bigtiff=True)
    reading = Reading(channels=1, max_pixels=128 * 128, pixel_window="auto")
    found = tiling.detect(
        file.getvalue(), areas, reading, tile=96, max_detections=5, progress=lambda *step: steps.append(step)
    )
    assert_same(found, areas(image)[:5])
    assert steps == [(done, 12) for done in range(13)]
    assert found.draw(file.getvalue()).size == (310, 230)


@pytest.mark.parametrize("side", [1, 64, 65, 113, 1000, 1023])
@pytest.mark.parametrize(("tile", "overlap"), [(64, 16), (64, 0), (100, 75), (256, 64)])
def test_spans_cover_the_side(side, tile, overlap):
    spans = tiling.spans(side, tile, overlap)
    assert (spans[0].start, spans[-1].stop) == (0, side) and all(0 < s.stop - s.start <= tile for s in spans)
    assert all(a.stop - b.start == overlap and b.stop > a.stop for a, b in itertools.pairwise(spans))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tile": 0}, "tile must be"),
        ({"tile": 100.5}, "tile must be"),
        ({"tile": 64, "overlap": 64}, "overlap must be"),
        ({"tile": 64, "overlap": -1}, "overlap must be"),
        ({"tile": 32}, "tiles, and the limit"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(InputError, match=message):
        tiling.detect(np.broadcast_to(np.uint8(0), (10**5, 10**5)), areas, GREY, **options)
