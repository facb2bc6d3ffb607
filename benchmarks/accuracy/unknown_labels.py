"""The labels that a model gives to objects of classes that it does not know, at its default thresholds.

python -m benchmarks.accuracy.unknown_labels DATA A,B [--model M] [--split S] [--side N]
"""

from collections import Counter
from pathlib import Path

import cyclopts
import numpy as np

from kindof import Detection, Detector
from kindof.data import DataSource
from kindof.evaluation import MATCH_IOU
from kindof.portable.box_ops import box_area, box_iou

MISSED = "missed"


def format_label(detection: Detection) -> str:
    return detection.label if detection.known else f"unknown {detection.label}"


def main(data: Path, classes: str, *, model: str = "voc", split: str = "test", side: int = 0) -> None:
    """Count the label of the highest-scoring detection on each object whose area exceeds `side` squared."""
    detector = Detector.load(model)
    label_counts = {name: Counter[str]() for name in classes.split(",")}
    for sample in DataSource(data).read_split(split).samples:
        is_selected = np.isin(sample.labels, list(label_counts)) & (box_area(sample.boxes) > side**2)
        indices = np.flatnonzero(is_selected & ~sample.crowd & ~sample.difficult)
        if not len(indices):
            continue
        detections = detector.predict(sample.path).detections
        boxes = np.array([detection.box for detection in detections]).reshape(-1, 4)
        for index, is_match in zip(indices, box_iou(sample.boxes[indices], boxes) > MATCH_IOU, strict=True):
            label = format_label(detections[is_match.argmax()]) if is_match.any() else MISSED
            label_counts[sample.labels[index]][label] += 1
    for name, counts in label_counts.items():
        print(f"{name}: {dict(counts.most_common())}")
    totals = sum(label_counts.values(), Counter[str]())
    unknown_count = sum(count for label, count in totals.items() if label.startswith("unknown "))
    known_count = totals.total() - unknown_count - totals[MISSED]
    print(f"unknown {unknown_count}, known {known_count}, missed {totals[MISSED]}")


if __name__ == "__main__":
    cyclopts.run(main)
