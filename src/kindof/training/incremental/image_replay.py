"""Exemplar images, selected by PROB's rule, for a model whose backbone is fine-tuned."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import compress
from random import Random

import numpy as np
import torch

from kindof.config import ModelSpec
from kindof.model.module import Model
from kindof.system.progress import log
from kindof.taxonomy import normalize_name
from kindof.training.inputs import Example, View, build_image_targets, exclude_examples
from kindof.training.state import Stage, TrainingState, map_with_progress


class SelectImageExemplars(Stage):
    """Set `state.exemplar_digests` from the new training images and the previous model's exemplars."""

    id = "image exemplars"

    def run(self, state: TrainingState) -> None:
        assert state.recipe.schedule
        max_count = state.recipe.schedule.get_task(state.spec.lessons).memory

        def select_digests() -> dict[str, list[str]]:
            classes = state.data.classes if state.previous else state.spec.classes
            digests = _select_images(state, state.model, state.spec, state.data.training_examples, classes)
            digests = sorted({*digests, *_select_previous_images(state)})
            return {"digests": sorted(Random(0).sample(digests, min(max_count, len(digests))))}

        state.exemplar_digests = state.trainer.get_or_compute(self.id, select_digests)["digests"]


class UseReplayImages(Stage):
    """Make later stages train on the exemplar images, and validate on the old and the new data."""

    id = "replay images"

    def run(self, state: TrainingState) -> None:
        data = state.data
        assert state.replay_data
        by_digest: dict[str, Example] = {}
        for example in data.all_examples + state.replay_data.all_examples:
            existing = by_digest.get(example.digest)
            by_digest[example.digest] = _merge_labels(existing, example) if existing else example
        exemplars = [by_digest[digest] for digest in state.exemplar_digests]
        digests = dict.fromkeys(example.digest for example in data.validation + state.replay_data.validation)
        validation = [by_digest[digest] for digest in digests]
        validation = exclude_examples(validation, exemplars + data.training_examples)
        state.select_inputs(state.image_loader, replace(data, training=[exemplars], validation=validation))
        log.info("Replaying %d images.", len(exemplars))


def _select_images(
    state: TrainingState, model: Model, spec: ModelSpec, examples: Sequence[Example], classes: Collection[str]
) -> list[str]:
    """Return the digests of the `examples` with the highest and lowest scoring objects of `classes`."""
    device = state.trainer.device
    model = model.to(device).eval()

    @torch.no_grad()
    def score_objects(example: Example) -> list[tuple[int, float]]:
        targets = build_image_targets(example, spec.classes).to(device)
        queries = model.network(state.image_loader.load([View.from_example(example)], torch.uint8))
        output = model.head(queries)
        log_scores = output.log_scores[..., : model.head.classes]
        assignment = model.network.assign_targets(queries, [targets], log_scores)
        is_assigned = assignment.target_index[0, :, None] == torch.arange(len(targets.boxes), device=device)
        class_scores = model.build_outputs(queries, output).nodes[0][:, targets.classes]
        best_scores = (class_scores * is_assigned).amax(dim=0)
        return list(zip(targets.classes.tolist(), best_scores.tolist(), strict=True))

    keys = {normalize_name(name) for name in classes}
    examples = [
        example for example in examples if not keys.isdisjoint(map(normalize_name, example.sample.labels))
    ]
    results = map_with_progress(score_objects, examples, "Selecting exemplars")
    by_class = defaultdict(list)
    for example, objects in zip(examples, results, strict=True):
        for class_index, score in objects:
            if normalize_name(spec.classes[class_index]) in keys:
                by_class[class_index].append((score, example.digest))
    count = state.recipe.incremental.exemplars_per_extreme
    rankings = [sorted(objects) for objects in by_class.values()]
    return [digest for ranking in rankings for _, digest in ranking[:count] + ranking[-count:]]


def _select_previous_images(state: TrainingState) -> list[str]:
    """Return the previous exemplars, selecting again for each class that has none in the replay data."""
    previous = state.previous
    if previous is None or state.replay_data is None:
        return state.spec.exemplars
    digests = set(previous.spec.exemplars)
    available = [example for example in state.replay_data.all_examples if example.digest in digests]
    covered_keys = {normalize_name(label) for example in available for label in example.sample.labels}
    missing = [name for name in previous.spec.classes if normalize_name(name) not in covered_keys]
    candidates = state.replay_data.training_examples
    selected = _select_images(state, previous.model, previous.spec, candidates, missing)
    return [example.digest for example in available] + selected


def _merge_labels(first: Example, second: Example) -> Example:
    """Return `first` with the labels of `second`, of the same image, for classes that it does not label."""
    added_keys = second.labelled_keys - first.labelled_keys
    keep_mask = np.array(
        [normalize_name(label) in first.labelled_keys for label in first.sample.labels]
        + [normalize_name(label) in added_keys for label in second.sample.labels],
        dtype=bool,
    )
    columns = {
        name: np.concatenate([getattr(first.sample, name), getattr(second.sample, name)])[keep_mask]
        for name in ("boxes", "crowd", "difficult")
    }
    exhaustive_classes = None
    if first.sample.exhaustive_classes is not None or second.sample.exhaustive_classes is not None:
        exhaustive_classes = _get_exhaustive_classes(first) | _get_exhaustive_classes(second)
    labels = tuple(compress(first.sample.labels + second.sample.labels, keep_mask))
    sample = replace(first.sample, labels=labels, exhaustive_classes=exhaustive_classes, **columns)
    return Example(sample, first.fingerprint, first.labelled_keys | added_keys)


def _get_exhaustive_classes(example: Example) -> frozenset[str]:
    classes = example.sample.exhaustive_classes
    return example.labelled_keys if classes is None else classes
