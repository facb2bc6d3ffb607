import io
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from PIL import ExifTags, Image
from support.discovery import FlatColorDetector
from support.samples import make_sample
from support.servers import UNKNOWN_CLASS_COLORS, write_discovery_directory

from kindof import Detection, Detections, KindofError, Taxonomy
from kindof.data import DataSource
from kindof.discovery import Review
from kindof.discovery.outputs import check_output_directory
from kindof.discovery.review import ReviewConflict
from kindof.discovery.review.comparison import ClassChange, compare_models
from kindof.discovery.review.decisions import Crop, ReviewImage
from kindof.discovery.review.previews import render_crop_preview, render_image_preview
from kindof.training.inputs.splits import read_training_data
from kindof.training.state import DISMISS_LABEL


@pytest.fixture
def directory(tmp_path):
    return write_discovery_directory(tmp_path)


@pytest.fixture
def review(directory):
    return Review(directory)


def read_saved_groups(directory):
    return [(group.category_ids, group.name) for group in Review(directory).groups]


def edit_groups_file(directory, mutate):
    path = directory / "groups.json"
    content = json.loads(path.read_bytes())
    mutate(content)
    path.write_text(json.dumps(content))


def test_learn_reads_the_review_decisions(directory, review):
    def count_training_boxes():
        return read_training_data([directory], incremental=True).summaries[0].boxes

    sizes = [len(group.crops) for group in review.groups]
    review.name(1, "  Traffic   cone ")
    assert count_training_boxes() == {"Traffic cone": sizes[0]}
    review.merge(2, into=1)
    review.dismiss(3)
    review.tick([1, 2], False)
    expected = {"Traffic cone": sizes[0] + sizes[1] - 2, DISMISS_LABEL: sizes[2]}
    assert count_training_boxes() == review.box_counts == expected


def test_groups_with_the_same_name_are_merged_until_reopened(directory, review):
    review.name(1, "dining table")
    review.name(3, "Dining_Table")
    assert read_saved_groups(directory) == [([1, 3], "Dining_Table"), ([2], "group 2")]
    review.name(3, "<b>x</b>")
    assert read_saved_groups(directory) == [([1, 3], "<b>x</b>"), ([2], "group 2")]
    review.reopen(1)
    assert read_saved_groups(directory) == [([number], f"group {number}") for number in (1, 2, 3)]


@pytest.mark.parametrize(
    ("names", "expected_name"),
    [({}, "group 2"), ({1: "cone"}, "cone"), ({2: "bin"}, "bin"), ({1: "cone", 2: "bin"}, "bin")],
)
def test_merge_keeps_an_existing_name(directory, review, names, expected_name):
    for number, name in names.items():
        review.name(number, name)
    review.merge(1, into=2)
    assert read_saved_groups(directory) == [([1, 2], expected_name), ([3], "group 3")]


@pytest.mark.parametrize(("group", "into"), [(1, 2), (2, 1)])
def test_merge_with_a_dismissed_group_keeps_the_name(directory, review, group, into):
    review.name(1, "cone")
    review.dismiss(2)
    review.merge(group, into)
    assert read_saved_groups(directory) == [([1, 2], "cone"), ([3], "group 3")]


def test_merged_group_stays_one_group_when_dismissed_and_reopened(directory, review):
    review.dismiss(3)
    review.merge(2, into=1)
    review.dismiss(2)
    assert read_saved_groups(directory) == [([1, 2], "dismiss"), ([3], "dismiss")]
    review.reopen(2)
    assert read_saved_groups(directory) == [([1, 2], "group 1"), ([3], "dismiss")]
    review.reopen(2)
    assert read_saved_groups(directory) == [([1], "group 1"), ([2], "group 2"), ([3], "dismiss")]


