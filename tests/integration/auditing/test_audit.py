"""`audit` with a stub detector, whose queries are the flat rectangles of an image."""

import json
import shutil
import subprocess
import sys
import tracemalloc
from dataclasses import replace
from xml.etree import ElementTree

import numpy as np
import pytest
from pycocotools.coco import COCO
from support.discovery import DOG, EMBEDDING_WIDTH, FOX, PIZZA, ROCK, FlatColorDetector, write_image

import kindof
from kindof import KindofError
from kindof.auditing import Finding, heads, read_findings, write_corrected_dataset
from kindof.cli import run_command
from kindof.data import DataSource
from kindof.data.fingerprints import ImageRole, SeenImage, get_digest_prefix
from kindof.inference.label_tree import build_postprocessor
from kindof.portable.outputs import GraphOutputs
from kindof.system.filesystem import compute_file_digest, list_files

LEFT = (10, 10, 30, 40)
MIDDLE = (50, 10, 70, 40)
RIGHT = (90, 10, 110, 40)
CLASS_IDS = {"Dog": 18, "fox": 3, "pizza": 59}


class QueryDetector(FlatColorDetector):
    """Knows dogs, and outputs every other rectangle as an unknown. Its last query is padding."""

    postprocessor = build_postprocessor(FlatColorDetector.spec, (), FlatColorDetector.taxonomy)

    def run_model(self, source):
        image = super().run_model(source)
        detections, embeddings = self.postprocess_with_embeddings(image)
        is_dog = np.array([*(detection.known for detection in detections), False], np.float32)
        boxes = np.array([*(detection.box for detection in detections), (0, 0, 0, 0)], np.float32)
        embeddings = np.pad(embeddings, [(0, 1), (0, 0)])
        fields = dict.fromkeys(GraphOutputs._fields, np.zeros((len(boxes), 0), np.float32))
        fields["boxes"] = boxes / np.float32([image.width, image.height] * 2)
        fields["nodes"] = np.outer(is_dog, [1, 1, 0]).astype(np.float32)
        fields |= {"known": 0.98 * is_dog, "unknown": np.full_like(is_dog, 0.9), "embeddings": embeddings}
        return image._replace(outputs=GraphOutputs(**fields))


@pytest.fixture
def detector(tmp_path, monkeypatch):
    monkeypatch.setattr(heads, "_HIDDEN_WIDTH", 8)
    monkeypatch.setattr(heads, "_BATCH_SIZE", 16)
    monkeypatch.setattr(heads, "_MIN_STEPS", 100)
    monkeypatch.setattr(heads, "_INPUT_NOISE", 0.2)  # a category is a single channel
    monkeypatch.setattr(heads, "_LEARNING_RATE", 0.02)
    (tmp_path / "model").mkdir()
    (tmp_path / "model" / "model.safetensors").write_bytes(b"stub")
    return QueryDetector(tmp_path / "model")


def write_dataset(root, images):
    """Write a COCO data set. Each of `images` is its categories from the left, and its annotations."""
    content = {"images": [], "annotations": []}
    content["categories"] = [{"id": id_, "name": name} for name, id_ in CLASS_IDS.items()]
    for index, (categories, annotations) in enumerate(images):
        objects = [(category, index % 250, 10 + 40 * slot) for slot, category in enumerate(categories)]
        write_image(root / f"{index}.png", *objects)
        content["images"].append({"id": index, "file_name": f"{index}.png"})
        for name, (left, top, right, bottom), *fields in annotations:
            bbox = [left, top, right - left, bottom - top]
            record = {"image_id": index, "category_id": CLASS_IDS[name], "bbox": bbox}
            content["annotations"].append(record | dict(*fields))
    (root / "labels.json").write_text(json.dumps(content))
    return root


@pytest.fixture
def data(tmp_path):
    """Dogs, of which one is unlabelled, one displaced and one labelled twice, and a rock in three images."""
    dog = "Dog", LEFT
    images = [
        ([DOG, ROCK], []),
        ([DOG, ROCK], [("Dog", (16, 19, 36, 49))]),
        ([DOG, ROCK], [dog, dog]),
        ([DOG], [("Dog", LEFT, {"area": 321}), ("Dog", (50, 0, 120, 80), {"iscrowd": 1})]),
        ([], []),
    ]
    return write_dataset(tmp_path / "data", images)


