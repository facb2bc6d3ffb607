"""Prompts in `POST /predict`."""

from pathlib import Path

import pytest
from PIL import Image
from support.semantics import FixedDetector, make_unknown
from support.servers import encode_image, run_server

from kindof.server.model_registry import DetectorOptions

IMAGE = encode_image(Image.new("RGB", (200, 100)))
BOX = 0.1, 0.1, 0.4, 0.9


@pytest.fixture(scope="module")
def detector():
    query = make_unknown(BOX, penguin=1)
    detector = FixedDetector(query, example_queries=[query])
    detector.model_directory = Path("model")
    return detector


@pytest.fixture(scope="module")
def client(detector):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(DetectorOptions, "load_detector", lambda *_: detector)
        with run_server("model", megapixels=1) as client:
            patch.undo()
            yield client


def post_prompts(client, fields, examples=()):
    files = [("image", IMAGE), *(("example", content) for content in examples)]
    return client.post("/predict", data=fields, files=files)


@pytest.mark.parametrize(
    ("fields", "examples", "options", "expected_label"),
    [
        ({"text": ["apple, zebra", "penguin"]}, [], {"text": ["apple", "zebra", "penguin"]}, "penguin"),
        (
            {"example_name": "mascot", "example_box": "20,10,80,90"},
            [IMAGE],
            {"examples": {"mascot": [(IMAGE, (20, 10, 80, 90))]}},
            "mascot",
        ),
    ],
)
def test_prompted_predictions_equal_those_of_detector(
    client, detector, fields, examples, options, expected_label
):
    response = post_prompts(client, fields, examples)
    [detection] = response.json()["detections"]
    assert (detection["label"], detection["prompted"]) == (expected_label, True)
    assert [detection] == detector.predict(IMAGE, **options).to_dict()["detections"]
    assert response.headers["kindof-model"] == client.get("/model").json()["id"]
    assert not post_prompts(client, {"text": ""}).json()["detections"][0]["known"]


@pytest.mark.parametrize(
    ("fields", "examples", "status", "message"),
    [
        ({}, [IMAGE], 400, "needs one 'example_name'"),
        ({"example": "a.jpg", "example_name": "a"}, [], 400, "'example' must be a file"),
        ({"example_name": "a", "example_box": "1,2,3"}, [IMAGE], 400, "must be four numbers"),
        ({"example_name": "a", "example_box": "1,2,nan,4"}, [IMAGE], 400, "box"),
        ({"example_name": "a"}, [b"text"], 415, "not an image"),
        ({"example_name": "a"}, [encode_image(Image.new("1", (1001, 1000)))], 413, "1 megapixels"),
        ({"example_name": ["a"] * 17}, [IMAGE] * 17, 400, "at most 16 examples"),
    ],
    ids=["no name", "no file", "short box", "nan box", "no image", "pixels", "count"],
)
def test_invalid_prompt_is_rejected(client, fields, examples, status, message):
    response = post_prompts(client, fields, examples)
    assert response.status_code == status
    assert message in response.json()["detail"]
