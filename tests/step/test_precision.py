"""Half precision, loss scales and the clip."""

import copy

import pytest
import torch
from support import (
    HALVES,
    assert_identical,
    linear_loss,
    loss_of,
    mlp,
    precise,
    random_gradients,
    through_disk,
    vector,
)
from torch import nn

import gradstep as gs


def test_masters_equal_an_fp32_run_through_a_save(backend):
    half = nn.Linear(40, 9).half()
    full = copy.deepcopy(half).float()
    options = dict(lr=1e-3, clip_norm=1, backend=backend)
    half_opt, full_opt = gs.AdamW(half, loss_scale=128, **options), gs.AdamW(full, **options)
    for step in range(20):
        if step == 10:
            saved, half = through_disk(half_opt.state_dict()), copy.deepcopy(half)
            half_opt = gs.AdamW(half, loss_scale=128, **options)
            half_opt.load_state_dict(saved)
        gradients = random_gradients(full.parameters())
        half_opt.minimize(linear_loss(half.parameters(), gradients))
        full_opt.minimize(linear_loss(full.parameters(), gradients))
    assert_identical([precise(half_opt, p) for p in half.parameters()], list(full.parameters()))


def test_every_dtype_in_a_mixed_model_is_unscaled(backend):
    weights = [vector(0.0, dtype=dtype) for dtype in (*HALVES, torch.float32, torch.float64)]
    opt = gs.SGD(weights, lr=1, loss_scale=128, backend=backend)
    report = opt.minimize(sum(0.5 * w.float().sum() for w in weights))
    assert [w.item() for w in weights] == [-0.5] * 4
    assert (report.grad_norm, report.loss_scale) == (1, 128)


@pytest.mark.parametrize("dtype", HALVES)
def test_updates_too_small_for_the_weight_add_up_in_the_master(dtype, backend):
    w = vector(1.0, dtype=dtype)
    opt = gs.SGD([w], lr=2**-14, loss_scale=None, backend=backend)
    for _ in range(64):
        opt.minimize(w.sum())
    assert w.item() == 1 - 2**-8


def test_the_cast_saturates(backend):
    w = vector(65000.0, -65000.0, dtype=torch.float16)
    opt = gs.SGD([w], lr=5000, backend=backend)
    opt.apply({"0": torch.tensor([-1.0, 1.0])})
    assert w.tolist() == [65504, -65504]
    opt.apply({"0": torch.tensor([1.0, -1.0])})
    assert w.tolist() == [64992, -64992]


@pytest.mark.parametrize("scale", [1, 1024])
def test_the_clip_sees_the_unscaled_norm(scale, backend):
    a, b = vector(0.0), vector(0.0)
    opt = gs.SGD([{"params": a}, {"params": b}], 1, clip_norm=1, loss_scale=scale, backend=backend)
    assert opt.minimize(3 * a.sum() + 4 * b.sum()).grad_norm == 5
    assert [a.item(), b.item()] == pytest.approx([-0.6, -0.8])


@pytest.mark.parametrize(
    ("dtype", "size"),
    [(torch.float32, 3e38), (torch.bfloat16, 2.0**127), (torch.float64, 1e300)],
)
def test_a_huge_finite_gradient_is_clipped_and_not_skipped(dtype, size, backend):
    w = nn.Parameter(torch.zeros(10_000, dtype=dtype))
    opt = gs.SGD([w], lr=1, clip_norm=1e-3, backend=backend)
    report = opt.apply({"0": torch.full_like(w, size)})
    assert report.grad_norm == pytest.approx(100 * size)
    assert precise(opt, w).double().norm().item() == pytest.approx(1e-3)


@pytest.mark.parametrize(("dtype", "size"), [(torch.float32, 1e-30), (torch.float64, 1e-200)])
def test_a_tiny_gradient_has_a_norm(dtype, size, backend):
    w = nn.Parameter(torch.zeros(100, dtype=dtype))
    report = gs.SGD([w], backend=backend).apply({"0": torch.full_like(w, size)})
    assert report.grad_norm == pytest.approx(10 * size, rel=1e-6, abs=0)


