"""The format-independent data set types, and the validation that all formats share."""

import os
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from itertools import compress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kindof.errors import KindofError, format_truncated_list
from kindof.portable.box_ops import box_iou
from kindof.portable.image_io import read_image_size
from kindof.system.progress import log
from kindof.taxonomy import check_class_limits, index_names, normalize_name

_CLIP_TOLERANCE = 0.05  # pixels; a smaller correction is rounding, and is not logged
_DUPLICATE_IOU = 0.7  # above this, boxes of one class in two entries of an image are one object


@dataclass(frozen=True, eq=False)
class Sample:
    """One image and its N annotated objects."""

    path: Path
    width: int
    height: int
    boxes: NDArray[np.floating[Any]]  # [N, 4], xyxy pixels of the image after EXIF rotation
    labels: tuple[str, ...]
    crowd: NDArray[np.bool_]  # [N]
    difficult: NDArray[np.bool_]  # [N]
    repeat_count: int = 1  # how many times the split lists the image
    id: str | None = None  # the image id in a COCO file
    exhaustive_classes: frozenset[str] | None = None
    """With LVIS's federated labels, the normalized names of the classes that are exhaustively annotated or
    verified absent in this image. None means all classes of the data set."""
    areas: NDArray[np.floating[Any]] | None = None  # [N], COCO's `area` in square pixels; 0 if not annotated
    label_file: Path | None = None  # in the formats with one for each image
    record_indices: NDArray[np.intp] | None = (
        None  # [N], among the image's parsed objects, empty ones included
    )


@dataclass(frozen=True)
class Dataset:
    """One validated split of a data set."""

    path: Path
    format: str
    split: str
    samples: list[Sample]
    classes: list[str]
    supercategories: dict[str, str]
    class_ids: dict[str, int | str]
    errors: list[str]  # one error message per skipped image
    senses: dict[str, list[str]] = field(default_factory=dict)  # WordNet senses by class name
    index_file: Path | None = None  # the COCO file, or YOLO's data.yaml


class Annotation(NamedTuple):
    """One object as parsed, with an xyxy `box`."""

    label: str
    box: tuple[float, ...]
    crowd: bool = False
    difficult: bool = False
    area: float = 0  # COCO's `area`, which is the mask's; 0 if not annotated


class RawSample(NamedTuple):
    """One image as parsed, before validation."""

    path: Path
    annotations: list[Annotation]
    size: tuple[int, int] = (0, 0)  # annotated width and height; 0 or less if absent
    is_normalized: bool = False  # whether box coordinates are fractions of the image size
    id: str | None = None
    exhaustive_classes: frozenset[str] | None = None
    label_file: Path | None = None


@dataclass(frozen=True)
class RawSplit:
    """One split as a format's reader returns it, before validation."""

    samples: list[RawSample]
    classes: list[str] = field(default_factory=list)
    supercategories: dict[str, str] = field(default_factory=dict)
    class_ids: dict[str, int | str] = field(default_factory=dict)
    errors: list[str] = field(default_factory=list)
    senses: dict[str, str] = field(default_factory=dict)
    index_file: Path | None = None


def validate_split(raw: RawSplit, path: Path, format: str, split: str, require_images: bool) -> Dataset:
    """Return `raw` as a `Dataset`, with class spellings merged, boxes clipped and empty boxes dropped."""
    spellings = _merge_spellings(raw, path)
    samples = []
    errors = list(raw.errors)
    box_counts = Counter[str]()
    repeat_counts = Counter(sample.path for sample in raw.samples)
    for sample in _merge_repeated_images(raw.samples):
        try:
            size = _resolve_image_size(sample, require_images)
        except KindofError as error:
            errors.append(str(error))
            continue
        samples.append(_build_sample(sample, size, spellings, repeat_counts[sample.path], box_counts))
    if not samples:
        cause = format_truncated_list(errors, 1) or "it is empty"
        raise KindofError(f"{path}: no usable image in the '{split}' split; {cause}")
    if box_counts.total():
        message = "%s (%s): boxes clipped to the image: %d; empty boxes dropped: %d."
        log.info(message, path, split, box_counts["clipped"], box_counts["dropped"])
    for message in errors:
        log.warning("Skipped %s", message)
    ids = {spellings[normalize_name(name)]: id_ for name, id_ in reversed(raw.class_ids.items())}
    senses = {spellings[normalize_name(name)]: [sense] for name, sense in raw.senses.items()}
    classes = list(spellings.values())
    return Dataset(
        path, format, split, samples, classes, raw.supercategories, ids, errors, senses, raw.index_file
    )


