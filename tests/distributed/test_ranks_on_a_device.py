"""Ranks whose accelerator has streams, no float64, and tensors that Gloo does not take."""

from functools import partial

import pytest
import ranks
import stand_in
import torch
import torch.distributed as dist
from replica_support import run_seeded
from support import assert_same_weights, loss_of, mlp

import gradstep as gs


def train(device, kind, shard):
    torch.manual_seed(0)
    model = mlp(norm=True).to(device)
    opt = kind(model, lr=0.01, clip_norm=1.0, replicas=gs.AllReduce(shard=shard))
    for x in torch.randn(2, 2, 5, 4):
        opt.minimize(loss_of(model, x[dist.get_rank()].to(device)), weight=1 + dist.get_rank())
    assert opt.updates == 2
    return model.cpu()


def equals_the_cpu(kind, shard):
    with stand_in.without_float64():
        model = train(stand_in.NAME, kind, shard)
    assert_same_weights(model, train("cpu", kind, shard), rtol=0, atol=1e-4)


def waits_for_a_side_stream():
    model, side = mlp().to(stand_in.NAME), torch.Stream(stand_in.NAME)
    opt = gs.SGD(model, replicas=gs.AllReduce())
    hidden = model[0](torch.ones(3, 4).to(stand_in.NAME))
    with side:
        loss = model[1:](hidden).sum()
    with stand_in.history() as calls:
        opt.minimize(loss)
    ours = [call for call in calls if call.place.startswith("streams.py")]
    events = [call.detail for call in ours if call[:2] == ("record", side.stream_id)]
    assert events == [call.detail for call in ours if call[:2] == ("block", 0)] != []
    assert sum(call[:2] == ("record_stream", 0) for call in ours) == len(events)


def on_each_rank():
    stand_in.install()
    run_seeded(equals_the_cpu, dict(kind=partial(gs.GlowAdam2, eps=0.01), shard=False))
    run_seeded(equals_the_cpu, dict(kind=gs.SGD, shard=True))
    run_seeded(waits_for_a_side_stream, {})


@pytest.mark.stand_in
def test_ranks_on_the_stand_in(accelerator):
    ranks.run(on_each_rank)
