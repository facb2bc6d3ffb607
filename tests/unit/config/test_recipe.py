import json
from typing import get_args

import numpy as np
import pytest
from support.paths import REPOSITORY_ROOT
from support.samples import write_files

from kindof import KindofError, Recipe
from kindof.cli import run_command
from kindof.config.recipe import RecipeName


@pytest.fixture
def load_text(tmp_path):
    return lambda text, benchmark=None: Recipe.load(
        write_files(tmp_path, {"a.YML": text}) / "a.YML", benchmark
    )


@pytest.mark.parametrize("name", get_args(RecipeName))
def test_printed_recipe_equals_the_shipped_recipe(name, load_text, capsys):
    assert run_command(["recipe", name]) == 0
    text = capsys.readouterr().out
    for benchmark in (None, "s-owodb", "lvis"):
        assert load_text(text, benchmark) == Recipe.load(name, benchmark)


def test_writing_out_a_default_changes_nothing(load_text):
    assert load_text("epochs: auto\nseed: 0\nprob: {temperature: 1.3}") == Recipe.load("default")
    assert load_text("epochs: 4") == Recipe.load("default")
    assert load_text("name: strict\nepochs: 4\nhead_epochs: 2") == Recipe.load("strict") == Recipe()
    explicit = Recipe.model_validate(Recipe().model_dump())
    overrides = {"mosaics": {2: 1}, "loss_weights": {"giou": 3}, "dense": {"width": 64}}
    assert explicit.changed(**overrides) == Recipe().changed(**overrides)
    assert explicit.resolve_epochs(50) == Recipe().resolve_epochs(50)


def test_default_stands_for_the_callers_choice_and_a_named_recipe_does_not(tmp_path):
    files = write_files(tmp_path, {"unnamed.yaml": "batch: 4", "named.yaml": "name: strict"})
    assert Recipe.load("default") == Recipe.load("transformer")
    assert Recipe.load(files / "unnamed.yaml", default="strict") == Recipe.load("strict").changed(batch=4)
    assert Recipe.load(files / "unnamed.yaml", default="transformer") == Recipe.load("transformer")
    assert Recipe.load(files / "named.yaml", default="transformer") == Recipe.load("strict")


@pytest.mark.parametrize(
    "settings",
    [
        {"dropout": 0.1},
        {"refiner_epochs": 2},
        {"head_epochs": 9},
        {"head": "flat"},
        {"hidden": 64},
        {"backbone": "a/b"},
        {"network": "dino"},
    ],
    ids=str,
)
def test_settings_that_the_shipped_models_lack_make_default_strict_and_keep_other_values(settings, load_text):
    expected = Recipe.load("strict").changed(batch=4, **settings)  # 4 is the transformer recipe's batch
    assert load_text(json.dumps({"batch": 4} | settings)) == expected
    assert Recipe.load("default").changed(batch=4).changed(**settings) == expected


def test_changed_default_is_still_either_recipe():
    recipe = Recipe.load("default").changed(batch=4).model_copy(update={"seed": 1})
    assert recipe.changed(transformer={"width": 128}).name == "transformer"
    assert recipe == Recipe.load(recipe, default="transformer") == Recipe.load("transformer").changed(seed=1)
    assert Recipe.load(recipe, default="strict") == Recipe.load("strict").changed(batch=4, seed=1)


def test_sections_are_merged_and_mosaics_are_replaced():
    recipe = (
        Recipe()
        .changed(mosaics={2: 1}, taro={"relabel": False})
        .changed(mosaics={3: 2}, taro={"couple": False})
    )
    assert recipe.mosaics == {3: 2}
    assert not recipe.taro.relabel and not recipe.taro.couple


def test_only_automatic_epoch_counts_are_raised():
    requested = Recipe().changed(head_epochs=1)
    resolved = requested.resolve_epochs(50)
    assert (resolved.epochs, resolved.head_epochs) == (50, 1)
    assert requested.resolve_epochs(1).epochs == requested.box_epoch_count > 1
    assert resolved.is_resolved_from(requested)
    for overrides in ({"epochs": 3}, {"loss_weights": {"giou": 9}}):
        assert not resolved.is_resolved_from(requested.changed(**overrides))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_recipe_with_windows_encoding_and_nonbreaking_spaces_loads(load_text, encoding):
    text = "name:\ttaro\r\n\r\ntaro:\r\n\xa0\xa0relabel:\xa0No\r\nbatch: 16.0 \r\n"
    assert load_text(text.encode(encoding)) == Recipe.load("taro").changed(batch=16, taro={"relabel": False})


