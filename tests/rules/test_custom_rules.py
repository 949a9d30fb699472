import math

import pytest
import torch
from support import vector

import gradstep as gs
from gradstep import ops


def optimizer_of(function, parameters, backend="auto", **defaults):
    kind = type("Custom", (gs.Optimizer,), {"rule": function})
    return kind(parameters, {"lr": 1.0} | defaults, backend=backend)


def every_operation(w, g, *, lr, power, step):
    inside = ((g > -1) & (g <= 2)) | (g == 3)
    a = ops.where(inside, ops.minimum(g, 1), -ops.sqrt(ops.abs(g))) + (g != 0) * lr
    return a + ops.sign(g) * abs(g) ** power + 2**g / step + (g >= 1) - (g * g + 1) ** -2


def test_every_operation(backend):
    g = torch.linspace(-3, 5, 33)
    w = torch.nn.Parameter(torch.zeros(33))
    optimizer_of(every_operation, [w], backend, power=1.5).apply({"0": g})
    inside = ((g > -1) & (g <= 2)) | (g == 3)
    a = torch.where(inside, g.clamp(max=1), -g.abs().sqrt()) + (g != 0)
    expected = a + g.sign() * g.abs() ** 1.5 + 2**g + (g >= 1) - (g * g + 1) ** -2
    torch.testing.assert_close(w.detach(), expected)


def test_state_may_take_the_old_value_of_another_column(backend):
    def rule(w, g, last, before_last, count, *, lr, step):
        w_new = w
        w_new -= lr * g
        return w_new, w, last, step

    w = vector(10.0)
    opt = optimizer_of(rule, [w], backend)
    for _ in range(3):
        opt.minimize(w.sum())
    state = opt.state[w]
    assert [float(x.detach()) for x in (w, *map(state.get, ("last", "before_last", "count")))] == [
        7,
        8,
        9,
        3,
    ]


def test_a_rule_that_changed_is_compiled_again(backend):
    gain = 1

    def rule(w, g, *, lr):
        return w - gain * lr * g

    for gain in 2, 3:
        w = vector(0.0)
        optimizer_of(rule, [w], backend).minimize(w.sum())
        assert w.item() == -gain


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (lambda w, g, *, lr: w if lr > 0 else g, "ops.where"),
        (lambda w, g, *, lr: w - math.sqrt(lr) * g, "gs.ops"),
        (lambda w, g, m, *, lr: w - lr * g, "must return w, m"),
        (lambda w, g, lr: w - lr * g, "signature"),
        (lambda w, g, *, lr, gamma: w, "gamma"),
    ],
)
def test_a_faulty_rule_is_refused_at_construction(rule, message):
    with pytest.raises((TypeError, ValueError), match=message):
        optimizer_of(rule, [vector(0.0)])
