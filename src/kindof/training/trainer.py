"""The training loop: batch sharding, gradient accumulation, mixed precision, logs and checkpoints."""

import itertools
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from pickle import UnpicklingError
from typing import Any
from zipfile import BadZipFile, ZipFile

import numpy as np
import torch
from accelerate import Accelerator, DistributedDataParallelKwargs
from torch import Tensor, nn

from kindof.config import Recipe
from kindof.config.model_spec import CHECKPOINT_FILE
from kindof.errors import KindofError, translate_read_errors
from kindof.networks import Losses
from kindof.runtime.openvino_cpu import has_bf16
from kindof.system import distributed
from kindof.system.filesystem import write_atomically
from kindof.system.progress import track_progress
from kindof.training.inputs import SampleIndex
from kindof.training.optimizers import OptimizationPlan
from kindof.training.scalar_log import LOG_INTERVAL_STEPS, ScalarLog

CHECKPOINT_INTERVAL_SECONDS = 20
CHECKPOINT_TIME_RATIO = 30  # the interval is at least this multiple of the last checkpoint's write time
_FINISHED = -1  # replaces the step count of a finished stage

MicroBatch = Callable[[], Losses]
"""Runs one forward pass and returns its losses."""

MicroBatchLoader = Callable[[Iterator[list[SampleIndex]]], Iterator[list[MicroBatch]]]
"""Maps this process's shard of each batch to that step's micro-batches. It may prefetch."""


