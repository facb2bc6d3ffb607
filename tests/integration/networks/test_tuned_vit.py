import pytest
import torch
from support.transformer import VIT_SPEC
from transformers import Dinov2Config, Dinov2Model

from kindof import KindofError
from kindof.networks.backbones.features import normalize_pixels
from kindof.networks.backbones.tuned_vit import TunedVit
from kindof.system.filesystem import compute_file_digest

PIXELS = torch.randint(256, (2, 96, 96, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))


@pytest.fixture
def stored(tmp_path):
    """A random backbone, and the spec of its file."""
    torch.manual_seed(0)
    backbone = TunedVit(VIT_SPEC).eval().requires_grad_(False)
    path = tmp_path / "backbone.safetensors"
    path.write_bytes(backbone.serialize_weights())
    return backbone, VIT_SPEC.model_copy(update={"weights_path": path, "revision": compute_file_digest(path)})


@torch.no_grad()
def test_copy_of_dinov2_gives_its_tokens():
    torch.manual_seed(0)
    config = Dinov2Config(
        hidden_size=32, num_hidden_layers=4, num_attention_heads=2, image_size=96, patch_size=16
    )
    dinov2 = Dinov2Model(config).eval()
    for parameter in dinov2.parameters():
        parameter += 0.1 * torch.randn_like(parameter)
    backbone = TunedVit(VIT_SPEC)
    backbone.copy_dinov2(dinov2)
    expected = dinov2(normalize_pixels(PIXELS)).last_hidden_state[:, 1:]
    torch.testing.assert_close(backbone(PIXELS)[..., 96:128], expected, atol=1e-4, rtol=1e-4)


def test_stored_backbone_approximates_the_original(stored):
    backbone, spec = stored
    expected = backbone(PIXELS)
    assert 0 < (TunedVit.load(spec)(PIXELS) - expected).norm() / expected.norm() < 0.03


def test_fixing_the_input_size_changes_no_feature(stored):
    backbone, _ = stored
    expected = backbone(PIXELS[:, :64, :64])
    backbone.fix_input_size(64)
    assert torch.equal(backbone(PIXELS[:, :64, :64]), expected)


def test_changed_or_missing_file_is_rejected(stored):
    _, spec = stored
    spec.weights_path.write_bytes(spec.weights_path.read_bytes()[:-1] + b"x")
    with pytest.raises(KindofError, match=r"backbone\.safetensors is damaged"):
        TunedVit.load(spec)
    spec.weights_path.unlink()
    with pytest.raises(KindofError, match=r"backbone\.safetensors is missing"):
        TunedVit.load(spec)
