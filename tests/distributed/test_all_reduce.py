"""Ranks equal one process on the joined batch. Each test runs on every rank: see conftest.py."""

import copy
import math
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from replica_support import (
    GLOO,
    TWO_REPLICA_RUNS,
    Recorded,
    assert_ranks_agree,
    both_routes,
    collectives,
    every_mode,
    gan,
    with_twin,
)
from support import assert_identical, assert_same_weights, loss_of, mlp, snapshot, through_disk
from torch import nn

import gradstep as gs

OPTIONS = dict(lr=gs.schedules.inverse_time(0.05, k=0.5), clip_norm=0.5, average=0.9)


def my_rows(x, counts=(1, 7, 3)):
    """This rank's rows, and all that any rank has."""
    counts = counts[: dist.get_world_size()]
    return x[: sum(counts)].split(counts)[dist.get_rank()], x[: sum(counts)]


@every_mode
@pytest.mark.parametrize("way", ["minimize", "backward", "accumulate", "apply", "ranks differ"])
def test_ranks_with_1_and_7_examples_equal_one_process(size, mode, way):
    model = mlp(torch.float64)
    opt, twin, alone = with_twin(model, replicas=gs.AllReduce(**mode), **OPTIONS)
    if way == "ranks differ":
        way = ["backward", "accumulate", "minimize"][dist.get_rank()]
    for x in torch.randn(4, 11, 4):
        mine, joined = my_rows(x)
        *earlier, last = mine.split(3) if way == "accumulate" else [mine]
        for part in earlier:
            opt.backward(loss_of(model, part), weight=len(part))
        if way in ("minimize", "accumulate"):
            opt.minimize(loss_of(model, last), weight=len(last))
        else:
            opt.backward(loss_of(model, last), weight=len(last))
            opt.apply(opt.gradients()) if way == "apply" else opt.step()
        expected = alone.minimize(loss_of(twin, joined))
        assert opt.param_groups[0]["lr"] == alone.param_groups[0]["lr"]
        assert opt.report.grad_norm == pytest.approx(expected.grad_norm)
        torch.testing.assert_close(opt.report.tensors, expected.tensors, rtol=1e-5, atol=0)
    assert_same_weights(model, twin)
    with opt.averaged(), alone.averaged():
        assert_same_weights(model, twin)
        assert_ranks_agree(*model.parameters())
    assert_ranks_agree(*model.parameters(), opt.report.grad_norm)


def test_training_starts_from_the_first_ranks_model(size):
    def build(seed):
        torch.manual_seed(seed)
        model = mlp(torch.bfloat16, norm=True)
        model.register_buffer("mask", torch.rand(5) < 0.5)
        model[0].requires_grad_(False)
        return model

    model = build(dist.get_rank())
    gs.SGD(gs.select(model, "3"), replicas=gs.AllReduce())
    assert_identical(model.state_dict(), build(0).state_dict())


@every_mode
def test_players_match_one_process_and_only_the_stepping_one_travels(size, mode):
    model, replicas = gan(), gs.AllReduce(**mode)
    twin = copy.deepcopy(model)

    def train(model, rows, **options):
        g, d = (gs.TFAdam(gs.select(model, part), **options) for part in ("gen", "disc"))
        torch.manual_seed(1)
        for x, z in zip(torch.randn(3, 11, 4), torch.randn(3, 11, 3), strict=True):
            x, z = my_rows(x)[rows], my_rows(z)[rows]
            d.minimize((model.disc(model.gen(z)) - model.disc(x)).tanh().mean(), len(x))
            with collectives() as sizes:
                g.minimize(-model.disc(model.gen(z)).mean(), len(x))
            fake = model.disc(model.gen(z))
            gs.minimize({g: F.softplus(-fake).mean(), d: F.softplus(fake).mean()}, len(x))
        return sizes

    sizes = train(model, 0, replicas=replicas)
    train(twin, 1)
    assert_same_weights(model, twin)
    assert 0 < sum(sizes) < sum(p.numel() for p in model.disc.parameters()) / 2


