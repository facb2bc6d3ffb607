"""Placement of WordNet senses and new classes in an existing taxonomy."""

from collections.abc import Mapping, Sequence
from functools import cache

from kindof.errors import KindofError
from kindof.portable.names import normalize_name
from kindof.system.progress import log
from kindof.taxonomy.names import OBJECT, make_unused_name
from kindof.taxonomy.sense_ranking import rank_senses
from kindof.taxonomy.tree import Taxonomy
from kindof.taxonomy.wordnet import load_wordnet


def assign_senses_to_nodes(senses: Sequence[str], taxonomy: Taxonomy, nodes: list[str]) -> list[str | None]:
    """For each of `senses`, return the one of `nodes` whose sense is its nearest hypernym, or None.

    Ties resolve to the deepest node, or to the lowest common ancestor of nodes on different branches.
    """
    paths_by_sense: dict[str, list[tuple[str, ...]]] = {}
    for node in nodes:
        for sense in taxonomy.senses.get(node, []):
            paths_by_sense.setdefault(sense, []).append(taxonomy.path(node))

    @cache
    def find_node(frontier: frozenset[str]) -> str | None:
        if paths := [path for sense in frontier for path in paths_by_sense.get(sense, [])]:
            ancestors = {group for path in paths for group in path[:-1]}
            deepest_paths = [path for path in paths if path[-1] not in ancestors]
            common = [level[0] for level in zip(*deepest_paths, strict=False) if len(set(level)) == 1]
            return common[-1] if common else None
        parents = frozenset(parent for sense in frontier for parent in load_wordnet().get_parents(sense))
        return find_node(parents) if parents else None

    return [find_node(frozenset([sense])) for sense in senses]


def add_classes(
    taxonomy: Taxonomy,
    old_classes: Sequence[str],
    new_classes: Sequence[str],
    parent_hints: Mapping[str, str],
) -> Taxonomy:
    """Return `taxonomy` with `new_classes` added. Raises `KindofError` if one has the name of a group.

    The first that applies decides the parent: a sense under its entry in `parent_hints`, its existing
    node, its highest-ranked sense, that hint.
    """
    for name in new_classes:
        if name in taxonomy and taxonomy.get_spelling(name) in taxonomy.groups:
            raise KindofError(f"'{name}' is one of the model's groups; give the class a narrower name")
    hints = {normalize_name(name): group for name, group in parent_hints.items()}
    fallback_group = make_unused_name(OBJECT, [*new_classes, *taxonomy.leaves])
    groups = {group: list(members) for group, members in taxonomy.groups.items()}
    senses = dict(taxonomy.senses)
    rankings = rank_senses([*old_classes, *new_classes])
    old_class_by_sense = {sense: name for name in old_classes for sense in senses.get(name, [])}
    candidates = [sense for name in new_classes for sense in rankings[name].senses]
    nodes = assign_senses_to_nodes(candidates, taxonomy, list(taxonomy.groups))
    group_by_sense = {sense: node for sense, node in zip(candidates, nodes, strict=True) if node}
    for name in new_classes:
        hint = hints.get(normalize_name(name), fallback_group)
        is_group = hint in taxonomy and taxonomy.get_spelling(hint) in groups
        hint = taxonomy.get_spelling(hint) if is_group else fallback_group
        grouped_senses = [sense for sense in rankings[name].senses if sense in group_by_sense]
        consistent = [sense for sense in grouped_senses if hint in taxonomy.path(group_by_sense[sense])]
        sense = next(iter(consistent + rankings[name].senses), "")
        parent = group_by_sense.get(sense, hint)
        leaf = name
        if name in taxonomy:
            *ancestors, leaf = taxonomy.path(name)
            groups[ancestors[-1]].remove(leaf)
            if hint in ancestors or not consistent:
                parent = ancestors[-1]
        if consistent:
            senses[leaf] = consistent[:1]
        groups.setdefault(parent, []).append(leaf)
        log.info("'%s' joins the group '%s'.", name, parent)
        if sense in old_class_by_sense and rankings[name].is_full_match:
            message = "'%s' is learned as a new class. If it is '%s', name it so."
            log.warning(message, name, old_class_by_sense[sense])
    return Taxonomy(groups, senses)
