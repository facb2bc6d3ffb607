"""Training, prediction and `learn` with the non-default recipes."""

import json
import shutil
import sys

import numpy as np
import pytest
import torch
from cosine_head import CosineHead
from PIL import Image
from safetensors.torch import load_file
from support.paths import REPOSITORY_ROOT
from support.recipes import NARROW_DECODER, PAPER_RECIPES, make_tiny_recipe
from support.samples import CLASS_COLORS, make_shape_images, write_coco, write_files
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import kindof
from kindof import Detector, KindofError, Recipe
from kindof.cli import run_command
from kindof.config import ModelSpec
from kindof.model.module import Model
from kindof.training.stages.finetune import Finetune

GREEN = {"green": (30, 220, 30)}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    root = tmp_path_factory.mktemp("tasks")
    write_coco(root / "first/train", make_shape_images(8, seed=1))
    write_coco(root / "first/valid", make_shape_images(26, seed=2))
    write_coco(root / "second", make_shape_images(8, 3, CLASS_COLORS | GREEN), GREEN)
    return root


@pytest.fixture(scope="module")
def get_trained_model(data, tiny_backbones, build_once):
    def train_once(name):
        recipe = make_tiny_recipe(name, tiny_backbones, training={"min_refiner_steps": 2})
        return build_once(
            f"recipe-{name}", lambda path: kindof.train(data / "first", path, recipe=recipe, device="cpu")
        )

    return train_once


@pytest.fixture
def finetune_targets(monkeypatch):
    """Skip fine-tuning, and record the targets of each stage by its id."""
    targets = {}
    monkeypatch.setattr(Finetune, "run", lambda stage, state: targets.update({stage.id: dict(state.targets)}))
    return targets


def read_tensor(directory, suffix):
    (tensor,) = [
        value for name, value in load_file(directory / "model.safetensors").items() if name.endswith(suffix)
    ]
    return tensor


@pytest.mark.parametrize("name", [*PAPER_RECIPES, "unfrozen"])
def test_recipe_trains_predicts_and_learns(name, get_trained_model, data, tiny_backbones, tmp_path, caplog):
    model = get_trained_model(name)
    spec = ModelSpec.load(model)
    report = kindof.evaluate(data / "first", model=model)
    assert (spec.calibrated, len(spec.exemplars), report.images) == (True, 8, spec.validation["images"])
    assert report.metrics.map == pytest.approx(spec.validation["map"], abs=0.01)

    # The backbone was initialized from the pretrained weights, and then updated.
    backbone, suffix = tiny_backbones[0], "layer.2.mlp.fc1.weight"
    if name in PAPER_RECIPES:
        backbone, suffix = tiny_backbones[1], "encoder.stages.3.layers.0.layer.0.convolution.weight"
    assert 0 < (read_tensor(model, suffix) - read_tensor(backbone, suffix)).abs().max() < 0.02

    with pytest.raises(KindofError, match="--replay"):
        kindof.learn(data / "second", tmp_path, model=model)
    with pytest.raises(KindofError, match=r"--replay has no box of red, blue"):
        kindof.learn(data / "second", tmp_path, model=model, replay=data / "second")
    options = [f"--model={model}", f"--out={tmp_path}", f"--replay={data}/first"]
    assert run_command(["learn", f"{data}/second", *options]) == 0
    detector = Detector.load(tmp_path)
    assert (detector.classes, detector.spec.lessons, detector.namer_path) == (
        ["red", "blue", "green"],
        1,
        None,
    )
    assert len(detector.spec.exemplars) == 9
    assert set(detector.spec.exemplars) & set(spec.exemplars)
    assert "Replaying 9 images" in caplog.text
    assert 0 < len(detector.predict(np.zeros((30, 500, 3), np.uint8), threshold=0)) <= 100


def test_paper_model_without_validation_data_limits_unknown_detections(data, tiny_backbones, tmp_path):
    images = data / "first/train"
    result = kindof.train(images, tmp_path, recipe=make_tiny_recipe("taro", tiny_backbones, queries=50))
    assert not result.spec.calibrated
    assert sum(len(detections.unknown) for detections in Detector.load(result).predict(images)) <= 2 * 8


def test_paper_model_loads_without_the_pretrained_backbone(get_trained_model, tmp_path):
    model = shutil.copytree(get_trained_model("prob"), tmp_path / "model")
    content = json.loads((model / "model.json").read_text())
    content["backbone"]["id"] = str(tmp_path / "missing")
    write_files(model, {"model.json": content})
    assert len(Detector.load(model).predict(Image.new("RGB", (64, 48)), threshold=0)) == 12 * 3
    with pytest.raises(KindofError, match=r"discover .*DINOv2"):
        kindof.discover(write_files(tmp_path, {"a.png": (9, 9)}) / "a.png", tmp_path / "out", model=model)


