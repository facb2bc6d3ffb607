"""Builds a transformer model's two OpenVINO graphs for one input size, from its files and without PyTorch."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kindof.config.model_spec import RANGES_FILE, WEIGHTS_FILE, BackboneSpec, ModelSpec, describe_damaged_file
from kindof.config.weights import read_weights
from kindof.errors import translate_read_errors
from kindof.portable.box_ops import Floats
from kindof.runtime import graph_passes
from kindof.runtime.graph_archive import describe_backbone, describe_head, describe_network, load_graph
from kindof.runtime.openvino_cpu import get_core, get_thread_settings, openvino
from kindof.runtime.quantization import estimate_range


class BoundGraph(NamedTuple):
    """A graph with weights and static shapes."""

    graph: Any  # an `openvino.Model`
    layer_inputs: dict[str, graph_passes.LayerInput]  # of the layers that can run in int8


def build_backbone_graph(spec: BackboneSpec, size: int, ranges: Mapping[str, Floats]) -> BoundGraph:
    """Return the graph from pixels [1, size, size, 3] to features. The layers in `ranges` run in int8."""
    assert spec.weights_path is not None
    weights = read_weights(spec.weights_path, spec.revision)
    graph = load_graph(describe_backbone(spec), spec.weights_path.parent, weights, [(1, size, size, 3)])
    with translate_read_errors(describe_damaged_file(spec.weights_path.with_name(RANGES_FILE))):
        return BoundGraph(graph, graph_passes.convert_layers(graph, weights, ranges, spec.int8_smoothing))


def build_model_graph(
    directory: Path,
    spec: ModelSpec,
    namer_path: Path | None,
    feature_shape: Sequence[int],
    ranges: Mapping[str, Floats],
) -> BoundGraph:
    """Return the graph from features to `GraphOutputs`. The layers in `ranges` run in int8."""
    weights = read_weights(directory / WEIGHTS_FILE)
    if namer_path:
        weights |= {f"namer.{name}": tensor for name, tensor in read_weights(namer_path).items()}
    network = load_graph(describe_network(spec), directory, weights, [feature_shape])
    query_shapes = [output.get_shape() for output in network.outputs]
    head = load_graph(describe_head(spec, namer_path), directory, weights, query_shapes)
    graph = graph_passes.join_graphs(network, head)
    smoothing = spec.backbone.int8_smoothing
    with translate_read_errors(describe_damaged_file(directory / RANGES_FILE)):
        return BoundGraph(graph, graph_passes.convert_layers(graph, weights, ranges, smoothing))


def measure_ranges(
    directory: Path, spec: ModelSpec, namer_path: Path | None, images: Iterable[NDArray[np.uint8]]
) -> dict[str, Floats]:
    """Return each int8 layer's input range [3, C] on `images`, which are [S, S, 3] at the model's size.

    Its rows are each channel's lower limit, upper limit and mean. The head, which `learn` changes, has none.
    """
    backbone = build_backbone_graph(spec.backbone, spec.preprocessing.size, {})
    model = build_model_graph(directory, spec, namer_path, backbone.graph.output(0).get_shape(), {})
    graph_passes.join_graphs(backbone.graph, model.graph)
    layers = backbone.layer_inputs | model.layer_inputs
    layers = {name: layer for name, layer in layers.items() if not name.startswith("head.")}
    graph = openvino.Model(graph_passes.build_range_outputs(layers), backbone.graph.get_parameters())
    settings = {"INFERENCE_PRECISION_HINT": "f32"} | get_thread_settings(None)
    run_graph = get_core().compile_model(graph, "CPU", settings)
    statistics = [run_graph(pixels[None]).to_tuple() for pixels in images]
    ranges = {}
    for name, rows in zip(layers, zip(*statistics, strict=True), strict=True):
        is_rectified = layers[name].output.get_node().get_type_name() in ("Gelu", "Relu")
        ranges[name] = estimate_range(np.stack(rows), is_rectified)
    return ranges
