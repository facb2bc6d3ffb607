"""Merges kindof's detections with those of an external detector, which `predict` takes as `known`."""

from collections.abc import Iterable
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from kindof.errors import KindofError
from kindof.portable.box_ops import box_iou
from kindof.portable.detection import Detection
from kindof.portable.labelling import GENERIC_LABEL
from kindof.results.detections import Detections

if TYPE_CHECKING:
    import supervision

_MAX_NORMALIZED_COORDINATE = 1.5  # if no coordinate is larger, the boxes are fractions and not pixels


def validate_external(known: object) -> "supervision.Detections":
    """Return `known`. Raise `KindofError` unless it is a `supervision.Detections` with xyxy pixel boxes."""
    import supervision

    if not isinstance(known, supervision.Detections):
        raise KindofError(
            f"known must be one supervision.Detections per image, not a {type(known).__name__}; create it"
            " with one of that class's from_ methods, or with empty() if there are no boxes"
        )
    boxes = known.xyxy
    if not np.isfinite(boxes).all() or (boxes[:, 2:] < boxes[:, :2]).any():
        raise KindofError("each known box must be four finite numbers: left, top, right, bottom")
    if 0 < boxes.max(initial=0) <= _MAX_NORMALIZED_COORDINATE:
        raise KindofError("the known boxes look like fractions; multiply them by the image width and height")
    return known


def validate_external_list(known: object, image_count: int) -> list["supervision.Detections"]:
    """Return `known` as a list. Raise `KindofError` unless it has `image_count` valid items."""
    import supervision

    if isinstance(known, Iterable) and not isinstance(known, supervision.Detections):
        items = [validate_external(item) for item in known]
        if len(items) == image_count:
            return items
    raise KindofError(f"known must be a list of {image_count} supervision.Detections, one for each image")


def merge_external(external: "supervision.Detections", detections: Detections, max_iou: float) -> Detections:
    """Return all of `external`, then the `detections` whose IoU with each of those is at most `max_iou`."""
    box_count = len(external)
    boxes = external.xyxy.astype(float)
    scores = np.ones(box_count) if external.confidence is None else external.confidence
    class_ids = [None] * box_count if external.class_id is None else external.class_id.tolist()
    labels = external.data.get("class_name", [GENERIC_LABEL if id_ is None else id_ for id_ in class_ids])
    given = [
        Detection(tuple(box), float(score), str(label), known=True)
        for box, score, label in zip(boxes.tolist(), scores, labels, strict=True)
    ]
    detected_boxes = np.array([detection.box for detection in detections]).reshape(-1, 4)
    ious = box_iou(detected_boxes, boxes).max(axis=1, initial=0)
    added = [detection for detection, iou in zip(detections, ious, strict=True) if iou <= max_iou]
    return replace(detections, detections=(*given, *added), given_ids=tuple(class_ids))
