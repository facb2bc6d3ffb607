"""WordNet, sense selection and tree construction."""

import json

import pytest
from hypothesis import given, strategies as st

from kindof import KindofError, build_taxonomy
from kindof.semantics import embed_texts
from kindof.taxonomy import index_names, normalize_name, select_senses
from kindof.taxonomy.grouping import MAIN_GROUPS, find_base_group_path, load_base_groups
from kindof.taxonomy.wordnet import load_wordnet


def test_wordnet_resolves_words_offsets_and_ancestors():
    wordnet = load_wordnet()
    assert wordnet.find_senses("Mice")[:2] == ["mouse.n.01", "shiner.n.01"]
    assert (
        wordnet.find_senses("Dining_Tables") == ["dining_table.n.01"] and wordnet.find_senses("blorp") == []
    )
    assert (
        wordnet.get_sense_at_offset(1440764) == "tench.n.01"
        and wordnet.get_sense_at_offset(15075141) == "toilet_tissue.n.01"
    )
    assert {"dog.n.01", "canine.n.02", "domestic_animal.n.01", "entity.n.01"} <= wordnet.get_ancestors(
        "dog.n.01"
    )
    assert wordnet.get_definition("kite.n.03").startswith("plaything")
    assert "kite.n.04" in wordnet and "kite.n.05" not in wordnet and "kite" not in wordnet


def test_base_groups_have_valid_senses_and_depths():
    tree = load_base_groups()
    assert tree.senses.keys() == {*tree.groups, *tree.leaves}
    assert [sense for senses in tree.senses.values() for sense in senses if sense not in load_wordnet()] == []
    assert all(
        len(tree.path(name)) <= 2 and set(tree.path(name)[:-1]).isdisjoint(MAIN_GROUPS)
        for name in MAIN_GROUPS
    )


@pytest.mark.parametrize(
    ("name", "sense"),
    [
        ("Geese", "goose.n.01"),
        ("pocket_knives", "pocketknife.n.01"),
        ("FireTruck", "fire_engine.n.01"),
        ("diningtable", "dining_table.n.01"),
        ("pottedplant", "houseplant.n.01"),
        ("tvmonitor", "television_receiver.n.01"),
        ("bat_(animal)", "bat.n.01"),
        ("rusty bicycle 2", "bicycle.n.01"),
        ("person with helmet", "person.n.01"),
        ("trafficLight-GreenLeft", "traffic_light.n.01"),
        ("truck-xl", "truck.n.01"),
        ("toaster", "toaster.n.02"),
        ("land vehicle", "wheeled_vehicle.n.01"),
        *((name, None) for name in ["no helmet", "moves", "stays put", "blorp", "A", "7", "猫", ""]),
    ],
)
def test_sense_is_selected_without_context(name, sense):
    assert select_senses([name]) == {name: sense}


@pytest.mark.parametrize(
    ("names", "sense"),
    [
        ("mouse,keyboard,laptop", "mouse.n.04"),
        ("mouse,fox,deer", "mouse.n.01"),
        ("crane,excavator", "crane.n.04"),
        ("crane,heron", "crane.n.05"),
        ("speaker,person,tv", "loudspeaker.n.01"),
        ("kite,frisbee,doll", "kite.n.03"),
        ("kite,eagle,owl", "kite.n.04"),
        ("chicken,cheese,bread", "chicken.n.01"),
        ("chicken,duck,goat", "chicken.n.02"),
    ],
)
def test_other_names_disambiguate_the_sense(names, sense):
    assert select_senses(names.split(","))[names.partition(",")[0]] == sense


def test_built_tree_is_compact_and_uses_base_groups():
    names = "dog,cat,sparrow,car,bus,carrot,apple"
    assert build_taxonomy(names).groups == {
        "animal": ["sparrow", "mammal"],
        "mammal": ["dog", "cat"],
        "food": ["apple", "carrot"],
        "vehicle": ["car", "bus"],
    }
    assert build_taxonomy(names, depth=2).groups["animal"] == ["sparrow", "dog", "cat"]


