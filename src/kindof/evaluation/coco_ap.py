"""COCO's AP of the known classes: the mean over IoU 0.50 to 0.95, and by object size."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from faster_coco_eval import COCO, COCOeval_faster

from kindof.data import Sample
from kindof.portable.box_ops import Floats, box_area
from kindof.results import Detection
from kindof.taxonomy import normalize_name

_MAX_DETECTIONS = 100  # per image and class
_IGNORED_AREA = -1.0  # outside every size range, so COCO's evaluator ignores the object
_UNBOUNDED_BOX = (-1e6, -1e6, 1e6, 1e6)
# The indices of each metric's IoU thresholds, and the index of its size range.
_METRIC_INDICES = {
    "ap": (slice(None), 0),
    "ap50": (slice(0, 1), 0),
    "ap75": (slice(5, 6), 0),
    "ap_small": (slice(None), 1),
    "ap_medium": (slice(None), 2),
    "ap_large": (slice(None), 3),
}


class _Object(NamedTuple):
    box: Sequence[float]
    area: float
    is_crowd: bool


def compute_coco_ap(
    samples: Sequence[Sample], detections: Sequence[Sequence[Detection]], class_indices: Mapping[str, int]
) -> dict[str, Any]:
    """Return `ap`, `ap50`, `ap75` and AP by size in percent, without those that have no object.

    Args:
        samples: The annotated images.
        detections: The detections of each sample. Unknown detections are ignored.
        class_indices: The result of `index_classes`.
    """
    pairs = list(zip(samples, detections, strict=True))
    if all(sample.id and sample.id.isdecimal() for sample in samples):
        pairs.sort(key=lambda pair: int(pair[0].id or 0))  # pycocotools breaks score ties by image id
    objects: dict[int, list[tuple[int, _Object]]] = defaultdict(list)
    ranked: dict[int, list[tuple[int, Detection]]] = defaultdict(list)
    for image_id, (sample, image_detections) in enumerate(pairs):
        box_areas = box_area(sample.boxes)
        areas = box_areas if sample.areas is None else np.where(sample.areas > 0, sample.areas, box_areas)
        areas = np.where(sample.difficult, _IGNORED_AREA, areas)
        rows = zip(sample.boxes.tolist(), areas.tolist(), sample.crowd.tolist(), strict=True)
        for label, row in zip(sample.labels, rows, strict=True):
            if (index := class_indices.get(normalize_name(label))) is not None:
                objects[index].append((image_id, _Object(*row)))
        detected_indices = set()
        for detection in image_detections:
            if detection.known:
                index = class_indices[normalize_name(detection.label)]
                ranked[index].append((image_id, detection))
                detected_indices.add(index)
        if sample.exhaustive_classes is not None:
            # With federated labels, a crowd that covers the image absorbs the unverifiable detections.
            for index in detected_indices - set(map(class_indices.get, sample.exhaustive_classes)):
                objects[index].append((image_id, _Object(_UNBOUNDED_BOX, _IGNORED_AREA, True)))
    if not objects:
        return {}
    # One class at a time, since the evaluator's time and memory grow with images times classes.
    aps = np.stack([_evaluate_class(objects[index], ranked[index]) for index in objects])
    metrics = {}
    for name, (iou_indices, size_index) in _METRIC_INDICES.items():
        values = aps[:, iou_indices, size_index]
        if (values >= 0).any():
            metrics[name] = 100 * float(values[values >= 0].mean())
    return metrics


def _evaluate_class(objects: list[tuple[int, _Object]], detections: list[tuple[int, Detection]]) -> Floats:
    """Return the [10 IoU thresholds, 4 size ranges] AP of one class; -1 where a range has no object."""
    truth = [
        _make_record(id_, item.box) | {"area": item.area, "iscrowd": item.is_crowd} for id_, item in objects
    ]
    results = [_make_record(id_, item.box) | {"score": item.score} for id_, item in detections]
    image_ids = {record["image_id"] for record in (*truth, *results)}

    def build_index(records: list[dict[str, Any]]) -> COCO:
        for record_id, record in enumerate(records, start=1):
            record["id"] = record_id
        images = [{"id": image_id} for image_id in image_ids]
        return COCO({"images": images, "annotations": records, "categories": [{"id": 1}]})

    evaluator = COCOeval_faster(
        build_index(truth), build_index(results), "bbox", print_function=lambda *_: None
    )
    evaluator.params.maxDets = [_MAX_DETECTIONS]
    evaluator.evaluate()
    evaluator.accumulate()
    return evaluator.eval["precision"][:, :, 0, :, 0].mean(axis=1)


def _make_record(image_id: int, box: Sequence[float]) -> dict[str, Any]:
    left, top, right, bottom = map(float, box)
    bbox = [left, top, right - left, bottom - top]
    return {"image_id": image_id, "category_id": 1, "bbox": bbox, "area": bbox[2] * bbox[3]}
