"""A transformer model's stored graphs, int8 ranges and default precision."""

import json
import shutil
import subprocess
import sys
import zipfile

import numpy as np
import pytest
from safetensors.numpy import save_file
from support.samples import make_shape_images, write_coco

from kindof import Detector, KindofError
from kindof.config import ModelSpec
from kindof.data import DataSource
from kindof.runtime import compute_feature_source_digest, graph_archive
from kindof.runtime.openvino_cpu import is_x86
from kindof.system.extras import TRAIN_MODULES
from kindof.training import runtime_files

_PLAIN_INSTALL_SCRIPT = """
import sys
sys.modules.update(dict.fromkeys({modules}))  # importing one of them now raises ModuleNotFoundError
from kindof.cli import run_command
print([run_command(command) for command in {commands}])
"""


@pytest.fixture
def model(pretrained_model, tmp_path):
    return shutil.copytree(pretrained_model, tmp_path / "model")


@pytest.fixture(scope="module")
def samples(shapes_data):
    return DataSource(shapes_data).read_split("valid").samples


@pytest.mark.parametrize("options", [{"size": 70, "namer": False}, {"size": 176}])
def test_stored_graphs_equal_pytorch_at_any_size(pretrained_model, samples, monkeypatch, options):
    monkeypatch.delattr(graph_archive, "_trace_graph")
    options = options | {"device": "cpu", "precision": "fp32"}
    detectors = (Detector.load(pretrained_model, compiled=compiled, **options) for compiled in (True, False))
    actual, expected = (detector.run_model(samples[0].path).outputs for detector in detectors)
    actual_rows, expected_rows = (np.argsort(-outputs.known)[:3] for outputs in (actual, expected))
    for actual_array, expected_array in zip(actual, expected, strict=True):
        assert actual_array.shape == expected_array.shape
        np.testing.assert_allclose(actual_array[actual_rows], expected_array[expected_rows], atol=2e-3)


def test_plain_install_runs_model_and_names_the_extra(pretrained_model, model, tmp_path):
    spec = json.loads((model / "model.json").read_text())
    spec["recipe"]["queries"] += 1
    (model / "model.json").write_text(json.dumps(spec))
    data = tmp_path / "data"
    write_coco(data / "test", make_shape_images(3, seed=2))
    image = str(min((data / "test").glob("*.[jp][pn]g")))
    option = f"--model={pretrained_model}"
    supported = [
        ["predict", image, "--out=drawn", option],
        ["eval", str(data), option],
        ["discover", image, "--out=groups", option],
        ["audit", str(data), "--split=test", "--out=audit", option],
    ]
    unsupported = [
        ["predict", image, "--pytorch", option],
        ["predict", image, "--device=cuda", option],
        ["predict", image, f"--model={model}"],
        ["learn", str(data), "--out=learned", option],
    ]
    script = _PLAIN_INSTALL_SCRIPT.format(modules=sorted(TRAIN_MODULES), commands=supported + unsupported)
    script += "from kindof import *; serve"
    result = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert result.stdout.splitlines()[-1] == str([0] * len(supported) + [1] * len(unsupported)), result.stderr
    assert result.stderr.count("pip install 'kindof[train]'") == len(unsupported)


def test_truncated_archive_is_reported(model):
    path = model / "graphs.zip"
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(KindofError, match=r"graphs\.zip is damaged"):
        Detector.load(model, device="cpu", size=208)


@pytest.mark.parametrize(("part", "old", "new"), [("backbone", "Gelu", "Relu"), ("head", "Sigmoid", "Tanh")])
def test_edited_graph_shares_no_cache_entry_with_the_original(
    pretrained_model, model, samples, part, old, new
):
    with (
        zipfile.ZipFile(pretrained_model / "graphs.zip") as original,
        zipfile.ZipFile(model / "graphs.zip", "w") as edited,
    ):
        for name in original.namelist():
            content = original.read(name)
            is_edited = name.startswith(part) and name.endswith(".json")
            edited.writestr(name, content.replace(old.encode(), new.encode()) if is_edited else content)
    directories = pretrained_model, model
    options = {"device": "cpu", "precision": "fp32", "size": 70, "namer": False}
    detectors = (Detector.load(directory, **options) for directory in directories)
    assert not np.allclose(*(detector.run_model(samples[0].path).outputs.known for detector in detectors))
    digests = {compute_feature_source_digest(ModelSpec.load(path).backbone, "cpu") for path in directories}
    assert len(digests) == (2 if part == "backbone" else 1)


@pytest.mark.skipif(not is_x86(), reason="int8 is used only on x86")
@pytest.mark.parametrize("value", [np.float32(1), np.full((3, 32), np.nan, np.float32)])
def test_invalid_ranges_are_reported(model, value):
    save_file({"blocks.0.qkv.weight": np.array(value)}, model / "ranges.safetensors")
    with pytest.raises(KindofError, match=r"ranges\.safetensors is damaged"):
        Detector.load(model, device="cpu", precision="int8")


@pytest.mark.skipif(not is_x86(), reason="int8 is used only on x86")
def test_int8_is_the_default_only_if_validation_agrees(model, samples, monkeypatch):
    def write_files(directory, training, validation, origin, **changes):
        spec = ModelSpec.load(directory)
        recipe = spec.recipe.changed(calibration={"int8_range_images": 8, "min_boxes": 5, "int8_max_loss": 3})
        spec.model_copy(update={"recipe": recipe, **changes}).save(directory)
        runtime_files.write_runtime_files(directory, training, validation, origin)
        return ModelSpec.load(directory).default_precision, runtime_files.read_ranges(directory)

    precision, ranges = write_files(model, samples[:8], samples[8:20], model)
    assert precision == "int8"

    narrow_ranges = {name: value[[2, 2, 2]] for name, value in ranges.items()}
    monkeypatch.setattr("kindof.runtime.transformer_graphs.measure_ranges", lambda *_: narrow_ranges)
    monkeypatch.setattr(runtime_files, "measure_int8_loss", lambda *_: 3.1)
    precision, learned_ranges = write_files(model, samples, [], model, lessons=1)
    assert precision == "int8"  # `learn` keeps it if there are too few validation boxes
    np.testing.assert_equal(learned_ranges, ranges)
    assert write_files(model, samples, samples, model, lessons=0)[0] == "bf16"
