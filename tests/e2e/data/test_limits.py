"""Each limit in docs/reference/limits.md, in a subprocess with memory and CPU time limits."""

import json
import os
import subprocess
import sys

import pytest
from support.samples import write_files

from kindof import KindofError, Taxonomy
from kindof.data import DataSource
from kindof.training.inputs import read_training_data

RESOURCE_LIMITED_SCRIPT = """
import json, resource, sys
from pathlib import Path
from kindof import KindofError, Recipe, Taxonomy, build_taxonomy, evaluate
from kindof.data import DataSource, read_predictions
from kindof.portable.image_io import read_image

pages = int(open("/proc/self/statm").read().split()[0])
resource.setrlimit(resource.RLIMIT_AS, (pages * resource.getpagesize() + 300 * 2**20, -1))
readers = {
    "image": read_image,
    "taxonomy": Taxonomy.load,
    "recipe": Recipe.load,
    "data": lambda path: DataSource(path.parent).read_split("all", require_images=False),
    "predictions": read_predictions,
    "names": lambda path: build_taxonomy(path.read_text()),
    "eval": lambda path: evaluate(path.parent, predictions=path, classes="dog"),
}
for reader, path in json.loads(sys.argv[1]):
    resource.setrlimit(resource.RLIMIT_CPU, (int(sum(resource.getrusage(resource.RUSAGE_SELF)[:2])) + 10, -1))
    try:
        readers[reader](Path(path))
        print("accepted", flush=True)
    except KindofError as error:
        print(error, flush=True)
"""


def make_nested_aliases(last_line):
    """Return YAML with nine levels of nine aliases each."""
    levels = [f"l{n + 1}: &l{n + 1} {{{', '.join(f'k{k}: *l{n}' for k in range(9))}}}" for n in range(9)]
    return "\n".join(["l0: &l0 {a: b}", *levels, last_line])


def make_coco(names=("dog",), object_count=1):
    return {
        "images": [{"id": 1, "file_name": "a.jpg"}],
        "annotations": [{"image_id": 1, "category_id": 0, "bbox": [0, 0, 9, 9]}] * object_count,
        "categories": [{"id": id_, "name": name} for id_, name in enumerate(names)],
    }


def make_class_names(count):
    return [f"c{number}" for number in range(count)]


ENTITIES = "".join(f'<!ENTITY e{n + 1} "{f"&e{n};" * 10}">' for n in range(9))
DETECTION = {"box": [0, 0, 9, 9], "score": 1, "label": "dog", "known": True}
COCO_PREFIX = '{"images": [], "annotations": [], "categories": '
# Reader, files (the first is read) and expected message. An integer is a sparse file of that many bytes.
CASES = {
    "pixels": ("image", {"a.pgm": b"P5 20000 12501 255 "}, "exceeds limit of 250000000 pixels"),
    "a huge file that is no image": ("image", {"a.jpg": 10**10}, "not an image"),
    "yaml size": ("taxonomy", {"t.yaml": 10**7 + 1}, "the limit is 10,000,000"),
    "yaml nesting": ("recipe", {"r.yaml": "[" * 10**6}, "line 1: nested too deeply; the limit is 32 levels"),
    "aliases in a taxonomy": (
        "taxonomy",
        {"t.yaml": make_nested_aliases("groups: *l9")},
        "its aliases expand to more",
    ),
    "aliases in a recipe": (
        "recipe",
        {"r.yaml": make_nested_aliases("benchmarks: {lvis: *l9}")},
        "its aliases expand",
    ),
    "aliases in a data set": ("data", {"data.yaml": make_nested_aliases("names: *l9")}, "its aliases expand"),
    "aliases of one long name": (
        "taxonomy",
        {"t.yaml": f"groups: {{a: [&x {'x' * 10**4}{', *x' * 10**4}]}}"},
        "its aliases expand",
    ),
    "xml size": ("data", {"a.xml": 10**7 + 1}, "the limit is 10,000,000"),
    "xml entities": (
        "data",
        {"a.xml": f'<!DOCTYPE a [<!ENTITY e0 "ha">{ENTITIES}]><annotation>&e9;</annotation>'},
        "it has a <!DOCTYPE>",
    ),
    "xml default attributes": (
        "data",
        {"a.xml": f'<!DOCTYPE a [<!ATTLIST a b CDATA "{"x" * 10**5}">]><a>{"<a/>" * 10**5}</a>'},
        "it has a <!DOCTYPE>",
    ),
    "xml nesting": ("data", {"a.xml": "<a>" * 10**5 + "</a>" * 10**5}, "not PASCAL VOC"),
    "json nesting": ("data", {"a.json": COCO_PREFIX + "[" * 10**6}, "nested too deeply"),
    "json size": ("predictions", {"p.jsonl": 16 * 10**9 + 1}, "the limit is 16,000,000,000"),
    "line nesting": ("predictions", {"p.jsonl": '{"image": ' + "[" * 10**6}, "recursion limit exceeded"),
    "line length": ("predictions", {"p.jsonl": 10**10}, "line 1 is longer than 10,000,000 characters"),
    "list size": ("data", {"classes.txt": 10**9 + 1}, "the limit is 1,000,000,000"),
    "classes in data": ("data", {"a.json": make_coco(make_class_names(50_001))}, "50,001 classes, too many"),
    "classes in a list": ("names", {"n.txt": ",".join(make_class_names(50_001))}, "the limit is 50,000"),
    "name length": ("data", {"a.json": make_coco(["x" * 1001])}, "a name of more than 1,000 characters"),
    "levels": (
        "taxonomy",
        {"t.yaml": {"groups": {f"g{n}": [f"g{n + 1}"] for n in range(1000)}}},
        "more than 64 levels",
    ),
    "pairs": (
        "eval",
        {
            "p.jsonl": {"image": "a.jpg", "detections": [DETECTION] * 10_001},
            "a.json": make_coco(object_count=5000),
        },
        "10,001 detections of 5,000 objects are more than 50,000,000 pairs",
    ),
}


