"""The whole loop: train without some classes, discover them, and learn them from 1, 10 and all boxes.

    python -m benchmarks.loop DATA --out DIR --held-out A,B [--images N] [--model M] [--split S] [--no-train]

With `--no-train`, the model's own classes are the old ones. Without `--held-out`, only `train` is measured.
Models in DIR are reused. Scores come from cached features, so the backbone runs once on each image.
"""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from random import Random
from statistics import fmean
from typing import NamedTuple

import cyclopts
import numpy as np
import torch

import kindof
from benchmarks.tables import print_header, print_row
from kindof import Detection
from kindof.config.model_spec import SPEC_FILE, ModelSpec
from kindof.data import Dataset, DataSource, InMemoryDataset, Sample
from kindof.evaluation import compute_metrics, match_detections
from kindof.inference import build_postprocessor
from kindof.model.files import find_model
from kindof.model.module import Model
from kindof.portable.box_ops import box_area, box_iou
from kindof.taxonomy import match_classes
from kindof.training.inputs import Example, FeatureCache, View
from kindof.training.inputs.splits import read_examples
from kindof.training.score_fitting import Observation

MIN_SIDE_LENGTH = 32  # pixels, of a held-out object that counts for unknown recall and for groups
MIN_PURITY = 0.8


class Run(NamedTuple):
    """A model's detections on the scored images, and the AP50 of each class that they have."""

    ranked: list[tuple[Detection, ...]]
    displayed: list[tuple[Detection, ...]]
    aps: dict[str, float]


def select_objects(sample: Sample, indices: Sequence[int]) -> Sample:
    columns = {name: getattr(sample, name)[list(indices)] for name in ("boxes", "crowd", "difficult")}
    return replace(sample, labels=tuple(sample.labels[index] for index in indices), areas=None, **columns)


def draw_boxes(dataset: Dataset, classes: Sequence[str], box_count: int, seed: int) -> Dataset:
    """Return `box_count` boxes of each of `classes`, taking those of random images in order."""
    drawn: dict[Sample, list[int]] = {}
    for name in classes:
        samples = Random(f"{name} {seed}").sample(dataset.samples, len(dataset.samples))
        objects = [
            (s, i) for s in samples for i, label in enumerate(s.labels) if label == name and not s.crowd[i]
        ]
        for sample, index in objects[:box_count]:
            drawn.setdefault(sample, []).append(index)
    return replace(dataset, samples=[select_objects(sample, indices) for sample, indices in drawn.items()])


def score_observations(
    model: Model, spec: ModelSpec, observations: Sequence[Observation], samples: Sequence[Sample]
) -> Run:
    postprocessor = build_postprocessor(spec)
    ranked = []
    displayed = []
    for observation, sample in zip(observations, samples, strict=True):
        outputs = observation.build_outputs(model)
        ranked.append(postprocessor(outputs, sample.width, sample.height, 0))
        displayed.append(postprocessor(outputs, sample.width, sample.height))
    names = sorted({label for sample in samples for label in sample.labels})
    aliases = match_classes(names, {}, spec.classes, spec.senses)
    matches = match_detections(samples, ranked, spec.classes, class_aliases=aliases)
    rows = compute_metrics(matches, spec.classes).per_class
    return Run(ranked, displayed, {row.name: row.ap for row in rows if row.ap is not None})


def run_model(directory: Path, examples: Sequence[Example]) -> Run:
    spec = ModelSpec.load(directory)
    model = Model.load(directory, spec)
    features = FeatureCache(spec.backbone, spec.preprocessing.size, "cpu", budget_gb=20)
    views = [View.from_example(example) for example in examples]
    features.prepare(views)
    observations = [Observation.from_inputs(model, features.load([view], torch.float32)) for view in views]
    return score_observations(model, spec, observations, [example.sample for example in examples])


def select_large_boxes(sample: Sample, name: str) -> np.ndarray:
    is_selected = np.equal(np.array(sample.labels, dtype=object), name) & ~sample.crowd
    return sample.boxes[is_selected & (box_area(sample.boxes) > MIN_SIDE_LENGTH**2)]


def find_overlaps(boxes: np.ndarray, detections: Sequence[Detection]) -> np.ndarray:
    """Return [boxes, detections]: whether their IoU is above 0.5."""
    return box_iou(boxes, np.reshape([detection.box for detection in detections], (-1, 4))) > 0.5


def compute_unknown_recall(run: Run, samples: Sequence[Sample], name: str) -> float:
    hits = [
        find_overlaps(select_large_boxes(sample, name), [d for d in detections if not d.known]).any(axis=1)
        for sample, detections in zip(samples, run.displayed, strict=True)
    ]
    return 100 * np.concatenate(hits).mean()


