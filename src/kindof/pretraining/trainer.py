"""The pretraining loop: its clock, checkpoints, logs and interruption."""

import itertools
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from kindof.config import ModelSpec
from kindof.errors import KindofError
from kindof.pretraining import schedule
from kindof.pretraining.gradients import GradientComputer
from kindof.pretraining.optimizers import build_optimizers
from kindof.pretraining.student import Student
from kindof.pretraining.views import BatchPlan, ImagePool, ViewBatch, ViewBatches
from kindof.system import distributed
from kindof.system.progress import log
from kindof.system.threads import get_thread_limit
from kindof.training.trainer import CHECKPOINT_INTERVAL_SECONDS, CHECKPOINT_TIME_RATIO, Trainer


class Pretrainer(Trainer):
    """Optimizes `student` through one schedule. With a budget of views, a step depends only on its index.

    Raises:
        KindofError: As `Trainer` does.
    """

    def __init__(
        self, student: Student, spec: ModelSpec, device: str, directory: Path, run_key: str, resume: bool
    ) -> None:
        self.student = student
        self.spec = spec
        self.config = config = spec.recipe.pretraining
        self.profile = config.cuda if device.startswith("cuda") else config.cpu
        student.freeze_blocks(self.profile.frozen_fraction)
        recipe = spec.recipe.model_copy(update={"batch": self.profile.batch})
        super().__init__(student, recipe, device, directory, run_key, resume)
        self._gradients = GradientComputer(student, self.device, self.dtype, config.max_gradient_norm)
        self._optimizers = build_optimizers(student, config)
        for optimizer, state in zip(self._optimizers, self._checkpoint["optimizers"], strict=False):
            optimizer.load_state_dict(state)
        self._clock = self._checkpoint.setdefault("clock", {"step": 0, "training": 0.0, "labelling": 0.0})
        self._checkpoint_deadline = 0.0
        self._statistics: list[dict[str, Tensor]] = []

    @property
    def view_count(self) -> int:
        """The views that all processes have trained on."""
        return self._clock["step"] * self.profile.batch

    @property
    def progress(self) -> float:
        """The used fraction of the budget, which is equal on all processes."""
        return self._compute_progress(self._clock["step"])

    def log_scalar(self, tag: str, value: float | Tensor, step: int = 0) -> None:
        """Write `value` to the TensorBoard log, by default at the current view count."""
        super().log_scalar(tag, value, step or self.view_count)

    def get_or_compute(self, key: str, compute: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        """Return the checkpoint's entry `key`. A new one is saved, and counts as labelling time."""
        if key not in self._checkpoint:
            start_time = time.monotonic()
            self._checkpoint[key] = compute()
            self._clock["labelling"] += max(distributed.gather_results(lambda: time.monotonic() - start_time))
            self._save_checkpoint()
        return self._checkpoint[key]

    def train_until(
        self, end: float, pools: list[ImagePool], embeddings: Tensor, validate: Callable[[], None]
    ) -> None:
        """Train until `progress` reaches `end`, and save a checkpoint.

        Args:
            end: A fraction of the budget. If it is already reached, nothing runs.
            pools: The training images.
            embeddings: [R, E], the teacher's embeddings that their targets index.
            validate: Called at `validation_count` evenly spaced fractions, except the last.

        Raises:
            KindofError: An image cannot be read, or training diverges.
            KeyboardInterrupt: After the current step is finished and saved.
        """
        if self.progress >= end:
            return
        embeddings = embeddings.to(self.device)
        dataset = ViewBatches(pools, self._recipe.transformer.losses.max_targets, self.config.augmentation)
        if self.device.type == "cuda":
            self._capture_graphs(dataset, embeddings)
        last_time = time.monotonic()
        previous_step_event = None
        with _defer_interrupt() as interrupt:
            for batch in self._build_loader(dataset):
                validation_index = int(self.progress * self.config.validation_count)
                self._run_step(_unwrap_batch(batch), embeddings)
                if self.device.type == "cuda":  # keeps the clock at most one step ahead of the GPU
                    if previous_step_event:
                        previous_step_event.synchronize()
                    previous_step_event = torch.cuda.current_stream().record_event()
                now = time.monotonic()
                status = torch.tensor([now - last_time, float(interrupt.is_set())])
                seconds, interrupted_fraction = distributed.all_reduce_mean(status).tolist()
                last_time = now
                self._clock["training"] += seconds
                is_finished = self.progress >= end
                if is_finished or self._clock["step"] % self.profile.log_steps == 0:
                    self._log_statistics()
                if is_finished or interrupted_fraction or now > self._checkpoint_deadline:
                    self._save_checkpoint()
                if interrupted_fraction:
                    log.info("Stopped after %d views; continue with --resume.", self.view_count)
                    raise KeyboardInterrupt
                if self.progress < 1 and int(self.progress * self.config.validation_count) > validation_index:
                    validate()
                if is_finished:
                    break
        if interrupt.is_set():
            raise KeyboardInterrupt

    def _compute_progress(self, step: int) -> float:
        view_count = step * self.profile.batch
        return schedule.compute_progress(
            self.config, view_count, self._clock["training"], self._clock["labelling"]
        )

    def _capture_graphs(self, dataset: ViewBatches, embeddings: Tensor) -> None:
        plan = schedule.plan_batch(self.spec, self.profile, step=0, progress=0)
        view_sizes = [view_size for phase in self.profile.phases for view_size in phase.sizes]
        sizes = sorted({schedule.compute_view_size(self.spec, size) for size in view_sizes}, reverse=True)
        log.info("Preparing CUDA graphs for sizes %s.", ", ".join(map(str, sizes)))
        for size in sizes:
            self._gradients.capture_graph(_unwrap_batch(dataset[plan._replace(size=size)]), embeddings)

    def _build_loader(self, dataset: ViewBatches) -> DataLoader[ViewBatch | KindofError]:
        def iterate_plans() -> Iterator[BatchPlan]:
            for step in itertools.count(self._clock["step"]):
                yield schedule.plan_batch(self.spec, self.profile, step, self._compute_progress(step))

        # Processes with equal worker counts prefetch a plan at the same progress, so they choose one size.
        spare_cores = (get_thread_limit() or (os.cpu_count() or 1) // distributed.get_local_world_size()) - 1
        worker_count = min(self.profile.max_workers, *distributed.gather_results(lambda: max(1, spare_cores)))
        return DataLoader(
            dataset,
            batch_size=None,
            sampler=iterate_plans(),
            num_workers=worker_count,
            pin_memory=self.device.type == "cuda",
            worker_init_fn=_ignore_interrupt,
            generator=torch.Generator(),
        )

    def _run_step(self, batch: ViewBatch, embeddings: Tensor) -> None:
        self._statistics.append(self._gradients.compute_gradients(batch, embeddings))
        multiplier = schedule.compute_lr_multiplier(self.config, self._clock["step"], self.progress)
        for optimizer in self._optimizers:
            for group in optimizer.param_groups:
                group["lr"] = multiplier * group["peak_lr"]
            optimizer.step()
        self._clock["step"] += 1

    def _log_statistics(self) -> None:
        rows = torch.stack([torch.stack(list(step.values())) for step in self._statistics])
        means = dict(zip(self._statistics[0], rows.nanmean(dim=0).tolist(), strict=True))
        self._statistics.clear()
        for name, value in means.items():
            self.log_scalar(f"pretraining/{name}", value)
        if not means.pop("gradient norm") > 0:  # non-finite gradients are replaced by 0
            raise KindofError(f"pretraining diverged after {self.view_count} views; lower its learning rates")
        message = "Pretraining: %.0f%%, %d views, %.1f views a second, loss %.2f"
        speed = self.view_count / self._clock["training"]
        log.info(message, 100 * self.progress, self.view_count, speed, sum(means.values()))

    def _save_checkpoint(self) -> None:
        start_time = time.monotonic()
        self._checkpoint["optimizers"] = [optimizer.state_dict() for optimizer in self._optimizers]
        super()._save_checkpoint()
        min_interval = CHECKPOINT_TIME_RATIO * (time.monotonic() - start_time)
        self._checkpoint_deadline = start_time + max(CHECKPOINT_INTERVAL_SECONDS, min_interval)


def _unwrap_batch(batch: ViewBatch | KindofError) -> ViewBatch:
    if isinstance(batch, KindofError):
        raise batch
    return batch


def _ignore_interrupt(_worker_index: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)


@contextmanager
def _defer_interrupt() -> Iterator[threading.Event]:
    """Yield an event that the first Ctrl-C sets instead of raising, so that no update is half applied."""
    event = threading.Event()
    is_main_thread = threading.current_thread() is threading.main_thread()
    if not is_main_thread or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield event
        return

    def set_event(*_: object) -> None:
        # Under torchrun, a process gets one signal from the terminal and another from the launcher.
        if event.is_set() and distributed.get_world_size() == 1:
            raise KeyboardInterrupt
        event.set()

    signal.signal(signal.SIGINT, set_event)
    try:
        yield event
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
