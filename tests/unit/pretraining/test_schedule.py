"""Worked examples of the budget, the learning rate, the optimizer and self-training's weights."""

import pytest
import torch

from kindof.config.pretraining import PretrainingConfig
from kindof.pretraining.labelling import match_distribution
from kindof.pretraining.optimizers import BatchedMuon
from kindof.pretraining.schedule import compute_lr_multiplier, compute_progress
from kindof.training.optimizers import Muon


@pytest.mark.parametrize(
    ("budget", "labelling_seconds", "expected"),
    [
        ({"views": 400}, 0, 0.25),
        ({"minutes": 10}, 0, 0.5),
        ({"minutes": 10}, 100, 0.6),
        ({"minutes": 10}, 9000, 300 / 390),  # labelling takes at most its 35% from training
        ({"minutes": 10, "views": 125}, 0, 0.8),
        ({"views": 50}, 0, 1),
        ({}, 0, 300 / 3600),
    ],
)
def test_progress_after_100_views_and_300_seconds(budget, labelling_seconds, expected):
    assert compute_progress(PretrainingConfig(**budget), 100, 300, labelling_seconds) == pytest.approx(
        expected
    )


@pytest.mark.parametrize(
    ("step", "progress", "expected"),
    [(14, 0.001, 0.1), (14, 0.05, 0.5), (500, 0.3, 1), (900, 0.675, 0.51), (999, 1, 0.01)],
)
def test_learning_rate_warms_up_holds_and_decays(step, progress, expected):
    assert compute_lr_multiplier(PretrainingConfig(), step, progress) == pytest.approx(expected)


def test_self_labelled_boxes_take_the_teachers_weights_by_rank():
    weights = match_distribution(torch.tensor([[5.0, 0], [9, 2]]), torch.tensor([0.8, 0.1, 0.4, 0.2]))
    torch.testing.assert_close(weights, torch.tensor([[0.4, 0], [0.8, 0.2]]))


def test_batched_muon_equals_muon():
    generator = torch.Generator().manual_seed(0)
    expected = [torch.randn(shape, generator=generator) for shape in [(4, 6), (4, 6), (6, 4)]]
    batched = [matrix.clone() for matrix in expected]
    optimizers = Muon(expected, 0.1, 0.04, 0.92), BatchedMuon(batched, 0.1, 0.04, 0.92)
    for _ in range(3):
        for first, second in zip(expected, batched, strict=True):
            first.grad = second.grad = torch.randn(first.shape, generator=generator)
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(batched, expected)
