"""OpenVINO execution. Compiled graphs are cached on disk, so later runs do not import PyTorch."""

import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import NDArray

from kindof.portable.box_ops import Floats
from kindof.portable.outputs import GraphOutputs
from kindof.runtime import openvino_cpu
from kindof.system import cache
from kindof.system.concurrency import map_threaded
from kindof.system.progress import log

if TYPE_CHECKING:
    from torch import nn

GraphFunction = Callable[[NDArray[Any]], dict[str, Floats]]  # from the input to the outputs by name
_FEATURES = "features"
_MAX_STREAMS = 2  # each takes about 100 MB, and twice that for a strict model
_MAX_CALLS_ON_STREAMS = 4  # sequential calls in a row, before the copy that uses all cores is loaded again
_UNLOAD_TIMEOUT = 5  # seconds to wait for a call that uses that copy


class CompiledGraph:
    """A graph compiled for this CPU. A call returns its outputs, keyed by `output_names`.

    `identity` is the cache key: it must cover the weights, the settings and the source code. `build_graph`
    returns an `openvino.Model`, and is called only on a cache miss.
    """

    def __init__(
        self,
        name: str,
        identity: object,
        build_graph: Callable[[], Any],
        size: int,
        *,
        use_fp32: bool,
        output_names: Sequence[str] = (_FEATURES,),
        threads: int | None = None,
    ) -> None:
        settings: dict[str, object] = {
            "PERFORMANCE_HINT": "LATENCY",
            "INFERENCE_PRECISION_HINT": "bf16" if openvino_cpu.has_bf16() and not use_fp32 else "f32",
        }
        self.key = cache.compute_cache_key(
            identity, size, output_names, settings, openvino_cpu.describe_platform()
        )
        self._path = cache.get_cache_directory("compiled") / f"{name.replace(' ', '-')}-{self.key}.blob"
        self._name = name
        self._build_graph = build_graph
        self._settings = settings | openvino_cpu.get_thread_settings(threads)
        self._output_names = output_names
        self._lock = threading.Lock()
        self._loaded: tuple[Any, GraphFunction] | None = None
        self._blob = cache.read_cache_entry(self._path) or self._compile()

    @property
    def is_loaded(self) -> bool:
        return self._loaded is not None

    @property
    def model(self) -> Any:
        """The `openvino.CompiledModel` that gives all cores to one call."""
        return self.load()[0]

    def load(self) -> tuple[Any, GraphFunction]:
        """Return `model` and the function that runs it, importing it if it is not loaded."""
        with self._lock:
            if self._loaded is None:
                try:
                    model = self._import_model(self._settings)
                    self._loaded = model, _create_request_pool(model, self._output_names, 1)
                except RuntimeError:
                    self._blob = self._compile()
            assert self._loaded is not None
            return self._loaded

    def unload(self) -> None:
        """Free the memory of `model`, once no call uses it."""
        with self._lock:
            self._loaded = None

    def __call__(self, inputs: NDArray[Any]) -> dict[str, Floats]:
        return self.load()[1](inputs)

    def compute_features(self, pixels: NDArray[np.uint8]) -> Floats:
        """Return a backbone graph's packed features for `pixels` [1, S, S, 3]."""
        return self(pixels)[_FEATURES]

    def compile_streams(self, stream_count: int) -> GraphFunction:
        """Return a copy that divides the cores among `stream_count` concurrent calls."""
        settings = self._settings | {"PERFORMANCE_HINT": "THROUGHPUT", "NUM_STREAMS": stream_count}
        return _create_request_pool(self._import_model(settings), self._output_names, stream_count)

    def _compile(self) -> memoryview:
        """Compile, load and cache the graph. Returns its blob, which an imported model cannot export."""
        log.info("Compiling the %s for this CPU, which is done once.", self._name)
        model = openvino_cpu.get_core().compile_model(self._build_graph(), "CPU", self._settings)
        self._loaded = model, _create_request_pool(model, self._output_names, 1)
        blob = model.export_model().getbuffer()
        cache.write_cache_entry(self._path, blob)
        return blob

    def _import_model(self, settings: dict[str, object]) -> Any:
        """Import the blob without copying it. The model must not outlive this object."""
        blob = openvino_cpu.openvino.Tensor(np.frombuffer(self._blob, np.uint8), shared_memory=True)
        return openvino_cpu.get_core().import_model(blob, "CPU", settings)


