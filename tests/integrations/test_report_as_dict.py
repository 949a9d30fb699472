import json
import math

import torch
from torch import nn

import gradstep as gs


def test_it_holds_plain_numbers_and_the_rates_of_its_own_step():
    model = nn.Linear(1, 1)
    groups = [{"params": [model.weight]}, {"params": [model.bias], "lr": torch.tensor(0.25)}]
    opt = gs.SGD(groups, lr=lambda n: 0.5 / (n + 1))
    first, second = (opt.minimize(3 * model.weight.sum() + 4 * model.bias.sum()) for _ in range(2))
    expected = {"lr": 0.5, "lr/group_1": 0.25, "grad_norm": 5.0, "loss_scale": 1.0}
    expected |= dict(updates=1, skips=0, applied=1, spike=0, stale=0)
    assert json.dumps(first.as_dict()) == json.dumps(expected)
    by_tensor = {"grad_norm/weight": 3, "grad_norm/bias": 4}
    assert second.as_dict(tensors=True) == expected | by_tensor | dict(lr=0.25, updates=2)


def test_a_skipped_step_and_one_with_no_gradient_have_the_same_keys():
    model = nn.Linear(1, 1)
    opt = gs.SGD(model, lr=0.5)
    skipped = opt.minimize(model.weight.sum() * math.inf)
    opt.step()
    assert skipped.skipped and not opt.report.skipped
    for numbers in skipped.as_dict(), opt.report.as_dict():
        assert (numbers["lr"], numbers["applied"], numbers["skips"]) == (0.5, 0, 1)