def test_gradients_travel_once_a_step_and_minimize_sends_them_early(size):
    model = mlp()
    opt = gs.SGD(model, replicas=gs.AllReduce(**GLOO))
    x, before_the_end = torch.randn(3, 4), []
    with collectives() as sizes:
        opt.backward(loss_of(model, x))
        opt.backward(loss_of(model, x))
        assert not sizes
        opt.step()
    once = list(sizes)
    with collectives() as sizes:
        hidden = model[0](x)
        hidden.register_hook(lambda _: before_the_end.extend(sizes))
        opt.minimize(model[1:](hidden).mean())
    assert sizes == once
    assert sum(p.numel() for p in model[2].parameters()) in before_the_end


@every_mode
def test_batch_norm_twice_and_a_penalty_that_leaves_a_bias_unused(size, mode):
    model = mlp(norm=True)
    opt = gs.AdamW(model, replicas=gs.AllReduce(**mode))
    torch.manual_seed(dist.get_rank())
    opt.minimize(model(torch.randn(5, 4)).mean() - model(torch.randn(5, 4) + 1).mean())
    bias, weight = model[3].bias.clone(), model[3].weight.clone()
    real = torch.randn(5, 4, requires_grad=True)
    report = opt.minimize(opt.input_grad(model(real), real).square().mean())
    assert "3.bias" not in report.tensors and torch.equal(model[3].bias, bias)
    assert not torch.equal(model[3].weight, weight)
    assert_ranks_agree(*model.state_dict().values())


@both_routes
def test_running_statistics_become_the_weighted_mean(size, route):
    model = nn.Sequential(nn.BatchNorm1d(4, momentum=1), nn.BatchNorm1d(4).eval())
    held = model[1].running_mean.normal_().clone()
    opt = gs.SGD(model, replicas=gs.AllReduce(**route))
    mine, joined = my_rows(torch.randn(12, 4), (2, 7, 3))
    opt.minimize(loss_of(model, mine), weight=len(mine))
    torch.testing.assert_close(model[0].running_mean, joined.mean(0))
    assert torch.equal(model[1].running_mean, held)


@every_mode
def test_ranks_may_use_or_freeze_different_parameters(size, mode):
    model = nn.ModuleList(nn.Linear(4, 8) for _ in range(4))
    opt, twin, alone = with_twin(model, replicas=gs.AllReduce(**mode))
    x, rank = torch.randn(3, 4), dist.get_rank()
    for step in range(3):
        model[1].requires_grad_(rank == 1 or step == 1)
        opt.minimize(loss_of(model[rank], x))
        alone.minimize(sum(loss_of(layer, x) for layer in twin[:size]) / size)
    assert_same_weights(model, twin)
    assert model[3].weight not in opt.state


@every_mode
def test_ranks_with_3_and_5_batches_both_finish(size, mode):
    model, replicas = mlp(), gs.AllReduce(**mode)
    opt, twin, alone = with_twin(model, replicas=replicas)
    data = [torch.randn(count, 2, 4) for count in (3, 5, 0)[:size]]
    for x in replicas.padded(data[replicas.rank]):
        if x is not None:
            opt.backward(loss_of(model, x), weight=len(x))
        opt.step()
    for step in range(5):
        alone.minimize(loss_of(twin, torch.cat([x[step] for x in data if step < len(x)])))
    assert opt.updates == 5
    assert_same_weights(model, twin)
    opt.step()
    assert not opt.report.applied and (opt.report.updates, opt.report.skips) == (5, 0)


@every_mode
def test_one_rank_has_no_loss_and_later_a_nan(size, mode):
    model = mlp(torch.float16)
    opt = gs.Adam(model, average=0.9, replicas=gs.AllReduce(**mode))
    for step, x in enumerate(torch.randn(6, 3, 4)):
        before = snapshot(model, opt)
        odd = dist.get_rank() == 1
        if odd and step in (0, 2):
            opt.step()
        else:
            opt.minimize(loss_of(model, x) * (math.nan if odd and step == 4 else 0.01))
        assert opt.report.applied == (step != 4)
        assert opt.report.loss_scale == 2.0 ** (16 - (step > 4))
        if step == 4:
            assert_identical(snapshot(model, opt)[1]["state"], before[1]["state"])
            assert_identical(model.state_dict(), before[0])
    assert (opt.report.updates, opt.report.skips) == (5, 1)
    assert_ranks_agree(*model.parameters())


