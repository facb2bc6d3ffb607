"""TAPM's and TARO's ablations, as a Markdown table.

    python -m benchmarks.accuracy.ablation TRAIN TEST [--split S] [--images N] [--scored N] [--epochs N]
        [--seed N] [--heads-only] [--backbone ID] [--size N]

Every row trains on the same images of TRAIN, from the same warmed-up box decoder, and is scored on the same
images of TEST, which must label classes that TRAIN does not. To reduce the cost, there are few mosaics, and
the shared warm-up takes three quarters of the box decoder's epochs. The head variants retrain only the head.
"""

import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import cyclopts
import torch

from benchmarks.tables import print_header, print_row
from kindof import Recipe
from kindof.data import DataSource, compute_fingerprint
from kindof.evaluation import Matches, compute_metrics, match_detections
from kindof.evaluation.bootstrap import compare_runs
from kindof.model.module import Model
from kindof.networks.build import resolve_backbone
from kindof.runtime import select_device
from kindof.training.initialization import build_spec
from kindof.training.inputs import Example, FeatureCache, View, read_training_data
from kindof.training.pipeline import build_mining_stages, build_warm_up_stages, run_stages
from kindof.training.stages.calibrate import decode_observations, fit_scores, observe_examples
from kindof.training.stages.head import GatherQueries, TrainHead
from kindof.training.stages.prepare import CacheFeatures
from kindof.training.state import TrainingState
from kindof.training.trainer import Trainer

WARM_UP_FRACTION = 0.75
VALIDATION_IMAGE_COUNT = 40
PROPOSAL_SOURCES: dict[str, dict[str, Any]] = {
    "detector": {"proposals": "detector"},
    "freesolo": {"proposals": "freesolo", "per_image": 5},
    "selective-search": {"proposals": "selective-search", "per_image": 5},
}
_NO_PROTOTYPE_LOSS = {"tapm": {"contrastive_weight": 0}}
TAPM_COMPONENTS: dict[str, dict[str, Any]] = {
    "": {},
    " + autoencoder": {"soft_labels": "error", **_NO_PROTOTYPE_LOSS},
    " + calibration": {"soft_labels": "tail", **_NO_PROTOTYPE_LOSS},
    " + gate": {"soft_labels": "tail", "gate": True},
}
MINING_VARIANTS: dict[str, dict[str, Any]] = {
    "no mining": {"proposals": "none"},
    **{
        source + suffix: source_settings | settings
        for source, source_settings in PROPOSAL_SOURCES.items()
        for suffix, settings in TAPM_COMPONENTS.items()
    },
    "detector + MEPU's weights": {"soft_labels": "knownness"},
    "detector + self-training": {"self_training": True},
}
HEAD_VARIANTS: dict[str, dict[str, Any]] = {
    "detector, softmax objectness": {"taro": {"objectness": "softmax"}},
    "detector, no relabelling": {"taro": {"relabel": False}},
    "detector, alpha fixed at 0": {"taro": {"couple": False}},
    "detector, PROB's head": {"head": "prob"},
    "detector, flat head": {"head": "flat"},
}


def select_examples(examples: Sequence[Example], count: int) -> list[Example]:
    """Return `count` of `examples`, selected by image digest so that the subset is reproducible."""
    return sorted(examples, key=lambda example: example.digest)[:count]


