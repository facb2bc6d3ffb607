"""Faster R-CNN with a feature pyramid, per-box loss weights and class-agnostic regression."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.models.detection._utils import BalancedPositiveNegativeSampler, BoxCoder, Matcher
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.faster_rcnn import TwoMLPHead
from torchvision.models.detection.image_list import ImageList
from torchvision.ops import FeaturePyramidNetwork, MultiScaleRoIAlign, batched_nms
from torchvision.ops.feature_pyramid_network import LastLevelMaxPool
from transformers import AutoBackbone

from kindof.config import BackboneSpec, Recipe
from kindof.config.sections import RcnnConfig
from kindof.networks import Assignment, Counts, Losses, Network, Queries, QueryLayout, Targets
from kindof.networks.backbones.features import normalize_pixels
from kindof.networks.backbones.resnet import build_resnet_config, freeze_early_layers, load_resnet_weights
from kindof.networks.box_ops import compute_centerness, compute_overlaps, find_best_match, is_in_regions
from kindof.networks.structures import TargetList, gather_matched_boxes, split_scores, sum_losses

# The standard definition of Faster R-CNN with a feature pyramid.
_ANCHOR_SIDES = (32, 64, 128, 256, 512)
_ASPECT_RATIOS = (0.5, 1.0, 2.0)
_POOLED_LEVELS = ["p2", "p3", "p4", "p5"]
_POOLED_SIZE = 7
_ANCHOR_CODER = BoxCoder((1, 1, 1, 1))
_REGION_CODER = BoxCoder((10, 10, 5, 5))
_Pyramid = dict[str, Tensor]


class _RpnOutput(NamedTuple):
    """The region proposal network's output for one image, as a tensor per level of A anchors."""

    anchors: Sequence[Tensor]  # [A, 4], in pixels
    predictions: Sequence[Tensor]  # [A, 6]: four box deltas, objectness and centerness