def test_plain_grads_and_a_grad_scaler_that_overflows_on_one_rank(size):
    model = mlp()
    opt, twin, alone = with_twin(model, gs.SGD, lr=0.1, replicas=gs.AllReduce())
    scaler = torch.amp.GradScaler("cpu")
    for step, x in enumerate(torch.randn(3, size, 2, 4)):
        overflow = math.inf if (step, dist.get_rank()) == (1, 0) else 1
        scaler.scale(loss_of(model, x[dist.get_rank()]) * overflow).backward()
        scaler.step(opt)
        scaler.update()
        opt.zero_grad()
        if step != 1:
            alone.minimize(loss_of(twin, x))
    assert (opt.report.updates, opt.report.skips) == (2, 1)
    assert_same_weights(model, twin)


@every_mode
def test_odd_tensors(size, mode):
    model = nn.ParameterDict(
        {
            "scalar": torch.randn(()),
            "empty": torch.randn(0, 3),
            "transposed": torch.randn(9, 13).t(),
            "channels last": torch.randn(13, 3, 2, 2).to(memory_format=torch.channels_last),
            "one row": torch.randn(1, 101, dtype=torch.float64),
            "narrow": torch.randn(25).bfloat16(),
        }
    )
    model.embedding = nn.Embedding(20, 3, sparse=True)
    opt, twin, alone = with_twin(model, lr=0.1, average=0.5, replicas=gs.AllReduce(**mode))

    def loss(model):
        dense = sum(p.float().sin().sum() for name, p in model.items() if name != "embedding")
        return dense + model.embedding(torch.tensor([1, 1, 17])).square().sum()

    for _ in range(2):
        opt.backward(loss(model))
        opt.minimize(loss(model))
        alone.minimize(loss(twin))
    assert_same_weights(model, twin)
    torch.testing.assert_close(opt.state_dict()["state"], alone.state_dict()["state"])


@every_mode
def test_one_rank_may_move_its_weights(size, mode):
    model, x = mlp(), torch.randn(3, 4)
    opt, twin, alone = with_twin(model, replicas=gs.AllReduce(**mode))
    for _ in range(3):
        opt.minimize(loss_of(model, x))
        alone.minimize(loss_of(twin, x))
        if dist.get_rank() == 1:
            model[0].weight.data = model[0].weight.data.clone()
    assert_same_weights(model, twin)


@every_mode
@pytest.mark.parametrize("way", ["minimize", "step"])
def test_one_half_precision_gradient_travels_as_it_is_and_loses_nothing(size, mode, way):
    rank, gradients = dist.get_rank(), torch.randn(size, 400).bfloat16()
    shares = torch.tensor([1.0, 7, 3][:size])
    w = nn.Parameter(torch.zeros(400).bfloat16())
    opt = gs.SGD([w], lr=0, momentum=1e-30, replicas=gs.AllReduce(**mode))

    def mean_gradient(micro_batches):
        for _ in range(micro_batches - (way == "minimize")):
            opt.backward((w * gradients[rank]).sum(), float(shares[rank]))
        if way == "minimize":
            opt.minimize((w * gradients[rank]).sum(), float(shares[rank]))
        else:
            opt.step()
        return opt.state_dict()["state"][0]["momentum_buffer"].clone()

    with mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as swap:
        narrow = mean_gradient(1)
    if mode == GLOO | {"shard": True} or (mode == GLOO and size == 2):
        assert torch.bfloat16 in [call.args[1].dtype for call in swap.call_args_list]
    torch.testing.assert_close(narrow, shares @ gradients.float() / shares.sum())
    # Several gradients add up to one in float32, after which the buckets stay wide.
    more = shares.index_put([torch.tensor(0)], torch.tensor(3.0))
    expected = more @ gradients.float() / more.sum()
    torch.testing.assert_close(mean_gradient(3 if rank == 0 else 1), expected)
    assert torch.equal(mean_gradient(1), narrow)


