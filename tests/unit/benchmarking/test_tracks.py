from contextlib import nullcontext

import pytest
from support.networks import make_spec
from support.samples import write_files
from support.transformer import VIT_SPEC, make_transformer_spec

from kindof import KindofError, Recipe
from kindof.benchmarking import tracks
from kindof.benchmarking.tasks import TASK_CLASSES
from kindof.benchmarking.workspace import has_other_first_model
from kindof.config import ModelSpec, Origin
from kindof.config.model_spec import Supervision
from kindof.model.files import find_model

CLASSES = ["cat", "car"]
ORIGIN = Origin(name="parent", weights="")
PAPER_BACKBONE = "Ramos-Ramos/dino-resnet-50"
WITHOUT_SAM = Recipe.load("transformer").changed(pretraining={"proposals": "detector"})


def make_clean_spec(recipe=None, **fields):
    spec = make_spec(recipe or Recipe())
    backbone = spec.backbone.model_copy(update={"id": "facebook/dinov2-small"})
    return spec.model_copy(update={"backbone": backbone, **fields})


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (make_clean_spec(classes=[*CLASSES, "kite"]), "trained on labels of kite"),
        (make_clean_spec(origin=ORIGIN, ancestry=Supervision(classes=["Cat", "kite"])), "labels of kite,"),
        (make_clean_spec(origin=ORIGIN), "descends from parent, whose labels"),
        (make_clean_spec(Recipe().changed(pretraining={"detector": "coco"})), "descends from coco"),
    ],
)
def test_model_that_may_have_seen_later_labels_is_refused(spec, message):
    with pytest.raises(KindofError, match=f"refuses m: .*{message}"):
        tracks.check_model("m", spec, CLASSES)


@pytest.mark.parametrize(
    ("config", "is_refused"),
    [
        ({"model_type": "resnet", "architectures": ["ResNetModel"]}, False),
        ({"model_type": "resnet", "architectures": ["ResNetForImageClassification"]}, True),
        ({"model_type": "dinov2", "architectures": ["Dinov2ForImageClassification"]}, True),
        ({"architecture": "resnet18", "num_classes": 1000, "pretrained_cfg": {"num_classes": 1000}}, True),
        ({"architecture": "resnet18", "num_classes": 0, "pretrained_cfg": {"num_classes": 0}}, False),
    ],
)
def test_model_is_refused_if_its_backbone_is_a_classifier(config, is_refused, tmp_path):
    spec = make_clean_spec(origin=ORIGIN, ancestry=Supervision(classes=["cat"]))
    backbone = spec.backbone.model_copy(update={"id": str(write_files(tmp_path, {"config.json": config}))})
    with pytest.raises(KindofError, match="refuses the backbone") if is_refused else nullcontext():
        tracks.check_model("m", spec.model_copy(update={"backbone": backbone}), CLASSES)


def test_paper_recipes_have_the_self_supervised_resnet():
    assert {Recipe.load(name).backbone for name in ("taro", "prob", "tapm")} == {PAPER_BACKBONE}


@pytest.mark.parametrize(
    ("spec", "uses_namer", "expected"),
    [
        (make_clean_spec(), False, "strict"),
        (make_clean_spec(Recipe.load("tapm")), False, "strict"),
        (make_clean_spec(origin=ORIGIN, ancestry=Supervision()), False, "strict"),
        (make_clean_spec(), True, "teacher-assisted"),
        (make_clean_spec(origin=ORIGIN, ancestry=Supervision(teachers=True)), False, "teacher-assisted"),
        (make_clean_spec(Recipe().changed(mining={"proposals": "sam"})), False, "teacher-assisted"),
        (make_clean_spec(Recipe().changed(mining={"proposals": "boxes.json"})), False, "teacher-assisted"),
        (make_transformer_spec(), False, "teacher-assisted"),
        (make_spec(WITHOUT_SAM, VIT_SPEC), False, "teacher-assisted"),
        (make_spec(WITHOUT_SAM.changed(mining={"teachers": {"siglip": "none"}}), VIT_SPEC), False, "strict"),
    ],
)
def test_track_is_strict_only_without_any_teacher(spec, uses_namer, expected):
    assert tracks.get_track(spec, uses_namer) == expected


def test_default_start_is_the_shipped_model_only_if_it_is_clean(tmp_path, monkeypatch):
    monkeypatch.setattr(tracks, "find_model", lambda _: tmp_path)
    make_transformer_spec().save(tmp_path)
    assert [tracks.choose_start(name, None, CLASSES) for name in ("default", "transformer")] == ["voc"] * 2
    for recipe, backbone, classes in [
        ("strict", None, CLASSES),
        ("default", "a/b", CLASSES),
        ("default", None, ["cat"]),
    ]:
        assert tracks.choose_start(recipe, backbone, classes) is None


def test_shipped_voc_model_may_start_m_owodb_on_the_teacher_assisted_track():
    assert tracks.choose_start("default", None, TASK_CLASSES["m-owodb"][0]) == "voc"
    assert tracks.choose_start("default", None, TASK_CLASSES["s-owodb"][0]) is None
    assert tracks.get_track(ModelSpec.load(find_model("voc")), uses_namer=False) == "teacher-assisted"


def test_ancestry_covers_the_initial_model_and_the_proposing_detector():
    recipe = Recipe().changed(pretraining={"detector": "other"})
    student = make_clean_spec(recipe, origin=ORIGIN, ancestry=Supervision(classes=["dog"], teachers=True))
    detector = make_clean_spec(origin=ORIGIN, ancestry=Supervision(classes=["kite"]))
    expected = Supervision(classes=["cat", "car", "dog", "kite"], teachers=True)
    assert student.with_ancestor(detector).supervision == expected
    assert student.with_ancestor(make_clean_spec(origin=ORIGIN)).supervision is None
    assert make_clean_spec(recipe, origin=ORIGIN).with_ancestor(detector).supervision is None


@pytest.mark.parametrize(
    ("backbone", "weights", "expected"),
    [("a", "b", [False, False]), ("a", "c", [True, False]), (None, "c", [True, True])],
)
def test_first_model_that_a_user_copied_in_is_not_taken_for_the_start(tmp_path, backbone, weights, expected):
    start = write_files(tmp_path / "start", {"backbone.safetensors": "a", "model.safetensors": "b"})
    files = {"model.json": "{}", "model.safetensors": weights} | (
        {"backbone.safetensors": backbone} if backbone else {}
    )
    assert not has_other_first_model(tmp_path, start, is_copied=True)
    write_files(tmp_path / "seed-0/task-1", files)
    assert [has_other_first_model(tmp_path, start, is_copied) for is_copied in (True, False)] == expected
