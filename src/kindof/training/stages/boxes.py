"""Stages that train the refiner and the box decoder on cached features."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from random import Random

import torch

from kindof.networks import Losses
from kindof.networks.decoders.refiner import Refiner, RefinerWindows
from kindof.system import distributed
from kindof.training.inputs import DiskTensorStore, View
from kindof.training.optimizers import build_cached_plan, count_steps
from kindof.training.state import Stage, TrainingState, map_with_progress


class TrainRefiner(Stage):
    """Train the refiner on windows sampled around the labelled boxes."""

    id = "refiner"

    def run(self, state: TrainingState) -> None:
        if state.trainer.is_finished(self.id):
            return
        recipe = state.recipe
        config = recipe.training
        refiner = state.model.decoder_network.refiner
        assert refiner is not None
        windows = _gather_windows(state, refiner)

        def compute_losses(indices: Sequence[int]) -> Losses:
            columns = (column.to(state.trainer.device) for column in windows.read(indices))
            return refiner.compute_losses(RefinerWindows(*columns))

        step_count = count_steps(
            len(windows), recipe.refiner_epochs, config.refiner_batch, config.min_refiner_steps
        )
        plan = build_cached_plan(refiner, recipe, len(windows), step_count, recipe.learning_rate)
        batch_size = config.refiner_batch - config.refiner_batch % distributed.get_world_size()
        state.trainer.fit_module(self.id, refiner, compute_losses, plan._replace(batch_size=batch_size))


def _gather_windows(state: TrainingState, refiner: Refiner) -> DiskTensorStore:
    views = [view for view in state.views if view.is_labelled]
    views = Random(state.recipe.seed).sample(views, len(views))

    def sample_windows(index: int) -> RefinerWindows | None:
        (targets,) = state.inputs.load_targets([views[index]], state.targets)
        if not targets.known.any():
            return None
        (features,) = state.inputs.load([views[index]], state.trainer.dtype)
        torch.manual_seed(state.recipe.seed + index)
        with state.trainer.autocast():
            windows = refiner.sample_windows(features, targets.boxes[targets.known])
        return RefinerWindows(*(column.cpu() for column in windows))

    store = DiskTensorStore()
    for windows in filter(None, map_with_progress(sample_windows, range(len(views)), "Gathering windows")):
        store.append(windows)
        if len(store) >= state.recipe.training.max_refiner_windows:
            break
    return store


@dataclass
class TrainBoxDecoder(Stage):
    """Train the box decoder on the current targets for `epochs`."""

    id: str
    epochs: float
    use_unlabelled: bool = True

    def run(self, state: TrainingState) -> None:
        recipe = state.recipe
        decoder = state.model.decoder_network.box_decoder
        views, epoch_length = list_training_views(state.views, self.use_unlabelled)

        def compute_losses(indices: Sequence[int]) -> Losses:
            features, targets = state.load_batch([views[index] for index in indices], with_colors=False)
            return decoder.compute_losses(features, targets)

        step_count = count_steps(epoch_length, self.epochs, recipe.batch)
        rate = recipe.learning_rate * (recipe.training.pretrained_lr_multiplier if state.is_pretrained else 1)
        plan = build_cached_plan(decoder, recipe, len(views), step_count, rate)
        state.trainer.fit_module(self.id, decoder, compute_losses, plan)


def list_training_views(views: Sequence[View], use_unlabelled: bool) -> tuple[list[View], int]:
    """Return the views to sample batches from, and how many of them make an epoch."""
    labelled = [view for view in views if view.is_labelled]
    unlabelled = [view for view in views if use_unlabelled and not view.is_labelled]
    # Unlabelled views have no negatives, so labelled views are repeated to fill half of each batch.
    repeated = labelled * max(1, math.ceil(len(unlabelled) / len(labelled))) + unlabelled
    return repeated, min(len(repeated), 2 * len(labelled))
