"""The stage that trains a whole model, including its backbone, on augmented images."""

import math
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

import torch
from torch import nn

from kindof.config.training import Phase
from kindof.model.module import Model
from kindof.networks import Counts, Losses
from kindof.training.diagnostics import GradientStreaks
from kindof.training.inputs import Batch, SampleIndex, View
from kindof.training.optimizers import build_finetune_plan
from kindof.training.state import Stage, TrainingState
from kindof.training.trainer import MicroBatch


@dataclass
class Finetune(Stage):
    """Train for one `phase`. `freeze_statistics` fixes the head's batch normalization, as PROB does."""

    id: str
    phase: Phase
    freeze_statistics: bool = False

    def run(self, state: TrainingState) -> None:
        recipe = state.recipe
        assert recipe.schedule
        micro_batch_size = recipe.schedule.per_pass
        model = state.model.train()
        views = [View.from_example(example) for example in state.data.training_examples]
        for module in model.head.modules():
            if self.freeze_statistics and isinstance(module, nn.BatchNorm1d):
                module.eval()
        streaks = None
        if recipe.has_learned_queries and recipe.head_traits.has_sparse_objectness:
            steps_per_epoch = math.ceil(len(views) / recipe.batch)
            streaks = GradientStreaks(state.trainer, self.id, recipe.queries, steps_per_epoch)

        def load_micro_batches(shards: Iterator[list[SampleIndex]]) -> Iterator[list[MicroBatch]]:
            for batch in state.inputs.iterate_batches(views, state.targets, shards, state.trainer.dtype):
                yield _split_batch(model, batch, micro_batch_size)
                if streaks:
                    streaks.record_step()

        with ExitStack() as stack:
            if streaks:
                stack.enter_context(model.head.register_forward_hook(streaks.observe_output))
            plan = build_finetune_plan(model, recipe, len(views), self.phase)
            state.trainer.run_stage(self.id, model, load_micro_batches, plan)
        if streaks:
            streaks.write_summary()


def _split_batch(model: Model, batch: Batch, micro_batch_size: int) -> list[MicroBatch]:
    starts = range(0, len(batch.targets), micro_batch_size)
    known_masks = [targets.known for targets in batch.targets]
    object_masks = [targets.weights > 0 for targets in batch.targets]
    counts = Counts.from_masks(known_masks, object_masks, len(starts))

    def compute_losses(start: int) -> Losses:
        torch.manual_seed(batch.seeds[start])
        rows = slice(start, start + micro_batch_size)
        return model.compute_losses(list(batch.inputs[rows]), batch.targets[rows], counts)

    return [partial(compute_losses, start) for start in starts]
