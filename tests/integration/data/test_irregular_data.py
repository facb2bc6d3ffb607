"""Every verb gives the same result for irregular files as for plain files with equal pixels and boxes."""

import json
import shutil
from functools import partial
from xml.sax.saxutils import escape

import numpy as np
import pytest
from PIL import Image
from support.recipes import make_tiny_recipe
from support.samples import make_shape_images, write_files
from support.training import shorten_training

import kindof
from kindof import Detector, KindofError, Taxonomy
from kindof.benchmarking.tasks import TASK_CLASSES
from kindof.cli import run_command

CLASS_NAMES = ["007", "=<b>../[red] café"]
IMAGES = make_shape_images(10, 5, dict(zip(CLASS_NAMES, [(220, 30, 30), (30, 30, 220)], strict=True)))
IMAGES[:2] = [(image.convert("L").convert("RGB"), objects) for image, objects in IMAGES[:2]]
ROTATION_EXIF = Image.Exif()
ROTATION_EXIF[0x0112] = 6
# The function that saves each image, in directory listing order.
IMAGE_WRITERS = {
    "0 grey.png": lambda image, file: image.convert("L").save(file),
    "1 deep.TIF": lambda image, file: Image.fromarray(np.array(image)[..., 0] * np.uint16(257)).save(file),
    "2 rotated.PNG": lambda image, file: image.rotate(90, expand=True).save(file, exif=ROTATION_EXIF),
    "3 rotated.tiff": lambda image, file: image.rotate(90, expand=True).save(file, exif=ROTATION_EXIF),
    "4 [1].png": lambda image, file: image.convert("P", palette=Image.Palette.ADAPTIVE).save(file),
    "5 猫.tif": lambda image, file: image.convert("CMYK").save(file),
    "6.webp": lambda image, file: image.save(file, lossless=True),
    "7.v2.bmp": lambda image, file: image.save(file),
    "a/same.png": lambda image, file: image.convert("RGBA").save(file),
    "b/same.png": lambda image, file: image.save(file),
}
IGNORED_FILES = dict.fromkeys(
    [".DS_Store", "images/._6.webp", "__MACOSX/images/6.webp", "images/Thumbs.db"], "x"
)
TRUNCATED_FILE = "truncated.png"
OBJECTS = [objects for _, objects in IMAGES] + [IMAGES[0][1]]
FILE_NAMES = [*IMAGE_WRITERS, TRUNCATED_FILE]


def to_windows_text(text):
    return "\ufeff" + text.replace("\n", "\r\n\r\n")


def make_coco(files, ids, dummy=()):
    annotations = [
        {"image_id": index, "category_id": ids[CLASS_NAMES.index(name)], "bbox": [x1, y1, x2 - x1, y2 - y1]}
        for index in range(len(files))
        for name, (x1, y1, x2, y2) in OBJECTS[index]
    ]
    categories = [
        {"id": id_, "name": n, "supercategory": "all"} for id_, n in zip(ids, CLASS_NAMES, strict=True)
    ]
    images = [
        {"id": index, "file_name": file, "width": 160, "height": 120} for index, file in enumerate(files)
    ]
    return {"images": images, "annotations": annotations, "categories": [*dummy, *categories]}


def make_irregular_coco():
    files = [f"images/{file}".replace("/", "\\") for file in FILE_NAMES]
    content = make_coco(files, ["x", 90], [{"id": 0, "name": "all", "supercategory": "none"}])
    content["annotations"].append({"image_id": "0", "category_id": 90, "bbox": [5, 5, 0, 9]})
    return {"_annotations.coco.json": to_windows_text(json.dumps(content, indent=1, ensure_ascii=False))}


