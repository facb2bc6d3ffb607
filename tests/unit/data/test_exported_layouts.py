"""Split lists, namesakes and unreadable directories, in the layouts of common tools."""

import json
import os
from pathlib import Path, PurePosixPath

import pytest
from support.samples import write_files

from kindof import KindofError
from kindof.data import DataSource, find_images, layout
from kindof.evaluation.pairing import pair_predictions

SIZE = (20, 10)
ROW = "0 0.5 0.5 0.2 0.2"
BOX = "<bndbox><xmin>6</xmin><ymin>4</ymin><xmax>14</xmax><ymax>6</ymax></bndbox>"


def make_xml(content=BOX, name="dog"):
    return f"<annotation><object><name>{name}</name>{content}</object></annotation>"


def make_voc(*ids):
    return {f"Annotations/{id_}.xml": make_xml() for id_ in ids} | {f"JPEGImages/{i}.jpg": SIZE for i in ids}


def make_yolo(*ids):
    return {f"{id_}.jpg": SIZE for id_ in ids} | {f"{id_}.txt": ROW for id_ in ids}


def make_coco(*names):
    images = [{"id": index, "file_name": name} for index, name in enumerate(names)]
    annotations = [{"image_id": 0, "category_id": 1, "bbox": [2, 2, 4, 4]}]
    return {"images": images, "annotations": annotations, "categories": [{"id": 1, "name": "dog"}]}


def list_paths(dataset):
    return [sample.path.relative_to(dataset.path).as_posix() for sample in dataset.samples]


VOC = make_voc("a", "b", "c")
DARKNET = make_yolo("obj/a", "obj/b", "obj/c") | {"obj.names": "dog"}
SPLIT_LAYOUTS = {
    "prob": VOC
    | {"ImageSets/TOWOD/owod_t1_train.txt": "a\nb", "ImageSets/TOWOD/owod_all_task_test.txt": "c"},
    "no subdirectory": VOC | {"ImageSets/train.txt": "a\nb", "ImageSets/test.txt": "c"},
    "other voc tasks": VOC
    | {
        "ImageSets/Main/train.txt": "a\nb",
        "ImageSets/Main/test.txt": "c",
        "ImageSets/Layout/train.txt": "c 1",
    },
    "per-class lists": VOC
    | {"ImageSets/Main/dog_train.txt": "a  1\nb -1", "ImageSets/Main/cat_train.txt": "a -1\nb  0"}
    | {"ImageSets/Main/dog_test.txt": "c  1"},
    "voc lists of paths": VOC
    | {"train.txt": "JPEGImages/a.jpg Annotations/a.xml\n/data/JPEGImages/b.jpg", "test.txt": "c.jpg"},
    "darknet": DARKNET
    | {"train.txt": "data/obj/a.jpg\ndata\\obj\\b.jpg", "test.txt": "c", "training_notes.txt": "be careful"},
    "darknet, named by obj.data": DARKNET
    | {
        "obj.data": "train = data/x.txt\nvalid = data/y.txt",
        "x.txt": "obj/a.jpg\nobj/b.jpg",
        "y.txt": "obj/c.jpg",
    },
    "test directory not in data.yaml": make_yolo("train/a", "train/b", "test/c")
    | {"data.yaml": "train: train\nval: train\nnames: [dog]"},
    "supervision": make_yolo("train/a", "train/b", "test/c") | {"data.yaml": "nc: 1\nnames: [dog]"},
    "cvat, no XML for an empty image": make_voc("a", "c")
    | {"JPEGImages/b.jpg": SIZE, "labelmap.txt": "dog:::"}
    | {"ImageSets/Main/train.txt": "a\nb", "ImageSets/Main/test.txt": "c"},
    "test directory inside train": make_yolo("images/a", "images/b", "images/test/c")
    | {"data.yaml": "train: images\nnames: [dog]"},
    "test directory not exported": make_yolo("train/a", "train/b", "valid/c")
    | {"data.yaml": "train: ../train\nval: ../valid\ntest: ../test\nnames: [dog]"},
    "unlabelled test directory": make_yolo("train/a", "train/b", "valid/c")
    | {"test/d.jpg": SIZE, "data.yaml": "train: train\nval: valid\nnames: [dog]"},
}


@pytest.mark.parametrize("name", SPLIT_LAYOUTS)
def test_training_and_test_images_are_separate(tmp_path, name):
    source = DataSource(write_files(tmp_path, SPLIT_LAYOUTS[name]))
    for split, expected in [(source.get_training_split(), ["a", "b"]), (source.get_test_split(), ["c"])]:
        dataset = source.read_split(split)
        assert [(s.path.stem, s.repeat_count) for s in dataset.samples] == [(stem, 1) for stem in expected]
        assert dataset.errors == []


