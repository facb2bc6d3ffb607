"""Traces the parts of a transformer model into OpenVINO graphs that have no weights and no fixed size."""

import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from kindof.config import BackboneSpec, ModelSpec
from kindof.heads.namer import load_namer
from kindof.model.module import Model
from kindof.networks.backbones.tuned_vit import TunedVit
from kindof.networks.build import compute_feature_shape
from kindof.runtime.graph_serialization import StoredGraph, serialize_graph
from kindof.runtime.openvino_cpu import openvino

_GRID_SIZE = 5  # of the example inputs
_QUERY_COUNT = 7


def trace_backbone(spec: BackboneSpec) -> StoredGraph:
    """Return the graph from uint8 pixels [1, S, S, 3] to packed features."""
    with torch.random.fork_rng(devices=[]):
        backbone = TunedVit(spec)
    pixels = torch.zeros(1, _GRID_SIZE * spec.patch, _GRID_SIZE * spec.patch, 3, dtype=torch.uint8)
    return trace_function(backbone, backbone, [pixels])


def trace_network(spec: ModelSpec) -> StoredGraph:
    """Return the graph from packed features to the queries' boxes, embeddings and stacked scores."""
    model = _build_model(spec, None)

    def compute_queries(features: Tensor) -> tuple[Tensor, ...]:
        queries = model.network(features)
        return queries.boxes, queries.region_embedding, queries.stack_scores()

    features = torch.zeros(1, *compute_feature_shape(spec.backbone, _GRID_SIZE * spec.backbone.patch))
    return trace_function(compute_queries, nn.ModuleDict({"network": model.network}), [features])


def trace_head(spec: ModelSpec, namer_path: Path | None) -> StoredGraph:
    """Return the graph from the outputs of `trace_network` to `GraphOutputs`."""
    model = _build_model(spec, namer_path)
    layout = model.network.layout

    def score_queries(boxes: Tensor, embeddings: Tensor, scores: Tensor) -> tuple[Tensor, ...]:
        valid = torch.ones_like(scores[..., 0]).bool()
        return tuple(model.score_queries(layout.unpack_queries(boxes, embeddings, scores, valid)))

    inputs = [torch.zeros(1, _QUERY_COUNT, n) for n in (4, layout.embedding_width, len(layout.score_names))]
    children = {name: child for name, child in model.named_children() if child is not model.network}
    return trace_function(score_queries, nn.ModuleDict(children), inputs)


def _build_model(spec: ModelSpec, namer_path: Path | None) -> Model:
    with torch.random.fork_rng(devices=[]):
        model = Model.build(spec)
        model.namer = load_namer(namer_path) if namer_path else None
    return model


def trace_function(function: Callable[..., Any], module: nn.Module, inputs: list[Tensor]) -> StoredGraph:
    """Trace `function(*inputs)`, in which each weight of `module` is a further input with the tensor's name.

    The axes of `inputs` between the first and the last are dynamic. `module` is left without its weights.
    """
    weights = module.eval().state_dict()

    def call_function(*arguments: Tensor) -> Any:
        _replace_weights(module, dict(zip(weights, arguments[len(inputs) :], strict=True)))
        return function(*arguments[: len(inputs)])

    examples = (*inputs, *weights.values())
    shapes = [[1, *[-1] * (x.ndim - 2), x.shape[-1]] for x in inputs]
    shapes += [list(weight.shape) for weight in weights.values()]
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):  # tracing warns of every fixed shape
        traced = torch.jit.trace(call_function, examples, check_trace=False)
        graph = openvino.convert_model(traced, example_input=examples, input=shapes)
    for parameter, name in zip(graph.get_parameters()[len(inputs) :], weights, strict=True):
        parameter.set_friendly_name(name)
    return serialize_graph(graph, len(inputs))


def _replace_weights(module: nn.Module, weights: Mapping[str, Tensor]) -> None:
    for name, tensor in weights.items():
        owner_name, _, attribute = name.rpartition(".")
        owner = module.get_submodule(owner_name)
        delattr(owner, attribute)  # a registered parameter cannot be assigned a plain tensor
        setattr(owner, attribute, tensor)
