import numpy as np
import pytest
from faster_coco_eval import COCO, COCOeval_faster
from hypothesis import given, strategies as st
from support.samples import make_sample

from kindof import Detection
from kindof.evaluation import compute_metrics, match_detections
from kindof.evaluation.metrics import compute_average_precision
from kindof.taxonomy import load_shipped_taxonomy

A, B, C, D = ((x, 0, x + 20, 20) for x in (0, 25, 50, 75))  # disjoint boxes
BACKGROUND_BOX = (0, 50, 20, 70)


def make_known(label, box, score=0.5):
    return Detection(box, score, label, True)


def make_unknown(label, box, score=0.5):
    return Detection(box, score, label, False)


def score_image(sample, detections, protocol="standard", classes=("dog",), **options):
    return compute_metrics(
        match_detections([sample], [detections], classes, protocol),
        classes,
        protocol,
        load_shipped_taxonomy(),
        **options,
    )


def test_average_precision_matches_a_worked_example():
    hits = np.array([True, False, False, True, True])  # precisions 1, 2/4 and 3/5, of 4 objects
    assert compute_average_precision(hits, 4) == pytest.approx(100 * (1 + 0.6 + 0.6) / 4)
    assert compute_average_precision(hits, 4, eleven_point=True) == pytest.approx(
        100 * (3 * 1 + 5 * 0.6) / 11
    )
    assert (
        compute_average_precision(hits[:0], 4)
        == compute_average_precision(hits[:0], 4, eleven_point=True)
        == 0
    )


def test_duplicate_detection_is_a_false_positive():
    detections = [make_known("dog", A, 0.9), make_known("Dog", A, 0.8), make_known("dog", B, 0.7)]
    assert score_image(make_sample(("dog", A), ("dog", B)), detections).map == pytest.approx(
        100 * (1 + 2 / 3) / 2
    )


def test_iou_must_be_above_one_half():
    assert score_image(make_sample(("dog", A)), [make_known("dog", (0, 0, 10, 20))]).map == 0
    assert score_image(make_sample(("dog", A)), [make_known("dog", (0, 0, 10.1, 20))]).map == 100


@pytest.mark.parametrize(("protocol", "crowd_ap"), [("standard", 100), ("published", 100 * 2 / 3)])
def test_crowds_are_ignored_only_by_the_standard_protocol(protocol, crowd_ap):
    sample = make_sample(("dog", A), ("dog", B), ("dog", C), ("dog", D), crowd=[1, 2], difficult=[3])
    detections = [make_known("dog", D, 0.9), make_known("dog", B, 0.8), make_known("dog", A, 0.7)]
    assert score_image(sample, detections, protocol).map_all_point == pytest.approx(crowd_ap)


@pytest.mark.parametrize(("protocol", "objects", "recall"), [("standard", 1, 100), ("published", 2, 50)])
def test_repeated_image_counts_twice_only_in_the_published_protocol(protocol, objects, recall):
    result = score_image(make_sample(("zebra", A), listed=2), [make_unknown("object", A)], protocol)
    assert (result.unknown_objects, result.unknown_recall) == (objects, recall)


def test_unknown_metrics_match_a_worked_example():
    sample = make_sample(("zebra", A), ("truck", B), ("cup", C), ("kite", D))
    detections = [
        make_unknown("animal", A, 0.9),
        make_unknown("vehicle", B, 0.8),
        *[make_unknown("animal", BACKGROUND_BOX, 0.7)] * 8,
    ]
    result = score_image(sample, [*detections, make_unknown("object", C, 0.1)])
    assert (result.unknown_recall, result.unknown_recall_at_10) == (75, 50)
    assert result.unknown_ap == pytest.approx(100 * (1 + 1 + 3 / 11) / 4)
    assert result.hierarchy_accuracy == pytest.approx(100 / 3)  # a truck's direct parent is land vehicle
    assert result.name_precision == 100
    assert {row.name: row.recall for row in result.per_class if not row.known} == {
        **dict.fromkeys(["zebra", "truck", "cup"], 100),
        "kite": 0,
    }


