"""Compares the queries' semantic embeddings with the text embeddings of nouns.

Shapes: Q queries, of which n are compared, C classes, V nouns, and E channels of a semantic embedding.
"""

from dataclasses import dataclass
from typing import Annotated, NamedTuple

import numpy as np

from .box_ops import Floats, Indices, Mask
from .labelling import Labeller
from .settings import Fraction, PositiveFraction, Settings, Weight

NO_NODE = -1
MIN_MASS = 1e-12  # the lower bound of a probability that is a divisor


@dataclass(frozen=True, kw_only=True)
class SemanticConfig(Settings):
    logit_scale: Annotated[float, 1, 200] = 135.0  # multiplies the cosine of a query and a noun
    min_query_score: Fraction = 0.05  # known plus unknown score below which a query is not rescored
    look_alike_odds: Annotated[float, 1, 1e12] = 500.0  # of the rival nouns to a class's: halves its score
    distant_noun_weight: Fraction = 0.01  # of a rival noun outside the class's group
    thing_exponent: Fraction = 1.0  # the unknown score is multiplied by P(not a part or stuff) ** this
    guess_threshold: Fraction = 0.6  # minimum probability of a guess
    prompt_weight: Weight = 16.0  # multiplies the odds of a text prompt on an unknown object
    prompt_threshold: PositiveFraction = 0.5  # probability from which a prompt replaces a box's label
    prompt_exponent: Fraction = 0.4  # weight of that probability in its geometric mean with the box's score
    example_similarity: Fraction = 0.55  # cosine with a prompt's examples at which its odds are 1
    example_scale: Annotated[float, 1, 40] = 15.0  # the log odds per unit of that cosine


class NounTable(NamedTuple):
    """The nouns that `LabelTree.sense_nodes` maps to a taxonomy. Every field is an array."""

    embeddings: Floats  # [V, E], unit vectors
    center: Floats  # [E], the mean semantic embedding of objects
    is_thing: Mask  # [V], False for a part or for stuff
    is_broad: Mask  # [V], True for a category such as `animal`, which competes with nothing
    guesses: np.ndarray  # [V] strings: the `guess` that each noun counts for, or "" for none
    can_back_off: Mask  # [C], whether the nouns can overrule the head on a class
    accepted_nouns: Indices  # [A, 2], pairs of a class and another noun that is no evidence against it


class NounScores(NamedTuple):
    probabilities: Floats  # [n, V]
    log_partitions: Floats  # [n], the logarithm of the softmax's denominator


class NounScorer:
    """Scores `nouns`, and derives look-alike factors and guesses from those scores."""

    def __init__(self, nouns: NounTable, labeller: Labeller, config: SemanticConfig) -> None:
        self.nouns = nouns
        self.labeller = labeller
        self.config = config
        tree = labeller.tree
        class_count = len(tree.classes)
        self.noun_nodes = np.array([NO_NODE if node is None else node for node in tree.sense_nodes])
        self.is_class_noun = (self.noun_nodes != NO_NODE) & (self.noun_nodes < class_count)
        self.is_rival = nouns.is_thing & ~nouns.is_broad & ~self.is_class_noun
        self._parent_groups = np.array([path[-2] - class_count for path in tree.paths[:class_count]])
        self._can_back_off = nouns.can_back_off & np.isin(np.arange(class_count), self.noun_nodes)
        self._guess_ids = np.unique(nouns.guesses, return_inverse=True)[1]

    def score_nouns(self, semantics: Floats) -> NounScores:
        """Return the softmax over the nouns for the unit vectors `semantics` [n, E]."""
        logits = (self.config.logit_scale * semantics.astype(np.float32)) @ self.nouns.embeddings.T
        maxima = logits.max(axis=1, keepdims=True)
        logits -= maxima
        probabilities = np.exp(logits, out=logits)
        totals = probabilities.sum(axis=1, keepdims=True)
        probabilities /= totals
        return NounScores(probabilities, (maxima + np.log(totals))[:, 0])

    def compute_class_factors(self, probabilities: Floats, class_indices: Indices) -> Floats:
        """Return the [n] fractions of the known scores that remain, given the nouns' `probabilities` [n, V].

        A fraction is near 0 if nouns of no class are much likelier than those of the top class.
        """
        factors = np.ones(len(probabilities), np.float32)
        for class_index in np.unique(class_indices[self._can_back_off[class_indices]]):
            rows = class_indices == class_index
            is_near = self.labeller.membership[:, self._parent_groups[class_index]] > 0
            rival_weights = np.where(is_near, 1, self.config.distant_noun_weight) * self.is_rival
            is_own = self.noun_nodes == class_index
            is_own[self.nouns.accepted_nouns[self.nouns.accepted_nouns[:, 0] == class_index, 1]] = True
            weights = np.stack([rival_weights * ~is_own, is_own], axis=1, dtype=np.float32)
            rival_mass, class_mass = (probabilities[rows] @ weights).T.astype(float)
            odds = rival_mass / (class_mass + MIN_MASS)
            factors[rows] = 1 / (1 + (odds / self.config.look_alike_odds) ** 2)
        return factors

    def compute_thing_factors(self, probabilities: Floats) -> Floats:
        """Return the [n] fractions of the unknown scores that remain, which are low for parts and stuff."""
        return (probabilities @ self.nouns.is_thing).clip(max=1) ** self.config.thing_exponent

    def guess_nouns(self, probabilities: Floats) -> list[str | None]:
        """Return the likeliest noun, or None if it is unlikely, for each row of `probabilities` [n, V]."""
        weighted = probabilities * np.where(self.is_class_noun, self.labeller.sense_weights, 1)
        weighted *= ~self.nouns.is_broad
        top_nouns = weighted.argmax(axis=1)
        masses = (weighted * (self._guess_ids == self._guess_ids[top_nouns, None])).sum(axis=1)
        is_likely = masses >= self.config.guess_threshold * weighted.sum(axis=1)
        guesses = np.where(is_likely, self.nouns.guesses[top_nouns], "")
        return [guess or None for guess in guesses.tolist()]