def read_objects(root):
    source = DataSource(root)
    return {
        sample.path.name: list(zip(sample.labels, map(tuple, sample.boxes.round(2).tolist()), strict=True))
        for sample in source.read_split(source.splits[0]).samples
    }


def read_files(root):
    return {path: path.read_bytes() for path in list_files(root)}


def test_findings_are_ranked_drawn_and_applied_to_a_copy(data, detector, tmp_path):
    original_files = read_files(data)
    result = kindof.audit(data, tmp_path / "out", model=detector)

    records = list(map(json.loads, (tmp_path / "out/findings.jsonl").read_text().splitlines()))
    assert [record["id"] for record in records] == list(range(1, len(records) + 1))
    assert [record["score"] for record in records] == sorted((r["score"] for r in records), reverse=True)
    assert {(r["image"], r["kind"], tuple(r["box"]), r["label"]) for r in records if r["score"] > 0.5} == {
        ("0.png", "missing", LEFT, "Dog"),
        ("1.png", "bad_box", LEFT, "Dog"),
        ("2.png", "duplicate", LEFT, "Dog"),
        *((f"{index}.png", "unknown", MIDDLE, "object") for index in range(3)),
    }
    assert (result.images, result.counts["unknown"], result.cross_validated_classes) == (5, 3, [])
    sheet_names = {path.stem for path in list_files(tmp_path / "out/sheets")}
    assert sheet_names == {"missing", "bad_box", "duplicate", "unknown-01"}
    coco = COCO(tmp_path / "out/corrected/annotations/instances_train.json")
    fields = [
        (a["image_id"], a["category_id"], a["bbox"], a.get("area"), a.get("iscrowd"))
        for a in coco.anns.values()
    ]
    assert fields == [
        (0, 18, [10, 10, 20, 30], 600, 0),
        (1, 18, [10, 10, 20, 30], 600, None),
        (2, 18, [10, 10, 20, 30], None, None),
        (3, 18, [10, 10, 20, 30], 321, None),
        (3, 18, [50, 0, 70, 80], None, 1),
    ]
    assert read_files(data) == original_files


@pytest.mark.parametrize("format", ["yolo", "voc", "label-studio"])
def test_corrected_copy_can_be_audited_in_its_format(data, detector, tmp_path, format):
    kindof.audit(data, tmp_path / "first", model=detector, format=format)
    result = kindof.audit(tmp_path / "first/corrected", tmp_path / "second", model=detector, threshold=1)
    assert DataSource(tmp_path / "second/corrected").format == format.replace("-", "_")
    crowd = [("Dog", (50, 0, 120, 80))] if format == "voc" else []
    expected = {f"{index}.png": [("Dog", LEFT)] for index in range(4)} | {"4.png": []}
    assert read_objects(tmp_path / "second/corrected") == expected | {"3.png": [("Dog", LEFT), *crowd]}
    assert result.counts["missing"] == result.counts["bad_box"] == result.counts["duplicate"] == 0


def test_classes_that_the_model_lacks_are_cross_validated(detector, tmp_path):
    correct = [("Dog", LEFT), ("fox", MIDDLE), ("pizza", RIGHT)]
    labels = [[*correct[:2], ("fox", RIGHT)], [correct[0], correct[2]], *[correct] * 28]
    data = write_dataset(tmp_path / "data", [([DOG, FOX, PIZZA], annotations) for annotations in labels])
    result = kindof.audit(data, tmp_path / "out", model=detector)
    assert result.cross_validated_classes == ["fox", "pizza"]
    first_findings = {item.kind: item for item in reversed(list(result.read_findings()))}
    assert {(item.kind, item.image, item.box, item.label) for item in first_findings.values()} == {
        ("wrong_class", "0.png", RIGHT, "pizza"),
        ("missing", "1.png", MIDDLE, "fox"),
    }


