"""The shipped nouns and their SigLIP 2 text embeddings."""

import json
from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from safetensors import safe_open
from safetensors.numpy import load_file

from kindof.portable.names import normalize_name, normalize_text
from kindof.taxonomy.wordnet import load_wordnet

THING, PART, STUFF = range(3)
TEACHER_VOCABULARY_PATH = Path(__file__).parents[1] / "models" / "vocabulary" / "siglip2.safetensors"
NOUNS_PATH = TEACHER_VOCABULARY_PATH.with_name("nouns.safetensors")

_ES_PLURAL_STEMS = ("s", "x", "z", "ch", "sh", "o")


@dataclass(frozen=True, eq=False)
class ShippedVocabulary:
    """V nouns. The first `teacher_count` are those that the teachers and the distillation use."""

    names: list[str]
    kinds: NDArray[np.int64]  # [V], `THING`, `PART` or `STUFF`
    senses: list[str]  # WordNet senses; of a hypernym, for a noun that WordNet lacks
    is_group: NDArray[np.bool_]  # [V], True for a category such as `animal`, which is too broad for a guess
    embeddings: NDArray[np.float32]  # [V, E], unit vectors
    teacher_count: int
    display_names: dict[str, str] = field(default_factory=dict)  # of the names that have a qualifier

    @cached_property
    def nouns(self) -> list[str]:
        """The names to display: `bus` for `bus vehicle`. Several rows may have the same one."""
        return [self.display_names.get(name, name) for name in self.names]

    def find_index(self, text: str) -> int | None:
        """Return the row of `text`, ignoring case, separators, an article and a plural ending, or None."""
        phrase = normalize_text(text)
        if (index := self.find_phrase(phrase)) is not None:
            return index
        indices = map(self.find_phrase, _list_singulars(phrase))
        return next((index for index in indices if index is not None), None)

    def list_senses(self, text: str) -> list[str]:
        """Return the senses of all rows that are displayed as `text`: both of `mouse`."""
        index = self.find_index(text)
        return [] if index is None else list(self._senses_by_noun[self.nouns[index]])

    def find_phrase(self, phrase: str) -> int | None:
        """Return the row of `phrase`, ignoring only case and separators, or None."""
        return self._indices.get(phrase, self._indices.get(normalize_name(phrase)))

    @cached_property
    def _senses_by_noun(self) -> dict[str, dict[str, None]]:
        senses: dict[str, dict[str, None]] = {}
        for noun, sense in zip(self.nouns, self.senses, strict=True):
            senses.setdefault(noun, {})[sense] = None
        return senses

    @cached_property
    def _indices(self) -> dict[str, int]:
        by_name = {name: index for index, name in enumerate(self.names)}
        # A noun that has no row of its own takes its first qualified one.
        spellings = [*by_name.items(), *((noun, index) for index, noun in enumerate(self.nouns))]
        return {normalize_name(name): index for name, index in reversed(spellings)} | by_name


@cache
def load_vocabulary() -> ShippedVocabulary:
    """Load the shipped vocabulary, once per process. Its embeddings are read-only."""
    teacher_rows = load_file(TEACHER_VOCABULARY_PATH)["vocabulary"]
    tensors = load_file(NOUNS_PATH)
    with safe_open(NOUNS_PATH, "np") as file:
        metadata = file.metadata()
    rows = tensors["center"] + tensors["scales"] * tensors["offsets"]  # the offsets are int8
    embeddings = np.concatenate([teacher_rows, rows / np.linalg.norm(rows, axis=1, keepdims=True)])
    embeddings.flags.writeable = False
    return ShippedVocabulary(
        names=metadata["names"].split("\n"),
        kinds=np.array(metadata["kinds"].split(), dtype=np.int64),
        senses=metadata["senses"].split(),
        is_group=tensors["is_group"],
        embeddings=embeddings,
        teacher_count=len(teacher_rows),
        display_names=json.loads(metadata["display_names"]),
    )


def _list_singulars(phrase: str) -> list[str]:
    """Return `phrase` with each possible singular of its last word."""
    modifiers, space, word = phrase.rpartition(" ")
    forms = load_wordnet().find_word_forms(word) or [word.removesuffix("s")]
    # `cares` is not a plural of `car`.
    singulars = [form for form in forms if word != f"{form}es" or form.endswith(_ES_PLURAL_STEMS)]
    return [modifiers + space + singular for singular in singulars]