def make_irregular_yolo():
    def format_rows(first, second):
        (x1, y1, x2, y2), (x3, y3, x4, y4) = (np.divide(box, [160, 120] * 2) for _, box in (first, second))
        box = CLASS_NAMES.index(first[0]) * 1.0, (x1 + x2) / 2, (y1 + y2) / 2, x2 - x1, y2 - y1, 0.9
        polygon = CLASS_NAMES.index(second[0]), x3, y3, x4, y3, x4, y4
        return to_windows_text("\n".join(" ".join(map(str, row)) for row in (box, polygon)))

    labels = {
        f"labels/{f.rpartition('.')[0]}.txt": format_rows(*o)
        for f, o in zip(FILE_NAMES, OBJECTS, strict=True)
    }
    return labels | {
        "data.yaml": to_windows_text(f"train: ..\\images\nnames:\n  0: 007\n  1: {CLASS_NAMES[1]}\n")
    }


def make_irregular_voc():
    def format_xml(objects):
        box = "<bndbox><xmin>{}.0</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax></bndbox>"
        part = f"<part><name>head</name>{box.format(1, 1, 9, 9)}</part>"
        elements = "".join(
            f"<object><name>{escape(n)}</name>{part}{box.format(*b)}</object>\n" for n, b in objects
        )
        size = "<size><width>0</width><height>0</height></size>"
        return to_windows_text(f"<annotation><filename>old.jpg</filename>{size}{elements}</annotation>")

    return {
        f"Annotations/{f.rpartition('.')[0]}.xml": format_xml(o)
        for f, o in zip(FILE_NAMES, OBJECTS, strict=True)
    }


FORMATS = {"coco": make_irregular_coco, "yolo": make_irregular_yolo, "voc": make_irregular_voc}


@pytest.fixture(scope="module", autouse=True)
def shorten_runs():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Detector, "load", partial(Detector.load, compiled=False))
        shorten_training(patch.setattr)
        yield


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """A directory with the data set `plain`, and an irregular copy of it in each format."""
    root = tmp_path_factory.mktemp("my data [é]")
    write_files(
        root / "plain", {"a.json": make_coco([f"{index}.png" for index in range(len(IMAGES))], [1, 2])}
    )
    for index, (image, _) in enumerate(IMAGES):
        image.save(root / f"plain/{index}.png")
    for format, labels in FORMATS.items():
        truncated = {f"images/{TRUNCATED_FILE}": (root / "plain/5.png").read_bytes()[:200]}
        write_files(
            root / format,
            labels() | IGNORED_FILES | truncated | {f"images/{file}": "" for file in IMAGE_WRITERS},
        )
        for (file, save), (image, _) in zip(IMAGE_WRITERS.items(), IMAGES, strict=True):
            save(image, root / format / "images" / file)
    return root


@pytest.fixture(scope="module")
def train_options(tiny_backbones):
    return {
        "recipe": make_tiny_recipe("strict", tiny_backbones, refiner_epochs=1),
        "device": "cpu",
    }


@pytest.fixture(scope="module")
def model_directory(root, train_options):
    return kindof.train(root / "plain", root / "model", **train_options).folder


def read_weights(directory):
    return (directory / "model.safetensors").read_bytes()


def assert_truncated_image_is_reported(messages):
    (message,) = messages
    assert f"{TRUNCATED_FILE}: image file is truncated" in message


def test_predict_matches_plain_data(root, model_directory, tmp_path, capsys):
    def run_predict(name, status):
        flags = "--model", model_directory, "--threshold", 0, "--json", tmp_path / name
        assert run_command(["predict", str(root / name), *map(str, flags)]) == status
        lines = (tmp_path / name).read_bytes().splitlines()
        return [json.loads(line) | {"image": None, "digest": None} for line in lines]

    plain = run_predict("plain", 0)
    assert run_predict("coco", 1) == plain and all(line["detections"] for line in plain)
    assert f"{TRUNCATED_FILE}: image file is truncated" in capsys.readouterr().err
    rotated = Detector.load(model_directory).predict(root / "coco/images/2 rotated.PNG")
    assert np.array_equal(rotated.draw(), Detector.load(model_directory).predict(IMAGES[2][0]).draw())