def test_head_does_not_score_the_image_that_it_was_trained_on(detector, tmp_path):
    data = write_dataset(tmp_path / "data", [([FOX, FOX], [("fox", LEFT)])])
    assert kindof.audit(data, tmp_path / "out", model=detector).counts["missing"] == 0


def test_rare_class_that_resembles_a_known_one_is_not_renamed_in_the_copy(detector, tmp_path):
    data = write_dataset(tmp_path / "data", [([DOG, DOG], [("Dog", LEFT), ("fox", MIDDLE)])])
    [finding, *_] = kindof.audit(data, tmp_path / "out", model=detector, threshold=0.5).read_findings()
    assert (finding.original_label, finding.label) == ("fox", "Dog") and finding.score > 0.5
    assert read_objects(tmp_path / "out/corrected") == read_objects(data)


def test_class_with_a_known_name_but_another_meaning_is_cross_validated(detector, tmp_path):
    data = write_dataset(tmp_path / "data", [([PIZZA], [("Dog", LEFT)])] * 20)
    assert kindof.audit(data, tmp_path / "out", model=detector).cross_validated_classes == ["Dog"]


def test_second_run_needs_overwrite_and_reuses_the_queries(data, detector, tmp_path):
    out = tmp_path / "out"
    first = kindof.audit(data, out, model=detector)
    (out / "decisions.json").write_text("{}")
    with pytest.raises(KindofError, match="add --overwrite"):
        kindof.audit(data, out, model=detector)
    assert kindof.audit(data, out, model=detector, overwrite=True) == first
    assert detector.call_count == 5 and not (out / "decisions.json").exists()


def test_output_directory_cannot_overlap_the_data_or_other_files(data, detector, tmp_path):
    kindof.audit(data, tmp_path / "out", model=detector)
    shutil.copytree(data, tmp_path / "other/corrected")
    for source, out, message in [
        (data, data / "audit", "is inside"),
        (data / "labels.json", data / "audit", "is inside"),
        (tmp_path / "out/corrected", tmp_path / "out", "contains the input"),
        (data, tmp_path / "other", "was not written by audit"),
    ]:
        with pytest.raises(KindofError, match=message):
            kindof.audit(source, out, model=detector, overwrite=True)


def test_command_reports_counts_and_skips_a_damaged_image(data, detector, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(kindof.Detector, "load", lambda *_, **__: detector)
    (data / "3.png").write_bytes((data / "3.png").read_bytes()[:80])
    assert run_command(["audit", str(data), "--out", str(tmp_path / "out")]) == 1
    output = capsys.readouterr()
    assert ["missing", "1", "1"] in map(str.split, output.out.splitlines())
    assert "3.png" in output.err and "Audited 4 images" in output.err


def test_chosen_findings_are_applied_with_redrawn_boxes_and_new_classes(data, detector, tmp_path):
    out = tmp_path / "out"
    kindof.audit(data, out, model=detector)
    findings = {(item.kind, item.image): item for item in read_findings(out)}
    bad_box = findings["bad_box", "1.png"]
    chosen = [
        replace(findings["unknown", "0.png"], label="rock"),
        replace(bad_box, box=(1, 2, 33, 999)),
        replace(bad_box, kind="wrong_class", box=bad_box.original_box, label="FOX"),
    ]
    objects = read_objects(write_corrected_dataset(out, chosen))
    assert objects["0.png"] == [("rock", MIDDLE)]
    assert objects["1.png"] == [("fox", (1, 2, 33, 80))]
    assert objects["2.png"] == [("Dog", LEFT)] * 2
    assert read_objects(write_corrected_dataset(out, [])) == read_objects(data)


def test_invalid_finding_or_edited_copy_changes_no_file(data, detector, tmp_path):
    out = tmp_path / "out"
    kindof.audit(data, out, model=detector)
    files = read_files(out)
    valid = Finding(image="0.png", kind="missing", box=LEFT, label="Dog", score=1)
    for changes, message in [
        ({"box": (5, 5, 5, float("nan"))}, "no area"),
        ({"label": " "}, "empty label"),
        ({"image": "absent.png"}, "is not in"),
        ({"kind": "spurious", "annotation": 0}, "annotation=0"),
    ]:
        with pytest.raises(KindofError, match=message):
            write_corrected_dataset(out, [replace(valid, **changes)])
    assert read_files(out) == files
    (out / "corrected/annotations/instances_train.json").write_text("{}")
    with pytest.raises(KindofError, match="has been edited"):
        write_corrected_dataset(out, [valid])


def test_image_with_too_many_objects_is_rejected(data, detector, tmp_path, monkeypatch):
    monkeypatch.setattr("kindof.auditing.audit_dataset._MAX_IMAGE_OBJECTS", 1)
    with pytest.raises(KindofError, match=r"2\.png has 2 objects"):
        kindof.audit(data, tmp_path / "out", model=detector)


def test_queries_are_not_held_in_memory(detector, tmp_path):
    run_model = detector.run_model

    def run_with_many_queries(source):
        image = run_model(source)
        return image._replace(outputs=image.outputs.map_arrays(lambda array: array.repeat(100, axis=0)))

    detector.run_model = run_with_many_queries
    peaks = []
    for count in (1, 2, 14):  # the first run imports modules
        data = write_dataset(tmp_path / f"data{len(peaks)}", [([DOG], [("Dog", LEFT)])] * count)
        tracemalloc.start()
        kindof.audit(data, tmp_path / f"out{len(peaks)}", model=detector)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] - peaks[1] < 12 * 100 * EMBEDDING_WIDTH / 3


