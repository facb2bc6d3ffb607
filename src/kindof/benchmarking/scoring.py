"""One model's test metrics, stored next to the model so that they are computed once."""

from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from kindof.benchmarking.tasks import Task, compute_dataset_key, get_dataset_name
from kindof.benchmarking.tracks import Track, get_track
from kindof.benchmarking.workspace import TaskDirectory, write_text
from kindof.data import Dataset
from kindof.evaluation import Protocol, Report, compute_intervals, evaluate_detectors
from kindof.heads import Head
from kindof.inference import Detector
from kindof.system.cache import compute_cache_key
from kindof.system.distributed import run_on_main_process
from kindof.system.progress import log
from kindof.taxonomy import find_names

COLUMNS = {
    "unknown_recall": "U-Recall",
    "map_previous": "mAP previous",
    "map_current": "mAP current",
    "map": "mAP both",
    "map_task_1": "mAP Task 1",
    "hierarchy_accuracy": "HAcc",
    "a_ose": "A-OSE",
    "a_ose_objects": "A-OSE at recall 0.8",
    "wilderness_impact": "WI",
}
LVIS_COLUMNS = {
    "map": "mAP",
    "map_coco": "mAP-COCO",
    "unknown_recall": "U-Recall",
    "hierarchy_accuracy": "HAcc",
}


class Result(BaseModel, frozen=True):
    """The evaluation of one seed's model for one task."""

    seed: int
    task: int
    depth: int | None = None  # of the taxonomy, on LVIS
    track: Track
    test: str  # the name of the test split or list
    protocol: Protocol
    namer: bool
    recipe: str
    backbone: str
    metrics: dict[str, float]  # the benchmark's columns that are defined for the task
    intervals: dict[str, tuple[float, float]]  # 95% bootstrap intervals over the test images
    evaluation: dict[str, Any]  # the output of `kindof eval --json`
    key: str  # a hash of the model and the test set


def evaluate_tasks(
    tasks: Mapping[TaskDirectory, Task],
    test_set: Dataset,
    protocol: Protocol,
    namer: bool,
    device: str,
    head: type[Head] | None,
) -> list[Result]:
    """Evaluate the model of each of `tasks` in one pass over `test_set`, unless its result is stored."""
    test_name = get_dataset_name(test_set)
    test_key = compute_dataset_key(test_set)
    paths = {d: Path(f"{d.path}-{protocol}{'-namer' if namer else ''}.json") for d in tasks}
    keys = {d: compute_cache_key(d.compute_model_key(), d.seed, test_name, test_key) for d in tasks}
    stored = run_on_main_process(lambda: [_read_result(path) for path in paths.values()])
    results = {d: result for d, result in zip(tasks, stored, strict=True) if result and result.key == keys[d]}
    if pending := [directory for directory in tasks if directory not in results]:
        names = ", ".join(tasks[directory].name for directory in pending)
        log.info("Seed %d, %s: scoring on %s.", pending[0].seed, names, test_name)
        # Each model has its own int8 ranges, so only an unquantized backbone is the same in every task.
        load_detector = partial(Detector.load, namer=namer, device=device, head=head, precision="bf16")
        detectors = [load_detector(directory.path) for directory in pending]
        previous = [tasks[directory].previous_classes or None for directory in pending]
        reports = evaluate_detectors(test_set, detectors, protocol, previous)
        for directory, detector, report in zip(pending, detectors, reports, strict=True):
            task = tasks[directory]
            metrics, intervals = _compute_columns(task, detector.classes, report)
            uses_namer = detector.namer_path is not None
            results[directory] = result = Result(
                seed=directory.seed,
                task=task.number,
                depth=task.depth,
                track=get_track(detector.spec, uses_namer),
                test=test_name,
                protocol=protocol,
                namer=namer and detector.spec.recipe.has_frozen_features,
                recipe=detector.spec.recipe.name,
                backbone=detector.spec.backbone.id,
                metrics=metrics,
                intervals=intervals,
                evaluation=report.to_dict(),
                key=keys[directory],
            )
            run_on_main_process(partial(write_text, paths[directory], result.model_dump_json(indent=1)))
    return [results[directory] for directory in tasks]


def _compute_columns(
    task: Task, classes: list[str], report: Report
) -> tuple[dict[str, float], dict[str, tuple[float, float]]]:
    """Return the values and the intervals of the benchmark's columns that are defined for `task`."""
    class_indices = {
        metric: [classes.index(name) for name in find_names(names, classes, "the model")]
        for metric, names in task.class_subsets.items()
        if names
    }
    intervals = compute_intervals(report.matches, report.images, report.protocol, class_indices)
    values = {metric: interval.value for metric, interval in intervals.items()}
    values |= {metric: value for metric, value in vars(report.metrics).items() if value is not None}
    columns = LVIS_COLUMNS if task.depth else COLUMNS
    limits = {name: (intervals[name].low, intervals[name].high) for name in columns if name in intervals}
    return {name: values[name] for name in columns if name in values}, limits


def _read_result(path: Path) -> Result | None:
    with suppress(FileNotFoundError, ValidationError):
        return Result.model_validate_json(path.read_bytes())
    return None
