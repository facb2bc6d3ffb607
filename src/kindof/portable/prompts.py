"""Scores text and example prompts as additional classes.

Shapes are as in `semantics`, with P prompts. A score table [Q, 1 + C] has the unknown scores in column 0.
"""

from collections.abc import Mapping, Sequence
from itertools import count
from typing import NamedTuple, Protocol, TypeVar

import numpy as np

from .box_ops import Floats, Indices
from .names import normalize_name
from .outputs import GraphOutputs
from .prompt_inputs import GraphRunner, PromptRequest, run_example
from .semantics import MIN_MASS, NO_NODE, NounScorer, NounScores

Id = TypeVar("Id", bound=int | str)

_MAX_LOG_ODDS = 60  # so that sums of odds stay finite


class Concept(NamedTuple):
    """What a text stands for."""

    noun_indices: Sequence[int]  # its own noun first if it has one, then its synonyms and hyponyms
    embedding: Floats | None = None  # [E], if it has no noun of its own


class Lexicon(Protocol):
    """Interprets the names of prompts."""

    def find_class(self, name: str) -> int | None:
        """Return the index of the model's class that `name` means, or None."""

    def resolve_texts(self, texts: Sequence[str]) -> list[Concept]:
        """Return the concept of each of `texts`. Raise `KindofError` if one has no embedding."""


