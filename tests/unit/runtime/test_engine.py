"""Precision selection and cache keys, with compilation replaced by a stub."""

import shutil
from types import SimpleNamespace

import pytest
from support.paths import STRICT_MODEL

import kindof
from kindof import Detector, KindofError
from kindof.config import BackboneSpec
from kindof.runtime import compute_feature_source_digest, openvino_cpu, openvino_engine
from kindof.system import cache

BACKBONE = BackboneSpec(id="stock", revision="0", width=32, patch=14)


@pytest.fixture
def compiled_graphs(monkeypatch):
    """The arguments of each graph that would have been compiled."""
    graphs = []

    def record_graph(name, identity, *_, use_fp32, **__):
        graphs.append(SimpleNamespace(name=name, identity=identity, use_fp32=use_fp32, key=name, load=dict))
        return graphs[-1]

    monkeypatch.setattr(openvino_engine, "CompiledGraph", record_graph)
    return graphs


@pytest.mark.parametrize(
    ("precision", "has_int8", "name", "use_fp32"),
    [
        (None, True, "backbone", False),
        ("int8", True, "int8 backbone", False),
        ("int8", False, "backbone", False),
        ("bf16", True, "backbone", False),
        ("fp32", True, "backbone", True),
    ],
)
def test_unsupported_precision_falls_back_to_higher_one(
    monkeypatch, compiled_graphs, precision, has_int8, name, use_fp32
):
    monkeypatch.setattr(openvino_cpu, "has_int8", lambda: has_int8)
    Detector.load(STRICT_MODEL, device="cpu", namer=False, precision=precision)
    backbone, model = compiled_graphs
    assert (backbone.name, backbone.use_fp32) == (name, use_fp32)
    assert model.use_fp32


@pytest.mark.parametrize(
    ("source_path", "expected_changes"),
    [
        ("networks/backbones/dinov2.py", [True, True, True]),
        ("networks/decoders/dense.py", [False, True, False]),
        ("heads/calibrator.py", [False, True, False]),
        ("model/module.py", [False, True, False]),
        ("portable/outputs.py", [False, True, False]),
        ("portable/image_io.py", [False, False, True]),
    ],
)
def test_editing_source_invalidates_cache_keys(
    monkeypatch, compiled_graphs, tmp_path, source_path, expected_changes
):
    def compute_keys():
        Detector.load(STRICT_MODEL, device="cpu", namer=False, precision="fp32")
        backbone, model = compiled_graphs[-2:]
        return backbone.identity, model.identity, compute_feature_source_digest(BACKBONE, "cpu")

    ignored = shutil.ignore_patterns("models", "__pycache__", "*.gz")
    package = shutil.copytree(kindof.__path__[0], tmp_path / "kindof", ignore=ignored)
    monkeypatch.setattr(cache, "_PACKAGE_DIRECTORY", package)
    original_keys = compute_keys()
    (package / source_path).write_text((package / source_path).read_text() + "# edited\n")
    assert [old != new for old, new in zip(original_keys, compute_keys(), strict=True)] == expected_changes


def test_cuda_features_have_separate_cache_key():
    assert compute_feature_source_digest(BACKBONE, "cuda:0") != compute_feature_source_digest(BACKBONE, "cpu")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"precision": "fp16"}, "no precision 'fp16'; choose from: int8, bf16, fp32"),
        ({"tiles": 0}, "tiles must be from 1 to 16, not 0"),
        ({"threads": 0}, "threads must be 1 or more, not 0"),
    ],
)
def test_invalid_option_is_rejected(options, message):
    with pytest.raises(KindofError, match=message):
        Detector.load(device="cpu", namer=False, **options)
