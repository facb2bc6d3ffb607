import json

from kindof.benchmarking.lvis import select_known_classes
from kindof.config import ModelSpec
from kindof.model.files import find_model
from kindof.taxonomy import build_taxonomy, load_shipped_taxonomy, match_classes


def test_taxonomy_is_built_from_given_senses():
    senses = {"kite": ["kite.n.04"], "stop_sign": ["stop_sign.n.01"]}  # WordNet lacks the second
    tree = build_taxonomy(["kite", "stop_sign", "ball"], senses=senses)
    assert (tree.path("kite")[-2], tree.senses["stop_sign"]) == ("animal", ["street_sign.n.01"])


def test_class_matching_is_one_to_one_and_prefers_names():
    objects365 = ["Person", "Moniter/TV", "Dinning Table", "Wild Bird", "Duck", "Luggage", "Suitcase"]
    assert match_classes(objects365, {}, load_shipped_taxonomy().leaves, {}) == {
        "Person": "person",
        "Suitcase": "suitcase",
        "Moniter/TV": "tv",
        "Dinning Table": "dining table",
        "Wild Bird": "bird",
    }
    senses = {"fireplug": ["fireplug.n.01"], "kite_(bird)": ["kite.n.04"], "flowerpot": ["pot.n.04"]}
    pairs = match_classes(["fire hydrant", "kite", "potted plant"], {}, list(senses), senses)
    assert pairs == {"fire hydrant": "fireplug", "potted plant": "flowerpot"}


def test_coco_classes_match_the_official_lvis_mapping(real_data_directory):
    categories = json.loads((real_data_directory / "lvis/lvis_v1_categories.json").read_text())
    senses = {category["name"]: [category["synset"]] for category in categories}
    names = {category["synset"]: category["name"] for category in categories}
    reference = json.loads((real_data_directory / "lvis/coco_to_synset.json").read_text())
    expected = {names[row["synset"]]: coco for coco, row in reference.items() if row["synset"] in names}
    assert len(expected) == 79  # LVIS has no hot dog
    model = ModelSpec.load(find_model("coco"))
    for model_senses in {}, model.senses:
        assert match_classes(list(senses), senses, model.classes, model_senses) == expected
    known = select_known_classes(list(senses))
    assert (len(known), len(expected.keys() & known)) == (802, 48)
