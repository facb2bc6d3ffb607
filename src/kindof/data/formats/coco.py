"""COCO JSON, in the layouts of COCO, LVIS, CVAT, Label Studio, Roboflow and FiftyOne."""

import json
import math
import os
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Annotated, Any, Literal
from urllib.parse import unquote

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, FiniteFloat
from pydantic.dataclasses import dataclass

from kindof.data import layout
from kindof.data.dataset import Annotation, RawSample, RawSplit
from kindof.data.formats.coco_geometry import EMPTY_BBOX, compute_mask_bbox, enclose_rotated_box
from kindof.data.layout import DataFormat, DirectoryIndex, SplitReaders, parse_path, parse_split_role
from kindof.errors import KindofError, translate_read_errors
from kindof.portable.image_io import MAX_PIXELS, read_image_size
from kindof.system.parsing import MAX_JSON_BYTES, read_bytes
from kindof.system.progress import log
from kindof.taxonomy import normalize_name

_OTHER_TASK_PREFIXES = ("captions", "person_keypoints", "panoptic", "stuff_")
_IMAGE_INFO_PREFIXES = ("image_info", "lvis_v1_image_info", "lvis_v0.5_image_info")
_PROBE_BYTES = 2**16
_DATUMARO_LICENSES = [{"name": "", "id": 0, "url": ""}]  # CVAT exports with Datumaro
_SUPERVISION_SUPERCATEGORY = "common-objects"
_RECORD_CONFIG = ConfigDict(coerce_numbers_to_str=True)  # the ids 1, 1.0 and "1" are equal

_Id = Annotated[str, BeforeValidator(lambda x: int(x) if isinstance(x, float) and x.is_integer() else x)]
_SideLength = Annotated[int, Field(le=MAX_PIXELS)]


@dataclass(config=_RECORD_CONFIG, slots=True)
class _ImageRecord:
    id: _Id
    file_name: str | None = None
    width: _SideLength | None = None
    height: _SideLength | None = None
    coco_url: Any = None  # exporters write values of any type
    neg_category_ids: list[_Id] | None = None
    not_exhaustive_category_ids: list[_Id] | None = None

    @property
    def url_path(self) -> str:
        """The last two components of `coco_url`, as in `val2017/000000000139.jpg`, or an empty string."""
        return "/".join(self.coco_url.split("/")[-2:]) if isinstance(self.coco_url, str) else ""

    @property
    def path(self) -> str:
        return self.file_name or self.url_path

    @property
    def is_federated(self) -> bool:
        return self.neg_category_ids is not None or self.not_exhaustive_category_ids is not None


@dataclass(config=_RECORD_CONFIG, slots=True)
class _AnnotationRecord:
    image_id: _Id
    category_id: _Id
    bbox: Annotated[list[FiniteFloat], Field(min_length=4, max_length=4)]
    iscrowd: bool | None = False
    area: Any = None  # exporters write values of any type
    # `_compact_annotation` derives the remaining fields.
    mask_type: Literal["polygon", "rle"] | None = None
    has_cvat_attributes: bool = False
    rotation_degrees: float = 0


@dataclass(config=_RECORD_CONFIG, slots=True)
class _CategoryRecord:
    id: int | str
    name: str
    supercategory: str | None = None
    synset: Any = None


class _CocoFile(BaseModel):
    images: list[_ImageRecord]
    annotations: list[_AnnotationRecord]
    categories: list[_CategoryRecord]
    info: Any = None
    licenses: Any = None


def _find_directory_splits(index: DirectoryIndex) -> SplitReaders:
    prefixes = _OTHER_TASK_PREFIXES + _IMAGE_INFO_PREFIXES
    files = [f for f in index.find_files(".json") if not f.name.startswith(prefixes) and _has_coco_keys(f)]
    names = [_infer_split_name(file, index.root) for file in files]
    readers: SplitReaders = {}
    for name, file in zip(names, files, strict=True):
        if names.count(name) > 1:
            name = file.relative_to(index.root).with_suffix("").as_posix()
        readers[name] = partial(_read_split, file, index)
    return readers


def _find_file_splits(file: Path) -> SplitReaders:
    """Return one split, whose images are under the directory of `file` or the parent of `annotations/`."""
    if file.suffix.lower() != ".json":
        return {}
    directory = file.parent
    root = directory.parent if directory.name.lower().startswith(("annotation", "label")) else directory
    is_named_by_directory = parse_split_role(directory.name) and not parse_split_role(file.stem)
    name = directory.name if is_named_by_directory else _infer_split_name(file, root)
    return {name: partial(_read_split, file, DirectoryIndex(root))}


def _infer_split_name(file: Path, root: Path) -> str:
    if parse_split_role(file.stem):
        return file.stem.removeprefix("instances_")
    return layout.infer_split_name(file, root)


