"""Overlap measures and non-maximum suppression for xyxy boxes, in NumPy."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.floating[Any]]
Indices = NDArray[np.intp]
Mask = NDArray[np.bool_]


def box_area(boxes: Floats) -> Floats:
    """Return the [N] areas of `boxes` [N, 4]."""
    return (boxes[:, 2] - boxes[:, 0]) * (boxes[:, 3] - boxes[:, 1])


def box_intersection(a: Floats, b: Floats) -> Floats:
    """Return the [N, M] pairwise intersection areas of boxes `a` [N, 4] and `b` [M, 4]."""
    width = np.minimum.outer(a[:, 2], b[:, 2]) - np.maximum.outer(a[:, 0], b[:, 0])
    height = np.minimum.outer(a[:, 3], b[:, 3]) - np.maximum.outer(a[:, 1], b[:, 1])
    return width.clip(min=0) * height.clip(min=0)


def box_iou(a: Floats, b: Floats) -> Floats:
    """Return the [N, M] pairwise IoU of boxes `a` [N, 4] and `b` [M, 4]."""
    intersection = box_intersection(a, b)
    return intersection / np.maximum(np.add.outer(box_area(a), box_area(b)) - intersection, 1e-12)


def argsort_descending(scores: Floats) -> Indices:
    """Return the indices that sort `scores` [N] in descending order. Ties keep their input order."""
    return np.argsort(-scores, kind="stable")


def non_max_suppression(
    scores: Floats, find_duplicates: Callable[[int], Mask], max_count: int | None = None
) -> Indices:
    """Return at most `max_count` indices that greedy NMS keeps, by descending `scores` [N].

    `find_duplicates(index)` returns the [N] mask of the candidates that a kept candidate suppresses.
    """
    is_suppressed = np.zeros(len(scores), dtype=bool)
    keep_indices: list[int] = []
    for index in argsort_descending(scores).tolist():
        if len(keep_indices) == max_count:
            break
        if not is_suppressed[index]:
            keep_indices.append(index)
            is_suppressed |= find_duplicates(index)
    return np.array(keep_indices, dtype=np.intp)
