"""Each verb on the transformer network, starting from a tiny pretrained model."""

import shutil

import numpy as np
import pytest
import torch
from support.networks import make_spec
from support.pretraining import TINY_NETWORK
from support.samples import CLASS_COLORS, make_shape_images, write_coco
from support.transformer import VIT_SPEC

import kindof
from kindof import Detector, KindofError, Recipe
from kindof.config import ModelSpec
from kindof.heads.namer import load_namer
from kindof.portable import onnx_detector
from kindof.training import initialization

COLORS = CLASS_COLORS | {"green": (30, 200, 30)}
RECIPE = Recipe.load("transformer").changed(
    **TINY_NETWORK,
    learning_rate=3e-3,
    training={"auto_min_steps": 60},
)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    root = tmp_path_factory.mktemp("colors")
    for seed, (split, count) in enumerate({"train": 20, "valid": 40, "test": 12}.items()):
        write_coco(root / "tuning" / split, make_shape_images(count, seed + 20, COLORS), ["green", "red"])
    write_coco(root / "lesson", make_shape_images(12, 30, COLORS), ["blue"])
    write_coco(root / "all" / "test", make_shape_images(12, 31, COLORS), COLORS)
    return root


@pytest.fixture(scope="module")
def tuned_model(pretrained_model, data, tmp_path_factory):
    """A model that was trained from a copy of `pretrained_model`, which is then deleted."""
    root = tmp_path_factory.mktemp("tuned")
    start = shutil.copytree(pretrained_model, root / "start")
    result = kindof.train(data / "tuning", root / "model", start=start, recipe=RECIPE, device="cpu")
    shutil.rmtree(start)
    return result


def compute_class_aps(data, model):
    detector = Detector.load(model, device="cpu", compiled=False)
    return {row.name: row.ap for row in kindof.evaluate(data, model=detector).metrics.per_class if row.known}


def test_trained_model_is_self_contained_and_detects_its_classes(tuned_model, data):
    aps = compute_class_aps(data / "tuning", tuned_model)
    assert aps.keys() == {"green", "red"}
    assert min(aps.values()) > 70
    assert tuned_model.spec == ModelSpec.load(tuned_model.folder)


def test_trained_model_has_one_calibrated_threshold(tuned_model):
    assert tuned_model.spec.calibrated
    assert tuned_model.spec.thresholds.known == tuned_model.spec.thresholds.unknown


def test_trained_models_namer_does_not_read_the_tuned_decoder(tuned_model):
    namer = load_namer(tuned_model.folder / "namer.safetensors")
    embeddings = torch.randn(2, namer.hidden.in_features)
    width = RECIPE.transformer.width
    embeddings[1, width:] = embeddings[0, width:]
    torch.testing.assert_close(*namer.embed_queries(embeddings))


def test_learn_adds_a_class_and_keeps_the_old_ones(tuned_model, data, tmp_path):
    before = compute_class_aps(data / "all", tuned_model)
    learned = kindof.learn(data / "lesson", tmp_path, model=tuned_model, check=data / "all", device="cpu")
    after = compute_class_aps(data / "all", learned)
    assert after["blue"] > 60
    assert all(after[name] > before[name] - 5 for name in before)
    assert learned.spec.thresholds == tuned_model.spec.thresholds

    assert [check.source for check in learned.checks] == ["memory", "check"]
    rows = learned.checks[1].classes
    assert {row.name: row.before for row in rows if not row.is_new} == pytest.approx(before, abs=3)
    assert {row.name: row.after for row in rows} == pytest.approx(after, abs=3)

    image = data / "lesson" / "0.png"
    expected, actual = (
        [(d.label, d.score) for d in Detector.load(learned, device="cpu", **options).predict(image)]
        for options in ({"compiled": False}, {"precision": "fp32"})
    )
    assert actual == [(label, pytest.approx(score, abs=0.01)) for label, score in expected]