class FasterRcnnNetwork(Network):
    """Faster R-CNN as a `Network`, with OLN's logits as scores. Layer names are saved tensor names."""

    def __init__(self, backbone: BackboneSpec, recipe: Recipe) -> None:
        super().__init__()
        self.config = config = recipe.rcnn
        self.query_count = recipe.queries
        self.layout = QueryLayout(score_names=("iou", "centerness"), region_width=config.width)
        self.backbone = AutoBackbone.from_config(build_resnet_config(backbone, [1, 2, 3, 4]))
        freeze_early_layers(self.backbone)
        channels = config.pyramid_width
        self.pyramid = FeaturePyramidNetwork(self.backbone.channels, channels, LastLevelMaxPool())
        sizes = [(side,) for side in _ANCHOR_SIDES]
        self.anchors = AnchorGenerator(sizes, [_ASPECT_RATIOS] * len(sizes))
        self.window = nn.Conv2d(channels, channels, 3, padding=1)
        self.proposer = nn.Conv2d(channels, 5 * len(_ASPECT_RATIOS), 1)
        self.centerness = nn.Conv2d(channels, len(_ASPECT_RATIOS), 1)
        self.pool = MultiScaleRoIAlign(_POOLED_LEVELS, _POOLED_SIZE, sampling_ratio=2)
        self.embed = TwoMLPHead(channels * _POOLED_SIZE**2, config.width)
        self.deltas = nn.Linear(config.width, 4)
        self.iou = nn.Linear(config.width, 1)
        for layer in (self.window, self.proposer, self.centerness, self.deltas, self.iou):
            nn.init.normal_(layer.weight, std=0.001 if layer is self.deltas else 0.01)
            nn.init.zeros_(layer.get_parameter("bias"))

    def load_pretrained_backbone(self, spec: BackboneSpec) -> None:
        load_resnet_weights(self.backbone, spec)

    def forward(self, pixels: Tensor) -> Queries:
        levels = self._compute_pyramid(pixels)
        scale = _get_pixel_scale(pixels)
        regions = [self._select_regions(output, scale) for output in self._run_rpn(pixels, levels)]
        queries = self._embed_regions(pixels, levels, regions, self.query_count)
        return replace(queries, boxes=self._regress_boxes(queries).clamp(0, 1))

    def forward_training(self, pixels: Tensor, targets: TargetList, counts: Counts) -> tuple[Queries, Losses]:
        """Return queries sampled from the proposals for `pixels` and from `targets`, and the RPN losses."""
        config = self.config
        levels = self._compute_pyramid(pixels)
        scale = _get_pixel_scale(pixels)
        sampled_regions = []
        image_losses = []
        for output, image in zip(self._run_rpn(pixels, levels), targets, strict=True):
            anchors = torch.cat(list(output.anchors)) / scale
            predictions = torch.cat(list(output.predictions))
            image_losses.append(compute_anchor_losses(anchors, predictions, image, config))
            regions = torch.cat([self._select_regions(output, scale), F.pad(image.boxes, (0, 1))])
            target_index, background = self._match_regions(regions[:, :4], image)
            is_positive = target_index >= 0
            mask = _sample_mask(is_positive, background, config.regions, config.positive_region_fraction)
            sampled_regions.append(regions[mask])
        losses = {name: loss / counts.images for name, loss in sum_losses(image_losses).items()}
        return self._embed_regions(pixels, levels, sampled_regions, config.regions), losses

    def assign_targets(self, queries: Queries, targets: TargetList, log_scores: Tensor) -> Assignment:
        matches = map(self._match_regions, queries.boxes, targets)
        target_index, background = map(torch.stack, zip(*matches, strict=True))
        target_index = target_index.masked_fill(~queries.valid, -1)
        return Assignment(target_index, background & queries.valid, empty=torch.zeros_like(background))

    def compute_box_losses(
        self, queries: Queries, targets: TargetList, assignment: Assignment, counts: Counts
    ) -> Losses:
        """Return the box losses of `queries` under `assignment`, ignoring the weights of mined boxes."""
        is_matched = assignment.target_index >= 0
        target_boxes = gather_matched_boxes(targets, assignment.target_index)
        target_deltas = _REGION_CODER.encode_single(target_boxes, queries.boxes[is_matched])
        errors = (self._predict_deltas(queries)[is_matched] - target_deltas).abs().sum(dim=1)
        iou_weights = (_compute_best_iou(queries.boxes, targets) > self.config.oln_iou).float()
        iou_weights = iou_weights / iou_weights.sum(dim=1, keepdim=True).clamp(min=1)
        target_iou = _compute_best_iou(self._regress_boxes(queries).detach(), targets)
        iou_logits = queries.scores["iou"]
        iou_loss = F.binary_cross_entropy_with_logits(iou_logits, target_iou, iou_weights, reduction="sum")
        image_weights = 1 / queries.valid.sum(dim=1, keepdim=True).clamp(min=1)
        delta_loss = (errors * image_weights.expand_as(is_matched)[is_matched]).sum()
        return {"deltas": delta_loss / counts.images, "iou": iou_loss / counts.images}

    def score_localization(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        queries = self(pixels)
        return queries.boxes[0], queries.stack_scores()[0].sigmoid().prod(dim=1).sqrt() * queries.valid[0]

    def extract_feature_maps(self, pixels: Tensor) -> list[Tensor]:
        """Return the pyramid's 1 x 1 projections for `pixels`, which roughly preserve cosine similarity."""
        stages = self.backbone(normalize_pixels(pixels[None])).feature_maps
        return [project(stage)[0] for project, stage in zip(self.pyramid.inner_blocks, stages, strict=True)]

    def _compute_pyramid(self, pixels: Tensor) -> _Pyramid:
        stages = self.backbone(normalize_pixels(pixels)).feature_maps
        return self.pyramid(dict(zip(_POOLED_LEVELS, stages, strict=True)))

    def _run_rpn(self, pixels: Tensor, levels: _Pyramid) -> list[_RpnOutput]:
        predictions = []
        for level in levels.values():
            hidden = self.window(level).relu()
            columns = [
                output.permute(0, 2, 3, 1).unflatten(3, (len(_ASPECT_RATIOS), -1)).flatten(1, 3)
                for output in (self.proposer(hidden), self.centerness(hidden.detach()))
            ]
            predictions.append(torch.cat(columns, dim=-1).float())
        first_image = ImageList(pixels[:1].permute(0, 3, 1, 2), [pixels.shape[1:3]])
        (anchors,) = self.anchors(first_image, [level[:, :0].float() for level in levels.values()])
        anchors = anchors.split([level.shape[1] for level in predictions])
        return [_RpnOutput(anchors, image) for image in zip(*predictions, strict=True)]

    @torch.no_grad()
    def _select_regions(self, output: _RpnOutput, scale: Tensor) -> Tensor:
        """Return [n, 5], one image's boxes after NMS and their centerness logits."""
        max_per_level = 2 * self.query_count if self.training else self.query_count
        rows = []
        for level, (anchors, predictions) in enumerate(zip(*output, strict=True)):
            top = predictions[:, 4].topk(min(max_per_level, len(anchors))).indices
            boxes = (_ANCHOR_CODER.decode_single(predictions[top, :4], anchors[top]) / scale).clamp(0, 1)
            rows.append(F.pad(torch.cat([boxes, predictions[top, 4:]], dim=1), (0, 1), value=level))
        table = torch.cat(rows)
        table = table[((table[:, 2:4] - table[:, :2]) * scale[:2] >= 1).all(dim=1)]  # at least one pixel
        boxes, objectness, centerness, levels = table.split([4, 1, 1, 1], dim=1)
        keep_indices = batched_nms(boxes, objectness[:, 0], levels[:, 0], self.config.proposal_nms_iou)
        return torch.cat([boxes, centerness], dim=1)[keep_indices[: self.query_count]]

    def _embed_regions(self, pixels: Tensor, levels: _Pyramid, regions: list[Tensor], count: int) -> Queries:
        """Pad each image's `regions` [n, 5] to `count`, and pool their features."""
        table = torch.stack([F.pad(rows, (0, 0, 0, count - len(rows))) for rows in regions])
        boxes = table[..., :4]
        maps = {name: levels[name].float() for name in _POOLED_LEVELS}
        pooled = self.pool(maps, list(boxes * _get_pixel_scale(pixels)), [pixels.shape[1:3]] * len(regions))
        embeddings = self.embed(pooled).unflatten(0, (-1, count))
        logits = torch.cat([self.iou(embeddings.detach()).float(), table[..., 4:]], dim=-1)
        scores = split_scores(self.layout.score_names, logits)
        return Queries(boxes, embeddings, embeddings[..., :0], scores, valid=boxes[..., 2] > boxes[..., 0])

    def _predict_deltas(self, queries: Queries) -> Tensor:
        with torch.autocast(queries.boxes.device.type, enabled=False):
            return self.deltas(queries.region_embedding.float())

    def _regress_boxes(self, queries: Queries) -> Tensor:
        deltas = self._predict_deltas(queries).flatten(0, 1)
        return _REGION_CODER.decode_single(deltas, queries.boxes.flatten(0, 1)).view_as(queries.boxes)

    def _match_regions(self, boxes: Tensor, targets: Targets) -> tuple[Tensor, Tensor]:
        """Return the index in `targets` of each of `boxes`, or -1, and a background mask."""
        iou, target_index = find_best_match(compute_overlaps(boxes, targets.boxes).iou)
        is_positive = iou >= self.config.positive_region_iou
        is_background = ~is_positive & ~is_in_regions(boxes, targets.ignore)
        return torch.where(is_positive, target_index, -1), is_background


def _get_pixel_scale(pixels: Tensor) -> Tensor:
    """Return the factors that convert an xyxy box from fractions to coordinates in `pixels`."""
    return torch.tensor([pixels.shape[2], pixels.shape[1]] * 2, dtype=torch.float32, device=pixels.device)


def _compute_best_iou(boxes: Tensor, targets: TargetList) -> Tensor:
    """Return [B, Q], the highest IoU of each of `boxes` with a target of its image."""
    ious = (compute_overlaps(rows, image.boxes).iou for rows, image in zip(boxes, targets, strict=True))
    return torch.stack([find_best_match(iou)[0] for iou in ious])


def _sample_mask(is_positive: Tensor, is_background: Tensor, count: int, positive_fraction: float) -> Tensor:
    labels = torch.where(is_positive, 1, is_background.long() - 1)
    (positives,), (negatives,) = BalancedPositiveNegativeSampler(count, positive_fraction)([labels])
    return (positives | negatives).bool()


def compute_anchor_losses(anchors: Tensor, outputs: Tensor, targets: Targets, config: RcnnConfig) -> Losses:
    """Return one image's RPN losses, for `anchors` [A, 4] in fractions and `outputs` [A, 6]."""
    iou = compute_overlaps(targets.boxes, anchors).iou
    best_iou, nearest_index = find_best_match(iou.T)
    matches = torch.full_like(nearest_index, Matcher.BELOW_LOW_THRESHOLD)
    if len(iou):
        thresholds = (config.positive_anchor_iou, config.background_anchor_iou)
        matches = Matcher(*thresholds, allow_low_quality_matches=True)(iou)
    is_background = (matches == Matcher.BELOW_LOW_THRESHOLD) & ~is_in_regions(anchors, targets.ignore)
    is_background &= targets.has_background
    is_positive = (matches >= 0) & (best_iou > 0)
    is_sampled = _sample_mask(is_positive, is_background, config.anchors, config.positive_anchor_fraction)
    # TAPM's routing: an anchor on a mined box of weight s is an object by s, and background by 1 - s.
    object_labels = F.pad(torch.where(targets.known, 1, targets.weights), (0, 1))
    object_weights = F.pad(torch.where(targets.known, targets.weights, 1), (0, 1))
    labels = (is_positive * object_labels[nearest_index])[is_sampled]
    weights = torch.where(is_positive, object_weights[nearest_index], 1)[is_sampled]
    class_loss = F.binary_cross_entropy_with_logits(outputs[is_sampled, 4], labels, weights, reduction="sum")
    is_regressed = is_sampled & is_positive
    deltas = _ANCHOR_CODER.encode_single(targets.boxes[nearest_index[is_regressed]], anchors[is_regressed])
    delta_loss = F.l1_loss(outputs[is_regressed, :4], deltas, reduction="sum")
    is_near = best_iou > config.oln_iou
    centers = (anchors[is_near, :2] + anchors[is_near, 2:]) / 2
    centerness = compute_centerness(centers, targets.boxes[nearest_index[is_near]])
    centerness_loss = F.binary_cross_entropy_with_logits(outputs[is_near, 5], centerness, reduction="sum")
    return {
        "anchor_objectness": class_loss / config.anchors,
        "anchor_deltas": delta_loss / config.anchors,
        "centerness": centerness_loss / is_near.sum().clamp(min=1),
    }
