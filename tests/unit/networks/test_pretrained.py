"""Identifying, pinning and downloading backbones, against a mocked Hugging Face client."""

import json
from types import SimpleNamespace

import pytest
import torch
import transformers
from huggingface_hub import constants
from safetensors.torch import save_file
from support.paths import STRICT_MODEL
from support.samples import write_files

from kindof import KindofError, Recipe
from kindof.config import BackboneSpec, ModelSpec
from kindof.model.files import find_namer, find_quantization_ranges
from kindof.networks.backbones import pretrained
from kindof.networks.build import resolve_backbone
from kindof.training.initialization import InitialWeights


def write_backbone(directory, value=1.0, metadata=None, **settings):
    write_files(directory, {"config.json": json.dumps(pretrained._DEFAULT_CONFIG | settings)})
    save_file({"weight": torch.tensor([value])}, directory / "model.safetensors", metadata)
    return directory


@pytest.fixture
def default_directory(tmp_path, monkeypatch):
    """A directory whose one tensor counts as the default backbone's weights."""
    directory = write_backbone(tmp_path / "default")
    monkeypatch.setattr(pretrained, "_DEFAULT_TENSORS_DIGEST", pretrained._compute_tensors_digest(directory))
    return directory


@pytest.mark.parametrize(
    ("changes", "is_default"),
    [
        ({}, True),
        ({"metadata": {"format": "pt"}, "transformers_version": "5.9.0"}, True),
        ({"value": 2.0}, False),
        ({"num_attention_heads": 12}, False),
    ],
)
def test_default_backbone_is_identified_by_content(default_directory, tmp_path, changes, is_default):
    directory = write_backbone(tmp_path / "copy", **changes)
    backbone = resolve_backbone(directory)
    spec = ModelSpec.load(STRICT_MODEL).model_copy(update={"backbone": backbone})
    assert bool(find_namer(tmp_path, spec)) == bool(find_quantization_ranges(backbone)) == is_default
    assert pretrained.has_revision(directory, backbone.revision)
    assert pretrained.has_revision(directory, pretrained.compute_directory_revision(directory))  # of 0.1.0
    assert pretrained.has_revision(default_directory, backbone.revision) == is_default


def test_strict_model_initializes_a_run_with_the_backbone_directory(default_directory):
    assert InitialWeights(STRICT_MODEL, default_directory, Recipe()).backbone.id == str(default_directory)


def test_default_backbone_is_pinned(tmp_path, monkeypatch):
    def download_file(_, file_name, revision):
        return write_backbone(tmp_path / revision) / file_name

    write_backbone(tmp_path / "models--facebook--dinov2-small/snapshots/newer")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(pretrained, "hf_hub_download", download_file)
    stored_backbone = ModelSpec.load(STRICT_MODEL).backbone
    assert resolve_backbone(Recipe().backbone).revision == stored_backbone.revision


def test_transformers_gets_a_directory_and_never_a_hub_id(tmp_path, monkeypatch):
    """Given the id of pickled weights, `transformers` contacts a conversion service."""

    def download_snapshot(_, revision, allow_patterns):
        names = {"config.json", "pytorch_model.bin"} & set(allow_patterns)
        return write_files(tmp_path / revision, dict.fromkeys(names, ""))

    def load_model(source, **_):
        return SimpleNamespace(source=source), {"missing_keys": []}

    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(pretrained, "snapshot_download", download_snapshot)
    monkeypatch.setattr(transformers.AutoModel, "from_pretrained", load_model)
    spec = BackboneSpec(id="a/b", revision="1", width=8, patch=14)
    assert pretrained.load_pretrained(spec, safetensors_only=False).source == tmp_path / "1"
    with pytest.raises(KindofError, match=r"has model\.safetensors"):
        pretrained.load_pretrained(spec)
