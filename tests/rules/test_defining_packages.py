"""Each rule that torch lacks, against the package that defines it, in float64."""

import copy
import importlib.util
import sys
from functools import partial
from pathlib import Path
from types import ModuleType

import pytest
import pytorch_optimizer
import schedulefree
import torch
from support import assert_same_weights
from torch import nn

import gradstep as gs


@pytest.fixture(scope="module")
def timm():
    """Imports a module of `timm.optim`, without the rest of timm, which needs torchvision."""
    package = sys.modules["timm_optim"] = ModuleType("timm_optim")
    package.__path__ = [str(Path(importlib.util.find_spec("timm").origin).with_name("optim"))]
    return lambda name: importlib.import_module(f"timm_optim.{name}")


def twins(*shapes):
    model = nn.ParameterList(torch.randn(shape, dtype=torch.float64) for shape in shapes)
    return model, copy.deepcopy(model)


def race(ours, our_opt, theirs, their_opt, steps=8, atol=1e-10):
    for step in range(steps):
        for a, b in zip(ours, theirs, strict=True):
            a.grad = torch.randn_like(a) * 10.0 ** -(step % 3)
            b.grad = a.grad.clone()
        our_opt.step()
        their_opt.step()
        assert_same_weights(ours, theirs, rtol=0, atol=atol)


@pytest.mark.parametrize(
    "settings", [{}, dict(weight_decay=0), dict(lr=0.1, betas=(0.5, 0.8), eps=0.01)], ids=str
)
def test_lamb(settings, timm):
    ours, theirs = twins((4, 3), (4, 3), (2, 3, 2), (5,), ())
    for model in ours, theirs:
        nn.init.zeros_(model[1])
    their_opt = timm("lamb").Lamb(theirs.parameters(), max_grad_norm=None, **settings)
    race(ours, gs.LAMB(ours, **settings), theirs, their_opt)


@pytest.mark.parametrize("adjust_lr_fn", ["original", "match_rms_adamw"])
@pytest.mark.parametrize("nesterov", [True, False])
def test_muon_on_convolutions(nesterov, adjust_lr_fn, timm, monkeypatch):
    muon = timm("muon")
    in_float64 = partial(muon.zeropower_via_newtonschulz, dtype=torch.float64)
    monkeypatch.setattr(muon, "zeropower_via_newtonschulz", in_float64)
    ours, theirs = twins((8, 4, 3, 3), (8, 4, 3, 3), (16, 4, 1, 1), (6, 2, 3), (4, 2, 2, 2, 2))
    ours[1].data = ours[1].data.contiguous(memory_format=torch.channels_last)
    settings = dict(lr=0.02, weight_decay=0.1, nesterov=nesterov, adjust_lr_fn=adjust_lr_fn)
    their_opt = muon.Muon(theirs.parameters(), ns_coefficients="original", **settings)
    race(ours, gs.Muon(ours, **settings), theirs, their_opt, atol=1e-7)


@pytest.mark.parametrize(
    "settings",
    [{}, dict(lr=0.01, betas=(0.8, 0.9), weight_decay=0.1, precondition_frequency=3, eps=1e-3)],
    ids=["defaults", "others"],
)
def test_soap(settings):
    """The package finds its bases in float32."""
    ours, theirs = twins((4, 4), (4, 4), (3, 2, 2, 2), (1, 5, 5), (5,), (10_001, 3))
    their_opt = pytorch_optimizer.SOAP(theirs.parameters(), **settings)
    race(ours, gs.SOAP(ours, **settings), theirs, their_opt, steps=13, atol=2e-5)


@pytest.mark.parametrize(
    "settings", [{}, dict(lr=0.1, betas=(0.5, 0.8), weight_decay=0.1, warmup_steps=5)], ids=str
)
def test_schedule_free_in_training_and_in_evaluation(settings):
    ours, theirs = twins((4, 3), (5,))
    our_opt = gs.ScheduleFreeAdamW(ours, **settings)
    their_opt = schedulefree.AdamWScheduleFree(theirs.parameters(), **settings)
    twin = our_opt.averaged_model(ours)
    for _ in range(3):
        with our_opt.averaged():
            their_opt.eval()
            assert_same_weights(ours, theirs, rtol=0, atol=1e-10)
        assert_same_weights(twin, theirs, rtol=0, atol=1e-10)
        their_opt.train()
        race(ours, our_opt, theirs, their_opt, steps=4)
        for opt in our_opt, their_opt:
            opt.param_groups[0]["lr"] /= 4
