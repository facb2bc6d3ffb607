"""Predictions and training results match those that version 0.1.0 stored in `tests/stored`."""

import pytest
from support.reference_outputs import load_reference, run_stored_model, run_training


@pytest.fixture(scope="module")
def training_outputs(tmp_path_factory):
    return run_training(tmp_path_factory.mktemp("reference"))


def assert_contains(rows, expected, box_tolerance, score_tolerance):
    """Assert that `rows` has the detection `expected`. Order is ignored, since close scores can swap."""
    *labels, score, box = expected
    assert [*labels, pytest.approx(score, abs=score_tolerance), pytest.approx(box, abs=box_tolerance)] in rows


def test_format_1_model_predicts_reference_detections():
    outputs = run_stored_model()
    for case, expected_rows in load_reference("voc").items():
        if case.endswith("default threshold"):
            assert len(outputs[case]) == len(expected_rows), case
        for expected in expected_rows:
            assert_contains(outputs[case], expected, box_tolerance=0.2, score_tolerance=1e-3)


@pytest.mark.parametrize("command", ["train", "learn"])
def test_tiny_run_reproduces_reference_model(command, training_outputs):
    """Training amplifies rounding: other CPU kernels move a box by 3 pixels and a score by 0.06."""
    actual = training_outputs[command]
    expected = load_reference("training")[command]
    for key in ("classes", "class_ids", "groups", "lessons", "calibrated"):
        assert actual[key] == expected[key]
    for key, threshold in expected["thresholds"].items():
        assert actual["thresholds"][key] == pytest.approx(threshold, abs=0.15)
    for rows, expected_rows in zip(actual["detections"], expected["detections"], strict=True):
        for label, is_known, path, score, box in expected_rows:
            if score > 0.5:
                assert_contains(rows, [label, is_known, path, score, box], 6, 0.12)
            elif score > 0.1:  # near the threshold between a class and its group, so compare only the group
                assert_contains([[row[2][:1], *row[3:]] for row in rows], [path[:1], score, box], 6, 0.12)
