"""Labelled photos, and random views of them."""

import contextlib
import io
import random
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from pycocotools.coco import COCO
from torchvision.ops import masks_to_boxes
from torchvision.transforms import v2

HEIGHT, WIDTH = 320, 384  # of every view
_FILL = (124, 116, 104)  # zero once normalised, like the padding at inference
_JITTER = v2.ColorJitter(brightness=0.35, contrast=0.3, saturation=0.5)


@dataclass(frozen=True)
class Photo:
    picture: Image.Image
    people: list[Image.Image]  # a mask of 0 and 255 each


def read_annotations(path: Path) -> COCO:
    with contextlib.redirect_stdout(io.StringIO()):
        return COCO(str(path))


def read_photos(folder: Path, split: str) -> list[Photo]:
    """The photos of folder/split with their people, less those with a crowd, whose members have no labels."""
    coco = read_annotations(folder / f"{split}.json")
    photos = []
    for image in coco.imgs.values():
        people = coco.loadAnns(coco.getAnnIds(imgIds=image["id"], catIds=coco.getCatIds(catNms=["person"])))
        if not any(person["iscrowd"] for person in people):
            picture = Image.open(folder / split / image["file_name"]).convert("RGB")
            photos.append(Photo(picture, [Image.fromarray(coco.annToMask(person) * 255) for person in people]))
    return photos


def random_view(pedestrians: list[Photo], scenes: list[Photo]) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
    """A float picture (3, HEIGHT, WIDTH) and its torchvision target."""
    kind = random.random()
    if kind < 0.45:
        view = _wide(random.choice(pedestrians))
    elif kind < 0.55:
        view = _close_up(random.choice(pedestrians))
    elif kind < 0.65:
        view = _close_up(random.choice([scene for scene in scenes if any(map(_is_large, scene.people))]))
    elif kind < 0.8:
        view = _wide(random.choice(scenes))
    else:  # every pedestrian stands in a street, so some are moved elsewhere
        view = _pasted(random.choice([_wide, _close_up])(random.choice(pedestrians)), _wide(random.choice(scenes)))
    return _tensors(view)


def _is_large(person: Image.Image) -> bool:
    box = person.getbbox()
    return box is not None and box[3] - box[1] >= 120


def _wide(photo: Photo) -> Photo:
    scale = HEIGHT / min(photo.picture.size) * random.choice([random.uniform(0.85, 1.25), random.uniform(0.45, 1.4)])
    width, height = WIDTH / scale * random.uniform(0.88, 1.12), HEIGHT / scale
    left, top = random.random() * (photo.picture.width - width), random.random() * (photo.picture.height - height)
    return _cropped(photo, left, top, width, height)


def _close_up(photo: Photo) -> Photo:
    """The upper part of one person. The photos hold few portraits."""
    boxes = [box for person in photo.people if _is_large(person) and (box := person.getbbox())]
    if not boxes:
        return _wide(photo)
    x1, y1, x2, y2 = random.choice(boxes)
    height = max((y2 - y1) * random.uniform(0.33, 0.9), 0.8 * (x2 - x1))
    width = height * WIDTH / HEIGHT * random.uniform(0.8, 1.1)
    left, top = (x1 + x2) / 2 - width * random.uniform(0.3, 0.7), y1 - height * random.uniform(0, 0.2)
    return _cropped(photo, left, top, width, height)


def _cropped(photo: Photo, left: float, top: float, width: float, height: float) -> Photo:
    extent = (
        (left + width, top, left, top + height) if random.random() < 0.5 else (left, top, left + width, top + height)
    )

    def cut(image: Image.Image, fill: int | tuple[int, ...]) -> Image.Image:
        return image.transform((WIDTH, HEIGHT), Image.Transform.EXTENT, extent, Image.Resampling.BILINEAR, 1, fill)

    return Photo(cut(photo.picture, _FILL), [cut(person, 0) for person in photo.people])


def _pasted(source: Photo, scene: Photo) -> Photo:
    picture, people = scene.picture.copy(), [person.copy() for person in scene.people]
    for person in source.people:
        picture.paste(source.picture, mask=person)
        for hidden in people:
            hidden.paste(0, mask=person)
    return Photo(picture, people + source.people)


def _tensors(view: Photo) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
    picture = v2.functional.pil_to_tensor(_JITTER(view.picture)) / 255
    if random.random() < 0.25:
        picture = picture[torch.randperm(3)]
    masks = torch.from_numpy(np.array([np.asarray(person) > 127 for person in view.people], np.uint8))
    masks = masks.reshape(len(view.people), HEIGHT, WIDTH)
    masks = masks[masks.sum((1, 2)) >= 60]
    boxes = masks_to_boxes(masks) + torch.tensor([0, 0, 1, 1])
    return picture, {"boxes": boxes, "labels": torch.ones(len(masks), dtype=torch.int64), "masks": masks}
