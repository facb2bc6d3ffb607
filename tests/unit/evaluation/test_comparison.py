import pytest
from support.samples import make_sample

from kindof import Detection
from kindof.evaluation.comparison import RunDetections, align_run

SAMPLE = make_sample()


def make_detections(known_scores, unknown_scores=()):
    pairs = [(score, True) for score in known_scores] + [(score, False) for score in unknown_scores]
    pairs.sort(reverse=True)
    return {SAMPLE: [Detection((0, 0, 9, 9), score, "dog", is_known) for score, is_known in pairs]}


def make_file_run(detections):
    return RunDetections(detections, detections)


MODEL_RUN = RunDetections(
    ranked=make_detections([0.9, 0.4, 0.2, 0.0005], [0.6, 0.3, 0.1]),
    displayed=make_detections([0.9], [0.6, 0.35]),
    max_count=100,
)


@pytest.mark.parametrize(
    "detections",
    [MODEL_RUN.ranked, MODEL_RUN.displayed, make_detections([0.9, 0.4], [0.6, 0.3]), make_detections([0.9])],
    ids=["threshold 0", "default threshold", "threshold 0.25", "threshold 0.8"],
)
def test_model_equals_its_own_file_at_any_threshold(detections):
    file_run = make_file_run(detections)
    assert align_run(MODEL_RUN, file_run) == align_run(file_run, MODEL_RUN) == detections


def test_run_with_lower_scores_keeps_as_many_boxes_as_the_file():
    run = make_file_run(make_detections([0.3, 0.2, 0.1]))
    assert align_run(run, make_file_run(make_detections([1, 1]))) == make_detections([0.3, 0.2])


def test_additional_boxes_above_the_threshold_are_kept():
    run = make_file_run(make_detections([0.9, 0.8, 0.7]))
    assert align_run(run, make_file_run(make_detections([0.5]))) == run.ranked


def test_file_keeps_as_many_boxes_per_image_as_a_model():
    assert len(align_run(make_file_run(make_detections([0.5] * 300)), MODEL_RUN)[SAMPLE]) == 100
