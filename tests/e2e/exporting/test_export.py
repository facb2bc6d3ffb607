"""`kindof export`, and the directory that it writes."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from support.postprocessing import SPEC
from transformers import Dinov2WithRegistersConfig, Dinov2WithRegistersModel

import kindof
from kindof import Detector, KindofError
from kindof.cli import run_command
from kindof.config.model_spec import ModelSpec, Preprocessing
from kindof.exporting import onnx_graph, package
from kindof.model.files import find_model
from kindof.model.module import Model
from kindof.networks.build import resolve_backbone
from kindof.portable.postprocess_config import PostprocessConfig
from kindof.portable.ranking import PaperRanking
from kindof.system.filesystem import lock_output_directory

EXPORT_ENTRIES = ["example.py", "kindof_onnx", "labels.json", "model.onnx"]
ISOLATED_RUNNER = """
import importlib.metadata, runpy, sys
installed = set(importlib.metadata.packages_distributions()) | {"kindof"}
sys.modules.update(dict.fromkeys(installed - {"numpy", "PIL", "onnxruntime"} - set(sys.modules)))
sys.argv.pop(0)
sys.path[0] = sys.argv[0].removesuffix("example.py")
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def list_names(path):
    return sorted(entry.name for entry in path.iterdir())


@pytest.fixture(scope="module")
def random_model(tmp_path_factory):
    """An untrained model without a namer, on a backbone with register tokens."""
    root = tmp_path_factory.mktemp("random")
    torch.manual_seed(0)
    config = Dinov2WithRegistersConfig(
        hidden_size=32, num_hidden_layers=4, num_attention_heads=2, image_size=112, patch_size=14
    )
    Dinov2WithRegistersModel(config).save_pretrained(root / "backbone")
    overrides = {
        "backbone": resolve_backbone(str(root / "backbone")),
        "preprocessing": Preprocessing(size=84),
    }
    spec = SPEC.model_copy(update=overrides | {"dismisses": True, "novelty": {"dog": 0.5}})
    model = Model.build(spec)
    for parameter in model.parameters():  # otherwise every box would tie
        parameter.data += 0.03 * torch.randn_like(parameter)
    spec.save(root)
    model.save(root, half_precision=False)
    return root


@pytest.fixture(scope="module")
def exported(tmp_path_factory, random_model):
    return kindof.export(random_model, tmp_path_factory.mktemp("exported") / "out")


@pytest.fixture
def run_export(exported, random_model, sample_image_directory, monkeypatch):
    """A function that exports with the graph of `exported`, to avoid tracing again."""
    monkeypatch.setattr(
        onnx_graph, "write_graph", lambda _, path: shutil.copy(exported.output_directory / path.name, path)
    )
    defaults = {"model": random_model, "check": sample_image_directory / "rocket.jpg"}
    return lambda out, **options: kindof.export(out=out, **defaults | options)


def test_exported_shipped_model_needs_only_onnxruntime_numpy_and_pillow(tmp_path, sample_image_directory):
    exif = Image.Exif()
    exif[0x0112] = 6
    image_path = tmp_path / "chat é.jpg"
    taxonomy_path = tmp_path / "taxonomy.yaml"
    out = tmp_path / "out"
    Image.open(sample_image_directory / "chelsea.png").rotate(90, expand=True).save(image_path, exif=exif)
    spec = ModelSpec.load(find_model("voc"))
    roots = sorted({spec.taxonomy.path(name)[0] for name in spec.classes})
    kindof.Taxonomy({"mine": roots}).save(taxonomy_path)
    options = [
        "--size=224",
        f"--taxonomy={taxonomy_path}",
        "--check",
        str(image_path),
        str(sample_image_directory / "coffee.png"),
    ]
    assert run_command(["export", "--model=voc", f"--out={out}", *options]) == 0
    assert "onnxruntime" not in sys.modules
    assert list_names(out) == [*EXPORT_ENTRIES, "nouns.npz"]
    assert json.loads((out / "labels.json").read_text())["tree"]["groups"][0] == "mine"
    assert len((out / "example.py").read_text().splitlines()) <= 10

    home = tmp_path / "home"
    home.mkdir()
    command = [sys.executable, "-c", ISOLATED_RUNNER, out / "example.py", image_path]
    process = subprocess.run(command, env={"HOME": str(home)}, capture_output=True, text=True, check=True)
    label, score, box = process.stdout.splitlines()[0].split(" ", 2)
    cat = Detector.load("voc", size=224, device="cpu", compiled=False).predict(image_path)[0]
    assert (label, float(score)) == ("cat", pytest.approx(cat.score, abs=1e-4))
    np.testing.assert_allclose(json.loads(f"[{box[1:-1]}]"), cat.box, atol=0.05)
    assert list_names(home) == []  # with telemetry, onnxruntime keeps a device id


