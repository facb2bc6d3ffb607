"""Selection of the taxonomy for a training run, and completion of its senses."""

from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path

from kindof.errors import KindofError
from kindof.portable.names import normalize_name
from kindof.system.filesystem import PathLike
from kindof.system.progress import log
from kindof.taxonomy.builder import build_taxonomy
from kindof.taxonomy.grouping import load_base_groups, with_empty_groups
from kindof.taxonomy.names import OBJECT, find_names, index_names, make_unused_name
from kindof.taxonomy.sense_ranking import rank_senses
from kindof.taxonomy.tree import Taxonomy


@cache
def load_shipped_taxonomy() -> Taxonomy:
    """Load the taxonomy of COCO's classes, once per process."""
    return Taxonomy.load(Path(__file__).with_name("coco.yaml"), check_senses=False)


def select_taxonomy(
    classes: Sequence[str], supercategories: Mapping[str, str], path: PathLike | None = None
) -> Taxonomy:
    """Return the first that applies: the file `path`, the shipped tree, `supercategories`, a built tree.

    Raises:
        KindofError: The file `path` is invalid, or does not have each of `classes` as a leaf.
    """
    if path is not None:
        taxonomy = Taxonomy.load(path)
        check_classes(taxonomy, classes, str(path))
        return taxonomy

    keys = index_names(classes)
    shipped = load_shipped_taxonomy()
    if keys.keys() <= index_names(shipped.leaves).keys():
        log.info("Taxonomy: the shipped one.")
        return shipped.with_spellings(classes)

    fallback_group = make_unused_name(OBJECT, classes)
    parents = {normalize_name(name): parent for name, parent in supercategories.items()}
    spelling = index_names([fallback_group, *parents.values()])
    groups: dict[str, list[str]] = {}
    for key, name in keys.items():
        parent = normalize_name(parents.get(key, fallback_group))
        groups.setdefault(fallback_group if parent in keys else spelling[parent], []).append(name)
    if 1 < len(groups) < len(keys):
        log.info("Taxonomy: the data's supercategories.")
        return Taxonomy(groups)

    log.info("Taxonomy: built from WordNet. To correct it, see `kindof taxonomy build` and --taxonomy.")
    return with_empty_groups(build_taxonomy(classes))


def check_classes(taxonomy: Taxonomy, classes: Sequence[str], source: str) -> None:
    """Raise a `KindofError` that names `source` unless each of `classes` is a leaf of `taxonomy`."""
    for name in classes:
        if name in taxonomy and taxonomy.get_spelling(name) in taxonomy.groups:
            raise KindofError(f"'{name}' is a class but a group in {source}; rename the group")
    find_names(classes, taxonomy.leaves, source)


def with_senses(taxonomy: Taxonomy, classes: Sequence[str], *fallbacks: Taxonomy) -> Taxonomy:
    """Return a copy of `taxonomy` that has senses for exactly its groups and `classes`.

    Missing senses come from the node of the same name in `fallbacks` or a shipped tree, or else from WordNet.
    WordNet must match the full name, since `large animal` does not mean `animal`.
    """
    names = [*taxonomy.groups, *map(taxonomy.get_spelling, classes)]
    senses: dict[str, list[str]] = {}
    for tree in (taxonomy, *fallbacks, load_shipped_taxonomy(), load_base_groups()):
        for name in names:
            node = tree.get_spelling(name) if name in tree else ""
            if node in tree.senses and (node in tree.groups) == (name in taxonomy.groups):
                senses.setdefault(name, tree.senses[node])
    if len(senses) < len(names):
        for name, ranking in rank_senses(names).items():
            is_usable = ranking.is_full_match and normalize_name(name) != OBJECT
            senses.setdefault(name, ranking.senses[:1] if is_usable else [])
    return Taxonomy(taxonomy.groups, {name: senses[name] for name in names})
