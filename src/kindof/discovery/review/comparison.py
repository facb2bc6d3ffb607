"""Compare the detections of two models on the reviewed boxes, before and after `learn`."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import chain, zip_longest
from typing import Literal

import numpy as np

from kindof.data import Sample
from kindof.discovery.review.decisions import get_group_state
from kindof.inference.batch import map_images
from kindof.inference.detector import Detector
from kindof.portable.box_ops import Floats, box_area, box_intersection, box_iou
from kindof.results import Detection, Detections
from kindof.taxonomy import index_names, normalize_name

Effect = Literal["new", "improved", "dismissed"]


@dataclass
class ClassChange:
    """The number of reviewed boxes of `name`, and how many of them each of the two models detects."""

    name: str
    effect: Effect
    boxes: int = 0
    before: int = 0
    after: int = 0


@dataclass
class ModelComparison:
    changes: list[ClassChange] = field(default_factory=list)
    other_count: int = 0  # the old model's known detections outside the reviewed boxes
    retained_other_count: int = 0  # those that the new model detects with the same label
    images: list[tuple[Sample, Detections, Detections]] = field(default_factory=list)  # on reviewed boxes


def get_learning_effect(name: str, classes: Sequence[str]) -> Effect:
    """Return the effect of learning the category `name` on a model that knows `classes`."""
    if get_group_state(name) == "dismissed":
        return "dismissed"
    return "improved" if normalize_name(name) in index_names(classes) else "new"


def compare_models(samples: Sequence[Sample], before: Detector, after: Detector) -> ModelComparison:
    """Return the detections of `before` and `after` on `samples`, and the change in each class.

    About `discovery.comparison_image_count` samples are used. They are training images, not held-out ones.
    """
    min_iou = before.spec.postprocess.ranking.same_object_iou
    min_nested_fraction = before.spec.discovery.nested_box_fraction

    def predict_both(sample: Sample) -> tuple[Sample, Detections, Detections]:
        return sample, before.predict(sample.path), after.predict(sample.path)

    def has_match(detections: Iterable[Detection], box: Sequence[float], name: str | None = None) -> bool:
        if name is not None:
            detections = [
                d for d in detections if d.known and normalize_name(d.label) == normalize_name(name)
            ]
        boxes = np.reshape([detection.box for detection in detections], (-1, 4))
        return bool((box_iou(np.array([box]), boxes) > min_iou).any())

    def find_dismissed_reports(
        detections: Detections, box: Floats, sample: Sample, old: Detections
    ) -> list[Detection]:
        """Return the `detections` that match `box`, or nest with it and belong to no other object."""
        smaller_areas = np.minimum(box_area(detections.xyxy), box_area(box[None]))
        is_nested = box_intersection(box[None], detections.xyxy)[0] > min_nested_fraction * smaller_areas
        other_boxes = sample.boxes[[get_group_state(name) != "dismissed" for name in sample.labels]]

        def is_other_object(detection: Detection) -> bool:
            was_known = detection.known and has_match(old, detection.box, detection.label)
            return was_known or any(has_match([detection], other) for other in other_boxes)

        return [d for d in detections[is_nested] if has_match([d], box.tolist()) or not is_other_object(d)]

    comparison = ModelComparison()
    changes: dict[str, ClassChange] = {}
    subset = _select_samples(samples, before.spec.discovery.comparison_image_count)
    for sample, old, new in map_images(predict_both, subset, "Comparing the models", []):
        old_reviewed: set[Detection] = set()
        new_reviewed: set[Detection] = set()
        for name, box in zip(sample.labels, sample.boxes, strict=True):
            if get_group_state(name) == "open":
                continue
            change = changes.setdefault(name, ClassChange(name, get_learning_effect(name, before.classes)))
            change.boxes += 1
            if change.effect == "dismissed":
                old_reports, new_reports = (find_dismissed_reports(d, box, sample, old) for d in (old, new))
                change.before += bool(old_reports)
                change.after += bool(new_reports)
            else:
                old_reports = [detection for detection in old if has_match([detection], box)]
                new_reports = [detection for detection in new if has_match([detection], box)]
                change.before += has_match(old, box, name)
                change.after += has_match(new, box, name)
            old_reviewed.update(old_reports)
            new_reviewed.update(new_reports)
        others = [detection for detection in old.known if detection not in old_reviewed]
        comparison.other_count += len(others)
        comparison.retained_other_count += sum(has_match(new, other.box, other.label) for other in others)
        comparison.images.append(
            (sample, old[[d in old_reviewed for d in old]], new[[d in new_reviewed for d in new]])
        )
    comparison.changes = sorted(changes.values(), key=lambda change: change.effect == "dismissed")
    return comparison


def _select_samples(samples: Sequence[Sample], count: int) -> list[Sample]:
    """Return `count` of `samples`, round-robin over the reviewed names, and at least one for each name."""
    samples_by_name = defaultdict(list)
    for sample in samples:
        for name in dict.fromkeys(sample.labels):
            if get_group_state(name) != "open":
                samples_by_name[name].append(sample)
    names = sorted(samples_by_name, key=lambda name: get_group_state(name) == "dismissed")
    interleaved = chain.from_iterable(zip_longest(*(samples_by_name[name] for name in names)))
    return list(dict.fromkeys(filter(None, interleaved)))[: max(count, len(names))]
