"""Label Studio's own JSON: a list of tasks with rectangles."""

import math
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from pydantic import BaseModel, FiniteFloat, TypeAdapter

from kindof.data.dataset import Annotation, RawSample, RawSplit
from kindof.data.layout import DEFAULT_SPLIT, DataFormat, DirectoryIndex, SplitReaders, parse_path
from kindof.errors import KindofError, translate_read_errors
from kindof.system.parsing import MAX_JSON_BYTES, read_bytes
from kindof.system.progress import log

_PROBE_BYTES = 2**16


class _Rectangle(BaseModel):
    """Percentages of the image's size, and clockwise degrees about the top left corner."""

    x: FiniteFloat
    y: FiniteFloat
    width: FiniteFloat
    height: FiniteFloat
    rotation: FiniteFloat = 0
    rectanglelabels: list[str]


class _Region(BaseModel):
    type: str = ""
    original_width: int = 1
    original_height: int = 1
    value: dict[str, Any] = {}


class _Result(BaseModel):
    result: list[_Region]
    was_cancelled: bool = False


class _Task(BaseModel):
    data: dict[str, Any]
    annotations: list[_Result] = []
    predictions: list[_Result | int] = []  # an export may list only their ids


def _find_directory_splits(index: DirectoryIndex) -> SplitReaders:
    """Return a split for each task file, unless the directory may also hold labels in another format."""
    files = index.find_files(".json")
    other_files = index.find_files(".xml", ".txt", ".yaml", ".yml")
    if not all(file.name.endswith("config.xml") for file in other_files) or not all(
        map(_has_task_keys, files)
    ):
        return {}
    names = [file.relative_to(index.root).with_suffix("").as_posix() for file in files]
    pairs = zip(names if len(files) != 1 else [DEFAULT_SPLIT], files, strict=True)
    return {name: partial(_read_tasks, file, index) for name, file in pairs}


def _find_file_splits(file: Path) -> SplitReaders:
    if file.suffix.lower() != ".json" or not _has_task_keys(file):
        return {}
    return {DEFAULT_SPLIT: partial(_read_tasks, file, DirectoryIndex(file.parent))}


def _has_task_keys(file: Path) -> bool:
    with translate_read_errors(file), file.open("rb") as stream:
        probe = stream.read(_PROBE_BYTES)
    is_array = probe.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"[")
    return is_array and b'"result"' in probe and (b'"rectanglelabels"' in probe or b'"data"' in probe)


def _read_tasks(file: Path, index: DirectoryIndex) -> RawSplit:
    """Read each task's last annotation or, if no task has been annotated, its last prediction."""
    with translate_read_errors(file):
        tasks = TypeAdapter(list[_Task]).validate_json(read_bytes(file, MAX_JSON_BYTES))
    is_annotated = any(task.annotations for task in tasks)
    samples = []
    for number, task in enumerate(tasks, 1):
        candidates = task.annotations if is_annotated else task.predictions
        results = [item for item in candidates if isinstance(item, _Result) and not item.was_cancelled]
        if not results:
            continue
        if not isinstance(url := task.data.get("image"), str):
            raise KindofError(f"{file}: task {number} has no data.image; export the project as COCO")
        name = parse_path(unquote(url.rpartition("?d=")[2].partition("?")[0]))
        path = index.find_image(name, file) or file.parent / name.name
        with translate_read_errors(f"{file}, task {number}"):
            annotations = [item for region in results[-1].result for item in _parse_region(region)]
        samples.append(RawSample(path, annotations, is_normalized=True))
    if len(samples) < len(tasks):
        log.warning("%d of %d tasks are unlabelled, and are not used.", len(tasks) - len(samples), len(tasks))
    return RawSplit(samples)


def _parse_region(region: _Region) -> list[Annotation]:
    """Return one annotation per label of `region`, with the normalized box that encloses its rectangle."""
    if region.type != "rectanglelabels":
        if {"x", "points", "rle"} & region.value.keys():
            raise ValueError(f"a region has type '{region.type}', not rectanglelabels; export as COCO")
        return []  # a choice, a text or a relation
    rectangle = _Rectangle.model_validate(region.value)
    aspect_ratio = max(1, region.original_width) / max(1, region.original_height)
    cosine = math.cos(math.radians(rectangle.rotation))
    sine = math.sin(math.radians(rectangle.rotation))
    offsets = [(x, y) for x in (0, rectangle.width) for y in (0, rectangle.height)]
    xs = [(rectangle.x + x * cosine - y * sine / aspect_ratio) / 100 for x, y in offsets]
    ys = [(rectangle.y + x * sine * aspect_ratio + y * cosine) / 100 for x, y in offsets]
    return [Annotation(label, (min(xs), min(ys), max(xs), max(ys))) for label in rectangle.rectanglelabels]


FORMAT = DataFormat("Label Studio JSON", _find_directory_splits, _find_file_splits)
