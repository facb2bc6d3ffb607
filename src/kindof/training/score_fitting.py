"""Fitting the calibrator and the class thresholds to a model's outputs on labelled images."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from sklearn.linear_model import LogisticRegression
from torch import Tensor

from kindof.config import Thresholds
from kindof.config.training import CalibrationConfig
from kindof.heads import HeadOutput, QueryTargets
from kindof.model.module import Model
from kindof.networks import Queries, Targets
from kindof.portable.box_ops import Floats
from kindof.portable.outputs import GraphOutputs
from kindof.portable.postprocess_config import PostprocessConfig
from kindof.portable.ranking import UNKNOWN_INDEX


class Observation(NamedTuple):
    """The network's and the head's outputs for one image, without embeddings."""

    queries: Queries
    head_output: HeadOutput

    @classmethod
    @torch.no_grad()
    def from_inputs(cls, model: Model, inputs: Tensor) -> Self:
        """Run `model` on `inputs`, a batch of one image."""
        queries = model.network(inputs)
        return cls(queries.without_embeddings(), model.head(queries))

    def build_outputs(self, model: Model) -> GraphOutputs[Floats]:
        """Return the post-processor's input, using the current calibrator of `model`."""
        return model.build_outputs(self.queries, self.head_output).map_arrays(_unbatch_to_numpy)

    def to(self, device: torch.device) -> "Observation":
        tensors = (None if tensor is None else tensor.to(device) for tensor in self.head_output)
        return Observation(self.queries.to(device), HeadOutput._make(tensors))


class _Samples(NamedTuple):
    """Regression samples: n boxes with their class, and m boxes ranked without it."""

    known_features: Floats  # [n, F]
    is_correct: NDArray[np.bool_]  # [n]
    class_scores: Floats  # [n]
    classes: NDArray[np.intp]  # [n]
    unknown_features: Floats  # [m, F]
    is_object: NDArray[np.bool_]  # [m]


def fit_calibrator(
    model: Model,
    observations: Sequence[Observation],
    targets: Sequence[Targets],
    config: CalibrationConfig,
    postprocess: PostprocessConfig,
) -> float:
    """Fit `model.calibrator` to `observations` and their `targets`, and return the `sure_leaf` threshold."""
    samples = _collect_samples(model, observations, targets, postprocess)
    calibrator = model.calibrator
    names = calibrator.feature_names
    if len(np.unique(samples.is_correct)) == len(np.unique(samples.is_object)) == 2:
        # A free fit would rely on the features that mark an object as known. So the ranking of unknown
        # objects is fixed, and only its scale and bias are fitted.
        objectness_deviation = max(samples.unknown_features[:, names.index("head_objectness")].std(), 1e-3)
        ranking_weights = {
            "log_quality": 1,
            "completeness": config.completeness_weight,
            "head_objectness": config.objectness_weight / objectness_deviation,
            "log_side": config.size_weight,
        }
        ranking = np.array([ranking_weights.get(name, 0) for name in names], dtype=np.float64)
        slope, bias = _fit_logistic_regression(samples.unknown_features @ ranking[:, None], samples.is_object)
        scale = config.unknown_logit_scale
        unknown_weights = [*(scale * slope * ranking).tolist(), scale * bias]
        known_weights = _fit_logistic_regression(samples.known_features, samples.is_correct)
        calibrator.set_weights(
            dict(zip([*names, "bias"], known_weights, strict=True)),
            dict(zip([*names, "bias"], unknown_weights, strict=True)),
        )

    rows = np.flatnonzero(samples.is_correct)
    features = torch.from_numpy(samples.known_features[rows]).to(calibrator.unknown.weight)
    rows = rows[(calibrator.unknown(features)[:, 0] > 0).cpu().numpy()]  # likely to be complete objects
    if not len(rows):
        return Thresholds().sure_leaf
    threshold = _compute_recall_threshold(samples.class_scores[rows], samples.classes[rows], config)
    return float(np.clip(threshold, *config.high_objectness_leaf_range))


def fit_known_scale(
    model: Model,
    observations: Sequence[Observation],
    targets: Sequence[Targets],
    postprocess: PostprocessConfig,
    max_slope: float,
) -> None:
    """Fit the slope and the bias of a `JointCalibrator`'s known score. This is Platt scaling."""
    samples = _collect_samples(model, observations, targets, postprocess)
    layer = model.calibrator.known
    if len(np.unique(samples.is_correct)) == 2:
        logits = samples.known_features @ layer.weight.cpu().numpy().T
        slope, bias = _fit_logistic_regression(logits, samples.is_correct)
        if slope > 0:  # a negative slope would reverse the ranking
            # Separable samples give a huge slope, which would round the scores of new classes to 0.
            scale = min(1, max_slope / (slope * float(layer.weight.max())))
            layer.weight *= scale * slope
            layer.bias.fill_(scale * bias)


