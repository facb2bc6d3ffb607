"""TARO's diagnostic for sparsemax: the number of consecutive steps in which a query has no gradient."""

import torch
from matplotlib.figure import Figure
from torch import Tensor, nn

from kindof.heads import HeadOutput
from kindof.system import distributed
from kindof.training.scalar_log import LOG_INTERVAL_STEPS
from kindof.training.trainer import Trainer

_PLOTTED_EPOCHS = 3
_MAX_PLOTTED_STEPS = 5000
_LONG_STREAK_STEPS = 10


class GradientStreaks:
    """Logs and plots each query's objectness gradient. Its statistics are stored in the checkpoint."""

    def __init__(self, trainer: Trainer, stage_id: str, query_count: int, steps_per_epoch: int) -> None:
        self._trainer = trainer
        self._stage_id = stage_id
        self._gradient = torch.zeros(query_count, device=trainer.device)
        self._last_layer: object = None
        self._plotted_steps = min(_PLOTTED_EPOCHS * steps_per_epoch, _MAX_PLOTTED_STEPS)
        shapes = {
            "step": (),
            "streak": (query_count,),
            "longest": (query_count,),
            "history": (self._plotted_steps, query_count),
        }
        self._statistics = trainer.get_or_compute(
            f"{stage_id} gradients", lambda: {name: torch.zeros(shape) for name, shape in shapes.items()}
        )

    def observe_output(self, _head: nn.Module, _inputs: object, output: HeadOutput) -> None:
        """Forward hook for the head, which accumulates the gradient of the last decoder layer."""
        self._last_layer = layer = object()

        def add_gradient(gradient: Tensor) -> None:
            if self._last_layer is layer:
                self._gradient += gradient.abs().sum(dim=0)

        output.objectness.register_hook(add_gradient)

    def record_step(self) -> None:
        """Update the streaks with the gradient accumulated since the previous call."""
        statistics = self._statistics
        gradient = distributed.all_reduce_mean(self._gradient).cpu()
        step = int(statistics["step"])
        statistics["history"][step : step + 1] = gradient
        statistics["streak"] = torch.where(gradient == 0, statistics["streak"] + 1, 0)
        statistics["longest"] = statistics["longest"].maximum(statistics["streak"])
        statistics["step"] += 1
        self._gradient.zero_()
        if step % LOG_INTERVAL_STEPS == 0 or step + 1 == self._plotted_steps:
            self._log_streaks(step)
        if step + 1 == self._plotted_steps:
            self._plot_history()

    def write_summary(self) -> None:
        """Log the final streaks, and write the plot if the stage ended before it was due."""
        step_count = int(self._statistics["step"])
        if step_count < self._plotted_steps:
            self._plot_history()
        self._log_streaks(step_count)

    def _log_streaks(self, step: int) -> None:
        longest = self._statistics["longest"]
        tag = f"{self._stage_id}/zero gradient"
        long_count = (longest > _LONG_STREAK_STEPS).sum()
        self._trainer.log_scalar(f"{tag}, longest streak", longest.max(), step)
        self._trainer.log_scalar(f"{tag}, queries with a streak over {_LONG_STREAK_STEPS}", long_count, step)

    def _plot_history(self) -> None:
        if scalar_log := self._trainer.scalar_log:
            figure = Figure(figsize=(10, 4), layout="constrained")
            axes = figure.subplots()
            history = self._statistics["history"][: max(1, int(self._statistics["step"]))].T.numpy()
            image = axes.imshow(history**0.5, vmin=0, aspect="auto", cmap="Blues", interpolation="nearest")
            axes.set(xlabel="step", ylabel="query", title="Objectness gradient (white is zero)")
            figure.colorbar(image, label="square root of the magnitude")
            figure.savefig(scalar_log.directory / f"{self._stage_id} gradients.png")
