"""The shipped vocabulary, and the cache in front of the text encoder."""

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import load_file

from kindof import KindofError
from kindof.semantics import embed_regions, embed_texts, find_text_embedding, load_vocabulary, siglip
from kindof.taxonomy import load_shipped_taxonomy, load_wordnet
from kindof.taxonomy.grouping import load_base_groups
from kindof.taxonomy.vocabulary import TEACHER_VOCABULARY_PATH


@pytest.fixture
def encoded_phrases(monkeypatch, tmp_path):
    """The phrases that a fake encoder has received. Its embedding is one-hot in a phrase's length."""
    received = []

    def encode_phrases(phrases, purpose):
        received.extend(phrases)
        return np.eye(siglip.WIDTH, dtype=np.float32)[[len(phrase) for phrase in phrases]]

    monkeypatch.setenv("KINDOF_CACHE", str(tmp_path))
    monkeypatch.setattr(siglip, "encode_phrases", encode_phrases)
    return received


@pytest.mark.parametrize(
    ("text", "name"),
    [
        (" Penguins ", "penguin"),
        ("the Teddy_Bears", "teddy bear"),
        ("A photo of an apple.", "apple"),
        ("kitchen knives", "kitchen knife"),
        ("mice", "mouse"),
        ("buses", "bus"),
        ("people", "person"),
        ("smartphones", "smartphone"),
        ("diningtable", "dining table"),
        ("glasses", "glasses"),
        *((text, None) for text in ["cares", "red car", "the", "猫", ""]),
    ],
)
def test_spelling_variants_find_the_shipped_noun(text, name):
    vocabulary = load_vocabulary()
    assert vocabulary.find_index(text) == (name and vocabulary.names.index(name))


def test_vocabulary_extends_the_teachers_rows_with_valid_entries():
    vocabulary = load_vocabulary()
    teacher_rows = load_file(TEACHER_VOCABULARY_PATH)["vocabulary"]
    np.testing.assert_array_equal(vocabulary.embeddings[: vocabulary.teacher_count], teacher_rows)
    np.testing.assert_allclose(np.linalg.norm(vocabulary.embeddings, axis=1), 1, atol=1e-3)
    assert len(set(vocabulary.names)) == len(vocabulary.embeddings) == len(vocabulary.kinds) > 3000
    assert all(sense in load_wordnet() for sense in vocabulary.senses)
    shipped = load_shipped_taxonomy()
    names = [*shipped.groups, *shipped.leaves, *load_base_groups().senses]
    assert [name for name in names if vocabulary.find_index(name) is None] == []


@pytest.mark.parametrize(
    ("name", "hypernym"),
    [
        ("fossil", "remains.n.01"),
        ("sea snail", "mollusk.n.01"),
        ("robot arm", "machine.n.01"),
        ("nail gun", "power_tool.n.01"),
        ("oil tank", "container.n.01"),
    ],
)
def test_ambiguous_noun_has_the_sense_of_the_object(name, hypernym):
    vocabulary = load_vocabulary()
    assert hypernym in load_wordnet().get_ancestors(vocabulary.senses[vocabulary.find_index(name)])


@pytest.mark.parametrize(("added", "teacher"), [("donut", "doughnut"), ("fire truck", "fire engine")])
def test_added_noun_is_nearest_to_its_synonym_in_the_teachers_rows(added, teacher):
    vocabulary = load_vocabulary()
    assert vocabulary.find_index(added) >= vocabulary.teacher_count
    cosines = vocabulary.embeddings[: vocabulary.teacher_count] @ find_text_embedding(added)
    assert vocabulary.names[cosines.argmax()] == teacher


def test_only_new_text_is_encoded_and_only_once(encoded_phrases, tmp_path):
    assert find_text_embedding("red car") is None
    embeddings = embed_texts(["a Red_Car", "dogs", "red car"])
    assert embeddings[[0, 2]].argmax(axis=1).tolist() == [7, 7]
    np.testing.assert_array_equal(embeddings[1], find_text_embedding("dog"))
    np.testing.assert_array_equal(embed_texts(["red car"])[0], embeddings[0])
    assert encoded_phrases == ["red car"]

    next(tmp_path.glob("text/*.kindof")).write_bytes(b"truncated")
    np.testing.assert_array_equal(embed_texts(["red car"])[0], embeddings[0])
    assert embed_texts([]).shape == (0, siglip.WIDTH)


@pytest.mark.parametrize(
    ("texts", "message"),
    [(["red car", " _ "], "is empty"), (["x" * 201], "200 characters"), (range(1001), "limit is 1,000")],
)
def test_invalid_text_is_rejected_before_encoding(encoded_phrases, texts, message):
    with pytest.raises(KindofError, match=message):
        embed_texts(list(map(str, texts)))
    assert encoded_phrases == []


def test_missing_extra_is_an_error_only_for_new_text(monkeypatch):
    monkeypatch.setattr(siglip, "find_spec", lambda name: None)
    assert embed_texts(["zebra"]).shape == (1, siglip.WIDTH) and not siglip.is_siglip_available()
    with pytest.raises(KindofError, match=r"\(blue blorp\) needs SigLIP 2.*kindof\[siglip\]"):
        embed_texts(["zebra", "blue blorp"])


def test_regions_are_cropped_with_a_margin_inside_the_image(monkeypatch, tmp_path):
    monkeypatch.setattr(siglip, "embed_images", lambda crops, purpose: [crop.size for crop in crops])
    Image.new("RGB", (200, 100)).save(path := tmp_path / "a.png")
    boxes = [(50, 30, 90, 70), (0, 0, 200, 100), (200, 100, 200, 100)]
    regions = [(tmp_path / "missing.png", boxes[0]), *((path, box) for box in boxes)]
    assert dict(embed_regions(regions, "a test")) == {1: (46, 46), 2: (200, 100), 3: (1, 1)}
