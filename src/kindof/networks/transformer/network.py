"""The transformer network. All of its shapes are static. They are named as in `dense_head`."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kindof.config import BackboneSpec, Recipe
from kindof.networks.backbones.features import LEVEL_COUNT
from kindof.networks.base import Network, QuerySelector
from kindof.networks.box_ops import compute_pooling_weights, gather_rows
from kindof.networks.decoders.base import assign_by_overlap
from kindof.networks.sizes import compute_grid_size
from kindof.networks.structures import Assignment, Proposals, Queries, QueryLayout, Targets
from kindof.networks.transformer.dense_head import Candidates, DenseHead, select_candidates
from kindof.networks.transformer.query_layer import LayerOutput, QueryLayer


class DecoderOutputs(NamedTuple):
    """The outputs of every stage of the network, which its losses need."""

    candidates: Candidates
    input_boxes: Tensor  # [B, Q, 4], of the first layer
    layers: list[LayerOutput]
    queries: Queries


class TransformerNetwork(Network):
    """Maps a `TunedVit`'s features to queries, whose embedding is the decoder's state and pooled tokens."""

    has_static_shapes = True

    def __init__(self, backbone: BackboneSpec, recipe: Recipe) -> None:
        super().__init__()
        self.config = recipe.transformer
        self.query_count = recipe.queries
        self.backbone_width = backbone.width
        width = self.config.width
        self.layout = QueryLayout(("log_quality", "iou", "proposal"), width + backbone.width)
        self.dense = DenseHead(LEVEL_COUNT * backbone.width, width)
        self.query = nn.Sequential(nn.Linear(width + backbone.width, width), nn.LayerNorm(width))
        self.layers = nn.ModuleList(QueryLayer(width) for _ in range(self.config.layer_count))

    def forward(self, inputs: Tensor) -> Queries:
        return self.decode_features(inputs).queries

    def decode_features(self, features: Tensor) -> DecoderOutputs:
        """Run the dense head and every decoder layer on `features` [B, T, C]."""
        tokens = self.slice_tokens(features, LEVEL_COUNT - 1).contiguous()
        candidates = self.dense(features)
        x, input_boxes, input_logits = self.initialize_queries(candidates, tokens)
        boxes = input_boxes
        logits = input_logits
        layers = []
        for layer in self.layers:
            x, output = layer(x, boxes, logits, candidates.values)
            layers.append(output)
            boxes = output.boxes.detach().clamp(0, 1)
            logits = output.objectness.detach()
        embeddings = torch.cat([output.state, self._pool_tokens(tokens, boxes)], dim=-1)
        scores = {"log_quality": F.logsigmoid(output.objectness), "iou": output.iou, "proposal": input_logits}
        queries = Queries(boxes, embeddings, embeddings[..., :0], scores, torch.ones_like(logits).bool())
        return DecoderOutputs(candidates, input_boxes, layers, queries)

    def initialize_queries(self, candidates: Candidates, tokens: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the first layer's state [B, Q, W], boxes [B, Q, 4] and objectness logits [B, Q]."""
        logits = candidates.logits.detach()
        index, boxes = select_candidates(candidates.boxes.detach(), logits, self.query_count, self.config)
        state = self.query(torch.cat([candidates.gather_values(index), self._pool_tokens(tokens, boxes)], -1))
        return state, boxes, logits.gather(1, index)

    def slice_tokens(self, features: Tensor, level: int) -> Tensor:
        """Return the backbone's tokens [B, T, D] at `level`, where 0 is the shallowest."""
        return features.narrow(2, level * self.backbone_width, self.backbone_width)

    def _pool_tokens(self, tokens: Tensor, boxes: Tensor) -> Tensor:
        weights = compute_pooling_weights(
            boxes, compute_grid_size(tokens.shape[1]), self.config.pooling_scale
        )
        return F.layer_norm(weights @ tokens, (self.backbone_width,))

    def assign_targets(
        self, queries: Queries, targets: Sequence[Targets], class_log_scores: Tensor
    ) -> Assignment:
        return assign_by_overlap(queries, targets, self.config)

    def extract_feature_maps(self, inputs: Tensor) -> list[Tensor]:
        grid_size = math.isqrt(len(inputs))
        levels = (self.slice_tokens(inputs[None], level)[0] for level in range(LEVEL_COUNT))
        return [tokens.T.unflatten(1, (grid_size, grid_size)) for tokens in levels]

    def sample_queries(
        self, inputs: Tensor, targets: Sequence[Targets], select: QuerySelector
    ) -> tuple[Queries, Assignment]:
        queries = self(inputs)
        indices = select(queries.scores["log_quality"], assign_by_overlap(queries, targets, self.config))
        columns = queries.boxes, queries.embeddings, queries.stack_scores()
        boxes, embeddings, scores = (gather_rows(column, indices) for column in columns)
        queries = self.layout.unpack_queries(boxes, embeddings, scores, queries.valid.gather(1, indices))
        return queries, assign_by_overlap(queries, targets, self.config)

    def propose_refined(self, inputs: Tensor) -> Proposals:
        """The score `objectness` is the logit of the quality."""
        outputs = self.decode_features(inputs)
        queries = outputs.queries
        scores = {**queries.scores, "objectness": outputs.layers[-1].objectness}
        return Proposals(queries.boxes, scores, queries.valid, queries.valid.long())

    def score_localization(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """The quality replaces OLN's score, since queries have no centerness."""
        queries = self(inputs)
        return queries.boxes[0], queries.scores["log_quality"][0].exp()
