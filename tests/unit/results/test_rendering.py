"""Drawing, plotting and converting post-processed detections."""

import pytest
from anyascii import anyascii
from PIL import Image, ImageColor
from support.postprocessing import RIGHT, SPEC, make_query, postprocess_queries

from kindof import Detection, Detections, plot_profiles
from kindof.portable.detection import Level
from kindof.results.drawing import UNKNOWN_COLOR, select_font

WHITE = (255, 255, 255)


def make_detections(*detections):
    return Detections(None, 200, 100, detections, Image.new("RGB", (200, 100), WHITE), SPEC.class_ids)


@pytest.fixture
def car_and_unknown():
    return make_detections(*postprocess_queries(make_query(car=0.8), make_query(RIGHT)))


def test_detections_convert_to_coco_and_supervision(car_and_unknown):
    expected = {"image_id": 7, "category_id": 3, "bbox": [20, 20, 60, 60], "score": 0.9}
    assert car_and_unknown.to_coco(7) == [expected]
    converted = car_and_unknown.to_supervision()
    assert converted.xyxy.tolist() == [[20, 20, 80, 80], [120, 20, 180, 80]]
    assert converted.class_id.tolist() == [1, 2]
    assert converted.data["class_name"].tolist() == ["car", "unknown object"]
    assert len(make_detections().to_supervision()) == 0


def test_known_boxes_are_solid_and_unknown_boxes_dashed(car_and_unknown):
    image = car_and_unknown.draw()
    unknown_color = ImageColor.getrgb(UNKNOWN_COLOR)
    known_edge, unknown_edge = ({image.getpixel((x, y)) for y in range(30, 70)} for x in (20, 120))
    assert len(known_edge - {unknown_color, WHITE}) == len(known_edge) == 1
    assert unknown_edge == {unknown_color, WHITE}
    assert car_and_unknown.source.getcolors() == [(200 * 100, WHITE)]


@pytest.mark.parametrize("labels", [("кот", "пёс"), ("猫", "犬"), ("é", "ü")])
def test_non_ascii_labels_render_distinctly(labels):
    first, second = (
        make_detections(Detection((20, 20, 80, 80), 0.9, label, False)).draw() for label in labels
    )
    assert first.tobytes() != second.tobytes()


@pytest.mark.parametrize(
    "label", ["caf\xe9", "\u043a\u043e\u0442", "\u732b", "\u0e41\u0e21\u0e27", "two\nlines"]
)
def test_selected_font_has_every_glyph(label):
    text, font = select_font(label, 20)
    assert text in (" ".join(label.split()), anyascii(label))
    assert bytes(font.getmask("\U0010ffff")) not in [bytes(font.getmask(letter)) for letter in text]


@pytest.mark.parametrize("label", ["$\\frac{$", "猫", "x" * 500], ids=["mathtext", "cjk", "long"])
def test_profile_plot_accepts_any_label(label):
    detection = Detection((0, 0, 1, 1), 0.5, label, True, (label,), (Level(label, 0.9),))
    assert plot_profiles([detection]).tobytes() != plot_profiles([]).tobytes()
