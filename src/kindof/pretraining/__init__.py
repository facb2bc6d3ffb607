"""Pretraining: the backbone, the transformer network, the head and the namer train together on images."""

from kindof.pretraining.pretrain_model import pretrain

__all__ = ["pretrain"]
