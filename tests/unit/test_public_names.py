"""The names that users depend on: Python names and keywords, verbs and flags, recipe keys and metrics.

Add to these lists freely, but removing or renaming an entry breaks users. `e2e/test_public_outputs.py` has
the names that appear only in the results of a run.
"""

import inspect
import json
import logging
import pkgutil
import tomllib
from functools import partial
from types import SimpleNamespace

import pytest
from support.cli import list_arguments, list_commands
from support.paths import REPOSITORY_ROOT
from support.samples import write_files

import kindof
from kindof.cli import run_command
from kindof.data import parse_live_source

# Each public callable, and the keywords that it accepts.
KEYWORDS = {
    "Detector.load": "model size device compiled taxonomy namer head threads precision tiles",
    "Detector.predict": "images threshold known",
    "Detection": "box score label known path profile",
    "Detections.draw": "",
    "Detections.to_supervision": "",
    "Detections.to_coco": "image_id class_ids unknown_id",
    "Detections.to_yolo": "classes unknown_id scores",
    "Recipe.load": "recipe",
    "Recipe.changed": "",
    "Taxonomy": "groups senses",
    "predict": "model out json_file threshold profiles overwrite resume stride appear_after leave_after"
    " timeout each",
    "train": "data out split classes taxonomy recipe proposals unlabelled show_mined start backbone epochs"
    " size seed cache_gb device resume overwrite",
    "learn": "data out model split classes taxonomy replay head proposals epochs seed cache_gb device resume"
    " overwrite",
    "evaluate": "data model predictions classes split protocol against taxonomy previous threshold",
    "discover": "out model kind similarity min_size threshold name_with overwrite",
    "audit": "data out model split format threshold overwrite",
    "benchmark": "name data out recipe tasks depths seeds protocol namer lists backbone size device",
    "export": "model out size taxonomy namer check overwrite",
    "serve": "model review out host port token allow_host max_megabytes max_megapixels max_queue head size"
    " device compiled threads",
    "track": "model threshold stride appear_after leave_after timeout",
    "build_taxonomy": "classes out depth senses ask embed overwrite",
    "embed_classes": "data names threads",
    "plot_profiles": "detections",
    "list_cache": "",
    "clear_cache": "kinds",
    "discovery.Review.name": "group name",
    "discovery.Review.merge": "group into",
    "discovery.Review.tick": "crops",
    "discovery.Review.dismiss": "group",
    "heads.Head.classify": "hidden prior",
    "heads.Head.losses": "output targets counts",
    "heads.Head.rank": "output",
    "heads.HeadOutput": "objectness log_scores",
    "heads.Layout": "width priors classes parents hidden",
    "heads.QueryTargets": "matched known classes weights background labelled",
    "heads.Ranking": "nodes known unknown",
    "networks.Counts": "known",
}
# Each minimal command line, and the flags that it accepts.
FLAGS = {
    "predict a.jpg": "model out json threshold taxonomy profiles no-namer head size tiles precision device"
    " pytorch overwrite resume threads stride appear-after leave-after timeout",
    "train data --out=a": "out split classes taxonomy recipe proposals unlabelled show-mined from backbone"
    " epochs size seed cache-gb device resume overwrite threads",
    "learn data --model=a --out=a": "model out split classes taxonomy replay head proposals epochs seed"
    " cache-gb device resume overwrite threads",
    "eval data --model=a --json=a": "model predictions classes split protocol against json taxonomy no-namer"
    " head previous threshold size tiles precision device pytorch overwrite",
    "discover a.jpg --out=a": "out model kind similarity min-size threshold size device pytorch overwrite",
    **dict.fromkeys(
        [f"benchmark {name} --data=a --out=a" for name in ("m-owodb", "s-owodb", "lvis")],
        "data out recipe tasks depths seeds protocol namer lists backbone size device threads",
    ),
    "audit data --out=a": "out model split format threshold size device pytorch overwrite threads",
    "export --model=a --out=a": "model out size taxonomy no-namer check overwrite threads",
    "serve": "model review out host port token allow-host max-megabytes max-megapixels max-queue head size"
    " device pytorch threads",
    "taxonomy build data --out=a": "out yes depth no-images overwrite threads",
}
CHOICES = {"format": "voc", "precision": "fp32", "protocol": "published"}
LOSS_NAMES = (
    "giou relative_l1 iou foreground thing l1 anchor_objectness anchor_deltas deltas centerness class"
    " objectness open_set distance old_boxes old_classes old_objectness"
)
PHASE = {"epochs": 3, "learning_rate": 0.5, "drops": [2], "most_steps": 7}
# Recipe files that together set every documented key.
RECIPE_FILES = [
    {
        **{"name": "strict", "network": "dino", "head": "taro", "backbone": "a/b", "size": 140, "seed": 3},
        **{"batch": 3, "precision": "fp32", "queries": 99, "dropout": 0.3, "mosaics": {"2": 3}, "hidden": 9},
        **{"epochs": 7, "refiner_epochs": 7, "head_epochs": 7, "learning_rate": 0.5, "weight_decay": 0.5},
        **{"head_learning_rate": 0.5, "rarity_power": 0.1, "plenty": 7},
        "loss_weights": dict.fromkeys(LOSS_NAMES.split(), 0.125),
        "taro": {"objectness": "softmax", "relabel": False, "couple": False, "temperature": 7},
        "mining": {"proposals": "freesolo", "per_image": 7, "soft_labels": "tail", "gate": True},
    },
    {
        "name": "prob",
        "prob": {"temperature": 7, "unknown_weight": 0.5},
        "detr": {"width": 64, "encoder_layers": 1, "decoder_layers": 2, "feed_forward": 32},
        "selection": {"labels": "one", "nms": 0.25, "known_cut": 0.25, "unknown_cut": 0.25},
        "augmentation": {"flip": 0.25, "crop": 0.25, "smallest": 0.25, "colour": 0.25},
    },
    {
        "name": "tapm",
        "flat": {"unknown_gain": 7, "veto": 0.25},
        "rcnn": {"pyramid_width": 8, "width": 16, "regions": 16},
        "mining": {"self_training": False},
        "schedule": {
            **{"optimiser": "adamw", "weight_decay": 0.5, "backbone_rate": 0.25, "warm_up": 7, "clip": 7},
            **{"per_pass": 7, "distil": True},
            "tasks": [{"train": PHASE, "self_training": PHASE, "replay": PHASE, "memory": 7}],
        },
    },
]
EVAL_KEYS = (
    "map map_all_point map_11_point map_previous map_current map_head map_tail unknown_recall"
    " unknown_recall_at_10 unknown_recall_at_100 unknown_ap hierarchy_accuracy name_precision a_ose"
    " a_ose_per_100 a_ose_objects wilderness_impact per_class read_as"
)
CACHE_KINDS = ["compiled", "features", "mined", "proposals", "text"]


