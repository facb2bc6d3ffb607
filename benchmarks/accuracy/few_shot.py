"""The AP that `learn` reaches from a few boxes of a class, compared with the full training split.

    python -m benchmarks.accuracy.few_shot DATA --out DIR [--classes A,B] [--boxes N] [--seeds N] [--model M]

Each sample consists of whole images, with at most N boxes. The baseline learns all classes in one run.
"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from random import Random
from statistics import fmean
from typing import NamedTuple

import cyclopts

import kindof
from kindof import Detection, Detector
from kindof.config.model_spec import SPEC_FILE
from kindof.data import Dataset, DataSource, InMemoryDataset, Sample
from kindof.evaluation import compute_metrics, match_detections

CLASSES = "truck,bench,umbrella,suitcase,kite,surfboard,pizza,banana,laptop,cup"


class Measurement(NamedTuple):
    ap_by_class: dict[str, float]
    known_count: int  # objects of the new class that are detected as that class, at the default thresholds
    unknown_count: int  # those that are detected as unknown


def sample_images(dataset: Dataset, class_name: str, max_boxes: int, seed: int) -> Dataset:
    """Return random images of `dataset` that have at most `max_boxes` boxes of `class_name` in total."""
    selected = []
    remaining = max_boxes
    for sample in Random(f"{class_name} {seed}").sample(dataset.samples, len(dataset.samples)):
        objects = zip(sample.labels, sample.crowd, strict=True)
        box_count = sum(label == class_name and not is_crowd for label, is_crowd in objects)
        if 0 < box_count <= remaining:
            selected.append(sample)
            remaining -= box_count
    return replace(dataset, samples=selected)


def measure_model(model_directory: Path, samples: Sequence[Sample], class_name: str) -> Measurement:
    detector = Detector.load(model_directory, namer=False)
    ranked = []
    visible = []
    for sample in samples:
        outputs = detector.run_model(sample.path)
        ranked.append(detector.postprocess(outputs, threshold=0).detections)
        visible.append(detector.postprocess(outputs).detections)

    def count_matches(detections: Sequence[Sequence[Detection]], classes: Sequence[str]) -> int:
        matches = match_detections(samples, detections, classes)
        indices = matches.matched_objects[matches.matched_objects >= 0]
        return sum(matches.object_labels[index] == class_name for index in indices)

    metrics = compute_metrics(match_detections(samples, ranked, detector.classes), detector.classes)
    unknowns = [[detection for detection in detections if not detection.known] for detections in visible]
    return Measurement(
        ap_by_class={row.name: row.ap for row in metrics.per_class if row.ap is not None},
        known_count=count_matches(visible, detector.classes),
        unknown_count=count_matches(unknowns, []),
    )


def main(
    data: Path, *, out: Path, classes: str = CLASSES, boxes: int = 10, seeds: int = 3, model: str = "voc"
) -> None:
    source = DataSource(data)
    class_names = classes.split(",")
    training_set = source.read_split(source.get_training_split())
    test_samples = source.read_split(source.get_test_split()).samples

    def learn_once(dataset: Dataset, directory: Path, new_classes: Sequence[str]) -> Path:
        if not (directory / SPEC_FILE).exists():
            kindof.learn(
                InMemoryDataset(dataset),
                directory,
                model=model,
                classes=new_classes,
                resume=True,
                max_loss=100,
            )
        return directory

    baseline = measure_model(learn_once(training_set, out / "all", class_names), test_samples, "").ap_by_class
    few_shot_aps = []
    for seed in range(seeds):
        for name in class_names:
            directory = learn_once(
                sample_images(training_set, name, boxes, seed), out / f"{name}-{seed}", [name]
            )
            ap_by_class, known_count, unknown_count = measure_model(directory, test_samples, name)
            few_shot_aps.append(ap_by_class.pop(name))
            print(
                f"{name}, seed {seed}: AP {few_shot_aps[-1]:.1f} of {baseline[name]:.1f};"
                f" detected as known {known_count}, as unknown {unknown_count};"
                f" mAP of the old classes {fmean(ap_by_class.values()):.1f}",
                flush=True,
            )
    mean_ap = fmean(few_shot_aps)
    baseline_ap = fmean(baseline[name] for name in class_names)
    print(f"mean AP {mean_ap:.1f} of {baseline_ap:.1f}: {mean_ap / baseline_ap:.0%}")


if __name__ == "__main__":
    cyclopts.run(main)
