"""The detections of one image, and their conversion to COCO, YOLO and `supervision`."""

import io
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableSequence, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import TYPE_CHECKING, Any, Self, TypeVar, overload

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from kindof.errors import KindofError, format_truncated_list
from kindof.portable.detection import Detection
from kindof.portable.image_io import ImageLike, read_image
from kindof.results.drawing import BoxAnnotation, DrawingOptions, draw_annotations
from kindof.taxonomy import OBJECT, find_names, normalize_name, parse_name_list

if TYPE_CHECKING:
    import supervision

Id = TypeVar("Id", bound=int | str)

ADDED_IDS = 100_000
"""The offset of kindof's `supervision` class ids in a result that includes external detections."""
_NOTEBOOK_MAX_SIDE = 1024


@dataclass(frozen=True, slots=True, kw_only=True)
class MaskedDetection(Detection):
    """A detection of `predict` with `masks`."""

    counts: tuple[int, ...] = field(repr=False)
    """The mask as COCO's uncompressed run lengths: by column, starting with the background."""


@dataclass(frozen=True)
class Detections(MutableSequence[Detection]):
    """One image's detections, as a sequence sorted by descending score.

    External detections, passed to `predict` as `known=`, come first and keep their order. A slice, a boolean
    mask or an index array selects a `Detections` of the same image. List operations work too.
    """

    image: str | None
    """The image's path, if it was read from a file."""
    width: int
    height: int
    detections: tuple[Detection, ...]
    source: ImageLike | None = field(default=None, repr=False, compare=False)
    class_ids: Mapping[str, int | str] = field(default_factory=dict, repr=False, compare=False)
    """Each known class's id in the training data."""
    given_ids: tuple[int | None, ...] | None = field(default=None, repr=False, compare=False)
    """The class id of each external detection, or None if `predict` had no `known=`."""
    yolo_ids: Mapping[str, int] = field(default_factory=dict, repr=False, compare=False, kw_only=True)
    """Each class's id in YOLO labels. If empty, the ids are the positions in `class_ids`."""
    group_names: Sequence[str] = field(default=(), repr=False, compare=False, kw_only=True)
    """The groups of the model's taxonomy, against which `filter` checks its `classes`."""
    _given_indices: tuple[int, ...] | None = field(default=None, repr=False, compare=False, kw_only=True)
    """The index of each external detection. None means that they come first."""

    def __len__(self) -> int:
        return len(self.detections)

    def __iter__(self) -> Iterator[Detection]:
        return iter(self.detections)

    @overload
    def __getitem__(self, index: int | np.integer[Any]) -> Detection: ...
    @overload
    def __getitem__(self, index: slice | Sequence[int] | NDArray[Any]) -> Self: ...

    def __getitem__(self, index: Any) -> Detection | Self:
        if isinstance(index, int | np.integer):
            return self.detections[index]
        indices = np.arange(len(self))[list(index) if isinstance(index, tuple) else index]
        return self._with_items(self.detections[selected] for selected in indices)

    def __setitem__(self, index: Any, value: Any) -> None:
        self._mutate_items(lambda items: items.__setitem__(index, value))

    def __delitem__(self, index: int | slice) -> None:
        self._mutate_items(lambda items: items.__delitem__(index))

    def __add__(self, other: Iterable[Detection]) -> Self:
        return self._with_items([*self, *other], other)

    def __radd__(self, other: list[Detection]) -> list[Detection]:
        return [*other, *self]

    def __eq__(self, other: object) -> bool:
        if isinstance(other, list | tuple):
            return self.detections == tuple(other)
        if type(other) is not type(self):
            return NotImplemented
        names = [item.name for item in fields(self) if item.compare]
        return all(getattr(self, name) == getattr(other, name) for name in names)

    def insert(self, index: int, value: Detection) -> None:
        """Insert `value` before `index`, as `list.insert` does."""
        self._mutate_items(lambda items: items.insert(index, value))

    def sort(self, *, key: Callable[[Detection], Any], reverse: bool = False) -> None:
        """Sort in place, as `list.sort` does."""
        self._mutate_items(lambda items: items.sort(key=key, reverse=reverse))

    def reverse(self) -> None:
        """Reverse in place, as `list.reverse` does."""
        self._mutate_items(list.reverse)

    def copy(self) -> Self:
        """Return a shallow copy."""
        return self[:]

    @property
    def xyxy(self) -> NDArray[np.float64]:
        """The boxes [N, 4]: left, top, right and bottom, in pixels."""
        return np.array([item.box for item in self], np.float64).reshape(-1, 4)

    @property
    def scores(self) -> NDArray[np.float64]:
        """The scores [N]."""
        return np.array([item.score for item in self], np.float64)

    @property
    def labels(self) -> NDArray[np.str_]:
        """The labels [N]."""
        return np.array([item.label for item in self], str)

    @property
    def known(self) -> Self:
        """The detections of known classes."""
        return self[[item.known for item in self]]

    @property
    def unknown(self) -> Self:
        """The detections of unknown objects."""
        return self[[not item.known for item in self]]

    @property
    def given(self) -> Self:
        """The external detections."""
        return self[list(self._get_given_ids_by_index())]

    @property
    def added(self) -> Self:
        """The detections that kindof predicted."""
        given_ids = self._get_given_ids_by_index()
        return self[[index not in given_ids for index in range(len(self))]]

    def filter(self, *, classes: str | Iterable[str] | None = None, min_score: float | None = None) -> Self:
        """Return the detections that meet every given condition.

        Args:
            classes: Classes or groups. A group matches every class and unknown object below it.
            min_score: The minimum score.

        Raises:
            KindofError: A name in `classes` is not one of the model's classes or groups.
        """
        items = [item for item in self if min_score is None or item.score >= min_score]
        if classes is not None:
            names = classes if isinstance(classes, str) else list(classes)
            if names and self.group_names and self.given_ids is None:  # external classes are not listed
                available = [*self.class_ids, *self.group_names, OBJECT]
                names = find_names(names, available, "the model's classes and groups")
            keys = set(parse_name_list(names)) if names else set()
            items = [item for item in items if keys & set(map(normalize_name, (*item.path, item.label)))]
        return self._with_items(items)

    def draw(self, *, line_width: int | None = None, labels: bool = True, scores: bool = True) -> Image.Image:
        """Return a copy of the image with its boxes drawn, in a distinct color for each class.

        Args:
            line_width: The width of the outlines in pixels. The default is proportional to the image size.
            labels: Write each label.
            scores: Write each score, or in a video frame each track id.

        Raises:
            KindofError: The image is unreadable, or `line_width` is less than 1.
        """
        options = DrawingOptions(line_width, labels, scores)
        source = self.image if self.source is None else self.source
        if source is None:
            raise KindofError("these detections have no image to draw on")
        image = read_image(source)
        image = image.copy() if image is source else image
        return draw_annotations(image, self._list_annotations(), options, self.class_ids)

    def _list_annotations(self) -> list[BoxAnnotation]:
        return [
            BoxAnnotation(
                item.box, item.label + (f" ({item.guess}?)" if item.guess else ""), item.score, item.known
            )
            for item in self
        ]

    def _get_given_ids_by_index(self) -> dict[int, int | None]:
        given_ids = self.given_ids or ()
        return dict(zip(self._given_indices or range(len(given_ids)), given_ids, strict=True))

    def _with_items(self, items: Iterable[Detection], other: object = None) -> Self:
        """Return a copy with `items`. Those that are external in `self` or in `other` stay external."""
        detections = tuple(items)
        if self.given_ids is None:
            return replace(self, detections=detections)
        ids_by_identity = {
            id(owner[index]): class_id
            for owner in (self, other)
            if isinstance(owner, Detections)
            for index, class_id in owner._get_given_ids_by_index().items()
        }
        indices = tuple(index for index, item in enumerate(detections) if id(item) in ids_by_identity)
        given_ids = tuple(ids_by_identity[id(detections[index])] for index in indices)
        return replace(self, detections=detections, given_ids=given_ids, _given_indices=indices)

    def _mutate_items(self, mutate: Callable[[list[Detection]], None]) -> None:
        items = list(self)
        mutate(items)
        vars(self).update(vars(self._with_items(items)))

    def _repr_png_(self) -> bytes | None:
        """Return the annotated image for a notebook, or None to fall back to the text `repr`."""
        try:
            image = self.draw()
        except KindofError:
            return None
        image.thumbnail((_NOTEBOOK_MAX_SIDE, _NOTEBOOK_MAX_SIDE))
        buffer = io.BytesIO()
        image.save(buffer, "PNG", icc_profile=None)  # the source's profile may be CMYK or grayscale
        return buffer.getvalue()

    def to_dict(self, profiles: bool = False) -> dict[str, Any]:
        """Return one record of a predictions file, with the confidence profiles if `profiles` is set."""
        records = []
        for item in self:
            record = {"box": list(item.box), "score": item.score, "label": item.label, "known": item.known}
            record |= {"path": list(item.path)} | self._format_mask(item)
            record |= {name: value for name in ("prompted", "guess") if (value := getattr(item, name))}
            records.append(record | {"profile": dict(item.profile)} if profiles else record)
        return {"image": self.image, "width": self.width, "height": self.height, "detections": records}

    def to_coco(
        self,
        image_id: int | str,
        *,
        class_ids: Mapping[str, int | str] | None = None,
        unknown_id: int | str | None = None,
    ) -> list[dict[str, Any]]:
        """Return JSON-serializable COCO results.

        Args:
            image_id: The image's id in the annotations.
            class_ids: Each class's category id. Defaults to those of the model's training data.
            unknown_id: The category id of every unknown. Without it, unknowns are omitted.

        Raises:
            KindofError: A detected class is not in `class_ids`.
        """
        class_ids = self.class_ids if class_ids is None else class_ids
        results = []
        for class_id, item in self._assign_ids(class_ids, unknown_id, "class_ids"):
            left, top, right, bottom = item.box
            bbox = [left, top, round(right - left, 2), round(bottom - top, 2)]
            result = {"image_id": image_id, "category_id": class_id, "bbox": bbox, "score": item.score}
            results.append(result | self._format_mask(item))
        return results

    def to_yolo(
        self, *, classes: Sequence[str] | None = None, unknown_id: int | None = None, scores: bool = False
    ) -> str:
        """Return the text of a YOLO label file: each box's class index, normalized center and size.

        Args:
            classes: The data set's `names`, which are numbered from 0. Defaults to those of the model's
                `data.yaml` if it was trained on YOLO data, and otherwise to its classes.
            unknown_id: The class index of every unknown. Without it, unknowns are omitted.
            scores: End each line with the score.

        Raises:
            KindofError: The image size is missing, or a detected class is not in `classes`.
        """
        if not (self.width and self.height):
            raise KindofError("YOLO labels need the image's size; add width and height to the predictions")
        ids = {name: index for index, name in enumerate(self.class_ids if classes is None else classes)}
        if classes is None and self.yolo_ids:
            ids = dict(self.yolo_ids)
        lines = []
        for class_id, item in self._assign_ids(ids, unknown_id, "classes"):
            start, end = (np.reshape(item.box, (2, 2)) / [self.width, self.height]).clip(0, 1)
            values = [*(start + end) / 2, *(end - start)]
            if scores:
                values.append(item.score)
            lines.append(f"{class_id} {' '.join(f'{value:.6f}' for value in values)}\n")
        return "".join(lines)

    def to_supervision(self) -> "supervision.Detections":
        """Convert to `supervision`. `class_id` is the class index, or the class count for an unknown.

        External detections keep their ids, and kindof's ids are then offset by `ADDED_IDS`.
        """
        import supervision

        names = self.class_ids or dict.fromkeys(item.label for item in self.known)
        index_by_name = {name: index for index, name in enumerate(names)}
        ids = [index_by_name.get(item.label, len(names)) if item.known else len(names) for item in self]
        labels = [item.label if item.known else f"unknown {item.label}" for item in self]
        is_known = [item.known for item in self]
        data: Any = {"class_name": np.array(labels, str), "known": np.array(is_known, bool)}
        dtype: Any = np.float32
        if self.given_ids is not None:
            given_ids = self._get_given_ids_by_index()
            external_ids = map(given_ids.get, range(len(self)))
            pairs = zip(ids, external_ids, strict=True)
            ids = [index + ADDED_IDS if external_id is None else external_id for index, external_id in pairs]
            data["added"] = np.array([index not in given_ids for index in range(len(self))], bool)
            dtype = np.float64  # represents the external values exactly
        return supervision.Detections(
            xyxy=self.xyxy.astype(dtype),
            confidence=self.scores.astype(dtype),
            class_id=np.array(ids, dtype=int),
            data=data,
        )

    def _format_mask(self, item: Detection) -> dict[str, Any]:
        if not isinstance(item, MaskedDetection):
            return {}
        return {"segmentation": {"size": [self.height, self.width], "counts": list(item.counts)}}

    def _assign_ids(
        self, ids: Mapping[str, Id], unknown_id: Id | None, keyword: str
    ) -> list[tuple[Id, Detection]]:
        """Pair each detection with its id by normalized name, omitting unknowns if `unknown_id` is None."""
        ids = {normalize_name(name): class_id for name, class_id in ids.items()}
        missing = sorted({item.label for item in self.known if normalize_name(item.label) not in ids})
        if missing:
            names = format_truncated_list(missing)
            raise KindofError(f"there is no id for {names}; pass {keyword}= with every class")
        pairs = [(ids[normalize_name(item.label)] if item.known else unknown_id, item) for item in self]
        return [(class_id, item) for class_id, item in pairs if class_id is not None]