class Trainer:
    """Optimizes one module per stage. A step's batch and seed depend only on its stage and index.

    Raises:
        KindofError: If the process count does not divide `recipe.batch`, `device` is another process's, or
            `resume` is set and the checkpoint is damaged or has another `run_key`.
    """

    def __init__(
        self,
        model: nn.Module,
        recipe: Recipe,
        device: str,
        output_directory: Path,
        run_key: str,
        resume: bool,
    ) -> None:
        world_size = distributed.get_world_size()
        if recipe.batch % world_size:
            raise KindofError(
                f"{world_size} processes cannot share a batch of {recipe.batch} evenly;"
                " change the number of processes, or the recipe's batch"
            )
        self._model = model
        self._recipe = recipe
        self._checkpoint_path = output_directory / CHECKPOINT_FILE
        self._is_distributed = world_size > 1
        self.device = torch.device(device)
        if self._is_distributed:
            if self.device.index not in (None, distributed.get_local_rank()):
                raise KindofError("each process trains on the GPU of its local rank; omit --device")
            distributed.init_process_group()
        use_bf16 = recipe.precision == "mixed" and _supports_bf16(self.device)
        self.dtype = torch.bfloat16 if use_bf16 else torch.float32
        # Accelerator state is global to the process, so the run's device and precision are not passed to it.
        ddp_options = DistributedDataParallelKwargs(broadcast_buffers=False, find_unused_parameters=True)
        self._accelerator = Accelerator(
            device_placement=False,
            cpu=self._is_distributed and device == "cpu",
            kwargs_handlers=[ddp_options],
        )
        self._checkpoint: dict[str, Any] = {"run": run_key, "steps": {}, "optimizers": []}
        if resume and (stored := distributed.run_on_main_process(partial(self._read_checkpoint, run_key))):
            model.load_state_dict(stored.pop("model"))
            self._checkpoint = stored
        model.to(self.device)
        self.scalar_log: ScalarLog | None = None  # on the main process only

    def start_run(self) -> None:
        """Write the first checkpoint and open the log. No file is written before this call."""
        self._save_checkpoint()
        if distributed.is_main_process():
            self.scalar_log = ScalarLog(self._checkpoint_path.parent)

    def autocast(self) -> AbstractContextManager[Any]:
        """Return the autocast context for the run's device and precision."""
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.dtype == torch.bfloat16)

    def log_scalar(self, tag: str, value: float | Tensor, step: int = 0) -> None:
        """Write `value` to the TensorBoard log, if this is the main process."""
        if self.scalar_log:
            self.scalar_log.add_scalar(tag, float(value), step)

    def is_finished(self, stage_id: str) -> bool:
        """Return whether all steps of the stage have run."""
        return self._checkpoint["steps"].get(stage_id) == _FINISHED

    def get_or_compute(self, key: str, compute: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        """Return `compute()`, stored in the checkpoint under `key` since later weights would change it."""
        if key not in self._checkpoint:
            self._checkpoint[key] = compute()
        return self._checkpoint[key]

    def fit_module(
        self,
        stage_id: str,
        module: nn.Module,
        compute_losses: Callable[[Sequence[int]], Losses],
        plan: OptimizationPlan,
    ) -> None:
        """Train `module` with one micro-batch per step. `compute_losses` takes a shard's item indices."""

        def load_micro_batches(shards: Iterator[list[SampleIndex]]) -> Iterator[list[MicroBatch]]:
            return ([partial(compute_losses, [sample.index for sample in shard])] for shard in shards)

        self.run_stage(stage_id, module.train(), load_micro_batches, plan)

    def run_stage(
        self, stage_id: str, module: nn.Module, load_micro_batches: MicroBatchLoader, plan: OptimizationPlan
    ) -> None:
        """Run the remaining steps of `plan`, and leave `module` in evaluation mode.

        Raises:
            KindofError: If the gradient norm is not finite.
        """
        if not self.is_finished(stage_id):
            self._run_steps(stage_id, module, load_micro_batches, plan)
        module.eval()
        if self._is_distributed:  # running statistics differ between processes until here
            buffers = list(module.buffers())
            main_buffers = distributed.run_on_main_process(lambda: [buffer.cpu() for buffer in buffers])
            for buffer, main_buffer in zip(buffers, main_buffers, strict=True):
                buffer.copy_(main_buffer)

    def _run_steps(
        self, stage_id: str, module: nn.Module, load_micro_batches: MicroBatchLoader, plan: OptimizationPlan
    ) -> None:
        first_step = self._checkpoint["steps"].get(stage_id, 0)
        seed = zlib.crc32(f"{self._recipe.seed} {stage_id}".encode())
        optimizers = [self._accelerator.prepare(optimizer) for optimizer in plan.optimizers]
        if first_step:
            for optimizer, optimizer_state in zip(optimizers, self._checkpoint["optimizers"], strict=True):
                optimizer.load_state_dict(optimizer_state)
        criterion: nn.Module = _WeightedLoss(module, self._recipe.get_loss_weight)
        if self._is_distributed:
            criterion = self._accelerator.prepare_model(criterion, device_placement=False)

        shards = itertools.islice(_iterate_shards(plan, seed), first_step, plan.step_count)
        description = f"Training the {stage_id}"
        steps = track_progress(load_micro_batches(shards), description, plan.step_count - first_step)
        checkpoint_deadline = time.monotonic() + CHECKPOINT_INTERVAL_SECONDS
        for step, micro_batches in enumerate(steps, first_step):
            torch.manual_seed(seed + step)
            losses = self._accumulate_gradients(criterion, micro_batches)
            if not self._accelerator.clip_grad_norm_(module.parameters(), plan.max_gradient_norm).isfinite():
                raise KindofError(
                    f"training the {stage_id} diverged at step {step}; lower the recipe's learning rate"
                )
            learning_rate = plan.get_learning_rate(step)
            for optimizer in optimizers:
                for group in optimizer.param_groups:
                    group["lr"] = learning_rate * group.get("lr_multiplier", 1)
                with self.autocast():
                    optimizer.step()
                optimizer.zero_grad()

            if step % LOG_INTERVAL_STEPS == 0:
                self.log_scalar(f"{stage_id}/learning rate", learning_rate, step)
                for name, loss in losses.items():
                    self.log_scalar(f"{stage_id}/{name}", loss, step)
            is_last_step = step + 1 == plan.step_count
            if is_last_step or time.monotonic() > checkpoint_deadline:
                start_time = time.monotonic()
                self._checkpoint["steps"][stage_id] = _FINISHED if is_last_step else step + 1
                self._checkpoint["optimizers"] = [optimizer.state_dict() for optimizer in optimizers]
                self._save_checkpoint()
                min_interval = CHECKPOINT_TIME_RATIO * (time.monotonic() - start_time)
                checkpoint_deadline = start_time + max(CHECKPOINT_INTERVAL_SECONDS, min_interval)
        if self._is_distributed:
            self._accelerator.free_memory()  # removes this stage's gradient hooks

    def _accumulate_gradients(self, criterion: nn.Module, micro_batches: Sequence[MicroBatch]) -> Losses:
        """Backpropagate `criterion` on `micro_batches`, synchronizing in the last. Return the mean losses."""
        count = len(micro_batches)
        mean_losses: Losses = {}
        for micro_batch in micro_batches:
            with nullcontext() if micro_batch is micro_batches[-1] else self._accelerator.no_sync(criterion):
                with self.autocast():
                    total_loss, losses = criterion(micro_batch)
                self._accelerator.backward(total_loss / count)
            mean_losses = {name: mean_losses.get(name, 0) + loss / count for name, loss in losses.items()}
        return mean_losses

    def _save_checkpoint(self) -> None:
        if distributed.is_main_process():
            with write_atomically(self._checkpoint_path) as temporary_path, temporary_path.open("wb") as file:
                torch.save(self._checkpoint | {"model": self._model.state_dict()}, file)

    def _read_checkpoint(self, run_key: str) -> dict[str, Any] | None:
        path = self._checkpoint_path
        if not path.exists():
            return None
        error_message = f"{path} is damaged; start again with --overwrite"
        with translate_read_errors(error_message, RuntimeError, UnpicklingError, EOFError, BadZipFile):
            with ZipFile(path) as archive:  # PyTorch writes checksums but does not verify them
                if archive.testzip():
                    raise ValueError("its checksum is wrong")
            stored = torch.load(path, map_location="cpu", weights_only=True)
        if stored["run"] != run_key:
            raise KindofError(
                f"the run in {path.parent} had other data or options (key {stored['run']}, not {run_key});"
                " repeat its command with --resume, or start again with --overwrite"
            )
        return stored


class _WeightedLoss(nn.Module):
    """Runs a micro-batch inside `forward`, which DistributedDataParallel requires, and sums its losses."""

    def __init__(self, module: nn.Module, get_loss_weight: Callable[[str], float]) -> None:
        super().__init__()
        self.trained_module = module
        self._get_loss_weight = get_loss_weight

    def forward(self, micro_batch: MicroBatch) -> tuple[Tensor, Losses]:
        losses = micro_batch()
        total_loss = torch.stack([self._get_loss_weight(name) * loss for name, loss in losses.items()]).sum()
        return total_loss, {name: loss.detach() for name, loss in losses.items()}


def _supports_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and has_bf16()


def _iterate_shards(plan: OptimizationPlan, seed: int) -> Iterator[list[SampleIndex]]:
    """Yield this process's shard of each batch. A sample's seed does not depend on the process count."""
    generators = (np.random.default_rng([seed, epoch]) for epoch in itertools.count())
    indices = (index for generator in generators for index in generator.permutation(plan.item_count))
    samples = (SampleIndex(int(index), seed * 2**31 + position) for position, index in enumerate(indices))
    while True:
        yield list(itertools.islice(samples, plan.batch_size))[distributed.get_shard_slice()]
