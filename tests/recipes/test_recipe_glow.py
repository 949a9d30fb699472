"""Glow and joint Glow: the inverse, the likelihood, and who gets which gradient."""

import math

import pytest
import torch
from torch.autograd.functional import jacobian

import gradstep as gs
from gradstep.recipes import data, flows, glow, joint_glow


def random_flow(shape, classes=0, **options):
    """A new flow's couplings and priors are zero, which would hide their faults."""
    model = glow.Glow(shape, classes, depth=2, width=4, **options)
    for parameter in model.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
    return model


def random_bytes(*shape):
    return torch.randint(256, shape, dtype=torch.uint8)


@pytest.mark.parametrize("shape", [(1, 8, 8), (3, 5, 7), (1, 1, 1), (1, 4, 40)])
@pytest.mark.parametrize("classes", [0, 3])
def test_the_inverse_gives_back_every_pixel(shape, classes):
    model, labels = random_flow(shape, classes).double(), torch.tensor([2, 0])
    pixels = random_bytes(2, *shape)
    x = model.dequantise(pixels, noise=False).double()
    back = model.inverse(model(x, labels).latents, labels)
    torch.testing.assert_close(back, x, rtol=0, atol=1e-12)
    assert torch.equal((model.quantise(back) * 255).round().byte(), pixels)


@pytest.mark.parametrize("shape", [(1, 4, 8), (3, 4, 4), (1, 8, 40)])
def test_the_log_determinant_is_that_of_the_full_jacobian(shape):
    model, labels = random_flow(shape, classes=3).double(), torch.tensor([1, 2])
    x = model.dequantise(random_bytes(2, *shape)).double()

    def encode(flat):
        latents = model(flat.view(1, *shape), labels[1:]).latents
        return torch.cat([latent.flatten() for latent in latents])

    full = jacobian(encode, x[1].flatten(), vectorize=True)
    torch.testing.assert_close(model(x, labels).logdet[1], torch.linalg.slogdet(full).logabsdet)


@pytest.mark.parametrize("bits", [8, 5])
def test_the_four_statistics(bits):
    model, labels = random_flow((1, 4, 4), classes=3, bits=bits), torch.tensor([0, 1, 2, 2])
    pixels = random_bytes(4, 1, 4, 4)
    torch.manual_seed(1)
    found, _ = glow.statistics(model, pixels, labels, weight_y=0.5)
    torch.manual_seed(1)
    z = (pixels / 2 ** (8 - bits)).floor() / 2**bits - 0.5 + torch.rand(4, 1, 4, 4) / 2**bits
    latents, logdet, top = model(z, labels)
    log_p = sum(torch.distributions.Normal(0, 1).log_prob(x).sum((1, 2, 3)) for x in latents)
    bits_x = ((16 * bits * math.log(2) - logdet - log_p) / (16 * math.log(2))).mean()
    chances = model.classifier(top.mean((2, 3))).softmax(1)
    bits_y = -chances[range(4), labels].log2().mean()
    error = (chances.argmax(1) != labels).float().mean()
    expected = {"loss": bits_x + 0.5 * bits_y, "bits_x": bits_x, "bits_y": bits_y, "error": error}
    torch.testing.assert_close(found, expected)


def test_padding_does_not_flatter_the_bits():
    padded, whole = random_flow((1, 2, 4)), random_flow((1, 4, 4))
    whole.load_state_dict(padded.state_dict())
    pixels, labels, totals = random_bytes(3, 1, 2, 4), torch.zeros(3, dtype=torch.int64), []
    for model, given in (padded, pixels), (whole, padded.pad(pixels)):
        torch.manual_seed(1)
        totals.append(glow.statistics(model, given, labels)[0]["bits_x"] * given[0].numel())
    torch.testing.assert_close(*totals)