ROTATION = "<attributes><attribute><name>rotation</name><value>{}</value></attribute></attributes>"


@pytest.mark.parametrize(
    ("xml", "expected_label", "expected_box"),
    [
        (make_xml(BOX + ROTATION.format(90.0)), "dog", [9, 1, 11, 9]),
        (make_xml(BOX + ROTATION.format("left")), "dog", [6, 4, 14, 6]),
        (make_xml(f"</object><object><name>dog</name>{BOX}"), "dog", [6, 4, 14, 6]),
        (f'<?xml version="1.0" encoding="GBK"?>{make_xml(name="狗")}'.encode("gbk"), "狗", [6, 4, 14, 6]),
    ],
    ids=["rotation", "text attribute", "object without a box", "declared encoding"],
)
def test_voc_object_in_labelmes_layout(tmp_path, xml, expected_label, expected_box):
    files = make_voc("a") | {"Annotations/a.xml": xml, "AnnotationsVisualization/a.jpg": SIZE}
    (sample,) = DataSource(write_files(tmp_path, files)).read_split("all").samples
    assert sample.path == tmp_path / "JPEGImages/a.jpg"
    assert (sample.labels, sample.boxes.round(6).tolist()) == ((expected_label,), [expected_box])


@pytest.mark.parametrize(
    "files",
    [
        {"x.json": make_coco("cam2/a.jpg", "cam2/b.jpg"), "cam1/a.jpg": SIZE, "cam2/b.jpg": SIZE},
        {"x.json": make_coco("cam2/a.jpg", "cam1/b.jpg"), "cam1/a.jpg": SIZE, "cam1/b.jpg": SIZE},
        make_voc("cam1/b") | {"Annotations/cam2/a.xml": make_xml(), "JPEGImages/cam1/a.jpg": SIZE},
        {"cam1/xml/b.xml": make_xml(), "cam1/img/a.jpg": SIZE, "cam1/img/b.jpg": SIZE}
        | {"cam2/xml/a.xml": make_xml(), "cam2/img/c.jpg": SIZE},
        make_yolo("a", "cam2/b") | {"obj.names": "dog", "train.txt": "data/cam2/a.jpg\ndata/cam2/b.jpg"},
    ],
    ids=["coco", "coco, absent directory", "voc, mirrored", "voc, per camera", "darknet"],
)
def test_missing_image_is_reported_and_not_replaced_by_a_namesake(tmp_path, files):
    source = DataSource(write_files(tmp_path, files))
    dataset = source.read_split(source.get_training_split())
    assert [sample.path.name for sample in dataset.samples] == ["b.jpg"]
    (message,) = dataset.errors
    assert "cam2" in message


def test_moved_image_is_rejected_even_if_images_are_optional(tmp_path):
    files = {"x.json": make_coco("cam2/a.jpg", "cam2/b.jpg"), "cam1/a.jpg": SIZE, "cam2/b.jpg": SIZE}
    with pytest.raises(KindofError, match=r"cam2.a\.jpg is missing"):
        DataSource(write_files(tmp_path, files)).read_split("all", require_images=False)


def test_ambiguous_id_in_an_image_set_is_rejected(tmp_path):
    write_files(tmp_path, make_voc("x/a", "y/a") | {"ImageSets/train.txt": "a", "ImageSets/test.txt": "y/a"})
    assert list_paths(DataSource(tmp_path).read_split("test")) == ["JPEGImages/y/a.jpg"]
    with pytest.raises(KindofError, match="line 1: 'a' could be"):
        DataSource(tmp_path).read_split("train")


@pytest.mark.parametrize(
    ("image", "annotation", "name"),
    [("images/{}/a.jpg", "x.json", "old/{}/a.jpg"), ("{}/JPEGImages/a.jpg", "{}/Annotations/a.xml", "a.jpg")],
)
def test_namesakes_are_found_without_comparing_every_pair(monkeypatch, image, annotation, name):
    root = Path("/data")
    index = layout.DirectoryIndex(root)
    index.files = [root / pattern.format(number) for number in range(50) for pattern in (image, annotation)]
    monkeypatch.delattr(layout, "_rank_image")
    for number in range(50):
        path = index.find_image(PurePosixPath(name.format(number)), root / annotation.format(number))
        assert path == root / image.format(number)


