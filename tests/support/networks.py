"""Synthetic targets and specs for the tests of networks, heads and models."""

import torch

from kindof.config import BackboneSpec, ModelSpec, Preprocessing
from kindof.networks import Targets

BOXES = torch.tensor([[0.1, 0.1, 0.4, 0.5], [0.5, 0.4, 0.9, 0.9], [0.6, 0.05, 0.9, 0.3]])
FAKE_BACKBONE = BackboneSpec(id="none", revision="", width=8, patch=14)


def make_targets(count=2, labelled=(True, True)):
    """Return the first `count` of: a known box of each class, and a mined box with weight 0.5."""
    indices = torch.arange(count)
    is_known = indices < 2
    weights = torch.where(is_known, 1, 0.5)
    return Targets(BOXES[:count], indices % 2, is_known, weights, torch.empty(0, 4), torch.tensor(labelled))


def make_spec(recipe, backbone=FAKE_BACKBONE):
    """Return the spec of a model with two classes in separate groups."""
    return ModelSpec(
        classes=["cat", "car"],
        class_ids={"cat": 1, "car": 2},
        groups={"animal": ["cat"], "vehicle": ["car"]},
        backbone=backbone,
        preprocessing=Preprocessing(size=recipe.size),
        recipe=recipe,
    )
