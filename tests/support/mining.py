"""Synthetic images and proposals for the miner."""

from dataclasses import replace

import torch

from kindof.config.mining import MiningConfig
from kindof.mining import MiningImage
from kindof.mining.sources import ScoredBoxes
from kindof.networks import Targets
from support.samples import make_sample

LEFT = [0, 0, 0.5, 0.5]
RIGHT = [0.5, 0, 1, 0.5]
BELOW = [0, 0.5, 0.5, 1]
TAPM = MiningConfig(soft_labels="tail", gate=True)


def make_targets(*boxes, classes=None, known=True, labelled=True):
    weights = torch.ones(len(boxes))
    classes = torch.tensor(classes or [0] * len(boxes)).long()
    boxes = torch.tensor(boxes).reshape(-1, 4).float()
    return Targets(boxes, classes, weights == known, weights, torch.empty(0, 4), torch.tensor([labelled] * 2))


def make_proposals(*boxes):
    """Return `boxes` with descending scores and a confidence of 1."""
    scores = torch.linspace(1, 0.5, len(boxes))
    return ScoredBoxes(torch.tensor(boxes).reshape(-1, 4), scores, torch.ones(len(boxes)))


def make_image(inputs=None, **sample_fields):
    """Return an image with one known box, `LEFT`, whose network input is `inputs`."""
    sample = replace(make_sample(), **sample_fields)
    return MiningImage(sample, str(sample_fields), make_targets(LEFT), lambda: inputs)
