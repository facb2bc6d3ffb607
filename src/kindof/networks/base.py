"""The interface of a network. Shapes are as in `structures`."""

from abc import ABC, abstractmethod
from collections.abc import Callable

from torch import Tensor, nn

from kindof.config import BackboneSpec
from kindof.networks.structures import Assignment, Counts, Losses, Proposals, Queries, QueryLayout, TargetList

QuerySelector = Callable[[Tensor, Assignment], Tensor]
"""Maps all queries' log quality [B, Q] and matches to the indices [B, n] of those to keep."""


class Network(nn.Module, ABC):
    """Base class of networks, which map images or features to the `Queries` that a head scores."""

    layout: QueryLayout
    has_static_shapes = False
    """Whether no tensor's shape depends on the input's values, so that one CUDA graph can record it."""

    @abstractmethod
    def forward(self, inputs: Tensor, /) -> Queries:
        """Return the queries for uint8 pixels [B, H, W, 3], or for a frozen backbone's packed features."""

    def forward_training(self, inputs: Tensor, targets: TargetList, counts: Counts) -> tuple[Queries, Losses]:
        """Return the queries to train the head on, and the losses of the proposal stage."""
        return self(inputs), {}

    @abstractmethod
    def assign_targets(self, queries: Queries, targets: TargetList, log_scores: Tensor) -> Assignment:
        """Match `queries` to `targets`. The matching cost may use the head's class `log_scores` [B, Q, C]."""

    def compute_box_losses(
        self, queries: Queries, targets: TargetList, assignment: Assignment, counts: Counts
    ) -> Losses:
        """Return the box losses that depend on `assignment`."""
        return {}

    @abstractmethod
    def extract_feature_maps(self, inputs: Tensor) -> list[Tensor]:
        """Return one unbatched image's feature maps for mining, each [channels, H, W], shallowest first."""

    def sample_queries(
        self, inputs: Tensor, targets: TargetList, select: QuerySelector
    ) -> tuple[Queries, Assignment]:
        """Return the queries of `inputs` that `select` chooses, and their assignment to `targets`.

        It requires `Recipe.has_box_decoder`.
        """
        raise NotImplementedError

    def propose_refined(self, inputs: Tensor) -> Proposals:
        """Return the final boxes and scores of `inputs`, unembedded. Requires `Recipe.has_box_decoder`."""
        raise NotImplementedError

    def score_localization(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Return boxes [Q, 4] and OLN's scores [Q], sqrt(centerness * IoU), for one image's `inputs`."""
        raise NotImplementedError

    def load_pretrained_backbone(self, spec: BackboneSpec) -> None:
        """Load the weights that `spec` identifies, if the constructor built an untrained backbone."""

    def get_lr_multiplier(self, parameter_name: str, backbone_multiplier: float) -> float:
        """Return the learning rate multiplier of `parameter_name`: `backbone_multiplier` in the backbone."""
        return backbone_multiplier if "backbone" in parameter_name.split(".") else 1
