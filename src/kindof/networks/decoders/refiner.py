"""The refiner moves a box to its object's edges, and predicts the resulting IoU.

Its inputs are similarities and contrasts relative to the box's center, which do not encode appearance. It is
therefore trained on known objects and generalizes. Each of Q boxes has a window of G x G cells.
"""

from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.ops import generalized_box_iou_loss

from kindof.config.decoders import RefinerConfig
from kindof.networks.backbones.features import Features
from kindof.networks.box_ops import compute_overlaps, compute_pooling_weights
from kindof.networks.structures import Losses, Proposals

# Four similarities, three colors, the x and y gradients, and a mask of the cells outside the image.
_CHANNEL_COUNT = 10
_TRANSPOSED_CHANNELS = [0, 1, 2, 3, 4, 5, 6, 8, 7, 9]

# These define the units of the inputs and outputs of the stored weights.
_SIMILARITY_GAIN = 2
_COLOR_EPSILON = 0.03
_GRADIENT_EPSILON = 0.02
_LOG_SIZE_OFFSET = 2.5
_CENTER_DELTA_SCALE = 0.25
_SIZE_DELTA_SCALE = 0.4
_SIZE_EPSILON = 0.01


class RefinerWindows(NamedTuple):
    """Training samples of the refiner: jittered known boxes, so that no trained decoder is needed."""

    features: Tensor  # [Q, channels, G, G]
    boxes: Tensor  # [Q, 4]
    target_boxes: Tensor  # [Q, 4]

    def flip_horizontally(self) -> Self:
        """Return the windows of the mirrored image."""
        boxes, target_boxes = (
            torch.stack([1 - xyxy[:, 2], xyxy[:, 1], 1 - xyxy[:, 0], xyxy[:, 3]], dim=1)
            for xyxy in (self.boxes, self.target_boxes)
        )
        return type(self)(self.features.flip(3), boxes, target_boxes)

    def swap_axes(self) -> Self:
        """Return the windows of the transposed image."""
        features = self.features.transpose(2, 3)[:, _TRANSPOSED_CHANNELS]
        return type(self)(features, self.boxes[:, [1, 0, 3, 2]], self.target_boxes[:, [1, 0, 3, 2]])