def test_export_contains_unmodified_copy_of_portable_package(exported):
    assert (exported.agreement.image_count, exported.agreement.mismatch_count) == (3, 0)
    assert exported.agreement.detection_count > 30
    assert list_names(exported.output_directory.parent) == ["out"]
    library = Path(kindof.__file__).parent
    copy = exported.output_directory / "kindof_onnx"
    expected = {Path("errors.py"), *(path.relative_to(library) for path in library.glob("portable/**/*.py"))}
    assert {path.relative_to(copy) for path in copy.rglob("*.*")} == expected | {Path("__init__.py")}
    for name in expected:
        assert (copy / name).read_bytes() == (library / name).read_bytes()


def test_export_uses_stored_ranking_strategy(run_export, random_model, tmp_path):
    directory = shutil.copytree(random_model, tmp_path / "model")
    config = PostprocessConfig(ranking=PaperRanking(labels="every", max_detections=7))
    ModelSpec.load(directory).model_copy(update={"postprocess": config}).save(directory)
    agreement = run_export(tmp_path / "out", model=directory).agreement
    assert agreement.mismatch_count == 0
    assert 7 <= agreement.detection_count <= 14  # at the default thresholds and at threshold 0


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("BICUBIC", "BILINEAR", r"detections differ from the library's, most in .*rocket.jpg"),
        ("from ..errors", "from kindof.errors", "does not run: ModuleNotFoundError"),
    ],
)
def test_faulty_export_fails_verification_without_modifying_output(
    run_export, tmp_path, monkeypatch, old, new, message
):
    write_code = package.write_code

    def write_faulty_code(directory):
        write_code(directory)
        path = directory / "kindof_onnx/portable/image_io.py"
        path.write_text(path.read_text().replace(old, new))

    monkeypatch.setattr(package, "write_code", write_faulty_code)
    (tmp_path / "labels.json").write_text("previous")
    for out in (tmp_path / "new", tmp_path):
        with pytest.raises(KindofError, match=message):
            run_export(out, overwrite=True)
    assert (list_names(tmp_path), (tmp_path / "labels.json").read_text()) == (["labels.json"], "previous")


def test_overwrite_is_required_and_preserves_unrelated_files(run_export, tmp_path):
    (tmp_path / "kindof_onnx").mkdir()
    for name in ("notes.txt", "labels.json", "kindof_onnx/stale.py"):
        (tmp_path / name).write_text("previous")
    with pytest.raises(KindofError, match="add --overwrite"):
        run_export(tmp_path)
    with pytest.raises(KindofError, match="is a file"):
        run_export(tmp_path / "notes.txt", overwrite=True)
    run_export(tmp_path, overwrite=True)
    assert list_names(tmp_path) == [*EXPORT_ENTRIES, "notes.txt"]
    assert json.loads((tmp_path / "labels.json").read_text())["class_ids"] == {"dog": 18, "car": 3}
    assert "stale.py" not in list_names(tmp_path / "kindof_onnx")


@pytest.mark.skipif(os.name == "nt", reason="needs SIGKILL")
def test_next_export_removes_staging_directory_of_killed_export(run_export, tmp_path):
    script = """
import os, pathlib, signal
from kindof.system.filesystem import stage_output_directory
with stage_output_directory(pathlib.Path("out"), "labels.json") as partial:
    (partial / "half").touch()
    os.kill(os.getpid(), signal.SIGKILL)
"""
    assert subprocess.run([sys.executable, "-c", script], cwd=tmp_path).returncode == -signal.SIGKILL
    assert list_names(tmp_path) == [".partial-out"]
    run_export(tmp_path / "out")
    assert (list_names(tmp_path), list_names(tmp_path / "out")) == (["out"], EXPORT_ENTRIES)


def test_invalid_arguments_are_rejected_without_writing_files(run_export, tmp_path, monkeypatch):
    (tmp_path / "bad.jpg").write_text("text")
    out = tmp_path / "out"
    with pytest.raises(KindofError, match=r"bad\.jpg: not an image"):
        run_export(out, check=tmp_path)
    with pytest.raises(KindofError, match="size must be"):
        run_export(out, size=5)
    with lock_output_directory(tmp_path / "busy"), pytest.raises(KindofError, match="another run"):
        run_export(tmp_path / "busy")
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(KindofError, match=r"needs onnxruntime; run: pip install 'kindof\[export\]'"):
        run_export(out)
    assert list_names(tmp_path) == ["bad.jpg"]
