"""The tolerances of export verification, and the models that cannot be exported."""

from dataclasses import replace
from pathlib import Path

import pytest
from support.postprocessing import SPEC

import kindof
from kindof import Detection, Detections, KindofError, Recipe
from kindof.exporting import verification


def make_detections(count, **first_overrides):
    first, *remaining = (Detection((x, 0, x + 9, 9), 0.5, "dog", True, ("dog",)) for x in range(count))
    return [replace(first, **first_overrides), *remaining]


@pytest.mark.parametrize(
    ("default_detections", "top_detections", "mismatch_count"),
    [
        (make_detections(2, score=0.5005, box=(0.1, 0, 9, 9)), make_detections(100)[::-1], 0),
        (make_detections(2), make_detections(100, label="car"), 1),
        (make_detections(2), make_detections(98), None),
        (make_detections(1), make_detections(100), None),
        (make_detections(3), make_detections(100), None),
        (make_detections(2, score=0.502), make_detections(100), None),
        (make_detections(2, box=(0.3, 0, 9, 9)), make_detections(100), None),
        (make_detections(2, path=("animal", "dog")), make_detections(100), None),
    ],
)
def test_verification_tolerates_only_small_differences(
    monkeypatch, default_detections, top_detections, mismatch_count
):
    monkeypatch.setattr(verification, "_run_export", lambda *_: [[default_detections, top_detections]])
    expected = [[Detections(None, 200, 100, make_detections(count)) for count in (2, 100)]]
    if mismatch_count is None:
        with pytest.raises(KindofError, match="differ"):
            verification.verify_export(Path(), [Path("a.jpg")], expected)
    else:
        assert verification.verify_export(Path(), [Path("a.jpg")], expected) == (1, 102, mismatch_count)


@pytest.mark.parametrize(("score", "mismatch_count"), [(0, 0), (1e-5, 0), (0.01, 1)])
def test_boxes_that_score_zero_need_no_match(monkeypatch, score, mismatch_count):
    expected = [[Detections(None, 200, 100, make_detections(100, score=score))]]
    for actual in make_detections(100)[1:], make_detections(100, score=score, box=(150, 50, 160, 60)):
        monkeypatch.setattr(verification, "_run_export", lambda *_, actual=actual: [[actual]])
        assert verification.verify_export(Path(), [Path("a.jpg")], expected) == (1, 100, mismatch_count)


@pytest.mark.parametrize(
    "recipe", [*map(Recipe.load, ("unfrozen", "taro", "prob", "tapm")), Recipe(head="flat")]
)
def test_other_recipes_are_rejected(tmp_path, recipe):
    SPEC.model_copy(update={"recipe": recipe}).save(tmp_path)
    with pytest.raises(KindofError, match="only models with a frozen backbone"):
        kindof.export(tmp_path, tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["model.json"]
