"""How many planted label errors `audit` finds, beside cleanlab on the same predictions.

python -m benchmarks.audit DATA OUT [--split test] [--model coco] [--seeds 3]

Each seed removes, relabels and displaces 5% each of the boxes over 32 px. The figure for a kind is the share
of its N planted errors that are among the first N findings of that kind. cleanlab is scored if installed.
"""

from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import cyclopts
import numpy as np

import kindof
from benchmarks.tables import print_header, print_row
from kindof.auditing.auditor import Auditor
from kindof.auditing.checks import select_detections
from kindof.auditing.store import QueryStore, get_store_path
from kindof.data import Dataset, DataSource, InMemoryDataset, Sample
from kindof.discovery.store import open_database
from kindof.portable.box_ops import box_area, box_iou

KINDS = "missing", "wrong_class", "bad_box"
ERROR_RATE = 0.05
MIN_SIDE = 32
CLEANLAB_THRESHOLDS = 0.1, 0.3, 0.5, 0.7  # its defaults, 0.5 and 0.95, suit uncalibrated scores
SHIFT_RANGE = 0.2, 0.4  # of a box's width and of its height, which leaves an IoU of 0.22 to 0.47


class PlantedError(NamedTuple):
    kind: str
    image_index: int
    box: np.ndarray  # the true box
    label: str  # the true label
    annotation: int  # the index among the corrupted annotations


class Report(NamedTuple):
    """A finding of either tool."""

    kind: str
    image_index: int
    box: np.ndarray
    annotation: int | None


