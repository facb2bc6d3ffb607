"""The network that composes a backbone, a box decoder and an optional refiner."""

from dataclasses import replace

import torch
from torch import Tensor

from kindof.networks.backbones.dinov2 import Backbone
from kindof.networks.backbones.features import Features
from kindof.networks.base import Network, QuerySelector
from kindof.networks.box_ops import compute_centerness, compute_token_centers
from kindof.networks.decoders.base import BoxDecoder
from kindof.networks.decoders.refiner import Refiner
from kindof.networks.structures import Assignment, Counts, Losses, Proposals, Queries, TargetList


class DecoderNetwork(Network):
    """Maps packed features to queries. It includes the backbone only if that is fine-tuned."""

    def __init__(self, box_decoder: BoxDecoder, refiner: Refiner | None, backbone: Backbone | None) -> None:
        super().__init__()
        self.box_head = box_decoder  # these three attribute names are tensor names in saved models
        self.refiner = refiner
        self.backbone = backbone
        refiner_scores = refiner.score_names if refiner else ()
        self.layout = box_decoder.layout._replace(score_names=box_decoder.layout.score_names + refiner_scores)

    @property
    def box_decoder(self) -> BoxDecoder:
        return self.box_head

    def extract_features(self, inputs: Tensor) -> Features:
        """Return the features of `inputs`, which are uint8 pixels or already packed features."""
        return Features(self.backbone(inputs) if self.backbone and not inputs.is_floating_point() else inputs)

    def forward(self, inputs: Tensor) -> Queries:
        features = self.extract_features(inputs)
        return self.decode_queries(features, self.propose_boxes(features))

    def forward_training(self, inputs: Tensor, targets: TargetList, counts: Counts) -> tuple[Queries, Losses]:
        """Return the queries of `inputs`, and the candidates' box losses. The refiner gets no gradient."""
        features = self.extract_features(inputs)
        candidates = self.box_decoder(features)
        with torch.no_grad():
            proposals = self.refine_proposals(features, self.box_decoder.select_proposals(candidates))
        queries = self.embed_proposals(features, proposals)
        return queries, self.box_decoder.compute_candidate_losses(features, candidates, targets)

    def propose_boxes(self, features: Tensor | Features) -> Proposals:
        """Return the box decoder's top boxes for `features`."""
        return self.box_decoder.select_proposals(self.box_decoder(features))

    def refine_proposals(self, features: Tensor | Features, proposals: Proposals) -> Proposals:
        """Return `proposals` after the refiner, or unchanged if there is none."""
        if self.refiner is None:
            return proposals
        return self.refiner.refine_proposals(Features.from_packed(features), proposals)

    def embed_proposals(self, features: Tensor | Features, proposals: Proposals) -> Queries:
        """Return `proposals` as queries, with the box decoder's embeddings of `features`."""
        return self.box_decoder.embed_proposals(Features.from_packed(features), proposals)

    def decode_queries(self, features: Tensor | Features, proposals: Proposals) -> Queries:
        """Refine and embed `proposals` for prediction. All shapes are static, as CUDA graphs require."""
        features = Features.from_packed(features)
        proposals = self.refine_proposals(features, proposals)
        queries = self.embed_proposals(features, proposals)
        if self.refiner is None:
            return queries
        return replace(queries, completeness=self.refiner.compute_completeness(features, proposals))

    def sample_queries(
        self, inputs: Tensor, targets: TargetList, select: QuerySelector
    ) -> tuple[Queries, Assignment]:
        """Return the queries of `inputs` that `select` chooses, and their matches. Only those are refined."""
        proposals = self.propose_boxes(inputs)
        indices = select(proposals.scores["log_quality"], self.box_decoder.assign_targets(proposals, targets))
        proposals = self.refine_proposals(inputs, proposals.select_queries(indices))
        return self.embed_proposals(inputs, proposals), self.box_decoder.assign_targets(proposals, targets)

    def propose_refined(self, inputs: Tensor) -> Proposals:
        features = self.extract_features(inputs)
        return self.refine_proposals(features, self.propose_boxes(features))

    def score_localization(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Return the boxes of `inputs` and their OLN scores, with the centerness of the proposing token."""
        features = self.extract_features(inputs)
        boxes, scores, valid, token_index = self.refine_proposals(features, self.propose_boxes(features))
        centers = compute_token_centers(features.grid_size, boxes.device)[token_index[0]]
        centerness = compute_centerness(centers, boxes[0])
        return boxes[0], (centerness * scores["iou"][0].sigmoid()).sqrt() * valid[0]

    def extract_feature_maps(self, inputs: Tensor) -> list[Tensor]:
        features = self.extract_features(inputs[None])
        return [level[0].T.unflatten(1, (features.grid_size,) * 2) for level in features.levels]

    def assign_targets(self, queries: Queries, targets: TargetList, log_scores: Tensor) -> Assignment:
        return self.box_decoder.assign_targets(queries, targets)
