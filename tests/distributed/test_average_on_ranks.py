"""The average of weights and buffers, and its twin, under all-reduce and towers."""

import copy
import math

import pytest
import torch
import torch.distributed as dist
from replica_support import assert_ranks_agree, with_twin
from support import assert_same_weights, loss_of, mlp, through_disk
from torch.testing import assert_close

import gradstep as gs

KINDS = {"Polyak": (gs.AdamW, dict(average=0.5)), "schedule-free": (gs.ScheduleFreeAdamW, {})}
pytestmark = pytest.mark.parametrize("kind", KINDS)
sharded_or_not = pytest.mark.parametrize("shard", [False, True])


def build(kind, shard, dtype=torch.float32):
    """Every rank will see the same batches, so that batch norm does what it does alone."""
    model, (rule, options) = mlp(dtype, norm=True), KINDS[kind]
    model[0].bias = None  # its gradient would be all rounding
    return model, *with_twin(model, rule, replicas=gs.AllReduce(shard=shard), lr=0.05, **options)


def train(model, opt, x):
    opt.minimize(loss_of(model, x))
    model[0].weight.data[:, 0] = 0  # a mask


def inside(model, opt):
    with opt.averaged():
        return copy.deepcopy(model)


@pytest.mark.parametrize("size", [2])
@sharded_or_not
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_one_rank_alone_reads_the_twin_of_one_process(size, shard, kind, dtype):
    model, opt, plain, alone = build(kind, shard, dtype)
    ours, theirs = opt.averaged_model(model), alone.averaged_model(plain)
    batches = torch.randn(5, 8, 4)
    for step, x in enumerate(batches):
        train(model, opt, x)
        train(plain, alone, x)
        if step == 2:
            assert dist.get_rank() or opt.state
            assert not opt.minimize(model[3].bias.sum() * math.nan).applied
        if dist.get_rank() == step % 2:
            assert_same_weights(ours, theirs, rtol=0, atol=1e-6)
    with opt.averaged():
        assert_same_weights(inside(model, opt), theirs, rtol=0, atol=1e-6)
        assert_same_weights(opt.averaged_model(model), theirs, rtol=0, atol=1e-6)


@sharded_or_not
def test_the_ranks_share_the_buffers_average_and_a_twin_follows_a_load(size, shard, kind):
    model, opt, *_ = build(kind, shard)
    for x in torch.randn(3, size, 8, 4):
        train(model, opt, x[dist.get_rank()])
    expected = inside(model, opt)
    assert_ranks_agree(*expected.state_dict().values())
    resumed, new, *_ = build(kind, shard)
    twin = new.averaged_model(resumed)
    new.load_state_dict(through_disk(opt.state_dict()))
    resumed.load_state_dict(model.state_dict())
    if dist.get_rank() == 1:
        assert_same_weights(twin, expected, rtol=0, atol=0)


@pytest.mark.parametrize("size", [2])
def test_a_write_inside_the_block_does_to_shards_what_it_does_alone(size, kind):
    model, opt, plain, alone = build(kind, shard=True)
    x, twins = torch.randn(8, 4), []
    for each, optimizer in (model, opt), (plain, alone):
        twins.append(optimizer.averaged_model(each))
        train(each, optimizer, x)
        with optimizer.averaged(), torch.no_grad():
            each[3].weight.clamp_(-0.1, 0.1)
    assert_same_weights(*twins)
    assert_same_weights(inside(model, opt), inside(plain, alone))


def test_towers_have_the_average_of_one_process(kind):
    model, (rule, options) = mlp(), KINDS[kind]
    towers = gs.Towers(model, ["cpu", "cpu"])
    plain = mlp()
    plain.load_state_dict(model.state_dict())
    opt, alone = rule(model, replicas=towers, lr=0.05, **options), rule(plain, lr=0.05, **options)
    twin = opt.averaged_model(model)
    for x in torch.randn(3, 8, 4):
        opt.minimize(list(map(loss_of, towers.models, x.chunk(2))))
        alone.minimize(loss_of(plain, x))
    assert_close(twin(x), expected := alone.averaged_model(plain)(x))
    with opt.averaged():
        assert_close([each(x) for each in towers.models], [expected] * 2)
