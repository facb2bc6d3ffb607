"""Random crops and mosaics, in batches of a static shape.

An image's targets are one float32 table [G, 7], whose columns are named below. Boxes are xyxy, as fractions
of the image. Shapes: B views of S x S pixels, and N padded targets.
"""

import itertools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset

from kindof.config.pretraining import ViewsConfig
from kindof.errors import KindofError
from kindof.networks.transformer.matching import MINED, PaddedTargets
from kindof.portable.box_ops import box_intersection
from kindof.portable.image_io import read_reduced_image

Table = NDArray[np.float32]
BOX = slice(0, 4)
CLASS, WEIGHT, EMBEDDING_ROW = range(4, 7)
IGNORED = -2  # the class of an ignore region
NO_EMBEDDING = -1

_PADDING_ROW = (0, 0, 0, 0, MINED, 0, NO_EMBEDDING)
_NOISE_COUNT = 5  # four values for `jitter_colors`, and one for state dropout
_MEAN_LEVEL = 115  # of a pixel in a typical photograph


class TrainingImage(NamedTuple):
    path: Path
    table: Table
    labelled: NDArray[np.bool_]  # [C], the classes that are exhaustively annotated
    is_complete: bool = True  # false if its objects of other classes were not mined


class ImagePool(NamedTuple):
    """The images of one data set, which may share a mosaic."""

    images: list[TrainingImage]
    cumulative_weights: NDArray[np.float64]  # of sampling each image
    weight: float  # of sampling this pool
    grid_multipliers: tuple[float, ...] = (1, 1, 1)


class BatchPlan(NamedTuple):
    """All that determines a batch."""

    view_seeds: list[tuple[int, ...]]
    size: int
    grid_weights: tuple[float, ...]


class ViewBatch(NamedTuple):
    pixels: Tensor  # [B, S, S, 3], uint8
    noise: Tensor  # [B, 5], uniform from 0 to 1
    embedding_rows: Tensor  # [B, N]
    targets: PaddedTargets


def compute_rarities(tables: Sequence[Table], config: ViewsConfig) -> NDArray[np.float64]:
    """Return `rare_class_frequency` over the frequency of each image's rarest class, and at least 1."""
    image_classes = [np.unique(table[table[:, CLASS] >= 0, CLASS]).astype(int) for table in tables]
    frequencies = np.bincount(np.concatenate(image_classes)) / len(tables)
    rarest = np.array([frequencies[classes].min(initial=1) for classes in image_classes])
    return (config.rare_class_frequency / rarest).clip(min=1)


def compute_repeat_factors(tables: Sequence[Table], config: ViewsConfig) -> NDArray[np.float64]:
    """Return LVIS's repeat factor of each image."""
    return np.sqrt(compute_rarities(tables, config)).clip(max=config.max_repeat_factor)


def sample_image_order(data_sets: Sequence[Sequence[Table]], config: ViewsConfig, seed: int) -> list[int]:
    """Return a permutation of the concatenated `data_sets`, in which images of rare classes come early.

    Every prefix has the data sets in proportion, beginning with the first.
    """
    random = np.random.default_rng(seed)
    positions = []
    for tables in filter(None, data_sets):
        # Sorting by these keys samples without replacement, in proportion to the rarity.
        keys = random.exponential(size=len(tables)) / compute_rarities(tables, config)
        positions.append(keys.argsort().argsort() / len(tables))
    return np.concatenate(positions).argsort(kind="stable").tolist()


def build_pools(
    labelled: Sequence[list[TrainingImage]], unlabelled: list[TrainingImage], config: ViewsConfig
) -> list[ImagePool]:
    """Return pools for the complete and the other images of each `labelled` list, and for `unlabelled`.

    The complete images get their share of a list's views, and at least `min_mined_fraction`.
    """
    labelled_count = sum(map(len, labelled))
    pools = []
    for images in filter(None, labelled):
        weight = (1 - config.unlabelled_fraction) * len(images) / labelled_count
        complete = [image for image in images if image.is_complete]
        incomplete = [image for image in images if not image.is_complete]
        share = max(len(complete) / len(images), config.min_mined_fraction) if complete else 0
        for subset, subset_share in ((complete, share), (incomplete, 1 - share)):
            if subset:
                factors = compute_repeat_factors([image.table for image in subset], config)
                pools.append(ImagePool(subset, np.cumsum(factors), weight * subset_share))
    if unlabelled:
        uniform = np.cumsum(np.ones(len(unlabelled)))
        pools.append(ImagePool(unlabelled, uniform, config.unlabelled_fraction, config.unlabelled_grids))
    return pools


