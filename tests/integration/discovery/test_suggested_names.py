import json

import pytest
from support.discovery import FOX, PIZZA, create_detector, write_collection

import kindof
from kindof import KindofError
from kindof.discovery import Review, naming
from kindof.semantics import find_text_embedding, siglip


@pytest.fixture
def discover_names(tmp_path):
    """Return a function that runs `discover` with a model that embeds only foxes, as buses."""
    detector = create_detector(tmp_path / "model")
    detector.semantics = {FOX: find_text_embedding("bus vehicle")}
    collection = write_collection(tmp_path / "collection")

    def run_discover(**options):
        discovery = kindof.discover(collection, tmp_path / "out", model=detector, **options)
        return [group.suggested_name for group in discovery.groups]

    return run_discover


@pytest.fixture
def embedded_crops(monkeypatch):
    """The crops that a fake, downloaded SigLIP 2 has received. It names them by their center's color."""
    received = []
    embeddings = {FOX: find_text_embedding("fox"), PIZZA: find_text_embedding("pizza")}

    def embed_images(crops, purpose):
        received.extend(crops)
        return [embeddings[crop.getpixel((crop.width // 2, crop.height // 2))[0]] for crop in crops]

    monkeypatch.setattr(siglip, "embed_images", embed_images)
    monkeypatch.setattr(siglip, "is_siglip_available", lambda: True)
    return received


def test_model_suggests_names_without_naming_the_groups(discover_names, embedded_crops, tmp_path):
    assert discover_names() == discover_names() == ["bus", None]
    assert embedded_crops == []
    categories = json.loads((tmp_path / "out" / "groups.json").read_text())["categories"]
    assert [category["name"] for category in categories] == ["group 1", "group 2"]
    assert [category.get("suggested_name") for category in categories] == ["bus", None]
    assert Review(tmp_path / "out").box_counts == {}


def test_siglip_embeds_each_crop_once(discover_names, embedded_crops):
    assert discover_names(name_with="siglip") == discover_names(name_with="siglip") == ["fox", "pizza"]
    assert len(embedded_crops) == 4 + 3
    assert discover_names(name_with="model") == ["bus", None]


def test_auto_limits_siglip_by_the_collection_size(discover_names, embedded_crops, monkeypatch):
    monkeypatch.setattr(naming, "_AUTO_MIN_IMAGES", 10)
    monkeypatch.setattr(naming, "_AUTO_IMAGES_PER_CROP", 2)
    assert discover_names() == ["fox", None]
    monkeypatch.setattr(siglip, "is_siglip_available", lambda: False)
    assert discover_names() == ["bus", None]


@pytest.mark.parametrize(("source", "message"), [("clip", "must be auto"), ("siglip", r"kindof\[siglip\]")])
def test_unusable_source_is_rejected_before_detecting(discover_names, monkeypatch, tmp_path, source, message):
    monkeypatch.setattr(siglip, "find_spec", lambda name: None)
    with pytest.raises(KindofError, match=message):
        discover_names(name_with=source)
    assert not (tmp_path / "out").exists()


def test_group_name_is_never_suggested():
    assert naming.find_nearest_noun(find_text_embedding("vehicle")[None]) != "vehicle"
