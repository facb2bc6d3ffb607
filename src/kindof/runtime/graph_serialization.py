"""The stored form of a traced graph: a JSON list of operations, and a safetensors file of its constants.

A stored graph is untrusted input. OpenVINO's own reader accepts formats that name other files, and allocates
tensors of any size while it infers shapes. Here, each operation is checked before the next one is created.
"""

import json
import math
from collections.abc import Mapping, Sequence
from functools import cache
from importlib import import_module
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from pydantic import NonNegativeInt, TypeAdapter
from safetensors.numpy import load, save

from kindof.portable.box_ops import Floats
from kindof.runtime.openvino_cpu import openvino

MAX_TENSOR_BYTES = 2 * 10**9  # of a graph's constants, and of the tensors that are in use at once
_CONTROL_FLOW_AND_STATE = ("If", "Loop", "TensorIterator", "Assign", "ReadValue")
_ops = import_module("openvino.opset13")
_passes = import_module("openvino.passes")
_get_node_factory = cache(import_module("openvino.utils.node_factory").NodeFactory)


class StoredGraph(NamedTuple):
    """The contents of a graph's two files."""

    operations: bytes
    constants: bytes


class _Operation(NamedTuple):
    kind: str  # an OpenVINO operation, or "Weight"
    opset: str
    inputs: list[tuple[NonNegativeInt, NonNegativeInt]]  # the indices of an earlier operation and its output
    attributes: dict[str, Any]


def serialize_graph(graph: Any, input_count: int) -> StoredGraph:
    """Return the stored form of `graph`, whose parameters after the first `input_count` are named weights."""
    parameters = graph.get_parameters()
    inner_nodes = [n for n in graph.get_ordered_ops() if n.get_type_name() not in ("Parameter", "Result")]
    nodes = [*parameters, *inner_nodes, *graph.get_results()]
    indices = {node.get_name(): index for index, node in enumerate(nodes)}
    operations = []
    constants = {}
    for index, node in enumerate(nodes):
        kind = node.get_type_name()
        attributes = {}
        if kind == "Constant":
            constants[str(index)] = np.array(node.data)
        elif kind != "Parameter":
            attributes = node.get_attributes()
        elif index < input_count:
            attributes = {"element_type": node.get_element_type().get_type_name()}
        else:
            kind = "Weight"
            attributes = {"name": node.get_friendly_name(), "shape": list(node.output(0).get_shape())}
        inputs = [(indices[value.get_node().get_name()], value.get_index()) for value in node.input_values()]
        operations.append(_Operation(kind, node.get_type_info().version_id, inputs, attributes))
    return StoredGraph(json.dumps(operations).encode(), save(constants))


def build_graph(
    stored: StoredGraph, weights: Mapping[str, Floats], input_shapes: Sequence[Sequence[int]]
) -> Any:
    """Return the `openvino.Model` of `stored` for `input_shapes`, with `weights` and its constants folded.

    Raises:
        ValueError: A weight is missing, an operation is not allowed, or `MAX_TENSOR_BYTES` is exceeded. Other
            invalid content raises the exception of the library that rejects it.
    """
    constants = load(stored.constants)
    operations = TypeAdapter(list[_Operation]).validate_python(json.loads(stored.operations))
    outputs: list[list[Any]] = []
    parameters: list[Any] = []
    results = []
    constant_bytes = 0
    for index, operation in enumerate(operations):
        inputs = [outputs[source][port] for source, port in operation.inputs]
        if operation.kind == "Result":
            results.extend(inputs)
            outputs.append([])
        elif operation.kind == "Parameter":
            element_type = {"u8": np.uint8, "f32": np.float32}[operation.attributes["element_type"]]
            parameters.append(_ops.parameter(list(input_shapes[len(parameters)]), element_type))
            outputs.append(parameters[-1].outputs())
        elif operation.kind == "Constant":
            outputs.append(_ops.constant(constants[str(index)]).outputs())
        elif operation.kind == "Weight":
            outputs.append(_bind_weight(weights, **operation.attributes).outputs())
        elif operation.kind == "ShapeOf":  # as a constant, so that the arithmetic on sizes is folded
            dtype = np.int32 if operation.attributes.get("output_type") == "i32" else np.int64
            outputs.append(_ops.constant(np.array(inputs[0].get_shape(), dtype)).outputs())
        else:
            node = _create_node(operation, inputs)
            constant_inputs = [value for value in inputs if value.get_node().get_type_name() == "Constant"]
            is_constant = len(constant_inputs) == len(inputs)
            # A constant counts once for each use, since each layer is compiled with a copy of its weights.
            constant_bytes += _count_bytes(node.outputs() if is_constant else constant_inputs)
            _check_tensor_bytes(max(constant_bytes, _count_bytes(node.outputs())))
            outputs.append(_fold_node(node) if is_constant else node.outputs())
    graph = openvino.Model(results, parameters)
    _check_tensor_bytes(_compute_peak_bytes(graph))
    return graph


def _bind_weight(weights: Mapping[str, Floats], name: str, shape: list[int]) -> Any:
    if name not in weights or list(weights[name].shape) != shape:
        raise ValueError(f"the model has no weight {name} of shape {shape}")
    return _ops.constant(weights[name], name=name, shared_memory=True)


def _create_node(operation: _Operation, inputs: list[Any]) -> Any:
    if operation.kind in _CONTROL_FLOW_AND_STATE:
        raise ValueError(f"operation {operation.kind} is not allowed")
    return _get_node_factory(operation.opset).create(operation.kind, inputs, operation.attributes)


def _fold_node(node: Any) -> list[Any]:
    """Return the outputs of `node`, whose inputs are constants, as constants."""
    graph = openvino.Model(node.outputs(), [])
    _passes.ConstantFolding().run_on_model(graph)
    return [result.input_value(0) for result in graph.get_results()]


def _count_bytes(outputs: Sequence[Any]) -> int:
    """Return the total size of `outputs`. Raises `ValueError` if a shape depends on the input's values."""
    if any(output.get_partial_shape().is_dynamic for output in outputs):
        raise ValueError("a tensor has no static shape")
    return sum(math.prod(output.get_shape()) * output.get_element_type().size for output in outputs)


def _compute_peak_bytes(graph: Any) -> int:
    """Return the largest total size of the tensors that are in use at one step of `graph`."""
    nodes = graph.get_ordered_ops()
    last_steps = {
        value.get_node().get_name(): step for step, node in enumerate(nodes) for value in node.input_values()
    }
    changes = [0] * (len(nodes) + 1)
    for step, node in enumerate(nodes):
        byte_count = _count_bytes(node.outputs())
        changes[step] += byte_count
        changes[last_steps.get(node.get_name(), len(nodes) - 1) + 1] -= byte_count
    return max(accumulate(changes))


def _check_tensor_bytes(byte_count: int) -> None:
    if byte_count > MAX_TENSOR_BYTES:
        raise ValueError(f"its tensors need {byte_count:,} bytes, and the limit is {MAX_TENSOR_BYTES:,}")
