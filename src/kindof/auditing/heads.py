"""Cross-validated classifiers on stored queries, for the classes that the model does not detect.

They are written in NumPy, since `audit` runs without PyTorch. Column 0 of their logits is the background.
"""

import zlib
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import logit, softmax

from kindof.auditing.checks import compute_containment
from kindof.auditing.store import MAX_QUERIES, ImageQueries
from kindof.data import Sample
from kindof.discovery.clustering import normalize_vectors
from kindof.portable.box_ops import Floats, Indices, box_iou
from kindof.system.progress import track_progress

_FOLD_COUNT = 5
_MATCH_IOU = 0.5
_MAX_OBJECTS = 5_000  # labelled objects in the training sample, divided equally among the classes
_MIN_CLASS_OBJECTS = 20  # of those, however many classes there are
_MAX_BACKGROUND_QUERIES = 15_000
_GEOMETRY_WIDTH = 4
_GEOMETRY_GAIN = 3  # the standard deviation of a geometric feature; that of an appearance channel is 1
_HIDDEN_WIDTH = 128
_MIN_STEPS = 400
_MIN_EPOCHS = 4
_BATCH_SIZE = 256
_LEARNING_RATE = 3e-3
_WEIGHT_DECAY = 0.1
_INPUT_NOISE = 1.5  # standard deviation; it keeps a classifier from memorizing wrong labels
_ADAM_BETAS = 0.9, 0.99


class AuditedImage(NamedTuple):
    sample: Sample
    digest: str
    queries: ImageQueries

    @property
    def boxes(self) -> Floats:
        """The queries' boxes [Q, 4], in pixels."""
        return self.queries.boxes.astype(float) * ([self.sample.width, self.sample.height] * 2)

    @property
    def fold(self) -> int:
        """The fold, which exact copies share, as do Roboflow's augmented copies."""
        stem, separator, _ = self.sample.path.name.partition(".rf.")
        return zlib.crc32((stem if separator else self.digest).encode(errors="replace")) % _FOLD_COUNT


class CrossValidatedHeads:
    """A classifier of `classes` for each fold, trained on a bounded sample of the other folds' queries.

    Args:
        images: Read once.
        samples: The samples of `images`, from which the sampling rates are computed.
    """

    def __init__(self, images: Iterable[AuditedImage], samples: Sequence[Sample], classes: Sequence[str]):
        self._column_count = len(classes) + 1
        counts = Counter(label for sample in samples for label in sample.labels)
        objects_per_class = max(_MIN_CLASS_OBJECTS, _MAX_OBJECTS / len(classes))
        object_rates = [min(1, objects_per_class / max(1, counts[name])) for name in classes]
        rates = np.array([min(1, _MAX_BACKGROUND_QUERIES / (MAX_QUERIES * len(samples))), *object_rates])
        self._log_rates = np.log(rates)
        features, targets, folds = _sample_queries(images, classes, rates)
        self._mean = features.sum(axis=0) / max(1, len(features))
        features -= self._mean
        self._scale = np.sqrt((features**2).sum(axis=0) / max(1, len(features))).clip(min=1e-3)
        self._scale[-_GEOMETRY_WIDTH:] /= _GEOMETRY_GAIN
        features /= self._scale
        self._parameters = {
            fold: _fit_classifier(features[folds != fold], targets[folds != fold], self._column_count)
            for fold in track_progress(range(_FOLD_COUNT), "Training heads", _FOLD_COUNT)
            if targets[folds != fold].any()
        }

    def compute_scores(self, image: AuditedImage) -> Floats:
        """Return the [Q, C] probabilities of the classes, from the classifier that did not see `image`."""
        if image.fold not in self._parameters:
            return np.zeros((len(image.queries.boxes), self._column_count - 1))
        features = (_compute_features(image.queries) - self._mean) / self._scale
        _, logits = _run_classifier(self._parameters[image.fold], features)
        return softmax(logits - self._log_rates, axis=1)[:, 1:]  # the subtraction undoes the sampling


