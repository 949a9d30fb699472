import copy

import pytest
import torch
from support import HALVES, assert_identical, loss_of, mlp, snapshot, vector

import gradstep as gs


def average_of(opt, w):
    with opt.averaged():
        return w.item()


def test_it_moves_once_for_each_update(backend):
    w = vector(0.0)
    opt = gs.SGD([w], lr=1, average=0.5, backend=backend)
    w.data.fill_(8)  # an initialisation on data
    assert average_of(opt, w) == 8
    for micro_batches in 3, 1:
        for _ in range(micro_batches):
            opt.backward(4 * w.sum())
        opt.step()
    assert (w.item(), average_of(opt, w)) == (0, 3)


def test_it_starts_at_the_first_applied_update():
    w = vector(0.0)
    opt = gs.SGD([w], lr=0, average=0.5)
    opt.minimize(w.sum() * torch.inf)
    w.data.fill_(8)
    opt.minimize(w.sum())
    assert average_of(opt, w) == 8


def test_a_parameter_without_a_gradient_moves_only_its_average(backend):
    a, b = vector(0.0), vector(8.0, dtype=torch.bfloat16)
    opt = gs.SGD([a, b], lr=8, momentum=0.5, weight_decay=0.0, average=0.5, backend=backend)
    opt.minimize(a.sum() + b.sum())
    state = copy.deepcopy(opt.state[b])
    opt.minimize(a.sum())
    assert_identical(opt.state[b], state | {"average": torch.tensor([2.0])})
    assert b.item() == 0


def test_frozen_parameters_cost_no_memory():
    w, frozen = vector(0.0), vector(1.0, dtype=torch.bfloat16).requires_grad_(False)
    quantised = torch.nn.Parameter(torch.ones(3, dtype=torch.int8), requires_grad=False)
    opt = gs.SGD([w, frozen, quantised], average=0.5)
    opt.minimize((w * frozen).sum())
    assert len(opt.state) == 1


@pytest.mark.parametrize("dtype", [torch.float32, *HALVES])
def test_the_swap_is_undone_bit_for_bit_after_an_exception(dtype):
    model, x = mlp(dtype, norm=True), torch.randn(5, 4)
    opt = gs.AdamW(model, lr=0.1, average=0.9, loss_scale=None)
    opt.minimize(loss_of(model, x))
    before, weight = snapshot(model, opt), model[0].weight
    with pytest.raises(KeyError), opt.averaged():
        assert torch.equal(weight, opt.state[weight]["average"].to(dtype))
        assert not torch.equal(weight, before[0]["0.weight"])
        assert torch.equal(model[1].running_mean, before[0]["1.running_mean"])
        raise KeyError
    assert_identical(snapshot(model, opt), before)


def test_nothing_trains_or_saves_inside():
    w = vector(0.0)
    opt, other, apart = gs.SGD([w], lr=1, average=0.5), gs.SGD([w]), gs.SGD([vector(0.0)])
    opt.minimize(w.sum())
    saved = copy.deepcopy(opt.state_dict())
    with opt.averaged():
        for action in (
            opt.step,
            opt.state_dict,
            lambda: opt.minimize(w.sum()),
            lambda: other.minimize(w.sum()),
            lambda: opt.load_state_dict(saved),
            lambda: copy.deepcopy(opt),
        ):
            with pytest.raises(RuntimeError, match=r"inside averaged\(\)"):
                action()
        assert apart.apply({"0": torch.ones(1)}).applied
    assert_identical(opt.state_dict(), saved)


def test_without_an_average_there_is_nothing_to_swap():
    with pytest.raises(RuntimeError, match="average="):
        gs.SGD(mlp()).averaged()
