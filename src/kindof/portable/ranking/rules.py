"""Rule-based ranking, for calibrated scores on frozen features."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from ..box_ops import Floats, Indices, Mask, argsort_descending, box_area, box_intersection
from ..outputs import GraphOutputs
from ..settings import Fraction, PositiveFraction, Weight
from .base import UNKNOWN_INDEX, DecisionRules, RankedBoxes, RankingStrategy


@dataclass(frozen=True, kw_only=True)
class RuleRanking(RankingStrategy):
    """Classifies each query as known or unknown, applies NMS, and penalizes likely false positives."""

    name: Literal["rules"] = "rules"
    min_known_score: Fraction = 0.025  # a box with a lower known score is unknown
    high_objectness_score: Fraction = 0.6  # unknown score at which `sure_leaf` has replaced `leaf`
    large_box_min_area: Fraction = 0.35  # of the image: a larger unknown with low group scores is penalized
    large_box_full_area: Fraction = 0.75  # of the image: that penalty applies in full from this area
    edge_margin: Fraction = 0.015  # of the image's side: a box this close to the border is truncated
    truncated_box_exponent: Weight = 1.5  # applied to the score of a truncated unknown
    min_image_top_score: PositiveFraction = 0.5  # a lower top score scales down all unknown scores
    dismiss_threshold: Fraction = 0.3  # dismiss score that drops a box, unless its class scores higher
    containment_threshold: Fraction = 0.8  # intersection over the inner box's area
    contained_box_penalty: Fraction = 0.2  # for an unknown inside a higher-scoring box, often an object part
    enclosing_box_penalty: Weight = 1.5  # for an unknown that contains other boxes
    few_shot_nesting_penalty: Fraction = 0.6  # for each higher-scoring nested box of the same few-shot class
    secondary_box_factor: Fraction = 0.3  # score multiplier for a box on a higher-scoring box's object
    fallback_class_ratio: Fraction = 0.7  # class / group score below which a hidden known box turns unknown
    fallback_min_score: Fraction = 0.2  # unknown score that this fallback requires

    def rank_boxes(
        self, outputs: GraphOutputs[Floats], has_area: Mask, rules: DecisionRules, for_display: bool
    ) -> RankedBoxes:
        boxes = outputs.boxes
        class_scores = outputs.nodes[:, : rules.class_count]
        top_class_scores = class_scores.max(axis=1)
        top_group_scores = outputs.nodes[:, rules.class_count : -1 if rules.dismisses else None].max(axis=1)
        required = np.interp(outputs.unknown, (0, self.high_objectness_score), (rules.leaf, rules.sure_leaf))
        is_known = (top_class_scores >= required) & (outputs.known >= self.min_known_score)
        class_indices = np.where(is_known, class_scores.argmax(axis=1), UNKNOWN_INDEX)

        unknown_scores = self._penalize_framing(outputs.unknown, boxes, top_group_scores)
        scores = np.where(is_known, outputs.known, unknown_scores)
        # In an image without objects, even the top boxes are only texture.
        scores *= np.where(is_known, 1, min(1, scores.max() / self.min_image_top_score))
        scores *= has_area

        keep = self.suppress_duplicates(boxes, scores, class_indices)
        if rules.dismisses:  # after NMS, so that a dismissed box also removes its duplicates
            keep = keep[outputs.nodes[keep, -1] < np.maximum(self.dismiss_threshold, top_class_scores[keep])]
        is_secondary = np.zeros_like(is_known)
        is_secondary[keep] = self.find_secondary_boxes(boxes[keep], is_known[keep])
        containment_factors = self._compute_containment_penalty(boxes[keep], scores[keep])
        scores[keep] *= np.where(is_known[keep], 1, containment_factors)
        few_shot_weights = np.array(rules.novelty)[class_indices[keep]] * is_known[keep]
        scores[keep] *= self._compute_few_shot_penalty(boxes[keep], class_indices[keep], few_shot_weights)
        scores[is_secondary] *= self.secondary_box_factor
        keep = keep[argsort_descending(scores[keep])][: self.max_detections]

        if for_display:  # report a salient object with a low-confidence class as an unknown of its group
            is_ambiguous = is_known & (top_class_scores < self.fallback_class_ratio * top_group_scores)
            is_ambiguous &= (scores < rules.known) & (unknown_scores >= self.fallback_min_score)
            class_indices[is_ambiguous] = UNKNOWN_INDEX
            scores = np.where(is_ambiguous, unknown_scores, scores)
            keep = keep[argsort_descending(scores[keep])]
        return RankedBoxes(keep, class_indices[keep], scores[keep], is_secondary[keep])

    def _penalize_framing(self, scores: Floats, boxes: Floats, group_scores: Floats) -> Floats:
        """Lower the [Q] `scores` of truncated boxes, and of frame-filling boxes with low `group_scores`."""
        coverage = np.interp(box_area(boxes), (self.large_box_min_area, self.large_box_full_area), (0, 1))
        large_box_penalty = coverage * (1 - group_scores)
        is_truncated = ((boxes < self.edge_margin) | (boxes > 1 - self.edge_margin)).any(axis=1)
        return scores ** np.where(is_truncated, self.truncated_box_exponent, 1) * (1 - large_box_penalty)

    def _compute_containment_penalty(self, boxes: Floats, scores: Floats) -> Floats:
        """Return [N] multipliers for contained and enclosing `boxes`, which are sorted by `scores`."""
        containment = _compute_containment(boxes)
        np.fill_diagonal(containment, 0)
        part_scores = np.tril(containment**2 * scores).max(axis=1, initial=0)
        is_contained = containment > self.containment_threshold
        enclosing_factors = np.exp(-self.enclosing_box_penalty * scores**2 @ is_contained)
        return (1 - self.contained_box_penalty * part_scores) * enclosing_factors

    def _compute_few_shot_penalty(self, boxes: Floats, class_indices: Indices, weights: Floats) -> Floats:
        """Return [N] multipliers for nested same-class `boxes`, as few examples leave extents ambiguous."""
        if not weights.any():
            return np.ones(len(boxes))
        is_contained = _compute_containment(boxes) > self.containment_threshold
        is_nested = (is_contained | is_contained.T) & (class_indices[:, None] == class_indices)
        return (1 - self.few_shot_nesting_penalty * weights) ** np.tril(is_nested, k=-1).sum(axis=1)


def _compute_containment(boxes: Floats) -> Floats:
    """Return the [N, N] fraction of each row's box that lies inside each column's box."""
    return box_intersection(boxes, boxes) / box_area(boxes)[:, None]
