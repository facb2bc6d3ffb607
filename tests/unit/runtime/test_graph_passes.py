"""Binding weights and converting layers, on a small traced module with PyTorch as the reference."""

import numpy as np
import pytest
import torch
from torch import nn

from kindof.runtime import graph_passes
from kindof.runtime.graph_serialization import build_graph
from kindof.runtime.openvino_cpu import get_core, is_x86, openvino
from kindof.runtime.quantization import estimate_range, quantize_layer
from kindof.runtime.tracing import trace_function

PIXELS = np.random.default_rng(0).normal(2, np.geomspace(0.1, 3, 32), (1, 6, 6, 32)).astype(np.float32)


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution = nn.Conv2d(32, 32, 3, stride=2, padding=1)
        self.mlp = nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 32))
        self.scale = nn.Parameter(torch.randn(32))
        self.output = nn.Linear(32, 4)

    def forward(self, x):
        x = self.convolution(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
        return self.output(x + self.scale * self.mlp(x))


@pytest.fixture(scope="module")
def traced():
    """A graph that was traced at another size, its weights, and PyTorch's output for `PIXELS`."""
    torch.manual_seed(0)
    network = Network().requires_grad_(False)
    weights = {name: tensor.numpy() for name, tensor in network.state_dict().items()}
    expected = network(torch.from_numpy(PIXELS)).numpy()
    return trace_function(network, network, [torch.zeros(1, 3, 3, 32)]), weights, expected


def convert_graph(traced, ranges):
    graph = build_graph(traced[0], traced[1], [PIXELS.shape])
    return graph, graph_passes.convert_layers(graph, traced[1], ranges, smoothing=0.8)


def compile_graph(graph):
    return get_core().compile_model(graph, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})


def test_float_conversion_changes_no_output(traced):
    graph, layer_inputs = convert_graph(traced, {})
    assert list(layer_inputs) == ["convolution.weight", "mlp.0.weight", "mlp.2.weight"]
    np.testing.assert_allclose(compile_graph(graph)(PIXELS)[0], traced[2], atol=1e-5)


@pytest.mark.skipif(not is_x86(), reason="int8 is used only on x86")
def test_int8_conversion_runs_integer_kernels_and_is_close(traced):
    graph, layer_inputs = convert_graph(traced, {})
    range_graph = openvino.Model(graph_passes.build_range_outputs(layer_inputs), graph.get_parameters())
    ranges = dict(zip(layer_inputs, compile_graph(range_graph)(PIXELS).to_tuple(), strict=True))
    compiled = compile_graph(convert_graph(traced, ranges)[0])
    nodes = [node.get_rt_info() for node in compiled.get_runtime_model().get_ops()]
    convolutions = [node for node in nodes if node["layerType"].astype(str) == "Convolution"]
    assert [node["runtimePrecision"].astype(str) for node in convolutions] == ["u8"] * 3
    assert np.linalg.norm(compiled(PIXELS)[0] - traced[2]) < 0.02 * np.linalg.norm(traced[2])


@pytest.mark.parametrize("weight", [np.ones((4, 64, 1)), np.random.default_rng(0).normal(size=(64, 64, 9))])
def test_pairs_of_int8_products_fit_in_16_bits(weight):
    input_range = np.array([[-1], [1], [0]]).repeat(64, axis=1)
    levels = quantize_layer(weight, np.zeros(len(weight)), input_range, 0.8).weight.astype(int)
    largest_sum = 255 * np.abs(levels[:, 0::2] + levels[:, 1::2]).max()
    assert 0.98 * 2**15 < largest_sum < 2**15


@pytest.mark.parametrize(("is_rectified", "expected"), [(False, [0, 4.75, 9.75]), (True, [4.75, 4.75, 9.75])])
def test_range_has_headroom_and_covers_inactive_rectified_channels(is_rectified, expected):
    statistics = np.array([[[0, 0, 0], [0, 4, 2], [0, 1, 0]], [[0, 0, 0], [0, 3, 8], [0, 1, 2]]], np.float32)
    assert estimate_range(statistics, is_rectified).tolist() == [[0, -0.25, -0.25], expected, [0, 1, 1]]


def test_weight_of_another_shape_is_rejected(traced):
    weights = traced[1] | {"scale": np.ones(31, np.float32)}
    with pytest.raises(ValueError, match=r"no weight scale of shape \[32\]"):
        build_graph(traced[0], weights, [PIXELS.shape])
