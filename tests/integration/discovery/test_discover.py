import csv
import json
import logging
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image
from support.discovery import (
    DOG,
    FOX,
    OUTLIER,
    PIZZA,
    ROCK,
    WOLF,
    FlatColorDetector,
    create_detector,
    list_group_sizes,
    make_embedding,
    write_collection,
    write_image,
)
from support.paths import TESTS_DIRECTORY

import kindof
from kindof import Detector, KindofError
from kindof.cli import run_command
from kindof.config import ModelSpec
from kindof.data import DataSource
from kindof.discovery import Review
from kindof.model.feature_memory import NO_CLASS, FeatureMemory
from kindof.portable.image_io import read_image


@pytest.fixture
def detector(tmp_path):
    return create_detector(tmp_path / "model")


@pytest.fixture
def collection(tmp_path):
    return write_collection(tmp_path / "collection")


@pytest.fixture
def output_directory(tmp_path):
    return tmp_path / "discovery"


def read_table(output_directory):
    with (output_directory / "objects.csv").open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def list_sheets(output_directory):
    return sorted(path.name for path in (output_directory / "sheets").iterdir())


def test_groups_are_ranked_and_readable_as_a_dataset(collection, output_directory, detector):
    discovery = kindof.discover(collection, output_directory, model=detector)
    assert discovery.images == 10
    assert list_group_sizes(discovery) == [("animal", 5), ("=food", 3)]
    assert [instance.picture.path.name for instance in discovery.rare] == ["rare.png"]

    source = DataSource(output_directory)
    dataset = source.read_split(source.get_training_split())
    assert dataset.supercategories == {"group 1": "animal", "group 2": "=food"}
    annotations = {
        sample.path.resolve().relative_to(collection).as_posix(): (*sample.labels, *sample.boxes[0])
        for sample in dataset.samples
    }
    foxes = {f"north [1]/{n}.png": ("group 1", 10, 10, 30, 40) for n in range(5)}
    assert annotations == foxes | {f"süd/{n}.png": ("group 2", 50, 10, 70, 40) for n in range(3)}
    assert all(sample.path.is_symlink() for sample in dataset.samples)


def test_format_1_directory_keeps_its_review_and_stored_detections(tmp_path, monkeypatch):
    shutil.unpack_archive(TESTS_DIRECTORY / "stored" / "discovery-format-1.zip", tmp_path)
    monkeypatch.chdir(tmp_path)
    review = Review("discovery")
    assert review.box_counts == {"fox": 4, "dismiss": 3}
    assert review.run_id == "20afe51f9aaf"  # which `lesson.json` refers to

    review.reopen(1)
    review.reopen(2)
    review.tick([2])
    table = Path("discovery/objects.csv").read_bytes()
    detector = FlatColorDetector("model")
    detector.spec = ModelSpec.load(Path("model"))
    kindof.discover("images", "discovery", model=detector)
    assert detector.call_count == 0
    assert Path("discovery/groups.json").read_bytes() == Path("unreviewed.json").read_bytes()
    assert Path("discovery/objects.csv").read_bytes() == table


@pytest.mark.parametrize("threshold", [None, 0.3])
def test_stores_contain_no_crops(tmp_path, monkeypatch, threshold):
    shutil.unpack_archive(TESTS_DIRECTORY / "stored" / "discovery-format-1.zip", tmp_path)
    monkeypatch.chdir(tmp_path)

    def count_jpegs():
        return sum(path.read_bytes().count(b"JFIF") for path in Path("discovery/.passes").iterdir())

    assert count_jpegs()
    write_image(Path("images/new.png"), (FOX, 9, 10))
    detector = FlatColorDetector("model")
    detector.spec = ModelSpec.load(Path("model"))
    kindof.discover("images", "discovery", model=detector, threshold=threshold, overwrite=True)
    assert not count_jpegs()


def test_image_deleted_during_detection_leaves_a_blank_tile(tmp_path, output_directory, detector):
    write_image(tmp_path / "a.png", (OUTLIER, 200, 10))
    detector.on_call = lambda _: (tmp_path / "a.png").unlink()
    kindof.discover(tmp_path / "a.png", output_directory, model=detector)
    assert read_image(output_directory / "sheets" / "rare.jpg").getpixel((70, 100)) == (255, 255, 255)


