"""Stages that fit scores and thresholds on validation images, without labels of unknown classes."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from kindof.config import ModelSpec, Thresholds
from kindof.config.training import CalibrationConfig
from kindof.evaluation import compute_metrics, match_detections
from kindof.inference import build_postprocessor
from kindof.model.module import Model
from kindof.networks import Targets
from kindof.portable.box_ops import Floats, box_intersection
from kindof.portable.detection import Detection
from kindof.portable.image_io import resize_image
from kindof.system.progress import log
from kindof.taxonomy import normalize_name
from kindof.training.inputs import Example, View, build_image_targets
from kindof.training.score_fitting import Observation, fit_calibrator, fit_known_scale, fit_leaf_threshold
from kindof.training.state import Stage, TrainingState, map_with_progress

_NOMINAL_SIDE = 1000  # pixels; for decoding where only relative box sizes are used
_THUMBNAIL_SIDE = 16
_TOO_FEW_BOXES = "%d validation boxes are too few to calibrate (%d needed): using %s."


class Calibrate(Stage):
    """Fit the calibrator and the thresholds, and measure validation mAP, in `state.calibrated_spec`."""

    id = "calibration"

    def run(self, state: TrainingState) -> None:
        config = state.recipe.calibration
        spec = state.spec
        observations = observe_examples(state, state.data.validation)
        if state.recipe.uses_calibrator:
            state.model.calibrator.set_weights(config.default_known_weights, config.default_unknown_weights)
        box_count = _count_validation_boxes(state)
        if box_count >= config.min_boxes:
            spec = _fit_spec(state, state.data.validation, observations)
            spec = spec.model_copy(update={"calibrated": True})
        else:
            fallback = "shipped values"
            if not state.recipe.uses_calibrator:  # the default thresholds assume calibrated scores
                fallback = "training images"
                examples = state.data.training_examples[: config.max_fallback_images]
                spec = _fit_spec(state, examples, observe_examples(state, examples))
            log.warning(_TOO_FEW_BOXES, box_count, config.min_boxes, fallback)
        state.calibrated_spec = _add_validation_map(state, spec, observations)


@dataclass
class CalibrateJointScores(Stage):
    """Calibrate a model that has one threshold for known and unknown boxes.

    Unknown objects have no labels, so as many are displayed as the limits of `_fit_unknown_threshold` allow.
    With `keeps_unknowns`, they are those that the initial model's threshold admits. Only blank frames then
    limit them, since any number of objects may be unlabelled.
    """

    keeps_unknowns: bool = False
    id = "calibration"

    def run(self, state: TrainingState) -> None:
        config = state.recipe.calibration
        spec = state.spec
        examples = state.data.validation
        observations = observe_examples(state, examples)
        box_count = _count_validation_boxes(state)
        if box_count >= config.min_boxes:
            labels = _load_labels(state, examples)
            fit_known_scale(
                state.model, observations, labels, spec.postprocess, state.recipe.transformer.max_slope
            )
            threshold = _fit_known_threshold(state.model, spec, examples, observations)
            if self.keeps_unknowns:
                cutoff = max(spec.thresholds.unknown, _fit_unknown_threshold(state, spec, [], []))
            else:
                cutoff = _fit_unknown_threshold(state, spec, examples, observations)
            threshold_logit, cutoff_logit = torch.tensor([threshold, cutoff]).logit(eps=1e-4).tolist()
            state.model.calibrator.unknown.bias.add_(threshold_logit - cutoff_logit)
            thresholds = _update_thresholds(spec, known=threshold, unknown=threshold)
            spec = spec.model_copy(update={"thresholds": thresholds, "calibrated": True})
        else:
            log.warning(_TOO_FEW_BOXES, box_count, config.min_boxes, "the initial model's values")
        state.calibrated_spec = _add_validation_map(state, spec, observations)


class Validate(Stage):
    """Measure validation mAP, in `state.calibrated_spec`."""

    id = "validation"

    def run(self, state: TrainingState) -> None:
        observations = observe_examples(state, state.data.validation)
        state.calibrated_spec = _add_validation_map(state, state.spec, observations)


def observe_examples(state: TrainingState, examples: Sequence[Example]) -> list[Observation]:
    """Run the model in evaluation mode on the whole image of each of `examples`."""
    model = state.model.eval()

    def observe_example(example: Example) -> Observation:
        inputs = state.inputs.load([View.from_example(example)], torch.float32)
        return Observation.from_inputs(model, inputs).to(torch.device("cpu"))

    results = map_with_progress(observe_example, examples, "Validating")
    return [observation.to(state.trainer.device) for observation in results]


def fit_scores(
    state: TrainingState, examples: Sequence[Example], observations: Sequence[Observation]
) -> ModelSpec:
    """Fit the calibrator, if the model uses one, and return the spec with its fitted class threshold."""
    config = state.recipe.calibration
    targets = _load_labels(state, examples)
    if state.recipe.uses_calibrator:
        sure_leaf = fit_calibrator(state.model, observations, targets, config, state.spec.postprocess)
        thresholds = _update_thresholds(state.spec, sure_leaf=sure_leaf)
    else:
        leaf = fit_leaf_threshold(state.model, observations, targets, config)
        thresholds = _update_thresholds(state.spec, leaf=leaf)
    return state.spec.model_copy(update={"thresholds": thresholds})


def decode_observations(
    model: Model, spec: ModelSpec, observations: Sequence[Observation], examples: Sequence[Example]
) -> list[list[Detection]]:
    """Return the detections of `observations` at threshold 0, except those of unlabelled classes."""
    postprocessor = build_postprocessor(spec)
    results = []
    for observation, example in zip(observations, examples, strict=True):
        sample = example.sample
        detections = postprocessor(observation.build_outputs(model), sample.width, sample.height, 0)
        results.append(
            [d for d in detections if not d.known or normalize_name(d.label) in example.labelled_keys]
        )
    return results


def _load_labels(state: TrainingState, examples: Sequence[Example]) -> list[Targets]:
    """Return the targets of `examples` without mined boxes."""
    labels = {example: build_image_targets(example, state.labels) for example in examples}
    return state.inputs.load_targets([View.from_example(example) for example in examples], labels)


def _count_validation_boxes(state: TrainingState) -> int:
    return sum(len(state.targets[example].boxes) for example in state.data.validation)


def _update_thresholds(spec: ModelSpec, **values: float) -> Thresholds:
    return spec.thresholds.model_copy(update={name: round(float(value), 3) for name, value in values.items()})


def _fit_spec(
    state: TrainingState, examples: Sequence[Example], observations: Sequence[Observation]
) -> ModelSpec:
    spec = fit_scores(state, examples, observations)
    return spec.model_copy(update={"thresholds": _fit_thresholds(state, spec, examples, observations)})


def _add_validation_map(
    state: TrainingState, spec: ModelSpec, observations: Sequence[Observation]
) -> ModelSpec:
    if not _count_validation_boxes(state):
        return spec
    examples = state.data.validation
    detections = decode_observations(state.model, spec, observations, examples)
    matches = match_detections([example.sample for example in examples], detections, spec.classes)
    mean_ap = compute_metrics(matches, spec.classes).map
    if mean_ap is None:
        return spec
    state.trainer.log_scalar("validation/mAP", mean_ap)
    return spec.model_copy(update={"validation": {"images": len(examples), "map": round(mean_ap, 2)}})


def _fit_thresholds(
    state: TrainingState, spec: ModelSpec, examples: Sequence[Example], observations: Sequence[Observation]
) -> Thresholds:
    known = _fit_known_threshold(state.model, spec, examples, observations)
    unknown = _fit_unknown_threshold(state, spec, examples, observations)
    return _update_thresholds(spec, known=known, unknown=unknown)


def _fit_known_threshold(
    model: Model, spec: ModelSpec, examples: Sequence[Example], observations: Sequence[Observation]
) -> float:
    """Return the known threshold with the best F1 on `examples`, limited to `known_range`."""
    config = spec.recipe.calibration
    detections = decode_observations(model, spec, observations, examples)
    matches = match_detections([example.sample for example in examples], detections, spec.classes)
    is_known = matches.is_counted & (matches.class_indices != matches.unknown_index)
    object_count = sum(matches.object_counts[index] for index in range(matches.unknown_index))
    true_positives = np.cumsum(matches.matched_objects[is_known] >= 0)
    half_f1 = true_positives / (np.arange(1, is_known.sum() + 1) + object_count)
    threshold = matches.scores[is_known][half_f1.argmax()] if is_known.any() else 0
    if spec.recipe.uses_calibrator:
        return np.clip(threshold, *config.known_range)
    return min(threshold * (1 - config.score_margin), config.known_range[1])


def _fit_unknown_threshold(
    state: TrainingState, spec: ModelSpec, examples: Sequence[Example], observations: Sequence[Observation]
) -> float:
    """Return the lowest threshold that meets the limits on images, background crops and blank frames."""
    config = spec.recipe.calibration
    size = state.inputs.size
    zero_thresholds = _update_thresholds(spec, known=0, unknown=0)
    postprocessor = build_postprocessor(spec.model_copy(update={"thresholds": zero_thresholds}))

    def compute_cutoffs(observation: Observation) -> Floats:
        """Return, for each unknown box of `observation`, the highest threshold at which it is displayed."""
        detections = postprocessor(observation.build_outputs(state.model), _NOMINAL_SIDE, _NOMINAL_SIDE)
        unknowns = [detection for detection in detections if not detection.known]
        boxes = np.reshape([detection.box for detection in unknowns], (-1, 4)) / _NOMINAL_SIDE
        return [detection.score for detection in unknowns] / spec.postprocess.compute_small_box_factors(boxes)

    def compute_max_cutoff(pixels: NDArray[np.uint8]) -> float:
        observation = Observation.from_inputs(state.model, state.inputs.encode_pixels(pixels))
        return compute_cutoffs(observation).max(initial=0)

    cutoffs = -np.sort(-np.concatenate([np.zeros(0), *map(compute_cutoffs, observations)]))
    excess_cutoffs = cutoffs[round(config.unknowns_per_image * len(observations)) :]
    crop_cutoffs = [compute_max_cutoff(crop) for crop in _sample_background_crops(examples, size, config)]
    blank_cutoffs = [
        compute_max_cutoff(np.full((size, size, 3), level, np.uint8)) for level in config.blank_levels
    ]
    lower_bounds = [
        config.min_unknown_threshold,
        np.quantile(crop_cutoffs or [0], 1 - config.crop_false_positive_rate),
        max(blank_cutoffs) + config.score_margin,
        excess_cutoffs.max(initial=0),
    ]
    return min(1, max(lower_bounds))


def _sample_background_crops(
    examples: Sequence[Example], size: int, config: CalibrationConfig
) -> list[NDArray[np.uint8]]:
    """Return the more uniform half of one box-free, lowest-variance crop from each of `examples`."""
    random = np.random.default_rng(0)
    crops = []
    for example in examples[: config.max_crop_images]:
        sample = example.sample
        side_length = max(1, min(sample.width, sample.height) // config.crop_side_divisor)
        corner_limits = [sample.width - side_length + 1, sample.height - side_length + 1]
        corners = random.integers(0, corner_limits, size=(config.crops_per_image, 2))
        windows = np.hstack([corners, corners + side_length])
        is_known = [normalize_name(label) in example.labelled_keys for label in sample.labels]
        windows = windows[~box_intersection(windows, sample.boxes[is_known]).any(axis=1)]
        if len(windows):
            crop = min(map(example.load_image().crop, windows.tolist()), key=_compute_color_deviation)
            crops.append(resize_image(crop, size, size))
    crops.sort(key=lambda pixels: _compute_color_deviation(Image.fromarray(pixels)))
    return crops[: len(crops) // 2]


def _compute_color_deviation(image: Image.Image) -> float:
    return float(resize_image(image, _THUMBNAIL_SIDE, _THUMBNAIL_SIDE).std(axis=(0, 1)).sum())
