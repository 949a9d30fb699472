"""Sparse gradients travel between ranks as the rows that they store."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from replica_support import assert_ranks_agree, collectives, every_mode, with_twin
from sparse_support import TOKENS, Allocations, by_torch, loss_of, table
from support import assert_identical, assert_same_weights, snapshot, through_disk
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import gradstep as gs

pytestmark = pytest.mark.filterwarnings("ignore:Sparse invariant")


def own_part(tokens, step):
    """Uneven, and in turn each rank has none."""
    parts = [tokens[:1], tokens[1:], []] if dist.get_world_size() > 2 or step % 2 else [tokens, []]
    return parts[(dist.get_rank() + step // 2) % dist.get_world_size()]


def take_step(opt, model, step):
    if part := own_part(TOKENS[step], step):
        if len(part) > 1:
            opt.backward(loss_of(model, part[1:]), weight=len(part) - 1)
        opt.minimize(loss_of(model, part[:1]), weight=1)
    else:
        opt.step()


class Lookup(nn.Module):
    """Nothing shows beforehand that its gradient is sparse."""

    def __init__(self, rows, width, sparse):
        super().__init__()
        self.weight = nn.Embedding(rows, width).weight

    def forward(self, tokens):
        return F.embedding(tokens, self.weight, sparse=True)


@every_mode
@pytest.mark.parametrize("shape", [(13, 3), (9, 20)], ids=["cut by rows", "maybe by columns"])
@pytest.mark.parametrize("kind", [nn.Embedding, Lookup])
def test_ranks_equal_torch_on_the_joined_batch_and_resume(size, mode, kind, shape):
    model, replicas = table(*shape, kind), gs.AllReduce(**mode)
    opt = gs.SparseAdam(model, lr=0.1, clip_norm=1.0, replicas=replicas)
    for step in range(4):
        take_step(opt, model, step)
        if step == 1:
            opt.load_state_dict(through_disk(opt.state_dict()))
    assert_close(model.weight.detach(), by_torch("SparseAdam", table(*shape), clip_norm=1.0))
    assert_ranks_agree(model.weight)


@every_mode
def test_messages_and_memory_follow_the_rows(size, mode):
    models = nn.ModuleList([table(5000), table(), nn.Linear(3, 3)])  # the small one has one owner
    opt = gs.Adagrad(models, lr=0.1, replicas=gs.AllReduce(**mode))

    def train(tokens):
        opt.minimize(sum(loss_of(x, tokens) for x in models[:2]) + models[2].bias.sum())

    train(TOKENS[0])
    with collectives() as sizes, Allocations() as allocations:
        for tokens in TOKENS[1:]:
            train(tokens)
    assert max(sizes) < 100
    assert 0 < allocations.largest < 1000
    for model in models[:2]:
        assert_close(model.weight.detach(), by_torch("Adagrad", table(len(model.weight))))


@every_mode
@pytest.mark.parametrize("kind", [nn.Embedding, Lookup])
@pytest.mark.parametrize("rule", [gs.SparseAdam, gs.AdamW])
def test_one_rank_may_give_the_table_a_dense_gradient(size, mode, rule, kind):
    model = table(kind=kind)
    opt, twin, alone = with_twin(model, rule, replicas=gs.AllReduce(**mode), lr=0.1, average=0.5)

    def loss(model, step, rank):
        is_dense = (step, rank) == (1, 1)
        return model.weight.sin().sum() if is_dense else loss_of(model, TOKENS[step][rank:])

    for step in range(4):
        opt.minimize(loss(model, step, dist.get_rank()))
        alone.minimize(sum(loss(twin, step, rank) for rank in range(size)) / size)
    assert_same_weights(model, twin)
    assert_same_weights(opt.averaged_model(model), alone.averaged_model(twin))


@every_mode
def test_an_index_out_of_bounds_on_one_rank_raises_on_all(size, mode):
    opt = gs.SparseAdam(model := table(), replicas=gs.AllReduce(**mode))
    before, index = snapshot(model, opt), 9 if dist.get_rank() == 1 else 0
    gradient = torch.sparse_coo_tensor([[index]], torch.ones(1, 3), (9, 3), check_invariants=False)
    with pytest.raises(IndexError if index else RuntimeError, match=r"bounds|rank 1 raised"):
        opt.apply({"weight": gradient})
    assert_identical(snapshot(model, opt), before)
    assert opt.minimize(model(torch.zeros(0, dtype=torch.int64)).sum()).applied


@pytest.mark.parametrize("size", [2])
@pytest.mark.parametrize("shard", [False, True])
def test_a_half_table_keeps_its_masters(size, shard):
    model, replicas = table().bfloat16(), gs.AllReduce(shard=shard)
    opt, twin, alone = with_twin(model, gs.SparseAdam, replicas=replicas, lr=0.1)
    for tokens in TOKENS:
        opt.minimize(loss_of(model, tokens[dist.get_rank() :: 2]))
        alone.minimize(loss_of(twin, tokens))
    assert_close(opt.state_dict()["state"], alone.state_dict()["state"])
    assert_same_weights(model, twin)


@pytest.mark.parametrize("size", [2])
def test_ddp_accumulates_them(size):
    wrapped = DistributedDataParallel(model := table())
    opt = gs.SparseAdam(model, lr=0.1, loss_scale=8)
    for tokens in TOKENS:
        first, second = tokens[dist.get_rank() :: 2]
        with wrapped.no_sync():
            opt.backward(loss_of(wrapped, [first]), weight=1)
        opt.minimize(loss_of(wrapped, [second]), weight=1)
    assert_close(model.weight.detach(), by_torch("SparseAdam", table()))
