"""The recall of large unknown objects against the number of unknown detections, as the threshold varies.

    python -m benchmarks.accuracy.tradeoff DATA [--model M] [--split S] [--plot FILE] [--sheet FILE]

`--sheet` draws 100 random unknown detections at the default threshold, for inspection.
"""

from collections.abc import Sequence
from pathlib import Path
from random import Random
from typing import NamedTuple

import cyclopts
import numpy as np
from matplotlib.figure import Figure
from PIL import Image, ImageDraw

from kindof import Detection, Detector
from kindof.data import DataSource, Sample
from kindof.evaluation import match_detections
from kindof.portable.box_ops import box_area
from kindof.portable.image_io import read_image

LARGE_AREA = 96**2
CELL_SIZE = 200
GRID_SIZE = 10
THRESHOLDS = (0.8, 0.7, 0.6, 0.5, 0.4, 0.3, 0.25, 0.2)


class OperatingPoint(NamedTuple):
    boxes_per_image: float
    large_recall: float  # percent
    precision: float  # percent


def measure_unknowns(
    samples: Sequence[Sample], detections: Sequence[Sequence[Detection]], classes: Sequence[str]
) -> OperatingPoint:
    matches = match_detections(samples, detections, classes)
    is_large = np.concatenate([box_area(sample.boxes) > LARGE_AREA for sample in samples])
    is_large &= (matches.object_classes == matches.unknown_index) & (matches.object_weights > 0)
    object_indices = matches.matched_objects[matches.class_indices == matches.unknown_index]
    is_matched = object_indices >= 0
    return OperatingPoint(
        boxes_per_image=len(object_indices) / len(samples),
        large_recall=100 * is_large[object_indices[is_matched]].sum() / is_large.sum(),
        precision=100 * is_matched.mean(),
    )


def draw_plot(curve: Sequence[OperatingPoint], default: OperatingPoint) -> Figure:
    box_counts, recalls, precisions = np.array(curve).T
    figure = Figure(figsize=(6.5, 4), layout="constrained")
    axes = figure.add_subplot(
        xlabel="unknown boxes per image", ylabel="%", xlim=(0, box_counts.max() + 0.3), ylim=(0, 100)
    )
    axes.plot(box_counts, recalls, ".-", label="recall of unknown objects over 96 x 96")
    axes.plot(box_counts, precisions, ".-", label="unknown boxes that match a label")
    axes.plot([default.boxes_per_image] * 2, default[1:], "k*", markersize=10, label="default threshold")
    tick_labels = [f"{threshold:.2f}".removeprefix("0") for threshold in THRESHOLDS]
    axes.secondary_xaxis("top", xlabel="--threshold").set_ticks(box_counts, tick_labels)
    axes.legend(frameon=False)
    return figure


def draw_sheet(unknowns: Sequence[tuple[Sample, Detection]]) -> Image.Image:
    sheet = Image.new("RGB", (GRID_SIZE * CELL_SIZE, GRID_SIZE * CELL_SIZE))
    for index, (sample, detection) in enumerate(Random(0).sample(unknowns, min(GRID_SIZE**2, len(unknowns)))):
        left, top, right, bottom = detection.box
        x = (left + right) / 2
        y = (top + bottom) / 2
        half_extent = 0.7 * max(right - left, bottom - top) + 15
        image = read_image(sample.path).copy()
        ImageDraw.Draw(image).rectangle(detection.box, outline="red", width=max(1, round(half_extent / 60)))
        crop = image.crop((x - half_extent, y - half_extent, x + half_extent, y + half_extent))
        row, column = divmod(index, GRID_SIZE)
        sheet.paste(crop.resize((CELL_SIZE - 4, CELL_SIZE - 4)), (column * CELL_SIZE, row * CELL_SIZE))
    return sheet


def main(
    data: Path,
    *,
    model: str = "voc",
    split: str = "test",
    plot: Path | None = None,
    sheet: Path | None = None,
) -> None:
    detector = Detector.load(model)
    samples = DataSource(data).read_split(split).samples
    visible = [detector.predict(sample.path).detections for sample in samples]
    default = measure_unknowns(samples, visible, detector.classes)
    print(f"{default.boxes_per_image:.2f} unknown boxes per image; {default.precision:.1f}% match a label")
    print(f"recall of unknown objects over 96 x 96: {default.large_recall:.1f}%")
    if plot:
        ranked = [detector.predict(sample.path, threshold=0).detections for sample in samples]
        curve = []
        for threshold in THRESHOLDS:
            filtered = [[item for item in detections if item.score >= threshold] for detections in ranked]
            curve.append(measure_unknowns(samples, filtered, detector.classes))
        draw_plot(curve, default).savefig(plot)
    if sheet:
        pairs = zip(samples, visible, strict=True)
        unknowns = [(sample, item) for sample, detections in pairs for item in detections if not item.known]
        draw_sheet(unknowns).save(sheet)


if __name__ == "__main__":
    cyclopts.run(main)
