"""Class names, the taxonomy file, and the selection of a taxonomy."""

import pytest
import yaml
from hypothesis import example, given, strategies as st

from kindof import KindofError, Taxonomy
from kindof.taxonomy import find_names, index_names, load_shipped_taxonomy, normalize_name, select_taxonomy


def load_from_text(tmp_path, text, encoding="utf-8"):
    (tmp_path / "t.yaml").write_bytes(text.encode(encoding))
    return Taxonomy.load(tmp_path / "t.yaml")


@pytest.mark.parametrize(
    "spellings",
    [
        ("Dining_Table", "dining table", "diningtable", " dining-table "),
        ("sofa", "Couch"),
        ("tv", "tvmonitor", "TV monitor"),
        ("caf\u00e9", "cafe\u0301"),
        ("type 1", "type_1"),
    ],
)
def test_spelling_variants_have_the_same_key(spellings):
    assert len({normalize_name(name) for name in spellings}) == 1


@pytest.mark.parametrize("names", [("A", "A-", "A+"), ("1_1", "11"), ("7", "007"), ("-1", "1")])
def test_distinct_names_have_distinct_keys(names):
    assert len({normalize_name(name) for name in names}) == len(names)


def test_unmatched_name_error_lists_nearest_names():
    assert find_names("DOG, Sofa,", ["couch", "dog"], "the data") == ["dog", "couch"]
    with pytest.raises(KindofError, match="no class 'dgo' in the data; the nearest are: dog"):
        find_names("dgo", ["couch", "dog"], "the data")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_yaml_scalars_are_parsed_as_strings(tmp_path, encoding):
    text = "groups:\r\n  yes: [no, null, 007, 1.50, 猫]\r\n\r\n  empty:\r\nsenses: {}\r\n"
    assert load_from_text(tmp_path, text, encoding).groups == {
        "yes": ["no", "null", "007", "1.50", "猫"],
        "empty": [],
    }


@pytest.mark.parametrize(
    "text",
    [
        "groups:\n\xa0\xa0pet:\xa0[guinea\xa0pig,\xa0dog]\xa0\n",
        "groups:\t\n  pet:\t[guinea pig,\tdog]\t# pasted\n",
        "groups:\r\n  pet:\r\n  -\tguinea  pig\t\r\n\t\r\n  - \u200bdog\r\n\t# the end\r\n",
    ],
    ids=range(3),
)
def test_tabs_and_no_break_spaces_are_normalized(tmp_path, text):
    assert load_from_text(tmp_path, text).groups == {"pet": ["guinea pig", "dog"]}


def test_non_utf8_file_error_includes_its_path(tmp_path):
    with pytest.raises(KindofError, match=r"t\.yaml: not UTF-8 text; save it as UTF-8"):
        load_from_text(tmp_path, "groups: {place: [caf\xe9 bar]}", "cp1252")


@pytest.mark.parametrize(
    "text", ["dog; sofa", "\ufeffdog\r\nsofa\r\n", "dog\tsofa", "dog\uff0csofa", "dog,\xa0sofa"]
)
def test_class_list_accepts_alternative_delimiters(text):
    assert find_names(text, ["couch", "dog"], "the data") == ["dog", "couch"]


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("groups: {a: [b], b: [c], c: [a]}", "cycle: a > b > c > a"),
        ("groups: {a: [a]}", "cycle: a > a"),
        ("groups: {a: [dog], b: [Dog]}", "'dog' is in both 'a' and 'b'"),
        ("groups:\n  a: [x]\n  a: [y]", "line 3: 'a' is defined twice"),
        ("groups: {a: dog}", r"groups.a: put the members in brackets, as in \[dog\]"),
        ("animal: [dog]", "groups: Field required"),
        ("", "starts with 'groups:'"),
        ("groups: [", "t.yaml"),
        ("[" * 2000, "nested too deeply"),
        ("groups:\n  a: [x]\n\tb: [y]", "t.yaml: line 3: it is indented with a tab; indent with spaces"),
        ("groups: &a {a: *a}", "line 1: found unconstructable recursive node"),
    ],
    ids=range(11),
)
def test_invalid_file_raises_one_line_error(tmp_path, text, expected_message):
    with pytest.raises(KindofError, match=expected_message) as error:
        load_from_text(tmp_path, text)
    assert "\n" not in str(error.value)


