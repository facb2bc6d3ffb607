"""Chooses the source of each class's scores, and turns each image's candidates into findings."""

from collections.abc import Iterator, Mapping
from typing import cast

import numpy as np

from kindof.auditing import checks
from kindof.auditing.checks import Annotations, Evidence
from kindof.auditing.findings import Box, Finding
from kindof.auditing.heads import AuditedImage, CrossValidatedHeads
from kindof.auditing.ranking import FindingQueue
from kindof.auditing.store import QueryStore, list_node_names
from kindof.data import Dataset, Sample
from kindof.discovery.labelled import find_labelled_boxes
from kindof.errors import format_truncated_list
from kindof.inference.detector import Detector
from kindof.portable.box_ops import Floats, Indices, box_area, box_iou
from kindof.portable.postprocess import BOX_DECIMALS
from kindof.system.progress import log, track_progress
from kindof.taxonomy import index_names, normalize_name
from kindof.taxonomy.class_mapping import match_classes

_SIDE_BOUNDS = 0.06, 0.18  # between small, medium and large boxes, as fractions of the image's side
_MIN_TESTED_BOXES = 20  # medium and large boxes of a class, with which the model's support for it is tested
_MIN_MEAN_SUPPORT = 0.05  # below this, the model's class is another thing, or does not transfer
_PRIOR_BOX_COUNT = 10  # the weight of all classes' miss rate in that of one class
_SCORE_DECIMALS = 4