def test_model_that_lost_a_class_is_published_only_on_request(tuned_model, data, tmp_path):
    images = make_shape_images(12, 32, {"crimson": COLORS["red"], "green": COLORS["green"]})
    lesson = write_coco(tmp_path / "lesson", images, ["crimson"])
    model = shutil.copytree(tuned_model, tmp_path / "model")
    recipe = tuned_model.spec.recipe.changed(transformer={"probes": {"exemplar_weight": 0.01}})
    tuned_model.spec.model_copy(update={"recipe": recipe}).save(model)  # so that red is not protected
    options = {"model": model, "check": data / "tuning", "device": "cpu"}
    with pytest.raises(KindofError, match=r"'red' lost \d+.*--resume --max-loss 100"):
        kindof.learn(lesson, tmp_path / "out", **options)
    assert not (tmp_path / "out" / "model.json").exists()
    result = kindof.learn(lesson, tmp_path / "out", resume=True, max_loss=100, **options)
    assert ModelSpec.load(result.folder).classes == ["green", "red", "crimson"]


def test_compiled_and_exported_models_match_pytorch(pretrained_model, data, tmp_path):
    images = sorted((data / "lesson").glob("*.png"))[:3]
    detector = Detector.load(pretrained_model, device="cpu", compiled=False)
    expected = detector.predict(images)
    actual = Detector.load(pretrained_model, device="cpu", precision="fp32").predict(images)
    assert any(expected)
    for detections, expected_detections in zip(actual, expected, strict=True):
        assert [d.label for d in detections] == [d.label for d in expected_detections]
        np.testing.assert_allclose(
            [d.box for d in detections], [d.box for d in expected_detections], atol=0.1
        )
    assert kindof.export(pretrained_model, tmp_path, check=images).output_directory == tmp_path
    prompts = {"text": "helmets", "examples": {"ours": (images[0], expected[0][0].box)}, "threshold": 0.05}
    exported = onnx_detector.Detector(tmp_path).predict(images[0], **prompts)
    prompted = detector.predict(images[0], **prompts)
    assert [(d.path, d.prompted) for d in exported] == [(d.path, d.prompted) for d in prompted]
    assert [d.score for d in exported] == pytest.approx(prompted.scores, abs=1e-3)
    assert expected[0][0].box in [d.box for d in prompted if d.label == "ours"]


def test_discover_groups_a_recurring_unknown_object(pretrained_model, tmp_path):
    images = write_coco(tmp_path / "images", make_shape_images(8, 40, {"green": COLORS["green"]}), [])
    detector = Detector.load(pretrained_model, device="cpu", compiled=False)
    discovery = kindof.discover(images, tmp_path / "groups", model=detector, threshold=0.02)
    assert len(discovery.groups[0].members) >= 8


@pytest.mark.parametrize(
    ("settings", "start", "backbone", "expected"),
    [
        ("{}", None, None, ("transformer", "shipped")),
        ("{epochs: 2}", None, None, ("transformer", "shipped")),
        ("{}", "shipped", None, ("transformer", "shipped")),
        ("{}", "none", None, ("strict", None)),
        ("{}", None, "facebook/dinov2-base", ("strict", None)),
        ("{backbone: facebook/dinov2-base}", None, None, ("strict", None)),
        ("{refiner_epochs: 2}", None, None, ("strict", None)),
        ("{name: strict}", None, None, ("strict", None)),
    ],
)
def test_default_recipe_follows_the_initial_model(settings, start, backbone, expected, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(initialization, "_DEFAULT_INITIAL_MODEL", "shipped")
    (tmp_path / "shipped").mkdir()
    make_spec(Recipe.load("transformer"), VIT_SPEC).save(tmp_path / "shipped")
    (tmp_path / "recipe.yaml").write_text(settings)
    recipe, initial_model = initialization.load_training_recipe("recipe.yaml", start, backbone)
    assert (recipe.name, initial_model) == expected


def test_transformer_recipe_needs_a_pretrained_model():
    with pytest.raises(KindofError, match="omit --from none and --backbone, or use the strict recipe"):
        initialization.load_training_recipe("transformer", "none")


def test_strict_recipe_cannot_start_from_a_pretrained_model(pretrained_model, data, tmp_path):
    with pytest.raises(KindofError, match="has network='transformer', but the recipe has network='dino'"):
        kindof.train(data / "tuning", tmp_path, start=pretrained_model, recipe="strict")
