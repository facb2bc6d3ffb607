import numpy as np
from hypothesis import given, strategies as st

from kindof import Detection
from kindof.inference.tiling import MAX_TILES, compute_tile_regions, merge_views, translate_detection
from kindof.portable.postprocess_config import TilingConfig


def make_detection(*box, score=0.5):
    return Detection(box, score, "object", False)


def test_tiles_overlap_by_configured_fraction():
    config = TilingConfig(overlap=0.25)
    assert compute_tile_regions(700, 400, 2, config) == [(0, 0, 400, 400), (300, 0, 700, 400)]
    assert compute_tile_regions(700, 400, 1, config) == []


@given(st.integers(1, 300), st.integers(1, 300), st.integers(2, MAX_TILES))
def test_tiles_cover_image_within_its_bounds(width, height, tile_count):
    is_covered = np.zeros((height, width), bool)
    for left, top, right, bottom in compute_tile_regions(width, height, tile_count, TilingConfig()):
        assert 0 <= left < right <= width
        assert 0 <= top < bottom <= height
        is_covered[top:bottom, left:right] = True
    assert is_covered.all()


def test_box_is_dropped_at_interior_edge_but_not_at_image_border():
    tile = (300, 0, 700, 400)
    assert translate_detection(make_detection(2, 50, 80, 90), tile, 700, 400, 0.02) is None
    assert translate_detection(make_detection(350, 0, 400, 90), tile, 700, 400, 0.02).box == (650, 0, 700, 90)


def test_only_boxes_of_other_views_are_suppressed():
    detections = [
        make_detection(0, 0, 10, 10),
        make_detection(0, 0, 10, 11, score=0.9),
        make_detection(0, 0, 10, 12),
        make_detection(50, 0, 60, 9),
    ]
    assert merge_views(detections, [0, 1, 1, 0], 0.5) == [1, 2, 3]
    assert merge_views([], [], 0.5) == []
