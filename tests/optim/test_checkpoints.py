import copy
import math
from collections import OrderedDict
from pathlib import Path

import numpy as np
import pytest
import torch
from support import assert_identical, loss_of, mlp, snapshot, through_disk, vector
from torch import nn

import gradstep as gs

BATCHES = torch.linspace(-2, 2, 12 * 5 * 4).sin().view(12, 5, 4)
FIXTURE = Path(__file__).parents[1] / "data" / "checkpoint-format-1.pt"


def build():
    """Two players that overlap, with everything that a state holds."""
    model = mlp(torch.float16, norm=True)
    scale = gs.DynamicScale(2**10, growth_interval=3, backoff_interval=2)
    options = dict(clip_norm=0.5, average=0.9, loss_scale=scale)
    return model, [
        gs.AdamW(model, lr=gs.schedules.cosine(0.01, steps=20), **options),
        gs.SGD(gs.select(model, "0"), lr=0.01, momentum=0.9, loss_scale=128),
    ]


def train(model, players, steps):
    for i in steps:
        loss = loss_of(model, BATCHES[i]) * (math.inf if i in (4, 6) else 1)
        gs.minimize(dict.fromkeys(players, loss))


def everything(model, players):
    return {"model": model.state_dict(), "players": [opt.state_dict() for opt in players]}


def load(model, players, saved, model_first=True):
    if model_first:
        model.load_state_dict(saved["model"])
    for opt, state in zip(players, saved["players"], strict=True):
        opt.load_state_dict(state)
    if not model_first:
        model.load_state_dict(saved["model"])


@pytest.mark.parametrize("model_first", [True, False])
@pytest.mark.parametrize("stop", [0, 1, 5])
@pytest.mark.parametrize("used_before", [False, True])
def test_a_resumed_run_equals_an_unbroken_one(stop, model_first, used_before):
    run = build()
    train(*run, range(stop))
    saved = through_disk(everything(*run))
    train(*run, range(stop, 12))

    resumed = build()
    if used_before:
        load(*resumed, saved)
        train(*resumed, range(2))
    load(*resumed, saved, model_first)
    assert_identical(everything(*resumed), saved)
    train(*resumed, range(stop, 12))
    assert_identical(everything(*resumed), everything(*run))


def test_the_format_1_fixture_opens_whole():
    """Never write this file again: it stands for the checkpoints that users hold."""
    saved = torch.load(FIXTURE, weights_only=True)
    model, players = build()
    load(model, players, saved)
    for opt, state in zip(players, saved["players"], strict=True):
        assert_identical(opt.state_dict()["state"], state["state"])
    assert (players[0].report.updates, players[0].report.skips) == (4, 1)
    for opt in players:
        opt.step()  # on the gradients that were kept
    assert players[0].report.loss_scale == 2**11
    torch.testing.assert_close(dict(model.state_dict()), dict(saved["model after the next step"]))


def test_a_save_in_mid_window_keeps_the_gradients():
    w = vector(0.0, dtype=torch.float16)
    opt, resumed = gs.SGD([w], lr=1, loss_scale=8), gs.SGD([w], lr=1, loss_scale=8)
    opt.backward(4 * w.sum(), weight=3)
    resumed.load_state_dict(through_disk(opt.state_dict()))
    resumed.minimize(8 * w.sum())
    assert w.item() == -5


def test_state_follows_names():
    layers = [("a", nn.Linear(4, 4)), ("b", nn.Linear(4, 4))]
    model = nn.Sequential(OrderedDict(layers))
    reordered = copy.deepcopy(nn.Sequential(OrderedDict(layers[::-1])))
    opt = gs.AdamW([{"params": gs.select(model, name)} for name in ("weight", "bias")])
    other = gs.AdamW([{"params": gs.select(reordered, name)} for name in ("bias", "weight")])
    opt.param_groups[1]["lr"] = 0.5
    opt.minimize(loss_of(model, BATCHES[0]))
    other.load_state_dict(opt.state_dict())
    for name, parameter in model.named_parameters():
        assert_identical(other.state[reordered.get_parameter(name)], opt.state[parameter])
    assert other.param_groups[0]["lr"] == 0.5


def test_numbers_are_restored_and_functions_stay():
    w = vector(0.0)
    opt = gs.SGD([w], lr=np.float64(1), momentum=np.float32(0.5), clip_norm=2, average=0.5)
    opt.minimize(w.sum())
    plain, scheduled = gs.SGD([w]), gs.SGD([w], lr=lambda n: 10 * n, average=lambda n: 0)
    for other in plain, scheduled:
        other.load_state_dict(through_disk(opt.state_dict()))
    assert (plain.param_groups[0]["lr"], plain.clip_norm, plain.average) == (1, 2, 0.5)
    scheduled.minimize(w.sum())
    assert w.item() == scheduled.state[w]["average"].item() == -16


