"""A stored model of each format keeps working. The archives are never regenerated."""

import json
from zipfile import ZipFile

import pytest
from huggingface_hub import constants
from support.paths import TESTS_DIRECTORY
from support.samples import make_shape_images, write_coco

import kindof
from kindof import Detector
from kindof.config.model_spec import FORMAT_VERSION

GREEN = {"green": (30, 200, 30)}


@pytest.fixture(params=range(1, FORMAT_VERSION + 1), ids="format-{}".format)
def archive_directory(request, tmp_path, monkeypatch):
    with ZipFile(TESTS_DIRECTORY / "stored" / f"format-{request.param}.zip") as archive:
        archive.extractall(tmp_path)
    assert json.loads((tmp_path / "model" / "model.json").read_text())["format_version"] == request.param
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    return tmp_path


def test_stored_model_reproduces_its_detections(archive_directory):
    detector = Detector.load(archive_directory / "model", device="cpu", compiled=False)
    assert detector.spec.class_ids == {"red": 7, "blue": 14}
    detections = detector.predict(next(archive_directory.glob("*.png")), threshold=0).to_dict()["detections"]
    expected_detections = json.loads((archive_directory / "expected.json").read_text())
    assert len(detections) >= len(expected_detections) == 5
    for actual, expected in zip(detections, expected_detections, strict=False):
        assert all(actual[key] == expected[key] for key in ("label", "known", "path"))
        assert actual["box"] == pytest.approx(expected["box"], abs=0.1)
        assert actual["score"] == pytest.approx(expected["score"], abs=0.002)


def test_stored_model_learns_a_class_without_forgetting(archive_directory):
    data = write_coco(archive_directory / "green", make_shape_images(12, 1, GREEN), GREEN)
    result = kindof.learn(data, archive_directory / "out", model=archive_directory / "model", device="cpu")
    assert result.spec.classes == ["red", "blue", "green"]
    assert (result.spec.lessons, result.spec.format_version) == (1, FORMAT_VERSION)
    detector = Detector.load(result, device="cpu", compiled=False)
    ((green_image, _),) = make_shape_images(1, 99, GREEN)
    for image, label in [(next(archive_directory.glob("*.png")), "red"), (green_image, "green")]:
        assert [detection.label for detection in detector.predict(image, threshold=0).known][:2] == [
            label
        ] * 2