class OpenVinoEngine:
    """Runs `backbone` and then `model`. A single call uses all cores, and concurrent calls use a stream each.

    Cores that share one image synchronize at every layer, so separate streams give more throughput. The two
    modes need separate copies of the graphs. The first copy is freed when calls become concurrent, and loaded
    again only if they become sequential.
    """

    def __init__(self, backbone: CompiledGraph, model: CompiledGraph, threads: int | None) -> None:
        self.concurrency = min(_MAX_STREAMS, openvino_cpu.get_core_count(threads))
        self.backbone_key = backbone.key
        self._graphs = backbone, model
        self._multi_stream_graphs: list[GraphFunction] = []
        self._active_calls = 0
        self._sequential_calls = 0  # since the last concurrent one
        self._condition = threading.Condition()
        list(map_threaded(lambda graph: graph.load(), self._graphs, self.concurrency))

    def __call__(self, pixels: NDArray[np.uint8]) -> GraphOutputs[Floats]:
        return self.run_with(pixels, [])[0]

    def run_with(self, pixels: NDArray[np.uint8], others: Sequence[Self]) -> list[GraphOutputs[Floats]]:
        """Return the outputs of this engine and of `others`, which have its `backbone_key`, in one pass."""
        with ExitStack() as stack:
            graphs = [stack.enter_context(engine._select_graphs()) for engine in (self, *others)]
            run_backbone, _ = graphs[0]
            features = run_backbone(pixels)[_FEATURES]
            return [GraphOutputs(**run_model(features)) for _, run_model in graphs]

    @contextmanager
    def _select_graphs(self) -> Iterator[Sequence[GraphFunction]]:
        with self._condition:
            is_concurrent = self._active_calls > 0 and self.concurrency > 1
            if is_concurrent and not self._multi_stream_graphs:
                self._switch_to_streams()
            self._sequential_calls = 0 if is_concurrent else self._sequential_calls + 1
            is_sequential = self._graphs[0].is_loaded or self._sequential_calls > _MAX_CALLS_ON_STREAMS
            graphs = self._multi_stream_graphs if is_concurrent or not is_sequential else []
            self._active_calls += 1
        try:
            yield graphs or self._graphs
        finally:
            with self._condition:
                self._active_calls -= 1
                self._condition.notify_all()

    def _switch_to_streams(self) -> None:
        self._condition.wait_for(lambda: not self._active_calls or self._multi_stream_graphs, _UNLOAD_TIMEOUT)
        if not self._multi_stream_graphs:
            for graph in self._graphs:
                graph.unload()
            self._multi_stream_graphs = [graph.compile_streams(self.concurrency) for graph in self._graphs]


def _create_request_pool(model: Any, output_names: Sequence[str], request_count: int) -> GraphFunction:
    idle_requests: SimpleQueue[Any] = SimpleQueue()
    for _ in range(request_count):
        idle_requests.put(model.create_infer_request())

    def run_request(inputs: NDArray[Any]) -> dict[str, Floats]:
        request = idle_requests.get()
        try:
            results = request.infer([inputs], share_inputs=True)
            return dict(zip(output_names, results.to_tuple(), strict=True))
        finally:
            idle_requests.put(request)

    return run_request


def convert_module(module: "nn.Module", example: NDArray[Any]) -> Any:
    """Trace `module` into a graph that has its weights, and the input shape of `example`."""
    import torch
    import transformers

    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        with torch.no_grad(), warnings.catch_warnings(action="ignore"):  # tracing warns of every fixed shape
            return openvino_cpu.openvino.convert_model(
                module.eval(), example_input=torch.from_numpy(example), input=[example.shape]
            )
    finally:
        transformers.logging.set_verbosity(verbosity)