def corrupt_labels(samples: list[Sample], seed: int) -> tuple[list[Sample], list[PlantedError]]:
    """Return `samples` with planted errors, and the errors."""
    rng = np.random.default_rng(seed)
    classes = sorted({label for sample in samples for label in sample.labels})
    eligible = [
        (image_index, row)
        for image_index, sample in enumerate(samples)
        for row in np.flatnonzero((box_area(sample.boxes) > MIN_SIDE**2) & ~sample.crowd).tolist()
    ]
    count = round(ERROR_RATE * len(eligible))
    chosen = rng.permutation(len(eligible))[: len(KINDS) * count]
    kinds = {eligible[index]: KINDS[rank // count] for rank, index in enumerate(chosen)}
    corrupted = []
    errors = []
    for image_index, sample in enumerate(samples):
        boxes = sample.boxes.copy()
        labels = list(sample.labels)
        rows = []
        for row, (box, label) in enumerate(zip(sample.boxes, sample.labels, strict=True)):
            kind = kinds.get((image_index, row))
            if kind:
                errors.append(PlantedError(kind, image_index, box, label, len(rows)))
            if kind == "wrong_class":
                labels[row] = str(rng.choice([name for name in classes if name != label]))
            if kind == "bad_box":
                shift = rng.uniform(*SHIFT_RANGE, 2) * rng.choice([-1, 1], 2) * (box[2:] - box[:2])
                boxes[row] = (box + np.tile(shift, 2)).clip(0, [sample.width, sample.height] * 2)
            if kind != "missing":
                rows.append(row)
        flags = {"crowd": sample.crowd[rows], "difficult": sample.difficult[rows], "areas": None}
        corrupted.append(
            replace(sample, boxes=boxes[rows], labels=tuple(labels[row] for row in rows), **flags)
        )
    return corrupted, errors


def compute_recalls(reports: list[Report], errors: list[PlantedError]) -> list[float]:
    """Return the percentage of each kind of `errors` among as many of its `reports`, which are ranked."""

    def is_match(report: Report, error: PlantedError) -> bool:
        if report.image_index != error.image_index:
            return False
        if error.kind == "missing":
            return box_iou(report.box[None], error.box[None]).item() >= 0.5
        return report.annotation == error.annotation

    recalls = []
    for kind in KINDS:
        planted = [error for error in errors if error.kind == kind]
        first = [report for report in reports if report.kind == kind][: len(planted)]
        recalls.append(100 * np.mean([any(is_match(report, error) for report in first) for error in planted]))
    return recalls


def run_audit(dataset: Dataset, out: Path, detector: kindof.Detector) -> list[Report]:
    result = kindof.audit(InMemoryDataset(dataset), out, model=detector, overwrite=True)
    indices = {labels.image: index for index, labels in enumerate(kindof.auditing.read_labels(out))}
    assert len(indices) == len(dataset.samples), result.problems
    return [
        Report(item.kind, indices[item.image], np.array(item.box), item.annotation)
        for item in result.read_findings()
    ]


def run_cleanlab(dataset: Dataset, out: Path, detector: kindof.Detector) -> list[list[Report]]:
    """Return cleanlab's reports at its default thresholds, and then at each of `CLEANLAB_THRESHOLDS`."""
    from cleanlab.object_detection import rank

    labels, predictions, label_rows = [], [], []
    with open_database(get_store_path(out, detector)) as database:
        store = QueryStore(database)
        auditor = Auditor(dataset, detector, store, store.add_images(dataset.samples, detector, []))
        for annotations, evidence in map(auditor.build_inputs, auditor.read_images()):
            rows = np.flatnonzero(~annotations.crowd)
            label_rows.append(rows)
            labels.append({"bboxes": annotations.boxes[rows], "labels": annotations.classes[rows]})
            boxes, classes, scores = select_detections(evidence)
            table = np.column_stack([boxes, scores])
            is_used = scores >= min(CLEANLAB_THRESHOLDS)
            predictions.append([table[is_used & (classes == index)] for index in range(len(dataset.classes))])
    inputs = rank._get_valid_inputs_for_compute_scores(rank.ALPHA, labels, predictions)
    rankings = []
    for threshold in (None, *CLEANLAB_THRESHOLDS):
        high = {"auxiliary_inputs": inputs, "high_probability_threshold": threshold}
        qualities = (
            rank.compute_overlooked_box_scores(**high),
            rank.compute_swap_box_scores(**high),
            rank.compute_badloc_box_scores(auxiliary_inputs=inputs, low_probability_threshold=threshold),
        )
        pairs = []
        for kind, images in zip(KINDS, qualities, strict=True):
            for index, values in enumerate(images):
                for row in np.flatnonzero(values < 1):
                    box = inputs[index]["pred_bboxes" if kind == "missing" else "lab_bboxes"][row]
                    annotation = None if kind == "missing" else label_rows[index][row]
                    pairs.append((values[row], Report(kind, index, np.array(box), annotation)))
        rankings.append([report for _, report in sorted(pairs, key=lambda pair: pair[0])])
    return rankings


def main(data: Path, out: Path, *, split: str = "test", model: str = "coco", seeds: int = 3) -> None:
    """Print the mean recalls over `seeds` corruptions of `data`. The model's outputs are stored in `out`."""
    dataset = DataSource(data).read_split(split)
    detector = kindof.Detector.load(model)
    results: dict[str, list[list[float]]] = {}
    for seed in range(seeds):
        samples, errors = corrupt_labels(dataset.samples, seed)
        corrupted = replace(dataset, samples=samples)
        results.setdefault("audit", []).append(compute_recalls(run_audit(corrupted, out, detector), errors))
        if find_spec("cleanlab"):
            recalls = [compute_recalls(reports, errors) for reports in run_cleanlab(corrupted, out, detector)]
            results.setdefault("cleanlab", []).append(recalls[0])
            results.setdefault("cleanlab, best threshold", []).append(np.max(recalls, axis=0))
    print_header(f"{data.name}, N = {len(errors) // len(KINDS)}", "removed", "relabelled", "displaced")
    for name, rows in results.items():
        print_row(name, *(f"{c.mean():.0f}% ({c.min():.0f} to {c.max():.0f})" for c in np.transpose(rows)))


if __name__ == "__main__":
    cyclopts.run(main)