def _compute_features(queries: ImageQueries) -> Floats:
    """Return [Q, F] features: appearance, size, objectness, and overlap with a box of higher objectness."""
    log_sides = np.log((queries.boxes[:, 2:] - queries.boxes[:, :2]).clip(min=1e-3))
    objectness_logits = logit(queries.objectness.clip(1e-4, 1 - 1e-4))
    overlaps = np.tril(box_iou(queries.boxes, queries.boxes), k=-1).max(axis=1, initial=0)
    appearance = normalize_vectors(queries.appearance.astype(np.float32))
    return np.column_stack([appearance, log_sides, objectness_logits, overlaps])


def _sample_queries(
    images: Iterable[AuditedImage], classes: Sequence[str], rates: Floats
) -> tuple[Floats, Indices, Indices]:
    """Return the features, targets and folds of a random sample, with `rates` [C + 1] by target."""
    rng = np.random.default_rng(0)
    columns = {name: column for column, name in enumerate(classes, 1)}
    parts = []
    for image in images:
        sample = image.sample
        ious = box_iou(image.boxes, sample.boxes) * ~sample.crowd
        matches = np.column_stack([np.full(len(ious), _MATCH_IOU), ious]).argmax(axis=1)
        targets = np.array([0, *(columns.get(label, 0) for label in sample.labels)])[matches]
        is_in_crowd = (compute_containment(image.boxes, sample.boxes[sample.crowd]) > _MATCH_IOU).any(axis=1)
        keep_mask = (rng.random(len(targets)) < rates[targets]) & ~(is_in_crowd & (matches == 0))
        features = _compute_features(image.queries)[keep_mask]
        parts.append((features, targets[keep_mask], np.full(len(features), image.fold)))
    features, targets, folds = map(np.concatenate, zip(*parts, strict=True))
    return features, targets, folds


def _run_classifier(parameters: Sequence[Floats], features: Floats) -> tuple[Floats, Floats]:
    """Return the hidden layer and the logits of a two-layer perceptron."""
    hidden_weight, hidden_bias, output_weight, output_bias = parameters
    hidden = (features @ hidden_weight + hidden_bias).clip(min=0)
    return hidden, hidden @ output_weight + output_bias


def _fit_classifier(features: Floats, targets: Indices, column_count: int) -> list[Floats]:
    """Return the parameters that AdamW finds for the cross-entropy of `features` [N, F] and `targets` [N]."""
    rng = np.random.default_rng(0)
    feature_width = features.shape[1]
    parameters: list[Floats] = [
        rng.standard_normal((feature_width, _HIDDEN_WIDTH), np.float32) / feature_width**0.5,
        np.zeros(_HIDDEN_WIDTH, np.float32),
        np.zeros((_HIDDEN_WIDTH, column_count), np.float32),
        np.log(np.bincount(targets, minlength=column_count) + 1e-3, dtype=np.float32),
    ]
    moments = [np.zeros((2, *parameter.shape), np.float32) for parameter in parameters]
    noise = _INPUT_NOISE * rng.standard_normal((8 * _BATCH_SIZE, feature_width), np.float32)
    first_beta, second_beta = _ADAM_BETAS
    step_count = max(_MIN_STEPS, _MIN_EPOCHS * len(features) // _BATCH_SIZE)
    for step in range(1, step_count + 1):
        rows = rng.integers(len(features), size=_BATCH_SIZE)
        batch = features[rows] + noise[rng.integers(len(noise), size=_BATCH_SIZE)]
        hidden, logits = _run_classifier(parameters, batch)
        logit_gradient = softmax(logits, axis=1)
        logit_gradient[np.arange(_BATCH_SIZE), targets[rows]] -= 1
        hidden_gradient = logit_gradient @ parameters[2].T * (hidden > 0)
        gradients = [batch.T @ hidden_gradient, hidden_gradient.sum(axis=0)]
        gradients += [hidden.T @ logit_gradient, logit_gradient.sum(axis=0)]
        learning_rate = _LEARNING_RATE * (1 - step / step_count)
        for parameter, gradient, (mean, square) in zip(parameters, gradients, moments, strict=True):
            mean += (1 - first_beta) * (gradient - mean)
            square += (1 - second_beta) * (gradient**2 - square)
            update = mean / (1 - first_beta**step) / (np.sqrt(square / (1 - second_beta**step)) + 1e-8)
            parameter -= learning_rate * (update + _WEIGHT_DECAY * parameter)
    return parameters