@pytest.mark.parametrize("format", FORMATS)
def test_eval_matches_plain_data(root, model_directory, tmp_path, format):
    lines = [
        {"image": f"C:\\images\\{file}".replace("/", "\\"), "detections": [detection]}
        for file, ((name, box), _) in zip(FILE_NAMES, OBJECTS, strict=True)
        for detection in [{"box": box, "score": 1, "label": name.upper(), "known": True}]
    ]
    file = write_files(tmp_path, {"p.jsonl": to_windows_text("\n".join(map(json.dumps, lines)))}) / "p.jsonl"
    report = kindof.evaluate(root / format, predictions=file, classes=CLASS_NAMES)
    expected_hits = [[name for (name, _), _ in OBJECTS[:-1]].count(name) for name in CLASS_NAMES]
    assert [round(row.recall * row.objects / 100) for row in report.metrics.per_class] == expected_hits

    plain, irregular = (kindof.evaluate(root / name, model=model_directory) for name in ("plain", format))
    assert irregular.metrics == plain.metrics
    assert irregular.matches.scores.tolist() == plain.matches.scores.tolist() != []
    assert_truncated_image_is_reported(irregular.problems)


def test_eval_prints_names_verbatim_and_preserves_class_ids(root, model_directory, tmp_path, capsys):
    assert (
        run_command(
            ["eval", str(root / "coco"), "--model", str(model_directory), "--json", str(tmp_path / "r.json")]
        )
        == 1
    )
    assert CLASS_NAMES[1] in capsys.readouterr().out
    rows = json.loads((tmp_path / "r.json").read_text())["per_class"]
    assert [(row["name"], row["id"]) for row in rows] == [(CLASS_NAMES[0], "x"), (CLASS_NAMES[1], 90)]


@pytest.mark.parametrize("format", ["coco", "yolo"])
def test_train_matches_plain_data(root, model_directory, train_options, tmp_path, format):
    trained = kindof.train(root / format, tmp_path, **train_options)
    assert list(trained.spec.yolo_class_ids) == (CLASS_NAMES if format == "yolo" else [])
    assert trained.spec.classes == CLASS_NAMES and read_weights(tmp_path) == read_weights(model_directory)
    assert_truncated_image_is_reported(trained.problems)


def test_learn_matches_plain_data(root, model_directory, tmp_path):
    plain, irregular = (
        kindof.learn(root / name, tmp_path / name, model=model_directory, epochs=1, device="cpu")
        for name in ("plain", "voc")
    )
    assert irregular.spec.classes == CLASS_NAMES
    assert read_weights(irregular.folder) == read_weights(plain.folder) != read_weights(model_directory)
    assert_truncated_image_is_reported(irregular.problems)


def test_extreme_aspect_ratios_are_accepted_and_a_size_mismatch_is_reported(
    model_directory, train_options, tmp_path
):
    sizes = [(1, 1), (8000, 12), (16, 6000), (80, 60)]
    content = make_coco([f"{index}.png" for index in range(len(sizes))], [1, 2])
    data = tmp_path / "data"
    data.mkdir()
    for entry, (image, _), size in zip(content["images"], IMAGES, sizes, strict=False):
        image.resize(size).save(data / entry["file_name"])
    for entry, (width, height) in zip(content["images"], sizes[:-1], strict=False):
        entry |= {"width": width, "height": height}
        for annotation in (a for a in content["annotations"] if a["image_id"] == entry["id"]):
            annotation["bbox"] = (np.array([width / 160, height / 120] * 2) * annotation["bbox"]).tolist()
    write_files(data, {"a.json": content})

    trained = kindof.train(data, tmp_path / "model", **train_options)
    learned = kindof.learn(data, tmp_path / "learned", model=model_directory, epochs=1, device="cpu")
    report = kindof.evaluate(data, model=trained.folder)
    assert (
        sum(trained.spec.data[0].boxes.values()) == sum(row.objects for row in report.metrics.per_class) == 6
    )
    for result in (trained, learned, report):
        (message,) = result.problems
        assert "3.png: it is 80 x 60 but annotated as 160 x 120" in message
    discovery = kindof.discover(
        data / "[012].png", tmp_path / "found", model=model_directory, threshold=0, min_size=1
    )
    members = [member for _, members in discovery.iter_numbered_lists() for member in members.values()]
    assert discovery.images == 3 and members
    for member in members:
        assert 0 <= member.detection.box[0] <= member.detection.box[2] <= member.picture.width
        assert 0 <= member.detection.box[1] <= member.detection.box[3] <= member.picture.height