def test_client_undoes_only_its_own_decisions_that_still_apply(directory, review):
    for client, number, name in ("a", 1, "cone"), ("a", 2, "bin"), ("b", 2, "can"), ("b", 3, "box"):
        with review.lock(client):
            review.name(number, name)
    with review.lock("a"):
        with pytest.raises(ReviewConflict, match="replaced the decision to name group 2 'bin'"):
            review.undo()
        assert review.undo().description == "name group 1 'cone'"
        assert not review.can_undo
    assert read_saved_groups(directory) == [([1], "group 1"), ([2], "can"), ([3], "box")]


def test_redrawn_box_is_the_one_that_learn_reads(directory, review):
    original = json.loads(review.path.read_bytes())
    run_id = review.run_id
    review.redraw(1, (1, 2, 30, 40))
    review.redraw(1, (5, 6, 25.5, 46))
    assert Review(directory).run_id == run_id
    [sample] = (
        sample
        for sample in DataSource(directory).read_split("all").samples
        if sample.id == str(review.get_crop(1).image.id)
    )
    assert [5, 6, 25.5, 46] in sample.boxes.tolist()
    for box in (5, 6, 5, 46), (5, 6, 161, 46), (-1, 6, 25, 46), (5, 6, float("nan"), 46):
        with pytest.raises(KindofError, match="inside the 160 x 120 image"):
            review.redraw(1, box)
    review.undo()
    review.undo()
    assert json.loads(review.path.read_bytes()) == original


def test_dismissed_groups_are_not_merged(directory, review):
    review.dismiss(1)
    review.name(2, "Dismiss")
    review.reopen(1)
    assert [group.state for group in Review(directory).groups] == ["open", "dismissed", "open"]


def test_undoing_all_decisions_restores_the_original_file(directory, review):
    original = review.path.read_bytes()
    run_id = review.run_id
    for is_selected in False, True, False:
        review.tick([3, 1], is_selected)
    review.name(1, "cône")
    review.merge(3, into=1)
    review.dismiss(1)
    assert [crop.id for crop in Review(directory).get_group(3).crops if not crop.is_selected] == [1, 3]
    assert Review(directory).run_id == run_id
    with pytest.raises(KindofError, match="was modified"):
        check_output_directory(directory, overwrite=False)
    while review.can_undo:
        review.undo()
    assert review.path.read_bytes() == original


@pytest.mark.parametrize(
    ("name", "expected_message"),
    [
        (" ", "from 1 to 80 characters"),
        ("x" * 81, "from 1 to 80 characters"),
        ("a\0b", "control characters"),
        ("\ud800", "control characters"),
        ("Group 7", "reserved for unnamed groups"),
        ("Object", "reserved for unknown objects"),
        (" unknown", "reserved for unknown objects"),
        ("Animal", "one of the model's kinds"),
    ],
)
def test_invalid_class_name_is_rejected(review, name, expected_message):
    with pytest.raises(KindofError, match=expected_message):
        review.name(1, name, Taxonomy({"animal": ["dog"]}))
    assert not review.can_undo


def test_concurrent_and_external_edits_are_preserved(directory, review):
    edit_groups_file(directory, lambda content: content["categories"][2].update(name="bin", note="text"))
    reviews = [review, Review(directory)]
    crop_ids = list(range(1, 9))
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda crop_id: reviews[crop_id % 2].tick([crop_id], False), crop_ids))
    content = json.loads(review.path.read_bytes())
    assert [annotation["id"] for annotation in content["unticked"]] == crop_ids
    assert content["categories"][2] == {"id": 3, "name": "bin", "supercategory": "object", "note": "text"}


def test_failed_write_leaves_the_review_unchanged(directory, review, monkeypatch):
    def raise_disk_full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(Path, "replace", raise_disk_full)
    with pytest.raises(KindofError, match=r"not enough disk space to write .*No space left"):
        review.name(1, "cone")
    assert review.get_group(1).name == "group 1"
    assert read_saved_groups(directory)[0] == ([1], "group 1")
    assert not review.can_undo


@pytest.mark.parametrize("name", ["../photos/0.png", "images/../../a.png", "images/..\\..\\a.png", "/a.png"])
def test_file_name_outside_the_images_directory_is_rejected(directory, name):
    edit_groups_file(directory, lambda content: content["images"][0].update(file_name=name))
    with pytest.raises(KindofError, match="is outside images/"):
        Review(directory)


