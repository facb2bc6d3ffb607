"""A valid file with seeded mutations either parses to a valid result or raises a one-line KindofError."""

import io
import json
import re
from functools import partial
from random import Random

import numpy as np
import pytest
from PIL import Image
from support.samples import write_files

from kindof import KindofError, Recipe, Taxonomy, evaluate
from kindof.data import DataSource
from kindof.portable.image_io import read_image, read_image_size

MUTATION_COUNT = 60
TOKENS = [
    *(
        "",
        " ",
        "\n",
        "\t",
        "\0",
        "\ufeff",
        "é",
        "\\ud800",
        "\\u0000",
        "x" * 300,
        ".",
        "..",
        "/",
        "\\",
        "~x",
        "#",
    ),
    *("0", "-1", "2", "0.5", "1e308", "1e999", "9" * 400, "nan", "NaN", "null", "true", '""', '"."', '"/"'),
    *("[]", "{}", "[[]]", "[", "}", '"', ":", ",", "- ", "? ", "&a ", "*a", "!!x ", "<a/>", "<", "&#0;", "&"),
]


def mutate_text(text, rng):
    """Replace, remove or repeat one to three tokens of `text`."""
    parts = re.findall(r"[\w.]+|.", text, re.DOTALL)
    for _ in range(rng.choice([1, 1, 2, 3])):
        word_indices = [index for index, part in enumerate(parts) if part[:1].isalnum()]
        index = rng.choice(word_indices) if word_indices and rng.random() < 0.7 else rng.randrange(len(parts))
        parts[index] = rng.choice([rng.choice(TOKENS)] * 3 + [rng.choice(parts), parts[index] * 2])
    return "".join(parts)


def check_data(root, require_images=True):
    source = DataSource(root)
    dataset = source.read_split(source.get_training_split(), require_images)
    for sample in dataset.samples:
        assert np.isfinite(sample.boxes).all() and (sample.boxes[:, 2:] > sample.boxes[:, :2]).all()
        assert (sample.boxes >= 0).all() and (not require_images or (sample.boxes <= [40, 30, 40, 30]).all())
        assert len(sample.labels) == len(sample.boxes) and set(sample.labels) <= set(dataset.classes)
    json.dumps(dataset.classes, ensure_ascii=False).encode()


def check_taxonomy(root):
    tree = Taxonomy.load(root / "t.yaml")
    assert all(tree.path(member)[-2] == group for group in tree.groups for member in tree.groups[group])


def check_recipe(root):
    loaded = Recipe.load(root / "r.yaml", "lvis")
    assert Recipe.model_validate_json(loaded.model_dump_json()).model_dump() == loaded.model_dump()


def check_predictions(root):
    report = evaluate(root, predictions=root / "p.jsonl", classes="dog", taxonomy=root / "t.yaml")
    assert 0 <= report.metrics.map <= 100


COCO_JSON = json.dumps(
    {
        "images": [
            {"id": 1, "file_name": "images/a.jpg", "width": 40, "height": 30, "neg_category_ids": [3]}
        ],
        "annotations": [{"image_id": 1, "category_id": 2, "bbox": [2, 3, 20, 20], "iscrowd": 0}],
        "categories": [{"id": 2, "name": "dog", "supercategory": "pet"}, {"id": 3, "name": "cat"}],
    }
)
VOC_FILES = {
    "Annotations/a.xml": '<?xml version="1.0" encoding="utf-8"?><annotation><filename>a.jpg</filename><size>'
    "<width>40</width><height>30</height></size><object><name>dog</name><difficult>0</difficult><bndbox>"
    "<xmin>2</xmin><ymin>3</ymin><xmax>22</xmax><ymax>23</ymax></bndbox></object></annotation>",
    "ImageSets/Main/train.txt": "a\na.jpg\n",
}
YOLO_FILES = {
    "data.yaml": "path: .\ntrain: [images, train.txt]\nval: images\nnames:\n  0: dog\n  1: cat\n",
    "train.txt": "./images/a.jpg\nimages/a.jpg\n",
    "labels/a.txt": "0 0.5 0.5 0.2 0.2\n1 0.1 0.1 0.4 0.2 0.3 0.6\n",
}
TAXONOMY_FILES = {
    "t.yaml": "groups:\n  animal: [dog, bird]\n  bird:\n    - kite\nsenses: {kite: kite.n.04, bird: []}\n"
}
DETECTIONS = [
    {"box": [2, 3, 22, 23], "score": 0.5, "label": "dog", "known": k, "path": ["a"]} for k in (True, False)
]
PREDICTION_RECORD = json.dumps({"image": "a.jpg", "width": 40, "height": 30, "detections": DETECTIONS})
RECIPE_YAML = (
    "name: default\ntaro: {relabel: no}\nloss_weights: {l1: 2}\nbenchmarks:\n  lvis:\n    batch: 2\n"
)
CASES = {
    "coco": (check_data, {"a.json": COCO_JSON}, "a.json"),
    "coco without images": (
        partial(check_data, require_images=False),
        {"a.json": COCO_JSON.replace("a.jpg", "b")},
        "a.json",
    ),
    **{name: (check_data, VOC_FILES, name) for name in VOC_FILES},
    **{name: (check_data, YOLO_FILES, name) for name in YOLO_FILES},
    "taxonomy": (check_taxonomy, TAXONOMY_FILES, "t.yaml"),
    "recipe": (check_recipe, {"r.yaml": RECIPE_YAML}, "r.yaml"),
    "predictions": (
        check_predictions,
        TAXONOMY_FILES | {"a.json": COCO_JSON, "p.jsonl": PREDICTION_RECORD},
        "p.jsonl",
    ),
}


def classify_outcome(read, content):
    try:
        read()
    except KindofError as error:
        assert "\n" not in str(error)
        return "rejected"
    except Exception as error:
        error.add_note(f"from {content!r}")
        raise
    return "read"


@pytest.mark.parametrize("case", CASES)
def test_mutated_text_file_is_parsed_or_rejected(tmp_path, case):
    check, files, name = CASES[case]
    check(write_files(tmp_path, files | {"images/a.jpg": (40, 30)}))
    rng = Random(0)
    texts = [mutate_text(files[name], rng) for _ in range(MUTATION_COUNT)]
    if name == "data.yaml":  # its directories are searched, so they must stay inside tmp_path
        texts = [text for text in texts if not re.search(r"[/\\]|\.\.", text)]
    outcomes = {classify_outcome(partial(check, write_files(tmp_path, {name: text})), text) for text in texts}
    assert "read" in outcomes and ("rejected" in outcomes or name == "train.txt")  # it skips images


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM"])
def test_mutated_image_is_decoded_or_rejected(format, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10**6)  # a corrupt size must not allocate a gigabyte

    def check_image(content):
        size = read_image_size(content)
        image = read_image(content)
        assert (image.mode, image.size) == ("RGB", size)

    exif = Image.Exif()
    exif[0x0112] = 6
    stream = io.BytesIO()
    Image.new("RGB", (9, 7), "teal").save(stream, format, exif=exif)
    rng = Random(0)
    outcomes = set()
    for _ in range(MUTATION_COUNT):
        content = bytearray(stream.getvalue())
        for _ in range(rng.choice([1, 2])):
            content[rng.randrange(min(len(content), 200))] = rng.choice([0, 1, 2, 5, 255])
        outcomes.add(classify_outcome(partial(check_image, bytes(content)), content))
    assert outcomes == {"read", "rejected"}
