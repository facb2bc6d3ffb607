"""A tiny untrained model with the transformer network."""

import torch

from kindof import Recipe
from kindof.config.model_spec import BackboneSpec, VitShape
from kindof.model.module import Model
from support.networks import make_spec

VIT_SPEC = BackboneSpec(
    id="none", revision="", width=32, patch=16, vit=VitShape(depth=4, head_count=2, grid_size=6)
)


def make_transformer_spec():
    recipe = Recipe.load("transformer").changed(size=96, queries=64, hidden=32, transformer={"width": 32})
    return make_spec(recipe, VIT_SPEC)


def make_transformer_model():
    torch.manual_seed(0)
    return Model.build(make_transformer_spec())