class Ablation:
    """Runs the training pipeline's stages for each variant, with checkpoints in `work_directory`."""

    def __init__(
        self, data: Path, image_count: int, test_examples: list[Example], recipe: Recipe, work_directory: Path
    ) -> None:
        full_data = read_training_data([data], config=recipe.inputs)
        examples = select_examples(full_data.training[0], image_count)
        validation = select_examples(full_data.validation, VALIDATION_IMAGE_COUNT)
        self.data = replace(full_data, training=[examples], validation=validation)
        self.test_examples = [
            replace(item, labelled_keys=examples[0].labelled_keys) for item in test_examples
        ]
        self.spec = build_spec(
            self.data, None, resolve_backbone(recipe.backbone, recipe), recipe.size, recipe
        )
        self.device = select_device()
        self.feature_cache = FeatureCache(self.spec.backbone, recipe.size, self.device, budget_gb=20)
        self.work_directory = work_directory

    def run_variants(self, mining_variants: Sequence[str]) -> Iterator[tuple[str, Matches]]:
        """Yield the name and the test matches of each of `mining_variants`, and of each head variant."""
        epochs = self.spec.recipe.box_epoch_count
        warm_state = self.create_state()
        run_stages(
            [CacheFeatures(), *build_warm_up_stages(warm_state, WARM_UP_FRACTION * epochs)], warm_state
        )
        self.feature_cache.prepare([View.from_example(example) for example in self.test_examples])
        for name in mining_variants:
            state = self.create_state(warm_state, mining=MINING_VARIANTS[name])
            mining_stages = build_mining_stages(state, (1 - WARM_UP_FRACTION) * epochs)
            run_stages([CacheFeatures(), *mining_stages, GatherQueries(), TrainHead()], state)
            yield name, self.match_test_examples(state)
            if name == "detector":
                for head_name, settings in HEAD_VARIANTS.items():
                    head_state = self.create_state(state, **settings)
                    head_state.query_bank = state.query_bank
                    run_stages([CacheFeatures(), TrainHead()], head_state)
                    yield head_name, self.match_test_examples(head_state)

    def create_state(self, initial: TrainingState | None = None, **settings: Any) -> TrainingState:
        """Return the state of a new model with the recipe `settings` and the network weights of `initial`."""
        recipe = self.spec.recipe.changed(**settings)
        spec = self.spec.model_copy(update={"recipe": recipe})
        torch.manual_seed(recipe.seed)
        model = Model.build(spec)
        if initial:
            model.network.load_state_dict(initial.model.network.state_dict())
        trainer = Trainer(model, recipe, self.device, self.work_directory, run_key="", resume=False)
        state = TrainingState(model, spec, self.data, trainer)
        state.feature_cache = self.feature_cache
        return state

    def match_test_examples(self, state: TrainingState) -> Matches:
        spec = fit_scores(state, self.data.validation, observe_examples(state, self.data.validation))
        observations = observe_examples(state, self.test_examples)
        detections = decode_observations(state.model, spec, observations, self.test_examples)
        return match_detections([example.sample for example in self.test_examples], detections, spec.classes)


def main(
    training_data: Path,
    test_data: Path,
    /,
    *,
    split: str = "train",
    images: int = 500,
    scored: int = 200,
    epochs: int = 5,
    seed: int = 0,
    heads_only: bool = False,
    backbone: str = "facebook/dinov2-small",
    size: int = 448,
) -> None:
    samples = DataSource(test_data).read_split(split).samples
    examples = [Example(sample, compute_fingerprint(sample.path), frozenset()) for sample in samples]
    test_examples = select_examples(examples, scored)
    recipe = Recipe(epochs=epochs, head_epochs=5, refiner_epochs=6, seed=seed, mosaics={3: 1, 6: 2})
    recipe = recipe.changed(backbone=backbone, size=size)
    variants = ["no mining", "detector"] if heads_only else list(MINING_VARIANTS)
    print_header("", "mAP", "U-Recall", "gain (95% interval)", "U-Recall@10", "U-AP", "A-OSE per 100")
    baseline = None
    with tempfile.TemporaryDirectory() as directory:
        ablation = Ablation(training_data, images, test_examples, recipe, Path(directory))
        for name, matches in ablation.run_variants(variants):
            gain = ""
            if baseline is None:
                baseline = matches
            else:
                interval = compare_runs(matches, baseline, len(test_examples))["unknown_recall"]
                gain = f"{interval.value:+.1f} ({interval.low:+.1f} to {interval.high:+.1f})"
            metrics = compute_metrics(matches, ablation.spec.classes)
            other_values = (metrics.unknown_recall_at_10, metrics.unknown_ap, metrics.a_ose_per_100)
            other_cells = [f"{value:.1f}" for value in other_values]
            print_row(name, f"{metrics.map:.1f}", f"{metrics.unknown_recall:.1f}", gain, *other_cells)


if __name__ == "__main__":
    cyclopts.run(main)
