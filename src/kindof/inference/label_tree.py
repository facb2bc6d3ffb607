"""Builds the portable post-processor's plain data from a model's spec."""

from collections.abc import Sequence

import numpy as np

from kindof.config.model_spec import ModelSpec
from kindof.inference.lexicon import ModelLexicon
from kindof.inference.noun_assignment import assign_model_nouns, assign_nouns
from kindof.portable.labelling import LabelTree
from kindof.portable.postprocess import Postprocessor
from kindof.portable.ranking import DecisionRules
from kindof.portable.semantics import NounTable
from kindof.taxonomy import Taxonomy, assign_senses_to_nodes, map_groups


def build_label_tree(spec: ModelSpec, sense_targets: Sequence[str | None], taxonomy: Taxonomy) -> LabelTree:
    """Map the head's nodes to `taxonomy`, which has all of the classes, and the namer's `sense_targets`."""
    classes = spec.classes
    names = [*classes, *taxonomy.groups]
    node_indices = {name: index for index, name in enumerate(names)}
    targets = {name: name for name in classes} | map_groups(spec.taxonomy, classes, taxonomy)
    head_names = spec.taxonomy.list_nodes(classes)
    return LabelTree(
        classes=classes,
        groups=list(taxonomy.groups),
        paths=[[node_indices[step] for step in taxonomy.path(name)] for name in names],
        head_nodes=[node_indices[targets[name]] if name in targets else None for name in head_names],
        sense_nodes=[node_indices[name] if name else None for name in sense_targets],
        threshold=spec.thresholds.group,
    )


def build_postprocessor(
    spec: ModelSpec, senses: Sequence[str] = (), taxonomy: Taxonomy | None = None
) -> Postprocessor:
    """Return the post-processor that `spec` describes, for a namer that outputs the WordNet `senses`.

    `taxonomy` replaces the model's, and must contain every class, as `regroup_classes` ensures.
    """
    taxonomy = spec.taxonomy if taxonomy is None else taxonomy
    sense_targets = assign_senses_to_nodes(senses, taxonomy, [*spec.classes, *taxonomy.groups])
    return Postprocessor(
        spec.postprocess, _build_rules(spec), build_label_tree(spec, sense_targets, taxonomy)
    )


def build_semantic_postprocessor(
    spec: ModelSpec, lexicon: ModelLexicon, taxonomy: Taxonomy | None = None
) -> Postprocessor:
    """Return the post-processor of a model with semantic embeddings, which are compared with `lexicon`.

    `taxonomy` is as for `build_postprocessor`. Its names may run the text encoder; the model's never do.
    """
    if taxonomy is None:
        taxonomy = spec.taxonomy
        assigned = assign_model_nouns(lexicon, taxonomy, spec.classes)
    else:
        assigned = assign_nouns(lexicon, taxonomy, spec.classes, use_encoder=True)
    padding = 0, len(assigned.nodes) - len(lexicon.vocabulary.names)
    accepted_nouns = [
        (class_index, noun_index)
        for class_index, name in enumerate(spec.classes)
        for noun_index in map(lexicon.vocabulary.find_index, spec.look_alike_classes.get(name, ()))
        if noun_index is not None
    ]
    nouns = NounTable(
        embeddings=assigned.embeddings,
        center=lexicon.center,
        is_thing=np.array(assigned.is_thing),
        is_broad=np.pad(lexicon.vocabulary.is_group, padding),
        guesses=np.array(assigned.guesses),
        can_back_off=np.isin(spec.classes, list(spec.look_alike_classes)),
        accepted_nouns=np.array(accepted_nouns, np.intp).reshape(-1, 2),
    )
    tree = build_label_tree(spec, assigned.nodes, taxonomy)
    return Postprocessor(spec.postprocess, _build_rules(spec), tree, nouns)


def _build_rules(spec: ModelSpec) -> DecisionRules:
    thresholds = spec.thresholds.model_dump(exclude={"group"})
    return DecisionRules(**thresholds, dismisses=spec.dismisses, novelty=spec.few_shot_weights)
