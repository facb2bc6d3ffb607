"""Packed features of synthetic images, for the refiner's tests."""

import torch
import torch.nn.functional as F

from kindof.networks.backbones.features import AFFINITY_CHANNELS, LEVEL_COUNT, pool_colors

GRID_SIZE = 8
TOKEN_SHAPE = (GRID_SIZE, GRID_SIZE, LEVEL_COUNT * 8)


def pack_image(pixels, tokens=None):
    """Return the packed features of `pixels` [112, 112, 3]. `tokens` default to zeros."""
    tokens = torch.zeros(TOKEN_SHAPE) if tokens is None else tokens
    affinities = torch.zeros(GRID_SIZE**2, AFFINITY_CHANNELS)
    channels = [tokens.flatten(0, 1), affinities, pool_colors(pixels[None], GRID_SIZE)[0]]
    return F.pad(torch.cat(channels, dim=1), (0, 0, 1, 0))
