import json

import numpy as np

from kindof.benchmarking.lvis import read_lvis
from kindof.benchmarking.tasks import TASK_CLASSES, get_dataset_name, read_tasks
from kindof.data import DataSource


def test_real_data_has_boxes_for_every_task(real_data_directory):
    statistics = json.loads((real_data_directory / "coco/tasks.json").read_text())
    assert {name: statistics[name] for name in ("m-owodb", "s-owodb")} == TASK_CLASSES
    tasks, test = read_tasks("m-owodb", real_data_directory, None, "standard")
    for task in tasks:
        task.check_boxes()
    assert [get_dataset_name(task.training) for task in tasks] == ["voc/train"] + 3 * ["coco/train"]
    assert (get_dataset_name(test), len(test.samples)) == ("coco/test", 700)

    actual = tasks[0].training
    expected = DataSource(real_data_directory / "voc").read_split("train")
    assert (actual.path, actual.classes, actual.class_ids) == (
        expected.path,
        expected.classes,
        expected.class_ids,
    )
    for a, b in zip(actual.samples, expected.samples, strict=True):
        assert all(
            np.array_equal(vars(a)[name], vars(b)[name]) for name in vars(a).keys() - {"record_indices"}
        )


def test_real_sample_excludes_coco_test_images_from_training(real_data_directory):
    tasks, test, _ = read_lvis(real_data_directory, [3, 5])
    assert [s.path.parent for s in test.samples] == 12 * [real_data_directory / "coco/test"]
    assert {s.path.parent for s in tasks[0].training.samples} == {real_data_directory / "coco/train"}
    assert [max(len(task.taxonomy.path(name)) for name in task.taxonomy.leaves) for task in tasks] == [3, 5]
