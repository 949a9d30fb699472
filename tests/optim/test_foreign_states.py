"""States of old versions of torch, and values that are not of Python's plain types."""

import copy
import dataclasses
import enum
from argparse import Namespace
from collections import UserDict, UserList, defaultdict, deque, namedtuple
from decimal import Decimal
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
import torch
from support import assert_same_weights, loss_of, mlp, through_disk, vector

import gradstep as gs

X = torch.linspace(-1, 1, 20).view(5, 4)
LATER = ["foreach", "fused", "capturable", "differentiable", "maximize", "decoupled_weight_decay"]


def step(model, opt):
    opt.zero_grad()
    loss_of(model, X).backward()
    opt.step()


@pytest.mark.parametrize(
    ("name", "settings", "absent"),
    [
        ("SGD", dict(momentum=0.9), ["nesterov"]),
        ("SGD", {}, []),
        ("Adam", {}, ["amsgrad"]),
        ("AdamW", dict(amsgrad=True), []),
        ("Adamax", {}, []),
        ("RMSprop", {}, ["momentum", "centered"]),
        ("Adagrad", {}, ["initial_accumulator_value"]),
    ],
)
def test_a_state_of_an_old_torch_goes_on_as_in_torch(name, settings, absent):
    model = mlp()
    theirs = getattr(torch.optim, name)(model.parameters(), lr=0.01, **settings)
    step(model, theirs)
    old, twin = copy.deepcopy((theirs.state_dict(), model))
    for key in LATER + absent:
        old["param_groups"][0].pop(key, None)
    for entry in old["state"].values():
        entry.update({"step": int(entry["step"])} if "step" in entry else {}, note="mine")
    old["state"] = {10**14 + key: entry for key, entry in old["state"].items()}
    old["param_groups"][0]["params"] = [10**14 + i for i in range(4)]
    ours = gs.optimizer(name, twin, maximize=True)
    ours.load_state_dict(old)
    step(model, theirs)
    step(twin, ours)
    assert_same_weights(model, twin)
    assert not old["state"] or ours.state[twin[0].weight]["note"] == "mine"


def test_a_state_of_torchs_may_have_lost_a_group():
    model = mlp()
    theirs = torch.optim.Adam([{"params": model[i].parameters()} for i in (0, 2)])
    step(model, theirs)
    saved, ours = theirs.state_dict(), gs.Adam(model[0])
    del saved["param_groups"][1]
    ours.load_state_dict(saved)
    assert (ours.updates, len(ours.state)) == (1, 2)


@pytest.mark.parametrize("kind", ["RAdam", "NAdam", "Adamax", "RMSprop", "SGD"])
def test_another_of_torchs_rules_is_still_refused(kind):
    model = mlp()
    theirs = getattr(torch.optim, kind)(model.parameters())
    step(model, theirs)
    with pytest.raises(ValueError, match="another rule"):
        gs.Adam(model).load_state_dict(theirs.state_dict())


class Part(enum.StrEnum):
    HEAD, BODY = "head", "body"


class Scalar(float):
    """As YAML readers make them."""


@dataclasses.dataclass
class Config:
    folder: Path


@pytest.mark.parametrize(
    ("value", "plain"),
    [
        (UserDict(a=UserList([Scalar(1), {np.str_("b"): np.int8(2)}])), {"a": [1, {"b": 2}]}),
        (namedtuple("Pair", "a b")(Fraction(1, 2), Decimal("0.25")), (0.5, 0.25)),
        (defaultdict(list, a=deque([np.longdouble(1), np.True_])), {"a": [1, True]}),
        (Namespace(parts=frozenset([Part.HEAD])), {"parts": {"head"}}),
        (Config(Path("runs")), {"folder": "runs"}),
    ],
)
def test_users_values_are_saved_as_plain_data(value, plain):
    w = vector(0.0)
    opt = gs.SGD([{"params": w, "mine": value}])
    opt.state["mine"] = opt.state[w]["mine"] = value
    saved = through_disk(opt.state_dict())
    assert saved["state"] == {0: {"mine": plain}, "mine": plain}
    assert saved["param_groups"][0]["mine"] == plain
    opt.load_state_dict(saved)
    assert opt.param_groups[0]["mine"] is value


def test_settings_from_a_configuration_resume_in_their_own_types():
    w = vector(0.0)

    def build(part, betas):
        group = {"params": w, "part": part, "layers": [torch.nn.ReLU()]}
        scale = gs.DynamicScale(Fraction(4), growth_factor=Decimal(2), growth_interval=np.int8(1))
        return gs.Adam([group], Scalar(1), UserList(betas), loss_scale=scale, clip_norm=Decimal(9))

    opt, resumed = build(Part.HEAD, [0.5, 0.75]), build(Part.BODY, [0, 0])
    opt.minimize(w.sum())
    resumed.load_state_dict(through_disk(opt.state_dict()))
    group = resumed.param_groups[0]
    assert group["part"] is Part.HEAD
    assert (group["betas"], len(group["layers"])) == ([0.5, 0.75], 1)
    assert (resumed.minimize(w.sum()).loss_scale, w.item()) == (8, pytest.approx(-2))


def test_what_could_not_be_loaded_is_refused_when_it_is_saved():
    opt = gs.SGD([vector(0.0)])
    opt.state["mine"] = {"lock": object()}
    with pytest.raises(TypeError, match=r"'mine' in opt\.state cannot be saved"):
        opt.state_dict()