def measure_best_group(
    groups: Sequence[Sequence[tuple[Sample, Detection]]], samples: Sequence[Sample], name: str
) -> tuple[float, float]:
    """Return the recall and the purity of the group with most objects of `name`, preferring a pure one."""
    object_count = sum(len(select_large_boxes(sample, name)) for sample in samples)
    results = [(False, 0.0, 0.0)]
    for members in groups:
        objects = set()
        correct_count = 0
        for sample, detection in members:
            indices = np.flatnonzero(find_overlaps(select_large_boxes(sample, name), [detection]))
            objects |= {(sample, index) for index in indices}
            correct_count += any(
                sample.labels[i] == name for i in np.flatnonzero(find_overlaps(sample.boxes, [detection]))
            )
        purity = correct_count / len(members)
        results.append((purity >= MIN_PURITY, 100 * len(objects) / max(object_count, 1), 100 * purity))
    return max(results)[1:]


def summarize_lesson(
    before: Run, after: Run, samples: Sequence[Sample], classes: Sequence[str]
) -> list[float]:
    """Return the old classes' mean and worst change, and the new ones' AP50, recall and false alarm rate."""
    changes = [after.aps[name] - ap for name, ap in before.aps.items()]
    recalls = []
    alarms = []
    for name in classes:
        pairs = [
            (s, [d for d in ds if d.known and d.label == name])
            for s, ds in zip(samples, after.displayed, strict=True)
        ]
        recalls.append(
            np.concatenate(
                [find_overlaps(select_large_boxes(s, name), ds).any(axis=1) for s, ds in pairs]
            ).mean()
        )
        alarms += [bool(detections) for sample, detections in pairs if name not in sample.labels]
    new_ap = fmean(after.aps.get(name, 0) for name in classes)
    return [fmean(changes), min(changes), new_ap, 100 * fmean(recalls), 100 * fmean(alarms or [0])]


def fit_once(fit: Callable[..., object], dataset: Dataset, directory: Path) -> Path:
    if not (directory / SPEC_FILE).exists():
        start_time = time.process_time()
        fit(InMemoryDataset(dataset), directory, resume=True, device="cpu")
        print(
            f"{directory.name}: {len(dataset.samples)} images, {time.process_time() - start_time:.0f} CPU s"
        )
    return directory


def main(
    data: Path,
    *,
    out: Path,
    held_out: str = "",
    images: int | None = None,
    model: str = "coco",
    split: str | None = None,
    train: bool = True,
    discover: bool = True,
    draws: int = 3,
) -> None:
    source = DataSource(data)
    dataset = source.read_split(source.get_training_split())
    dataset = replace(dataset, samples=Random(0).sample(dataset.samples, len(dataset.samples))[:images])
    examples = read_examples(source.read_split(split or source.get_test_split()), frozenset(), [])
    samples = [example.sample for example in examples]
    classes = list(filter(None, held_out.split(",")))
    directory = find_model(model)
    if train:
        old_classes = sorted({label for sample in dataset.samples for label in sample.labels} - {*classes})
        directory = fit_once(
            partial(kindof.train, start=model, classes=old_classes), dataset, out / "trained"
        )
    before = run_model(directory, examples)
    print(
        f"AP50 before learning: {fmean(before.aps.values()):.1f}",
        {k: round(v, 1) for k, v in before.aps.items()},
    )
    if not classes:
        return

    if discover:
        by_path = {sample.path: sample for sample in dataset.samples}
        discovery = kindof.discover(list(by_path), out / "groups", model=directory, overwrite=True)
        groups = [
            [(by_path[m.picture.path], m.detection) for m in group.members] for group in discovery.groups
        ]
        print_header("held-out class", "displayed as unknown, %", "in its best group, %", "purity, %")
        for name in classes:
            values = (
                compute_unknown_recall(before, samples, name),
                *measure_best_group(groups, dataset.samples, name),
            )
            print_row(name, *(f"{value:.0f}" for value in values))

    learn = partial(kindof.learn, model=directory, classes=classes, max_loss=100)
    lessons = {"all": [fit_once(learn, dataset, out / "all")]}
    for count in (10, 1):
        datasets = [draw_boxes(dataset, classes, count, seed) for seed in range(draws)]
        lessons[str(count)] = [
            fit_once(learn, item, out / f"{count}-{seed}") for seed, item in enumerate(datasets)
        ]
    print_header(
        "boxes", "old AP50 change", "worst class", "new AP50", "displayed, %", "false alarm images, %"
    )
    for name, directories in lessons.items():
        rows = [summarize_lesson(before, run_model(path, examples), samples, classes) for path in directories]
        print_row(name, *(f"{value:.1f}" for value in np.mean(rows, axis=0)))


if __name__ == "__main__":
    cyclopts.run(main)
