"""`predict --format` writes data sets that kindof and other readers read back."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import supervision
import yaml
from PIL import ExifTags, Image
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO
from support.videos import RedBoxDetector

from kindof import Detection, KindofError, predict
from kindof.data import DataSource
from kindof.data.writers import WRITERS
from kindof.prediction.masks import encode_mask
from kindof.results.detections import MaskedDetection

OBJECTS = (
    Detection((4.25, 6.5, 30.75, 20), 0.9, "dog", True),
    Detection((0, 0, 40, 30), 0.8, "dining table", True),
    Detection((10, 10, 20, 25), 0.5, "animal", False),
)
BOXES = np.array([detection.box for detection in OBJECTS])
LABELS = ("dog", "dining table", "unknown")
SOURCES = ["a/x.jpg", "a/x.png", "b/x.tif", "b/[é] & 100%.JPG"]


class FixedDetector(RedBoxDetector):
    def postprocess(self, image_outputs, threshold=None):
        return replace(super().postprocess(image_outputs), detections=OBJECTS)


@pytest.fixture(autouse=True)
def input_images(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in SOURCES:
        Path("in", name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (40, 30)).save(Path("in", name))
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.new("RGB", (30, 40)).save("in/a/x.jpg", exif=exif)


def write_dataset(format, model=FixedDetector, **options):
    return predict("in", model=model, out="out", format=format, **options)


@pytest.mark.parametrize("format", WRITERS)
def test_kindof_reads_back_the_same_boxes(format):
    write_dataset(format)
    source = DataSource("out")
    dataset = source.read_split(source.get_training_split())
    assert (len(dataset.samples), dataset.errors) == (len(SOURCES), [])
    for sample in dataset.samples:
        assert sample.labels == LABELS
        assert sample.boxes == pytest.approx(BOXES, abs=0.5 if format == "voc" else 0.01)
        with Image.open(sample.path) as image:
            assert image.size == (40, 30)


@pytest.mark.parametrize(
    ("format", "reader", "paths"),
    [
        ("coco", "from_coco", ["images/train", "annotations/instances_train.json"]),
        ("yolo", "from_yolo", ["images/train", "labels/train", "data.yaml"]),
        ("voc", "from_pascal_voc", ["JPEGImages", "Annotations"]),
    ],
)
def test_supervision_reads_back_the_same_boxes(format, reader, paths):
    write_dataset(format)
    dataset = getattr(supervision.DetectionDataset, reader)(*(f"out/{path}" for path in paths))
    assert len(dataset) == len(SOURCES)
    for detections in dataset.annotations.values():
        assert tuple(dataset.classes[index] for index in detections.class_id) == LABELS
        offset = [1, 1, 0, 0] if format == "voc" else 0  # unlike CVAT and kindof, it counts pixels from 1
        assert detections.xyxy + offset == pytest.approx(BOXES, abs=0.5 if format == "voc" else 0.01)


def test_coco_has_the_ids_of_the_training_data():
    write_dataset("coco")
    coco = COCO("out/annotations/instances_train.json")
    ids = {category["name"]: category["id"] for category in coco.cats.values()}
    assert ids == FixedDetector.spec.class_ids | {"unknown": max(FixedDetector.spec.class_ids.values()) + 1}


def test_yolo_has_the_ids_of_the_data_yaml():
    detector = FixedDetector()
    detector.spec = detector.spec.model_copy(
        update={"yolo_class_ids": {"no": 0, "dining table": 1, "dog": 2}}
    )
    write_dataset("yolo", detector, classes="dog")
    assert yaml.safe_load(Path("out/data.yaml").read_text())["names"] == {
        0: "no",
        1: "dining table",
        2: "dog",
    }
    assert [row[0] for row in Path("out/labels/train/a_x.txt").read_text().splitlines()] == ["2"]


def test_resume_keeps_corrected_labels_and_lists_new_images():
    write_dataset("voc")
    Path("out/Annotations/a_x.xml").write_text("corrected")
    Image.new("RGB", (40, 30)).save("in/a/y.jpg")
    write_dataset("voc", resume=True)
    assert Path("out/Annotations/a_x.xml").read_text() == "corrected"
    assert len(Path("out/ImageSets/Main/train.txt").read_text().splitlines()) == len(SOURCES) + 1


@pytest.mark.parametrize(
    ("format", "name"), [("coco", "annotations/instances_train.json"), ("label-studio", "tasks.json")]
)
def test_resume_never_replaces_a_corrected_index_file(format, name):
    write_dataset(format)
    Path("out", name).write_text("corrected")
    write_dataset(format, resume=True)
    Image.new("RGB", (40, 30)).save("in/a/y.jpg")
    with pytest.raises(KindofError, match="has been edited"):
        write_dataset(format, resume=True)
    assert Path("out", name).read_text() == "corrected"
    Path("out", name).unlink()
    write_dataset(format, resume=True)
    assert "a_y.jpg" in Path("out", name).read_text()


def test_resume_keeps_the_corrected_labels_of_an_edited_image():
    write_dataset("yolo")
    corrected_paths = [Path("out/labels/train/b_x.txt"), Path("out/data.yaml")]
    for path in corrected_paths:
        path.write_text("corrected")
    Image.new("RGB", (80, 60)).save("in/b/x.tif")
    (problem,) = write_dataset("yolo", resume=True).problems
    assert "b_x.txt has been edited" in problem
    assert [path.read_text() for path in corrected_paths] == ["corrected", "corrected"]


def test_dataset_is_neither_replaced_nor_mixed_with_other_images():
    write_dataset("yolo")
    with pytest.raises(KindofError, match="already exists"):
        write_dataset("yolo")
    Path("in/b/x.tif").unlink()
    with pytest.raises(KindofError, match=r"b_x\.png is not from these sources"):
        write_dataset("yolo", overwrite=True)


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({"format": "csv", "out": "out"}, "--format must be one of"),
        ({"format": "coco"}, "requires --out"),
        ({"format": "voc", "out": "out", "masks": True}, "has only boxes"),
        ({"classes": "dgo", "out": "out"}, "no class 'dgo'"),
    ],
)
def test_invalid_options_write_nothing(options, expected_message):
    with pytest.raises(KindofError, match=expected_message):
        predict("in", model=FixedDetector, **options)
    assert not Path("out").exists()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # pycocotools' use of NumPy
def test_mask_is_clipped_to_its_box_and_decoded_by_pycocotools(monkeypatch):
    mask = np.random.default_rng(0).random((30, 40)) > 0.3
    mask[0, 0] = True
    box = (0, 0, 25, 20)
    masked = MaskedDetection(box, 0.9, "dog", True, counts=encode_mask(mask, box))
    monkeypatch.setattr(f"{__name__}.OBJECTS", (masked,))
    write_dataset("coco")
    coco = COCO("out/annotations/instances_train.json")
    decoded = coco_mask.decode(coco.annToRLE(coco.anns[1]))
    assert np.array_equal(decoded[:20, :25], mask[:20, :25])
    assert decoded.sum() == coco.anns[1]["area"] == mask[:20, :25].sum()


def test_label_studio_export_uses_annotations_and_encloses_rotated_boxes():
    write_dataset("label-studio")
    tasks = json.loads(Path("out/tasks.json").read_text())
    region = tasks[0]["predictions"][0]["result"][0]
    region["value"] |= {"x": 50, "y": 0, "width": 25, "height": 50, "rotation": 90}
    tasks[0]["annotations"] = [{"result": [region]}, {"result": [], "was_cancelled": True}]
    Path("out/tasks.json").write_text(json.dumps(tasks))
    (sample,) = DataSource("out/tasks.json").read_split("all").samples
    assert sample.boxes == pytest.approx(np.array([[5, 0, 20, 10]]))