def test_tiny_gradients_survive_fp16_autocast_by_default():
    model, x = nn.Linear(4, 1, bias=False), torch.ones(1, 4)
    before = model.weight.detach().clone()
    with torch.autocast("cpu", torch.float16):
        loss = model(x).float().sum() * 1e-8
    report = gs.SGD(model, lr=1e7).minimize(loss)
    assert report.loss_scale == 2**16
    torch.testing.assert_close(model.weight.detach(), before - 0.1, rtol=0, atol=1e-3)


def test_auto_scales_only_graphs_that_hold_fp16():
    w = vector(1.0)
    opt = gs.SGD([w])
    casts = torch.float32, torch.bfloat16, torch.float16, torch.float32
    scales = [opt.minimize(w.to(dtype).float().sum() * 1e-3).loss_scale for dtype in casts]
    assert scales == [1, 1, 2**16, 1]


def test_a_scale_beyond_fp16_is_applied_in_fp32():
    w = vector(1.0, dtype=torch.float16)
    report = gs.SGD([w], loss_scale=2**20).minimize(w.float().sum() * 2**-30)
    assert (report.applied, report.grad_norm) == (True, 2**-30)


def scales_under(policy, outcomes):
    w = vector(0.0)
    opt = gs.SGD([w], loss_scale=policy)
    return [opt.minimize(w.sum() * (1 if x == "+" else torch.inf)).loss_scale for x in outcomes]


def test_the_dynamic_scale_moves_as_torchs_does():
    outcomes, settings = "++-+++++--++++", dict(init_scale=64, growth_interval=2)
    w, scaler, expected = vector(0.0), torch.amp.GradScaler("cpu", **settings), []
    opt = torch.optim.SGD([w])
    for outcome in outcomes:
        opt.zero_grad()
        expected.append(scaler.get_scale())
        scaler.scale(w.sum() * (1 if outcome == "+" else torch.inf)).backward()
        scaler.step(opt)
        scaler.update()
    assert scales_under(gs.DynamicScale(**settings), outcomes) == expected


def test_the_dynamic_scale_can_move_as_tensorflows_does():
    policy = gs.DynamicScale(2, backoff_factor=0.75, backoff_interval=2, floor=1)
    assert scales_under(policy, "-+-+-----") == [2, 2, 2, 1.5, 1.5, 1.5, 1.125, 1.125, 1]


def test_the_dynamic_scale_stops_at_its_ceiling():
    assert scales_under(gs.DynamicScale(2, growth_interval=1, ceiling=6), "++++") == [2, 4, 6, 6]


def test_defaults_of_the_dynamic_scale_give_way():
    assert scales_under(gs.DynamicScale(ceiling=8), "-+") == [8, 4]
    assert scales_under(gs.DynamicScale(init_scale=2**60), "-+") == [2**60, 2**59]


def test_a_fixed_scale_skips_and_stays():
    assert scales_under(128, "+--+") == [128] * 4


@pytest.mark.parametrize("dtype", HALVES)
def test_weights_loaded_after_the_optimizer_was_built_are_kept(dtype, backend):
    model, other, x = mlp(dtype), mlp(dtype), torch.randn(3, 4)
    opt = gs.AdamW(model, loss_scale=None, backend=backend)
    opt.minimize(loss_of(model, x))
    model.load_state_dict(other.state_dict())
    opt.param_groups[0]["lr"] = 0
    assert opt.minimize(loss_of(model, x)).applied
    assert_identical(model.state_dict(), other.state_dict())


def test_a_clamp_through_data_reaches_the_master(backend):
    w = vector(1.0, 0.25, dtype=torch.bfloat16)
    opt = gs.SGD([w], lr=2**-12, backend=backend)
    opt.minimize(w.sum())
    w.data.clamp_(max=0.5)
    opt.minimize(w.sum())
    assert precise(opt, w).tolist() == [0.5 - 2**-12, 0.25 - 2**-11]


def test_input_grad_is_taken_under_the_scale():
    critic = nn.Linear(2, 1, bias=False).half()
    nn.init.constant_(critic.weight, 2**-10)
    x = torch.ones(1, 2, dtype=torch.float16, requires_grad=True)
    slope = gs.SGD(critic).input_grad(critic(x).float() * 2**-20, x)
    assert slope.tolist() == [[2**-30] * 2]  # far below fp16's smallest number
    assert slope.requires_grad
