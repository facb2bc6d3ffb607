"""Detections as COCO results, as YOLO labels, and in a notebook."""

import io
import json
from dataclasses import replace

import numpy as np
import pytest
from faster_coco_eval import COCO, COCOeval_faster
from PIL import Image
from support.samples import write_files

from kindof import Detection, Detections, KindofError
from kindof.data import DataSource

DETECTIONS = Detections(
    None,
    200,
    100,
    (
        Detection((20, 10, 80, 90), 0.9, "car", True),
        Detection((120.25, 20, 180, 80.5), 0.8, "animal", False),
        Detection((90, 0, 110, 100), 0.5, "dining table", True),
    ),
    Image.new("RGB", (200, 100), "white"),
    {"dining table": 67, "car": 3},
)


@pytest.mark.parametrize(("unknown_id", "result_count", "expected_ap"), [(None, 2, 2 / 3), (0, 3, 1)])
def test_coco_evaluator_loads_and_scores_results(tmp_path, unknown_id, result_count, expected_ap):
    objects = {3: [20, 10, 60, 80], 0: [120.25, 20, 59.75, 60.5], 67: [90, 0, 20, 100]}
    ground_truth = {
        "images": [{"id": 7, "width": 200, "height": 100}],
        "categories": [{"id": id_, "name": str(id_)} for id_ in objects],
        "annotations": [
            {"id": id_ + 1, "image_id": 7, "category_id": id_, "bbox": box, "area": 99, "iscrowd": 0}
            for id_, box in objects.items()
        ],
    }
    (tmp_path / "results.json").write_text(json.dumps(DETECTIONS.to_coco(7, unknown_id=unknown_id)))
    coco = COCO(ground_truth)
    loaded = coco.loadRes(str(tmp_path / "results.json"))
    assert [row["bbox"] == objects[row["category_id"]] for row in loaded.anns.values()] == [
        True
    ] * result_count
    evaluation = COCOeval_faster(coco, loaded, "bbox")
    evaluation.run()
    assert evaluation.stats[0] == pytest.approx(expected_ap)


def test_yolo_labels_have_normalized_centers_and_sizes():
    assert (
        DETECTIONS.to_yolo()
        == "1 0.250000 0.500000 0.300000 0.800000\n0 0.500000 0.500000 0.100000 1.000000\n"
    )
    assert replace(DETECTIONS, detections=()).to_yolo() == ""


@pytest.mark.parametrize("scores", [False, True])
def test_yolo_labels_round_trip_through_the_reader(tmp_path, scores):
    names = ["unknown", "Car", "dog", "diningtable"]
    labels = DETECTIONS.to_yolo(classes=names, unknown_id=0, scores=scores)
    assert labels.splitlines()[0].endswith(" 0.900000") == scores
    files = {
        "data.yaml": f"train: images\nnames: {names}",
        "images/a.png": (200, 100),
        "labels/a.txt": labels,
    }
    (sample,) = DataSource(write_files(tmp_path, files)).read_split("train").samples
    assert sample.labels == ("Car", "unknown", "diningtable")
    np.testing.assert_allclose(sample.boxes, [detection.box for detection in DETECTIONS], atol=1e-3)


def test_conversion_errors_name_the_missing_value():
    with pytest.raises(KindofError, match="no id for car, dining table; pass class_ids="):
        replace(DETECTIONS, class_ids={}).to_coco(1)
    with pytest.raises(KindofError, match="no id for dining table; pass classes="):
        DETECTIONS.to_yolo(classes=["car"])
    with pytest.raises(KindofError, match="need the image's size"):
        replace(DETECTIONS, width=0).to_yolo()


def test_notebook_repr_is_annotated_image_or_falls_back_to_text():
    assert np.array_equal(Image.open(io.BytesIO(DETECTIONS._repr_png_())), DETECTIONS.draw())
    large = replace(DETECTIONS, source=Image.new("RGB", (2048, 200)))
    assert Image.open(io.BytesIO(large._repr_png_())).size == (1024, 100)
    assert replace(DETECTIONS, source=None, image="missing.jpg")._repr_png_() is None
