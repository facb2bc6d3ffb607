import pytest
import torch

from kindof.training.optimizers import Muon


@pytest.mark.parametrize("shape", [(8, 20), (20, 8)])
def test_muon_matches_the_pytorch_implementation(shape):
    torch.manual_seed(0)
    actual = torch.zeros(shape, requires_grad=True)
    expected = torch.zeros(shape, requires_grad=True)
    optimizers = [
        Muon([actual], 0.1, weight_decay=0.1, momentum=0.9),
        torch.optim.Muon([expected], 0.1, weight_decay=0.1, momentum=0.9, adjust_lr_fn="match_rms_adamw"),
    ]
    for gradient in torch.randn(3, *shape):
        actual.grad = gradient.clone()
        expected.grad = gradient.clone()
        for optimizer in optimizers:
            optimizer.step()
    assert (actual - expected).norm() < 0.05 * expected.norm()