def test_discover_matches_plain_data(root, model_directory, tmp_path):
    def list_members(discovery):
        return [
            [(m.detection, m.picture.width) for m in members.values()]
            for _, members in discovery.iter_numbered_lists()
        ]

    plain, irregular = (
        kindof.discover(root / name, tmp_path / name, model=model_directory, threshold=0, min_size=2)
        for name in ("plain", "yolo")
    )
    assert (
        list_members(irregular) == list_members(plain)
        and any(list_members(plain))
        and irregular.images == len(IMAGE_WRITERS)
    )
    assert_truncated_image_is_reported(irregular.problems)


@pytest.mark.parametrize("source", [*FORMATS, "classes.txt"])
def test_taxonomy_build_reads_irregular_class_names(root, tmp_path, capsys, source):
    write_files(root, {"classes.txt": to_windows_text("\n".join(CLASS_NAMES))})
    assert (
        run_command(["taxonomy", "build", str(root / source), "--out", str(tmp_path / "t.yaml"), "--yes"])
        == 0
    )
    assert sorted(Taxonomy.load(tmp_path / "t.yaml").leaves) == CLASS_NAMES
    assert CLASS_NAMES[1] in capsys.readouterr().out


def test_benchmark_matches_plain_data(root, train_options, tmp_path, monkeypatch):
    for split in ("train", "valid"):
        shutil.copytree(root / "coco", tmp_path / "data/coco" / split)
    monkeypatch.setitem(TASK_CLASSES, "s-owodb", [CLASS_NAMES])
    monkeypatch.setattr(
        "kindof.benchmarking.tasks.load_shipped_taxonomy", lambda: Taxonomy({"shape": CLASS_NAMES})
    )
    summary = kindof.benchmark("s-owodb", tmp_path / "data", tmp_path / "out", **train_options)
    (file,) = (tmp_path / "out").rglob("model.json")
    plain = kindof.evaluate(root / "plain", model=file.parent).to_dict()
    assert [row | {"id": None} for row in summary.results[0].evaluation["per_class"]] == [
        row | {"id": None} for row in plain["per_class"]
    ]
    assert [TRUNCATED_FILE in message for message in summary.problems] == [True, True]


@pytest.mark.parametrize(
    ("option", "value", "expected_message"),
    [
        ("classes", "008", "no class '008' in the .*; the nearest are: 007"),
        ("taxonomy", "groups: {a: [b], b: [a]}", "cycle: a > b > a"),
        ("taxonomy", "groups: {a: [007], b: [007]}", "'007' is in both"),
        ("taxonomy", "groups: {a: [007]}", r"=<b>\.\./\[red\] café"),
        ("data", "0 40 30 40 40", r"6\.txt, line 1: the coordinates look like pixels"),
    ],
    ids=range(5),
)
@pytest.mark.parametrize("verb", ["train", "learn", "evaluate"])
def test_invalid_argument_raises_and_writes_no_output(
    root, model_directory, train_options, tmp_path, verb, option, value, expected_message
):
    arguments = {"data": root / "yolo"} | (train_options if verb == "train" else {"model": model_directory})
    arguments |= {} if verb == "evaluate" else {"out": tmp_path / "out"}
    if option == "taxonomy":
        value = write_files(tmp_path, {"t.yaml": value}) / "t.yaml"
    elif option == "data":
        value = write_files(shutil.copytree(root / "yolo", tmp_path / "data"), {"labels/6.txt": value})
    with pytest.raises(KindofError, match=expected_message):
        getattr(kindof, verb)(**arguments | {option: value})
    assert not (tmp_path / "out").exists()
