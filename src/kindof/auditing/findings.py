"""The records of an audit directory, and the reading and writing of their files."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import repeat
from pathlib import Path
from typing import Any, Literal, Self, TypeVar, get_args

from pydantic import TypeAdapter

from kindof.data import Sample
from kindof.errors import translate_read_errors
from kindof.system.filesystem import PathLike

AUDIT_FILE = "audit.json"
FINDINGS_FILE = "findings.jsonl"
LABELS_FILE = "labels.jsonl"
DECISIONS_FILE = "decisions.json"  # written by the review page

Record = TypeVar("Record")
Box = tuple[float, float, float, float]  # xyxy pixels of the image after EXIF rotation
Format = Literal["coco", "yolo", "voc", "label-studio"]
Kind = Literal["missing", "wrong_class", "bad_box", "duplicate", "spurious", "unknown"]
KINDS: tuple[Kind, ...] = get_args(Kind)


@dataclass(frozen=True, kw_only=True)
class Finding:
    """A likely error in the labels. `box` and `label` are the corrected values."""

    id: int = 0  # the line number in `findings.jsonl`
    image: str  # relative to `AuditInfo.image_directory`
    kind: Kind
    box: Box
    label: str
    score: float
    annotation: int | None = None  # the index among the image's labelled objects
    original_box: Box | None = None
    original_label: str | None = None
    group: int | None = None  # the cluster of an `unknown` finding, from 1


@dataclass(frozen=True)
class LabelledObject:
    box: Box
    label: str
    crowd: bool = False
    difficult: bool = False
    area: float = 0  # COCO's `area`; 0 if not annotated
    record_index: int | None = None  # among the image's objects in the data set's own file


@dataclass(frozen=True)
class ImageLabels:
    """One image's labels at the time of the audit."""

    image: str
    width: int
    height: int
    objects: list[LabelledObject]
    id: str | None = None  # the image id in a COCO file

    @classmethod
    def from_sample(cls, sample: Sample, image: str) -> Self:
        areas = [0] * len(sample.labels) if sample.areas is None else sample.areas.tolist()
        boxes = map(tuple, sample.boxes.tolist())
        columns = boxes, sample.labels, sample.crowd.tolist(), sample.difficult.tolist(), areas
        indices = repeat(None) if sample.record_indices is None else sample.record_indices.tolist()
        objects = [LabelledObject(*row) for row in zip(*columns, indices, strict=False)]
        return cls(image, sample.width, sample.height, objects, sample.id)


@dataclass(frozen=True, kw_only=True)
class AuditInfo:
    """The content of `audit.json`. `format` and `class_ids` are those of the corrected copy."""

    version: Literal[1] = 1
    data: Path
    split: str
    format: Format
    image_directory: Path
    class_ids: dict[str, int | str]

    @classmethod
    def load(cls, directory: PathLike) -> Self:
        """Read the `audit.json` in `directory`. Raises `KindofError` if it is missing or invalid."""
        path = Path(directory, AUDIT_FILE).expanduser()
        with translate_read_errors(path):
            return TypeAdapter(cls).validate_python(json.loads(path.read_bytes()))


def read_findings(directory: PathLike) -> Iterator[Finding]:
    """Yield the findings of an audit, by descending score.

    Args:
        directory: The `out` of `audit`.

    Raises:
        KindofError: `findings.jsonl` is missing, or has an invalid line.
    """
    return _read_records(Path(directory, FINDINGS_FILE).expanduser(), Finding)


def read_labels(directory: PathLike) -> Iterator[ImageLabels]:
    """Yield each image's labels as audited. Raises `KindofError` if the file in `directory` is invalid."""
    return _read_records(Path(directory, LABELS_FILE).expanduser(), ImageLabels)


def encode_record(record: Any) -> str:
    """Return the dataclass instance `record` as one line of ASCII JSON."""
    return json.dumps(record, default=lambda value: str(value) if isinstance(value, Path) else vars(value))


def write_records(path: Path, records: Iterable[Any]) -> None:
    """Write the dataclass instances `records` to `path`, one on each line."""
    with path.open("w", encoding="utf-8") as file:
        file.writelines(encode_record(record) + "\n" for record in records)


def _read_records(path: Path, record_type: type[Record]) -> Iterator[Record]:
    adapter = TypeAdapter(record_type)
    with translate_read_errors(path):
        file = path.open("rb")
    with file:
        for number, line in enumerate(file, 1):
            if line.strip():
                with translate_read_errors(f"{path}, line {number}"):
                    record = adapter.validate_python(json.loads(line))
                yield record
