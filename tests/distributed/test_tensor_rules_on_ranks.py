"""Rules with tensor functions or Scalar state, and skip_spikes, under all-reduce and towers."""

import copy

import pytest
import torch
import torch.distributed as dist
from replica_support import assert_ranks_agree, both_routes, every_mode, with_twin
from support import assert_identical, assert_same_weights, loss_of, snapshot, through_disk
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import gradstep as gs

KINDS = [gs.MuonAdamW, gs.Adafactor, gs.LAMB, gs.SOAP, gs.NAdam, gs.ScheduleFreeAdamW]
OPTIONS = dict(lr=0.02, weight_decay=0.1, clip_norm=0.5, average=0.5)
sharded_or_not = pytest.mark.parametrize("shard", [False, True])


def net():
    """In float64, since SOAP's first bases magnify the rounding of the sum over ranks."""
    layers = [nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 4)]
    return nn.Sequential(*layers).double()


def own_part(x):
    return x.tensor_split(dist.get_world_size())[dist.get_rank()]


def matrices(count=6, shape=(8, 8)):
    return nn.ParameterList(torch.randn(shape) for _ in range(count))


def cubes(weights):
    return sum((w**3).sum() for w in weights) * (1 + dist.get_rank())


@every_mode
@pytest.mark.parametrize("kind", KINDS)
def test_ranks_equal_one_process_and_their_states_load_into_each_other(size, mode, kind):
    model = net()
    opt, twin, alone = with_twin(model, kind, replicas=gs.AllReduce(**mode), **OPTIONS)
    for step, x in enumerate(torch.randn(4, 12, 4)):
        opt.minimize(loss_of(model, own_part(x)))
        alone.minimize(loss_of(twin, x))
        if step == 1:
            assert_same_weights(model, twin, rtol=0, atol=1e-5)
            twin.load_state_dict(model.state_dict())
            alone.load_state_dict(saved := through_disk(opt.state_dict()))
            assert_identical(alone.state_dict(), saved)
            opt.load_state_dict(alone.state_dict())
            assert_identical(opt.state_dict(), saved)
    assert_same_weights(model, twin, rtol=0, atol=1e-5)
    assert_ranks_agree(*model.parameters())


@every_mode
def test_each_matrix_is_orthogonalized_by_one_rank(size, mode):
    def work(**options):
        opt = gs.Muon(weights := matrices(), **options)
        with FlopCounterMode(display=False) as counter:
            opt.minimize(cubes(weights))
        return counter.get_total_flops()

    assert work(replicas=gs.AllReduce(**mode)) * size == work() > 0


@pytest.mark.parametrize("size", [2])
def test_whole_matrices_are_dealt_largest_first(size):
    weights = nn.ParameterList(torch.randn(rows, 8) for rows in (2, 2, 2, 2, 8))
    opt = gs.Muon(weights, replicas=gs.AllReduce(shard=True))
    opt.minimize(cubes(weights))
    assert sum(entry["momentum_buffer"].numel() for entry in opt.state.values()) == 64


@gs.ops.on_tensors(costly=True)
def failing(g, *, on):
    if on == dist.get_rank():
        raise ZeroDivisionError
    return g


class Failing(gs.Optimizer):
    @staticmethod
    def rule(w, g, *, lr, on):
        return w - lr * failing(g, on=on)


@both_routes
def test_a_function_that_fails_on_one_rank_raises_on_all_and_moves_none(size, route):
    weights, replicas = matrices(), gs.AllReduce(**route)
    opt = Failing(weights, dict(lr=0.1, on=1), replicas=replicas)
    before = snapshot(weights, opt)
    is_odd = dist.get_rank() == 1
    with pytest.raises(ZeroDivisionError) if is_odd else pytest.raises(RuntimeError, match="1 rai"):
        opt.minimize(cubes(weights))
    assert_identical(snapshot(weights, opt), before)
    opt.param_groups[0]["on"] = -1
    assert opt.minimize(cubes(weights)).applied
    assert_ranks_agree(*weights)


@pytest.mark.parametrize("size", [2])
@pytest.mark.parametrize("kind", [gs.Muon, gs.LAMB, gs.Adafactor])
def test_ranks_with_other_numbers_of_threads_keep_the_same_weights(size, kind):
    torch.set_num_threads(1 + dist.get_rank())
    try:
        weights = matrices(1, (200, 400))
        opt = kind(weights, weight_decay=0.1, replicas=gs.AllReduce())
        for _ in range(3):
            opt.minimize(cubes(weights))
    finally:
        torch.set_num_threads(1)
    assert_ranks_agree(*weights)


class Switched(gs.Optimizer):
    @staticmethod
    def rule(w, g, *, lr, normed: bool, shape: gs.ops.Setting):
        return w - lr * shape(g / gs.ops.norm(g) if normed else g)


@pytest.mark.parametrize("size", [2])
def test_a_rule_that_comes_to_need_a_cut_tensor_whole_raises(size):
    """A setting that is a function has another address in each process, too."""
    weights, padding = matrices(1), [lambda: 0 for _ in range(dist.get_rank())]
    settings = dict(lr=0.1, normed=False, shape=lambda g: g + 0 * len(padding))
    opt = Switched(weights, settings, replicas=gs.AllReduce(shard=True))
    assert opt.minimize(cubes(weights)).applied
    opt.param_groups[0]["normed"] = True
    with pytest.raises(RuntimeError, match="needs the whole tensor"):
        opt.minimize(cubes(weights))


@pytest.mark.parametrize("size", [2])
@sharded_or_not
def test_a_spike_on_one_rank_is_skipped_by_all_after_a_resume(size, shard):
    def build():
        weights = matrices(2)
        return weights, gs.Muon(weights, skip_spikes=6, replicas=gs.AllReduce(shard=shard))

    weights, opt = build()
    for _ in range(64):
        opt.minimize(sum(w.sum() for w in weights) * (1 + torch.rand(())))
    saved, (weights, opt) = through_disk(opt.state_dict()), build()
    opt.load_state_dict(saved)
    before = copy.deepcopy(weights)
    report = opt.minimize(sum(w.sum() for w in weights) * (1 + 99 * dist.get_rank()))
    assert (report.applied, report.spike) == (False, True)
    assert_same_weights(weights, before, rtol=0, atol=0)
    opt.skip_spikes = 6 + dist.get_rank()
    with pytest.raises(RuntimeError, match="other hyperparameters"):
        opt.minimize(cubes(weights))


@pytest.mark.parametrize("kind", KINDS)
def test_towers_equal_one_process(kind):
    towers = gs.Towers(model := net(), ["cpu", "cpu"])
    twin = net()
    twin.load_state_dict(model.state_dict())
    opt, alone = kind(model, replicas=towers, **OPTIONS), kind(twin, **OPTIONS)
    for x in torch.randn(3, 12, 4):
        opt.minimize(list(map(loss_of, towers.models, x.chunk(2))))
        alone.minimize(loss_of(twin, x))
    assert_same_weights(model, twin, rtol=0, atol=1e-5)
