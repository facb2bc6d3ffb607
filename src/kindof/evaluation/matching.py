"""Matching of detections to annotated objects, under each evaluation protocol."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from kindof.data import Sample
from kindof.errors import KindofError
from kindof.portable.box_ops import Floats, box_iou
from kindof.results import Detection
from kindof.taxonomy import normalize_name

Protocol = Literal["standard", "published"]  # `published` reproduces PROB's evaluator, which the papers use
Ints = NDArray[np.intp]
Mask = NDArray[np.bool_]

MATCH_IOU = 0.5
MAX_PAIRS = 50_000_000  # detections times objects, per image


@dataclass(frozen=True)
class Matches:
    """G annotated objects (`object_*`), and D detections by descending score (the other arrays)."""

    unknown_index: int  # the class index of all unknowns, which equals the number of known classes
    object_labels: list[str]
    object_classes: Ints
    object_images: Ints
    object_weights: Ints  # 0 for an ignored object, 2 if its image is listed twice
    labels: list[str]
    scores: Floats
    class_indices: Ints
    image_indices: Ints
    unknown_ranks: Ints  # the rank among the unknown detections of the image
    is_counted: Mask  # false for a detection that is neither a true nor a false positive
    matched_objects: Ints  # the object index of a true positive, else -1
    overlapped_unknowns: Ints  # the index of the unknown object that it overlaps, else -1

    @cached_property
    def object_counts(self) -> list[int]:
        """The weighted number of objects per class index."""
        counts = np.bincount(self.object_classes, self.object_weights, self.unknown_index + 1)
        return counts.astype(int).tolist()

    @cached_property
    def rows_by_class(self) -> list[Ints]:
        """The detection indices per class index, by descending score."""
        ends = np.bincount(self.class_indices, minlength=self.unknown_index + 1).cumsum()
        return np.split(np.argsort(self.class_indices, kind="stable"), ends[:-1])

    @property
    def counted_rows_by_class(self) -> list[Ints]:
        return [rows[self.is_counted[rows]] for rows in self.rows_by_class]

    @property
    def is_recalled_unknown(self) -> Mask:
        """A mask of the unknown detections that are true positives."""
        return (self.class_indices == self.unknown_index) & (self.matched_objects >= 0)

    @property
    def is_open_set_error(self) -> Mask:
        """A mask of the known detections that overlap an unknown object."""
        return (self.class_indices != self.unknown_index) & (self.overlapped_unknowns >= 0)


def index_classes(classes: Sequence[str], class_aliases: Mapping[str, str]) -> dict[str, int]:
    """Map each normalized name of `classes`, and each of their `class_aliases`, to its index in `classes`."""
    indices = {normalize_name(name): index for index, name in enumerate(classes)}
    for alias, name in class_aliases.items():
        indices[normalize_name(alias)] = indices[normalize_name(name)]
    return indices


def match_detections(
    samples: Sequence[Sample],
    detections: Sequence[Sequence[Detection]],
    classes: Sequence[str],
    protocol: Protocol = "standard",
    has_voc_coordinates: bool = False,
    class_aliases: Mapping[str, str] | None = None,
) -> Matches:
    """Match each detection to the object of its class with the highest IoU above `MATCH_IOU`.

    Args:
        samples: The annotated images.
        detections: The detections of each sample.
        classes: The known classes. Objects of other classes are unknown.
        protocol: The evaluation protocol.
        has_voc_coordinates: Whether annotated boxes are already VOC's 1-based integers, for `published`.
        class_aliases: Maps class names of `samples` to names in `classes`.

    Raises:
        KindofError: If an image has more than `MAX_PAIRS` detection-object pairs.
    """
    is_published = protocol == "published"
    unknown_index = len(classes)
    indices = index_classes(classes, class_aliases or {})
    object_blocks = []
    detection_blocks = []
    rows: list[Detection] = []
    object_offset = 0
    for image_index, (sample, unsorted) in enumerate(zip(samples, detections, strict=True)):
        ranked = sorted(unsorted, key=lambda detection: -detection.score)
        repeat_count = sample.repeat_count if is_published else 1
        is_ignored = sample.difficult if is_published else sample.difficult | sample.crowd
        truth = np.array([indices.get(normalize_name(name), unknown_index) for name in sample.labels], int)
        object_weights = np.where(is_ignored, 0, repeat_count)
        object_blocks.append(np.stack([truth, np.full(len(truth), image_index), object_weights]))

        names = [normalize_name(detection.label) if detection.known else None for detection in ranked]
        predicted = np.array([unknown_index if name is None else indices[name] for name in names], int)
        iou = _compute_iou(ranked, sample, is_published, has_voc_coordinates)
        same_class_iou = iou * (predicted[:, None] == truth)
        is_verified = np.ones(len(ranked), dtype=bool)  # whether an unmatched detection is a false positive
        if sample.exhaustive_classes is not None:
            exhaustive = [indices[name] for name in sample.exhaustive_classes if name in indices]
            is_verified = np.isin(predicted, [unknown_index, *exhaustive])
            if not is_published:
                _mask_matched_objects(same_class_iou, predicted != unknown_index)
        targets = _find_best_objects(same_class_iou)
        is_ignored = np.append(is_ignored, False)  # index -1 is no object
        is_counted = ~is_ignored[targets]
        unknowns = _find_best_objects(iou * (truth == unknown_index))
        if not is_published:
            unknowns[~is_counted | is_ignored[unknowns]] = -1
        targets, unknowns = (np.where(index < 0, -1, index + object_offset) for index in (targets, unknowns))
        ranks = np.cumsum(predicted == unknown_index) - 1
        images = np.full(len(ranked), image_index)
        block = np.stack([predicted, images, ranks, is_counted, is_verified, targets, unknowns])
        detection_blocks += [block] * repeat_count
        rows += ranked * repeat_count
        object_offset += len(truth)

    scores = np.array([round(row.score, 3) if is_published else row.score for row in rows])
    order = np.argsort(-scores, kind="stable")
    columns = np.hstack(detection_blocks)[:, order]
    predicted, images, ranks, is_counted, is_verified, targets, unknowns = columns
    is_first = np.zeros(len(order), dtype=bool)
    is_first[np.unique(targets, return_index=True)[1]] = True
    is_evaluated = (is_verified > 0) | (is_first & (targets >= 0))
    object_classes, object_images, object_weights = np.hstack(object_blocks)
    return Matches(
        unknown_index=unknown_index,
        object_labels=[name for sample in samples for name in sample.labels],
        object_classes=object_classes,
        object_images=object_images,
        object_weights=object_weights,
        labels=[rows[index].label for index in order.tolist()],
        scores=scores[order],
        class_indices=predicted,
        image_indices=images,
        unknown_ranks=ranks,
        is_counted=(is_counted > 0) & is_evaluated,
        matched_objects=np.where(is_first & (is_counted > 0), targets, -1),
        overlapped_unknowns=np.where(is_evaluated, unknowns, -1),
    )


def _compute_iou(detections: Sequence[Detection], sample: Sample, is_published: bool, is_voc: bool) -> Floats:
    """Return the [D, G] IoU, with the pixel conventions of PROB's evaluator if `is_published`."""
    if len(detections) * len(sample.labels) > MAX_PAIRS:
        raise KindofError(
            f"{sample.path}: {len(detections):,} detections of {len(sample.labels):,} objects are more than"
            f" {MAX_PAIRS:,} pairs; keep only the highest-scoring detections"
        )
    boxes = np.array([detection.box for detection in detections], dtype=float).reshape(-1, 4)
    if not is_published:
        return box_iou(boxes, sample.boxes)
    inclusive = np.array([0, 0, 1, 1])  # PROB adds 1 to widths and heights
    boxes = (boxes + np.array([1, 1, 0, 0])).round(1)
    return box_iou(boxes + inclusive, (sample.boxes if is_voc else np.floor(sample.boxes + 1)) + inclusive)


def _mask_matched_objects(iou: Floats, row_mask: Mask) -> None:
    """Match greedily, as LVIS does: zero a matched object's column of `iou` [D, G] in the later rows."""
    for row in np.flatnonzero(row_mask & (iou > MATCH_IOU).any(axis=1)):
        if iou[row].max() > MATCH_IOU:
            iou[row + 1 :, iou[row].argmax()] = 0


def _find_best_objects(iou: Floats) -> Ints:
    """Return the argmax of each row of `iou` [D, G], or -1 if its maximum is not above `MATCH_IOU`."""
    return np.hstack([np.full((len(iou), 1), MATCH_IOU), iou]).argmax(axis=1) - 1
