"""The data types that pass between a network, a head and training.

Shapes: B images, Q queries, P scores, G objects, C classes. Boxes are xyxy, as fractions of the image.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import torch
from torch import Tensor

from kindof.system import distributed

Losses = dict[str, Tensor]  # unweighted scalars
TargetList = Sequence["Targets"]  # one for each image of a batch
FOCAL_ALPHA = 0.25  # Deformable DETR's weight for positives, in both its matching cost and its loss


class Proposals(NamedTuple):
    """A box decoder's top Q boxes for each image, before they have embeddings."""

    boxes: Tensor  # [B, Q, 4]
    scores: Mapping[str, Tensor]  # each [B, Q]
    valid: Tensor  # [B, Q], false for padding
    token_index: Tensor  # [B, Q], the token that proposed each box

    def to_tensors(self) -> tuple[Tensor, ...]:
        """Return the fields as four tensors, with the scores stacked to [B, Q, P]."""
        return self.boxes, torch.stack(list(self.scores.values()), dim=-1), self.valid, self.token_index

    def with_tensors(self, *tensors: Tensor) -> Self:
        """Return proposals with these score names, from `tensors` in the format of `to_tensors`."""
        boxes, stacked_scores, valid, token_index = tensors
        return type(self)(boxes, split_scores(tuple(self.scores), stacked_scores), valid, token_index)

    def select_queries(self, indices: Tensor) -> Self:
        """Return the queries at `indices` [B, n] of each image."""
        image_indices = torch.arange(len(indices), device=indices.device)[:, None]
        return self.with_tensors(*(tensor[image_indices, indices] for tensor in self.to_tensors()))


@dataclass(frozen=True)
class Queries:
    """A network's output, which is all that a head reads."""

    boxes: Tensor  # [B, Q, 4]
    region_embedding: Tensor  # [B, Q, R], of the box's contents
    image_embedding: Tensor  # [B, Q, I], of the whole image; I may be 0
    scores: Mapping[str, Tensor]  # each [B, Q], in the order of `QueryLayout.score_names`
    valid: Tensor  # [B, Q], false for padding
    auxiliary: tuple["Queries", ...] = ()  # earlier layers, which are trained with the same losses
    # [B, Q], higher if the box fits one entire object. Unreliable in mosaics, so no head is trained on it.
    completeness: Tensor | None = None

    @property
    def embeddings(self) -> Tensor:
        """The region and image embeddings, concatenated into a new [B, Q, R + I] tensor."""
        return torch.cat([self.region_embedding, self.image_embedding], dim=-1)

    def stack_scores(self) -> Tensor:
        """Return the scores as one [B, Q, P] tensor."""
        return torch.stack(list(self.scores.values()), dim=-1) if self.scores else self.boxes[..., :0]

    @classmethod
    def concatenate(cls, batches: Sequence["Queries"]) -> Self:
        """Concatenate `batches` into one training batch, without `completeness`."""
        layers = zip(*(batch.auxiliary for batch in batches), strict=True)
        return cls(
            boxes=torch.cat([batch.boxes for batch in batches]),
            region_embedding=torch.cat([batch.region_embedding for batch in batches]),
            image_embedding=torch.cat([batch.image_embedding for batch in batches]),
            scores={name: torch.cat([batch.scores[name] for batch in batches]) for name in batches[0].scores},
            valid=torch.cat([batch.valid for batch in batches]),
            auxiliary=tuple(map(cls.concatenate, layers)),
        )

    def without_embeddings(self) -> Self:
        """Return a small copy, with zero-width embeddings and no auxiliary layers."""
        empty = self.region_embedding[..., :0].clone()
        return replace(self, region_embedding=empty, image_embedding=empty, auxiliary=())

    def to(self, device: torch.device) -> Self:
        """Return a copy whose last layer is on `device`."""
        tensors = {name: value.to(device) for name, value in vars(self).items() if torch.is_tensor(value)}
        scores = {name: score.to(device) for name, score in self.scores.items()}
        return type(self)(**tensors, scores=scores, auxiliary=self.auxiliary)


