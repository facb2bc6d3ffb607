"""Reading COCO, VOC and YOLO data sets in the layouts of common tools."""

import json
import logging

import pytest
from PIL import Image
from support.samples import write_files

from kindof import KindofError
from kindof.data import DataSource

IMAGE_SIZE = (200, 100)
EXPECTED_OBJECTS = [("dog", [20, 10, 60, 50])]
YOLO_ROW = "0 0.2 0.3 0.2 0.4\n"


def make_coco(file_name="a.jpg", bbox=(20, 10, 40, 40), **overrides):
    return {
        "images": [{"id": 1, "file_name": file_name, "width": 200, "height": 100}],
        "annotations": [{"image_id": 1, "category_id": 18, "bbox": bbox}],
        "categories": [{"id": 18, "name": "dog"}],
    } | overrides


def make_voc_xml(name="dog", box=(20, 10, 60, 50), size=IMAGE_SIZE, filename="a.jpg", extra=""):
    corners = "".join(f"<{k}>{v}</{k}>" for k, v in zip(("xmin", "ymin", "xmax", "ymax"), box, strict=True))
    return (
        f"<annotation><filename>{filename}</filename><size><width>{size[0]}</width><height>{size[1]}</height>"
        f"</size><object><name>{name}</name>{extra}<bndbox>{corners}</bndbox></object></annotation>"
    )


def make_yolo_files(labels, names="[dog]"):
    return {"data.yaml": f"train: images\nnames: {names}", "images/a.jpg": IMAGE_SIZE, "labels/a.txt": labels}


def read_training_split(root, files, path=""):
    source = DataSource(write_files(root, files) / path)
    return source.read_split(source.get_training_split())


def list_objects(dataset):
    return [pair for s in dataset.samples for pair in zip(s.labels, s.boxes.round(6).tolist(), strict=True)]


