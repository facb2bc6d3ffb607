"""Class colors, caption positions and drawing options."""

from itertools import combinations

import numpy as np
import pytest
from PIL import Image

from kindof import Detection, Detections, KindofError
from kindof.results.caption_layout import CaptionLayout
from kindof.results.drawing import assign_colors

CLASSES = [f"class {index}" for index in range(80)]


def compute_intersection(first, second):
    return np.prod((np.minimum(first[2:], second[2:]) - np.maximum(first[:2], second[:2])).clip(min=0))


@pytest.mark.parametrize("labels", [CLASSES[::16], CLASSES, ["other", *CLASSES[:3]]])
def test_classes_in_one_image_have_distinct_colors(labels):
    assert len(set(assign_colors(labels, CLASSES).values())) == len(labels)


def test_class_keeps_its_color_across_images():
    assert assign_colors(CLASSES[3:4], CLASSES).items() <= assign_colors(CLASSES[:9], CLASSES).items()


def test_captions_cover_neither_each_other_nor_small_objects():
    boxes = [(x, y, x + 12, y + 12) for x in (100, 120, 140) for y in (100, 116)]
    layout = CaptionLayout(boxes, (300, 200))
    captions = [layout.add_caption(box, (70, 17)) for box in boxes]
    assert None not in captions
    assert not any(compute_intersection(*pair) for pair in combinations(captions, 2))
    assert not any(compute_intersection(caption, box) for caption in captions for box in boxes)


def test_options_set_line_width_and_caption_content():
    detection = Detection((20, 40, 120, 90), 0.9, "dog", True)
    detections = Detections(None, 200, 100, (detection,), Image.new("RGB", (200, 100)))

    def count_caption_pixels(**options):
        return np.array(detections.draw(**options))[:40].any(axis=2).sum()

    assert count_caption_pixels(labels=False, scores=False) == 0
    assert 0 < count_caption_pixels(labels=False) < count_caption_pixels()
    assert 0 < count_caption_pixels(scores=False) < count_caption_pixels()
    assert np.array(detections.draw(line_width=5))[60].any(axis=1).sum() == 10
    with pytest.raises(KindofError, match="line width"):
        detections.draw(line_width=0)
