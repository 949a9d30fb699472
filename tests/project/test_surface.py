"""What `help`, `print`, a type checker and a wrong keyword show of an optimizer."""

import inspect
import re

import pytest
import torch
from support import mlp

import gradstep as gs

CLASSES = [x for x in vars(gs).values() if isinstance(x, type) and gs.Optimizer in x.__mro__[1:]]
SHARED = {
    name: parameter.default
    for name, parameter in inspect.signature(gs.Optimizer).parameters.items()
    if parameter.kind is parameter.KEYWORD_ONLY
}


@pytest.mark.parametrize("kind", CLASSES)
def test_help_shows_every_option_and_an_example(kind):
    parameters = inspect.signature(kind).parameters
    assert {name: parameters[name].default for name in SHARED} == SHARED
    assert re.findall(r"^    (\w+): \w*", kind.__doc__, re.MULTILINE) == list(parameters)
    assert f">>> opt = gs.{kind.__name__}(" in kind.__doc__
    defaults = {name: x.default for name, x in parameters.items() if name != "params"}
    model = torch.nn.Linear(4, 4, bias=False)
    assert kind(model, **defaults).defaults == kind(model).defaults


def test_a_type_checker_is_given_the_same_options():
    assert gs.Options.__annotations__.keys() == SHARED.keys()


def test_a_class_describes_its_own_arguments_and_inherits_the_rest():
    assert "weight_decay: An L2 penalty" in gs.Adam.__doc__
    assert "weight_decay: Decoupled weight decay" in gs.AdamW.__doc__
    assert "amsgrad: Whether to divide" in gs.AdamW.__doc__


class Mine(gs.AdamW):
    def __init__(self, params, patience=3, **options):
        super().__init__(params, **options)


@pytest.mark.parametrize(
    ("kind", "given", "meant"),
    [
        (gs.AdamW, "max_grad_norm", "clip_norm"),
        (gs.AdamW, "max_grad_nrom", "clip_norm"),
        (gs.SGD, "ema", "average"),
        (gs.MuonAdamW, "learning_rate", "lr"),
        (gs.Lion, "weight_decy", "weight_decay"),
        (gs.Adam, "beta1", "betas"),
        (gs.RMSprop, "LR", "lr"),
        (gs.GlowAdam2, "epsilon", "eps"),
        (gs.SGD, "noise_multiplier", "privacy=gs.Privacy(...)"),
        (Mine, "patiense", "patience"),
        (Mine, "learning_rate", "lr"),
        (gs.schedules.cosine, "eta_min", "floor"),
        (gs.Privacy, "noise_multiplier", "noise"),
        (gs.Privacy, "max_grad_norm", "clip"),
        (gs.Privacy, "target_epsilon", "budget=(epsilon, delta)"),
        (gs.Privacy.for_budget, "target_epsilon", "epsilon"),
        (gs.AllReduce, "process_group", "group"),
        (gs.ParameterServer, "num_workers", "workers"),
        (gs.DynamicScale, "initial_scale", "init_scale"),
        (gs.TensorBoard, "normalization", "normalisation"),
    ],
)
def test_a_wrong_keyword_is_answered_with_the_right_one(kind, given, meant):
    with pytest.raises(TypeError) as error:
        kind(mlp(), **{given: 1})
    assert str(error.value) == (
        f"{kind.__qualname__}() got an unexpected keyword argument {given!r}. "
        f"Did you mean {meant!r}?"
    )


def test_a_keyword_with_no_equal_gets_the_list_of_those_that_exist():
    with pytest.raises(TypeError, match=r"SGD.*'betas'\. It takes average, .*momentum, nesterov"):
        gs.optimizer("sgd", mlp(), betas=(0.9, 0.99))


def test_every_wrong_keyword_is_answered_at_once():
    with pytest.raises(TypeError, match=r"'ema'.*'average'.*'max_norm'.*'clip_norm'"):
        gs.AdamW(mlp(), ema=0.9, max_norm=1)


def test_print_shows_the_options_in_force():
    model, schedule = mlp(), gs.schedules.warmup(0.5, 10)
    opt = gs.MuonAdamW(model, schedule, clip_norm=1, loss_scale=8, compact=True, backend="eager")
    opt.clip_norm, opt.average = 0.25, 0.9
    options, muon, adamw = (
        dict(line.strip().split(": ", 1) for line in part.splitlines()[1:] if ": " in line)
        for part in str(opt).split("Parameter Group")
    )
    assert options == dict(
        clip_norm="0.25", average="0.9", skip_spikes="None", compact="True", backend="eager",
        privacy="None", loss_scale="8", summaries="None", max_skips="100", replicas="None",
    )  # fmt: skip
    assert (muon["rule"], muon["param_names"]) == ("Muon", "['0.weight']")
    assert (adamw["rule"], adamw["lr"]) == ("AdamW", "0.0, from warmup(lr=0.5, steps=10)")
