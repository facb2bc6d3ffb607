"""Edits a snapshot of a data set's label files, so that the corrected copy keeps what kindof does not read.

A *record* is one object as its file has it: a COCO annotation, a VOC `<object>` or a YOLO row.
"""

import json
import math
import shutil
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple, TypeVar
from xml.etree.ElementTree import Element, SubElement, indent, tostring

import numpy as np
import yaml

from kindof.auditing.findings import AuditInfo, ImageLabels, LabelledObject
from kindof.data import Dataset, Sample
from kindof.data.formats.voc import CVAT_ROTATION_PATH, parse_xml
from kindof.data.formats.yolo_rows import parse_box
from kindof.data.writers.base import format_json_array
from kindof.data.writers.voc import round_corners
from kindof.errors import translate_read_errors
from kindof.portable.postprocess import BOX_DECIMALS
from kindof.system.parsing import read_lines, read_yaml

SNAPSHOT_DIRECTORY = ".labels"  # each image's label file, named by its line in labels.jsonl from 0
_INDEX_FILE = "index"  # the COCO file, or data.yaml
_POSE_KEYS = "kpt_shape", "flip_idx"
_MIN_POLYGON_FIELDS = 9  # a class and four vertices; a shorter row may be a box with a score and a track id

Record = TypeVar("Record")
ClassIds = Mapping[str, int | str]


class CorrectedImage(NamedTuple):
    line_index: int
    file_name: str  # of the copy
    labels: ImageLabels  # as audited
    objects: list[LabelledObject]  # as corrected


def save_snapshot(directory: Path, dataset: Dataset, samples: Iterable[Sample]) -> None:
    """Copy the label files of `samples` into the audit `directory`."""
    snapshot = directory / SNAPSHOT_DIRECTORY
    snapshot.mkdir()
    files = {str(index): sample.label_file for index, sample in enumerate(samples)}
    for name, file in (files | {_INDEX_FILE: dataset.index_file}).items():
        if file:
            shutil.copyfile(file, snapshot / name)


def _edit_records(
    records: Sequence[Record],
    image: CorrectedImage,
    edit: Callable[[Record | None, LabelledObject | None, LabelledObject], Record],
) -> Iterator[Record]:
    """Yield the corrected `records`. `edit` takes a record, its object and the correction, or None twice."""
    originals = {item.record_index: item for item in image.labels.objects}
    corrections = {item.record_index: item for item in image.objects}
    for index, record in enumerate(records):
        if index not in originals:  # it has no box, so it was not audited
            yield record
        elif index in corrections:
            yield edit(record, originals[index], corrections[index])
    for item in image.objects:
        if item.record_index is None or item.record_index >= len(records):
            yield edit(None, None, item)


def _parse_id(value: object) -> str:
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


class CocoEditor:
    """The COCO file in `snapshot`. Its annotations are held as text, since parsed masks are much larger."""

    def __init__(self, snapshot: Path, info: AuditInfo, class_ids: ClassIds) -> None:
        self._annotations: defaultdict[str, list[str]] = defaultdict(list)
        self._max_id = 0
        with translate_read_errors(snapshot / _INDEX_FILE):
            self._content = json.loads(
                (snapshot / _INDEX_FILE).read_bytes(), object_hook=self._add_annotation
            )
        self._images = {_parse_id(image["id"]): image for image in self._content["images"]}
        categories = self._content["categories"]
        numeric_ids = [int(id_) for item in categories if (id_ := _parse_id(item["id"])).isdecimal()]
        new_names = [name for name in class_ids if name not in info.class_ids]
        new_ids = dict(zip(new_names, count(max(numeric_ids, default=0) + 1), strict=False))
        categories += [{"id": id_, "name": name} for name, id_ in new_ids.items()]
        self._class_ids = info.class_ids | new_ids

    def _add_annotation(self, record: dict[str, Any]) -> dict[str, Any] | None:
        if not {"image_id", "category_id"} <= record.keys():
            return record
        self._annotations[_parse_id(record["image_id"])].append(json.dumps(record))
        if (id_ := _parse_id(record.get("id"))).isdecimal():
            self._max_id = max(self._max_id, int(id_))
        return None

    def get_file_name(self, labels: ImageLabels) -> str:
        return str(self._images[str(labels.id)].get("file_name") or "")

    def format_instances(self, read_images: Callable[[], Iterator[CorrectedImage]]) -> Iterator[str]:
        """Yield the text of the corrected file."""
        other_keys = [key for key in self._content if key not in ("images", "annotations")]
        yield "{" + "".join(f"{json.dumps(key)}: {json.dumps(self._content[key])},\n" for key in other_keys)
        yield '"images": '
        yield from format_json_array(
            self._images[str(image.labels.id)] | {"file_name": image.file_name} for image in read_images()
        )
        yield ',\n"annotations": '
        yield from format_json_array(self._build_annotations(read_images()))
        yield "}\n"

    def _build_annotations(self, images: Iterable[CorrectedImage]) -> Iterator[dict[str, Any]]:
        new_ids = count(self._max_id + 1)
        for image in images:
            image_id = str(image.labels.id)
            records = list(map(json.loads, self._annotations[image_id]))
            for record in _edit_records(records, image, self._edit_annotation):
                record.setdefault("image_id", self._images[image_id]["id"])
                yield record if "id" in record else {"id": next(new_ids), **record}

    def _edit_annotation(
        self, record: dict[str, Any] | None, original: LabelledObject | None, item: LabelledObject
    ) -> dict[str, Any]:
        record = record or {"iscrowd": int(item.crowd), "segmentation": []}
        if not original or original.label != item.label:
            record["category_id"] = self._class_ids[item.label]
        if not original or original.box != item.box:
            left, top, right, bottom = item.box
            record["bbox"] = [round(value, BOX_DECIMALS) for value in (left, top, right - left, bottom - top)]
            if not record.get("segmentation"):  # otherwise `area` is that of the mask, which is kept
                record["area"] = round((right - left) * (bottom - top), BOX_DECIMALS)
            if isinstance(attributes := record.get("attributes"), dict) and attributes.get("rotation"):
                attributes["rotation"] = 0
        return record


