"""Step counts, optimizers and learning rate schedules."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from kindof.config import Recipe
from kindof.config.training import Phase
from kindof.model.module import Model

_OUTPUT_LAYER_NAMES = {"output", "objectness", "classifier", "unknown"}


class OptimizationPlan(NamedTuple):
    """The batches and the optimizers of one stage."""

    item_count: int  # batches are sampled from range(item_count)
    batch_size: int
    step_count: int
    get_learning_rate: Callable[[int], float]  # by step; times each parameter group's `lr_multiplier`
    optimizers: Sequence[torch.optim.Optimizer]
    max_gradient_norm: float


def count_steps(item_count: int, epochs: float, batch_size: int, min_steps: int = 0) -> int:
    """Return the steps in `epochs` passes over `item_count` items, and at least `min_steps`."""
    return max(math.ceil(item_count * epochs / batch_size), min_steps)


def build_cached_plan(
    module: nn.Module,
    recipe: Recipe,
    item_count: int,
    step_count: int,
    peak_rate: float,
    use_muon: bool = True,
    lr_multipliers: Mapping[nn.Parameter, float] | None = None,
) -> OptimizationPlan:
    """Return a plan with linear warm-up to `peak_rate` and linear decay, for a module on cached features.

    With `use_muon`, hidden matrices use Muon, which converges faster. AdamW alone forgets less.
    `lr_multipliers` scale the rate of some of AdamW's parameters.
    """
    config = recipe.optimizer
    muon_parameters: list[nn.Parameter] = []
    adam_parameters: dict[float, list[nn.Parameter]] = {}
    for name, parameter in module.named_parameters():
        is_hidden_matrix = parameter.ndim == 2 and _OUTPUT_LAYER_NAMES.isdisjoint(name.split("."))
        if use_muon and is_hidden_matrix:
            muon_parameters.append(parameter)
        else:
            adam_parameters.setdefault((lr_multipliers or {}).get(parameter, 1), []).append(parameter)
    optimizers: list[torch.optim.Optimizer] = []
    if muon_parameters:
        optimizers.append(Muon(muon_parameters, peak_rate, recipe.weight_decay, config.muon_momentum))
    groups = [{"params": group, "lr_multiplier": multiplier} for multiplier, group in adam_parameters.items()]
    optimizers.append(torch.optim.AdamW(groups, peak_rate, weight_decay=0, fused=True))

    def get_learning_rate(step: int) -> float:
        decay = (1 - step / step_count) / config.decay_fraction
        return peak_rate * min((step + 1) / config.warm_up_steps, 1, decay)

    return OptimizationPlan(
        item_count, recipe.batch, step_count, get_learning_rate, optimizers, config.max_gradient_norm
    )


def build_finetune_plan(model: Model, recipe: Recipe, item_count: int, phase: Phase) -> OptimizationPlan:
    """Return a plan with linear warm-up and step decay for all of `model`. `recipe` must have a schedule."""
    schedule = recipe.schedule
    config = recipe.optimizer
    assert schedule
    step_count = count_steps(item_count, phase.epochs, recipe.batch)
    step_count = min(step_count, phase.most_steps or step_count)
    warm_up_steps = max(1, min(schedule.warm_up, step_count // config.max_warm_up_divisor))

    def get_learning_rate(step: int) -> float:
        drop_count = sum(step * phase.epochs >= drop * step_count for drop in phase.drops)
        return phase.learning_rate * min((step + 1) / warm_up_steps, 1) * config.drop_factor**drop_count

    by_multiplier: dict[float, list[nn.Parameter]] = {}
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            multiplier = model.network.get_lr_multiplier(name, schedule.backbone_rate)
            by_multiplier.setdefault(multiplier, []).append(parameter)
    groups = [{"params": group, "lr_multiplier": multiplier} for multiplier, group in by_multiplier.items()]
    optimizer = (
        torch.optim.AdamW(groups, weight_decay=schedule.weight_decay, fused=True)
        if schedule.optimiser == "adamw"
        else torch.optim.SGD(
            groups, momentum=config.sgd_momentum, weight_decay=schedule.weight_decay, fused=True
        )
    )
    return OptimizationPlan(
        item_count, recipe.batch, step_count, get_learning_rate, [optimizer], schedule.clip
    )


def orthogonalize_matrix(matrix: Tensor) -> Tensor:
    """Return `matrix` with its singular values near 1, after Muon's five Newton-Schulz iterations."""
    is_tall = matrix.shape[0] > matrix.shape[1]
    x = (matrix.T if is_tall else matrix) / matrix.norm().clamp(min=1e-7)
    for _ in range(5):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x.T if is_tall else x


class Muon(torch.optim.Optimizer):
    """Muon (Jordan et al., 2024): orthogonalized Nesterov momentum for weight matrices.

    Unlike `torch.optim.Muon`, it follows autocast, since bfloat16 is slow on a CPU that emulates it.
    """

    def __init__(
        self, matrices: Iterable[Tensor], lr: float, weight_decay: float, momentum: float = 0.9
    ) -> None:
        super().__init__(matrices, {"lr": lr, "weight_decay": weight_decay, "momentum": momentum})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is None:
                    continue
                average = self.state[weight].setdefault("average", torch.zeros_like(weight))
                average.lerp_(weight.grad, 1 - group["momentum"])
                update = orthogonalize_matrix(weight.grad.lerp(average, group["momentum"]))
                weight.mul_(1 - group["lr"] * group["weight_decay"])
                weight.add_(update, alpha=-group["lr"] * 0.2 * max(weight.shape) ** 0.5)  # AdamW's step size
