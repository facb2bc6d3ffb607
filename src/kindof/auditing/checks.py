"""Compares one image's labels with its queries, and scores each possible error from 0 to 1.

An annotation's *support* is the top score of its class among the queries on its box. A correction's score is
its own evidence, relative to that support. Shapes: N annotations, Q queries, D detections and C classes.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy.special import expit

from kindof.auditing.findings import Kind
from kindof.portable.box_ops import (
    Floats,
    Indices,
    Mask,
    box_area,
    box_intersection,
    box_iou,
    non_max_suppression,
)

MIN_SCORE = 0.1  # of a finding
SAME_OBJECT_IOU = 0.5
_TIGHT_IOU = 0.6  # at which a query gives an annotation half its score as support
_DISPLACED_IOU = 0.2  # below which a detection is another object than an annotation's
_SAME_BOX_IOU = 0.7  # above which queries vote on one box
_DUPLICATE_IOU = 0.85
_IOU_SOFTNESS = 0.1  # the scale of the sigmoid that replaces each IoU threshold
_WEAK_SCORE = 0.1  # the support of a correct annotation that the model barely detects
_MIN_CLASS_SUPPORT = 0.003  # lower scores do not tell two classes apart
_CLASS_ODDS = 10  # the prior odds for an annotation's class, against the model's
_MISSING_ODDS = 4  # the prior odds that an unlabelled detection is the model's error
_PART_PENALTY = 0.7  # for a detection inside an annotation of its class
_SPURIOUS_RATE = 0.05  # the prior probability that an annotation has no object


class Annotations(NamedTuple):
    boxes: Floats  # [N, 4] xyxy pixels
    classes: Indices  # [N]
    crowd: Mask  # [N]


class Evidence(NamedTuple):
    boxes: Floats  # [Q, 4] xyxy pixels
    scores: Floats  # [Q, C] probability that the box is correct with each class
    objectness: Floats  # [Q] probability that the box is an object


class Candidate(NamedTuple):
    """A finding, with the corrected box and class."""

    kind: Kind
    score: float
    box: Floats
    class_index: int
    annotation: int | None = None


def compute_containment(inner: Floats, outer: Floats) -> Floats:
    """Return the [N, M] fraction of each of `inner` [N, 4] that lies inside each of `outer` [M, 4]."""
    return box_intersection(inner, outer) / box_area(inner)[:, None].clip(min=1e-12)


def compute_support(annotations: Annotations, evidence: Evidence) -> Floats:
    """Return the [N] support of `annotations`."""
    matches = _soften_threshold(box_iou(annotations.boxes, evidence.boxes), _TIGHT_IOU)
    return (matches * evidence.scores[:, annotations.classes].T).max(axis=1, initial=0)


def compute_emptiness(annotations: Annotations, evidence: Evidence) -> Floats:
    """Return [N] values that are 1 where the model detects nothing near an annotation, and fall to 0."""
    matches = _soften_threshold(box_iou(annotations.boxes, evidence.boxes), SAME_OBJECT_IOU)
    objectness = np.maximum(evidence.objectness, evidence.scores[:, annotations.classes].T)
    return np.exp(-(matches * objectness).max(axis=1, initial=0) / _WEAK_SCORE)


def find_candidates(annotations: Annotations, evidence: Evidence, miss_rates: Floats) -> list[Candidate]:
    """Return the missing objects, and each annotation's likeliest error, with scores of `MIN_SCORE` or more.

    `miss_rates` [N] is the mean emptiness of the data set's annotations of each one's class and size.
    """
    detections = select_detections(evidence)
    support = compute_support(annotations, evidence)
    is_same_class = annotations.classes[:, None] == detections.classes
    ious = box_iou(annotations.boxes, detections.boxes) * ~annotations.crowd[:, None]
    matches = _soften_threshold(ious, SAME_OBJECT_IOU) * (ious > 0)
    unlabelled_scores = detections.scores * (1 - (matches * is_same_class).max(axis=0, initial=0))

    # [N, D] evidence that an annotation was meant for a detection that no annotation matches.
    box_evidence = is_same_class * unlabelled_scores * (ious > _DISPLACED_IOU)
    box_evidence *= _compute_size_similarity(annotations.boxes, detections.boxes) ** 2
    box_scores = box_evidence / (box_evidence + support[:, None] + _WEAK_SCORE)
    class_evidence, other_classes = _find_other_classes(annotations, evidence)
    class_scores = class_evidence / (class_evidence + _CLASS_ODDS * (support + _MIN_CLASS_SUPPORT))
    spurious_scores = (
        compute_emptiness(annotations, evidence) * _SPURIOUS_RATE / (_SPURIOUS_RATE + miss_rates)
    )

    candidates = list(_find_duplicates(annotations, support))
    for row, (box, class_index) in enumerate(zip(annotations.boxes, annotations.classes, strict=True)):
        candidates.append(Candidate("wrong_class", class_scores[row], box, other_classes[row], row))
        candidates.append(Candidate("spurious", spurious_scores[row], box, class_index, row))
    for column, row in enumerate(box_scores.argmax(axis=0) if len(box_scores) else ()):
        box, class_index = detections.boxes[column], detections.classes[column]
        candidates.append(Candidate("bad_box", box_scores[row, column], box, class_index, int(row)))
    likeliest = {item.annotation: item for item in sorted(candidates, key=lambda item: item.score)}
    candidates = [item for row, item in likeliest.items() if not annotations.crowd[row]]

    # A detection is not missing if it is a part, in a crowd, or an annotation's corrected box or class.
    # An annotation of another class explains it only as far as that annotation has no support of its own.
    containment = compute_containment(detections.boxes, annotations.boxes).T ** 2 * is_same_class
    explanations = (
        containment * np.where(annotations.crowd, 1, _PART_PENALTY)[:, None],
        box_scores**2,
        matches * ~is_same_class * np.maximum(_WEAK_SCORE / (_WEAK_SCORE + support), class_scores)[:, None],
    )
    missing_scores = unlabelled_scores * np.prod(
        [1 - item.max(axis=0, initial=0) for item in explanations], 0
    )
    missing_scores /= missing_scores + _MISSING_ODDS * (1 - missing_scores)
    for score, box, class_index in zip(missing_scores, detections.boxes, detections.classes, strict=True):
        candidates.append(Candidate("missing", score, box, class_index))
    return [item for item in candidates if item.score >= MIN_SCORE]


class ScoredBoxes(NamedTuple):
    boxes: Floats
    classes: Indices
    scores: Floats


def select_detections(evidence: Evidence) -> ScoredBoxes:
    """Apply NMS to each query's top class, and average each remaining box with its near duplicates."""
    rows = np.flatnonzero(evidence.scores.max(axis=1) >= _WEAK_SCORE / 2)
    boxes = evidence.boxes[rows]
    classes = evidence.scores[rows].argmax(axis=1)
    scores = evidence.scores[rows, classes]
    ious = box_iou(boxes, boxes)
    is_duplicate = ious > np.where(classes[:, None] == classes, SAME_OBJECT_IOU, _SAME_BOX_IOU)
    keep = non_max_suppression(scores, is_duplicate.__getitem__)
    votes = (ious[keep] > _SAME_BOX_IOU) * evidence.scores[np.ix_(rows, classes[keep])].T
    return ScoredBoxes(votes @ boxes / votes.sum(axis=1, keepdims=True), classes[keep], scores[keep])


