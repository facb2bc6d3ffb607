"""The open-world detection metrics."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean, median

import numpy as np

from kindof.evaluation.matching import Mask, Matches, Protocol
from kindof.portable.box_ops import Floats
from kindof.taxonomy import OBJECT, Taxonomy, normalize_name

OPEN_SET_RECALL = 0.8  # the recall of known classes at which the papers measure open-set errors


@dataclass(frozen=True)
class ClassResult:
    """The object count, recall and AP of one class. An unknown class has no AP."""

    name: str
    known: bool
    objects: int
    recall: float | None
    ap: float | None = None


@dataclass(frozen=True)
class DisplayedMetrics:
    """Precision and recall in percent of the boxes that `predict` shows, pooled over the classes."""

    precision: float | None
    recall: float | None
    unknown_precision: float | None
    unknown_recall: float | None


@dataclass(frozen=True)
class DisplayedClassResult:
    """Precision and recall in percent of one class's displayed boxes. An unknown class has no precision."""

    name: str
    precision: float | None
    recall: float | None


@dataclass(frozen=True, kw_only=True)
class Metrics:
    """One run's metrics, in percent except for counts and `wilderness_impact`, and None if undefined."""

    map: float | None  # at IoU 0.5; all-point under the `standard` protocol, 11-point under `published`
    map_all_point: float | None
    map_11_point: float | None
    map_previous: float | None
    map_current: float | None
    map_head: float | None
    map_tail: float | None
    ap: float | None = None  # COCO's: the mean over IoU 0.50 to 0.95
    ap50: float | None = None
    ap75: float | None = None
    ap_small: float | None = None
    ap_medium: float | None = None
    ap_large: float | None = None
    displayed: DisplayedMetrics
    unknown_objects: int
    unknown_recall: float | None
    unknown_recall_at_10: float | None
    unknown_recall_at_100: float | None
    unknown_ap: float | None
    hierarchy_accuracy: float | None  # recalled unknowns labelled with the parent of the true class
    unknowns_outside_taxonomy: int | None  # recalled unknowns whose class has no parent, and so are wrong
    name_precision: float | None  # recalled unknowns with a group label, for which it is a true ancestor
    a_ose: int | None
    a_ose_per_100: float | None
    a_ose_objects: int | None
    wilderness_impact: float | None
    per_class: list[ClassResult]
    displayed_per_class: list[DisplayedClassResult]  # in the order of `per_class`


def integrate_precision(hits: Floats, detections: Floats, totals: Floats, eleven_point: bool) -> Floats:
    """Return [R] APs from cumulative `hits` and `detections` [H, R] at each hit, and [R] object `totals`."""
    envelope = np.maximum.accumulate((hits / np.maximum(detections, 1))[::-1])[::-1]
    if not eleven_point:
        return 100 * (np.diff(hits, axis=0, prepend=0) * envelope).sum(axis=0) / totals
    recall = hits.astype(float) / totals
    precisions = [(envelope * (recall >= level)).max(axis=0, initial=0) for level in np.arange(0, 1.1, 0.1)]
    return 100 * np.mean(precisions, axis=0)


def compute_average_precision(is_hit: Mask, object_count: int, eleven_point: bool = False) -> float:
    """Return the AP in percent, where `is_hit` marks the true positives in descending score order."""
    hits = np.arange(1.0, is_hit.sum() + 1)[:, None]
    totals = np.array([object_count], dtype=float)
    return integrate_precision(hits, np.argwhere(is_hit) + 1.0, totals, eleven_point).item()


