import json
from zipfile import ZipFile

import pytest
from support.networks import make_spec
from support.paths import REPOSITORY_ROOT, TESTS_DIRECTORY
from support.samples import write_files

from kindof import KindofError, Recipe
from kindof.config import ModelSpec, Preprocessing, migration
from kindof.config.model_spec import FORMAT_VERSION


@pytest.fixture
def format_1_content():
    with ZipFile(TESTS_DIRECTORY / "stored" / "format-1.zip") as archive:
        return json.loads(archive.read("model/model.json"))


@pytest.fixture
def load_content(tmp_path):
    return lambda content: ModelSpec.load(write_files(tmp_path, {"model.json": content}))


def test_current_format_has_a_stored_model_and_documented_fields():
    assert (TESTS_DIRECTORY / "stored" / f"format-{FORMAT_VERSION}.zip").is_file()
    page = (REPOSITORY_ROOT / "docs" / "reference" / "model-format.md").read_text()
    assert [field for field in ModelSpec.model_fields if f"`{field}`" not in page] == []


def test_migrated_spec_round_trips_in_the_current_format(format_1_content, load_content, tmp_path):
    spec = load_content(format_1_content)
    assert spec.format_version == FORMAT_VERSION
    assert (format_1_content["recipe"]["name"], spec.recipe.name) == ("default", "strict")
    assert spec.recipe.queries == format_1_content["recipe"]["queries"]
    spec.save(tmp_path)
    assert ModelSpec.load(tmp_path) == spec


def test_migration_leaves_no_setting_to_a_default(format_1_content, load_content):
    """A new setting needs its format 1 value in `format_1_settings.json`."""
    unused_sections = {"transformer": True, "pretraining": True, "mining": {"teachers"}}
    unused = {"backbone": {"vit"}, "recipe": unused_sections}  # by any format 1 model
    expected = load_content(format_1_content).model_dump(mode="json", exclude=unused)
    assert migration.migrate_format_1(format_1_content) == expected


def test_format_1_dump_equals_the_stored_json_unless_a_new_setting_differs(format_1_content, load_content):
    spec = load_content(format_1_content)
    assert migration.dump_format_1(spec) == json.dumps(format_1_content, separators=(",", ":"))
    recipe = spec.recipe.changed(dense={"nms_iou": 0.123})
    assert migration.dump_format_1(spec.model_copy(update={"recipe": recipe})) is None


def test_migration_keeps_the_box_selection_of_a_paper_network(load_content):
    spec = make_spec(Recipe.load("tapm").resolve_epochs(1))
    assert spec.postprocess.ranking.nms == spec.recipe.selection.nms < 1
    assert load_content(migration.dump_format_1(spec)) == spec


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"format_version": FORMAT_VERSION + 1}, "upgrade kindof"),
        ({"format_version": "1"}, "not a kindof model"),
        ({"recipe": []}, "recipe"),
        ({"recipe": {"network": "faster-rcnn", "selection": 1}}, "selection"),
        ({"extra": 1}, "extra"),
    ],
)
def test_invalid_spec_is_rejected(overrides, message, format_1_content, load_content):
    with pytest.raises(KindofError, match=message):
        load_content(format_1_content | overrides)


@pytest.mark.parametrize(
    ("image_size", "expected"),
    [((640, 480), (1056, 800)), ((500, 2000), (320, 1344)), ((5000, 1), (1344, 64))],
)
def test_short_side_is_800_unless_the_long_side_would_exceed_1333(image_size, expected):
    assert Preprocessing(size=800, resize="short side, bicubic").compute_input_size(*image_size) == expected


@pytest.mark.parametrize(("size", "expected"), [(70, 80), (72, 80), (390, 384), (1400, 1392)])
def test_rounded_size_is_itself_a_valid_size(size, expected):
    backbone = make_spec(Recipe()).backbone.model_copy(update={"patch": 16})
    assert backbone.round_size(size) == backbone.round_size(expected) == expected