def _merge_spellings(raw: RawSplit, path: Path) -> dict[str, str]:
    """Map each normalized class name of `raw` to its first spelling."""
    labels = {annotation.label for sample in raw.samples for annotation in sample.annotations}
    names = [*raw.classes, *sorted(labels)]
    spellings = index_names(names)
    if "" in spellings:
        raise KindofError(f"{path}: a class has an empty name")
    check_class_limits(spellings.values(), path)
    _check_declared_classes([name for name in raw.classes if name in labels], path)
    if variants := set(names) - set(spellings.values()):
        aliases = sorted(f"'{name}' as '{spellings[normalize_name(name)]}'" for name in variants)
        log.info("%s: reading %s.", path, format_truncated_list(aliases))
    return spellings


def _check_declared_classes(names: Iterable[str], path: Path) -> None:
    """Raise a `KindofError` if two different `names` would be merged into one class."""
    first_names: dict[str, str] = {}
    for name in names:
        other = first_names.setdefault(normalize_name(name), name)
        if other.split() != name.split():
            raise KindofError(
                f"{path} declares '{other}' and '{name}' as two classes, but they are spellings of one name; "
                "rename one to keep them apart, or spell both alike to merge them"
            )


def _merge_repeated_images(samples: Iterable[RawSample]) -> list[RawSample]:
    """Merge the `samples` that share an image path into one, with the union of their annotations."""
    merged: dict[Path, RawSample] = {}
    duplicate_count = 0
    for sample in samples:
        previous = merged.setdefault(sample.path, sample)
        if sample.annotations != previous.annotations:
            added = [item for item in sample.annotations if not _is_duplicate(item, previous.annotations)]
            duplicate_count += len(sample.annotations) - len(added)
            merged[sample.path] = previous._replace(annotations=previous.annotations + added)
    if duplicate_count:
        log.info("Duplicate boxes dropped from images that are labelled more than once: %d.", duplicate_count)
    return list(merged.values())


def _is_duplicate(annotation: Annotation, others: Iterable[Annotation]) -> bool:
    boxes = np.array([other.box for other in others if other.label == annotation.label]).reshape(-1, 4)
    return bool((box_iou(np.array([annotation.box]), boxes) > _DUPLICATE_IOU).any())


def _build_sample(
    raw: RawSample, size: tuple[int, int], spellings: Mapping[str, str], repeats: int, counts: Counter[str]
) -> Sample:
    """Clip the boxes of `raw` to `size`, and add the numbers of clipped and dropped boxes to `counts`."""
    limits = np.array([length or np.inf for length in size] * 2)
    raw_boxes = np.array([annotation.box for annotation in raw.annotations], dtype=np.float64).reshape(-1, 4)
    if raw.is_normalized:
        raw_boxes = raw_boxes * limits
    boxes = raw_boxes.clip(0, limits)
    keep_mask = (boxes[:, 2] > boxes[:, 0]) & (boxes[:, 3] > boxes[:, 1])
    counts["clipped"] += int((np.abs(boxes - raw_boxes)[keep_mask] > _CLIP_TOLERANCE).any(axis=1).sum())
    counts["dropped"] += int((~keep_mask).sum())
    annotations = list(compress(raw.annotations, keep_mask))
    labels = tuple(spellings[normalize_name(annotation.label)] for annotation in annotations)
    crowd = np.array([annotation.crowd for annotation in annotations], dtype=bool)
    difficult = np.array([annotation.difficult for annotation in annotations], dtype=bool)
    boxes = boxes[keep_mask]
    areas = np.array([annotation.area for annotation in annotations], dtype=np.float64)
    return Sample(
        raw.path,
        *size,
        boxes,
        labels,
        crowd,
        difficult,
        repeat_count=repeats,
        id=raw.id,
        exhaustive_classes=raw.exhaustive_classes,
        areas=areas,
        label_file=raw.label_file,
        record_indices=np.flatnonzero(keep_mask),
    )


def _resolve_image_size(sample: RawSample, require_images: bool) -> tuple[int, int]:
    has_size = min(sample.size) > 0
    if not require_images and not sample.is_normalized and not os.path.exists(sample.path):  # noqa: PTH110
        return sample.size if has_size else (0, 0)
    size = read_image_size(sample.path)
    if has_size and sample.size != size:
        cause = "labelled before EXIF rotation" if sample.size == size[::-1] else "resized after labelling"
        sizes = f"it is {size[0]} x {size[1]} but annotated as {sample.size[0]} x {sample.size[1]}"
        raise KindofError(f"{sample.path}: {sizes}; was it {cause}?")
    return size
