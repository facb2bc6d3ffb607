"""Arithmetic on tensor sizes. While tracing, a size is a tensor, so one graph serves every input size."""

import math
from typing import Any

import torch


def compute_grid_size(cell_count: Any) -> Any:
    """Return the side length of a square grid of `cell_count` cells."""
    if torch.jit.is_tracing():
        return (torch.as_tensor(cell_count).float().sqrt() + 0.5).long()
    return math.isqrt(int(cell_count))


def limit_size(size: Any, max_size: int) -> Any:
    """Return the smaller of `size` and `max_size`."""
    return torch.as_tensor(size).clamp(max=max_size) if torch.jit.is_tracing() else min(int(size), max_size)
