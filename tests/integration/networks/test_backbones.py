import pytest
import torch
from transformers import Dinov2WithRegistersConfig, Dinov2WithRegistersModel

from kindof import KindofError
from kindof.networks.backbones.features import LEVEL_COUNT, Features
from kindof.networks.build import build_backbone, resolve_backbone


def save_random_backbone(directory):
    config = Dinov2WithRegistersConfig(
        hidden_size=16, num_hidden_layers=4, num_attention_heads=2, patch_size=14
    )
    Dinov2WithRegistersModel(config).save_pretrained(directory)
    return directory


def test_packed_features_exclude_register_tokens(tmp_path):
    backbone = build_backbone(resolve_backbone(save_random_backbone(tmp_path)))
    pixels = torch.randint(256, (1, 56, 56, 3), dtype=torch.uint8)
    features = Features(backbone(pixels))
    assert [level.shape for level in features.levels] == [(1, 16, 16)] * LEVEL_COUNT
    half_size_image = pixels.view(28, 2, 28, 2, 3).float().mean(dim=(1, 3)).permute(2, 0, 1) / 255
    assert torch.allclose(features.thumbnail[0], half_size_image, atol=1e-6)


def test_backbone_whose_weights_have_changed_is_rejected(tmp_path):
    spec = resolve_backbone(save_random_backbone(tmp_path))
    save_random_backbone(tmp_path)
    with pytest.raises(KindofError, match="no longer in"):
        build_backbone(spec)
