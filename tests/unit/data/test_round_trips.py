"""Any class names and boxes survive writing and reading."""

import json
from xml.sax.saxutils import escape

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st
from support.samples import write_files
from support.strategies import BOXES, CLASS_NAMES, HEIGHT, WIDTH

from kindof import Detection, Detections
from kindof.data import DataSource, read_predictions
from kindof.taxonomy import index_names, normalize_name

# The full-image box keeps a tiny box from being read as normalized coordinates.
OBJECTS = st.lists(st.tuples(CLASS_NAMES, BOXES), min_size=1, max_size=4).map(
    lambda objects: [*objects, ("full image", (0, 0, WIDTH, HEIGHT))]
)


def make_detections(objects):
    return Detections("a.png", WIDTH, HEIGHT, tuple(Detection(box, 0.5, name, True) for name, box in objects))


def make_coco_files(objects, classes):
    class_ids = {name: 3 * index for index, name in enumerate(classes)}
    annotations = make_detections(objects).to_coco(1, class_ids=class_ids)
    categories = [{"id": class_id, "name": name} for name, class_id in class_ids.items()]
    images = [{"id": 1, "file_name": "a.png"}]
    return {"a.json": {"images": images, "annotations": annotations, "categories": categories}}


def make_yolo_files(objects, classes):
    return {"classes.txt": "\r\n".join(classes), "a.txt": make_detections(objects).to_yolo(classes=classes)}


def make_voc_files(objects, _):
    corners = "<xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax>"
    tags = (f"<name>{escape(name)}</name><bndbox>{corners.format(*box)}</bndbox>" for name, box in objects)
    return {"a.xml": f"<annotation><object>{'</object><object>'.join(tags)}</object></annotation>"}


@settings(max_examples=30)
@given(OBJECTS)
def test_every_annotation_format_round_trips(tmp_path_factory, objects):
    classes = list(index_names(name for name, _ in objects).values())
    for make_files in (make_coco_files, make_yolo_files, make_voc_files):
        files = make_files(objects, classes) | {"a.png": (WIDTH, HEIGHT)}
        (sample,) = DataSource(write_files(tmp_path_factory.mktemp("data"), files)).read_split("all").samples
        assert list(map(normalize_name, sample.labels)) == [normalize_name(name) for name, _ in objects]
        assert sample.boxes == pytest.approx(np.array([box for _, box in objects]), abs=1e-3)


@settings(max_examples=30)
@given(OBJECTS)
def test_predictions_round_trip(tmp_path_factory, objects):
    detections = make_detections(objects)
    line = json.dumps(detections.to_dict(), ensure_ascii=False)
    root = write_files(tmp_path_factory.getbasetemp(), {"p.jsonl": line})
    assert read_predictions(root / "p.jsonl") == [detections]
