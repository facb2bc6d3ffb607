import json
from dataclasses import replace

import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from support.samples import make_sample, write_files

from kindof import Detection, evaluate
from kindof.evaluation.coco_ap import compute_coco_ap

METRIC_NAMES = "ap", "ap50", "ap75", "ap_small", "ap_medium", "ap_large"
CLASSES = "cat", "dog", "cow"
A = (0, 0, 20, 20)
B = (50, 50, 70, 70)


def test_metrics_equal_pycocotools_with_crowds_mask_areas_and_tied_scores(tmp_path):
    rng = np.random.default_rng(0)
    images, annotations, results, lines = [], [], [], []
    for image_id in rng.permutation(20).tolist():
        images.append({"id": image_id, "file_name": f"{image_id}.jpg", "width": 500, "height": 500})
        detections = []
        for bbox in rng.uniform([20, 20, 12, 12], [200, 200, 200, 200], (6, 4)):
            record = {"image_id": image_id, "category_id": int(rng.integers(3)), "bbox": bbox.tolist()}
            area = bbox[2] * bbox[3] * rng.uniform(0.2, 1)
            flags = {"id": len(annotations) + 1, "area": area, "iscrowd": int(rng.random() < 0.1)}
            annotations.append(record | flags)
            for x, y, width, height in (bbox + rng.uniform(-10, 10, (2, 4))).tolist():
                score = round(rng.random(), 1)
                results.append(record | {"bbox": [x, y, width, height], "score": score})
                detection = {"box": [x, y, x + width, y + height], "score": score, "known": True}
                detections.append(detection | {"label": CLASSES[record["category_id"]]})
        lines.append(json.dumps({"image": f"{image_id}.jpg", "detections": detections}))
    categories = [{"id": index, "name": name} for index, name in enumerate(CLASSES)]
    content = {"images": images, "annotations": annotations, "categories": categories}
    write_files(tmp_path, {"truth.json": content, "p.jsonl": "\n".join(lines)})
    truth = COCO(tmp_path / "truth.json")
    evaluator = COCOeval(truth, truth.loadRes(results), "bbox")
    evaluator.evaluate()
    evaluator.accumulate()
    evaluator.summarize()
    actual = evaluate(tmp_path / "truth.json", predictions=tmp_path / "p.jsonl", classes=CLASSES).to_dict()
    assert [actual[name] for name in METRIC_NAMES] == pytest.approx(100 * evaluator.stats[:6])


def test_difficult_objects_are_ignored_and_empty_size_ranges_are_omitted():
    sample = make_sample(("dog", A), ("dog", B), difficult=[1])
    detections = [Detection(B, 0.9, "dog", True), Detection(A, 0.5, "dog", True)]
    expected = dict.fromkeys(METRIC_NAMES[:4], 100)
    assert compute_coco_ap([sample], [detections], {"dog": 0}) == pytest.approx(expected)


def test_class_without_detections_scores_zero():
    assert compute_coco_ap([make_sample(("dog", A))], [[]], {"dog": 0})["ap"] == 0


@pytest.mark.parametrize(("exhaustive_classes", "expected_ap"), [({"dog"}, 50), (set(), 100)])
def test_false_positive_counts_only_where_its_class_is_exhaustive(exhaustive_classes, expected_ap):
    sample = replace(make_sample(("dog", A)), exhaustive_classes=frozenset(exhaustive_classes))
    detections = [Detection(B, 0.9, "dog", True), Detection(A, 0.5, "dog", True)]
    assert compute_coco_ap([sample], [detections], {"dog": 0})["ap"] == pytest.approx(expected_ap)
