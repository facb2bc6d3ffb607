"""The dense box decoder: every token proposes a small, a medium and a large class-agnostic box."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.ops import nms

from kindof.config import Recipe
from kindof.config.decoders import DenseDecoderConfig
from kindof.networks.backbones.features import AFFINITY_CHANNELS, LEVEL_COUNT, Features, get_constant
from kindof.networks.box_ops import compute_overlaps, compute_pooling_weights, compute_token_centers
from kindof.networks.decoders import dense_losses
from kindof.networks.decoders.base import BoxDecoder
from kindof.networks.decoders.dense_losses import SLOT_COUNT, Candidates
from kindof.networks.structures import Losses, Proposals, Queries, QueryLayout, TargetList, split_scores
from kindof.system import distributed

_MAX_LOG_SCALE = 4  # keeps exp() finite


class DenseBoxDecoder(BoxDecoder):
    """A small convolutional decoder. The names of its layers are tensor names in saved models."""

    config: DenseDecoderConfig

    def __init__(self, backbone_width: int, recipe: Recipe) -> None:
        super().__init__()
        self.config = config = recipe.dense
        self.query_count = recipe.queries
        self.routes_mined_boxes = recipe.mining.needs_autoencoder
        self.appearance_dropout = recipe.dropout
        score_names = ("log_quality", "iou", "foreground", "objectness")
        self.layout = QueryLayout(score_names, region_width=3 * backbone_width, image_width=backbone_width)
        width = config.width
        self.appearance = nn.Sequential(nn.Linear(LEVEL_COUNT * backbone_width, width), nn.LayerNorm(width))
        self.shape = nn.Sequential(nn.Linear(AFFINITY_CHANNELS, width), nn.LayerNorm(width))
        blocks = [_Bottleneck(width, config.bottleneck_width, dilation) for dilation in config.dilations]
        self.blocks = nn.Sequential(*blocks, nn.LayerNorm(width))
        slot_bias = [0, 0, 0, 0, 0, config.initial_bias, config.initial_bias]  # box deltas, then the logits
        self.output = nn.Linear(width, SLOT_COUNT * len(slot_bias))
        nn.init.zeros_(self.output.weight)
        self.output.bias.data = torch.tensor(slot_bias * SLOT_COUNT)

    def forward(self, features: Tensor | Features) -> Candidates:
        features = Features.from_packed(features)
        grid_size = features.grid_size
        device = features.packed.device
        x = self.appearance(features.tokens)
        if self.training:
            # Dropping an image's appearance forces the decoder to use affinities. Every process draws for
            # the whole batch, so that the result does not depend on the number of processes.
            random_keys = torch.rand(len(x) * distributed.get_world_size(), 1, 1, device=device)
            x = x * (random_keys[distributed.get_shard_slice()] >= self.appearance_dropout)
        x = x + self.shape(self.config.affinity_gain * features.affinities)
        x = self.blocks(x.unflatten(1, (grid_size, grid_size))).flatten(1, 2)
        with torch.autocast(device.type, enabled=False):  # bfloat16 is too coarse for coordinates
            outputs = self.output(x.float()).unflatten(-1, (SLOT_COUNT, -1))
        anchor_sides = get_constant(self.config.slot_side_lengths, device)[:, None] / grid_size
        center = compute_token_centers(grid_size, device)[:, None] + outputs[..., :2] * anchor_sides / 2
        half_size = (outputs[..., 2:4] / 2).clamp(max=_MAX_LOG_SCALE).exp() * anchor_sides / 2
        boxes = torch.cat([center - half_size, center + half_size], dim=-1)
        return Candidates(boxes.flatten(1, 2), *outputs[..., 4:].flatten(1, 2).unbind(dim=-1))

    def select_proposals(self, candidates: Candidates) -> Proposals:
        terms = [
            self.config.iou_exponent * F.logsigmoid(candidates.iou),
            self.config.foreground_exponent * F.logsigmoid(candidates.foreground),
            self.config.objectness_exponent * F.logsigmoid(candidates.objectness),
        ]
        log_quality = torch.stack(terms).sum(dim=0)
        images = zip(candidates.boxes.clamp(0, 1).unbind(), log_quality.unbind(), strict=True)
        selections = [self._select_boxes(*image) for image in images]
        boxes, valid, indices = map(torch.stack, zip(*selections, strict=True))
        scores = torch.stack([log_quality, *candidates.logits], dim=-1)
        scores = scores.gather(1, indices[..., None].expand(-1, -1, len(self.layout.score_names)))
        return Proposals(boxes, split_scores(self.layout.score_names, scores), valid, indices // SLOT_COUNT)

    def _select_boxes(self, boxes: Tensor, log_quality: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Apply NMS and voting to one image's `boxes`. Return Q boxes, a validity mask and their indices."""
        nms_iou = self.config.nms_iou
        quality, top_indices = log_quality.exp().topk(min(self.config.nms_candidates, int(boxes.shape[0])))
        boxes = boxes[top_indices]
        keep_indices = nms(boxes, quality, nms_iou)
        post_nms_quality = torch.zeros_like(quality).scatter(0, keep_indices, quality[keep_indices])
        query_quality, query_indices = post_nms_quality.topk(min(self.query_count, int(boxes.shape[0])))
        votes = (compute_overlaps(boxes[query_indices], boxes).iou - nms_iou).clamp(min=0) * quality.square()
        with torch.autocast(boxes.device.type, enabled=False):
            voted_boxes = (votes / votes.sum(dim=1, keepdim=True).clamp(min=1e-20)) @ boxes
        return voted_boxes, query_quality > 0, top_indices[query_indices]

    def embed_proposals(self, features: Features, proposals: Proposals) -> Queries:
        """Return `proposals` as queries that pool only `features`, so embeddings survive retraining."""
        last_level = features.levels[-1]
        unit_tokens = features.unit_tokens[-1]
        weights = compute_pooling_weights(proposals.boxes, features.grid_size, self.config.pooling_scale)
        # A box also contains background, so pool again, weighted by similarity to the proposing token.
        images = zip(unit_tokens, proposals.token_index, strict=True)
        proposing_tokens = torch.stack([tokens[indices] for tokens, indices in images])
        similarity = self.config.similarity_gain * proposing_tokens @ unit_tokens.transpose(1, 2)
        focused_weights = weights * similarity.exp()
        focused_weights = focused_weights / focused_weights.sum(dim=-1, keepdim=True).clamp(min=1e-6)
        image_embedding = features.image_embedding.expand(-1, weights.shape[1], -1)
        pooled = [weights @ features.levels[-2], weights @ last_level, focused_weights @ last_level]
        region_embedding = torch.cat(pooled, dim=-1)
        return Queries(proposals.boxes, region_embedding, image_embedding, proposals.scores, proposals.valid)

    def compute_candidate_losses(self, _: Features, candidates: Candidates, targets: TargetList) -> Losses:
        return dense_losses.compute_candidate_losses(
            candidates, targets, self.config, self.routes_mined_boxes
        )

    def compute_distillation_loss(
        self, student: Candidates, teacher: Candidates, targets: TargetList
    ) -> Tensor:
        return dense_losses.compute_distillation_loss(student, teacher, targets, self.config)


class _Bottleneck(nn.Module):
    """A residual bottleneck on [B, H, W, C]. Its kernel is stored as a matrix, which Muon requires."""

    def __init__(self, width: int, inner_width: int, dilation: int) -> None:
        super().__init__()
        self.dilation = dilation
        self.kernel_shape = (inner_width, 3, 3, inner_width)
        self.narrow = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, inner_width), nn.ReLU())
        self.kernel = nn.Parameter(torch.randn(inner_width, 9 * inner_width) / math.sqrt(9 * inner_width))
        self.widen = nn.Sequential(nn.ReLU(), nn.Linear(inner_width, width))

    def forward(self, x: Tensor) -> Tensor:
        kernel = self.kernel.view(self.kernel_shape).permute(0, 3, 1, 2)
        y = self.narrow(x).permute(0, 3, 1, 2)
        y = F.conv2d(y, kernel, padding=self.dilation, dilation=self.dilation)
        return x + self.widen(y.permute(0, 2, 3, 1))
