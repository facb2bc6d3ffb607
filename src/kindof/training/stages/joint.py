"""Joint training of a query decoder and its head. `pretrain` uses the same losses."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from kindof.heads.objectness import compute_sparsemax_loss
from kindof.model.module import Model
from kindof.networks import Losses
from kindof.networks.transformer.losses import (
    compute_candidate_losses,
    compute_class_losses,
    compute_layer_losses,
)
from kindof.networks.transformer.matching import PaddedTargets, QueryMatches, match_queries
from kindof.networks.transformer.network import DecoderOutputs
from kindof.training.optimizers import build_cached_plan, count_steps
from kindof.training.stages.boxes import list_training_views
from kindof.training.state import Stage, TrainingState


@dataclass
class TrainJointly(Stage):
    """Train everything above the backbone on the current targets for `epochs`."""

    id: str
    epochs: float

    def run(self, state: TrainingState) -> None:
        recipe = state.recipe
        model = state.model
        network = model.query_network
        views, epoch_length = list_training_views(state.views, use_unlabelled=True)

        def compute_losses(indices: Sequence[int]) -> Losses:
            features, image_targets = state.load_batch([views[index] for index in indices])
            targets = PaddedTargets.from_targets(image_targets)
            outputs = network.decode_features(features)
            candidate_losses, _ = compute_candidate_losses(outputs.candidates, targets, network.config.losses)
            return candidate_losses | compute_query_losses(model, outputs, targets)[0]

        module = torch.nn.ModuleList([network, model.head])
        step_count = count_steps(epoch_length, self.epochs, recipe.batch)
        multipliers = dict.fromkeys(
            model.head.classifier.parameters(), network.config.classifier_lr_multiplier
        )
        plan = build_cached_plan(
            module,
            recipe,
            len(views),
            step_count,
            recipe.learning_rate,
            use_muon=False,
            lr_multipliers=multipliers,
        )
        state.trainer.fit_module(self.id, module, compute_losses, plan)


def compute_query_losses(
    model: Model, outputs: DecoderOutputs, targets: PaddedTargets
) -> tuple[Losses, QueryMatches]:
    """Run the head on `outputs`, and return its and the decoder layers' losses. All shapes are static."""
    config = model.query_network.config
    head = model.head
    last_layer = outputs.layers[-1]
    head_output = head(outputs.queries)
    log_scores = head_output.log_scores
    log_quality = outputs.queries.scores["log_quality"]
    matches = match_queries(
        outputs.input_boxes, last_layer.boxes, log_quality, log_scores, targets, config.losses
    )
    losses = compute_layer_losses(outputs.input_boxes, outputs.layers, matches, targets, config)
    class_paths = head.ancestor_mask[: head.classes]
    losses |= compute_class_losses(last_layer, log_scores, class_paths, matches, targets, config)
    weights = matches.is_positive * targets.weights.gather(1, matches.target_index)
    negatives = ~targets.is_ignored(outputs.queries.boxes)
    losses["objectness"] = compute_sparsemax_loss(head_output.objectness, weights, negatives) / len(weights)
    return losses, matches
