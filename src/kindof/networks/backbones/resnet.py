"""The papers' backbone: a ResNet from `timm` or `transformers`."""

from typing import Any

import timm
import torch
from torch import nn
from transformers import AutoConfig
from transformers.models.deformable_detr.modeling_deformable_detr import replace_batch_norm

from kindof.config.model_spec import RESNET_STRIDE, BackboneSpec, ResNetShape
from kindof.errors import KindofError
from kindof.networks.backbones.pretrained import load_pretrained, resolve_pretrained

_SUGGESTION = "timm/resnet50.a1_in1k"
_TRAINABLE_STAGES = ("layer2.", "layer3.", "layer4.", "stages.1.", "stages.2.", "stages.3.")  # both libraries


def resolve_resnet(name: str) -> BackboneSpec:
    """Return the spec of the id or directory `name`. Raises `KindofError` unless it is a ResNet."""
    name, revision, config = resolve_pretrained(name, _SUGGESTION)
    shape: str | ResNetShape
    if config.model_type == "resnet" and len(config.depths) == 4:
        shape = ResNetShape(**{field: getattr(config, field) for field in ResNetShape.model_fields})
        width = config.hidden_sizes[-1]
    elif config.model_type == "timm_wrapper" and config.architecture in timm.list_models(module="resnet"):
        shape = config.architecture
        width = config.num_features
    else:
        raise KindofError(f"backbone '{name}' is not a ResNet, which this recipe needs; try {_SUGGESTION}")
    return BackboneSpec(id=name, revision=revision, width=width, patch=RESNET_STRIDE, resnet=shape)


def build_resnet_config(spec: BackboneSpec, stages: list[int]) -> Any:
    """Return the `transformers` config of an untrained ResNet that outputs `stages`, numbered 1 to 4."""
    if isinstance(spec.resnet, ResNetShape):
        return AutoConfig.for_model("resnet", **spec.resnet.model_dump(), out_indices=stages)
    return AutoConfig.for_model("timm_backbone", backbone=spec.resnet, out_indices=stages)


@torch.no_grad()
def freeze_early_layers(resnet: nn.Module) -> None:
    """Freeze the stem, the first stage and all batch norms of `resnet`."""
    replace_batch_norm(resnet)
    for name, parameter in resnet.named_parameters():
        parameter.requires_grad_(any(stage in name for stage in _TRAINABLE_STAGES))


def load_resnet_weights(resnet: nn.Module, spec: BackboneSpec) -> None:
    """Load the pretrained weights that `spec` identifies into `resnet`."""
    pretrained = load_pretrained(spec, safetensors_only=False)
    # `transformers` has two wrappers of a `timm` model, with different attribute names.
    state = getattr(pretrained, "timm_model", pretrained).state_dict()
    getattr(resnet, "_backbone", resnet).load_state_dict(state)