def test_file_overrides_its_base_recipe_and_benchmark(load_text):
    text = "name: prob\ndetr: {encoder_layers: 2}\nbenchmarks: {s-owodb: {batch: 10}}"
    overrides = {"detr": {"encoder_layers": 2}}
    assert load_text(text) == Recipe.load("prob").changed(**overrides)
    assert load_text(text, "s-owodb") == Recipe.load("prob", "s-owodb").changed(batch=10, **overrides)
    assert load_text(text).get_loss_weight("distance") != load_text(text, "s-owodb").get_loss_weight(
        "distance"
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("name: taro\ndetr: {layers: 2}", "detr.layers: Extra inputs"),
        ("name: taro\nepochs: 3", "epochs has no effect on deformable-detr"),
        ("name: taro\ndense: {width: 8}", "dense has no effect on deformable-detr"),
        ("prob: {temperature: 1}", "prob has no effect on dino with a taro head"),
        ("name: transformer\ntaro: {relabel: false}", "taro.relabel has no effect on transformer"),
        ("name: custom", "name: give the base recipe"),
        ("name: [taro]", "name: give the base recipe"),
        ("network: yolo", "network: give one of transformer, dino"),
        ("network: faster-rcnn", "needs a schedule"),
        ("name: tapm\nmining: {proposals: detector}", "needs a box decoder"),
        ("name: taro\nmining: {self_training: true}", "OLN"),
        ("head: probe", "head: give taro, prob, flat or module:Class"),
        ("benchmarks: {coco: {batch: 2}}", "benchmarks: give settings under"),
        ("learning_rate: nan", "learning_rate"),
        ("- taro", "a recipe must be a mapping"),
    ],
)
def test_invalid_recipe_is_rejected(text, message, load_text):
    with pytest.raises(KindofError, match=message):
        load_text(text)


@pytest.mark.parametrize(
    ("benchmark", "end_epochs"),
    [(None, [50, 60, 100, 115, 165, 175, 240]), ("s-owodb", [40, 50, 80, 90, 120, 130, 200])],
)
def test_taro_phases_match_table_5_of_the_paper(benchmark, end_epochs):
    tasks = Recipe.load("taro", benchmark).schedule.tasks
    phases = [phase for task in tasks for phase in (task.train, task.replay) if phase]
    assert np.cumsum([phase.epochs for phase in phases]).tolist() == end_epochs
    assert all(phase.drops == [phase.epochs - 10] for phase in phases[::2])


def test_abilities_follow_from_settings_and_not_from_the_recipe_name():
    frozen = Recipe.load("unfrozen").model_copy(update={"schedule": None})
    assert frozen.is_compilable and frozen.is_exportable and frozen.has_feature_memory
    for recipe in (Recipe.load("unfrozen"), Recipe.load("taro"), Recipe().changed(head="prob")):
        assert not (recipe.is_compilable or recipe.is_exportable or recipe.has_feature_memory)


def test_start_conflict_names_the_key_that_changes_the_weights():
    assert Recipe().changed(queries=64, head="flat").find_start_conflict(Recipe()) is None
    assert Recipe.load("unfrozen").find_start_conflict(Recipe()) is None
    assert Recipe.load("prob").find_start_conflict(Recipe.load("taro")) is None
    assert "fine-tuned backbone" in Recipe().find_start_conflict(Recipe.load("unfrozen"))
    assert "network='dino'" in Recipe.load("taro").find_start_conflict(Recipe())
    assert "dense.width=8" in Recipe().changed(dense={"width": 8}).find_start_conflict(Recipe())
    assert "queries=9" in Recipe.load("taro").changed(queries=9).find_start_conflict(Recipe.load("taro"))


def test_every_top_level_key_is_documented():
    page = (REPOSITORY_ROOT / "docs" / "reference" / "recipes.md").read_text()
    assert [key for key in Recipe.model_fields if f"`{key}`" not in page] == []
