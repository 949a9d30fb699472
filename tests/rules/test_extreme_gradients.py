"""After a finite gradient, no rule leaves anything that is not finite, or stuck for good."""

import pytest
import torch
from support import CLASSES, assert_identical, snapshot
from torch import nn

import gradstep as gs

every_rule = pytest.mark.parametrize("kind", CLASSES, ids=lambda kind: kind.__name__)
SETTINGS = {
    "RMSprop": dict(centered=True),
    "TFRMSprop": dict(centered=True),
    "SGD": dict(momentum=0.9),
}


def build(kind, **options):
    model = nn.Sequential(nn.Linear(3, 3, bias=False))
    return model, kind(model, average=0.5, **SETTINGS.get(kind.__name__, {}) | options)


def assert_finite(model, opt):
    state = (x for entry in opt.state.values() for x in entry.values())
    assert all(x.isfinite().all() for x in (*model.parameters(), *state))


@every_rule
@pytest.mark.parametrize("size", [1e18, 1e25, 3e38, 1e-30, 1e-44, 0])
def test_everything_stays_finite(kind, size):
    model, opt = build(kind, lr=10)
    for _ in range(4):
        opt.apply({"0.weight": torch.eye(3).roll(1, 0) * size})
        assert_finite(model, opt)


@pytest.mark.parametrize("kind", [gs.Adam, gs.RMSprop, gs.Adagrad, gs.LAMB, gs.TFAdam])
@pytest.mark.parametrize("size", [0, 1e-30])
def test_no_eps_makes_no_nan(kind, size, backend):
    model, opt = build(kind, eps=0, backend=backend)
    assert opt.apply({"0.weight": torch.full((3, 3), size * 1.0)}).applied
    assert_finite(model, opt)


@pytest.mark.parametrize("kind", [gs.RMSprop, gs.AdamW, gs.Adafactor, gs.Muon])
def test_a_gradient_whose_square_overflows_is_skipped_unless_it_is_clipped(kind, backend):
    (model, opt), huge = build(kind, backend=backend), {"0.weight": torch.eye(3) * 1e25}
    opt.apply({"0.weight": torch.eye(3)})
    weights, before = snapshot(model, opt)
    report = opt.apply(huge)
    assert (report.applied, report.spike, report.skips) == (False, True, 1)
    assert_identical((model.state_dict(), opt.state_dict()["state"]), (weights, before["state"]))
    opt.clip_norm = 1
    assert opt.apply(huge).applied


def test_what_can_take_such_a_gradient_does():
    for kind, dtype in (gs.SGD, torch.float32), (gs.AdamW, torch.float64):
        w = nn.Parameter(torch.zeros(1, dtype=dtype))
        assert kind([w]).apply({"0": torch.full_like(w, 1e25)}).applied
