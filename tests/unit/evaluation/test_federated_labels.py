import json
from copy import deepcopy
from dataclasses import replace

import numpy as np
import pytest
from faster_coco_eval import COCO, COCOeval_faster
from support.lvis import (
    BOX_A,
    BOX_B,
    BOX_C,
    CLASS_IDS,
    SYNSETS,
    make_lvis_json,
)
from support.samples import make_sample, write_files

import kindof
from kindof import Detection
from kindof.evaluation import compute_metrics, match_detections


@pytest.mark.parametrize("protocol", ["standard", "published"])
@pytest.mark.parametrize(
    ("objects", "exhaustive_classes", "ap", "a_ose"),
    [
        ([], set(), 100, 0),  # not annotated
        ([], {"dog"}, 100 / 3, 1),  # verified absent
        ([("dog", BOX_A)], {"dog"}, 75 + 25 / 3, 1),  # exhaustive: true, false and true positive
        ([("dog", BOX_A)], set(), 100, 0),  # not exhaustive: the true positive still counts
    ],
)
def test_unmatched_detection_is_false_positive_only_for_exhaustive_classes(
    objects, exhaustive_classes, ap, a_ose, protocol
):
    samples = [
        replace(make_sample(*objects, ("kite", BOX_B)), exhaustive_classes=frozenset(exhaustive_classes)),
        make_sample(("dog", BOX_A)),
    ]
    detections = [
        [Detection(BOX_A, 0.9, "dog", True), Detection(BOX_B, 0.8, "dog", True)],
        [Detection(BOX_A, 0.7, "dog", True)],
    ]
    metrics = compute_metrics(match_detections(samples, detections, ["dog"], protocol), ["dog"], protocol)
    assert (metrics.map_all_point, metrics.a_ose) == (pytest.approx(ap), a_ose)


def test_average_precision_matches_the_lvis_evaluator(tmp_path):
    generator = np.random.default_rng(0)
    names = list(SYNSETS)
    images, boxes = [], []
    for image_id in range(1, 61):
        order = generator.permutation(names).tolist()
        objects = [
            (order[generator.integers(2)], box) for box in (BOX_A, (6, 0, 26, 20), BOX_C)
        ]  # two overlap
        images.append(("val2017", image_id, objects, order[2:4], [objects[0][0]] * (image_id % 2)))
        for name, (x, y, *_) in 3 * objects:
            label = name if generator.random() < 0.6 else str(generator.choice(names))
            boxes.append((image_id, label, x + generator.uniform(0, 10), y, generator.random()))
    content = make_lvis_json(*images)
    lines = [
        {
            "image": f"{image_id:012}.jpg",
            "detections": [
                {"box": [x, y, x + 20, y + 20], "score": value, "label": label, "known": True}
                for image, label, x, y, value in boxes
                if image == image_id
            ],
        }
        for _, image_id, *_ in images
    ]
    write_files(tmp_path, {"val.json": content, "predictions.jsonl": "\n".join(map(json.dumps, lines))})
    actual = kindof.evaluate(tmp_path / "val.json", predictions=tmp_path / "predictions.jsonl", classes=names)

    content["annotations"] = [a | {"id": n, "area": 400} for n, a in enumerate(content["annotations"], 1)]
    content["categories"] = [category | {"frequency": "f"} for category in content["categories"]]
    results = [
        {"image_id": image, "category_id": CLASS_IDS[label], "bbox": [x, y, 20, 20], "score": value}
        for image, label, x, y, value in boxes
    ]

    def compute_reference_ap(lvis_style):
        truth = COCO(deepcopy(content))
        evaluator = COCOeval_faster(truth, truth.loadRes(deepcopy(results)), "bbox", lvis_style=lvis_style)
        evaluator.params.iouThrs = np.array([0.5])
        evaluator.params.recThrs = (np.arange(20_000) + 0.5) / 20_000  # approximates all-point AP
        evaluator.evaluate()
        evaluator.accumulate()
        return 100 * evaluator.eval["precision"][0, :, :, 0, -1].mean(axis=0)

    assert [row.ap for row in actual.metrics.per_class] == pytest.approx(compute_reference_ap(True), abs=0.01)
    assert actual.metrics.map > compute_reference_ap(False).mean() + 5


def test_coco_classes_are_matched_to_lvis_names(tmp_path):
    image = ("val2017", 1, [("necktie", BOX_A), ("wagon", BOX_B), ("pigeon", BOX_C)], [], [])
    rows = [
        ("tie", True, BOX_C, 0.9),
        ("tie", True, BOX_A, 0.8),
        ("dog", True, BOX_B, 0.8),
        ("object", False, BOX_B, 0.7),
    ]
    rows += 99 * [("object", False, BOX_A, 0.6)] + [("object", False, BOX_C, 0.5)]
    detections = [dict(zip(("label", "known", "box", "score"), row, strict=True)) for row in rows]
    write_files(
        tmp_path,
        {
            "val.json": make_lvis_json(image),
            "p.jsonl": {"image": "000000000001.jpg", "detections": detections},
        },
    )
    result = kindof.evaluate(
        tmp_path / "val.json", predictions=tmp_path / "p.jsonl", classes="tie,dog"
    ).to_dict()
    assert result["read_as"] == {"necktie": "tie"}
    assert result["per_class"][0] == {
        "name": "tie",
        "known": True,
        "objects": 1,
        "recall": 100,
        "ap": 50,
        "id": 2,
    }
    assert result["unknown_objects"] == 2
    assert (result["unknown_recall"], result["unknown_recall_at_100"]) == (100, 50)
