"""The progress through a budget of minutes or views, and the learning rate and input size that follow it."""

import numpy as np

from kindof.config import ModelSpec
from kindof.config.model_spec import MAX_SIZE, MIN_SIZE
from kindof.config.pretraining import DeviceProfile, PretrainingConfig, ViewSize
from kindof.pretraining.views import BatchPlan, sample_index
from kindof.system import distributed


def compute_progress(
    config: PretrainingConfig, view_count: int, training_seconds: float, labelling_seconds: float
) -> float:
    """Return the used fraction of the budget. Labelling shortens the training time by at most its share."""
    progress = view_count / config.views if config.views else 0
    if config.budget_seconds:
        labelling_fraction = config.teacher_fraction + config.self_training.budget_fraction
        labelling_seconds = min(labelling_seconds, labelling_fraction * config.budget_seconds)
        progress = max(progress, training_seconds / (config.budget_seconds - labelling_seconds))
    return min(progress, 1)


def compute_lr_multiplier(config: PretrainingConfig, step: int, progress: float) -> float:
    """Return the multiplier of the peak rates: a linear warm-up, a plateau and a linear decay."""
    warm_up = max((step + 1) / config.warm_up_steps, progress / config.max_warm_up_fraction)
    return min(warm_up, 1, config.final_lr_multiplier + (1 - progress) / config.decay_fraction)


def compute_view_size(spec: ModelSpec, view_size: ViewSize) -> int:
    """Return the side in pixels of `view_size`, which is relative to the input size of `spec`."""
    size = round(view_size.scale * spec.preprocessing.size)
    return spec.backbone.round_size(min(max(size, MIN_SIZE), MAX_SIZE))


def plan_batch(spec: ModelSpec, profile: DeviceProfile, step: int, progress: float) -> BatchPlan:
    """Return this process's shard of the batch at `step`. Its views do not depend on the process count."""
    seed = spec.recipe.seed
    phase = next((phase for phase in profile.phases if progress < phase.until), profile.phases[-1])
    random = np.random.default_rng([seed, step])
    view_size = phase.sizes[sample_index([size.weight for size in phase.sizes], random)]
    view_seeds: list[tuple[int, ...]] = [(seed, step, 1 + index) for index in range(profile.batch)]
    shard = view_seeds[distributed.get_shard_slice()]
    return BatchPlan(shard, compute_view_size(spec, view_size), view_size.grids)
