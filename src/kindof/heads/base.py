"""The interface of a head. A custom head subclasses `Head`.

Shapes: B images, Q queries, P network scores, C classes, and N nodes: the classes, and then their groups.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kindof.config import Recipe
from kindof.heads.probes import LabelProbes
from kindof.networks import Assignment, Counts, Losses, Queries, Targets


class Layout(NamedTuple):
    """The sizes of a head's inputs and outputs."""

    width: int  # of the concatenated embeddings
    priors: int  # P
    classes: int  # C
    parents: Sequence[int]  # each node's parent index, or -1 for a root
    hidden: int = 0  # width of a first layer, which only backbone embeddings need; 0 for none


class HeadOutput(NamedTuple):
    """A head's raw predictions."""

    objectness: Tensor  # [B, Q], higher for an object, on a head-specific scale
    log_scores: Tensor  # [B, Q, N], or [B, Q, C] from a head without groups
    log_unknown: Tensor | None = None  # [B, Q], from a head with an unknown class
    log_quality: Tensor | None = None  # [B, Q], replaces the network's, from a head with probes


class Ranking(NamedTuple):
    """A head's final scores for each query, from 0 to 1."""

    nodes: Tensor  # shaped like `HeadOutput.log_scores`
    known: Tensor  # [B, Q], the score of the box as its best class
    unknown: Tensor  # [B, Q], the score of the box as an unknown object


@dataclass(frozen=True)
class QueryTargets:
    """The training targets of each query. Fields are [B, Q] unless noted."""

    matched: Tensor  # assigned to a known or a mined object
    known: Tensor
    classes: Tensor
    weights: Tensor
    background: Tensor
    empty: Tensor
    labelled: Tensor  # [B, C]
    federated: Tensor = field(default_factory=lambda: torch.tensor(False))  # [B, 1]

    @property
    def mined(self) -> Tensor:
        return self.matched & ~self.known

    @classmethod
    def from_assignment(cls, targets: Sequence[Targets], assignment: Assignment) -> Self:
        """Return each query's training targets: the entries of `targets` that `assignment` matches it to."""

        def gather_field(name: str, unmatched_value: int) -> Tensor:
            padded = (F.pad(getattr(image, name), (0, 1), value=unmatched_value) for image in targets)
            images = zip(padded, assignment.target_index, strict=True)
            return torch.stack([values[indices] for values, indices in images])  # index -1 reads the padding

        has_background = torch.stack([image.has_background for image in targets])[:, None]
        return cls(
            matched=assignment.target_index >= 0,
            known=gather_field("known", 0),
            classes=gather_field("classes", 0),
            weights=gather_field("weights", 1),
            background=assignment.background & has_background,
            empty=assignment.empty & has_background,
            labelled=torch.stack([image.labelled for image in targets]),
            federated=torch.stack([image.federated for image in targets])[:, None],
        )


class Head(nn.Module, ABC):
    """Base class of heads. Per-class and per-node parameters go in `classifier`, which `learn` grows."""

    classifier: nn.Module
    mean: Tensor
    deviation: Tensor
    ancestor_mask: Tensor  # [N, N], true for each node and its ancestors
    temperature: float = 1  # the objectness logit is divided by this
    last_layer_losses: tuple[str, ...] = ()  # the losses that a decoder's auxiliary layers do not have

    def __init__(self, layout: Layout, recipe: Recipe) -> None:
        super().__init__()
        self.options = recipe.head_options
        self.classes = layout.classes
        self.width = layout.hidden or layout.width
        self.register_buffer("mean", torch.zeros(layout.width))
        self.register_buffer("deviation", torch.ones(layout.width))
        self.trunk = nn.Sequential()
        if layout.hidden:
            self.trunk.extend([nn.Linear(layout.width, self.width), nn.LayerNorm(self.width), nn.GELU()])
        self.register_buffer("ancestor_mask", _build_ancestor_mask(layout.parents), persistent=False)
        self.probes: LabelProbes | None = None

    def fit_standardization(self, embeddings: Tensor) -> None:
        """Set the input's mean and standard deviation from a sample of `embeddings` [n, D]."""
        self.mean.copy_(embeddings.mean(dim=0))
        self.deviation.copy_(embeddings.std(dim=0, correction=0) + self.options.deviation_offset)

    def forward(self, queries: Queries) -> HeadOutput:
        features = (queries.embeddings - self.mean) / self.deviation
        hidden = self.trunk(features).float()
        with torch.autocast(hidden.device.type, enabled=False):
            output = self.classify(hidden, queries.stack_scores())
            if self.probes is None:
                return output
            log_scores, log_quality = self.probes(features.float(), queries.scores, output.log_scores)
            return output._replace(log_scores=log_scores, log_quality=log_quality)

    @abstractmethod
    def classify(self, hidden: Tensor, prior: Tensor) -> HeadOutput:
        """Score `hidden` [B, Q, `width`] and the network's stacked scores `prior` [B, Q, P], in float32."""

    @abstractmethod
    def losses(self, output: HeadOutput, targets: QueryTargets, counts: Counts) -> Losses:
        """Return the named losses of `output` against `targets`, each divided by a field of `counts`."""

    @abstractmethod
    def rank(self, output: HeadOutput) -> Ranking:
        """Convert `output` to final scores. Not called if the model uses the calibrator."""

    def add_class_bias(self, offsets: Tensor) -> None:
        """Add `offsets` [C] to the class logits, if the head supports it."""

    def add_group_scores(self, nodes: Tensor) -> Tensor:
        """Extend `nodes` from [B, Q, C] to [B, Q, N] if needed. A group gets the maximum of its classes."""
        node_count = len(self.ancestor_mask)
        if nodes.shape[-1] == node_count:
            return nodes
        class_index, node_index = self.ancestor_mask[: self.classes].nonzero().T
        node_index = node_index.expand(*nodes.shape[:2], -1)
        scores = nodes.new_zeros(*nodes.shape[:2], node_count)
        return scores.scatter_reduce(2, node_index, nodes[..., class_index], "amax")

    def compute_open_set_loss(self, output: HeadOutput, targets: QueryTargets) -> Tensor:
        """Return TAPM's squared hinge loss on the top class score of mined queries, as a weighted sum."""
        is_mined = targets.mined
        is_labelled = targets.labelled[is_mined.nonzero()[:, 0]]
        top_score = (output.log_scores[is_mined][:, : self.classes].exp() * is_labelled).amax(dim=1)
        excess = (top_score - self.options.open_set_margin).clamp(min=0)
        return (targets.weights[is_mined] * excess.square()).sum()


def _build_ancestor_mask(parents: Sequence[int]) -> Tensor:
    mask = torch.zeros(len(parents), len(parents), dtype=torch.bool)
    for node in range(len(parents)):
        ancestor = node
        while ancestor >= 0:
            mask[node, ancestor] = True
            ancestor = parents[ancestor]
    return mask
