"""How well a WordNet sense fits other names, or a class's images, in SigLIP 2's embedding space.

A sense is represented by related nouns of the shipped vocabulary, so no text encoder runs.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from functools import cache, lru_cache

import numpy as np

from kindof.portable.box_ops import Floats
from kindof.taxonomy.vocabulary import load_vocabulary
from kindof.taxonomy.wordnet import load_wordnet

_MIN_RELATIVE_COUNT = 3  # nouns under the nearest hypernym that represents a sense
_NAME_LOGIT_SCALE = 8  # of the soft maximum over the other names
_PSEUDO_COUNT = 3  # unrelated nouns that are added to the context, so that one noun has little effect
_MAX_NAME_COSINE = 0.5  # otherwise `person` would select any rare sense that is defined as "a person who"
_MAX_CONTEXT_ROWS = 500
_IMAGE_LOGIT_SCALE = 50  # half of SigLIP's, so that several nouns describe an image


class NameContext:
    """The `nouns` of a class list that are in the shipped vocabulary."""

    def __init__(self, nouns: Iterable[str]) -> None:
        rows = sorted({row for row in map(load_vocabulary().find_index, nouns) if row is not None})
        self._rows = np.array(rows[:: len(rows) // _MAX_CONTEXT_ROWS + 1], np.intp)
        self._embeddings = _center_embeddings()[self._rows]

    def compute_similarity(self, sense: str, noun: str) -> float:
        """Return a soft maximum of the cosines between the `sense` of `noun` and the other nouns."""
        is_other = self._rows != load_vocabulary().find_index(noun)
        cosines = (self._embeddings @ _embed_sense(sense, noun))[is_other].clip(max=_MAX_NAME_COSINE)
        total = np.exp(_NAME_LOGIT_SCALE * cosines).sum() + _PSEUDO_COUNT
        return float(np.log(total / (len(cosines) + _PSEUDO_COUNT))) / _NAME_LOGIT_SCALE


def compute_image_similarity(sense: str, noun: str, image_embeddings: Floats) -> float:
    """Return the cosine between the `sense` of `noun` and the nouns that match `image_embeddings` [n, E]."""
    vocabulary = load_vocabulary()
    weights = np.exp(_IMAGE_LOGIT_SCALE * image_embeddings.astype(np.float64) @ vocabulary.embeddings.T)
    if (own_row := vocabulary.find_index(noun)) is not None:
        weights[:, own_row] = 0  # it matches the images of every sense
    weights /= weights.sum(axis=1, keepdims=True)
    return float(_normalize(weights.sum(axis=0) @ _center_embeddings()) @ _embed_sense(sense, noun))


@lru_cache(maxsize=2**12)
def _embed_sense(sense: str, noun: str) -> Floats:
    """Return the mean direction of the hyponyms, relatives and definition of `sense`, without `noun`."""
    wordnet = load_wordnet()
    vocabulary = load_vocabulary()
    own_row = vocabulary.find_index(noun)

    def list_rows_under(senses: Collection[str]) -> list[int]:
        rows = {row for item in senses for row in _index_rows_by_hypernym().get(item, ())}
        return sorted(rows - {own_row} if own_row is not None else rows)

    hypernyms = wordnet.get_parents(sense)
    while hypernyms and len(list_rows_under(hypernyms)) < _MIN_RELATIVE_COUNT:
        hypernyms = [parent for hypernym in hypernyms for parent in wordnet.get_parents(hypernym)]
    words = re.findall("[a-z]{3,}", wordnet.get_definition(sense).lower())
    phrases = [*wordnet.get_lemmas(sense), *words, *(word.removesuffix("s") for word in words)]
    mentioned = sorted({row for row in map(vocabulary.find_phrase, phrases) if row not in (None, own_row)})
    row_lists = list_rows_under([sense]), list_rows_under(hypernyms), mentioned
    means = [_center_embeddings()[rows].mean(axis=0) for rows in row_lists if rows]
    return _normalize(sum(means, np.zeros(vocabulary.embeddings.shape[1], np.float32)))


@cache
def _index_rows_by_hypernym() -> dict[str, list[int]]:
    rows_by_hypernym = defaultdict(list)
    for row, sense in enumerate(load_vocabulary().senses):
        for hypernym in load_wordnet().get_ancestors(sense):
            rows_by_hypernym[hypernym].append(row)
    return dict(rows_by_hypernym)


@cache
def _center_embeddings() -> Floats:
    """Return the vocabulary's embeddings without their common direction, as unit vectors."""
    embeddings = load_vocabulary().embeddings
    return _normalize(embeddings - embeddings.mean(axis=0))


def _normalize(vectors: Floats) -> Floats:
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True).clip(min=1e-12)
