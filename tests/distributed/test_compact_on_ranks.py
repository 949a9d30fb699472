"""State in 8 bits, of which a shard must hold whole blocks."""

import pytest
import torch
from replica_support import with_twin
from sparse_support import TOKENS, loss_of, table
from support import assert_identical, linear_loss, random_gradients, snapshot, through_disk
from torch import nn

import gradstep as gs

pytestmark = pytest.mark.parametrize("size", [2])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_shards_equal_one_process_bit_for_bit_through_a_resume(size, dtype):
    shapes = (17, 256), (70, 70), (2, 4096), (5000,), (3, 3)
    model = nn.ParameterList(torch.randn(shape, dtype=dtype) for shape in shapes)
    opt, twin, alone = with_twin(model, replicas=gs.AllReduce(shard=True), compact=True)
    for step in range(3):
        gradients = random_gradients(model)
        opt.minimize(linear_loss(model, gradients))
        alone.minimize(linear_loss(twin, gradients))
        assert_identical(snapshot(model, opt), snapshot(twin, alone))
        if step == 1:
            opt.load_state_dict(through_disk(alone.state_dict()))
    assert len(opt.state[model[0]]["exp_avg"]) in (8, 9)


@pytest.mark.filterwarnings("ignore:Sparse invariant")
def test_a_sparse_table_with_one_owner_is_saved(size):
    model, replicas = table(100, 50), gs.AllReduce(shard=True)
    opt, twin, alone = with_twin(model, gs.SparseAdam, replicas=replicas, compact=True)
    opt.minimize(loss_of(model, TOKENS[0]))
    alone.minimize(loss_of(twin, TOKENS[0]))
    assert_identical(snapshot(model, opt), snapshot(twin, alone))