class ViewBatches(Dataset[ViewBatch | KindofError]):
    """Renders the batch of a `BatchPlan`. An error is returned, since a worker would rewrite its message."""

    def __init__(self, pools: list[ImagePool], max_targets: int, config: ViewsConfig) -> None:
        self._pools = pools
        self._max_targets = max_targets
        self._config = config

    def __getitem__(self, plan: BatchPlan) -> ViewBatch | KindofError:
        pixels = torch.empty(len(plan.view_seeds), plan.size, plan.size, 3, dtype=torch.uint8)
        if torch.utils.data.get_worker_info():
            pixels.share_memory_()  # saves a copy
        views = []
        for canvas, seed in zip(pixels.numpy(), plan.view_seeds, strict=True):
            try:
                views.append(self._render_view(canvas, plan.grid_weights, np.random.default_rng(seed)))
            except KindofError as error:
                return error
        noise, tables, *image_targets = (torch.from_numpy(np.stack(x)) for x in zip(*views, strict=True))
        boxes = tables[..., BOX].contiguous()
        weights = tables[..., WEIGHT].contiguous()
        targets = PaddedTargets(boxes, tables[..., CLASS].long(), weights, *image_targets)
        return ViewBatch(pixels, noise, tables[..., EMBEDDING_ROW].long(), targets)

    def _render_view(
        self, canvas: NDArray[np.uint8], grid_weights: Sequence[float], random: np.random.Generator
    ) -> tuple[Table, Table, Table, NDArray[np.bool_], bool]:
        """Draw on `canvas`. Return its noise, its table and the remaining fields of `PaddedTargets`."""
        config = self._config
        pool = self._pools[sample_index([pool.weight for pool in self._pools], random)]
        grid_size = 1 + sample_index(np.multiply(grid_weights, pool.grid_multipliers).tolist(), random)
        positions = random.random(grid_size**2) * pool.cumulative_weights[-1]
        images = [pool.images[index] for index in np.searchsorted(pool.cumulative_weights, positions)]
        is_complete = images[0].is_complete
        if random.random() < config.background_fraction and is_complete:
            draw_background(images[0], canvas, config, random)
            table = images[0].table[:0]
        else:
            tiles = zip(images, _sample_cells(len(canvas), grid_size, config, random), strict=True)
            table = np.concatenate([draw_tile(image, canvas, cell, config, random) for image, cell in tiles])
        table = table[np.argsort(-table[:, WEIGHT], kind="stable")]
        is_ignored = table[:, CLASS] == IGNORED
        ignore = _pad_table(table[is_ignored], config.max_ignore_regions)[:, BOX]
        labelled = np.logical_and.reduce([image.labelled for image in images])
        noise = random.random(_NOISE_COUNT, dtype=np.float32)
        return noise, _pad_table(table[~is_ignored], self._max_targets), ignore, labelled, is_complete


def sample_index(weights: Sequence[float], random: np.random.Generator) -> int:
    """Return an index with a probability proportional to its entry in `weights`."""
    return int(random.choice(len(weights), p=np.divide(weights, sum(weights))))


def _pad_table(table: Table, row_count: int) -> Table:
    padded = np.tile(np.array(_PADDING_ROW, np.float32), (row_count, 1))
    padded[: len(table)] = table[:row_count]
    return padded


def _sample_cells(
    size: int, grid_size: int, config: ViewsConfig, random: np.random.Generator
) -> list[NDArray[np.int64]]:
    """Return the cells of a mosaic, xyxy in pixels."""
    jitter = random.uniform(-config.edge_jitter, config.edge_jitter, (2, grid_size - 1))
    inner_edges = ((np.arange(1, grid_size) + jitter) * size / grid_size).astype(int)
    columns, rows = (itertools.pairwise([0, *edges, size]) for edges in inner_edges)
    return [np.array([x0, y0, x1, y1]) for (x0, x1), (y0, y1) in itertools.product(columns, rows)]


