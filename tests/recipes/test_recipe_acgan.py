"""The ACGAN: its layers, who updates what, and that it learns."""

import copy

import pytest
import torch
from sklearn.datasets import load_digits
from sklearn.svm import SVC
from torch import nn

import gradstep as gs
from gradstep.recipes import acgan, layers
from gradstep.recipes.settings import ACGANSettings, Request
from gradstep.recipes.trainer import sampling
from gradstep.recipes.trainer.loop import train


def weight_shapes(module):
    return [tuple(p.shape) for p in module.parameters() if p.dim() > 1]


def test_the_layers_at_28x28(as_shipped):
    with torch.device("meta"):
        model = acgan.ACGAN((1, 28, 28), classes=10)
    top = 7 * 7 * 128
    generator = [(1024, 72), (top, 1024), (128, 64, 4, 4), (64, 1, 4, 4)]
    discriminator = [(64, 1, 4, 4), (128, 64, 4, 4), (1024, top), (1, 1024)]
    assert weight_shapes(model.generator) == generator
    assert weight_shapes(model.discriminator) == discriminator
    assert weight_shapes(model.classifier) == [(128, 1024), (10, 128)]


@pytest.mark.parametrize("shape", [(1, 1, 1), (1, 9, 14), (3, 33, 20), (1, 3, 256)])
def test_other_image_sizes(shape):
    model = acgan.ACGAN(shape, classes=3)
    samples = model.generator(torch.arange(6) % 3)
    assert samples.shape == (6, *shape)
    logits, _ = model.discriminator(samples)
    assert logits.shape == (6, 1)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(
    ("ours", "torchs", "shape"),
    [
        (layers.Linear(6, 5), nn.Linear(6, 5), (4, 6)),
        (layers.Halve(3, 5), nn.Conv2d(3, 5, 4, 2, 1), (2, 3, 4, 4)),
        (layers.Double(3, 5), nn.ConvTranspose2d(3, 5, 4, 2, 1), (2, 3, 2, 2)),
    ],
    ids=["linear", "halve", "double"],
)
def test_a_half_layer_is_torchs_layer_rounded(ours, torchs, shape, dtype):
    torch.manual_seed(0)
    ours, torchs = copy.deepcopy(ours).to(dtype), copy.deepcopy(torchs).double()
    ours.reset_parameters()
    torchs.load_state_dict(ours.state_dict())
    x = torch.randn(shape).to(dtype)

    def results(layer, x):
        y = layer(x.requires_grad_())
        return y, *torch.autograd.grad(y.sum(), [x, *layer.parameters()])

    for half, exact in zip(results(ours, x.clone()), results(torchs, x.double()), strict=True):
        eps = torch.finfo(dtype).eps
        torch.testing.assert_close(half, exact.to(dtype), rtol=eps, atol=eps)


def test_widened_layers_still_overflow_and_underflow():
    layer = layers.Linear(1, 1, bias=False).half()
    nn.init.constant_(layer.weight, 1000)
    assert layer(torch.tensor([[100.0]]).half()).isinf()
    (layer(torch.tensor([[1e-4]]).half()).float() * 1e-4).backward()
    assert layer.weight.grad == 0


def test_each_player_gets_the_gradients_of_its_own_parts():
    torch.manual_seed(0)
    model = acgan.ACGAN((1, 8, 8), classes=4)
    optimizers = acgan.make_optimizers(model)
    acgan.train_step(model, optimizers, torch.rand(8, 1, 8, 8), torch.arange(8) % 4)

    def names(*prefixes):
        return {name for name, _ in model.named_parameters() if name.startswith(prefixes)}

    assert {player: set(opt.report.tensors) for player, opt in optimizers.items()} == {
        "D": names("discriminator"),
        "G": names("generator"),
        "Q": names("discriminator.body", "classifier", "generator"),
    }


def test_each_player_has_its_own_loss_scale():
    torch.manual_seed(0)
    model = acgan.ACGAN((1, 8, 8), classes=4)
    optimizers = acgan.make_optimizers(model, gs.DynamicScale(init_scale=64))
    batch = torch.rand(8, 1, 8, 8), torch.arange(8) % 4
    optimizers["D"].minimize(acgan.discriminator_loss(model, *batch) * torch.inf)
    acgan.train_step(model, optimizers, *batch)
    assert [opt.report.loss_scale for opt in optimizers.values()] == [32, 64, 64]


def test_it_learns_varied_digits_of_the_class_asked_for_in_fp16(tmp_path):
    run = train(ACGANSettings(precision="fp16", steps=450, seed=0), tmp_path)
    rows = sampling.draw(sampling.read(run), Request(count=100))
    samples = torch.stack([images for _, images in rows]).flatten(2)

    # Chance is 100 of 1,000. The bounds leave room for another CPU's rounding to change the run.
    real, labels = load_digits(return_X_y=True)
    verdicts = SVC().fit(real / 16, labels).predict(samples.flatten(0, 1).numpy())
    assert (torch.from_numpy(verdicts).view(10, 100) == torch.arange(10)[:, None]).sum() >= 850
    for label, drawn in enumerate(samples):
        real_spread = torch.pdist(torch.from_numpy(real[labels == label] / 16)).mean()
        assert torch.pdist(drawn).mean() > 0.3 * real_spread
