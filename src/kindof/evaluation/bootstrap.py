"""Bootstrap confidence intervals for one run, and for the paired difference between two runs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Self

import numpy as np
from scipy.sparse import csr_array

from kindof.evaluation.matching import Ints, Matches, Protocol
from kindof.evaluation.metrics import OPEN_SET_RECALL, integrate_precision
from kindof.portable.box_ops import Floats

RESAMPLE_COUNT = 10_000
_BATCH_SIZE = 250
_LEADING_IMAGE_COUNT = 32  # a resample omits all of this many images with a probability under 1e-13
_Subsets = Mapping[str, Sequence[int]]  # class indices by metric name


@dataclass(frozen=True)
class Interval:
    """A metric's value, and its 95% percentile interval over resamples of the images."""

    value: float
    low: float
    high: float


def compute_intervals(
    matches: Matches, image_count: int, protocol: Protocol, class_subsets: _Subsets
) -> dict[str, Interval]:
    """Return an interval for each defined metric, and for the mAP of each of the named `class_subsets`."""
    resampler = Resampler(matches, image_count, protocol)
    return _run_bootstrap(partial(resampler.compute_metrics, class_subsets=class_subsets), image_count)


def compare_runs(
    matches: Matches, baseline_matches: Matches, image_count: int, protocol: Protocol = "standard"
) -> dict[str, Interval]:
    """Return each defined metric of `matches` minus that of `baseline_matches`, on the same resamples."""
    resampler = Resampler(matches, image_count, protocol)
    baseline_resampler = Resampler(baseline_matches, image_count, protocol)

    def compute_differences(weights: Floats) -> dict[str, Floats]:
        baseline = baseline_resampler.compute_metrics(weights)
        return {name: values - baseline[name] for name, values in resampler.compute_metrics(weights).items()}

    return _run_bootstrap(compute_differences, image_count)


