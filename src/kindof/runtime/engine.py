"""Builds the engine that suits a model and a device. PyTorch and OpenVINO are imported only when needed."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol, get_args

import numpy as np
from numpy.typing import NDArray

from kindof.config.model_spec import WEIGHTS_FILE, BackboneSpec, ModelSpec
from kindof.errors import KindofError, translate_read_errors
from kindof.model.files import find_quantization_ranges, read_ranges
from kindof.portable.box_ops import Floats
from kindof.portable.outputs import OUTPUT_NAMES, GraphOutputs
from kindof.system.cache import compute_source_digest
from kindof.system.extras import require_train_extra
from kindof.system.filesystem import compute_cache_key, compute_file_digest

if TYPE_CHECKING:
    from kindof.heads import Head
    from kindof.model.module import Model
    from kindof.networks.build import FrozenBackbone
    from kindof.runtime.openvino_engine import CompiledGraph

Precision = Literal["int8", "bf16", "fp32"]

# The code that each cached graph is traced from. Editing it invalidates the cache entry.
_PASS_SOURCES = ("runtime.graph_passes", "runtime.graph_serialization", "runtime.quantization")
_BACKBONE_SOURCES = ("networks.backbones", "networks.build", *_PASS_SOURCES)
_MODEL_SOURCES = ("model.module", "networks", "heads", "portable.outputs", *_PASS_SOURCES)
_MODEL_PREFIXES = ("network.", "namer.")  # of the names of int8 ranges that are not the backbone's


class EngineOptions(NamedTuple):
    """The arguments of `Detector.load` that affect the engine, with their defaults resolved."""

    size: int
    device: str
    compiled: bool
    threads: int | None
    precision: Precision
    namer_path: Path | None
    head_class: "type[Head] | None"


class ModelEngine(Protocol):
    """A thread-safe function from uint8 pixels [1, H, W, 3] to the model's outputs."""

    concurrency: int  # the number of concurrent calls that saturate the device

    def __call__(self, pixels: NDArray[np.uint8]) -> GraphOutputs[Floats]: ...


def build_backbone_engine(spec: BackboneSpec, size: int, device: str) -> Callable[[NDArray[Any]], Floats]:
    """Return a function from uint8 pixels [1, size, size, 3] to packed features. It is never quantized."""
    if device == "cpu":
        return _compile_backbone(spec, size, "bf16", None, {}).compute_features
    if device.startswith("cuda"):
        from kindof.runtime.cuda_graph_engine import CudaGraphEngine

        return CudaGraphEngine(_build_backbone(spec), None, size, device, use_fp32=False)
    from kindof.runtime.torch_engine import TorchEngine

    return TorchEngine([_build_backbone(spec)], device)


def build_model_engine(directory: Path, spec: ModelSpec, options: EngineOptions) -> ModelEngine:
    """Return the engine for the model in `directory`. No layer after the backbone runs in bf16.

    Raises:
        KindofError: A file of the model is damaged, or the engine needs PyTorch, which is not installed.
    """
    feature = f"a model of the {spec.recipe.name} recipe" if options.compiled else "--pytorch"
    with require_train_extra(feature):
        return _select_engine(directory, spec, options)


