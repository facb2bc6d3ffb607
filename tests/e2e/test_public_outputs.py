"""The names that users depend on in results: attributes, JSON keys, tensors, files and HTTP routes.

Add to these lists freely, but removing or renaming an entry breaks users. `unit/test_public_names.py` has the
names that need no run.
"""

import csv
import json
import shutil
import subprocess
import sys
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial

import numpy as np
import pytest
import supervision
from safetensors import safe_open
from support import lvis, owodb
from support.paths import STRICT_MODEL
from support.recipes import make_tiny_recipe
from support.samples import make_shape_images, write_coco
from support.servers import TIMEOUT_SECONDS, encode_image, run_server, write_discovery_directory
from support.training import shorten_training
from support.videos import RedBoxDetector, write_walk_video
from support.waiting import wait_until

import kindof
from kindof.benchmarking.tasks import TASK_CLASSES
from kindof.config import ModelSpec
from kindof.discovery import Review
from kindof.model.files import find_namer

ONNX_SCRIPT = """
import json, sys
import kindof_onnx
kindof_onnx.Detector(".")  # disables telemetry before onnxruntime is imported below
import onnxruntime
options = {"providers": ["CPUExecutionProvider"], "sess_options": onnxruntime.SessionOptions()}
detections = kindof_onnx.Detector(".", **options).predict(sys.argv[1], threshold=0)
session = onnxruntime.InferenceSession("model.onnx", **options)
inputs, outputs = ([node.name for node in nodes] for nodes in (session.get_inputs(), session.get_outputs()))
print(json.dumps({"detection_count": len(detections), "inputs": inputs, "outputs": outputs}))
"""


def assert_has_keys(mapping, names):
    assert [name for name in names.split() if name not in mapping] == []


def assert_has_attributes(value, names):
    assert [name for name in names.split() if not hasattr(value, name)] == []


def assert_has_files(directory, patterns):
    assert [pattern for pattern in patterns.split() if not any(directory.glob(pattern))] == []


def read_json(path):
    return json.loads(path.read_text())


@pytest.fixture(scope="module", autouse=True)
def shorten_runs():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(kindof.Detector, "load", partial(kindof.Detector.load, compiled=False, device="cpu"))
        shorten_training(patch.setattr)
        yield


@pytest.fixture(scope="module")
def train_options(tiny_backbones):
    recipe = make_tiny_recipe("strict", tiny_backbones, refiner_epochs=1)
    return {"recipe": recipe.changed(incremental={"min_box_steps": 2}), "device": "cpu"}


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    return write_coco(tmp_path_factory.mktemp("data") / "train", make_shape_images(8, 0))


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory, data_directory, train_options):
    root = tmp_path_factory.mktemp("training")
    return kindof.train(data_directory, root / "model", show_mined=root / "mined", **train_options).folder


@pytest.fixture(scope="module")
def detector(model_directory):
    return kindof.Detector.load(model_directory)


def test_package_runs_as_a_module():
    result = subprocess.run(
        [sys.executable, "-m", "kindof", "recipe"], capture_output=True, text=True, check=True
    )
    assert "name: transformer" in result.stdout


def test_model_directory_has_its_files_keys_and_tensors(model_directory):
    assert_has_files(
        model_directory, "model.json model.safetensors memory.safetensors seen.safetensors logs/*"
    )
    assert_has_files(model_directory.parent, "mined/mined.jsonl")
    spec = read_json(model_directory / "model.json")
    assert_has_keys(spec, "format_version classes class_ids groups senses novelty dismisses backbone")
    assert_has_keys(
        spec, "preprocessing thresholds calibrated recipe origin data lessons exemplars validation"
    )
    assert_has_keys(spec["backbone"], "id revision width patch resnet")
    assert_has_keys(spec["preprocessing"], "size resize")
    assert_has_keys(spec["thresholds"], "known unknown leaf sure_leaf group")
    for name, tensor_names in {"memory": "levels floor step priors classes", "seen": "images"}.items():
        with safe_open(model_directory / f"{name}.safetensors", "numpy") as file:
            assert_has_keys(file.keys(), tensor_names)


