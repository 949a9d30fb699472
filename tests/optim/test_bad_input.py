import math

import pytest
import torch
from support import assert_identical, loss_of, mlp, snapshot, vector

import gradstep as gs


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("SGD", dict(lr=-1), "lr must be in .0, inf., not -1.0"),
        ("SGD", dict(lr=math.nan), "lr"),
        ("SGD", dict(lr="0.1"), "lr must be a number"),
        ("SGD", dict(lr=lambda n: -1), "lr"),
        ("SGD", dict(nesterov=True), "nesterov"),
        ("SGD", dict(momentum=-0.1), "momentum"),
        ("AdamW", dict(betas=(0.9, 1)), r"betas\[1\]"),
        ("AdamW", dict(betas=0.9), "pair"),
        ("AdamW", dict(eps=-1), "eps"),
        ("AdamW", dict(differentiable=True), "differentiable"),
        ("Adagrad", dict(initial_accumulator_value=-1), "initial_accumulator_value"),
        ("TFAdam", dict(weight_multiplier=0), "weight_multiplier"),
        ("GlowAdamax", dict(weight_multiplier=1.1), "weight_multiplier"),
        ("SGD", dict(clip_norm=0), "clip_norm"),
        ("SGD", dict(average=1.5), "average"),
        ("SGD", dict(loss_scale=0), "loss_scale"),
        ("SGD", dict(loss_scale="dynamic"), "DynamicScale"),
        ("SGD", dict(max_skips=0), "max_skips"),
        ("SGD", dict(backend="jax"), "backend"),
        ("SGD", dict(summaries="runs"), "TensorBoard"),
    ],
)
def test_arguments(name, arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        gs.optimizer(name, mlp(), **arguments)


W = vector(1.0)


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ([], "empty"),
        (torch.nn.ReLU(), "empty"),
        ({W}, "set"),
        ("gen", "not a str"),
        ([W * 2], "leaf"),
        ([vector(1j, dtype=torch.complex64)], "complex"),
        ([{"params": [W]}, {"params": [W]}], "more than one group"),
        ([{"params": [W], "clip_norm": 1}], "whole optimizer"),
    ],
)
def test_params(params, message):
    with pytest.raises((ValueError, TypeError), match=message):
        gs.SGD(params)


@pytest.mark.parametrize(
    "arguments",
    [
        dict(init_scale=0),
        dict(growth_factor=0.5),
        dict(backoff_factor=2),
        dict(floor=8, init_scale=4),
    ],
)
def test_dynamic_scale(arguments):
    with pytest.raises(ValueError, match=next(iter(arguments))):
        gs.DynamicScale(**arguments)


X = torch.ones(3, 4)
CALLS = {
    "scalar": lambda model, opt: opt.minimize(model(X)),
    "must be a tensor": lambda model, opt: opt.backward(0.5),
    "reaches none": lambda model, opt: opt.minimize(loss_of(mlp(), X)),
    "detached": lambda model, opt: opt.backward(loss_of(model, X).detach()),
    "weight": lambda model, opt: opt.backward(loss_of(model, X), weight=-1),
    "list of 2 values": lambda model, opt: opt.minimize([loss_of(model, X)] * 2),
    r"0.bias has shape \(1,\)": lambda model, opt: opt.apply({"0.bias": torch.ones(1)}),
    "'head'": lambda model, opt: opt.apply({"head": torch.ones(1)}),
    "floating-point": lambda model, opt: opt.apply({"0.bias": [0.0] * 8}),
    "lr": lambda model, opt: opt.add_param_group({"params": mlp(), "lr": -1}),
}


@pytest.mark.parametrize("steps", [0, 1])
@pytest.mark.parametrize("message", CALLS)
def test_a_refused_call_changes_nothing(message, steps):
    model = mlp()
    opt = gs.AdamW(model, average=0.5)
    for _ in range(steps):
        opt.minimize(loss_of(model, X))
    opt.backward(loss_of(model, X))
    before = snapshot(model, opt)
    with pytest.raises((ValueError, TypeError), match=message):
        CALLS[message](model, opt)
    assert_identical(snapshot(model, opt), before)


def test_a_rate_that_turns_negative_is_refused_before_the_backward_pass():
    w = vector(0.0)
    opt = gs.SGD([w], lr=lambda n: 1 - 2 * n)
    opt.minimize(w.sum())
    with pytest.raises(ValueError, match="negative"):
        opt.minimize(w.sum())
    assert (w.item(), opt.gradients()) == (-1, {})


def test_a_step_needs_counted_examples():
    w = vector(0.0)
    opt = gs.SGD([w], lr=1)
    opt.backward(w.sum(), count=False)
    with pytest.raises(RuntimeError, match="count=False"):
        opt.step()
    opt.minimize(w.sum())
    assert w.item() == -2


def test_a_refused_minimize_keeps_no_gradient():
    w = vector(0.0)
    opt = gs.Adam([w])
    opt.minimize(w.sum())
    w.data = torch.zeros(1, 1)
    with pytest.raises(RuntimeError, match="shape"):
        opt.minimize(100 * w.sum())
    opt.state.clear()
    assert opt.minimize(w.sum()).grad_norm == 1
