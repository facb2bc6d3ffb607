import numpy as np
import pytest

from kindof.auditing.checks import Annotations, Evidence, find_candidates

CLASSES = ["person", "chair", "dog"]
BOX = (10, 10, 50, 90)
SHIFTED = (22, 34, 62, 114)  # IoU 0.32 with BOX
FAR = (200, 10, 240, 90)


def list_candidates(labels, queries, crowd=(), miss_rate=0.01):
    """Return (kind, label, annotation, box) of the candidates over 0.5, for (class, box[, score]) tuples."""
    annotations = Annotations(
        np.array([box for _, box in labels], float).reshape(-1, 4),
        np.array([CLASSES.index(name) for name, _ in labels], np.intp),
        np.isin(np.arange(len(labels)), crowd),
    )
    scores = np.zeros((len(queries), len(CLASSES)))
    for row, (name, _, score) in enumerate(queries):
        scores[row, CLASSES.index(name)] = score
    evidence = Evidence(np.array([q[1] for q in queries], float).reshape(-1, 4), scores, scores.max(axis=1))
    candidates = find_candidates(annotations, evidence, np.full(len(labels), miss_rate))
    return [
        (item.kind, CLASSES[item.class_index], item.annotation, tuple(item.box.round()))
        for item in candidates
        if item.score > 0.5
    ]


@pytest.mark.parametrize(
    ("labels", "queries", "expected"),
    [
        ([], [], []),
        ([("dog", BOX)], [("dog", BOX, 0.95)], []),
        ([], [("dog", BOX, 0.95)], [("missing", "dog", None, BOX)]),
        ([], [("dog", BOX, 0.5)], []),
        ([("chair", BOX)], [("dog", BOX, 0.95)], [("wrong_class", "dog", 0, BOX)]),
        ([("dog", SHIFTED)], [("dog", BOX, 0.95)], [("bad_box", "dog", 0, BOX)]),
        ([("dog", BOX), ("dog", BOX)], [("dog", BOX, 0.95)], [("duplicate", "dog", 1, BOX)]),
        ([("dog", FAR), ("dog", BOX)], [("dog", BOX, 0.95)], [("spurious", "dog", 0, FAR)]),
        ([("dog", BOX), ("dog", SHIFTED)], [("dog", BOX, 0.95), ("dog", SHIFTED, 0.9)], []),
        ([("dog", (0, 0, 200, 200))], [("dog", (0, 0, 200, 200), 0.9), ("dog", BOX, 0.95)], []),
    ],
    ids=[
        "empty",
        "correct",
        "missing",
        "weak",
        "wrong_class",
        "bad_box",
        "duplicate",
        "spurious",
        "neighbors",
        "part",
    ],
)
def test_each_error_gives_exactly_one_candidate(labels, queries, expected):
    assert list_candidates(labels, queries) == expected


def test_person_on_labelled_chair_is_missing_and_chair_keeps_its_class():
    chair = (10, 40, 50, 90)  # IoU 0.63 with BOX
    queries = [("chair", chair, 0.8), ("person", BOX, 0.95)]
    assert list_candidates([("chair", chair)], queries) == [("missing", "person", None, BOX)]


def test_undetected_chair_under_labelled_person_keeps_its_class():
    labels = [("chair", (10, 20, 50, 90)), ("person", BOX)]
    assert list_candidates(labels, [("person", BOX, 0.95), ("chair", BOX, 0.02)]) == []


def test_crowd_hides_only_objects_of_its_class_and_is_never_a_finding():
    queries = [("person", BOX, 0.99), ("dog", FAR, 0.95)]
    assert list_candidates([("person", (0, 0, 300, 100))], queries, [0]) == [("missing", "dog", None, FAR)]


def test_undetected_annotation_is_not_spurious_if_the_model_often_misses_its_kind():
    assert list_candidates([("dog", BOX)], [], miss_rate=0.5) == []
