"""Deformable DETR from `transformers`, as a network for any head."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.ops import MLP, box_convert, generalized_box_iou, generalized_box_iou_loss
from transformers import DeformableDetrConfig, DeformableDetrModel

from kindof.config import BackboneSpec, Recipe
from kindof.networks import Assignment, Counts, Losses, Network, Queries, QueryLayout
from kindof.networks.backbones.features import normalize_pixels
from kindof.networks.backbones.resnet import build_resnet_config, freeze_early_layers, load_resnet_weights
from kindof.networks.box_ops import is_in_regions, match_hungarian
from kindof.networks.structures import FOCAL_ALPHA, TargetList, gather_matched_boxes

_INITIAL_SIZE_LOGIT = -2.0  # as in the reference implementation


class DeformableDetrNetwork(Network):
    """Deformable DETR as a `Network`. Each decoder layer outputs one set of queries, with no scores."""

    def __init__(self, backbone: BackboneSpec, recipe: Recipe) -> None:
        super().__init__()
        self.config = config = recipe.detr
        self.layout = QueryLayout(score_names=(), region_width=config.width)
        detr_config = DeformableDetrConfig(
            backbone_config=build_resnet_config(backbone, [2, 3, 4]),
            num_queries=recipe.queries,
            d_model=config.width,
            encoder_layers=config.encoder_layers,
            decoder_layers=config.decoder_layers,
            encoder_ffn_dim=config.feed_forward,
            decoder_ffn_dim=config.feed_forward,
            dropout=recipe.dropout,
            attention_dropout=recipe.dropout,
            activation_dropout=recipe.dropout,
        )
        self.detr = DeformableDetrModel(detr_config)
        freeze_early_layers(self.detr.backbone.model)
        self.box = MLP(config.width, [config.width, config.width, 4])
        self._initialize_weights()

    @torch.no_grad()
    def _initialize_weights(self) -> None:
        """Use the authors' initialization. That of `transformers` puts every query at the image center."""
        skipped_modules = {"backbone", "sampling_offsets", "attention_weights", "level_embed"}
        for name, parameter in self.detr.named_parameters():
            if parameter.ndim > 1 and skipped_modules.isdisjoint(name.split(".")):
                nn.init.xavier_uniform_(parameter)
        nn.init.normal_(self.detr.query_position_embeddings.weight)
        for parameter in list(self.box.parameters())[-2:]:
            parameter.zero_()

    def load_pretrained_backbone(self, spec: BackboneSpec) -> None:
        load_resnet_weights(self.detr.backbone.model, spec)

    def forward(self, pixels: Tensor) -> Queries:
        output = self.detr(normalize_pixels(pixels))
        layers = []
        with torch.autocast(pixels.device.type, enabled=False):  # bfloat16 is too coarse for coordinates
            positions = self.detr.query_position_embeddings.weight[:, : self.config.width]
            reference = F.pad(self.detr.reference_points(positions), (0, 2), value=_INITIAL_SIZE_LOGIT)
            for state in output.intermediate_hidden_states.float().unbind(dim=1):
                boxes = box_convert((self.box(state) + reference).sigmoid(), "cxcywh", "xyxy")
                valid = torch.ones_like(state[..., 0], dtype=torch.bool)
                layers.append(Queries(boxes, state, state[..., :0], {}, valid))
        return replace(layers[-1], auxiliary=tuple(layers[:-1]))

    @torch.no_grad()
    def assign_targets(self, queries: Queries, targets: TargetList, log_scores: Tensor) -> Assignment:
        target_indices = []
        ignored_masks = []
        for boxes, class_log_scores, image in zip(queries.boxes, log_scores, targets, strict=True):
            class_cost = compute_focal_cost(class_log_scores[:, image.classes].exp())
            cost = self.config.l1_cost * torch.cdist(_to_cxcywh(boxes), _to_cxcywh(image.boxes), p=1)
            cost -= self.config.giou_cost * generalized_box_iou(boxes, image.boxes)
            cost += self.config.class_cost * class_cost * image.known
            target_indices.append(match_hungarian(cost))
            ignored_masks.append(is_in_regions(boxes, image.ignore))
        target_index = torch.stack(target_indices)
        background = (target_index < 0) & ~torch.stack(ignored_masks)
        return Assignment(target_index, background, empty=torch.zeros_like(queries.valid))

    def compute_box_losses(
        self, queries: Queries, targets: TargetList, assignment: Assignment, counts: Counts
    ) -> Losses:
        boxes = queries.boxes[assignment.target_index >= 0]
        target_boxes = gather_matched_boxes(targets, assignment.target_index)
        return {
            "l1": F.l1_loss(_to_cxcywh(boxes), _to_cxcywh(target_boxes), reduction="sum") / counts.known,
            "giou": generalized_box_iou_loss(boxes, target_boxes, reduction="sum") / counts.known,
        }

    def extract_feature_maps(self, pixels: Tensor) -> list[Tensor]:
        levels = self.detr.backbone(normalize_pixels(pixels[None]), torch.ones_like(pixels[None, ..., 0]))
        return [project(level)[0] for project, (level, _) in zip(self.detr.input_proj, levels, strict=False)]

    def get_lr_multiplier(self, parameter_name: str, backbone_multiplier: float) -> float:
        if {"reference_points", "sampling_offsets"}.isdisjoint(parameter_name.split(".")):
            return super().get_lr_multiplier(parameter_name, backbone_multiplier)
        return self.config.sampling_lr_multiplier


def compute_focal_cost(p: Tensor) -> Tensor:
    """Return the increase in focal loss when a query with probability `p` becomes a positive."""
    return (1 - FOCAL_ALPHA) * p**2 * (1 - p + 1e-8).log() - FOCAL_ALPHA * (1 - p) ** 2 * (p + 1e-8).log()


def _to_cxcywh(boxes: Tensor) -> Tensor:
    return box_convert(boxes, "xyxy", "cxcywh")
