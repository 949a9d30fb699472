"""Models and comparisons that many tests use."""

import copy
import io
import sys
import types

import torch
from torch import nn

import gradstep as gs

CLASSES = [kind for kind in vars(gs).values() if isinstance(kind, type) and hasattr(kind, "rule")]
# Settings under which each rule uses all of its state.
RULES = {
    "SGD": dict(momentum=0.9, dampening=0.25, weight_decay=0.1),
    "Adam": dict(amsgrad=True, weight_decay=0.1, betas=(0.8, 0.9)),
    "AdamW": dict(weight_decay=0.1),
    "Adamax": dict(weight_decay=0.1),
    "RMSprop": dict(momentum=0.5, centered=True),
    "Adagrad": dict(lr_decay=0.1, initial_accumulator_value=0.5),
    "Lion": dict(weight_decay=0.1),
    "MaxProp": dict(momentum=0.9),
    "TFAdam": dict(weight_multiplier=0.99),
    "TFRMSprop": dict(momentum=0.9, centered=True),
    "GlowAdamax": dict(weight_multiplier=0.99),
    "GlowAdam2": dict(betas=(0.5, 0.9)),
    "Muon": dict(momentum=0.8, cautious=True),
    "MuonAdamW": dict(weight_decay=0.1, momentum=0.8, betas=(0.8, 0.9)),
    "Adafactor": dict(weight_decay=0.1, eps=(1e-9, 1e-3), d=1.1),
    "LAMB": dict(weight_decay=0.1),
    "SOAP": dict(weight_decay=0.1, precondition_frequency=2),
    "ScheduleFreeAdamW": dict(weight_decay=0.1, warmup_steps=2),
    "NAdam": dict(weight_decay=0.1, momentum_decay=0.5),
    "RAdam": dict(weight_decay=0.1, decoupled_weight_decay=True),
    "Adadelta": dict(weight_decay=0.1, eps=1e-2),
    "SparseAdam": dict(betas=(0.8, 0.9)),
}
# How many times more a rule may be off: these magnify the rounding in a matrix's weak directions.
ROUNDING = {"Muon": 10, "MuonAdamW": 10, "SOAP": 100}
HALVES = [torch.float16, torch.bfloat16]


def is_matrix(name, parameter):
    """A pattern with which `MuonAdamW` routes by shape alone, as its reference does."""
    return parameter.ndim > 1


def mlp(dtype=torch.float32, norm=False):
    middle = [nn.BatchNorm1d(8)] if norm else []
    return nn.Sequential(nn.Linear(4, 8), *middle, nn.Tanh(), nn.Linear(8, 2)).to(dtype)


def loss_of(model, x):
    return (model(x.to(next(model.parameters()).dtype)).float() - 1).square().mean()


def vector(*values, dtype=torch.float32):
    return nn.Parameter(torch.tensor(values, dtype=dtype))


def linear_loss(parameters, gradients):
    """A loss whose gradients are the given ones."""
    return sum((p.to(g.dtype) * g).sum() for p, g in zip(parameters, gradients, strict=True))


def random_gradients(parameters, scale=1.0):
    """Values that every dtype holds exactly."""
    return [(torch.randn(p.shape) * 16).round() / 16 * scale for p in parameters]


def through_disk(state, device=None):
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    return torch.load(file, device, weights_only=True)


def snapshot(model, optimizer):
    return copy.deepcopy((model.state_dict(), optimizer.state_dict()))


def assert_identical(a, b):
    """Equal in structure, dtypes and bits."""
    if isinstance(a, torch.Tensor):
        torch.testing.assert_close(a, b, rtol=0, atol=0, equal_nan=True)
    elif isinstance(a, dict):
        assert a.keys() == b.keys()
        for key in a:
            assert_identical(a[key], b[key])
    elif isinstance(a, list | tuple):
        for x, y in zip(a, b, strict=True):
            assert_identical(x, y)
    else:
        assert a == b


def assert_same_weights(model, other, **tolerances):
    torch.testing.assert_close(dict(model.state_dict()), dict(other.state_dict()), **tolerances)


def precise(optimizer, parameter):
    """The master, or the weight where there is none."""
    return optimizer.state.get(parameter, {}).get("master", parameter).detach()


def take_bf16_out_of_torchs_muon(monkeypatch):
    """It casts by `bfloat16()`, and in newer releases by `to(dtype=torch.bfloat16)`."""
    monkeypatch.setattr(torch.Tensor, "bfloat16", torch.Tensor.clone)
    without = types.SimpleNamespace(**vars(torch) | {"bfloat16": None})
    monkeypatch.setattr(sys.modules["torch.optim._muon"], "torch", without)
