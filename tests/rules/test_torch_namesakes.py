import copy
import inspect

import pytest
import torch
from support import assert_same_weights, loss_of, mlp, through_disk

import gradstep as gs

SETTINGS = [
    ("SGD", {}),
    ("SGD", dict(dampening=0.5, maximize=True, weight_decay=0.1)),
    ("SGD", dict(momentum=0.9, dampening=0.5)),
    ("SGD", dict(momentum=0.9, nesterov=True, weight_decay=0.1, maximize=True)),
    ("Adam", {}),
    ("Adam", dict(betas=(0.0, 0.99999), maximize=True, weight_decay=0.1)),
    ("Adam", dict(decoupled_weight_decay=True, weight_decay=0.1)),
    ("AdamW", dict(fused=True)),
    ("AdamW", dict(amsgrad=True, maximize=True, betas=(0.5, 0.5), eps=1e-3)),
    ("AdamW", dict(lr=torch.tensor(0.01), betas=(torch.tensor(0.8), torch.tensor(0.9)))),
    ("Adamax", dict(foreach=True)),
    ("Adamax", dict(maximize=True, weight_decay=0.1, eps=0.01)),
    ("RMSprop", {}),
    ("RMSprop", dict(centered=True, momentum=0.9, weight_decay=0.1, maximize=True, alpha=0.9)),
    ("Adagrad", {}),
    ("Adagrad", dict(lr_decay=0.5, initial_accumulator_value=1, weight_decay=0.1, maximize=True)),
]


def train(model, opt, batches):
    for x in batches:
        opt.zero_grad()
        loss_of(model, x).backward()
        opt.step()


@pytest.mark.parametrize(("name", "settings"), SETTINGS)
def test_same_training_and_state(name, settings, backend):
    theirs, batches = mlp(), torch.randn(8, 16, 4)
    ours = copy.deepcopy(theirs)
    their_opt = getattr(torch.optim, name)(theirs.parameters(), **settings)
    our_opt = getattr(gs, name)(ours.parameters(), **settings, backend=backend)
    train(theirs, their_opt, batches)
    train(ours, our_opt, batches)
    assert_same_weights(ours, theirs, rtol=1e-5, atol=1e-6)
    for ours_, theirs_ in zip(our_opt.state.values(), their_opt.state.values(), strict=True):
        assert ours_.keys() | {"step"} == theirs_.keys() | {"step"}
        for key in theirs_:
            torch.testing.assert_close(ours_[key].float(), theirs_[key], check_device=False)


@pytest.mark.parametrize(("name", "settings"), SETTINGS)
def test_goes_on_from_torchs_state(name, settings):
    theirs, batches = mlp(), torch.randn(8, 16, 4)
    their_opt = getattr(torch.optim, name)(theirs.parameters(), **settings)
    train(theirs, their_opt, batches[:4])
    ours = copy.deepcopy(theirs)
    our_opt = (
        getattr(gs, name)(ours, decoupled_weight_decay=True)
        if ("decoupled_weight_decay" in settings)
        else getattr(gs, name)(ours)
    )
    our_opt.load_state_dict(through_disk(their_opt.state_dict()))
    train(theirs, their_opt, batches[4:])
    train(ours, our_opt, batches[4:])
    assert_same_weights(ours, theirs, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("name", dict(SETTINGS))
def test_takes_torchs_arguments_with_torchs_defaults(name):
    parameters = list(inspect.signature(getattr(torch.optim, name)).parameters.values())[1:]
    defaults = {parameter.name: parameter.default for parameter in parameters}
    bare = getattr(gs, name)(mlp()).defaults
    assert getattr(gs, name)(mlp(), **defaults).defaults == bare
    assert defaults.keys() - bare.keys() <= {"foreach", "fused", "capturable", "differentiable"}


def test_momentum_can_be_turned_on_and_off(backend):
    theirs, batches = mlp(), torch.randn(8, 16, 4)
    ours = copy.deepcopy(theirs)
    pairs = [
        (theirs, torch.optim.SGD(theirs.parameters(), lr=0.1, dampening=0.5)),
        (ours, gs.SGD(ours, lr=0.1, dampening=0.5, backend=backend)),
    ]
    for model, opt in pairs:
        for momentum, part in zip((0, 0.9, 0, 0.5), batches.split(2), strict=True):
            opt.param_groups[0]["momentum"] = momentum
            train(model, opt, part)
    assert_same_weights(ours, theirs)


def test_a_tensor_rate_may_change_in_place():
    w, rate = torch.nn.Parameter(torch.zeros(1)), torch.tensor(1.0)
    opt = gs.SGD([w], lr=rate)
    for value in 1, 1, 4:
        rate.fill_(value)
        opt.minimize(w.sum())
    assert w.item() == -6


def test_step_returns_the_closures_loss():
    w = torch.nn.Parameter(torch.ones(1))

    def closure():
        loss = 3 * w.sum()
        loss.backward()
        return loss

    with torch.no_grad():
        assert gs.SGD([w], lr=1).step(closure).item() == 3
    assert w.item() == -2


def test_names_in_any_case():
    assert type(gs.optimizer("mAxPrOp", mlp(), lr=0.1)) is gs.MaxProp
    with pytest.raises(ValueError, match=r"'lbfgs'.*GlowAdam2.*SGD"):
        gs.optimizer("lbfgs", mlp())


@pytest.mark.parametrize(
    ("name", "settings"),
    [("TFAdam", dict(betas=(0, 0.9))), ("GlowAdamax", dict(betas=(0, 0.9))), ("MaxProp", {})],
)
def test_no_first_moment_is_stored_when_it_has_no_weight(name, settings):
    model = mlp()
    opt = gs.optimizer(name, model, **settings)
    opt.minimize(loss_of(model, torch.randn(3, 4)))
    assert [len(entry) for entry in opt.state.values()] == [2] * 4  # the step and the divisor
