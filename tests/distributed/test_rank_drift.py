"""Ranks that disagree find out at their next call. Each test runs on every rank."""

import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from replica_support import assert_ranks_agree, both_routes, collectives, every_mode
from support import assert_identical, loss_of, mlp
from torch import nn

import gradstep as gs
from gradstep.distributed.all_reduce import checksums
from gradstep.kernels.table import Table

X = torch.ones(3, 4)
sharded_or_not = pytest.mark.parametrize("shard", [False, True], ids=["whole", "sharded"])


def started(model, params=None, **options):
    opt = gs.AdamW(params or model, average=0.9, **options)
    for _ in range(2):
        opt.minimize(loss_of(model, X))
    return opt


WRITES = {
    "load": ("2.weight", lambda m: m[2].load_state_dict(nn.Linear(8, 2).state_dict())),
    "in place": ("2.bias", lambda m: m[2].bias.detach()[0].add_(1e-3)),
    "data": ("2.weight", lambda m: m[2].weight.data[1, 7].zero_()),
    "signs": ("2.bias", lambda m: m[2].bias.data.neg_()),
    "new storage": ("2.bias", lambda m: setattr(m[2].bias, "data", m[2].bias.flip(0))),
    "frozen and not selected": ("0.weight", lambda m: m[0].weight.data.mul_(2)),
}


@sharded_or_not
@pytest.mark.parametrize("write", WRITES)
def test_a_write_on_one_rank_raises_until_it_is_mended(size, shard, write):
    model, (name, change) = mlp(), WRITES[write]
    model[0].requires_grad_(False)
    opt = started(model, gs.select(model, "2"), replicas=gs.AllReduce(shard=shard))
    before = copy.deepcopy(model.state_dict())
    if dist.get_rank() == 0:
        change(model)
    for _ in range(2):
        with pytest.raises(RuntimeError, match=f"rank 1 has other weights, first in {name}"):
            opt.minimize(loss_of(model, X))
    model.load_state_dict(before)
    assert opt.minimize(loss_of(model, X)).updates == 3
    assert_ranks_agree(*model.parameters())


@pytest.mark.parametrize(("through_data", "steps"), [(False, 1), (True, 8)])
def test_one_element_of_a_model_that_is_read_in_slices(size, through_data, steps):
    model = nn.Linear(4, 128, bias=False)
    with mock.patch.object(checksums, "_BYTES_A_STEP", 256):
        opt = started(model, replicas=gs.AllReduce())
    if dist.get_rank() == 1:
        (model.weight.data if through_data else model.weight.detach())[5, 0] += 1
    with pytest.raises(RuntimeError, match="other weights"):
        for _ in range(steps):
            opt.minimize(loss_of(model, X))


def test_writes_that_keep_the_ranks_alike_cost_no_collective(size):
    opt = started(model := mlp(), replicas=gs.AllReduce())
    with collectives() as plain:
        opt.minimize(loss_of(model, X))
    model[0].weight.detach().clamp_(-0.1, 0.1)
    if dist.get_rank() == 0:
        with opt.averaged():
            model.load_state_dict(model.state_dict())
    with collectives() as sizes:
        assert opt.minimize(loss_of(model, X)).applied
    assert sizes == plain


@sharded_or_not
def test_a_state_of_the_same_count_is_loaded_on_one_rank(size, shard):
    opt, other = started(model := mlp(), replicas=gs.AllReduce(shard=shard)), started(mlp())
    if dist.get_rank() == 0:
        opt.load_state_dict(other.state_dict())
    with pytest.raises(RuntimeError, match="Load a checkpoint on every rank"):
        opt.minimize(loss_of(model, X))
    opt.load_state_dict(other.state_dict())
    assert opt.minimize(loss_of(model, X)).updates == 3


def calls(model, opt, replicas):
    return {
        "step": lambda: opt.minimize(loss_of(model, X)),
        "save": opt.state_dict,
        "averaged": lambda: opt.averaged().__enter__(),
        "all_mean": lambda: gs.all_mean(1.0),
        "all_sum": lambda: gs.all_sum(torch.ones(100)),
        "padded": lambda: list(replicas.padded([])),
        "build": lambda: gs.SGD(mlp(), replicas=replicas),
    }


@both_routes
def test_any_two_calls_that_meet_raise_and_training_goes_on(size, route):
    opt = started(model := mlp(), replicas=(replicas := gs.AllReduce(shard=True, **route)))
    every = calls(model, opt, replicas).values()
    for alone in every:
        for usual in every:
            if alone is not usual:
                with pytest.raises(RuntimeError, match="another collective call"):
                    (usual if dist.get_rank() else alone)()
    assert opt.minimize(loss_of(model, X)).updates == 3


def test_bad_arguments_on_one_rank_raise_on_all(size):
    odd = dist.get_rank() == 1
    for call in (
        lambda: gs.all_sum("text" if odd else 1),
        lambda: gs.all_mean(1, weight=-1 if odd else 1),
        lambda: gs.SGD(nn.Linear(2, 2, device="meta" if odd else "cpu"), replicas=gs.AllReduce()),
    ):
        with pytest.raises((TypeError, ValueError) if odd else RuntimeError):
            call()
    assert gs.all_sum(1) == size


@every_mode
@pytest.mark.parametrize("place", ["measure", "update", "writer"])
def test_a_fault_late_in_a_step_reaches_the_others_in_any_call(size, mode, place):
    for name in "step", "all_mean", "padded", "build":
        writer, replicas = mock.Mock(), gs.AllReduce(**mode)
        opt = started(model := mlp(), summaries=gs.TensorBoard(writer, every=1), replicas=replicas)
        if dist.get_rank() == 0:
            target = (writer, "add_scalar") if place == "writer" else (Table, place)
            with mock.patch.object(*target, side_effect=OSError), pytest.raises(OSError):
                opt.minimize(loss_of(model, X))
        else:
            opt.minimize(loss_of(model, X))
            with pytest.raises(RuntimeError, match="rank 0 raised"):
                calls(model, opt, replicas)[name]()
        if place == "writer":
            assert opt.minimize(loss_of(model, X)).updates == 4
        elif not mode.get("shard"):
            with pytest.raises(RuntimeError, match=r"other weights|count of updates"):
                opt.minimize(loss_of(model, X))
            continue
        assert_ranks_agree(*model.parameters())


@sharded_or_not
@pytest.mark.parametrize("way", ["opt.backward", "loss.backward"])
def test_a_parameter_that_is_frozen_after_its_backward_pass_stays(size, shard, way):
    opt = started(model := mlp(), replicas=gs.AllReduce(shard=shard))
    for frozen, updates in (model[0], 3), (model, 3):
        before, loss = copy.deepcopy(frozen.state_dict()), loss_of(model, X)
        opt.backward(loss) if way == "opt.backward" else loss.backward()
        frozen.requires_grad_(False)
        opt.step()
        assert_identical(frozen.state_dict(), before)
        assert opt.updates == updates
        model.requires_grad_(True)
        model.zero_grad()