def test_initialisation_standardises_every_actnorm():
    model, outputs = random_flow((3, 8, 8)), []
    pixels, labels = random_bytes(16, 3, 8, 8), torch.zeros(16, dtype=torch.int64)
    torch.manual_seed(1)
    glow.initialise(model, pixels, labels)
    for layer in model.modules():
        if isinstance(layer, flows.ActNorm):
            layer.register_forward_hook(lambda _, inputs, output: outputs.append(output[0]))
    torch.manual_seed(1)
    glow.statistics(model, pixels, labels)
    assert len(outputs) == 4
    for output in outputs:
        deviation, mean = torch.std_mean(output, (0, 2, 3), correction=0)
        assert mean.abs().max() < 1e-4 and (deviation - 1).abs().max() < 1e-4


@pytest.mark.parametrize(
    ("name", "kind", "scale_beta2"),
    [
        ("adamax", gs.GlowAdamax, None),
        ("adam", gs.TFAdam, None),
        ("adam2", gs.GlowAdam2, False),
        ("adam2_old", gs.GlowAdam2, True),
    ],
)
def test_rules_by_name_share_their_decay_with_the_average(name, kind, scale_beta2):
    optimizer = glow.make_optimizer(random_flow((1, 4, 4)), 500, name, polyak_epochs=2)
    (group,) = optimizer.param_groups
    assert (type(optimizer), group.get("scale_beta2")) == (kind, scale_beta2)
    assert group["betas"][1] == optimizer.average(10**6) == 0.999


def test_on_a_small_data_set_a_gradient_that_dies_moves_its_weight_little():
    model = random_flow((1, 4, 4))
    optimizer, before = glow.make_optimizer(model, updates_per_epoch=3), model.top_prior.clone()
    for step in range(100):
        optimizer.minimize(model.top_prior.sum() * (step == 0))
    assert 0 < (model.top_prior - before).abs().max() < 1e-3


@pytest.mark.parametrize("code_loss_scale", [0, 3])
def test_each_flow_gets_the_code_term_once_or_not_at_all(code_loss_scale):
    model = joint_glow.JointGlow(random_flow((1, 4, 4)), random_flow((1, 4, 4)))
    a, b, labels = random_bytes(5, 1, 4, 4), random_bytes(5, 1, 4, 4), torch.zeros(5).long()
    torch.manual_seed(1)
    (of_a, code_a), (of_b, code_b) = (
        glow.statistics(flow, pixels, labels) for flow, pixels in [(model.a, a), (model.b, b)]
    )
    code_loss = (code_a - code_b).square().mean()
    (2 * (of_a["bits_x"] + of_b["bits_x"]) + code_loss_scale * code_loss).backward()
    expected = [
        torch.nn.utils.get_total_norm(p.grad for p in f.parameters()).item()
        for f in model.children()
    ]
    model.zero_grad()

    optimizers = joint_glow.make_optimizers(model, updates_per_epoch=10)
    torch.manual_seed(1)
    found = joint_glow.train_step(
        model, optimizers, a, b, labels, code_loss_scale=code_loss_scale, mle_loss_scale=2
    )
    assert [opt.report.grad_norm for opt in optimizers.values()] == pytest.approx(expected, 1e-5)
    assert found["code_loss"] == pytest.approx(code_loss.item())


def test_the_code_loss_is_what_makes_translation_work():
    digits = data.load(None, size=4)
    a, b, errors = digits.pixels, 255 - digits.pixels, []
    for code_loss_scale in 0, 1:
        torch.manual_seed(0)
        model = joint_glow.JointGlow(*(glow.Glow((1, 4, 4), depth=1, width=8) for _ in "AB"))
        for flow, pixels in (model.a, a), (model.b, b):
            glow.initialise(flow, pixels, digits.labels)
        optimizers = joint_glow.make_optimizers(model, updates_per_epoch=10, lr=0.05)
        for _ in range(120):
            chosen = torch.randint(1500, (32,))
            batch = a[chosen], b[chosen], digits.labels[chosen]
            joint_glow.train_step(model, optimizers, *batch, code_loss_scale=code_loss_scale)
        errors.append((joint_glow.translate(model, a[1500:]) - b[1500:] / 255).square().mean())
    assert errors[1] < errors[0] / 2
