"""The columns, class ids and absent files of YOLO labels."""

import pytest
from support.samples import write_files

from kindof import KindofError
from kindof.data import DataSource
from kindof.training.inputs.splits import merge_yolo_ids, read_training_data

SIZE = (100, 100)
BOX = "0.5 0.4 0.2 0.4"
EXPECTED_BOX = [40, 20, 60, 60]


def read_labels(root, rows, files=None):
    files = {"classes.txt": "cat\ndog", "a.jpg": SIZE, "a.txt": "\n".join(rows)} | (files or {})
    source = DataSource(write_files(root, files))
    return source.read_split(source.get_training_split())


def make_notes(**ids):
    return {"notes.json": {"categories": [{"id": id_, "name": name} for name, id_ in ids.items()]}}


@pytest.mark.parametrize(
    "rows",
    [
        [f"{BOX} 0.9 1"],
        [f"{BOX} 0.9 1", f"{BOX} 1 37", f"{BOX} 0.8"],
        [f"{BOX} 0.900 2.000"],
        [f"{BOX} 12"],
        ["0.4 0.2 0.6 0.2 0.5 0.6 0.9 1", "0.4 0.2 0.6 0.2 0.5 0.6 0.4 0.6 0.9 2"],
        ["0.4 0.2 0.6 0.2 0.6 0.6 0.4 0.6 0.9"],
    ],
)
def test_score_and_track_id_are_not_coordinates(tmp_path, rows):
    (sample,) = read_labels(tmp_path, [f"0 {row}" for row in rows]).samples
    assert sample.boxes.round(6).tolist() == [EXPECTED_BOX] * len(rows)


@pytest.mark.parametrize(
    ("rows", "expected_box"),
    [
        (["0.5 0.5 0.6 0.5 0.55 1.0"], [50, 50, 60, 100]),
        (["0.5 0.5 0.6 0.5 0.55 1", "0.1 0.1 0.3 0.1 0.2 0.4"], [50, 50, 60, 100]),
        (["0.45 0.45 0.55 0.45 0.55 0.55 0.45 0.55"] * 4, [45, 45, 55, 55]),
    ],
)
def test_polygon_that_resembles_another_layout_is_a_polygon(tmp_path, rows, expected_box):
    (sample,) = read_labels(tmp_path, [f"0 {row}" for row in rows]).samples
    assert sample.boxes[0].round(6).tolist() == expected_box


@pytest.mark.parametrize(
    "keypoints", ["0.45 0.3 0.55 0.5", "0.45 0.3 0.97 0.55 0.5 0.88", "0.45 0.3 1 0 0 0", "0.45 0.3"]
)
def test_pose_needs_kpt_shape(tmp_path, keypoints):
    rows = [f"0 {BOX} {keypoints}"] * 3
    with pytest.raises(KindofError, match=r"a\.txt, line 1: .*kpt_shape"):
        read_labels(tmp_path, rows)
    for shape, is_box in [("[2, 2]", True), ("[]", False)]:
        dataset = read_labels(tmp_path, rows, {"data.yaml": f"train: .\nnames: [cat]\nkpt_shape: {shape}"})
        assert (dataset.samples[0].boxes[0].round(6).tolist() == EXPECTED_BOX) == is_box


@pytest.mark.parametrize(
    ("files", "ids", "expected_labels"),
    [
        ({"classes.txt": "cat\n\ndog\n\n"}, [0, 1], ("cat", "dog")),
        ({"classes.txt": "cat\n\ndog"}, [0, 2], ("cat", "dog")),
        (make_notes(cat="1", dog="0"), [0, 1], ("dog", "cat")),
        (make_notes(cat="7", dog=0), [7], ("cat",)),
        (make_notes(cat=0, dgo=1), [1], ("dog",)),
    ],
)
def test_class_ids_follow_the_exporter(tmp_path, files, ids, expected_labels):
    assert read_labels(tmp_path, [f"{id_} {BOX}" for id_ in ids], files).samples[0].labels == expected_labels


@pytest.mark.parametrize(
    ("files", "expected_message"),
    [
        ({"classes.txt": "cat\n\ndog\nfox"}, "classes.txt: a blank line"),
        (make_notes(cat="0", dog=0), "notes.json: two classes have one id"),
        (make_notes(dog=0, cat=1), "classes.txt: 'cat' has the id 0, but 1"),
        (make_notes(cat=1, dog=0) | {"data.yaml": "train: .\nnames: [cat, dog]"}, "data.yaml: 'cat' has"),
    ],
)
def test_ambiguous_class_ids_are_rejected(tmp_path, files, expected_message):
    with pytest.raises(KindofError, match=expected_message):
        read_labels(tmp_path, [f"2 {BOX}"], files)


DATA_YAML = {"data.yaml": "train: .\nnames: [cat]"}
EMPTY_IMAGE = {"b.jpg": SIZE, "b.txt": ""}


@pytest.mark.parametrize(
    ("files", "unlabelled_stems", "expected_stems"),
    [
        ({}, "x", "ax"),
        (EMPTY_IMAGE | DATA_YAML, "x", "abx"),
        (EMPTY_IMAGE | DATA_YAML, "xyz", "ab"),
        (EMPTY_IMAGE, "x", "ab"),
        (make_notes(cat=0, dog=1), "xyz", "a"),
    ],
)
def test_unlabelled_images_are_told_from_empty_ones(tmp_path, files, unlabelled_stems, expected_stems):
    dataset = read_labels(tmp_path, [f"0 {BOX}"], files | {f"{stem}.jpg": SIZE for stem in unlabelled_stems})
    assert "".join(sample.path.stem for sample in dataset.samples) == expected_stems


def test_mostly_absent_labels_are_rejected(tmp_path):
    with pytest.raises(KindofError, match=r"2 of 3 images have no label file.*empty label file.*move them"):
        read_labels(tmp_path, [f"0 {BOX}"], {"x.jpg": SIZE, "y.jpg": SIZE})


def test_training_data_keeps_the_ids_of_classes_with_no_box(tmp_path):
    read_labels(tmp_path, [f"1 {BOX}"], {"classes.txt": "cat\ndog\nfox"})
    data = read_training_data([tmp_path])
    assert data.classes == ["dog"]
    assert merge_yolo_ids(data.yolo_ids, ["Dog", "owl"]) == {"cat": 0, "Dog": 1, "fox": 2, "owl": 3}


def test_yolo_ids_of_later_data_sets_are_kept_unless_in_use():
    assert merge_yolo_ids([{"cat": 0}, {"dog": 0, "fox": 5}], ["dog", "fox"]) == {
        "cat": 0,
        "fox": 5,
        "dog": 6,
    }
    assert merge_yolo_ids([], ["dog"]) == {}
