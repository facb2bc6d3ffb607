"""Mappings between two label spaces: equivalent classes of two data sets, and groups of two taxonomies."""

from collections import Counter
from collections.abc import Mapping, Sequence
from difflib import get_close_matches
from functools import cache
from itertools import takewhile

from kindof.errors import KindofError, format_truncated_list
from kindof.portable.names import normalize_name
from kindof.system.progress import log
from kindof.taxonomy.names import index_names
from kindof.taxonomy.selection import check_classes, load_shipped_taxonomy, with_senses
from kindof.taxonomy.tree import Taxonomy

Senses = Mapping[str, Sequence[str]]

# Aliases of COCO's classes that cannot be matched by WordNet sense.
_LVIS = {"ball": "sports ball", "computer_keyboard": "keyboard", "flowerpot": "potted plant"}
_OBJECTS365 = {
    "Bowl/Basin": "bowl",
    "Dinning Table": "dining table",
    "Hair Dryer": "hair drier",
    "Handbag/Satchel": "handbag",
    "Luggage": "suitcase",
    "Moniter/TV": "tv",
    "Monitor/TV": "tv",
    "Orange/Tangerine": "orange",
    "Skiboard": "skis",
    "Stuffed Toy": "teddy bear",
    "Wild Bird": "bird",
}
_COCO_KEYS = {normalize_name(alias): normalize_name(name) for alias, name in (_LVIS | _OBJECTS365).items()}


def match_classes(
    names: Sequence[str], senses: Senses, other_names: Sequence[str], other_senses: Senses
) -> dict[str, str]:
    """Map `names` one-to-one to `other_names`: by normalized name first, then by COCO alias or sense."""
    unmatched = index_names(other_names)
    matches = {name: unmatched.pop(key) for name in names if (key := normalize_name(name)) in unmatched}
    remaining = [name for name in names if name not in matches]
    if unmatched and remaining:
        key_by_id = {id_: key for key in unmatched for id_ in _list_concepts(unmatched[key], other_senses)}
        for name in remaining:
            keys = [key_by_id[id_] for id_ in _list_concepts(name, senses) if id_ in key_by_id]
            if available_keys := [key for key in keys if key in unmatched]:
                matches[name] = unmatched.pop(available_keys[0])
    return matches


def _list_concepts(name: str, senses: Senses) -> list[str]:
    """Return the COCO key of `name` and its senses. Senses are inferred only for COCO's classes."""
    key = _COCO_KEYS.get(normalize_name(name), normalize_name(name))
    return [key, *(senses.get(name) or _load_coco_senses().get(key, ()))]


@cache
def _load_coco_senses() -> dict[str, list[str]]:
    taxonomy = load_shipped_taxonomy()
    senses = with_senses(taxonomy, taxonomy.leaves).senses
    return {normalize_name(name): senses[name] for name in taxonomy.leaves}


def regroup_classes(
    source: Taxonomy, classes: Sequence[str], target: Taxonomy, warn_unused: bool = True
) -> Taxonomy:
    """Return `target` extended with a model's `classes`, and with the senses of its taxonomy `source`.

    An unlisted class goes under its nearest `source` ancestor in `target`: `moves: [animal]` is sufficient.
    `warn_unused` logs the members of `target` that `source` lacks.

    Raises:
        KindofError: `target` has neither a class nor any of its ancestors, or has a class as a group.
    """
    groups = {group: list(members) for group, members in target.groups.items()}
    for group in source.groups:
        if group in target:
            groups.setdefault(target.get_spelling(group), [])
    missing = []
    for name in classes:
        listed_nodes = [target.get_spelling(node) for node in source.path(name) if node in target]
        if not listed_nodes:
            missing.append(name)
        elif name not in target:
            groups[listed_nodes[-1]].append(name)
    if missing:
        raise KindofError(
            f"the taxonomy lacks the model's {format_truncated_list(missing)}; list each, or a group that"
            f" contains it, such as '{source.path(missing[0])[0]}'"
        )
    extended = Taxonomy(groups, target.senses).with_spellings(classes)
    check_classes(extended, classes, "the taxonomy")

    if warn_unused and (unused := [name for name in target.leaves if name not in source]):
        unused[:5] = [_append_suggestion(name, [*classes, *source.groups]) for name in unused[:5]]
        message = "The model knows no class or group of these names, so they are never predicted: %s."
        log.warning(message, format_truncated_list(unused, 5))

    senses = with_senses(extended, classes, source).senses
    class_counts = Counter(group for name in classes for group in source.path(name))
    for group, target_group in map_groups(source, classes, extended).items():
        is_ancestor = target_group in source and target_group in source.path(group)
        # A single class does not transfer its group's senses: `drinks: [bottle]` is not every container.
        is_singleton = class_counts[group] == 1 and not is_ancestor
        if group not in extended and target_group not in extended.senses and not is_singleton:
            senses[target_group] = list(dict.fromkeys(senses[target_group] + source.senses.get(group, [])))
    return Taxonomy(extended.groups, senses)


def _append_suggestion(name: str, known_names: Sequence[str]) -> str:
    return name + "".join(f" ({match}?)" for match in get_close_matches(name, known_names, n=1))


def map_groups(source: Taxonomy, classes: Sequence[str], target: Taxonomy) -> dict[str, str]:
    """Map each group of `source` to a group of `target` that contains all of its `classes`, if one does.

    The group of the same name is preferred, then the deepest. An unmatched empty group maps as its parent.
    """
    paths: dict[str, list[tuple[str, ...]]] = {group: [] for group in source.groups}
    for name in classes:
        for group in source.path(name)[:-1]:
            paths[group].append(target.path(name)[:-1])
    mapping: dict[str, str] = {}
    for group in sorted(source.groups, key=lambda group: len(source.path(group))):
        levels = takewhile(lambda names: len(set(names)) == 1, zip(*paths[group], strict=False))
        common_ancestors = [names[0] for names in levels]
        same_name = target.get_spelling(group) if group in target else ""
        if same_name in target.groups and (same_name in common_ancestors or not paths[group]):
            mapping[group] = same_name
        elif common_ancestors:
            mapping[group] = common_ancestors[-1]
        elif not paths[group] and (parents := mapping.keys() & source.path(group)[-2:-1]):
            mapping[group] = mapping[parents.pop()]
    return mapping
