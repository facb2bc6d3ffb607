import json
import shutil
from dataclasses import replace

import pytest
from support.lvis import (
    BOX_A,
    BOX_B,
    BOX_C,
    CLASS_IDS,
    KNOWN,
    SYNSETS,
    TRAIN_FILE,
    UNKNOWN,
    make_image_files,
    make_lvis_json,
    write_lvis_layout,
)
from support.samples import write_files

from kindof import KindofError
from kindof.benchmarking.lvis import read_lvis, select_known_classes
from kindof.benchmarking.tasks import compute_dataset_key
from kindof.data import DataSource, InMemoryDataset
from kindof.taxonomy import normalize_name


@pytest.fixture
def lvis_directory(tmp_path):
    return write_lvis_layout(tmp_path / "data")


def test_known_class_selection_is_independent_of_order():
    assert KNOWN == ["dog", "necktie", "bat_(animal)", "pigeon"]
    assert select_known_classes(list(SYNSETS)[::-1]) == KNOWN[::-1]


def test_unknown_class_labels_do_not_affect_the_training_set(lvis_directory, tmp_path):
    content = json.loads((lvis_directory / TRAIN_FILE).read_text())
    unknown_ids = [CLASS_IDS[name] for name in UNKNOWN]
    synthetic = [
        {"image_id": image_id, "category_id": unknown_ids[0], "bbox": [3, 4, 50, 60]}
        for image_id in range(44)
    ]
    content["annotations"] = synthetic + [
        a for a in content["annotations"] if a["category_id"] not in unknown_ids
    ]
    for image in content["images"]:
        image["neg_category_ids"] = [
            image_id for image_id in image["neg_category_ids"] if image_id not in unknown_ids
        ]
        image["not_exhaustive_category_ids"] = unknown_ids[1:]
    edited = write_files(shutil.copytree(lvis_directory, tmp_path / "edited"), {TRAIN_FILE: content})

    actual, modified = (read_lvis(data, [3])[0][0].training for data in (lvis_directory, edited))
    assert compute_dataset_key(actual) == compute_dataset_key(modified)
    assert actual.classes == list(actual.senses) == KNOWN
    assert set(actual.class_ids) == set(KNOWN)
    assert set().union(*(s.exhaustive_classes for s in actual.samples)) == set(map(normalize_name, KNOWN))
    unchecked = [replace(s, exhaustive_classes=frozenset()) for s in actual.samples]
    assert compute_dataset_key(replace(actual, samples=unchecked)) != compute_dataset_key(actual)


@pytest.mark.parametrize(
    ("directories", "expected_test_ids", "rule"),
    [
        (["test", "train", "train", "val2017", "train"], [0, 3], "those outside COCO's train split"),
        (5 * ["train2017"], [0, 4], "every fourth"),
    ],
)
def test_single_annotation_file_is_split(tmp_path, directories, expected_test_ids, rule):
    images = [
        (directory, image_id, [(KNOWN[0], BOX_A), (UNKNOWN[0], BOX_B)], [], [])
        for image_id, directory in enumerate(directories)
    ]
    images[0][2].append((KNOWN[1], BOX_C))
    write_files(
        tmp_path,
        {
            "lvis/sample.json": make_lvis_json(*images, ("val2017", 9, [], [], [])),
            **make_image_files(*images),
        },
    )
    (task,), test, data_notes = read_lvis(tmp_path, [3])
    assert [int(s.id) for s in test.samples] == expected_test_ids
    assert [int(s.id) for s in task.training.samples] == [n for n in range(5) if n not in expected_test_ids]
    assert DataSource(InMemoryDataset(task.training)).get_training_split() == "all, train part"
    assert (task.classes, test.samples[0].labels) == (KNOWN[:1], (KNOWN[0], UNKNOWN[0]))
    assert data_notes == [
        "Not LVIS's own split: there is only lvis/all, and 5 of its 6 images were found."
        f" 2 are the test set ({rule}), and 3 are for training.",
        "4 of the 6 classes are known, by a fixed split.",
        "3 of them have no training box, and count as neither known nor unknown.",
    ]


@pytest.mark.parametrize(
    ("image_count", "message"), [(0, "put COCO's in a sibling directory"), (1, "add LVIS's train file")]
)
def test_single_file_without_training_images_is_rejected(tmp_path, image_count, message):
    image = ("val2017", 1, [(KNOWN[0], BOX_A)], [], [])
    write_files(
        tmp_path, {"lvis/lvis_v1_val.json": make_lvis_json(image), **make_image_files(*[image] * image_count)}
    )
    with pytest.raises(KindofError, match=message):
        read_lvis(tmp_path, [3])
