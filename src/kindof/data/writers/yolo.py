"""YOLO text labels and their `data.yaml`."""

from collections.abc import Iterator

import yaml

from kindof.data.writers.base import DatasetContent, DatasetWriter
from kindof.results import Detections


def build_writer(split: str) -> DatasetWriter:
    image_directory = f"images/{split}"

    def format_config(content: DatasetContent) -> Iterator[str]:
        names = dict(sorted((class_id, name) for name, class_id in content.class_ids.items()))
        yield yaml.safe_dump({split: image_directory, "names": names}, allow_unicode=True, sort_keys=False)

    label_pattern = f"labels/{split}/{{}}.txt"
    return DatasetWriter(image_directory, {"data.yaml": format_config}, label_pattern, Detections.to_yolo)
