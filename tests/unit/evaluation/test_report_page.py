import re

import pytest
from support.samples import make_sample, write_files

from kindof import Detection, KindofError, evaluate
from kindof.evaluation.error_analysis import Cause, analyze_image

A = (0, 0, 20, 20)
B = (50, 50, 70, 70)
DOG, CAT, UNKNOWN, BACKGROUND = range(4)
MARKUP_NAME = '<b x="1">cat'


@pytest.mark.parametrize(
    ("true_label", "boxes", "expected_causes", "expected_cells"),
    [
        ("dog", [("dog", A)], [], [(DOG, DOG)]),
        ("dog", [], [Cause.MISSED_KNOWN], [(DOG, BACKGROUND)]),
        ("cow", [], [Cause.MISSED_UNKNOWN], [(UNKNOWN, BACKGROUND)]),
        ("dog", [("cat", A)], [Cause.WRONG_CLASS], [(DOG, CAT)]),
        ("dog", [("animal", A)], [Cause.KNOWN_AS_UNKNOWN], [(DOG, UNKNOWN)]),
        ("cow", [("dog", A)], [Cause.UNKNOWN_AS_KNOWN], [(UNKNOWN, DOG)]),
        ("dog", [("dog", A), ("dog", A)], [Cause.DUPLICATE], [(DOG, DOG), (BACKGROUND, DOG)]),
        ("dog", [("dog", (0, 0, 20, 8))], [Cause.LOCALIZATION], [(BACKGROUND, DOG), (DOG, BACKGROUND)]),
        ("dog", [("dog", A), ("cat", B)], [Cause.BACKGROUND], [(DOG, DOG), (BACKGROUND, CAT)]),
    ],
)
def test_each_error_has_one_cause(true_label, boxes, expected_causes, expected_cells):
    detections = [Detection(box, 0.9, label, label != "animal") for label, box in boxes]
    analysis = analyze_image(make_sample((true_label, A)), detections, ["dog", "cat"], {})
    assert [error.cause for error in analysis.errors] == expected_causes
    assert analysis.confusion == dict.fromkeys(expected_cells, 1)


def test_crowd_and_its_detection_are_no_errors():
    sample = make_sample(("dog", A), crowd=[0])
    analysis = analyze_image(sample, [Detection(A, 0.9, "dog", True)], ["dog"], {})
    assert not (analysis.errors or analysis.confusion)


@pytest.fixture
def run_evaluation(tmp_path):
    """Return a function that scores two images, of which only the first has a file."""
    objects = [(1, 1, [0, 0, 20, 20]), (1, 2, [50, 50, 20, 20]), (1, 3, [0, 50, 20, 20]), (2, 1, A)]
    coco = {
        "images": [{"id": n, "file_name": f"{n}.jpg", "width": 100, "height": 100} for n in (1, 2)],
        "annotations": [{"image_id": n, "category_id": id_, "bbox": bbox} for n, id_, bbox in objects],
        "categories": [{"id": id_, "name": name} for id_, name in enumerate(["dog", MARKUP_NAME, "cow"], 1)],
    }
    rows = [(A, 0.9, "dog"), (B, 0.1, MARKUP_NAME), ((0, 50, 20, 70), 0.8, "animal"), (B, 0.7, "animal")]
    detections = [{"box": b, "score": s, "label": name, "known": name != "animal"} for b, s, name in rows]
    record = {"image": "1.jpg", "detections": detections}
    write_files(tmp_path, {"truth.json": coco, "1.jpg": (100, 100), "p.jsonl": record})
    options = {"predictions": tmp_path / "p.jsonl", "classes": ["dog", MARKUP_NAME], "threshold": 0.5}
    return lambda **extra: evaluate(tmp_path / "truth.json", **options, **extra)


def test_displayed_metrics_count_only_boxes_above_the_threshold(run_evaluation):
    result = run_evaluation().to_dict()
    expected = {"precision": 100, "recall": 100 / 3, "unknown_precision": 50, "unknown_recall": 100}
    assert result["displayed"] == pytest.approx(expected)
    assert (result["per_class"][1]["recall"], result["displayed_per_class"][1]["recall"]) == (100, 0)
    assert result["min_score"] == 0.1


def test_page_is_self_contained_and_escapes_class_names(run_evaluation, tmp_path):
    run_evaluation(report=tmp_path / "report")
    (path,) = (tmp_path / "report").iterdir()
    page = path.read_text(encoding="utf-8")
    assert re.findall(r'(?:href|src)="([^,"]*)', page) == ["data:image/jpeg;base64"]
    assert MARKUP_NAME not in page
    for text in ("&lt;b x=&quot;1&quot;&gt;cat", "<th>(unknown)", "<th>(background)", "cannot be read"):
        assert text in page


def test_page_is_replaced_only_with_overwrite(run_evaluation, tmp_path):
    write_files(tmp_path, {"report/index.html": "mine"})
    with pytest.raises(KindofError, match="--overwrite"):
        run_evaluation(report=tmp_path / "report")
    with pytest.raises(KindofError, match="specify a directory"):
        run_evaluation(report=tmp_path / "p.jsonl", overwrite=True)
    run_evaluation(report=tmp_path / "report", overwrite=True)
    assert "Confusion matrix" in (tmp_path / "report/index.html").read_text(encoding="utf-8")
