"""Omits the objects that are already labelled, when a source of `discover` is a data set."""

import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import groupby
from pathlib import Path

import numpy as np

from kindof.data import DataSource, Sample
from kindof.discovery.results import DetectedInstance
from kindof.errors import KindofError
from kindof.portable.box_ops import Floats, Mask, box_area, box_intersection, box_iou
from kindof.system.filesystem import PathLike
from kindof.system.progress import log
from kindof.taxonomy import index_names, normalize_name

_MIN_OVERLAP = 0.5  # IoU with a labelled box, or the fraction of a box that is inside a labelled crowd
_ANNOTATION_SUFFIXES = ".json", ".yaml", ".yml"


def read_labelled_sources(sources: Iterable[PathLike]) -> tuple[list[PathLike], dict[str, Sample]]:
    """Return `sources` with each annotation file replaced by its images, and all samples by absolute path.

    Raises:
        KindofError: An annotation file is invalid. A directory whose labels are invalid is only logged.
    """
    image_sources: list[PathLike] = []
    samples: list[Sample] = []
    for source in sources:
        path = Path(source).expanduser()
        if path.suffix.lower() in _ANNOTATION_SUFFIXES and path.is_file():
            file_samples = _read_all_splits(DataSource(path), require_images=True)
            image_sources += [sample.path for sample in file_samples]
            samples += file_samples
            continue
        image_sources.append(source)
        try:
            data_source = DataSource(path) if path.is_dir() else None
        except KindofError:  # not a data set
            continue
        try:
            samples += _read_all_splits(data_source, require_images=False) if data_source else []
        except KindofError as error:
            log.warning("Labelled objects are not omitted, since the labels cannot be read: %s", error)
    return image_sources, {_get_path_key(sample.path): sample for sample in samples}


def omit_labelled_instances(
    instances: list[DetectedInstance],
    embeddings: Floats,
    samples: Mapping[str, Sample],
    known_classes: Sequence[str],
) -> tuple[list[DetectedInstance], Floats]:
    """Return the `instances`, which are in image order, and their `embeddings`, less those in `samples`."""
    known_keys = index_names(known_classes)
    keep_rows = []
    for image, row_group in groupby(range(len(instances)), key=lambda row: instances[row].picture):
        rows = np.array(list(row_group))
        if sample := samples.get(_get_path_key(image.path)):
            boxes = np.array([instances[row].detection.box for row in rows])
            rows = rows[~find_labelled_boxes(boxes, sample, known_keys)]
        keep_rows += rows.tolist()
    if len(keep_rows) == len(instances):
        return instances, embeddings
    log.info("Objects omitted because they are already labelled: %d.", len(instances) - len(keep_rows))
    return [instances[row] for row in keep_rows], embeddings[keep_rows]


def find_labelled_boxes(boxes: Floats, sample: Sample, known_keys: Collection[str]) -> Mask:
    """Return the mask of the `boxes` [N, 4] that `sample` labels.

    An unknown object inside a crowd counts only if the crowd's class is not among the model's `known_keys`.
    """
    is_unknown_class = np.array([normalize_name(label) not in known_keys for label in sample.labels], bool)
    crowd_boxes = sample.boxes[sample.crowd & is_unknown_class]
    is_in_crowd = box_intersection(boxes, crowd_boxes) > _MIN_OVERLAP * box_area(boxes)[:, None]
    is_match = box_iou(boxes, sample.boxes) >= _MIN_OVERLAP
    return np.logical_or(is_match.any(axis=1), is_in_crowd.any(axis=1))


def _read_all_splits(source: DataSource, require_images: bool) -> list[Sample]:
    return [sample for split in source.splits for sample in source.read_split(split, require_images).samples]


def _get_path_key(path: Path) -> str:
    # Links are not resolved: those of a previous run's `groups.json` must not label the original images.
    return os.path.abspath(path)  # noqa: PTH100
