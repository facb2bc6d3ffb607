"""The box selection of the TARO, PROB and TAPM papers."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from ..box_ops import Floats, Indices, Mask, box_iou, non_max_suppression
from ..outputs import GraphOutputs
from ..settings import Fraction
from .base import UNKNOWN_INDEX, DecisionRules, RankedBoxes, RankingStrategy

_IOU_TOLERANCE = 1e-6  # so that nms=1 keeps identical boxes despite rounding


@dataclass(frozen=True, kw_only=True)
class PaperRanking(RankingStrategy):
    """Selects the top scores after per-label NMS, with the settings of a recipe's `selection` section."""

    name: Literal["paper"] = "paper"
    labels: Literal["one", "every"] = "one"  # one label per query, or a candidate for each class and unknown
    nms: Fraction = 1.0  # maximum IoU between boxes of one label
    known_cut: Fraction = 0.0  # score that a known candidate must exceed
    unknown_cut: Fraction = 0.0  # score that an unknown candidate must exceed

    def rank_boxes(
        self, outputs: GraphOutputs[Floats], has_area: Mask, rules: DecisionRules, for_display: bool
    ) -> RankedBoxes:
        query_indices, class_indices, scores = self._list_candidates(outputs, has_area, rules)

        def find_duplicates(index: int) -> Mask:
            ious = box_iou(outputs.boxes[query_indices[index], None], outputs.boxes)[0]
            return (ious > self.nms + _IOU_TOLERANCE)[query_indices] & (class_indices == class_indices[index])

        keep_indices = non_max_suppression(scores, find_duplicates, self.max_detections)
        query_indices = query_indices[keep_indices]
        class_indices = class_indices[keep_indices]
        scores = scores[keep_indices]

        # The papers keep several boxes or labels for one object. All but the top one are secondary.
        boxes = outputs.boxes[query_indices]
        distinct = self.suppress_duplicates(boxes, scores, class_indices)
        is_secondary = np.ones(len(boxes), dtype=bool)
        is_known = class_indices != UNKNOWN_INDEX
        is_secondary[distinct] = self.find_secondary_boxes(boxes[distinct], is_known[distinct])
        return RankedBoxes(query_indices, class_indices, scores, is_secondary)

    def _list_candidates(
        self, outputs: GraphOutputs[Floats], has_area: Mask, rules: DecisionRules
    ) -> tuple[Indices, Indices, Floats]:
        """Return the query index, class index and score of each candidate above its score cutoff."""
        class_scores = outputs.nodes[:, : rules.class_count]
        known_scores = outputs.known * has_area
        unknown_scores = outputs.unknown * has_area
        if self.labels == "one":
            is_known = class_scores.max(axis=1) >= rules.leaf
            query_indices = np.arange(len(is_known))
            class_indices = np.where(is_known, class_scores.argmax(axis=1), UNKNOWN_INDEX)
            scores = np.where(is_known, known_scores, unknown_scores)
        else:
            score_table = np.column_stack([unknown_scores, class_scores * (known_scores > 0)[:, None]])
            query_indices, columns = np.nonzero(score_table > min(self.known_cut, self.unknown_cut))
            class_indices = columns - 1  # column 0 becomes UNKNOWN_INDEX
            scores = score_table[query_indices, columns]
        keep_mask = scores > np.where(class_indices == UNKNOWN_INDEX, self.unknown_cut, self.known_cut)
        return query_indices[keep_mask], class_indices[keep_mask], scores[keep_mask]