class CallRecorded(Exception):
    """Ends a command once it has called its Python function."""


@pytest.fixture
def record_calls(monkeypatch):
    """A function that runs a command line, and returns the arguments that reach the Python API."""
    calls = []

    def describe_value(value):
        if isinstance(value, partial):
            return value()
        return "callback" if callable(value) else value

    def record_call(*arguments, **keywords):
        calls.append((arguments, {name: describe_value(value) for name, value in keywords.items()}))

    def record_and_stop(*arguments, **keywords):
        record_call(*arguments, **keywords)
        raise CallRecorded

    def run_and_record(words):
        calls.clear()
        with pytest.raises(CallRecorded):
            run_command(words)
        return list(calls)

    for name in ("predict", "train", "learn", "evaluate", "discover", "export", "serve", "build_taxonomy"):
        monkeypatch.setitem(vars(kindof), name, record_and_stop)
    monkeypatch.setitem(vars(kindof), "audit", record_and_stop)
    monkeypatch.setattr("kindof.benchmarking.benchmark", record_and_stop)
    monkeypatch.setattr(kindof.Detector, "load", record_call)
    monkeypatch.setattr("kindof.system.filesystem.check_output_files", record_call)
    monkeypatch.setitem(vars(kindof), "embed_classes", record_call)
    dataset = SimpleNamespace(classes=["dog", "cat"], senses={})
    monkeypatch.setattr("kindof.cli.taxonomy._read_classes", lambda _: dataset)
    terminal = SimpleNamespace(isatty=lambda: True)
    monkeypatch.setattr("kindof.cli.taxonomy.sys", SimpleNamespace(stdin=terminal, stderr=terminal))
    return run_and_record


def assert_contains(actual, expected):
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert_contains(actual[key], value)
    elif isinstance(expected, list):
        for pair in zip(actual, expected, strict=True):
            assert_contains(*pair)
    else:
        assert actual == expected


@pytest.mark.parametrize("name", KEYWORDS)
def test_python_name_accepts_its_keywords(name):
    parameters = inspect.signature(pkgutil.resolve_name(f"kindof.{name}")).parameters
    assert set(KEYWORDS[name].split()) <= parameters.keys()


def test_top_level_names_are_exported():
    names = {name.partition(".")[0] for name in KEYWORDS} - {"discovery", "heads", "networks"}
    assert names | {"KindofError"} <= set(kindof.__all__)
    assert pkgutil.resolve_name("kindof.networks:Losses")