def test_auditing_imports_no_pytorch():
    code = "import sys, kindof.auditing; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_transformer_model_finds_a_swapped_class(pretrained_model, shapes_data, tmp_path):
    data = shutil.copytree(shapes_data / "test", tmp_path / "data")
    content = json.loads((data / "_annotations.coco.json").read_text())
    annotation = content["annotations"][0]
    names = {category["id"]: category["name"] for category in content["categories"]}
    expected_label = names.pop(annotation["category_id"])
    [annotation["category_id"]] = names
    (data / "_annotations.coco.json").write_text(json.dumps(content))
    model = kindof.Detector.load(pretrained_model, device="cpu", compiled=False)
    findings = kindof.audit(data, tmp_path / "out", model=model).read_findings()
    finding = next(item for item in findings if item.kind == "wrong_class")
    assert (finding.image, finding.annotation, finding.label) == ("0.png", 0, expected_label)


def test_coco_copy_keeps_everything_that_no_finding_changes(data, detector, tmp_path):
    (data / "camera 1").mkdir()
    (data / "0.png").rename(data / "camera 1/0.PNG")
    content = json.loads((data / "labels.json").read_text())
    content["info"] = {"version": "7"}
    content["images"][0] |= {"file_name": "camera 1/0.PNG", "license": 4}
    content["categories"][0]["supercategory"] = "animal"
    content["annotations"].insert(0, {"image_id": 1, "category_id": 3, "bbox": [5, 5, 0, 0]})
    for id_, annotation in enumerate(content["annotations"], 500):
        annotation |= {"id": id_, "segmentation": [[1, 2, 3, 4, 5, id_]], "attributes": {"name": "Rex"}}
    (data / "labels.json").write_text(json.dumps(content))
    kindof.audit(data, tmp_path / "out", model=detector)

    empty, displaced, first, _, *others = content["annotations"]
    box = {"bbox": [10, 10, 20, 30]}
    added = {
        "id": 506,
        "image_id": 0,
        "category_id": 18,
        "area": 600,
        "iscrowd": 0,
        "segmentation": [],
        **box,
    }
    expected = content | {"annotations": [added, empty, displaced | box, first, *others]}
    assert json.loads((tmp_path / "out/corrected/annotations/instances_train.json").read_text()) == expected
    assert read_objects(tmp_path / "out/corrected")["0.PNG"] == [("Dog", LEFT)]
    (data / "labels.json").unlink()  # the labels as audited are in the audit directory
    root = write_corrected_dataset(tmp_path / "out", [])
    assert json.loads((root / "annotations/instances_train.json").read_text()) == content


