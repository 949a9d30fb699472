"""Several optimizers on one model."""

import copy
import math

import pytest
import torch
from support import assert_identical, loss_of, mlp, precise, vector
from torch import nn

import gradstep as gs


def gan():
    return nn.ModuleDict({"gen": nn.Linear(3, 4), "disc": mlp()})


def descended(module, loss):
    parameters = list(module.parameters())
    gradients = torch.autograd.grad(loss, parameters, retain_graph=True)
    return [p.detach() - g for p, g in zip(parameters, gradients, strict=True)]


def test_interleaved_micro_batches_stay_with_their_player():
    model, z = gan(), torch.randn(2, 5, 3)
    g_opt, d_opt = (gs.SGD(gs.select(model, name), lr=1) for name in model)
    score = lambda z: model.disc(model.gen(z))  # noqa: E731
    expected = descended(model.gen, score(z).mean()) + descended(
        model.disc, score(z).square().mean()
    )
    for part in z:
        g_opt.backward(score(part).mean())
        d_opt.backward(score(part).square().mean())
    g_opt.step()
    d_opt.step()
    torch.testing.assert_close(list(model.parameters()), expected)


def test_minimize_takes_every_gradient_at_todays_weights():
    model = gan()
    g_opt, q_opt = gs.SGD(model.gen, lr=1), gs.SGD(model, lr=1)
    y = model.disc(model.gen(torch.randn(5, 3)))
    expected = descended(model, y.square().mean())
    for i, (p, moved) in enumerate(
        zip(model.gen.parameters(), descended(model.gen, y.mean()), strict=True)
    ):
        expected[i] += moved - p.detach()
    reports = gs.minimize({g_opt: y.mean(), q_opt: y.square().mean()})
    torch.testing.assert_close(list(model.parameters()), expected)
    assert reports == {g_opt: g_opt.report, q_opt: q_opt.report}


def test_one_bad_loss_leaves_every_player_as_it_was():
    a, b = vector(0.0), vector(0.0)
    first, second = gs.SGD([a]), gs.SGD([b])
    with pytest.raises(ValueError, match="reaches none"):
        gs.minimize({first: a.sum(), second: a.sum()})
    assert (a.item(), first.gradients()) == (0, {})


def test_one_players_overflow_is_not_anothers(backend):
    policy, x, results = gs.DynamicScale(256), torch.randn(5, 4), []
    start = nn.ModuleList([mlp(torch.float16), mlp(torch.float16)])
    for factor in 1, math.inf:
        a, b = copy.deepcopy(start)
        a_opt, b_opt = (gs.AdamW(m, loss_scale=policy, backend=backend) for m in (a, b))
        for _ in range(2):
            gs.minimize({a_opt: factor * loss_of(a, x), b_opt: loss_of(b, x)})
        results.append((b.state_dict(), b_opt.state_dict()))
    assert_identical(*results)
    assert (a_opt.report.loss_scale, b_opt.report.loss_scale) == (128, 256)


def test_a_shared_half_trunk_gets_both_updates_and_its_frozen_layer_none(backend):
    w, frozen = (vector(1.0, dtype=torch.bfloat16) for _ in range(2))
    frozen.requires_grad_(False)
    a, b = (gs.SGD([w, frozen], lr=2**-12, backend=backend) for _ in range(2))
    for _ in range(8):
        gs.minimize({a: (w * frozen).sum(), b: (3 * w * frozen).sum()})
    assert a.state[w]["master"] is b.state[w]["master"]
    assert (w.item(), frozen.item(), frozen.requires_grad) == (1 - 2**-7, 1, False)

    frozen.requires_grad_(True)
    a.minimize(frozen.sum())
    assert precise(a, frozen).item() == 1 - 2**-12


def test_each_player_has_its_own_counter_and_schedule():
    d, g = vector(0.0), vector(0.0)
    d_opt, g_opt = gs.SGD([d], lr=lambda n: n), gs.SGD([g], lr=lambda n: 10**n)
    for _ in range(3):
        for _ in range(5):
            d_opt.minimize((d + g).sum())
        g_opt.minimize((d + g).sum())
    assert (d_opt.report.updates, g_opt.report.updates) == (15, 3)
    assert (d.item(), g.item()) == (-sum(range(15)), -111)


def test_a_torch_optimizer_may_own_the_grad():
    w = vector(0.0)
    ours, theirs = gs.SGD([w], lr=1), torch.optim.SGD([w], lr=1)
    (10 * w).sum().backward()
    ours.minimize(w.sum())
    theirs.step()
    assert w.item() == -11


def test_a_stale_graph_raises(backend):
    model = mlp()
    opt, stale = gs.SGD(model, backend=backend), loss_of(model, torch.randn(3, 4))
    opt.minimize(loss_of(model, torch.randn(3, 4)))
    with pytest.raises(RuntimeError, match="inplace operation"):
        opt.backward(stale)


def test_a_loop_inside_autocast_sees_the_new_weights():
    model, x = nn.Linear(4, 1), torch.ones(1, 4)
    opt = gs.SGD(model, lr=1)
    with torch.autocast("cpu", torch.bfloat16):
        before = model(x)
        opt.minimize(before.sum())
        assert (model(x) - before).item() == pytest.approx(-5, abs=0.1)