def draw_tile(
    image: TrainingImage,
    canvas: NDArray[np.uint8],
    cell: NDArray[np.int64],
    config: ViewsConfig,
    random: np.random.Generator,
) -> Table:
    """Draw a random crop of `image` in `cell` of `canvas`, and return its targets there."""
    cell_sides = cell[2:] - cell[:2]
    is_single = cell_sides.min() == len(canvas)
    sides = np.ones(2)
    if not (is_single and random.random() < config.uncropped):
        scale = random.uniform(*(config.single_crop if is_single else config.mosaic_crop))
        jitter = np.exp(random.uniform(-config.aspect_jitter, config.aspect_jitter, 2))
        sides = (cell_sides / cell_sides.max() * scale * jitter).clip(max=1)
    corner = random.random(2) * (1 - sides)
    window = np.concatenate([corner, corner + sides]).clip(max=1)
    decoded, _ = read_reduced_image(image.path, math.ceil((cell_sides / sides).max()))
    resampling = Image.Resampling.BICUBIC if random.random() < config.bicubic else Image.Resampling.BILINEAR
    tile = decoded.resize(
        tuple(cell_sides.tolist()), resampling, tuple((window * (decoded.size * 2)).tolist())
    )
    if random.random() < config.flip:
        tile = tile.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        window = window[[2, 1, 0, 3]]
    canvas[cell[1] : cell[3], cell[0] : cell[2]] = np.asarray(tile)
    return transform_table(image.table, window, cell, len(canvas), config)


def draw_background(
    image: TrainingImage, canvas: NDArray[np.uint8], config: ViewsConfig, random: np.random.Generator
) -> None:
    """Fill `canvas` with a random crop of `image` that overlaps no object, or else with a random gray."""
    sides = random.uniform(*config.background_crop, (config.background_crop_count, 1))
    corners = random.random((config.background_crop_count, 2)) * (1 - sides)
    windows = np.hstack([corners, corners + sides]).clip(max=1)
    boxes = image.table[image.table[:, WEIGHT] > config.max_background_weight, BOX]
    windows = windows[~box_intersection(windows, boxes).any(axis=1)]
    if not len(windows):
        canvas[:] = random.integers(256)
        return
    decoded, _ = read_reduced_image(image.path, math.ceil(len(canvas) / sides.max()))
    window = tuple((windows[0] * (decoded.size * 2)).tolist())
    canvas[:] = np.asarray(decoded.resize(canvas.shape[:2], Image.Resampling.BICUBIC, window))


def transform_table(
    table: Table, window: NDArray[np.float64], cell: NDArray[np.int64], size: int, config: ViewsConfig
) -> Table:
    """Map `table` from the crop `window`, where left > right is a flip, to `cell` of a view of `size` pixels.

    A box that is mostly outside `window`, or tiny, loses its embedding or is dropped.
    """
    corners = np.sort((table[:, BOX].reshape(-1, 2, 2) - window[:2]) / (window[2:] - window[:2]), axis=1)
    clipped = corners.clip(0, 1)
    sides = clipped[:, 1] - clipped[:, 0]
    visibility = sides.prod(axis=1) / (corners[:, 1] - corners[:, 0]).prod(axis=1).clip(min=1e-9)
    cell_sides = cell[2:] - cell[:2]
    pixel_sides = sides * cell_sides
    is_mined = table[:, CLASS] == MINED
    keep_mask = visibility > np.where(is_mined, config.min_mined_visibility, config.min_known_visibility)
    keep_mask |= table[:, CLASS] == IGNORED
    keep_mask &= pixel_sides.min(axis=1) > np.where(
        is_mined, config.min_mined_side_length, config.min_known_side_length
    )
    is_recognizable = visibility > config.min_semantic_visibility
    is_recognizable &= np.sqrt(pixel_sides.prod(axis=1)) > config.min_semantic_side
    transformed = table.copy()
    transformed[:, BOX] = ((cell[:2] + clipped * cell_sides) / size).reshape(-1, 4)
    transformed[~is_recognizable, EMBEDDING_ROW] = NO_EMBEDDING
    return transformed[keep_mask]


def jitter_colors(pixels: Tensor, noise: Tensor, config: ViewsConfig) -> Tensor:
    """Return `pixels` [B, S, S, 3] as floats, with colors changed by the first four columns of `noise`."""
    values = noise[:, :, None, None, None]
    saturation = (1 + config.saturation * (2 * values[:, 0] - 1)) * (values[:, 3] >= config.grayscale)
    contrast = 1 + config.contrast * (2 * values[:, 1] - 1)
    brightness = 1 + config.brightness * (2 * values[:, 2] - 1)
    x = pixels.float()
    gray = x.mean(dim=-1, keepdim=True)
    x = gray + saturation * (x - gray)
    return (((x - _MEAN_LEVEL) * contrast + _MEAN_LEVEL) * brightness).clamp(0, 255)