class PromptScorer:
    """The compiled `requests`. `run_graph` is called for their examples, and is not retained.

    A prompt takes unknown objects from the background nouns. It takes the objects of a known class only if it
    specializes that class, as `poodle` does `dog`. One that means a class renames it.
    """

    def __init__(
        self, requests: Sequence[PromptRequest], scorer: NounScorer, lexicon: Lexicon, run_graph: GraphRunner
    ) -> None:
        self._scorer = scorer
        self._config = scorer.config
        tree = scorer.labeller.tree
        self._class_count = len(tree.classes)
        self.labels = list(tree.classes)
        """The model's classes, with the prompts' spellings, and then the other prompts."""
        class_indices = {normalize_name(name): index for index, name in enumerate(tree.classes)}
        label_indices: list[int] = []
        for request in requests:
            class_index = class_indices.get(normalize_name(request.name))
            if class_index is None and request.is_text:  # the name of an example is only a label
                class_index = lexicon.find_class(request.name)
            if class_index is None:
                class_index = len(self.labels)
                self.labels.append(request.name)
            elif class_index not in label_indices:
                self.labels[class_index] = request.name
            label_indices.append(class_index)
        self.label_indices = np.array(label_indices)
        """[P], into `labels`."""

        is_new = self.label_indices >= self._class_count
        texts = {index: item.name for index, item in enumerate(requests) if item.is_text and is_new[index]}
        concepts = dict(zip(texts, lexicon.resolve_texts(list(texts.values())), strict=True))
        self._nodes = np.where(is_new, NO_NODE, self.label_indices)  # the tree node above each prompt
        self._compile_examples(requests, run_graph)
        self._compile_texts(concepts)
        self.ancestors = {
            label_index: [] if node == NO_NODE else tree.paths[node][: None if is_new[index] else -1]
            for index, (label_index, node) in enumerate(zip(label_indices, self._nodes.tolist(), strict=True))
        }
        """For each prompted index of `labels`, the tree nodes above it."""

    def list_paths(self) -> dict[str, tuple[str, ...]]:
        """Return the names above each prompted label."""
        names = [*self.labels[: self._class_count], *self._scorer.labeller.tree.groups]
        return {
            self.labels[index]: tuple(names[node] for node in nodes)
            for index, nodes in self.ancestors.items()
        }

    def extend_ids(self, class_ids: Mapping[str, Id]) -> dict[str, Id | int]:
        """Return `class_ids` keyed by `labels`. New labels get the integers after the highest id."""
        spellings = dict(zip(self._scorer.labeller.tree.classes, self.labels, strict=False))
        ids: dict[str, Id | int] = {spellings.get(name, name): id_ for name, id_ in class_ids.items()}
        first_id = 1 + max((int(id_) for id_ in ids.values() if str(id_).isdecimal()), default=0)
        return ids | dict(zip([label for label in self.labels if label not in ids], count(first_id)))

    def add_scores(
        self, table: Floats, rows: Indices, outputs: GraphOutputs[Floats], noun_scores: NounScores
    ) -> tuple[Floats, Floats]:
        """Return `table` with a column for each new label, and the prompts' probabilities [Q, len(labels)].

        `noun_scores` are those of the n queries `rows`. The other queries get no prompt score.
        """
        probabilities, log_partitions = noun_scores
        masses = (probabilities[:, self._owned_nouns] @ self._noun_owners).astype(float)
        semantics = outputs.semantics[rows].astype(np.float32)
        logits = self._config.logit_scale * semantics @ self._text_embeddings.T
        masses[:, self._text_prompts] += np.exp((logits - log_partitions[:, None]).clip(max=_MAX_LOG_ODDS))
        example_odds = np.zeros_like(masses)
        if len(self._example_prompts):
            margins = self._center_semantics(semantics) @ self._prototypes.T - self._config.example_similarity
            example_odds[:, self._example_prompts] = np.exp(self._config.example_scale * margins)

        # The first source is the unknown score, and the others are the specialized classes.
        background = probabilities @ self._background_weights
        odds = self._config.prompt_weight * masses / (background[:, None] + MIN_MASS) + example_odds
        sources = [(0, np.arange(len(self._nodes)), odds)]
        for class_index, prompts, nouns in self._specializations:
            rest = probabilities[:, nouns].sum(axis=1, keepdims=True)
            odds = masses[:, prompts] / (rest + MIN_MASS) + example_odds[:, prompts]
            sources.append((1 + class_index, prompts, odds))

        extended = np.zeros((len(table), 1 + len(self.labels)), table.dtype)
        extended[:, : table.shape[1]] = table
        label_probabilities = np.zeros_like(extended[:, 1:])
        for column, prompts, odds in sources:
            shares = odds / (1 + odds.sum(axis=1, keepdims=True))
            is_named = shares >= self._config.prompt_threshold
            box_scores = table[rows, column, None]
            exponent = self._config.prompt_exponent
            means = box_scores ** (1 - exponent) * shares**exponent * (box_scores > 0)
            if column:  # a share within a class is no evidence for that class
                means = np.minimum(means, box_scores)
            scores = np.where(is_named, means, box_scores * shares)
            extended[rows[is_named.any(axis=1)], column] = 0
            cells = rows[:, None], self.label_indices[prompts]
            np.maximum.at(extended[:, 1:], cells, scores.astype(table.dtype))
            np.maximum.at(label_probabilities, cells, shares.astype(table.dtype))
        return extended, label_probabilities

    def _center_semantics(self, semantics: Floats) -> Floats:
        """Return the directions of `semantics` [..., E] from the mean object's."""
        center = _normalize_rows(self._scorer.nouns.center)
        return _normalize_rows(semantics - center * (semantics @ center)[..., None])

    def _compile_examples(self, requests: Sequence[PromptRequest], run_graph: GraphRunner) -> None:
        """Set the prototype and the node of each of `requests` that has examples."""
        self._example_prompts = np.flatnonzero([bool(request.examples) for request in requests])
        prototypes = []
        for index in self._example_prompts.tolist():
            request = requests[index]
            queries = [run_example(request.name, example, run_graph) for example in request.examples]
            semantics = np.array([query.semantics for query in queries], np.float32)
            prototypes.append(_normalize_rows(self._center_semantics(semantics).mean(axis=0)))
            if self._nodes[index] == NO_NODE:
                self._nodes[index] = self._find_example_node(queries)
        self._prototypes = np.array(prototypes)

    def _find_example_node(self, queries: Sequence[GraphOutputs[Floats]]) -> int:
        """Return the class that the model gives `queries` on average, or else the node of their top noun."""
        scorer = self._scorer
        probabilities = scorer.score_nouns(np.array([query.semantics for query in queries])).probabilities
        class_index = np.sum([query.nodes[: self._class_count] for query in queries], axis=0).argmax()
        factors = scorer.compute_class_factors(probabilities, np.full(len(queries), class_index))
        known_scores = np.array([query.known for query in queries])
        if 2 * factors @ known_scores > known_scores.sum() + sum(query.unknown for query in queries):
            return int(class_index)
        return scorer.noun_nodes[(probabilities.sum(axis=0) * ~scorer.is_class_noun).argmax()]

    def _compile_texts(self, concepts: dict[int, Concept]) -> None:
        """Give each noun to the narrowest class or concept that covers it. `concepts` is by prompt index."""
        scorer = self._scorer
        nouns = scorer.nouns
        embeddings = {index: item.embedding for index, item in concepts.items() if item.embedding is not None}
        self._text_prompts = np.array(list(embeddings), np.intp)
        self._text_embeddings = np.array(list(embeddings.values()), np.float32).reshape(-1, len(nouns.center))
        nearest_nouns = (self._text_embeddings @ nouns.embeddings.T).argmax(axis=1)
        main_nouns = dict(zip(embeddings, nearest_nouns.tolist(), strict=True))
        owners = np.full(len(nouns.embeddings), -1)
        for index, concept in sorted(concepts.items(), key=lambda item: -len(item[1].noun_indices)):
            node = scorer.noun_nodes[main_nouns[index] if index in main_nouns else concept.noun_indices[0]]
            if not 0 <= self._nodes[index] < self._class_count:  # otherwise its examples are of a class
                self._nodes[index] = node
            indices = np.array(concept.noun_indices, np.intp)
            owners[indices[~scorer.is_class_noun[indices] | (scorer.noun_nodes[indices] == node)]] = index
        self._owned_nouns = np.flatnonzero(owners >= 0)
        self._noun_owners = np.eye(len(self._nodes), dtype=np.float32)[owners[self._owned_nouns]]
        self._background_weights = ((owners < 0) & ~nouns.is_broad).astype(np.float32)
        is_new = self.label_indices >= self._class_count
        self._specializations = [
            (
                node,
                np.flatnonzero(is_new & (self._nodes == node)),
                np.flatnonzero((owners < 0) & (scorer.noun_nodes == node)),
            )
            for node in np.unique(self._nodes[is_new]).tolist()
            if 0 <= node < self._class_count
        ]


def _normalize_rows(vectors: Floats) -> Floats:
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True).clip(min=MIN_MASS)
