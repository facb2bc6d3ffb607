import pytest
import torch

from kindof.config.mining import TapmConfig
from kindof.mining.tapm import autoencoder
from kindof.mining.tapm.autoencoder import assign_levels, pool_region_tokens
from kindof.mining.tapm.scoring import fit_autoencoder


def test_region_tokens_are_pooled_inside_the_box_on_each_level():
    feature_maps = [((torch.arange(width) + 0.5) / width).expand(1, 4, width) for width in (12, 24)]
    tokens = pool_region_tokens(feature_maps, torch.tensor([[0.2, 0, 0.8, 1]]), grid_size=3)
    assert torch.allclose(tokens[0, :, :, 0], torch.tensor([0.3, 0.5, 0.7] * 3).expand(2, -1))
    assert assign_levels(torch.tensor([20.0, 40, 100, 200, 400]), [32, 64, 128, 256], 4).tolist() == [
        0,
        1,
        2,
        3,
        3,
    ]


def test_contrastive_loss_and_alignment_match_their_formulas():
    latents = torch.tensor([[2.0, 0], [0.8, 0.6], [-1, 0]])
    loss = autoencoder.compute_contrastive_loss(
        latents, torch.tensor([False, True, False]), torch.tensor([1.0, 0]), margin=0.5
    )
    assert loss.item() == pytest.approx((0.5**2 + 0.2**2 + 0) / 3)
    centroids = autoencoder.compute_class_prototypes(torch.tensor([[3.0, 0], [0, 1]]), torch.tensor([4, 7]))
    assert autoencoder.compute_alignment(latents, centroids).tolist() == pytest.approx([1, 0.9, 0.5])


@pytest.mark.parametrize(("weight", "is_independent"), [(0, True), (0.5, False)])
def test_autoencoder_ignores_proposals_only_without_the_prototype_loss(weight, is_independent):
    known = torch.arange(8) < 4
    tokens = torch.randn(8, 1, 4, 4, generator=torch.Generator().manual_seed(0))
    latents = []
    for proposal_sign in (1, -1):
        torch.manual_seed(0)
        inputs = torch.cat([tokens[:4], proposal_sign * tokens[4:]])
        model = fit_autoencoder(inputs, known, TapmConfig(contrastive_weight=weight, batch=8, max_steps=3))
        latents.append(model(tokens)[0])
    assert torch.allclose(*latents, atol=1e-5) == is_independent
