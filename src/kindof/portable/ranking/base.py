"""The interface of a ranking strategy, and the duplicate handling that all strategies share."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..box_ops import Floats, Indices, Mask, box_iou, non_max_suppression
from ..outputs import GraphOutputs
from ..settings import Count, Fraction, Settings

UNKNOWN_INDEX = -1  # the class index of an unknown object


class DecisionRules(NamedTuple):
    """Fitted values from `model.json`. `known`, `unknown`, `leaf` and `sure_leaf` are score thresholds."""

    known: float
    unknown: float
    leaf: float
    sure_leaf: float
    dismisses: bool  # whether the last node scores objects that must not be reported
    novelty: list[float]  # each class's few-shot weight: 1 if learned from very few boxes, 0 if from many

    @property
    def class_count(self) -> int:
        return len(self.novelty)


class RankedBoxes(NamedTuple):
    """An image's top boxes, by descending score. Every field is [n]."""

    query_indices: Indices
    class_indices: Indices
    scores: Floats
    is_secondary: Mask  # a higher-scoring box covers the same object; hidden at the default thresholds


@dataclass(frozen=True, kw_only=True)
class RankingStrategy(Settings, ABC):
    """Base class of strategies. A subclass adds a `Literal` field `name`, its settings and `rank_boxes`."""

    max_detections: Count = 100
    same_object_iou: Fraction = 0.5  # IoU above which two boxes cover the same object
    same_box_iou: Fraction = 0.7  # NMS threshold between boxes of different classes, and for unknown boxes

    @abstractmethod
    def rank_boxes(
        self, outputs: GraphOutputs[Floats], has_area: Mask, rules: DecisionRules, for_display: bool
    ) -> RankedBoxes:
        """Select, classify and score at most `max_detections` boxes of one image.

        `has_area` [Q] is False for boxes with no area in pixels, which must be omitted. `for_display` is
        whether the thresholds of `rules` will be applied, and not an explicit one.
        """

    def suppress_duplicates(self, boxes: Floats, scores: Floats, class_indices: Indices) -> Indices:
        """Return the indices of the `boxes` [N, 4] with positive `scores` [N] that class-aware NMS keeps."""
        is_same_class = (class_indices[:, None] == class_indices) & (class_indices != UNKNOWN_INDEX)
        max_ious = np.where(is_same_class, self.same_object_iou, self.same_box_iou)
        is_duplicate = box_iou(boxes, boxes) > max_ious
        keep_indices = non_max_suppression(scores, is_duplicate.__getitem__)
        return keep_indices[scores[keep_indices] > 0]

    def find_secondary_boxes(self, boxes: Floats, is_known: Mask) -> Mask:
        """Return the [N] mask of boxes on a higher-scoring box's object, where either of the two is unknown.

        `boxes` [N, 4] are sorted by descending score. Such boxes are correct too rarely to be displayed.
        """
        is_duplicate = (box_iou(boxes, boxes) > self.same_object_iou) & ~(is_known[:, None] & is_known)
        is_secondary = np.ones(len(boxes), dtype=bool)
        is_secondary[non_max_suppression(np.zeros(len(boxes)), is_duplicate.__getitem__)] = False
        return is_secondary