def _has_coco_keys(file: Path) -> bool:
    """Return whether COCO's keys occur near the start or the end of `file`, which may be very large."""
    with translate_read_errors(file), file.open("rb") as stream:
        probe = stream.read(_PROBE_BYTES)
        stream.seek(max(stream.tell(), file.stat().st_size - _PROBE_BYTES))
        probe = (probe + stream.read()).replace(b"\0", b"")  # also matches UTF-16
    has_image_keys = [key in probe for key in (b'"images"', b'"file_name"', b'"bbox"')]
    has_label_key = b'"categories"' in probe or b'"annotations"' in probe
    return b'"neg_category_ids"' in probe or all(has_image_keys) or (has_label_key and any(has_image_keys))


def _read_split(file: Path, index: DirectoryIndex) -> RawSplit:
    with translate_read_errors(file):
        content = json.loads(read_bytes(file, MAX_JSON_BYTES), object_hook=_compact_annotation)
        if not isinstance(content, dict):
            raise ValueError("not a COCO data set, which has images, annotations and categories")
        coco = _CocoFile.model_validate(content)
    class_names = {str(category.id): category.name for category in coco.categories}
    _check_references(coco, class_names, file)
    _clear_mask_crowd_flags(coco)
    records_by_image = defaultdict(list)
    for record in coco.annotations:
        records_by_image[record.image_id].append(record)
    contributor = coco.info.get("contributor") if isinstance(coco.info, dict) else None
    is_label_studio = contributor == "Label Studio" or (not contributor and file.name == "result.json")

    samples = []
    names_by_path: dict[Path, PurePosixPath] = {}
    directories = layout.collect_directory_suffixes(parse_path(image.path) for image in coco.images)
    for image in coco.images:
        name = parse_path(image.path)
        path = _find_image(name, file, index, directories)
        path = path or _find_lvis_image(image, file, index) or file.parent / name
        other = names_by_path.setdefault(path, name)
        if other != name:
            raise KindofError(f"{file}: '{other}' and '{name}' both resolve to {path}; is one missing?")
        records = records_by_image[image.id]
        size = (image.width or 0, image.height or 0)
        polygon_scale = (1.0, 1.0)
        if is_label_studio and _is_size_transposed(path, size):
            # It writes the size before EXIF rotation, and scales polygons, but not rectangles, by that size.
            polygon_scale = (size[1] / size[0], size[0] / size[1])
            size = (size[1], size[0])
        annotations = [_convert_annotation(record, class_names, polygon_scale) for record in records]
        exhaustive = _find_exhaustive_classes(image, annotations, class_names)
        samples.append(RawSample(path, annotations, size, id=image.id, exhaustive_classes=exhaustive))
    if is_label_studio:
        samples = _select_one_annotator(samples, file)

    # Roboflow adds a dummy category with no boxes, as the parent of all the others.
    used_ids = {annotation.category_id for annotation in coco.annotations}
    parents = {c.supercategory for c in coco.categories if str(c.id) in used_ids}
    dummies = {c.name for c in coco.categories if str(c.id) not in used_ids and parents == {c.name}}
    categories = [c for c in coco.categories if str(c.id) in used_ids or c.name not in dummies]
    supercategories = {
        c.name: c.supercategory
        for c in categories
        if c.supercategory
        and c.supercategory not in dummies
        and c.supercategory.strip().lower() not in ("", "none")
    }
    class_ids = {c.name: c.id for c in categories}
    senses = {c.name: c.synset for c in categories if isinstance(c.synset, str)}
    classes = [c.name for c in categories]
    return RawSplit(samples, classes, supercategories, class_ids, senses=senses, index_file=file)


def _check_references(coco: _CocoFile, names: Mapping[str, str], file: Path) -> None:
    """Raise a `KindofError` if an id in `coco` is repeated or undefined, or if it has no box in pixels."""
    for category in coco.categories:
        if names[str(category.id)] != category.name:
            raise KindofError(f"{file}: two categories have the id {category.id}")
    image_paths = {image.id: image.path for image in coco.images}
    for image in coco.images:
        if not image.path:
            raise KindofError(f"{file}: image {image.id} has no file_name; give it one, or a coco_url")
        if image_paths[image.id] != image.path:
            raise KindofError(f"{file}: two images have the id {image.id}")
    for index, record in enumerate(coco.annotations):
        has_image = record.image_id in image_paths
        if not has_image or record.category_id not in names:
            missing = f"category {record.category_id}" if has_image else f"image {record.image_id}"
            raise KindofError(f"{file}: annotation {index} refers to {missing}, which the file does not list")
    if coco.annotations and not any(any(record.bbox) for record in coco.annotations):
        raise KindofError(f"{file}: no annotation has a bbox or a segmentation")
    if coco.annotations and all(max(record.bbox) <= 1 for record in coco.annotations):
        raise KindofError(f"{file}: its boxes look like fractions of the image; COCO's are in pixels")