def _select_engine(directory: Path, spec: ModelSpec, options: EngineOptions) -> ModelEngine:
    size, device, threads, precision = options.size, options.device, options.threads, options.precision
    if precision not in get_args(Precision):
        raise KindofError(f"no precision '{precision}'; choose from: {', '.join(get_args(Precision))}")
    weights_path = directory / WEIGHTS_FILE
    with translate_read_errors(weights_path):
        digests = [compute_file_digest(path) for path in (weights_path, options.namer_path) if path]

    def load_model() -> "Model":
        from kindof.model.module import Model

        return Model.load(directory, spec, options.namer_path, options.head_class)

    if device == "mps" or not options.compiled or not spec.recipe.is_compilable or options.head_class:
        from kindof.runtime.torch_engine import TorchEngine

        model = load_model()
        modules = [_build_backbone(spec.backbone), model] if spec.recipe.has_frozen_features else [model]
        return TorchEngine(modules, device, threads)
    if device.startswith("cuda"):
        from kindof.runtime.cuda_graph_engine import CudaGraphEngine

        use_fp32 = precision == "fp32"
        return CudaGraphEngine(_build_backbone(spec.backbone), load_model(), size, device, use_fp32, threads)
    from kindof.runtime.graph_archive import compute_graph_digests, describe_head, describe_network
    from kindof.runtime.openvino_cpu import is_x86
    from kindof.runtime.openvino_engine import CompiledGraph, OpenVinoEngine, convert_module
    from kindof.runtime.transformer_graphs import build_model_graph

    ranges = read_ranges(directory) if precision == "int8" and spec.backbone.vit and is_x86() else {}
    backbone_ranges = {name: value for name, value in ranges.items() if not name.startswith(_MODEL_PREFIXES)}
    backbone = _compile_backbone(spec.backbone, size, precision, threads, backbone_ranges)

    def build_graph() -> Any:
        if spec.backbone.vit:
            feature_shape = backbone.model.output(0).get_shape()
            return build_model_graph(directory, spec, options.namer_path, feature_shape, ranges).graph
        pixels = np.random.default_rng(0).integers(256, size=(1, size, size, 3), dtype=np.uint8)
        return convert_module(load_model(), backbone.compute_features(pixels))

    if spec.backbone.vit:
        parts = describe_network(spec), describe_head(spec, options.namer_path)
        digests += compute_graph_digests(parts, directory)
    settings = spec.model_dump_json(exclude={"default_precision"})
    identity = digests, settings, _digest_ranges(ranges), compute_source_digest(*_MODEL_SOURCES)
    graph = CompiledGraph(
        "model", identity, build_graph, size, use_fp32=True, output_names=OUTPUT_NAMES, threads=threads
    )
    return OpenVinoEngine(backbone, graph, threads)


def compute_feature_source_digest(spec: BackboneSpec, device: str) -> str:
    """Return a digest of the code and the graph that compute the features of `spec`, for cache keys."""
    engine_sources = ["runtime.cuda_graph_engine"] if device.startswith("cuda") else []
    source_digest = compute_source_digest(*_BACKBONE_SOURCES, "portable.image_io", *engine_sources)
    return compute_cache_key(source_digest, _digest_backbone_graph(spec))


def _digest_backbone_graph(spec: BackboneSpec) -> list[str]:
    """Two models with the same backbone weights share cache entries only if their stored graphs are equal."""
    if spec.weights_path is None:
        return []
    from kindof.runtime.graph_archive import compute_graph_digests, describe_backbone

    return compute_graph_digests([describe_backbone(spec)], spec.weights_path.parent)


def _digest_ranges(ranges: Mapping[str, Floats]) -> str:
    return compute_cache_key([(name, ranges[name].tobytes()) for name in sorted(ranges)])


def _compile_backbone(
    spec: BackboneSpec, size: int, precision: Precision, threads: int | None, ranges: Mapping[str, Floats]
) -> "CompiledGraph":
    """Return the backbone of `spec` compiled in `precision`, or in the next higher supported one.

    A fine-tuned backbone is quantized with `ranges`, and a stock one with those that are shipped for it.
    """
    from kindof.runtime.openvino_cpu import has_int8
    from kindof.runtime.openvino_engine import CompiledGraph, convert_module
    from kindof.runtime.transformer_graphs import build_backbone_graph

    use_stock_ranges = precision == "int8" and not spec.vit and has_int8()
    ranges_path = find_quantization_ranges(spec) if use_stock_ranges else None

    def build_graph() -> Any:
        if spec.vit:
            return build_backbone_graph(spec, size, ranges).graph
        from kindof.networks.backbones.dinov2 import Backbone

        backbone = Backbone(spec)
        pixels = np.zeros((1, size, size, 3), np.uint8)
        return convert_module(backbone.quantize(ranges_path) if ranges_path else backbone, pixels)

    name = "int8 backbone" if ranges or ranges_path else "backbone"
    ranges_digest = compute_file_digest(ranges_path) if ranges_path else _digest_ranges(ranges)
    identity = spec, ranges_digest, _digest_backbone_graph(spec), compute_source_digest(*_BACKBONE_SOURCES)
    return CompiledGraph(name, identity, build_graph, size, use_fp32=precision == "fp32", threads=threads)


def _build_backbone(spec: BackboneSpec) -> "FrozenBackbone":
    from kindof.networks.build import build_backbone

    return build_backbone(spec)