@pytest.fixture(scope="module")
def error_messages(tmp_path_factory):
    if sys.platform != "linux":
        pytest.skip("only Linux enforces RLIMIT_AS")
    jobs = []
    sparse_files = []
    for reader, files, _ in CASES.values():
        root = write_files(
            tmp_path_factory.mktemp("limit"), {n: "" if type(c) is int else c for n, c in files.items()}
        )
        for name, content in files.items():
            if type(content) is int:
                os.truncate(root / name, content)
                sparse_files.append(root / name)
        jobs.append((reader, str(root / next(iter(files)))))
    child = subprocess.run(
        [sys.executable, "-c", RESOURCE_LIMITED_SCRIPT, json.dumps(jobs)], capture_output=True, text=True
    )
    for file in sparse_files:
        file.unlink()
    messages = child.stdout.splitlines()
    return dict.fromkeys(CASES, f"status {child.returncode}: {child.stderr}") | dict(
        zip(CASES, messages, strict=False)
    )


@pytest.mark.parametrize("case", CASES)
def test_oversized_input_is_rejected_within_resource_limits(error_messages, case):
    assert CASES[case][2] in error_messages[case]


def test_taxonomy_and_training_reject_too_many_classes(tmp_path):
    with pytest.raises(KindofError, match="the taxonomy has 50,001 classes"):
        Taxonomy({"all": make_class_names(50_001)})
    rows = "".join(f"{number} 0.5 0.5 1 1\n" for number in range(10_001))
    write_files(
        tmp_path, {"classes.txt": "\n".join(make_class_names(10_001)), "a.txt": rows, "a.png": (9, 9)}
    )
    with pytest.raises(KindofError, match=r"more than 10000 classes.*--classes"):
        read_training_data([tmp_path], None, None)


def test_oversized_coco_file_is_not_read(tmp_path):
    file = write_files(tmp_path, {"a.json": make_coco()}) / "a.json"
    os.truncate(file, 16 * 10**9 + 1)
    with pytest.raises(KindofError, match="the limit is 16,000,000,000"):
        DataSource(tmp_path).read_split("all")
    file.unlink()


def test_input_exactly_at_a_limit_is_accepted(tmp_path):
    names = ["x" * 1000, *make_class_names(49_999)]
    assert (
        DataSource(write_files(tmp_path, {"a.json": make_coco(names)}))
        .read_split("all", require_images=False)
        .classes
        == names
    )
    assert len(Taxonomy({f"g{n}": [f"g{n + 1}"] for n in range(63)}).path("g63")) == 64
