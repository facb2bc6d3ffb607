"""`Detector` with a tiny trained model."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import supervision
import torch
from PIL import Image
from safetensors.torch import save_file
from support.samples import make_shape_images

import kindof
from kindof import Detector, KindofError, Taxonomy
from kindof.cli import run_command
from kindof.heads.namer import Namer
from kindof.portable.box_ops import box_iou

((IMAGE, OBJECTS),) = make_shape_images(1, seed=99)
GPU = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else None


@pytest.fixture(scope="module")
def detector(shapes_model):
    return Detector.load(shapes_model, device="cpu")


def sort_by_box(detections):
    return sorted(detections, key=lambda detection: detection.box)


def assert_objects_detected(detections, scale=(1, 1)):
    for detection, (label, box) in zip(sort_by_box(detections.known), OBJECTS, strict=True):
        assert detection.label == label
        assert box_iou(np.array([detection.box]), np.array([box]) * np.tile(scale, 2)) > 0.5


def test_all_input_types_give_equal_results(detector, tmp_path):
    path = tmp_path / "a.png"
    IMAGE.save(path)
    results = detector.predict([path, str(path), path.read_bytes(), IMAGE, np.asarray(IMAGE)])
    assert len({result.detections for result in results}) == 1
    assert [result.image for result in results] == [str(path), str(path), None, None, None]
    assert detector.predict(tmp_path) == [detector.predict(path)]
    assert_objects_detected(results[0])


@pytest.mark.parametrize("scale", [(40, 1), (1, 40), (50, 50)])
def test_boxes_are_in_original_pixels(detector, scale):
    image = IMAGE.resize((IMAGE.width * scale[0], IMAGE.height * scale[1]), Image.Resampling.NEAREST)
    assert_objects_detected(detector.predict(image), scale)


def test_single_pixel_image_is_accepted(detector):
    detections = detector.predict(Image.new("RGB", (1, 1)), threshold=0)
    assert all(0 <= value <= 1 for detection in detections for value in detection.box)
    assert detections.draw().size == (1, 1)


def test_detector_is_thread_safe(detector):
    images = [image for image, _ in make_shape_images(12, seed=1)]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(detector.predict, images)) == detector.predict(images)


def test_iterator_may_reuse_one_image_buffer(detector):
    images = [image for image, _ in make_shape_images(6, seed=7)]

    def iterate_with_one_buffer():
        buffer = Image.new("RGB", images[0].size)
        for image in images:
            buffer.paste(image)
            yield buffer

    results = detector.predict(iterate_with_one_buffer())
    for actual, image in zip(results, images, strict=True):
        expected = detector.predict(image)
        assert [d.label for d in actual] == [d.label for d in expected]
        assert np.allclose([d.box for d in actual], [d.box for d in expected], atol=0.5)
        assert actual.source.tobytes() == image.tobytes()
    assert len({result.detections for result in results}) > 3
    merged = detector.predict(iterate_with_one_buffer(), known=[supervision.Detections.empty()] * len(images))
    assert [result[0].box for result in merged] == [
        pytest.approx(result[0].box, abs=0.5) for result in results
    ]


def test_paths_expand_home_directory(detector, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    IMAGE.save(tmp_path / "a.png")
    assert detector.predict("~/a.png").detections == detector.predict(tmp_path / "a.png").detections
    kindof.predict("~/a.png", model=detector, out="~/out")
    assert (tmp_path / "out/predictions.jsonl").is_file()


def test_trained_model_defaults_to_bf16(detector):
    assert detector.precision == "bf16"


@pytest.mark.parametrize(
    "device", ["cpu", pytest.param(GPU, marks=pytest.mark.skipif(not GPU, reason="no GPU"))]
)
def test_eager_pytorch_matches_compiled_graph(detector, shapes_model, device):
    detections = Detector.load(shapes_model, device=device, compiled=False).predict(IMAGE)
    assert_objects_detected(detections)
    for eager, compiled in zip(sort_by_box(detections), sort_by_box(detector.predict(IMAGE)), strict=True):
        assert eager.box == pytest.approx(compiled.box, abs=1.5)


def test_damaged_compiled_graph_is_recompiled(detector, shapes_model, tmp_path, monkeypatch):
    monkeypatch.setenv("KINDOF_CACHE", str(tmp_path))
    Detector.load(shapes_model, device="cpu")
    (blob,) = (tmp_path / "compiled").glob("model-*")
    blob.write_bytes(blob.read_bytes()[:-100])
    assert Detector.load(shapes_model, device="cpu").predict(IMAGE) == detector.predict(IMAGE)


@pytest.mark.parametrize(
    ("file_name", "corrupt", "message"),
    [
        ("model.safetensors", lambda content: content[:999], "is damaged"),
        ("model.json", lambda content: content[:99], "model.json is damaged"),
        ("model.json", lambda content: content.replace(b'_version": ', b'_version": 9'), "upgrade kindof"),
        ("namer.safetensors", lambda content: content[:11], r"namer\.safetensors is damaged"),
    ],
)
def test_damaged_model_is_rejected(model_with_namer, tmp_path, file_name, corrupt, message):
    directory = shutil.copytree(model_with_namer, tmp_path / "model")
    (directory / file_name).write_bytes(corrupt((directory / file_name).read_bytes()))
    with pytest.raises(KindofError, match=message):
        Detector.load(directory)


@pytest.fixture(scope="module")
def model_with_namer(shapes_model, tmp_path_factory):
    """The shapes model, with a namer that outputs `apple` for every box."""
    directory = shutil.copytree(shapes_model, tmp_path_factory.mktemp("namer") / "model")
    state = Namer(128, 4, 2, (3, 32)).state_dict() | {"output.bias": torch.tensor([50.0, 0])}
    save_file(state, directory / "namer.safetensors", {"senses": "apple.n.01 zebra.n.01"})
    return directory


def test_namer_and_taxonomy_change_only_labels(model_with_namer, shapes_data, tmp_path):
    image = next((shapes_data / "test").glob("*.png"))
    taxonomy = Taxonomy({"things": Detector.load(model_with_namer).classes, "fruit": []})
    results = [
        Detector.load(model_with_namer, **options).predict(image, threshold=0)
        for options in ({}, {"namer": False, "taxonomy": taxonomy}, {"taxonomy": taxonomy})
    ]
    assert len({tuple((d.box, d.score, d.known) for d in result) for result in results}) == 1
    assert [{d.label for d in result.unknown} for result in results[1:]] == [{"things"}, {"fruit"}]

    taxonomy.save(tmp_path / "taxonomy.yaml")
    options = f"--model {model_with_namer} --taxonomy {tmp_path / 'taxonomy.yaml'} --out {tmp_path / 'out'}"
    assert run_command(["predict", str(image), *options.split(), "--threshold", "0", "--profiles"]) == 0
    record = json.loads((tmp_path / "out" / "predictions.jsonl").read_text())
    assert next(d["profile"] for d in record["detections"] if not d["known"]) == {"fruit": 1}
    assert (tmp_path / "out" / f"{image.stem}.profiles.png").is_file()
