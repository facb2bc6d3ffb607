"""Passes that make a graph with weights and static shapes fast on a CPU."""

from collections.abc import Mapping, Sequence
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np

from kindof.portable.box_ops import Floats
from kindof.runtime.openvino_cpu import openvino
from kindof.runtime.quantization import INPUT_LEVELS, quantize_layer

_ops = import_module("openvino.opset13")
_MIN_CHANNELS = 32  # a narrower layer reads pixels or predicts boxes: it is cheap, and sensitive to rounding


class LayerInput(NamedTuple):
    """The activations that a layer quantizes."""

    output: Any  # an `openvino.Output`
    channel_axis: int


def join_graphs(first: Any, second: Any) -> Any:
    """Return one graph in which the outputs of `first` are the inputs of `second`."""
    for result, parameter in zip(first.get_results(), second.get_parameters(), strict=True):
        _redirect_consumers(parameter.output(0), result.input_value(0))
    return openvino.Model(second.get_results(), first.get_parameters())


def convert_layers(
    graph: Any, weights: Mapping[str, Floats], ranges: Mapping[str, Floats], smoothing: float
) -> dict[str, LayerInput]:
    """Rewrite the wide layers of `graph` as convolutions, in int8 if `ranges` has the name of their weight.

    On AVX2, OpenVINO's int8 convolution is twice as fast as its int8 matrix product.

    Returns:
        The input of each such layer, by the name of its weight. It can be read if the layer is not in int8.
    """
    layer_inputs = {}
    channels_first: dict[str, Any] = {}  # each rewritten layer's output, before it is transposed back
    for node in graph.get_ordered_ops():
        if not (name := _find_weight_name(node, weights)):
            continue
        x = node.input_value(0)
        is_linear = node.get_type_name() == "MatMul"
        if not is_linear:
            layer_input = LayerInput(_pad_input(node), 1)
        elif x.get_node().get_name() in channels_first:
            layer_input = LayerInput(channels_first[x.get_node().get_name()], 1)
        else:
            layer_input = LayerInput(_ops.reshape(x, [1, -1, x.get_shape()[-1]], False).output(0), 2)
        layer_inputs[name] = layer_input
        weight = weights[name][..., None] if is_linear else weights[name]
        weight, bias, last_node = _fold_constants(node, weight, channel_axis=-1 if is_linear else -3)
        strides = [1] if is_linear else node.get_attributes()["strides"]
        y = _build_convolution(layer_input, weight, bias, strides, ranges.get(name), smoothing)
        if is_linear:
            activation = _find_sole_consumer(last_node)
            if activation and activation.get_type_name() in ("Gelu", "Relu"):
                y = getattr(_ops, activation.get_type_name().lower())(y, **activation.get_attributes())
                last_node = activation
            restored = _ops.reshape(
                _ops.transpose(y, [0, 2, 1]), list(last_node.output(0).get_shape()), False
            )
            channels_first[restored.get_name()] = y.output(0)
            y = restored
        _redirect_consumers(last_node.output(0), y)
    return layer_inputs


def build_range_outputs(layer_inputs: Mapping[str, LayerInput]) -> list[Any]:
    """Return a [3, C] output for each of `layer_inputs`: the minimum, maximum and mean of each channel."""
    outputs = []
    for x, channel_axis in layer_inputs.values():
        axes = [axis for axis in range(1, len(x.get_shape())) if axis != channel_axis]
        rows = [reduce(x, axes) for reduce in (_ops.reduce_min, _ops.reduce_max, _ops.reduce_mean)]
        outputs.append(_ops.concat(rows, 0).output(0))
    return outputs


def _find_weight_name(node: Any, weights: Mapping[str, Floats]) -> str | None:
    """Return the name of the weight of `node`, if it is a wide linear layer or convolution."""
    kind = node.get_type_name()
    if kind == "Convolution" or (kind == "MatMul" and node.get_transpose_b()):
        name = node.input_value(1).get_node().get_friendly_name()
        if name in weights and min(weights[name].shape[:2]) >= _MIN_CHANNELS:
            return None if weights[name].shape[1] % 2 else name
    return None


def _pad_input(convolution: Any) -> Any:
    """Return the padded input of `convolution`. It cannot pad an int8 input, whose level 0 is not 0."""
    attributes = convolution.get_attributes()
    begin, end = ([0, 0, *attributes[key]] for key in ("pads_begin", "pads_end"))
    return _ops.pad(convolution.input_value(0), begin, end, "constant").output(0)


def _fold_constants(node: Any, weight: Floats, channel_axis: int) -> tuple[Floats, Floats, Any]:
    """Fold the per-channel shifts and scales after `node`. Returns the weight, the bias and the last node."""
    bias = np.zeros(len(weight), np.float32)
    while (consumer := _find_sole_consumer(node)) and consumer.get_type_name() in ("Add", "Multiply"):
        operands = [value.get_node() for value in consumer.input_values()]
        constants = [operand.data for operand in operands if operand.get_type_name() == "Constant"]
        if not constants or constants[0].size != len(bias) or constants[0].shape[channel_axis] != len(bias):
            break
        vector = constants[0].flatten()
        if consumer.get_type_name() == "Add":
            bias = bias + vector
        else:
            weight = weight * vector.reshape(-1, *[1] * (weight.ndim - 1))
            bias = bias * vector
        node = consumer
    return weight, bias, node


def _build_convolution(
    layer_input: LayerInput,
    weight: Floats,
    bias: Floats,
    strides: Sequence[int],
    input_range: Floats | None,
    smoothing: float,
) -> Any:
    """Return the convolution [1, O, ...] of `layer_input` with `weight`, in int8 given an `input_range`."""
    x, channel_axis = layer_input
    axes = np.arange(weight.ndim)
    if input_range is None:
        kernel = _ops.constant(weight, shared_memory=True)
    else:
        layer = quantize_layer(weight.reshape(*weight.shape[:2], -1), bias, input_range, smoothing)
        gain = (1 / layer.input_step).reshape(np.where(axes == channel_axis, -1, 1))
        x = _ops.add(_ops.multiply(x, gain), -gain * layer.floor.reshape(gain.shape))
        # One range for all channels, since OpenVINO's own kernel has per-channel ranges only on axis 1.
        limits = np.float32(0), np.float32(INPUT_LEVELS)
        x = _ops.fake_quantize(x, *limits, *limits, INPUT_LEVELS + 1)
        levels = _ops.convert(_ops.constant(layer.weight.reshape(weight.shape)), "f32")
        kernel = _ops.multiply(levels, layer.weight_step.reshape(np.where(axes == 0, -1, 1)))
        bias = layer.bias
    if channel_axis != 1:  # after quantization, so that OpenVINO compiles it to a change of layout
        x = _ops.transpose(x, [0, 2, 1])
    no_padding = [0] * len(strides)
    y = _ops.convolution(x, kernel, strides, no_padding, no_padding, [1] * len(strides))
    return _ops.add(y, bias.reshape(np.where(axes == 1, -1, 1)))


def _find_sole_consumer(node: Any) -> Any:
    targets = list(node.output(0).get_target_inputs())
    return targets[0].get_node() if len(targets) == 1 else None


def _redirect_consumers(output: Any, source: Any) -> None:
    """Make the nodes that read `output` read `source`, which is a node or an output."""
    for target in output.get_target_inputs():
        target.replace_source_output(source.output(0) if isinstance(source, openvino.Node) else source)
