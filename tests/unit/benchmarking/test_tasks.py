import json
from dataclasses import asdict, replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from support.owodb import (
    CLASS_COLORS,
    TASKS,
    copy_and_edit,
    write_coco_splits,
    write_official_layout,
)
from support.samples import make_sample, make_shape_images, write_files

import kindof
from kindof import KindofError, training
from kindof.benchmarking import benchmark, runner
from kindof.benchmarking.tasks import TASK_CLASSES, get_dataset_name, read_tasks
from kindof.data import InMemoryDataset
from kindof.training.inputs import read_training_data


@pytest.fixture(scope="module", autouse=True)
def four_class_tasks():
    with pytest.MonkeyPatch.context() as patch:
        for name in TASK_CLASSES:
            patch.setitem(TASK_CLASSES, name, TASKS)
        yield


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    return write_coco_splits(tmp_path_factory.mktemp("data"))


@pytest.fixture
def official_layout(tmp_path):
    return write_official_layout(tmp_path / "official")


@pytest.fixture
def forbid_training(monkeypatch):
    for name in ("train", "learn"):
        monkeypatch.setattr(training, name, lambda *_, **__: pytest.fail("training was not expected"))


def describe_training_data(training_data):
    """Return everything in the data that can affect training or calibration."""
    parts = [
        [
            (e.fingerprint, e.labelled_keys, repr(asdict(e.sample) | {"path": e.sample.path.name}))
            for e in part
        ]
        for part in (*training_data.training, training_data.validation)
    ]
    return (
        parts,
        training_data.classes,
        training_data.class_ids,
        training_data.supercategories,
        training_data.summaries,
    )


def capture_training_data(data_directory, output_directory, task, monkeypatch, **options):
    """Return the data that `train` or `learn` would read for `task`."""
    captured = []

    def record_call(images, directory, model=None, replay=(), **_):
        assert bool(replay) == (model is not None)
        captured.append(read_training_data([images, *replay], None, None, incremental=model is not None))
        return SimpleNamespace(problems=[])

    for name in ("train", "learn"):
        monkeypatch.setattr(training, name, record_call)
    monkeypatch.setattr(runner, "evaluate_tasks", lambda *_: [])
    monkeypatch.setattr(runner, "_write_report", lambda *_: None)
    benchmark(
        "s-owodb", data_directory, output_directory, tasks=[task], recipe="prob", device="cpu", **options
    )
    return captured[task - 1]


@pytest.mark.parametrize("task", [1, 2])
@pytest.mark.parametrize("images", [(), range(0, 60, 7), range(60)], ids=["deleted", "moved", "everywhere"])
def test_future_labels_do_not_affect_training_or_calibration(
    data_directory, tmp_path, monkeypatch, task, images
):
    def edit_future_labels(content):
        future = [c["id"] for c in content["categories"] if any(c["name"] in later for later in TASKS[task:])]
        others = [a for a in content["annotations"] if a["category_id"] not in future]
        assert len(others) < len(content["annotations"])
        synthetic = [
            {"image_id": i, "category_id": c, "bbox": [3, 4, 50, 60]} for i in images for c in future
        ]
        content["annotations"] = synthetic + others
        content["categories"] = [c for c in content["categories"] if images or c["id"] not in future]

    training_data = capture_training_data(data_directory, tmp_path / "a", task, monkeypatch)
    changed = capture_training_data(
        copy_and_edit(data_directory, tmp_path / "data", edit_future_labels),
        tmp_path / "b",
        task,
        monkeypatch,
    )
    assert describe_training_data(training_data) == describe_training_data(changed)
    assert training_data.validation
    classes = {name for added in TASKS[:task] for name in added}  # the earlier ones are replayed
    assert (
        set(training_data.classes)
        == classes
        == {name for e in training_data.all_examples for name in e.sample.labels}
    )
    has_class = [
        any(name in classes for name, _ in objects) for _, objects in make_shape_images(60, 0, CLASS_COLORS)
    ]
    assert (
        sorted({int(e.sample.path.stem) for e in training_data.all_examples})
        == np.flatnonzero(has_class).tolist()
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"name": "owod"}, "no benchmark 'owod'; choose m-owodb, s-owodb or lvis"),
        ({"name": "lvis"}, "one directory whose name starts with 'lvis'"),
        ({"name": "lvis", "tasks": "1"}, "lvis takes no --tasks"),
        ({"name": "lvis", "depths": "1,3"}, "--depths takes numbers from 2 to 64"),
        ({"depths": "3"}, "s-owodb takes no --depths"),
        ({"name": "m-owodb"}, "one directory whose name starts with 'voc'"),
        ({"data": "nowhere"}, "nowhere: No such file"),
        ({"tasks": "1,5"}, "--tasks takes numbers from 1 to 3"),
        ({"seeds": "-1"}, "--seeds takes numbers"),
        ({"protocol": "coco"}, "no protocol 'coco'"),
        ({"recipe": "taro.yaml"}, "no recipe"),
        ({"lists": "nowhere"}, "needs one owdetr_t1_train.txt"),
        ({"out": __file__}, "is a file"),
        ({"train_images": 0}, "--train-images must be 1 or more"),
        ({"start": "coco"}, "refuses coco: it or an ancestor was trained on labels of"),
        ({"recipe": "transformer"}, "needs --from a model with no label of a later task"),
    ],
)
def test_invalid_arguments_are_rejected_before_training(
    data_directory, tmp_path, forbid_training, arguments, message
):
    with pytest.raises(KindofError, match=message):
        benchmark(**{"name": "s-owodb", "data": data_directory, "out": tmp_path} | arguments)
    assert not any(tmp_path.iterdir())


