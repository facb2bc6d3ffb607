"""The lexicon of an exported model, which has neither WordNet nor a text encoder."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..errors import KindofError, format_truncated_list
from .names import normalize_name, normalize_text
from .prompts import Concept

_PLURAL_ENDINGS = (("s$", ""), ("(?<=[sxzho])es$", ""), ("ies$", "y"), ("ves$", "f"), ("ves$", "fe"))


class StoredLexicon(NamedTuple):
    """JSON-serializable tables, keyed by both `normalize_text` and `normalize_name` of each name."""

    class_indices: dict[str, int]
    noun_indices: dict[str, list[int]]
    embeddings: dict[str, list[float]]  # of the texts that are not nouns

    def find_class(self, name: str) -> int | None:
        """Return the index of the model's class that `name` means, or None."""
        return self.class_indices.get(self._find_key(name))

    def resolve_texts(self, texts: Sequence[str]) -> list[Concept]:
        """Return the concept of each of `texts`. Raise `KindofError` if one was not exported."""
        keys = [self._find_key(text) for text in texts]
        if missing := [text for text, key in zip(texts, keys, strict=True) if key not in self.noun_indices]:
            raise KindofError(
                f"this export has no embedding of {format_truncated_list(missing)}; add each to the --text of"
                " `kindof export`"
            )
        embeddings = {
            key: np.array(self.embeddings[key], np.float32) for key in self.embeddings.keys() & keys
        }
        return [Concept(self.noun_indices[key], embeddings.get(key)) for key in keys]

    def _find_key(self, name: str) -> str:
        """Return the stored key of `name` or of its singular. `wine glass` and `wineglass` can differ."""
        text = normalize_text(name)
        forms = [text, *(re.sub(plural, singular, text) for plural, singular in _PLURAL_ENDINGS)]
        keys = [key for form in forms for key in (form, normalize_name(form))]
        return next((key for key in keys if key in self.noun_indices or key in self.class_indices), text)
