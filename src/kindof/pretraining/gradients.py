"""The forward and backward pass into one flat gradient. With CUDA, it is one graph for each input size."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kindof.networks.transformer.matching import PaddedTargets
from kindof.pretraining.student import Student
from kindof.pretraining.views import ViewBatch
from kindof.system import distributed

_ALIGNMENT = 8  # elements; fused optimizers are faster on aligned gradients
_MAX_LOSS_COUNT = 32


class _StaticPass(NamedTuple):
    run: Callable[[], None]
    buffers: list[Tensor]  # its inputs


class GradientComputer:
    """Writes the gradients of `student`, which must be on `device`, averaged over the processes."""

    def __init__(self, student: Student, device: torch.device, dtype: torch.dtype, max_norm: float) -> None:
        self._student = student
        self._device = device
        self._dtype = dtype
        self._max_norm = max_norm
        parameters = [parameter for parameter in student.parameters() if parameter.requires_grad]
        lengths = [-(-parameter.numel() // _ALIGNMENT) * _ALIGNMENT for parameter in parameters]
        self._gradient = torch.zeros(sum(lengths), device=device)
        for parameter, part in zip(parameters, self._gradient.split(lengths), strict=True):
            parameter.grad = part[: parameter.numel()].view_as(parameter).detach()
        self._losses = torch.zeros(_MAX_LOSS_COUNT, device=device)
        self._loss_names: list[str] = []
        self._passes: dict[int, _StaticPass] = {}
        self._graph_pool: Any = None
        if device.type == "cuda":
            student.compile_regions()
            self._copy_stream = torch.cuda.Stream()

    def capture_graph(self, example: ViewBatch, teacher_embeddings: Tensor) -> None:
        """Compile and record the pass for batches shaped like `example`, unless that was done before."""
        size = example.pixels.shape[1]
        if size in self._passes:
            return
        buffers = [tensor.to(self._device, copy=True) for tensor in _list_tensors(example)]
        batch = ViewBatch(buffers[0], buffers[1], buffers[2], PaddedTargets(*buffers[3:]))
        embeddings = _gather_embeddings(teacher_embeddings, batch.embedding_rows, self._student)
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            self._run_pass(batch, embeddings)
            self._run_pass(batch, embeddings)
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, self._graph_pool, stream, capture_error_mode="thread_local"):
            self._run_pass(batch, embeddings)
        self._graph_pool = graph.pool()
        self._passes[size] = _StaticPass(graph.replay, [*buffers, embeddings])

    def compute_gradients(self, batch: ViewBatch, teacher_embeddings: Tensor) -> dict[str, Tensor]:
        """Set every `grad`, clipped, and return the losses and the gradient's norm without synchronizing.

        Args:
            batch: This process's views, on the CPU.
            teacher_embeddings: [R, E] on the device, which `batch.embedding_rows` index.
        """
        if self._device.type == "cuda":
            self._replay_graph(batch, teacher_embeddings)
        else:
            pixels, noise, rows, *targets = (tensor.to(self._device) for tensor in _list_tensors(batch))
            batch = ViewBatch(pixels, noise, rows, PaddedTargets(*targets))
            self._run_pass(batch, _gather_embeddings(teacher_embeddings, rows, self._student))
        self._gradient.nan_to_num_(0, 0, 0)
        if distributed.get_world_size() > 1:
            distributed.init_process_group().all_reduce(self._gradient)
            self._gradient /= distributed.get_world_size()
        norm = self._gradient.norm()
        self._gradient.mul_((self._max_norm / norm).clamp(max=1))
        return dict(zip(self._loss_names, self._losses.clone(), strict=False)) | {"gradient norm": norm}

    def _replay_graph(self, batch: ViewBatch, teacher_embeddings: Tensor) -> None:
        run, buffers = self._passes[batch.pixels.shape[1]]
        with torch.cuda.stream(self._copy_stream):  # overlaps the previous step
            tensors = [tensor.to(self._device, non_blocking=True) for tensor in _list_tensors(batch)]
        torch.cuda.current_stream().wait_stream(self._copy_stream)
        for tensor in tensors:
            tensor.record_stream(torch.cuda.current_stream())
        tensors.append(_gather_embeddings(teacher_embeddings, tensors[2], self._student))
        for buffer, tensor in zip(buffers, tensors, strict=True):
            buffer.copy_(tensor)
        run()

    def _run_pass(self, batch: ViewBatch, embeddings: Tensor) -> None:
        use_bf16 = self._dtype == torch.bfloat16
        with torch.autocast(self._device.type, torch.bfloat16, enabled=use_bf16, cache_enabled=False):
            losses = self._student(batch, embeddings)
        values = torch.stack([loss.float() for loss in losses.values()])
        self._gradient.zero_()
        values.sum().backward()
        self._losses[: len(values)].copy_(values.detach())
        self._loss_names = list(losses)


def _list_tensors(batch: ViewBatch) -> list[Tensor]:
    return [batch.pixels, batch.noise, batch.embedding_rows, *batch.targets]


def _gather_embeddings(table: Tensor, rows: Tensor, student: Student) -> Tensor:
    """Return [B, n, E] for the first of `rows` [B, N]. This runs outside the graph, so `table` may change."""
    return table[rows[:, : student.semantic_target_count].clamp(min=0)].float()
