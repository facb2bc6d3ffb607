import json

import pytest

from kindof import evaluate


@pytest.mark.parametrize("name", ["coco", "voc"])
def test_the_published_protocol_reproduces_probs_evaluator(real_data_directory, name):
    classes = json.loads((real_data_directory / "coco/tasks.json").read_text())["m-owodb"][0]
    predictions = real_data_directory / f"reference/{name}_test_predictions.jsonl"
    result = evaluate(
        real_data_directory / name, predictions=predictions, classes=classes, protocol="published"
    ).to_dict()
    for key, value in json.loads((real_data_directory / "reference/expected.json").read_text())[name].items():
        assert result[key] == pytest.approx(value, abs=0.001 if key == "wilderness_impact" else 0.1), key
