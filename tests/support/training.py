"""Shorter training runs, where a test cannot pass a recipe."""

from kindof.training import optimizers
from kindof.training.incremental import proposal_tuning
from kindof.training.stages import boxes


def shorten_training(set_attribute):
    """Cap each stage's minimum step count at 2. `set_attribute` is `setattr` or `monkeypatch.setattr`."""

    def count_steps(item_count, epochs, batch_size, min_steps=0):
        return optimizers.count_steps(item_count, epochs, batch_size, min(min_steps, 2))

    for module in (boxes, proposal_tuning):
        assert hasattr(module, "count_steps")
        set_attribute(module, "count_steps", count_steps)
