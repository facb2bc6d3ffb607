"""Layer-wise AdamW for the backbone and the small tensors, and Muon for the other matrices."""

from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor

from kindof.config.pretraining import PretrainingConfig
from kindof.pretraining.student import Student
from kindof.training.optimizers import Muon

_MIN_MUON_SIDE = 32
_EMBEDDING_DEPTH = 2  # the patch embedding and the class token have the rate of this block
_ADAM_LAYER_NAMES = {
    *("offsets", "weights", "classifier"),
    *("candidate_classifier", "first_layer_classifier", "token_projection"),
}


def build_optimizers(student: Student, config: PretrainingConfig) -> list[torch.optim.Optimizer]:
    """Return the optimizers of the trainable parameters. Each group's `peak_lr` is its highest rate."""
    block_count = len(student.backbone.blocks)
    adam_groups = defaultdict(list)
    matrices = []
    for name, parameter in student.named_parameters():
        if not parameter.requires_grad:
            continue
        parts = name.split(".")
        rate = config.learning_rate * (config.offset_lr_multiplier if "offsets" in parts else 1)
        is_matrix = parameter.ndim > 1 and min(parameter.flatten(1).shape) >= _MIN_MUON_SIDE
        if parts[0] == "backbone" and parts[1] != "stem":
            depth = block_count if parts[1] == "norm" else min(_EMBEDDING_DEPTH, block_count)
            depth = int(parts[2]) + 1 if parts[1] == "blocks" else depth
            rate = config.backbone_learning_rate * config.layer_decay ** (block_count - depth)
        elif is_matrix and _ADAM_LAYER_NAMES.isdisjoint(parts):
            matrices.append(parameter)
            continue
        adam_groups[rate, config.weight_decay if parameter.ndim in (2, 4) else 0].append(parameter)
    groups = [
        {"params": parameters, "peak_lr": rate, "weight_decay": weight_decay}
        for (rate, weight_decay), parameters in adam_groups.items()
    ]
    return [
        torch.optim.AdamW(groups, betas=config.adam_betas, fused=True),
        BatchedMuon(matrices, config.muon_learning_rate, config.weight_decay, config.muon_momentum),
    ]


class BatchedMuon(Muon):
    """`Muon` with one update for all matrices of a shape. A convolution's kernel is flattened to a matrix."""

    def __init__(self, matrices: Iterable[Tensor], lr: float, weight_decay: float, momentum: float) -> None:
        by_shape = defaultdict(list)
        for matrix in matrices:
            by_shape[matrix.flatten(1).shape].append(matrix)
        groups = [{"params": group, "peak_lr": lr} for group in by_shape.values()]
        super().__init__(groups, lr, weight_decay, momentum)  # type: ignore[arg-type]

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            weights = group["params"]
            gradients = torch.stack([weight.grad.flatten(1) for weight in weights])
            state = self.state[weights[0]]
            if "average" not in state:
                state["average"] = torch.zeros_like(gradients)
            average = state["average"].lerp_(gradients, 1 - group["momentum"])
            stacked = _orthogonalize_matrices(gradients.lerp(average, group["momentum"]))
            updates = [update.view(weight.shape) for update, weight in zip(stacked, weights, strict=True)]
            torch._foreach_mul_(weights, 1 - group["lr"] * group["weight_decay"])
            torch._foreach_add_(weights, updates, alpha=-group["lr"] * 0.2 * max(stacked.shape[1:]) ** 0.5)


def _orthogonalize_matrices(matrices: Tensor) -> Tensor:
    """Apply `orthogonalize_matrix` to each of `matrices` [n, rows, columns], in bfloat16 with CUDA."""
    is_tall = matrices.shape[1] > matrices.shape[2]
    x = matrices.mT if is_tall else matrices
    x = x / x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    x = x.bfloat16() if x.is_cuda else x
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return (x.mT if is_tall else x).float().contiguous()
