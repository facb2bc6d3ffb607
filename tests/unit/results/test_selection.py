"""`Detections` as an indexable result, and as a list."""

import pickle
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from kindof import Detection, Detections, KindofError

DOG = Detection((1, 2, 30, 40), 0.9, "dog", True, ("animal", "dog"))
ANIMAL = Detection((5, 6, 20, 30), 0.6, "animal", False, ("animal",))
TABLE = Detection((40, 2, 60, 20), 0.3, "dining table", True, ("furniture", "dining table"))
DETECTIONS = Detections(
    None,
    64,
    48,
    (DOG, ANIMAL, TABLE),
    Image.new("RGB", (64, 48)),
    {"dog": 18, "dining table": 67},
    group_names=("animal", "furniture"),
)


@pytest.mark.parametrize(
    ("index", "expected"),
    [
        (DETECTIONS.scores > 0.5, [DOG, ANIMAL]),
        (DETECTIONS.labels == "dog", [DOG]),
        (slice(1, None), [ANIMAL, TABLE]),
        (np.argsort(DETECTIONS.scores), [TABLE, ANIMAL, DOG]),
        ([-1, 0], [TABLE, DOG]),
        ([], []),
    ],
)
def test_index_selects_detections_of_the_same_image(index, expected):
    assert DETECTIONS[index] == replace(DETECTIONS, detections=tuple(expected))
    assert DETECTIONS[index].draw().size == (64, 48)
    assert DETECTIONS[index].xyxy.shape == (len(expected), 4)


def test_integer_selects_one_detection_and_mask_must_match_length():
    assert DETECTIONS[DETECTIONS.scores.argmin()] is DETECTIONS[-1] is TABLE
    with pytest.raises(IndexError):
        DETECTIONS[[True, False]]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"classes": ["animal"]}, [DOG, ANIMAL]),
        ({"classes": "Dining_Table,dog"}, [DOG, TABLE]),
        ({"classes": ["animal"], "min_score": 0.9}, [DOG]),
        ({"classes": []}, []),
    ],
)
def test_filter_matches_classes_groups_and_scores(options, expected):
    assert DETECTIONS.filter(**options) == expected


def test_filter_rejects_misspelled_class():
    with pytest.raises(KindofError, match=r"no class 'dgo'.*dog"):
        DETECTIONS.known.filter(classes=["dgo"])


def test_known_and_unknown_keep_the_type_and_work_as_lists():
    known = DETECTIONS.known
    assert type(known) is type(DETECTIONS.unknown) is Detections
    assert known + DETECTIONS.unknown == [DOG, TABLE, ANIMAL]
    assert [ANIMAL] + known == [ANIMAL, DOG, TABLE]  # noqa: RUF005 (tests `__radd__`)
    assert not known.unknown and known.unknown.known == []
    known.append(ANIMAL)
    known.sort(key=lambda detection: detection.score)
    assert known.pop() is DOG
    assert known == [TABLE, ANIMAL]
    assert DETECTIONS == [DOG, ANIMAL, TABLE]


def test_external_detections_keep_their_ids_when_reordered():
    reordered = pickle.loads(pickle.dumps(replace(DETECTIONS, given_ids=(7,))[::-1]))
    assert reordered.given == [DOG]
    assert reordered.added == [TABLE, ANIMAL]
    assert reordered.to_supervision().class_id.tolist() == [100_001, 100_002, 7]
    assert reordered.unknown.given == []


def test_yolo_ids_come_from_the_data_yaml_or_else_from_positions():
    from_yolo = replace(DETECTIONS, yolo_ids={"cat": 0, "dining table": 1, "dog": 2})
    texts = DETECTIONS.to_yolo(), from_yolo.known.to_yolo(), from_yolo.to_yolo(classes=["dog", "diningtable"])
    assert [[row[0] for row in text.splitlines()] for text in texts] == [["0", "1"], ["2", "1"], ["0", "1"]]
