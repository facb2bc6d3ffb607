"""Assigns each noun of a lexicon to a node of a taxonomy, from the nodes' senses and names."""

import json
import zlib
from typing import NamedTuple

import numpy as np

from kindof.errors import KindofError, format_truncated_list
from kindof.inference.lexicon import ModelLexicon
from kindof.portable.box_ops import Floats
from kindof.portable.prompts import Concept
from kindof.semantics import THING
from kindof.system.cache import compute_source_digest, get_cache_path, read_cache_entry, write_cache_entry
from kindof.system.progress import log
from kindof.taxonomy import Taxonomy, assign_senses_to_nodes

# Of a noun and a name in a group, for the noun to join that group.
_MIN_RESEMBLANCE = 0.2
_MIN_RESEMBLANCE_WITH_SENSES = 0.35


class AssignedNouns(NamedTuple):
    """The lexicon's nouns, and then the taxonomy's names that are not among them. Every field has V rows."""

    embeddings: Floats
    nodes: list[str | None]  # a class or a group
    guesses: list[str]  # "" for a noun that is no guess
    is_thing: list[bool]  # False for a part or for stuff, unless the taxonomy names it


def assign_model_nouns(lexicon: ModelLexicon, taxonomy: Taxonomy, classes: list[str]) -> AssignedNouns:
    """Return `assign_nouns` without the text encoder, from the cache, which saves loading WordNet."""
    vocabulary = lexicon.vocabulary
    arrays = vocabulary.embeddings, vocabulary.kinds, vocabulary.is_group
    nouns = (
        vocabulary.names,
        vocabulary.nouns,
        vocabulary.senses,
        [zlib.crc32(array.tobytes()) for array in arrays],
    )
    code = compute_source_digest(
        "inference.lexicon", "inference.noun_assignment", "portable.names", "taxonomy"
    )
    path = get_cache_path("compiled", nouns, taxonomy.groups, taxonomy.senses, classes, code)
    if (content := read_cache_entry(path)) is not None:
        return AssignedNouns(vocabulary.embeddings, *json.loads(bytes(content)))
    assigned = assign_nouns(lexicon, taxonomy, classes, use_encoder=False)
    write_cache_entry(path, json.dumps(assigned[1:]).encode())
    return assigned


def assign_nouns(
    lexicon: ModelLexicon, taxonomy: Taxonomy, classes: list[str], use_encoder: bool
) -> AssignedNouns:
    """Assign the nouns of `lexicon` to `classes` and to the groups of `taxonomy`.

    A noun belongs to the narrowest name that covers it, or else to the nearest sense above it. One that is
    then in no group, or above a group without senses, joins the group whose names it most resembles.
    `use_encoder` allows the text encoder for the members and empty groups that are not nouns.
    """
    vocabulary = lexicon.vocabulary
    nodes = assign_senses_to_nodes(vocabulary.senses, taxonomy, [*classes, *taxonomy.groups])
    is_thing = vocabulary.kinds == THING
    is_guess = is_thing & ~vocabulary.is_group
    guesses = [noun if is_guess[index] else "" for index, noun in enumerate(vocabulary.nouns)]
    class_names = set(classes)
    concepts = _resolve_names(lexicon, taxonomy, class_names, use_encoder)
    added_embeddings = []
    anchors: dict[str, Floats] = {}
    is_listed = np.zeros(len(nodes), bool)  # whether a class or a member covers the noun
    for name, concept in sorted(concepts.items(), key=lambda item: -len(item[1].noun_indices)):
        is_group = name in taxonomy.groups
        is_member = not is_group and name not in class_names
        node = taxonomy.path(name)[-2] if is_member else name
        indices = _select_nouns(name, concept, nodes, taxonomy, class_names)
        for index in indices:
            nodes[index] = node
            guesses[index] = name if is_member else guesses[index]
        is_listed[indices] = not is_group
        is_thing[indices] |= name not in class_names
        if concept.embedding is None:
            anchors[name] = vocabulary.embeddings[
                (concept.noun_indices if is_group else indices or concept.noun_indices)[0]
            ]
        else:
            anchors[name] = concept.embedding
            added_embeddings.append(concept.embedding)
            nodes.append(node)
            guesses.append(name if is_member else "")
    _assign_by_resemblance(lexicon, taxonomy, anchors, nodes, np.flatnonzero(is_guess & ~is_listed).tolist())
    embeddings = (
        np.vstack([vocabulary.embeddings, *added_embeddings]) if added_embeddings else vocabulary.embeddings
    )
    return AssignedNouns(embeddings, nodes, guesses, is_thing.tolist() + [True] * len(added_embeddings))


def _select_nouns(
    name: str, concept: Concept, nodes: list[str | None], taxonomy: Taxonomy, classes: set[str]
) -> list[int]:
    """Return the nouns of `concept` that `name` takes from their present `nodes`."""
    paths = {index: taxonomy.path(node) if (node := nodes[index]) else () for index in concept.noun_indices}
    if name in taxonomy.groups:
        is_by_name = not taxonomy.senses.get(name)
        return [
            index
            for index, path in paths.items()
            if is_by_name and name not in path and nodes[index] not in classes
        ]
    # A `mouse` under electronics is not the rodent, if the groups' senses tell the two apart.
    root = taxonomy.path(name)[0]
    if any(path[:1] == (root,) for path in paths.values()):
        return [index for index, path in paths.items() if path[:1] in ((), (root,))]
    return list(paths)


def _resolve_names(
    lexicon: ModelLexicon, taxonomy: Taxonomy, classes: set[str], use_encoder: bool
) -> dict[str, Concept]:
    """Return the concept of each node of `taxonomy` that has one."""
    found = {name: lexicon.find_concept(name) for name in [*taxonomy.groups, *taxonomy.leaves]}
    concepts = {name: concept for name, concept in found.items() if concept}
    missing = [
        name
        for name in found
        if not (name in concepts or name in classes or taxonomy.groups.get(name) or taxonomy.senses.get(name))
    ]
    if missing and use_encoder:
        try:
            concepts |= zip(missing, lexicon.resolve_texts(missing), strict=True)
        except KindofError as error:
            log.warning("No unknown can be named by %s: %s.", format_truncated_list(missing), error)
    return concepts


def _assign_by_resemblance(
    lexicon: ModelLexicon,
    taxonomy: Taxonomy,
    anchors: dict[str, Floats],
    nodes: list[str | None],
    indices: list[int],
) -> None:
    """Set `nodes` at `indices` to the group of the nearest of `anchors`, where no sense decides."""
    if not anchors:
        return
    groups = [name if name in taxonomy.groups else taxonomy.path(name)[-2] for name in anchors]
    resemblances = lexicon.compute_resemblances(np.array(list(anchors.values())))
    minima = [
        _MIN_RESEMBLANCE_WITH_SENSES if taxonomy.senses.get(group) else _MIN_RESEMBLANCE for group in groups
    ]
    resemblances *= resemblances >= minima
    indices_by_node: dict[str | None, list[int]] = {}
    for index in indices:
        indices_by_node.setdefault(nodes[index], []).append(index)
    for node, members in indices_by_node.items():
        is_candidate = [
            node in (None, group) or (node in taxonomy.path(group) and not taxonomy.senses.get(group))
            for group in groups
        ]
        for index, scores in zip(members, resemblances[members] * is_candidate, strict=True):
            if scores.any():
                nodes[index] = groups[scores.argmax()]
