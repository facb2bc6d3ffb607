"""Tiled prediction: splits a large image into overlapping tiles, and merges their detections."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from kindof.errors import KindofError
from kindof.portable.box_ops import Floats, Mask, argsort_descending, box_iou, non_max_suppression
from kindof.portable.detection import Detection
from kindof.portable.outputs import GraphOutputs
from kindof.portable.postprocess import BOX_DECIMALS
from kindof.portable.postprocess_config import TilingConfig

Region = tuple[int, int, int, int]
"""Left, top, right and bottom, in pixels."""

MAX_TILES = 16


def check_tile_count(tile_count: int) -> None:
    """Raise `KindofError` unless `tile_count` is from 1 to `MAX_TILES`."""
    if not 1 <= tile_count <= MAX_TILES:
        raise KindofError(f"--tiles must be from 1 to {MAX_TILES}, not {tile_count}")


def compute_tile_regions(width: int, height: int, tile_count: int, config: TilingConfig) -> list[Region]:
    """Return a grid with `tile_count` tiles along the longer of `width` and `height`, then coarser ones."""
    regions = []
    while tile_count > 1:
        side_length = int(np.ceil(max(width, height) / (tile_count - (tile_count - 1) * config.overlap)))
        regions += [
            (left, top, right, bottom)
            for top, bottom in _compute_spans(height, side_length, config.overlap)
            for left, right in _compute_spans(width, side_length, config.overlap)
        ]
        tile_count //= config.zoom_step
    return regions


def _compute_spans(length: int, side_length: int, overlap: float) -> list[tuple[int, int]]:
    side_length = min(side_length, length)
    span_count = 1 + int(np.ceil((length - side_length) / (side_length * (1 - overlap))))
    starts = np.linspace(0, length - side_length, span_count).astype(int).tolist()
    return [(start, start + side_length) for start in starts]


def compact_outputs(outputs: GraphOutputs[Floats], query_count: int) -> GraphOutputs[Floats]:
    """Return the top `query_count` queries of `outputs`, with the wide fields in fp16 to save memory."""
    keep_indices = argsort_descending(np.maximum(outputs.known, outputs.unknown))[:query_count]
    top = outputs.map_arrays(lambda array: array[keep_indices])
    wide_fields = "senses", "semantics", "embeddings"
    return top._replace(**{name: getattr(top, name).astype(np.float16) for name in wide_fields})


def translate_detection(
    detection: Detection, tile: Region, width: int, height: int, edge_margin: float
) -> Detection | None:
    """Return `detection` in the full image's pixels, or None if an interior edge of `tile` truncates it."""
    left, top, right, bottom = tile
    offsets = left, top, left, top
    x0, y0, x1, y1 = (round(a + b, BOX_DECIMALS) for a, b in zip(detection.box, offsets, strict=True))
    margin = edge_margin * max(right - left, bottom - top)
    gaps = x0 - left, y0 - top, right - x1, bottom - y1
    interior_edges = left > 0, top > 0, right < width, bottom < height
    if any(is_interior and gap < margin for gap, is_interior in zip(gaps, interior_edges, strict=True)):
        return None
    return replace(detection, box=(x0, y0, x1, y1))


def merge_views(detections: Sequence[Detection], view_indices: Sequence[int], max_iou: float) -> list[int]:
    """Return the indices of `detections` that NMS at `max_iou` keeps. It acts only across `view_indices`."""
    boxes = np.array([detection.box for detection in detections]).reshape(-1, 4)
    views = np.array(view_indices)

    def find_duplicates(index: int) -> Mask:
        return (box_iou(boxes[index, None], boxes)[0] > max_iou) & (views != views[index])

    scores = np.array([detection.score for detection in detections])
    return non_max_suppression(scores, find_duplicates).tolist()
