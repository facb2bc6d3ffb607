"""CUDA graph execution. Launching the model's many small kernels takes longer than running them."""

import gc
import threading
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from kindof.model.module import Model
from kindof.networks.backbones.features import Features
from kindof.networks.build import FrozenBackbone
from kindof.portable.outputs import GraphOutputs
from kindof.runtime.devices import get_cuda_concurrency
from kindof.runtime.torch_engine import map_tensors

Result = TypeVar("Result")

_CAPTURE_LOCK = threading.Lock()  # PyTorch captures one graph at a time in a process
_WARM_UP_RUNS = 2  # kernel selection and allocation happen in these runs, and cannot be captured


class CudaGraphEngine:
    """Runs `backbone` in fp16 unless `use_fp32`, then `model` in fp32. Without `model`, returns features."""

    def __init__(
        self,
        backbone: FrozenBackbone,
        model: Model | None,
        size: int,
        device: str,
        use_fp32: bool,
        threads: int | None = None,
    ) -> None:
        self.concurrency = get_cuda_concurrency(threads)
        pixels = torch.zeros(1, size, size, 3, dtype=torch.uint8, device=device)
        self._device = pixels.device  # includes the index, because the current GPU is per thread
        self._lock = threading.Lock()
        backbone.to(device).fix_input_size(size)
        for layer in backbone.modules():
            if not use_fp32 and isinstance(layer, nn.Linear | nn.Conv2d):
                layer.half()  # otherwise each replay would convert the weights

        def extract_features(pixels: Tensor) -> Tensor:
            with torch.autocast("cuda", torch.float16, enabled=not use_fp32, cache_enabled=False):
                return backbone(pixels)

        model = model and model.to(device)
        without_autocast = torch.autocast("cuda", enabled=False)  # overrides the caller's context
        with _CAPTURE_LOCK, torch.cuda.device(device), torch.inference_mode(), without_autocast:
            gc.collect()  # freeing an old graph during a capture would invalidate the capture
            self._backbone_graph = _CapturedGraph(extract_features, pixels)
            features = self._backbone_graph.replay()
            self._compute_outputs = _capture_model(model, features) if model else lambda: features

    def __call__(self, pixels: NDArray[np.uint8]) -> Any:
        with self._lock, torch.cuda.device(self._device), torch.inference_mode():
            self._backbone_graph.replay(torch.from_numpy(pixels))
            pinned = map_tensors(self._compute_outputs(), lambda tensor: tensor.to("cpu", non_blocking=True))
            torch.cuda.current_stream().synchronize()
        return map_tensors(pinned, Tensor.numpy)


def _capture_model(model: Model, features: Tensor) -> Callable[[], GraphOutputs[Tensor]]:
    """Capture `model` on the `features` buffer as one graph, or as two with a dynamic NMS between them."""
    if model.network.has_static_shapes:
        return _CapturedGraph(lambda: model(features)).replay
    network = model.decoder_network
    candidate_graph = _CapturedGraph(lambda: network.box_decoder(features))
    example = network.box_decoder.select_proposals(candidate_graph.replay())

    def score_proposals(*tensors: Tensor) -> GraphOutputs[Tensor]:
        return model.score_queries(network.decode_queries(Features(features), example.with_tensors(*tensors)))

    output_graph = _CapturedGraph(score_proposals, *example.to_tensors())
    return lambda: output_graph.replay(
        *network.box_decoder.select_proposals(candidate_graph.replay()).to_tensors()
    )


class _CapturedGraph(Generic[Result]):
    """A CUDA graph of `function`. Its buffers are static, so a result is valid until the next replay."""

    def __init__(self, function: Callable[..., Result], *inputs: Tensor) -> None:
        self._function = function  # keeps the captured weights alive
        self._input_buffers = inputs
        self._graph = torch.cuda.CUDAGraph()
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for _ in range(_WARM_UP_RUNS):
                function(*inputs)
        # As in torch.compile, cuBLAS must allocate its workspace from this graph's memory pool. A shared
        # workspace would be freed with any other graph that used this stream.
        torch._C._cuda_clearCublasWorkspaces()
        # thread_local lets other threads predict during the capture.
        with torch.cuda.graph(self._graph, stream=stream, capture_error_mode="thread_local"):
            self._result = function(*inputs)
        torch._C._cuda_clearCublasWorkspaces()

    def replay(self, *inputs: Tensor) -> Result:
        """Run the graph on `inputs`, or without arguments on the buffers' current contents."""
        for buffer, tensor in zip(self._input_buffers, inputs, strict=False):
            buffer.copy_(tensor)
        self._graph.replay()
        return self._result
