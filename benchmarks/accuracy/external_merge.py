"""The recall that `predict(image, known=...)` adds to DETR, and to a DETR limited to a subset of classes.

python -m benchmarks.accuracy.external_merge DATA [--model M] [--classes A,B] [--images N]
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from pathlib import Path

import cyclopts
import numpy as np
from scipy.optimize import linear_sum_assignment

from benchmarks.tables import print_header, print_row
from examples.merge_with_detr import Detr
from kindof import Detector
from kindof.config import ModelSpec
from kindof.data import DataSource
from kindof.evaluation import MATCH_IOU
from kindof.model.files import find_model
from kindof.portable.box_ops import box_iou
from kindof.portable.image_io import read_image
from kindof.taxonomy import find_names, normalize_name


def find_recalled(true_boxes: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    """Return a mask of the `true_boxes` that are matched one-to-one with `boxes`, ignoring labels."""
    ious = box_iou(true_boxes, boxes)
    rows, columns = linear_sum_assignment(np.where(ious > MATCH_IOU, 100 + ious, 0), maximize=True)
    return np.isin(np.arange(len(true_boxes)), rows[ious[rows, columns] > MATCH_IOU])


def is_in_subset(names: Iterable[str], subset: Collection[str]) -> np.ndarray:
    return np.array([normalize_name(name) in subset for name in names], dtype=bool)


def main(
    data: Path,
    *,
    model: tuple[str, ...] = ("coco", "voc"),
    classes: str | None = None,
    threshold: float = 0.7,
    lower: float = 0.3,
    split: str = "test",
    images: int | None = None,
) -> None:
    """Print class-agnostic recall, excluding crowds and difficult objects.

    Args:
        data: A dataset.
        model: A kindof model to merge with DETR. Can be repeated.
        classes: The classes that the narrow DETR reports. Defaults to the 20 of VOC.
        threshold: DETR's score threshold.
        lower: A lower threshold for DETR alone, as a baseline.
        split: The split of `data`.
        images: Use only this many images.
    """
    detr = Detr()
    detectors = {name: Detector.load(name) for name in model}
    requested = classes or ModelSpec.load(find_model("voc")).classes
    subset = set(map(normalize_name, find_names(requested, detr.model.config.id2label.values(), "DETR")))
    samples = DataSource(data).read_split(split).samples[:images]
    rows: dict[str, Counter[str]] = defaultdict(Counter)
    object_counts = Counter[str]()
    for sample in samples:
        image = read_image(sample.path)
        is_counted = ~(sample.crowd | sample.difficult)
        in_subset = is_in_subset(sample.labels, subset)[is_counted]
        object_counts.update(subset=int(in_subset.sum()), other=int((~in_subset).sum()))
        full = detr(image, min(threshold, lower))
        narrow = full[is_in_subset(full.data["class_name"], subset)]
        outputs = {name: detector.run_model(image) for name, detector in detectors.items()}
        for baseline, candidates in (("DETR", full), ("narrow DETR", narrow)):
            external = candidates[candidates.confidence > threshold]
            results = {
                baseline: external,
                f"{baseline} at {lower}": candidates[candidates.confidence > lower],
            }
            for name, detector in detectors.items():
                merged = detector.postprocess(outputs[name], known=external)
                results[f"{baseline} + {name}"] = merged.to_supervision()
            for title, detections in results.items():
                is_recalled = find_recalled(sample.boxes[is_counted], detections.xyxy)
                rows[title]["subset"] += is_recalled[in_subset].sum()
                rows[title]["other"] += is_recalled[~in_subset].sum()
                rows[title]["boxes"] += len(detections)

    print(
        f"{len(samples)} images, {object_counts.total()} objects, {object_counts['subset']} in the subset\n"
    )
    print_header("", "recall", "of the narrow classes", "of the others", "boxes per image")
    for title, counts in rows.items():
        recalls = [
            sum(counts[key] for key in keys) / max(1, sum(object_counts[key] for key in keys))
            for keys in (["subset", "other"], ["subset"], ["other"])
        ]
        cells = [f"{100 * recall:.1f}" for recall in recalls]
        print_row(title, *cells, f"{counts['boxes'] / len(samples):.1f}")


if __name__ == "__main__":
    cyclopts.run(main)
