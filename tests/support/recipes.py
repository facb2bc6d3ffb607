"""Every shipped recipe, scaled down to train in a second."""

import torch
from transformers import ResNetConfig, ResNetModel

from kindof import Recipe

PAPER_RECIPES = ("taro", "prob", "tapm")
NARROW_DECODER = {"dense": {"width": 64, "bottleneck_width": 32}, "refiner": {"width": 64}}
"""Recipe settings for a strict network that trains several times as fast."""
_PHASE = {"epochs": 1, "learning_rate": 1e-3}
_SCHEDULE = {
    "per_pass": 2,
    "tasks": [{"train": _PHASE, "self_training": _PHASE, "replay": _PHASE, "memory": 9}],
}
_DETR = {"detr": {"width": 64, "encoder_layers": 1, "decoder_layers": 2, "feed_forward": 32}, "queries": 12}
_DINO = NARROW_DECODER | {"epochs": 1, "head_epochs": 1, "mosaics": {2: 1}, "queries": 64, "hidden": 16}
_SETTINGS = {
    "strict": _DINO,
    "unfrozen": _DINO | {"schedule": _SCHEDULE},
    "taro": _DETR | {"schedule": _SCHEDULE},
    "prob": _DETR | {"schedule": _SCHEDULE},
    "tapm": {"rcnn": {"pyramid_width": 8, "width": 16, "regions": 16}, "queries": 20, "schedule": _SCHEDULE},
}


def make_tiny_recipe(name, backbones, **overrides):
    """Return the recipe `name`, scaled down. `backbones` is the `tiny_backbones` fixture."""
    dinov2, resnet = backbones
    backbone, size = (resnet, 96) if name in PAPER_RECIPES else (dinov2, 112)
    settings = _SETTINGS[name] | {"backbone": str(backbone), "size": size, "batch": 4}
    return Recipe.load(name).changed(**settings).changed(**overrides)


def save_tiny_resnet(directory):
    torch.manual_seed(0)
    config = ResNetConfig(embedding_size=8, hidden_sizes=[8, 16, 16, 32], depths=[1] * 4, layer_type="basic")
    ResNetModel(config).save_pretrained(directory)
    return directory
