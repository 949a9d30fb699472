import pytest
import torch
from neighbour_models import assert_close, loss_of, make_model, weights

import gradstep as gs


def scaled_run(build, clip_norm=None, unscale_first=False):
    """Starts at a scale that overflows, and meets an infinite loss later on."""
    model = make_model()
    optimizer = build(model.parameters())
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**20, growth_interval=3)
    scales = []
    for step in range(16):
        with torch.autocast("cpu", torch.float16):
            loss = loss_of(model, step) * (torch.inf if step == 10 else 1)
        scaler.scale(loss).backward()
        if unscale_first:
            scaler.unscale_(optimizer)
        if clip_norm:
            torch.nn.utils.clip_grad_norm_(model.parameters(), clip_norm)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        scales.append(scaler.get_scale())
    return (weights(model), scales), optimizer


@pytest.mark.parametrize("unscale_first", [False, True])
@pytest.mark.parametrize("clip_norm", [None, 0.1])
def test_a_grad_scaler_skips_and_unscales_as_for_torch(clip_norm, unscale_first):
    expected, _ = scaled_run(lambda p: torch.optim.SGD(p, 0.1, 0.9), clip_norm, True)
    actual, optimizer = scaled_run(
        lambda p: gs.SGD(p, 0.1, 0.9, clip_norm=clip_norm), None, unscale_first
    )
    assert 0 < optimizer.updates < 15
    assert actual[1] == expected[1]
    torch.testing.assert_close(actual[0], expected[0], rtol=1e-3, atol=1e-4)  # fp16 forward


def test_a_dynamic_scale_takes_the_path_of_a_grad_scaler():
    expected, _ = scaled_run(lambda p: torch.optim.SGD(p, 0.1))
    model, scales = make_model(), []
    optimizer = gs.SGD(model, 0.1, loss_scale=gs.DynamicScale(2.0**20, growth_interval=3))
    for step in range(16):
        with torch.autocast("cpu", torch.float16):
            loss = loss_of(model, step) * (torch.inf if step == 10 else 1)
        scales.append(optimizer.minimize(loss).loss_scale)
    assert scales[1:] == expected[1][:-1]
    assert_close(weights(model), expected[0])


def test_a_loss_scale_of_our_own_is_refused_beside_a_grad_scaler():
    with pytest.raises(RuntimeError, match="loss_scale would go unused"):
        scaled_run(lambda p: gs.SGD(p, 0.1, loss_scale=128))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_grad_scaler_unscales_what_backward_has_accumulated(dtype):
    w = torch.nn.Parameter(torch.zeros(1, dtype=dtype))
    optimizer, scaler = gs.SGD([w], 1, loss_scale=None), torch.amp.GradScaler("cpu", 64)
    for factor in 1, 3:
        optimizer.backward(scaler.scale(factor * w.float().sum()), weight=1)
    scaler.step(optimizer)
    assert w.item() == -2


@pytest.mark.parametrize(("way", "dtype"), [("backward", torch.half), ("minimize", torch.float)])
def test_a_scale_that_would_stay_or_count_twice_is_refused(way, dtype):
    w = torch.nn.Parameter(torch.zeros(1))
    optimizer, scaler = gs.SGD([w], 1), torch.amp.GradScaler("cpu", 64)
    with pytest.raises(RuntimeError, match="Remove the GradScaler"):
        getattr(optimizer, way)(scaler.scale(w.to(dtype).float().sum()))
    optimizer.minimize(w.sum() * torch.tensor(64.0))
    assert w.item() == -64