def _find_other_classes(annotations: Annotations, evidence: Evidence) -> tuple[Floats, Indices]:
    """Return the [N] top score and class on each box, of those that no annotation already accounts for."""
    ious = box_iou(annotations.boxes, evidence.boxes) * ~annotations.crowd[:, None]
    labelled = np.zeros_like(evidence.scores)
    np.maximum.at(labelled.T, annotations.classes, _soften_threshold(ious, SAME_OBJECT_IOU))
    unlabelled_scores = evidence.scores * (1 - labelled)
    scores = np.zeros(len(ious))
    classes = annotations.classes.copy()
    for row, row_ious in enumerate(ious):
        is_near = row_ious > _DISPLACED_IOU
        matches = _soften_threshold(row_ious[is_near], _TIGHT_IOU)
        row_scores = (matches[:, None] * unlabelled_scores[is_near]).max(axis=0, initial=0)
        row_scores[annotations.classes[row]] = 0
        scores[row] = row_scores.max()
        classes[row] = row_scores.argmax()
    return scores, classes


def _find_duplicates(annotations: Annotations, support: Floats) -> Iterator[Candidate]:
    """Yield each annotation that repeats the box of one with more support, or else of an earlier one."""
    order = np.argsort(-support, kind="stable")
    order = order[~annotations.crowd[order]]
    for rank, row in enumerate(order.tolist()[1:], 1):
        others = order[:rank]
        ious = box_iou(annotations.boxes[row, None], annotations.boxes[others])[0]
        # Two classes on one box can be intended, so that never scores over 0.5.
        other_class_factors = (support[others] - support[row]) / 2
        factors = np.where(annotations.classes[others] == annotations.classes[row], 1, other_class_factors)
        scores = factors * expit((ious - _DUPLICATE_IOU) / (_IOU_SOFTNESS / 2))
        yield Candidate("duplicate", scores.max(), annotations.boxes[row], annotations.classes[row], row)


def _compute_size_similarity(a: Floats, b: Floats) -> Floats:
    """Return the [N, M] product of the smaller-to-larger ratios of widths and of heights."""
    a_sides = (a[:, 2:] - a[:, :2])[:, None]
    b_sides = b[:, 2:] - b[:, :2]
    return (np.minimum(a_sides, b_sides) / np.maximum(a_sides, b_sides)).prod(axis=2)


def _soften_threshold(ious: Floats, threshold: float) -> Floats:
    return expit((ious - threshold) / _IOU_SOFTNESS)
