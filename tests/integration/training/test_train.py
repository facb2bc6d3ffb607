import logging
import shutil

import pytest
from support.recipes import NARROW_DECODER
from support.samples import CLASS_COLORS, make_shape_images, write_coco
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import kindof
from kindof import Detector, KindofError, Recipe
from kindof.config.model_spec import CHECKPOINT_FILE, ModelSpec, Thresholds
from kindof.training import trainer


def read_weights(model_directory):
    return (model_directory / "model.safetensors").read_bytes()


@pytest.fixture(scope="module")
def short_run(tiny_train_options):
    """Options of `train` that give each stage a few steps."""
    recipe = Recipe().changed(
        **NARROW_DECODER, refiner_epochs=1, head_epochs=1, training={"min_refiner_steps": 3}
    )
    return tiny_train_options | {"recipe": recipe, "epochs": 2}


@pytest.fixture(scope="module")
def small_data(build_once):
    return build_once("small-data", lambda path: write_coco(path, make_shape_images(12, seed=5)))


@pytest.fixture(scope="module")
def small_model(build_once, small_data, short_run):
    return build_once("small-model", lambda path: kindof.train(small_data, path, **short_run))


def test_trained_model_is_accurate_and_calibrated(shapes_model, shapes_data):
    report = kindof.evaluate(shapes_data, model=shapes_model)
    assert (report.split, report.seen_in_training) == ("test", 0)
    assert report.metrics.map > 90
    spec = ModelSpec.load(shapes_model)
    assert spec.calibrated
    assert spec.class_ids == {"red": 7, "blue": 14}
    tags = EventAccumulator(str(shapes_model / "logs")).Reload().Tags()["scalars"]
    assert {"box head/giou", "TARO head/objectness", "validation/mAP"} <= set(tags)


def test_validation_images_are_not_reported_as_training_images(shapes_model, shapes_data, caplog):
    report = kindof.evaluate(shapes_data, model=shapes_model, split="val")
    assert (report.seen_in_training, report.seen_in_validation) == (0, 40)
    assert "training images" not in caplog.text


def test_too_few_validation_boxes_keep_default_thresholds(small_data, short_run, tmp_path, caplog):
    spec = kindof.train(small_data, tmp_path, **short_run).spec
    assert (spec.calibrated, spec.thresholds) == (False, Thresholds())
    assert "too few to calibrate" in caplog.text


def test_initial_model_provides_network_but_not_classes(
    shapes_model, shapes_data, small_data, tmp_path, caplog
):
    options = {"classes": "blue", "epochs": 1, "size": 112, "device": "cpu"}
    recipe = Recipe().changed(**NARROW_DECODER, training={"min_refiner_steps": 3})
    spec = kindof.train(small_data, tmp_path, start=shapes_model, recipe=recipe, **options).spec
    assert spec.classes == ["blue"]
    assert spec.backbone == ModelSpec.load(shapes_model).backbone
    assert spec.origin.name == shapes_model.name
    report = kindof.evaluate(shapes_data, model=tmp_path, split="val")
    assert report.seen_in_validation == 40  # inherited from the initial model
    assert report.metrics.unknown_recall > 90  # the red shapes
    assert "--from none" in caplog.text


def test_initial_model_with_another_backbone_is_rejected(small_data, tiny_train_options, tmp_path):
    with pytest.raises(KindofError, match="has another backbone"):
        kindof.train(small_data, tmp_path, start="coco", **tiny_train_options)
    assert not any(tmp_path.iterdir())


def test_data_sets_with_different_classes_train_one_model(shapes_data, tiny_train_options, tmp_path):
    """Each data set contains both colors and labels only one."""
    data_sets = [
        write_coco(tmp_path / name, make_shape_images(40, seed), [name])
        for seed, name in enumerate(CLASS_COLORS, 10)
    ]
    recipe = kindof.Recipe.load("strict").changed(
        **NARROW_DECODER, refiner_epochs=1, training={"auto_min_steps": 60, "min_refiner_steps": 30}
    )
    model = kindof.train(data_sets, tmp_path / "model", recipe=recipe, **tiny_train_options)
    metrics = kindof.evaluate(shapes_data, model=model).metrics
    assert [row.ap > 85 for row in metrics.per_class] == [True, True]


def test_labels_outside_classes_do_not_affect_weights(short_run, tmp_path):
    images = make_shape_images(24, seed=3)
    for name, labelled_classes in {"both": ["red", "blue"], "one": ["red"]}.items():
        data = write_coco(tmp_path / name, images, labelled_classes)
        kindof.train(data, tmp_path / f"{name}-model", classes="Red", **short_run)
    assert read_weights(tmp_path / "both-model") == read_weights(tmp_path / "one-model")


@pytest.mark.parametrize("stage_id", ["refiner", "box head", "box head with mined boxes", "TARO head"])
def test_resumed_run_equals_uninterrupted_run(
    small_data, small_model, short_run, tmp_path, monkeypatch, stage_id
):
    def interrupt_second_step(steps, description, _total):
        for index, step in enumerate(steps):
            if index == 1 and description == f"Training the {stage_id}":
                raise KeyboardInterrupt
            yield step

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(trainer, "CHECKPOINT_INTERVAL_SECONDS", 0)
        patch.setattr(trainer, "track_progress", interrupt_second_step)
        kindof.train(small_data, tmp_path, **short_run)
    with pytest.raises(KindofError, match="unfinished run; continue it with --resume"):
        kindof.train(small_data, tmp_path, **short_run)
    with pytest.raises(KindofError, match="other data or options"):
        kindof.train(small_data, tmp_path, resume=True, **short_run | {"epochs": 3})
    kindof.train(small_data, tmp_path, resume=True, **short_run)
    assert read_weights(tmp_path) == read_weights(small_model)
    assert not (tmp_path / CHECKPOINT_FILE).exists()


def test_corrupt_image_is_reported_and_skipped(small_data, short_run, tmp_path, caplog):
    caplog.set_level(logging.INFO, "kindof")
    data = shutil.copytree(small_data, tmp_path / "data")
    (data / "3.png").write_bytes((data / "3.png").read_bytes()[:200])
    (error_message,) = kindof.train(data, tmp_path / "model", **short_run).problems
    assert "3.png" in error_message
    assert "training on 11 images" in caplog.text


def test_existing_model_is_replaced_only_with_overwrite(small_data, small_model, short_run, tmp_path):
    directory = shutil.copytree(small_model, tmp_path / "model")
    (directory / "notes.txt").write_text("user file")
    for options in ({}, {"resume": True}):
        with pytest.raises(KindofError, match="already holds a model"):
            kindof.train(small_data, directory, **options, **short_run)
    with pytest.raises(KindofError, match="no class 'green'"):
        kindof.train(small_data, directory, classes="green", overwrite=True, **short_run)
    assert read_weights(directory) == read_weights(small_model)
    kindof.train(small_data, directory, classes="blue", overwrite=True, **short_run)
    assert Detector.load(directory, compiled=False).classes == ["blue"]
    assert (directory / "notes.txt").read_text() == "user file"