def test_images_are_copied_if_symlinks_are_unavailable(collection, output_directory, detector, monkeypatch):
    def raise_permission_error(*_):
        raise PermissionError

    monkeypatch.setattr(Path, "symlink_to", raise_permission_error)
    kindof.discover(collection, output_directory, model=detector)
    assert (output_directory / "images/süd/0.png").read_bytes() == (collection / "süd/0.png").read_bytes()

    shutil.rmtree(collection / "süd")
    (output_directory / "images/süd/notes.txt").write_text("user data")
    kindof.discover(collection, output_directory, model=detector)
    assert [path.name for path in output_directory.glob("images/süd/*")] == ["notes.txt"]


def test_table_escapes_formulas_and_matches_annotation_ids(
    collection, output_directory, detector, monkeypatch
):
    monkeypatch.chdir(collection)
    Path("rare.png").rename("=1+1.png")
    kindof.discover(".", output_directory, model=detector)
    rows = read_table(output_directory)
    assert [(row["group"], row["kind"]) for row in rows[4:6]] == [
        ("group 1", "animal"),
        ("group 2", "'=food"),
    ]
    assert ",".join(rows[-1].values()) == "9,rare,object,'=1+1.png,10.0,10.0,30.0,40.0,0.5,1"
    annotations = json.loads((output_directory / "groups.json").read_bytes())["annotations"]
    expected = [(row["number"], row["group"]) for row in rows[:-1]]
    assert [(str(entry["id"]), f"group {entry['category_id']}") for entry in annotations] == expected