def test_distillation_adds_confident_teacher_detections(get_trained_model, data, tmp_path, request):
    directory = shutil.copytree(get_trained_model("taro"), tmp_path / "model")
    spec = ModelSpec.load(directory)
    teacher = Model.load(directory, spec)
    teacher.head.classifier.output.bias.data += torch.tensor([9, -9, 9, 9])  # every query is red
    teacher.save(directory, half_precision=False)
    spec.model_copy(update={"recipe": spec.recipe.changed(schedule={"distil": True})}).save(directory)
    stage_targets = request.getfixturevalue("finetune_targets")  # only after the teacher is trained
    result = kindof.learn(data / "second", tmp_path / "out", model=directory, replay="none")
    targets = stage_targets["model"].values()
    class_counts = torch.cat([image.classes for image in targets]).bincount()
    assert class_counts[0] >= len(targets)
    assert class_counts[1:].tolist() == [0, result.spec.data[-1].boxes["green"]]


def test_image_in_both_new_and_replayed_data_keeps_all_labels(get_trained_model, tmp_path, request):
    colors = CLASS_COLORS | GREEN | {"future": (220, 220, 30)}
    images = make_shape_images(8, 3, colors)
    model = get_trained_model("prob")
    old_data = write_coco(tmp_path / "old", images, ["red", "blue", "future"])
    new_data = write_coco(tmp_path / "new", images, ["green"])
    stage_targets = request.getfixturevalue("finetune_targets")  # only after the model is trained
    kindof.learn(new_data, tmp_path / "out", model=model, replay=old_data)
    replayed = stage_targets["model on its memory"]
    assert any(2 in targets.classes for targets in replayed.values())
    for example, targets in replayed.items():
        _, objects = images[int(example.sample.path.stem)]
        expected_names = sorted(name for name, _ in objects if name != "future")
        assert sorted(list(colors)[index] for index in targets.classes) == expected_names
        assert "future" not in example.labelled_keys


def test_taro_gradient_diagnostics_are_logged(get_trained_model):
    log_directory = get_trained_model("taro") / "logs"
    events = EventAccumulator(str(log_directory)).Reload()
    assert events.Scalars("model/zero gradient, longest streak")[-1].value in (0, 1, 2)
    assert Image.open(log_directory / "model gradients.png").width == 1000


def test_backbone_of_the_wrong_type_is_rejected(data, tiny_backbones, tmp_path):
    dinov2, resnet = tiny_backbones
    for name, backbone, message in (
        ("taro", dinov2, "is not a ResNet"),
        ("strict", resnet, "give a DINOv2"),
    ):
        with pytest.raises(KindofError, match=message):
            kindof.train(data / "first", tmp_path, recipe=name, backbone=backbone)
    assert not any(tmp_path.iterdir())


def test_custom_head_trains_and_is_imported_only_on_request(
    shapes_model, shapes_data, data, tmp_path, monkeypatch
):
    monkeypatch.chdir(REPOSITORY_ROOT / "examples")
    model = tmp_path / "model"
    recipe = Recipe.load("cosine.yaml").changed(
        **NARROW_DECODER, head_epochs=10, queries=64, hidden=64, head_learning_rate=0.01
    )
    kindof.train(data / "first", model, recipe=recipe, start=shapes_model, size=112, epochs=1)
    assert kindof.evaluate(shapes_data, model=Detector.load(model, head=CosineHead)).metrics.map > 70

    learn_options = {"out": tmp_path / "extended", "model": model, "replay": data / "first"}
    with monkeypatch.context() as patch:
        patch.delitem(sys.modules, "cosine_head")
        with pytest.raises(KindofError, match="if you trust it, give --head cosine_head:CosineHead"):
            Detector.load(model)
        with pytest.raises(KindofError, match="if you trust it"):
            kindof.learn(data / "second", **learn_options)
        assert "cosine_head" not in sys.modules
    for head, exit_code in {"cosine_head:CosineHead": 0, "json:loads": 1, "no:Such": 1}.items():
        assert (
            run_command(["predict", f"{data}/second/0.png", f"--model={model}", "--head", head]) == exit_code
        )
    result = kindof.learn(data / "second", head=CosineHead, epochs=1, max_loss=100, **learn_options)
    assert result.spec.classes == ["red", "blue", "green"]
