import json

import pytest
from support.samples import write_files

from kindof import KindofError, evaluate

A = (0, 0, 20, 20)
B = (25, 0, 45, 20)


def make_record(image="a.jpg", label="dog", box=A, **fields):
    return json.dumps(
        {"image": image, "detections": [{"box": box, "score": 1, "label": label, "known": True}], **fields}
    )


def evaluate_lines(tmp_path, text, classes="dog"):
    coco = {
        "images": [{"id": n, "file_name": f"{n}.jpg", "width": 100, "height": 100} for n in "ab"],
        "annotations": [{"image_id": n, "category_id": 5, "bbox": A} for n in "ab"],
        "categories": [{"id": 5, "name": "dog"}],
    }
    write_files(tmp_path, {"truth.json": coco, "p.jsonl": text})
    return evaluate(tmp_path / "truth.json", predictions=tmp_path / "p.jsonl", classes=classes)


@pytest.mark.parametrize("image", ["a.jpg", "a", "C:\\photos\\a.jpg", "/elsewhere/a.jpg"])
def test_predictions_file_needs_no_image_files_and_may_omit_images(tmp_path, caplog, image):
    report = evaluate_lines(tmp_path, f"\ufeff{make_record(image)}\r\n\r\n")
    assert report.to_dict()["per_class"] == [
        {"name": "dog", "known": True, "objects": 2, "recall": 50, "ap": 50, "id": 5}
    ]
    assert "no line" in caplog.text


@pytest.mark.parametrize(
    ("text", "classes", "expected_message"),
    [
        (make_record(label="dgo"), "dog", "no class 'dgo'.*nearest are: dog"),
        (make_record(), "dog,dgo", "no class 'dgo'"),
        (make_record(), None, "needs --classes"),
        (make_record("z.jpg"), "dog", "no image of"),
        (make_record(box=[50, 50, 20, 20]), "dog", "line 1: detections.0: a box is left, top"),
        (make_record(width=50, height=50), "dog", "given as 50 x 50"),
        (f"{make_record()}\n{make_record(box=B)}", "dog", "two different lines"),
        (f"{make_record()}\n{make_record()[:-4]}", "dog", "line 2"),
        (f"[{make_record()}]", "dog", "JSON Lines"),
        ("", "dog", "is empty"),
        (make_record(box=[0, 0, 0.2, 0.2]), "dog", "look like fractions"),
        (make_record().encode("utf-16"), "dog", "save it as UTF-8"),
    ],
    ids=range(12),
)
def test_invalid_predictions_raise_a_specific_error(tmp_path, text, classes, expected_message):
    with pytest.raises(KindofError, match=expected_message):
        evaluate_lines(tmp_path, text, classes)


def test_record_matches_a_file_name_with_decomposed_accents(tmp_path):
    files = {"classes.txt": "dog", "e\u0301.jpg": (100, 100), "e\u0301.txt": "0 0.1 0.1 0.2 0.2"}
    write_files(tmp_path, files | {"p.jsonl": make_record("\xe9.jpg")})
    assert evaluate(tmp_path, predictions=tmp_path / "p.jsonl", classes="dog").metrics.map == 100


def test_other_splits_are_ignored_and_baseline_labels_are_checked(tmp_path):
    coco = {
        "images": [{"id": 1, "file_name": "a.jpg", "width": 100, "height": 100}],
        "annotations": [{"image_id": 1, "category_id": 5, "bbox": A}],
        "categories": [{"id": 5, "name": "dog"}],
    }
    lines = f"{make_record('train/a.jpg')}\n{make_record('test/a.jpg', box=B)}"
    write_files(tmp_path, {"test/truth.json": coco, "p.jsonl": lines, "typo.jsonl": make_record(label="dgo")})
    options = {"predictions": tmp_path / "p.jsonl", "classes": "dog"}
    assert evaluate(tmp_path, **options).metrics.map == 0
    with pytest.raises(KindofError, match="no class 'dgo'"):
        evaluate(tmp_path, against=tmp_path / "typo.jsonl", **options)
