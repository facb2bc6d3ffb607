"""Thresholding and labelling, with the default ranking strategy."""

import numpy as np
import pytest
from hypothesis import given, strategies as st
from support.postprocessing import LEFT, RIGHT, SPEC, make_query, postprocess_queries

from kindof import Detection
from kindof.inference import build_postprocessor
from kindof.portable.box_ops import box_iou
from kindof.portable.outputs import GraphOutputs
from kindof.portable.postprocess_config import PostprocessConfig
from kindof.portable.ranking import RuleRanking


def test_known_box_is_converted_to_pixels():
    expected = Detection((20, 20, 80, 80), 0.9, "dog", True, ("living thing", "animal", "dog"))
    assert postprocess_queries(make_query(dog=0.8)) == (expected,)


@pytest.mark.parametrize(
    ("node_scores", "default_label", "top_label"),
    [
        ({"dog": 0.2, "living": 0.9, "animal": 0.8}, "animal", "animal"),
        ({"vehicle": 0.9, "land": 0.2}, "vehicle", "land vehicle"),
        ({"living": 0.1, "vehicle": 0.2}, "object", "land vehicle"),
    ],
)
def test_unknown_gets_deepest_group_above_threshold(node_scores, default_label, top_label):
    query = make_query(**node_scores)
    (detection,) = postprocess_queries(query)
    assert (detection.label, detection.known) == (default_label, False)
    assert detection.score == pytest.approx(query.unknown, abs=0.03)
    assert postprocess_queries(query, threshold=0)[0].label == top_label


@pytest.mark.parametrize(("unknown_score", "is_known"), [(0.1, True), (0.9, False)])
def test_high_objectness_requires_higher_class_score(unknown_score, is_known):
    (detection,) = postprocess_queries(make_query(dog=0.4, unknown=unknown_score), threshold=0)
    assert detection.known == is_known


@pytest.mark.parametrize(("group_score", "expected_count"), [(0.1, 0), (0.9, 1)])
def test_frame_filling_box_requires_high_group_score(group_score, expected_count):
    assert len(postprocess_queries(make_query((0, 0, 1, 0.9), living=group_score))) == expected_count


@pytest.mark.parametrize(("threshold", "expected"), [(None, [True]), (0.45, [True, False]), (0.56, [])])
def test_explicit_threshold_replaces_both_model_thresholds(threshold, expected):
    queries = make_query(known=0.55, dog=0.8), make_query(RIGHT, unknown=0.45, living=1)
    assert [detection.known for detection in postprocess_queries(*queries, threshold=threshold)] == expected


def test_low_confidence_class_falls_back_to_its_group():
    ambiguous = make_query(known=0.3, dog=0.55, living=0.9, animal=0.9)
    unambiguous = make_query(known=0.3, dog=0.8, living=0.9, animal=0.9)
    (detection,) = postprocess_queries(ambiguous)
    assert (detection.label, detection.known, detection.score) == ("animal", False, 0.8)
    assert postprocess_queries(ambiguous, threshold=0)[0].label == "dog"
    assert postprocess_queries(unambiguous) == ()


def test_identical_boxes_are_suppressed_across_classes():
    detections = postprocess_queries(make_query(dog=0.8), make_query(known=0.7, car=0.8), make_query())
    assert [detection.label for detection in detections] == ["dog"]


@pytest.mark.parametrize("scores", [{"unknown": 0.6}, {"known": 0.6, "dog": 0.8}])
def test_secondary_box_is_ranked_but_not_displayed(scores):
    queries = make_query(unknown=0.95, living=1), make_query((0.1, 0.2, 0.4, 0.56), **scores)  # IoU 0.6
    counts = [len(postprocess_queries(*queries, threshold=threshold)) for threshold in (None, 0.3, 0)]
    assert counts == [1, 1, 2]


def test_box_enclosing_other_detections_is_penalized_by_the_stored_setting():
    enclosing = make_query((0.05, 0.1, 0.95, 0.9), living=1)
    queries = make_query(LEFT, dog=0.8), make_query(RIGHT, dog=0.8), enclosing
    score_alone = postprocess_queries(enclosing, threshold=0)[0].score
    assert postprocess_queries(*queries, threshold=0)[-1].score < score_alone
    config = PostprocessConfig(ranking=RuleRanking(enclosing_box_penalty=0))
    spec = SPEC.model_copy(update={"postprocess": config})
    assert postprocess_queries(*queries, threshold=0, spec=spec)[-1].score > 0.9 * score_alone


def test_box_enclosing_two_known_objects_suppresses_neither():
    dogs = make_query((0.1, 0.2, 0.5, 0.8), dog=0.8), make_query((0.3, 0.2, 0.7, 0.8), known=0.58, dog=0.8)
    detections = postprocess_queries(*dogs, make_query((0.12, 0.2, 0.68, 0.8), unknown=0.6))
    assert [detection.score for detection in detections] == [0.9, 0.58]


def test_small_unknown_requires_higher_score():
    small_box = (0.6, 0.5, 0.65, 0.55)
    cases = [(RIGHT, 0.6), (small_box, 0.6), (small_box, 1)]
    assert [len(postprocess_queries(make_query(box, unknown=score))) for box, score in cases] == [1, 0, 1]


def test_unknown_is_penalized_in_image_without_confident_detection():
    unknown = make_query(RIGHT, unknown=0.2)
    score_alone = postprocess_queries(unknown, threshold=0)[-1].score
    assert score_alone < postprocess_queries(make_query(dog=0.8), unknown, threshold=0)[-1].score == 0.2


def test_contained_unknown_ranks_below_isolated_unknown():
    queries = make_query(dog=0.8), make_query((0.15, 0.25, 0.25, 0.4)), make_query(RIGHT)
    _, isolated, contained = postprocess_queries(*queries, threshold=0)
    assert (isolated.box[0], contained.box[0]) == (120, 30)
    assert contained.score < isolated.score == pytest.approx(0.8, abs=0.03)


@given(st.integers(0, 10**6))
def test_default_detections_are_subset_of_top_boxes(seed):
    rng = np.random.default_rng(seed)
    outputs = GraphOutputs(
        boxes=np.sort(rng.random((300, 2, 2)), axis=1).reshape(300, 4),
        nodes=rng.random((300, 6)) ** 4,
        known=rng.random(300),
        unknown=rng.random(300),
        senses=np.empty((300, 0)),
        semantics=np.empty((300, 0)),
        embeddings=np.empty((300, 0)),
    ).map_arrays(np.float32)
    postprocessor = build_postprocessor(SPEC)
    ranking = SPEC.postprocess.ranking
    top = postprocessor(outputs, 200, 100, 0)
    assert len(top) == ranking.max_detections
    scores = [detection.score for detection in top]
    assert scores == sorted(scores, reverse=True)
    boxes = [detection.box for detection in top]
    assert np.triu(box_iou(np.array(boxes), np.array(boxes)), 1).max() < ranking.same_box_iou + 0.01
    assert {detection.box for detection in postprocessor(outputs, 200, 100)} <= set(boxes)
