"""SigLIP 2's embeddings of boxes in images."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from kindof.errors import KindofError
from kindof.portable.box_ops import Floats
from kindof.portable.image_io import read_image
from kindof.semantics import siglip
from kindof.system.progress import log, track_progress

_CROP_SCALE = 1.15  # of a crop, relative to its box
_MIN_CROP_ASPECT = 0.7  # a crop's short side over its long side


def embed_regions(
    regions: Sequence[tuple[Path, Sequence[float]]], purpose: str
) -> Iterator[tuple[int, Floats]]:
    """Yield the index and the unit embedding [E] of each of `regions`, skipping unreadable images.

    Args:
        regions: Pairs of an image file and an xyxy box, in pixels of the upright image.
        purpose: As for `embed_images`.

    Raises:
        KindofError: SigLIP 2 is unavailable.
    """
    indices_by_path = defaultdict(list)
    for index, (path, _) in enumerate(regions):
        indices_by_path[path].append(index)
    for path in track_progress(indices_by_path, "Embedding crops", len(indices_by_path)):
        try:
            image = read_image(path)
        except KindofError as error:
            log.warning("Skipped %s", error)
            continue
        indices = indices_by_path[path]
        boxes = np.array([regions[index][1] for index in indices])
        yield from zip(indices, embed_boxes(image, boxes, purpose), strict=True)


def embed_boxes(image: Image.Image, boxes: Floats, purpose: str) -> Floats:
    """Return the unit embeddings [n, E] of the xyxy `boxes` [n, 4], in pixels of `image`."""
    return siglip.embed_images([image.crop(_compute_window(box, image.size)) for box in boxes], purpose)


def _compute_window(box: Floats, image_size: tuple[int, int]) -> tuple[int, int, int, int]:
    """Return `box` with a margin, inside the image and at least one pixel wide."""
    sides = box[2:] - box[:2]
    half_sides = _CROP_SCALE * np.maximum(sides, _MIN_CROP_ASPECT * sides.max()) / 2
    center = (box[:2] + box[2:]) / 2
    start = np.floor(center - half_sides).clip(0, np.subtract(image_size, 1))
    end = np.ceil(center + half_sides).clip(start + 1, image_size)
    return int(start[0]), int(start[1]), int(end[0]), int(end[1])
