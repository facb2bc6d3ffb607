"""Build a taxonomy from class names."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

from kindof.errors import KindofError, format_truncated_list
from kindof.portable.box_ops import Floats
from kindof.portable.names import normalize_name
from kindof.system.filesystem import PathLike, check_output_files
from kindof.system.progress import log
from kindof.taxonomy.grouping import find_base_group_path, group_classes
from kindof.taxonomy.names import parse_name_list
from kindof.taxonomy.sense_ranking import find_produce_sense, rank_senses
from kindof.taxonomy.tree import Taxonomy
from kindof.taxonomy.wordnet import load_wordnet

DEFAULT_DEPTH = 4

SenseCallback = Callable[[str, list[str]], str | None]
"""Receives a name and its ranked candidate senses, and returns the intended sense or None."""
EmbeddingCallback = Callable[[list[str]], Mapping[str, Floats]]
"""Receives names, the most ambiguous first, and returns SigLIP 2 embeddings [n, E] of any of them."""


def build_taxonomy(
    classes: str | Iterable[str],
    out: PathLike | None = None,
    *,
    depth: int = DEFAULT_DEPTH,
    senses: Mapping[str, Sequence[str]] | None = None,
    ask: SenseCallback | None = None,
    embed: EmbeddingCallback | None = None,
    overwrite: bool = False,
) -> Taxonomy:
    """Return a taxonomy of `classes` from their WordNet senses, logging ambiguous and ungrouped ones.

    Args:
        classes: The names, which may be one comma-separated string.
        out: A YAML file to write.
        depth: The maximum number of levels, including the classes.
        senses: Known senses by name, such as LVIS's synsets. Those that WordNet lacks are ignored.
        ask: Resolves each ambiguous name. Without it, the highest-ranked sense is used.
        embed: Embeds the objects of names that have several senses, as `partial(embed_classes, data)` does.
        overwrite: Replace `out`.

    Raises:
        KindofError: `classes` is empty or too large, `depth` is below 2, or `out` already exists.
    """
    names = parse_name_list(classes).values()
    if depth < 2:
        raise KindofError(f"--depth must be at least 2, for groups and their classes, not {depth}")
    if out is not None:
        check_output_files([Path(out).expanduser()], overwrite)

    wordnet = load_wordnet()
    known_senses = {
        normalize_name(name): [sense for sense in values if sense in wordnet]
        for name, values in (senses or {}).items()
    }
    rankings = rank_senses(names)
    if embed:
        undecided = [name for name in names if not known_senses.get(normalize_name(name))]
        undecided = [name for name in undecided if len(rankings[name].senses) > 1]
        rankings = rank_senses(names, embed(sorted(undecided, key=lambda name: rankings[name].margin)))
    selected = {}
    ambiguous_senses = {}
    for name, ranking in rankings.items():
        sense = next(iter(ranking.senses), None)
        if valid := known_senses.get(normalize_name(name)):
            sense = valid[0]
        elif ask and ranking.is_ambiguous:
            sense = ask(name, ranking.senses)
        elif sense and (ranking.is_ambiguous or not ranking.is_full_match):
            ambiguous_senses[name] = sense
        produce_sense = find_produce_sense(sense, ranking.senses) if sense else None
        selected[name] = list(filter(None, [sense, produce_sense]))

    if ambiguous_senses:
        log.info("Senses selected for names that are ambiguous, or that match WordNet only in part:")
    for name, sense in ambiguous_senses.items():
        log.info("  %s: %s, %s", name, sense, wordnet.get_definition(sense))
    taxonomy = group_classes(selected, depth)
    ungrouped = [name for name in names if not (selected[name] and find_base_group_path(selected[name][-1]))]
    if ungrouped:
        message = "Classes that match no group are left in '%s': %s"
        log.warning(message, taxonomy.path(ungrouped[0])[0], format_truncated_list(ungrouped, 50))
    if out is not None:
        taxonomy.save(out)
    return taxonomy
