"""Worked examples of choosing the boxes that SigLIP embeds."""

import torch

from kindof.config.pretraining import EmbeddingConfig
from kindof.networks.transformer.matching import MINED
from kindof.pretraining.tables import select_embedded_rows
from kindof.pretraining.views import IGNORED

CLASS_COUNTS = torch.tensor([900, 50, 3, 1])


def make_table(*rows):
    return torch.tensor([[0, 0, side, side, index, weight, -1] for side, index, weight in rows]).view(-1, 7)


def test_largest_box_of_each_rare_class_and_best_mined_boxes_are_selected():
    labelled = (0.9, 0, 1), (0.2, 1, 1), (0.4, 1, 1), (0.3, 2, 1), (0.05, 3, 1), (0.8, IGNORED, 1)
    mined = (0.05, MINED, 0.9), (0.1, MINED, 0.7), (0.6, MINED, 0.1), (0.5, MINED, 0.5)
    selected = select_embedded_rows(make_table(*labelled, *mined), CLASS_COUNTS, EmbeddingConfig())
    assert torch.equal(selected, make_table((0.3, 2, 1), (0.4, 1, 1), (0.1, MINED, 0.7), (0.5, MINED, 0.5)))


def test_image_without_objects_has_no_selected_box():
    assert select_embedded_rows(make_table(), CLASS_COUNTS, EmbeddingConfig()).shape == (0, 7)
