"""`crops`, with an encoder that sees a zebra in a white crop and a helmet in any other."""

import numpy as np
import pytest
from PIL import Image
from support.postprocessing import LEFT, RIGHT, make_outputs
from support.semantics import SEMANTIC_SPEC, FixedDetector, make_semantics, make_unknown

from kindof import Detector, KindofError
from kindof.inference.batch import compute_settings_key
from kindof.inference.crop_semantics import replace_semantics
from kindof.semantics import siglip

ZEBRA, HELMET, APPLE = make_semantics(zebra=1), make_semantics(helmet=1), make_semantics(apple=1)


class CropDetector(FixedDetector):
    run_model = Detector.run_model

    def __init__(self, crop_count, *queries):
        super().__init__(example_queries=queries)
        self.crops = crop_count


@pytest.fixture
def crop_sizes(monkeypatch):
    sizes = []

    def embed_images(crops, purpose):
        sizes.extend(crop.size for crop in crops)
        return [ZEBRA if np.mean(crop) > 200 else HELMET for crop in crops]

    monkeypatch.setattr(siglip, "embed_images", embed_images)
    return sizes


def make_image(width=200):
    """Return an image whose left half is white."""
    image = Image.new("RGB", (width, width // 2))
    image.paste("white", (0, 0, width // 2, width // 2))
    return image


@pytest.mark.parametrize(
    ("crop_count", "expected", "expected_count"),
    [
        (1, [ZEBRA, ZEBRA, APPLE, APPLE], 1),
        (2, [ZEBRA, ZEBRA, HELMET, APPLE], 2),
        (9, [ZEBRA, ZEBRA, HELMET, APPLE], 2),
    ],
)
def test_best_boxes_share_a_crop_with_their_duplicates_and_weak_ones_get_none(
    crop_sizes, crop_count, expected, expected_count
):
    queries = [(np.add(LEFT, 0.01), 0.8), (LEFT, 0.9), (RIGHT, 0.5), ((0.45, 0, 0.55, 0.2), 0.01)]
    outputs = make_outputs(*(make_unknown(tuple(box), score, apple=1) for box, score in queries))
    replaced = replace_semantics(make_image(), outputs, crop_count, SEMANTIC_SPEC.postprocess)
    np.testing.assert_allclose(replaced.semantics, expected, atol=1e-6)
    np.testing.assert_allclose(outputs.semantics, [APPLE] * 4, atol=1e-6)
    assert len(crop_sizes) == expected_count


@pytest.mark.parametrize(("crop_count", "expected"), [(0, ["apple", "apple"]), (2, ["zebra", "helmet"])])
def test_prompts_follow_the_crops(crop_sizes, crop_count, expected):
    detector = CropDetector(crop_count, make_unknown(LEFT, 0.9, apple=1), make_unknown(RIGHT, apple=1))
    assert detector.predict(make_image(), text="zebra,helmet,apple").labels.tolist() == expected


def test_crops_of_a_large_jpeg_have_its_full_resolution(crop_sizes, tmp_path):
    make_image(4000).save(tmp_path / "large.jpg")
    CropDetector(1, make_unknown(LEFT, apple=1)).predict(tmp_path / "large.jpg")
    assert crop_sizes == [pytest.approx((1380, 1380), abs=2)]  # the box's 1,200 pixels and a margin of 15%


def test_output_is_not_resumed_with_another_crop_count():
    assert len({compute_settings_key(CropDetector(crop_count)) for crop_count in (0, 1, 2)}) == 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"crops": -1}, "from 0 to 100, not -1"),
        ({"crops": 101}, "from 0 to 100, not 101"),
        ({"crops": 5, "namer": False}, "this model has none"),
    ],
)
def test_invalid_crops_are_refused_on_loading(options, message):
    with pytest.raises(KindofError, match=message):
        Detector.load("voc", **options)