def test_a_bf16_state_of_torchs_is_widened():
    model = mlp(torch.bfloat16)
    theirs, ours = torch.optim.AdamW(model.parameters()), gs.AdamW(model)
    loss_of(model, BATCHES[0]).backward()
    theirs.step()
    ours.load_state_dict(theirs.state_dict())
    weight = model[0].weight
    assert_identical(ours.state[weight]["exp_avg"], theirs.state[weight]["exp_avg"].float())
    assert ours.report.updates == 1


def ours(state):
    return state["param_groups"][0]["gradstep"]


def torch_state(kind):
    model = mlp(norm=True)
    opt = kind(model.parameters())
    loss_of(model, BATCHES[0]).backward()
    opt.step()
    return opt.state_dict()


DAMAGE = {
    "'state' is missing": lambda s: s.pop("state"),
    "the average of 3.bias is missing": lambda s: s["state"].pop(5),
    "the master of 3.bias is missing": lambda s: s["state"][5].pop("master"),
    "'gradstep' entry is missing": lambda s: s["param_groups"][0].pop("gradstep"),
    "'loss_scale' is missing": lambda s: ours(s).pop("loss_scale"),
    "no 'betas'": lambda s: s["param_groups"][0].pop("betas"),
    "newer": lambda s: ours(s).update(format_version=3),
    "updates is -1": lambda s: ours(s).update(updates=-1),
    "saved by Lion": lambda s: ours(s).update(rule="Lion"),
    "eps must be": lambda s: s["param_groups"][0].update(eps=-1),
    "exp_avg of 3.bias has shape": lambda s: s["state"][5].update(exp_avg=torch.ones(1)),
    "no floating-point tensor": lambda s: s["state"][5].update(exp_avg=None),
    "cast to the dtype": lambda s: s["state"][5].update(master=torch.ones(2).half()),
    "holds a NaN": lambda s: s["state"][5]["exp_avg"].fill_(math.nan),
    "0.weight is missing from the state": lambda s: s["param_groups"][0]["param_names"].__setitem__(
        0, "x"
    ),
    "2 parameter groups": lambda s: s["param_groups"].append(
        s["param_groups"][0] | {"params": [], "gradstep": ours(s) | {"entries": []}}
    ),
    "decoupled_weight_decay differs": lambda s: s.update(torch_state(torch.optim.Adam)),
    "another rule": lambda s: s.update(torch_state(torch.optim.RAdam)),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_state_that_does_not_fit_raises_and_changes_nothing(message):
    model, players = build()
    train(model, players, range(1))
    damaged = copy.deepcopy(players[0].state_dict())
    DAMAGE[message](damaged)
    train(model, players, range(1, 3))
    before = copy.deepcopy(everything(model, players))
    with pytest.raises(ValueError, match=message):
        players[0].load_state_dict(damaged)
    assert_identical(everything(model, players), before)


def test_a_deep_copy_is_an_independent_pair():
    run = build()
    train(*run, range(2))
    twin, before = copy.deepcopy(run), copy.deepcopy(everything(*run))
    train(*twin, range(2, 12))
    assert_identical(everything(*run), before)
    train(*run, range(2, 12))
    assert_identical(everything(*run), everything(*twin))


def test_a_group_can_join_in_mid_run_and_in_mid_window(backend):
    model = nn.ParameterDict({"a": vector(0.0), "b": vector(8.0, dtype=torch.bfloat16)})
    opt = gs.SGD(gs.select(model, "a"), lr=1, average=0.5, backend=backend)
    opt.minimize(model["a"].sum())
    opt.backward(model["a"].sum())
    opt.add_param_group({"params": gs.select(model, "b"), "lr": lambda n: 8 * n})
    opt.minimize(model["a"].sum() + model["b"].sum())
    assert (model["a"].item(), model["b"].item()) == (-2, 4)
    assert snapshot(model, opt)[1]["state"][1]["average"].item() == 6


def test_a_state_that_was_saved_and_loaded_during_an_evaluation_trains_on():
    model = mlp(norm=True)
    opt = gs.AdamW(model, backend="eager")
    opt.minimize(loss_of(model, BATCHES[0]))
    model.double()
    with torch.inference_mode():
        opt.load_state_dict(opt.state_dict())
    assert opt.minimize(loss_of(model, BATCHES[0])).updates == 2