@pytest.mark.parametrize("command_line", FLAGS)
def test_every_flag_reaches_the_python_api(record_calls, command_line):
    words = command_line.split()
    command = next(app for name, app in list_commands().items() if f"kindof {command_line}".startswith(name))
    arguments = list_arguments(command)
    default_calls = record_calls(words)
    for name in FLAGS[command_line].split():
        flag = f"--{name}"
        option = flag if arguments[flag].hint is bool else f"{flag}={CHOICES.get(name, 7)}"
        other_words = [word for word in words if not word.startswith(f"{flag}=")]
        assert record_calls([*other_words, option]) != default_calls, flag


@pytest.mark.parametrize("model", ["coco", "voc"])
def test_taxonomy_show_accepts_shipped_models(capsys, model):
    assert run_command(["taxonomy", "show", model]) == 0
    assert "dog" in capsys.readouterr().out


@pytest.mark.parametrize("name", ["default", "strict", "unfrozen", "taro", "prob", "tapm"])
def test_printed_recipe_loads_as_the_shipped_recipe(tmp_path, capsys, name):
    assert run_command(["recipe", name]) == 0
    write_files(tmp_path, {"recipe.yaml": capsys.readouterr().out})
    assert kindof.Recipe.load(tmp_path / "recipe.yaml") == kindof.Recipe.load(name)


@pytest.mark.parametrize("settings", RECIPE_FILES, ids=lambda settings: settings["name"])
def test_recipe_keys_take_effect(tmp_path, settings):
    path = write_files(tmp_path, {"r.yaml": settings | {"benchmarks": {"lvis": {"batch": 5}}}}) / "r.yaml"
    assert_contains(kindof.Recipe.load(path).model_dump(mode="json"), settings)
    assert kindof.Recipe.load(path, "lvis").batch == 5


@pytest.mark.parametrize("source", ["detector", "freesolo", "selective-search", "none"])
def test_proposal_source_is_built_in(source):
    assert source in pkgutil.resolve_name("kindof.config.mining:PROPOSAL_SOURCES")
    assert kindof.Recipe.load("default").changed(mining={"proposals": source}).mining.proposals == source


def test_cache_commands_accept_every_kind_in_kindof_cache(tmp_path, monkeypatch, capsys, caplog):
    monkeypatch.setenv("KINDOF_CACHE", str(tmp_path))
    assert list(kindof.list_cache()) == list(kindof.clear_cache()) == CACHE_KINDS
    assert run_command(["cache"]) == 0
    output = capsys.readouterr().out
    assert all(text in output for text in (*CACHE_KINDS, str(tmp_path)))
    assert run_command(["cache", "clear", *CACHE_KINDS]) == 0
    assert ("kindof", logging.INFO) in [(record.name, record.levelno) for record in caplog.records]


def test_built_taxonomy_file_has_groups_and_senses(tmp_path):
    path = tmp_path / "taxonomy.yaml"
    taxonomy = kindof.build_taxonomy(
        "crane,dog,car", path, senses={"crane": "crane.n.05"}, ask=lambda _, senses: senses[0]
    )
    assert {"groups:", "senses:"} <= set(path.read_text().splitlines())
    assert kindof.Taxonomy.load(path).groups == taxonomy.groups
    assert taxonomy.senses["crane"] == ["crane.n.05"]


def test_eval_json_has_every_metric(tmp_path, capsys):
    detection = {"box": [0, 0, 20, 20], "score": 1, "label": "dog", "known": True}
    files = {"classes.txt": "dog", "a.jpg": (100, 100), "a.txt": "0 0.1 0.1 0.2 0.2"}
    write_files(tmp_path, files | {"p.jsonl": {"image": "a.jpg", "detections": [detection]}})
    flags = [f"--predictions={tmp_path / 'p.jsonl'}", f"--against={tmp_path / 'p.jsonl'}", "--classes=dog"]
    assert run_command(["eval", str(tmp_path), *flags, "--json=-"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert set(EVAL_KEYS.split()) <= result.keys()
    assert result["map"] == 100
    assert run_command(["eval", str(tmp_path), *flags]) == 0
    assert "95% interval" in capsys.readouterr().out


def test_camera_syntax_is_parsed():
    assert parse_live_source("camera:0").is_camera


def test_package_declares_its_extras_and_console_script():
    project = tomllib.loads((REPOSITORY_ROOT / "pyproject.toml").read_text())["project"]
    assert {"export", "selective-search"} <= project["optional-dependencies"].keys()
    assert callable(pkgutil.resolve_name(project["scripts"]["kindof"]))
