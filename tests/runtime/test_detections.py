import dataclasses
import io
import json
import pickle
import tracemalloc

import numpy as np
import pytest
import shapely
import torch
from PIL import Image
from pycocotools import mask as rle
from scipy import ndimage
from scripted_engine import pack

from tvm_mrcnn.errors import InputError
from tvm_mrcnn.runtime import BoxMask, Detections, drawing
from tvm_mrcnn.runtime.pictures import Reading


def detections(shape, placed, **options):
    """From (x, y, box-sized mask) triples."""
    masks = tuple(BoxMask(x, y, m.shape[1], m.shape[0], pack(m), np.zeros((2, 2), np.float32)) for x, y, m in placed)
    xyxy = np.array([[m.x, m.y, m.x + m.width, m.y + m.height] for m in masks], np.float32).reshape(-1, 4)
    ids = np.arange(len(masks)) % 2 + 1
    scores = np.linspace(0.9, 0.1, len(masks), dtype=np.float32)
    return Detections(xyxy, scores, ids, np.array(["", "cat", "dog"])[ids], shape, masks, **options)


def random_masks(shape, count, seed=0):
    rng = np.random.default_rng(seed)
    for _ in range(count):
        (y1, y2), (x1, x2) = (np.sort(rng.integers(-side // 2, 2 * side, 2).clip(0, side)) for side in shape)
        yield int(x1), int(y1), rng.random((y2 - y1, x2 - x1)) < rng.choice([0, 0.02, 0.5, 0.98, 1])


@pytest.fixture
def found():
    return detections(
        (30, 41), [(3, 2, np.tri(9, 11, dtype=bool)), (20, 10, np.ones((20, 21), bool)), (5, 5, np.ones((0, 0), bool))]
    )


def test_full_masks(found):
    wanted = np.zeros((3, 30, 41), bool)
    wanted[0, 2:11, 3:14], wanted[1, 10:, 20:] = np.tri(9, 11), True
    assert "mask" not in vars(found)
    assert found.mask.dtype == bool
    np.testing.assert_array_equal(found.mask, wanted)
    assert [(m.origin, m.area) for m in found.box_masks] == [((3, 2), 45), ((20, 10), 420), ((5, 5), 0)]


@pytest.mark.parametrize(
    "index", [slice(1, None), slice(None, None, -1), [2, 0], [], np.array([True, False, True]), -1]
)
def test_any_index_gives_detections(found, index):
    part, rows = found[index], [index] if isinstance(index, int) else index
    for name in ("xyxy", "confidence", "class_id", "class_name", "mask"):
        np.testing.assert_array_equal(getattr(part, name), getattr(found, name)[rows], strict=True)


def test_tensors_as_indices_and_ids(found):
    assert [len(found[:1][torch.tensor([keep])]) for keep in (False, True)] == [0, 1]
    assert json.loads(json.dumps(found.to_coco(torch.tensor([7]))))[0]["image_id"] == 7


def test_iteration_pickling_and_repr(found):
    assert [len(one) for one in found] == [1, 1, 1]
    size = len(pickle.dumps(found))
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(found)).mask, found.mask)
    assert len(pickle.dumps(found)) == size
    assert repr(found) == "<Detections in 41x30: 2 cat, 1 dog>"
    with pytest.raises(IndexError):
        found[3]
    with pytest.raises(InputError, match="n scores"):
        Detections(found.xyxy, found.confidence[:1], found.class_id, found.class_name, (30, 41))


@pytest.mark.parametrize("shape", [(1, 1), (1, 70), (70, 1), (23, 37), (700, 900)])
def test_rle_is_that_of_pycocotools(shape):
    found = detections(shape, random_masks(shape, 12 if shape[0] > 100 else 120))
    for row, mask in zip(found.to_coco(), found.mask, strict=True):
        wanted = rle.encode(np.asfortranarray(mask))
        assert row["segmentation"] == {"size": list(shape), "counts": wanted["counts"].decode()}


def test_coco_rows(found):
    row = json.loads(json.dumps(found.to_coco(image_id=np.int64(7), category_ids={1: 17, 2: 18})))[0]
    assert (row["image_id"], row["category_id"], row["bbox"]) == (7, 17, [3, 2, 11, 9])
    assert row["score"] == pytest.approx(0.9)
    assert [row["category_id"] for row in found.to_coco()] == [1, 2, 1]
    with pytest.raises(InputError, match="class 2"):
        found.to_coco(category_ids={1: 17})
    inclusive = detections((30, 41), [(3, 2, np.ones((9, 11), bool))], inclusive_boxes=True)
    assert inclusive[0].to_coco()[0]["bbox"] == [3, 2, 12, 10]


def test_polygons_fill_to_the_mask_again():
    y, x = np.mgrid[:50, :70]
    ring = (np.hypot(y - 25, x - 25) < 22) & (np.hypot(y - 20, x - 20) > 6) & (np.hypot(y - 33, x - 30) > 4)
    found = detections((60, 80), [(10, 10, ring | (x > 60)), (0, 0, np.ones((60, 80), bool)), (3, 3, ring[:0])])
    outlines = found.to_polygons()
    assert [len(parts) for parts in outlines] == [2, 1, 0]
    assert len(outlines[1][0]) == 8
    for parts, mask in zip(outlines[:2], found.mask, strict=False):
        filled = rle.decode(rle.merge(rle.frPyObjects([part.ravel().tolist() for part in parts], 60, 80)))
        np.testing.assert_array_equal(filled, mask)


@pytest.mark.parametrize("density", [0.3, 0.6, 0.75, 0.95])
def test_polygons_are_valid_and_hold_the_pixels_of_the_mask(density):
    rng = np.random.default_rng(1)
    found = detections((40, 30_050), [(30_000, 3, rng.random((30, 41)) < density) for _ in range(5)])
    y, x = np.mgrid[3:33, 30_000:30_041] + 0.5
    for mask, slit, parts in zip(found.box_masks, found.to_polygons(), found.to_polygons(holes=True), strict=True):
        real = shapely.MultiPolygon([(outer, holes) for outer, *holes in parts])
        for shape in (real, shapely.MultiPolygon([(outline, []) for outline in slit])):
            assert shape.is_valid and len(shape.geoms) == len(parts)
            np.testing.assert_array_equal(shapely.contains_xy(shape, x, y), mask.mask)
        filled = rle.merge(rle.frPyObjects([(outline - (30_000, 3)).ravel().tolist() for outline in slit], 30, 41))
        np.testing.assert_array_equal(rle.decode(filled), mask.mask)
    for tolerance in (0.6, 2, 50):
        for slit, parts in zip(*(found.to_polygons(holes=h, tolerance=tolerance) for h in (False, True)), strict=True):
            assert shapely.MultiPolygon([(outer, holes) for outer, *holes in parts]).is_valid
            assert shapely.MultiPolygon([(outline, []) for outline in slit]).is_valid


def test_simplified_polygons_stay_within_the_tolerance():
    distance = np.hypot(*np.mgrid[-60:60, -60:60])
    found = detections((130, 130), [(5, 5, (distance < 55) & (distance > 20))])
    ([exact],), ([simple],) = found.to_polygons(holes=True), found.to_polygons(holes=True, tolerance=1)
    for ring, fewer in zip(exact, simple, strict=True):
        assert len(fewer) < len(ring) / 3
        assert shapely.LinearRing(ring).hausdorff_distance(shapely.LinearRing(fewer)) <= 1.5
    assert len(simple) == 2
    with pytest.raises(InputError, match="tolerance"):
        found.to_polygons(tolerance=-1)


def test_areas_and_centroids(found):
    assert found.area.tolist() == [row["area"] for row in found.to_coco()] == [45, 420, 0]
    wanted = [np.add(ndimage.center_of_mass(mask)[::-1], 0.5) for mask in found.mask[:2]]
    np.testing.assert_allclose(found.centroid, [*wanted, (5, 5)])
    boxes = dataclasses.replace(found, box_masks=None)
    assert boxes.area.tolist() == [99, 420, 0] and boxes.centroid[0].tolist() == [8.5, 6.5]
    assert (found[:0].area.shape, found[:0].centroid.shape) == ((0,), (0, 2))
    assert [row["class_name"] for row in found.to_coco()] == ["cat", "dog", "cat"]


def test_label_image_gives_shared_pixels_to_the_better_detection():
    found = detections((23, 37), random_masks((23, 37), 6))
    np.testing.assert_array_equal(found.to_label_image(), np.where(found.mask.any(0), found.mask.argmax(0) + 1, 0))
    assert found[np.zeros(0xFFFF + 1, int)].to_label_image().dtype == np.uint32
    with pytest.raises(InputError, match="no mask head"):
        dataclasses.replace(found, box_masks=None).to_label_image()


def test_keypoints(found):
    points = np.array([[[8, 24, 0.5], [9, 3, 7]]] * 3, np.float32) + np.arange(3, dtype=np.float32)[:, None, None]
    posed = dataclasses.replace(found, box_masks=None, keypoints=points)
    assert posed[1].to_coco()[0]["keypoints"] == [9, 25, 1.5, 10, 4, 8]
    result = posed[0].to_torchvision()
    assert result["keypoints"].tolist() == [[[8, 24, 1], [9, 3, 1]]]
    assert result["keypoints_scores"].tolist() == [[0.5, 7]]
    assert posed[0].draw(np.zeros((30, 41), np.uint8)).getpixel((8, 24)) == drawing.colour(0)
    with pytest.raises(InputError, match="keypoints"):
        dataclasses.replace(found, keypoints=points[:2])


def test_torchvision_takes_the_dict(found):
    from torchvision.ops import masks_to_boxes

    result = found[:2].to_torchvision()
    assert result["masks"].shape == (2, 1, 30, 41)
    assert result["labels"].tolist() == [1, 2]
    assert masks_to_boxes((result["masks"] > 0.5)[:, 0]).tolist() == [[3, 2, 11, 10], [20, 10, 40, 29]]


def test_supervision(found):
    pytest.importorskip("supervision")
    converted = found.to_supervision()
    assert converted.area.tolist() == [45, 420, 0]
    assert converted["class_name"].tolist() == ["cat", "dog", "cat"]
    assert len(found[:0].to_supervision()) == len(found[:0].to_supervision(compact=True)) == 0
    np.testing.assert_array_equal(found.to_supervision(compact=True).mask.to_dense(), found.mask)
    huge = dataclasses.replace(found, picture_shape=(30_000, 30_000))
    assert huge.to_supervision().area.tolist() == [45, 420, 0] and "mask" not in vars(huge)


def test_drawing_tints_the_mask_and_nothing_far_from_it():
    picture = np.full((200, 300, 3), 90, np.uint8)
    found = detections((200, 300), [(20, 60, np.tri(100, dtype=bool)), (180, 60, np.ones((100, 100), bool))])
    image = found.draw(picture)
    drawn = np.asarray(image)
    assert (picture == 90).all() and image._repr_png_()
    assert (drawn[170:] == 90).all() and (drawn[90, 100] == 90).all()
    assert len({tuple(drawn[140, 40]), tuple(drawn[140, 230]), (90, 90, 90)}) == 3
    assert (drawn[46:60, 20:60] != 90).any(axis=2).mean() > 0.9  # the label
    with pytest.raises(InputError, match="shape"):
        found.draw(picture[:100])


def test_drawing_copes_with_odd_masks_and_names():
    found = detections((1, 1), random_masks((1, 1), 9))
    renamed = Detections(
        found.xyxy, found.confidence, found.class_id, np.array(["猫\nжил"] * 9), (1, 1), found.box_masks
    )
    assert renamed.draw(np.zeros((1, 1), np.uint8)).size == (1, 1)
    assert len({drawing.colour(index) for index in range(100)}) == 100


def test_a_huge_image_is_drawn_reduced(monkeypatch):
    image = np.random.default_rng(0).integers(0, 256, (1100, 902, 3), np.uint8)
    found = detections((1100, 902), [(301, 602, np.ones((300, 300), bool))])
    monkeypatch.setattr(drawing, "MAX_DRAWN_PIXELS", 120_000)
    changed = (np.asarray(found.draw(image)) != np.asarray(Image.fromarray(image).reduce(3))).any(axis=2)
    assert changed[201:300, 101:200].all() and not changed[302:].any() and not changed[:180].any()
    assert not changed[:, :100].any() and not changed[201:, 202:].any()


def test_drawing_reads_the_image_as_the_model_did():
    ramp = np.arange(256, dtype=np.uint8).reshape(8, 32)
    nothing = detections((8, 32), [])
    windowed = dataclasses.replace(nothing, reading=Reading(pixel_window=(0, 2550)))
    np.testing.assert_array_equal(np.asarray(windowed.draw(ramp * np.uint16(10)))[..., 1], ramp)
    np.testing.assert_array_equal(np.asarray(nothing.draw(np.dstack([ramp / 1000] * 6)))[..., 1], ramp)
    exif, file = Image.Exif(), io.BytesIO()
    exif[0x0112] = 3
    Image.fromarray(ramp).save(file, "PNG", exif=exif)
    as_stored = dataclasses.replace(nothing, reading=Reading(exif_orientation=False))
    np.testing.assert_array_equal(np.asarray(as_stored.draw(file.getvalue()))[..., 1], ramp)


def test_100_masks_on_a_large_photo_stay_box_sized():
    disc = np.hypot(*np.mgrid[-300:300, -300:300]) < 300
    found = detections((3000, 4000), [(30 * index, 20 * index, disc) for index in range(100)])
    picture = np.zeros((3000, 4000, 3), np.uint8)
    tracemalloc.start()
    try:
        kept = found[found.confidence > 0]
        rows = kept.to_coco()
        kept.draw(picture)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 3000 * 4000  # one full-size mask
    assert [rle.area(row["segmentation"]) for row in rows] == [disc.sum()] * 100
