"""Assigning WordNet senses and new classes to the groups of a taxonomy."""

import pytest
from support.postprocessing import SPEC

from kindof import KindofError, Taxonomy
from kindof.taxonomy import (
    add_classes,
    assign_senses_to_nodes,
    load_shipped_taxonomy,
    load_wordnet,
    with_senses,
)

TAXONOMY = with_senses(SPEC.taxonomy, SPEC.classes)


def test_group_does_not_inherit_sense_of_its_head_noun():
    taxonomy = with_senses(Taxonomy({"dangerous animal": [], "insect": [], "weapons": []}), [])
    assert taxonomy.senses == {"dangerous animal": [], "insect": ["insect.n.01"], "weapons": ["weapon.n.01"]}


def test_sense_shared_by_siblings_is_assigned_to_their_parent():
    taxonomy = Taxonomy({"all": ["a", "b"], "a": [], "b": []}, {"a": "animal.n.01", "b": "animal.n.01"})
    assert assign_senses_to_nodes(["zebra.n.01", "pizza.n.01"], taxonomy, list(taxonomy.groups)) == [
        "all",
        None,
    ]


def test_no_shipped_group_has_the_sense_of_a_member():
    taxonomy = load_shipped_taxonomy()
    wordnet = load_wordnet()
    senses = {sense for group_senses in taxonomy.senses.values() for sense in group_senses}
    assert all(sense in wordnet for sense in senses)
    assert not senses & {sense for leaf in taxonomy.leaves for sense in wordnet.find_senses(leaf)}


def test_new_class_joins_nearest_group():
    supercategories = {"zork": "utensil", "bat": "sports equipment", "mouse": "animal", "kite": "animal"}
    expected = {
        "okapi": "animal",
        "forklift": "land vehicle",
        "blorp": "object",
        "Teddy_Bear": "household item",
    }
    expected |= supercategories
    taxonomy = add_classes(TAXONOMY, SPEC.classes, list(expected), supercategories | {"okapi": "furniture"})
    assert {name: taxonomy.path(name)[-2] for name in expected} == expected
    with pytest.raises(KindofError, match="'animal' is one of the model's groups"):
        add_classes(TAXONOMY, SPEC.classes, ["animal"], {})


def test_new_class_similar_to_existing_class_is_logged(caplog):
    add_classes(TAXONOMY, SPEC.classes, ["dogs"], {})
    assert "'dog'" in caplog.text
