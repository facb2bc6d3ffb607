"""Loading a graph from an untrusted archive."""

import json
import tracemalloc
import zipfile

import numpy as np
import pytest
from safetensors.numpy import save

from kindof import KindofError
from kindof.runtime import graph_serialization
from kindof.runtime.graph_archive import GraphPart, load_graph
from kindof.runtime.graph_serialization import StoredGraph
from kindof.runtime.openvino_cpu import get_core

PART = GraphPart("part", output_count=1, trace=None)
WEIGHTS = {"scale": np.full(100, 3, np.float32)}


def make_operation(kind, *sources, **attributes):
    return [kind, "opset13", [[source, 0] for source in sources], attributes]


def make_graph(*operations):
    """Operations 0 to 3 are the input, a weight and two constants. The last one is the result."""
    sources = [
        make_operation("Parameter", element_type="f32"),
        make_operation("Weight", name="scale", shape=[100]),
        make_operation("Constant"),
        make_operation("Constant"),
    ]
    result = make_operation("Result", len(sources) + len(operations) - 1)
    constants = save({"2": np.array([10**12, 100]), "3": np.zeros(1, np.int64)})
    return StoredGraph(json.dumps([*sources, *operations, result]).encode(), constants)


def write_archive(directory, stored, compression=zipfile.ZIP_DEFLATED, declared_size=None):
    with zipfile.ZipFile(directory / "graphs.zip", "w", compression) as archive:
        archive.writestr("part.json", stored.operations)
        archive.writestr("part.safetensors", stored.constants)
        archive.getinfo("part.json").file_size = declared_size or len(stored.operations)


def test_graph_is_bound_to_the_weights(tmp_path):
    write_archive(tmp_path, make_graph(make_operation("Multiply", 0, 1)))
    compiled = get_core().compile_model(load_graph(PART, tmp_path, WEIGHTS, [[100]]), "CPU")
    assert compiled(np.full(100, 2, np.float32))[0].tolist() == [6] * 100


@pytest.mark.parametrize(
    ("operation", "message"),
    [
        (make_operation("Broadcast", 0, 2), "need 400,000,000,000,000 bytes"),
        (make_operation("Broadcast", 1, 2), "need 400,000,000,000,000 bytes"),
        (make_operation("Loop", 3, 3), "Loop is not allowed"),
        (make_operation("NonZero", 0), "no static shape"),
        (make_operation("Weight", name="other", shape=[100]), "no weight other"),
        (make_operation("Unlisted", 0), "Unlisted"),
        (make_operation("Relu", 4), "index out of range"),
        (make_operation("Add", 0), "damaged"),
    ],
)
def test_invalid_operation_is_reported(tmp_path, operation, message):
    write_archive(tmp_path, make_graph(operation))
    with pytest.raises(KindofError, match=message):
        load_graph(PART, tmp_path, WEIGHTS, [[100]])


def test_graph_with_too_few_outputs_is_reported(tmp_path):
    write_archive(tmp_path, make_graph(make_operation("Relu", 0)))
    with pytest.raises(KindofError, match="part has 1 inputs and 1 outputs"):
        load_graph(PART._replace(output_count=3), tmp_path, WEIGHTS, [[100]])


def test_memory_limit_counts_simultaneous_tensors_and_each_use_of_a_weight(tmp_path, monkeypatch):
    monkeypatch.setattr(graph_serialization, "MAX_TENSOR_BYTES", 2000)  # five tensors
    chain = [make_operation("Relu", source) for source in (0, *range(4, 12))]
    write_archive(tmp_path, make_graph(*chain))
    assert len(load_graph(PART, tmp_path, WEIGHTS, [[100]]).get_ops()) == 11
    simultaneous = [*chain[:3], make_operation("Concat", 4, 5, 6, axis=0)]
    weight_uses = [make_operation("Add", source, 1) for source in (0, *range(4, 12))]
    for operations in (simultaneous, weight_uses):
        write_archive(tmp_path, make_graph(*operations))
        with pytest.raises(KindofError, match="the limit is 2,000"):
            load_graph(PART, tmp_path, WEIGHTS, [[100]])


@pytest.mark.parametrize(
    ("compression", "declared_size"),
    [(zipfile.ZIP_DEFLATED, None), (zipfile.ZIP_DEFLATED, 100), (zipfile.ZIP_BZIP2, 100)],
)
def test_oversized_member_is_not_decompressed(tmp_path, compression, declared_size):
    write_archive(tmp_path, StoredGraph(bytes(5_000_000), b""), compression, declared_size)
    tracemalloc.start()
    try:
        with pytest.raises(KindofError, match=r"graphs\.zip is damaged"):
            load_graph(PART, tmp_path, WEIGHTS, [[100]])
        assert tracemalloc.get_traced_memory()[1] < 1_000_000
    finally:
        tracemalloc.stop()


def test_missing_graph_is_traced(tmp_path):
    part = GraphPart("traced", 1, lambda _: make_graph(make_operation("Relu", 0)))
    write_archive(tmp_path, make_graph(make_operation("Exp", 0)))
    graph = load_graph(part, tmp_path, WEIGHTS, [[100]])
    assert [node.get_type_name() for node in graph.get_ordered_ops()] == ["Parameter", "Relu", "Result"]
