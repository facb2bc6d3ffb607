"""Interprets names in a model's semantic space: the classes, a taxonomy's groups and members, and prompts."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np
from safetensors import SafetensorError, safe_open

from kindof.config.model_spec import ModelSpec
from kindof.errors import KindofError, format_truncated_list, translate_read_errors
from kindof.portable.box_ops import Floats
from kindof.portable.names import normalize_text
from kindof.portable.prompts import Concept
from kindof.portable.stored_lexicon import StoredLexicon
from kindof.semantics import ShippedVocabulary, embed_texts, load_vocabulary
from kindof.taxonomy import load_wordnet, normalize_name

_SAME_SPACE_COSINE = 0.999  # of a namer's nouns with the shipped ones, which are stored in float16
_SUBCATEGORY_COSINE = 0.35  # between centered embeddings
_RELATED_COSINE = 0.55  # between centered embeddings: another sense of a name counts from this


class ModelLexicon:
    """The nouns of `vocabulary`, for the model of `spec` whose mean semantic embedding is `center`."""

    def __init__(self, spec: ModelSpec, vocabulary: ShippedVocabulary, center: Floats) -> None:
        self.vocabulary = vocabulary
        self.center = center
        self._spec = spec
        self._concepts: dict[int, Concept] = {}

    @classmethod
    def load(cls, spec: ModelSpec, namer_path: Path) -> Self | None:
        """Return the lexicon of the namer at `namer_path`, or None if it has no semantic embeddings.

        A namer that was distilled from another teacher than the shipped nouns' has only its own nouns.

        Raises:
            KindofError: The file is damaged.
        """
        message = f"{namer_path} is damaged, or is not a namer"
        with translate_read_errors(message, SafetensorError, KeyError), safe_open(namer_path, "np") as file:
            tensor_names = file.keys()
            if "vocabulary" not in tensor_names:
                return None
            embeddings = file.get_tensor("vocabulary").astype(np.float32)
            vocabulary = load_vocabulary()
            shipped = vocabulary.embeddings[: vocabulary.teacher_count]
            if (
                shipped.shape != embeddings.shape
                or np.median((shipped * embeddings).sum(1)) < _SAME_SPACE_COSINE
            ):
                metadata = file.metadata() or {}
                names = metadata["names"].split("\n")
                vocabulary = ShippedVocabulary(
                    names=names,
                    kinds=np.array(metadata["kinds"].split(), np.int64),
                    senses=metadata["senses"].split(),
                    is_group=np.zeros(len(names), bool),
                    embeddings=embeddings,
                    teacher_count=len(names),
                )
            return cls(spec, vocabulary, file.get_tensor("center").astype(np.float32))

    def find_class(self, name: str) -> int | None:
        """Return the index of the class that has `name`, its noun or its WordNet sense, or None."""
        keys = [normalize_name(name), *self._list_noun_keys(name)]
        return next((self._class_indices[key] for key in keys if key in self._class_indices), None)

    def resolve_texts(self, texts: Sequence[str]) -> list[Concept]:
        """Return the concept of each of `texts`, with the text encoder for those that are not nouns.

        Raises:
            KindofError: The encoder is needed, and is unavailable or rejects a text.
        """
        concepts = {text: self.find_concept(text) for text in texts}
        missing = [text for text, concept in concepts.items() if concept is None]
        if missing and self.vocabulary is not load_vocabulary():
            raise KindofError(
                f"this model has its own vocabulary, which lacks {format_truncated_list(missing)}; use one of"
                " its nouns, or --example"
            )
        for text, embedding in zip(missing, embed_texts(missing), strict=True):
            concepts[text] = Concept(
                self._find_related_nouns(load_wordnet().find_senses(text), embedding), embedding
            )
        return [concept for text in texts if (concept := concepts[text])]

    def find_concept(self, text: str) -> Concept | None:
        """Return the concept of `text` if it is one of the nouns, or else None."""
        index = self.vocabulary.find_index(text)
        if index is not None and index not in self._concepts:
            homonyms = self._nouns_by_label[normalize_name(self.vocabulary.nouns[index])]
            own_senses = [self.vocabulary.senses[row] for row in homonyms if self.has_own_sense(row)]
            covered = [row for sense in own_senses for row in self._nouns_by_ancestor[sense]]
            if self.vocabulary.is_group[index] and not own_senses:
                covered = self._find_subcategory_nouns(index)
            senses = load_wordnet().find_senses(self.vocabulary.nouns[index])
            related = self._find_related_nouns(senses, self.vocabulary.embeddings[index])
            self._concepts[index] = Concept(list(dict.fromkeys([index, *homonyms, *covered, *related])))
        return None if index is None else self._concepts[index]

    def build_stored_lexicon(self, texts: Sequence[str]) -> StoredLexicon:
        """Return the tables with which an export interprets the classes, the nouns and `texts`."""
        stored = StoredLexicon({}, {}, {})
        names = [*self.vocabulary.names, *self.vocabulary.nouns, *self._spec.classes, *texts]
        names_by_key = {normalize_name(name): name for name in reversed(names)}
        names_by_key |= {normalize_text(name): name for name in names}
        for key, name in names_by_key.items():
            if (class_index := self.find_class(name)) is not None:
                stored.class_indices[key] = class_index
            else:
                ((noun_indices, embedding),) = self.resolve_texts([name])
                stored.noun_indices[key] = list(noun_indices)
                if embedding is not None:
                    stored.embeddings[key] = embedding.tolist()
        return stored

    def has_own_sense(self, index: int) -> bool:
        """Return whether the sense of the noun at `index` is its meaning, and not only a hypernym."""
        return self.vocabulary.senses[index] in load_wordnet().find_senses(self.vocabulary.nouns[index])

    def compute_resemblances(self, embeddings: Floats) -> Floats:
        """Return each noun's cosines [V, n] with the text `embeddings` [n, E], averaged with its hypernyms'.

        `banana` is nearer to `fresh food` through `fruit` than by itself.
        """
        cosines = self.center_embeddings(self.vocabulary.embeddings) @ self.center_embeddings(embeddings).T
        totals = np.zeros_like(cosines)
        counts = np.zeros((len(cosines), 1))
        senses = self.vocabulary.senses
        for index, sense in enumerate(senses):
            kinds = [row for row in self._nouns_by_ancestor[sense] if senses[row] != sense]
            if kinds and self.has_own_sense(index):
                totals[kinds] += cosines[index]
                counts[kinds] += 1
        return np.where(counts > 0, (cosines + totals / counts.clip(min=1)) / 2, cosines)

    def center_embeddings(self, embeddings: Floats) -> Floats:
        """Return the unit directions of the text `embeddings` [..., E] from the mean noun."""
        offsets = embeddings - self._mean_noun
        return offsets / np.linalg.norm(offsets, axis=-1, keepdims=True)

    def _find_subcategory_nouns(self, index: int) -> list[int]:
        """Return the kinds of its hypernym that resemble the category at `index`, such as `sea animal`."""
        indices = np.array(self._nouns_by_ancestor[self.vocabulary.senses[index]])
        directions = self.center_embeddings(self.vocabulary.embeddings[[index, *indices]])
        return indices[directions[1:] @ directions[0] >= _SUBCATEGORY_COSINE].tolist()

    def _find_related_nouns(self, senses: Iterable[str], embedding: Floats) -> list[int]:
        """Return the nouns at or below those of `senses` that have a noun which resembles `embedding` [E]."""
        direction = self.center_embeddings(embedding)
        related = []
        for sense in senses:
            if indices := self._nouns_by_ancestor.get(sense):
                cosines = self.center_embeddings(self.vocabulary.embeddings[indices]) @ direction
                related += indices if cosines.max() >= _RELATED_COSINE else []
        return related

    def _list_noun_keys(self, name: str) -> list[int | str]:
        index = self.vocabulary.find_index(name)
        if index is None:
            return []
        keys: list[int | str] = [normalize_name(self.vocabulary.names[index]), index]
        return [*keys, self.vocabulary.senses[index]] if self.has_own_sense(index) else keys

    @cached_property
    def _class_indices(self) -> dict[int | str, int]:
        """The class index by normalized name, by noun index and by sense."""
        indices: dict[int | str, int] = {}
        for class_index, name in enumerate(self._spec.classes):
            indices[normalize_name(name)] = class_index
            for key in self._list_noun_keys(name):
                indices.setdefault(key, class_index)
        return indices

    @cached_property
    def _mean_noun(self) -> Floats:
        return self.vocabulary.embeddings.mean(axis=0)

    @cached_property
    def _nouns_by_label(self) -> dict[str, list[int]]:
        nouns = defaultdict(list)
        for index, label in enumerate(self.vocabulary.nouns):
            nouns[normalize_name(label)].append(index)
        return nouns

    @cached_property
    def _nouns_by_ancestor(self) -> dict[str, list[int]]:
        wordnet = load_wordnet()
        nouns: dict[str, list[int]] = defaultdict(list)
        for index, sense in enumerate(self.vocabulary.senses):
            for ancestor in wordnet.get_ancestors(sense):
                nouns[ancestor].append(index)
        return nouns
