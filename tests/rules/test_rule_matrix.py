"""Every rule, dtype and back end, through the same contracts."""

import pytest
import torch
from reference_rules import reference
from support import (
    CLASSES,
    HALVES,
    ROUNDING,
    RULES,
    assert_identical,
    is_matrix,
    linear_loss,
    precise,
    random_gradients,
    snapshot,
    through_disk,
)
from torch import nn

import gradstep as gs

LR, CLIP, DECAY = 0.01, 4.0, 0.75


def test_the_matrix_lists_every_rule():
    assert sorted(RULES) == sorted(kind.__name__ for kind in CLASSES)


def build(rule, dtype, backend):
    shapes = [(6, 7), (3, 2) if rule == "Muon" else (3,)]
    model = nn.ParameterList(torch.randn(shape).to(dtype) for shape in shapes)
    options = dict(clip_norm=CLIP, average=DECAY, loss_scale=8, backend=backend)
    if rule == "MuonAdamW":
        options["muon"] = is_matrix
    return model, gs.optimizer(rule, model, lr=LR, **RULES[rule], **options)


def cases():
    """Numba compiles for each, and Triton's interpreter is slow, so they share out the dtypes."""
    for i, rule in enumerate(RULES):
        for j, dtype in enumerate([torch.float32, *HALVES, torch.float64]):
            yield rule, dtype, "eager"
            yield rule, dtype, ("numba", "triton")[(i + j) % 2]
            yield pytest.param(rule, dtype, "cuda", marks=pytest.mark.gpu)


@pytest.mark.parametrize(("rule", "dtype", "backend"), list(cases()), ids=str, indirect=["backend"])
def test_contracts(rule, dtype, backend):
    model, opt = build(rule, dtype, backend)
    assert opt.backend == backend
    exact = [nn.Parameter(p.detach().double().clone()) for p in model]
    averages = [p.detach().clone() for p in exact]
    exact_opt = reference(rule)(exact, lr=LR, **RULES[rule])
    slack = (1e-12 if dtype is torch.float64 else 2e-6) * ROUNDING.get(rule, 1)
    tolerances = dict(rtol=0, atol=slack)

    # It follows a float64 reference: clipped or not, and with a parameter that sits a step out.
    for size, used in (1, 2), (0.25, 1), (1, 2):
        gradients = random_gradients(model[:used], size)
        report = opt.minimize(linear_loss(model[:used], gradients))
        norm = torch.cat([g.flatten() for g in gradients]).double().norm().item()
        exact_opt.zero_grad()
        for p, g in zip(exact, gradients, strict=False):
            p.grad = g.double() * CLIP / max(norm, CLIP)
        exact_opt.step()
        assert report.grad_norm == pytest.approx(norm, rel=1e-6)
        for p, expected, average in zip(model, exact, averages, strict=True):
            average.lerp_(expected.detach(), 1 - DECAY)
            torch.testing.assert_close(precise(opt, p).double(), expected, **tolerances)
            torch.testing.assert_close(opt.state[p]["average"].double(), average, **tolerances)
            assert torch.equal(p, precise(opt, p).to(dtype))

    # A skip leaves every bit.
    weights, before = snapshot(model, opt)
    gradients = random_gradients(model)
    gradients[1][2] = torch.inf
    assert not opt.minimize(linear_loss(model, gradients)).applied
    assert_identical((weights, before["state"]), (model.state_dict(), opt.state_dict()["state"]))

    # A resumed run equals the unbroken one.
    resumed, resumed_opt = build(rule, dtype, backend)
    resumed_opt.load_state_dict(through_disk(opt.state_dict()))
    resumed.load_state_dict(model.state_dict())
    gradients = random_gradients(model)
    opt.minimize(linear_loss(model, gradients))
    resumed_opt.minimize(linear_loss(resumed, gradients))
    assert_identical(snapshot(model, opt), snapshot(resumed, resumed_opt))