def _run_bootstrap(statistic: Callable[[Floats], dict[str, Floats]], image_count: int) -> dict[str, Interval]:
    rng = np.random.default_rng(0)
    probabilities = np.full(image_count, 1 / image_count)
    batches = [
        statistic(rng.multinomial(image_count, probabilities, _BATCH_SIZE).T.astype(np.float32, order="C"))
        for _ in range(RESAMPLE_COUNT // _BATCH_SIZE)
    ]
    intervals = {}
    for name, value in statistic(np.ones((image_count, 1))).items():
        if not np.isnan(value):
            bounds = np.nanpercentile(np.concatenate([batch[name] for batch in batches]), [2.5, 97.5])
            intervals[name] = Interval(value.item(), *bounds.tolist())
    return intervals


class _CutRows(NamedTuple):
    """The detections of a known class that determine its cut, as ascending indices into `Matches`."""

    hits: Ints
    errors: Ints  # those on an unknown object
    leading: Ints  # the first detection in each of the first images

    @classmethod
    def from_matches(cls, matches: Matches, rows: Ints) -> Self:
        _, first_indices = np.unique(matches.image_indices[rows], return_index=True)
        return cls(
            hits=rows[matches.matched_objects[rows] >= 0],
            errors=rows[matches.overlapped_unknowns[rows] >= 0],
            leading=np.sort(rows[first_indices])[:_LEADING_IMAGE_COUNT],
        )


class _Cut(NamedTuple):
    """Where a known class's detections end in each of R resamples. Each field is [R]."""

    row: Ints  # the last included detection, or -1
    copy_count: Floats  # how many copies of that detection are included
    detection_count: Floats


class Resampler:
    """Computes the metrics of `matches` for R resamples at once, each given as a weight per image."""

    def __init__(self, matches: Matches, image_count: int, protocol: Protocol) -> None:
        self._matches = matches
        self._image_count = image_count
        self._eleven_point = protocol == "published"
        self._object_counts = self._count_by_image(
            matches.object_classes, matches.object_images, matches.unknown_index + 1, matches.object_weights
        )
        # AP needs only the image of each true positive, and of the detections since the previous one.
        self._curves = []
        for rows in matches.counted_rows_by_class:
            is_hit = matches.matched_objects[rows] >= 0
            images = matches.image_indices[rows]
            segments = self._count_by_image(np.cumsum(is_hit) - is_hit, images, is_hit.sum() + 1)[:-1]
            self._curves.append((images[is_hit], segments))
        masks = {
            "unknown_recall": matches.is_recalled_unknown,
            "unknown_recall_at_10": matches.is_recalled_unknown & (matches.unknown_ranks < 10),
            "a_ose_per_100": matches.is_open_set_error,
        }
        images = matches.image_indices
        self._cut_rows = [_CutRows.from_matches(matches, rows) for rows in matches.rows_by_class[:-1]]
        self._overlapped_objects = np.unique(matches.overlapped_unknowns[matches.is_open_set_error])
        self._counts = {key: np.bincount(images[mask], minlength=image_count) for key, mask in masks.items()}

    def compute_metrics(self, weights: Floats, class_subsets: _Subsets | None = None) -> dict[str, Floats]:
        """Map `weights` [images, R] to [R] values per metric; NaN where a resample has no object for it."""
        object_counts = self._object_counts @ weights
        is_present = object_counts > 0
        metrics = {}
        aps = []
        cuts = []
        with np.errstate(invalid="ignore", divide="ignore"):
            for index, (hit_images, segments) in enumerate(self._curves):
                hits = weights[hit_images].cumsum(0)
                detections = (segments @ weights).cumsum(0)
                aps.append(integrate_precision(hits, detections, object_counts[index], self._eleven_point))
                if index < len(self._cut_rows):
                    cuts.append(self._cut_at_recall(index, weights, hits, detections, object_counts[index]))
            open_set_metrics = self._compute_open_set_metrics(weights, cuts)
            known_aps = np.where(is_present[:-1], aps[:-1], 0)
            for name, indices in {"map": range(len(known_aps)), **(class_subsets or {})}.items():
                metrics[name] = known_aps[list(indices)].sum(0) / is_present[list(indices)].sum(0)
        unknown_counts = np.maximum(object_counts[-1], 1)
        rates = {name: 100 * (counts @ weights) / unknown_counts for name, counts in self._counts.items()}
        unknown_metrics = {"unknown_ap": aps[-1], **rates, **open_set_metrics}
        return metrics | {name: np.where(is_present[-1], x, np.nan) for name, x in unknown_metrics.items()}

    def _cut_at_recall(
        self, class_index: int, weights: Floats, hits: Floats, detections: Floats, object_counts: Floats
    ) -> _Cut:
        """Cut a class at `OPEN_SET_RECALL`. `hits` and `detections` [H, R] are cumulative at each hit."""
        rows = self._cut_rows[class_index]
        no_counts = np.zeros_like(object_counts)
        cut = _Cut(np.full(len(object_counts), -1), no_counts, no_counts)
        if len(rows.leading):  # if no detection is a hit, only the first one is included
            is_drawn = weights[self._matches.image_indices[rows.leading]] > 0
            first_rows = rows.leading[is_drawn.argmax(axis=0)]
            is_included = is_drawn.any(axis=0) & (object_counts > 0)
            detection_counts = no_counts + (is_included & self._matches.is_counted[first_rows])
            cut = _Cut(np.where(is_included, first_rows, -1), no_counts + is_included, detection_counts)
        if len(hits):
            hit_counts = np.minimum(np.round(OPEN_SET_RECALL * object_counts), hits[-1])
            last_hit = (hits >= hit_counts).argmax(axis=0), np.arange(len(hit_counts))
            excess = hits[last_hit] - hit_counts
            last_rows = rows.hits[last_hit[0]]
            copy_counts = weights[self._matches.image_indices[last_rows], last_hit[1]] - excess
            hit_cut = last_rows, copy_counts, detections[last_hit] - excess
            cut = _Cut(*(np.where(hit_counts > 0, *pair) for pair in zip(hit_cut, cut, strict=True)))
        return cut

    def _compute_open_set_metrics(self, weights: Floats, cuts: Sequence[_Cut]) -> dict[str, Floats]:
        """Return A-OSE, and the two metrics of the detections that the classes' `cuts` include."""
        error_counts = np.zeros(weights.shape[1])
        object_copies = np.zeros((len(self._overlapped_objects), weights.shape[1]), weights.dtype)
        for class_rows, cut in zip(self._cut_rows, cuts, strict=True):
            rows = class_rows.errors[class_rows.errors <= cut.row.max()]
            copies = weights[self._matches.image_indices[rows]] * (rows[:, None] < cut.row)
            copies += (rows[:, None] == cut.row) * cut.copy_count
            error_counts += copies.sum(axis=0)
            # An object's first detection in a class has at least as many included copies as its later ones.
            objects, first_indices = np.unique(self._matches.overlapped_unknowns[rows], return_index=True)
            indices = np.searchsorted(self._overlapped_objects, objects)
            object_copies[indices] = np.maximum(object_copies[indices], copies[first_indices])
        detection_counts = np.sum([cut.detection_count for cut in cuts], axis=0)
        return {
            "a_ose": self._counts["a_ose_per_100"] @ weights,
            "a_ose_objects": object_copies.sum(axis=0),
            "wilderness_impact": error_counts / np.where(detection_counts > 0, detection_counts, np.nan),
        }

    def _count_by_image(self, rows: Ints, images: Ints, row_count: int, weights: Ints | int = 1) -> csr_array:
        values = np.broadcast_to(weights, len(rows)).astype(np.float32)
        return csr_array((values, (rows, images)), shape=(row_count, self._image_count))