class Auditor:
    """Scores the labels of the samples in `digests`, whose queries are in `store`.

    A class is scored by `detector` if that detects it here, and otherwise by cross-validated heads.
    """

    def __init__(
        self, dataset: Dataset, detector: Detector, store: QueryStore, digests: Mapping[Sample, str]
    ):
        self.digests = digests
        self._detector = detector
        self._store = store
        self._classes = dataset.classes
        self._class_indices = {name: index for index, name in enumerate(dataset.classes)}
        self._model_classes = match_classes(
            dataset.classes, dataset.senses, detector.classes, detector.taxonomy.senses
        )
        self._heads: CrossValidatedHeads | None = None
        model_indices = {name: index for index, name in enumerate(detector.classes)}
        self._columns = [self._class_indices[name] for name in self._model_classes]
        self._model_columns = [model_indices[name] for name in self._model_classes.values()]
        counts, support_sums, emptiness_sums = self._measure_annotations()
        tested_counts = counts[:, 1:].sum(axis=1)
        is_undetected = support_sums[:, 1:].sum(axis=1) < _MIN_MEAN_SUPPORT * tested_counts
        self.head_classes = [
            name
            for index, name in enumerate(dataset.classes)
            if (name not in self._model_classes and counts[index].any())
            or (tested_counts[index] >= _MIN_TESTED_BOXES and is_undetected[index])
        ]
        if self.head_classes:
            log.info("Training cross-validated heads for %s.", format_truncated_list(self.head_classes))
            self._heads = CrossValidatedHeads(self.read_images(), list(digests), self.head_classes)
            *_, emptiness_sums = self._measure_annotations()
        size_miss_rates = (emptiness_sums.sum(axis=0) + 1) / (counts.sum(axis=0) + 1)
        self._miss_rates = (emptiness_sums + _PRIOR_BOX_COUNT * size_miss_rates) / (counts + _PRIOR_BOX_COUNT)

    def add_findings(self, queue: FindingQueue, samples: Mapping[str, Sample]) -> None:
        """Add to `queue` the findings of `samples`, which are keyed by image name."""
        node_names = list_node_names(self._detector)
        labelled_names = set(self._model_classes.values())
        known_keys = index_names(self._detector.classes)
        for name, sample in track_progress(samples.items(), "Checking labels", len(samples)):
            image = self._read_image(sample)
            annotations, evidence = self.build_inputs(image)
            miss_rates = self._miss_rates[annotations.classes, _get_size_indices(sample)]
            candidates = checks.find_candidates(annotations, evidence, miss_rates)
            for candidate in candidates:
                label = self._classes[candidate.class_index]
                exhaustive_keys = sample.exhaustive_classes
                is_exhaustive = exhaustive_keys is None or normalize_name(label) in exhaustive_keys
                if is_exhaustive or candidate.kind != "missing":
                    queue.add_finding(_build_finding(name, sample, candidate, label))

            # A displayed object is unknown unless it is labelled, or is as likely of a labelled class.
            queries = image.queries
            boxes = evidence.boxes[queries.displayed_queries]
            is_same_object = box_iou(boxes, evidence.boxes) > checks.SAME_OBJECT_IOU
            class_scores = (is_same_object * evidence.scores.max(axis=1)).max(axis=1, initial=0)
            is_unknown = 2 * class_scores < queries.displayed_scores
            for row in np.flatnonzero(is_unknown & ~find_labelled_boxes(boxes, sample, known_keys)):
                if (label := node_names[queries.displayed_nodes[row]]) not in labelled_names:
                    score = round(float(queries.displayed_scores[row]), _SCORE_DECIMALS)
                    box = _round_box(boxes[row])
                    finding = Finding(image=name, kind="unknown", box=box, label=label, score=score)
                    queue.add_finding(finding, queries.appearance[queries.displayed_queries[row]])
        queue.group_unknowns(self._detector.spec.discovery)

    def build_inputs(self, image: AuditedImage) -> tuple[Annotations, Evidence]:
        """Return the labels of `image`, and its queries with a score for each class of the data set."""
        scores = np.zeros((len(image.queries.boxes), len(self._classes)), np.float32)
        scores[:, self._columns] = image.queries.scores[:, self._model_columns]
        if self._heads:
            columns = [self._class_indices[name] for name in self.head_classes]
            scores[:, columns] = self._heads.compute_scores(image)
        classes = np.array([self._class_indices[label] for label in image.sample.labels], np.intp)
        annotations = Annotations(image.sample.boxes, classes, image.sample.crowd)
        return annotations, Evidence(image.boxes, scores, image.queries.objectness)

    def _read_image(self, sample: Sample) -> AuditedImage:
        return AuditedImage(sample, self.digests[sample], self._store.read_queries(self.digests[sample]))

    def read_images(self) -> Iterator[AuditedImage]:
        return map(self._read_image, self.digests)

    def _measure_annotations(self) -> Floats:
        """Return the annotations' count, total support and total emptiness, by class and size: [3, C, S]."""
        totals = np.zeros((len(self._classes), len(_SIDE_BOUNDS) + 1, 3))
        for image in track_progress(self.read_images(), "Measuring support", len(self.digests)):
            inputs = annotations, _ = self.build_inputs(image)
            values = np.ones(len(annotations.boxes)), checks.compute_support(*inputs)
            rows = np.column_stack([*values, checks.compute_emptiness(*inputs)]) * ~annotations.crowd[:, None]
            np.add.at(totals, (annotations.classes, _get_size_indices(image.sample)), rows)
        return totals.transpose(2, 0, 1)


def _get_size_indices(sample: Sample) -> Indices:
    return np.searchsorted(_SIDE_BOUNDS, np.sqrt(box_area(sample.boxes) / (sample.width * sample.height)))


def _build_finding(image: str, sample: Sample, candidate: checks.Candidate, label: str) -> Finding:
    row = candidate.annotation
    original_box = None if row is None else cast(Box, tuple(sample.boxes[row].tolist()))
    return Finding(
        image=image,
        kind=candidate.kind,
        box=original_box if original_box and candidate.kind != "bad_box" else _round_box(candidate.box),
        label=label,
        score=round(float(candidate.score), _SCORE_DECIMALS),
        annotation=row,
        original_box=original_box,
        original_label=None if row is None else sample.labels[row],
    )


def _round_box(box: Floats) -> Box:
    return cast(Box, tuple(box.round(BOX_DECIMALS).tolist()))
