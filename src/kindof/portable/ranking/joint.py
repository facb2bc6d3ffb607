"""The transformer network's ranking: one list of known and unknown candidates, which a threshold cuts."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from ..box_ops import Floats, Mask, argsort_descending, box_iou, non_max_suppression
from ..outputs import GraphOutputs
from ..settings import Count, Fraction
from .base import UNKNOWN_INDEX, DecisionRules, RankedBoxes, RankingStrategy


@dataclass(frozen=True, kw_only=True)
class JointRanking(RankingStrategy):
    """Each query is a candidate as an unknown and as each class. Only an object's best keeps its score."""

    name: Literal["joint"] = "joint"
    candidate_count: Count = 300  # top candidates that are checked for duplicates
    secondary_box_factor: Fraction = 0.3  # score multiplier for another label on a better candidate's object
    min_class_ratio: Fraction = 0.05  # of a class's score to its query's best, for it to be a candidate
    dismiss_threshold: Fraction = 0.3  # dismiss score that drops a box, unless its class scores higher

    def rank_boxes(
        self, outputs: GraphOutputs[Floats], has_area: Mask, rules: DecisionRules, for_display: bool
    ) -> RankedBoxes:
        return self.rank_table(self.build_score_table(outputs, has_area, rules), outputs.boxes)

    def build_score_table(
        self, outputs: GraphOutputs[Floats], has_area: Mask, rules: DecisionRules
    ) -> Floats:
        """Return each query's scores [Q, 1 + C]: as an unknown, and then as each class."""
        class_scores = outputs.nodes[:, : rules.class_count]
        top_class_scores = class_scores.max(axis=1).clip(min=np.finfo(np.float32).tiny)
        known_scores = class_scores * (outputs.known / top_class_scores)[:, None]
        table = np.column_stack([outputs.unknown, known_scores]) * has_area[:, None]
        table[:, 1:] *= table[:, 1:] >= self.min_class_ratio * table.max(axis=1, keepdims=True)
        if rules.dismisses:
            table[outputs.nodes[:, -1] >= np.maximum(self.dismiss_threshold, top_class_scores)] = 0
        return table

    def rank_table(self, table: Floats, boxes: Floats) -> RankedBoxes:
        """Rank the cells of `table`, which may have more columns than classes, for `boxes` [Q, 4]."""
        count = min(self.candidate_count, int(np.count_nonzero(table)))
        candidates = np.argpartition(-table.ravel(), min(count, table.size - 1))[:count]
        query_indices, columns = np.divmod(np.sort(candidates), table.shape[1])
        scores = table[query_indices, columns]
        class_indices = columns + UNKNOWN_INDEX  # column 0 is the unknown

        ious = box_iou(boxes, boxes)[np.ix_(query_indices, query_indices)]
        is_duplicate = (ious > self.same_box_iou) & (class_indices[:, None] == class_indices)
        keep = non_max_suppression(scores, is_duplicate.__getitem__)
        is_known = class_indices[keep] != UNKNOWN_INDEX
        max_ious = np.where(is_known[:, None] & is_known, self.same_box_iou, self.same_object_iou)
        is_same_object = ious[np.ix_(keep, keep)] > max_ious
        factors = np.full(len(keep), self.secondary_box_factor)
        factors[non_max_suppression(scores[keep], is_same_object.__getitem__)] = 1
        scores[keep] *= factors
        keep = keep[argsort_descending(scores[keep])][: self.max_detections]
        return RankedBoxes(query_indices[keep], class_indices[keep], scores[keep], np.zeros(len(keep), bool))
