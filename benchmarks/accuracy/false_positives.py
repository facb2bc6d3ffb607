"""Unknown, duplicate and background detections at a model's default thresholds, on a COCO dataset.

python -m benchmarks.accuracy.false_positives DATA [--model M] [--count N]
"""

from collections.abc import Iterator, Sequence
from pathlib import Path

import cyclopts
import numpy as np
from PIL import Image

from kindof import Detector
from kindof.data import DataSource, Sample
from kindof.portable.box_ops import box_intersection, box_iou
from kindof.portable.image_io import read_image, resize_image

CROP_SIZE = 128
MIN_BACKGROUND_CROPS = 4
DUPLICATE_IOU = 0.7


def iterate_background_crops(samples: Sequence[Sample]) -> Iterator[Image.Image]:
    """Yield each image's lowest-variance square that intersects no labelled box.

    COCO does not label every object, so the fraction of crops with a detection is an upper bound.
    """
    for sample in samples:
        grid = CROP_SIZE * np.mgrid[: sample.width // CROP_SIZE, : sample.height // CROP_SIZE]
        corners = grid.reshape(2, -1).T
        squares = np.hstack([corners, corners + CROP_SIZE])
        is_background = ~box_intersection(squares, sample.boxes).any(axis=1)
        image = read_image(sample.path)
        crops = [image.crop(box) for box in squares[is_background].tolist()]
        if len(crops) >= MIN_BACKGROUND_CROPS:
            yield min(crops, key=lambda crop: resize_image(crop, 32, 32).std(axis=(0, 1)).sum())


def main(data: Path, *, model: str = "voc", count: int = 200) -> None:
    detector = Detector.load(model)
    source = DataSource(data)
    samples = source.read_split(source.get_test_split()).samples[:count]
    unknown_counts = []
    duplicate_count = 0
    for detections in detector.predict([sample.path for sample in samples]):
        unknown_counts.append(len(detections.unknown))
        boxes = np.array([detection.box for detection in detections]).reshape(-1, 4)
        duplicate_count += np.triu(box_iou(boxes, boxes) > DUPLICATE_IOU, 1).sum()
    mean_count = np.mean(unknown_counts)
    print(f"{len(samples)} images: {mean_count:.2f} unknown boxes per image, at most {max(unknown_counts)}")
    print(f"pairs of boxes with IoU above {DUPLICATE_IOU}: {duplicate_count}")
    has_detection = [bool(detector.predict(crop)) for crop in iterate_background_crops(samples)]
    print(f"background crops with a detection: {sum(has_detection)} of {len(has_detection)}")


if __name__ == "__main__":
    cyclopts.run(main)
