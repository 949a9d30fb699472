"""SAGAN: its layers, and the two ways in which its players step."""

import copy

import pytest
import torch
import torch.nn.functional as F

from gradstep.recipes import sagan


def batch():
    return torch.rand(6, 1, 8, 8), torch.arange(6) % 3


@pytest.mark.parametrize("shape", [(1, 1, 1), (1, 9, 14), (3, 33, 20), (1, 3, 256)])
def test_any_image_size(shape):
    model, labels = sagan.SAGAN(shape, classes=3), torch.tensor([0, 2])
    images = model.generator(labels)
    assert images.shape == (2, *shape)
    assert 0 <= images.min() <= images.max() <= 1
    assert model.discriminator(images, labels).shape == (2,)


def test_every_weight_has_spectral_norm_1():
    layers = [
        m
        for m in sagan.SAGAN((1, 8, 8), 3).modules()
        if isinstance(getattr(m, "weight", None), torch.Tensor)
    ]
    assert len(layers) == 17
    for layer in layers:
        weight = layer.weight.transpose(0, 1) if isinstance(layer, sagan.Double) else layer.weight
        assert torch.linalg.matrix_norm(weight.flatten(1), 2).item() == pytest.approx(1, abs=0.1)


def test_the_simultaneous_generator_starts_as_the_same_function_of_larger_weights():
    layers = []
    for simultaneous in False, True:
        torch.manual_seed(0)
        layers.append(sagan.SAGAN((1, 8, 8), 3, simultaneous).generator.project)
    small, large = (layer.parametrizations.weight.original for layer in layers)
    torch.testing.assert_close(large, sagan.SIMULTANEOUS_SCALE * small)
    torch.testing.assert_close(layers[0].weight, layers[1].weight)


def test_attention_starts_as_the_identity_and_then_equals_torchs():
    layer, x = sagan.SelfAttention(16).eval(), torch.randn(2, 16, 4, 6)
    assert torch.equal(layer(x), x)
    layer.gain.data.fill_(0.5)
    parts = layer.query(x), F.max_pool2d(layer.key(x), 2), F.max_pool2d(layer.value(x), 2)
    attended = F.scaled_dot_product_attention(*(part.flatten(2).mT for part in parts), scale=1)
    torch.testing.assert_close(layer(x), x + 0.5 * layer.out(attended.mT.reshape(2, 8, 4, 6)))


def test_each_class_has_its_own_gain_and_bias():
    layer, x = sagan.ConditionalNorm(2, classes=3), torch.randn(1, 2, 5, 5).expand(3, -1, -1, -1)
    labels = torch.tensor([2, 0, 1])
    deviation, mean = torch.std_mean(layer(x, labels), (2, 3), keepdim=True, correction=0)
    torch.testing.assert_close(mean, layer.bias[labels])
    torch.testing.assert_close(deviation, layer.gain[labels].abs(), rtol=1e-4, atol=0)


def test_the_hinge_losses():
    model = sagan.SAGAN((1, 8, 8), 3)
    model.discriminator.forward = lambda *_: torch.tensor([3.0, 0.5, -2.0, 1.0])
    d_loss, g_loss = sagan.hinge_losses(model, torch.zeros(2), torch.zeros(2), torch.zeros(2))
    assert (d_loss, g_loss) == (0.25 + 1, 0.5)


@pytest.mark.parametrize("simultaneous", [False, True])
def test_g_meets_the_old_d_only_in_a_simultaneous_step(simultaneous):
    model, (images, labels) = sagan.SAGAN((1, 8, 8), 3).eval(), batch()  # spectral norm stays put
    old, optimizers = copy.deepcopy(model), sagan.make_optimizers(model, simultaneous)
    step = sagan.simultaneous_step if simultaneous else sagan.alternating_step
    torch.manual_seed(1)
    step(model, optimizers, images, labels)

    def g_norm(discriminator):
        torch.manual_seed(1)
        loss = -discriminator(old.generator(labels), labels).mean()
        gradients = torch.autograd.grad(loss, list(old.generator.parameters()))
        return pytest.approx(torch.nn.utils.get_total_norm(gradients).item(), rel=1e-4)

    assert (optimizers["G"].report.grad_norm == g_norm(old.discriminator)) == simultaneous
    assert (optimizers["G"].report.grad_norm == g_norm(model.discriminator)) != simultaneous
    settings = [
        (o.param_groups[0]["lr"], o.param_groups[0]["betas"][0]) for o in optimizers.values()
    ]
    assert settings == ([(4e-4, 0.5)] * 2 if simultaneous else [(4e-4, 0), (1e-4, 0)])


def test_each_rate_decays_after_a_delay_by_its_own_counter(monkeypatch):
    monkeypatch.setattr(sagan, "DECAY", 1)
    monkeypatch.setattr(sagan, "DECAY_DELAY", 2)
    model, (images, labels) = sagan.SAGAN((1, 8, 8), 3), batch()
    optimizers, rates = sagan.make_optimizers(model), []
    for step in range(8):  # D skips two steps, and G none
        sagan.alternating_step(model, optimizers, images * (torch.nan if step < 2 else 1), labels)
        rates.append([opt.param_groups[0]["lr"] for opt in optimizers.values()])
    assert [opt.updates for opt in optimizers.values()] == [6, 8]
    assert [d / 4e-4 for d, _ in rates] == pytest.approx([1, 1, 1, 1, 1, 1 / 2, 1 / 3, 1 / 4])
    assert [g / 1e-4 for _, g in rates] == pytest.approx([1, 1, 1, 1 / 2, 1 / 3, *[1 / 4] * 3])