def test_limited_training_images_do_not_depend_on_future_labels(data_directory, tmp_path, monkeypatch):
    def delete_kites(content):
        content["annotations"] = [a for a in content["annotations"] if a["category_id"] != 28]

    changed_directory = copy_and_edit(data_directory, tmp_path / "data", delete_kites)
    original, changed = (
        capture_training_data(directory, tmp_path / name, 2, monkeypatch, train_images=5)
        for name, directory in {"a": data_directory, "b": changed_directory}.items()
    )
    assert describe_training_data(original) == describe_training_data(changed)
    new, *replay = original.summaries
    assert new.images == 5 < sum(part.images for part in replay) <= 10


def test_limited_training_images_are_balanced_and_prefer_large_images(official_layout):
    (task, *_), _ = read_tasks("m-owodb", official_layout, official_layout / "lists", "standard")
    rows = [("cat", 100)] * 6 + [("cat", 640)] * 2 + [("dog", 100)] * 2
    samples = [
        replace(make_sample((name, (0, 0, 9, 9))), path=Path(f"{index}.jpg"), width=width, height=50)
        for index, (name, width) in enumerate(rows)
    ]
    task = replace(task, training=replace(task.training, samples=samples))
    assert task.limit_images(4, min_side_length=448).training.samples == samples[6:]
    assert task.limit_images(11, min_side_length=448).training.samples == samples


def test_class_without_boxes_is_rejected_before_training(
    data_directory, tmp_path, forbid_training, monkeypatch
):
    monkeypatch.setitem(TASK_CLASSES, "s-owodb", [["cat"], ["dog", "zebra"]])
    with pytest.raises(KindofError, match="coco/train has no box of zebra, which task 2 learns"):
        benchmark("s-owodb", data_directory, tmp_path)


def test_official_lists_select_the_images(official_layout):
    tasks, test = read_tasks("m-owodb", official_layout, official_layout / "lists", "standard")
    assert [{s.path.stem: s.labels for s in task.training.samples} for task in tasks] == [
        {"000005": ("cat",), "2008_000002": ("dog",)},
        {"000000000005": ("truck",)},
        {"000000000005": ("kite",), "000000000006": ("kite",)},
    ]
    assert read_training_data([InMemoryDataset(tasks[1].training)], None, None).class_ids == [8]
    assert [(s.path.stem, s.repeat_count) for s in test.samples] == [
        ("000139", 1),
        ("000000000139", 2),
        ("000140", 1),
    ]
    assert get_dataset_name(test) == "owod_all_task_test.txt"
    write_files(official_layout, {"lists/TOWOD/owod_t2_train.txt": "5\n"})
    with pytest.raises(KindofError, match=r"owod_t2_train\.txt: --data has no image 5;"):
        read_tasks("m-owodb", official_layout, official_layout / "lists", "standard")


@pytest.mark.parametrize(("protocol", "objects", "ap"), [("standard", 1, 0), ("published", 2, 100)])
def test_mixed_list_uses_the_coordinate_convention_of_each_data_set(
    official_layout, tmp_path, protocol, objects, ap
):
    # As published, both objects are pixels 11 to 20, and each box has an IoU of 0.56, in one corner of it.
    # A shift of VOC's object to the right, or of COCO's to the left, makes it a false positive.
    detections = [("000139.jpg", "cat", [10, 10, 18, 17]), ("000000000139.jpg", "dog", [12, 13, 20, 20])]
    lines = [
        {"image": image, "detections": [{"box": box, "score": 0.9, "label": label, "known": True}]}
        for image, label, box in detections
    ]
    file = (
        write_files(tmp_path, {"predictions.jsonl": "\n".join(map(json.dumps, lines))}) / "predictions.jsonl"
    )
    _, test = read_tasks("m-owodb", official_layout, official_layout / "lists", protocol)
    report = kindof.evaluate(InMemoryDataset(test), predictions=file, classes="cat,dog", protocol=protocol)
    cat, dog, kite = report.metrics.per_class
    assert (cat.objects, cat.ap) == (1, ap)
    assert (dog.objects, kite.objects, dog.recall) == (objects, objects, 100 / objects)
