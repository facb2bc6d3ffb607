import json
import shutil

import numpy as np
import pytest
from support.samples import CLASS_COLORS, make_shape_images, write_coco
from support.training import shorten_training

import kindof
from kindof import Detector, KindofError
from kindof.cli import run_command
from kindof.config import ModelSpec
from kindof.model.feature_memory import DISMISSED, NO_CLASS, FeatureMemory
from kindof.portable.box_ops import box_iou
from kindof.training.incremental.probe_fitting import ProbeFitter

THREE_COLORS = CLASS_COLORS | {"green": (30, 200, 30)}


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.glob("*.*")}


def copy_with_class_name(data, directory, name):
    """Copy the one-class COCO data set `data` to `directory`, renaming its class."""
    path = shutil.copytree(data, directory) / "_annotations.coco.json"
    content = json.loads(path.read_text())
    content["categories"][0]["name"] = name
    path.write_text(json.dumps(content))
    return directory


def count_detected_green_objects(model):
    detector = Detector.load(model)
    count = 0
    for image, objects in make_shape_images(20, 8, THREE_COLORS):
        boxes = np.reshape([detection.box for detection in detector.predict(image, threshold=0.02)], (-1, 4))
        count += sum(
            (box_iou(np.array([box]), boxes) > 0.5).any() for name, box in objects if name == "green"
        )
    return count


@pytest.fixture(scope="module")
def green_data(build_once):
    """Images of three colors, of which only green is labelled."""
    return build_once(
        "green-data", lambda path: write_coco(path, make_shape_images(18, 7, THREE_COLORS), ["green"])
    )


@pytest.fixture(scope="module")
def learned_model(build_once, shapes_model, green_data):
    original_files = read_files(shapes_model)
    directory = build_once(
        "learned-model", lambda path: kindof.learn(green_data, path, model=shapes_model, device="cpu")
    )
    assert read_files(shapes_model) == original_files
    return directory


def test_new_class_is_added_and_unlabelled_old_classes_are_kept(learned_model, tmp_path):
    data = write_coco(tmp_path / "test", make_shape_images(20, 8, THREE_COLORS), THREE_COLORS)
    rows = kindof.evaluate(data, model=learned_model).metrics.per_class
    assert min(row.ap for row in rows if row.known) > 85
    spec = ModelSpec.load(learned_model)
    assert spec.class_ids == {"red": 7, "blue": 14, "green": 15}  # green's id in its data set, 7, is in use
    assert [summary.images for summary in spec.data] == [60, 18]


def test_memory_keeps_both_extremes_of_every_class(shapes_model, learned_model):
    expected_count = 2 * ModelSpec.load(shapes_model).recipe.incremental.exemplars_per_extreme
    before = FeatureMemory.load(shapes_model).classes
    after = FeatureMemory.load(learned_model).classes
    assert np.bincount(before[before >= 0]).tolist() == [expected_count] * 2
    assert np.bincount(after[after >= 0]).tolist()[:2] == [expected_count] * 2
    assert set(after) == {NO_CLASS, 0, 1, 2}


def test_dismissed_objects_are_not_reported(shapes_model, green_data, tmp_path):
    data = copy_with_class_name(green_data, tmp_path / "data", "Dismiss")
    model = tmp_path / "out"
    assert run_command(["learn", str(data), "--model", str(shapes_model), "--out", str(model)]) == 0
    assert count_detected_green_objects(model) == 0 < count_detected_green_objects(shapes_model)
    assert Detector.load(model).classes == ["red", "blue"]
    assert DISMISSED in FeatureMemory.load(model).classes

    # The dismissal survives a second run, in whose images green is unlabelled.
    images = make_shape_images(18, 3, {"green": THREE_COLORS["green"], "dismiss": (240, 240, 30)})
    second_data = write_coco(tmp_path / "second", images, ["dismiss"])
    assert count_detected_green_objects(kindof.learn(second_data, tmp_path / "again", model=model)) == 0


def test_examples_of_existing_class_add_no_class(shapes_model, tmp_path, monkeypatch):
    shorten_training(monkeypatch.setattr)
    data = write_coco(tmp_path / "data", make_shape_images(6, 9), ["blue"])
    data = copy_with_class_name(data, tmp_path / "renamed", "BLUE")
    assert kindof.learn(data, tmp_path / "out", model=shapes_model).spec.class_ids == {"red": 7, "blue": 14}


def test_resumed_run_equals_uninterrupted_run(shapes_model, green_data, learned_model, tmp_path, monkeypatch):
    def raise_interrupt(_fitter):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(ProbeFitter, "fit", raise_interrupt)
        kindof.learn(green_data, tmp_path, model=shapes_model, device="cpu")
    kindof.learn(green_data, tmp_path, model=shapes_model, device="cpu", resume=True)
    assert read_files(tmp_path) == read_files(learned_model)


def test_invalid_inputs_are_rejected_before_writing(shapes_model, green_data, tmp_path):
    with pytest.raises(KindofError, match="is the model to learn from"):
        kindof.learn(green_data, shapes_model, model=shapes_model, overwrite=True)
    unnamed_data = copy_with_class_name(green_data, tmp_path / "unnamed", "group 1")
    with pytest.raises(KindofError, match="no group has been named; rename a category such as 'group 1'"):
        kindof.learn(unnamed_data, tmp_path / "out", model=shapes_model)
    with pytest.raises(KindofError, match="--max-loss must be from 0 to 100"):
        kindof.learn(green_data, tmp_path / "out", model=shapes_model, max_loss=float("nan"))
    with pytest.raises(KindofError, match="has no box of the model's classes"):
        kindof.learn(green_data, tmp_path / "out", model=shapes_model, check=unnamed_data)
    shutil.copytree(shapes_model, tmp_path / "model", ignore=shutil.ignore_patterns("memory.*"))
    with pytest.raises(KindofError, match=r"memory\.safetensors is missing; copy"):
        kindof.learn(green_data, tmp_path / "out", model=tmp_path / "model")
    assert not (tmp_path / "out").exists()