class QueryLayout(NamedTuple):
    """A network's score names and embedding widths, which define the columns of its stored queries."""

    score_names: tuple[str, ...]
    region_width: int
    image_width: int = 0

    @property
    def embedding_width(self) -> int:
        return self.region_width + self.image_width

    def unpack_queries(self, boxes: Tensor, embeddings: Tensor, scores: Tensor, valid: Tensor) -> Queries:
        """Return queries whose fields are views of `embeddings` [B, Q, R + I] and `scores` [B, Q, P]."""
        region, image = embeddings.split([self.region_width, self.image_width], dim=-1)
        return Queries(boxes, region, image, split_scores(self.score_names, scores), valid)


@dataclass(frozen=True)
class Targets:
    """The training targets of one image."""

    boxes: Tensor  # [G, 4]
    classes: Tensor  # [G], undefined where `known` is false
    known: Tensor  # [G], false for a mined box
    weights: Tensor  # [G]
    ignore: Tensor  # [n, 4], regions that are neither objects nor background, such as crowds
    labelled: Tensor  # [C], the classes that are exhaustively annotated in this image
    # Whether, as in LVIS, unannotated regions are background even if no class is `labelled`.
    federated: Tensor = field(default_factory=lambda: torch.tensor(False))

    @property
    def has_background(self) -> Tensor:
        """Whether the image provides negatives, which an unlabelled image does not."""
        return self.labelled.any() | self.federated

    def select_objects(self, mask: Tensor) -> Self:
        """Return a copy with only the objects where `mask` [G] is true."""
        names = ("boxes", "classes", "known", "weights")
        return replace(self, **{name: getattr(self, name)[mask] for name in names})

    def to(self, device: torch.device) -> Self:
        """Return a copy on `device`."""
        return type(self)(*(tensor.to(device) for tensor in vars(self).values()))


class Counts(NamedTuple):
    """Loss denominators: the batch's counts, averaged over the processes and micro-batches that share it."""

    known: float  # known objects
    occupied: float  # images that contain an object
    images: float

    @classmethod
    def from_masks(cls, known: Iterable[Tensor], objects: Iterable[Tensor], pass_count: int = 1) -> Self:
        """Count this process's `known` and `objects` masks, one per image, for `pass_count` micro-batches."""
        known_count = sum(int(mask.sum()) for mask in known)
        is_occupied = [bool(mask.any()) for mask in objects]
        local_counts = torch.tensor([known_count, sum(is_occupied), len(is_occupied)])
        return cls(*(average_count(local_counts, 1 / distributed.get_world_size()) / pass_count).tolist())


@dataclass(frozen=True)
class Assignment:
    """The matching of queries to objects. Each field is [B, Q]."""

    target_index: Tensor  # an index into the image's `Targets`, or -1
    background: Tensor  # unmatched queries that are negatives; other unmatched queries are ignored
    empty: Tensor  # background that is assumed to contain no unknown object either


def split_scores(names: Sequence[str], stacked_scores: Tensor) -> dict[str, Tensor]:
    """Return the P columns of `stacked_scores` [..., P] as views, keyed by `names`."""
    return dict(zip(names, stacked_scores.unbind(dim=-1), strict=True))


def average_count(count: Tensor, minimum: float) -> Tensor:
    """Return the mean of the loss denominator `count` over all processes, clamped to `minimum`."""
    return distributed.all_reduce_mean(count).float().clamp(min=minimum)


def sum_losses(terms: Sequence[Losses]) -> Losses:
    """Return, for each name in any of `terms`, the sum of the losses with that name."""
    names = dict.fromkeys(name for losses in terms for name in losses)
    return {name: torch.stack([losses[name] for losses in terms if name in losses]).sum() for name in names}


def gather_matched_boxes(targets: TargetList, target_index: Tensor) -> Tensor:
    """Return [n, 4], the target box of each query whose `target_index` [B, Q] is not -1."""
    return torch.cat([image.boxes[row[row >= 0]] for image, row in zip(targets, target_index, strict=True)])