def _compact_annotation(record: dict[str, Any]) -> dict[str, Any]:
    """Replace the `segmentation` and `attributes` of `record`, which would dominate memory use in parsing."""
    if "image_id" not in record:
        return record
    segmentation = record.pop("segmentation", None)
    if segmentation:
        record["mask_type"] = "rle" if isinstance(segmentation, dict) else "polygon"
    attributes = record.pop("attributes", None)
    if isinstance(attributes, dict):
        record["has_cvat_attributes"] = "occluded" in attributes
        rotation: Any = attributes.get("rotation")
        is_angle = isinstance(rotation, int | float) and not isinstance(rotation, bool)
        if is_angle and abs(rotation) < math.inf and record.get("mask_type") != "rle":
            record["rotation_degrees"] = rotation % 360
    if _is_bbox_absent(record.get("bbox")):
        record["bbox"] = compute_mask_bbox(segmentation) if segmentation else EMPTY_BBOX
    return record


def _is_bbox_absent(bbox: object) -> bool:
    """Return whether `bbox` is missing, empty, or only zeros, nulls and NaNs."""
    values = bbox if isinstance(bbox, list) else [bbox]
    return all(not value or (isinstance(value, float) and math.isnan(value)) for value in values)


def _clear_mask_crowd_flags(coco: _CocoFile) -> None:
    """Clear `iscrowd` where it only means RLE: in CVAT's and supervision's files, or on every annotation."""
    is_flag_on_all_masks = (
        coco.licenses == _DATUMARO_LICENSES
        or all(category.supercategory == _SUPERVISION_SUPERCATEGORY for category in coco.categories)
        or all(record.iscrowd for record in coco.annotations)
    )
    for record in coco.annotations:
        if record.mask_type == "rle" and (is_flag_on_all_masks or record.has_cvat_attributes):
            record.iscrowd = False


def _convert_annotation(
    record: _AnnotationRecord, class_names: Mapping[str, str], polygon_scale: tuple[float, float]
) -> Annotation:
    x, y, width, height = record.bbox
    x_scale, y_scale = polygon_scale if record.mask_type == "polygon" else (1, 1)
    box = (x * x_scale, y * y_scale, (x + width) * x_scale, (y + height) * y_scale)
    enclosing_box = enclose_rotated_box(box, record.rotation_degrees)
    area = record.area if isinstance(record.area, int | float) and 0 < record.area <= MAX_PIXELS else 0
    return Annotation(class_names[record.category_id], enclosing_box, bool(record.iscrowd), area=area)


def _is_size_transposed(path: Path, size: tuple[int, int]) -> bool:
    with suppress(KindofError):  # validation reports an unreadable image
        return read_image_size(path) == size[::-1]
    return False


def _select_one_annotator(samples: list[RawSample], file: Path) -> list[RawSample]:
    """Keep each image's first entry that has boxes. Label Studio writes one per annotator, newest first."""
    selected: dict[Path, RawSample] = {}
    for sample in samples:
        if sample.path not in selected or not selected[sample.path].annotations:
            selected[sample.path] = sample
    if dropped_count := len(samples) - len(selected):
        message = "%s: one set of boxes is read per image; sets dropped from images labelled twice: %d."
        log.warning(message, file, dropped_count)
    return list(selected.values())


def _find_image(
    name: PurePosixPath, file: Path, index: DirectoryIndex, directories: set[layout.DirectorySuffix]
) -> Path | None:
    if os.path.isfile(file.parent / name):  # noqa: PTH113 (Path.is_file raises on a name that is too long)
        return file.parent / name
    unquoted = parse_path(unquote(str(name)))
    return index.find_image(name, file, directories) or index.find_image(unquoted, file, directories)


def _find_lvis_image(image: _ImageRecord, file: Path, index: DirectoryIndex) -> Path | None:
    """Look up `image` in `index` by `coco_url`, since LVIS has no usable file names."""
    if image.is_federated and image.url_path:
        for directory in (index, *index.coco_siblings):
            if path := directory.find_image(PurePosixPath(image.url_path), directory.root / file.name):
                return path
    return None


def _find_exhaustive_classes(
    image: _ImageRecord, annotations: Iterable[Annotation], class_names: Mapping[str, str]
) -> frozenset[str] | None:
    """Return the classes that LVIS annotated exhaustively or verified absent in `image`, else None."""
    if not image.is_federated:
        return None
    absent, not_exhaustive = (
        {normalize_name(class_names[id_]) for id_ in ids or () if id_ in class_names}
        for ids in (image.neg_category_ids, image.not_exhaustive_category_ids)
    )
    present = {normalize_name(annotation.label) for annotation in annotations}
    return frozenset((present | absent) - not_exhaustive)


FORMAT = DataFormat("COCO JSON", _find_directory_splits, _find_file_splits)
