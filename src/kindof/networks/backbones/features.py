"""The packed feature format that a backbone writes and a box decoder reads.

One image is a [1 + T, LEVEL_COUNT * W + AFFINITY_CHANNELS + COLOR_CHANNELS] tensor: the class token, and then
T patch tokens in row order. W is the backbone's width. The constants here define that format.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache, cached_property
from itertools import product
from typing import Any, TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

Result = TypeVar("Result")

LEVEL_COUNT = 4  # the blocks at each quarter of the backbone's depth
_AFFINITY_LEVELS = (1, 3)
_NEIGHBOR_OFFSETS = [
    *(offset for offset in product(range(-2, 3), repeat=2) if any(offset)),
    *((step * y, step * x) for step in (3, 4, 6, 8, 12) for y, x in product((-1, 0, 1), repeat=2) if y or x),
]
AFFINITY_CHANNELS = len(_AFFINITY_LEVELS) * len(_NEIGHBOR_OFFSETS)
_COLOR_CELLS = 7  # along each side of a token: half the resolution of a 14-pixel patch
COLOR_CHANNELS = 3 * _COLOR_CELLS**2
_IMAGENET_MEAN = (0.485, 0.456, 0.406)
_IMAGENET_STD = (0.229, 0.224, 0.225)


class Features:
    """Named views of a batch of packed features. They are cached, because a compiled graph copies a slice."""

    def __init__(self, packed: Tensor) -> None:
        self.packed = packed
        self.grid_size = math.isqrt(int(packed.shape[1]) - 1)
        self._token_channels = int(packed.shape[2]) - AFFINITY_CHANNELS - COLOR_CHANNELS
        self.width = self._token_channels // LEVEL_COUNT

    @classmethod
    def from_packed(cls, features: "Tensor | Features") -> "Features":
        """Return the packed tensor `features` as `Features`, or unchanged if it already is one."""
        return features if isinstance(features, Features) else cls(features)

    def split_images(self) -> list["Features"]:
        """Return each image as a batch of one."""
        return [self] if int(self.packed.shape[0]) == 1 else list(map(Features, self.packed.split(1)))

    @cached_property
    def class_token(self) -> Tensor:
        """The class token of all levels, [B, 1, LEVEL_COUNT * W]."""
        return self.packed[:, :1].narrow(2, 0, self._token_channels)

    @property
    def image_embedding(self) -> Tensor:
        """[B, 1, W], the class token of the last level."""
        return self.class_token[..., -self.width :]

    @cached_property
    def tokens(self) -> Tensor:
        """The patch tokens of all levels, [B, T, LEVEL_COUNT * W]."""
        return self._slice_channels(0, self._token_channels)

    @cached_property
    def levels(self) -> tuple[Tensor, ...]:
        """Each level's tokens [B, T, W], shallowest first."""
        return tuple(self._slice_channels(level * self.width, self.width) for level in range(LEVEL_COUNT))

    @cached_property
    def unit_tokens(self) -> tuple[Tensor, ...]:
        """The middle and the last level after `normalize_tokens`."""
        return tuple(normalize_tokens(self.levels[level]) for level in _AFFINITY_LEVELS)

    @property
    def affinities(self) -> Tensor:
        """Each token's cosine similarities with its neighbors, [B, T, AFFINITY_CHANNELS]."""
        return self._slice_channels(self._token_channels, AFFINITY_CHANNELS)

    @property
    def thumbnail(self) -> Tensor:
        """[B, 3, height, width], the color channels as an image with values from 0 to 1."""
        colors = self._slice_channels(self._token_channels + AFFINITY_CHANNELS, COLOR_CHANNELS)
        return F.pixel_shuffle(colors.transpose(1, 2).unflatten(2, (self.grid_size,) * 2), _COLOR_CELLS)

    def _slice_channels(self, start: int, count: int) -> Tensor:
        return self.packed.narrow(2, start, count)[:, 1:]


def pack_features(levels: Sequence[Tensor], pixels: Tensor, grid_size: int) -> Tensor:
    """Pack a ViT's `levels`, each [B, 1 + registers + T, W], and its uint8 input `pixels` [B, S, S, 3]."""
    class_token = torch.cat([level[:, :1] for level in levels], dim=-1)
    channels = [level[:, -grid_size * grid_size :] for level in levels]
    channels += [compute_affinities(channels[level], grid_size) for level in _AFFINITY_LEVELS]
    channels.append(pool_colors(pixels, grid_size))
    first_row = F.pad(class_token, (0, AFFINITY_CHANNELS + COLOR_CHANNELS))
    return torch.cat([first_row, torch.cat(channels, dim=-1)], dim=1)


def _cache_unless_tracing(function: Callable[..., Result]) -> Callable[..., Result]:
    """Memoize `function` except during tracing, since a CUDA graph cannot record a host-to-device copy."""
    cached = cache(torch.inference_mode(False)(function))  # training cannot use inference-mode tensors
    return lambda *arguments: (function if torch.jit.is_tracing() else cached)(*arguments)


@_cache_unless_tracing
def get_constant(values: tuple[Any, ...], device: torch.device) -> Tensor:
    """Return `values` as a cached tensor on `device`."""
    return torch.tensor(values, device=device)


def normalize_pixels(pixels: Tensor) -> Tensor:
    """Convert uint8 `pixels` [B, H, W, 3] to float [B, 3, H, W], standardized with ImageNet statistics."""
    mean, std = 255 * get_constant((_IMAGENET_MEAN, _IMAGENET_STD), pixels.device)
    return ((pixels.float() - mean) / std).permute(0, 3, 1, 2)


def pool_colors(pixels: Tensor, grid_size: int) -> Tensor:
    """Average uint8 `pixels` [B, S, S, 3] to [B, T, COLOR_CHANNELS], which locate edges within a token."""
    image = pixels.permute(0, 3, 1, 2).float() / 255
    cell_count = grid_size * _COLOR_CELLS
    stride, remainder = divmod(int(pixels.shape[1]), cell_count)
    # Fixed-stride pooling compiles to much faster code.
    pooled = F.adaptive_avg_pool2d(image, cell_count) if remainder else F.avg_pool2d(image, stride)
    return F.pixel_unshuffle(pooled, _COLOR_CELLS).flatten(2).transpose(1, 2)


def normalize_tokens(tokens: Tensor) -> Tensor:
    """Subtract each image's mean from `tokens` [B, T, W], and scale them to unit length."""
    return F.normalize(tokens - tokens.mean(dim=1, keepdim=True), dim=-1, eps=1e-3)


def compute_affinities(tokens: Tensor, grid_size: int) -> Tensor:
    """Return [B, T, 64], the cosines of `tokens` with their neighbors, which are 0 outside the image."""
    unit_tokens = normalize_tokens(tokens)
    neighbor_index, is_inside = _build_neighbor_table(grid_size, tokens.device)
    similarity = unit_tokens @ unit_tokens.transpose(1, 2)
    return similarity.gather(2, neighbor_index.expand(tokens.shape[0], -1, -1)) * is_inside


@_cache_unless_tracing
def _build_neighbor_table(grid_size: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return each token's neighbor indices and a mask of those inside the image, both [T, 64]."""
    cells = np.indices((grid_size, grid_size)).reshape(2, -1).T[:, None] + np.array(_NEIGHBOR_OFFSETS)
    is_inside = ((cells >= 0) & (cells < grid_size)).all(axis=-1).astype(np.float32)
    index = cells.clip(0, grid_size - 1) @ np.array([grid_size, 1])
    return torch.from_numpy(index).to(device), torch.from_numpy(is_inside).to(device)
