"""Parse and serialize review decisions, which are stored only in `groups.json`."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel, Field, FiniteFloat, PositiveInt

from kindof.discovery.outputs import IMAGES_DIRECTORY, encode_editable_json
from kindof.discovery.review.decision_file import Decisions
from kindof.errors import translate_read_errors
from kindof.results.drawing import Box
from kindof.system.cache import compute_cache_key
from kindof.taxonomy import OBJECT, normalize_name

DISMISS = "dismiss"
GroupState = Literal["open", "named", "dismissed"]
_BBox = tuple[FiniteFloat, FiniteFloat, FiniteFloat, FiniteFloat]  # COCO's left, top, width and height


def get_group_state(name: str) -> GroupState:
    """Return the state that the category name `name` encodes: `group N` is open, `dismiss` is dismissed."""
    key = normalize_name(name)
    if key == DISMISS:
        return "dismissed"
    return "open" if re.fullmatch(r"group\d+", key) else "named"


class ReviewImage(BaseModel):
    id: int
    file_name: str
    width: PositiveInt
    height: PositiveInt

    def __repr_name__(self) -> str:
        return "Photograph"  # hashed into `run_id`, which `lesson.json` files store


class Crop(NamedTuple):
    id: int  # also its number on the contact sheet and in the table
    image: ReviewImage
    box: Box
    is_selected: bool


@dataclass(frozen=True)
class ReviewedGroup:
    category_ids: list[int]  # the numbers of the merged groups; any of them identifies this group
    name: str
    kind: str
    crops: list[Crop]
    suggested_name: str | None = None

    @property
    def state(self) -> GroupState:
        return get_group_state(self.name)

    @property
    def selected_crops(self) -> list[Crop]:
        return [crop for crop in self.crops if crop.is_selected]


class _Category(BaseModel):
    id: int
    name: str
    supercategory: str | None = None
    suggested_name: str | None = None
    merged_into: int | None = None  # only if dismissed, since all dismissed categories have one name


class _Annotation(BaseModel):  # its class name and fields are hashed into `run_id`
    id: int
    image_id: int
    category_id: int
    bbox: _BBox
    detected_bbox: _BBox | None = Field(None, repr=False)  # only if `bbox` was redrawn


class _GroupsFile(BaseModel):
    categories: list[_Category]
    images: list[ReviewImage]
    annotations: list[_Annotation]
    unticked: list[_Annotation] = []


class ReviewSnapshot:
    """The validated content of `groups.json` at the time it was read.

    The keys of `decisions` are `name` or `merged_into` with a category id, and `is_excluded` or `bbox` with
    an annotation id.
    """

    def __init__(self, path: Path) -> None:
        with translate_read_errors(path):
            self._content: dict[str, Any] = json.loads(path.read_bytes())
            coco = _GroupsFile.model_validate(self._content)
            annotations = sorted(coco.annotations + coco.unticked, key=lambda annotation: annotation.id)
            _check_references(coco, annotations)
        self.images = {image.id: image for image in coco.images}
        self.category_ids = {annotation.id: annotation.category_id for annotation in annotations}
        self._detected_bboxes = {a.id: a.detected_bbox or a.bbox for a in annotations}
        detected = [
            a.model_copy(update={"bbox": a.detected_bbox}) if a.detected_bbox else a for a in annotations
        ]
        self.run_id = compute_cache_key(coco.images, detected)[:12]

        self.decisions: Decisions = {}
        self.crops: dict[int, Crop] = {}
        excluded_ids = {annotation.id for annotation in coco.unticked}
        crops_by_category = defaultdict(list)
        for annotation in annotations:
            x, y, width, height = annotation.bbox
            box = x, y, x + width, y + height
            crop = Crop(
                annotation.id, self.images[annotation.image_id], box, annotation.id not in excluded_ids
            )
            self.crops[crop.id] = crop
            self.decisions["is_excluded", crop.id] = not crop.is_selected
            self.decisions["bbox", crop.id] = annotation.bbox
            crops_by_category[annotation.category_id].append(crop)
        groups: dict[int | str, ReviewedGroup] = {}
        for category in coco.categories:
            is_dismissed = get_group_state(category.name) == "dismissed"
            key = (category.merged_into or category.id) if is_dismissed else normalize_name(category.name)
            kind = category.supercategory or OBJECT
            group = groups.setdefault(
                key, ReviewedGroup([], category.name, kind, [], category.suggested_name)
            )
            group.category_ids.append(category.id)
            group.crops.extend(crops_by_category[category.id])
            self.decisions["name", category.id] = category.name
            self.decisions["merged_into", category.id] = category.merged_into
        self.groups = list(groups.values())

    def encode_with_decisions(self, decisions: Decisions) -> bytes:
        """Return the file with `decisions` applied. Excluded annotations move to the key `unticked`."""
        content = dict(self._content)
        annotations = sorted(content["annotations"] + content.pop("unticked", []), key=lambda a: int(a["id"]))
        content["categories"] = [_update_category(category, decisions) for category in content["categories"]]
        content["annotations"] = []
        for annotation in annotations:
            key = "unticked" if decisions["is_excluded", int(annotation["id"])] else "annotations"
            content.setdefault(key, []).append(self._update_annotation(annotation, decisions))
        return encode_editable_json(content)

    def _update_annotation(self, annotation: dict[str, Any], decisions: Decisions) -> dict[str, Any]:
        id_ = int(annotation["id"])
        bbox = decisions["bbox", id_]
        if bbox == self.decisions["bbox", id_]:
            return annotation
        area = round(bbox[2] * bbox[3], 2)
        updated = annotation | {"bbox": bbox, "area": area, "detected_bbox": self._detected_bboxes[id_]}
        if bbox == self._detected_bboxes[id_]:
            del updated["detected_bbox"]
        return updated


def compute_crops_digest(crops: Iterable[Crop]) -> str:
    """Return a digest that changes if one of `crops` is added, removed, selected, excluded or redrawn."""
    return compute_cache_key(sorted((crop.id, crop.box, crop.is_selected) for crop in crops))[:12]


def _update_category(category: dict[str, Any], decisions: Decisions) -> dict[str, Any]:
    updated = category | {key: decisions[key, int(category["id"])] for key in ("name", "merged_into")}
    if updated["merged_into"] is None:
        del updated["merged_into"]
    return updated


def _check_references(coco: _GroupsFile, annotations: list[_Annotation]) -> None:
    for entries in (coco.categories, coco.images, annotations):
        if len({entry.id for entry in entries}) < len(entries):
            raise ValueError("two categories, images or annotations have the same id")
    category_ids = {category.id for category in coco.categories}
    image_ids = {image.id for image in coco.images}
    for annotation in annotations:
        if annotation.category_id not in category_ids or annotation.image_id not in image_ids:
            raise ValueError(f"annotation {annotation.id} has a category_id or image_id that is not listed")
    for name in (image.file_name for image in coco.images):
        if (
            PurePosixPath(name).parts[:1] != (IMAGES_DIRECTORY,)
            or ".." in PureWindowsPath(name.strip()).parts
        ):
            raise ValueError(f"file_name '{name}' is outside {IMAGES_DIRECTORY}/, so it cannot be reviewed")
