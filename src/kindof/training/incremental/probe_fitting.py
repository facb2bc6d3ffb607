"""Fitting a head's probes to `QueryRows`, by maximum a posteriori around each label's discriminant.

Shapes: n rows; D channels; K probes, of which the data has J.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from kindof.config.transformer import ProbeConfig
from kindof.heads import HeadOutput
from kindof.heads.calibrator import JointCalibrator
from kindof.heads.probes import add_probe_scores, compute_quality_gates, convert_to_logit
from kindof.model.module import Model
from kindof.networks import Queries
from kindof.training.incremental.prototypes import Discriminant, Whitening, fit_discriminant
from kindof.training.incremental.query_rows import QueryRows

_ROWS_PER_CHUNK = 8192
_MIN_SCORE = 1e-6
_MIN_GATE = 0.1  # below it, a row's quality correction is negligible
_AMBIGUITY_WIDTH = 0.1  # of the transition from negative to ignored, as a fraction of its position


class ProbeTask(NamedTuple):
    """One label of the data, and what is known of it before the fit."""

    probe_index: int
    label: int  # as in `QueryRows`
    is_labelled: Tensor  # [n], whether the row's image is annotated for the label
    previous_box_count: int  # that the previous model learned it from
    text_scores: Tensor | None  # [n], how well its name describes each row


def minimize_loss(
    compute_loss: Callable[[Tensor, slice], Tensor],
    inputs: Tensor,
    deviations: Tensor,
    shape: int,
    steps: int,
) -> Tensor:
    """Return the weights [`shape`, F] that minimize a loss under a zero-mean Gaussian prior, by L-BFGS.

    Args:
        compute_loss: Maps the outputs [m, `shape`] of a slice of the rows to their summed loss.
        inputs: [n, F], of the linear layer.
        deviations: [F], of the prior.
    """
    weights = torch.zeros(shape, len(deviations), requires_grad=True)
    optimizer = torch.optim.LBFGS([weights], max_iter=steps, history_size=20, line_search_fn="strong_wolfe")

    def compute_gradient() -> float:
        total = 0.5 * weights.detach().square().sum()
        weights.grad = weights.detach().clone()
        for start in range(0, len(inputs), _ROWS_PER_CHUNK):
            rows = slice(start, start + _ROWS_PER_CHUNK)
            loss = compute_loss(inputs[rows] @ (weights * deviations).T, rows)
            loss.backward()
            total += loss.detach()
        return float(total)

    optimizer.step(compute_gradient)
    return weights.detach() * deviations


class ProbeFitter:
    """Fits the probes of `model`, which is on the CPU, for `tasks`. The other probes do not change."""

    @torch.no_grad()
    def __init__(
        self, model: Model, rows: QueryRows, tasks: Sequence[ProbeTask], config: ProbeConfig
    ) -> None:
        assert model.head.probes is not None
        self._model = model
        self._probes = model.head.probes
        self._rows = rows
        self._tasks = tasks
        self._config = config
        self._indices = torch.tensor([task.probe_index for task in tasks])
        self._nodes = self._probes.label_nodes[self._indices]
        self._queries = unpack_rows(model, rows)
        self._previous_output: HeadOutput = model.head(self._queries)
        self._features = F.normalize((rows.embeddings - model.head.mean) / model.head.deviation)

        # Boxes of high quality are the ones that become false detections.
        self._weights = rows.weights * (config.min_row_weight + self._queries.scores["log_quality"][0].exp())
        stored_weights = self._weights * rows.is_stored
        new_weights = self._weights - stored_weights
        new_fraction = config.new_image_fraction
        mixture = (1 - new_fraction) * F.normalize(stored_weights, 1, 0) + new_fraction * F.normalize(
            new_weights, 1, 0
        )
        self._whitening = Whitening.fit(self._features, mixture, config.whitening_shrinkage)
        self._inputs = F.pad(self._whitening.apply(self._features), (0, 1), value=1)  # [n, D + 1]
        self._offsets = torch.zeros(len(rows.labels), len(tasks))  # make examples score as unseen objects
        self._negative_weights = torch.stack([task.is_labelled * self._weights for task in tasks], dim=1)
        # [n, J]. An unlabelled detection of one of the head's classes is more often correct than not.
        has_head_score = self._probes.has_head_score[self._nodes] > 0
        self._keeps_previous_score = rows.is_stored[:, None] | (
            (rows.near_labels < 0)[:, None] & has_head_score
        )

    @torch.no_grad()
    def fit(self) -> None:
        """Start each probe from its discriminant, and fit its class score and then its quality correction."""
        for column, task in enumerate(self._tasks):
            self._initialize_probe(column, task)
        class_scores = self._fit_classifier()
        if isinstance(self._model.calibrator, JointCalibrator):  # no other reads the corrected quality
            self._fit_quality(class_scores)

    def _initialize_probe(self, column: int, task: ProbeTask) -> None:
        config = self._config
        rows = self._rows
        layer = self._probes.classifier
        is_fitted = bool(layer.weight[task.probe_index].any())
        if self._probes.has_head_score[self._nodes[column]]:  # the probe only adds what the head misses
            if not is_fitted:
                layer.bias[task.probe_index] = config.head_class_logit
            return
        is_example = (rows.labels == task.label) & ~rows.is_stored
        discriminant, example_count = self._fit_discriminant(task, is_example & rows.is_best)
        scores = discriminant.score_rows(self._inputs[:, :-1])
        separation = discriminant.separation.clamp(min=config.min_separation)
        box_count = example_count + is_fitted * task.previous_box_count
        fraction = example_count / box_count
        slope = config.logit_range / separation
        boundary = separation * (config.boundary + config.one_box_margin / box_count)
        weights, biases = self._whitening.fold_into(
            slope * discriminant.weight[None], slope * (discriminant.bias - boundary)
        )
        layer.weight[task.probe_index].lerp_(weights[0], fraction)
        layer.bias[task.probe_index].lerp_(biases[0], fraction)
        inflation = (scores[is_example & rows.is_best].mean() - separation).clamp(min=0)
        is_near = (rows.near_labels == task.label) & ~rows.is_stored
        self._offsets[:, column] = -fraction * slope * inflation * is_near

        # An unlabelled row that resembles the examples may be an object of the label, so it is no negative.
        limits = torch.where(rows.is_stored, config.stored_negative_limit, config.negative_limit)
        limits = (limits * discriminant.separation).clamp(min=config.min_negative_limit)
        certainty = ((1 - scores / limits) / _AMBIGUITY_WIDTH).sigmoid()
        self._negative_weights[:, column] *= torch.where((rows.labels >= 0) | is_near, 1, certainty)

    def _fit_discriminant(self, task: ProbeTask, is_example: Tensor) -> tuple[Discriminant, int]:
        """Return the discriminant of the rows `is_example`, and the number of objects that they are on."""
        rows = self._rows
        features = self._inputs[:, :-1]
        keys = torch.stack([rows.image_indices, rows.object_indices], dim=1)[is_example]
        objects, inverse, view_counts = keys.unique(dim=0, return_inverse=True, return_counts=True)
        sums = features.new_zeros(len(objects), features.shape[1]).index_add(0, inverse, features[is_example])
        is_background = rows.near_labels != task.label
        stride = 1 + int(is_background.sum()) // self._config.max_background_rows
        background = is_background.nonzero()[::stride, 0]
        text_scores = None if task.text_scores is None else task.text_scores[background]
        examples = sums / view_counts[:, None]
        return fit_discriminant(
            examples, objects[:, 0], features[background], text_scores, self._config
        ), len(objects)

    def _fit_classifier(self) -> Tensor:
        """Fit the class scores, and return them as [n, J], with the examples' as if they were unseen."""
        config = self._config
        rows = self._rows
        head = self._model.head
        labels = torch.tensor([task.label for task in self._tasks])
        is_positive = rows.labels[:, None] == labels
        is_new = ~rows.is_stored[:, None]
        previous = self._previous_output.log_scores[0][:, self._nodes].exp()
        targets = torch.where(
            self._keeps_previous_score & (rows.labels < 0)[:, None], previous, is_positive.float()
        )
        weights = self._negative_weights + self._compute_detection_weights()
        weights = weights * ((rows.near_labels[:, None] != labels) | is_positive)
        weights[rows.is_stored & (rows.labels >= 0)] = config.exemplar_weight
        positive_weights = rows.weights * torch.where(rows.is_best, 1, config.duplicate_weight)
        weights = torch.where(
            is_positive & is_new, config.positive_weight * positive_weights[:, None], weights
        )

        logits = self._probes.classifier(self._features).index_add(1, self._indices, self._offsets)
        hidden = head.trunk((rows.embeddings - head.mean) / head.deviation)
        head_scores = (head.classifier(hidden).exp() * self._probes.has_head_score)[:, self._nodes]

        paths = self._probes.label_paths[:, self._nodes]

        def compute_scores(changes: Tensor, index: slice) -> Tensor:
            changed_logits = logits[index].index_add(1, self._indices, changes)
            return add_probe_scores(head_scores[index], changed_logits, paths).clamp(0, 1)

        def compute_loss(changes: Tensor, index: slice) -> Tensor:
            scores = _MIN_SCORE + (1 - 2 * _MIN_SCORE) * compute_scores(changes, index)
            return F.binary_cross_entropy(scores, targets[index], weights[index], reduction="sum")

        deviations = self._build_deviations(config.weight_deviation, config.bias_deviation)
        changes = minimize_loss(compute_loss, self._inputs, deviations, len(labels), config.steps)
        weight, bias = self._whitening.fold_into(changes[:, :-1], changes[:, -1])
        self._probes.classifier.weight[self._indices] += weight
        self._probes.classifier.bias[self._indices] += bias
        return compute_scores(self._inputs @ changes.T, slice(None))

    def _compute_detection_weights(self) -> Tensor:
        """Return [n, J] weights of the new images' unlabelled queries that the previous model classifies.

        They are the look-alikes that a probe would otherwise take from their class. A class's few exemplars
        are not enough: a probe separates those, and still takes the class's other objects.
        """
        rows = self._rows
        top_scores = self._previous_output.log_scores[0, :, : self._model.head.classes].amax(dim=1).exp()
        is_detected = (
            (top_scores > self._config.detection_threshold) & (rows.near_labels < 0) & ~rows.is_stored
        )
        quality = self._queries.scores["log_quality"][0].exp()
        weights = self._config.detection_weight * rows.weights * quality * is_detected
        return torch.stack([task.is_labelled * weights for task in self._tasks], dim=1)

    def _fit_quality(self, class_scores: Tensor) -> None:
        """Fit the quality corrections, so that the calibrated score is the probability of being correct."""
        config = self._config
        rows = self._rows
        labels = torch.tensor([task.label for task in self._tasks])
        is_correct = (rows.labels[:, None] == labels) & rows.is_best[:, None]
        previous = self._previous_output
        previous_scores = self._calibrate_scores(
            self._get_log_quality(previous), previous.log_scores[0][:, self._nodes]
        )
        targets = torch.where(self._keeps_previous_score, previous_scores.sigmoid(), is_correct.float())
        weights = self._negative_weights * (rows.weights / self._weights)[:, None]
        weights = weights * (labels < self._model.head.classes)  # a dismissed box is hidden at any quality

        output = self._model.head(self._queries)
        other_scores = output.log_scores[0].exp().index_fill(1, self._nodes, 0)[:, : self._model.head.classes]
        gates = compute_quality_gates(class_scores, torch.cat([other_scores, class_scores], 1).amax(1, True))
        index = (gates.amax(dim=1) > _MIN_GATE).nonzero()[:, 0]
        class_scores, gates, targets, weights = (x[index] for x in (class_scores, gates, targets, weights))
        logits = convert_to_logit(self._get_log_quality(output))[index]
        scores = self._queries.scores
        priors = torch.stack([convert_to_logit(scores["log_quality"][0]), scores["iou"][0]], dim=1)
        inputs = torch.cat([self._inputs[index], priors[index]], dim=1)

        def compute_loss(corrections: Tensor, part: slice) -> Tensor:
            log_quality = F.logsigmoid(logits[part] + (gates[part] * corrections).sum(dim=1))
            outputs = self._calibrate_scores(log_quality, class_scores[part].clamp(_MIN_SCORE, 1).log())
            return F.binary_cross_entropy_with_logits(outputs, targets[part], weights[part], reduction="sum")

        score_deviations = [config.score_deviation] * priors.shape[1]
        deviations = self._build_deviations(
            config.quality_deviation, config.bias_deviation, *score_deviations
        )
        changes = minimize_loss(compute_loss, inputs, deviations, len(labels), config.steps)
        weight, bias, score_weights = changes.tensor_split([-3, -2], dim=1)
        weight, bias = self._whitening.fold_into(weight, bias[:, 0])
        self._probes.quality.weight[self._indices] += torch.cat([weight, score_weights], dim=1)
        self._probes.quality.bias[self._indices] += bias

    def _calibrate_scores(self, log_quality: Tensor, log_scores: Tensor) -> Tensor:
        """Return the logits [n, J] of the known score, for each of `log_scores` as the top class."""
        calibrator = self._model.calibrator
        slope = calibrator.known.weight[0, calibrator.feature_names.index("known_logit")]
        return slope * convert_to_logit(log_quality[:, None] + log_scores) + calibrator.known.bias

    def _build_deviations(self, feature_deviation: float, *other_deviations: float) -> Tensor:
        return torch.tensor([feature_deviation] * self._features.shape[1] + list(other_deviations))

    @staticmethod
    def _get_log_quality(output: HeadOutput) -> Tensor:
        assert output.log_quality is not None
        return output.log_quality[0]


def unpack_rows(model: Model, rows: QueryRows) -> Queries:
    """Return `rows` as queries [1, n] of `model`, with zero boxes."""
    boxes = torch.zeros(1, len(rows.labels), 4)
    return model.network.layout.unpack_queries(
        boxes, rows.embeddings[None], rows.scores[None], boxes[..., 0] == 0
    )