@pytest.mark.parametrize("size", [(120, 80), (2400, 1000)])
def test_sheet_shows_the_crop(tmp_path, output_directory, detector, size):
    image = Image.new("RGB", size, "white")
    image.paste((OUTLIER, 200, 0), (size[0] // 2, size[1] // 4, size[0] * 3 // 4, size[1] * 3 // 4))
    image.save(tmp_path / "a.png")
    kindof.discover(tmp_path / "a.png", output_directory, model=detector)
    sheet = read_image(output_directory / "sheets" / "rare.jpg")
    assert sheet.getpixel((70, 100)) == pytest.approx((OUTLIER, 200, 0), abs=8)
    assert sheet.getpixel((204, 100)) == (255, 255, 255)


@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_exif_orientation_is_applied_once(tmp_path, output_directory, detector, suffix):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    write_image(tmp_path / f"a.{suffix}", (FOX, 0, 10), exif=exif)
    kindof.discover(tmp_path / f"a.{suffix}", output_directory, model=detector, min_size=1)
    [sample] = DataSource(output_directory).read_split("all").samples
    assert (sample.width, sample.height, sample.boxes.tolist()) == (80, 120, [[40, 10, 70, 30]])


@pytest.mark.parametrize(
    ("options", "expected_groups", "rare_count"),
    [
        ({"kind": "Animal"}, [("animal", 5)], 0),
        ({"kind": "=food,object"}, [("=food", 3)], 1),
        ({"min_size": 4}, [("animal", 5)], 4),
        ({"similarity": 0.8}, [], 9),
    ],
)
def test_regrouping_reuses_the_store_and_removes_stale_files(
    collection, output_directory, detector, options, expected_groups, rare_count
):
    kindof.discover(collection, output_directory, model=detector)
    discovery = kindof.discover(collection, output_directory, model=detector, **options)
    assert detector.call_count == 10
    assert list_group_sizes(discovery) == expected_groups
    assert len(discovery.rare) == rare_count
    expected_sheets = ["group-001.jpg"] * len(expected_groups) + (["rare.jpg"] if rare_count else [])
    assert list_sheets(output_directory) == expected_sheets
    assert len(list(output_directory.glob("images/**/*.png"))) == sum(size for _, size in expected_groups)


def test_changed_image_model_or_threshold_invalidates_the_store(collection, output_directory, detector):
    kindof.discover(collection, output_directory, model=detector)
    write_image(collection / "north [1]" / "0.png", (PIZZA, 30, 10))
    (collection / "north [1]" / "1.png").unlink()
    discovery = kindof.discover(collection, output_directory, model=detector)
    assert list_group_sizes(discovery) == [("=food", 4), ("animal", 3)]
    assert detector.call_count == 11
    kindof.discover(collection, output_directory, model=detector, threshold=0.3)
    assert detector.call_count == 20
    (detector.model_directory / "model.safetensors").write_bytes(b"second")
    kindof.discover(collection, output_directory, model=detector)
    assert detector.call_count == 29


def test_interrupted_run_resumes(collection, output_directory, detector, tmp_path):
    def interrupt_at_fifth_image(index):
        if index == 4:
            raise KeyboardInterrupt

    interrupted = FlatColorDetector(detector.model_directory, interrupt_at_fifth_image)
    with pytest.raises(KeyboardInterrupt):
        kindof.discover(collection, output_directory, model=interrupted)
    kindof.discover(collection, output_directory, model=detector)
    assert detector.call_count == 6
    kindof.discover(collection, tmp_path / "expected", model=detector)
    assert (output_directory / "groups.json").read_bytes() == (tmp_path / "expected/groups.json").read_bytes()


def test_damaged_store_is_reported(collection, output_directory, detector):
    kindof.discover(collection, output_directory, model=detector)
    next(output_directory.glob(".passes/*.sqlite")).write_bytes(b"?" * 5000)
    with pytest.raises(KindofError, match="sqlite is damaged; delete it"):
        kindof.discover(collection, output_directory, model=detector)


@pytest.mark.parametrize("name", ["groups.json", "objects.csv"])
def test_edited_file_is_replaced_only_with_overwrite(collection, output_directory, detector, name):
    kindof.discover(collection, output_directory, model=detector)
    path = output_directory / name
    original = path.read_bytes()
    edited = original.replace(b"group 1", b"fox")
    path.write_bytes(edited)
    with pytest.raises(KindofError, match=f"{name} was modified"):
        kindof.discover(collection, output_directory, model=detector)
    assert path.read_bytes() == edited
    kindof.discover(collection, output_directory, model=detector, overwrite=True)
    assert path.read_bytes() == original


def test_edit_made_during_detection_is_preserved(collection, output_directory, detector):
    detector.on_call = lambda _: (output_directory / "groups.json").write_text("user data")
    with pytest.raises(KindofError, match="add --overwrite"):
        kindof.discover(collection, output_directory, model=detector)
    assert (output_directory / "groups.json").read_text() == "user data"


def test_unrelated_images_directory_is_never_replaced(collection, output_directory, detector):
    shutil.copytree(collection, output_directory / "images")
    with pytest.raises(KindofError, match="was not written by discover"):
        kindof.discover(output_directory / "images", output_directory, model=detector, overwrite=True)


@pytest.mark.parametrize("output_names", [("first", "first"), (".", "."), ("first", "second")])
def test_output_is_not_read_as_input(collection, detector, output_names):
    for name in output_names:
        discovery = kindof.discover(collection, collection / name, model=detector)
        assert discovery.images == 10
        assert {member.frames for group in discovery.groups for member in group.members} == {1}


def test_recurring_objects_rank_above_a_static_object(tmp_path, output_directory, detector):
    for index in range(500):
        foxes = [(FOX, index // 100, 30 + index // 50)] if index % 100 == 0 else []
        write_image(tmp_path / "camera" / f"{index}.png", (ROCK, 99, 80 + index % 3), *foxes)
    discovery = kindof.discover(tmp_path / "camera", output_directory, model=detector)
    assert [[member.frames for member in group.members] for group in discovery.groups] == [[1] * 5, [500]]
    rows = read_table(output_directory)
    assert [(row["group"], row["frames"]) for row in rows[4:]] == [("group 1", "1"), ("group 2", "500")]


def test_misclassified_known_object_is_atypical(collection, output_directory, detector, caplog):
    with caplog.at_level(logging.INFO, "kindof"):
        assert kindof.discover(collection, output_directory, model=detector).atypical == []
    assert "stores no exemplars" in caplog.text
    exemplars = [make_embedding(DOG, 21 + n % 2) for n in range(6)] + [make_embedding(WOLF, 22)] * 6
    memory = FeatureMemory(np.tile(exemplars, 4), np.zeros((12, 6)), np.repeat([0, NO_CLASS], 6))
    memory.save(detector.model_directory)
    discovery = kindof.discover(collection, output_directory, model=detector)
    assert [instance.detection.box for instance in discovery.atypical] == [(70, 10, 90, 40)]
    last_row = read_table(output_directory)[-1]
    assert (last_row["group"], last_row["kind"]) == ("atypical", "dog")
    assert "atypical.jpg" in list_sheets(output_directory)


def test_collection_without_detections_gives_empty_outputs(collection, output_directory, detector):
    discovery = kindof.discover(collection / "empty.png", output_directory, model=detector)
    assert (discovery.images, discovery.groups, discovery.rare) == (1, [], [])
    assert read_table(output_directory) == []


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({"kind": "animl"}, "nearest are: animal"),
        ({"similarity": 60}, "between 0 and 1"),
        ({"min_size": 0}, "1 or more"),
        ({"threshold": 2}, "from 0 to 1"),
    ],
)
def test_invalid_options_are_rejected_before_writing(
    collection, output_directory, detector, options, expected_message
):
    with pytest.raises(KindofError, match=expected_message):
        kindof.discover(collection, output_directory, model=detector, **options)
    assert not output_directory.exists()


def test_unreadable_image_is_reported_and_skipped(
    collection, output_directory, detector, monkeypatch, capsys
):
    monkeypatch.setattr(Detector, "load", lambda *_, **__: detector)
    (collection / "invalid.jpg").write_text("text")
    assert run_command(["discover", str(collection), "--out", str(output_directory), "--kind", "animal"]) == 1
    stderr = capsys.readouterr().err
    assert "invalid.jpg: not an image" in stderr
    assert "group 1: 5 of unknown animal" in stderr
    assert run_command(["discover", str(collection / "invalid.jpg"), "--out", str(output_directory)]) == 1
    assert len(read_table(output_directory)) == 5


def test_trained_model_groups_the_boxes_that_it_predicts(shapes_model, shapes_data, output_directory):
    detector = Detector.load(shapes_model, compiled=False)
    discovery = kindof.discover(
        shapes_data / "test", output_directory, model=detector, threshold=0, min_size=2
    )
    assert discovery.images == 20
    member = discovery.groups[0].members[0]
    assert member.detection in detector.predict(member.picture.path, threshold=0).unknown
    assert DataSource(output_directory).read_split("all").classes == [
        group.name for group in discovery.groups
    ]


def write_labelled_collection(root):
    """Write 4 images with a fox and a pizza, in a COCO data set that labels the foxes, one as a crowd."""
    for index in range(4):
        write_image(root / f"{index}.png", (FOX, index, 10), (PIZZA, 10 + index, 50))
    annotations = [{"image_id": index, "category_id": 1, "bbox": [12, 10, 20, 30]} for index in range(3)]
    annotations.append({"image_id": 3, "category_id": 1, "bbox": [0, 0, 45, 80], "iscrowd": 1})
    images = [{"id": index, "file_name": f"{index}.png"} for index in range(4)]
    content = {"images": images, "annotations": annotations, "categories": [{"id": 1, "name": "fox"}]}
    (root / "labels.json").write_text(json.dumps(content))
    return root


@pytest.mark.parametrize(
    ("source", "expected"),
    [("", [("=food", 4)]), ("labels.json", [("=food", 4)]), ("*.png", [("=food", 4), ("animal", 4)])],
)
def test_labelled_objects_are_omitted_from_a_data_set(tmp_path, detector, source, expected):
    root = write_labelled_collection(tmp_path / "data")
    discovery = kindof.discover(root / source, tmp_path / "out", model=detector, min_size=1)
    assert sorted(list_group_sizes(discovery)) == expected


def test_previous_groups_inside_the_collection_are_not_labels(collection, detector):
    first, second = (kindof.discover(collection, collection / "out", model=detector) for _ in range(2))
    assert list_group_sizes(first) == list_group_sizes(second) == [("animal", 5), ("=food", 3)]
