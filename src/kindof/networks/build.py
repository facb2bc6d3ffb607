"""Building backbones and networks from their configuration."""

import os
import pkgutil

from kindof.config import BackboneSpec, Recipe
from kindof.networks.backbones.dinov2 import Backbone, resolve_dinov2
from kindof.networks.backbones.features import AFFINITY_CHANNELS, COLOR_CHANNELS, LEVEL_COUNT
from kindof.networks.backbones.tuned_vit import DETAIL_WIDTH, TunedVit
from kindof.networks.base import Network
from kindof.networks.decoder_network import DecoderNetwork
from kindof.networks.decoders.base import BoxDecoder
from kindof.networks.decoders.refiner import Refiner
from kindof.system.filesystem import PathLike

FrozenBackbone = Backbone | TunedVit
_DEFAULT_RECIPE = Recipe()


def resolve_backbone(name: PathLike, recipe: Recipe = _DEFAULT_RECIPE) -> BackboneSpec:
    """Pin the id or directory `name`. Raises `KindofError` if it is missing or unsuitable for `recipe`."""
    if recipe.has_box_decoder:
        return resolve_dinov2(os.fspath(name))
    from kindof.networks.backbones.resnet import resolve_resnet  # importing timm takes seconds

    return resolve_resnet(os.fspath(name))


def build_backbone(spec: BackboneSpec) -> FrozenBackbone:
    """Load the frozen backbone that `spec` identifies. Raises `KindofError` if its weights are missing."""
    return TunedVit.load(spec) if spec.vit else Backbone(spec)


def compute_feature_shape(spec: BackboneSpec, size: int) -> tuple[int, int]:
    """Return the (rows, channels) of the features of one image of `size` pixels, for the backbone `spec`."""
    token_count = (size // spec.patch) ** 2
    if spec.vit:
        return token_count, LEVEL_COUNT * spec.width + 4 * DETAIL_WIDTH
    return 1 + token_count, LEVEL_COUNT * spec.width + AFFINITY_CHANNELS + COLOR_CHANNELS


def build_network(backbone_spec: BackboneSpec, recipe: Recipe) -> Network:
    """Build the untrained network of `recipe`. A frozen backbone is not part of it."""
    # Imported by name, because importing the papers' networks takes seconds.
    implementation = pkgutil.resolve_name(f"{__package__}.{recipe.architecture.implementation}")
    if not issubclass(implementation, BoxDecoder):
        return implementation(backbone_spec, recipe)
    # The order of construction determines the initial weights for a seed.
    backbone = None if recipe.has_frozen_features else Backbone(backbone_spec).requires_grad_()
    box_decoder = implementation(backbone_spec.width, recipe)
    refiner = Refiner(recipe.refiner) if recipe.has_refiner else None
    return DecoderNetwork(box_decoder, refiner, backbone)