def test_crop_preview_shows_the_object(directory, review):
    for number, class_name in (1, "green"), (3, "yellow"):
        preview = Image.open(io.BytesIO(render_crop_preview(directory, review.get_group(number).crops[0])))
        center_color = preview.getpixel((preview.width // 2, preview.height // 2))
        assert center_color == pytest.approx(UNKNOWN_CLASS_COLORS[class_name], abs=6)


def test_previews_of_a_large_rotated_image_are_upright(tmp_path):
    upright = Image.new("RGB", (2000, 3400), "white")
    upright.paste((200, 0, 0), (0, 0, 1200, 1200))
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    upright.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "a.jpg", exif=exif)
    image = ReviewImage(id=1, file_name="a.jpg", width=2000, height=3400)
    preview = Image.open(io.BytesIO(render_image_preview(tmp_path, image)))
    crop = Image.open(io.BytesIO(render_crop_preview(tmp_path, Crop(1, image, (0, 0, 1200, 1200), True))))
    assert (preview.size, dict(preview.getexif()), crop.size) == ((941, 1600), {}, (256, 256))
    assert preview.getpixel((100, 100)) == pytest.approx((200, 0, 0), abs=6)
    assert crop.getpixel((220, 220)) == pytest.approx((200, 0, 0), abs=6)
    assert crop.getpixel((250, 250)) == pytest.approx((255, 255, 255), abs=6)


class ConstantDetector:
    classes = ("dog", "cat")
    spec = FlatColorDetector.spec

    def __init__(self, *objects):
        self.detections = tuple(Detection(box, 0.9, label, label != "animal") for label, box in objects)

    def predict(self, _):
        return Detections(None, 100, 100, self.detections)


@pytest.mark.parametrize(
    ("detections", "expected_count"),
    [
        ([], 0),
        ([("animal", (0, 0, 40, 40))], 1),  # encloses it
        ([("animal", (12, 12, 16, 16))], 1),  # a part of it
        ([("cat", (0, 0, 40, 40))], 1),  # a new known box that encloses it
        ([("dog", (0, 0, 100, 100))], 0),  # a known object that was there before
        ([("animal", (5, 5, 90, 30))], 0),  # the object of another group
        ([("animal", (18, 18, 40, 40))], 0),
    ],
)
def test_dismissed_object_is_still_reported_by_a_nested_box(detections, expected_count):
    sample = make_sample(("dismiss", (10, 10, 20, 20)), ("group 2", (5, 5, 90, 30)))
    before = ConstantDetector(("animal", (10, 10, 20, 20)), ("dog", (0, 0, 100, 100)))
    [change] = compare_models([sample], before, ConstantDetector(*detections)).changes
    assert (change.before, change.after) == (1, expected_count)


def test_comparison_counts_reviewed_and_other_detections():
    a, b, c, d, e, f = ((left, 0, left + 10, 10) for left in range(0, 60, 10))
    before = ConstantDetector(("dog", a), ("animal", b), ("dog", c), ("cat", d), ("cat", e), ("animal", f))
    after = ConstantDetector(("wolf", a), ("dog", c), ("cat", d), ("dog", e))
    sample = make_sample(("dismiss", b), ("wolf", a), ("Dog", c), ("group 4", f))
    comparison = compare_models([sample], before, after)
    assert comparison.changes == [
        ClassChange("wolf", "new", boxes=1, before=0, after=1),
        ClassChange("Dog", "improved", boxes=1, before=1, after=1),
        ClassChange("dismiss", "dismissed", boxes=1, before=1, after=0),
    ]
    assert (comparison.other_count, comparison.retained_other_count) == (2, 1)
    [(_, old_detections, new_detections)] = comparison.images
    assert [detection.label for detection in old_detections] == ["dog", "animal", "dog"]
    assert [detection.label for detection in new_detections] == ["wolf", "dog"]
