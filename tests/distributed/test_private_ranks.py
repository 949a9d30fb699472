"""Privacy across ranks. Each test runs on every rank: see conftest.py."""

import copy
import pickle

import pytest
import torch
import torch.distributed as dist
from private_support import SEED
from replica_support import assert_ranks_agree, every_mode
from support import assert_identical, assert_same_weights, mlp, snapshot, through_disk
from torch import nn
from torch.utils.data import TensorDataset

import gradstep as gs


def train(model, opt, data, steps):
    for lot in opt.privacy.lots(TensorDataset(data), steps, batch_size=2):
        for (x,) in lot:
            opt.backward(model(x).square().sum(1))
        opt.step()


def build(model, replicas, **settings):
    privacy = gs.Privacy(**dict(examples=20, lot_size=3, clip=0.5, noise=1, seed=SEED) | settings)
    return gs.Adam(model, lr=0.1, average=0.5, privacy=privacy, replicas=replicas)


@every_mode
def test_with_a_seed_ranks_equal_one_process_and_resume_exactly(size, mode):
    model, data = mlp(), torch.randn(20, 4)
    twin, resumed = copy.deepcopy(model), mlp()
    opt, alone = build(model, gs.AllReduce(**mode)), build(twin, None)
    again = build(resumed, gs.AllReduce(**mode))
    train(model, opt, data, 4)
    weights, state = through_disk(snapshot(model, opt))
    resumed.load_state_dict(weights)
    again.load_state_dict(state)
    for each in (model, opt), (twin, alone), (resumed, again):
        train(*each, data, 9)
    assert_same_weights(model, twin)
    assert_identical(snapshot(resumed, again), snapshot(model, opt))
    assert opt.privacy.epsilon(1e-5) == alone.privacy.epsilon(1e-5) < 10


@every_mode
@pytest.mark.parametrize("examples", [1, 2])
def test_noise_is_added_once_whichever_rank_has_examples(size, mode, examples):
    model = nn.Linear(200, 200, bias=False)
    privacy = gs.Privacy(examples, lot_size=examples, clip=0.5, noise=2)
    opt = gs.SGD(model, lr=1, privacy=privacy, replicas=gs.AllReduce(**mode))
    before = model.weight.detach().clone()
    opt.minimize(lambda x: model(x).sum(1), lot=next(privacy.lots(torch.zeros(examples, 200), 1)))
    for quarter in (model.weight.detach() - before).chunk(4):
        assert float(quarter.std()) == pytest.approx(2 * 0.5 / examples, rel=0.06)
    assert_ranks_agree(model.weight)
    saved = opt.state_dict()["param_groups"][0]["gradstep"]["privacy"]
    dist.all_gather_object(ledgers := [None] * size, saved)
    assert set(ledgers) == {saved}  # so each rank knows the checkpoint for its own past
    assert privacy.epsilon(1e-5) == gs.privacy.epsilon_for_noise(2, 1e-5, 1, 1)


def test_without_a_seed_each_example_is_drawn_at_the_charged_rate_and_once(size):
    privacy, model, lots = gs.Privacy(examples=31, lot_size=7.75, clip=1, noise=1), mlp(), 2000
    opt = gs.SGD(model, privacy=privacy, replicas=gs.AllReduce())
    drawn = torch.zeros(lots, 31)
    for row, lot in zip(drawn, opt.privacy.lots(range(31), lots), strict=False):
        for indices in lot:
            row[indices] += 1
    drawn = gs.all_sum(drawn)
    assert drawn.max() == 1
    assert (drawn.mean(0) - 0.25).abs().max() < 6 * (0.25 * 0.75 / lots) ** 0.5


def test_a_miscount_on_one_rank_releases_nothing_on_any(size):
    model = mlp()
    opt = build(model, gs.AllReduce(), lot_size=20)
    before = copy.deepcopy(model.state_dict())
    lot = next(opt.privacy.lots(torch.randn(20, 4), 1))
    with pytest.raises(RuntimeError, match=r"backward got|rank 1 raised"):
        opt.minimize(lambda x: model(x[dist.get_rank() == 1 :]).sum(1), lot=lot)
    assert_identical(model.state_dict(), before)
    assert opt.privacy.epsilon(1e-5) == 0
    train(model, opt, torch.randn(20, 4), 2)
    assert opt.updates == 1


def test_a_layer_that_the_first_rank_froze_for_its_batch_is_not_released_bare(size):
    model = mlp()
    opt = build(model, gs.AllReduce(), lot_size=20)
    model[0].requires_grad_(dist.get_rank() != 0)
    for x in next(opt.privacy.lots(torch.randn(20, 4), 1)):
        opt.backward(model(x).sum(1))
    model[0].requires_grad_(True)
    with pytest.raises(RuntimeError, match=r"between backward and step|rank 0 raised"):
        opt.step()
    assert opt.updates == 0


@pytest.mark.parametrize("fault", ["noise", "frozen", "seed"])
def test_ranks_must_agree_on_what_is_charged_and_noised(size, fault):
    model, odd = mlp(), dist.get_rank() == 0
    opt = build(
        model, gs.AllReduce(), lot_size=20, **{fault: 2} if odd and fault != "frozen" else {}
    )
    model[0].bias.requires_grad_(not (odd and fault == "frozen"))
    data = TensorDataset(torch.randn(20, 4))
    for (x,) in next(opt.privacy.lots(data, 1)):
        opt.backward(model(x).sum(1))
    with pytest.raises(RuntimeError, match=r"differs in its gs\.Privacy"):
        opt.step()


def test_lots_of_the_whole_data_set_are_refused(size):
    privacy = gs.Privacy(examples=20, lot_size=3, clip=1, noise=1)
    next(privacy.lots(range(20), 1))
    with pytest.raises(ValueError, match="before a lot is drawn"):
        gs.SGD(mlp(), privacy=privacy, replicas=gs.AllReduce())
    opt = build(mlp(), gs.AllReduce())
    with pytest.raises(ValueError, match="need the same replicas"):
        gs.SGD(mlp(), privacy=opt.privacy)
    unpickled = pickle.loads(pickle.dumps(build(mlp(), None)))
    with pytest.raises(ValueError, match="need the same replicas"):
        gs.SGD(mlp(), privacy=unpickled.privacy, replicas=gs.AllReduce())