DISTRACTOR_SIZE = (9, 9)  # an image of the same name that must not be selected
LAYOUTS = {
    "coco": {
        "annotations/instances_train2017.json": make_coco(),
        "train2017/a.jpg": IMAGE_SIZE,
        "val2017/a.jpg": DISTRACTOR_SIZE,
    }
    | {
        "annotations/instances_val2017.json": make_coco(),
        "annotations/person_keypoints_train2017.json": make_coco(),
    },
    "coco, roboflow": {"train/_annotations.coco.json": make_coco(), "train/a.jpg": IMAGE_SIZE}
    | {"valid/_annotations.coco.json": make_coco(), "valid/a.jpg": DISTRACTOR_SIZE},
    "coco, cvat": {"annotations/instances_default.json": make_coco(), "images/default/a.jpg": IMAGE_SIZE},
    "coco, label studio": {
        "result.json": make_coco("images\\1/a.jpg"),
        "images/1/a.jpg": IMAGE_SIZE,
        "2/a.jpg": DISTRACTOR_SIZE,
    },
    "coco, absolute Windows path": {
        "labels.json": make_coco("C:\\work\\data\\a.jpg"),
        "data/a.jpg": IMAGE_SIZE,
        "x.json": "[]",
    },
    "coco, bom": {"a.json": b"\xef\xbb\xbf" + json.dumps(make_coco()).encode(), "a.jpg": IMAGE_SIZE},
    "coco, utf-16": {"a.json": json.dumps(make_coco()).encode("utf-16"), "a.jpg": IMAGE_SIZE},
    "voc": {"VOC2007/Annotations/a.xml": make_voc_xml(), "VOC2007/JPEGImages/a.jpg": IMAGE_SIZE}
    | {"VOC2007/ImageSets/Main/train.txt": "\ufeffa\r\n\r\n", "VOC2007/ImageSets/Main/dog_train.txt": "a 1"}
    | {"VOC2007/SegmentationClass/a.png": DISTRACTOR_SIZE},
    "coco, ids from pandas": {
        "a.json": json.dumps(make_coco()).replace('_id": 18', '_id": 18.0'),
        "a.jpg": IMAGE_SIZE,
    },
    "coco, keys far from both ends": {"a.jpg": IMAGE_SIZE}
    | {
        "a.json": {
            "images": make_coco()["images"],
            "x": "." * 70_000,
            "categories": make_coco()["categories"],
        }
        | {"annotations": [{"note": "." * 70_000} | make_coco()["annotations"][0]]}
    },
    "coco, quoted name": {
        "stuffed.json": make_coco("/data/local-files/?d=pics/my%20a.jpg"),
        "my a.jpg": IMAGE_SIZE,
    },
    "voc, with class lists": {
        "a.xml": make_voc_xml(),
        "a.jpg": IMAGE_SIZE,
        "classes.txt": "dog",
        "data.yaml": "names: [dog]",
    },
    "yolo, with coco's validation file": make_yolo_files(YOLO_ROW)
    | {"annotations/instances_val2017.json": make_coco()},
    "yolo, darknet": {"train/_darknet.labels": "dog", "train/a.txt": YOLO_ROW, "train/a.jpg": IMAGE_SIZE},
    "yolo, cvat's default subset": make_yolo_files(YOLO_ROW)
    | {"data.yaml": "default: default.txt\nnames: [dog]", "default.txt": "data/images/a.jpg"},
    "voc, labelimg": {
        "a.xml": make_voc_xml(filename="old.png", size=(0, 0)),
        "a.JPG": IMAGE_SIZE,
        "._a.xml": "x",
    },
    "voc, no size known": {"a.xml": make_voc_xml(size=(-1, -1)), "a.jpg": IMAGE_SIZE},
    "voc, by filename": {"labels/1.xml": make_voc_xml(), "images/a.jpg": IMAGE_SIZE},
    "voc, roboflow": {
        "train/a.xml": make_voc_xml(),
        "train/a.jpg": IMAGE_SIZE,
        "test/a.xml": make_voc_xml(),
        "test/a.jpg": DISTRACTOR_SIZE,
    },
    "voc, decimals and parts": {"a.jpg": IMAGE_SIZE}
    | {"a.xml": make_voc_xml(box=("20.0", 10, 60, 50.0), extra="<part><name>head</name><bndbox/></part>")},
    "yolo": {"data.yaml": "path: ../datasets/x\ntrain: images/train\nval:\nnames:\n  0: dog"}
    | {"images/train/a.jpg": IMAGE_SIZE, "labels/train/a.txt": YOLO_ROW},
    "yolo, roboflow": {"data.yaml": "train: ../train/images\nval: ../valid/images\nnames: ['dog']"}
    | {"train/images/a.jpg": IMAGE_SIZE, "train/labels/a.txt": YOLO_ROW},
    "yolo, list": {"x.yml": "train: train.txt\nnames: [dog]", "train.txt": "data\\images\\a.jpg"}
    | {"images/a.jpg": IMAGE_SIZE, "labels/a.txt": YOLO_ROW},
    "yolo, labelimg": {"classes.txt": "dog\r\n", "a.jpg": IMAGE_SIZE, "a.txt": YOLO_ROW},
    "yolo, windows": make_yolo_files("\ufeff\r\n0.0\t0.2 0.3 0.2 0.4 \r\n\r\n"),
    "yolo, score": make_yolo_files("0 0.2 0.3 0.2 0.4 0.93"),
    "yolo, polygon": make_yolo_files("0 0.1 0.1 0.3 0.2 0.2 0.5"),
    "yolo, capitals": {
        "Data.YAML": "train: Images\nnames: [dog]",
        "Images/a.JPG": IMAGE_SIZE,
        "Labels/A.TXT": YOLO_ROW,
    },
    "yolo, labelimg in capitals": {"Classes.TXT": "dog", "a.jpg": IMAGE_SIZE, "a.TXT": YOLO_ROW},
    "yolo, decomposed accents": {"classes.txt": "dog", "e\u0301.jpg": IMAGE_SIZE, "\xe9.txt": YOLO_ROW},
    "coco, decomposed accents": {
        "a.JSON": make_coco("\xe9/\xe9.jpg"),
        "e\u0301/e\u0301.jpg": IMAGE_SIZE,
        "x/e\u0301.jpg": DISTRACTOR_SIZE,
    },
    "voc, decomposed accents": {"Annotations/e\u0301.XML": make_voc_xml(), "JPEGImages/\xe9.jpg": IMAGE_SIZE}
    | {"ImageSets/Main/train.txt": "\xc9"},
    "yolo, pasted": make_yolo_files(YOLO_ROW.replace(" ", "\xa0"), "\n\xa0\xa00:\tdog\t"),
    "yolo, aliases": make_yolo_files(YOLO_ROW) | {"data.yaml": "val: &all images\ntrain: *all\nnames: [dog]"},
    "yolo, pose without visibility": make_yolo_files("0 0.2 0.3 0.2 0.4 0.9 0.9", "[dog]\nkpt_shape: [1, 2]"),
    "yolo, pose": make_yolo_files("0 0.2 0.3 0.2 0.4 0.9 0.9 2", "[dog]\nkpt_shape: [1, 3]"),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_parses_to_the_same_object(tmp_path, layout):
    dataset = read_training_split(tmp_path, LAYOUTS[layout])
    assert (list_objects(dataset), dataset.classes, dataset.errors) == (EXPECTED_OBJECTS, ["dog"], [])
    assert dataset.format == layout.partition(",")[0]


@pytest.mark.parametrize(
    ("layout", "file"), [("coco", "annotations/instances_train2017.json"), ("yolo, roboflow", "data.yaml")]
)
def test_data_set_is_read_from_its_annotation_file(tmp_path, layout, file):
    assert list_objects(read_training_split(tmp_path, LAYOUTS[layout], file)) == EXPECTED_OBJECTS


@pytest.mark.parametrize("id_", [0, 90, "dog-1"])
def test_coco_category_ids_are_preserved(tmp_path, id_):
    annotations = [{"image_id": "1", "category_id": id_, "bbox": [20, 10, 40, 40]}]
    content = make_coco(annotations=annotations, categories=[{"id": id_, "name": "dog"}])
    dataset = read_training_split(tmp_path, {"a.json": content, "a.jpg": IMAGE_SIZE})
    assert (list_objects(dataset), dataset.class_ids) == (EXPECTED_OBJECTS, {"dog": id_})


@pytest.mark.parametrize("parent", ["pets", "dog"])
def test_roboflows_dummy_category_is_dropped(tmp_path, parent):
    categories = [
        {"id": 0, "name": parent, "supercategory": "none"},
        {"id": 18, "name": "dog", "supercategory": parent},
    ]
    dataset = read_training_split(tmp_path, {"a.json": make_coco(categories=categories), "a.jpg": IMAGE_SIZE})
    assert (dataset.class_ids, dataset.supercategories) == ({"dog": 18}, {})


def test_boxes_are_clipped_or_dropped_and_counted(tmp_path, caplog):
    caplog.set_level(logging.INFO, "kindof")
    dataset = read_training_split(
        tmp_path, make_yolo_files("0 0.95 0.5 0.2 0.2\n0 0.5 0.5 0 0.2\n") | {"images/b.jpg": IMAGE_SIZE}
    )
    assert list_objects(dataset) == [("dog", [170, 40, 200, 60])]
    assert len(dataset.samples) == 2
    assert "clipped to the image: 1; empty boxes dropped: 1" in caplog.text
    assert "1 of 2 images have a missing or empty label file" in caplog.text


def test_class_names_remain_strings_and_spellings_are_merged(tmp_path):
    rows = "".join(f"{index} 0.5 0.5 0.2 0.2\n" for index in (0, 1, 3, 4))
    dataset = read_training_split(
        tmp_path, make_yolo_files(rows, "[no, 007, Dining_Table, dining table, 猫]")
    )
    assert dataset.samples[0].labels == ("no", "007", "Dining_Table", "猫")


def test_unreadable_or_mismatched_image_is_reported_and_skipped(tmp_path):
    files = {f"{name}.xml": make_voc_xml(filename=f"{name}.jpg") for name in "abcde"}
    dataset = read_training_split(
        tmp_path, files | {"a.jpg": IMAGE_SIZE, "b.jpg": (100, 50), "c.jpg": (100, 200), "d.jpg": "x"}
    )
    assert list_objects(dataset) == EXPECTED_OBJECTS
    expected_messages = [
        "b.jpg: it is 100 x 50 but annotated as 200 x 100",
        "EXIF",
        "d.jpg: not an image",
        "e.jpg: No such",
    ]
    assert all(
        expected_message in message
        for expected_message, message in zip(expected_messages, dataset.errors, strict=True)
    )


def test_voc_images_with_no_xml_are_counted_and_not_used(tmp_path, caplog):
    files = {"train/a.xml": make_voc_xml(), "test/b.xml": make_voc_xml()} | {
        f"images/{name}.jpg": IMAGE_SIZE for name in "abc"
    }
    assert [sample.path.name for sample in read_training_split(tmp_path, files).samples] == ["a.jpg"]
    assert "1 of 2 images have no XML file, and are not used: c.jpg." in caplog.text


def test_yolo_classes_are_sorted_by_id(tmp_path):
    assert read_training_split(tmp_path, make_yolo_files(YOLO_ROW, "{1: cat, 0: dog}")).classes == [
        "dog",
        "cat",
    ]


def test_labels_apply_after_exif_rotation(tmp_path):
    write_files(tmp_path, make_yolo_files(YOLO_ROW))
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", IMAGE_SIZE[::-1]).save(tmp_path / "images/a.jpg", exif=exif)
    assert list_objects(read_training_split(tmp_path, {})) == EXPECTED_OBJECTS


XML_WITH_ENTITY = '<!DOCTYPE a [<!ENTITY x "xx">]><annotation>&x;</annotation>'


@pytest.mark.parametrize(
    ("files", "expected_message"),
    [
        (make_yolo_files(YOLO_ROW + "\n0 40 30 40 40"), r"a.txt, line 3: the coordinates look like pixels"),
        (make_yolo_files("1 0.2 0.3 0.2 0.4"), r"a.txt, line 1: class 1 is not among"),
        (make_yolo_files("0 0.2 0.3"), r"a.txt, line 1: a row is"),
        (make_yolo_files("0 0,2 0,3 0,2 0,4"), r"a.txt, line 1: .*'0,2'"),
        (make_yolo_files("0,0.2,0.3,0.2,0.4"), "a.txt, line 1: .*space-separated numbers"),
        (
            make_yolo_files("0 0.2 0.3 0.2 0.4 0.9 0.9 2"),
            "a.txt, line 1: the row looks like a pose; give its kpt_shape",
        ),
        (make_yolo_files("0 0.2 0.3 0.2 0.4 0 0 0 0.9 0.9 2.000000"), "line 1: the row looks like a pose"),
        ({"data.yaml": 'names: [dog]\ntrain: "C:\\Users"'}, "data.yaml: line 2: a backslash is special"),
        (make_yolo_files(YOLO_ROW.encode("utf-16")), "a.txt: not UTF-8"),
        (
            {"data.yaml": "train: images\nnames: [dog]", "images/a.jpg": IMAGE_SIZE},
            "no label file for any image",
        ),
        ({"data.yaml": "train: nowhere\nnames: [dog]"}, "'nowhere' is not in"),
        ({"a.json": make_coco(bbox=[1, 2, 3])}, "annotations.0.bbox"),
        ({"a.json": make_coco("x" * 300)}, "no usable image"),
        ({"a.json": make_coco(categories=[])}, "refers to category 18"),
        ({"a.json": json.dumps(make_coco())[:-9]}, "a.json: "),
        ({"a.json": make_coco()}, "no usable image.*a.jpg"),
        ({"a.json": make_coco(), "x/a.jpg": IMAGE_SIZE, "y/a.jpg": IMAGE_SIZE}, "could be"),
        ({"a.xml": make_voc_xml(box=(1, 2, "nan", 4))}, "a.xml: <bndbox/xmax> is 'nan'"),
        ({"a.xml": make_voc_xml()[:-5]}, "a.xml: "),
        ({"a.xml": XML_WITH_ENTITY}, "a.xml: it has a <!DOCTYPE>"),
        ({"annotations.xml": "<annotations/>"}, "not PASCAL VOC"),
        ({"a.jpg": IMAGE_SIZE}, "not a data set"),
        (
            {"test/a.json": make_coco(), "test/a.jpg": IMAGE_SIZE},
            "no train split; choose with --split from: test",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_data_raises_a_specific_error(tmp_path, files, expected_message):
    with pytest.raises(KindofError, match=expected_message):
        read_training_split(tmp_path, files)


@pytest.mark.parametrize("root_path", ["/", "\\"])
def test_file_system_root_is_rejected_as_a_split_directory(tmp_path, monkeypatch, root_path):
    monkeypatch.setattr(
        "kindof.data.layout.list_files", lambda directory: pytest.fail(f"it searched {directory}")
    )
    with pytest.raises(KindofError, match="is the file system root"):
        read_training_split(tmp_path, {"data.yaml": f"train: {root_path}\nnames: [dog]"}, "data.yaml")


def test_splits_are_selected_by_role(tmp_path):
    source = DataSource(write_files(tmp_path, LAYOUTS["coco, roboflow"] | {"valid/a.jpg": IMAGE_SIZE}))
    assert (source.get_validation_split(), source.get_test_split(), source.read_split("val").split) == (
        "valid",
    ) * 3
    with pytest.raises(KindofError, match="no split 'test'"):
        source.read_split("test")


TWO_CAMERAS = [{"id": n, "file_name": f"cam{n}/a.jpg"} for n in (1, 2)]


@pytest.mark.parametrize(
    ("files", "split", "expected_message"),
    [
        ({"annotations/train.json": make_coco(), "test/a.jpg": IMAGE_SIZE}, "train", "no usable image"),
        ({"train/a.xml": make_voc_xml(), "test/a.jpg": IMAGE_SIZE}, "train", "no usable image"),
        ({"a.json": make_coco(images=TWO_CAMERAS), "images/a.jpg": IMAGE_SIZE}, "all", "both resolve to"),
        ({"train2017.json": make_coco(), "a.jpg": IMAGE_SIZE}, "train2014", "no split 'train2014'"),
        ({"a.json": make_coco(bbox=(0.1, 0.1, 0.5, 0.5)), "a.jpg": IMAGE_SIZE}, "all", "fractions"),
        (
            make_yolo_files(YOLO_ROW) | {"data.yaml": "val: valid/images\nnames: [dog]"},
            "val",
            "'valid/images' is not in",
        ),
        ({"train/classes.txt": "cat\ndog", "test/classes.txt": "dog\ncat"}, "train", "number the classes"),
    ],
)
def test_missing_image_or_split_is_not_substituted(tmp_path, files, split, expected_message):
    with pytest.raises(KindofError, match=expected_message):
        DataSource(write_files(tmp_path, files)).read_split(split)