def test_voc_copy_keeps_attributes_and_parts(detector, tmp_path):
    write_image(tmp_path / "data/a.png", (DOG, 0, 10), (DOG, 1, 90))
    corners = "<xmin>16</xmin><ymin>19</ymin><xmax>36</xmax><ymax>49</ymax>"
    (tmp_path / "data/a.xml").write_text(
        "<annotation><owner>Ada</owner><object><name>dog</name></object><object><name>dog</name>"
        f"<pose>Left</pose><part><name>head</name></part><bndbox>{corners}</bndbox></object></annotation>"
    )
    kindof.audit(tmp_path / "data", tmp_path / "out", model=detector)
    assert read_objects(tmp_path / "out/corrected") == {"a.png": [("dog", LEFT), ("dog", RIGHT)]}
    root = ElementTree.parse(tmp_path / "out/corrected/Annotations/a.xml")
    assert [item.findtext("pose") for item in root.findall("object")] == [None, "Left", "Unspecified"]
    assert (root.findtext("owner"), root.findtext("object/part/name")) == ("Ada", "head")


@pytest.mark.parametrize(
    ("config", "row", "moved_row", "added_row"),
    [
        ("", "0 .3 .3 .2 .2 .9 7", "0 .75 .75 .5 .5 .9 7", "1 .25 .25 .5 .5"),
        ("", "0 .2 .2 .4 .2 .4 .3 .3 .4", "0 .5 .5 1 .5 1 .75 .75 1", "1 0 0 .5 0 .5 .5 0 .5"),
        ("kpt_shape: [1, 3]\n", "0 .3 .3 .2 .2 .3 .3 2", "0 .75 .75 .5 .5 .3 .3 2", "1 .25 .25 .5 .5 0 0 0"),
    ],
    ids=["tracked", "polygon", "pose"],
)
def test_yolo_copy_keeps_the_shape_of_its_rows(detector, tmp_path, config, row, moved_row, added_row):
    write_image(tmp_path / "data/images/a.png", (DOG, 0, 10))
    (tmp_path / "data/images/a.txt").write_text(f"{row}\n{row}\n")
    (tmp_path / "data/data.yaml").write_text(f"train: images\nnames: [dog]\n{config}")
    kindof.audit(tmp_path / "data/data.yaml", tmp_path / "out", model=detector)
    moved = Finding(image="a.png", kind="bad_box", box=(60, 40, 120, 80), label="dog", score=1, annotation=1)
    added = Finding(image="a.png", kind="missing", box=(0, 0, 60, 40), label="fox", score=1)
    root = write_corrected_dataset(tmp_path / "out", [moved, added])
    first, *others = (root / "labels/train/a.txt").read_text().splitlines()
    assert first == row
    for actual, expected in zip(others, [moved_row, added_row], strict=True):
        assert list(map(float, actual.split())) == list(map(float, expected.split()))
    assert read_objects(root)["a.png"][1:] == [("dog", moved.box), ("fox", added.box)]


@pytest.mark.parametrize("format", ["coco", "yolo", "voc", "label-studio"])
def test_markup_and_control_characters_in_a_class_name_stay_text(data, detector, tmp_path, format):
    kindof.audit(data, tmp_path / "out", model=detector, format=format)
    finding = Finding(image="4.png", kind="missing", box=LEFT, label='<b>&"\x07": #../x', score=1)
    root = write_corrected_dataset(tmp_path / "out", [finding])
    assert read_objects(root)["4.png"] == [('<b>&"": #../x', LEFT)]


def test_training_images_with_no_recorded_role_are_reported(data, detector, tmp_path, monkeypatch, capsys):
    roles = ImageRole.TRAINING, ImageRole.UNRECORDED, ImageRole.VALIDATION
    prefixes = [get_digest_prefix(compute_file_digest(data / f"{index}.png")) for index in range(3)]
    rows = [SeenImage(prefix, 0, role) for prefix, role in zip(prefixes, roles, strict=True)]
    monkeypatch.setattr("kindof.auditing.audit_dataset.load_fingerprints", lambda _: rows)
    monkeypatch.setattr(kindof.Detector, "load", lambda *_, **__: detector)
    run_command(["audit", str(data), "--out", str(tmp_path / "out")])
    assert "has 2 of these 5 images" in capsys.readouterr().err