def _collect_samples(
    model: Model,
    observations: Sequence[Observation],
    targets: Sequence[Targets],
    postprocess: PostprocessConfig,
) -> _Samples:
    pairs = zip(observations, targets, strict=True)
    per_image = [_collect_image_samples(model, *pair, postprocess) for pair in pairs]
    return _Samples._make(np.concatenate(column) for column in zip(*per_image, strict=True))


def _collect_image_samples(
    model: Model, observation: Observation, targets: Targets, postprocess: PostprocessConfig
) -> _Samples:
    queries, head_output = observation
    leaf_scores = head_output.log_scores[..., : model.head.classes].exp()
    assignment = model.network.assign_targets(queries, [targets], leaf_scores.log())
    query_targets = QueryTargets.from_assignment([targets], assignment)
    named_features = model.calibrator.compute_features(queries, head_output)
    features = _unbatch_to_numpy(model.calibrator.stack_features(named_features))
    boxes = _unbatch_to_numpy(queries.boxes)
    target_index = _unbatch_to_numpy(assignment.target_index)
    true_classes = _unbatch_to_numpy(query_targets.classes)
    is_labelled_class = _unbatch_to_numpy(query_targets.labelled)
    class_scores, classes = map(_unbatch_to_numpy, leaf_scores.max(dim=-1))
    quality = np.exp(_unbatch_to_numpy(named_features["log_quality"])) * _unbatch_to_numpy(queries.valid)
    ranking = postprocess.ranking

    rows = ranking.suppress_duplicates(boxes, quality * class_scores, classes)[: ranking.max_detections]
    rows = rows[is_labelled_class[classes[rows]] | (target_index[rows] >= 0)]
    is_correct = _mark_first_matches(np.where(true_classes[rows] == classes[rows], target_index[rows], -1))
    unknown_rows = ranking.suppress_duplicates(boxes, quality, np.full(len(boxes), UNKNOWN_INDEX))
    unknown_rows = unknown_rows[: ranking.max_detections]
    is_object = _mark_first_matches(target_index[unknown_rows])
    return _Samples(
        features[rows], is_correct, class_scores[rows], classes[rows], features[unknown_rows], is_object
    )


def fit_leaf_threshold(
    model: Model, observations: Sequence[Observation], targets: Sequence[Targets], config: CalibrationConfig
) -> float:
    """Return the class score that `config.known_recall` of the queries assigned to known objects reach."""
    scores = []
    classes = []
    for (queries, head_output), image_targets in zip(observations, targets, strict=True):
        log_scores = head_output.log_scores[..., : model.head.classes]
        assignment = model.network.assign_targets(queries, [image_targets], log_scores)
        query_targets = QueryTargets.from_assignment([image_targets], assignment)
        scores += [log_scores.amax(dim=-1)[query_targets.known].exp().cpu().numpy()]
        classes += [query_targets.classes[query_targets.known].cpu().numpy()]
    if not any(map(len, scores)):
        return Thresholds().leaf
    threshold = _compute_recall_threshold(np.concatenate(scores), np.concatenate(classes), config)
    return float(np.clip(threshold, *config.leaf_range))


def _compute_recall_threshold(scores: Floats, classes: NDArray[np.intp], config: CalibrationConfig) -> float:
    """Return the threshold that `config.known_recall` of `scores` reach, weighting `classes` equally."""
    weights = 1 / np.bincount(classes)[classes]
    return float(np.quantile(scores, 1 - config.known_recall, weights=weights, method="inverted_cdf"))


def _mark_first_matches(target_index: NDArray[np.intp]) -> NDArray[np.bool_]:
    """Return a mask of the first box that `target_index` assigns to each object."""
    is_first = np.zeros(len(target_index), dtype=bool)
    is_first[np.unique(target_index, return_index=True)[1]] = True
    return is_first & (target_index >= 0)


def _fit_logistic_regression(features: Floats, labels: NDArray[np.bool_]) -> list[float]:
    """Fit a logistic regression of `labels` on `features`, and return its weights followed by its bias."""
    regression = LogisticRegression(max_iter=1000).fit(features, labels)
    return [*regression.coef_[0].tolist(), regression.intercept_.item()]


def _unbatch_to_numpy(tensor: Tensor) -> np.ndarray:
    return tensor[0].cpu().numpy()
