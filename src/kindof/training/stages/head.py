"""Stages that train the head on the stored queries of the trained box decoder."""

from collections.abc import Sequence
from random import Random

import torch

from kindof.networks import Counts, Losses
from kindof.training.inputs import QueryBank, sample_queries
from kindof.training.optimizers import build_cached_plan, count_steps
from kindof.training.state import Stage, TrainingState, map_with_progress

_VIEWS_PER_BATCH = 8


class GatherQueries(Stage):
    """Fill `state.query_bank` from the labelled views, and at most as many unlabelled ones."""

    id = "queries"

    def run(self, state: TrainingState) -> None:
        recipe = state.recipe
        random = Random(recipe.seed)
        labelled = [view for view in state.views if view.is_labelled]
        unlabelled = [view for view in state.views if not view.is_labelled]
        views = random.sample(labelled, len(labelled))
        views += random.sample(unlabelled, len(unlabelled))[: len(labelled)]
        views = views[: recipe.training.max_query_bank_views]
        network = state.model.network.eval()
        bank = QueryBank(network.layout, len(state.labels), recipe.inputs.bank_queries_per_view)

        def sample_batch(start: int) -> list[torch.Tensor]:
            with state.trainer.autocast():
                features, targets = state.load_batch(views[start : start + _VIEWS_PER_BATCH])
                return sample_queries(network, features, targets, recipe.inputs)

        starts = range(0, len(views), _VIEWS_PER_BATCH)
        for columns in map_with_progress(sample_batch, starts, "Gathering queries"):
            bank.append(*columns)
        bank.balance_classes(recipe.rarity_power)
        state.query_bank = bank


class TrainHead(Stage):
    """Fit the head's input standardization, and train the head on `state.query_bank`."""

    id = "TARO head"

    def run(self, state: TrainingState) -> None:
        if state.trainer.is_finished(self.id):
            return
        recipe = state.recipe
        head = state.model.head
        bank = state.query_bank
        device = state.trainer.device
        assert bank is not None
        sample, _ = bank.read_batch(range(min(len(bank), recipe.training.standardization_views)), device)
        head.fit_standardization(sample.embeddings.flatten(0, 1).float())

        def compute_losses(indices: Sequence[int]) -> Losses:
            queries, targets = bank.read_batch(indices, device)
            return head.losses(head(queries), targets, Counts.from_masks(targets.known, targets.matched))

        step_count = count_steps(len(bank), recipe.head_epoch_count, recipe.batch)
        plan = build_cached_plan(head, recipe, len(bank), step_count, recipe.head_learning_rate)
        state.trainer.fit_module(self.id, head, compute_losses, plan)


class BiasFewShotClasses(Stage):
    """Raise the logits of few-shot classes, whose unseen objects score too low."""

    id = "few-shot bias"

    @torch.no_grad()
    def run(self, state: TrainingState) -> None:
        offsets = state.recipe.incremental.few_shot_logit_bias * state.model.calibrator.few_shot_weights
        state.model.head.add_class_bias(offsets)
