import pytest
import torch

from tabtransformer.backbone.muon import orthogonalised


@pytest.mark.parametrize("scale", [1e-6, 1, 1e4])
def test_singular_values_come_near_one_and_the_vectors_stay(scale):
    left, right = torch.linalg.qr(
        torch.randn(2, 16, 16, generator=torch.Generator().manual_seed(0))
    ).Q
    matrix = left @ torch.diag(scale * torch.linspace(0.1, 1, 16)) @ right
    values = left.T @ orthogonalised(matrix[None])[0] @ right.T
    torch.testing.assert_close(values, torch.diag(values.diagonal()), atol=1e-3, rtol=0)
    assert 0.6 < values.diagonal().min() < values.diagonal().max() < 1.3


def test_no_momentum_gives_no_step():
    assert not orthogonalised(torch.zeros(3, 8, 8)).any()
