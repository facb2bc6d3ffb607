"""How often the taxonomy builder selects a class's published WordNet sense from names alone, and its speed.

python -m benchmarks.accuracy.senses LVIS_DIRECTORY [--misses]
"""

import json
import time
from itertools import islice
from pathlib import Path

import cyclopts

from kindof import build_taxonomy
from kindof.taxonomy import load_wordnet, select_senses


def main(directory: Path, *, misses: bool = False) -> None:
    """Score every class in `directory`, which contains coco_to_synset.json and lvis_v1_categories.json."""
    coco_categories = json.loads((directory / "coco_to_synset.json").read_text())
    lvis_categories = json.loads((directory / "lvis_v1_categories.json").read_text())
    coco = {name: category["synset"] for name, category in coco_categories.items()}
    lvis = {category["name"]: category["synset"] for category in lvis_categories}

    for depth in (3, 5):  # the first time includes loading WordNet
        start = time.perf_counter()
        groups = build_taxonomy(lvis, depth=depth).groups
        seconds = time.perf_counter() - start
        print(
            f"LVIS, depth {depth}: {seconds:.1f} s, {len(groups)} groups, {len(groups['object'])} ungrouped"
        )

    for title, expected in ("COCO", coco), ("LVIS, whose senses the shipped vocabulary has", lvis):
        selected = select_senses(expected)
        incorrect = [name for name in expected if selected[name] != expected[name]]
        correct_count = len(expected) - len(incorrect)
        print(f"{title}: {correct_count} of {len(expected)}, {correct_count / len(expected):.1%}")
        if misses:
            for name in incorrect:
                print(f"  {name}: {selected[name]}, expected {expected[name]}")

    wordnet = load_wordnet()
    words = dict.fromkeys(wordnet.get_lemmas(sense)[0].lower() for sense in wordnet)
    for word_count in (5_000, 50_000):
        start = time.perf_counter()
        build_taxonomy(islice(words, word_count))
        print(f"{word_count} of WordNet's words: {time.perf_counter() - start:.1f} s")


if __name__ == "__main__":
    cyclopts.run(main)
