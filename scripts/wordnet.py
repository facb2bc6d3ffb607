"""Derive kindof's noun table and its notice from WordNet 3.0, as Debian's `wordnet-base` installs it.

python scripts/wordnet.py [DIR]
"""

import gzip
import re
from collections import Counter
from pathlib import Path

import cyclopts

from kindof.taxonomy.wordnet import TABLE_PATH


def read_records(path: Path) -> list[str]:
    """Return the lines of `path` after its license header."""
    return [line for line in path.read_text().splitlines() if not line.startswith(" ")]


def main(directory: Path = Path("/usr/share/wordnet")) -> None:
    """Write the three sections that `kindof.taxonomy.wordnet` describes."""
    synsets = read_records(directory / "data.noun")
    row_by_offset = {line[:8]: index for index, line in enumerate(synsets)}
    offsets = {
        fields[0]: fields[-int(fields[2]) :]
        for fields in map(str.split, read_records(directory / "index.noun"))
    }
    tag_counts = {
        key: int(count) for key, _, count in map(str.split, read_records(directory / "cntlist.rev"))
    }

    senses = []
    sense_counts = Counter[tuple[str, str]]()
    for line in synsets:
        record, gloss = line.split(" | ", 1)
        offset, topic, _, count, *fields = record.split()
        end = 2 * int(count, 16)
        lemmas = fields[:end:2]
        pointers = fields[end + 1 :]
        for lemma, lex_id in zip(lemmas, fields[1:end:2], strict=True):
            key = f"{lemma.lower()}%1:{topic}:{int(lex_id, 16):02}::"
            sense_counts[lemma.lower(), offset] = max(
                sense_counts[lemma.lower(), offset], tag_counts.get(key, 0)
            )
        links = zip(pointers[::4], pointers[1::4], strict=True)
        parents = " ".join(str(row_by_offset[target]) for symbol, target in links if symbol in ("@", "@i"))
        first_lemma = lemmas[0].lower()
        name = f"{first_lemma}.n.{offsets[first_lemma].index(offset) + 1:02}"
        definition = re.split(r'[;:,]\s*"', gloss)[0].strip("; ")  # without the example sentences
        instance = "i" if "@i" in pointers[::4] else ""
        senses.append("\t".join([offset, name, instance, parents, " ".join(lemmas), definition]))

    words = [
        f"{word}\t"
        + " ".join(
            f"{row_by_offset[offset]}:{sense_counts[word, offset]}".removesuffix(":0")
            for offset in word_offsets
        )
        for word, word_offsets in offsets.items()
    ]
    plurals = [line.replace(" ", "\t", 1) for line in read_records(directory / "noun.exc")]
    text = "\n\n".join("\n".join(sorted(section)) for section in (senses, words, plurals))
    with TABLE_PATH.open("wb") as file, gzip.GzipFile("", "wb", fileobj=file, mtime=0) as compressed:
        compressed.write(text.encode())

    license_lines = [
        line for line in (directory / "data.noun").read_text().splitlines() if line.startswith(" ")
    ]
    notice = [f"{TABLE_PATH.name} is derived from the nouns of WordNet 3.0, under this licence.", ""]
    notice += [re.sub(r"^ +\d+", "", line).strip() for line in license_lines]
    TABLE_PATH.with_name("WORDNET-LICENSE").write_text("\n".join(notice) + "\n")


if __name__ == "__main__":
    cyclopts.run(main)
