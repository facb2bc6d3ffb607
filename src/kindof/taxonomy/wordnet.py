"""WordNet 3.0's nouns, from the table that `scripts/wordnet.py` derives.

The table has three sections of sorted, tab-separated lines, which are binary-searched and parsed lazily:
senses (as in `_Row`), words (each sense's row, and its frequency count), and irregular plurals.
"""

import gzip
import re
from bisect import bisect_left
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple

TABLE_PATH = Path(__file__).with_name("wordnet.tsv.gz")

_SINGULAR_SUFFIXES = {"s": "", "es": "", "ies": "y", "ves": "f", "men": "man", "people": "person"}


class _Row(NamedTuple):
    offset: str
    sense: str
    instance: str
    parents: str
    lemmas: str
    definition: str


class WordNet:
    """The noun database. A sense is named by its first lemma and sense number, as in `kite.n.03`."""

    def __init__(self, table: str) -> None:
        self._senses, self._words, self._plurals = (part.split("\n") for part in table.split("\n\n"))
        self._rows: dict[str, _Row] = {}
        self._ancestors: dict[str, frozenset[str]] = {}

    def __contains__(self, sense: str) -> bool:
        return sense in self.get_sense_counts(sense.rpartition(".n.")[0])

    def __iter__(self) -> Iterator[str]:
        return (self._parse_row(row).sense for row in range(len(self._senses)))

    def find_senses(self, name: str) -> list[str]:
        """Return the senses of `name` by descending frequency, followed by those of its singular."""
        words = self.find_word_forms(name)
        return list(dict.fromkeys(sense for word in words for sense in self.get_sense_counts(word)))

    def find_word_forms(self, name: str) -> list[str]:
        """Return the WordNet words that match `name`, ignoring case, separators and plural endings."""
        parts = re.split(r"[\s_-]+", name.strip().casefold())
        spellings = ["_".join(name.casefold().split()), "_".join(parts), "-".join(parts), "".join(parts)]
        forms = []
        for word in dict.fromkeys(spellings):
            forms += [word, *_search_lines(self._plurals, word).split()]
            if len(word) > 3 and not word.endswith("ss"):
                suffixes = filter(word.endswith, _SINGULAR_SUFFIXES)
                forms += [word.removesuffix(suffix) + _SINGULAR_SUFFIXES[suffix] for suffix in suffixes]
        if len(parts) > 1:
            singulars = _search_lines(self._plurals, parts[-1]).split()
            forms += ["_".join([*parts[:-1], singular]) for singular in singulars]
        return [word for word in dict.fromkeys(forms) if _search_lines(self._words, word)]

    def get_sense_counts(self, word: str) -> dict[str, int]:
        """Map each sense of the WordNet word `word` to its frequency in the tagged corpus."""
        entries = (entry.partition(":") for entry in _search_lines(self._words, word).split())
        return {self._parse_row(int(row)).sense: int(count or 0) for row, _, count in entries}

    def get_parents(self, sense: str) -> list[str]:
        """Return the direct hypernyms of `sense`."""
        return [self._parse_row(int(row)).sense for row in self._get_row(sense).parents.split()]

    def get_ancestors(self, sense: str) -> frozenset[str]:
        """Return `sense` and all of its transitive hypernyms."""
        if sense not in self._ancestors:
            parents = self.get_parents(sense)
            self._ancestors[sense] = frozenset([sense]).union(*map(self.get_ancestors, parents))
        return self._ancestors[sense]

    def get_lemmas(self, sense: str) -> list[str]:
        """Return the lemmas of `sense`, with spaces for underscores and their case preserved."""
        return [lemma.replace("_", " ") for lemma in self._get_row(sense).lemmas.split()]

    def get_definition(self, sense: str) -> str:
        """Return the gloss of `sense`."""
        return self._get_row(sense).definition

    def is_instance(self, sense: str) -> bool:
        """Return whether `sense` is a named entity, such as Paris, rather than a category."""
        return bool(self._get_row(sense).instance)

    def get_sense_at_offset(self, offset: int) -> str:
        """Return the sense at `offset`: 1440764 for ImageNet's n01440764. Raises `KeyError` if none."""
        if not (fields := _search_lines(self._senses, f"{offset:08}")):
            raise KeyError(offset)
        return fields.partition("\t")[0]

    def _parse_row(self, index: int) -> _Row:
        row = _Row(*self._senses[index].split("\t"))
        return self._rows.setdefault(row.sense, row)

    def _get_row(self, sense: str) -> _Row:
        if sense not in self._rows and sense not in self:
            raise KeyError(sense)
        return self._rows[sense]


@cache
def load_wordnet() -> WordNet:
    """Load the shipped table, once per process."""
    return WordNet(gzip.decompress(TABLE_PATH.read_bytes()).decode())


def _search_lines(lines: list[str], key: str) -> str:
    """Return the remaining fields of the line whose first field is `key`, or an empty string."""
    prefix = key + "\t"
    index = bisect_left(lines, prefix)
    return lines[index][len(prefix) :] if index < len(lines) and lines[index].startswith(prefix) else ""
