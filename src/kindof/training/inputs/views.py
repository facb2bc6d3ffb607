"""Views: whole images and mosaics. A fixed list of them is the only augmentation that cached features allow.

Mosaics turn large objects into small ones, and cost one backbone pass for many images.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray

from kindof.config.inputs import InputsConfig
from kindof.networks import Targets
from kindof.portable.image_io import resize_image
from kindof.system.cache import compute_cache_key
from kindof.taxonomy import normalize_name
from kindof.training.inputs.splits import Example
from kindof.training.inputs.transforms import map_boxes_to_cells


class Tile(NamedTuple):
    example: Example
    flipped: bool = False


@dataclass(frozen=True)
class View:
    """A square grid of tiles from one data set, in row-major order."""

    tiles: tuple[Tile, ...]

    @classmethod
    def from_example(cls, example: Example, flipped: bool = False) -> Self:
        return cls((Tile(example, flipped),))

    @property
    def key(self) -> str:
        return compute_cache_key(*((example.digest, flipped) for example, flipped in self.tiles))

    @property
    def is_labelled(self) -> bool:
        return bool(self.tiles[0].example.labelled_keys)

    def render(self, size: int) -> NDArray[np.uint8]:
        """Return the view's pixels, [size, size, 3]."""
        canvas = np.empty((size, size, 3), dtype=np.uint8)
        for tile, (left, top, right, bottom) in zip(self.tiles, self._compute_cells(size), strict=True):
            pixels = resize_image(tile.example.load_image(), right - left, bottom - top)
            canvas[top:bottom, left:right] = pixels[:, ::-1] if tile.flipped else pixels
        return canvas

    def transform_targets(
        self, targets: Mapping[Example, Targets], size: int, config: InputsConfig
    ) -> Targets:
        """Map each tile's whole-image `targets` into its cell, for a view of `size` pixels."""
        parts = [targets[tile.example] for tile in self.tiles]
        cells = torch.tensor(self._compute_cells(size)) / size
        is_flipped = torch.tensor([[tile.flipped] for tile in self.tiles])
        cells = torch.where(is_flipped, cells[:, [2, 1, 0, 3]], cells)
        boxes = map_boxes_to_cells([part.boxes for part in parts], cells)
        known = torch.cat([part.known for part in parts])
        sides = (boxes[:, 2:] - boxes[:, :2]).prod(dim=1).sqrt() * size
        min_known_side_length = config.min_known_side_length if len(parts) > 1 else 0
        keep_mask = torch.where(known, sides >= min_known_side_length, sides >= config.min_mined_side_length)
        ignore = map_boxes_to_cells([part.ignore for part in parts], cells)
        ignore = torch.cat([ignore, boxes[known & ~keep_mask]])
        classes = torch.cat([part.classes for part in parts])
        weights = torch.cat([part.weights for part in parts])
        labelled = torch.stack([part.labelled for part in parts]).all(dim=0)
        merged = Targets(boxes, classes, known, weights, ignore, labelled, parts[0].federated)
        return merged.select_objects(keep_mask)

    def _compute_cells(self, size: int) -> list[tuple[int, int, int, int]]:
        steps = range(math.isqrt(len(self.tiles)))
        edges = [round(size * step / len(steps)) for step in range(len(steps) + 1)]
        return [(edges[x], edges[y], edges[x + 1], edges[y + 1]) for y in steps for x in steps]


def build_image_targets(example: Example, classes: Sequence[str]) -> Targets:
    """Convert `example`'s labels to `Targets`. Objects of a class outside `classes` stay unlabelled."""
    sample = example.sample
    class_indices = _index_classes(tuple(classes))
    boxes = torch.from_numpy(sample.boxes / ([sample.width, sample.height] * 2)).float()
    indices = torch.tensor([class_indices.get(normalize_name(label), -1) for label in sample.labels]).long()
    is_crowd = torch.from_numpy(sample.crowd.copy())
    keep_mask = (indices >= 0) & ~is_crowd
    known = keep_mask[keep_mask]
    labelled_keys = example.labelled_keys
    if sample.exhaustive_classes is not None:
        labelled_keys &= sample.exhaustive_classes
    labelled = torch.tensor([key in labelled_keys for key in class_indices])
    federated = torch.tensor(sample.exhaustive_classes is not None)
    ignore = boxes[(indices >= 0) & is_crowd]
    return Targets(boxes[keep_mask], indices[keep_mask], known, known.float(), ignore, labelled, federated)


@lru_cache(maxsize=1)
def _index_classes(classes: tuple[str, ...]) -> dict[str, int]:
    return {normalize_name(name): index for index, name in enumerate(classes)}


def plan_views(
    examples: Sequence[Example], mosaics: Mapping[int, int], seed: int, config: InputsConfig
) -> list[View]:
    """Return one data set's views. `mosaics` maps a grid size to the number of times each image appears.

    The views do not depend on the labels, so runs on the same images share cached features.
    """
    generator = np.random.default_rng(seed)
    views = [View.from_example(example) for example in examples]
    if len(examples) < config.flip_dataset_size:
        views += [View.from_example(example, flipped=True) for example in examples]
    for grid_size, repeat_count in mosaics.items():
        order = np.concatenate([generator.permutation(len(examples)) for _ in range(repeat_count)])
        flips = (generator.random(len(order)) < config.mosaic_flip) | (repeat_count == 1)
        tiles = [Tile(examples[index], bool(flip)) for index, flip in zip(order, flips, strict=True)]
        tile_count = grid_size**2
        for start in range(0, len(tiles) - tile_count + 1, tile_count):
            views.append(View(tuple(tiles[start : start + tile_count])))
    return views
