"""Selection of the queries that a model stores in its feature memory."""

import numpy as np
import torch
from torch import Tensor

from kindof.config.training import IncrementalConfig
from kindof.model.feature_memory import NO_CLASS, FeatureMemory
from kindof.model.module import Model
from kindof.networks import Queries, QueryLayout
from kindof.training.inputs import QueryBank
from kindof.training.state import Stage, TrainingState

_VIEWS_PER_BATCH = 64


class SelectFeatureExemplars(Stage):
    """Fill `state.memory` from the query bank."""

    id = "feature exemplars"

    @torch.no_grad()
    def run(self, state: TrainingState) -> None:
        assert state.query_bank is not None
        state.memory = _select_from_bank(state.model, state.query_bank, state.recipe.incremental)


@torch.no_grad()
def merge_memories(state: TrainingState, new: FeatureMemory) -> FeatureMemory:
    """Return the exemplars of the previous model's memory and of `new`."""
    assert state.previous and state.previous.memory
    previous = state.previous.memory
    model = state.model
    config = state.recipe.incremental
    merged = previous._replace(
        embeddings=np.concatenate([previous.embeddings, new.embeddings]),
        scores=np.concatenate([previous.scores, new.scores]),
        classes=np.concatenate([previous.classes, new.classes]),
    )
    objectness = model.head(unpack_memory(merged, model.network.layout, state.trainer.device)).objectness
    classes = torch.from_numpy(merged.classes)
    is_usable = torch.ones(len(classes), dtype=torch.bool)
    rows = _select_rows(classes, is_usable, objectness[0].cpu(), config, config.max_unlabelled_exemplars)
    return merged.select_rows(rows.numpy())


def limit_exemplars(memory: FeatureMemory, log_quality: Tensor, config: IncrementalConfig) -> FeatureMemory:
    """Return the rows of `memory`, which holds the new images' queries, that `learn` may add."""
    classes = torch.from_numpy(memory.classes)
    sampling_weights = (config.exemplar_quality_power * log_quality).exp()
    is_usable = torch.ones(len(classes), dtype=torch.bool)
    max_unlabelled = config.max_new_unlabelled_exemplars
    rows = _select_rows(classes, is_usable, log_quality, config, max_unlabelled, sampling_weights)
    return memory.select_rows(rows.numpy())


def unpack_memory(memory: FeatureMemory, layout: QueryLayout, device: torch.device) -> Queries:
    """Return the n rows of `memory` as queries [1, n] with zero boxes."""
    embeddings = torch.from_numpy(memory.embeddings).to(device)[None]
    scores = torch.from_numpy(memory.scores).to(device)[None]
    boxes = scores.new_zeros(*scores.shape[:2], 4)
    return layout.unpack_queries(boxes, embeddings, scores, scores[..., 0].isfinite())


def _select_from_bank(model: Model, bank: QueryBank, config: IncrementalConfig) -> FeatureMemory:
    batches = []
    for view_indices in bank.iterate_ranges(_VIEWS_PER_BATCH):
        queries, targets = bank.read_batch(view_indices, model.head.mean.device)
        classes = torch.where(targets.known, targets.classes, NO_CLASS)
        # Each view contributes only the highest-quality query of each class.
        log_quality = queries.scores["log_quality"]
        is_same_class = classes[..., None] == classes[:, None]
        has_better_query = (is_same_class & (log_quality[..., None] < log_quality[:, None])).any(dim=-1)
        is_usable = torch.where(targets.known, ~has_better_query, targets.matched | targets.background)
        columns = queries.stack_scores(), log_quality, classes, is_usable, model.head(queries).objectness
        batches.append([column.flatten(0, 1).cpu() for column in columns])
    scores, log_quality, classes, is_usable, objectness = map(torch.cat, zip(*batches, strict=True))
    sampling_weights = (config.exemplar_quality_power * log_quality).exp()
    rows = _select_rows(
        classes, is_usable, objectness, config, config.max_unlabelled_exemplars, sampling_weights
    )
    embeddings = bank.read_embeddings(rows).float()
    return FeatureMemory(embeddings.numpy(), scores[rows].numpy(), classes[rows].numpy())


def _select_rows(
    classes: Tensor,
    is_usable: Tensor,
    objectness: Tensor,
    config: IncrementalConfig,
    max_unlabelled: int,
    sampling_weights: Tensor | None = None,
) -> Tensor:
    """Return the indices of each class's objectness extremes, and of a random sample of the other rows."""
    random_keys = torch.rand(len(classes), generator=torch.Generator().manual_seed(0))
    if sampling_weights is not None:
        random_keys = random_keys.log() / sampling_weights
    count = config.exemplars_per_extreme
    selected = []
    for class_index in classes[is_usable].unique().tolist():
        rows = (is_usable & (classes == class_index)).nonzero()[:, 0]
        if class_index >= 0:
            rows = rows[objectness[rows].argsort()]
            selected += [rows[:count], rows[count:][-count:]]
        else:
            max_rows = max_unlabelled if class_index == NO_CLASS else config.max_dismissed_exemplars
            selected.append(rows[random_keys[rows].argsort()][-max_rows:])
    return torch.cat(selected)
