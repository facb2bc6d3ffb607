"""The comparison of a learned model with the previous one, on stored exemplars and on labelled images."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch

from kindof.config import ModelSpec
from kindof.data import DataSource
from kindof.errors import KindofError
from kindof.evaluation import compute_metrics, match_detections
from kindof.evaluation.metrics import compute_average_precision
from kindof.evaluation.retention import ClassCheck, ModelCheck, enforce_max_loss
from kindof.model.feature_memory import NO_CLASS, FeatureMemory
from kindof.model.module import Model
from kindof.portable.detection import Detection
from kindof.system.filesystem import PathLike
from kindof.system.progress import log
from kindof.taxonomy import match_classes, normalize_name
from kindof.training.incremental.feature_exemplars import unpack_memory
from kindof.training.inputs import Example, View
from kindof.training.inputs.splits import read_examples
from kindof.training.score_fitting import Observation
from kindof.training.stages.calibrate import decode_observations
from kindof.training.state import Stage, TrainingState, map_with_progress

_Results = dict[str, tuple[int, float]]  # the object count and the AP of each class that has an object


class CheckData(NamedTuple):
    """Labelled images, and the model's class for each class name that they spell differently."""

    examples: Sequence[Example]
    aliases: Mapping[str, str] = {}


def read_check_data(path: PathLike, spec: ModelSpec, errors: list[str]) -> CheckData:
    """Read the split of `path` that `eval` scores, and append a message to `errors` per skipped image.

    Raises:
        KindofError: If the data is invalid, or has no object of a class in `spec`.
    """
    source = DataSource(path)
    dataset = source.read_split(source.get_test_split())
    aliases = match_classes(dataset.classes, dataset.senses, spec.classes, spec.senses)
    if not any(label in aliases for sample in dataset.samples for label in sample.labels):
        raise KindofError(f"--check {path} has no box of the model's classes; give data that labels them")
    return CheckData(
        read_examples(dataset, frozenset(map(normalize_name, aliases.values())), errors), aliases
    )


@dataclass
class CheckRetention(Stage):
    """Fill and log `checks`, and raise `ForgettingError` if the old classes lost more than `max_loss`."""

    check_data: CheckData | None
    max_loss: float
    checks: list[ModelCheck] = field(default_factory=list)
    id = "retention"

    def run(self, state: TrainingState) -> None:
        previous = state.previous
        assert previous
        previous_model = previous.model.to(state.trainer.device).eval()
        models = [(previous_model, previous.spec), (state.model.eval(), state.calibrated_spec)]
        if previous.memory and state.memory:
            before, after = (_score_exemplars(model, spec, previous.memory) for model, spec in models)
            added = _score_exemplars(state.model, state.spec, state.memory)
            after |= {name: result for name, result in added.items() if name not in previous.spec.classes}
            self.checks.append(ModelCheck("memory", _pair_results(before, after)))
        if state.replay_data and state.replay_data.validation:
            replay_data = CheckData(state.replay_data.validation)
            self.checks.append(ModelCheck("replay", _score_images(state, models, replay_data)))
        if self.check_data:
            self.checks.append(ModelCheck("check", _score_images(state, models, self.check_data)))
        for check in self.checks:
            log.info("%s", check)
        if all(check.old_before is None for check in self.checks):
            log.warning(
                "The old classes were not checked for forgetting; give --check DATA with their labels."
            )
        enforce_max_loss(self.checks, self.max_loss)


def _pair_results(before: _Results, after: _Results) -> list[ClassCheck]:
    return [
        ClassCheck(name, name not in before, count, before[name][1] if name in before else None, ap)
        for name, (count, ap) in after.items()
    ]


@torch.no_grad()
def _score_exemplars(model: Model, spec: ModelSpec, memory: FeatureMemory) -> _Results:
    """Rank the labelled rows of `memory` by quality times class score. Only the top label counts."""
    memory = memory.select_rows(memory.classes != NO_CLASS)  # such a row may be an object of any class
    queries = unpack_memory(memory, model.network.layout, model.head.mean.device)
    output = model.head(queries)
    log_scores = output.log_scores[0]
    top_scores, labels = log_scores[:, : len(spec.classes)].max(dim=1)
    if spec.dismisses:
        labels[log_scores[:, -1] > top_scores] = -1
    log_quality = queries.scores["log_quality"] if output.log_quality is None else output.log_quality
    order = (log_quality[0] + top_scores).argsort(descending=True, stable=True).cpu().numpy()
    predicted = labels.cpu().numpy()[order]
    expected = memory.classes[order]
    counts = np.bincount(expected[expected >= 0]).tolist()
    return {
        spec.classes[index]: (count, compute_average_precision(expected[predicted == index] == index, count))
        for index, count in enumerate(counts)
        if count
    }


def _score_images(
    state: TrainingState, models: Sequence[tuple[Model, ModelSpec]], data: CheckData
) -> list[ClassCheck]:
    def detect_objects(example: Example) -> list[list[Detection]]:
        inputs = state.inputs.load([View.from_example(example)], torch.float32)
        return [
            decode_observations(model, spec, [Observation.from_inputs(model, inputs)], [example])[0]
            for model, spec in models
        ]

    samples = [example.sample for example in data.examples]
    runs = zip(*map_with_progress(detect_objects, data.examples, "Checking"), strict=True)
    results = []
    for (_, spec), detections in zip(models, runs, strict=True):
        aliases = {alias: name for alias, name in data.aliases.items() if name in spec.classes}
        matches = match_detections(samples, detections, spec.classes, class_aliases=aliases)
        rows = compute_metrics(matches, spec.classes).per_class
        results.append({row.name: (row.objects, row.ap) for row in rows if row.ap is not None})
    return _pair_results(*results)
