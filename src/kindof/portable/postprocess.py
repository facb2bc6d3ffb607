"""Converts one image's graph outputs to detections: rescoring, ranking, thresholding and labelling."""

from collections.abc import Sequence
from copy import copy
from typing import NamedTuple, Self

import numpy as np

from ..errors import KindofError
from .box_ops import Floats, Indices, Mask
from .detection import Detection
from .labelling import Label, Labeller, LabelTree
from .outputs import GraphOutputs
from .postprocess_config import PostprocessConfig
from .prompt_inputs import GraphRunner, PromptRequest
from .prompts import Lexicon, PromptScorer
from .ranking import UNKNOWN_INDEX, DecisionRules, JointRanking, RankedBoxes
from .semantics import NounScorer, NounTable

BOX_DECIMALS = 2
_SCORE_DECIMALS = 5


class _Evidence(NamedTuple):
    """What rescoring has computed, and labelling reuses."""

    noun_probabilities: dict[int, Floats]  # [V], by query index
    prompt_probabilities: Floats  # [Q, labels]; no columns without prompts


class Postprocessor:
    """Applies the thresholds and the labels to the boxes that `config.ranking` selects.

    `nouns` are for a model with semantic embeddings, and are then the senses of `tree`.
    """

    def __init__(
        self, config: PostprocessConfig, rules: DecisionRules, tree: LabelTree, nouns: NounTable | None = None
    ) -> None:
        self.config = config
        self.rules = rules
        self.labeller = Labeller(tree, config.labelling)
        self.noun_scorer = None if nouns is None else NounScorer(nouns, self.labeller, config.semantics)
        self.prompts: PromptScorer | None = None

    @property
    def supports_prompts(self) -> bool:
        return self.noun_scorer is not None and isinstance(self.config.ranking, JointRanking)

    def with_prompts(
        self, requests: Sequence[PromptRequest], lexicon: Lexicon | None, run_graph: GraphRunner
    ) -> Self:
        """Return a copy that also detects `requests`. Raises `KindofError` if that is impossible."""
        if lexicon is None or self.noun_scorer is None or not self.supports_prompts:
            raise KindofError(
                "--text and --example need the semantic embeddings of a transformer model's namer, and this"
                " model has none; use a model of the transformer recipe, without --no-namer"
            )
        prompted = copy(self)
        prompted.prompts = PromptScorer(requests, self.noun_scorer, lexicon, run_graph)
        return prompted

    def __call__(
        self, outputs: GraphOutputs[Floats], width: int, height: int, threshold: float | None = None
    ) -> tuple[Detection, ...]:
        """Return one image's detections in pixels, by descending score. `threshold` defaults to `rules`."""
        pairs = self.detect_with_queries(outputs, width, height, threshold)
        return tuple(detection for _, detection in pairs)

    def detect_with_queries(
        self, outputs: GraphOutputs[Floats], width: int, height: int, threshold: float | None = None
    ) -> list[tuple[int, Detection]]:
        """Return (query index, detection) pairs. The arguments are those of `__call__`."""
        scale = [width, height, width, height]
        pixel_boxes = (outputs.boxes.astype(float).clip(0, 1) * scale).round(BOX_DECIMALS)
        has_area = (pixel_boxes[:, 2:] > pixel_boxes[:, :2]).all(axis=1)
        ranked, evidence = self._rank_boxes(outputs, has_area, for_display=threshold is None)
        is_known = ranked.class_indices != UNKNOWN_INDEX
        scores = ranked.scores.astype(float).round(_SCORE_DECIMALS)
        if threshold is None:
            factors = self.config.compute_small_box_factors(outputs.boxes[ranked.query_indices])
            thresholds = np.where(is_known, self.rules.known, self.rules.unknown * factors)
            is_visible = (scores >= thresholds) & ~ranked.is_secondary
        else:
            is_visible = scores >= threshold

        known_rows = np.flatnonzero(is_visible & is_known)
        unknown_rows = np.flatnonzero(is_visible & ~is_known)
        known_queries = ranked.query_indices[known_rows]
        labels = self._label_known(outputs, known_queries, ranked.class_indices[known_rows], evidence)
        labels += self._label_unknown(outputs, ranked.query_indices[unknown_rows], evidence, threshold == 0)
        labels_by_row = dict(zip([*known_rows, *unknown_rows], labels, strict=True))

        detections = []
        for row in np.flatnonzero(is_visible):
            query_index = int(ranked.query_indices[row])
            path, profile, is_prompted, guess = labels_by_row[row]
            box = tuple(pixel_boxes[query_index].tolist())
            values = box, scores[row].item(), path[-1], bool(is_known[row]), path, profile
            detections.append((query_index, Detection(*values, prompted=is_prompted, guess=guess)))
        return detections

    def _rank_boxes(
        self, outputs: GraphOutputs[Floats], has_area: Mask, for_display: bool
    ) -> tuple[RankedBoxes, _Evidence]:
        """Move look-alikes' scores to the unknowns, add the prompts', discount parts and stuff, and rank."""
        ranking = self.config.ranking
        prompt_probabilities = outputs.nodes[:, :0]
        if self.noun_scorer is None or not isinstance(ranking, JointRanking):
            ranked = ranking.rank_boxes(outputs, has_area, self.rules, for_display)
            return ranked, _Evidence({}, prompt_probabilities)
        table = ranking.build_score_table(outputs, has_area, self.rules)
        top_scores = table[:, 1:].max(axis=1)
        rows = np.flatnonzero(table[:, 0] + top_scores >= self.config.semantics.min_query_score)
        noun_scores = self.noun_scorer.score_nouns(outputs.semantics[rows])
        top_classes = table[rows, 1:].argmax(axis=1)
        factors = self.noun_scorer.compute_class_factors(noun_scores.probabilities, top_classes)
        table[rows, 0] = (table[rows, 0] + (1 - factors) * top_scores[rows]).clip(max=1)
        table[rows, 1 + top_classes] *= factors
        if self.prompts:
            table, prompt_probabilities = self.prompts.add_scores(table, rows, outputs, noun_scores)
        table[rows, 0] *= self.noun_scorer.compute_thing_factors(noun_scores.probabilities)
        noun_probabilities = dict(zip(rows.tolist(), noun_scores.probabilities, strict=True))
        return ranking.rank_table(table, outputs.boxes), _Evidence(noun_probabilities, prompt_probabilities)

    def _label_known(
        self, outputs: GraphOutputs[Floats], queries: Indices, label_indices: Indices, evidence: _Evidence
    ) -> list[Label]:
        if not self.prompts:
            return self.labeller.label_known(outputs.nodes[queries], label_indices.tolist())
        class_count = self.rules.class_count
        labels = []
        tree_scores = self.labeller.project_head_scores(outputs.nodes[queries])
        for query, index, scores in zip(queries, label_indices.tolist(), tree_scores, strict=True):
            is_prompted = index in self.prompts.ancestors
            ancestors = self.prompts.ancestors[index] if is_prompted else self.labeller.tree.paths[index][:-1]
            score = max(
                evidence.prompt_probabilities[query, index], scores[index] if index < class_count else 0
            )
            label = self.labeller.label_leaf(ancestors, scores, self.prompts.labels, index, float(score))
            labels.append(label._replace(is_prompted=is_prompted))
        return labels

    def _label_unknown(
        self, outputs: GraphOutputs[Floats], queries: Indices, evidence: _Evidence, ignore_threshold: bool
    ) -> list[Label]:
        if self.noun_scorer is None:
            return self.labeller.label_unknown(
                outputs.nodes[queries], outputs.senses[queries], ignore_threshold
            )
        if not len(queries):
            return []
        by_query = evidence.noun_probabilities
        missing = [query for query in queries.tolist() if query not in by_query]
        scores = self.noun_scorer.score_nouns(outputs.semantics[missing])
        by_query.update(zip(missing, scores.probabilities, strict=True))
        probabilities = np.array([by_query[query] for query in queries.tolist()])
        labels = self.labeller.label_unknown(outputs.nodes[queries], probabilities, ignore_threshold)
        guesses = self.noun_scorer.guess_nouns(probabilities)
        return [label._replace(guess=guess) for label, guess in zip(labels, guesses, strict=True)]


def check_threshold(threshold: float | None) -> None:
    """Raise `KindofError` unless `threshold` is None or from 0 to 1."""
    if threshold is not None and not 0 <= threshold <= 1:
        raise KindofError(f"--threshold must be from 0 to 1, not {threshold}")