@pytest.mark.parametrize(
    ("images", "expected_scores"),
    [
        (["/old/cam2/b.jpg", "/old/cam1/a.jpg"], [[1], [0]]),
        (["cam2/a.jpg", "cam2/b.jpg"], [[], [1]]),
        (["cam3/a.jpg", "cam1/a.jpg"], [[1], []]),
        (["cam4/a.jpg", "b"], [[], [1]]),
        (["cam1/a.png", "cam1/a.jpg"], [[1], []]),
        (["renamed/a.jpg", "renamed/b.png"], [[0], [1]]),
    ],
)
def test_record_is_not_paired_with_a_namesake(tmp_path, images, expected_scores):
    detection = {"box": [2, 2, 6, 6], "label": "dog", "known": True}
    records = [{"image": name, "detections": [detection | {"score": n}]} for n, name in enumerate(images)]
    files = {"x.json": make_coco("cam1/a.jpg", "cam2/b.jpg"), "p.jsonl": "\n".join(map(json.dumps, records))}
    write_files(tmp_path, files | {"cam1/a.jpg": SIZE, "cam2/b.jpg": SIZE, "cam4/a.jpg": (8, 8)})
    paired = pair_predictions(tmp_path / "p.jsonl", DataSource(tmp_path).read_split("all"))
    assert [[item.score for item in detections] for detections in paired.values()] == expected_scores


@pytest.fixture(params=["dangling", "unreadable"])
def break_directory(request, monkeypatch):
    """A function that makes a directory that cannot be listed. Permissions would not stop a root user."""

    def deny(function, directory):
        def call(path="."):
            if path in (directory, str(directory)):
                raise PermissionError(13, "Permission denied", str(path))
            return function(path)

        return call

    def break_directory(directory):
        directory.parent.mkdir(exist_ok=True)
        if request.param == "dangling":
            directory.symlink_to("unmounted")
            return
        directory.mkdir()
        monkeypatch.setattr(os, "scandir", deny(os.scandir, directory))
        monkeypatch.setattr(os, "listdir", deny(os.listdir, directory))
        monkeypatch.setattr(os, "access", lambda path, _: path != directory)

    return break_directory


def test_unreadable_image_directory_is_reported(tmp_path, break_directory):
    write_files(tmp_path, make_yolo("images/x/a") | {"data.yaml": "train: images\nnames: [dog]"})
    break_directory(tmp_path / "images/y")
    for pattern in ("images", "images/*/*.jpg", "**/*.jpg"):
        assert find_images(tmp_path / pattern) == [tmp_path / "images/x/a.jpg", tmp_path / "images/y"]
    for path in (tmp_path, tmp_path / "data.yaml"):
        (message,) = DataSource(path).read_split("train").errors
        assert message.startswith(str(tmp_path / "images/y"))


@pytest.mark.parametrize(
    ("files", "directory"),
    [
        (
            {"classes.txt": "dog", "images/x/a.jpg": SIZE, "labels/x/a.txt": ROW, "images/y/b.jpg": SIZE},
            "labels/y",
        ),
        (VOC, "ImageSets/Main"),
    ],
)
def test_unreadable_labels_or_split_lists_are_rejected(tmp_path, break_directory, files, directory):
    break_directory(write_files(tmp_path, files) / directory)
    with pytest.raises(KindofError, match=directory):
        DataSource(tmp_path).read_split("all")


@pytest.mark.parametrize("test_entry", ["", "test: test.txt"])
def test_train_directory_omits_the_images_of_a_test_list(tmp_path, test_entry):
    config = f"names: [dog]\ntrain: obj\n{test_entry}"
    write_files(tmp_path, make_yolo("obj/a", "obj/b") | {"data.yaml": config, "test.txt": "obj/b.jpg"})
    source = DataSource(tmp_path)
    assert list_paths(source.read_split("train")) == ["obj/a.jpg"]
    assert list_paths(source.read_split("test")) == ["obj/b.jpg"]


def test_validation_xml_uses_a_train_image_only_if_it_has_no_other_xml(tmp_path):
    images = dict.fromkeys(["train/images/a.jpg", "train/images/b.jpg", "val/images/c.jpg"], SIZE)
    labels = {f"val/annotations/{stem}.xml": make_xml() for stem in "abc"}
    write_files(tmp_path, images | labels | {"train/annotations/a.xml": make_xml()})
    dataset = DataSource(tmp_path).read_split("val")
    assert list_paths(dataset) == ["train/images/b.jpg", "val/images/c.jpg"]
    assert len(dataset.errors) == 1
