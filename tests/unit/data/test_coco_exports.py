"""COCO JSON as CVAT and Label Studio write it, annotations without a box, and similar class names."""

import logging

import numpy as np
import pytest
from PIL import Image
from pycocotools import mask as coco_mask
from support.samples import write_files

from kindof import KindofError
from kindof.data import DataSource
from kindof.data.formats.coco_geometry import compute_mask_bbox
from kindof.taxonomy import find_names, select_taxonomy

BBOX = [20, 10, 40, 30]
BOX = [20, 10, 60, 40]
RLE = {"size": [100, 200], "counts": [2010, *[30, 70] * 39, 30, 14060]}
POLYGONS = [[20, 10, 30, 10, 30, 20], [50, 30, 60, 30, 60, 40, 50, 40]]
LABEL_STUDIO_INFO = {"contributor": "Label Studio"}


def read_coco(root, annotations, image_count=1, size=(200, 100), names=("dog",), **fields):
    """Read a file that has `image_count` entries for one image, which is 200 x 100 unless it exists."""
    image = {"file_name": "a.jpg", "width": size[0], "height": size[1]}
    content = {
        "images": [image | {"id": index} for index in range(image_count)],
        "annotations": [{"image_id": 0, "category_id": 0} | annotation for annotation in annotations],
        "categories": [{"id": index, "name": name} for index, name in enumerate(names)],
    }
    images = {} if (root / "a.jpg").exists() else {"a.jpg": (200, 100)}
    return DataSource(write_files(root, {"a.json": content | fields} | images)).read_split("all")


def list_boxes(dataset):
    (sample,) = dataset.samples
    return sample.boxes.round(2).tolist()


@pytest.mark.parametrize(
    ("mask_fields", "file_fields", "is_crowd"),
    [
        ({"attributes": {"occluded": False}}, {}, False),
        ({}, {"licenses": [{"name": "", "id": 0, "url": ""}]}, False),
        ({}, {"categories": [{"id": 0, "name": "dog", "supercategory": "common-objects"}]}, False),
        ({}, {}, True),
    ],
)
def test_mask_is_a_crowd_except_in_cvat_and_supervision(tmp_path, mask_fields, file_fields, is_crowd):
    mask = {"bbox": BBOX, "segmentation": RLE, "iscrowd": 1} | mask_fields
    dataset = read_coco(tmp_path, [mask, {"bbox": BBOX}], **file_fields)
    assert dataset.samples[0].crowd.tolist() == [is_crowd, False]


def test_masks_are_objects_if_all_are_flagged_as_crowds(tmp_path):
    assert not read_coco(tmp_path, [{"segmentation": RLE, "iscrowd": 1}]).samples[0].crowd.any()


@pytest.mark.parametrize(
    ("rotation", "expected_box"),
    [(90, [90, 10, 110, 90]), (330.0, [60.36, 21.34, 139.64, 78.66]), ("left", [60, 40, 140, 60])],
)
def test_rotated_box_is_enclosed(tmp_path, rotation, expected_box):
    annotation = {"bbox": [60, 40, 80, 20], "attributes": {"rotation": rotation}}
    assert list_boxes(read_coco(tmp_path, [annotation])) == [expected_box]


@pytest.mark.parametrize(
    "fields", [{}, {"bbox": []}, {"bbox": None}, {"bbox": [0] * 4}, {"bbox": [None] * 4}]
)
def test_absent_box_comes_from_the_mask_or_is_dropped_and_counted(tmp_path, caplog, fields):
    caplog.set_level(logging.INFO, "kindof")
    masks = [RLE, POLYGONS, [], None, [[]], {"size": [100, 200], "counts": [20_000]}]
    dataset = read_coco(tmp_path, [fields | {"segmentation": mask} for mask in masks])
    assert list_boxes(dataset) == [BOX, BOX]
    assert "empty boxes dropped: 4" in caplog.text


@pytest.mark.parametrize(
    ("annotation", "message"), [({}, "no annotation has"), ({"segmentation": "x"}, "RLE")]
)
def test_file_with_no_usable_geometry_is_rejected(tmp_path, annotation, message):
    with pytest.raises(KindofError, match=f"a.json: .*{message}"):
        read_coco(tmp_path, [annotation])


@pytest.mark.parametrize("density", [0, 0.002, 0.02, 0.9, 1])
def test_compressed_rle_box_equals_that_of_pycocotools(density):
    for mask in np.random.default_rng(0).random((20, 40, 30)) < density:
        rle = coco_mask.encode(np.asfortranarray(mask, np.uint8))
        assert list(compute_mask_bbox(rle | {"counts": rle["counts"].decode()})) == list(
            coco_mask.toBbox(rle)
        )


def test_label_studio_boxes_refer_to_the_upright_image(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (100, 200)).save(tmp_path / "a.jpg", exif=exif)
    rectangle = {"bbox": [120, 10, 40, 30], "segmentation": []}
    polygon = {"bbox": [10, 20, 20, 60], "segmentation": [[10, 20, 30, 20, 30, 80]]}  # in the stored size
    dataset = read_coco(tmp_path, [rectangle, polygon], size=(100, 200), info=LABEL_STUDIO_INFO)
    assert list_boxes(dataset) == [[120, 10, 160, 40], BOX]


def test_label_studio_image_keeps_the_newest_set_of_boxes(tmp_path, caplog):
    annotations = [{"image_id": 1, "bbox": BBOX}, {"image_id": 2, "bbox": [30, 10, 40, 40]}]
    assert list_boxes(read_coco(tmp_path, annotations, 3, info=LABEL_STUDIO_INFO)) == [BOX]
    assert "labelled twice: 2" in caplog.text


def test_other_repeated_entries_are_merged_without_duplicate_boxes(tmp_path):
    bboxes = [BBOX, [21, 11, 40, 30], [120, 10, 40, 30]]
    annotations = [{"image_id": index, "bbox": bbox} for index, bbox in enumerate(bboxes)]
    assert list_boxes(read_coco(tmp_path, annotations, 3)) == [BOX, [120, 10, 160, 40]]


def test_label_studio_category_id_collision_is_rejected(tmp_path):
    categories = [{"id": 1, "name": "dog"}, {"id": 1, "name": "cat"}]
    with pytest.raises(KindofError, match="two categories have the id 1"):
        read_coco(tmp_path, [{"category_id": 1, "bbox": BBOX}], categories=categories)


def test_one_letter_classes_keep_their_case(tmp_path):
    names = ["K", "k", "Q1", "q1"]
    dataset = read_coco(tmp_path, [{"category_id": i, "bbox": BBOX} for i in range(4)], names=names)
    assert dataset.classes == list(dataset.samples[0].labels) == names
    assert find_names("k,K", names, "the data") == ["k", "K"]
    parents = dict(zip(names, ["king", "king", "queen", "queen"], strict=True))
    assert select_taxonomy(names, parents).leaves == names


def test_declared_classes_with_boxes_are_never_merged(tmp_path):
    annotations = [{"category_id": index, "bbox": BBOX} for index in range(2)]
    with pytest.raises(KindofError, match="declares 'Car' and 'car' as two classes"):
        read_coco(tmp_path, annotations, names=["Car", "car"])
    assert read_coco(tmp_path, annotations[:1], names=["Car", "car"]).classes == ["Car"]