def compute_metrics(
    matches: Matches,
    classes: Sequence[str],
    protocol: Protocol = "standard",
    taxonomy: Taxonomy | None = None,
    visible_matches: Matches | None = None,
    previous_classes: Collection[str] = (),
    training_box_counts: Mapping[str, int] | None = None,
) -> Metrics:
    """Compute all metrics but COCO's, which need the boxes.

    Args:
        matches: The result of `match_detections` for `classes` and `protocol`.
        classes: The known classes.
        protocol: Selects all-point or 11-point AP.
        taxonomy: The reference tree for hierarchy accuracy and name precision.
        visible_matches: The same for the displayed detections. Defaults to `matches`.
        previous_classes: The classes of previous tasks, for `map_previous` and `map_current`.
        training_box_counts: Per class; tail classes are below the median. Defaults to the object counts.
    """
    *hits, unknown_hits = (matches.matched_objects[rows] >= 0 for rows in matches.counted_rows_by_class)
    *counts, unknown_count = matches.object_counts
    present = [index for index, count in enumerate(counts) if count]
    all_point = {classes[i]: compute_average_precision(hits[i], counts[i]) for i in present}
    eleven_point = {classes[i]: compute_average_precision(hits[i], counts[i], True) for i in present}
    is_published = protocol == "published"
    aps = eleven_point if is_published else all_point
    per_class = [
        ClassResult(name, True, count, _to_percent(is_hit.sum(), count), aps.get(name))
        for name, count, is_hit in zip(classes, counts, hits, strict=True)
    ]
    box_counts = [training_box_counts[name] for name in classes] if training_box_counts else counts
    median_count = median(box_counts)
    tail = {name for name, count in zip(classes, box_counts, strict=True) if count < median_count}
    previous = set(previous_classes)

    is_recalled = matches.is_recalled_unknown
    is_error = matches.is_open_set_error
    is_confident = _select_up_to_recall(matches, present, OPEN_SET_RECALL)
    wilderness = _to_percent((is_error & is_confident).sum(), (matches.is_counted & is_confident).sum())
    labelled = _list_labels_with_ancestors(matches, taxonomy)
    visible = _list_labels_with_ancestors(visible_matches or matches, taxonomy)
    grouped = [(label, path) for label, path in visible if path and label != OBJECT]
    unknown_ap = compute_average_precision(unknown_hits, max(unknown_count, 1), is_published)
    misclassified_unknowns = np.unique(matches.overlapped_unknowns[is_error & is_confident])
    displayed, displayed_per_class = _compute_displayed_metrics(visible_matches or matches, classes)
    return Metrics(
        displayed=displayed,
        displayed_per_class=displayed_per_class,
        map=_average_aps(aps, set(classes)),
        map_all_point=_average_aps(all_point, set(classes)),
        map_11_point=_average_aps(eleven_point, set(classes)),
        map_previous=_average_aps(aps, previous),
        map_current=_average_aps(aps, set(classes) - previous) if previous else None,
        map_head=_average_aps(aps, set(classes) - tail) if tail else None,
        map_tail=_average_aps(aps, tail),
        unknown_objects=unknown_count,
        unknown_recall=_to_percent(is_recalled.sum(), unknown_count),
        unknown_recall_at_10=_to_percent((is_recalled & (matches.unknown_ranks < 10)).sum(), unknown_count),
        unknown_recall_at_100=_to_percent((is_recalled & (matches.unknown_ranks < 100)).sum(), unknown_count),
        unknown_ap=unknown_ap if unknown_count else None,
        hierarchy_accuracy=_to_percent(sum(label in path[-1:] for label, path in labelled), len(labelled)),
        unknowns_outside_taxonomy=sum(not path for _, path in labelled) if labelled else None,
        name_precision=_to_percent(sum(label in path for label, path in grouped), len(grouped)),
        a_ose=int(is_error.sum()) if unknown_count else None,
        a_ose_per_100=_to_percent(is_error.sum(), unknown_count),
        a_ose_objects=len(misclassified_unknowns) if unknown_count else None,
        wilderness_impact=wilderness / 100 if unknown_count and wilderness is not None else None,
        per_class=per_class + _compute_unknown_class_results(matches),
    )


def _compute_displayed_metrics(
    matches: Matches, classes: Sequence[str]
) -> tuple[DisplayedMetrics, list[DisplayedClassResult]]:
    rows_by_class = matches.counted_rows_by_class
    *boxes, unknown_boxes = map(len, rows_by_class)
    *hits, unknown_hits = (int((matches.matched_objects[rows] >= 0).sum()) for rows in rows_by_class)
    *objects, unknown_objects = matches.object_counts
    pooled = DisplayedMetrics(
        precision=_to_percent(sum(hits), sum(boxes)),
        recall=_to_percent(sum(hits), sum(objects)),
        # Data that labels no unknown object cannot tell a right unknown box from a wrong one.
        unknown_precision=_to_percent(unknown_hits, unknown_boxes) if unknown_objects else None,
        unknown_recall=_to_percent(unknown_hits, unknown_objects),
    )
    per_class = [
        DisplayedClassResult(name, _to_percent(hit_count, box_count), _to_percent(hit_count, object_count))
        for name, hit_count, box_count, object_count in zip(classes, hits, boxes, objects, strict=True)
    ]
    unknown_rows = _compute_unknown_class_results(matches)
    return pooled, per_class + [DisplayedClassResult(row.name, None, row.recall) for row in unknown_rows]


def _list_labels_with_ancestors(matches: Matches, taxonomy: Taxonomy | None) -> list[tuple[str, list[str]]]:
    """Return each recalled unknown's predicted label and true ancestors: none if outside `taxonomy`."""
    if taxonomy is None:
        return []
    pairs = []
    for row in np.flatnonzero(matches.is_recalled_unknown):
        true_label = matches.object_labels[matches.matched_objects[row]]
        ancestors = taxonomy.path(true_label)[:-1] if true_label in taxonomy else ()
        pairs.append((normalize_name(matches.labels[row]), [normalize_name(group) for group in ancestors]))
    return pairs


def _select_up_to_recall(matches: Matches, class_indices: Sequence[int], target_recall: float) -> Mask:
    """Return a mask of each class's `matches` down to the rank with recall nearest to `target_recall`."""
    keep_mask = np.zeros(len(matches.scores), dtype=bool)
    for index in class_indices:
        if len(rows := matches.rows_by_class[index]):
            recalls = np.cumsum(matches.matched_objects[rows] >= 0) / matches.object_counts[index]
            keep_mask[rows[: np.abs(recalls - target_recall).argmin() + 1]] = True
    return keep_mask


def _compute_unknown_class_results(matches: Matches) -> list[ClassResult]:
    counts = Counter[str]()
    for index in np.flatnonzero(matches.object_classes == matches.unknown_index):
        counts[matches.object_labels[index]] += int(matches.object_weights[index])
    hits = Counter(matches.object_labels[i] for i in matches.matched_objects[matches.is_recalled_unknown])
    return [ClassResult(name, False, n, _to_percent(hits[name], n)) for name, n in sorted(counts.items())]


def _to_percent(count: int | np.integer, total: int | np.integer) -> float | None:
    return 100 * int(count) / int(total) if total else None


def _average_aps(aps: Mapping[str, float], classes: Collection[str]) -> float | None:
    values = [ap for name, ap in aps.items() if name in classes]
    return fmean(values) if values else None
