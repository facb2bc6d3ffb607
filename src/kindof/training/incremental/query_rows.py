"""The table of queries that probes are fitted to: the memory's, and then those of the new images."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from kindof.config.transformer import TransformerConfig
from kindof.heads.probes import convert_to_logit
from kindof.model.feature_memory import DISMISSED, NO_CLASS, FeatureMemory
from kindof.networks import Queries, Targets
from kindof.networks.box_ops import compute_overlaps, find_best_match, is_in_regions
from kindof.training.inputs import Example, View
from kindof.training.state import TrainingState, map_with_progress

_VIEWS_PER_BATCH = 4
_MIN_ROWS_PER_VIEW = 16
_NEAR_PRIORITY = 3  # in logits of quality, for a query that overlaps a labelled object


class QueryRows(NamedTuple):
    """n queries. A label is an index into `TrainingState.labels`, or -1. Fields are [n] unless noted."""

    embeddings: Tensor  # [n, D]
    scores: Tensor  # [n, P]
    labels: Tensor  # of the object that the query is on
    near_labels: Tensor  # of an object that it is on, is part of, or encloses
    object_indices: Tensor  # of the object that it is on, within its image
    is_best: Tensor  # whether it is that object's one correct detection
    image_indices: Tensor  # -1 for a row of the memory
    weights: Tensor  # 1 over the number of views of its image
    unknown_scores: Tensor  # before the probes are fitted; 0 for a row of the memory

    @classmethod
    def from_memory(cls, memory: FeatureMemory, class_count: int) -> Self:
        """Return the rows of `memory`, for a model whose `dismiss` label follows `class_count` classes."""
        classes = torch.from_numpy(memory.classes)
        labels = classes.masked_fill(classes == DISMISSED, class_count)
        embeddings = torch.from_numpy(memory.embeddings).float()
        absent = torch.full_like(labels, -1)
        scores = torch.from_numpy(memory.scores)
        weights = torch.ones(len(labels))
        return cls(embeddings, scores, labels, labels, absent, labels >= 0, absent, weights, 0 * weights)

    @classmethod
    def concatenate(cls, parts: Sequence["QueryRows"]) -> Self:
        return cls(*map(torch.cat, zip(*parts, strict=True)))

    @property
    def is_stored(self) -> Tensor:
        """[n]: whether each row is from the memory."""
        return self.image_indices < 0

    def select_rows(self, index: Tensor) -> Self:
        return type(self)(*(column[index] for column in self))

    def to_memory(self, class_count: int) -> FeatureMemory:
        """Return each object's best query, and the queries that are near no labelled object."""
        rows = self.select_rows(self.is_best | (self.near_labels < 0))
        classes = rows.labels.masked_fill(rows.labels == class_count, DISMISSED)
        classes = classes.masked_fill(~rows.is_best, NO_CLASS)
        return FeatureMemory(rows.embeddings.numpy(), rows.scores.numpy(), classes.numpy())


@torch.no_grad()
def gather_query_rows(state: TrainingState, examples: Sequence[Example], views: Sequence[View]) -> QueryRows:
    """Run the network on `views`, which show `examples`, and return each view's most useful queries."""
    config = state.recipe.transformer
    model = state.model.eval()
    state.inputs.prepare(views)
    image_indices = {example: index for index, example in enumerate(examples)}
    row_count = max(_MIN_ROWS_PER_VIEW, config.probes.max_rows // len(views))

    def label_batch(batch: Sequence[View]) -> QueryRows:
        with state.trainer.autocast():
            features, targets = state.load_batch(batch)
            queries = model.network(features)
        unknown_scores = model.build_outputs(queries, model.head(queries)).unknown
        parts = []
        for index, view in enumerate(batch):
            rows = label_queries(queries, unknown_scores, index, targets[index], row_count, config)
            image_index = image_indices[view.tiles[0].example]
            weights = rows.weights * len(examples) / len(views)
            parts.append(rows._replace(image_indices=rows.image_indices + image_index, weights=weights))
        return QueryRows.concatenate(parts)

    starts = range(0, len(views), _VIEWS_PER_BATCH)
    batches = [views[start : start + _VIEWS_PER_BATCH] for start in starts]
    return QueryRows.concatenate(list(map_with_progress(label_batch, batches, "Gathering queries")))


def label_queries(
    queries: Queries,
    unknown_scores: Tensor,
    index: int,
    targets: Targets,
    row_count: int,
    config: TransformerConfig,
) -> QueryRows:
    """Return the best query of each of `targets`, and `row_count` others, from image `index` of `queries`."""
    boxes = queries.boxes[index].float()
    log_quality = queries.scores["log_quality"][index].float()
    overlaps = compute_overlaps(boxes, targets.boxes)
    iou, object_indices = find_best_match(overlaps.iou * queries.valid[index, :, None])
    object_indices = object_indices.masked_fill(iou <= config.positive_iou, -1)
    losses = config.losses
    fitness = iou**losses.query_iou_power * (losses.query_score_power * log_quality).exp()
    is_member = object_indices == torch.arange(len(targets.boxes), device=boxes.device)[:, None]
    _, best_indices = find_best_match(is_member * fitness)
    is_best = torch.isin(torch.arange(len(boxes), device=boxes.device), best_indices)
    nesting = overlaps.containment.maximum(compute_overlaps(targets.boxes, boxes).containment.T)
    _, near_indices = find_best_match(overlaps.iou * (nesting > config.probes.near_containment))
    classes = F.pad(targets.classes, (0, 1), value=-1)  # index -1 reads the padding

    priority = convert_to_logit(log_quality) + _NEAR_PRIORITY * (iou > losses.near_iou)
    order = priority.masked_fill(is_best, torch.inf).argsort(descending=True, stable=True)
    is_counted = (object_indices >= 0) | (queries.valid[index] & ~is_in_regions(boxes, targets.ignore))
    keep_indices = order[is_counted[order]][: row_count + int(is_best.sum())]
    columns = (
        queries.embeddings[index].float(),
        queries.stack_scores()[index].float(),
        classes[object_indices],
        classes[torch.where(object_indices >= 0, object_indices, near_indices)],
        object_indices,
        is_best,
        torch.zeros_like(object_indices),
        torch.ones_like(iou),
        unknown_scores[index].float(),
    )
    return QueryRows(*(column[keep_indices].cpu() for column in columns))
