"""The box of a COCO annotation that has only a mask, or that CVAT has rotated."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

EMPTY_BBOX = (0.0, 0.0, 0.0, 0.0)
_MAX_RUN_BITS = 60


def compute_mask_bbox(segmentation: Any) -> tuple[float, ...]:
    """Return the xywh box of `segmentation`: polygons, or RLE. It is `EMPTY_BBOX` for an empty mask.

    Raises:
        ValueError: `segmentation` is malformed.
    """
    try:
        if isinstance(segmentation, dict):
            return _compute_rle_bbox(segmentation["counts"], int(segmentation["size"][0]))
        points = np.hstack(segmentation).astype(np.float64).reshape(-1, 2)
    except (TypeError, ValueError, LookupError, ArithmeticError) as error:
        raise ValueError("an annotation has no bbox, and its segmentation is not polygons or RLE") from error
    if not points.size:
        return EMPTY_BBOX
    return (*points.min(axis=0).tolist(), *np.ptp(points, axis=0).tolist())


def enclose_rotated_box(box: tuple[float, ...], degrees: float) -> tuple[float, ...]:
    """Return the xyxy box that encloses the xyxy `box` after a rotation by `degrees` about its center."""
    left, top, right, bottom = box
    if not degrees or right <= left or bottom <= top:
        return box
    cosine = abs(math.cos(math.radians(degrees)))
    sine = abs(math.sin(math.radians(degrees)))
    width = right - left
    height = bottom - top
    x_margin = (width * cosine + height * sine - width) / 2
    y_margin = (width * sine + height * cosine - height) / 2
    return left - x_margin, top - y_margin, right + x_margin, bottom + y_margin


def _compute_rle_bbox(counts: str | list[int], height: int) -> tuple[float, ...]:
    """`counts` are the lengths of alternating background and foreground runs, in column-major order."""
    lengths = np.array(list(_decode_run_lengths(counts)) if isinstance(counts, str) else counts, np.int64)
    if lengths.size and (height <= 0 or lengths.min() < 0):
        raise ValueError("the height or a run length is out of range")
    is_foreground = (np.arange(len(lengths)) % 2 == 1) & (lengths > 0)
    if not is_foreground.any():
        return EMPTY_BBOX
    ends = lengths.cumsum()[is_foreground]
    first_columns, first_rows = np.divmod(ends - lengths[is_foreground], height)
    last_columns, last_rows = np.divmod(ends - 1, height)
    spans_columns = (first_columns != last_columns).any()
    top = 0 if spans_columns else int(first_rows.min())
    bottom = height if spans_columns else int(last_rows.max()) + 1
    left = int(first_columns[0])
    return left, top, int(last_columns[-1]) + 1 - left, bottom - top


def _decode_run_lengths(text: str) -> Iterator[int]:
    """Decode COCO's compressed `counts`: signed integers, in 5-bit groups with a continuation bit.

    From the fourth on, each integer is the difference from the run length two before it.
    """
    previous = [0, 0]
    index = value = bit_count = 0
    for character in text:
        code = ord(character) - ord("0")
        if not 0 <= code < 64 or bit_count > _MAX_RUN_BITS:
            raise ValueError(f"invalid RLE character {character!r}")
        value |= (code & 0b11111) << bit_count
        bit_count += 5
        if code & 0b100000:
            continue
        if code & 0b10000:
            value -= 1 << bit_count
        previous[index % 2] = value + (previous[index % 2] if index > 2 else 0)
        yield previous[index % 2]
        index += 1
        value = bit_count = 0
