"""Positions captions so that they cover neither each other nor small objects."""

import numpy as np
from numpy.typing import NDArray

Box = tuple[float, float, float, float]
Size = tuple[float, float]
Boxes = NDArray[np.float64]  # [N, 4]: left, top, right and bottom, in pixels

_MAX_ROW_OFFSET = 5  # how many caption heights a caption may be from its box
_MAX_COVERED_FRACTION = 0.3  # of any box's area, by all captions together
_COVERAGE_COST = 20  # of covering a whole box, relative to an offset of one row
_RANK_COST = 0.1  # prefers the earlier of two candidates in one row


class CaptionLayout:
    """The captions of `boxes`, in an image of `image_size`. Earlier captions get better positions."""

    def __init__(self, boxes: list[Box], image_size: Size) -> None:
        self._image_size = image_size
        self._boxes = np.array(boxes, np.float64).reshape(-1, 4)
        self._areas = (self._boxes[:, 2:] - self._boxes[:, :2]).prod(axis=1).clip(min=1)
        self._covered_fractions = np.zeros(len(boxes))
        self._captions: Boxes = np.zeros((0, 4))

    def add_caption(self, box: Box, size: Size) -> Box | None:
        """Reserve and return a rectangle of `size` at or near `box`, or None if there is no free one."""
        candidates, costs = self._list_candidates(box, size)
        region = np.hstack([candidates[:, :2].min(axis=0), candidates[:, 2:].max(axis=0)])[None]
        is_near = _compute_intersections(region, self._boxes)[0] > 0
        near_captions = self._captions[_compute_intersections(region, self._captions)[0] > 0]
        fractions = _compute_intersections(candidates, self._boxes[is_near]) / self._areas[is_near]
        is_free = ~_compute_intersections(candidates, near_captions).any(axis=1)
        is_free &= (fractions + self._covered_fractions[is_near] <= _MAX_COVERED_FRACTION).all(axis=1)
        if not is_free.any():
            return None
        index = np.where(is_free, costs + _COVERAGE_COST * fractions.sum(axis=1), np.inf).argmin()
        self._captions = np.vstack([self._captions, candidates[index]])
        self._covered_fractions[is_near] += fractions[index]
        left, top, right, bottom = candidates[index].tolist()
        return left, top, right, bottom

    def _list_candidates(self, box: Box, size: Size) -> tuple[Boxes, NDArray[np.float64]]:
        """Return the possible rectangles of a caption, and the cost of each one's position."""
        left, top, right, bottom = box
        width, height = size
        aligned = left, right - width
        edges = top - height, top, bottom, bottom - height
        rows = [[(x, y) for y in edges for x in aligned] + [(right, top), (left - width, top)]]
        for offset in range(1, _MAX_ROW_OFFSET + 1):
            tops = top - (offset + 1) * height, bottom + offset * height
            rows.append([(x, y) for y in tops for x in (*aligned, right, left - width)])
        costs = [offset + _RANK_COST * rank for offset, row in enumerate(rows) for rank in range(len(row))]
        max_corner = np.subtract(self._image_size, size).clip(min=0)
        corners = np.concatenate(rows).round().clip(0, max_corner)
        return np.hstack([corners, corners + size]), np.array(costs)


def _compute_intersections(first: Boxes, second: Boxes) -> NDArray[np.float64]:
    """Return the [N, M] intersection areas of the boxes `first` [N, 4] and `second` [M, 4]."""
    starts = np.maximum(first[:, None, :2], second[:, :2])
    ends = np.minimum(first[:, None, 2:], second[:, 2:])
    return (ends - starts).clip(min=0).prod(axis=2)
