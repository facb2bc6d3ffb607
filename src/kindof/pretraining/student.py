"""`Student`: everything that pretraining optimizes, and its losses. All shapes are static."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kindof.config import ModelSpec
from kindof.heads.namer import SEMANTIC_LOGIT_SCALE, SemanticNamer
from kindof.model.module import Model
from kindof.networks import Losses
from kindof.networks.backbones.features import LEVEL_COUNT
from kindof.networks.backbones.tuned_vit import TunedVit
from kindof.networks.box_ops import compute_iou, gather_rows
from kindof.networks.transformer.losses import compute_candidate_losses, compute_weighted_mean
from kindof.networks.transformer.matching import MINED, CandidateMatches, PaddedTargets, QueryMatches
from kindof.networks.transformer.network import DecoderOutputs
from kindof.pretraining.views import NO_EMBEDDING, ViewBatch, jitter_colors
from kindof.training.stages.joint import compute_query_losses

_RECOMPILE_LIMIT = 64


class Student(nn.Module):
    """The `backbone`, `model` and `namer` of `spec`, with auxiliary layers that are discarded afterwards.

    `stock` is the frozen DINOv2 whose tokens the backbone's stay near.
    """

    def __init__(
        self, spec: ModelSpec, backbone: TunedVit, model: Model, namer: SemanticNamer | None, stock: TunedVit
    ) -> None:
        super().__init__()
        self.backbone = backbone.requires_grad_()
        self.model = model
        self.namer = namer
        self.stock = stock.requires_grad_(False)
        model.calibrator.requires_grad_(False)
        self.candidate_classifier = nn.Linear(spec.recipe.transformer.width, len(spec.classes))
        self.first_layer_classifier = nn.Linear(spec.recipe.transformer.width, len(spec.classes))
        self.token_projection = nn.Linear(spec.backbone.width, spec.backbone.width)
        nn.init.eye_(self.token_projection.weight)
        nn.init.zeros_(self.token_projection.bias)
        self._recipe = spec.recipe
        self._config = spec.recipe.pretraining.losses
        self.semantic_target_count = self._config.semantic_targets
        self._jitter_colors = jitter_colors
        self._compute_candidate_losses = compute_candidate_losses

    def freeze_blocks(self, fraction: float) -> None:
        """Freeze the first `fraction` of the backbone's blocks, and with them the patch embedding."""
        if block_count := round(fraction * len(self.backbone.blocks)):
            self.backbone.blocks[:block_count].requires_grad_(False)
            self.backbone.patch.requires_grad_(False)
            self.backbone.class_token.requires_grad_(False)

    def compile_regions(self) -> None:
        """Compile the repeated blocks and the losses separately, which is much faster than one graph."""
        torch._dynamo.config.recompile_limit = _RECOMPILE_LIMIT
        torch._dynamo.config.suppress_errors = True  # a region that does not compile runs eagerly
        compile_function = partial(torch.compile, dynamic=False)
        network = self.model.query_network
        for module in (*self.backbone.blocks, network.dense, *network.layers):
            module.compile(dynamic=False)
        regions = [
            (self.backbone, ("embed_pixels", "pack_features")),
            (network, ("initialize_queries",)),
            (self, ("_jitter_colors", "_compute_candidate_losses", "_compute_head_losses")),
        ]
        for owner, names in regions:
            for name in names:
                setattr(owner, name, compile_function(getattr(owner, name)))

    def forward(self, batch: ViewBatch, teacher_embeddings: Tensor) -> Losses:
        """Return the weighted losses. `teacher_embeddings` [B, n, E] belong to the first n targets."""
        network = self.model.query_network
        images = self._jitter_colors(batch.pixels, batch.noise, self._recipe.pretraining.augmentation)
        features = self.backbone(images)
        outputs = network.decode_features(features)
        losses, matches = self._compute_candidate_losses(
            outputs.candidates, batch.targets, network.config.losses
        )
        losses = losses | self._compute_head_losses(outputs, matches, batch, teacher_embeddings)
        losses["tokens"] = self._compute_token_loss(images, features)
        # The losses that only pretraining has are already weighted, and have a weight of 1 here.
        return {name: self._recipe.get_loss_weight(name) * loss for name, loss in losses.items()}

    def _compute_head_losses(
        self, outputs: DecoderOutputs, candidates: CandidateMatches, batch: ViewBatch, teacher: Tensor
    ) -> Losses:
        losses, matches = compute_query_losses(self.model, outputs, batch.targets)
        losses["auxiliary"] = self._compute_auxiliary_loss(outputs, candidates, matches, batch.targets)
        if self.namer is not None:
            losses["semantic"] = self._compute_semantic_loss(self.namer, outputs, matches, batch, teacher)
        return losses

    def _compute_auxiliary_loss(
        self,
        outputs: DecoderOutputs,
        candidates: CandidateMatches,
        matches: QueryMatches,
        targets: PaddedTargets,
    ) -> Tensor:
        """Return the class losses of early features, which make them class-specific sooner."""
        index = candidates.index[..., : self._config.class_candidates]
        is_positive = candidates.is_positive[..., : self._config.class_candidates]
        logits = self.candidate_classifier(outputs.candidates.gather_values(index.flatten(1)))
        classes = targets.classes[..., None].expand_as(index).flatten(1)
        iou = candidates.iou[..., : self._config.class_candidates]
        weights = (is_positive * (self._recipe.transformer.losses.base_box_weight + iou)).flatten(1)
        candidate_loss = _compute_class_loss(logits, classes, weights)

        logits = self.first_layer_classifier(outputs.layers[0].state)
        iou = compute_iou(outputs.layers[-1].boxes.detach(), gather_rows(targets.boxes, matches.target_index))
        weights = iou * (iou > self._recipe.transformer.positive_iou)
        layer_loss = _compute_class_loss(logits, targets.classes.gather(1, matches.target_index), weights)
        return self._config.candidate_class * candidate_loss + self._config.first_layer_class * layer_loss

    def _compute_semantic_loss(
        self,
        namer: SemanticNamer,
        outputs: DecoderOutputs,
        matches: QueryMatches,
        batch: ViewBatch,
        teacher: Tensor,
    ) -> Tensor:
        """Distill `teacher` into `namer`. State dropout keeps it usable after `train` tunes the decoder."""
        config = self._config
        count = teacher.shape[1]
        query_index = matches.query_index[:, :count]
        embeddings = gather_rows(outputs.queries.embeddings, query_index.clamp(min=0))
        state, tokens = embeddings.tensor_split([self._recipe.transformer.width], dim=-1)
        state = state * (batch.noise[:, -1, None, None] >= config.state_dropout)
        predicted = namer.embed_queries(torch.cat([state, tokens], dim=-1))
        with torch.autocast(teacher.device.type, enabled=False):
            expected_log = (SEMANTIC_LOGIT_SCALE * teacher @ namer.vocabulary.T).log_softmax(dim=-1)
            predicted_log = (SEMANTIC_LOGIT_SCALE * predicted @ namer.vocabulary.T).log_softmax(dim=-1)
        divergence = (expected_log.exp() * (expected_log - predicted_log)).sum(dim=-1)
        distance = 1 - (predicted * teacher).sum(dim=-1)
        weights = batch.targets.weights[:, :count].clamp(max=config.semantic_max_weight)
        has_pair = (query_index >= 0) & (batch.embedding_rows[:, :count] != NO_EMBEDDING)
        loss = config.semantic_cosine * distance + config.semantic_divergence * divergence
        return compute_weighted_mean(loss, has_pair * (config.semantic_base_weight + weights))

    def _compute_token_loss(self, images: Tensor, features: Tensor) -> Tensor:
        """Return the distance to the stock tokens, which keeps the features useful in other domains."""
        network = self.model.query_network
        count = max(1, len(images) // self._config.token_batch_divisor)
        with torch.no_grad(), torch.compiler.set_stance("force_eager"):
            expected = network.slice_tokens(self.stock(images[:count]), LEVEL_COUNT - 1)
        predicted = self.token_projection(network.slice_tokens(features[:count], LEVEL_COUNT - 1))
        similarity = F.cosine_similarity(predicted.float(), expected.float(), dim=-1)
        return self._config.tokens * (1 - similarity).mean()


def _compute_class_loss(logits: Tensor, classes: Tensor, weights: Tensor) -> Tensor:
    """Return the weighted cross-entropy of `logits` [B, n, C], over the `classes` that are not `MINED`."""
    losses = -logits.float().log_softmax(dim=-1).gather(-1, classes.clamp(min=0)[..., None])[..., 0]
    return compute_weighted_mean(losses, weights * (classes != MINED))