def test_checkpoint_file_marks_an_unfinished_run(tmp_path):
    (tmp_path / "checkpoint.pt").touch()
    with pytest.raises(kindof.KindofError, match="--resume"):
        kindof.Detector.load(tmp_path)


def test_namer_file_in_the_model_directory_is_used(tmp_path):
    directory = shutil.copytree(STRICT_MODEL, tmp_path / "model")
    spec = ModelSpec.load(directory)
    shutil.copy(find_namer(directory, spec), directory / "namer.safetensors")
    assert find_namer(directory, spec) == directory / "namer.safetensors"


def test_detections_have_their_attributes_and_conversions(detector, data_directory):
    assert detector.classes == ["red", "blue"]
    assert detector.lanes >= 1
    external = supervision.Detections(np.array([[0.0, 0, 9, 9]]), data={"class_name": np.array(["red"])})
    detections = detector.predict(images=data_directory / "0.png", threshold=0, known=external)
    assert len(detections.given) == 1
    assert len(detections.added) + 1 == len(detections.known) + len(detections.unknown) == len(detections)
    assert_has_attributes(detections.added[0], "box score label known path profile")
    assert detections.draw().size == (160, 120)
    assert kindof.plot_profiles(detections.added).width > 0
    assert_has_keys(detections.to_supervision().data, "class_name known added")
    assert len(detections.to_coco(image_id=1, class_ids={"red": 1, "blue": 2}, unknown_id=3)) == len(
        detections
    )
    assert detections.to_yolo(classes=["red", "blue"], unknown_id=2, scores=True).count("\n") == len(
        detections
    )


def test_predictions_file_has_its_keys(detector, data_directory, tmp_path):
    results = []
    options = {"threshold": 0, "profiles": True, "each": results.append}
    kindof.predict(data_directory / "0.png", model=detector, out=tmp_path, **options)
    assert len(results) == 1
    assert_has_files(tmp_path, "*.profiles.png")
    record = read_json(tmp_path / "predictions.jsonl")
    assert_has_keys(record, "image width height detections settings")
    assert_has_keys(record["detections"][0], "box score label known path profile")


def test_video_frames_have_their_attributes_and_keys(tmp_path):
    frames = list(kindof.track(write_walk_video(tmp_path / "walk.mp4"), model=RedBoxDetector()))
    assert [event.event for frame in frames for event in frame.events] == ["appeared", "left"]
    frame = next(frame for frame in frames if frame.events)
    assert_has_attributes(frame, "frame time events source")
    record = replace(frame, utc=datetime.now(UTC)).to_dict()  # only a live source sets `utc`
    assert_has_keys(record, "frame time utc events")
    assert_has_keys(record["detections"][0], "track held")


def test_discovery_has_its_attributes_and_files(detector, data_directory, tmp_path):
    discovery = kindof.discover(data_directory, tmp_path, model=detector, threshold=0, min_size=2)
    assert_has_attributes(discovery, "groups rare atypical problems")
    group = discovery.groups[0]
    assert (group.name, group.kind) == ("group 1", "object")
    assert group.members[0].picture.path.parent == data_directory
    assert isinstance(group.members[0].detection, kindof.Detection)
    assert_has_files(tmp_path, "groups.json sheets/group-001.jpg images/* .passes/*")
    with (tmp_path / "objects.csv").open(encoding="utf-8-sig") as file:
        assert_has_keys(next(csv.reader(file)), "number group kind image left top right bottom score frames")


def test_outliers_have_their_sheets(shapes_model, data_directory, tmp_path):
    model = shutil.copytree(shapes_model, tmp_path / "model")
    spec = read_json(model / "model.json")
    spec["discovery"] |= {"atypical_min_exemplars": 1, "atypical_min_distance": 1e-6}
    (model / "model.json").write_text(json.dumps(spec))
    kindof.discover(data_directory, tmp_path / "out", model=model, threshold=0, min_size=10_000)
    assert_has_files(tmp_path, "out/sheets/rare.jpg out/sheets/atypical.jpg")


