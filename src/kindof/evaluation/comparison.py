"""Cutting two runs to the same operating point, so that a threshold does not count as a difference."""

import math
from collections.abc import Callable
from typing import NamedTuple

from kindof.evaluation.pairing import DetectionsBySample
from kindof.results import Detection

_MIN_THRESHOLD = 0.001  # a lowest score up to this one means that no threshold was applied
_FULL_BOX_COUNT = 100  # per image; a run with this many boxes in every image has no threshold


class RunDetections(NamedTuple):
    """The detections of a model or a predictions file."""

    ranked: DetectionsBySample  # a model's at threshold 0, or all of a file's
    displayed: DetectionsBySample  # those that `predict` shows
    max_count: int | None = None  # a model's limit of boxes per image; None for a file

    @property
    def min_score(self) -> float | None:
        """The lowest score of a predictions file that a threshold has cut, else None."""
        images = self.ranked.values()
        if self.max_count or all(len(detections) >= _FULL_BOX_COUNT for detections in images if detections):
            return None
        score = min(detection.score for detections in images for detection in detections)
        return score if score > _MIN_THRESHOLD else None

    def map_detections(self, function: Callable[[Detection], Detection]) -> "RunDetections":
        """Return a copy with `function` applied to each ranked and each displayed detection."""
        return RunDetections(
            {sample: list(map(function, items)) for sample, items in self.ranked.items()},
            {sample: list(map(function, items)) for sample, items in self.displayed.items()},
            self.max_count,
        )


def align_run(run: RunDetections, other: RunDetections) -> DetectionsBySample:
    """Return the detections of `run` that are comparable with those of `other`.

    Against a model, a file keeps as many boxes per image as the model gives. Against a thresholded file, a
    run loses the boxes that are below both the file's lowest score and its box count, for known and unknown
    boxes separately. A model is instead taken as displayed, if that is nearer to the file's box counts.
    """
    ranked = run.ranked
    if other.max_count and not run.max_count:
        ranked = {
            sample: sorted(detections, key=lambda detection: -detection.score)[: other.max_count]
            for sample, detections in ranked.items()
        }
    min_score = other.min_score
    if min_score is None:
        return ranked
    other_scores = _list_scores(other.ranked)
    thresholds = {}
    for is_known, scores in _list_scores(ranked).items():
        thresholds[is_known] = min_score
        if count := len(other_scores[is_known]):
            score_at_count = scores[count - 1] if count <= len(scores) else -math.inf
            thresholds[is_known] = min(other_scores[is_known][-1], score_at_count)
    cut: DetectionsBySample = {
        sample: [detection for detection in detections if detection.score >= thresholds[detection.known]]
        for sample, detections in ranked.items()
    }

    def compute_count_difference(detections: DetectionsBySample) -> int:
        pairs = _list_scores(detections).items()
        return sum(abs(len(scores) - len(other_scores[is_known])) for is_known, scores in pairs)

    return min(run.displayed, cut, key=compute_count_difference) if run.max_count else cut


def _list_scores(run: DetectionsBySample) -> dict[bool, list[float]]:
    """Return the descending scores of `run`, by whether the detection is known."""
    detections = [detection for image_detections in run.values() for detection in image_detections]
    return {
        is_known: sorted((d.score for d in detections if d.known == is_known), reverse=True)
        for is_known in (True, False)
    }
