"""A parameter that is frozen at the step does not move, whatever gradient it still has."""

import copy

import pytest
import torch
from support import assert_identical, vector

import gradstep as gs

BEFORE = {
    "loss.backward": lambda opt, loss: loss().backward(),
    "opt.backward": lambda opt, loss: opt.backward(loss()),
    "two calls": lambda opt, loss: [opt.backward(loss(), weight) for weight in (1, 2)],
}
STEPS = {
    "step": lambda opt, loss: opt.step(),
    "apply": lambda opt, loss: opt.apply(opt.gradients()),
    "minimize": lambda opt, loss: opt.minimize(loss(), 1),
    "gs.minimize": lambda opt, loss: gs.minimize({opt: loss()}, 1),
}


@pytest.mark.parametrize("plain", [False, True])
@pytest.mark.parametrize(
    ("before", "step"),
    [(b, s) for b in BEFORE for s in STEPS if b != "loss.backward" or "minimize" not in s],
)
def test_frozen_after_backward(before, step, plain):
    a, b = vector(0.0), torch.ones(1, requires_grad=True) if plain else vector(1.0)
    opt = gs.SGD([a, b], lr=1, momentum=0.5, weight_decay=0.5)
    opt.minimize((a + b).sum())
    kept = copy.deepcopy((b.detach(), opt.state[b]))
    BEFORE[before](opt, lambda: (a + b).sum())
    b.requires_grad_(False)
    STEPS[step](opt, lambda: (a + b).sum())
    assert_identical((b, opt.state[b]), kept)
    assert (a.item(), opt.report.grad_norm) == (-2, 1)


@pytest.mark.parametrize("zeroes", [False, True])
def test_a_stale_grad_moves_nothing(zeroes):
    a, b = vector(0.0), vector(1.0)
    opt = gs.AdamW([a, b], lr=0.5)
    (a + b).sum().backward()
    opt.step()
    kept = b.requires_grad_(False).item()
    if zeroes:
        opt.zero_grad(set_to_none=False)
    a.sum().backward()
    opt.step()
    opt.minimize(a.sum())
    assert (b.item(), opt.updates) == (kept, 3)


@pytest.mark.parametrize("before", BEFORE)
def test_a_step_with_only_frozen_gradients_is_no_update(before):
    w = vector(1.0)
    opt = gs.AdamW([w])
    BEFORE[before](opt, w.sum)
    w.requires_grad_(False)
    opt.step()
    assert (w.item(), opt.updates) == (1, 0)


def test_a_plain_tensor_with_an_assigned_grad_trains_as_in_torch():
    master = torch.zeros(1)
    opt = gs.SGD([master], lr=1)
    master.grad = torch.ones(1)
    opt.step()
    assert master.item() == -1


@pytest.mark.parametrize("is_ours", [False, True])
def test_a_loop_that_always_freezes_before_the_step_raises(is_ours):
    w = torch.nn.Parameter(torch.zeros(1))
    opt = gs.SGD([w])
    with pytest.raises(RuntimeError, match="again all frozen"):
        for _ in range(2):
            opt.zero_grad()
            loss = w.requires_grad_(True).sum()
            opt.backward(loss) if is_ours else loss.backward()
            w.requires_grad_(False)
            opt.step()
