"""What goes wrong on one rank raises on all of them, and nothing hangs."""

import copy
import os
import signal

import pytest
import ranks
import torch
import torch.distributed as dist
from replica_support import GLOO, assert_ranks_agree, every_mode, gan
from support import assert_identical, loss_of, mlp, snapshot
from torch import nn

import gradstep as gs

X = torch.ones(3, 4)


def is_odd_one():
    return dist.get_rank() == 1


ODD_MODELS = {
    r"shape \(2, 4\).*rank 1.*shape \(3, 4\)": lambda: nn.Sequential(nn.Linear(4, 3)),
    "float32.*rank 1.*float16": lambda: nn.Sequential(nn.Linear(4, 2).half()),
    "'0.weight'.*rank 1.*'weight'": lambda: nn.Linear(4, 2),
    "'0.bias'.*rank 1": lambda: nn.Sequential(nn.Linear(4, 2, bias=False)),
}


@pytest.mark.parametrize("cause", ODD_MODELS)
def test_ranks_whose_parameters_differ_are_refused(size, cause):
    model = ODD_MODELS[cause]() if is_odd_one() else nn.Sequential(nn.Linear(4, 2))
    with pytest.raises(ValueError, match=cause):
        gs.SGD(model, replicas=gs.AllReduce())


@every_mode
@pytest.mark.parametrize("fault", ["in backward", "bad loss", "mixed ways", "wrong shape"])
def test_a_fault_on_one_rank_moves_none_and_training_goes_on(size, mode, fault):
    model = mlp()
    opt = gs.Adam(model, replicas=gs.AllReduce(**mode))
    opt.minimize(loss_of(model, X))
    before, hidden = snapshot(model, opt), model[0](X)
    if is_odd_one() and fault == "in backward":
        hidden.register_hook(lambda _: torch.ones(2) @ torch.ones(3))
    elif is_odd_one() and fault == "mixed ways":
        loss_of(model, X).backward()
    calls = {
        "in backward": lambda: opt.minimize(model[1:](hidden).mean()),
        "bad loss": lambda: opt.minimize(hidden if is_odd_one() else hidden.mean()),
        "mixed ways": lambda: opt.minimize(hidden.mean()),
        "wrong shape": lambda: opt.apply({"0.weight": torch.ones(4 if is_odd_one() else (8, 4))}),
    }
    with pytest.raises((RuntimeError, ValueError), match=None if is_odd_one() else "rank 1 raised"):
        calls[fault]()
    opt.zero_grad()
    assert_identical(snapshot(model, opt), before)
    assert opt.minimize(loss_of(model, X)).updates == 2
    assert_ranks_agree(*model.parameters())


def test_ranks_that_step_different_players_are_told(size):
    model, replicas = gan(), gs.AllReduce()
    g, d = (gs.SGD(gs.select(model, part), replicas=replicas) for part in ("gen", "disc"))
    with pytest.raises(RuntimeError, match="another optimizer's step"):
        (g if is_odd_one() else d).minimize(model.disc(model.gen(torch.ones(3))).sum())


@pytest.mark.parametrize("cause", ["other hyperparameters", "other weights", "count of updates"])
def test_ranks_cannot_drift_apart_in_silence(size, cause):
    model = mlp()
    alone = gs.SGD(twin := copy.deepcopy(model))
    alone.minimize(loss_of(twin, X))
    opt = gs.SGD(model, replicas=gs.AllReduce())
    if is_odd_one() and cause == "other hyperparameters":
        opt.param_groups[0]["lr"] /= 2
    elif is_odd_one() and cause == "other weights":
        model.load_state_dict(twin.state_dict())
    elif is_odd_one():
        opt.load_state_dict(alone.state_dict())
    with pytest.raises(RuntimeError, match=cause):
        opt.minimize(loss_of(model, X))


def test_overlapping_players_need_one_unsharded_object(size):
    model, shared, sharded = mlp(), gs.AllReduce(), gs.AllReduce(shard=True)
    players = [gs.SGD(model, replicas=shared), gs.SGD(model[0], replicas=shared)]
    for replicas in None, gs.AllReduce(), sharded:
        with pytest.raises(ValueError, match="one and the same replicas object"):
            gs.SGD(model[2], replicas=replicas)
    players.clear()
    players.append(gs.SGD(model[0], replicas=sharded))
    players.append(gs.SGD(model[2], replicas=sharded))
    with pytest.raises(ValueError, match="without shard=True"):
        players[0].add_param_group({"params": model[2]})
    assert len(players[0].param_groups) == 1


def test_a_save_cannot_hold_one_ranks_gradients_for_all(size):
    model = mlp()
    opt = gs.SGD(model, replicas=gs.AllReduce(shard=True))
    if is_odd_one():
        opt.backward(loss_of(model, X))
    with pytest.raises(RuntimeError, match="between backward" if is_odd_one() else "rank 1 raised"):
        opt.state_dict()


def train_until_killed(mode):
    model = mlp()
    opt = gs.Adam(model, replicas=gs.AllReduce(**mode))
    opt.minimize(loss_of(model, X))
    loss = loss_of(model, X)
    if is_odd_one():
        loss.register_hook(lambda _: os.kill(os.getpid(), signal.SIGKILL))
    with pytest.raises(RuntimeError, match=None if mode else "rank 1 has ended"):
        opt.minimize(loss)
    return opt.updates


@pytest.mark.parametrize(("count", "mode"), [(2, {}), (2, GLOO), (3, {"shard": True})])
def test_when_a_rank_is_killed_the_others_raise(count, mode):
    with ranks.Group(count, limit=60) as group:
        assert group.run(train_until_killed, mode, may_die=[1]) == [1, None, 1][:count]


def test_with_no_process_group():
    with pytest.raises(RuntimeError, match="torchrun"):
        gs.AllReduce()
    assert gs.all_mean({"a": 2.0, "b": torch.ones(2)}, weight=3)["a"] == 2
    assert torch.equal(gs.all_sum(torch.arange(3)), torch.arange(3))
    with pytest.raises(TypeError, match="name must be a real number or tensor"):
        gs.all_sum({"name": "text"})
