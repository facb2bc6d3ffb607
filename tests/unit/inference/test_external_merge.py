"""`predict(image, known=...)`: merging with an external detector's boxes."""

import json

import numpy as np
import pytest
import supervision as sv
from PIL import Image
from support.postprocessing import LEFT, RIGHT, SPEC, make_outputs, make_query

from kindof import Detector, KindofError
from kindof.inference import ImageOutputs, build_postprocessor
from kindof.results import ADDED_IDS

IMAGE = Image.new("RGB", (200, 100), "white")
DOG_BOX = [21.123456789, 19, 83, 80]
DISJOINT_BOX = [-3, 85, 30, 104]


class StubDetector(Detector):
    """Always detects a dog on the left and an unknown vehicle on the right."""

    def __init__(self):
        self.spec = SPEC
        self.taxonomy = SPEC.taxonomy
        self.postprocessor = build_postprocessor(SPEC)

    def run_model(self, source):
        outputs = make_outputs(make_query(LEFT, dog=0.8), make_query(RIGHT, vehicle=0.9))
        return ImageOutputs(source, 200, 100, outputs)


def make_external(*rows, **fields):
    return sv.Detections(np.array(rows, dtype=float), **{key: np.array(v) for key, v in fields.items()})


def make_named_external():
    external = make_external(DISJOINT_BOX, DOG_BOX, confidence=[0.01, 0.7654321], class_id=[0, 5])
    external.data["class_name"] = np.array(["pallet", "Car"])
    return external


def test_external_boxes_come_first_and_unchanged():
    detections = StubDetector().predict(IMAGE, known=make_named_external(), threshold=0.5)
    assert [(list(d.box), d.score, d.label, d.known) for d in detections] == [
        (DISJOINT_BOX, 0.01, "pallet", True),
        (DOG_BOX, 0.7654321, "Car", True),
        ([120, 20, 180, 80], 0.8, "vehicle", False),
    ]
    assert (detections.given, detections.added) == (list(detections)[:2], [detections[2]])
    assert json.loads(json.dumps(detections.to_dict()))["detections"][0]["box"] == DISJOINT_BOX
    assert detections.draw().size == IMAGE.size


@pytest.mark.parametrize(
    ("box", "added"),
    [
        ([20, 20, 80, 51], ["vehicle"]),
        ([20, 20, 80, 49], ["dog", "vehicle"]),
        ([120, 20, 180, 80], ["dog"]),
        ([0, 0, 200, 100], ["dog", "vehicle"]),  # containment alone is not a match
    ],
)
def test_detection_is_added_unless_it_overlaps_an_external_box(box, added):
    assert [d.label for d in StubDetector().predict(IMAGE, known=make_external(box)).added] == added


@pytest.mark.parametrize(("fields", "label"), [({"class_id": [7]}, "7"), ({}, "object")])
def test_names_ids_and_scores_are_optional(fields, label):
    detections = StubDetector().predict(IMAGE, known=make_external(DISJOINT_BOX, **fields))
    assert (detections[0].label, detections[0].score, len(detections.to_supervision())) == (label, 1, 3)


def test_supervision_keeps_external_ids_and_offsets_added_ids():
    external = make_named_external()[:1]
    merged = StubDetector().predict(IMAGE, known=external).to_supervision()
    assert merged.class_id.tolist() == [0, ADDED_IDS, ADDED_IDS + 2]
    assert merged.data["class_name"].tolist() == ["pallet", "dog", "unknown vehicle"]
    assert merged.data["added"].tolist() == [False, True, True]
    assert (merged.xyxy[0].tolist(), merged.confidence[0]) == (DISJOINT_BOX, 0.01)
    empty = StubDetector().predict(IMAGE, known=sv.Detections.empty()).to_supervision()
    assert empty.class_id.tolist() == [ADDED_IDS, ADDED_IDS + 2]
    assert sv.BoxAnnotator().annotate(np.zeros((100, 200, 3), np.uint8), merged).any()


def test_external_classes_convert_by_name():
    detections = StubDetector().predict(IMAGE, known=make_named_external())
    with pytest.raises(KindofError, match="no id for pallet; pass class_ids="):
        detections.to_coco(1)
    assert [row["category_id"] for row in detections.to_coco(1, class_ids={"pallet": 9, "car": 4})] == [9, 4]
    assert detections.to_yolo(classes=["car", "pallet"]).startswith(
        "1 0.075000 0.925000 0.150000 0.150000\n0 "
    )


def test_image_list_takes_list_of_external_detections():
    first, second = StubDetector().predict(
        iter([IMAGE] * 2), known=iter([make_named_external(), sv.Detections.empty()])
    )
    assert [d.label for d in first] == ["pallet", "Car", "vehicle"]
    assert second == StubDetector().predict(IMAGE)


@pytest.mark.parametrize(
    ("images", "known", "message"),
    [
        (IMAGE, [make_named_external()], "one supervision.Detections per image, not a list"),
        (IMAGE, np.zeros((1, 4)), "not a ndarray"),
        ([IMAGE] * 2, make_named_external(), "a list of 2 supervision.Detections"),
        ([IMAGE] * 2, [make_named_external()], "a list of 2 supervision.Detections"),
        ([IMAGE] * 2, [make_named_external(), None], r"with empty\(\)"),
        (IMAGE, make_external([50, 50, 20, 20]), "left, top, right, bottom"),
        (IMAGE, make_external(LEFT), "look like fractions"),
    ],
)
def test_invalid_external_detections_are_rejected(images, known, message):
    with pytest.raises(KindofError, match=message):
        StubDetector().predict(images, known=known)
