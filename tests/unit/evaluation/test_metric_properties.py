import numpy as np
from hypothesis import given, strategies as st
from support.samples import make_sample

from kindof import Detection
from kindof.evaluation import compute_metrics, match_detections

CLASSES = ["dog", "cat"]
SEEDS = st.integers(0, 10**6)


def make_random_images(seed):
    """Return four samples with disjoint objects, and nearby detections with distinct scores."""
    rng = np.random.default_rng(seed)
    boxes = np.array([[x, 0, x + 20, 20] for x in (0, 25, 50)])
    scores = iter(rng.permutation(99) / 100 + 0.01)
    samples = [make_sample(*zip(rng.choice([*CLASSES, "zebra"], 3), boxes, strict=True)) for _ in range(4)]
    jittered_boxes = boxes[rng.integers(3, size=(4, 6))] + rng.uniform(-5, 5, (4, 6, 4))
    detections = [
        [Detection(tuple(box), next(scores), rng.choice(CLASSES), rng.random() < 0.7) for box in image]
        for image in jittered_boxes
    ]
    return samples, detections


def evaluate_detections(samples, detections, protocol="standard"):
    return compute_metrics(match_detections(samples, detections, CLASSES, protocol), CLASSES, protocol)


@given(SEEDS, st.sampled_from(["standard", "published"]))
def test_metrics_depend_only_on_the_order_of_scores(seed, protocol):
    samples, detections = make_random_images(seed)
    rescaled = [
        [Detection(d.box, 3 * d.score + 1, d.label, d.known) for d in row[::-1]] for row in detections
    ]
    expected = evaluate_detections(samples, detections, protocol)
    assert evaluate_detections(samples[::-1], rescaled[::-1], protocol) == expected


@given(SEEDS)
def test_ground_truth_scores_100(seed):
    samples, _ = make_random_images(seed)
    detections = [
        [Detection(tuple(box), 1, name, name in CLASSES) for name, box in zip(s.labels, s.boxes, strict=True)]
        for s in samples
    ]
    metrics = evaluate_detections(samples, detections)
    assert {metrics.map, metrics.map_11_point, metrics.unknown_recall, metrics.unknown_ap} - {None} == {100}
    assert not metrics.a_ose


@given(SEEDS)
def test_ap_is_at_most_recall_and_only_a_high_scoring_false_positive_lowers_it(seed):
    samples, detections = make_random_images(seed)
    baseline = evaluate_detections(samples, detections)
    assert all(0 <= row.ap <= row.recall + 1e-9 for row in baseline.per_class if row.ap is not None)

    def evaluate_with_false_positive(score):
        extended = [[*image, Detection((0, 50, 9, 59), score, "dog", True)] for image in detections]
        return evaluate_detections(samples, extended).per_class[0]

    ranked_last = evaluate_with_false_positive(0)
    ranked_first = evaluate_with_false_positive(2)
    assert ranked_last == baseline.per_class[0]
    assert ranked_first.recall == ranked_last.recall
    assert not ranked_last.ap or ranked_first.ap < ranked_last.ap