def test_group_is_renamed_on_collision_with_a_class():
    taxonomy = build_taxonomy("dog,Animal")
    assert taxonomy.groups == {"kind of animal": ["Animal", "dog"]}
    assert taxonomy.senses["kind of animal"] == ["animal.n.01"]


def test_ungrouped_classes_are_logged(caplog):
    taxonomy = build_taxonomy("RBC,WBC,Platelets,blorp")
    assert taxonomy.groups == {"cell": ["RBC", "WBC"], "object": ["Platelets", "blorp"]}
    assert taxonomy.senses["blorp"] == taxonomy.senses["object"] == []
    assert "left in 'object': Platelets, blorp" in caplog.text


@pytest.mark.parametrize(
    ("names", "depth", "expected_message"),
    [(" ,", 4, "is empty"), ("dog", 1, "at least 2"), (map(str, range(50_001)), 4, "the limit is 50,000")],
    ids=range(3),
)
def test_invalid_arguments_raise_error(names, depth, expected_message):
    with pytest.raises(KindofError, match=expected_message):
        build_taxonomy(names, depth=depth)


WORDS = [
    *load_base_groups().senses,
    "object",
    "objects",
    "kind of animal",
    "dog",
    "Dogs",
    "car",
    "kite",
    "oak",
]


@given(
    st.lists(st.sampled_from(WORDS) | st.text().filter(normalize_name), min_size=1, max_size=30),
    st.integers(2, 6),
)
def test_arbitrary_names_produce_a_valid_tree(names, depth):
    taxonomy = build_taxonomy(names, depth=depth)
    assert sorted(taxonomy.leaves) == sorted(index_names(names).values())
    assert all(2 <= len(taxonomy.path(name)) <= depth for name in names)
    assert all(len(members) > 1 or members[0] in taxonomy.leaves for members in taxonomy.groups.values())


def test_selected_senses_agree_with_published_synsets(real_data_directory):
    coco_categories = json.loads((real_data_directory / "lvis/coco_to_synset.json").read_text())
    lvis_categories = json.loads((real_data_directory / "lvis/lvis_v1_categories.json").read_text())
    coco = {name: category["synset"] for name, category in coco_categories.items()}
    lvis = {category["name"]: category["synset"] for category in lvis_categories}
    for expected, min_accuracy in (coco, 0.9), (lvis, 0.85):
        assert len(select_senses(expected).items() & expected.items()) / len(expected) >= min_accuracy
    taxonomy = build_taxonomy(lvis, depth=5)
    assert max(len(taxonomy.path(name)) for name in lvis) == 5
    assert not {"placental", "instrumentality", "whole", "artifact"} & taxonomy.groups.keys()


@pytest.mark.parametrize("person", ["worker", "human", "man", "driver", "operator"])
def test_person_in_a_list_of_machines_is_not_an_animal(person):
    taxonomy = build_taxonomy([person, "crane", "drill", "excavator", "forklift", "bulldozer"])
    assert "animal" not in taxonomy and "mammal" not in taxonomy
    assert find_base_group_path(taxonomy.senses[person][0])[-1] == "person"


@pytest.mark.parametrize(
    ("name", "depicted_nouns", "hypernym"),
    [
        ("crane", ["heron", "crane"], "bird.n.01"),
        ("crane", ["hoist", "crane"], "device.n.01"),
        ("mouse", ["rat"], "rodent.n.01"),
        ("mouse", ["mousepad"], "device.n.01"),
    ],
)
def test_images_decide_the_sense(name, depicted_nouns, hypernym):
    def embed(names):
        assert names == [name]  # `okapi` has one sense, and that of `kite` is given
        return {name: 0.15 * embed_texts(depicted_nouns)}  # the cosines of images and texts are small

    taxonomy = build_taxonomy([name, "okapi", "kite"], senses={"kite": ["kite.n.03"]}, embed=embed)
    assert hypernym in load_wordnet().get_ancestors(taxonomy.senses[name][0])