def test_hierarchy_accuracy_counts_unknowns_outside_the_taxonomy_as_wrong():
    sample = make_sample(("zebra", A), ("okapi", B), ("tapir", C), ("gnu", D))
    result = score_image(sample, [make_unknown("animal", box) for box in (A, B, C)])
    assert (result.hierarchy_accuracy, result.unknowns_outside_taxonomy) == (pytest.approx(100 / 3), 2)
    assert result.name_precision == 100


def test_open_set_errors_match_a_worked_example():
    detections = [
        make_known("dog", B, 0.9),
        make_known("dog", B, 0.8),
        make_known("dog", A, 0.7),
        make_known("dog", C, 0.1),
    ]
    result = score_image(make_sample(("dog", A), ("bear", B), ("bear", C)), detections)
    assert (result.a_ose, result.a_ose_per_100, result.a_ose_objects) == (3, 150, 1)
    assert result.wilderness_impact == pytest.approx(2 / 3)


def test_map_is_split_into_previous_and_current_classes():
    result = score_image(
        make_sample(("dog", A), ("cat", B)),
        [make_known("dog", A)],
        classes=["dog", "cat", "cow"],
        previous_classes=["dog"],
    )
    assert (result.map_previous, result.map_current, result.map) == (100, 0, 50)
    assert result.unknown_recall is result.a_ose is None


def test_map_is_split_into_head_and_tail_classes():
    sample = make_sample(("dog", A), ("dog", B), ("cat", C))
    classes = ["dog", "cat"]
    by_objects = score_image(sample, [make_known("dog", A)], classes=classes)
    by_training = score_image(
        sample, [make_known("dog", A)], classes=classes, training_box_counts={"dog": 1, "cat": 9}
    )
    assert [(m.map_head, m.map_tail) for m in (by_objects, by_training)] == [(50, 0), (0, 50)]


@given(st.integers(0, 10**6))
def test_ap_agrees_with_cocos_evaluator(seed):
    """Both matchers agree on disjoint objects, and a fine recall grid makes COCO's AP the all-point AP."""
    rng = np.random.default_rng(seed)
    samples = [make_sample(*[("dog", box) for box in (A, B, C)[: rng.integers(1, 4)]]) for _ in range(4)]
    jittered = np.array([A, B, C, D])[rng.integers(4, size=(4, 6))] + rng.uniform(-6, 6, (4, 6, 4))
    detections = [
        [make_known("dog", tuple(box), rng.random()) for box in boxes.tolist()] for boxes in jittered
    ]

    def make_coco_record(image, box, **fields):
        return {
            "image_id": image,
            "category_id": 1,
            "bbox": [*box[:2], box[2] - box[0], box[3] - box[1]],
            **fields,
        }

    rows = [
        make_coco_record(i, box, area=400, iscrowd=0)
        for i, sample in enumerate(samples)
        for box in sample.boxes.tolist()
    ]
    annotations = [{"id": id_, **annotation} for id_, annotation in enumerate(rows, 1)]
    coco = COCO(
        {"images": [{"id": i} for i in range(4)], "annotations": annotations, "categories": [{"id": 1}]}
    )
    results = coco.loadRes(
        [make_coco_record(i, d.box, score=d.score) for i, image in enumerate(detections) for d in image]
    )
    reference = COCOeval_faster(coco, results, "bbox", print_function=lambda *_: None)
    reference.params.iouThrs, reference.params.recThrs = np.array([0.5]), np.linspace(0, 1, 2001)
    reference.evaluate()
    reference.accumulate()
    expected = 100 * reference.eval["precision"][0, :, 0, 0, -1].mean()
    assert compute_metrics(match_detections(samples, detections, ["dog"]), ["dog"]).map == pytest.approx(
        expected, abs=0.1
    )
