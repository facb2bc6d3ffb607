"""Queries of the trained box decoder, stored once so that the head trains without running the network."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from kindof.config.inputs import InputsConfig
from kindof.heads import QueryTargets
from kindof.networks import Assignment, Network, Queries, QueryLayout, Targets
from kindof.training.inputs.tensor_store import DiskTensorStore


class QueryBank:
    """`queries_per_view` queries of each view, with their targets."""

    def __init__(self, layout: QueryLayout, class_count: int, queries_per_view: int) -> None:
        self.queries_per_view = queries_per_view
        self._layout = layout
        self._embeddings = DiskTensorStore()  # one row per query
        self._other_columns = DiskTensorStore()  # one row per view
        self._class_weights = torch.ones(class_count)

    def __len__(self) -> int:
        return len(self._other_columns)

    def append(self, embeddings: Tensor, *other_columns: Tensor) -> None:
        """Append one batch of the columns that `sample_queries` returns."""
        self._embeddings.append([embeddings.flatten(0, 1)])
        self._other_columns.append(other_columns)

    def iterate_ranges(self, length: int) -> Iterator[range]:
        return (range(len(self))[start : start + length] for start in range(0, len(self), length))

    def read_embeddings(self, indices: Tensor) -> Tensor:
        """Return embeddings [N, D] for `indices` into the queries of all views."""
        return self._embeddings.read(indices.tolist())[0]

    def balance_classes(self, power: float) -> None:
        """Weight each class by its query count ** -`power`, preserving the total weight."""
        counts = torch.zeros_like(self._class_weights)
        for view_indices in self.iterate_ranges(256):
            _, _, _, *target_columns = self._other_columns.read(view_indices)
            targets = QueryTargets(*target_columns)
            counts += torch.bincount(targets.classes[targets.known], minlength=len(counts))
        weights = counts.clamp(min=1) ** -power
        self._class_weights = weights * counts.sum().clamp(min=1) / (weights * counts).sum().clamp(min=1e-6)

    def read_batch(self, view_indices: Sequence[int], device: torch.device) -> tuple[Queries, QueryTargets]:
        """Return the queries of `view_indices` and their class-weighted targets, on `device`."""
        columns = self._other_columns.read(view_indices)
        boxes, scores, valid, *target_columns = (column.to(device) for column in columns)
        targets = QueryTargets(*target_columns)
        class_weights = torch.where(targets.known, self._class_weights.to(device)[targets.classes], 1)
        starts = [index * self.queries_per_view for index in view_indices]
        (embeddings,) = self._embeddings.read(starts, self.queries_per_view)
        embeddings = embeddings.unflatten(0, (-1, self.queries_per_view)).to(device)
        queries = self._layout.unpack_queries(boxes, embeddings, scores, valid)
        return queries, replace(targets, weights=class_weights * targets.weights)


@torch.no_grad()
def sample_queries(
    network: Network, features: Tensor, targets: Sequence[Targets], config: InputsConfig
) -> list[Tensor]:
    """Sample queries from `features` [B, 1 + T, C]. Returns them and their targets as CPU columns."""
    select = partial(_select_query_indices, targets=targets, config=config)
    queries, assignment = network.sample_queries(features, targets, select)
    query_targets = QueryTargets.from_assignment(targets, assignment)
    columns = queries.embeddings.bfloat16(), queries.boxes, queries.stack_scores(), queries.valid
    return [column.cpu() for column in (*columns, *vars(query_targets).values())]


def _select_query_indices(
    quality: Tensor, assignment: Assignment, targets: Sequence[Targets], config: InputsConfig
) -> Tensor:
    """Return [B, n] indices that interleave known, mined, top-`quality` and random background queries."""
    query_targets = QueryTargets.from_assignment(targets, assignment)
    random_keys = torch.rand(quality.shape, generator=torch.Generator().manual_seed(0)).to(quality.device)

    def compute_ranks(mask: Tensor, keys: Tensor) -> Tensor:  # 1, 2, 3, ... by descending `keys`
        ranks = keys.masked_fill(~mask, -torch.inf).argsort(dim=1, descending=True).argsort(dim=1) + 1
        return torch.where(mask, ranks, torch.inf)

    priorities = [
        compute_ranks(query_targets.known, random_keys) / config.bank_known_ratio,
        compute_ranks(query_targets.mined, quality),
        compute_ranks(assignment.background, quality),
        compute_ranks(assignment.background, random_keys),
    ]
    best_priorities = torch.stack(priorities).amin(dim=0)
    return best_priorities.topk(config.bank_queries_per_view, dim=1, largest=False).indices