def test_the_scale_of_an_earlier_micro_batch_counts(size):
    narrow, wide = nn.Parameter(torch.ones(1).half()), nn.Parameter(torch.ones(1))
    opt = gs.SGD([narrow, wide], replicas=gs.AllReduce())
    opt.backward(narrow.float().sum() / 8)
    assert opt.minimize(wide.sum()).loss_scale == 2**16


def test_a_function_may_give_no_gradient_and_another_player_may_own_a_grad(size):
    class Blocked(torch.autograd.Function):
        forward, backward = staticmethod(lambda _, w: w.sum()), staticmethod(lambda *_: None)

    used, blocked = (nn.Parameter(torch.zeros(64)) for _ in range(2))
    opt = gs.SGD([used, blocked], lr=1, replicas=gs.AllReduce())
    opt.minimize(used.sum() + Blocked.apply(blocked))
    used.grad, other = torch.ones(64), torch.optim.SGD([used], lr=1)
    opt.minimize(used.sum())
    other.step()
    assert (used == -3).all() and not blocked.any()


def test_a_sharded_parameter_that_grows_trains_whole_or_raises(size):
    w = nn.Parameter(torch.zeros(16, 4))
    opt = gs.SGD([w], lr=1, momentum=0.5, replicas=gs.AllReduce(shard=True))
    w.data = torch.zeros(20, 4)
    opt.minimize(w.sum())
    assert (w == -1).all()
    w.data = torch.zeros(24, 4)
    with pytest.raises(RuntimeError, match="changed its shape"):
        opt.minimize(w.sum())


def test_a_rank_may_own_nothing(size):
    w = nn.Parameter(torch.tensor(1.0))
    opt = gs.SGD([w], lr=1, clip_norm=0.5, replicas=gs.AllReduce(shard=True))
    assert opt.minimize(2 * w).grad_norm == 2
    assert w == 0.5


def test_a_backward_that_calls_autograd_itself_is_not_sent_in_part(size):
    model = mlp()
    opt, twin, alone = with_twin(model, gs.SGD, lr=1, replicas=gs.AllReduce())

    def loss(model, x=torch.randn(3, 4)):  # noqa: B008
        inner, outer = model(x).sum(), loss_of(model, x)
        outer.register_hook(lambda _: torch.autograd.grad(inner, [*model.parameters()]) and None)
        return outer * 2

    opt.minimize(loss(model))
    alone.minimize(loss(twin))
    assert_same_weights(model, twin)


def test_a_step_hook_still_sees_the_gradients_and_may_add_to_them(size):
    model, x = mlp(), torch.randn(3, 4)
    opt, twin, alone = with_twin(model, gs.SGD, lr=1, replicas=gs.AllReduce())
    for each, optimizer in (model, opt), (twin, alone):
        penalty = each[0].weight.square().sum()
        optimizer.register_step_pre_hook(
            lambda o, *_, p=penalty: o.backward(p * o.gradients()["2.weight"].norm(), count=False)
        )
        optimizer.minimize(loss_of(each, x))
    assert_same_weights(model, twin)


def test_sharded_state_is_a_part_and_follows_a_model_that_moves(size):
    model = nn.Sequential(nn.Linear(4, 61), *(nn.Linear(61, 61) for _ in range(3))).bfloat16()
    opt, twin, alone = with_twin(model, average=0.9, replicas=gs.AllReduce(shard=True))
    x = torch.randn(2, 4)

    def held(optimizer):
        return sum(t.nbytes for entry in optimizer.state.values() for t in entry.values())

    for dtype in torch.bfloat16, torch.bfloat16, torch.float32:
        opt.minimize(loss_of(model.to(dtype), x))
        alone.minimize(loss_of(twin.to(dtype), x))
        assert held(opt) == pytest.approx(held(alone) / size, rel=0.06)
    assert_same_weights(model, twin)


