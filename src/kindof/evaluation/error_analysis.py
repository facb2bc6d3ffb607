"""The cause of each error among the displayed detections, and the confusion between classes."""

from collections import Counter
from collections.abc import Mapping, Sequence
from enum import StrEnum
from typing import NamedTuple

import numpy as np

from kindof.data import Sample
from kindof.evaluation.matching import MATCH_IOU, match_detections
from kindof.portable.box_ops import box_iou
from kindof.results import Detection

_MIN_LOCALIZATION_IOU = 0.1  # a false positive with a lower IoU is on the background, as in TIDE


class Cause(StrEnum):
    """The cause of an error. The value is its description."""

    MISSED_KNOWN = "known object missed"
    MISSED_UNKNOWN = "unknown object missed"
    WRONG_CLASS = "wrong known class"
    KNOWN_AS_UNKNOWN = "known object shown as unknown"
    UNKNOWN_AS_KNOWN = "unknown object shown as known"
    LOCALIZATION = "inaccurate box"
    DUPLICATE = "second box on an object"
    BACKGROUND = "box on no labelled object"


class BoxError(NamedTuple):
    """A false positive, or an object that no detection overlaps."""

    cause: Cause
    box: Sequence[float]
    label: str
    true_label: str | None = None  # of the object that a detection has the wrong class for


class ImageAnalysis(NamedTuple):
    """The outcome of one image's displayed detections."""

    sample: Sample
    correct: list[Detection]
    errors: list[BoxError]
    confusion: Counter[tuple[int, int]]
    """Counts by (true, predicted) class index. With K known classes, K is unknown and K + 1 is background."""


def analyze_image(
    sample: Sample, detections: Sequence[Detection], classes: Sequence[str], class_aliases: Mapping[str, str]
) -> ImageAnalysis:
    """Assign one cause to each false positive, and to each missed object that no false positive explains.

    Args:
        sample: The annotated image.
        detections: Its displayed detections.
        classes: The known classes.
        class_aliases: Maps class names of `sample` to names in `classes`.
    """
    ranked = sorted(detections, key=lambda detection: -detection.score)
    matches = match_detections([sample], [ranked], classes, class_aliases=class_aliases)
    truth = matches.object_classes
    unknown_index = matches.unknown_index
    background_index = unknown_index + 1
    iou = box_iou(np.array([detection.box for detection in ranked], float).reshape(-1, 4), sample.boxes)
    iou *= matches.object_weights > 0
    is_hit = matches.matched_objects >= 0
    is_unmatched = matches.object_weights > 0
    is_unmatched[matches.matched_objects[is_hit]] = False
    is_explained = np.zeros_like(is_unmatched)
    confusion = Counter((index, index) for index in matches.class_indices[is_hit].tolist())
    errors = []
    for row in np.flatnonzero(matches.is_counted & ~is_hit):
        predicted = int(matches.class_indices[row])
        same_class_iou = iou[row] * (truth == predicted)
        other_class_iou = iou[row] * (truth != predicted) * is_unmatched
        true_index = background_index
        true_label = None
        if other_class_iou.max(initial=0) > MATCH_IOU:
            column = other_class_iou.argmax()
            is_unmatched[column] = False
            true_index = int(truth[column])
            true_label = sample.labels[column]
            cause = _get_confusion_cause(true_index != unknown_index, predicted != unknown_index)
        elif iou[row].max(initial=0) > MATCH_IOU:
            cause = Cause.DUPLICATE
        elif same_class_iou.max(initial=0) >= _MIN_LOCALIZATION_IOU:
            is_explained[same_class_iou.argmax()] = True
            cause = Cause.LOCALIZATION
        else:
            cause = Cause.BACKGROUND
        confusion[true_index, predicted] += 1
        label = ranked[row].label if ranked[row].known else "unknown"
        errors.append(BoxError(cause, ranked[row].box, label, true_label))
    for column in np.flatnonzero(is_unmatched):
        confusion[int(truth[column]), background_index] += 1
        if not is_explained[column]:
            cause = Cause.MISSED_UNKNOWN if truth[column] == unknown_index else Cause.MISSED_KNOWN
            errors.append(BoxError(cause, sample.boxes[column].tolist(), sample.labels[column]))
    return ImageAnalysis(sample, [ranked[row] for row in np.flatnonzero(is_hit)], errors, confusion)


def _get_confusion_cause(is_object_known: bool, is_detection_known: bool) -> Cause:
    if not is_object_known:
        return Cause.UNKNOWN_AS_KNOWN
    return Cause.WRONG_CLASS if is_detection_known else Cause.KNOWN_AS_UNKNOWN