def test_nodes_are_classes_followed_by_ancestors():
    taxonomy = load_shipped_taxonomy()
    classes = ["dog", "car", "person"]
    assert taxonomy.list_nodes(classes) == [*classes, "living thing", "animal", "vehicle", "land vehicle"]
    assert taxonomy.get_parent_indices(classes) == [4, 6, 3, -1, 3, -1, 5]


def test_selection_prefers_shipped_tree_then_supercategories():
    assert select_taxonomy(["Sofa"], {"Sofa": "seat"}).path("couch") == (
        "household item",
        "furniture",
        "Sofa",
    )
    supercategories = {"person": "person", "nut": "part", "bolt": "Part"}
    assert select_taxonomy(["person", "nut", "bolt"], supercategories).groups == {
        "object": ["person"],
        "part": ["nut", "bolt"],
    }
    assert select_taxonomy(["Object"], {}).path("Object") == ("objects", "Object")


@pytest.mark.parametrize("parents", ["", "all all all all", "a b c d"])
def test_tree_is_built_when_supercategories_are_uninformative(parents, caplog):
    classes = ["person", "dog", "kite", "blorp"]
    with caplog.at_level("INFO", "kindof"):
        taxonomy = select_taxonomy(classes, dict(zip(classes, parents.split(), strict=False)))
    assert taxonomy.path("dog") == ("living thing", "animal", "dog")
    assert taxonomy.groups["vehicle"] == [] and taxonomy.senses["vehicle"][0] == "vehicle.n.01"
    assert "kite: kite.n.03" in caplog.text and "left in 'object': blorp" in caplog.text


def test_empty_group_is_added_under_its_parent_unless_its_name_collides():
    taxonomy = select_taxonomy(["person", "oak", "Tool"], {})
    assert taxonomy.groups["living thing"] == ["person", "oak", "animal"]
    assert taxonomy.groups["kind of tool"] == ["Tool"] and "Tool" in taxonomy.leaves


def test_senses_are_loaded_and_follow_new_spellings(tmp_path):
    text = (
        "groups: {toy: [kite, odd_one]}\nsenses: {Kite: kite.n.03, toy: [toy.n.03, ball.n.06], odd one: []}"
    )
    senses = load_from_text(tmp_path, text).with_spellings(["KITE"]).senses
    assert senses == {"KITE": ["kite.n.03"], "toy": ["toy.n.03", "ball.n.06"], "odd_one": []}


@pytest.mark.parametrize(
    ("senses", "expected_message"),
    [
        ("{cat: cat.n.01}", "'cat' has a sense but is not in the taxonomy"),
        ("{kite: kite.n.09}", "no sense 'kite.n.09', given for 'kite'; choose from kite.n.01"),
        ("{kite: kite.n.03, Kite: kite.n.04}", "senses of 'Kite' twice"),
    ],
)
def test_invalid_sense_raises_error(tmp_path, senses, expected_message):
    with pytest.raises(KindofError, match=expected_message):
        load_from_text(tmp_path, f"groups: {{toy: [kite]}}\nsenses: {senses}")


@given(st.lists(st.text(min_size=1).filter(normalize_name), max_size=6))
@example(["yes", "1", "null", "~", "猫", "a: b", "#", "[x]", "a\x85b", "long " * 60 + "name"])
def test_arbitrary_names_round_trip_through_yaml(tmp_path_factory, names):
    names = list(index_names(["group", *names]).values())
    taxonomy = Taxonomy({names[-1]: names[:-1]}, {name: ["dog.n.01"] * (len(name) % 3) for name in names})
    path = tmp_path_factory.getbasetemp() / "saved.yaml"
    taxonomy.save(path)
    loaded = Taxonomy.load(path)
    assert (loaded.groups, loaded.senses) == (taxonomy.groups, taxonomy.senses)


def test_taxonomy_file_must_contain_each_class_as_a_leaf(tmp_path):
    load_from_text(tmp_path, "groups: {animal: [dog]}")
    with pytest.raises(KindofError, match="no class 'cat'"):
        select_taxonomy(["dog", "cat"], {}, tmp_path / "t.yaml")
    with pytest.raises(KindofError, match="'animal' is a class but a group"):
        select_taxonomy(["animal"], {}, tmp_path / "t.yaml")


def test_shipped_taxonomy_matches_benchmark_taxonomy(real_data_directory):
    expected = yaml.safe_load((real_data_directory / "coco/taxonomy.yaml").read_text())
    assert load_shipped_taxonomy().groups == expected["groups"]