class VocEditor:
    """The XML files in `snapshot`."""

    def __init__(self, snapshot: Path) -> None:
        self._snapshot = snapshot

    def format_labels(self, image: CorrectedImage) -> str | None:
        """Return the corrected file of `image`, or None if it had none."""
        if not (file := self._snapshot / str(image.line_index)).is_file():
            return None
        root = parse_xml(file)
        _get_child(root, "filename").text = image.file_name
        elements = list(_edit_records(root.findall("object"), image, partial(_edit_element, image.labels)))
        root[:] = [*(child for child in root if child.tag != "object"), *elements]
        indent(root)
        return tostring(root, encoding="unicode") + "\n"


def _get_child(parent: Element, tag: str) -> Element:
    child = parent.find(tag)
    return SubElement(parent, tag) if child is None else child


def _edit_element(
    labels: ImageLabels, element: Element | None, original: LabelledObject | None, item: LabelledObject
) -> Element:
    if element is None:
        element = Element("object")
        for tag, text in {"name": "", "pose": "Unspecified", "truncated": "0", "difficult": "0"}.items():
            SubElement(element, tag).text = text
    if not original or original.label != item.label:
        _get_child(element, "name").text = item.label
    if not original or original.box != item.box:
        for tag, value in round_corners(item.box, labels.width, labels.height).items():
            _get_child(_get_child(element, "bndbox"), tag).text = str(value)
        for rotation in element.findall(CVAT_ROTATION_PATH):
            rotation.text = "0"
    return element


class YoloEditor:
    """The label files in `snapshot`. A new row has the shape of the others: a box, a polygon or a pose."""

    def __init__(self, snapshot: Path, class_ids: ClassIds) -> None:
        self._snapshot = snapshot
        self._class_ids = class_ids
        config = read_yaml(snapshot / _INDEX_FILE) if (snapshot / _INDEX_FILE).is_file() else {}
        with translate_read_errors(snapshot / _INDEX_FILE):
            self._pose_config = {key: list(map(int, config[key])) for key in _POSE_KEYS if key in config}
        self._keypoint_field_count = math.prod(self._pose_config.get("kpt_shape") or [0])
        files = (file for file in snapshot.iterdir() if file.name != _INDEX_FILE)
        self._has_polygons = not self._keypoint_field_count and any(
            len(line.split()) >= _MIN_POLYGON_FIELDS for file in files for _, line in read_lines(file)
        )

    def format_pose_config(self) -> str:
        """Return the lines of `data.yaml` that describe keypoints."""
        return yaml.safe_dump(self._pose_config, default_flow_style=None) if self._pose_config else ""

    def format_labels(self, image: CorrectedImage) -> str:
        file = self._snapshot / str(image.line_index)
        rows = [line.split() for _, line in read_lines(file)] if file.is_file() else []
        edited_rows = _edit_records(rows, image, partial(self._edit_row, image.labels))
        return "".join(" ".join(row) + "\n" for row in edited_rows)

    def _edit_row(
        self,
        labels: ImageLabels,
        row: list[str] | None,
        original: LabelledObject | None,
        item: LabelledObject,
    ) -> list[str]:
        class_id = str(self._class_ids[item.label])
        if row and original and original.box == item.box:
            return [class_id, *row[1:]]
        size = [labels.width, labels.height]
        start, end = np.reshape(item.box, (2, 2)) / size
        values = np.concatenate([(start + end) / 2, end - start])
        other_fields = row[5:] if row else ["0"] * self._keypoint_field_count
        if row and original and not self._keypoint_field_count and len(row) > 6:
            has_track_id = len(row) % 2 == 1 and row[-1].isdigit() and int(row[-1]) > 1
            field_count = (len(row) - 1) // 2 * 2 - 2 * has_track_id
            vertices = np.array(row[1 : 1 + field_count], float).reshape(-1, 2)
            box = np.reshape(parse_box(vertices.ravel().tolist(), "pose"), (2, 2)).clip(0, 1) * size
            if not np.allclose(box.ravel(), original.box):  # the row is a polygon, which moves with its box
                values = start + (vertices - vertices.min(axis=0)) / np.ptp(vertices, axis=0) * (end - start)
                other_fields = row[1 + field_count :]
        elif not row and self._has_polygons:
            values = np.array([start, (end[0], start[1]), end, (start[0], end[1])])
        return [class_id, *(f"{value:.6f}" for value in values.flat), *other_fields]


Editor = CocoEditor | VocEditor | YoloEditor


def load_editor(directory: Path, info: AuditInfo, class_ids: ClassIds) -> Editor | None:
    """Return the editor of the snapshot in the audit `directory`, if it has one."""
    snapshot = directory / SNAPSHOT_DIRECTORY
    if not snapshot.is_dir():
        return None
    if info.format == "coco":
        return CocoEditor(snapshot, info, class_ids)
    return VocEditor(snapshot) if info.format == "voc" else YoloEditor(snapshot, class_ids)