@pytest.mark.parametrize("source", ["sharded", "alone"])
@pytest.mark.parametrize("target", ["sharded", "whole", "alone", "two ranks"])
def test_a_checkpoint_loads_at_any_number_of_ranks(size, source, target):
    pair = dist.new_group([0, 1])

    def build(kind):
        group = pair if kind == "two ranks" and dist.get_rank() < 2 else None
        alone = kind == "alone" or (kind == "two ranks" and group is None)
        replicas = None if alone else gs.AllReduce(group, shard=kind != "whole")
        model = mlp(torch.bfloat16)
        return model, gs.AdamW(model, average=0.9, replicas=replicas)

    (model, opt), (resumed, again), x = build(source), build(target), torch.randn(4, 3, 4)
    for batch in x[:2]:
        opt.minimize(loss_of(model, batch))
    weights, state = through_disk(snapshot(model, opt))
    again.load_state_dict(state)
    resumed.load_state_dict(weights)
    assert_identical(again.state_dict(), state)
    for batch in x[2:]:
        opt.minimize(loss_of(model, batch))
        again.minimize(loss_of(resumed, batch))
    if source == target:
        assert_identical(snapshot(resumed, again), snapshot(model, opt))
    torch.testing.assert_close(again.state_dict()["state"], opt.state_dict()["state"])


@every_mode
@pytest.mark.parametrize("run", TWO_REPLICA_RUNS, ids=lambda run: run["class"])
def test_recorded_runs_of_glow(size, mode, run):
    pair = dist.new_group([0, 1])
    if dist.get_rank() < 2:
        model, replicas = Recorded(), gs.AllReduce(pair, **mode)
        opt = gs.optimizer(run["class"], model, **run["arguments"], replicas=replicas)
        model.assert_follows(run, opt, lambda gradients: model(gradients[replicas.rank]))


@every_mode
@pytest.mark.parametrize("magnitude", [1, 1e25])
def test_squares_are_weighted_unscaled_and_clipped(size, mode, magnitude):
    w, gradients = nn.Parameter(torch.zeros(20)), torch.randn(size, 20) * magnitude
    replicas, weights = gs.AllReduce(**mode), torch.tensor([1.0, 7, 3][:size]).double()
    opt = gs.GlowAdam2([w], betas=(0, 0.5), clip_norm=0.1, loss_scale=64, replicas=replicas)
    for _ in range(2):
        opt.backward((w * gradients[replicas.rank]).sum(), float(weights[replicas.rank]) / 2)
    opt.step()
    shares, gradients = weights / weights.sum(), gradients.double()
    expected = 0.5 * shares @ (gradients * 0.1 / (shares @ gradients).norm()).square()
    torch.testing.assert_close(opt.state_dict()["state"][0]["exp_avg_sq"], expected.float())


@both_routes
def test_all_mean_and_all_sum(size, route):
    gs.SGD(mlp(), replicas=gs.AllReduce(**route))
    rank, ranks = dist.get_rank(), torch.arange(size).float()
    given = {"loss": torch.tensor([rank, 1.0]), "count": rank + 1, "hits": torch.tensor(rank == 0)}
    with collectives() as sizes:
        total = gs.all_sum(dict(reversed(given.items())) if rank else given)
    assert len(sizes) == 1 and total["count"] == size * (size + 1) // 2 and total["hits"] == 1
    assert torch.equal(total["loss"], torch.tensor([ranks.sum(), size]))
    mean = gs.all_mean(torch.tensor(rank or math.nan, dtype=torch.float16), weight=rank)
    assert float(mean) == pytest.approx(float(ranks.square().sum() / ranks.sum()))
    assert gs.all_mean(torch.tensor(3.0) if rank else 0.0, weight=rank) == 3
    assert torch.equal(gs.all_mean(torch.full((50,), 2.0 * rank)), torch.full((50,), size - 1.0))
    for odd in {f"loss {rank}": 1.0}, torch.ones(1 + 50 * rank):
        with pytest.raises(ValueError, match="different keys or sizes"):
            gs.all_sum(odd)


def test_only_the_first_rank_writes_summaries(size, tmp_path):
    model, folder = mlp(), tmp_path / str(dist.get_rank())
    summaries = gs.TensorBoard(folder, every=1)
    opt = gs.SGD(model, summaries=summaries, replicas=gs.AllReduce(shard=True))
    opt.minimize(loss_of(model, torch.randn(2, 4)))
    summaries.close()
    assert any(folder.iterdir()) == (dist.get_rank() == 0)
