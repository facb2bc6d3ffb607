"""The base groups, and the construction of a compact tree from them and the classes' senses."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from kindof.portable.names import normalize_name
from kindof.taxonomy.names import OBJECT
from kindof.taxonomy.tree import Taxonomy
from kindof.taxonomy.wordnet import load_wordnet

# The most useful labels for unknown objects. Each is at depth 1 or 2, and none contains another.
MAIN_GROUPS = tuple("animal vehicle food furniture appliance container tool electronics clothing".split())  # noqa: SIM905

_MAX_GROUP_SIZE = 12  # a group with more classes is split into subgroups
_MIN_SUBGROUP_SIZE = 3
_MIN_WORD_FREQUENCY = 3  # of a subgroup's name, in WordNet's tagged corpus


@dataclass
class _Group:
    name: str
    senses: list[str]
    classes: list[str] = field(default_factory=list)
    children: list["_Group"] = field(default_factory=list)

    def collect_classes(self) -> list[str]:
        return self.classes + [name for child in self.children for name in child.collect_classes()]


@cache
def load_base_groups() -> Taxonomy:
    """Load the fixed hierarchy from which built taxonomies take their groups."""
    return Taxonomy.load(Path(__file__).with_name("base_groups.yaml"), check_senses=False)


@cache
def find_base_group_path(sense: str) -> tuple[str, ...]:
    """Return the path of the base group nearest above `sense`, or (). Subgroups outrank their parents."""
    index = _index_base_groups()
    paths = []
    frontier = {sense}
    while frontier:
        paths += [path for _, path in sorted(index[hypernym] for hypernym in frontier & index.keys())]
        frontier = {parent for hypernym in frontier for parent in load_wordnet().get_parents(hypernym)}
    ancestors = {group for path in paths for group in path[:-1]}
    return next((path for path in paths if path[-1] not in ancestors), ())


@cache
def _index_base_groups() -> dict[str, tuple[int, tuple[str, ...]]]:
    """Map each sense of a base group to that group's precedence and path."""
    base = load_base_groups()
    ranked_groups = enumerate(base.senses)
    return {sense: (rank, base.path(name)) for rank, name in ranked_groups for sense in base.senses[name]}


def group_classes(senses: Mapping[str, list[str]], depth: int) -> Taxonomy:
    """Return a tree of at most `depth` levels, with each class under its last entry in `senses`."""
    base = load_base_groups()
    nodes = {name: _Group(name, group_senses) for name, group_senses in base.senses.items()}
    for name, members in base.groups.items():
        nodes[name].children = [nodes[member] for member in members]
    fallback = _Group(OBJECT, [])
    for name, class_senses in senses.items():
        path = find_base_group_path(class_senses[-1]) if class_senses else ()
        (nodes[path[-1]] if path else fallback).classes.append(name)
    for node in nodes.values():
        _split_group(node, senses)

    roots = [nodes[name] for name in base.groups if len(base.path(name)) == 1]
    if depth == 2:  # with one level of groups, the main groups become roots
        for root in roots:
            root.children = [child for child in root.children if child.name not in MAIN_GROUPS]
        roots = [nodes[name] for name in MAIN_GROUPS if nodes[name] not in roots] + roots
    roots = [_compact_group(root) for root in [*roots, fallback] if root.collect_classes()]

    groups: dict[str, list[str]] = {}
    group_senses: dict[str, list[str]] = {}
    used_keys = {normalize_name(name) for name in senses}

    def add_group(group: _Group, level_count: int) -> str:
        name = group.name
        while normalize_name(name) in used_keys:
            name = f"{name}s" if group.name == OBJECT else f"kind of {name}"
        used_keys.add(normalize_name(name))
        group_senses[name] = group.senses
        groups[name] = list(group.classes) if level_count > 1 else group.collect_classes()
        groups[name] += [add_group(child, level_count - 1) for child in group.children if level_count > 1]
        return name

    for root in roots:
        add_group(root, depth - 1)
    return Taxonomy(groups, group_senses | dict(senses))


def with_empty_groups(taxonomy: Taxonomy) -> Taxonomy:
    """Return `taxonomy` with its missing `MAIN_GROUPS` added, as labels for unknown objects."""
    base = load_base_groups()
    senses = dict(taxonomy.senses)
    groups = {name: list(members) for name, members in taxonomy.groups.items()}
    used_senses = set().union(*senses.values())
    for name in MAIN_GROUPS:
        if name not in taxonomy and used_senses.isdisjoint(base.senses[name]):
            groups[name] = []
            senses[name] = base.senses[name]
            for parent in base.path(name)[:-1]:
                groups.get(parent, []).append(name)
    return Taxonomy(groups, senses)


def _split_group(group: _Group, senses: Mapping[str, list[str]]) -> None:
    """Recursively split an oversized `group` by the hypernyms between it and its classes."""
    if len(group.classes) <= _MAX_GROUP_SIZE:
        return
    wordnet = load_wordnet()
    hypernyms = {
        name: [sense for sense in wordnet.get_ancestors(senses[name][-1]) if _is_subgroup(sense, group)]
        for name in group.classes
    }
    sizes = Counter(sense for candidates in hypernyms.values() for sense in candidates)
    valid_sizes = range(_MIN_SUBGROUP_SIZE, len(hypernyms))
    subgroups: dict[str, list[str]] = {}
    for name, candidates in hypernyms.items():
        valid = [(sizes[sense], sense) for sense in candidates if sizes[sense] in valid_sizes]
        subgroups.setdefault(max(valid)[1] if valid else "", []).append(name)
    group.classes = subgroups.pop("", [])
    for sense, names in subgroups.items():
        group.children.append(_Group(wordnet.get_lemmas(sense)[0], [sense], names))
        _split_group(group.children[-1], senses)


def _is_subgroup(sense: str, group: _Group) -> bool:
    """Return whether `sense` is a hyponym of `group`, and the primary sense of a frequent word."""
    wordnet = load_wordnet()
    if sense in group.senses or wordnet.get_ancestors(sense).isdisjoint(group.senses):
        return False
    word = wordnet.get_lemmas(sense)[0]
    primary_sense, frequency = next(iter(wordnet.get_sense_counts(word.casefold().replace(" ", "_")).items()))
    return primary_sense == sense and frequency >= _MIN_WORD_FREQUENCY and word not in load_base_groups()


def _compact_group(group: _Group) -> _Group:
    """Return `group` without empty groups, single-child chains, and one-class groups not in `MAIN_GROUPS`."""
    children = [_compact_group(child) for child in group.children if child.collect_classes()]
    if len(children) == 1 and not group.classes:
        (child,) = children
        is_main = group.name in MAIN_GROUPS
        return _Group(group.name, group.senses, child.classes, child.children) if is_main else child
    compacted = _Group(group.name, group.senses, list(group.classes))
    for child in children:
        if child.name in MAIN_GROUPS or len(child.collect_classes()) > 1:
            compacted.children.append(child)
        else:
            compacted.classes += child.classes
    return compacted
