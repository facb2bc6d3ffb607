"""The shipped models, with the real backbone, on real images."""

import numpy as np
import pytest
import torch
from PIL import Image
from support.paths import STRICT_MODEL

from kindof import Detector
from kindof.config.model_spec import ModelSpec
from kindof.data import DataSource
from kindof.model.feature_memory import FeatureMemory
from kindof.model.files import SHIPPED_MODELS, find_model, find_quantization_ranges
from kindof.networks.backbones.features import Features
from kindof.networks.build import build_backbone
from kindof.portable.box_ops import box_area, box_iou
from kindof.portable.image_io import read_image, resize_image


@pytest.fixture(scope="module", params=SHIPPED_MODELS)
def detector(request):
    return Detector.load(request.param, device="cpu")


@pytest.mark.parametrize("name", SHIPPED_MODELS)
def test_shipped_model_is_small_and_has_feature_memory_and_model_card(name):
    directory = find_model(name)
    assert max(path.stat().st_size for path in directory.iterdir()) <= 32e6
    assert set(FeatureMemory.load(directory).classes) >= set(range(len(ModelSpec.load(directory).classes)))
    assert "kindof pretrain " in (directory / "README.md").read_text()


@pytest.mark.parametrize(
    ("file_name", "label", "box"),
    [
        ("astronaut.png", "person", (20, 15, 365, 512)),
        ("chelsea.png", "cat", (0, 0, 420, 300)),
        ("motorcycle_left.png", "motorcycle", (115, 75, 690, 455)),
    ],
)
def test_main_object_is_detected_once(detector, sample_image_directory, file_name, label, box):
    (detection,) = [d for d in detector.predict(sample_image_directory / file_name).known if d.label == label]
    assert box_iou(np.array([detection.box]), np.array([box])) > 0.6


def test_empty_scenes_have_no_detections(detector, sample_image_directory):
    sky = Image.open(sample_image_directory / "rocket.jpg").crop((220, 0, 420, 110))
    uniform_images = [Image.new("RGB", (640, 480), color) for color in ("black", "white", "gray")]
    images = [sky, *uniform_images, *(sample_image_directory / name for name in ("grass.png", "brick.png"))]
    assert [len(detections) for detections in detector.predict(images)] == [0] * len(images)


def test_voc_model_was_trained_without_initial_weights():
    assert ModelSpec.load(find_model("voc")).origin is None


@pytest.mark.parametrize("model", ["voc", STRICT_MODEL], ids=["transformer", "strict"])
def test_group_labels_a_cup_but_nothing_in_medical_images(model, sample_image_directory):
    detector = Detector.load(model, device="cpu", compiled=False)
    cup = detector.predict(sample_image_directory / "coffee.png").unknown[0]
    assert cup.path[0] == "household item"
    medical_images = [sample_image_directory / name for name in ("ihc.png", "retina.jpg")]
    results = detector.predict(medical_images, threshold=0.01)
    assert {detection.label for result in results for detection in result.unknown} == {"object"}


def test_voc_labels_half_of_large_zebras_and_giraffes_as_unknown_animals(real_data_directory):
    detector = Detector.load("voc", device="cpu", threads=1)
    is_recalled = []
    for sample in DataSource(real_data_directory / "coco").read_split("train").samples:
        is_target = (
            np.isin(sample.labels, ["zebra", "giraffe"]) & (box_area(sample.boxes) > 96**2) & ~sample.crowd
        )
        if is_target.any():
            boxes = np.array([d.box for d in detector.predict(sample.path).unknown if d.label == "animal"])
            is_recalled += (box_iou(sample.boxes[is_target], boxes.reshape(-1, 4)) > 0.5).any(axis=1).tolist()
    assert np.mean(is_recalled) >= 0.5


def test_tiles_detect_object_too_small_for_full_image(sample_image_directory):
    image = Image.new("RGB", (7000, 800), (130, 130, 130))
    image.paste(Image.open(sample_image_directory / "astronaut.png").resize((160, 160)), (2500, 300))
    detector = Detector.load(device="cpu", tiles=11)
    outputs = detector.run_model(image)
    (person,) = [detection for detection in detector.postprocess(outputs) if detection.label == "person"]
    assert box_iou(np.array([person.box]), np.array([[2506.0, 305, 2614, 460]])) > 0.6
    assert "person" not in [detection.label for detection in detector.postprocess(outputs._replace(tiles=()))]
    assert len(detector.postprocess(outputs, 0)) == 100
    detections, embeddings = detector.postprocess_with_embeddings(outputs)
    assert detections == detector.postprocess(outputs).detections
    assert len(embeddings) == len(detections)


def test_quantized_stock_backbone_approximates_fp32_features(sample_image_directory):
    spec = ModelSpec.load(STRICT_MODEL).backbone
    backbone = build_backbone(spec)
    pixels = torch.from_numpy(resize_image(read_image(sample_image_directory / "chelsea.png"), 224, 224))[
        None
    ]
    with torch.no_grad():
        expected = Features(backbone(pixels))
        actual = Features(backbone.quantize(find_quantization_ranges(spec))(pixels))
    for actual_level, expected_level in zip(actual.levels, expected.levels, strict=True):
        assert 0.98 < torch.cosine_similarity(actual_level, expected_level, dim=-1).mean() < 0.99999


def test_object_missed_by_detr_is_added(sample_image_directory):
    from merge_with_detr import Detr

    try:
        detr = Detr()
    except OSError:
        pytest.skip("needs to download facebook/detr-resnet-50")
    detr.processor.size = {"shortest_edge": 400, "longest_edge": 600}
    image = Image.open(sample_image_directory / "coffee.png")
    detector = Detector.load("coco", device="cpu", compiled=False)
    external = detr(image)
    labels = external.data["class_name"]
    cup_box = external.xyxy[labels == "cup"][:1]

    def get_added_cup_labels(detections):
        return [d.label for d in detections.added if box_iou(cup_box, np.array([d.box])) > 0.5]

    merged = detector.predict(image, known=external)
    expected = list(zip(external.xyxy.tolist(), external.confidence.tolist(), labels, strict=True))
    assert [(list(d.box), d.score, d.label) for d in merged.given] == expected
    assert get_added_cup_labels(merged) == []
    assert get_added_cup_labels(detector.predict(image, known=external[labels != "cup"])) == ["cup"]
