"""The post-processing of the transformer network."""

import numpy as np
import pytest
from support.postprocessing import LEFT, RIGHT, SPEC, make_query, postprocess_queries
from support.transformer import make_transformer_spec

from kindof.config import Thresholds

JOINT_SPEC = SPEC.model_copy(
    update={
        "postprocess": make_transformer_spec().postprocess,
        "thresholds": Thresholds(known=0.4, unknown=0.4, group=0.5),
    }
)


def predict(*queries, threshold=None, spec=JOINT_SPEC):
    return postprocess_queries(*queries, threshold=threshold, spec=spec)


def test_object_is_displayed_once_with_its_best_label():
    dog = make_query(LEFT, known=0.9, unknown=0.5, dog=0.8, car=0.7)
    animal = make_query(RIGHT, known=0.45, unknown=0.7, dog=0.3, living=0.9, animal=0.9)
    detections = predict(dog, animal)
    assert [(d.label, d.known, d.score) for d in detections] == [("dog", True, 0.9), ("animal", False, 0.7)]
    assert {d.label for d in predict(dog, threshold=0) if d.known} == {"dog", "car"}


def test_second_box_with_the_same_label_is_removed():
    shifted = (0.11, 0.2, 0.41, 0.8)
    queries = make_query(LEFT, 0.9, 0, dog=0.9), make_query(shifted, 0.8, 0, dog=0.9)
    assert [d.score for d in predict(*queries, threshold=0)] == [0.9]


@pytest.mark.parametrize(("known", "expected"), [(0.05, [False, True]), (0.03, [False])])
def test_class_under_a_twentieth_of_the_best_score_is_no_candidate(known, expected):
    detections = predict(make_query(LEFT, known, unknown=0.8, dog=0.1), threshold=0)
    assert [detection.known for detection in detections] == expected


def test_dismissed_and_empty_boxes_are_omitted():
    spec = JOINT_SPEC.model_copy(update={"dismisses": True})
    dismissed, kept = make_query(LEFT, 0.1, 0.9, dog=0.1), make_query(RIGHT, 0.1, 0.8, dog=0.1)
    queries = [query._replace(nodes=[*query.nodes, score]) for query, score in ((dismissed, 0.9), (kept, 0))]
    assert [d.score for d in predict(*queries, spec=spec)] == [0.8]
    assert predict(make_query((0.5, 0.5, 0.5, 0.9), dog=1), threshold=0) == ()


@pytest.mark.parametrize("seed", range(5))
def test_every_threshold_cuts_the_same_list(seed):
    random = np.random.default_rng(seed)
    corners = random.uniform(0, 0.6, (200, 2))
    boxes = np.hstack([corners, corners + random.uniform(0.02, 0.4, (200, 2))])
    scores = random.uniform(size=(200, 4)) ** 6
    queries = [
        make_query(box, *row[:2], dog=row[2], car=row[3]) for box, row in zip(boxes, scores, strict=True)
    ]
    ranked = [(d.box, d.score, d.known, d.known and d.label) for d in predict(*queries, threshold=0)]
    assert len(ranked) == 100
    for threshold in (None, 0.1, 0.39, 0.41, 0.8):
        actual = [
            (d.box, d.score, d.known, d.known and d.label) for d in predict(*queries, threshold=threshold)
        ]
        assert actual == [row for row in ranked if row[1] >= (threshold or 0.4)]
