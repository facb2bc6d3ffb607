"""Random augmentation and box transforms. Boxes are xyxy, as fractions of the image.

Parameters come from a per-sample generator and go to `transforms.v2.functional`. The `v2` classes draw from
the global generator, which would make a sample depend on thread scheduling and on the process count.
"""

from collections.abc import Sequence
from dataclasses import replace
from random import Random

import torch
from PIL import Image
from torch import Tensor
from torchvision.transforms.v2 import functional as v2

from kindof.config import Preprocessing
from kindof.config.inputs import AugmentationConfig
from kindof.networks import Targets
from kindof.portable.image_io import resize_image

_MIRROR_WINDOW = torch.tensor([1.0, 0, 0, 1])


def augment_image(
    image: Image.Image, targets: Targets, config: AugmentationConfig, preprocessing: Preprocessing, seed: int
) -> tuple[Tensor, Targets]:
    """Crop, flip, color-jitter and scale `image`, resizing once. Returns uint8 [H, W, 3] and its targets."""
    random = Random(seed)
    if random.random() < config.crop:
        left, top, width, height = _sample_crop(image.size, config, random)
    else:
        left, top, width, height = 0, 0, image.width, image.height
    window = torch.tensor([left, top, left + width, top + height]).double() / torch.tensor(image.size * 2)
    image = v2.crop(image, top, left, height, width)
    targets = _crop_targets(targets, window.float(), config.min_box_side_length)
    if random.random() < config.flip:
        image = v2.horizontal_flip(image)
        targets = _crop_targets(targets, _MIRROR_WINDOW, config.min_box_side_length)
    if config.colour > 0:
        for adjust in (v2.adjust_brightness, v2.adjust_contrast, v2.adjust_saturation):
            image = adjust(image, 1 + random.uniform(-config.colour, config.colour))

    scale = random.uniform(config.smallest, 1)
    if preprocessing.resize != "stretch, bicubic":
        width, height = preprocessing.compute_input_size(image.width, image.height, scale)
        return torch.from_numpy(resize_image(image, width, height)), targets
    size = preprocessing.size  # the input size is fixed, so the scaled image is padded
    side = max(1, round(scale * size))
    x = random.randint(0, size - side)
    y = random.randint(0, size - side)
    canvas = torch.full((size, size, 3), config.pad_value, dtype=torch.uint8)
    canvas[y : y + side, x : x + side] = torch.from_numpy(resize_image(image, side, side))
    window = torch.tensor([-x, -y, size - x, size - y]) / side
    return canvas, _crop_targets(targets, window, config.min_box_side_length)


def map_boxes_to_cells(boxes: Sequence[Tensor], cells: Tensor) -> Tensor:
    """Map each tile's `boxes` into its row of `cells` [T, 4], where left > right means a flipped tile."""
    cells = cells.repeat_interleave(torch.tensor([len(tile) for tile in boxes]), dim=0)[:, None]
    corners = cells[..., :2] + torch.cat(list(boxes)).unflatten(1, (2, 2)) * (cells[..., 2:] - cells[..., :2])
    return corners.sort(dim=1).values.flatten(1)


def _sample_crop(size: tuple[int, int], config: AugmentationConfig, random: Random) -> tuple[int, ...]:
    """Return a random crop (left, top, width, height) in pixels, for an image of `size`."""
    scale = min(size) / random.choice(config.crop_short_sides)
    max_sides = [min(side, scale * config.max_crop_side) for side in size]
    width, height = (max(1, round(random.uniform(scale * config.min_crop_side, side))) for side in max_sides)
    return random.randint(0, size[0] - width), random.randint(0, size[1] - height), width, height


def _crop_targets(targets: Targets, window: Tensor, min_side: float) -> Targets:
    """Express `targets` in fractions of `window`, which may be mirrored or extend beyond the image."""

    def crop_boxes(boxes: Tensor) -> Tensor:
        corners = (boxes.unflatten(1, (2, 2)) - window[:2]) / (window[2:] - window[:2])
        return corners.sort(dim=1).values.flatten(1).clamp(0, 1)

    boxes = crop_boxes(targets.boxes)
    cropped = replace(targets, boxes=boxes, ignore=crop_boxes(targets.ignore))
    return cropped.select_objects((boxes[:, 2:] - boxes[:, :2] > min_side).all(dim=1))
