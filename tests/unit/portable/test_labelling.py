"""Labelling from the scores of the head and the namer."""

import numpy as np
import pytest
from support.postprocessing import NODES, SPEC

from kindof import KindofError, Taxonomy
from kindof.inference import build_postprocessor
from kindof.taxonomy import regroup_classes, with_senses

SPEC_WITH_SENSES = SPEC.model_copy(update={"senses": with_senses(SPEC.taxonomy, SPEC.classes).senses})
SENSE_NAMES = ["zebra", "poodle", "pizza", "apple", "tractor", "airliner", "teddy", "cliff"]


def build_labeller(taxonomy=None):
    taxonomy = taxonomy and regroup_classes(SPEC_WITH_SENSES.taxonomy, SPEC.classes, taxonomy)
    return build_postprocessor(SPEC_WITH_SENSES, [f"{name}.n.01" for name in SENSE_NAMES], taxonomy).labeller


def label_unknown(scores, taxonomy=None, ignore_threshold=False):
    node_scores = np.array([[scores.get(name, 0) for name in NODES]], np.float32)
    sense_scores = np.array([[scores.get(name, 0) for name in SENSE_NAMES]], np.float32)
    return build_labeller(taxonomy).label_unknown(node_scores, sense_scores, ignore_threshold)[0]


@pytest.mark.parametrize(
    ("scores", "default_label", "top_label"),
    [
        ({"pizza": 1}, "prepared food", "prepared food"),
        ({"pizza": 0.45, "apple": 0.35, "zebra": 0.2}, "food", "prepared food"),
        ({"tractor": 0.4, "pizza": 0.3, "zebra": 0.3}, "object", "land vehicle"),
        ({"airliner": 0.7, "tractor": 0.3}, "vehicle", "vehicle"),
        ({"teddy": 1}, "household item", "household item"),
        ({"cliff": 0.95, "apple": 0.05}, "object", "fresh food"),
        ({"poodle": 0.7, "pizza": 0.3}, "prepared food", "prepared food"),  # a known class is context
        ({"living": 0.9, "animal": 0.9}, "animal", "animal"),  # the namer abstains
        ({"living": 0.9, "animal": 0.9, "pizza": 1}, "prepared food", "prepared food"),
    ],
)
def test_label_backs_off_as_scores_disperse(scores, default_label, top_label):
    assert label_unknown(scores).path[-1] == default_label
    assert label_unknown(scores, ignore_threshold=True).path[-1] == top_label


def test_profile_includes_groups_below_threshold():
    label = label_unknown({"pizza": 0.45, "apple": 0.35, "zebra": 0.2})
    assert label.path == ("food",)
    assert label.profile == (("food", 0.8), ("prepared food", 0.45))


@pytest.mark.parametrize(
    ("scores", "path"),
    [
        ({"zebra": 1}, ("moves", "animal")),
        ({"tractor": 1}, ("moves", "vehicle")),
        ({"apple": 1}, ("stays put", "food")),
        ({"zebra": 0.45, "tractor": 0.4, "apple": 0.15}, ("moves",)),
        ({"vehicle": 0.8}, ("moves", "vehicle")),
    ],
)
def test_custom_taxonomy_can_list_model_groups(scores, path):
    taxonomy = Taxonomy({"moves": ["animal", "vehicle"], "stays put": ["food", "furniture"]})
    assert label_unknown(scores, taxonomy).path == path


def test_custom_taxonomy_can_list_only_classes():
    taxonomy = Taxonomy({"barks": ["Dog"], "honks": ["car"]})
    labels = [label_unknown({name: 1}, taxonomy).path[-1] for name in ("poodle", "land", "zebra")]
    assert labels == ["barks", "honks", "object"]  # a group with one dog does not cover all animals
    assert build_labeller(taxonomy).label_known(np.ones((1, 6), np.float32), [0])[0].path == ("barks", "dog")


def test_member_unknown_to_model_contributes_no_senses():
    groups = {"mine": ["dog", "car"], "zork": ["pizza"]}
    assert label_unknown({"pizza": 1}, Taxonomy(groups, {"pizza": ["pizza.n.01"]})).path == ("object",)
    assert label_unknown({"pizza": 1}, Taxonomy(groups, {"zork": ["dish.n.02"]})).path == ("zork",)


def test_taxonomy_missing_a_class_is_rejected():
    with pytest.raises(KindofError, match="lacks the model's car"):
        build_labeller(Taxonomy({"pets": ["dog"]}))


def test_probable_typo_in_taxonomy_is_logged(caplog):
    build_labeller(Taxonomy({"moves": ["animal", "vehicle"], "barks": ["dgo"]}))
    assert "dgo (dog?)" in caplog.text
