"""Pass 1 adds in float32 where it can, and must still agree with float64."""

import pytest
import torch
from torch import nn

import gradstep as gs


@pytest.mark.parametrize("scale", [1e-42, 1e-25, 1e-12, 1, 1e12, 1e25, 3e37])
def test_statistics_agree_with_float64_at_every_size_and_scale(scale):
    gradients = {str(n): torch.randn(n) * scale for n in (1, 31, 32, 33, 1057, 16_385, 50_001)}
    gradients["constant"] = torch.full([40_000], 0.7 * scale)
    gradients["sparse"] = (torch.randn(9, 70) * scale).to_sparse(1)
    weights = [(name, nn.Parameter(torch.zeros(x.shape))) for name, x in gradients.items()]
    report = gs.SGD(weights, lr=0).apply(gradients)
    assert report.applied
    for name, gradient in gradients.items():
        x = gradient.to_dense().double().abs()
        expected = x.norm().item(), x.mean().item(), x.max().item()
        assert report.tensors[name] == pytest.approx(expected, rel=1e-6, abs=0)