def test_review_decisions_are_learned_through_the_server(model_directory, tmp_path):
    directory = write_discovery_directory(tmp_path)
    review = Review(directory)
    review.name(1, "lime")
    review.merge(2, into=1)
    review.dismiss(3)
    review.tick([1], False)
    groups = read_json(directory / "groups.json")
    assert_has_keys(groups, "images annotations categories unticked")
    assert {category["name"] for category in groups["categories"]} == {"lime", "dismiss"}

    with run_server(model_directory, directory) as client:
        upload = {"image": encode_image(make_shape_images(1, 0)[0][0])}
        response = client.post("/predict", files=upload, params={"threshold": 0, "profiles": True})
        assert_has_keys(response.json()["detections"][0], "box score label known path profile")
        assert_has_keys(client.post("/predict", files={"image": b"x"}).json(), "detail")
        assert_has_keys(client.get("/health").json(), "status queued")
        for path in ("/model", "/docs", "/openapi.json", "/review", f"/review/{review.run_id}/groups/1"):
            assert client.get(path, follow_redirects=True).status_code == 200, path
        assert client.post("/preview", files=upload).is_success
        assert client.post("/sign-in").is_success
        # The model is barely trained, so any probe outscores its classes.
        assert client.post("/learn", params={"max_loss": 100}).is_success
        wait_until(lambda: client.get("/learn").json()["progress"]["state"] != "running", TIMEOUT_SECONDS)
    assert_has_files(directory, "models/lesson-1/lesson.json")
    spec = read_json(directory / "models/lesson-1/model.json")
    assert (spec["classes"][-1], spec["dismisses"], spec["lessons"]) == ("lime", True, 1)


def test_server_reads_kindof_token(tmp_path, monkeypatch):
    monkeypatch.setenv("KINDOF_TOKEN", "short")
    with pytest.raises(kindof.KindofError, match="--token must be"):
        kindof.serve(tmp_path, port=0)


def test_export_has_its_files_keys_and_tensors(model_directory, data_directory, tmp_path):
    image = data_directory / "0.png"
    directory = tmp_path / "export"
    kindof.export(model_directory, directory, check=image)
    assert_has_files(directory, "model.onnx example.py kindof_onnx/__init__.py")
    assert_has_keys(read_json(directory / "labels.json"), "rules nodes")
    output = subprocess.check_output([sys.executable, "-c", ONNX_SCRIPT, image], cwd=directory)
    result = json.loads(output)
    assert result["detection_count"] > 0
    assert result["inputs"] == ["pixels"]
    assert result["outputs"] == ["boxes", "nodes", "known", "unknown", "senses", "embeddings"]


def test_owodb_benchmark_has_its_files_and_keys(train_options, tmp_path, monkeypatch):
    monkeypatch.setitem(TASK_CLASSES, "s-owodb", owodb.TASKS)
    data = owodb.write_coco_splits(tmp_path / "data", train_count=12, test_count=6)
    kindof.benchmark("s-owodb", data, tmp_path / "out", tasks=[1], **train_options)
    assert_has_files(tmp_path / "out", "results.md results.png seed-0/task-1/model.json")
    results = read_json(tmp_path / "out/results.json")
    assert_has_keys(results, "results tasks")
    assert_has_keys(results["tasks"]["1"], "map_task_1")


def test_lvis_benchmark_has_its_keys(train_options, tmp_path):
    kindof.benchmark("lvis", lvis.write_lvis_layout(tmp_path), tmp_path / "out", depths=[3], **train_options)
    assert_has_keys(read_json(tmp_path / "out/results.json")["depths"]["3"], "map_coco")


def test_custom_head_example_trains_and_predicts(data_directory, train_options, tmp_path):
    head = "cosine_head:CosineHead"
    recipe = train_options["recipe"].changed(head=head)
    kindof.train(data_directory, tmp_path, recipe=recipe, device="cpu")
    assert kindof.Detector.load(tmp_path, head=head).predict(data_directory / "0.png", threshold=0)
