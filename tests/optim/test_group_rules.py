"""A rule for each group, under one clip, one skip and one checkpoint."""

import copy
import math

import pytest
import torch
from support import assert_identical, assert_same_weights, loss_of, mlp, snapshot, through_disk

import gradstep as gs


class Signum(gs.Optimizer):
    def rule(w, g, momentum, *, lr, beta):
        return w - lr * gs.ops.sign(momentum := beta * momentum + (1 - beta) * g), momentum

    def __init__(self, params, lr=0.25, beta=0.5, **options):
        super().__init__(params, dict(lr=lr, beta=beta), **options)


def mixed(model, rule="rmsprop", **options):
    groups = [{"params": model[0]}, {"params": model[2], "rule": rule, "momentum": 0.5}]
    return gs.SGD(groups, lr=0.1, **options)


@pytest.mark.parametrize("rule", ["rmsprop", gs.RMSprop])
def test_each_group_follows_torchs_rule_with_its_own_defaults_under_one_clip(rule, backend):
    model, x = mlp(), torch.randn(5, 4)
    twin, opt = copy.deepcopy(model), mixed(model, rule, clip_norm=0.1, backend=backend)
    theirs = [
        torch.optim.SGD(twin[0].parameters(), lr=0.1),
        torch.optim.RMSprop(twin[2].parameters(), momentum=0.5),
    ]
    for _ in range(3):
        opt.minimize(loss_of(model, x))
        twin.zero_grad()
        loss_of(twin, x).backward()
        assert torch.nn.utils.clip_grad_norm_(twin.parameters(), 0.1) > 0.1
        for each in theirs:
            each.step()
    assert_same_weights(model, twin)


@pytest.mark.parametrize("rule", ["adamw", Signum])
def test_one_skip_and_an_exact_resume(rule):
    model, resumed, x = mlp(torch.bfloat16), mlp(torch.bfloat16), torch.randn(5, 4)
    opt, again = mixed(model, rule, average=0.9), mixed(resumed, rule, average=0.9)
    opt.minimize(loss_of(model, x))
    before = copy.deepcopy(model.state_dict())
    assert not opt.minimize(loss_of(model, x) + math.inf * model[0].bias.sum()).applied
    assert_identical(model.state_dict(), before)
    weights, state = through_disk(snapshot(model, opt))
    resumed.load_state_dict(weights)
    again.load_state_dict(state)
    for pair in (model, opt), (resumed, again):
        pair[1].minimize(loss_of(pair[0], x))
    assert_identical(snapshot(resumed, again), snapshot(model, opt))
    with pytest.raises(ValueError, match="another rule than Lion"):
        mixed(mlp(), "lion").load_state_dict(state)


def test_a_rule_that_cannot_be_taken_is_refused():
    with pytest.raises(ValueError, match="no optimizer called 'adamm'"):
        mixed(mlp(), "adamm")
    with pytest.raises(TypeError, match="gradstep optimizer class"):
        mixed(mlp(), torch.optim.Adam)
    with pytest.raises(ValueError, match="GlowAdam2 reads spread"):
        mixed(mlp(), "glowadam2", privacy=gs.Privacy(9, 1, 1, 1))
    opt = mixed(mlp())
    opt.param_groups[0]["rule"] = "Adam"
    with pytest.raises(ValueError, match="cannot change"):
        opt.step()