class Refiner(nn.Module):
    """A small MLP on window features. The names of its layers are tensor names in saved models."""

    score_names = ("refined_iou",)

    def __init__(self, config: RefinerConfig) -> None:
        super().__init__()
        self.config = config
        width = config.width
        self.fine = nn.Sequential(nn.Linear(4 * _CHANNEL_COUNT, 48), nn.ReLU())  # on 2 x 2 cells
        self.coarse = nn.Sequential(nn.Linear(4 * 48, 64), nn.ReLU())  # on 4 x 4 cells
        self.whole = nn.Linear((config.window_cells // 4) ** 2 * 64 + 2, width)
        layers = [nn.LayerNorm(width), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width)]
        self.block = nn.Sequential(*layers)
        self.output = nn.Linear(width, 5)
        nn.init.zeros_(self.output.weight)
        nn.init.zeros_(self.output.bias)

    def forward(self, window_features: Tensor, boxes: Tensor) -> tuple[Tensor, Tensor]:
        """Return the refined `boxes` [Q, 4] and their IoU logits [Q], given `window_features`."""
        center, size = _compute_center_and_size(boxes)
        x = self.fine(_merge_cells(window_features.permute(0, 2, 3, 1)))
        x = self.coarse(_merge_cells(x))
        x = self.whole(torch.cat([x.flatten(1), size.log().to(x) + _LOG_SIZE_OFFSET], dim=1))
        x = (x + self.block(x)).relu()
        with torch.autocast(x.device.type, enabled=False):
            outputs = self.output(x.float())
        center = center + _CENTER_DELTA_SCALE * outputs[:, :2] * (size + _SIZE_EPSILON)
        half_size = size * (_SIZE_DELTA_SCALE * outputs[:, 2:4]).clamp(max=2).exp() / 2
        return torch.cat([center - half_size, center + half_size], dim=1), outputs[:, 4]

    def refine_proposals(self, features: Features, proposals: Proposals) -> Proposals:
        """Move the boxes of `proposals`, add the score `refined_iou`, and update `log_quality`."""
        boxes = proposals.boxes
        images = zip(features.split_images(), boxes.unbind(), strict=True)
        window_features = torch.cat([compute_window_features(*image, self.config) for image in images])
        refined_boxes, refined_iou = self(window_features, boxes.flatten(0, 1))
        refined_iou = refined_iou.view_as(proposals.valid)
        # The decoder localizes known objects better than the refiner does, so foreground boxes move less.
        step = self.config.step_fraction * (1 - proposals.scores["foreground"].sigmoid()[..., None])
        boxes = boxes + step * (refined_boxes.view_as(boxes).clamp(0, 1) - boxes)
        scores = {**proposals.scores, "refined_iou": refined_iou}
        quality_term = self.config.quality_exponent * F.logsigmoid(refined_iou)
        scores["log_quality"] = scores["log_quality"] + quality_term
        return proposals._replace(boxes=boxes, scores=scores)

    def compute_completeness(self, features: Features, proposals: Proposals) -> Tensor:
        """Return [B, Q], a score for how well each of the refined `proposals` fits one salient object.

        It sums the refined IoU, coherence (agreement between the box's tokens) and salience (their similarity
        to the image embedding, relative to the mean). The last two are not learned, so they favor no class.
        """
        config = self.config
        tokens = features.levels[-1]
        weights = compute_pooling_weights(proposals.boxes, features.grid_size, config.center_scale)
        coherence = (weights @ features.unit_tokens[-1]).float().norm(dim=-1)
        image_embedding = F.normalize(features.image_embedding, dim=-1).transpose(1, 2)
        similarity = tokens @ image_embedding / tokens.norm(dim=-1, keepdim=True)
        salience = (weights @ (similarity - similarity.mean(dim=1, keepdim=True)))[..., 0]
        iou_term = config.refined_iou_weight * F.logsigmoid(proposals.scores["refined_iou"])
        return config.coherence_weight * coherence + config.image_similarity_weight * salience + iou_term

    def sample_windows(self, features: Tensor, object_boxes: Tensor) -> RefinerWindows:
        """Sample training windows from one image's packed `features`, around one or more `object_boxes`."""
        boxes, target_boxes = _jitter_boxes(object_boxes, self.config)
        window_features = compute_window_features(Features(features[None]), boxes, self.config)
        return RefinerWindows(window_features.bfloat16(), boxes, target_boxes)

    def compute_losses(self, windows: RefinerWindows) -> Losses:
        """Return the mean losses on `windows`, after a random flip and a random transposition."""
        should_flip, should_transpose = (torch.rand(2) < 0.5).tolist()
        if should_flip:
            windows = windows.flip_horizontally()
        if should_transpose:
            windows = windows.swap_axes()
        boxes, iou_logits = self(windows.features.float(), windows.boxes)
        iou = compute_overlaps(boxes.detach(), windows.target_boxes).iou.diagonal()
        return {
            "giou": generalized_box_iou_loss(boxes, windows.target_boxes, reduction="mean"),
            "iou": F.binary_cross_entropy_with_logits(iou_logits, iou),
        }


def compute_window_features(features: Features, boxes: Tensor, config: RefinerConfig) -> Tensor:
    """Return the refiner's input [Q, channels, G, G] for one image's `features` and `boxes` [Q, 4]."""
    center, size = _compute_center_and_size(boxes)
    half_extent = size * config.window_scale / 2 + config.window_margin
    steps = (torch.arange(config.window_cells, device=boxes.device) + 0.5) * 2 / config.window_cells - 1
    offsets = torch.stack(torch.meshgrid(steps, steps, indexing="xy"), dim=-1)
    cells = (center[:, None, None] + half_extent[:, None, None] * offsets) * 2 - 1  # the image is -1 to 1
    windows = torch.cat([center - half_extent, center + half_extent], dim=1)
    similarity = _sample_maps(_compute_similarity_maps(features, boxes, windows, config.center_scale), cells)
    contrast = _compute_contrast(features, cells, half_extent, config)
    return torch.cat([_SIMILARITY_GAIN * similarity, contrast], dim=1)


def _compute_similarity_maps(features: Features, boxes: Tensor, windows: Tensor, shrink: float) -> Tensor:
    """Return [Q, 4, H, W]: at two levels, cosine similarity to each box's center and to its surroundings."""
    grid_size = features.grid_size
    inside = compute_pooling_weights(boxes, grid_size)
    outside = 1 - inside / inside.amax(dim=1, keepdim=True).clamp(min=1e-6)
    surroundings = compute_pooling_weights(windows, grid_size) * outside
    center = compute_pooling_weights(boxes, grid_size, shrink)
    weights = torch.stack([center, surroundings], dim=1).flatten(0, 1)
    levels = (level[0] for level in features.unit_tokens)
    similarities = [F.normalize(weights @ tokens, dim=-1, eps=1e-4) @ tokens.T for tokens in levels]
    return torch.cat([level.view(-1, 2, grid_size, grid_size) for level in similarities], dim=1)


def _compute_contrast(features: Features, cells: Tensor, radius: Tensor, config: RefinerConfig) -> Tensor:
    """Return [Q, 6, G, G]: color relative to the center, x and y gradients, and the out-of-image mask."""
    cell_count = config.window_cells
    blur_size = config.blur_size
    image = features.thumbnail.float()
    padded = F.pad(image, (1, 1, 1, 1), mode="replicate")
    x_gradient = (padded[..., 1:-1, 2:] - padded[..., 1:-1, :-2]).abs().mean(dim=1, keepdim=True)
    y_gradient = (padded[..., 2:, 1:-1] - padded[..., :-2, 1:-1]).abs().mean(dim=1, keepdim=True)
    image = torch.cat([image, x_gradient, y_gradient], dim=1)
    # Resize to a multiple of `blur_size` first, so that pooling covers the image evenly.
    side_length = int(image.shape[-1])
    resized = F.interpolate(image, size=side_length // blur_size * blur_size, mode="bilinear")
    sharp, blurred = (
        _sample_maps(maps, cells.flatten(0, 1)[None])[0].unflatten(1, (-1, cell_count)).transpose(0, 1)
        for maps in (image, F.avg_pool2d(resized, blur_size))
    )
    cell_pixels = 2 * radius.mean(dim=1) * side_length / cell_count
    blur_fraction = ((cell_pixels - 1) / (blur_size - 1)).clamp(0, 1)  # avoids aliasing in wide cells
    sampled = sharp + (blurred - sharp) * blur_fraction[:, None, None, None]

    in_image = (cells.abs().amax(dim=-1) < 1)[:, None].float()
    center = slice(cell_count * 3 // 8, cell_count * 5 // 8)
    color = (sampled[:, :3] - sampled[:, :3, center, center].mean(dim=(2, 3), keepdim=True)) * in_image
    color = color / (color.square().mean(dim=(1, 2, 3), keepdim=True).sqrt() + _COLOR_EPSILON)
    gradients = sampled[:, 3:] * in_image
    gradients = gradients / (gradients.mean(dim=(1, 2, 3), keepdim=True) + _GRADIENT_EPSILON)
    return torch.cat([color, gradients - 1, in_image - 1], dim=1)


def _sample_maps(maps: Tensor, cells: Tensor) -> Tensor:
    limit = 1 - 1 / int(maps.shape[-1])  # emulates border padding, which some MPS versions lack
    return F.grid_sample(maps.float(), cells.clamp(-limit, limit), align_corners=False)


def _merge_cells(x: Tensor) -> Tensor:
    """Reshape `x` from [Q, H, W, C] to [Q, H / 2, W / 2, 4 * C]."""
    return x.unflatten(1, (-1, 2)).unflatten(3, (-1, 2)).transpose(2, 3).flatten(3)


def _compute_center_and_size(boxes: Tensor) -> tuple[Tensor, Tensor]:
    return (boxes[:, :2] + boxes[:, 2:]) / 2, (boxes[:, 2:] - boxes[:, :2]).clamp(min=2e-3)


def _jitter_boxes(objects: Tensor, config: RefinerConfig) -> tuple[Tensor, Tensor]:
    """Return randomly perturbed copies of the boxes `objects`, and each copy's highest-IoU object."""
    count = min(config.windows_per_object * len(objects), config.max_windows_per_image)
    center, size = _compute_center_and_size(objects[torch.randint(len(objects), (count,))])
    deviation = config.jitter * (config.min_jitter_factor + config.jitter_factor_span * torch.rand(count, 1))
    noise = (deviation * torch.randn(count, 5)).to(objects)
    center = center + config.center_jitter * noise[:, :2] * (size + _SIZE_EPSILON)
    half_size = size.clamp(min=_SIZE_EPSILON) * (config.size_jitter * noise[:, 2:4] + noise[:, 4:]).exp() / 2
    boxes = torch.cat([center - half_size, center + half_size], dim=1).clamp(0, 1)
    iou, nearest_index = compute_overlaps(boxes, objects).iou.max(dim=1)
    target_boxes = objects[nearest_index]
    return torch.where(iou[:, None] > config.min_jittered_iou, boxes, target_boxes), target_boxes
